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
    fn sums(&self, batch: &Scored) -> Result<Vec<Tensor>>;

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
pub(crate) struct Scored<'a> {
    pub name: &'a str,
    pub targets: &'a Tensor,
    pub outputs: &'a Tensor,
    pub weights: Option<&'a Tensor>,
    /// See [`Running::centre_on`](super::accumulator::Running::centre_on).
    pub centre_on: &'a dyn Fn(&Tensor) -> Result<Tensor>,
}

impl Scored<'_> {
    /// How much each of `values` counts, unless they all count as one.
    pub fn weights(&self, values: &Tensor) -> Result<Option<Tensor>> {
        let given = self
            .weights
            .map(|weights| weights_for(&weights.upcast()?, values)?.broadcast_to(values.shape()))
            .transpose()?;
        match (given, mask_for(self.outputs, values)?) {
            (Some(given), Some(mask)) => mask.select(given, 0).map(Some),
            (given, mask) => Ok(given.or(mask)),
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
pub(crate) fn ratio(above: f64, below: f64) -> f64 {
    if below == 0.0 { 0.0 } else { above / below }
}
