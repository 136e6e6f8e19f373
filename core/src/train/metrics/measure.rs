//! What a metric class implements.
//!
//! A metric reduces each batch to a few sums. Those are accumulated on the device, and the metric
//! computes its result from their totals.

use alloc::{vec, vec::Vec};

use crate::{Result, Tensor, config::Described, train::loss::targets::{aligned, mask_for, weights_for}};

/// Sums as the host holds them. A metric that has a centre gives that as the last.
pub(crate) type Sums = Vec<Vec<f64>>;

pub(crate) trait Measure: Described {
    fn default_name(&self) -> &'static str;

    /// The batch's sums.
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>>;

    fn result(&self, sums: &[Vec<f64>]) -> f64 {
        ratio(sums[0][0], sums[1][0])
    }

    /// The output above which the answer is yes, for a metric that does not check that it is given probabilities.
    fn threshold(&self) -> Option<f64> {
        None
    }

    /// Makes `sums` fit to be added to `earlier`, if they were taken about another centre.
    fn align(&self, _sums: &mut Sums, _earlier: &Sums) {}

    fn higher_is_better(&self) -> bool {
        true
    }
}

/// One batch as a metric sees it.
pub(crate) struct MetricInput<'a> {
    pub name: &'a str,
    pub targets: &'a Tensor,
    pub outputs: &'a Tensor,
    pub weights: Option<&'a Tensor>,
    /// See [`Accumulator::centre_on`](super::accumulator::Accumulator::centre_on).
    pub centre_on: &'a dyn Fn(&Tensor) -> Result<Tensor>,
}

impl MetricInput<'_> {
    /// How much each of `values` counts, unless they all count as one.
    pub fn weights(&self, values: &Tensor) -> Result<Option<Tensor>> {
        let weights = self
            .weights
            .map(|weights| weights_for(&weights.upcast()?, values)?.broadcast_to(values.shape()))
            .transpose()?;
        match (weights, mask_for(self.outputs, values)?) {
            (Some(weights), Some(mask)) => mask.select(weights, 0).map(Some),
            (weights, mask) => Ok(weights.or(mask)),
        }
    }

    /// The sums whose ratio is the mean of `values`, in which each sample has the same say.
    pub fn mean_of(&self, values: &Tensor) -> Result<Vec<Tensor>> {
        let (samples, size) = (self.outputs.shape()[0] as f64, values.size() as f64);
        let per_sample =
            |values: &Tensor| if size == samples { values.sum() } else { values.sum()? * (samples / size) };
        Ok(match self.weights(values)? {
            Some(weights) => vec![per_sample(&values.mul(&weights)?)?, per_sample(&weights)?],
            None => vec![per_sample(values)?, values.engine().scalar(samples)?],
        })
    }

    /// The targets in the shape of `like`. They are never broadcast.
    pub fn targets_like(&self, like: &Tensor) -> Result<Tensor> {
        aligned(self.targets, like.shape()).unwrap_or_else(|| {
            bail!(Shape, "the metric {} needs targets of shape {}, but y has shape {}", self.name, like.shape(), self.targets.shape();
                "metrics named sparse take class ids, and the others take targets shaped like the outputs")
        })
    }
}

/// Zero over zero is zero, as in Keras.
pub(crate) fn ratio(numerator: f64, denominator: f64) -> f64 {
    if denominator == 0.0 { 0.0 } else { numerator / denominator }
}
