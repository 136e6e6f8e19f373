//! Optimizers: descriptions of an update, apart from the state that a model or a loop keeps for it.

use alloc::{collections::BTreeMap, format, rc::Rc, vec::Vec};
use core::{cell::RefCell, fmt};

use crate::{
    DType, Engine, Origin, Plan, Result, Shape, Spec, Tensor, Variable, Workspace,
    config::{AT_LEAST_ZERO, Class, Described, Family, Setting, Value, by_name},
};

/// Any optimizer, such as [`Sgd`] or [`Adam`]. It has no state, so one can serve many models.
#[derive(Clone)]
pub struct Optimizer(Rc<dyn Update>);

trait Update: Described {
    /// The learning rate, and its decay per step.
    fn rate(&self) -> (f64, f64);

    /// The names of what it keeps for each weight. Each has the weight's shape and starts at zero.
    fn slots(&self) -> &'static [&'static str];

    /// The rate that [`change`](Self::change) gets at a step, counted from 1.
    fn correct(&self, rate: Tensor, _step: &Tensor) -> Result<Tensor> {
        Ok(rate)
    }

    /// Updates the slots, and returns what to subtract from the weight.
    fn change(&self, gradient: &Tensor, slots: &[Variable], rate: &Tensor) -> Result<Tensor>;
}

class! {
    /// Gradient descent, with optional momentum.
    pub Sgd as "SGD": Optimizer () {
        /// The size of a step.
        learning_rate: f64 = 0.01 => AT_LEAST_ZERO,
        /// How much of the last step is carried into the next.
        momentum: f64 = 0.0 => UP_TO_ONE,
        /// Whether to use Nesterov's momentum.
        nesterov: bool = false,
        /// Divides the rate by `1 + decay * steps`, as older Keras did.
        decay: f64 = 0.0 => AT_LEAST_ZERO,
    }
    positional: 3,
    unimplemented: [weight_decay, clipnorm, clipvalue, global_clipnorm, use_ema, ema_momentum, gradient_accumulation_steps, name]
}

impl Update for Sgd {
    fn rate(&self) -> (f64, f64) {
        (self.learning_rate, self.decay)
    }

    fn slots(&self) -> &'static [&'static str] {
        if self.momentum > 0.0 { &["momentum"] } else { &[] }
    }

    fn change(&self, gradient: &Tensor, slots: &[Variable], rate: &Tensor) -> Result<Tensor> {
        let descent = gradient.mul(rate)?;
        let [momentum] = slots else { return Ok(descent) };
        let velocity = set(momentum, momentum.value()?.mul(self.momentum)? - &descent)?;
        if self.nesterov { descent - velocity.mul(self.momentum)? } else { velocity.neg() }
    }
}

class! {
    /// Steps scaled by moving averages of each gradient and of its square.
    pub Adam: Optimizer () {
        /// The size of a step.
        learning_rate: f64 = 0.001 => AT_LEAST_ZERO,
        /// How much of the gradient's average is kept at each step.
        beta_1: f64 = 0.9 => BELOW_ONE,
        /// How much of the squared gradient's average is kept.
        beta_2: f64 = 0.999 => BELOW_ONE,
        /// Added to the divisor.
        epsilon: f64 = 1e-7 => POSITIVE,
        /// Whether to divide by the largest average so far.
        amsgrad: bool = false,
        /// Divides the rate by `1 + decay * steps`, as older Keras did.
        decay: f64 = 0.0 => AT_LEAST_ZERO,
    }
    positional: 5,
    unimplemented: [weight_decay, clipnorm, clipvalue, global_clipnorm, use_ema, ema_momentum, gradient_accumulation_steps, name]
}

impl Update for Adam {
    fn rate(&self) -> (f64, f64) {
        (self.learning_rate, self.decay)
    }

    fn slots(&self) -> &'static [&'static str] {
        &["momentum", "velocity", "largest velocity"][..2 + usize::from(self.amsgrad)]
    }

    fn correct(&self, rate: Tensor, step: &Tensor) -> Result<Tensor> {
        let warmed = |beta: f64| 1.0 - step.engine().binary(crate::Binary::Pow, beta, step)?;
        rate.mul(warmed(self.beta_2)?.sqrt()?)? / warmed(self.beta_1)?
    }

    fn change(&self, gradient: &Tensor, slots: &[Variable], rate: &Tensor) -> Result<Tensor> {
        let average = |slot: &Variable, new: &Tensor, beta: f64| {
            let old = slot.value()?;
            set(slot, new.sub(&old)?.mul(1.0 - beta)? + old)
        };
        let momentum = average(&slots[0], gradient, self.beta_1)?;
        let mut velocity = average(&slots[1], &gradient.square()?, self.beta_2)?;
        if let Some(largest) = slots.get(2) {
            velocity = set(largest, velocity.maximum(largest.value()?))?;
        }
        momentum.mul(rate)? / velocity.sqrt()?.add(self.epsilon)?
    }
}

fn set(variable: &Variable, value: Result<Tensor>) -> Result<Tensor> {
    value.and_then(|value| variable.assign(&value).map(|()| value))
}

impl Optimizer {
    fn of(update: impl Update + 'static) -> Self {
        Self(Rc::new(update))
    }

