//! The training step, and recording it and the validation step before any memory is allocated.

use alloc::{rc::Rc, vec, vec::Vec};

use super::{DivergenceCheck, Fit};
use crate::{
    DType, Result, Tensor,
    config::{AT_LEAST_ZERO, Value},
    nn::Model,
    parallel,
    train::{
        data::{Batch, Batching, Data, Feed, Purpose},
        inference::Evaluation,
        loss::targets,
        runner::{Runner, Tracker},
    },
};

/// A fit whose steps have been recorded, but which has no workspace yet.
pub(super) struct PreparedFit<'a> {
    pub data: Data,
    pub held_out: Option<Data>,
    pub training: Runner<'a>,
    pub validation: Option<Evaluation<'a>>,
    pub tracker: Rc<Tracker>,
    pub divergence: Rc<DivergenceCheck>,
}

impl<'a> PreparedFit<'a> {
    pub fn new(model: &'a Model, data: &Data, options: &Fit) -> Result<Self> {
        let tracker = Rc::new(Tracker::new(&model.require_compiled()?));
        let divergence = Rc::new(DivergenceCheck::new(model.engine()));
        let (data, held_out) = options.split_data(data)?;
        let purpose = Purpose::Training {
            shuffle: options.shuffle,
        };
        let feed = Feed::new(&data, options.training, purpose)?;
        let step = {
            let tracker = tracker.clone();
            let divergence = divergence.clone();
            let class_weight = options.class_weight.clone();
            move |batch| {
                let batch = model.apply_class_weights(batch, &class_weight)?;
                let loss = model.train_step(&batch, &tracker)?;
                divergence.watch(&loss)?;
                Ok(vec![])
            }
        };
        let training = Runner::new(model, feed, step)?;
        let validation = held_out.as_ref().map(|held_out| {
            let inherited = options
                .training
                .batch_size
                .filter(|_| !held_out.is_batched());
            let batch_size = options.validation.batch_size.or(inherited);
            let batching = Batching {
                batch_size,
                ..options.validation
            };
            Evaluation::new(model, held_out, batching)
        });
        let validation = validation
            .transpose()
            .map_err(|error| error.within("validation"))?;
        Ok(Self {
            data,
            held_out,
            training,
            validation,
            tracker,
            divergence,
        })
    }

    pub fn runners(&mut self) -> Vec<&mut Runner<'a>> {
        let validation = self
            .validation
            .as_mut()
            .map(|validation| &mut validation.runner);
        [&mut self.training].into_iter().chain(validation).collect()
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
        tracker.compiled.optimizer.update(gradients)?;
        Ok(reduced[0].clone())
    }

    /// Gives each sample the weight of its class as its sample weight.
    fn apply_class_weights(
        &self,
        mut batch: Batch,
        class_weight: &[(usize, f64)],
    ) -> Result<Batch> {
        if class_weight.is_empty() {
            return Ok(batch);
        }
        let (Some(output), [y], []) = (self.output(), &batch.targets[..], &batch.weights[..])
        else {
            bail!(
                Argument,
                "class_weight is for a model with one output, and cannot be combined with \
                 sample_weight"
            );
        };
        let ids = targets::class_ids(y, output.shape())?;
        let classes = targets::classes(output.shape()).max(2);
        let mut weights = self.engine().ones(ids.shape(), DType::F32)?;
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
}
