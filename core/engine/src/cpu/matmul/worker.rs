//! Runs one thread's matmul tasks, prefetching each piece's operands during the piece before.

use super::{
    MatMul,
    block::Block,
    panel::{self, Matrix, TILE_ROWS},
    prefetch::{Prefetcher, Purpose},
    tiling::Piece,
};
use crate::{
    backend::Address,
    cpu::{
        Isa, Operands,
        fused::{InRegisters, Interpreter},
    },
};

// Indices into the arrays of `MatMul` that have an entry for each operand.
const A: usize = 0;
const B: usize = 1;
const RESULT: usize = 2;

/// The least depth at which results are prefetched. A shorter sum takes no longer than that would.
const MIN_DEPTH_TO_PREFETCH_RESULTS: usize = 32;

/// One thread's state during one run of a matmul.
pub(super) struct Worker<'a, 'b> {
    matmul: &'a MatMul,
    isa: Isa,
    operands: Operands<'a>,
    scratch: *mut f32,
    epilogue: Option<&'a mut Interpreter<'b>>,
    /// Where the block that is packed in the scratch came from.
    packed: Option<Address>,
    /// The start of the block of B that was prefetched last.
    prefetched: Option<Address>,
    /// Where the current task's matrices start in A and in B.
    starts: [usize; 2],
}

impl<'a, 'b> Worker<'a, 'b> {
    pub fn new(
        matmul: &'a MatMul,
        isa: Isa,
        operands: Operands<'a>,
        index: usize,
        epilogue: Option<&'a mut Interpreter<'b>>,
    ) -> Self {
        let scratch = operands
            .scratch
            .cast::<f32>()
            .wrapping_add(index * matmul.worker_step);
        Self {
            matmul,
            isa,
            operands,
            scratch,
            epilogue,
            packed: None,
            prefetched: None,
            starts: [0; 2],
        }
    }

    /// The corner and the size of a block in elements, given those that the tiling has.
    fn in_elements(
        &self,
        input: usize,
        mut corner: [usize; 2],
        mut size: [usize; 2],
    ) -> [[usize; 2]; 2] {
        if let Some(depth) = self.matmul.paired_depth {
            let axis = usize::from(input == A);
            corner[axis] *= 2;
            size[axis] = (2 * size[axis]).min(depth.saturating_sub(corner[axis]));
        }
        [corner, size]
    }

    fn address(&self, input: usize, corner: [usize; 2]) -> Address {
        let [[row, column], _] = self.in_elements(input, corner, [0; 2]);
        let steps = self.matmul.steps[input];
        self.matmul.formats[input].at(
            self.operands.inputs[input],
            self.starts[input] + row * steps[0] + column * steps[1],
        )
    }

    /// # Safety
    /// The operands must be valid, and `size` elements from `corner` must lie inside the matrix of
    /// `input` and be no larger than the tiling's blocks.
    unsafe fn block(&self, input: usize, corner: [usize; 2], size: [usize; 2]) -> Matrix {
        let MatMul {
            formats,
            steps,
            packed_len,
            results_len,
            copied_len,
            ..
        } = self.matmul;
        let scratch = self
            .scratch
            .wrapping_add(packed_len + results_len + input * copied_len[0]);
        // SAFETY: the caller guarantees that the block is inside its matrix. The scratch is this
        // worker's, and `copied_len` was sized for the largest block.
        unsafe {
            let first = self.address(input, corner);
            let [_, [rows, columns]] = self.in_elements(input, corner, size);
            let [row_step, column_step] = steps[input];
            match (self.matmul.paired_depth, input) {
                (None, _) => formats[input].matrix(self.isa, first, steps[input], size, scratch),
                (Some(_), A) => {
                    formats[A].pairs(self.isa, first, steps[A], [rows, columns], scratch)
                }
                (Some(_), _) => formats[B]
                    .pairs(
                        self.isa,
                        first,
                        [column_step, row_step],
                        [columns, rows],
                        scratch,
                    )
                    .transposed(),
            }
        }
    }

