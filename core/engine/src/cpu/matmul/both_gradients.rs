//! The backward pass of a dense layer that has a small batch and too many weights for the cache.
//!
//! The gradient of its inputs, `G * W'`, is bound by arithmetic. The gradient of its weights, `X' * G`, with the
//! optimizer's update as its epilogue, is bound by main memory. Here they take turns on each band of a few rows of
//! `W`, so that the first hides the traffic of the second, and the weights are fetched once. The results have the
//! bits of the two separate kernels.

use alloc::vec::Vec;
use core::ops::Range;

use super::{
    FewRows, SmallBatch,
    overlapped_adam::{self, Pipeline},
    panel::{self, Matrix, TILE_ROWS},
    small_batch::depth_blocks,
    streaming::{Streams, Tile},
};
use crate::{
    backend::{Dataflow, OpCall, Work},
    cpu::{
        Isa, Machine, Operands, Routine,
        choose::epilogue_of,
        fused::{Interpreter, Program},
        machine::portion,
        padded,
        simd::Vector,
    },
    dtype::DType,
    error::Result,
    op::{self, Op},
};

/// The most depth blocks in a span. Both packed copies of a span of `G` stay in the L2 cache.
pub(in crate::cpu) const SPAN_BLOCKS: usize = 4;

/// The most rows of `W` in a task, each of which reads all of `G` again.
pub(in crate::cpu) const TASK_ROWS: usize = 400;

pub(in crate::cpu) struct BothGradients {
    /// The inputs' gradient. Its rows are the samples, its columns the rows of `W`, and its depth the columns of `W`.
    inputs: SmallBatch,
    /// How many of the kernel's inputs and outputs are that gradient's.
    operand_counts: [usize; 2],
    update: Program,
    /// The update's inputs that have an element for each weight.
    streamed: Vec<usize>,
    spans: Vec<Span>,
    band_rows: usize,
    /// The floats in a row of a band of the weights' gradient.
    band_width: usize,
    /// The floats of scratch before the workers' own.
    shared_len: usize,
}

/// Some columns of `W` and of `G`.
struct Span {
    columns: Range<usize>,
    /// The same, in the blocks that the inputs' gradient is summed in.
    blocks: Vec<Range<usize>>,
    /// Where in the scratch they are packed for the weights' gradient.
    packed: usize,
}

/// A tile's worth of rows of `W`, within a span.
struct Band<'a> {
    rows: Range<usize>,
    span: &'a Span,
}

fn matmul_of(work: &Work) -> Option<(&op::MatMul, &OpCall)> {
    let call = work.call()?;
    let Op::MatMul(op) = &call.op else {
        return None;
    };
    Some((op, call))
}

impl BothGradients {
    pub fn suits(isa: Isa, first: &Dataflow, second: &Dataflow) -> bool {
        let (Some((of_inputs, call)), Some((of_weights, update))) =
            (matmul_of(first.work), matmul_of(second.work))
        else {
            return false;
        };
        let weights = first.inputs[1];
        // Neither may see what the other writes. The weights are the exception, as a band is used before it changes.
        let mut other_inputs = first.inputs[..1].iter().chain(&first.inputs[2..]);
        let may_take_turns = !other_inputs.any(|input| second.outputs.contains(input))
            && !first
                .outputs
                .iter()
                .any(|output| second.inputs.contains(output));
        of_inputs.transposed == [false, true]
            && of_weights.transposed == [true, false]
            && SmallBatch::suits(isa, of_inputs, call)
            && !FewRows::suits(of_inputs, call)
            && !update.is_mixed_precision
            && update.inputs[0].dtype == DType::F32
            && update.inputs[0].shape.rank() == 2
            && update.inputs[1].shape.rank() == 2
            && update.outputs[0].shape == call.inputs[1].shape
            && second.inputs[1] == first.inputs[0]
            && second.work.fusion().is_some()
            && second.outputs.contains(&weights)
            && may_take_turns
    }

    pub fn new(machine: &Machine, first: &Work, second: &Work) -> Self {
        let (op, call) = matmul_of(first).expect("it suits");
        let fusion = second.fusion().expect("it suits");
        let band_rows = if machine.isa.lanes() == overlapped_adam::LANES {
            overlapped_adam::ROWS
        } else {
            TILE_ROWS
        };
        let inputs = SmallBatch::new(machine, op, call, epilogue_of(machine, first))
            .with_task_columns(TASK_ROWS, band_rows);
        let blocks = Vec::from_iter(depth_blocks(inputs.depth));
        let count = blocks.len().div_ceil(SPAN_BLOCKS);
        let mut shared_len = inputs.packed_len;
        let mut band_width = 0;
        let span = |index| {
            let blocks = blocks[portion(blocks.len(), count, index)].to_vec();
            let columns = blocks[0].start..blocks[blocks.len() - 1].end;
            let packed = shared_len;
            shared_len += panel::packed_len(machine.isa, inputs.rows, columns.len());
            band_width = band_width.max(columns.len().next_multiple_of(panel::width(machine.isa)));
            Span {
                columns,
                blocks,
                packed,
            }
        };
        let spans = (0..count).map(span).collect();
        let is_streamed = |&input: &usize| {
            let spec = fusion.inputs[input].spec;
            spec.dtype == DType::F32 && spec.shape.size() == fusion.len
        };
        Self {
            inputs,
            operand_counts: [first.input_specs().count(), first.output_specs().len()],
            update: Program::new(machine.isa, fusion),
            streamed: (0..fusion.inputs.len()).filter(is_streamed).collect(),
            spans,
            band_rows,
            band_width,
            shared_len,
        }
    }

