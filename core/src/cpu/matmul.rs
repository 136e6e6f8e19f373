//! The matrix product, cut into blocks that stay in cache, with an optional formula on each result.

use core::ops::Range;

use super::{
    Isa, Machine, Operands, Routine,
    formula::{Program, Session},
    machine::{balanced, portion},
    odometer::Axes,
    padded,
    panel::{self, Matrix, Product, Rows, Run, TILE_ROWS},
};
use crate::{Result, backend::Call, op};

/// The longest stretch of the sum that is done in registers. It fixes the order of the additions.
const MAX_DEPTH: usize = 320;

/// The floats in a packed block of B, and in a block of results: a quarter of a second-level cache.
const BLOCK: usize = if cfg!(target_os = "none") { 1 << 10 } else { 1 << 15 };

pub(super) struct MatMul {
    /// Where each matrix of the batch starts in A and in B.
    batches: [Axes; 2],
    batch_count: usize,
    rows: usize,
    columns: usize,
    depth: usize,
    /// The steps between rows and between columns, of A and of B.
    steps: [[usize; 2]; 2],
    /// A task is one block of columns over one part of the rows, which it does a chunk at a time.
    depth_blocks: usize,
    block_columns: usize,
    row_parts: usize,
    chunk_rows: usize,
    workers: usize,
    /// Each worker's scratch: a packed block, and then a block of results for the epilogue.
    packed_len: usize,
    results_len: usize,
    epilogue: Option<Program>,
}

impl MatMul {
    pub fn new(machine: &Machine, op: &op::MatMul, call: &Call, epilogue: Option<Program>) -> Self {
        let ((a_batch, mut rows, depth), (b_batch, _, columns)) =
            (op.matrix(&call.inputs, 0), op.matrix(&call.inputs, 1));
        let output = call.outputs[0].shape;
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
        let batch_count: usize = batch.iter().product();

        let width = panel::width(machine.isa);
        let sums = (batch_count * rows.max(TILE_ROWS)).saturating_mul(columns.next_multiple_of(width));
        let cycles = (sums.saturating_mul(depth) / width)
            .saturating_add(epilogue.as_ref().map_or(0, |e| e.cycles(output.size())));
        let workers = machine.workers(cycles);
        let wanted = balanced(workers, cycles).div_ceil(batch_count);

        let depth_blocks = depth.div_ceil(MAX_DEPTH).max(1);
        let block_depth = depth.div_ceil(depth_blocks).max(1);
        let mut column_blocks = columns.div_ceil((BLOCK / block_depth).clamp(width, 1024));
        // Every part of the rows packs B anew, so with few rows it is the columns that are shared out.
        if rows <= 16 * TILE_ROWS && column_blocks < wanted {
            column_blocks = wanted.min(columns.div_ceil(4 * width)).max(column_blocks);
        }
        let block_columns = columns.div_ceil(column_blocks).next_multiple_of(if column_blocks > 1 {
            4 * width
        } else {
            width
        });
        let column_blocks = columns.div_ceil(block_columns);

        let most_rows = (BLOCK
            / if depth_blocks > 1 { block_columns } else { 2 * block_columns.max(block_depth / 2) })
        .max(TILE_ROWS);
        let (tiles, tiles_per_chunk) = (rows.div_ceil(TILE_ROWS), most_rows / TILE_ROWS);
        let mut row_parts = wanted.div_ceil(column_blocks).max(if depth_blocks > 1 {
            tiles.div_ceil(tiles_per_chunk)
        } else {
            1
        });
        let tasks = |row_parts| row_parts * column_blocks * batch_count;
        if tasks(row_parts) < 8 * workers && !tasks(row_parts).is_multiple_of(workers) {
            row_parts = row_parts.next_multiple_of(workers);
        }
        let row_parts = row_parts.min(tiles);
        let chunk_rows = TILE_ROWS * tiles_per_chunk.min(tiles.div_ceil(row_parts));

        let packed_len = if machine.isa == Isa::Portable {
            0
        } else {
            panel::packed_len(machine.isa, block_depth, block_columns)
        };
        let results_len =
            if epilogue.is_some() { padded(chunk_rows.min(rows) * block_columns.min(columns)) } else { 0 };
        Self {
            batches,
            batch_count,
            rows,
            columns,
            depth,
            steps: [a_steps, b_steps],
            depth_blocks,
            block_columns,
            row_parts,
            chunk_rows,
            workers,
            packed_len,
            results_len,
            epilogue,
        }
    }

