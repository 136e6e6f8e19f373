//! Computing the loss and the metrics of each batch, and accumulating them over an epoch.

use alloc::{rc::Rc, string::String, vec, vec::Vec};
use core::cell::{Cell, RefCell};

use crate::{
    Engine, Result, Tensor, Variable,
    collect::TryVec,
    config::{Setting, Value},
    ext::VariableExt,
    nn::{Context, Model},
    parallel,
    train::{
        compile::Compiled,
        data::Batch,
        logs::Logs,
        metrics::{accumulator::Accumulator, base::Metric, measure::ratio},
    },
};

/// How many batches are summed in `float32` on the device before the sums move to `f64` on the
/// host. At worst, this keeps about five significant digits.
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
        let accumulators = compiled
            .entries
            .iter()
            .map(|(name, _)| Accumulator::new(name))
            .collect();
        Self {
            compiled: compiled.clone(),
            accumulators: RefCell::new(accumulators),
            is_empty: Cell::new(true),
        }
    }

    /// Each logged name, with whether a higher number is better if that is known.
    pub fn directions(&self) -> Vec<(String, Option<bool>)> {
        // An entry with no metric is a loss.
        let own = self.compiled.entries.iter().map(|(name, metric)| {
            (
                name.clone(),
                metric
                    .as_ref()
                    .map_or(Some(false), Metric::higher_is_better),
            )
        });
        let of_step = self.compiled.step_metrics.borrow();
        own.chain(
            of_step
                .iter()
                .map(|(name, state)| (name.clone(), state.metric().higher_is_better())),
        )
        .collect()
    }

    /// Frees the sums' memory until they are next used.
    pub fn release(&self) -> Result<()> {
        self.accumulators
            .borrow()
            .iter()
            .flat_map(Accumulator::variables)
            .try_for_each(|sum| sum.release())
    }

    pub fn reset(&self) -> Result<()> {
        self.is_empty.set(true);
        for (_, state) in &*self.compiled.step_metrics.borrow() {
            state.reset_state()?;
        }
        self.accumulators
            .borrow_mut()
            .iter_mut()
            .try_for_each(|accumulator| accumulator.restart(None))
    }

    /// To be called after each batch, with the number of batches since the last reset.
    pub fn count_batch(&self, batches: usize) -> Result<()> {
        self.is_empty.set(false);
        if batches.is_multiple_of(BATCHES_ON_DEVICE) {
            for (accumulator, (_, metric)) in self
                .accumulators
                .borrow_mut()
                .iter_mut()
                .zip(&self.compiled.entries)
            {
                let total = accumulator.total(metric.as_ref())?;
                accumulator.restart(Some(total))?;
            }
        }
        Ok(())
    }

    /// The sums on the device, for a backup.
    pub fn variables(&self) -> Vec<Variable> {
        self.accumulators
            .borrow()
            .iter()
            .flat_map(|accumulator| accumulator.recent.clone())
            .collect()
    }

    /// What a backup needs beside the [`variables`](Self::variables).
    pub fn save(&self) -> Result<Value> {
        let entry = |accumulator: &Accumulator| {
            let centre = match &accumulator.centre {
                Some(centre) => Some(centre.value()?.to_f64_vec()?),
                None => None,
            };
            Ok(Value::map([
                ("earlier", accumulator.earlier.to_value()),
                ("centre", centre.to_value()),
            ]))
        };
        self.accumulators
            .borrow()
            .iter()
            .map(entry)
            .try_vec()
            .map(Value::List)
    }

    /// Restores what [`save`](Self::save) returned. `saved` is empty for an older backup, whose
    /// sums are all in the variables and centred on zero.
    pub fn restore(&self, saved: &[Value]) -> Result<()> {
        for (accumulator, saved) in self.accumulators.borrow_mut().iter_mut().zip(saved) {
            accumulator.earlier = saved.field("earlier")?;
            let sizes = accumulator
                .recent
                .iter()
                .chain(&accumulator.centre)
                .map(|sum| sum.shape().size());
            let fits = accumulator
                .earlier
                .as_ref()
                .is_none_or(|earlier| earlier.iter().map(Vec::len).eq(sizes));
            ensure!(
                fits,
                File,
                "its running sums have other sizes than the metrics need"
            );
            if let Some(centre) = &accumulator.centre {
                let values: Vec<f32> = saved
                    .field::<Vec<f64>>("centre")?
                    .iter()
                    .map(|&value| value as f32)
                    .collect();
                centre.reload(&Engine::cpu().tensor(centre.shape(), &values)?)?;
            }
        }
        Ok(())
    }

    /// Inside a plan: runs the model on a batch, adds to the sums, and returns the loss. Under data
    /// parallelism, that is this rank's contribution to the loss.
    pub fn score(&self, model: &Model, batch: &Batch, training: bool) -> Result<Tensor> {
        let engine = model.engine();
        let added_losses = RefCell::default();
        let context = Context {
            training,
            losses: Some(&added_losses),
            ..Context::default()
        };
        let outputs = model.run(&batch.inputs, context)?;

        // A logged loss is the ratio of two sums, so that each batch counts by its size.
        let samples = batch.inputs[0].shape()[0] as f64;
        let global_samples = parallel::shard(engine).map_or(samples, |shard| shard.whole as f64);
        let loss_sums = |loss: &Tensor| -> Result<_> {
            Ok(vec![loss.mul(global_samples)?, engine.scalar(samples)?])
        };

        let has_several_outputs = self.compiled.objectives.len() > 1;
        let mut terms = Vec::new();
        // The sums of each logged entry. Those of the total loss are inserted at the front
        // afterwards.
        let mut sums = Vec::new();
        for (output, target) in self.compiled.output_target_pairs(batch.targets.len())? {
            let objective = &self.compiled.objectives[output];
            let y = &batch.targets[target];
            let outputs = &outputs[output];
            let weights = batch.weights.get(target).or(batch.weights.first());
            let mut score_output = || {
                ensure!(
                    outputs.shape().first() == y.shape().first(),
                    Shape,
                    "the model must give an output for each sample, but gave shape {} for \
                     targets of shape {}",
                    outputs.shape(),
                    y.shape()
                );
                // An output with no loss has no metrics either.
                let Some(loss) = &objective.loss else {
                    return Ok(());
                };
                let mut term = loss.weighted(y, outputs, weights)?;
                if has_several_outputs {
                    sums.push(loss_sums(&term)?);
                }
                if objective.weight != 1.0 {
                    term = term.mul(objective.weight)?;
                }
                terms.push(term);
                for (metric, is_weighted) in objective.all_metrics() {
                    let entry = 1 + sums.len();
                    let centre_on = |candidate: &Tensor| {
                        self.accumulators.borrow_mut()[entry].centre_on(candidate)
                    };
                    let weights = if is_weighted { weights } else { None };
                    sums.push(
                        metric
                            .paired_with(loss)
                            .sums(y, outputs, weights, &centre_on)?,
                    );
                }
                Ok(())
            };
            score_output().map_err(|error| {
                if has_several_outputs {
                    error.within(format_args!("output {}", model.output_names()[output]))
                } else {
                    error
                }
            })?;
        }

        let loss = total_loss(model, terms, &added_losses.into_inner())?;
        sums.insert(0, loss_sums(&loss)?);
        self.add(&sums)?;
        Ok(loss)
    }

    /// Inside a plan: all-reduces a batch's sums, and adds them to each entry's accumulator.
    fn add(&self, batch: &[Vec<Tensor>]) -> Result<()> {
        let reduced = parallel::all_reduce_each(batch.concat())?;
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
        for ((name, metric), accumulator) in self
            .compiled
            .entries
            .iter()
            .zip(&*self.accumulators.borrow())
        {
            let sums = accumulator.total(metric.as_ref())?;
            let average = match metric {
                Some(metric) => metric.result(&sums),
                None => ratio(sums[0][0], sums[1][0]),
            };
            logs.set(name, average);
        }
        for (name, state) in &*self.compiled.step_metrics.borrow() {
            logs.set(name, state.result()?);
        }
        Ok(logs)
    }
}

/// The sum of the outputs' weighted losses, the losses from `add_loss`, and the weight penalties.
fn total_loss(model: &Model, terms: Vec<Tensor>, added_losses: &[Tensor]) -> Result<Tensor> {
    ensure!(
        !terms.is_empty() || !added_losses.is_empty(),
        Argument,
        "the model has no loss";
        "give compile one, or call add_loss"
    );
    let added = added_losses.iter().map(Tensor::sum);
    // Every rank computes the same penalties, so each scales them by the size of its shard.
    let penalties = model.penalties()?.into_iter().map(parallel::scale_by_shard);
    let all = terms.into_iter().map(Ok).chain(added).chain(penalties);
    all.reduce(|total, term| total? + term?)
        .expect("there is a term")
}