    /// Where the parts of a worker's scratch start, and where it ends: a task's sums for the inputs' gradient with
    /// room to turn them, its columns of `X`, and a band of the weights' gradient.
    fn worker_parts(&self) -> [usize; 4] {
        let activations = 2 * self.inputs.results_len;
        let band = activations + padded(self.inputs.rows * self.inputs.task_columns);
        [
            0,
            activations,
            band,
            band + padded(self.band_rows * self.band_width),
        ]
    }

    fn bands(&self, task: usize) -> impl Iterator<Item = Band<'_>> {
        let rows = self.inputs.columns_of(task);
        self.spans.iter().flat_map(move |span| {
            rows.clone().step_by(self.band_rows).map(move |first| Band {
                rows: first..rows.end.min(first + self.band_rows),
                span,
            })
        })
    }

    /// Where a row of `band` starts among the weights.
    fn position(&self, band: &Band, row: usize) -> usize {
        row * self.inputs.depth + band.span.columns.start
    }

    /// Adds a band's terms to the inputs' gradient.
    ///
    /// # Safety
    /// `operands` must be that gradient's with the batch packed, and `sums` this thread's room for a tile's columns.
    #[inline(always)]
    unsafe fn add_to_inputs<V: Vector, const ROWS: usize>(
        &self,
        operands: Operands,
        band: &Band,
        sums: *mut f32,
        next: &mut Streams,
    ) {
        let SmallBatch {
            rows: samples,
            depth,
            column_len,
            ..
        } = self.inputs;
        for block in &band.span.blocks {
            for sample in (0..samples).step_by(2 * V::LANES) {
                // SAFETY: the block of the band is inside the weights, and each panel has all of the depth.
                unsafe {
                    let tile = Tile {
                        a: operands
                            .input::<f32>(1)
                            .add(band.rows.start * depth + block.start),
                        a_steps: [depth, 1],
                        rows: band.rows.len(),
                        b: operands
                            .scratch
                            .cast::<f32>()
                            .add(sample * depth + block.start * 2 * V::LANES),
                        depth: block.len(),
                        columns: samples - sample,
                        c: sums.add(sample),
                        c_step: column_len,
                        accumulate: block.start > 0,
                    };
                    tile.multiply::<V, ROWS>(next);
                }
            }
        }
    }

    /// Updates a band's weights, or as many of its columns as Adam can be overlapped with. Leaves the gradient of the
    /// rest in `results`, and gives the first of those columns.
    ///
    /// # Safety
    /// `operands` must be the update's, with the spans packed, and the band this thread's. `activations` must be the
    /// band's in this thread's copy, and `results` its room for a band.
    #[inline(always)]
    unsafe fn of_weights<V: Vector, const ROWS: usize>(
        &self,
        operands: Operands,
        band: &Band,
        activations: *const f32,
        results: *mut f32,
        next: &mut Streams,
    ) -> usize {
        let SmallBatch {
            rows: samples,
            depth: row_len,
            task_columns,
            ..
        } = self.inputs;
        let columns = band.span.columns.len();
        let width = 2 * V::LANES;
        let panel_at = |column: usize| {
            operands
                .scratch
                .cast::<f32>()
                .wrapping_add(band.span.packed + column * samples)
                .cast_const()
        };
        let mut updated = 0;
        // SAFETY: the span is packed in whole vectors, and a row of the results has room for as many.
        unsafe {
            if ROWS == overlapped_adam::ROWS
                && band.rows.len() == ROWS
                && let Some(adam) = self.update.as_adam(operands.for_epilogue())
            {
                let mut pipeline =
                    Pipeline::<V>::new(adam, row_len, samples, [task_columns, width]);
                let first = self.position(band, band.rows.start);
                while updated + width <= columns {
                    pipeline.push(
                        [activations, panel_at(updated)],
                        first + updated,
                        |_, steps| next.advance(steps),
                    );
                    updated += width;
                }
                pipeline.finish();
            }
            for column in (updated..columns).step_by(width) {
                let tile = Tile {
                    a: activations,
                    a_steps: [1, task_columns],
                    rows: band.rows.len(),
                    b: panel_at(column),
                    depth: samples,
                    columns: columns - column,
                    c: results.add(column),
                    c_step: self.band_width,
                    accumulate: false,
                };
                tile.multiply::<V, ROWS>(next);
            }
        }
        updated
    }

    /// # Safety
    /// Both operands must be valid with `G` packed, and no other thread may use this task or `scratch`.
    unsafe fn run_task(
        &self,
        isa: Isa,
        [first, second]: [Operands; 2],
        task: usize,
        scratch: *mut f32,
        update: &mut Interpreter,
    ) {
        let inputs = &self.inputs;
        let rows = inputs.columns_of(task);
        let [sums, activations, results, _] =
            self.worker_parts().map(|start| scratch.wrapping_add(start));
        let weights = first.input(1);
        let streamed = self
            .streamed
            .iter()
            .map(|&input| second.for_epilogue().input(input));
        let mut next = Streams::new(
            weights,
            streamed.filter(|&array| array != weights),
            inputs.depth,
        );
        // The next task is most likely this worker's too.
        let mut following = self.bands(task).skip(1).chain(self.bands(task + 1));
        // SAFETY: the parts of the scratch were sized for a task and a band, and the task's weights are this thread's.
        unsafe {
            // In place, the samples' activations would often all be in one cache set.
            for sample in 0..inputs.rows {
                let from = second
                    .input::<f32>(0)
                    .add(sample * inputs.columns + rows.start);
                activations
                    .add(sample * inputs.task_columns)
                    .copy_from_nonoverlapping(from, rows.len());
            }
            for band in self.bands(task) {
                let columns = band.span.columns.len();
                if let Some(after) = following.next() {
                    let panels = |columns: usize| columns.div_ceil(panel::width(isa));
                    let steps = panels(inputs.rows) * columns + panels(columns) * inputs.rows;
                    next.start(
                        self.position(&after, after.rows.start),
                        [after.rows.len(), after.span.columns.len()],
                        steps,
                    );
                }
                let done = band.rows.start - rows.start;
                let (sums, activations) =
                    (sums.add(done * inputs.column_len), activations.add(done));
                let updated = dispatch!(isa, V => if V::LANES == overlapped_adam::LANES {
                    self.add_to_inputs::<V, { overlapped_adam::ROWS }>(first, &band, sums, &mut next);
                    self.of_weights::<V, { overlapped_adam::ROWS }>(second, &band, activations, results, &mut next)
                } else {
                    self.add_to_inputs::<V, TILE_ROWS>(first, &band, sums, &mut next);
                    self.of_weights::<V, TILE_ROWS>(second, &band, activations, results, &mut next)
                });
                for (index, row) in band.rows.clone().enumerate() {
                    let gradient = results.add(index * self.band_width + updated);
                    update.run(
                        self.position(&band, row) + updated,
                        columns - updated,
                        gradient,
                    );
                }
            }
            inputs.finish(isa, first, &rows, sums);
        }
    }

    /// # Safety
    /// `operands` must be those of the weights' gradient, and no other thread may use the scratch.
    unsafe fn pack_spans(&self, machine: &Machine, operands: Operands) {
        let batch = self.inputs.rows;
        // SAFETY: each span has its own part of the scratch.
        unsafe {
            machine.split(self.spans.len(), 1, self.inputs.packed_len / 2, &|spans| {
                for span in &self.spans[spans] {
                    let from = Matrix {
                        first: operands.input::<f32>(1).add(span.columns.start),
                        row_step: self.inputs.depth,
                        column_step: 1,
                    };
                    let to = operands.scratch.cast::<f32>().add(span.packed);
                    panel::pack(machine.isa, from, batch, span.columns.len(), to, batch);
                }
            });
        }
    }
}

