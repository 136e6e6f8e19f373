//! Callbacks that act when a logged number stops improving. Each is a description, and every fit
//! starts it with fresh state.

use alloc::{boxed::Box, format, string::String, vec::Vec};

use super::{Callback, Event, Progress};
use crate::{
    Result, Tensor,
    config::{Described, nearest},
};

family! {
    /// [`EarlyStopping`] or [`ReduceLROnPlateau`].
    Monitor "callback": Start = [EarlyStopping, ReduceLROnPlateau]
}

pub(super) trait Start: Described {
    fn start(&self) -> Box<dyn Callback>;
}

impl Monitor {
    /// The callback for one fit.
    pub fn start(&self) -> Box<dyn Callback> {
        self.0.start()
    }
}

choices! {
    /// Which way a monitored number improves.
    Direction "mode" {
        /// Whichever is usual for that loss or metric.
        Auto "auto",
        /// Downwards.
        Min "min",
        /// Upwards.
        Max "max",
    }
}

/// The best value of one logged number so far. Scores are signed so that higher is better.
struct Record {
    name: String,
    sign: f64,
    min_delta: f64,
    best: Option<f64>,
}

impl Record {
    fn new(
        owner: &dyn Described,
        name: &str,
        mode: Direction,
        min_delta: f64,
        progress: &Progress,
    ) -> Result<Self> {
        owner.check()?;
        let (owner, prefixes) = (owner.class().name, &["", "val_"][..1 + usize::from(progress.validates)]);
        let entries = prefixes.iter().flat_map(|prefix| {
            progress.compiled.entries.iter().map(move |(name, metric)| (format!("{prefix}{name}"), metric))
        });
        let known: Vec<_> = entries.collect();
        let Some((_, metric)) = known.iter().find(|(known, _)| known == name) else {
            let names: Vec<_> = known.iter().map(|(name, _)| &**name).collect();
            let advice = match nearest(name, names.iter().copied()) {
                _ if name.starts_with("val_") && !progress.validates => {
                    "give fit validation_data or a validation_split".into()
                }
                Some(near) => format!("did you mean {near:?}?"),
                None => "add that metric in compile".into(),
            };
            bail!(Argument, "{owner} monitors {name:?}, but this fit logs only {}", names.join(", "); "{advice}");
        };
        let rises = if mode == Direction::Auto {
            metric.as_ref().map_or(Some(false), |metric| metric.higher_is_better())
        } else {
            Some(mode == Direction::Max)
        };
        let Some(rises) = rises else {
            bail!(Argument, "{owner} cannot tell which way {name:?} improves"; "give it mode \"min\" or \"max\"")
        };
        Ok(Self { name: name.into(), sign: if rises { 1.0 } else { -1.0 }, min_delta, best: None })
    }

    fn beats(&self, score: f64, other: Option<f64>) -> bool {
        other.is_none_or(|other| score - self.min_delta > other)
    }

    /// This epoch's score, if it is a new best.
    fn improves(&mut self, progress: &Progress) -> Result<Option<f64>> {
        let score = progress
            .logs()?
            .get(&self.name)
            .map(|value| value * self.sign)
            .filter(|&score| !score.is_nan() && self.beats(score, self.best));
        self.best = score.or(self.best);
        Ok(score)
    }
}

fn say(progress: &mut Progress, verbose: usize, text: impl FnOnce() -> String) {
    progress.pending.extend((verbose > 0).then(|| (Event::Notice, text())));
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

struct Stopping {
    options: EarlyStopping,
    record: Option<Record>,
    waited: usize,
    best: Option<(usize, Vec<Tensor>)>,
}

impl Start for EarlyStopping {
    fn start(&self) -> Box<dyn Callback> {
        Box::new(Stopping { options: self.clone(), record: None, waited: 0, best: None })
    }
}

impl Callback for Stopping {
    fn on(&mut self, event: Event, progress: &mut Progress) -> Result<()> {
        let (options, epoch) = (&self.options, progress.epoch);
        match (event, &mut self.record) {
            (Event::TrainBegin, _) => {
                self.record =
                    Some(Record::new(options, &options.monitor, options.mode, options.min_delta, progress)?)
            }
            (Event::EpochEnd, Some(record)) if epoch >= options.start_from_epoch => {
                self.waited += 1;
                if let Some(score) = record.improves(progress)? {
                    // The old copy goes first, so that there is never more than one.
                    self.best = None;
                    self.best = options
                        .restore_best_weights
                        .then(|| progress.model.get_weights())
                        .transpose()?
                        .map(|weights| (epoch, weights));
                    if record.beats(score, options.baseline.map(|baseline| baseline * record.sign)) {
                        self.waited = 0;
                    }
                } else if self.waited >= options.patience && epoch > 0 {
                    progress.stop();
                    say(progress, options.verbose, || format!("Epoch {}: early stopping", epoch + 1));
                }
            }
            (Event::TrainEnd, _) => {
                if let Some((epoch, weights)) = self.best.take() {
                    progress.model.set_weights(&weights)?;
                    say(progress, options.verbose, || {
                        format!("Restored the weights of the best epoch, {}", epoch + 1)
                    });
                }
            }
            _ => {}
        }
        Ok(())
    }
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

struct Reducing {
    options: ReduceLROnPlateau,
    record: Option<Record>,
    waited: usize,
    cooling: usize,
}

impl Start for ReduceLROnPlateau {
    fn start(&self) -> Box<dyn Callback> {
        Box::new(Reducing { options: self.clone(), record: None, waited: 0, cooling: 0 })
    }
}

impl Callback for Reducing {
    fn on(&mut self, event: Event, progress: &mut Progress) -> Result<()> {
        let (options, optimizer, epoch) =
            (&self.options, progress.compiled.optimizer.clone(), progress.epoch);
        match (event, &mut self.record) {
            (Event::TrainBegin, _) => {
                // Setting the rate to itself fails now, rather than hours in, if it follows a schedule.
                optimizer.set_learning_rate(optimizer.learning_rate()?)?;
                self.record =
                    Some(Record::new(options, &options.monitor, options.mode, options.min_delta, progress)?);
            }
            (Event::EpochEnd, Some(record)) => {
                let rate = optimizer.learning_rate()?;
                progress.log("learning_rate", rate);
                self.cooling = self.cooling.saturating_sub(1);
                self.waited = if record.improves(progress)?.is_some() || self.cooling > 0 {
                    0
                } else {
                    self.waited + 1
                };
                if self.waited >= options.patience.max(1) && rate > f64::from(options.min_lr as f32) {
                    let lower = (rate * options.factor).max(options.min_lr);
                    optimizer.set_learning_rate(lower)?;
                    (self.cooling, self.waited) = (options.cooldown, 0);
                    say(progress, options.verbose, || {
                        format!("Epoch {}: the learning rate is now {}", epoch + 1, lower as f32)
                    });
                }
            }
            _ => {}
        }
        Ok(())
    }
}
