//! A user's step inside the training loop.
//!
//! The step is recorded for a whole batch, which shows the models, optimizers and metrics that it
//! uses. That recording is then added to the fit's plan, split among the ranks if there are
//! several.

use alloc::{collections::BTreeSet, rc::Rc, string::String, vec::Vec};
use core::cell::Cell;

use super::Plans;
use crate::{
    DType, Result, Shape, Tensor, Variable,
    ext::VariableExt,
    nn::{Model, Notes},
    program::{Effects, Function},
    train::{
        Batch, Batching, Data, Fit, Footprint, History, Logs, Metric, MetricState, OptimizerState,
        compile::Compiled,
        fit, inference,
        logs::names_a_loss,
        metrics::Mean,
        runner::{Tracker, Trainer, apply_class_weights},
    },
};

/// One number that a step gives for the logs.
pub enum Logged {
    /// The mean of a tensor, averaged over the epoch's samples.
    Mean(Tensor),
    /// A metric's result.
    Metric(MetricState),
}

type StepFn<'a> = dyn Fn(&Batch) -> Result<Vec<(String, Logged)>> + 'a;

/// A function of a batch, for one fit or evaluation.
pub struct Step<'a> {
    /// Holds what the function trains.
    model: Model,
    function: &'a StepFn<'a>,
    /// The number of sample weights in a training batch.
    weights: Cell<usize>,
}

impl<'a> Step<'a> {
    /// `plans` are those that the function has for single calls. Setting `stopping` ends a fit.
    pub fn new<T>(plans: &Plans<T>, stopping: Rc<Cell<bool>>, function: &'a StepFn<'a>) -> Self {
        // The loop has a workspace of its own.
        plans.release_workspace();
        Self {
            model: Compiled::model_for_step(plans.engine(), plans.precision, stopping),
            function,
            weights: Cell::new(0),
        }
    }

    /// As [`Model::fit_data`].
    pub fn fit(self, data: &Data, options: Fit) -> Result<History> {
        fit::fit(&self, data, options)
    }

    /// As [`Model::plan`].
    pub fn plan(self, data: &Data, options: Fit) -> Result<Footprint> {
        fit::plan(&self, data, &options)
    }

    /// As [`Model::evaluate_data`].
    pub fn evaluate(self, data: &Data, batching: Batching) -> Result<Logs> {
        inference::evaluate(&self, data, batching)
    }

    /// Adds the step to the plan that is being recorded. Returns the sum of what it logs as losses.
    fn add_to_plan(
        &self,
        batch: &Batch,
        compiled: &Compiled,
        is_validating: bool,
    ) -> Result<Option<Tensor>> {
        let engine = self.model.engine();
        let notes = Notes::new(is_validating);
        let inputs = Vec::from_iter(batch.tensors().cloned());
        let function = Function::record(engine, &inputs, |inputs| {
            let batch = batch.with_tensors(inputs);
            let logged = notes.during(engine, || (self.function)(&batch))?;
            log(logged, &notes, batch.inputs[0].shape()[0], compiled)
        })?;

        let metrics = Vec::from_iter(
            compiled
                .step_metrics
                .borrow()
                .iter()
                .flat_map(|(_, state)| state.variables()),
        );
        let effects = if is_validating {
            Effects::Only(&metrics)
        } else {
            Effects::All
        };
        if !is_validating {
            self.take_in(&function, &notes, compiled);
        }
        let losses = function.replay(engine, &inputs, effects)?;
        losses
            .into_iter()
            .map(Ok)
            .reduce(|total, loss| total? + loss?)
            .transpose()
    }

    /// Notes what the step trains, for the callbacks and the backups.
    fn take_in(&self, function: &Function, notes: &Notes, compiled: &Compiled) {
        for layer in notes
            .applied
            .borrow()
            .iter()
            .filter(|layer| !layer.weights().is_empty() || layer.is_stateful())
        {
            self.model.hold(layer);
        }
        let mut optimizers = compiled.optimizers.borrow_mut();
        for optimizer in notes.all::<OptimizerState>() {
            if optimizers.iter().all(|known| **known != optimizer) {
                optimizers.push(Rc::new(optimizer));
            }
        }
        let weights = BTreeSet::from_iter(self.model.weights().iter().map(Variable::identity));
        let mut variables = compiled.step_variables.borrow_mut();
        let mut known = BTreeSet::from_iter(variables.iter().map(Variable::identity));
        for variable in function
            .variables()
            .filter(|it| known.insert(it.identity()))
        {
            variables.push(variable.clone());
            if !weights.contains(&variable.identity())
                && optimizers.iter().any(|it| it.has_updated(variable))
            {
                self.model.loose().borrow_mut().push(variable.clone());
            }
        }
    }
}

