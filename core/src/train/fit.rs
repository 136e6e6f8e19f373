//! The training loop.

use alloc::{boxed::Box, format, rc::Rc, vec, vec::Vec};
use core::fmt;

use super::{
    Batching, Callback, Data, Event, History, Logs, Progress,
    callback::Lambda,
    data::Feed,
    pass::{Arena, Pass},
    score::{Evaluation, Totals},
};
use crate::{
    Result, Tensor,
    config::{BELOW_ONE, Value},
    nn::Model,
};

/// The options of [`Model::fit`].
#[derive(Default)]
#[must_use]
pub struct Fit<'a> {
    epochs: Option<usize>,
    initial_epoch: usize,
    training: Batching,
    shuffle: Option<bool>,
    validation_split: f64,
    validation_data: Option<Data>,
    validation: Batching,
    callbacks: Vec<Box<dyn Callback + 'a>>,
}

impl<'a> Fit<'a> {
    /// Goes through the data this many times. The default is once.
    pub fn epochs(epochs: usize) -> Self {
        Self { epochs: Some(epochs), ..Self::default() }
    }

    /// Counts the epochs from here, to carry on an earlier fit.
    pub fn initial_epoch(self, initial_epoch: usize) -> Self {
        Self { initial_epoch, ..self }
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
        Self { shuffle: Some(shuffle), ..self }
    }

    /// Holds out this last fraction of the rows, before any shuffling, and scores it after each epoch.
    pub fn validation_split(self, validation_split: f64) -> Self {
        Self { validation_split, ..self }
    }

    /// Scores this after each epoch.
    pub fn validation_data(self, data: Data) -> Self {
        Self { validation_data: Some(data), ..self }
    }

    /// How the validation data is gone through. By default whole, at the training batch size.
    pub fn validation_batching(self, validation: Batching) -> Self {
        Self { validation, ..self }
    }

    /// Adds a callback. They are called in the order that they were added.
    pub fn callback(mut self, callback: impl Callback + 'a) -> Self {
        self.callbacks.push(Box::new(callback));
        self
    }

    /// Adds a closure to call at each `event`: Keras's `LambdaCallback`.
    pub fn on(self, event: Event, action: impl FnMut(&mut Progress) -> Result<()> + 'a) -> Self {
        self.callback(Lambda(event, action))
    }

    fn notify(&mut self, event: Event, progress: &mut Progress) -> Result<()> {
        // A callback's own allocations move the origin, and the fit's must not be credited to it.
        let engine = progress.model.engine().clone();
        let origin = engine.origin();
        let result = self.callbacks.iter_mut().try_for_each(|callback| callback.on(event, progress));
        engine.set_origin(origin);
        result
    }

