//! The options of a fit.

use alloc::{boxed::Box, vec::Vec};
use core::fmt;

use super::backup::{Backup, BackupWriter, Resumable};
use crate::{
    Result,
    config::{BELOW_ONE, Value},
    nn::Model,
    train::{
        bytes::saturating_sum,
        callbacks::{Callback, Event, Lambda, Monitor, Progress},
        data::{Batching, Data},
    },
};

/// The options of [`Model::fit`].
#[derive(Default)]
#[must_use]
pub struct Fit<'a> {
    pub(super) epochs: Option<usize>,
    pub(super) initial_epoch: usize,
    pub(super) training: Batching,
    pub(super) shuffle: Option<bool>,
    pub(super) validation_split: f64,
    pub(super) validation_data: Option<Data>,
    pub(super) validation: Batching,
    validation_epochs: ValidationEpochs,
    pub(super) class_weight: Vec<(usize, f64)>,
    pub(super) callbacks: Vec<Box<dyn Callback + 'a>>,
    pub(super) backup: Option<Box<dyn Resumable + 'a>>,
    /// Whether the model keeps the plans for the next such call.
    pub(super) keeps_plans: bool,
}

/// After which epochs, counted from 1, a fit validates.
#[derive(Default)]
enum ValidationEpochs {
    #[default]
    All,
    Every(usize),
    Only(Vec<usize>),
}

impl<'a> Fit<'a> {
    /// Goes through the data this many times. The default is once.
    pub fn epochs(epochs: usize) -> Self {
        Self {
            epochs: Some(epochs),
            ..Self::default()
        }
    }

    /// Counts the epochs from here, to carry on an earlier fit.
    pub fn initial_epoch(self, initial_epoch: usize) -> Self {
        Self {
            initial_epoch,
            ..self
        }
    }

    /// The samples in a step. By default 32. A short last batch runs at its true size.
    pub fn batch_size(mut self, batch_size: usize) -> Self {
        self.training.batch_size = Some(batch_size);
        self
    }

    /// Ends each epoch after this many steps. The next goes on from there, and the data starts
    /// again when it runs out.
    pub fn steps_per_epoch(mut self, steps: usize) -> Self {
        self.training.steps = Some(steps);
        self
    }

