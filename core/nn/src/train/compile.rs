//! Compiling a model: what it is trained and scored by.

use alloc::{format, rc::Rc, string::String, vec, vec::Vec};
use core::cell::{Cell, RefCell};

use super::{
    loss::Loss,
    metrics::{base::Metric, state::MetricState},
    optimizer::{Optimizer, OptimizerState},
};
use crate::{
    Engine, Result, Variable,
    collect::TryVec,
    config::{AT_LEAST_ZERO, Setting, Value},
    ext::EngineExt,
    nn::{Attached, Layer, Loader, Model, Saved, Saver},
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
        Self {
            loss: loss.into(),
            weight: 1.0,
            metrics: Vec::new(),
            weighted_metrics: Vec::new(),
        }
    }

    /// Every metric, with whether it uses sample weights.
    pub(crate) fn all_metrics(&self) -> impl Iterator<Item = (&Metric, bool)> {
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

/// The state that `compile` stores in a model.
pub(crate) struct Compiled {
    /// A model has exactly one. A user's step has those that it applies.
    pub(crate) optimizers: RefCell<Vec<Rc<OptimizerState>>>,
    pub(crate) objectives: Vec<Objective>,
    /// Each number that is logged: the total loss, and then each output's loss and metrics.
    pub(crate) entries: Vec<(String, Option<Metric>)>,
    /// What a user's step logs instead, which is known once it has been recorded.
    pub(crate) step_metrics: RefCell<Vec<(String, MetricState)>>,
    /// Every variable that such a step reads or assigns.
    pub(crate) step_variables: RefCell<Vec<Variable>>,
    /// Whether a callback has asked the current fit to stop.
    pub(crate) stopping: Rc<Cell<bool>>,
    precision: Cell<Precision>,
    pub(crate) has_warned_of_recompute: Cell<bool>,
}

impl Compiled {
    fn empty(precision: Precision, stopping: Rc<Cell<bool>>) -> Self {
        Self {
            optimizers: RefCell::default(),
            objectives: Vec::new(),
            entries: Vec::new(),
            step_metrics: RefCell::default(),
            step_variables: RefCell::default(),
            stopping,
            precision: Cell::new(precision),
            has_warned_of_recompute: Cell::new(false),
        }
    }

    /// The model that will hold what a user's step trains.
    pub(crate) fn model_for_step(
        engine: &Engine,
        precision: Precision,
        stopping: Rc<Cell<bool>>,
    ) -> Model {
        let model = Model::of_step(engine);
        Self::empty(precision, stopping).attach_to(&model);
        model
    }

    /// The optimizers, of which there must be one.
    pub(crate) fn require_optimizers(&self) -> Result<Vec<Rc<OptimizerState>>> {
        let optimizers = self.optimizers.borrow().clone();
        ensure!(
            !optimizers.is_empty(),
            Argument,
            "the step applies no optimizer, so it has no learning rate"
        );
        Ok(optimizers)
    }

    fn new(model: &Model, optimizer: OptimizerState, objectives: Vec<Objective>) -> Result<Self> {
        let names = model.output_names();
        let several = objectives.len() > 1;
        ensure!(
            objectives.len() == names.len().max(1),
            Argument,
            "the model has {} output(s), but compile was given {} loss(es)",
            names.len().max(1),
            objectives.len();
            "give one loss for all outputs, or an array with one for each"
        );
        let mut entries = vec![(String::from("loss"), None)];
        for (index, objective) in objectives.iter().enumerate() {
            AT_LEAST_ZERO.check("compile", "loss_weights", &Value::Float(objective.weight))?;
            ensure!(
                objective.loss.is_some() || objective.all_metrics().next().is_none(),
                Argument,
                "output {index} has metrics but no loss, and so no targets to measure against"
            );
            let prefix = if several {
                format!("{}_", names[index])
            } else {
                String::new()
            };
            if several && objective.loss.is_some() {
                entries.push((format!("{prefix}loss"), None));
            }
            for (metric, weighted) in objective.all_metrics() {
                ensure!(
                    metric.has_targets(),
                    Argument,
                    "the metric {:?} adds up values, and cannot compare outputs with targets",
                    metric.name();
                    "use it in a step of your own"
                );
                let is_taken = |name: &String| entries.iter().any(|(other, _)| other == name);
                let plain = format!("{prefix}{}", metric.name());
                let name = if weighted && is_taken(&plain) {
                    format!("{prefix}weighted_{}", metric.name())
                } else {
                    plain
                };
                ensure!(
                    !is_taken(&name),
                    Argument,
                    "the metric {name:?} is listed twice";
                    "give one of them a name"
                );
                entries.push((name, Some(metric.clone())));
            }
        }
        Ok(Self {
            optimizers: RefCell::new(vec![Rc::new(optimizer)]),
            objectives,
            entries,
            ..Self::empty(Precision::Float32, Rc::default())
        })
    }

    /// Replaces what the model was compiled with.
    fn attach_to(self, model: &Model) {
        let custom_losses = self.custom_losses().cloned().collect();
        model.attached().replace(Some(Attached {
            state: Rc::new(self),
            custom_losses,
        }));
        model.revise();
    }

    fn custom_losses(&self) -> impl Iterator<Item = &Layer> {
        self.objectives
            .iter()
            .filter_map(|objective| objective.loss.as_ref()?.recording())
    }

    /// Whether a custom loss still waits for its first targets before it can be recorded.
    pub(crate) fn has_unrecorded_loss(&self) -> bool {
        self.custom_losses()
            .any(|loss| loss.as_model().is_some_and(|loss| loss.inputs().is_empty()))
    }

    /// For each output that has a loss: its index, and the index of its targets among `count`.
    /// Targets may be given for only those outputs, or for all outputs.
    pub(crate) fn output_target_pairs(&self, count: usize) -> Result<Vec<(usize, usize)>> {
        let trained: Vec<_> = (0..self.objectives.len())
            .filter(|&output| self.objectives[output].loss.is_some())
            .collect();
        let is_for_trained = count == trained.len();
        let is_for_all = count == self.objectives.len() && !trained.is_empty();
        if !is_for_trained && !is_for_all {
            let help = match (trained.len(), count) {
                (0, _) => "give compile a loss",
                (_, 0) => "pass the targets after x",
                _ => "several targets are an array, in the order of the outputs",
            };
            bail!(
                Argument,
                "the model has {} output(s) with a loss, but y has {count} tensor(s)",
                trained.len();
                "{help}"
            );
        }
        let pair = |(index, &output)| (output, if is_for_trained { index } else { output });
        Ok(trained.iter().enumerate().map(pair).collect())
    }

    pub fn save(&self, weights: &[Variable], saver: &mut Saver) -> Result<Value> {
        let mut objectives = Vec::new();
        for Objective {
            loss,
            weight,
            metrics,
            weighted_metrics,
        } in &self.objectives
        {
            let loss = match loss {
                Some(loss) => loss.save(saver)?,
                None => Value::None,
            };
            let [plain, weighted] = [metrics, weighted_metrics].map(|list| {
                list.iter()
                    .map(|metric| metric.save(saver))
                    .try_vec()
                    .map(Value::List)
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
            (
                "optimizer",
                self.require_optimizers()?[0].save(weights, saver)?,
            ),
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
                    .try_vec()
            };
            let loss = match saved.field::<Option<Value>>("loss")? {
                Some(loss) => Some(Loss::load(&loss, loader)?),
                None => None,
            };
            Ok(Objective {
                loss,
                weight: saved.field("weight")?,
                metrics: metrics("metrics")?,
                weighted_metrics: metrics("weighted_metrics")?,
            })
        };
        let objectives = saved
            .field::<Vec<Value>>("objectives")?
            .iter()
            .map(objective)
            .try_vec()?;
        let optimizer = OptimizerState::load(&saved.field("optimizer")?, loader)?;
        let compiled = Self::new(model, optimizer, objectives)?;
        if let Some(precision) = saved.field("precision")? {
            compiled.precision.set(precision);
        }
        Ok(compiled)
    }
}

impl Model {
    /// Chooses how the model is trained and scored, with the same loss and metrics for every
    /// output. The optimizer's state starts afresh, and any earlier state is freed.
    pub fn compile(
        &self,
        optimizer: impl Into<Optimizer>,
        loss: Loss,
        metrics: impl IntoIterator<Item = Metric>,
    ) -> Result<()> {
        let objective = Objective {
            metrics: metrics.into_iter().collect(),
            ..Objective::new(loss)
        };
        self.compile_outputs(optimizer, &vec![objective; self.outputs().len().max(1)])
    }

    /// [`compile`](Self::compile), with an objective for each output.
    pub fn compile_outputs(
        &self,
        optimizer: impl Into<Optimizer>,
        objectives: &[Objective],
    ) -> Result<()> {
        let engine = self.engine();
        let outputs = self.outputs();
        let for_this_model = |(index, objective): (usize, &Objective)| {
            let metrics = |list: &[Metric]| {
                list.iter()
                    .map(|metric| metric.for_model(engine, outputs.get(index)))
                    .try_vec()
            };
            let loss = match &objective.loss {
                Some(loss) => Some(loss.for_model(engine, outputs.get(index))?),
                None => None,
            };
            if let Some(layer) = loss.as_ref().and_then(Loss::recording) {
                ensure!(
                    !layer.flatten().contains(self),
                    Argument,
                    "a loss cannot apply the model that it is for";
                    "use the outputs that it is given, or add_loss"
                );
            }
            Ok(Objective {
                loss,
                weight: objective.weight,
                metrics: metrics(&objective.metrics)?,
                weighted_metrics: metrics(&objective.weighted_metrics)?,
            })
        };
        let objectives = objectives
            .iter()
            .enumerate()
            .map(for_this_model)
            .try_vec()?;
        let compiled = Compiled::new(self, optimizer.into().build(engine, &[])?, objectives)?;
        for objective in &compiled.objectives {
            let Some(loss) = &objective.loss else {
                continue;
            };
            for (metric, _) in objective.all_metrics() {
                if let Some(warning) = metric.threshold_warning(loss) {
                    engine.warn(format_args!("{warning}"));
                }
            }
        }
        compiled.attach_to(self);
        Ok(())
    }

    /// Sets the precision of a compiled model. Compiling again goes back to `float32`.
    pub fn set_precision(&self, precision: Precision) -> Result<()> {
        self.require_compiled()?.precision.set(precision);
        self.revise();
        Ok(())
    }

    /// How its activations are kept.
    pub fn precision(&self) -> Precision {
        self.compiled()
            .map_or(Precision::Float32, |compiled| compiled.precision.get())
    }

    pub(crate) fn compiled(&self) -> Option<Rc<Compiled>> {
        self.attached()
            .borrow()
            .as_ref()?
            .state
            .clone()
            .downcast()
            .ok()
    }

    pub(crate) fn require_compiled(&self) -> Result<Rc<Compiled>> {
        self.compiled().ok_or_else(|| {
            error!(
                Argument,
                "the model has not been compiled";
                "call compile with an optimizer and a loss first"
            )
        })
    }

    /// Its optimizer's state, through which the learning rate is read and set.
    pub fn optimizer(&self) -> Result<Rc<OptimizerState>> {
        Ok(self
            .require_compiled()?
            .require_optimizers()?
            .swap_remove(0))
    }

    /// The model as plain data. The tensors share the model's memory until it next changes.
    pub fn to_saved(&self) -> Result<Saved> {
        let (config, saver) = self.describe()?;
        Ok(Saved {
            config: Value::map(config),
            tensors: saver.into_tensors()?,
        })
    }

    /// The entries of [`Saved::config`], and the saver that knows what they name.
    pub(crate) fn describe(&self) -> Result<(Vec<(&'static str, Value)>, Saver)> {
        Saver::of(self, &|saver| match self.compiled() {
            Some(compiled) if !self.is_step() => compiled.save(&self.weights(), saver),
            _ => Ok(Value::None),
        })
    }

    /// The model that [`to_saved`](Self::to_saved) described. It takes over the tensors' memory.
    pub fn from_saved(engine: &Engine, saved: Saved) -> Result<Self> {
        Loader::load(engine, saved, &|model, compiled, loader| {
            Compiled::load(model, compiled, loader)?.attach_to(model);
            Ok(())
        })
    }

    /// From a callback: ends the fit that is under way, after the current batch.
    pub fn stop_training(&self) -> Result<()> {
        if let Some(flag) = self.stop_flag() {
            flag.set(true);
            if self.compiled().is_none() {
                return Ok(());
            }
        }
        self.require_compiled()?.stopping.set(true);
        Ok(())
    }
}
