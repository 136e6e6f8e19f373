//! Metrics that add up any values, such as the losses of a loop of the user's own.

use alloc::{vec, vec::Vec};

use super::{
    base::Metric,
    measure::{Measure, MetricInput},
};
use crate::{Result, Tensor};

class! {
    /// The weighted mean of the values that `update_state` is given.
    pub Mean: Metric () {}
    positional: 0, unimplemented: [dtype]
}

impl Measure for Mean {
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
        batch.mean_of(batch.outputs)
    }

    fn has_targets(&self) -> bool {
        false
    }
}

class! {
    /// The weighted sum of the values that `update_state` is given.
    pub Sum: Metric () {}
    positional: 0, unimplemented: [dtype]
}

impl Measure for Sum {
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
        let values = match batch.weights(batch.outputs)? {
            Some(weights) => batch.outputs.mul(weights)?,
            None => batch.outputs.clone(),
        };
        Ok(vec![values.sum()?])
    }

    fn result(&self, sums: &[Vec<f64>]) -> f64 {
        sums[0][0]
    }

    fn has_targets(&self) -> bool {
        false
    }
}