    /// # Safety
    /// `at` holds the operands, and no other thread has this task or this worker's scratch.
    unsafe fn task(
        &self,
        isa: Isa,
        at: Operands,
        task: usize,
        worker: usize,
        mut epilogue: Option<&mut Session>,
    ) {
        let column_blocks = self.columns.div_ceil(self.block_columns);
        let (batch, row_part) =
            (task / column_blocks / self.row_parts, task / column_blocks % self.row_parts);
        let first_column = task % column_blocks * self.block_columns;
        let columns = self.block_columns.min(self.columns - first_column);
        let tiles = portion(self.rows.div_ceil(TILE_ROWS), self.row_parts, row_part);
        let part = tiles.start * TILE_ROWS..self.rows.min(tiles.end * TILE_ROWS);

        let [a, b] = [0, 1].map(|input| Matrix {
            first: at.input::<f32>(input).wrapping_offset(self.batches[input].at(batch).offset),
            row_step: self.steps[input][0],
            column_step: self.steps[input][1],
        });
        let packed = at.scratch.cast::<f32>().wrapping_add(worker * (self.packed_len + self.results_len));
        for first_row in part.clone().step_by(self.chunk_rows) {
            let rows = self.chunk_rows.min(part.end - first_row);
            let position = (batch * self.rows + first_row) * self.columns + first_column;
            let (c, c_step) = match epilogue {
                Some(_) => (packed.wrapping_add(self.packed_len), columns),
                None => (at.output::<f32>(0).wrapping_add(position), self.columns),
            };
            let block =
                Block { a: a.skip(first_row, 0), b: b.skip(0, first_column), c, c_step, rows, columns };
            // SAFETY: the block lies inside the matrices, and its results belong to this task.
            unsafe {
                if isa == Isa::Portable {
                    block.portable(self.depth);
                } else {
                    for index in 0..self.depth_blocks {
                        let is_packed = self.depth_blocks == 1 && first_row > part.start;
                        block.multiply(isa, portion(self.depth, self.depth_blocks, index), packed, is_packed);
                    }
                }
                match &mut epilogue {
                    Some(session) if columns == self.columns => session.run(position, rows * columns, c),
                    Some(session) => (0..rows).for_each(|row| {
                        session.run(position + row * self.columns, columns, c.add(row * columns))
                    }),
                    None => {}
                }
            }
        }
    }
}

impl Matrix {
    fn skip(self, rows: usize, columns: usize) -> Self {
        Self { first: self.first.wrapping_add(rows * self.row_step + columns * self.column_step), ..self }
    }
}

/// A block of results, and the rows of A and columns of B that make it.
struct Block {
    a: Matrix,
    b: Matrix,
    c: *mut f32,
    c_step: usize,
    rows: usize,
    columns: usize,
}

impl Block {
    /// Adds one stretch of the sum; the first replaces what C held.
    unsafe fn multiply(&self, isa: Isa, stretch: Range<usize>, packed: *mut f32, is_packed: bool) {
        let (depth, a) = (stretch.len(), self.a.skip(0, stretch.start));
        let runs = [Run { a: 0, b: 0, len: depth }];
        let product = Product::packed(isa, &runs, packed, depth, self.columns);
        let rows = Rows {
            groups: 1,
            per_group: self.rows,
            a: a.first,
            a_steps: [0, a.row_step],
            c: self.c,
            c_steps: [0, self.c_step],
        };
        // SAFETY: the caller's promise.
        unsafe {
            if !is_packed {
                panel::pack(isa, self.b.skip(stretch.start, 0), depth, self.columns, packed, depth);
            }
            Product { a_step: a.column_step, accumulate: stretch.start > 0, ..product }.run(isa, &rows);
        }
    }

    /// For processors that have no kernel here. It allocates a packing buffer of its own.
    unsafe fn portable(&self, depth: usize) {
        let Self { a, b, c, c_step, rows, columns } = *self;
        let [a_row, a_column, b_row, b_column] =
            [a.row_step, a.column_step, b.row_step, b.column_step].map(|step| step as isize);
        // SAFETY: the caller's promise. With a factor of zero, C is not read.
        unsafe {
            matrixmultiply::sgemm(
                rows,
                depth,
                columns,
                1.0,
                a.first,
                a_row,
                a_column,
                b.first,
                b_row,
                b_column,
                0.0,
                c,
                c_step as isize,
                1,
            );
        }
    }
}

impl Routine for MatMul {
    fn scratch_bytes(&self) -> usize {
        self.workers * (self.packed_len + self.results_len) * size_of::<f32>()
    }

    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let (isa, tasks) =
            (machine.isa, self.batch_count * self.row_parts * self.columns.div_ceil(self.block_columns));
        // SAFETY: the tasks' blocks of results do not overlap, and each worker has its own scratch.
        unsafe {
            machine.parallel(self.workers, tasks, &|task, worker| {
                Session::with_any(self.epilogue.as_ref(), isa, at.of_epilogue(), |epilogue| {
                    self.task(isa, at, task, worker, epilogue)
                });
            });
        }
        Ok(())
    }
}
