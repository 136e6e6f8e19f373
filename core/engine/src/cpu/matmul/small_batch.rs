//! A small batch times a matrix that is too large for the cache. Each weight is used too few times to pay for packing
//! it, so the matrix is read where it lies, along its lines, while the next lines are prefetched.
//!
//! For that the product is turned round. The weights are broadcast, only the batch is packed, and a vector of sums runs
//! down a column of the results. The depth is summed in the same blocks as for a larger batch, so a row's results have
//! the same bits in both.

use alloc::vec::Vec;
use core::ops::Range;

use super::{
    panel::{self, Gemm, Matrix, Rows, Run, TILE_ROWS},
    prefetch::{L2_FLOATS, Prefetcher, Purpose},
    tiling,
};
use crate::{
    backend::OpCall,
    cpu::{
        Isa, Machine, Operands, Routine,
        fused::{Interpreter, Program},
        machine::portion,
        padded,
        simd::{Vector, prefetch, prefetch_to_l2},
        slice_at, slice_at_mut,
    },
    dtype::DType,
    error::Result,
    op,
};

pub(super) const MAX_ROWS: usize = 32;

/// The depth that is summed between two batches of prefetches, where the matrix's lines are columns.
pub(super) const RUN_LEN: usize = 32;

/// The columns in a task then, and the fewest that a matrix must have.
pub(super) const TRANSPOSED_TASK_COLUMNS: usize = 96;

/// Where its lines are rows, this many are read side by side.
pub(super) const LINES_AT_ONCE: usize = 32;

/// The most columns in a task then. Main memory is only fast along long lines.
pub(super) const MAX_TASK_COLUMNS: usize = 1280;

/// The columns whose sums are in registers then, or half as many.
const TILE_COLUMNS: usize = 12;

pub(in crate::cpu) struct SmallBatch {
    pub(super) rows: usize,
    pub(super) depth: usize,
    pub(super) columns: usize,
    /// Whether a line of the matrix in memory is a column.
    is_transposed: bool,
    /// If so, the runs of each block of the depth.
    runs: Vec<Vec<Run>>,
    /// The rows, rounded up to whole vectors.
    pub(super) column_len: usize,
    pub(super) task_columns: usize,
    pub(super) workers: usize,
    /// The packed batch, with which the scratch starts.
    pub(super) packed_len: usize,
    /// Each worker's scratch has a task's results twice: by columns, and then by rows.
    pub(super) results_len: usize,
    epilogue: Option<Program>,
}

pub(super) fn depth_blocks(depth: usize) -> impl Iterator<Item = Range<usize>> {
    let count = tiling::depth_blocks(depth);
    (0..count).map(move |index| portion(depth, count, index))
}

impl SmallBatch {
    pub fn suits(isa: Isa, op: &op::MatMul, call: &OpCall) -> bool {
        let (batch, depth, columns) = op.matrix(&call.inputs, 1);
        // Without vectors, matrixmultiply has the better microkernel.
        !cfg!(target_os = "none")
            && isa != Isa::Portable
            && !op.transposed[0]
            && call.inputs[..2]
                .iter()
                .all(|input| input.dtype == DType::F32)
            && batch.size() == 1
            && depth * columns >= L2_FLOATS
            && depth.min(columns) >= TRANSPOSED_TASK_COLUMNS
            && call.inputs[0].shape.size() <= MAX_ROWS * depth
    }

    pub fn new(
        machine: &Machine,
        op: &op::MatMul,
        call: &OpCall,
        epilogue: Option<Program>,
    ) -> Self {
        let (_, depth, columns) = op.matrix(&call.inputs, 1);
        let rows = call.inputs[0].shape.size() / depth;
        let is_transposed = op.transposed[1];
        let width = panel::width(machine.isa);
        let cycles = rows.max(TILE_ROWS) * (depth * columns / width);
        let workers = machine.workers(cycles);
        let task_columns = if is_transposed {
            TRANSPOSED_TASK_COLUMNS
        } else {
            let tasks = columns.div_ceil(MAX_TASK_COLUMNS).next_multiple_of(workers);
            columns.div_ceil(tasks).next_multiple_of(TILE_COLUMNS)
        };
        let runs_of = |block: Range<usize>| {
            let run = |first: usize| Run {
                a: first,
                b: first * width,
                len: RUN_LEN.min(block.end - first),
            };
            block.clone().step_by(RUN_LEN).map(run).collect()
        };
        let column_len = rows.next_multiple_of(machine.isa.lanes());
        Self {
            rows,
            depth,
            columns,
            is_transposed,
            runs: depth_blocks(depth)
                .filter(|_| is_transposed)
                .map(runs_of)
                .collect(),
            task_columns,
            workers: workers.min(columns.div_ceil(task_columns)),
            column_len,
            packed_len: panel::packed_len(machine.isa, depth, rows),
            results_len: padded(column_len * task_columns),
            epilogue,
        }
    }

