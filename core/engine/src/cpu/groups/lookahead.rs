//! Prefetching the next batch. Gathering samples from main memory takes a small network a twentieth of its step, and
//! the next step most likely wants the rows that follow this one's. A wrong guess costs only the prefetches.

use core::ops::Range;

use super::slices::{Cut, Part};
use crate::{
    backend::{Address, OpCall},
    cpu::{CACHE_LINE, simd::prefetch_to_l2},
    dtype::DType,
};

/// The cache lines that are asked for between two routines. The core would wait for room to ask for more.
pub(super) const BURST_LINES: usize = 40;

/// One lane's rows of a gather.
pub(super) struct Lookahead {
    /// The stage's input that `RowsAt` copies from, and how many rows it has. The first row's number is the next input.
    source: usize,
    source_rows: usize,
    /// The lane's rows in the next step, counted from this step's first.
    rows: Range<usize>,
    /// If those rows are indices for a `Take`, the stage's input that it takes from.
    table: Option<usize>,
    row_bytes: usize,
}

impl Lookahead {
    /// For `rows` of a `RowsAt` whose inputs start at `source` among the stage's.
    pub fn of_rows(call: &OpCall, source: usize, cut: &Cut, rows: Range<usize>) -> Option<Self> {
        let batch = call.outputs[0];
        (call.inputs[1].dtype == DType::I32 && cut.rows == batch.shape[0]).then(|| Self {
            source,
            source_rows: call.inputs[0].shape[0],
            rows: cut.rows + rows.start..cut.rows + rows.end,
            table: None,
            row_bytes: cut.offset(batch, Part::Rows, 1),
        })
    }

    /// For a `Take` whose indices are those rows, and whose table is this input of the stage.
    pub fn through(self, take: &OpCall, table: usize) -> Option<Self> {
        let indices = take.inputs[1];
        let has_index_rows = self.table.is_none()
            && indices.dtype == DType::I32
            && self.row_bytes == size_of::<i32>();
        has_index_rows.then(|| Self {
            table: Some(table),
            row_bytes: take.outputs[0].bytes() / indices.shape.size(),
            ..self
        })
    }

    /// Prefetches its rows after the first `done`, for as long as `lines` lasts. Says whether it got to their end.
    ///
    /// # Safety
    /// `inputs` must be the stage's, of which no lane writes one that `RowsAt` reads.
    pub unsafe fn prefetch(&self, inputs: &[Address], done: &mut usize, lines: &mut usize) -> bool {
        // SAFETY: the first row's number is an `int32` scalar.
        let first = unsafe { *inputs[self.source + 1].cast::<i32>() }.max(0) as usize;
        let end = self.source_rows.min(first + self.rows.end);
        for row in first + self.rows.start + *done..end {
            if *lines == 0 {
                return false;
            }
            let start = match self.table {
                // SAFETY: the source has this row, which is one `int32`. Whatever its value, a prefetch cannot fault.
                Some(table) => unsafe {
                    let index = *inputs[self.source].cast::<i32>().add(row) as usize;
                    inputs[table].wrapping_add(index.wrapping_mul(self.row_bytes))
                },
                None => inputs[self.source].wrapping_add(row * self.row_bytes),
            };
            let count = (start.addr() % CACHE_LINE + self.row_bytes).div_ceil(CACHE_LINE);
            for line in 0..count {
                prefetch_to_l2(start.wrapping_add(line * CACHE_LINE));
            }
            *lines = lines.saturating_sub(count);
            *done += 1;
        }
        true
    }
}
