//! Softmax over rows, alone or with cross-entropy.
//!
//! Rows are seldom whole vectors, so the exponentials of many are taken in one flat pass. The narrowest rows get a
//! lane each instead.

use core::ops::Range;

use super::{
    Machine, Operands, Routine,
    movement::index::Indices,
    narrow_rows::{self, Columns},
    simd::{MAX_LANES, Vector, math},
    slice_at, slice_at_mut,
};
use crate::{backend::OpCall, error::Result, op};

/// The floats that are done at a time, so that the passes over them stay in cache.
pub(super) const BLOCK: usize = 2048;

/// The estimated fixed cost of a row.
const ROW_CYCLES: usize = 60;

/// The estimated cost of each element of a narrow row.
const NARROW_CYCLES: usize = 4;

pub(super) struct Softmax {
    rows: usize,
    classes: usize,
    mode: Mode,
}

enum Mode {
    Plain,
    Log,
    DenseLoss,
    SparseLoss(Indices),
}

impl Softmax {
    pub fn new(op: &op::Softmax, call: &OpCall) -> Self {
        Self::with_mode(call, if op.log { Mode::Log } else { Mode::Plain })
    }

    pub fn cross_entropy(op: &op::CrossEntropy, call: &OpCall) -> Self {
        let classes = call.inputs[0].shape.last().copied().unwrap_or(0);
        Self::with_mode(
            call,
            if op.sparse {
                Mode::SparseLoss(Indices::labels(call.inputs[1], classes))
            } else {
                Mode::DenseLoss
            },
        )
    }

    fn with_mode(call: &OpCall, mode: Mode) -> Self {
        let shape = call.inputs[0].shape;
        let [rows, classes, _] = shape.around(shape.rank() - 1..shape.rank());
        Self {
            rows,
            classes,
            mode,
        }
    }

    /// # Safety
    /// `operands` must be valid, any labels have been checked, and no other thread may use these
    /// rows.
    #[inline(always)]
    unsafe fn block<V: Vector>(&self, operands: Operands, rows: Range<usize>) {
        let classes = self.classes;
        let first = rows.start * self.classes;
        let len = rows.len() * self.classes;
        // SAFETY: the caller guarantees that these rows of the logits exist.
        let logits = unsafe { slice_at(operands.input(0), first, len) };
        // SAFETY: the last output has the shape of the logits, and only this thread has these rows.
        let results =
            unsafe { slice_at_mut(operands.output(operands.outputs.len() - 1), first, len) };
        for (logits, results) in logits
            .chunks_exact(classes)
            .zip(results.chunks_exact_mut(classes))
        {
            let top = largest(logits);
            results
                .iter_mut()
                .zip(logits)
                .for_each(|(result, logit)| *result = logit - top);
        }
        map_in_place!(V, results, |x| math::exp(x));

        for ((logits, results), row) in logits
            .chunks_exact(classes)
            .zip(results.chunks_exact_mut(classes))
            .zip(rows)
        {
            let total = sum(results);
            if let Mode::Plain = self.mode {
                results.iter_mut().for_each(|result| *result /= total);
                continue;
            }
            let top = largest(logits);
            let log_total = libm::logf(total);
            let surprise = |logit: f32| log_total - (logit - top);
            let loss = match &self.mode {
                Mode::SparseLoss(labels) => {
                    // SAFETY: the caller has checked the labels, and there is one for each row.
                    let label = unsafe { labels.get(operands.input(1), row) };
                    results.iter_mut().for_each(|result| *result /= total);
                    results[label] -= 1.0;
                    surprise(logits[label])
                }
                Mode::DenseLoss => {
                    // SAFETY: dense targets have the shape of the logits, so this row exists.
                    let targets: &[f32] =
                        unsafe { slice_at(operands.input(1), row * classes, classes) };
                    let scale = sum(targets) / total;
                    results
                        .iter_mut()
                        .zip(targets)
                        .for_each(|(result, target)| *result = *result * scale - target);
                    // A class that cannot be right costs nothing, even if its logit is minus
                    // infinity.
                    let costs = targets.iter().zip(logits).map(|(&target, &logit)| {
                        if target == 0.0 {
                            0.0
                        } else {
                            target * surprise(logit)
                        }
                    });
                    costs.sum()
                }
                Mode::Plain | Mode::Log => {
                    results
                        .iter_mut()
                        .zip(logits)
                        .for_each(|(result, &logit)| *result = -surprise(logit));
                    continue;
                }
            };
            // SAFETY: the first output has a loss for each row, and only this thread has this row.
            unsafe { *operands.output::<f32>(0).add(row) = loss };
        }
    }

