//! The matrix product, cut into blocks that stay in cache, with an optional formula on each result.

use super::{
    Isa, Machine, Operands, Routine,
    ahead::{Ahead, FAR},
    formula::{Program, Session},
    machine::{balanced, portion},
    odometer::Axes,
    padded,
    panel::{self, Matrix, Product, Repeat, Rows, Run, TILE_ROWS},
    widen::Floats,
};
use crate::{
    Result,
    backend::{Address, Call},
    op,
};

/// The longest stretch of the sum that is done in registers. It fixes the order of the additions.
const MAX_DEPTH: usize = 320;

/// The floats in a packed block of B, and in a block of results: a quarter of a second-level cache.
const BLOCK: usize = if cfg!(target_os = "none") { 1 << 10 } else { 1 << 15 };

/// From this size in all three directions, packing both operands pays, as matrixmultiply does.
const LARGE: usize = 1536;

const FEW_ROWS: usize = 16 * TILE_ROWS;

/// The fewest steps of the sum between fetches, when there is something to fetch.
const RUN: usize = 32;

pub(super) struct MatMul {
    /// Where each matrix of the batch starts in A and in B.
    batches: [Axes; 2],
    size: Size,
    /// The steps between rows and between columns, of A and of B.
    steps: [[usize; 2]; 2],
    floats: [Floats; 2],
    cuts: Cuts,
    workers: usize,
    /// Each worker's scratch: a packed block, a block of results for the epilogue, and widened blocks of A and B.
    packed_len: usize,
    results_len: usize,
    widened_len: [usize; 2],
    epilogue: Option<Program>,
}

#[derive(Clone, Copy)]
struct Size {
    batch: usize,
    rows: usize,
    columns: usize,
    depth: usize,
}

/// A task is one block of columns over one part of the rows, which it does a chunk at a time.
struct Cuts {
    by_matrixmultiply: bool,
    depth_blocks: usize,
    block_columns: usize,
    row_parts: usize,
    chunk_rows: usize,
    /// A chunk meets each block of B this many rows at a time, so that they stay in cache.
    band_rows: usize,
}

impl Cuts {
    fn is_large(Size { rows, columns, depth, .. }: Size) -> bool {
        rows.min(columns).min(depth) >= LARGE
    }

    fn by_matrixmultiply(isa: Isa, size: Size) -> bool {
        Self::is_large(size) || isa == Isa::Portable
    }