    /// Has about `most` columns in a task, a multiple of `grain`, and as many tasks for each worker.
    pub(super) fn with_task_columns(mut self, most: usize, grain: usize) -> Self {
        let tasks = self.columns.div_ceil(most).next_multiple_of(self.workers);
        self.task_columns = self.columns.div_ceil(tasks).next_multiple_of(grain);
        self.results_len = padded(self.column_len * self.task_columns);
        self
    }

    pub(super) fn tasks(&self) -> usize {
        self.columns.div_ceil(self.task_columns)
    }

    /// Empty for a task beyond the last.
    pub(super) fn columns_of(&self, task: usize) -> Range<usize> {
        let first = task * self.task_columns;
        first..self.columns.min(first + self.task_columns)
    }

    /// Leaves these columns of the results in `sums`.
    ///
    /// # Safety
    /// `operands` must be valid with the batch packed, `columns` must be a task's, and `sums` this worker's.
    unsafe fn along_rows(
        &self,
        isa: Isa,
        operands: Operands,
        columns: &Range<usize>,
        sums: *mut f32,
    ) {
        // SAFETY: the worker's scratch has room for the results twice, and the second half is free until they are done.
        unsafe {
            let of_block = sums.add(self.results_len);
            for block in depth_blocks(self.depth) {
                if block.start == 0 {
                    self.sum_block(isa, operands, columns, block, sums);
                    continue;
                }
                self.sum_block(isa, operands, columns, block, of_block);
                let totals = slice_at_mut(sums, 0, self.results_len);
                let terms = slice_at(of_block, 0, self.results_len);
                dispatch!(isa, V => totals.iter_mut().zip(terms).for_each(|(total, term)| *total += term));
            }
        }
    }

    /// # Safety
    /// As for [`along_rows`](Self::along_rows), but `sums` may be either half of the worker's scratch.
    unsafe fn sum_block(
        &self,
        isa: Isa,
        operands: Operands,
        columns: &Range<usize>,
        block: Range<usize>,
        sums: *mut f32,
    ) {
        // SAFETY: the tiles are inside the matrix and the scratch, and each panel has the vectors that are asked for.
        unsafe {
            slice_at_mut(sums, 0, self.results_len).fill(0.0);
            dispatch!(isa, V => for first in block.clone().step_by(LINES_AT_ONCE) {
                for row in (0..self.rows).step_by(2 * V::LANES) {
                    let strip = Strip {
                        weights: operands.input::<f32>(1).add(first * self.columns + columns.start),
                        line_len: self.columns,
                        lines: LINES_AT_ONCE.min(block.end - first),
                        columns: columns.len(),
                        batch: operands.scratch.cast::<f32>().add(row * self.depth + first * 2 * V::LANES),
                        sums: sums.add(row),
                        column_len: self.column_len,
                    };
                    if self.rows - row <= V::LANES {
                        strip.add::<V, TILE_COLUMNS, 1>();
                    } else if V::LANES == 16 {
                        strip.add::<V, TILE_COLUMNS, 2>();
                    } else {
                        strip.add::<V, { TILE_COLUMNS / 2 }, 2>();
                    }
                }
            });
        }
    }

    /// The same for a transposed matrix.
    ///
    /// # Safety
    /// As for [`along_rows`](Self::along_rows).
    unsafe fn along_columns(
        &self,
        isa: Isa,
        operands: Operands,
        columns: &Range<usize>,
        sums: *mut f32,
    ) {
        let height = panel::tile_height(isa, self.rows);
        // SAFETY: the lines are columns of this task, whose results fit in the scratch.
        unsafe {
            for done in (0..columns.len()).step_by(height) {
                let count = height.min(columns.len() - done);
                let lines = operands
                    .input::<f32>(1)
                    .add((columns.start + done) * self.depth);
                let next = lines.wrapping_add(count * self.depth);
                let rows = Rows {
                    groups: 1,
                    per_group: count,
                    a: lines,
                    a_steps: [0, self.depth],
                    c: sums.add(done * self.column_len),
                    c_steps: [0, self.column_len],
                };
                for (block, runs) in depth_blocks(self.depth).zip(&self.runs) {
                    // Each block prefetches its share of the next lines.
                    let mut prefetcher = Prefetcher::default();
                    let share = next.wrapping_add(height * block.start).cast();
                    prefetcher.add(
                        Purpose::Reading,
                        share,
                        [1, size_of::<f32>() * height * block.len()],
                        0,
                    );
                    let gemm = Gemm {
                        accumulate: block.start > 0,
                        ..Gemm::packed(isa, runs, operands.scratch.cast(), self.depth, self.rows)
                    };
                    gemm.run_with(isa, &rows, &mut prefetcher);
                }
            }
        }
    }