    fn prefetch(
        &self,
        prefetcher: &mut Prefetcher,
        input: usize,
        corner: [usize; 2],
        size: [usize; 2],
    ) {
        let steps = self.matmul.steps[input];
        let bytes = self.matmul.formats[input].bytes();
        if self.matmul.may_miss(input) {
            let [_, size] = self.in_elements(input, corner, size);
            let along = usize::from(steps[1] == 1);
            let lines = [size[1 - along], size[along] * bytes];
            prefetcher.add(
                Purpose::Reading,
                self.address(input, corner),
                lines,
                steps[1 - along] * bytes,
            );
        }
    }

    /// # Safety
    /// `operands` must be valid, and no other thread may use this task or this worker's scratch.
    pub unsafe fn run(&mut self, task: usize) {
        let tiling = &self.matmul.tiling;
        let batch = tiling.batch_of(task);
        let mut pieces = tiling.pieces(task).peekable();
        self.starts = [0, 1].map(|input| self.matmul.batches[input].at(batch).offset as usize);
        while let Some(piece) = pieces.next() {
            // The next task is most likely this worker's too.
            let of_next_task = || {
                tiling
                    .pieces(task + 1)
                    .next()
                    .filter(|_| tiling.batch_of(task + 1) == batch)
            };
            let next = self
                .matmul
                .prefetches
                .then(|| pieces.peek().cloned().or_else(of_next_task))
                .flatten();
            // SAFETY: the piece is the next of this task, which the caller gave to this thread
            // alone.
            unsafe { self.compute(batch, &piece, next.as_ref()) };
        }
    }

    /// Packs a piece's block of B into the scratch, unless it is there already. Returns the
    /// unpacked block instead if the microkernel should pack it while reading it.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and `piece` must belong to the current task.
    unsafe fn pack(&mut self, piece: &Piece) -> Option<Matrix> {
        let (corner, size) = piece.block_of_b();
        let address = Some(self.address(B, corner));
        if core::mem::replace(&mut self.packed, address) == address {
            return None;
        }
        // Main memory is only fast along rows, so a block that is not in cache is packed in a pass
        // of its own.
        let is_cached = !self.matmul.exceeds_l2[B] || self.prefetched == address;
        // SAFETY: the block lies inside B, and the scratch has room for it.
        unsafe {
            let b = self.block(B, corner, size);
            if b.column_step == 1 && is_cached && piece.rows.len() >= TILE_ROWS {
                return Some(b);
            }
            panel::pack(self.isa, b, size[0], size[1], self.scratch, size[0]);
        }
        None
    }

    /// Adds a piece to its results, and hands those to the epilogue if they are complete.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and `piece` must be the current task's next.
    unsafe fn compute(&mut self, batch: usize, piece: &Piece, next: Option<&Piece>) {
        let matmul = self.matmul;
        let tiling = &self.matmul.tiling;
        let width = tiling.size.columns;
        let depth = piece.depth.len();
        let columns = piece.columns.len();
        let accumulate = piece.depth.start > 0;
        let is_complete = piece.depth.end == tiling.size.depth;
        let in_registers =
            InRegisters::of(self.epilogue.as_deref(), width).filter(|_| tiling.sums_at_once());
        let is_buffered = self.epilogue.is_some() && in_registers.is_none();
        // SAFETY: the blocks lie inside the matrices, and their results belong to this task.
        unsafe {
            let mut unpacked = if tiling.by_matrixmultiply {
                None
            } else {
                self.pack(piece)
            };
            for first_row in piece.rows.clone().step_by(tiling.band_rows) {
                let rows = tiling.band_rows.min(piece.rows.end - first_row);
                let first = self.position(batch, first_row, piece);
                let (c, c_step) = if is_buffered {
                    let offset = matmul.packed_len + (first_row - piece.rows.start) * columns;
                    (self.scratch.add(offset), columns)
                } else {
                    (self.operands.output::<f32>(0).add(first), width)
                };
                let a = self.block(A, [first_row, piece.depth.start], [rows, depth]);
                let block = Block {
                    a,
                    c,
                    c_step,
                    rows,
                    columns,
                    depth,
                    accumulate,
                    in_pairs: matmul.paired_depth.is_some(),
                    finish: in_registers
                        .unwrap_or(InRegisters::Nothing)
                        .skipping(piece.columns.start),
                };
                if tiling.by_matrixmultiply {
                    let (corner, size) = piece.block_of_b();
                    block.by_matrixmultiply(self.block(B, corner, size));
                } else {
                    let mut prefetcher =
                        self.band_prefetches(batch, piece, [first_row, first_row + rows], next);
                    if is_complete
                        && matmul.may_miss(RESULT)
                        && let Some(interpreter) = &mut self.epilogue
                    {
                        interpreter.prefetch_operands(
                            &mut prefetcher,
                            first,
                            [rows, columns],
                            width,
                        );
                    }
                    let is_prefetched = matmul.exceeds_l2[B] || !matmul.may_miss(B);
                    block.by_panels(
                        self.isa,
                        self.scratch,
                        unpacked.take(),
                        is_prefetched,
                        &mut prefetcher,
                    );
                }
                if is_complete
                    && is_buffered
                    && let Some(interpreter) = &mut self.epilogue
                {
                    interpreter.run_rows(first, [rows, columns], width, c);
                }
            }
        }
    }

