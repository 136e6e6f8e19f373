//! Learning rates that change with the step. They are tensor operations, so they run inside the
//! plan.

use alloc::{rc::Rc, vec::Vec};
use core::fmt;

use crate::{
    Result, Tensor,
    config::{Class, Closure, Described, Family, Given, Setting, Value, by_name},
    nn::TracedFunction,
    op::{Binary, binary},
};

/// A learning rate: a number, any of the classes in this module, or [your own](Self::custom).
#[derive(Clone)]
pub struct Schedule(Rate);

#[derive(Clone)]
enum Rate {
    Fixed(f64),
    Scheduled(Rc<dyn ScheduleClass>),
}

trait ScheduleClass: Described {
    /// The rate after this many steps.
    fn at(&self, step: &Tensor) -> Result<Tensor>;
}

impl Schedule {
    fn of(schedule: impl ScheduleClass + 'static) -> Self {
        Self(Rate::Scheduled(Rc::new(schedule)))
    }

    /// Your own function from the steps so far, as `float32`, to the rate. It is traced, and saved
    /// with the model.
    pub fn custom(function: impl Fn(&Tensor) -> Result<Tensor> + 'static) -> Self {
        Custom::new(TracedFunction::unary(function)).into()
    }

    pub(crate) const fn fixed(rate: f64) -> Self {
        Self(Rate::Fixed(rate))
    }

    /// The rate, if it never changes by itself.
    pub(crate) fn constant(&self) -> Option<f64> {
        if let Rate::Fixed(rate) = self.0 {
            Some(rate)
        } else {
            None
        }
    }

    /// The rate after `step` steps, as `float32`.
    pub fn at(&self, step: &Tensor) -> Result<Tensor> {
        match &self.0 {
            Rate::Fixed(rate) => step.mul(0.0)? + *rate,
            Rate::Scheduled(schedule) => {
                schedule.check()?;
                schedule.at(&step.astype(crate::DType::F32)?)
            }
        }
    }
}

impl Given<Schedule> for f64 {
    fn into_setting(self) -> Schedule {
        Schedule::fixed(self)
    }
}

impl Family for Schedule {
    const NAME: &'static str = "schedule";
    const CLASSES: &'static [Class] = &[
        ExponentialDecay::CLASS,
        InverseTimeDecay::CLASS,
        PolynomialDecay::CLASS,
        CosineDecay::CLASS,
        CosineDecayRestarts::CLASS,
        PiecewiseConstantDecay::CLASS,
    ];
}

impl Setting for Schedule {
    fn from_value(value: &Value) -> Result<Self> {
        if let Some(closure) = value.downcast::<Closure>() {
            return Ok(Custom::new(TracedFunction::of_closure(closure, "|step|")).into());
        }
        match value {
            Value::Map(_) | Value::Object(..) => by_name(value, &[("custom", &Custom::CLASS)]),
            _ => f64::from_value(value)
                .map(Self::fixed)
                .map_err(|_| value.unexpected("a number or a schedule")),
        }
    }

    fn to_value(&self) -> Value {
        match &self.0 {
            Rate::Fixed(rate) => Value::Float(*rate),
            Rate::Scheduled(schedule) => schedule.config(),
        }
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.to_value())
    }
}

/// A schedule that is a function of how many periods have passed.
macro_rules! decay {
    (#[doc = $doc:literal] $type:ident, |$periods:ident, $rate:ident| $factor:expr) => {
        class! {
            #[doc = $doc]
            pub $type: Schedule (
                /// The rate at the first step.
                initial_learning_rate: f64 => AT_LEAST_ZERO,
                /// The steps in a period.
                decay_steps: f64 => POSITIVE,
                /// The decay in a period.
                decay_rate: f64 => AT_LEAST_ZERO,
            ) {
                /// Whether only whole periods count.
                staircase: bool = false,
            }
            positional: 4, unimplemented: [name]
        }

        impl ScheduleClass for $type {
            fn at(&self, step: &Tensor) -> Result<Tensor> {
                let $rate = self.decay_rate;
                let $periods = step.div(self.decay_steps)?;
                let $periods = if self.staircase {
                    $periods.floor()?
                } else {
                    $periods
                };
                $factor? * self.initial_learning_rate
            }
        }
    };
}

decay! {
    /// The first rate times `decay_rate ** periods`.
    ExponentialDecay, |periods, rate| binary(periods.engine(), Binary::Pow, rate, &periods)
}

decay! {
    /// The first rate over `1 + decay_rate * periods`.
    InverseTimeDecay, |periods, rate| 1.0 / periods.mul(rate)?.add(1.0)?
}

class! {
    /// Falls from one rate to another along a power curve, and stays there.
    pub PolynomialDecay: Schedule (
        /// The rate at the first step.
        initial_learning_rate: f64 => AT_LEAST_ZERO,
        /// The steps that the fall takes.
        decay_steps: f64 => POSITIVE,
    ) {
        /// The rate at the end.
        end_learning_rate: f64 = 0.0001 => AT_LEAST_ZERO,
        /// The power; 1 is a straight line.
        power: f64 = 1.0 => POSITIVE,
    }
    positional: 4, unimplemented: [cycle, name]
}

impl ScheduleClass for PolynomialDecay {
    fn at(&self, step: &Tensor) -> Result<Tensor> {
        let left = (1.0 - step.div(self.decay_steps)?.minimum(1.0)?)?.pow(self.power)?;
        left.mul(self.initial_learning_rate - self.end_learning_rate)? + self.end_learning_rate
    }
}

