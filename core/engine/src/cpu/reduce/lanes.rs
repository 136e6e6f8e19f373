//! The inner loops of reductions, over short arrays that the compiler turns into vectors.

use core::ops::{Add, AddAssign, Mul, Sub};

use super::{LANE_TERMS, Partial, WIDTH};
use crate::dtype::Number;

/// The lanes that one line is folded in.
pub(super) const SHORT: usize = 16;

#[inline(always)]
fn fold<T: Number, A: Lane>(
    values: &[T],
    start: A,
    term: impl Fn(A) -> A,
    join: impl Fn(A, A) -> A,
) -> A {
    let (chunks, rest) = values.as_chunks::<SHORT>();
    let rest = rest
        .iter()
        .fold(start, |so_far, &value| join(so_far, term(A::read(value))));
    if chunks.is_empty() {
        return rest;
    }
    let mut lanes = [start; SHORT];
    for chunk in chunks {
        for lane in 0..SHORT {
            lanes[lane] = join(lanes[lane], term(A::read(chunk[lane])));
        }
    }
    // Without `black_box`, the compiler would use narrower vectors in the loop above to suit the
    // pairwise sums below.
    let mut lanes = core::hint::black_box(lanes);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = join(lanes[lane], lanes[lane + half]);
        }
    }
    join(lanes[0], rest)
}

/// The [`Partial`] sums of a line that is short enough to add up in the lanes alone.
#[inline(always)]
pub(super) fn short_sums<T: Number, A: Lane>(values: &[T], with_squares: bool) -> Partial {
    let zero = A::of(0.0);
    let count = values.len() as f64;
    if !with_squares {
        return [fold(values, zero, |value| value, |a, b| a + b).into(), 0.0];
    }
    let first = A::read(values[0]);
    let sum = fold(values, zero, |value| value - first, |a, b| a + b).into() + count * first.into();
    let centre = A::of(sum / count);
    let squares = fold(
        values,
        zero,
        |value| (value - centre) * (value - centre),
        |a, b| a + b,
    )
    .into();
    let rounding = sum / count - centre.into();
    let squares = squares - count * rounding * rounding;
    [sum, if squares < 0.0 { 0.0 } else { squares }]
}

/// The maximum, or NaN if either is. It is written as a sum because selecting `a` itself would
/// compile to a masked store.
#[inline(always)]
#[allow(clippy::eq_op)]
fn larger<A: Lane>(a: A, b: A) -> A {
    (if a > b { a } else { b }) + if a != a { a } else { A::of(-0.0) }
}

/// Whether `other` takes the place of `best`: it is larger, or the first NaN.
#[inline(always)]
#[allow(clippy::eq_op, clippy::neg_cmp_op_on_partial_ord)]
fn beats<A: Lane>(other: A, best: A) -> bool {
    !(best >= other) & (best == best)
}

/// The value of a line that is largest when multiplied by `sign`, and where it first is, if that is
/// wanted.
#[inline(always)]
#[allow(clippy::eq_op)]
pub(super) fn extreme<T: Number, A: Lane>(
    values: &[T],
    sign: A,
    wants_place: bool,
) -> (f64, usize) {
    let lowest = A::of(f64::NEG_INFINITY);
    if values.len() < SHORT {
        // Without a branch, since the winner among a few classes is anywhere.
        let (best, place) =
            values
                .iter()
                .enumerate()
                .fold((lowest, 0), |(best, place), (index, &value)| {
                    let value = sign * A::read(value);
                    (
                        larger(best, value),
                        place.max(index * usize::from(beats(value, best))),
                    )
                });
        return ((sign * best).into(), place);
    }
    let best = sign
        * fold(
            values,
            lowest,
            |value| sign * value,
            |a, b| if (b > a) | (b != b) { b } else { a },
        );
    let is_best = |&value: &T| (A::read(value) == best) | (A::read(value) != A::read(value));
    if !wants_place {
        return (best.into(), 0);
    }
    let chunks = values.as_chunks::<SHORT>().0.iter();
    let passed = SHORT
        * chunks
            .take_while(|chunk| !chunk.iter().fold(false, |any, value| any | is_best(value)))
            .count();
    (
        best.into(),
        passed + values[passed..].iter().position(is_best).unwrap_or(0),
    )
}

