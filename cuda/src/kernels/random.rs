//! Random numbers, with the constants rounded as the CPU rounds them.

use nnscript_engine::backend::OpCall;
use nnscript_engine::op;
use nnscript_engine::{Distribution, Result};

use super::Job;
use crate::launch::Place;

const DRAWS_PER_THREAD: usize = 4;

/// The chance that a standard normal number is within two of zero.
const WITHIN_TWO: f32 = 0.954_499_7;

impl Job {
    pub(super) fn random(&mut self, op: &op::Random, call: &OpCall) -> Result<()> {
        let distribution = match op.distribution {
            Distribution::Uniform { low, high } => {
                let highest = (high as f32).next_down().max(low as f32);
                fields![0, low as f32, (high - low) as f32, highest, 0f32, 0, 0]
            }
            Distribution::Normal { mean, stddev } => {
                fields![1, mean as f32, stddev as f32, f32::INFINITY, 1f32, 0, 0]
            }
            Distribution::TruncatedNormal { mean, stddev } => {
                fields![1, mean as f32, stddev as f32, 2f32, WITHIN_TWO, 0, 0]
            }
            Distribution::Integers { low, high } => {
                fields![2, 0f32, 0f32, 0f32, 0f32, low, high.abs_diff(low)]
            }
            other => unreachable!("this version of the core has no {other:?}"),
        };
        let state = if call.inputs.is_empty() {
            fields![Place::Null, Place::Null]
        } else {
            fields![Place::Input(0), Place::Output(1)]
        };
        let len = op.sizes.shape().size();
        let arguments = fields![
            state,
            Place::Output(0),
            op.seed,
            op.first,
            len,
            distribution
        ];
        // Even an empty draw moves the stream on.
        self.for_each(
            "random_numbers",
            len.div_ceil(DRAWS_PER_THREAD).max(1),
            arguments,
        )
    }
}
