//! Random numbers from a keyed hash of each element's position.

use core::ops::Range;

use super::{
    Machine, Operands, Routine,
    simd::{Vector, math},
    slice_at_mut,
};
use crate::{
    backend::OpCall,
    error::Result,
    op::{self, Distribution, mix},
};

/// The probability that a standard normal sample is within two standard deviations of zero.
const WITHIN_TWO: f32 = 0.954_499_7;

/// The elements that are made at a time. A power of two, so that a block never crosses 2^32.
pub(super) const BLOCK: usize = 1024;

pub(super) struct Random {
    op: op::Random,
    has_draws: bool,
}

/// A permutation of 32 bits in which each bit affects all the others.
#[inline(always)]
pub(super) fn scramble(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
    let x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
    x ^ (x >> 16)
}

impl Random {
    pub fn new(op: &op::Random, call: &OpCall) -> Self {
        Self {
            op: op.clone(),
            has_draws: !call.inputs.is_empty(),
        }
    }

    /// Fills the block that starts at `first`.
    #[inline(always)]
    fn floats<V: Vector>(&self, seed: u64, first: usize, values: &mut [f32]) {
        let key = mix(seed, first as u64 >> 32);
        let start = (first as u32).wrapping_add(key as u32);
        let second_key = (key >> 32) as u32;
        // From 0 up to 1, in steps of 2^-24.
        let unit = |i: usize| {
            (scramble(scramble(start.wrapping_add(i as u32)) ^ second_key) >> 8) as i32 as f32
                / (1 << 24) as f32
        };
        let (mean, stddev, share, limit) = match self.op.distribution {
            Distribution::Normal { mean, stddev } => (mean, stddev, 1.0, f32::INFINITY),
            Distribution::TruncatedNormal { mean, stddev } => (mean, stddev, WITHIN_TWO, 2.0),
            Distribution::Uniform { low, high } => {
                let width = (high - low) as f32;
                let low = low as f32;
                // Rounding could otherwise reach the upper bound.
                let highest = (high as f32).next_down().max(low);
                for (i, value) in values.iter_mut().enumerate() {
                    let drawn = unit(i) * width + low;
                    *value = if drawn < highest { drawn } else { highest };
                }
                return;
            }
            Distribution::Integers { .. } => unreachable!("integers are made apart"),
        };
        for (i, value) in values.iter_mut().enumerate() {
            *value = (unit(i) * 2.0 - (1.0 - f32::EPSILON / 2.0)) * share;
        }
        let mean = V::splat(mean as f32);
        let stddev = V::splat(stddev as f32);
        let lowest = V::splat(-limit);
        let highest = V::splat(limit);
        map_in_place!(V, values, |x| math::normal_quantile(x)
            .at_least(lowest)
            .at_most(highest)
            .mul_add(stddev, mean));
    }
}

impl Routine for Random {
    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let draws = if self.has_draws {
            // SAFETY: the input is two `int32`, in a buffer that is aligned for a `u64`.
            unsafe { *operands.input::<u64>(0) }
        } else {
            0
        };
        if self.has_draws {
            let next = [draws as u32, (draws >> 32) as u32].map(|word| word.wrapping_add(1));
            // SAFETY: with an input, there is a second output like it.
            unsafe { *operands.output::<[u32; 2]>(1) = next };
        }
        let seed = mix(self.op.seed, draws);
        let len = self.op.sizes.shape().size();
        let task = |range: Range<usize>| {
            if let Distribution::Integers { low, high } = self.op.distribution {
                // SAFETY: the range is this task's own.
                let values =
                    unsafe { slice_at_mut(operands.output::<i32>(0), range.start, range.len()) };
                for (value, position) in values.iter_mut().zip(range) {
                    let above = (u128::from(mix(seed, (self.op.first + position) as u64))
                        * u128::from(high.abs_diff(low)))
                        >> 64;
                    *value = low.wrapping_add(above as i32);
                }
                return;
            }
            for first in range.clone().step_by(BLOCK) {
                // SAFETY: the block is inside this task's range.
                let values = unsafe {
                    slice_at_mut(operands.output(0), first, BLOCK.min(range.end - first))
                };
                dispatch!(machine.isa, V => self.floats::<V>(seed, self.op.first + first, values));
            }
        };
        // SAFETY: each task writes only its own range.
        unsafe { machine.split(len, BLOCK, len.saturating_mul(2), &task) };
        Ok(())
    }
}