    /// Where a row of a piece starts among the results.
    fn position(&self, batch: usize, row: usize, piece: &Piece) -> usize {
        let size = self.matmul.tiling.size;
        (batch * size.rows + row) * size.columns + piece.columns.start
    }

    /// What to prefetch during one `band` of a piece: a share of the next block of B, and what the
    /// next band reads and writes.
    fn band_prefetches(
        &mut self,
        batch: usize,
        piece: &Piece,
        band: [usize; 2],
        next: Option<&Piece>,
    ) -> Prefetcher {
        let matmul = self.matmul;
        let mut prefetcher = Prefetcher::default();
        if let Some(next) = next {
            self.prefetch_share_of_b(&mut prefetcher, piece, band, next);
        }
        let rest = Piece {
            rows: band[1]..piece.rows.end,
            ..piece.clone()
        };
        let Some(after) = (if rest.rows.is_empty() {
            next
        } else {
            Some(&rest)
        }) else {
            return prefetcher;
        };
        let row = after.rows.start;
        let rows = matmul.tiling.band_rows.min(after.rows.len());
        self.prefetch(
            &mut prefetcher,
            A,
            [row, after.depth.start],
            [rows, after.depth.len()],
        );

        if self.epilogue.is_none()
            && matmul.may_miss(RESULT)
            && after.depth.start == 0
            && piece.depth.len() >= MIN_DEPTH_TO_PREFETCH_RESULTS
        {
            let results = self
                .operands
                .output::<f32>(0)
                .wrapping_add(self.position(batch, row, after));
            let [len, step] = [after.columns.len(), matmul.tiling.size.columns]
                .map(|floats| floats * size_of::<f32>());
            prefetcher.add(Purpose::Writing, results.cast(), [rows, len], step);
        }
        prefetcher
    }

    /// Prefetches part of the next block of a large B: the same fraction as `band` is of its piece.
    fn prefetch_share_of_b(
        &mut self,
        prefetcher: &mut Prefetcher,
        piece: &Piece,
        band: [usize; 2],
        next: &Piece,
    ) {
        let (mut corner, mut size) = next.block_of_b();
        let address = Some(self.address(B, corner));
        // Very few rows have too little work to hide it behind.
        if !self.matmul.exceeds_l2[B] || address == self.packed || piece.rows.len() < 2 * TILE_ROWS
        {
            return;
        }
        // Split it across its slow axis, so that each share is made of contiguous rows.
        let across = usize::from(self.matmul.steps[B][1] != 1);
        let [from, to] = band.map(|row| (row - piece.rows.start) * size[across] / piece.rows.len());
        corner[across] += from;
        size[across] = to - from;
        self.prefetch(prefetcher, B, corner, size);
        self.prefetched = address;
    }
}
