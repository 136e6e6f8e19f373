//! Callbacks that act when a logged number stops improving. Each is a description, and every fit
//! starts it with fresh state.

use alloc::{boxed::Box, format, string::String, vec::Vec};

use super::{Callback, CallbackState, Direction, Event, Progress, best::Best};
use crate::{
    Result, Tensor,
    config::{Described, Setting},
    nn::Model,
    train::bytes::saturating_sum,
};

family! {
    /// [`EarlyStopping`] or [`ReduceLROnPlateau`].
    Monitor "callback": MonitorClass = [EarlyStopping, ReduceLROnPlateau]
}

pub(crate) trait MonitorClass: Described {
    fn start(&self) -> Box<dyn Callback>;
}

impl Monitor {
    /// The callback for one fit.
    pub fn start(&self) -> Box<dyn Callback> {
        self.0.start()
    }
}

/// A [`CallbackState::key`] for the callback `owner`.
fn key(owner: &str, name: &str, mode: Direction) -> String {
    format!("{owner} of {name}, {}", mode.to_value())
}

/// Queues an [`Event::Notice`] if the callback is verbose.
fn notify(progress: &mut Progress, verbose: usize, text: impl FnOnce() -> String) {
    if verbose > 0 {
        progress.pending.push((Event::Notice, text()));
    }
}

class! {
    /// Ends a fit when a number has stopped improving.
    pub EarlyStopping: Monitor () {
        /// The name of that number in the logs.
        monitor: String = "val_loss".into(),
        /// The least change that counts as an improvement.
        min_delta: f64 = 0.0 => AT_LEAST_ZERO,
        /// The epochs without one after which the fit ends.
        patience: usize = 0,
        /// Above 0, it says what it did.
        verbose: usize = 0,
        /// `"min"`, `"max"` or `"auto"`.
        mode: Direction = Direction::Auto,
        /// A value that has to be beaten for the patience to start again.
        baseline: Option<f64> = None,
        /// Whether the fit ends with the weights of its best epoch, even if it was not stopped.
        restore_best_weights: bool = false,
        /// The epochs at the start that are not looked at.
        start_from_epoch: usize = 0,
    }
    positional: 8, unimplemented: []
}

struct EarlyStoppingState {
    options: EarlyStopping,
    best: Best,
    waited: usize,
    best_epoch: usize,
    /// Empty unless they are to be restored.
    best_weights: Vec<Tensor>,
}

impl MonitorClass for EarlyStopping {
    fn start(&self) -> Box<dyn Callback> {
        let best = Best::new(&self.monitor, self.mode, self.min_delta);
        Box::new(EarlyStoppingState {
            options: self.clone(),
            best,
            waited: 0,
            best_epoch: 0,
            best_weights: Vec::new(),
        })
    }
}