    /// Only the cuts of the depth change the result, and they do not depend on the threads.
    fn new(isa: Isa, size: Size, floats: [Floats; 2], workers: usize, cycles: usize) -> Self {
        let Size { batch, rows, columns, depth } = size;
        let (is_large, width) = (Self::is_large(size), panel::width(isa));
        let (block, wanted) = (
            if is_large {
                8 * BLOCK
            } else if rows > FEW_ROWS && depth > MAX_DEPTH {
                2 * BLOCK
            } else {
                BLOCK
            },
            balanced(workers, cycles).div_ceil(batch),
        );
        let depth_blocks = depth.div_ceil(MAX_DEPTH).max(1);
        let block_depth = depth.div_ceil(depth_blocks).max(1);

        let mut column_blocks = columns.div_ceil((block / block_depth).clamp(width, 1024));
        // Every part of the rows packs B anew, so with few rows it is the columns that are shared out.
        if rows <= FEW_ROWS {
            column_blocks = wanted.min(columns.div_ceil(4 * width)).max(column_blocks);
        }
        // Whole strips suit the epilogue.
        let block_columns = columns.div_ceil(column_blocks).next_multiple_of(if column_blocks > 1 {
            4 * width
        } else {
            width
        });
        let column_blocks = columns.div_ceil(block_columns);

        // A packed block that holds the whole depth serves many short chunks. Otherwise a part is one tall chunk.
        let repacks = depth_blocks > 1;
        let row_len = match repacks {
            true if is_large && floats[0].is_copied => block_columns.max(block_depth),
            true => block_columns,
            false => block_depth.max(2 * block_columns),
        };
        let chunk_tiles = (block / row_len / TILE_ROWS).max(1);
        let tiles = rows.div_ceil(TILE_ROWS);
        let least_parts = if repacks { tiles.div_ceil(chunk_tiles) } else { 1 };
        let mut row_parts = least_parts.max(if is_large { workers } else { wanted }.div_ceil(column_blocks));
        let tasks = row_parts * column_blocks * batch;
        if tasks < 8 * workers && !tasks.is_multiple_of(workers) {
            row_parts = row_parts.next_multiple_of(workers);
        }
        let row_parts = row_parts.min(tiles);
        let chunk_rows = TILE_ROWS * chunk_tiles.min(tiles.div_ceil(row_parts));
        let by_matrixmultiply = Self::by_matrixmultiply(isa, size);
        // It cuts the depth itself, unless the operands have to be widened first.
        let is_whole = by_matrixmultiply && !floats[0].is_narrow && !floats[1].is_narrow;
        Self {
            by_matrixmultiply,
            depth_blocks: if is_whole { 1 } else { depth_blocks },
            block_columns,
            row_parts,
            chunk_rows,
            band_rows: if by_matrixmultiply {
                chunk_rows
            } else {
                chunk_rows.min((BLOCK / block_depth).next_multiple_of(TILE_ROWS))
            },
        }
    }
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
            op.transposed[0] && rows >= 64 && columns >= 64 && !Cuts::by_matrixmultiply(isa, size);
        let cuts = Cuts::new(isa, size, floats, workers, cycles);
        let block_depth = depth.div_ceil(cuts.depth_blocks);
        let packed_len =
            if cuts.by_matrixmultiply { 0 } else { panel::packed_len(isa, block_depth, cuts.block_columns) };
        let results_len = if epilogue.is_some() {
            padded(cuts.chunk_rows.min(rows) * cuts.block_columns.min(columns))
        } else {
            0
        };
        let widened_len = [
            floats[0].scratch_len(cuts.band_rows.min(rows) * block_depth),
            floats[1].scratch_len(cuts.block_columns.min(columns) * block_depth),
        ];
        let steps = [a_steps, b_steps];
        Self { batches, size, steps, floats, cuts, workers, packed_len, results_len, widened_len, epilogue }
    }

    /// Has a block of A or B fetched, if that operand is large.
    fn fetch(&self, ahead: &mut Ahead, input: usize, first: Address, size: [usize; 2]) {
        let (steps, bytes) = (self.steps[input], if self.floats[input].is_narrow { 2 } else { 4 });
        if self.size.depth * [self.size.rows, self.size.columns][input] >= FAR {
            let along = usize::from(steps[1] == 1);
            ahead.add(first, [size[1 - along], size[along] * bytes], steps[1 - along] * bytes);
        }
    }

    fn worker_len(&self) -> usize {
        self.packed_len + self.results_len + self.widened_len[0] + self.widened_len[1]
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
        let column_blocks = self.size.columns.div_ceil(self.cuts.block_columns);
        let (batch, row_part) =
            (task / column_blocks / self.cuts.row_parts, task / column_blocks % self.cuts.row_parts);
        let first_column = task % column_blocks * self.cuts.block_columns;
        let columns = self.cuts.block_columns.min(self.size.columns - first_column);
        let tiles = portion(self.size.rows.div_ceil(TILE_ROWS), self.cuts.row_parts, row_part);
        let part = tiles.start * TILE_ROWS..self.size.rows.min(tiles.end * TILE_ROWS);

        let packed = at.scratch.cast::<f32>().wrapping_add(worker * self.worker_len());
        let starts = [0, 1].map(|input| self.batches[input].at(batch).offset as usize);
        let place = |input: usize, [row, column]: [usize; 2]| {
            let steps = self.steps[input];
            self.floats[input].at(at.inputs[input], starts[input] + row * steps[0] + column * steps[1])
        };
        let operand = |input: usize, corner, size| {
            let scratch =
                packed.wrapping_add(self.packed_len + self.results_len + input * self.widened_len[0]);
            // SAFETY: every block that is asked for lies inside its matrix, and the scratch is this worker's.
            unsafe { self.floats[input].matrix(isa, place(input, corner), self.steps[input], size, scratch) }
        };
        for first_row in part.clone().step_by(self.cuts.chunk_rows) {
            let rows = self.cuts.chunk_rows.min(part.end - first_row);
            let position = (batch * self.size.rows + first_row) * self.size.columns + first_column;
            let (c, c_step) = match epilogue {
                Some(_) => (packed.wrapping_add(self.packed_len), columns),
                None => (at.output::<f32>(0).wrapping_add(position), self.size.columns),
            };
            // SAFETY: the blocks lie inside the matrices, and their results belong to this task.
            unsafe {
                for index in 0..self.cuts.depth_blocks {
                    let stretch = portion(self.size.depth, self.cuts.depth_blocks, index);
                    let (depth, accumulate) = (stretch.len(), index > 0);
                    let b = || operand(1, [stretch.start, first_column], [depth, columns]);
                    if self.cuts.by_matrixmultiply {
                        let a = operand(0, [first_row, stretch.start], [rows, depth]);
                        Block { a, c, c_step, rows, columns, depth, accumulate }.by_matrixmultiply(b());
                        continue;
                    }
                    if self.cuts.depth_blocks > 1 || first_row == part.start {
                        panel::pack(isa, b(), depth, columns, packed, depth);
                    }
                    let is_last = index + 1 == self.cuts.depth_blocks;
                    for band in (0..rows).step_by(self.cuts.band_rows) {
                        let (band_rows, mut ahead) = (self.cuts.band_rows.min(rows - band), Ahead::default());
                        let mut next = [first_row + band + band_rows, stretch.start];
                        if band + band_rows == rows && !is_last {
                            next = [first_row, stretch.end];
                            self.fetch(
                                &mut ahead,
                                1,
                                place(1, [stretch.end, first_column]),
                                [depth, columns],
                            );
                        }
                        self.fetch(&mut ahead, 0, place(0, next), [band_rows.min(part.end - next[0]), depth]);
                        if let (true, Some(session)) = (is_last, &mut epilogue) {
                            let width = self.size.columns;
                            session.fetch_with(
                                &mut ahead,
                                position + band * width,
                                [band_rows, columns],
                                width,
                            );
                        }
                        let (a, c) = (
                            operand(0, [first_row + band, stretch.start], [band_rows, depth]),
                            c.add(band * c_step),
                        );
                        Block { a, c, c_step, rows: band_rows, columns, depth, accumulate }
                            .by_panels(isa, packed, &mut ahead);
                    }
                }
                match &mut epilogue {
                    Some(session) if columns == self.size.columns => session.run(position, rows * columns, c),
                    Some(session) => {
                        (0..rows).for_each(|row| {
                            session.run(position + row * self.size.columns, columns, c.add(row * columns))
                        });
                    }
                    None => {}
                }
            }
        }
    }
}

