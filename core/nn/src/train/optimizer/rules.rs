//! What a class of optimizer implements, and the options that they all have.

use alloc::vec::Vec;

use super::schedules::Schedule;
use crate::{Result, Tensor, Variable, config::Described};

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
    /// What [`Method::factors`] gave.
    pub(super) factors: &'a [Tensor],
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IdleRows {
    /// It may change them or their slots, as momentum does.
    Move,
    /// Its rule leaves them as they are.
    Stay,
    /// In an embedding's table it skips them, whatever its rule would do.
    Skipped,
}

/// What sets one class of optimizer apart.
pub(crate) trait Method {
    /// The name and the initial value of each slot: a tensor that it keeps for each weight.
    fn slots(&self) -> Vec<(&'static str, f64)>;

    /// The rate to pass to [`update`](Self::update) at `step`, which counts from 1.
    fn bias_corrected_rate(&self, rate: Tensor, _step: &Tensor) -> Result<Tensor> {
        Ok(rate)
    }

    /// Numbers that follow from `step` and serve every weight, so that they are computed once.
    fn factors(&self, _step: &Tensor) -> Result<Vec<Tensor>> {
        Ok(Vec::new())
    }

    /// Assigns the slots, and returns the new weight.
    fn update(&self, update: &Update, slots: &[Variable]) -> Result<Tensor>;

    /// What it does to a row of a weight whose gradient there is all zero.
    fn idle_rows(&self) -> IdleRows {
        IdleRows::Move
    }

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
    /// With `use_ema`, how much of each weight's average is kept at a step.
    pub ema_momentum: Option<f64>,
    pub ema_overwrite_frequency: Option<usize>,
    pub gradient_accumulation_steps: Option<usize>,
}

/// Declares an optimizer's class, with its own options among those that every optimizer has.
macro_rules! optimizer {
    (
        #[doc = $doc:literal]
        $type:ident as $name:literal $(($($required:tt)*))? { $($options:tt)* }
        $(last: { $($last:tt)* })?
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
                /// Whether it keeps a moving average of each weight, which the weights are set to when a
                /// fit ends.
                use_ema: bool = false,
                /// How much of that average is kept at each step.
                ema_momentum: f64 = 0.99 => UP_TO_ONE,
                /// Also sets the weights to their averages after every so many steps.
                ema_overwrite_frequency: Option<usize> = None => POSITIVE,
                /// Updates only after every so many batches, with the mean of their gradients.
                gradient_accumulation_steps: Option<usize> = None => POSITIVE,
                /// Divides the rate by `1 + decay * steps`, as older Keras did.
                decay: f64 = 0.0 => AT_LEAST_ZERO,
                $($($last)*)?
            }
            positional: $positional,
            unimplemented: [loss_scale_factor, name]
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
                    ema_momentum: self.use_ema.then_some(self.ema_momentum),
                    ema_overwrite_frequency: self.ema_overwrite_frequency,
                    gradient_accumulation_steps: self.gradient_accumulation_steps,
                }
            }
        }
    };
}
