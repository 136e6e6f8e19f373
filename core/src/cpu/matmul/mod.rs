//! The matrix product, cut into blocks that stay in cache, with an optional formula on each result.

mod cuts;

use core::ops::Range;

use cuts::{Cuts, Size, Task};

use super::{
    Isa, Machine, Operands, Routine,
    ahead::{Ahead, FAR, Purpose},
    formula::{Program, Session},
    machine::portion,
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

/// The fewest steps of the sum between fetches, when there is something to fetch.
const RUN: usize = 16;

pub(super) struct MatMul {
    /// Where each matrix of the batch starts in A and in B.
    batches: [Axes; 2],
    /// The steps between rows and between columns, of A and of B.
    steps: [[usize; 2]; 2],
    floats: [Floats; 2],
    cuts: Cuts,
    /// Whether A, B and the results are too large for the second-level cache.
    is_far: [bool; 3],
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
            op.transposed[0] && rows >= 64 && columns >= 64 && !size.suits_matrixmultiply(isa);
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
        self.is_far[operand] || self.workers > 1
    }
}

/// One thread's part in one run of a product.
struct Worker<'a, 'b> {
    product: &'a MatMul,
    isa: Isa,
    at: Operands<'a>,
    scratch: *mut f32,
    epilogue: Option<&'a mut Session<'b>>,
    /// Where the block that is packed in the scratch came from.
    packed: Option<Address>,
    /// Where the current task's matrices start in A and in B.
    starts: [usize; 2],
}

impl Worker<'_, '_> {
    fn place(&self, input: usize, [row, column]: [usize; 2]) -> Address {
        let steps = self.product.steps[input];
        self.product.floats[input]
            .at(self.at.inputs[input], self.starts[input] + row * steps[0] + column * steps[1])
    }

    /// # Safety
    /// The block lies inside its matrix.
    unsafe fn block(&self, input: usize, corner: [usize; 2], size: [usize; 2]) -> Matrix {
        let MatMul { floats, steps, packed_len, results_len, copied_len, .. } = self.product;
        let scratch = self.scratch.wrapping_add(packed_len + results_len + input * copied_len[0]);
        // SAFETY: the caller's promise, and the scratch is this worker's.
        unsafe { floats[input].matrix(self.isa, self.place(input, corner), steps[input], size, scratch) }
    }

    fn fetch(&self, ahead: &mut Ahead, input: usize, corner: [usize; 2], size: [usize; 2]) {
        let (steps, bytes) =
            (self.product.steps[input], if self.product.floats[input].is_narrow { 2 } else { 4 });
        if self.product.may_miss(input) {
            let along = usize::from(steps[1] == 1);
            let lines = [size[1 - along], size[along] * bytes];
            ahead.add(Purpose::Reading, self.place(input, corner), lines, steps[1 - along] * bytes);
        }
    }

    /// # Safety
    /// `at` holds the operands, and no other thread has this task or this worker's scratch.
    unsafe fn run(&mut self, task: &Task) {
        let cuts = &self.product.cuts;
        self.starts = [0, 1].map(|input| self.product.batches[input].at(task.batch).offset as usize);
        for first_row in task.rows.clone().step_by(cuts.chunk_rows) {
            let chunk = first_row..task.rows.end.min(first_row + cuts.chunk_rows);
            for index in 0..cuts.depth_blocks {
                // SAFETY: the caller's promise.
                unsafe { self.add_stretch(task, &chunk, portion(cuts.size.depth, cuts.depth_blocks, index)) };
            }
        }
    }

