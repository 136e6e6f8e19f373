//! Detecting a loss that has become NaN or infinite.

use crate::{DType, Engine, Result, Spec, Tensor, Variable, train::callbacks::Progress};

/// Notes on the device the first step of an epoch whose loss is not finite.
pub(super) struct DivergenceCheck {
    /// The steps before that one.
    good_steps: Variable,
    has_diverged: Variable,
}

impl DivergenceCheck {
    /// Steps between looks, so that a device need not be waited for at each.
    pub const CHECK_EVERY: usize = 16;

    pub fn new(engine: &Engine) -> Self {
        let [good_steps, has_diverged] =
            [DType::I32, DType::Bool].map(|dtype| Variable::zeros(engine, Spec::scalar(dtype)));
        Self { good_steps, has_diverged }
    }

    /// For an epoch of which this many steps are done.
    pub fn reset(&self, good_steps: usize) -> Result<()> {
        self.good_steps.fill(good_steps as f64)
    }

    /// Inside a plan.
    pub fn watch(&self, loss: &Tensor) -> Result<()> {
        let has_diverged = loss.sub(loss)?.not_equal(0)?.maximum(self.has_diverged.value()?)?;
        self.has_diverged.assign(&has_diverged)?;
        self.good_steps.assign(&self.good_steps.value()?.add(has_diverged.equal(0.0)?)?)
    }

    pub fn check(&self, progress: &Progress) -> Result<()> {
        ensure!(self.has_diverged.value()?.item()? == 0.0, Diverged,
            "the loss became NaN or infinite at step {} of epoch {}", self.good_steps.value()?.item()? + 1.0, progress.epoch + 1;
            "lower the learning rate, scale the inputs, or give the optimizer a clipnorm");
        Ok(())
    }
}
