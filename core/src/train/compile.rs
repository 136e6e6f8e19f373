//! Compiling a model: what it is trained and scored by, and the running totals of that.

use alloc::{format, rc::Rc, string::String, vec, vec::Vec};
use core::cell::{Cell, RefCell};

use super::{Batch, Logs, Loss, Metric, Optimizer, OptimizerState, metric::ratio};
use crate::{
    DType, Engine, Result, Tensor, Variable,
    config::{AT_LEAST_ZERO, Setting, Value},
    nn::{Context, Layer, Loader, Model, Saver},
};

/// How one output of a model is trained and scored.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Objective {
    /// With none, the output is not trained and takes no targets.
    pub loss: Option<Loss>,
    /// What the loss is multiplied by in the model's total.
    pub weight: f64,
    /// Measured without sample weights.
    pub metrics: Vec<Metric>,
    /// Measured with them.
    pub weighted_metrics: Vec<Metric>,
}

impl Objective {
    /// With a weight of one and no metrics.
    pub fn new(loss: impl Into<Option<Loss>>) -> Self {
        Self { loss: loss.into(), weight: 1.0, metrics: Vec::new(), weighted_metrics: Vec::new() }
    }

    fn all_metrics(&self) -> impl Iterator<Item = (&Metric, bool)> {
        self.metrics
            .iter()
            .map(|metric| (metric, false))
            .chain(self.weighted_metrics.iter().map(|metric| (metric, true)))
    }
}

choices! {
    /// How a model's activations are kept in `fit`, `evaluate` and `predict`.
    Precision "precision" {
        /// As they are computed.
        Float32 "float32",
        /// In half the memory. Weights, sums, the model's outputs and the loss stay `float32`.
        MixedBfloat16 "mixed_bfloat16",
    }
}

/// What `compile` leaves in a model.
pub(crate) struct Compiled {
    pub(super) optimizer: Rc<OptimizerState>,
    pub(super) objectives: Vec<Objective>,
    /// Each number that is logged: the total loss, and then each output's loss and metrics.
    pub(super) entries: Vec<(String, Option<Metric>)>,
    pub(super) stopping: Cell<bool>,
    precision: Cell<Precision>,
    pub(super) has_recomputed: Cell<bool>,
}

impl Compiled {
    fn new(model: &Model, optimizer: OptimizerState, objectives: Vec<Objective>) -> Result<Self> {
        let (names, several) = (model.output_names(), objectives.len() > 1);
        ensure!(objectives.len() == names.len().max(1), Argument,
            "the model has {} output(s), but compile was given {} loss(es)", names.len().max(1), objectives.len();
            "give one loss for all outputs, or an array with one for each");
        let mut entries = vec![(String::from("loss"), None)];
        for (index, objective) in objectives.iter().enumerate() {
            AT_LEAST_ZERO.check("compile", "loss_weights", &Value::Float(objective.weight))?;
            ensure!(
                objective.loss.is_some() || objective.all_metrics().next().is_none(),
                Argument,
                "output {index} has metrics but no loss, and so no targets to measure against"
            );
            let prefix = if several { format!("{}_", names[index]) } else { String::new() };
            entries.extend((several && objective.loss.is_some()).then(|| (format!("{prefix}loss"), None)));
            for (metric, weighted) in objective.all_metrics() {
                let is_taken = |name: &String| entries.iter().any(|(other, _)| other == name);
                let plain = format!("{prefix}{}", metric.name());
                let name = if weighted && is_taken(&plain) {
                    format!("{prefix}weighted_{}", metric.name())
                } else {
                    plain
                };
                ensure!(!is_taken(&name), Argument, "the metric {name:?} is listed twice"; "give one of them a name");
                entries.push((name, Some(metric.clone())));
            }
        }
        Ok(Self {
            optimizer: Rc::new(optimizer),
            objectives,
            entries,
            stopping: Cell::new(false),
            precision: Cell::new(Precision::Float32),
            has_recomputed: Cell::new(false),
        })
    }

    pub fn custom_losses(&self) -> impl Iterator<Item = &Layer> {
        self.objectives.iter().filter_map(|objective| objective.loss.as_ref()?.recording())
    }

    /// For each output that has a loss: its index, and the index of its targets among `count`.
    pub(super) fn pairs(&self, count: usize) -> Result<Vec<(usize, usize)>> {
        let trained: Vec<_> =
            (0..self.objectives.len()).filter(|&output| self.objectives[output].loss.is_some()).collect();
        ensure!(count == trained.len() || (count == self.objectives.len() && !trained.is_empty()), Argument,
        "the model has {} output(s) with a loss, but y has {count} tensor(s)", trained.len();
        "{}", match (trained.len(), count) {
            (0, _) => "give compile a loss",
            (_, 0) => "pass the targets after x",
            _ => "several targets are an array, in the order of the outputs",
        });
        Ok(trained
            .iter()
            .enumerate()
            .map(|(rank, &output)| (output, if count == trained.len() { rank } else { output }))
            .collect())
    }

