//! Random numbers as a function of a key and a position, so any split of the work gives the same
//! bits.

use alloc::{vec, vec::Vec};

use super::{rules::*, *};
use crate::{dtype::DType, shape::Sizes};

/// What random numbers are drawn from. All give `float32` except `Integers`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Distribution {
    /// From `low` up to, but not including, `high`.
    Uniform { low: f64, high: f64 },
    /// The bell curve.
    Normal { mean: f64, stddev: f64 },
    /// The bell curve, cut off two `stddev` from the mean.
    TruncatedNormal { mean: f64, stddev: f64 },
    /// `int32` from `low` up to, but not including, `high`.
    Integers { low: i32, high: i32 },
}

impl Distribution {
    /// The type of its numbers, or an error if its parameters make no sense.
    pub(crate) fn dtype(self) -> Result<DType> {
        let are_finite = |a: f64, b: f64| (a as f32).is_finite() && (b as f32).is_finite();
        match self {
            Self::Uniform { low, high } => {
                ensure!(
                    are_finite(low, high - low) && low <= high,
                    Argument,
                    "uniform numbers need finite bounds in order, not {low} and {high}"
                );
                Ok(DType::F32)
            }
            Self::Normal { mean, stddev } | Self::TruncatedNormal { mean, stddev } => {
                ensure!(
                    are_finite(mean, stddev) && stddev >= 0.0,
                    Argument,
                    "normal numbers need a finite mean and a stddev of at least 0, not {mean} and \
                     {stddev}"
                );
                Ok(DType::F32)
            }
            Self::Integers { low, high } => {
                ensure!(
                    low < high,
                    Argument,
                    "there is no integer from {low} up to, but not including, {high}"
                );
                Ok(DType::I32)
            }
        }
    }
}

/// A tensor of random numbers.
#[derive(Clone, Debug)]
pub struct Random {
    /// What they are drawn from.
    pub distribution: Distribution,
    /// Its shape.
    pub sizes: Sizes,
    /// The key.
    pub seed: u64,
    /// The position of its first element. Unless that is 0, no position may reach 2^32.
    pub first: usize,
    /// Whether it takes a stream's state, two `int32`, which is mixed into the key so that a plan
    /// gives new numbers at each run. The next state is then a second output: each word plus one,
    /// wrapping.
    pub has_state: bool,
}

impl Rules for Random {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        let distribution = Distribution::Uniform {
            low: 0.0,
            high: 1.0,
        };
        offer(Self {
            distribution,
            sizes: Sizes::default(),
            seed: 0,
            first: 0,
            has_state: false,
        });
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "random",
            operands: Operands::Each(if self.has_state {
                &[Some(DType::I32)]
            } else {
                &[]
            }),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit(
            "distribution",
            Attribute::Distribution(&mut self.distribution),
        )?;
        visit("shape", Attribute::Sizes(&mut self.sizes))?;
        visit("seed", Attribute::Seed(&mut self.seed))?;
        visit("first", Attribute::Index(&mut self.first))?;
        visit("has_state", Attribute::Flag(&mut self.has_state))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let end = self.sizes.elements() + self.first;
        ensure!(
            self.first == 0 || end.fixed().is_none_or(|end| end <= u32::MAX.into()),
            Argument,
            "random numbers of shape {} cannot start at position {}",
            self.sizes,
            self.first
        );
        let mut outputs = vec![TensorType {
            sizes: self.sizes.clone(),
            dtype: self.distribution.dtype()?,
        }];
        if let [state] = inputs {
            ensure!(
                state.shape() == [2],
                Shape,
                "a random state is two numbers, not {}",
                state.sizes
            );
            outputs.push((*state).clone());
        }
        Ok(outputs)
    }

    fn gradient(&self, _: &Backward, _: usize) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::RowByRow
    }
}

/// The step of a SplitMix64 sequence, and its inverse modulo 2^64.
const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
const GAMMA_INVERSE: u64 = 0xf1de_83e1_9937_733d;

/// The state with which a [`Random`] of seed 0 gives the numbers of `seed` with no state. A
/// kernel's key is `mix(seed, state)`.
pub(crate) fn state_for_seed(seed: u64) -> u64 {
    seed.wrapping_mul(GAMMA_INVERSE)
}

/// The `count`th number of the SplitMix64 sequence that starts at `seed`.
pub fn mix(seed: u64, count: u64) -> u64 {
    let z = seed.wrapping_add(count.wrapping_add(1).wrapping_mul(GAMMA));
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}