    /// Adds one stretch of the sum to a chunk's results, and hands them to the epilogue after the last.
    unsafe fn add_stretch(&mut self, task: &Task, chunk: &Range<usize>, stretch: Range<usize>) {
        let MatMul { cuts, is_far, workers, packed_len, .. } = self.product;
        let (isa, width, depth, columns) = (self.isa, cuts.size.columns, stretch.len(), task.columns.len());
        let (b_corner, is_last) = ([stretch.start, task.columns.start], stretch.end == cuts.size.depth);
        // SAFETY: the blocks lie inside the matrices, and their results belong to this task.
        unsafe {
            let mut unpacked = None;
            if !cuts.by_matrixmultiply && self.packed.replace(self.place(1, b_corner)) != self.packed {
                let b = self.block(1, b_corner, [depth, columns]);
                // Main memory must be read along its rows, so a block that nothing has fetched is packed first.
                let is_near = !is_far[1] || stretch.start > 0;
                match b.column_step == 1 && is_near && chunk.len() >= TILE_ROWS {
                    true => unpacked = Some(b),
                    false => panel::pack(isa, b, depth, columns, self.scratch, depth),
                }
            }
            for first_row in chunk.clone().step_by(cuts.band_rows) {
                let rows = cuts.band_rows.min(chunk.end - first_row);
                let position = (task.batch * cuts.size.rows + first_row) * width + task.columns.start;
                let (c, c_step) = match self.epilogue {
                    Some(_) => (self.scratch.add(packed_len + (first_row - chunk.start) * columns), columns),
                    None => (self.at.output::<f32>(0).add(position), width),
                };
                let a = self.block(0, [first_row, stretch.start], [rows, depth]);
                let block = Block { a, c, c_step, rows, columns, depth, accumulate: stretch.start > 0 };
                if cuts.by_matrixmultiply {
                    block.by_matrixmultiply(self.block(1, b_corner, [depth, columns]));
                } else {
                    let (mut ahead, next_row) = (Ahead::default(), first_row + rows);
                    if !is_last && is_far[1] {
                        // Each band fetches its share of the next block of B.
                        let share = |row: usize| (row - chunk.start) * depth / chunk.len();
                        let (from, to) = (share(first_row), share(next_row));
                        self.fetch(
                            &mut ahead,
                            1,
                            [stretch.end + from, task.columns.start],
                            [to - from, columns],
                        );
                    }
                    let next = match (next_row < chunk.end, is_last) {
                        (true, _) => [next_row, stretch.start],
                        (false, false) => [chunk.start, stretch.end],
                        (false, true) => [next_row, 0],
                    };
                    let next_rows = cuts.band_rows.min(task.rows.end - next[0]);
                    self.fetch(&mut ahead, 0, next, [next_rows, depth]);
                    match &mut self.epilogue {
                        Some(session) if self.product.may_miss(2) && is_last => {
                            session.fetch_with(&mut ahead, position, [rows, columns], width)
                        }
                        None if self.product.may_miss(2) && stretch.start == 0 && next[0] == next_row => {
                            let first = c.wrapping_add(rows * width).cast();
                            ahead.add(Purpose::Writing, first, [next_rows, 4 * columns], 4 * width);
                        }
                        _ => {}
                    }
                    let is_fetched = is_far[1] || *workers == 1;
                    block.by_panels(isa, self.scratch, unpacked.take(), is_fetched, &mut ahead);
                }
                if let (true, Some(session)) = (is_last, &mut self.epilogue) {
                    session.run_rows(position, [rows, columns], width, c);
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
    /// With the B at `packed`, which is first put there if it is still `unpacked`.
    unsafe fn by_panels(
        &self,
        isa: Isa,
        packed: *mut f32,
        unpacked: Option<Matrix>,
        is_fetched: bool,
        ahead: &mut Ahead,
    ) {
        let width = panel::width(isa);
        // SAFETY: the caller's promise.
        unsafe {
            let Some(b) = unpacked else { return self.multiply(isa, 0..self.columns, packed, None, ahead) };
            let whole = self.columns - self.columns % width;
            if whole < self.columns {
                let rest = Matrix { first: b.first.add(whole), ..b };
                panel::pack(
                    isa,
                    rest,
                    self.depth,
                    self.columns - whole,
                    packed.add(whole * self.depth),
                    self.depth,
                );
            }
            // Another core may hold B, so each panel fetches the next.
            let last = if is_fetched { 0 } else { whole.saturating_sub(width) };
            for first in (0..last).step_by(width) {
                let mut next = Ahead::default();
                let bytes = size_of::<f32>();
                next.add(
                    Purpose::Reading,
                    b.first.add(first + 2 * width - 1).cast(),
                    [self.depth, 1],
                    b.row_step * bytes,
                );
                self.multiply(isa, first..first + width, packed, unpacked, &mut next);
            }
            self.multiply(isa, last..self.columns, packed, unpacked, ahead);
        }
    }

    unsafe fn multiply(
        &self,
        isa: Isa,
        columns: Range<usize>,
        packed: *mut f32,
        unpacked: Option<Matrix>,
        ahead: &mut Ahead,
    ) {
        let (a, most) = (self.a, if ahead.is_empty() { usize::MAX } else { RUN.max(self.depth / 5) });
        let count = self.depth.div_ceil(most).max(1);
        let (mut runs, len) = ([Run { a: 0, b: 0, len: 0 }; 6], self.depth.div_ceil(count));
        for (run, first) in runs.iter_mut().zip((0..self.depth).step_by(len.max(1))) {
            *run = Run {
                a: first * a.column_step,
                b: first * panel::width(isa),
                len: len.min(self.depth - first),
            };
        }
        // SAFETY: the caller's promise.
        unsafe {
            let product = Product {
                a_step: a.column_step,
                accumulate: self.accumulate,
                unpacked: unpacked.map(|b| Matrix { first: b.first.add(columns.start), ..b }),
                ..Product::packed(
                    isa,
                    &runs[..count],
                    packed.add(columns.start * self.depth),
                    self.depth,
                    columns.len(),
                )
            };
            let (c, a_steps, c_steps) = (self.c.add(columns.start), [0, a.row_step], [0, self.c_step]);
            let rows = Rows { groups: 1, per_group: self.rows, a: a.first, a_steps, c, c_steps };
            product.run_with(isa, &rows, Repeat::ONCE, ahead);
        }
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
                    let scratch = at.scratch.cast::<f32>().wrapping_add(worker * self.worker_step);
                    let mut worker =
                        Worker { product: self, isa, at, scratch, epilogue, packed: None, starts: [0; 2] };
                    claims.for_each(|index| worker.run(&self.cuts.task(index)));
                });
            });
        }
        Ok(())
    }
}
