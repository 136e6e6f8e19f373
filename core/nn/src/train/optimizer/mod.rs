//! Optimizers. An [`Optimizer`] only describes the update, and an [`OptimizerState`] holds the
//! variables that one model or training loop needs for it.

#[macro_use]
mod rules;

mod custom;
mod methods;
mod saving;
pub mod schedules;
mod step;
#[cfg(test)]
mod tests;

use alloc::{collections::BTreeMap, format, rc::Rc, vec::Vec};
use core::cell::RefCell;

pub use custom::{CustomOptimizer, UpdateRule};
pub use methods::{Adadelta, Adagrad, Adam, AdamW, Adamax, Lamb, Lion, Nadam, RmsProp, Sgd};
pub use rules::Update;
use rules::{CommonOptions, OptimizerClass};

use crate::{
    DType, Engine, Origin, Plan, Result, Spec, Tensor, Variable, Workspace,
    config::{AT_LEAST_ZERO, Value},
    ext::{EngineExt, Phase, Scope, VariableExt},
    nn::Notes,
};

family! {
    /// Any optimizer, such as [`Sgd`] or [`Adam`]. It has no state, so one can serve many models.
    Optimizer "optimizer": OptimizerClass = [
        Sgd, Adam, AdamW, RmsProp, Adagrad, Adadelta, Adamax, Nadam, Lion, Lamb, CustomOptimizer,
    ]
}

impl Optimizer {
    /// Fresh state for updating `variables` in a loop of your own.
    ///
    /// ```
    /// # use nnscript_nn::{prelude::*, train::Optimizer};
    /// let engine = Engine::cpu();
    /// let w = [Variable::new(&engine.scalar(0.0)?)?];
    /// let state = Optimizer::from(Sgd::default().learning_rate(0.5)).build(&engine, &w)?;
    /// let (_, gradients) = engine.value_and_grad(&w, || w[0].value()?.sub(3.0)?.square())?;
    /// state.apply(&gradients)?;
    /// assert_eq!(w[0].value()?.item()?, 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn build(&self, engine: &Engine, variables: &[Variable]) -> Result<OptimizerState> {
        self.0.check()?;
        check_variables(engine, variables)?;
        let CommonOptions {
            learning_rate: schedule,
            clipnorm,
            clipvalue,
            global_clipnorm,
            ema_momentum,
            ema_overwrite_frequency,
            ..
        } = self.0.common();
        ensure!(
            ema_momentum.is_some() || ema_overwrite_frequency.is_none(),
            Argument,
            "ema_overwrite_frequency needs use_ema"
        );
        ensure!(
            [clipnorm, clipvalue, global_clipnorm]
                .iter()
                .flatten()
                .count()
                <= 1,
            Argument,
            "only one of clipnorm, clipvalue and global_clipnorm can be set"
        );
        if schedule.constant().is_none() {
            // Recording the schedule once reports any invalid option now, rather than at the first
            // step.
            Plan::record(engine, &[], |_| {
                schedule.at(&engine.scalar(0.0)?).map(|_| Vec::new())
            })?;
        }
        let rate = schedule.constant().unwrap_or(0.0);
        let class = self.0.class().name;
        let learning_rate = Variable::deferred(engine, Spec::scalar(DType::F32), move |engine| {
            engine.scalar(rate)
        });
        let steps = Variable::zeros(engine, Spec::scalar(DType::I32));
        learning_rate.set_name(&format!("{class} learning rate"));
        steps.set_name(&format!("{class} step count"));
        Ok(OptimizerState {
            optimizer: self.clone(),
            origin: engine.origin(),
            variables: variables.into(),
            learning_rate,
            steps,
            slots: Rc::default(),
            plan: Rc::default(),
        })
    }
}

fn check_variables(engine: &Engine, variables: &[Variable]) -> Result<()> {
    for (index, variable) in variables.iter().enumerate() {
        engine.check_owns(variable.engine())?;
        ensure!(
            variable.spec().dtype.is_float(),
            Argument,
            "{variable:?} cannot be optimized, as it is not floating-point"
        );
        ensure!(
            !variables[..index].contains(variable),
            Argument,
            "{variable:?} is listed twice, so it would be updated twice"
        );
    }
    Ok(())
}

/// Each weight's slots, keyed by its identity. The weight is held so that the key is not reused.
type Slots = BTreeMap<usize, (Variable, Vec<Variable>)>;

/// An update, and the variables that it is of.
type PlannedUpdate = (Plan, Vec<Variable>);

/// What an [`Optimizer`] remembers between steps. It takes no memory until the first one.
///
/// Clones are handles to the same state.
#[derive(Clone, Debug)]
pub struct OptimizerState {
    optimizer: Optimizer,
    origin: Origin,
    variables: Rc<[Variable]>,
    learning_rate: Variable,
    steps: Variable,
    slots: Rc<RefCell<Slots>>,
    /// The last update, recorded so that an eager step runs as fused kernels too.
    plan: Rc<RefCell<Option<PlannedUpdate>>>,
}

/// Two handles are equal when they are the same state.
impl PartialEq for OptimizerState {
    fn eq(&self, other: &Self) -> bool {
        self.steps == other.steps
    }
}

impl OptimizerState {
    /// Takes one step, given a gradient for each variable that it was built for.
    pub fn apply(&self, gradients: &[Tensor]) -> Result<()> {
        ensure!(
            gradients.len() == self.variables.len(),
            Argument,
            "the optimizer was built for {} variables, but got {} gradients",
            self.variables.len(),
            gradients.len();
            "give apply the variables too, if they are others than it was built for"
        );
        self.apply_checked(gradients, &self.variables)
    }