/// A block of results, and one stretch of the rows of A that make it.
struct Block {
    a: Matrix,
    c: *mut f32,
    c_step: usize,
    rows: usize,
    columns: usize,
    depth: usize,
    /// Whether to add to C, rather than replace it.
    accumulate: bool,
}

impl Block {
    unsafe fn by_panels(&self, isa: Isa, packed: *const f32, ahead: &mut Ahead) {
        let (a, most) = (self.a, if ahead.is_empty() { MAX_DEPTH } else { RUN.max(self.depth / 5) });
        let count = self.depth.div_ceil(most).max(1);
        let runs: [Run; 6] = core::array::from_fn(|index| {
            let stretch = portion(self.depth, count, index);
            Run { a: stretch.start * a.column_step, b: stretch.start * panel::width(isa), len: stretch.len() }
        });
        let product = Product::packed(isa, &runs[..count], packed, self.depth, self.columns);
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
            Product { a_step: a.column_step, accumulate: self.accumulate, ..product }.run_with(
                isa,
                &rows,
                Repeat::ONCE,
                ahead,
            )
        };
    }

    /// This allocates a packing buffer, outside the ledger.
    unsafe fn by_matrixmultiply(&self, b: Matrix) {
        let Self { a, c, c_step, rows, columns, depth, accumulate } = *self;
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
                f32::from(accumulate),
                c,
                c_step as isize,
                1,
            );
        }
    }
}

impl Routine for MatMul {
    fn scratch_bytes(&self) -> usize {
        self.workers * self.worker_len() * size_of::<f32>()
    }

    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let (isa, tasks) = (
            machine.isa,
            self.size.batch * self.cuts.row_parts * self.size.columns.div_ceil(self.cuts.block_columns),
        );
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
