//! The training loop.

mod backup;
mod divergence;
mod footprint;
mod options;
mod prepared;
mod warnings;

use alloc::{boxed::Box, format, rc::Rc, string::String, vec::Vec};

pub use backup::Backup;
use backup::{FitPosition, Resumable};
use divergence::DivergenceCheck;
pub(crate) use footprint::plan;
pub use options::Fit;
use prepared::{KeptTraining, PreparedFit};
use warnings::{batch_of_one, shuffled_states, unseen_classes};

use super::{
    callbacks::{Event, Progress},
    data::{Batch, Data, Purpose, UNKNOWN_STEPS, padding::bucketed},
    inference::Evaluation,
    logs::{History, Logs},
    runner::{Arena, MemoryBudget, Runner, Trainer, checks},
};
use crate::{Result, Tensor, ext::EngineExt, nn::Model, parallel};

/// A fit that has been planned and has its memory.
struct FitLoop<'a, 'b> {
    options: Fit<'b>,
    training: Runner<'a>,
    validation: Option<Evaluation<'a>>,
    arena: Arena,
    divergence: Rc<DivergenceCheck>,
    progress: Progress,
    position: FitPosition,
    writer: Option<Box<dyn Resumable + 'b>>,
}

impl FitLoop<'_, '_> {
    fn run(mut self) -> Result<History> {
        let Self {
            options,
            training,
            arena,
            progress,
            position,
            writer,
            ..
        } = &mut self;
        progress.compiled.stopping.set(false);

        if let Some(writer) = writer {
            writer.resume(position, progress, training, arena, &mut options.callbacks)?;
        }
        training.barrier(
            "the start of a fit",
            [position.epoch, position.step, progress.epochs],
        )?;
        progress.epoch = position.epoch;
        progress.queue_recompute_warning(arena);
        options.notify(Event::TrainBegin, progress)?;
        if let Some(writer) = writer {
            writer.restore(position, progress)?;
        }
        // An epoch that was resumed part-way is always finished, even if the fit is stopping.
        while self.position.step > 0
            || (self.position.epoch < self.progress.epochs && !self.is_stopping()?)
        {
            self.epoch()?;
        }
        // `TrainEnd` may restore the best weights. The backup comes first, so that a fit that is
        // given more epochs later resumes from the last weights.
        if let Some(writer) = &mut self.writer
            && writer.backup().is_due_at_end(&self.progress)
        {
            writer.write(
                &self.position,
                &self.progress,
                &self.training,
                &self.options.callbacks,
            )?;
        }
        if !self.options.keeps_plans {
            for optimizer in &*self.progress.compiled.optimizers.borrow() {
                optimizer.finalize_variable_values()?;
            }
        }
        self.notify(Event::TrainEnd)?;
        // After this barrier, every rank can read the files that any rank's callbacks wrote.
        self.training
            .barrier("the end of a fit", [self.position.epoch, 0, 0])?;
        if self.options.keeps_plans
            && let Some(plans) = self.training.into_kept()?
        {
            self.progress.tracker.release()?;
            self.divergence.release()?;
            self.progress.model.keep(KeptTraining {
                plans,
                tracker: self.progress.tracker,
                divergence: self.divergence,
                class_weight: self.options.class_weight,
            });
        }
        Ok(self.progress.history)
    }

    fn epoch(&mut self) -> Result<()> {
        self.divergence.reset(self.position.step)?;
        if self.position.step == 0 {
            let progress = &mut self.progress;
            progress.epoch = self.position.epoch;
            progress.step = 0;
            progress.extra = Logs::default();
            progress.tracker.reset()?;
            self.notify(Event::EpochBegin)?;
        }
        while self.position.step == 0
            || (self.position.step < self.training.feed.steps
                && !self.is_stopping()?
                && self.training.feed.has_next()?)
        {
            self.step()?;
        }
        if self.training.feed.steps == UNKNOWN_STEPS {
            self.progress.steps = self.position.step;
        }
        self.divergence.check(&self.progress)?;
        self.progress.skips_validation = !self.options.validates_after(self.position.epoch);
        if let Some(validation) = &mut self.validation
            && !self.progress.skips_validation
        {
            if !self.progress.compiled.step_metrics.borrow().is_empty() {
                // A user's step validates with the same metrics that it trains with.
                self.progress.extra = self.progress.logs()?;
            }
            let logs = validation
                .run(&mut self.arena)
                .map_err(|error| error.within("validation"))?;
            for (name, value) in logs.iter() {
                self.progress.log(&format!("val_{name}"), value);
            }
        }
        self.notify(Event::EpochEnd)?;
        let logs = self.progress.logs()?;
        self.progress.history.push(&logs);
        self.position.epoch += 1;
        self.position.step = 0;
        self.back_up(Event::EpochEnd)
    }

    fn step(&mut self) -> Result<()> {
        self.progress.step = self.position.step;
        self.notify(Event::BatchBegin)?;
        let seed = self.progress.model.engine().seed();
        self.training.run(&mut self.arena)?;
        if self.training.feed.position() == 1 {
            // This step began a new pass through the data, and so drew its shuffle.
            self.position.shuffle_seed = seed;
        }
        self.progress.queue_recompute_warning(&mut self.arena);
        self.position.step += 1;
        self.progress.tracker.count_batch(self.position.step)?;
        if self
            .position
            .step
            .is_multiple_of(DivergenceCheck::CHECK_EVERY)
        {
            self.divergence.check(&self.progress)?;
        }
        self.notify(Event::BatchEnd)?;
        self.back_up(Event::BatchEnd)
    }

