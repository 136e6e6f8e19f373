//! Matrix multiplication, `C = A * B`, with an optional fused elementwise epilogue.
//!
//! From the outside in: [`tiling`] divides the work into tasks and cache-sized pieces, [`worker`]
//! runs one thread's pieces, [`block`] multiplies one band of a piece, and [`panel`] is the
//! microkernel. Convolutions and recurrent layers use [`panel`] and [`prefetch`] too.
//!
//! Some shapes are bound by something other than multiplications, and have routines of their own: [`few_rows`],
//! [`small_batch`], [`both_gradients`], and for the slices of a stage [`one_block`] and [`overlapped_adam`].

mod block;
pub(super) mod both_gradients;
mod few_rows;
mod one_block;
mod overlapped_adam;
pub(super) mod panel;
pub(super) mod prefetch;
mod small_batch;
mod streaming;
#[cfg(test)]
mod tests;
mod tiling;
mod worker;

pub(super) use both_gradients::BothGradients;
pub(super) use few_rows::FewRows;
pub(super) use one_block::OneBlock;
pub(super) use overlapped_adam::OverlappedAdam;
use panel::TILE_ROWS;
use prefetch::L2_FLOATS;
pub(super) use small_batch::SmallBatch;
use tiling::{GemmSize, Tiling};
use worker::Worker;

use super::{
    Machine, Operands, Routine,
    fused::{Interpreter, Program},
    mixed_precision::FloatFormat,
    movement::odometer::Axes,
    padded, pairs,
};
use crate::{backend::OpCall, error::Result, op};

/// A transposed A is copied if the result has at least this many rows and columns.
const MIN_COPIED_SIDE: usize = 64;

/// B must have this many elements too, or each line of A is read too few times to pay for the copy.
const MIN_COPIED_FOR: usize = 1 << 14;

/// The cycles that one matrix of the batch must take for prefetching to pay.
const MIN_PREFETCH_CYCLES: usize = 1 << 12;

pub(super) struct MatMul {
    /// Where each matrix of the batch starts in A and in B.
    batches: [Axes; 2],
    /// The steps between rows and between columns, of A and of B.
    steps: [[usize; 2]; 2],
    formats: [FloatFormat; 2],
    /// If it is computed in [`pairs`], which the tiling counts, the depth in elements.
    paired_depth: Option<usize>,
    tiling: Tiling,
    /// Whether each of A, B and the result is too large for the L2 cache.
    exceeds_l2: [bool; 3],
    /// Whether each matrix of the batch takes long enough for prefetching to pay.
    prefetches: bool,
    /// Whether other threads use the same operands.
    is_shared: bool,
    workers: usize,
    /// The parts of each worker's scratch, in floats: a packed block of B, results that wait for
    /// the epilogue, and copied blocks of A and B.
    packed_len: usize,
    results_len: usize,
    copied_len: [usize; 2],
    /// The floats from one worker's scratch to the next.
    worker_step: usize,
    epilogue: Option<Program>,
}

