//! Callbacks: observing and controlling a fit while it runs.

pub(crate) mod best;
mod monitor;

use alloc::{rc::Rc, string::String, vec::Vec};

pub use best::Direction;
pub use monitor::{EarlyStopping, Monitor, ReduceLROnPlateau};

use super::{
    compile::Compiled,
    logs::{History, Logs},
    runner::Tracker,
};
use crate::{Result, Tensor, nn::Model};

/// A moment in a fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Before the first epoch.
    TrainBegin,
    /// Before an epoch's first batch.
    EpochBegin,
    /// Before a training step.
    BatchBegin,
    /// After a training step.
    BatchEnd,
    /// After the epoch's validation.
    EpochEnd,
    /// After the last epoch, unless the fit has failed.
    TrainEnd,
    /// Something looks wrong, as [`Progress::message`] says, but the fit goes on.
    Warning,
    /// A callback with `verbose` set has something to say, in [`Progress::message`].
    Notice,
}

/// A hook that [`fit`](Model::fit) calls at each [`Event`]. An error from it ends the fit.
pub trait Callback {
    /// Called at each event. It may use the model that is being fitted.
    fn on(&mut self, event: Event, progress: &mut Progress) -> Result<()>;

    /// The bytes of tensors that it will hold while `model` is fitted, for [`Model::plan`] to
    /// count.
    fn reserved_bytes(&self, _model: &Model) -> usize {
        0
    }

    /// Whether it may [log](Progress::log) numbers of its own. If one does, a name that another
    /// callback monitors is looked for after the first epoch, and not before it.
    fn adds_logs(&self) -> bool {
        false
    }

    /// Its state in this fit, for a [`Backup`](crate::train::Backup) to keep.
    fn state(&self) -> Option<CallbackState> {
        None
    }

    /// Restores what [`state`](Self::state) returned under the same key, before a resumed fit
    /// begins.
    fn restore(&mut self, _state: CallbackState) -> Result<()> {
        Ok(())
    }
}

/// What a [`Callback`] remembers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CallbackState {
    /// Identifies the callback, and any option that would change the state's meaning. It must not
    /// change during a fit.
    pub key: String,
    /// Counters, best values and the like.
    pub numbers: Vec<f64>,
    /// Copies of weights and the like.
    pub tensors: Vec<Tensor>,
}

impl CallbackState {
    /// With no tensors.
    pub fn new(key: String, numbers: impl Into<Vec<f64>>) -> Self {
        Self {
            key,
            numbers: numbers.into(),
            tensors: Vec::new(),
        }
    }

    /// The numbers, or an error if there are not `N`.
    pub fn to_array<const N: usize>(&self) -> Result<[f64; N]> {
        let count = self.numbers.len();
        self.numbers[..]
            .try_into()
            .map_err(|_| error!(File, "{} keeps {N} numbers, not {count}", self.key))
    }
}

macro_rules! forward {
    ($($pointer:ty),+) => {$(
        impl<C: Callback + ?Sized> Callback for $pointer {
            fn on(&mut self, event: Event, progress: &mut Progress) -> Result<()> {
                (**self).on(event, progress)
            }

            fn reserved_bytes(&self, model: &Model) -> usize {
                (**self).reserved_bytes(model)
            }

            fn adds_logs(&self) -> bool {
                (**self).adds_logs()
            }

            fn state(&self) -> Option<CallbackState> {
                (**self).state()
            }

            fn restore(&mut self, state: CallbackState) -> Result<()> {
                (**self).restore(state)
            }
        }
    )+};
}

forward!(&mut C, alloc::boxed::Box<C>);

/// Where a fit stands.
pub struct Progress {
    pub(crate) model: Model,
    pub(crate) epoch: usize,
    pub(crate) epochs: usize,
    pub(crate) step: usize,
    pub(crate) steps: usize,
    pub(crate) message: String,
    /// Warnings and notices that have not been sent to the callbacks yet.
    pub(crate) pending: Vec<(Event, String)>,
    pub(crate) validates: bool,
    /// Whether `validation_freq` leaves the current epoch out.
    pub(crate) skips_validation: bool,
    /// Whether a callback may log numbers of its own.
    pub(crate) has_added_logs: bool,
    pub(crate) compiled: Rc<Compiled>,
    pub(crate) tracker: Rc<Tracker>,
    /// What is logged beside the training averages.
    pub(crate) extra: Logs,
    pub(crate) history: History,
}

impl Progress {
    /// The model that is being fitted. For a step that trains several models, or variables beside
    /// one, it is a model that only holds them.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The current epoch, counted from 0.
    pub fn epoch(&self) -> usize {
        self.epoch
    }

    /// The epoch that the fit ends before.
    pub fn epochs(&self) -> usize {
        self.epochs
    }

    /// The current batch of the epoch, counted from 0.
    pub fn step(&self) -> usize {
        self.step
    }

    /// The batches in an epoch. For an iterator of unknown length, it is 0 until one epoch has
    /// ended.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// The text of a warning or a notice.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The epoch's averages so far, with the validation results once it has ended.
    /// This reads from the device, so ask only when the numbers are needed.
    pub fn logs(&self) -> Result<Logs> {
        let mut logs = self.tracker.averages()?;
        for (name, value) in self.extra.iter() {
            logs.set(name, value);
        }
        Ok(logs)
    }

    /// The logs of the epochs that are over, including those from before a fit was resumed.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// The learning rate of the optimizer, or of a step's first one.
    pub fn learning_rate(&self) -> Result<Option<f64>> {
        self.compiled
            .optimizers
            .borrow()
            .first()
            .map(|optimizer| optimizer.learning_rate())
            .transpose()
    }

    /// Adds a number to this epoch's logs, and so to the history.
    pub fn log(&mut self, name: &str, value: f64) {
        self.extra.set(name, value);
    }

    /// Ends the fit after the current batch, and that epoch's validation.
    pub fn stop(&self) {
        self.compiled.stopping.set(true);
    }
}

/// Sets the learning rate at the start of each epoch to `schedule(epoch, current rate)`, and logs
/// it.
#[derive(Clone, Debug)]
pub struct LearningRateScheduler<F>(pub F);

impl<F: FnMut(usize, f64) -> Result<f64>> Callback for LearningRateScheduler<F> {
    fn on(&mut self, event: Event, progress: &mut Progress) -> Result<()> {
        let optimizers = progress.compiled.require_optimizers()?;
        match event {
            Event::EpochBegin => {
                for optimizer in optimizers {
                    let rate = self.0(progress.epoch, optimizer.learning_rate()?)?;
                    optimizer.set_learning_rate(rate)?;
                }
            }
            Event::EpochEnd => progress.log("learning_rate", optimizers[0].learning_rate()?),
            _ => {}
        }
        Ok(())
    }
}

/// Calls a closure at one kind of event.
pub(crate) struct Lambda<F> {
    pub event: Event,
    pub action: F,
}

impl<F: FnMut(&mut Progress) -> Result<()>> Callback for Lambda<F> {
    fn on(&mut self, event: Event, progress: &mut Progress) -> Result<()> {
        if event == self.event {
            (self.action)(progress)
        } else {
            Ok(())
        }
    }

    fn adds_logs(&self) -> bool {
        self.event == Event::EpochEnd
    }
}
