//! The optimizers' update rules, each written once as tensor operations.

use alloc::{vec, vec::Vec};

use super::{
    Optimizer,
    rules::{CommonOptions, IdleRows, Method, OptimizerClass, Update},
    schedules::Schedule,
};
use crate::{
    Result, Tensor, Variable,
    op::{Binary, binary},
    ops::norm,
};

/// `1 - beta ** step`: how much of an average that started at zero is there.
fn correction(beta: f64, step: &Tensor) -> Result<Tensor> {
    1.0 - binary(step.engine(), Binary::Pow, beta, step)?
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

    fn idle_rows(&self) -> IdleRows {
        if self.momentum > 0.0 {
            IdleRows::Move
        } else {
            IdleRows::Stay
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
            last: {
                /// Whether to skip the rows of an `Embedding` that a batch gives no gradient, with their
                /// averages and their decay. Keras has no such option.
                lazy: bool = false,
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

            fn idle_rows(&self) -> IdleRows {
                if self.lazy {
                    IdleRows::Skipped
                } else {
                    IdleRows::Move
                }
            }

            fn bias_corrected_rate(&self, rate: Tensor, step: &Tensor) -> Result<Tensor> {
                rate.mul(correction(self.beta_2, step)?.sqrt()?)? / correction(self.beta_1, step)?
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

    fn idle_rows(&self) -> IdleRows {
        IdleRows::Stay
    }

    fn update(&self, update: &Update, slots: &[Variable]) -> Result<Tensor> {
        let descent = update.gradient.mul(update.rate)?;
        let squares = assign(&slots[0], slots[0].value()? + update.gradient.square()?)?;
        update.weight - descent.div(squares.add(self.epsilon)?.sqrt()?)?
    }
}

optimizer! {
    /// Steps scaled by the ratio of moving averages of the squared steps and the squared gradients.
    Adadelta as "Adadelta" {
        /// How much of each average is kept at each step.
        rho: f64 = 0.95 => UP_TO_ONE,
        /// Added to each average.
        epsilon: f64 = 1e-7 => POSITIVE,
    }
    learning_rate: 0.001, weight_decay: None, positional: 7
}

impl Method for Adadelta {
    fn slots(&self) -> Vec<(&'static str, f64)> {
        vec![("squared gradient", 0.0), ("squared step", 0.0)]
    }

    fn update(&self, update: &Update, slots: &[Variable]) -> Result<Tensor> {
        let root = |average: Tensor| average.add(self.epsilon)?.sqrt();
        let squares = update_moving_average(&slots[0], &update.gradient.square()?, self.rho)?;
        let step = root(slots[1].value()?)?
            .mul(update.gradient)?
            .div(root(squares)?)?;
        update_moving_average(&slots[1], &step.square()?, self.rho)?;
        update.weight - step.mul(update.rate)?
    }
}

optimizer! {
    /// Steps of one size, in the direction of each gradient's moving average.
    Lion as "Lion" {
        /// The average's share in a step's direction.
        beta_1: f64 = 0.9 => UP_TO_ONE,
        /// How much of the average is kept at each step.
        beta_2: f64 = 0.99 => UP_TO_ONE,
    }
    learning_rate: 0.001, weight_decay: None, positional: 7
}

impl Method for Lion {
    fn slots(&self) -> Vec<(&'static str, f64)> {
        vec![("momentum", 0.0)]
    }

    fn update(&self, update: &Update, slots: &[Variable]) -> Result<Tensor> {
        let blend = slots[0]
            .value()?
            .mul(self.beta_1)?
            .add(update.gradient.mul(1.0 - self.beta_1)?)?;
        update_moving_average(&slots[0], update.gradient, self.beta_2)?;
        update.weight - blend.sign()?.mul(update.rate)?
    }
}

/// Declares an optimizer that has Adam's options, and `$method` beside its two slots.
macro_rules! like_adam {
    (#[doc = $doc:literal] $type:ident as $name:literal { $($method:tt)* }) => {
        optimizer! {
            #[doc = $doc]
            $type as $name {
                /// How much of the gradient's average is kept at each step.
                beta_1: f64 = 0.9 => BELOW_ONE,
                /// How much of the measure of its size is kept.
                beta_2: f64 = 0.999 => BELOW_ONE,
                /// Added to the divisor.
                epsilon: f64 = 1e-7 => POSITIVE,
            }
            learning_rate: 0.001, weight_decay: None, positional: 8
        }

        impl Method for $type {
            fn slots(&self) -> Vec<(&'static str, f64)> {
                vec![("momentum", 0.0), ("velocity", 0.0)]
            }

            $($method)*
        }
    };
}

like_adam! {
    /// Adam with the largest recent gradient in place of their mean square.
    Adamax as "Adamax" {
        fn bias_corrected_rate(&self, rate: Tensor, step: &Tensor) -> Result<Tensor> {
            rate / correction(self.beta_1, step)?
        }

        fn update(&self, update: &Update, slots: &[Variable]) -> Result<Tensor> {
            let momentum = update_moving_average(&slots[0], update.gradient, self.beta_1)?;
            let decayed = slots[1].value()?.mul(self.beta_2)?;
            let largest = assign(&slots[1], decayed.maximum(update.gradient.abs()?))?;
            update.weight - momentum.mul(update.rate)?.div(largest.add(self.epsilon)?)?
        }
    }
}

like_adam! {
    /// Adam with Nesterov's momentum.
    Nadam as "Nadam" {
        /// The weights of the average and of the gradient, and the velocity's correction.
        fn factors(&self, step: &Tensor) -> Result<Vec<Tensor>> {
            // Keras keeps the product of the momenta so far. After this many steps it is too small
            // to show beside one, so it can be worked out afresh and need not be state.
            const STEPS_IN_PRODUCT: usize = 128;

            let engine = step.engine();
            let momentum_at = |step: &Tensor| {
                let warming_up = binary(engine, Binary::Pow, 0.96, step)?.mul(0.5)?;
                (1.0 - warming_up)? * self.beta_1
            };
            let steps = engine.count_to(STEPS_IN_PRODUCT)?.add(1.0)?;
            let logarithms = steps.less_equal(step)?.select(momentum_at(&steps)?.log()?, 0.0)?;
            let product = logarithms.sum()?.exp()?;
            let next = momentum_at(&step.add(1.0)?)?;
            Ok(vec![
                next.div((1.0 - product.mul(&next)?)?)?,
                (1.0 - momentum_at(step)?)?.div((1.0 - product)?)?,
                correction(self.beta_2, step)?,
            ])
        }

        fn update(&self, update: &Update, slots: &[Variable]) -> Result<Tensor> {
            let Update { gradient, factors, .. } = *update;
            let momentum = update_moving_average(&slots[0], gradient, self.beta_1)?;
            let velocity = update_moving_average(&slots[1], &gradient.square()?, self.beta_2)?;
            let direction = momentum.mul(&factors[0])?.add(gradient.mul(&factors[1])?)?;
            let divisor = velocity.div(&factors[2])?.sqrt()?.add(self.epsilon)?;
            update.weight - direction.mul(update.rate)?.div(divisor)?
        }
    }
}

like_adam! {
    /// Adam with each weight's step scaled to that weight's norm, for large batches.
    Lamb as "Lamb" {
        fn factors(&self, step: &Tensor) -> Result<Vec<Tensor>> {
            Ok(vec![correction(self.beta_1, step)?, correction(self.beta_2, step)?])
        }

        fn update(&self, update: &Update, slots: &[Variable]) -> Result<Tensor> {
            let Update { weight, gradient, factors, .. } = *update;
            let momentum = update_moving_average(&slots[0], gradient, self.beta_1)?;
            let velocity = update_moving_average(&slots[1], &gradient.square()?, self.beta_2)?;
            let divisor = velocity.div(&factors[1])?.sqrt()?.add(self.epsilon)?;
            let step = momentum.div(&factors[0])?.div(divisor)?;

            let weight_norm = norm(weight, 2.0, &weight.axes(), false)?;
            let step_norm = norm(&step, 2.0, &step.axes(), false)?;
            let has_both = weight_norm.minimum(&step_norm)?.greater(0)?;
            let trust = has_both.select(weight_norm.div(step_norm)?, 1.0)?;
            weight - step.mul(trust.mul(update.rate)?)?
        }
    }
}
