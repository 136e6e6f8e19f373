//! Reductions and running sums.

use nnscript_engine::backend::OpCall;
use nnscript_engine::op;
use nnscript_engine::{DType, Reduction, Result};

use super::{Job, THREADS, WARP, group_size};
use crate::launch::{Divisor, Place, Pointer};

/// The blocks that keep one multiprocessor busy.
const BUSY_BLOCKS: usize = 4;

/// The fewest rows for each thread that shares a column of a reduction.
const MIN_REDUCE_ROWS: usize = 4;

/// The same for a running sum.
const MIN_SCAN_ROWS: usize = 8;

/// A second launch costs about as much as this many rows on each thread.
const LAUNCH_COST_ROWS: usize = 64;

/// The fewest rows for each thread when a reduction is split into parts.
const MIN_PART_ROWS: usize = 16;

/// How groups of threads cover `[outer, rows, inner]`.
struct Cover {
    width: usize,
    /// The threads that share one column.
    height: usize,
    column_tiles: usize,
}

impl Cover {
    /// Several threads share a column only as far as is needed to fill the GPU or to coalesce a
    /// warp's loads, and each gets at least `least_rows`.
    fn new(job: &Job, [outer, rows, inner]: [usize; 3], least_rows: usize) -> Self {
        let width = group_size(inner, WARP);
        let idle =
            (job.card.multiprocessors * BUSY_BLOCKS * THREADS / (outer * inner)).max(WARP / width);
        let height = group_size(rows / least_rows, group_size(idle, THREADS / width));
        Self {
            width,
            height,
            column_tiles: inner.div_ceil(width),
        }
    }

    fn span(&self) -> usize {
        self.width * self.height
    }

    fn threads(&self, outer: usize) -> usize {
        outer * self.column_tiles * self.span()
    }
}

/// Only a sum of integers can fail.
fn fault_if(can_fail: bool) -> Place {
    if can_fail { Place::Fault } else { Place::Null }
}

impl Job {
    pub(super) fn reduce(&mut self, op: &op::Reduce, call: &OpCall) -> Result<()> {
        let [outer, len, inner] = call.inputs[0].shape.around(op.axes.clone());
        let (kernel, reduction) = match op.reduction {
            Reduction::Sum => ("reduce_sum", 0),
            Reduction::Mean => ("reduce_sum", 1),
            Reduction::Variance => ("reduce_moments", 2),
            Reduction::Min => ("reduce_extreme", 3),
            Reduction::Max => ("reduce_extreme", 4),
            Reduction::ArgMin => ("reduce_extreme", 5),
            Reduction::ArgMax => ("reduce_extreme", 6),
            other => unreachable!("this version of the core has no {other:?}"),
        };
        let input = call.inputs[0].dtype;
        let output = call.outputs[0].dtype;
        let pass = |job: &mut Self, rows: usize, parts: usize, [from, to]: [Pointer; 2]| {
            let cover = Cover::new(job, [outer, rows, inner], MIN_REDUCE_ROWS);
            let arguments = fields![
                Place::Input(0),
                Place::Output(0),
                if call.outputs.len() > 1 {
                    Place::Output(1)
                } else {
                    Place::Null
                },
                from,
                to,
                fault_if(op.reduction == Reduction::Sum && output == DType::I32),
                fields![outer, len, inner, rows, rows.div_ceil(parts)],
                Divisor(cover.column_tiles),
                Divisor(parts),
                fields![
                    cover.width as u32,
                    cover.span() as u32,
                    input,
                    output,
                    reduction
                ],
            ];
            job.for_each(kernel, cover.threads(outer * parts), arguments)
        };

        let cover = Cover::new(self, [outer, len, inner], MIN_REDUCE_ROWS);
        let none = Place::Null.plus(0);
        let parts = self.parts_for(&cover, outer, len);
        if parts == 1 {
            return pass(self, len, 1, [none; 2]);
        }
        let partials = self.reserve::<[f64; 2]>(outer * parts * inner);
        pass(self, len, parts, [none, partials])?;
        pass(self, parts, 1, [partials, none])
    }

    pub(super) fn running_sum(&mut self, op: &op::CumulativeSum, call: &OpCall) -> Result<()> {
        let [outer, len, inner] = call.inputs[0].shape.around(op.0..op.0 + 1);
        let cover = Cover::new(self, [outer, len, inner], MIN_SCAN_ROWS);
        let output = call.outputs[0].dtype;
        let parts = self.parts_for(&cover, outer, len);
        let part_totals = self.reserve::<f64>(if parts > 1 { outer * parts * inner } else { 0 });
        let mut pass = |target: Place| {
            let arguments = fields![
                Place::Input(0),
                target,
                part_totals,
                fault_if(output == DType::I32),
                fields![outer, len, inner, len.div_ceil(cover.height * parts)],
                Divisor(cover.column_tiles),
                Divisor(parts),
                fields![
                    cover.width as u32,
                    cover.span() as u32,
                    call.inputs[0].dtype,
                    output
                ],
            ];
            self.for_each("running_sum", cover.threads(outer * parts), arguments)
        };
        if parts > 1 {
            pass(Place::Null)?;
        }
        pass(Place::Output(0))
    }

    /// Into how many parts an axis of `len` is cut, so that the multiprocessors which `cover` leaves idle help.
    fn parts_for(&self, cover: &Cover, outer: usize, len: usize) -> usize {
        let idle = self.card.multiprocessors * BUSY_BLOCKS * THREADS / cover.threads(outer);
        let each = len / cover.height;
        if idle < 2 || each <= LAUNCH_COST_ROWS {
            1
        } else {
            idle.min(each / MIN_PART_ROWS)
        }
    }
}