    /// Whether the rows come in a new order each time through. By default they do.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self {
            shuffle: Some(shuffle),
            ..self
        }
    }

    /// Holds out this last fraction of the rows, before any shuffling, and scores it after each
    /// epoch.
    pub fn validation_split(self, validation_split: f64) -> Self {
        Self {
            validation_split,
            ..self
        }
    }

    /// Scores this after each epoch.
    pub fn validation_data(self, data: Data) -> Self {
        Self {
            validation_data: Some(data),
            ..self
        }
    }

    /// How the validation data is gone through. By default whole, at the training batch size.
    pub fn validation_batching(self, validation: Batching) -> Self {
        Self { validation, ..self }
    }

    /// Validates only after each epoch whose number, counted from 1, is a multiple of this.
    pub fn validation_freq(self, epochs: usize) -> Self {
        Self {
            validation_epochs: ValidationEpochs::Every(epochs),
            ..self
        }
    }

    /// Validates only after these epochs, counted from 1.
    pub fn validation_epochs(self, epochs: impl IntoIterator<Item = usize>) -> Self {
        Self {
            validation_epochs: ValidationEpochs::Only(epochs.into_iter().collect()),
            ..self
        }
    }

    pub(super) fn validates_after(&self, epoch: usize) -> bool {
        match &self.validation_epochs {
            ValidationEpochs::All => true,
            ValidationEpochs::Every(epochs) => (epoch + 1).is_multiple_of(*epochs),
            ValidationEpochs::Only(epochs) => epochs.contains(&(epoch + 1)),
        }
    }

    /// Weights each sample's loss by its class. A class that is not listed has a weight of one.
    pub fn class_weight(self, weights: impl IntoIterator<Item = (usize, f64)>) -> Self {
        Self {
            class_weight: weights.into_iter().collect(),
            ..self
        }
    }

    /// Adds a callback such as [`EarlyStopping`](crate::train::EarlyStopping), with fresh state.
    pub fn monitor(self, monitor: impl Into<Monitor>) -> Self {
        self.callback(monitor.into().start())
    }

    /// Adds a callback. They are called in the order that they were added.
    pub fn callback(mut self, callback: impl Callback + 'a) -> Self {
        self.callbacks.push(Box::new(callback));
        self
    }

    /// Adds a closure to call at each `event`: Keras's `LambdaCallback`.
    pub fn on(self, event: Event, action: impl FnMut(&mut Progress) -> Result<()> + 'a) -> Self {
        self.callback(Lambda { event, action })
    }

    /// Resumes from what `backup` holds, if anything, and keeps it up to date. However often the
    /// fit is interrupted, its weights, optimizer, random numbers and history end up bit-identical.
    pub fn backup(self, backup: impl Backup + 'a) -> Self {
        Self {
            backup: Some(Box::new(BackupWriter::new(Box::new(backup)))),
            ..self
        }
    }

    /// Sends `event` to every callback, and then any warnings and notices that are queued.
    pub(super) fn notify(&mut self, event: Event, progress: &mut Progress) -> Result<()> {
        // A callback may change the origin that the ledger attributes allocations to. It is put
        // back, so that the fit's own allocations are not attributed to the callback.
        let engine = progress.model.engine().clone();
        let origin = engine.origin();
        let mut send = |event, progress: &mut Progress| {
            self.callbacks
                .iter_mut()
                .try_for_each(|callback| callback.on(event, progress))
        };
        let result = send(event, progress).and_then(|()| {
            for (event, message) in core::mem::take(&mut progress.pending) {
                progress.message = message;
                send(event, progress)?;
            }
            Ok(())
        });
        engine.set_origin(origin);
        result
    }

    /// The data to train on, and any to validate on.
    pub(super) fn split_data(&self, data: &Data) -> Result<(Data, Option<Data>)> {
        BELOW_ONE.check(
            "fit",
            "validation_split",
            &Value::Float(self.validation_split),
        )?;
        let least = match &self.validation_epochs {
            ValidationEpochs::All => None,
            ValidationEpochs::Every(epochs) => Some(*epochs),
            ValidationEpochs::Only(epochs) => Some(epochs.iter().copied().min().unwrap_or(0)),
        };
        ensure!(
            least != Some(0),
            Argument,
            "validation_freq counts epochs from 1"
        );
        ensure!(
            least.is_none_or(|_| self.validation_split > 0.0 || self.validation_data.is_some()),
            Argument,
            "validation_freq needs validation_data or a validation_split"
        );
        if self.validation_split == 0.0 {
            ensure!(
                self.validation_data.is_some()
                    || self
                        .validation
                        .batch_size
                        .or(self.validation.steps)
                        .is_none(),
                Argument,
                "validation_steps and validation_batch_size need validation_data or a \
                 validation_split"
            );
            return Ok((data.clone(), self.validation_data.clone()));
        }
        ensure!(
            self.validation_data.is_none(),
            Argument,
            "fit was given both validation_split and validation_data";
            "keep one"
        );
        let (training, held_out) = data.split(self.validation_split)?;
        Ok((training, Some(held_out)))
    }

    /// The bytes of tensors that its callbacks will hold.
    pub(super) fn reserved_bytes(&self, model: &Model) -> usize {
        saturating_sum(
            self.callbacks
                .iter()
                .map(|callback| callback.reserved_bytes(model)),
        )
    }
}

impl fmt::Debug for Fit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fit")
            .field("epochs", &self.epochs)
            .field("training", &self.training)
            .finish_non_exhaustive()
    }
}
