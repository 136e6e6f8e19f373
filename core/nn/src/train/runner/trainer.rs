//! What `fit` and `evaluate` do with each batch, and how a compiled model does it.

use alloc::{vec, vec::Vec};

use super::Tracker;
use crate::{
    DType, Result, Shape, Tensor,
    config::{AT_LEAST_ZERO, Value},
    nn::Model,
    parallel,
    train::{data::Batch, loss::targets},
};

/// A compiled model, or a step of the user's own. Its methods are called while a plan is recorded.
pub(crate) trait Trainer {
    fn model(&self) -> &Model;

    /// Takes one step. Returns the loss, if there is one.
    fn train(
        &self,
        batch: Batch,
        class_weight: &[(usize, f64)],
        tracker: &Tracker,
    ) -> Result<Option<Tensor>>;

    /// Only measures.
    fn test(&self, batch: Batch, tracker: &Tracker) -> Result<()>;
}

impl Trainer for Model {
    fn model(&self) -> &Model {
        self
    }

    fn train(
        &self,
        batch: Batch,
        class_weight: &[(usize, f64)],
        tracker: &Tracker,
    ) -> Result<Option<Tensor>> {
        let batch = apply_class_weights(
            batch,
            class_weight,
            self.output().map(|output| output.shape()),
        )?;
        self.train_step(&batch, tracker).map(Some)
    }

    fn test(&self, batch: Batch, tracker: &Tracker) -> Result<()> {
        tracker.score(self, &batch, false).map(drop)
    }
}

impl Model {
    /// Forward, loss, backward, update and metrics, written once as tensor operations. Returns the
    /// loss.
    fn train_step(&self, batch: &Batch, tracker: &Tracker) -> Result<Tensor> {
        if tracker.compiled.has_unrecorded_loss() {
            // A custom loss that could not be recorded without targets may have weights of its own.
            // It is recorded now, so that `trainable_weights` includes them.
            let specs: Vec<_> = batch.tensors().map(Tensor::spec).collect();
            crate::Plan::record(self.engine(), &specs, |parts| {
                let (inputs, rest) = parts.split_at(batch.inputs.len());
                let unweighted = Batch::new(inputs, &rest[..batch.targets.len()]);
                Tracker::new(&tracker.compiled).score(self, &unweighted, false)?;
                Ok(vec![])
            })?;
        }
        let weights = self.trainable_weights();
        let (loss, gradients) = self
            .engine()
            .partial_gradients(&weights, || tracker.score(self, batch, true))?;
        ensure!(
            gradients.iter().any(Option::is_some),
            Argument,
            "the model has no trainable weight that the loss depends on";
            "add a layer with weights, or set trainable on a frozen one"
        );
        let known = weights
            .iter()
            .zip(gradients)
            .filter_map(|(weight, gradient)| Some((weight, gradient?)));
        let (weights, gradients): (Vec<_>, Vec<_>) = known.unzip();
        // Under data parallelism, the loss and the gradients are all-reduced together.
        let reduced = parallel::all_reduce_each([vec![loss], gradients].concat())?;
        let gradients = weights.into_iter().zip(&reduced[1..]);
        self.optimizer()?.update(gradients)?;
        Ok(reduced[0].clone())
    }
}

/// Gives each sample the weight of its class as its sample weight. `output` is the shape of the
/// model's only output.
pub(crate) fn apply_class_weights(
    mut batch: Batch,
    class_weight: &[(usize, f64)],
    output: Option<Shape>,
) -> Result<Batch> {
    if class_weight.is_empty() {
        return Ok(batch);
    }
    let is_plain = batch.targets.len() == 1 && batch.weights.is_empty();
    let Some(output) = output.filter(|_| is_plain) else {
        bail!(
            Argument,
            "class_weight is for a model with one output, and cannot be combined with \
             sample_weight"
        );
    };
    let y = &batch.targets[0];
    let ids = targets::class_ids(y, output)?;
    let classes = targets::classes(output).max(2);
    let mut weights = y.engine().ones(ids.shape(), DType::F32)?;
    for &(class, weight) in class_weight {
        ensure!(
            class < classes,
            Argument,
            "class_weight has a class {class}, but the model's classes are 0 to {}",
            classes - 1
        );
        AT_LEAST_ZERO.check("fit", "class_weight", &Value::Float(weight))?;
        weights = ids.equal(class as f64)?.select(weight, weights)?;
    }
    batch.weights.push(weights);
    Ok(batch)
}
