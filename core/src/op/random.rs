//! Random numbers as a function of a key and a position, so any split of the work gives the same bits.

use alloc::vec::Vec;

use super::{Backward, Rules, signature::*};
use crate::{DType, Distribution, Result, Shape, Spec, Tensor};

/// An optional input of two `int32`, a stream's state, is mixed into the seed, so that a plan can give
/// new numbers each time that it runs. The next state is then a second output: each word plus one, wrapping.
#[derive(Clone, Debug)]
pub struct Random {
    pub distribution: Distribution,
    pub shape: Shape,
    pub seed: u64,
    /// The position of its first element. Unless that is 0, no position reaches 2^32.
    pub first: usize,
}

impl Rules for Random {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Optional(DType::I32),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
            rows: Rows::Independent,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        ensure!(
            inputs.iter().all(|state| state.shape == [2]),
            Shape,
            "a random stream's state is two numbers"
        );
        let finite = |a: f64, b: f64| (a as f32).is_finite() && (b as f32).is_finite();
        let dtype = match self.distribution {
            Distribution::Uniform { low, high } => {
                ensure!(
                    finite(low, high - low) && low <= high,
                    Argument,
                    "uniform numbers need finite bounds in order, not {low} and {high}"
                );
                DType::F32
            }
            Distribution::Normal { mean, stddev } | Distribution::TruncatedNormal { mean, stddev } => {
                ensure!(
                    finite(mean, stddev) && stddev >= 0.0,
                    Argument,
                    "normal numbers need a finite mean and a stddev of at least 0, not {mean} and {stddev}"
                );
                DType::F32
            }
            Distribution::Integers { low, high } => {
                ensure!(
                    low < high,
                    Argument,
                    "there is no integer from {low} up to, but not including, {high}"
                );
                DType::I32
            }
        };
        Ok([&[Spec::new(self.shape, dtype)?], inputs].concat())
    }

    fn gradient(&self, _: &Backward, _: usize) -> Result<Option<Tensor>> {
        Ok(None)
    }
}
