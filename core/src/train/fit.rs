//! The training loop.

use alloc::{boxed::Box, format, rc::Rc, string::String, vec, vec::Vec};
use core::fmt;

use super::{
    Backup, Batch, Batching, Callback, Data, Event, History, Logs, Monitor, Progress,
    backup::{Course, Keeper},
    callback::Lambda,
    checks::{self, Divergence},
    compile::Totals,
    feed::{Feed, Purpose},
    pass::{Arena, Pass},
    score::Evaluation,
};
use crate::{
    DType, Result, Tensor,
    config::{AT_LEAST_ZERO, BELOW_ONE, Value},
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
    class_weight: Vec<(usize, f64)>,
    callbacks: Vec<Box<dyn Callback + 'a>>,
    backup: Option<Box<dyn Backup + 'a>>,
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

    /// Weighs each sample's loss by its class. A class that is not listed weighs one.
    pub fn class_weight(self, weights: impl IntoIterator<Item = (usize, f64)>) -> Self {
        Self { class_weight: weights.into_iter().collect(), ..self }
    }

    /// Adds a callback such as [`EarlyStopping`](super::EarlyStopping), with fresh state.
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
        self.callback(Lambda(event, action))
    }

    /// Goes on from what `backup` holds, if anything, and keeps it up to date. However often it is
    /// interrupted, the fit then ends with the same bits: weights, optimizer, random numbers and history.
    pub fn backup(self, backup: impl Backup + 'a) -> Self {
        Self { backup: Some(Box::new(backup)), ..self }
    }

    fn notify(&mut self, event: Event, progress: &mut Progress) -> Result<()> {
        // A callback's own allocations move the origin, and the fit's must not be credited to it.
        let engine = progress.model.engine().clone();
        let origin = engine.origin();
        let mut tell = |event, progress: &mut Progress| {
            self.callbacks.iter_mut().try_for_each(|callback| callback.on(event, progress))
        };
        let result = tell(event, progress).and_then(|()| {
            core::mem::take(&mut progress.pending).into_iter().try_for_each(|(event, message)| {
                progress.message = message;
                tell(event, progress)
            })
        });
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

/// A fit that has been planned and has its memory.
struct Loop<'a, 'b> {
    options: Fit<'b>,
    training: Pass<'a>,
    validation: Option<Evaluation<'a>>,
    arena: Arena,
    divergence: &'a Divergence,
    progress: Progress,
    course: Course,
    keeper: Option<Keeper<'b>>,
}

impl Loop<'_, '_> {
    fn run(mut self) -> Result<History> {
        let Self { options, training, progress, course, keeper, .. } = &mut self;
        progress.compiled.stopping.set(false);
        let found = keeper
            .as_mut()
            .map_or(Ok(None), |keeper| keeper.find(course, progress, training, &mut options.callbacks))?;
        progress.epoch = course.epoch;
        options.notify(Event::TrainBegin, progress)?;
        found.map_or(Ok(()), |found| found.restore(course, progress))?;
        // An epoch that has begun is always ended, as is a batch.
        while self.course.step > 0 || (self.course.epoch < self.progress.epochs && !self.is_stopping()) {
            self.epoch()?;
        }
        self.notify(Event::TrainEnd).map(|()| self.course.history)
    }

    fn epoch(&mut self) -> Result<()> {
        self.divergence.reset(self.course.step)?;
        if self.course.step == 0 {
            let progress = &mut self.progress;
            (progress.epoch, progress.step, progress.extra) = (self.course.epoch, 0, Logs::default());
            progress.totals.reset()?;
            self.notify(Event::EpochBegin)?;
        }
        while self.course.step == 0 || (self.course.step < self.progress.steps && !self.is_stopping()) {
            self.step()?;
        }
        self.divergence.check(&self.progress)?;
        if let Some(validation) = &mut self.validation {
            let logs = validation.run(&mut self.arena).map_err(|error| error.within("validation"))?;
            logs.iter().for_each(|(name, value)| self.progress.log(&format!("val_{name}"), value));
        }
        self.notify(Event::EpochEnd)?;
        self.course.history.push(&self.progress.logs()?);
        (self.course.epoch, self.course.step) = (self.course.epoch + 1, 0);
        self.back_up(Event::EpochEnd)
    }

    fn step(&mut self) -> Result<()> {
        self.progress.step = self.course.step;
        self.notify(Event::BatchBegin)?;
        let seed = self.progress.model.engine().seed();
        self.training.run(&mut self.arena)?;
        if self.training.feed.position() == 1 {
            self.course.pass_seed = seed;
        }
        self.progress.totals.is_empty.set(false);
        self.course.step += 1;
        if self.course.step.is_multiple_of(Divergence::CHECK_EVERY) {
            self.divergence.check(&self.progress)?;
        }
        self.notify(Event::BatchEnd)?;
        self.back_up(Event::BatchEnd)
    }

    fn back_up(&mut self, event: Event) -> Result<()> {
        let Some(keeper) = &mut self.keeper else { return Ok(()) };
        if !keeper.backup.is_due(event, &self.progress) {
            return Ok(());
        }
        // Weights that have turned to NaN must not replace a good backup.
        self.divergence.check(&self.progress)?;
        keeper.write(&self.course, &self.progress, &self.training, &self.options.callbacks)
    }

    fn notify(&mut self, event: Event) -> Result<()> {
        self.options.notify(event, &mut self.progress)
    }

    fn is_stopping(&self) -> bool {
        self.progress.compiled.stopping.get()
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
        let (totals, divergence, class_weight) =
            (Rc::new(Totals::new(&compiled)), Divergence::new(engine), options.class_weight.clone());
        let feed = Feed::new(&data, options.training, Purpose::Training(options.shuffle))?;
        let training = Pass::new(self, feed, |batch| {
            divergence
                .watch(&self.train_step(&self.weigh_classes(batch, &class_weight)?, &totals)?)
                .map(|()| vec![])
        })?;
        checks::rows(self, &data)?;
        let mut warnings = Vec::from_iter(checks::lone_sample(self, &training.feed));
        let validation = held_out.map(|held_out| {
            let batch_size = options
                .validation
                .batch_size
                .or(options.training.batch_size.filter(|_| !held_out.is_batched()));
            let evaluation = Evaluation::new(self, &held_out, Batching { batch_size, ..options.validation })?;
            // A split's rows were checked with the training rows, which lie in the same tensors.
            match options.validation_split > 0.0 {
                true => warnings.extend(checks::unseen_classes(&compiled, &held_out)?),
                false => checks::rows(self, &held_out)?,
            }
            Ok::<_, crate::Error>(evaluation)
        });
        let validation = validation.transpose().map_err(|error| error.within("validation"))?;
        let keeper = options.backup.take().map(|backup| Keeper::new(backup, &data, &training)).transpose()?;
        let validation_bytes = validation.as_ref().map_or(0, |validation| validation.pass.workspace_bytes());
        let arena = Arena::new(engine, training.workspace_bytes().max(validation_bytes))?;

        let progress = Progress {
            model: self.clone(),
            epoch: options.initial_epoch,
            epochs: options.epochs.unwrap_or(1),
            step: 0,
            steps: training.feed.steps,
            message: String::new(),
            pending: warnings.into_iter().map(|warning| (Event::Warning, warning)).collect(),
            validates: validation.is_some(),
            compiled: compiled.clone(),
            totals: totals.clone(),
            extra: Logs::default(),
        };
        let course = Course { epoch: options.initial_epoch, ..Course::default() };
        Loop { options, training, validation, arena, divergence: &divergence, progress, course, keeper }.run()
    }

    /// One step on one batch. Returns the loss and the metrics from before the step.
    pub fn train_on_batch(&self, batch: Batch, class_weight: &[(usize, f64)]) -> Result<Logs> {
        let options = Fit::epochs(1)
            .batch_size(batch.count()?)
            .shuffle(false)
            .class_weight(class_weight.iter().copied());
        let mut logs = Logs::default();
        self.fit_data(&Data::rows(batch)?, options)?
            .iter()
            .for_each(|(name, values)| logs.set(name, values[0]));
        Ok(logs)
    }

    /// Forward, loss, backward, update and metrics, written once as tensor operations. Returns the loss.
    fn train_step(&self, batch: &Batch, totals: &Totals) -> Result<Tensor> {
        if totals
            .compiled
            .custom_losses()
            .any(|loss| loss.as_model().is_some_and(|loss| loss.inputs().is_empty()))
        {
            // A custom loss that had to wait for its targets may bring weights, so it is recorded first.
            let specs: Vec<_> = batch.tensors().map(Tensor::spec).collect();
            crate::Plan::record(self.engine(), &specs, |parts| {
                let (inputs, rest) = parts.split_at(batch.inputs.len());
                Totals::new(&totals.compiled)
                    .score(self, &Batch::new(inputs, &rest[..batch.targets.len()]), false)
                    .map(|_| vec![])
            })?;
        }
        let weights = self.trainable_weights();
        let (loss, gradients) =
            self.engine().partial_gradients(&weights, || totals.score(self, batch, true))?;
        ensure!(gradients.iter().any(Option::is_some), Argument, "the model has no trainable weight that the loss depends on";
            "add a layer with weights, or set trainable on a frozen one");
        let known = weights
            .iter()
            .zip(&gradients)
            .filter_map(|(weight, gradient)| Some((weight, gradient.as_ref()?)));
        totals.compiled.optimizer.update(known).map(|()| loss)
    }

    /// The batch with its classes' weights as its sample weights.
    fn weigh_classes(&self, mut batch: Batch, class_weight: &[(usize, f64)]) -> Result<Batch> {
        if class_weight.is_empty() {
            return Ok(batch);
        }
        let (Some(output), [y], []) = (self.output(), &batch.targets[..], &batch.weights[..]) else {
            bail!(
                Argument,
                "class_weight is for a model with one output, and cannot be combined with sample_weight"
            );
        };
        let (ids, classes) =
            (checks::class_ids(y, output.shape())?, super::loss::classes(output.shape()).max(2));
        let mut weights = self.engine().ones(ids.shape(), DType::F32)?;
        for &(class, weight) in class_weight {
            ensure!(
                class < classes,
                Argument,
                "class_weight has a class {class}, but the model's classes are 0 to {}",
                classes - 1
            );
            AT_LEAST_ZERO.check("fit", "class_weight", &Value::Float(weight))?;
            weights = ids.equal(class as f64)?.select(weight, weights)?;
        }
        batch.weights.push(weights);
        Ok(batch)
    }
}