class! {
    /// Falls along half a cosine wave, after a straight warm-up if there is one.
    pub CosineDecay: Schedule (
        /// The rate at the first step.
        initial_learning_rate: f64 => AT_LEAST_ZERO,
        /// The steps that the fall takes.
        decay_steps: f64 => POSITIVE,
    ) {
        /// The rate at the end, as a share of the one that it falls from.
        alpha: f64 = 0.0 => AT_LEAST_ZERO,
        /// The rate that the warm-up rises to.
        warmup_target: Option<f64> = None => AT_LEAST_ZERO,
        /// The steps that the warm-up takes.
        warmup_steps: f64 = 0.0 => AT_LEAST_ZERO,
    }
    positional: 3, unimplemented: [name]
}

impl ScheduleClass for CosineDecay {
    fn at(&self, step: &Tensor) -> Result<Tensor> {
        let first = self.initial_learning_rate;
        let warmup = self.warmup_steps;
        ensure!(
            warmup == 0.0 || self.warmup_target.is_some(),
            Argument,
            "CosineDecay's warmup_steps need a warmup_target"
        );
        let top = self.warmup_target.unwrap_or(first);
        let fallen = step.sub(warmup)?.div(self.decay_steps)?.minimum(1.0)?;
        let wave = fallen
            .mul(core::f64::consts::PI)?
            .cos()?
            .add(1.0)?
            .mul(0.5)?;
        let falling = wave.mul(1.0 - self.alpha)?.add(self.alpha)?.mul(top)?;
        step.less(warmup)?
            .select(step.div(warmup)?.mul(top - first)?.add(first)?, falling)
    }
}

class! {
    /// Falls along half a cosine wave again and again.
    pub CosineDecayRestarts: Schedule (
        /// The rate at the first step.
        initial_learning_rate: f64 => AT_LEAST_ZERO,
        /// The steps that the first fall takes.
        first_decay_steps: f64 => POSITIVE,
    ) {
        /// How many times longer each fall is than the one before.
        t_mul: f64 = 2.0 => POSITIVE,
        /// How many times higher each starts.
        m_mul: f64 = 1.0 => AT_LEAST_ZERO,
        /// The rate at the end of a fall, as a share of the first rate.
        alpha: f64 = 0.0 => AT_LEAST_ZERO,
    }
    positional: 5, unimplemented: [name]
}

impl ScheduleClass for CosineDecayRestarts {
    fn at(&self, step: &Tensor) -> Result<Tensor> {
        let growth = self.t_mul;
        let power =
            |base: f64, restarts: &Tensor| binary(step.engine(), Binary::Pow, base, restarts);
        let periods = step.div(self.first_decay_steps)?;
        let (restarts, fallen) = if growth == 1.0 {
            (periods.floor()?, periods.sub(periods.floor()?)?)
        } else {
            // The falls form a geometric series, which this sums to the current one's length.
            let length = periods.mul(growth - 1.0)?.add(1.0)?;
            // Rounding must not put the step of a restart at the end of the fall before it.
            let restarts = length.log()?.div(libm::log(growth))?.add(1e-6)?.floor()?;
            let fallen = length
                .div(power(growth, &restarts)?)?
                .sub(1.0)?
                .div(growth - 1.0)?;
            (restarts, fallen)
        };
        let wave = fallen
            .mul(core::f64::consts::PI)?
            .cos()?
            .add(1.0)?
            .mul(0.5)?;
        let share = wave
            .mul(power(self.m_mul, &restarts)?)?
            .mul(1.0 - self.alpha)?;
        share.add(self.alpha)? * self.initial_learning_rate
    }
}

class! {
    /// One rate up to and including each boundary, and a last one after them.
    pub PiecewiseConstantDecay: Schedule (
        /// Steps, in rising order.
        boundaries: Vec<f64>,
        /// The rates: one more than the boundaries.
        values: Vec<f64> => AT_LEAST_ZERO,
    ) {}
    positional: 2, unimplemented: [name]
}

impl ScheduleClass for PiecewiseConstantDecay {
    fn at(&self, step: &Tensor) -> Result<Tensor> {
        let Self { boundaries, values } = self;
        ensure!(
            values.len() == boundaries.len() + 1 && boundaries.is_sorted(),
            Argument,
            "PiecewiseConstantDecay needs rising boundaries and one more value, not \
             {boundaries:?} and {values:?}"
        );
        let mut rate = step.mul(0.0)?.add(values[0])?;
        for (&boundary, &value) in boundaries.iter().zip(&values[1..]) {
            rate = step.greater(boundary)?.select(value, rate)?;
        }
        Ok(rate)
    }
}

class! {
    /// The user's own function.
    Custom: Schedule (
        /// From the steps so far to the rate.
        function: TracedFunction,
    ) {}
    positional: 0, unimplemented: []
}

impl ScheduleClass for Custom {
    fn at(&self, step: &Tensor) -> Result<Tensor> {
        let rate = self.function.apply(step)?;
        ensure!(
            rate.size() == step.size(),
            Shape,
            "a schedule must give one rate for a step, not the shape {}",
            rate.shape()
        );
        rate.reshape_to(step.shape())?.astype(crate::DType::F32)
    }
}
