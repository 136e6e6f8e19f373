//! Reductions of the middle axis of `[outer, len, inner]`.
//!
//! Short partial sums are computed in vector lanes and then added in `f64`, so that long sums stay
//! accurate. How a sum is split depends only on the shape, and never on the threads.

mod lanes;
#[cfg(test)]
mod tests;

use core::{
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use lanes::{Lane, Lanes, SHORT, extreme, short_sums};

use super::{
    Machine, Operands, Routine,
    machine::portion,
    narrow_rows::{self, Columns},
    simd::{MAX_LANES, Vector},
    slice_at, slice_at_mut,
};
use crate::{
    backend::{Fault, OpCall},
    dtype::{DType, Number, for_dtype},
    error::Result,
    op::{self, Reduction},
};

/// The columns that are reduced side by side.
const WIDTH: usize = 128;

/// The terms that a lane adds before its sum moves to `f64`.
const LANE_TERMS: usize = 32;

/// Long reductions are cut into parts of at least `MIN_PART` elements, to make up to `MAX_TASKS`
/// tasks.
const MIN_PART: usize = 1 << 14;
const MAX_TASKS: usize = 32;

/// The estimated fixed cost of a task.
const TASK_CYCLES: usize = 50;

/// The same for one of the [`narrow_rows`].
const NARROW_ROW_CYCLES: usize = 6;

pub(super) struct Reduce {
    reduction: Reduction,
    outer: usize,
    len: usize,
    inner: usize,
    input: DType,
    output: DType,
    /// The pieces that `len` is cut into, so that a few long reductions can use many threads.
    parts: usize,
}

/// The partial result for some rows of one column: `[sum, sum of squared deviations from their
/// mean]`, or `[extreme value, its row]`.
type Partial = [f64; 2];

impl Reduce {
    pub fn new(op: &op::Reduce, call: &OpCall) -> Self {
        let [outer, len, inner] = call.inputs[0].shape.around(op.axes.clone());
        let parts = (MAX_TASKS / (outer * inner.div_ceil(WIDTH)))
            .min(len * inner.min(WIDTH) / MIN_PART)
            .max(1);
        Self {
            reduction: op.reduction,
            outer,
            len,
            inner,
            input: call.inputs[0].dtype,
            output: call.outputs[0].dtype,
            parts,
        }
    }

    fn is_sum(&self) -> bool {
        matches!(
            self.reduction,
            Reduction::Sum | Reduction::Mean | Reduction::Variance
        )
    }

    /// What to multiply by for the extreme value to be the largest.
    fn sign(&self) -> f32 {
        match self.reduction {
            Reduction::Max | Reduction::ArgMax => 1.0,
            _ => -1.0,
        }
    }

    /// The outer index and the columns of a block.
    fn block(&self, index: usize) -> (usize, Range<usize>) {
        let blocks = self.inner.div_ceil(WIDTH);
        let (outer, first) = if blocks == 1 {
            (index, 0)
        } else {
            (index / blocks, index % blocks * WIDTH)
        };
        (outer, first..self.inner.min(first + WIDTH))
    }

    /// Reduces `rows`, where `values` starts with the first one's columns.
    #[inline(always)]
    fn partials<T: Number, A: Lane>(
        &self,
        values: &[T],
        rows: Range<usize>,
        lanes: &mut Lanes<A>,
        to: &mut [Partial],
    ) {
        let columns = to.len();
        if !self.is_sum() {
            let sign = A::of(self.sign().into());
            let wants_place = matches!(self.reduction, Reduction::ArgMax | Reduction::ArgMin);
            if self.inner == 1 {
                let (best, place) = extreme(values, sign, wants_place);
                to[0] = [best, (rows.start + place) as f64];
                return;
            }
            return lanes.extremes(values, self.inner, sign, wants_place, rows.start, to);
        }
        if self.inner == 1 && values.len() <= SHORT * LANE_TERMS {
            to[0] = short_sums::<T, A>(values, self.reduction == Reduction::Variance);
            return;
        }
        // Narrow rows are taken several at a time, to fill the lanes.
        let together = if columns == self.inner {
            (WIDTH / columns).min(rows.len()).max(1)
        } else {
            1
        };
        let width = together * columns;
        let step = together * self.inner;
        if self.reduction != Reduction::Variance {
            lanes.add_up(values, columns, width, step, |value, _| value);
            return to
                .iter_mut()
                .enumerate()
                .for_each(|(column, partial)| partial[0] = lanes.totals[column]);
        }
        // Both passes sum distances from a nearby centre, so values far from zero lose no digits.
        let count = rows.len() as f64;
        lanes.centre_on(width, values[..columns].iter().map(|&value| A::read(value)));
        lanes.add_up(values, columns, width, step, |value, centre| value - centre);
        for (column, partial) in to.iter_mut().enumerate() {
            partial[0] = lanes.totals[column] + count * lanes.centres[column].into();
        }
        lanes.centre_on(width, to.iter().map(|partial| A::of(partial[0] / count)));
        lanes.add_up(values, columns, width, step, |value, centre| {
            (value - centre) * (value - centre)
        });
        for (column, partial) in to.iter_mut().enumerate() {
            let rounding = partial[0] / count - lanes.centres[column].into();
            let squares = lanes.totals[column] - count * rounding * rounding;
            partial[1] = if squares < 0.0 { 0.0 } else { squares };
        }
    }

    /// Replaces `best` if `other` is more extreme. The earlier of equal values wins, as does the
    /// first NaN.
    #[inline(always)]
    fn challenge(&self, best: &mut Partial, other: Partial) {
        let sign = f64::from(self.sign());
        let holds = sign * best[0] >= sign * other[0];
        if !holds && !best[0].is_nan() {
            *best = other;
        }
    }

    /// Joins the partial result of part `index` to that of all the earlier ones.
    fn merge(&self, so_far: &mut Partial, next: Partial, index: usize) {
        if !self.is_sum() {
            return self.challenge(so_far, next);
        }
        let rows = portion(self.len, self.parts, index);
        let before = rows.start as f64;
        let added = rows.len() as f64;
        let gap = next[0] / added - so_far[0] / before;
        *so_far = [
            so_far[0] + next[0],
            so_far[1] + next[1] + gap * gap * before * added / (before + added),
        ];
    }

    /// Writes results from `position` on. Says whether they fit the output's type.
    ///
    /// # Safety
    /// Those positions must exist in the outputs, and no other thread may use them.
    #[inline(always)]
    unsafe fn finish(&self, operands: Operands, position: usize, results: &[Partial]) -> bool {
        let write = |output, item: usize, divisor: Option<f64>| {
            for_dtype!(self.output, T => {
                // SAFETY: the caller guarantees these positions in each output, for this thread
                // alone.
                let to = unsafe {
                    slice_at_mut(operands.output::<T>(output), position, results.len())
                };
                let pairs = to.iter_mut().zip(results);
                match divisor {
                    Some(divisor) => pairs.for_each(|(to, result)| *to = Number::from_f64(result[item] / divisor)),
                    None => pairs.for_each(|(to, result)| *to = Number::from_f64(result[item])),
                }
            });
        };
        match self.reduction {
            Reduction::Sum | Reduction::Min | Reduction::Max => write(0, 0, None),
            Reduction::ArgMin | Reduction::ArgMax => write(0, 1, None),
            Reduction::Mean => write(0, 0, Some(self.len as f64)),
            Reduction::Variance => {
                write(0, 1, Some(self.len as f64));
                write(1, 0, Some(self.len as f64));
            }
        }
        self.reduction != Reduction::Sum
            || self.output.is_float()
            || results.iter().all(|sum| sum[0] == f64::from(sum[0] as i32))
    }

    /// # Safety
    /// `operands` must be valid, whose elements are `T`, and no other thread may use these tasks.
    #[inline(always)]
    unsafe fn tasks<T: Number, A: Lane>(&self, operands: Operands, tasks: Range<usize>) -> bool {
        let mut lanes = Lanes {
            sums: [A::of(0.0); WIDTH],
            centres: [A::of(0.0); WIDTH],
            totals: [0.0; WIDTH],
        };
        let mut results = [[0.0; 2]; WIDTH];
        let mut fit = true;
        // Reducing the last axis makes many small tasks, so their results are written in batches.
        let batches_lines = self.inner == 1 && self.parts == 1;
        let mut waiting = 0;
        let end = tasks.end;
        for task in tasks {
            let (block, index, rows) = match self.parts {
                1 => (task, 0, 0..self.len),
                parts => (
                    task / parts,
                    task % parts,
                    portion(self.len, parts, task % parts),
                ),
            };
            let (outer, columns) = self.block(block);
            let position = outer * self.inner + columns.start;
            let results = &mut results[..waiting + columns.len()];
            // SAFETY: the slice ends at the last row's last column, inside the input. The results
            // and partial results at `position` belong to this task alone.
            unsafe {
                if !rows.is_empty() {
                    let first = (outer * self.len + rows.start) * self.inner + columns.start;
                    let values = slice_at(
                        operands.input::<T>(0),
                        first,
                        (rows.len() - 1) * self.inner + columns.len(),
                    );
                    self.partials(values, rows, &mut lanes, &mut results[waiting..]);
                }
                match self.parts {
                    1 if batches_lines && results.len() < WIDTH && task + 1 < end => waiting += 1,
                    1 => {
                        fit &=
                            self.finish(operands, position - core::mem::take(&mut waiting), results)
                    }
                    _ => self
                        .stored(operands, index, position, results.len())
                        .copy_from_slice(results),
                }
            }
        }
        fit
    }

    fn has_narrow_rows(&self) -> bool {
        self.inner == 1
            && self.input == DType::F32
            && self.reduction != Reduction::Variance
            && narrow_rows::suits(self.len)
    }

    /// # Safety
    /// `operands` must be valid and [have narrow rows](Self::has_narrow_rows), and no other thread may use these.
    #[inline(always)]
    unsafe fn narrow_rows<V: Vector>(&self, operands: Operands, rows: Range<usize>) {
        let mut columns = Columns::default();
        for first in rows.clone().step_by(V::LANES) {
            let count = V::LANES.min(rows.end - first);
            // SAFETY: the caller guarantees that these rows exist.
            let values = unsafe { slice_at(operands.input(0), first * self.len, count * self.len) };
            columns.read(values, self.len);
            let [values, places] = if self.is_sum() {
                [columns.sums::<V>(self.len), V::splat(0.0)]
            } else {
                columns.extremes::<V>(self.len, self.sign())
            };
            let [values, places] = [values.lanes(), places.lanes()];
            let results: [Partial; MAX_LANES] =
                core::array::from_fn(|lane| [values[lane].into(), places[lane].into()]);
            // SAFETY: each row has one result, which only this thread writes.
            unsafe { self.finish(operands, first, &results[..count]) };
        }
    }

    /// `count` partial results of part `index` from `position` on, in the scratch.
    ///
    /// # Safety
    /// That part and those positions must exist, and nothing else may use them while the slice
    /// lives.
    unsafe fn stored<'a>(
        &self,
        operands: Operands,
        index: usize,
        position: usize,
        count: usize,
    ) -> &'a mut [Partial] {
        // SAFETY: `scratch_bytes` has room for every position of every part, and the caller
        // guarantees that this is the only use of these.
        unsafe {
            slice_at_mut(
                operands.scratch.cast(),
                index * self.outer * self.inner + position,
                count,
            )
        }
    }
}

