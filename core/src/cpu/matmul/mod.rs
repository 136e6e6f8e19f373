//! The matrix product, cut into blocks that stay in cache, with an optional formula on each result.

mod block;
pub(super) mod panel;
pub(super) mod prefetch;
#[cfg(test)]
mod tests;
mod tiling;
mod worker;

use panel::TILE_ROWS;
use prefetch::FAR;
use tiling::{Cuts, Size};
use worker::Worker;

use super::{Machine, Operands, Routine,  fused::{Program, Session}, movement::odometer::Axes, padded, mixed_precision::Floats};
use crate::{Result, backend::Call, op};

/// The rows and columns from which it pays to copy a transposed A.
const MIN_COPIED: usize = 64;

pub(super) struct MatMul {
    /// Where each matrix of the batch starts in A and in B.
    batches: [Axes; 2],
    /// The steps between rows and between columns, of A and of B.
    steps: [[usize; 2]; 2],
    floats: [Floats; 2],
    cuts: Cuts,
    /// Whether A, B and the results are too large for the second-level cache.
    is_far: [bool; 3],
    /// Each matrix of the batch takes long enough for fetching ahead to pay.
    fetches: bool,
    workers: usize,
    /// Each worker's scratch: a packed block, results for the epilogue, and copied blocks of A and B.
    packed_len: usize,
    results_len: usize,
    copied_len: [usize; 2],
    /// The floats from one worker's scratch to the next.
    worker_step: usize,
    epilogue: Option<Program>,
}

impl MatMul {
    pub fn new(machine: &Machine, op: &op::MatMul, call: &Call, epilogue: Option<Program>) -> Self {
        let ((a_batch, mut rows, depth), (b_batch, _, columns)) =
            (op.matrix(&call.inputs, 0), op.matrix(&call.inputs, 1));
        let (isa, output) = (machine.isa, call.outputs[0].shape);
        let mut batch = &output[..output.rank() - 2];
        let a_steps = if op.transposed[0] { [1, rows] } else { [depth, 1] };
        let b_steps = if op.transposed[1] { [1, depth] } else { [columns, 1] };
        if b_batch.size() == 1 && !op.transposed[0] {
            (rows, batch) = (rows * a_batch.size(), &[]);
        }
        let batches = [(a_batch, rows * depth), (b_batch, depth * columns)].map(|(shape, matrix)| {
            let strides = shape.strides_over(batch).into_iter().map(|stride| (stride * matrix) as isize);
            Axes::new(batch.iter().copied().zip(strides))
        });
        let size = Size { batch: batch.iter().product(), rows, columns, depth };

        let panels = (size.batch * rows.max(TILE_ROWS)).saturating_mul(columns.div_ceil(panel::width(isa)));
        let cycles = panels
            .saturating_mul(depth)
            .saturating_add(epilogue.as_ref().map_or(0, |epilogue| epilogue.cycles(output.size())));
        let workers = machine.workers(cycles);
        let mut floats = [0, 1].map(|input| Floats::of(call.inputs[input]));
        // Read down its columns, a wide A would take a cache line for each step, often all from one set.
        floats[0].is_copied |=
            op.transposed[0] && rows.min(columns) >= MIN_COPIED && !size.suits_matrixmultiply(isa);
        let cuts = Cuts::new(isa, size, floats, workers, cycles);
        let (block_depth, block_columns) =
            (depth.div_ceil(cuts.depth_blocks), cuts.block_columns.min(columns));
        let packed_len =
            if cuts.by_matrixmultiply { 0 } else { panel::packed_len(isa, block_depth, block_columns) };
        let results_len =
            if epilogue.is_some() { padded(cuts.chunk_rows.min(rows) * block_columns) } else { 0 };
        let copied_len = [
            floats[0].scratch_len(cuts.band_rows.min(rows) * block_depth),
            floats[1].scratch_len(block_columns * block_depth),
        ];
        let lens = [call.inputs[0].shape.size(), call.inputs[1].shape.size(), output.size()];
        Self {
            batches,
            steps: [a_steps, b_steps],
            floats,
            cuts,
            is_far: lens.map(|len| len >= FAR),
            fetches: cycles / size.batch >= 1 << 12,
            workers,
            packed_len,
            results_len,
            copied_len,
            worker_step: packed_len + results_len + copied_len[0] + copied_len[1],
            epilogue,
        }
    }

    /// Whether A, B or the results may be outside a worker's caches: in main memory, or with another core.
    fn may_miss(&self, operand: usize) -> bool {
        self.fetches && (self.is_far[operand] || self.workers > 1)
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

    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let isa = machine.isa;
        // SAFETY: the tasks' blocks of results do not overlap, and each worker has its own scratch.
        unsafe {
            machine.share(self.workers, self.cuts.tasks(), &|claims, worker| {
                Session::with_any(self.epilogue.as_ref(), isa, at.of_epilogue(), |epilogue| {
                    let mut worker = Worker::new(self, isa, at, worker, epilogue);
                    claims.for_each(|task| worker.run(task));
                });
            });
        }
        Ok(())
    }
}