    /// The same as [`block`](Self::block), for [`narrow_rows`].
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    unsafe fn narrow_block<V: Vector>(&self, operands: Operands, rows: Range<usize>) {
        let classes = self.classes;
        let zero = V::splat(0.0);
        let [mut logits, mut targets, mut results]: [Columns; 3] = Default::default();
        for first_row in rows.clone().step_by(V::LANES) {
            let count = V::LANES.min(rows.end - first_row);
            let first = first_row * classes;
            let len = count * classes;
            // SAFETY: the caller guarantees that these rows of the logits exist.
            logits.read(unsafe { slice_at(operands.input(0), first, len) }, classes);
            let [top, _] = logits.extremes::<V>(classes, 1.0);
            for class in 0..classes {
                results.set(class, math::exp(logits.get::<V>(class) - top));
            }
            let total = results.sums::<V>(classes);
            let log_total = math::log(total);
            macro_rules! surprise {
                ($class:expr) => {
                    log_total - (logits.get::<V>($class) - top)
                };
            }

            let mut loss = zero;
            match &self.mode {
                Mode::Plain => {
                    for class in 0..classes {
                        results.set(class, results.get::<V>(class) / total);
                    }
                }
                Mode::Log => {
                    for class in 0..classes {
                        results.set(class, math::neg(surprise!(class)));
                    }
                }
                Mode::SparseLoss(labels) => {
                    let mut lanes = [0.0; MAX_LANES];
                    for lane in 0..count {
                        // SAFETY: the caller has checked the labels, and there is one for each row.
                        lanes[lane] =
                            unsafe { labels.get(operands.input(1), first_row + lane) } as f32;
                    }
                    // SAFETY: the array is as long as any vector.
                    let label = unsafe { V::load(lanes.as_ptr()) };
                    for class in 0..classes {
                        let is_right = label.equal(V::splat(class as f32));
                        results.set(
                            class,
                            results.get::<V>(class) / total - math::flag(is_right),
                        );
                        loss = is_right.select(surprise!(class), loss);
                    }
                }
                Mode::DenseLoss => {
                    // SAFETY: dense targets have the shape of the logits, so these rows exist.
                    targets.read(unsafe { slice_at(operands.input(1), first, len) }, classes);
                    let scale = targets.sums::<V>(classes) / total;
                    for class in 0..classes {
                        let target = targets.get::<V>(class);
                        results.set(class, results.get::<V>(class) * scale - target);
                        loss = loss + target.equal(zero).select(zero, target * surprise!(class));
                    }
                }
            }
            // SAFETY: the last output has the shape of the logits, and any before it has a loss for each row. Only this
            // thread has these rows.
            unsafe {
                let last = operands.outputs.len() - 1;
                results.write(slice_at_mut(operands.output(last), first, len), classes);
                if last > 0 {
                    loss.store_some(operands.output::<f32>(0).add(first_row), count);
                }
            }
        }
    }
}

/// Folds with eight running values, so that a long row vectorises.
#[inline(always)]
fn fold(values: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<8>();
    let result = rest.iter().fold(start, |a, &b| combine(a, b));
    if chunks.is_empty() {
        return result;
    }
    let lanes = chunks.iter().fold([start; 8], |lanes, chunk| {
        core::array::from_fn(|i| combine(lanes[i], chunk[i]))
    });
    lanes.into_iter().fold(result, combine)
}

#[inline(always)]
pub(super) fn largest(values: &[f32]) -> f32 {
    fold(values, f32::NEG_INFINITY, |a, b| if a > b { a } else { b })
}

#[inline(always)]
pub(super) fn sum(values: &[f32]) -> f32 {
    fold(values, 0.0, |a, b| a + b)
}

impl Routine for Softmax {
    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let per_block = BLOCK.div_ceil(self.classes);
        // SAFETY: the labels are checked first, and each task writes only its own rows.
        unsafe {
            if let Mode::SparseLoss(labels) = &self.mode {
                labels.check(operands.input(1))?;
            }
            if narrow_rows::suits(self.classes) {
                let cycles = self.rows.saturating_mul(NARROW_CYCLES * self.classes);
                machine.split(self.rows, MAX_LANES, cycles, &|rows| {
                    dispatch!(machine.isa, V => self.narrow_block::<V>(operands, rows.clone()))
                });
                return Ok(());
            }
            let cycles = self.rows.saturating_mul(2 * self.classes + ROW_CYCLES);
            machine.split(self.rows, 1, cycles, &|rows| {
                for first in rows.clone().step_by(per_block) {
                    dispatch!(machine.isa, V => {
                        self.block::<V>(operands, first..rows.end.min(first + per_block))
                    });
                }
            });
        }
        Ok(())
    }
}