impl MatMul {
    pub fn new(
        machine: &Machine,
        op: &op::MatMul,
        call: &OpCall,
        epilogue: Option<Program>,
    ) -> Self {
        let (a_batch, mut rows, depth) = op.matrix(&call.inputs, 0);
        let (b_batch, _, columns) = op.matrix(&call.inputs, 1);
        let isa = machine.isa;
        let output = call.outputs[0].shape;
        let mut batch = &output[..output.rank() - 2];
        let a_steps = if op.transposed[0] {
            [1, rows]
        } else {
            [depth, 1]
        };
        let b_steps = if op.transposed[1] {
            [1, depth]
        } else {
            [columns, 1]
        };
        if b_batch.size() == 1 && !op.transposed[0] {
            // Every matrix of the batch meets the same B, so the batch is one tall matrix.
            rows *= a_batch.size();
            batch = &[];
        }
        let batches =
            [(a_batch, rows * depth), (b_batch, depth * columns)].map(|(shape, matrix)| {
                let strides = shape
                    .strides_over(batch)
                    .into_iter()
                    .map(|stride| (stride * matrix) as isize);
                Axes::new(batch.iter().copied().zip(strides))
            });
        let paired_depth = pairs::suits(isa, call, depth, columns).then_some(depth);
        let depth = paired_depth.map_or(depth, |depth| depth.div_ceil(2));
        let size = GemmSize {
            batch: batch.iter().product(),
            rows,
            columns,
            depth,
        };

        let panels =
            (size.batch * rows.max(TILE_ROWS)).saturating_mul(columns.div_ceil(panel::width(isa)));
        let cycles = panels.saturating_mul(depth).saturating_add(
            epilogue
                .as_ref()
                .map_or(0, |epilogue| epilogue.cycles(output.size())),
        );
        let workers = machine.workers(cycles);
        let mut formats = [0, 1].map(|input| FloatFormat::of(call.inputs[input]));
        // Reading a wide transposed A in place would touch a new cache line at every step, often
        // all in the same cache set.
        formats[0].is_copied |= op.transposed[0]
            && rows.min(columns) >= MIN_COPIED_SIDE
            && depth * columns >= MIN_COPIED_FOR
            && !size.suits_matrixmultiply(isa);
        if paired_depth.is_some() {
            formats
                .iter_mut()
                .for_each(|format| format.is_copied = true);
        }
        let is_interpreted = epilogue.as_ref().is_some_and(Program::is_interpreted);
        let tiling = Tiling::new(isa, size, formats, workers, cycles, is_interpreted);
        let block_depth = depth.div_ceil(tiling.depth_blocks);
        let block_columns = tiling.block_columns.min(columns);
        let packed_len = if tiling.by_matrixmultiply {
            0
        } else {
            panel::packed_len(isa, block_depth, block_columns)
        };
        let is_buffered =
            |epilogue: &Program| !(tiling.sums_at_once() && epilogue.fits_registers(columns));
        let results_len = if epilogue.as_ref().is_some_and(is_buffered) {
            padded(tiling.chunk_rows.min(rows) * block_columns)
        } else {
            0
        };
        let copied_len = [
            formats[0].scratch_len(tiling.band_rows.min(rows) * block_depth),
            formats[1].scratch_len(block_columns * block_depth),
        ];
        let lens = [
            call.inputs[0].shape.size(),
            call.inputs[1].shape.size(),
            output.size(),
        ];
        Self {
            batches,
            steps: [a_steps, b_steps],
            formats,
            paired_depth,
            tiling,
            exceeds_l2: lens.map(|len| len >= L2_FLOATS),
            prefetches: cycles / size.batch >= MIN_PREFETCH_CYCLES,
            is_shared: workers > 1,
            workers,
            packed_len,
            results_len,
            copied_len,
            worker_step: packed_len + results_len + copied_len[0] + copied_len[1],
            epilogue,
        }
    }

    /// Has it make some rows of the results of `whole`, while other threads make the rest.
    pub fn for_slice_of(mut self, op: &op::MatMul, whole: &OpCall) -> Self {
        if op.transposed[0] {
            self.steps[0][1] = whole.inputs[0].shape[1];
        }
        self.is_shared = true;
        self
    }

    /// Whether this operand (A, B or the result) may be outside a worker's caches: in main memory,
    /// or in another core's.
    fn may_miss(&self, operand: usize) -> bool {
        self.prefetches && (self.exceeds_l2[operand] || self.is_shared)
    }
}

impl Routine for MatMul {
    fn scratch_bytes(&self) -> usize {
        self.workers * self.worker_step * size_of::<f32>()
    }

    fn scratch_shares(&self) -> usize {
        self.workers
    }

    fn space_shares(&mut self, bytes: usize) {
        self.worker_step = bytes / size_of::<f32>();
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let isa = machine.isa;
        // SAFETY: the tasks' blocks of results do not overlap, and each worker has its own scratch.
        unsafe {
            machine.share(self.workers, self.tiling.tasks(), &|claims, worker| {
                Interpreter::with_optional(
                    self.epilogue.as_ref(),
                    isa,
                    operands.for_epilogue(),
                    |epilogue| {
                        let mut worker = Worker::new(self, isa, operands, worker, epilogue);
                        claims.for_each(|task| worker.run(task));
                    },
                );
            });
        }
        Ok(())
    }
}