    /// Takes one step for `variables`, which are some of those that it was built for, or any if it
    /// is a model's.
    pub fn apply_to(&self, gradients: &[Tensor], variables: &[Variable]) -> Result<()> {
        check_variables(self.steps.engine(), variables)?;
        ensure!(
            gradients.len() == variables.len(),
            Argument,
            "there are {} gradients for {} variables",
            gradients.len(),
            variables.len()
        );
        for variable in variables {
            ensure!(
                self.variables.is_empty() || self.variables.contains(variable),
                Argument,
                "the optimizer was not built for {variable:?}"
            );
        }
        self.apply_checked(gradients, variables)
    }

    fn apply_checked(&self, gradients: &[Tensor], variables: &[Variable]) -> Result<()> {
        let engine = self.steps.engine();
        let mut inputs = Vec::with_capacity(gradients.len());
        for (index, (variable, gradient)) in variables.iter().zip(gradients).enumerate() {
            ensure!(
                variable.shape() == gradient.shape(),
                Shape,
                "gradient {index} has shape {}, but it is for {variable:?}",
                gradient.shape();
                "give the gradients in the order of the variables"
            );
            inputs.push(gradient.astype(DType::F32)?);
        }
        if engine.is_recording() {
            return self.update(variables.iter().zip(&inputs));
        }
        let (mut plan, planned) = match self.plan.take() {
            Some(kept) if kept.1 == variables => kept,
            _ => {
                let specs: Vec<_> = inputs.iter().map(Tensor::spec).collect();
                let plan = Plan::record(engine, &specs, |gradients| {
                    self.update(variables.iter().zip(gradients))?;
                    Ok(Vec::new())
                })?;
                (plan, variables.to_vec())
            }
        };
        let mut workspace = Workspace::new(engine, plan.workspace_bytes())?;
        plan.run(&mut workspace, &inputs)?;
        self.plan.replace(Some((plan, planned)));
        Ok(())
    }

    /// One step for any weights, as tensor operations.
    pub(crate) fn update<'a>(
        &self,
        gradients: impl Iterator<Item = (&'a Variable, &'a Tensor)>,
    ) -> Result<()> {
        if let Some(notes) = Notes::of(self.steps.engine()) {
            if notes.is_validating {
                return Ok(());
            }
            notes.add(self);
        }
        let scope = Scope {
            name: None,
            phase: Phase::Update,
        };
        self.steps
            .engine()
            .within(scope, || self.step(gradients.collect()))
    }

    /// The number of steps that it has taken, as `int32`.
    pub fn steps(&self) -> &Variable {
        &self.steps
    }

    /// What it remembers for `weight`, such as Adam's two moments. Assigning to them imports a
    /// state.
    pub fn slots_of(&self, weight: &Variable) -> Vec<Variable> {
        let spec = weight.spec().with_dtype(DType::F32);
        let class = self.optimizer.0.class().name;
        let make = |(name, initial_value)| {
            let slot = Variable::deferred(weight.engine(), spec, move |engine| {
                engine.full(spec.shape, initial_value, spec.dtype)
            });
            slot.set_name(&format!(
                "{}/{class} {name}",
                weight.name().unwrap_or("variable".into())
            ));
            slot.made_at(self.origin)
        };
        let mut all_slots = self.slots.borrow_mut();
        let (_, slots) = all_slots.entry(weight.identity()).or_insert_with(|| {
            let common = self.optimizer.0.common();
            let mut kinds = self.optimizer.0.slots();
            kinds.extend(common.ema_momentum.map(|_| ("average", 0.0)));
            kinds.extend(
                common
                    .gradient_accumulation_steps
                    .map(|_| ("gradient sum", 0.0)),
            );
            let slots = kinds.into_iter().map(make).collect();
            (weight.clone(), slots)
        });
        slots.clone()
    }

    /// Whether it has been asked to update `weight`.
    pub(crate) fn has_updated(&self, weight: &Variable) -> bool {
        self.slots.borrow().contains_key(&weight.identity())
    }

    /// All its variables, whether or not they have been allocated.
    pub(crate) fn state(&self) -> Vec<Variable> {
        let slots = self.slots.borrow();
        slots
            .values()
            .flat_map(|(_, slots)| slots)
            .chain([&self.learning_rate, &self.steps])
            .cloned()
            .collect()
    }

    fn scheduled_rate(&self) -> Result<Tensor> {
        let schedule = self.optimizer.0.common().learning_rate;
        if schedule.constant().is_some() {
            self.learning_rate.value()
        } else {
            schedule.at(&self.steps.value()?)
        }
    }

    /// The current learning rate, before any `decay`.
    pub fn learning_rate(&self) -> Result<f64> {
        self.scheduled_rate()?.item()
    }

    /// Changes the learning rate from the next step on.
    pub fn set_learning_rate(&self, rate: f64) -> Result<()> {
        let class = self.optimizer.0.class().name;
        ensure!(
            self.optimizer.0.common().learning_rate.constant().is_some(),
            Argument,
            "{class}'s learning rate follows a schedule, so it cannot be set";
            "use either a schedule or a callback that sets the rate"
        );
        AT_LEAST_ZERO.check(class, "learning_rate", &Value::Float(rate))?;
        self.learning_rate.fill(rate)
    }
}
