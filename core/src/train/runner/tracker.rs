//! Scoring batches, and the running totals of that.

use alloc::{rc::Rc, vec, vec::Vec};
use core::cell::{Cell, RefCell};


use crate::{
    Engine, Result, Tensor, Variable,
    config::{Setting, Value},
    nn::{Context, Model},
    order::TryVec, train::{compile::Compiled, data::Batch, logs::Logs, metrics::{accumulator::Accumulator, measure::ratio}},
};

/// The batches that are added up in `float32`, which keeps about five digits of their sum at worst.
const BATCHES_ON_DEVICE: usize = 256;

/// The sums behind every logged number, over the batches so far.
pub(crate) struct Tracker {
    pub compiled: Rc<Compiled>,
    /// One for each of the compiled entries.
    accumulators: RefCell<Vec<Accumulator>>,
    pub is_empty: Cell<bool>,
}

impl Tracker {
    pub fn new(compiled: &Rc<Compiled>) -> Self {
        let accumulators = compiled.entries.iter().map(|(name, _)| Accumulator::new(name)).collect();
        Self { compiled: compiled.clone(), accumulators: RefCell::new(accumulators), is_empty: Cell::new(true) }
    }

    pub fn reset(&self) -> Result<()> {
        self.is_empty.set(true);
        self.accumulators.borrow_mut().iter_mut().try_for_each(|accumulator| accumulator.restart(None))
    }

    /// To be called after each batch, with the number of batches since the last reset.
    pub fn count_batch(&self, batches: usize) -> Result<()> {
        self.is_empty.set(false);
        if batches.is_multiple_of(BATCHES_ON_DEVICE) {
            for (accumulator, (_, metric)) in self.accumulators.borrow_mut().iter_mut().zip(&self.compiled.entries) {
                accumulator.restart(Some(accumulator.total(metric.as_ref())?))?;
            }
        }
        Ok(())
    }

    /// The sums on the device, for a backup.
    pub fn variables(&self) -> Vec<Variable> {
        self.accumulators.borrow().iter().flat_map(|accumulator| accumulator.recent.clone()).collect()
    }

    /// What a backup needs beside the [`variables`](Self::variables).
    pub fn save(&self) -> Result<Value> {
        let entry = |accumulator: &Accumulator| {
            let centre = accumulator.centre.as_ref().map(|centre| centre.value()?.to_f64_vec()).transpose()?;
            Ok(Value::map([("earlier", accumulator.earlier.to_value()), ("centre", centre.to_value())]))
        };
        self.accumulators.borrow().iter().map(entry).try_vec().map(Value::List)
    }

    /// Takes back what [`save`](Self::save) gave. A backup without that has all its sums in the variables,
    /// taken about zero.
    pub fn restore(&self, saved: &[Value]) -> Result<()> {
        for (accumulator, saved) in self.accumulators.borrow_mut().iter_mut().zip(saved) {
            accumulator.earlier = saved.field("earlier")?;
            let sizes = accumulator.recent.iter().chain(&accumulator.centre).map(|sum| sum.shape().size());
            let fits = accumulator.earlier.as_ref().is_none_or(|earlier| earlier.iter().map(Vec::len).eq(sizes));
            ensure!(fits, File, "its running sums have other sizes than the metrics need");
            if let Some(centre) = &accumulator.centre {
                let values: Vec<f32> =
                    saved.field::<Vec<f64>>("centre")?.iter().map(|&value| value as f32).collect();
                centre.reload(&Engine::cpu().tensor(centre.shape(), &values)?)?;
            }
        }
        Ok(())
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
        for (output, target) in self.compiled.output_target_pairs(batch.targets.len())? {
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
                // An output with no loss has no metrics either.
                let Some(loss) = &objective.loss else { return Ok(()) };
                let term = loss.weighted(y, outputs, weights)?;
                sums.extend((self.compiled.objectives.len() > 1).then(|| by_samples(&term)).transpose()?);
                terms.push(if objective.weight == 1.0 { term } else { term.mul(objective.weight)? });
                objective.all_metrics().try_for_each(|(metric, weighted)| {
                    // The total loss comes first among the entries.
                    let centre_on =
                        &|candidate: &Tensor| self.accumulators.borrow_mut()[1 + sums.len()].centre_on(candidate);
                    let own =
                        metric.paired_with(loss).sums(y, outputs, weights.filter(|_| weighted), centre_on)?;
                    sums.push(own);
                    Ok(())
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
        let reduced = engine.pool(batch.concat())?;
        let mut start = 0;
        for (accumulator, terms) in self.accumulators.borrow_mut().iter_mut().zip(batch) {
            accumulator.add(&reduced[start..start + terms.len()])?;
            start += terms.len();
        }
        Ok(())
    }

    pub fn averages(&self) -> Result<Logs> {
        let mut logs = Logs::default();
        if self.is_empty.get() {
            return Ok(logs);
        }
        for ((name, metric), accumulator) in self.compiled.entries.iter().zip(&*self.accumulators.borrow()) {
            let sums = accumulator.total(metric.as_ref())?;
            let average = match metric {
                Some(metric) => metric.result(&sums),
                None => ratio(sums[0][0], sums[1][0]),
            };
            logs.set(name, average);
        }
        Ok(logs)
    }
}
