//! Rows that are narrower than a vector, such as the logits of a few classes. They are taken a vector's worth at a
//! time and turned into columns, so that each lane works on a row of its own.

use super::simd::{MAX_LANES, Vector};

/// Wider rows fill a vector on their own.
pub(super) const MAX_WIDTH: usize = 15;

/// Whether rows of this width are done so. A microcontroller has no vectors to gain by.
pub(super) fn suits(width: usize) -> bool {
    !cfg!(target_os = "none") && (1..=MAX_WIDTH).contains(&width)
}

/// Some rows, at most one for each lane. The other lanes hold whatever they did before.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Columns([[f32; MAX_LANES]; MAX_WIDTH]);

impl Columns {
    #[inline(always)]
    pub fn read(&mut self, rows: &[f32], width: usize) {
        for (lane, row) in (0..MAX_LANES).zip(rows.chunks_exact(width)) {
            // A constant bound keeps the compiler from preparing for long rows.
            for column in 0..MAX_WIDTH.min(width) {
                self.0[column][lane] = row[column];
            }
        }
    }

    #[inline(always)]
    pub fn write(&self, rows: &mut [f32], width: usize) {
        for (lane, row) in (0..MAX_LANES).zip(rows.chunks_exact_mut(width)) {
            for column in 0..MAX_WIDTH.min(width) {
                row[column] = self.0[column][lane];
            }
        }
    }

    #[inline(always)]
    pub fn get<V: Vector>(&self, column: usize) -> V {
        // SAFETY: a column is as long as any vector.
        unsafe { V::load(self.0[column].as_ptr()) }
    }

    #[inline(always)]
    pub fn set<V: Vector>(&mut self, column: usize, values: V) {
        // SAFETY: a column is as long as any vector.
        unsafe { values.store(self.0[column].as_mut_ptr()) }
    }

    #[inline(always)]
    pub fn sums<V: Vector>(&self, width: usize) -> V {
        let mut sums = V::splat(0.0);
        for column in 0..width {
            sums = sums + self.get(column);
        }
        sums
    }

    /// Each row's value that is largest when multiplied by `sign`, and its column. The earliest of equal values wins,
    /// as does the first NaN.
    #[inline(always)]
    pub fn extremes<V: Vector>(&self, width: usize, sign: f32) -> [V; 2] {
        let sign = V::splat(sign);
        let mut best = sign * self.get(0);
        let mut place = V::splat(0.0);
        for column in 1..width {
            let other = sign * self.get(column);
            let wins = other.less_equal(best).xor(best.equal(best));
            best = wins.select(other, best);
            place = wins.select(V::splat(column as f32), place);
        }
        [sign * best, place]
    }
}