/// Adds a batch of `samples` to the running means. Returns the entries that are losses.
fn log(
    mut logged: Vec<(String, Logged)>,
    notes: &Notes,
    samples: usize,
    compiled: &Compiled,
) -> Result<Vec<Tensor>> {
    for state in notes.all::<MetricState>() {
        if !logged
            .iter()
            .any(|(_, it)| matches!(it, Logged::Metric(other) if *other == state))
        {
            let name = state.metric().name();
            ensure!(
                logged.iter().all(|(other, _)| other != name),
                Argument,
                "the step has two numbers named {name:?}";
                "give the metric another name"
            );
            logged.push((name.into(), Logged::Metric(state)));
        }
    }
    ensure!(
        !logged.is_empty(),
        Argument,
        "the step gives nothing to log";
        "end it with a map of numbers, such as #{{ loss: result.value }}"
    );

    let mut entries = compiled.step_metrics.borrow_mut();
    let is_first = entries.is_empty();
    let names = Vec::from_iter(logged.iter().map(|(name, _)| name));
    let earlier = Vec::from_iter(entries.iter().map(|(name, _)| name));
    ensure!(
        is_first || names == earlier,
        Argument,
        "the step logs {names:?} for one batch, and {earlier:?} for another"
    );

    let mut losses = Vec::new();
    for (index, (name, logged)) in logged.into_iter().enumerate() {
        let is_loss = names_a_loss(&name);
        if is_first {
            let state = match &logged {
                Logged::Mean(values) => Metric::from(Mean::new())
                    .named(&name)
                    .build(values.engine())?,
                Logged::Metric(state) => state.clone(),
            };
            entries.push((name, state));
        }
        if let Logged::Mean(values) = logged {
            let mean = values.astype(DType::F32)?.mean()?;
            entries[index]
                .1
                .update_with_values(&mean, Some(&mean.engine().scalar(samples as f64)?))?;
            losses.extend(is_loss.then_some(mean));
        }
    }
    Ok(losses)
}

/// The shape of an output that `targets` would suit. Class ids do not tell the number of classes.
fn output_shape(targets: &Tensor, class_weight: &[(usize, f64)]) -> Result<Shape> {
    let shape = targets.shape();
    if targets.dtype().is_float() && shape.rank() > 1 && shape.last() != Some(&1) {
        return Ok(shape);
    }
    let classes = class_weight
        .iter()
        .map(|&(class, _)| class.saturating_add(1))
        .max();
    shape.splice(shape.rank()..shape.rank(), &[classes.unwrap_or(1)])
}

impl Trainer for Step<'_> {
    fn model(&self) -> &Model {
        &self.model
    }

    fn train(
        &self,
        mut batch: Batch,
        class_weight: &[(usize, f64)],
        tracker: &Tracker,
    ) -> Result<Option<Tensor>> {
        if !class_weight.is_empty() {
            let output = batch
                .targets
                .first()
                .map(|targets| output_shape(targets, class_weight))
                .transpose()?;
            batch = apply_class_weights(batch, class_weight, output)?;
        }
        self.weights.set(batch.weights.len());
        self.add_to_plan(&batch, &tracker.compiled, false)
    }

    fn test(&self, mut batch: Batch, tracker: &Tracker) -> Result<()> {
        // A step that takes sample weights gets some in validation too.
        while batch.weights.len() < self.weights.get() {
            batch.weights.push(
                self.model
                    .engine()
                    .ones([batch.inputs[0].shape()[0]], DType::F32)?,
            );
        }
        self.add_to_plan(&batch, &tracker.compiled, true).map(drop)
    }
}
