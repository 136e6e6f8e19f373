//! The optimizers' update rules, each written once as tensor operations.

use alloc::{vec, vec::Vec};

use super::{Optimizer, schedules::Schedule};
use crate::{
    Result, Tensor, Variable,
    config::Described,
    op::{Binary, binary},
};

/// One weight's step, as an optimizer sees it.
#[non_exhaustive]
pub struct Update<'a> {
    /// The weight, after any weight decay.
    pub weight: &'a Tensor,
    /// Its gradient, after any clipping.
    pub gradient: &'a Tensor,
    /// The learning rate.
    pub rate: &'a Tensor,
    /// The number of this step as `float32`, counted from 1.
    pub step: &'a Tensor,
}

/// What sets one class of optimizer apart.
pub(crate) trait Method {
    /// The name and the initial value of each slot: a tensor that it keeps for each weight.
    fn slots(&self) -> Vec<(&'static str, f64)>;

    /// The rate to pass to [`update`](Self::update) at `step`, which counts from 1.
    fn bias_corrected_rate(&self, rate: Tensor, _step: &Tensor) -> Result<Tensor> {
        Ok(rate)
    }

    /// Assigns the slots, and returns the new weight.
    fn update(&self, update: &Update, slots: &[Variable]) -> Result<Tensor>;

    /// Traces any code of the user's for `weight`, so that it can be stored.
    fn prepare(&self, _weight: &Variable) -> Result<()> {
        Ok(())
    }
}

pub(crate) trait OptimizerClass: Method + Described {
    fn common(&self) -> CommonOptions;
}

/// The options that every optimizer has.
pub(crate) struct CommonOptions {
    pub learning_rate: Schedule,
    pub decay: f64,
    pub weight_decay: Option<f64>,
    pub clipnorm: Option<f64>,
    pub clipvalue: Option<f64>,
    pub global_clipnorm: Option<f64>,
}

/// Declares an optimizer's class, with its own options among those that every optimizer has.
macro_rules! optimizer {
    (
        #[doc = $doc:literal]
        $type:ident as $name:literal $(($($required:tt)*))? { $($options:tt)* }
        learning_rate: $rate:literal,
        weight_decay: $weight_decay:expr,
        positional: $positional:literal
    ) => {
        class! {
            #[doc = $doc]
            pub $type as $name: Optimizer ($($($required)*)?) {
                /// The size of a step: a number or a schedule.
                learning_rate: Schedule = Schedule::fixed($rate) => AT_LEAST_ZERO,
                $($options)*
                /// Shrinks each weight by this share of the rate at every step.
                weight_decay: Option<f64> = $weight_decay => AT_LEAST_ZERO,
                /// Scales down any gradient whose norm is above this.
                clipnorm: Option<f64> = None => POSITIVE,
                /// Keeps every value of a gradient within this of zero.
                clipvalue: Option<f64> = None => POSITIVE,
                /// Scales down all gradients when their joint norm is above this.
                global_clipnorm: Option<f64> = None => POSITIVE,
                /// Divides the rate by `1 + decay * steps`, as older Keras did.
                decay: f64 = 0.0 => AT_LEAST_ZERO,
            }
            positional: $positional,
            unimplemented: [use_ema, ema_momentum, gradient_accumulation_steps, name]
        }

        impl OptimizerClass for $type {
            fn common(&self) -> CommonOptions {
                CommonOptions {
                    learning_rate: self.learning_rate.clone(),
                    decay: self.decay,
                    weight_decay: self.weight_decay,
                    clipnorm: self.clipnorm,
                    clipvalue: self.clipvalue,
                    global_clipnorm: self.global_clipnorm,
                }
            }
        }
    };
}

/// Assigns `value` to `variable`, and returns it.
fn assign(variable: &Variable, value: Result<Tensor>) -> Result<Tensor> {
    let value = value?;
    variable.assign(&value)?;
    Ok(value)
}

/// Sets `slot` to `decay * slot + (1 - decay) * new`, and returns that.
fn update_moving_average(slot: &Variable, new: &Tensor, decay: f64) -> Result<Tensor> {
    let old = slot.value()?;
    assign(slot, new.sub(&old)?.mul(1.0 - decay)? + old)
}

optimizer! {
    /// Gradient descent, with optional momentum.
    Sgd as "SGD" {
        /// How much of the last step is carried into the next.
        momentum: f64 = 0.0 => UP_TO_ONE,
        /// Whether to use Nesterov's momentum.
        nesterov: bool = false,
    }
    learning_rate: 0.01, weight_decay: None, positional: 7
}

impl Method for Sgd {
    fn slots(&self) -> Vec<(&'static str, f64)> {
        if self.momentum > 0.0 {
            vec![("momentum", 0.0)]
        } else {
            Vec::new()
        }
    }

