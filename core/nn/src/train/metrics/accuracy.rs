//! Accuracy metrics: the fraction of predictions that match their targets.

use alloc::vec::Vec;

use super::{
    base::Metric,
    measure::{DEFAULT_THRESHOLD, Measure, MetricInput},
};
use crate::{Reduction, Result, Tensor, train::loss::targets::classes};

class! {
    /// The share of yes-or-no outputs that are right.
    pub BinaryAccuracy: Metric () {
        /// The output above which the answer is yes. For logits, use 0.
        threshold: f64 = DEFAULT_THRESHOLD,
    }
    positional: 0, unimplemented: [dtype]
}

impl Measure for BinaryAccuracy {
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
        let predicted = batch.outputs.greater(self.threshold)?;
        let targets = batch.targets_like(batch.outputs)?;
        batch.mean_of(&predicted.equal(targets)?)
    }

    fn threshold(&self) -> Option<f64> {
        Some(self.threshold)
    }
}

class! {
    /// The share of rows whose likeliest class is the one-hot target's.
    pub CategoricalAccuracy: Metric () {}
    positional: 0, unimplemented: [dtype]
}

impl Measure for CategoricalAccuracy {
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
        let predicted = batch.outputs.argmax(-1)?;
        let ids = batch.targets_like(batch.outputs)?.argmax(-1)?;
        batch.mean_of(&predicted.equal(ids)?)
    }
}

class! {
    /// The share of rows whose likeliest class is the target id.
    pub SparseCategoricalAccuracy: Metric () {}
    positional: 0, unimplemented: [dtype]
}

impl Measure for SparseCategoricalAccuracy {
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
        let predicted = batch.outputs.argmax(-1)?;
        let ids = batch.targets_like(&predicted)?;
        batch.mean_of(&predicted.equal(ids)?)
    }
}

class! {
    /// The share of rows whose one-hot target is among the likeliest classes.
    pub TopKCategoricalAccuracy: Metric () {
        /// How many classes count.
        k: usize = 5 => POSITIVE,
    }
    positional: 1, unimplemented: [dtype]
}

impl Measure for TopKCategoricalAccuracy {
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
        let ids = batch.targets_like(batch.outputs)?.argmax(-1)?;
        in_top_k(batch, &ids, self.k)
    }
}

class! {
    /// The share of rows whose target id is among the likeliest classes.
    pub SparseTopKCategoricalAccuracy: Metric () {
        /// How many classes count.
        k: usize = 5 => POSITIVE,
    }
    positional: 1, unimplemented: [dtype, from_sorted_ids]
}

impl Measure for SparseTopKCategoricalAccuracy {
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
        let ids = batch.targets_like(&batch.outputs.argmax(-1)?)?;
        in_top_k(batch, &ids, self.k)
    }
}

/// The sums for the fraction of rows in which fewer than `k` classes score above the target class.
fn in_top_k(batch: &MetricInput, ids: &Tensor, k: usize) -> Result<Vec<Tensor>> {
    let sum_over_classes = |x: Tensor, keepdims| x.reduce(Reduction::Sum, [-1], keepdims);
    let is_target = ids.one_hot(classes(batch.outputs.shape()))?;
    let target_score = sum_over_classes(is_target.select(batch.outputs, 0)?, true)?;
    let classes_above = sum_over_classes(batch.outputs.greater(target_score)?, false)?;
    batch.mean_of(&classes_above.less(k as f64)?)
}
