//! One thread's walk through its tasks, fetching what each piece needs while the one before it runs.

use super::{MatMul, block::Block, tiling::Piece, prefetch::{Ahead, Purpose}, panel::{self, Matrix, TILE_ROWS}};
use crate::{backend::Address, cpu::{Isa, Operands, fused::Session}};

/// One thread's part in one run of a product.
pub(super) struct Worker<'a, 'b> {
    product: &'a MatMul,
    isa: Isa,
    at: Operands<'a>,
    scratch: *mut f32,
    epilogue: Option<&'a mut Session<'b>>,
    /// Where the block that is packed in the scratch came from.
    packed: Option<Address>,
    /// Where the block of B that was last fetched starts.
    fetched: Option<Address>,
    /// Where the current task's matrices start in A and in B.
    starts: [usize; 2],
}

impl<'a, 'b> Worker<'a, 'b> {
    pub fn new(
        product: &'a MatMul,
        isa: Isa,
        at: Operands<'a>,
        index: usize,
        epilogue: Option<&'a mut Session<'b>>,
    ) -> Self {
        let scratch = at.scratch.cast::<f32>().wrapping_add(index * product.worker_step);
        Self { product, isa, at, scratch, epilogue, packed: None, fetched: None, starts: [0; 2] }
    }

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
    pub unsafe fn run(&mut self, task: usize) {
        let cuts = &self.product.cuts;
        let (batch, mut pieces) = (cuts.batch_of(task), cuts.pieces(task).peekable());
        self.starts = [0, 1].map(|input| self.product.batches[input].at(batch).offset as usize);
        while let Some(piece) = pieces.next() {
            // The next task is most likely this worker's too.
            let of_next_task = || cuts.pieces(task + 1).next().filter(|_| cuts.batch_of(task + 1) == batch);
            let next = self.product.fetches.then(|| pieces.peek().cloned().or_else(of_next_task)).flatten();
            // SAFETY: the caller's promise.
            unsafe { self.add(batch, &piece, next.as_ref()) };
        }
    }

    /// Readies a piece's block of B in the scratch, or returns it if it is best packed as it is first read.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and `piece` is of the current task.
    unsafe fn pack(&mut self, piece: &Piece) -> Option<Matrix> {
        let (corner, size) = piece.of_b();
        let place = Some(self.place(1, corner));
        if core::mem::replace(&mut self.packed, place) == place {
            return None;
        }
        // Main memory must be read along its rows, so a block that nothing has fetched is packed first.
        let is_near = !self.product.is_far[1] || self.fetched == place;
        // SAFETY: the block lies inside B, and the scratch has room for it.
        unsafe {
            let b = self.block(1, corner, size);
            if b.column_step == 1 && is_near && piece.rows.len() >= TILE_ROWS {
                return Some(b);
            }
            panel::pack(self.isa, b, size[0], size[1], self.scratch, size[0]);
        }
        None
    }

    /// Adds a piece to its results, and hands those to the epilogue if they are complete.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and `piece` is the current task's next.
    unsafe fn add(&mut self, batch: usize, piece: &Piece, next: Option<&Piece>) {
        let (product, cuts) = (self.product, &self.product.cuts);
        let (width, depth, columns) = (cuts.size.columns, piece.depth.len(), piece.columns.len());
        let (accumulate, is_complete) = (piece.depth.start > 0, piece.depth.end == cuts.size.depth);
        // SAFETY: the blocks lie inside the matrices, and their results belong to this task.
        unsafe {
            let mut unpacked = if cuts.by_matrixmultiply { None } else { self.pack(piece) };
            for first_row in piece.rows.clone().step_by(cuts.band_rows) {
                let rows = cuts.band_rows.min(piece.rows.end - first_row);
                let first = self.position(batch, first_row, piece);
                let (c, c_step) = match self.epilogue {
                    Some(_) => (
                        self.scratch.add(product.packed_len + (first_row - piece.rows.start) * columns),
                        columns,
                    ),
                    None => (self.at.output::<f32>(0).add(first), width),
                };
                let a = self.block(0, [first_row, piece.depth.start], [rows, depth]);
                let block = Block { a, c, c_step, rows, columns, depth, accumulate };
                if cuts.by_matrixmultiply {
                    let (corner, size) = piece.of_b();
                    block.by_matrixmultiply(self.block(1, corner, size));
                } else {
                    let mut ahead = self.ahead_of(batch, piece, [first_row, first_row + rows], next);
                    if let (true, Some(session)) = (is_complete && product.may_miss(2), &mut self.epilogue) {
                        session.fetch_with(&mut ahead, first, [rows, columns], width);
                    }
                    let is_fetched = product.is_far[1] || !product.may_miss(1);
                    block.by_panels(self.isa, self.scratch, unpacked.take(), is_fetched, &mut ahead);
                }
                if let (true, Some(session)) = (is_complete, &mut self.epilogue) {
                    session.run_rows(first, [rows, columns], width, c);
                }
            }
        }
    }

    /// Where a row of a piece starts among the results.
    fn position(&self, batch: usize, row: usize, piece: &Piece) -> usize {
        let size = self.product.cuts.size;
        (batch * size.rows + row) * size.columns + piece.columns.start
    }

    /// What to fetch during a `band` of a piece: some of the next block of B, and what the next band reads and writes.
    fn ahead_of(&mut self, batch: usize, piece: &Piece, band: [usize; 2], next: Option<&Piece>) -> Ahead {
        let (product, mut ahead) = (self.product, Ahead::default());
        if let Some(next) = next {
            self.fetch_share_of_b(&mut ahead, piece, band, next);
        }
        let rest = Piece { rows: band[1]..piece.rows.end, ..piece.clone() };
        let Some(after) = (if rest.rows.is_empty() { next } else { Some(&rest) }) else { return ahead };
        let (row, rows) = (after.rows.start, product.cuts.band_rows.min(after.rows.len()));
        self.fetch(&mut ahead, 0, [row, after.depth.start], [rows, after.depth.len()]);
        // A short sum takes no longer than the fetches would.
        if self.epilogue.is_none() && product.may_miss(2) && after.depth.start == 0 && piece.depth.len() >= 32
        {
            let results = self.at.output::<f32>(0).wrapping_add(self.position(batch, row, after));
            let [len, step] = [after.columns.len(), product.cuts.size.columns].map(|floats| 4 * floats);
            ahead.add(Purpose::Writing, results.cast(), [rows, len], step);
        }
        ahead
    }

    /// Has as much of the next block of a large B fetched as the `band` is of its piece.
    fn fetch_share_of_b(&mut self, ahead: &mut Ahead, piece: &Piece, band: [usize; 2], next: &Piece) {
        let (mut corner, mut size) = next.of_b();
        let place = Some(self.place(1, corner));
        // Very few rows have too little work to hide it behind.
        if !self.product.is_far[1] || place == self.packed || piece.rows.len() < 2 * TILE_ROWS {
            return;
        }
        // Whole lines of it, whichever way it lies.
        let across = usize::from(self.product.steps[1][1] != 1);
        let [from, to] = band.map(|row| (row - piece.rows.start) * size[across] / piece.rows.len());
        (corner[across], size[across]) = (corner[across] + from, to - from);
        self.fetch(ahead, 1, corner, size);
        self.fetched = place;
    }
}