    /// Turns a task's sums into rows, and stores them or hands them to the epilogue.
    ///
    /// # Safety
    /// As for [`along_rows`](Self::along_rows), which or whose counterpart must have filled `sums`.
    pub(super) unsafe fn finish(
        &self,
        isa: Isa,
        operands: Operands,
        columns: &Range<usize>,
        sums: *mut f32,
    ) {
        // SAFETY: the second half of the worker's scratch has room for the rows, and these columns of the output are
        // this task's.
        unsafe {
            let (results, row_len) = match self.epilogue {
                Some(_) => (sums.add(self.results_len), columns.len()),
                None => (operands.output::<f32>(0).add(columns.start), self.columns),
            };
            let side = isa.lanes();
            for column in (0..columns.len()).step_by(side) {
                for row in (0..self.rows).step_by(side) {
                    let from = sums.add(column * self.column_len + row);
                    let to = results.add(row * row_len + column);
                    let [down, across] =
                        [self.rows - row, columns.len() - column].map(|left| left.min(side));
                    if [down, across] == [side; 2] {
                        dispatch!(isa, V => V::transpose(from, self.column_len, to, row_len));
                        continue;
                    }
                    for i in 0..down {
                        (0..across).for_each(|j| {
                            *to.add(i * row_len + j) = *from.add(j * self.column_len + i)
                        });
                    }
                }
            }
            if let Some(program) = &self.epilogue {
                Interpreter::with(program, isa, operands.for_epilogue(), |epilogue| {
                    epilogue.run_rows(columns.start, [self.rows, row_len], self.columns, results)
                });
            }
        }
    }

    /// # Safety
    /// `operands` must be valid, and no other thread may use the scratch.
    pub(super) unsafe fn pack_batch(&self, machine: &Machine, operands: Operands) {
        let isa = machine.isa;
        // SAFETY: each task has its own steps of the depth, in the batch and in every panel.
        unsafe {
            machine.split(self.depth, RUN_LEN, self.packed_len / 2, &|steps| {
                let first = operands.input::<f32>(0).add(steps.start);
                let batch = Matrix {
                    first,
                    row_step: 1,
                    column_step: self.depth,
                };
                let to = operands
                    .scratch
                    .cast::<f32>()
                    .add(steps.start * panel::width(isa));
                panel::pack(isa, batch, steps.len(), self.rows, to, self.depth);
            });
        }
    }
}

/// Some lines of the matrix within a task's columns, and the steps of one panel of the batch that meet them.
#[derive(Clone, Copy)]
struct Strip {
    weights: *const f32,
    line_len: usize,
    lines: usize,
    columns: usize,
    batch: *const f32,
    sums: *mut f32,
    column_len: usize,
}

impl Strip {
    /// # Safety
    /// All that the fields describe must be valid, with `VECTORS` vectors in each step of the batch and in each column.
    #[inline(always)]
    unsafe fn add<V: Vector, const COLUMNS: usize, const VECTORS: usize>(self) {
        let whole = self.columns / COLUMNS;
        // SAFETY: the tiles cover the columns.
        unsafe {
            for tile in 0..whole {
                self.add_tile::<V, COLUMNS, VECTORS>(tile * COLUMNS);
            }
            for column in whole * COLUMNS..self.columns {
                self.add_tile::<V, 1, VECTORS>(column);
            }
        }
    }

    /// # Safety
    /// As for [`add`](Self::add), and the tile's columns must be among the strip's.
    #[inline(always)]
    unsafe fn add_tile<V: Vector, const COLUMNS: usize, const VECTORS: usize>(self, first: usize) {
        // SAFETY: the caller guarantees the tile. Prefetches may go anywhere.
        unsafe {
            let place =
                |i: usize, j: usize| self.sums.add((first + i) * self.column_len + j * V::LANES);
            let mut sums = [[V::splat(0.0); VECTORS]; COLUMNS];
            for i in 0..COLUMNS {
                for j in 0..VECTORS {
                    sums[i][j] = V::load(place(i, j));
                }
            }
            for line in 0..self.lines {
                let weights = self.weights.add(line * self.line_len + first);
                prefetch(weights.wrapping_add(3 * TILE_COLUMNS));
                prefetch_to_l2(weights.wrapping_add(LINES_AT_ONCE * self.line_len));
                let mut batch = [V::splat(0.0); VECTORS];
                for j in 0..VECTORS {
                    batch[j] = V::load(self.batch.add((2 * line + j) * V::LANES));
                }
                for i in 0..COLUMNS {
                    let weight = V::splat(*weights.add(i));
                    for j in 0..VECTORS {
                        sums[i][j] = weight.mul_add(batch[j], sums[i][j]);
                    }
                }
            }
            for i in 0..COLUMNS {
                for j in 0..VECTORS {
                    sums[i][j].store(place(i, j));
                }
            }
        }
    }
}

impl Routine for SmallBatch {
    fn scratch_bytes(&self) -> usize {
        (self.packed_len + 2 * self.workers * self.results_len) * size_of::<f32>()
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let isa = machine.isa;
        // SAFETY: each task has its own columns of the results, and each worker its own scratch.
        unsafe {
            self.pack_batch(machine, operands);
            machine.parallel(self.workers, self.tasks(), &|task, worker| {
                let columns = self.columns_of(task);
                let sums = operands
                    .scratch
                    .cast::<f32>()
                    .add(self.packed_len + 2 * worker * self.results_len);
                if self.is_transposed {
                    self.along_columns(isa, operands, &columns, sums);
                } else {
                    self.along_rows(isa, operands, &columns, sums);
                }
                self.finish(isa, operands, &columns, sums);
            });
        }
        Ok(())
    }
}