impl Routine for BothGradients {
    fn scratch_bytes(&self) -> usize {
        let [.., worker_len] = self.worker_parts();
        (self.shared_len + self.inputs.workers * worker_len) * size_of::<f32>()
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let isa = machine.isa;
        let inputs = operands.inputs.split_at(self.operand_counts[0]);
        let outputs = operands.outputs.split_at(self.operand_counts[1]);
        let first = Operands {
            inputs: inputs.0,
            outputs: outputs.0,
            ..operands
        };
        let second = Operands {
            inputs: inputs.1,
            outputs: outputs.1,
            ..operands
        };
        let [.., worker_len] = self.worker_parts();
        // SAFETY: each task has its own rows of the weights and columns of the inputs' gradient, and each worker its
        // own scratch.
        unsafe {
            self.inputs.pack_batch(machine, first);
            self.pack_spans(machine, second);
            machine.share(
                self.inputs.workers,
                self.inputs.tasks(),
                &|claims, worker| {
                    let scratch = operands
                        .scratch
                        .cast::<f32>()
                        .add(self.shared_len + worker * worker_len);
                    Interpreter::with(&self.update, isa, second.for_epilogue(), |update| {
                        claims.for_each(|task| {
                            self.run_task(isa, [first, second], task, scratch, update)
                        });
                    });
                },
            );
        }
        Ok(())
    }
}
