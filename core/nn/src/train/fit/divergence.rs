//! Detecting a loss that has become NaN or infinite.

use crate::{
    DType, Engine, Result, Spec, Tensor, Variable, ext::VariableExt, train::callbacks::Progress,
};

/// Records, on the device, the first step of an epoch whose loss is not finite.
pub(super) struct DivergenceCheck {
    /// The steps before that one.
    good_steps: Variable,
    has_diverged: Variable,
}

impl DivergenceCheck {
    /// The steps between checks. Each check has to wait for the device.
    pub const CHECK_EVERY: usize = 16;

    pub fn new(engine: &Engine) -> Self {
        let [good_steps, has_diverged] =
            [DType::I32, DType::Bool].map(|dtype| Variable::zeros(engine, Spec::scalar(dtype)));
        Self {
            good_steps,
            has_diverged,
        }
    }

    /// Frees its memory until it is next used.
    pub fn release(&self) -> Result<()> {
        self.good_steps.release()?;
        self.has_diverged.release()
    }

    /// Starts counting in an epoch that has already done `good_steps` steps.
    pub fn reset(&self, good_steps: usize) -> Result<()> {
        self.good_steps.fill(good_steps as f64)
    }

    /// Inside a plan: takes one step's loss into account.
    pub fn watch(&self, loss: &Tensor) -> Result<()> {
        // `x - x` is zero unless `x` is NaN or infinite.
        let is_not_finite = loss.sub(loss)?.not_equal(0)?;
        let has_diverged = is_not_finite.maximum(self.has_diverged.value()?)?;
        self.has_diverged.assign(&has_diverged)?;
        self.good_steps
            .assign(&self.good_steps.value()?.add(has_diverged.equal(0.0)?)?)
    }

    pub fn check(&self, progress: &Progress) -> Result<()> {
        ensure!(
            self.has_diverged.value()?.item()? == 0.0,
            Diverged,
            "the loss became NaN or infinite at step {} of epoch {}",
            self.good_steps.value()?.item()? + 1.0,
            progress.epoch + 1;
            "lower the learning rate, scale the inputs, or give the optimizer a clipnorm"
        );
        Ok(())
    }
}