    fn update(&self, update: &Update, slots: &[Variable]) -> Result<Tensor> {
        let descent = update.gradient.mul(update.rate)?;
        let [momentum] = slots else {
            return update.weight - descent;
        };
        let velocity = assign(momentum, momentum.value()?.mul(self.momentum)? - &descent)?;
        if self.nesterov {
            update.weight - descent.sub(velocity.mul(self.momentum)?)?
        } else {
            update.weight + velocity
        }
    }
}

/// Declares Adam or AdamW, which differ only in their defaults.
macro_rules! adam {
    (
        #[doc = $doc:literal]
        $type:ident as $name:literal,
        weight_decay: $weight_decay:expr,
        positional: $positional:literal
    ) => {
        optimizer! {
            #[doc = $doc]
            $type as $name {
                /// How much of the gradient's average is kept at each step.
                beta_1: f64 = 0.9 => BELOW_ONE,
                /// How much of the squared gradient's average is kept.
                beta_2: f64 = 0.999 => BELOW_ONE,
                /// Added to the divisor.
                epsilon: f64 = 1e-7 => POSITIVE,
                /// Whether to divide by the largest average so far.
                amsgrad: bool = false,
            }
            learning_rate: 0.001, weight_decay: $weight_decay, positional: $positional
        }

        impl Method for $type {
            fn slots(&self) -> Vec<(&'static str, f64)> {
                let slots = &[
                    ("momentum", 0.0),
                    ("velocity", 0.0),
                    ("largest velocity", 0.0),
                ];
                let count = if self.amsgrad { 3 } else { 2 };
                slots[..count].into()
            }

            fn bias_corrected_rate(&self, rate: Tensor, step: &Tensor) -> Result<Tensor> {
                let correction = |beta: f64| 1.0 - binary(step.engine(), Binary::Pow, beta, step)?;
                rate.mul(correction(self.beta_2)?.sqrt()?)? / correction(self.beta_1)?
            }

            fn update(&self, update: &Update, slots: &[Variable]) -> Result<Tensor> {
                let momentum = update_moving_average(&slots[0], update.gradient, self.beta_1)?;
                let squared = update.gradient.square()?;
                let mut velocity = update_moving_average(&slots[1], &squared, self.beta_2)?;
                if let Some(largest) = slots.get(2) {
                    velocity = assign(largest, velocity.maximum(largest.value()?))?;
                }
                let divisor = velocity.sqrt()?.add(self.epsilon)?;
                update.weight - momentum.mul(update.rate)?.div(divisor)?
            }
        }
    };
}

adam! {
    /// Steps scaled by moving averages of each gradient and of its square.
    Adam as "Adam", weight_decay: None, positional: 9
}

adam! {
    /// Adam with weight decay.
    AdamW as "AdamW", weight_decay: Some(0.004), positional: 1
}

optimizer! {
    /// Steps scaled by a moving average of each gradient's square.
    RmsProp as "RMSprop" {
        /// How much of the average is kept at each step.
        rho: f64 = 0.9 => UP_TO_ONE,
        /// How much of the last step is carried into the next.
        momentum: f64 = 0.0 => UP_TO_ONE,
        /// Added to the average.
        epsilon: f64 = 1e-7 => POSITIVE,
        /// Whether to scale by the gradient's variance instead.
        centered: bool = false,
    }
    learning_rate: 0.001, weight_decay: None, positional: 9
}

impl Method for RmsProp {
    fn slots(&self) -> Vec<(&'static str, f64)> {
        let slots = [
            ("velocity", true),
            ("average", self.centered),
            ("momentum", self.momentum > 0.0),
        ];
        slots
            .into_iter()
            .filter_map(|(name, is_kept)| is_kept.then_some((name, 0.0)))
            .collect()
    }

    fn update(&self, update: &Update, slots: &[Variable]) -> Result<Tensor> {
        let mut variance = update_moving_average(&slots[0], &update.gradient.square()?, self.rho)?;
        if self.centered {
            let mean = update_moving_average(&slots[1], update.gradient, self.rho)?;
            variance = variance.sub(mean.square()?)?;
        }
        let step = update.gradient.mul(update.rate)? / variance.add(self.epsilon)?.sqrt()?;
        let momentum = &slots[slots.len() - 1];
        if self.momentum > 0.0 {
            update.weight - assign(momentum, momentum.value()?.mul(self.momentum)? + step?)?
        } else {
            update.weight - step?
        }
    }
}

optimizer! {
    /// Steps scaled by the sum of each gradient's squares so far.
    Adagrad as "Adagrad" {
        /// What that sum starts from.
        initial_accumulator_value: f64 = 0.1 => AT_LEAST_ZERO,
        /// Added to the sum.
        epsilon: f64 = 1e-7 => POSITIVE,
    }
    learning_rate: 0.001, weight_decay: None, positional: 7
}

impl Method for Adagrad {
    fn slots(&self) -> Vec<(&'static str, f64)> {
        vec![("accumulator", self.initial_accumulator_value)]
    }

    fn update(&self, update: &Update, slots: &[Variable]) -> Result<Tensor> {
        let descent = update.gradient.mul(update.rate)?;
        let squares = assign(&slots[0], slots[0].value()? + update.gradient.square()?)?;
        update.weight - descent.div(squares.add(self.epsilon)?.sqrt()?)?
    }
}