/// The accumulator type: `f32`, or `f64` for `int32`, which `f32` would round.
pub(super) trait Lane:
    Copy
    + Add<Output = Self>
    + AddAssign
    + Sub<Output = Self>
    + Mul<Output = Self>
    + PartialOrd
    + Into<f64>
{
    fn of(value: f64) -> Self;
    fn read(value: impl Number) -> Self;
}

impl Lane for f32 {
    #[inline(always)]
    fn of(value: f64) -> Self {
        value as f32
    }

    #[inline(always)]
    fn read(value: impl Number) -> Self {
        value.to_f32()
    }
}

impl Lane for f64 {
    #[inline(always)]
    fn of(value: f64) -> Self {
        value
    }

    #[inline(always)]
    fn read(value: impl Number) -> Self {
        value.to_f64()
    }
}

pub(super) struct Lanes<A> {
    pub sums: [A; WIDTH],
    pub centres: [A; WIDTH],
    pub totals: [f64; WIDTH],
}

impl<A: Lane> Lanes<A> {
    #[inline(always)]
    pub fn centre_on(&mut self, width: usize, columns: impl Iterator<Item = A> + Clone) {
        self.centres[..width]
            .iter_mut()
            .zip(columns.cycle())
            .for_each(|(centre, value)| *centre = value);
    }

    /// [`extreme`] down each column, for rows that start `step` apart and are numbered from
    /// `first`.
    #[inline(always)]
    pub fn extremes<T: Number>(
        &mut self,
        values: &[T],
        step: usize,
        sign: A,
        wants_places: bool,
        first: usize,
        to: &mut [Partial],
    ) {
        let best = &mut self.sums[..to.len()];
        let mut places = [0u32; WIDTH];
        best.fill(A::of(f64::NEG_INFINITY));
        for (row, values) in values.chunks(step).enumerate() {
            if !wants_places {
                best.iter_mut()
                    .zip(values)
                    .for_each(|(best, &value)| *best = larger(*best, sign * A::read(value)));
                continue;
            }
            for ((best, place), &value) in best.iter_mut().zip(&mut places).zip(values) {
                let value = sign * A::read(value);
                // A multiplication, because a branch would compile to a masked store, which is slow
                // on some processors.
                *place = (*place).max(row as u32 * u32::from(beats(value, *best)));
                *best = larger(*best, value);
            }
        }
        for ((to, &best), place) in to.iter_mut().zip(&*best).zip(places) {
            *to = [(sign * best).into(), (first + place as usize) as f64];
        }
    }

    /// Totals `term(value, centre)` down `width` lanes of `values`, whose rows start `step` apart. The lanes repeat
    /// after `columns`, and the first of each ends with the total of them all.
    #[inline(always)]
    pub fn add_up<T: Number>(
        &mut self,
        values: &[T],
        columns: usize,
        width: usize,
        step: usize,
        term: impl Fn(A, A) -> A,
    ) {
        let sums = &mut self.sums[..width];
        let totals = &mut self.totals[..width];
        totals.fill(0.0);
        for stretch in values.chunks(step.saturating_mul(LANE_TERMS)) {
            sums.fill(A::of(0.0));
            for row in stretch.chunks(step) {
                sums.iter_mut()
                    .zip(row)
                    .zip(&self.centres)
                    .for_each(|((sum, &value), &centre)| *sum += term(A::read(value), centre));
            }
            totals
                .iter_mut()
                .zip(&*sums)
                .for_each(|(total, &sum)| *total += sum.into());
        }
        let (totals, repeats) = totals.split_at_mut(columns);
        for repeat in repeats.chunks_exact(columns) {
            totals
                .iter_mut()
                .zip(repeat)
                .for_each(|(total, other)| *total += other);
        }
    }
}
