//! Scoring batches, and the running totals of that.

use alloc::{format, rc::Rc, vec, vec::Vec};
use core::cell::{Cell, RefCell};

use super::{Batch, Compiled, Logs, metric::ratio};
use crate::{
    DType, Engine, Result, Tensor, Variable,
    nn::{Context, Model},
    order::TryVec,
};

/// The sums behind every logged number, over the batches so far. They stay on the device.
pub(super) struct Totals {
    pub compiled: Rc<Compiled>,
    /// For each entry. They are made when the first batch is planned, which shows their shapes.
    pub sums: RefCell<Vec<Vec<Variable>>>,
    pub is_empty: Cell<bool>,
}

impl Totals {
    pub fn new(compiled: &Rc<Compiled>) -> Self {
        Self { compiled: compiled.clone(), sums: RefCell::default(), is_empty: Cell::new(true) }
    }

    pub fn reset(&self) -> Result<()> {
        self.is_empty.set(true);
        self.sums.borrow().iter().flatten().try_for_each(|sum| sum.fill(0.0))
    }

    /// Inside a plan: runs the model on a batch, adds to the sums, and returns the loss, or this rank's part of it.
    pub fn score(&self, model: &Model, batch: &Batch, training: bool) -> Result<Tensor> {
        let added = RefCell::default();
        let outputs = model.run(&batch.inputs, Context { training, losses: Some(&added), split: None })?;
        let samples = batch.inputs[0].shape()[0] as f64;
        let whole = model.engine().share().map_or(samples, |share| share.whole as f64);
        let by_samples =
            |loss: &Tensor| Ok::<_, crate::Error>(vec![loss.mul(whole)?, model.engine().scalar(samples)?]);
        let (mut terms, mut sums) = (Vec::new(), Vec::new());
        for (output, target) in self.compiled.pairs(batch.targets.len())? {
            let (objective, y, outputs) =
                (&self.compiled.objectives[output], &batch.targets[target], &outputs[output]);
            let weights = batch.weights.get(target).or(batch.weights.first());
            let mut measure = || {
                ensure!(
                    outputs.shape().first() == y.shape().first(),
                    Shape,
                    "the model must give an output for each sample, but gave shape {} for targets of shape {}",
                    outputs.shape(),
                    y.shape()
                );
                if let Some(loss) = &objective.loss {
                    let loss = loss.weighted(y, outputs, weights)?;
                    sums.extend((self.compiled.objectives.len() > 1).then(|| by_samples(&loss)).transpose()?);
                    terms.push(if objective.weight == 1.0 { loss } else { loss.mul(objective.weight)? });
                }
                objective.all_metrics().try_for_each(|(metric, weighted)| {
                    metric.sums(y, outputs, weights.filter(|_| weighted)).map(|own| sums.push(own))
                })
            };
            let several = self.compiled.objectives.len() > 1;
            measure().map_err(|error| {
                if several {
                    error.within(format_args!("output {}", model.output_names()[output]))
                } else {
                    error
                }
            })?;
        }
        let added = added.into_inner();
        ensure!(!terms.is_empty() || !added.is_empty(), Argument, "the model has no loss"; "give compile one, or call add_loss");
        let others =
            added.iter().map(Tensor::sum).chain(model.penalties()?.into_iter().map(Tensor::apportioned));
        let loss = terms
            .into_iter()
            .map(Ok)
            .chain(others)
            .reduce(|total, term| total? + term?)
            .expect("there is a term")?;
        sums.insert(0, by_samples(&loss)?);
        self.add(model.engine(), &sums).map(|()| loss)
    }

    fn add(&self, engine: &Engine, batch: &[Vec<Tensor>]) -> Result<()> {
        let mut sums = self.sums.borrow_mut();
        for (new, (name, _)) in batch.iter().zip(&self.compiled.entries).skip(sums.len()) {
            sums.push(
                new.iter()
                    .map(|new| Variable::zeros(new.engine(), new.spec().with_dtype(DType::F32)))
                    .collect(),
            );
            sums.last().into_iter().flatten().for_each(|sum| sum.set_name(&format!("running {name}")));
        }
        sums.iter()
            .flatten()
            .zip(engine.pool(batch.concat())?)
            .try_for_each(|(sum, new)| sum.assign(&sum.value()?.add(new)?))
    }

    pub fn averages(&self) -> Result<Logs> {
        let mut logs = Logs::default();
        for ((name, metric), sums) in
            self.compiled.entries.iter().zip(&*self.sums.borrow()).filter(|_| !self.is_empty.get())
        {
            let sums = sums.iter().map(|sum| sum.value()?.to_f64_vec()).try_vec()?;
            logs.set(
                name,
                metric.as_ref().map_or_else(|| ratio(sums[0][0], sums[1][0]), |metric| metric.result(&sums)),
            );
        }
        Ok(logs)
    }
}
