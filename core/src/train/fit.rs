//! The training loop.

use alloc::{boxed::Box, format, rc::Rc, string::String, vec::Vec};
use core::fmt;

use super::{
    Backup, Batch, Batching, Callback, Data, Event, History, Logs, Monitor, Progress,
    backup::{Course, Keeper},
    callback::Lambda,
    checks::{self, Divergence},
    footprint::{Call, sum},
    pass::{Arena, Pass},
    score::Evaluation,
    step::Steps,
};
use crate::{Result, Tensor, nn::Model};

/// The options of [`Model::fit`].
#[derive(Default)]
#[must_use]
pub struct Fit<'a> {
    epochs: Option<usize>,
    initial_epoch: usize,
    pub(super) training: Batching,
    pub(super) shuffle: Option<bool>,
    pub(super) validation_split: f64,
    pub(super) validation_data: Option<Data>,
    pub(super) validation: Batching,
    pub(super) class_weight: Vec<(usize, f64)>,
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

    /// What its callbacks will hold.
    pub(super) fn reserved_bytes(&self, model: &Model) -> usize {
        sum(self.callbacks.iter().map(|callback| callback.reserved_bytes(model)))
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
    divergence: Rc<Divergence>,
    progress: Progress,
    course: Course,
    keeper: Option<Keeper<'b>>,
}

impl Loop<'_, '_> {
    fn run(mut self) -> Result<History> {
        let Self { options, training, arena, progress, course, keeper, .. } = &mut self;
        progress.compiled.stopping.set(false);
        let found = keeper.as_mut().map_or(Ok(None), |keeper| {
            keeper.find(course, progress, training, arena, &mut options.callbacks)
        })?;
        training.meet("the start of a fit", [course.epoch, course.step, progress.epochs])?;
        progress.epoch = course.epoch;
        progress.pass_on(arena);
        options.notify(Event::TrainBegin, progress)?;
        found.map_or(Ok(()), |found| found.restore(course, progress))?;
        // An epoch that has begun is always ended, as is a batch.
        while self.course.step > 0 || (self.course.epoch < self.progress.epochs && !self.is_stopping()?) {
            self.epoch()?;
        }
        // Before `TrainEnd`, which may put the best weights back: a longer fit goes on from the last ones.
        if let Some(keeper) = &mut self.keeper
            && keeper.backup.is_due_at_end(&self.progress)
        {
            keeper.write(&self.course, &self.progress, &self.training, &self.options.callbacks)?;
        }
        self.notify(Event::TrainEnd)?;
        // What one rank's callbacks wrote, the others may now read.
        self.training.meet("the end of a fit", [self.course.epoch, 0, 0]).map(|()| self.progress.history)
    }

    fn epoch(&mut self) -> Result<()> {
        self.divergence.reset(self.course.step)?;
        if self.course.step == 0 {
            let progress = &mut self.progress;
            (progress.epoch, progress.step, progress.extra) = (self.course.epoch, 0, Logs::default());
            progress.totals.reset()?;
            self.notify(Event::EpochBegin)?;
        }
        while self.course.step == 0 || (self.course.step < self.progress.steps && !self.is_stopping()?) {
            self.step()?;
        }
        self.divergence.check(&self.progress)?;
        if let Some(validation) = &mut self.validation {
            let logs = validation.run(&mut self.arena).map_err(|error| error.within("validation"))?;
            logs.iter().for_each(|(name, value)| self.progress.log(&format!("val_{name}"), value));
        }
        self.notify(Event::EpochEnd)?;
        let logs = self.progress.logs()?;
        self.progress.history.push(&logs);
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
        self.progress.pass_on(&mut self.arena);
        self.course.step += 1;
        self.progress.totals.count_batch(self.course.step)?;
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

    /// A callback on any rank stops them all.
    fn is_stopping(&self) -> Result<bool> {
        let (stopping, place) =
            (&self.progress.compiled.stopping, [self.course.epoch as u64, self.course.step as u64]);
        stopping.set(self.progress.model.engine().meet_ranks("a step of a fit", &place, stopping.get())?);
        Ok(stopping.get())
    }
}

impl Progress {
    /// Warns that the fit recomputes, unless an earlier fit of this compiled model has.
    fn pass_on(&mut self, arena: &mut Arena) {
        let notice = arena.notice.take().filter(|_| !self.compiled.has_recomputed.replace(true));
        self.pending.extend(notice.map(|notice| (Event::Warning, notice)));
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
        let mut steps = Steps::new(self, data, &options)?;
        let compiled = steps.totals.compiled.clone();
        checks::rows(self, &steps.data)?;
        let mut warnings = Vec::from_iter(checks::lone_sample(self, &steps.training.feed));
        match &steps.held_out {
            // A split's rows were checked with the training rows, which lie in the same tensors.
            Some(held_out) if options.validation_split > 0.0 => {
                warnings.extend(checks::unseen_classes(&compiled, held_out)?)
            }
            Some(held_out) => checks::rows(self, held_out).map_err(|error| error.within("validation"))?,
            None => {}
        }
        let keeper = options
            .backup
            .take()
            .map(|backup| Keeper::new(backup, &steps.data, &steps.training))
            .transpose()?;
        let reserved = options.reserved_bytes(self);
        let arena = Arena::new(Call { model: self, passes: steps.passes(), reserved, arena: 0 })?;

        let Steps { training, validation, totals, divergence, .. } = steps;
        let progress = Progress {
            model: self.clone(),
            epoch: options.initial_epoch,
            epochs: options.epochs.unwrap_or(1),
            step: 0,
            steps: training.feed.steps,
            message: String::new(),
            pending: warnings.into_iter().map(|warning| (Event::Warning, warning)).collect(),
            validates: validation.is_some(),
            compiled,
            totals,
            extra: Logs::default(),
            history: History::default(),
        };
        let course = Course { epoch: options.initial_epoch, ..Course::default() };
        Loop { options, training, validation, arena, divergence, progress, course, keeper }.run()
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
}
