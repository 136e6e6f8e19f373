//! The innermost level of the tiling: a band of A times a block of B.

use core::ops::Range;

use super::{
    panel::{self, Gemm, Matrix, Rows, Run},
    prefetch::{Prefetcher, Purpose},
};
use crate::cpu::{Isa, fused::InRegisters};

/// The fewest steps of the depth between two batches of prefetches.
const MIN_RUN_LEN: usize = 16;

/// The depth is split into about this many runs, with prefetches between them. Rounding can add one
/// more.
const RUNS_PER_BLOCK: usize = 5;

/// The rows times depth from which a panel takes long enough to hide prefetching the next one.
const MIN_PANEL_PREFETCH_WORK: usize = 1024;

/// A block of C, and the band of A that contributes to it.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub a: Matrix,
    pub c: *mut f32,
    pub c_step: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Whether to add to C, rather than replace it.
    pub accumulate: bool,
    /// Whether A and B hold pairs of `bfloat16`.
    pub in_pairs: bool,
    /// Counts columns from the block's first.
    pub finish: InRegisters,
}

impl Block {
    /// Multiplies by the block of B at `packed`, packing it there on the way if it is still
    /// `unpacked`. Unless B `is_prefetched`, it may be in another core's cache, and is prefetched a
    /// panel at a time.
    ///
    /// # Safety
    /// A, C and B must be valid for the block's sizes, `packed` must have room for B, and no other
    /// thread may use `packed` or C.
    pub unsafe fn by_panels(
        &self,
        isa: Isa,
        packed: *mut f32,
        unpacked: Option<Matrix>,
        is_prefetched: bool,
        prefetcher: &mut Prefetcher,
    ) {
        let width = panel::width(isa);
        let Self {
            rows,
            columns,
            depth,
            ..
        } = *self;
        // SAFETY: every range of columns below starts at a multiple of the panel width and lies
        // inside the block, for which the caller guarantees A, B, C and `packed`.
        unsafe {
            let Some(b) = unpacked else {
                return self.multiply(isa, 0..columns, packed, None, prefetcher);
            };
            let whole = columns - columns % width;
            if whole < columns {
                let rest = Matrix {
                    first: b.first.wrapping_add(whole),
                    ..b
                };
                panel::pack(
                    isa,
                    rest,
                    depth,
                    columns - whole,
                    packed.add(whole * depth),
                    depth,
                );
            }
            // Each panel but the last prefetches the next, if it takes long enough to hide that.
            let last = if is_prefetched || rows * depth < MIN_PANEL_PREFETCH_WORK {
                0
            } else {
                whole.saturating_sub(width)
            };
            for first in (0..last).step_by(width) {
                let mut next = Prefetcher::default();
                let next_end = b.first.wrapping_add(first + 2 * width - 1);
                next.add(
                    Purpose::Reading,
                    next_end.cast(),
                    [depth, 1],
                    b.row_step * size_of::<f32>(),
                );
                self.multiply(isa, first..first + width, packed, unpacked, &mut next);
            }
            self.multiply(isa, last..columns, packed, unpacked, prefetcher);
        }
    }

    /// # Safety
    /// As for [`by_panels`](Self::by_panels), and `columns` must start at a panel.
    unsafe fn multiply(
        &self,
        isa: Isa,
        columns: Range<usize>,
        packed: *mut f32,
        unpacked: Option<Matrix>,
        prefetcher: &mut Prefetcher,
    ) {
        let a = self.a;
        let most = if prefetcher.is_empty() {
            usize::MAX
        } else {
            MIN_RUN_LEN.max(self.depth / RUNS_PER_BLOCK)
        };
        let count = self.depth.div_ceil(most).max(1);
        let mut runs = [Run { a: 0, b: 0, len: 0 }; RUNS_PER_BLOCK + 1];
        let len = self.depth.div_ceil(count);
        for (run, first) in runs.iter_mut().zip((0..self.depth).step_by(len.max(1))) {
            *run = Run {
                a: first * a.column_step,
                b: first * panel::width(isa),
                len: len.min(self.depth - first),
            };
        }
        // SAFETY: the runs cover exactly the block's depth, and `columns` starts at a panel inside
        // the block, so the GEMM stays within the memory that the caller guarantees.
        unsafe {
            let panels = packed.add(columns.start * self.depth);
            let gemm = Gemm {
                a_step: a.column_step,
                accumulate: self.accumulate,
                in_pairs: self.in_pairs,
                finish: self.finish.skipping(columns.start),
                unpacked: unpacked.map(|b| Matrix {
                    first: b.first.wrapping_add(columns.start),
                    ..b
                }),
                ..Gemm::packed(isa, &runs[..count], panels, self.depth, columns.len())
            };
            let c = self.c.add(columns.start);
            let a_steps = [0, a.row_step];
            let c_steps = [0, self.c_step];
            let rows = Rows {
                groups: 1,
                per_group: self.rows,
                a: a.first,
                a_steps,
                c,
                c_steps,
            };
            gemm.run_with(isa, &rows, prefetcher);
        }
    }

    /// Multiplies with the matrixmultiply crate. That allocates a packing buffer, which the
    /// engine's memory accounting does not see.
    ///
    /// # Safety
    /// A, C and `b` must be valid for the block's sizes, and no other thread may use C.
    pub unsafe fn by_matrixmultiply(&self, b: Matrix) {
        let Self {
            a,
            c,
            c_step,
            rows,
            columns,
            depth,
            accumulate,
            ..
        } = *self;
        let [a_row, a_column, b_row, b_column] =
            [a.row_step, a.column_step, b.row_step, b.column_step].map(|step| step as isize);
        // SAFETY: the caller guarantees all three matrices for these sizes and steps. When beta is
        // zero, C is not read.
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