impl Callback for EarlyStoppingState {
    fn on(&mut self, event: Event, progress: &mut Progress) -> Result<()> {
        let options = &self.options;
        let epoch = progress.epoch;
        match event {
            Event::TrainBegin => {
                options.check()?;
                self.best.begin(options.class().name, progress)?;
            }
            Event::EpochEnd if epoch >= options.start_from_epoch && self.best.is_due(progress) => {
                self.waited += 1;
                if self.best.improves(progress)? {
                    self.best_epoch = epoch;
                    // The old copy is freed first, so that there is never more than one.
                    self.best_weights = Vec::new();
                    if options.restore_best_weights {
                        self.best_weights = progress.model.get_weights()?;
                    }
                    if self
                        .best
                        .beats(self.best.value, options.baseline.unwrap_or(f64::NAN))
                    {
                        self.waited = 0;
                    }
                } else if self.waited >= options.patience && epoch > 0 {
                    progress.stop();
                    notify(progress, options.verbose, || {
                        format!("Epoch {}: early stopping", epoch + 1)
                    });
                }
            }
            Event::TrainEnd if options.restore_best_weights && !self.best_weights.is_empty() => {
                progress
                    .model
                    .set_weights(&core::mem::take(&mut self.best_weights))?;
                notify(progress, options.verbose, || {
                    format!(
                        "Restored the weights of the best epoch, {}",
                        self.best_epoch + 1
                    )
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn reserved_bytes(&self, model: &Model) -> usize {
        if !self.options.restore_best_weights {
            return 0;
        }
        saturating_sum(model.weights().iter().map(|weight| weight.spec().bytes()))
    }

    fn state(&self) -> Option<CallbackState> {
        let key = key("EarlyStopping", &self.options.monitor, self.options.mode);
        let numbers = [self.best.value, self.waited as f64, self.best_epoch as f64].into();
        Some(CallbackState {
            key,
            numbers,
            tensors: self.best_weights.clone(),
        })
    }

    fn restore(&mut self, state: CallbackState) -> Result<()> {
        let [best, waited, epoch] = state.to_array()?;
        self.best.value = best;
        self.waited = stored_epochs(waited);
        self.best_epoch = stored_epochs(epoch);
        self.best_weights = state.tensors;
        Ok(())
    }
}

/// A number of epochs from a backup, capped so that adding to it cannot overflow.
fn stored_epochs(stored: f64) -> usize {
    (stored as usize).min(usize::MAX / 2)
}

class! {
    /// Lowers the learning rate when a number has stopped improving, and logs the rate.
    pub ReduceLROnPlateau: Monitor () {
        /// The name of that number in the logs.
        monitor: String = "val_loss".into(),
        /// What the rate is multiplied by.
        factor: f64 = 0.1 => BELOW_ONE,
        /// The epochs without an improvement after which it is.
        patience: usize = 10,
        /// Above 0, it says what it did.
        verbose: usize = 0,
        /// `"min"`, `"max"` or `"auto"`.
        mode: Direction = Direction::Auto,
        /// The least change that counts as an improvement.
        min_delta: f64 = 0.0001 => AT_LEAST_ZERO,
        /// The epochs after a reduction before the patience counts again.
        cooldown: usize = 0,
        /// The lowest rate.
        min_lr: f64 = 0.0 => AT_LEAST_ZERO,
    }
    positional: 8, unimplemented: []
}

struct PlateauState {
    options: ReduceLROnPlateau,
    best: Best,
    waited: usize,
    cooldown_left: usize,
}

impl MonitorClass for ReduceLROnPlateau {
    fn start(&self) -> Box<dyn Callback> {
        let best = Best::new(&self.monitor, self.mode, self.min_delta);
        Box::new(PlateauState {
            options: self.clone(),
            best,
            waited: 0,
            cooldown_left: 0,
        })
    }
}

impl Callback for PlateauState {
    fn on(&mut self, event: Event, progress: &mut Progress) -> Result<()> {
        let options = &self.options;
        let optimizers = progress.compiled.require_optimizers()?;
        let epoch = progress.epoch;
        match event {
            Event::TrainBegin => {
                // Setting the rate to itself fails now, rather than hours in, if it follows a
                // schedule.
                for optimizer in &optimizers {
                    optimizer.set_learning_rate(optimizer.learning_rate()?)?;
                }
                options.check()?;
                self.best.begin(options.class().name, progress)?;
            }
            Event::EpochEnd => {
                progress.log("learning_rate", optimizers[0].learning_rate()?);
                if !self.best.is_due(progress) {
                    return Ok(());
                }
                self.cooldown_left = self.cooldown_left.saturating_sub(1);
                if self.best.improves(progress)? || self.cooldown_left > 0 {
                    self.waited = 0;
                } else {
                    self.waited += 1;
                }
                if self.waited < options.patience.max(1) {
                    return Ok(());
                }
                for optimizer in optimizers {
                    let rate = optimizer.learning_rate()?;
                    // The rate is stored as `float32`, so the minimum is rounded likewise.
                    if rate <= f64::from(options.min_lr as f32) {
                        continue;
                    }
                    let lower = (rate * options.factor).max(options.min_lr);
                    optimizer.set_learning_rate(lower)?;
                    self.cooldown_left = options.cooldown;
                    self.waited = 0;
                    notify(progress, options.verbose, || {
                        format!(
                            "Epoch {}: the learning rate is now {}",
                            epoch + 1,
                            lower as f32
                        )
                    });
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn state(&self) -> Option<CallbackState> {
        let key = key(
            "ReduceLROnPlateau",
            &self.options.monitor,
            self.options.mode,
        );
        Some(CallbackState::new(
            key,
            [
                self.best.value,
                self.waited as f64,
                self.cooldown_left as f64,
            ],
        ))
    }

    fn restore(&mut self, state: CallbackState) -> Result<()> {
        let [best, waited, cooldown_left] = state.to_array()?;
        self.best.value = best;
        self.waited = stored_epochs(waited);
        self.cooldown_left = stored_epochs(cooldown_left);
        Ok(())
    }
}