impl Routine for Reduce {
    fn scratch_bytes(&self) -> usize {
        if self.parts == 1 {
            0
        } else {
            self.parts * self.outer * self.inner * size_of::<Partial>()
        }
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        if self.has_narrow_rows() {
            let cycles = self.outer.saturating_mul(self.len + NARROW_ROW_CYCLES);
            // SAFETY: each task writes the results of its own rows.
            unsafe {
                machine.split(self.outer, MAX_LANES, cycles, &|rows| {
                    dispatch!(machine.isa, V => self.narrow_rows::<V>(operands, rows.clone()))
                });
            }
            return Ok(());
        }
        let tasks = self.outer * self.inner.div_ceil(WIDTH) * self.parts;
        let fit = AtomicBool::new(true);
        let cycles = (self.outer * self.len * self.inner / 4)
            .saturating_mul(if self.is_sum() { 1 } else { 2 })
            .saturating_add(tasks.saturating_mul(TASK_CYCLES));
        // SAFETY: each task writes its own results, or its own partial ones.
        unsafe {
            machine.split(tasks, 1, cycles, &|tasks| {
                let fits = match self.input {
                    DType::I32 => self.tasks::<i32, f64>(operands, tasks),
                    DType::F32 => {
                        dispatch!(machine.isa, V => self.tasks::<f32, f32>(operands, tasks.clone()))
                    }
                    DType::U8 | DType::Bool => self.tasks::<u8, f32>(operands, tasks),
                    DType::String => unreachable!("no operation takes strings"),
                    DType::F16 => self.tasks::<half::f16, f32>(operands, tasks),
                    DType::BF16 => {
                        dispatch!(machine.isa, V => {
                            self.tasks::<half::bf16, f32>(operands, tasks.clone())
                        })
                    }
                };
                fit.fetch_and(fits, Relaxed);
            });
            if self.parts > 1 {
                let results = self.stored(operands, 0, 0, self.outer * self.inner);
                for index in 1..self.parts {
                    let next = self.stored(operands, index, 0, results.len());
                    results
                        .iter_mut()
                        .zip(&*next)
                        .for_each(|(so_far, &next)| self.merge(so_far, next, index));
                }
                fit.store(self.finish(operands, 0, results), Relaxed);
            }
        }
        if fit.into_inner() {
            Ok(())
        } else {
            Err(Fault::Sum.error())
        }
    }
}
