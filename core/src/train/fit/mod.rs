//! The training loop.

mod backup;
mod divergence;
mod footprint;
mod options;
mod step;
mod warnings;

use alloc::{format, rc::Rc, string::String, vec::Vec};

pub use backup::Backup;
use backup::{Course, Keeper};
use divergence::Divergence;
pub use options::Fit;
use step::Steps;
use warnings::{lone_sample, unseen_classes};

use super::{callbacks::{Event, Progress}, data::{Batch, Data}, inference::Evaluation, logs::{History, Logs}, runner::{Arena, Call, Pass, checks}};
use crate::{Result, Tensor, nn::Model};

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
        let mut warnings = Vec::from_iter(lone_sample(self, &steps.training.feed));
        match &steps.held_out {
            // A split's rows were checked with the training rows, which lie in the same tensors.
            Some(held_out) if options.validation_split > 0.0 => {
                warnings.extend(unseen_classes(&compiled, held_out)?)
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