    fn back_up(&mut self, event: Event) -> Result<()> {
        let Some(writer) = &mut self.writer else {
            return Ok(());
        };
        if !writer.backup().is_due(event, &self.progress) {
            return Ok(());
        }
        // Weights that have turned to NaN must not replace a good backup.
        self.divergence.check(&self.progress)?;
        writer.write(
            &self.position,
            &self.progress,
            &self.training,
            &self.options.callbacks,
        )
    }

    fn notify(&mut self, event: Event) -> Result<()> {
        self.options.notify(event, &mut self.progress)
    }

    /// Whether a callback has asked to stop. Under data parallelism, one on any rank stops them
    /// all.
    fn is_stopping(&self) -> Result<bool> {
        let stopping = &self.progress.compiled.stopping;
        let position = [self.position.epoch as u64, self.position.step as u64];
        let engine = self.progress.model.engine();
        stopping.set(parallel::barrier(
            engine,
            "a step of a fit",
            &position,
            stopping.get(),
        )?);
        Ok(stopping.get())
    }
}

impl Progress {
    /// Warns that the fit recomputes activations, once for each compiled model.
    fn queue_recompute_warning(&mut self, arena: &mut Arena) {
        if let Some(notice) = arena.notice.take()
            && !self.compiled.has_warned_of_recompute.replace(true)
        {
            self.pending.push((Event::Warning, notice));
        }
    }
}

pub(crate) fn fit(trainer: &dyn Trainer, data: &Data, mut options: Fit) -> Result<History> {
    let model = trainer.model();
    let mut prepared = PreparedFit::new(trainer, data, &options)?;
    let compiled = prepared.tracker.compiled.clone();
    let shown = model.for_callbacks();
    if model.is_step() {
        model.lend_stop_flag(&compiled.stopping);
    }
    checks::rows(model, &prepared.data)?;
    let mut warnings = Vec::from_iter(batch_of_one(model, &prepared.training.feed));
    warnings.extend(shuffled_states(model, &prepared.training.feed));
    match &prepared.held_out {
        _ if model.is_step() => {}
        // A split's rows were checked with the training rows, which lie in the same tensors.
        Some(held_out) if options.validation_split > 0.0 => {
            warnings.extend(unseen_classes(&compiled, held_out)?)
        }
        Some(held_out) => {
            checks::rows(model, held_out).map_err(|error| error.within("validation"))?
        }
        None => {}
    }
    let mut writer = options.backup.take();
    if let Some(writer) = &mut writer {
        writer.note_data(&prepared.data, &prepared.training)?;
    }
    let reserved = options.reserved_bytes(&shown);
    let arena = Arena::new(MemoryBudget {
        model,
        runners: prepared.runners(),
        reserved,
        arena: 0,
    })?;

    let PreparedFit {
        training,
        validation,
        tracker,
        divergence,
        ..
    } = prepared;
    let progress = Progress {
        model: shown,
        epoch: options.initial_epoch,
        epochs: options.epochs.unwrap_or(1),
        step: 0,
        steps: match training.feed.steps {
            UNKNOWN_STEPS => 0,
            steps => steps,
        },
        message: String::new(),
        pending: warnings
            .into_iter()
            .map(|warning| (Event::Warning, warning))
            .collect(),
        validates: validation.is_some(),
        skips_validation: false,
        has_added_logs: options
            .callbacks
            .iter()
            .any(|callback| callback.adds_logs()),
        compiled,
        tracker,
        extra: Logs::default(),
        history: History::default(),
    };
    let position = FitPosition {
        epoch: options.initial_epoch,
        ..FitPosition::default()
    };
    FitLoop {
        options,
        training,
        validation,
        arena,
        divergence,
        progress,
        position,
        writer,
    }
    .run()
}

impl Model {
    /// Trains on the rows of `x` and `y`. All that the call allocates, but for the weights and the
    /// optimizer's state, is freed when it returns.
    pub fn fit(&self, x: &Tensor, y: &Tensor, options: Fit) -> Result<History> {
        self.fit_data(&Data::new(x, y)?, options)
    }

    /// Trains on any [`Data`].
    pub fn fit_data(&self, data: &Data, options: Fit) -> Result<History> {
        fit(self, data, options)
    }

    /// One step on one batch. Returns the loss and the metrics from before the step.
    ///
    /// The model keeps the plans for the last few shapes of batch.
    pub fn train_on_batch(&self, mut batch: Batch, class_weight: &[(usize, f64)]) -> Result<Logs> {
        let mut options = Fit::epochs(1)
            .batch_size(batch.count()?)
            .shuffle(false)
            .class_weight(class_weight.iter().copied());
        options.keeps_plans = true;
        if self.padding_mask().is_some() {
            let purpose = Purpose::Training { shuffle: None };
            batch = bucketed(self, batch.ordered_for(self)?, purpose)?;
        }
        let history = self.fit_data(&Data::rows(batch)?, options)?;
        let mut logs = Logs::default();
        for (name, values) in history.iter() {
            logs.set(name, values[0]);
        }
        Ok(logs)
    }
}