    /// The data to train on, and any to validate on.
    fn divide(&self, data: &Data) -> Result<(Data, Option<Data>)> {
        BELOW_ONE.check("fit", "validation_split", &Value::Float(self.validation_split))?;
        if self.validation_split == 0.0 {
            ensure!(
                self.validation_data.is_some()
                    || self.validation.batch_size.or(self.validation.steps).is_none(),
                Argument,
                "validation_steps and validation_batch_size need validation_data or a validation_split"
            );
            return Ok((data.clone(), self.validation_data.clone()));
        }
        ensure!(self.validation_data.is_none(), Argument, "fit was given both validation_split and validation_data"; "keep one");
        data.split(self.validation_split).map(|(training, held_out)| (training, Some(held_out)))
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

impl Model {
    /// Trains on the rows of `x` and `y`. All that the call allocates, but for the weights and the
    /// optimizer's state, is freed when it returns.
    pub fn fit(&self, x: &Tensor, y: &Tensor, options: Fit) -> Result<History> {
        self.fit_data(&Data::new(x, y)?, options)
    }

    /// Trains on any [`Data`].
    pub fn fit_data(&self, data: &Data, mut options: Fit) -> Result<History> {
        let (engine, compiled) = (self.engine(), self.require_compiled()?);
        let (data, held_out) = options.divide(data)?;
        let totals = Rc::new(Totals::new(engine, &compiled));
        let feed = Feed::new(&data, options.training, Some(options.shuffle))?;
        let validation = held_out.map(|data| {
            let inherited = options.training.batch_size.filter(|_| !data.is_batched());
            let batch_size = options.validation.batch_size.or(inherited);
            (data, Batching { batch_size, ..options.validation })
        });
        let mut training = Pass::new(self, feed, |x, y| self.train_step(x, y, &totals).map(|()| vec![]))?;
        let validation = validation.map(|(data, batching)| Evaluation::new(self, &data, batching));
        let mut validation = validation.transpose().map_err(|error| error.within("validation"))?;
        let validation_bytes = validation.as_ref().map_or(0, |validation| validation.pass.workspace_bytes());
        let mut arena = Arena::new(engine, training.workspace_bytes().max(validation_bytes))?;

        let (epochs, steps, mut history) =
            (options.epochs.unwrap_or(1), training.feed.steps, History::default());
        let (model, extra, epoch) = (self.clone(), Logs::default(), options.initial_epoch);
        let mut progress = Progress {
            model,
            epoch,
            epochs,
            step: 0,
            steps,
            compiled: compiled.clone(),
            totals: totals.clone(),
            extra,
        };
        compiled.stopping.set(false);
        options.notify(Event::TrainBegin, &mut progress)?;
        for epoch in (options.initial_epoch..epochs).take_while(|_| !compiled.stopping.get()) {
            (progress.epoch, progress.step, progress.extra) = (epoch, 0, Logs::default());
            totals.reset()?;
            options.notify(Event::EpochBegin, &mut progress)?;
            for step in (0..steps).take_while(|&step| step == 0 || !compiled.stopping.get()) {
                progress.step = step;
                options.notify(Event::BatchBegin, &mut progress)?;
                let (samples, _) = training.run(&mut arena)?;
                totals.samples.update(|so_far| so_far + samples);
                options.notify(Event::BatchEnd, &mut progress)?;
            }
            check_finite(&totals.averages()?, epoch)?;
            if let Some(validation) = &mut validation {
                let logs = validation.run(&mut arena).map_err(|error| error.within("validation"))?;
                logs.iter().for_each(|(name, value)| progress.log(&format!("val_{name}"), value));
            }
            options.notify(Event::EpochEnd, &mut progress)?;
            history.push(&progress.logs()?);
        }
        options.notify(Event::TrainEnd, &mut progress)?;
        Ok(history)
    }

    /// Forward, loss, backward, update and metrics, written once as tensor operations.
    fn train_step(&self, x: &Tensor, y: &Tensor, totals: &Totals) -> Result<()> {
        let (compiled, weights) = (&totals.compiled, self.trainable_weights());
        let (_, gradients) = self.engine().partial_gradients(&weights, || {
            let outputs = self.forward(x, true)?;
            let losses = compiled.loss.values(y, &outputs)?;
            totals.add(y, &outputs, losses.clone())?;
            losses.mean()
        })?;
        ensure!(gradients.iter().any(Option::is_some), Argument, "the model has no trainable weight that the loss depends on";
            "add a layer with weights, or set trainable on a frozen one");
        let known = weights
            .iter()
            .zip(&gradients)
            .filter_map(|(weight, gradient)| Some((weight, gradient.as_ref()?)));
        compiled.optimizer.update(known)
    }
}

fn check_finite(logs: &Logs, epoch: usize) -> Result<()> {
    let loss = logs.get("loss").unwrap_or(0.0);
    ensure!(loss.is_finite(), Diverged, "the loss became {loss} in epoch {}", epoch + 1;
        "check the data for NaN and infinity, scale the inputs, or lower the learning rate");
    Ok(())
}
