//! What a metric class implements.
//!
//! A metric reduces each batch to a few sums. Those are accumulated on the device, and the metric
//! computes its result from their totals.

use alloc::{vec, vec::Vec};

use crate::{
    Result, Tensor,
    config::Described,
    ext::TensorExt,
    train::loss::targets::{aligned, mask_for, weights_for},
};

/// A metric's sums on the host, each flattened. If the metric has a centre, that comes last.
pub(crate) type Sums = Vec<Vec<f64>>;

/// The decision threshold for probabilities.
pub(crate) const DEFAULT_THRESHOLD: f64 = 0.5;

/// A class's default key in the logs. The list of classes in the parent module implements it.
pub(crate) trait LogName {
    fn default_name(&self) -> &'static str;
}

/// The computation behind one class of metric.
pub(crate) trait Measure: Described + LogName {
    /// The batch's sums.
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>>;

    /// The metric's value, given its sums over all batches. By default, the first over the second.
    fn result(&self, sums: &[Vec<f64>]) -> f64 {
        ratio(sums[0][0], sums[1][0])
    }

    /// Its value for each class, if it has been asked for those. Its result is then their mean.
    fn by_class(&self, _sums: &[Vec<f64>]) -> Option<Vec<f64>> {
        None
    }

    /// The decision threshold, if the metric has one and accepts logits as well as probabilities.
    fn threshold(&self) -> Option<f64> {
        None
    }

    /// Shifts `sums` to the centre of `earlier`, so that the two can be added.
    fn align(&self, _sums: &mut Sums, _earlier: &Sums) {}

    fn higher_is_better(&self) -> bool {
        true
    }

    /// Without targets, it adds up the values that it is given as outputs.
    fn has_targets(&self) -> bool {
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
    /// The weight of each of `values`, from the sample weights and the mask. `None` means all ones.
    pub fn weights(&self, values: &Tensor) -> Result<Option<Tensor>> {
        let weights = match self.weights {
            Some(weights) => {
                Some(weights_for(&weights.upcast()?, values)?.broadcast_to(values.shape())?)
            }
            None => None,
        };
        match (weights, mask_for(self.outputs, values)?) {
            (Some(weights), Some(mask)) => mask.select(weights, 0).map(Some),
            (weights, mask) => Ok(weights.or(mask)),
        }
    }

    /// The two sums whose ratio is the mean of `values`. They are scaled so that each sample counts
    /// equally, however many values it has.
    pub fn mean_of(&self, values: &Tensor) -> Result<Vec<Tensor>> {
        let samples = self.outputs.shape()[0] as f64;
        let size = values.size() as f64;
        let per_sample = |values: &Tensor| {
            if size == samples {
                values.sum()
            } else {
                values.sum()? * (samples / size)
            }
        };
        Ok(match self.weights(values)? {
            Some(weights) => vec![per_sample(&values.mul(&weights)?)?, per_sample(&weights)?],
            None => vec![per_sample(values)?, values.engine().scalar(samples)?],
        })
    }

    /// The targets in the shape of `like`. They are never broadcast.
    pub fn targets_like(&self, like: &Tensor) -> Result<Tensor> {
        aligned(self.targets, like.shape()).unwrap_or_else(|| {
            bail!(
                Shape,
                "the metric {} needs targets of shape {}, but y has shape {}",
                self.name,
                like.shape(),
                self.targets.shape();
                "metrics named sparse take class ids, and the others take targets shaped like \
                 the outputs"
            )
        })
    }
}

/// Zero over zero is zero, as in Keras.
pub(crate) fn ratio(numerator: f64, denominator: f64) -> f64 {
    if denominator == 0.0 {
        0.0
    } else {
        numerator / denominator
    }
}