    /// Fresh state for updating `variables` in a loop of your own.
    ///
    /// ```
    /// # use nnscript_core::{prelude::*, train::Optimizer};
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
        let (rate, class, scalar) =
            (self.0.rate().0, self.0.class().name, |dtype| Spec { shape: Shape::SCALAR, dtype });
        let learning_rate = Variable::deferred(engine, scalar(DType::F32), move |engine| engine.scalar(rate));
        let steps = Variable::zeros(engine, scalar(DType::I32));
        learning_rate.set_name(&format!("{class} learning rate"));
        steps.set_name(&format!("{class} step count"));
        Ok(OptimizerState {
            optimizer: self.clone(),
            origin: engine.origin(),
            variables: variables.into(),
            learning_rate,
            steps,
            slots: RefCell::default(),
            plan: RefCell::default(),
        })
    }
}

impl Family for Optimizer {
    const NAME: &'static str = "optimizer";
    const CLASSES: &'static [Class] = &[Sgd::CLASS, Adam::CLASS];
}

impl Setting for Optimizer {
    fn from_value(value: &Value) -> Result<Self> {
        by_name(value, &[])
    }

    fn to_value(&self) -> Value {
        Value::object(self.0.class().name, self.clone())
    }
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({:?})", self.0.class().name, self.0.rate().0)
    }
}

/// What an [`Optimizer`] remembers between steps. It takes no memory until the first one.
#[derive(Debug)]
pub struct OptimizerState {
    optimizer: Optimizer,
    origin: Origin,
    variables: Vec<Variable>,
    learning_rate: Variable,
    steps: Variable,
    /// By the identity of their weight, which is held so that the identity is not reused.
    slots: RefCell<BTreeMap<usize, (Variable, Vec<Variable>)>>,
    /// The update of `variables`, so that a step outside any plan is one pass too.
    plan: RefCell<Option<Plan>>,
}

impl OptimizerState {
    /// Takes one step, given a gradient for each variable that it was built for.
    pub fn apply(&self, gradients: &[Tensor]) -> Result<()> {
        let (engine, variables) = (self.steps.engine(), &self.variables);
        ensure!(
            gradients.len() == variables.len(),
            Argument,
            "the optimizer was built for {} variables, but got {} gradients",
            variables.len(),
            gradients.len()
        );
        let mut inputs = Vec::with_capacity(gradients.len());
        for (index, (variable, gradient)) in variables.iter().zip(gradients).enumerate() {
            ensure!(variable.shape() == gradient.shape(), Shape, "gradient {index} has shape {}, but it is for {variable:?}", gradient.shape();
                "give the gradients in the order of the variables");
            inputs.push(gradient.astype(DType::F32)?);
        }
        if engine.is_recording() {
            return self.update(variables.iter().zip(&inputs));
        }
        let record = || {
            let specs: Vec<_> = inputs.iter().map(Tensor::spec).collect();
            Plan::record(engine, &specs, |gradients| {
                self.update(variables.iter().zip(gradients)).map(|()| Vec::new())
            })
        };
        let mut plan = self.plan.take().map_or_else(record, Ok)?;
        let mut workspace = Workspace::new(engine, plan.workspace_bytes())?;
        plan.run(&mut workspace, &inputs.iter().collect::<Vec<_>>())?;
        self.plan.replace(Some(plan));
        Ok(())
    }

    /// One step for any weights, as tensor operations.
    pub(super) fn update<'a>(
        &self,
        gradients: impl Iterator<Item = (&'a Variable, &'a Tensor)>,
    ) -> Result<()> {
        let (rule, steps) = (&self.optimizer.0, self.steps.value()?);
        let mut rate = self.learning_rate.value()?;
        if let (_, decay @ f64::MIN_POSITIVE..) = rule.rate() {
            rate = rate.div(steps.mul(decay)?.add(1.0)?)?;
        }
        let rate = rule.correct(rate, &steps.add(1.0)?)?;
        for (weight, gradient) in gradients {
            weight.assign(&weight.value()?.sub(rule.change(
                gradient,
                &self.slots_of(weight),
                &rate,
            )?)?)?;
        }
        self.steps.assign(&steps.add(1)?)
    }

    fn slots_of(&self, weight: &Variable) -> Vec<Variable> {
        let make = |name| {
            let slot =
                Variable::zeros(weight.engine(), weight.spec().with_dtype(DType::F32)).made_at(self.origin);
            let owner = weight.name().unwrap_or("variable".into());
            slot.set_name(&format!("{owner}/{} {name}", self.optimizer.0.class().name));
            slot
        };
        let slots = || (weight.clone(), self.optimizer.0.slots().iter().map(make).collect());
        self.slots.borrow_mut().entry(weight.identity()).or_insert_with(slots).1.clone()
    }

    /// The current learning rate, before any `decay`.
    pub fn learning_rate(&self) -> Result<f64> {
        self.learning_rate.value()?.item()
    }

    /// Changes the learning rate from the next step on.
    pub fn set_learning_rate(&self, rate: f64) -> Result<()> {
        AT_LEAST_ZERO.check(self.optimizer.0.class().name, "learning_rate", &Value::Float(rate))?;
        self.learning_rate.assign(&self.steps.engine().scalar(rate)?)
    }
}
