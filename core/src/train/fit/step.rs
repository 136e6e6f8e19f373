//! The training step, and recording it and the validation step before any memory is allocated.

use alloc::{rc::Rc, vec, vec::Vec};

use super::{Divergence, Fit};
use crate::{DType, Result, Tensor, config::{AT_LEAST_ZERO, Value}, nn::Model,
train::{data::{Batch, Batching, Data, Feed, Purpose}, inference::Evaluation, loss::targets, runner::{Pass, Totals}}};

pub(super) struct Steps<'a> {
    pub data: Data,
    pub held_out: Option<Data>,
    pub training: Pass<'a>,
    pub validation: Option<Evaluation<'a>>,
    pub totals: Rc<Totals>,
    pub divergence: Rc<Divergence>,
}

impl<'a> Steps<'a> {
    pub fn new(model: &'a Model, data: &Data, options: &Fit) -> Result<Self> {
        let totals = Rc::new(Totals::new(&model.require_compiled()?));
        let (divergence, (data, held_out)) =
            (Rc::new(Divergence::new(model.engine())), options.divide(data)?);
        let feed = Feed::new(&data, options.training, Purpose::Training(options.shuffle))?;
        let (sums, watch, class_weight) = (totals.clone(), divergence.clone(), options.class_weight.clone());
        let training = Pass::new(model, feed, move |batch| {
            watch
                .watch(&model.train_step(&model.weigh_classes(batch, &class_weight)?, &sums)?)
                .map(|()| vec![])
        })?;
        let validation = held_out.as_ref().map(|held_out| {
            let inherited = options.training.batch_size.filter(|_| !held_out.is_batched());
            let batch_size = options.validation.batch_size.or(inherited);
            Evaluation::new(model, held_out, Batching { batch_size, ..options.validation })
        });
        let validation = validation.transpose().map_err(|error| error.within("validation"))?;
        Ok(Self { data, held_out, training, validation, totals, divergence })
    }

    pub fn passes(&mut self) -> Vec<&mut Pass<'a>> {
        let validation = self.validation.as_mut().map(|validation| &mut validation.pass);
        [&mut self.training].into_iter().chain(validation).collect()
    }
}

impl Model {
    /// Forward, loss, backward, update and metrics, written once as tensor operations. Returns the loss.
    fn train_step(&self, batch: &Batch, totals: &Totals) -> Result<Tensor> {
        if totals.compiled.has_unrecorded_loss() {
            // A custom loss that had to wait for its targets may bring weights, so it is recorded first.
            let specs: Vec<_> = batch.tensors().map(Tensor::spec).collect();
            crate::Plan::record(self.engine(), &specs, |parts| {
                let (inputs, rest) = parts.split_at(batch.inputs.len());
                Totals::new(&totals.compiled)
                    .score(self, &Batch::new(inputs, &rest[..batch.targets.len()]), false)
                    .map(|_| vec![])
            })?;
        }
        let weights = self.trainable_weights();
        let (loss, gradients) =
            self.engine().partial_gradients(&weights, || totals.score(self, batch, true))?;
        ensure!(gradients.iter().any(Option::is_some), Argument, "the model has no trainable weight that the loss depends on";
            "add a layer with weights, or set trainable on a frozen one");
        let known = weights.iter().zip(gradients).filter_map(|(weight, gradient)| Some((weight, gradient?)));
        let (weights, gradients): (Vec<_>, Vec<_>) = known.unzip();
        let pooled = self.engine().pool([vec![loss], gradients].concat())?;
        totals.compiled.optimizer.update(weights.into_iter().zip(&pooled[1..])).map(|()| pooled[0].clone())
    }

    /// The batch with its classes' weights as its sample weights.
    fn weigh_classes(&self, mut batch: Batch, class_weight: &[(usize, f64)]) -> Result<Batch> {
        if class_weight.is_empty() {
            return Ok(batch);
        }
        let (Some(output), [y], []) = (self.output(), &batch.targets[..], &batch.weights[..]) else {
            bail!(
                Argument,
                "class_weight is for a model with one output, and cannot be combined with sample_weight"
            );
        };
        let (ids, classes) =
            (targets::class_ids(y, output.shape())?, targets::classes(output.shape()).max(2));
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