    pub fn save(&self, weights: &[Variable], saver: &mut Saver) -> Result<Value> {
        let mut objectives = Vec::new();
        for Objective { loss, weight, metrics, weighted_metrics } in &self.objectives {
            let loss = loss.as_ref().map_or(Ok(Value::None), |loss| loss.save(saver))?;
            let [plain, weighted] = [metrics, weighted_metrics].map(|list| {
                list.iter().map(|metric| metric.save(saver)).collect::<Result<_>>().map(Value::List)
            });
            objectives.push(Value::map([
                ("loss", loss),
                ("weight", Value::Float(*weight)),
                ("metrics", plain?),
                ("weighted_metrics", weighted?),
            ]));
        }
        Ok(Value::map([
            ("objectives", Value::List(objectives)),
            ("optimizer", self.optimizer.save(weights, saver)?),
            ("precision", self.precision.get().to_value()),
        ]))
    }

    pub fn load(model: &Model, saved: &Value, loader: &Loader) -> Result<Self> {
        let objective = |saved: &Value| {
            let metrics = |key| {
                saved
                    .field::<Vec<Value>>(key)?
                    .iter()
                    .map(|metric| Metric::load(metric, loader))
                    .collect::<Result<_>>()
            };
            let loss =
                saved.field::<Option<Value>>("loss")?.map(|loss| Loss::load(&loss, loader)).transpose()?;
            Ok(Objective {
                loss,
                weight: saved.field("weight")?,
                metrics: metrics("metrics")?,
                weighted_metrics: metrics("weighted_metrics")?,
            })
        };
        let objectives =
            saved.field::<Vec<Value>>("objectives")?.iter().map(objective).collect::<Result<_>>()?;
        let compiled =
            Self::new(model, OptimizerState::load(&saved.field("optimizer")?, loader)?, objectives)?;
        compiled.precision.set(saved.field::<Option<_>>("precision")?.unwrap_or(Precision::Float32));
        Ok(compiled)
    }
}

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
        let outputs = model.run(&batch.inputs, Context { training, losses: Some(&added) })?;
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
            let sums = sums.iter().map(|sum| sum.value()?.to_f64_vec()).collect::<Result<Vec<_>>>()?;
            logs.set(
                name,
                metric.as_ref().map_or_else(|| ratio(sums[0][0], sums[1][0]), |metric| metric.result(&sums)),
            );
        }
        Ok(logs)
    }
}

impl Model {
    /// Chooses how the model is trained and scored, with the same loss and metrics for every output.
    /// The optimizer's state starts afresh, and any earlier state is freed.
    pub fn compile(
        &self,
        optimizer: impl Into<Optimizer>,
        loss: Loss,
        metrics: impl IntoIterator<Item = Metric>,
    ) -> Result<()> {
        let objective = Objective { metrics: metrics.into_iter().collect(), ..Objective::new(loss) };
        self.compile_outputs(optimizer, &vec![objective; self.outputs().len().max(1)])
    }

    /// [`compile`](Self::compile), with an objective for each output.
    pub fn compile_outputs(&self, optimizer: impl Into<Optimizer>, objectives: &[Objective]) -> Result<()> {
        let (engine, outputs) = (self.engine(), self.outputs());
        let own = |(index, objective): (usize, &Objective)| {
            let metrics = |list: &[Metric]| {
                list.iter().map(|metric| metric.for_model(engine, outputs.get(index))).collect::<Result<_>>()
            };
            let loss =
                objective.loss.as_ref().map(|loss| loss.for_model(engine, outputs.get(index))).transpose()?;
            ensure!(!loss.iter().filter_map(Loss::recording).any(|loss| loss.flatten().contains(self)), Argument,
                "a loss cannot apply the model that it is for"; "use the outputs that it is given, or add_loss");
            Ok(Objective {
                loss,
                weight: objective.weight,
                metrics: metrics(&objective.metrics)?,
                weighted_metrics: metrics(&objective.weighted_metrics)?,
            })
        };
        let objectives = objectives.iter().enumerate().map(own).collect::<Result<_>>()?;
        let compiled = Compiled::new(self, optimizer.into().build(engine, &[])?, objectives)?;
        self.compiled().replace(Some(Rc::new(compiled)));
        Ok(())
    }

    /// Sets the precision of a compiled model. Compiling again goes back to `float32`.
    pub fn set_precision(&self, precision: Precision) -> Result<()> {
        self.require_compiled().map(|compiled| compiled.precision.set(precision))
    }

    /// How its activations are kept.
    pub fn precision(&self) -> Precision {
        self.compiled().borrow().as_ref().map_or(Precision::Float32, |compiled| compiled.precision.get())
    }

    pub(super) fn require_compiled(&self) -> Result<Rc<Compiled>> {
        self.compiled().borrow().clone().ok_or_else(|| {
            error!(Argument, "the model has not been compiled"; "call compile with an optimizer and a loss first")
        })
    }

    /// Its optimizer's state, through which the learning rate is read and set.
    pub fn optimizer(&self) -> Result<Rc<OptimizerState>> {
        Ok(self.require_compiled()?.optimizer.clone())
    }

    /// From a callback: ends the fit that is under way, after the current batch.
    #[doc(hidden)]
    pub fn stop_training(&self) -> Result<()> {
        self.require_compiled().map(|compiled| compiled.stopping.set(true))
    }
}
