//! Telling whether a logged number has improved.

use alloc::{format, string::String, vec::Vec};

use super::Progress;
use crate::{Error, Result, config::nearest, train::logs::names_a_loss};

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

/// The best value of one logged number so far, for a callback that acts on improvement.
#[derive(Clone, Debug)]
pub struct Best {
    name: String,
    mode: Direction,
    min_delta: f64,
    /// The best value so far, or NaN before the first.
    pub value: f64,
    /// The callback's name, while it is unknown whether another callback will log the number.
    unconfirmed_owner: Option<String>,
}

impl Best {
    /// Tracks the number logged as `name`. Only a change of more than `min_delta` is an
    /// improvement.
    pub fn new(name: &str, mode: Direction, min_delta: f64) -> Self {
        Self {
            name: name.into(),
            mode,
            min_delta,
            value: f64::NAN,
            unconfirmed_owner: None,
        }
    }

    /// Call this as training begins. It checks that the fit logs the number, and resolves
    /// [`Direction::Auto`]. Errors name the callback `owner`.
    pub fn begin(&mut self, owner: &str, progress: &Progress) -> Result<()> {
        let name = &*self.name;
        let prefixes: &[&str] = if progress.validates {
            &["", "val_"]
        } else {
            &[""]
        };
        let entries = progress.tracker.directions();
        let mut logged = Vec::new();
        for prefix in prefixes {
            logged.extend(
                entries.iter().map(|(entry, higher_is_better)| {
                    (format!("{prefix}{entry}"), *higher_is_better)
                }),
            );
        }
        let higher_is_better = match logged.iter().find(|(entry, _)| entry == name) {
            Some(&(_, higher_is_better)) => higher_is_better,
            None if progress.has_added_logs => {
                self.unconfirmed_owner = Some(owner.into());
                None
            }
            None => {
                return Err(self.not_logged(
                    owner,
                    progress,
                    logged.iter().map(|(name, _)| &**name).collect(),
                ));
            }
        };
        if self.mode == Direction::Auto {
            self.mode = match higher_is_better {
                Some(true) => Direction::Max,
                Some(false) => Direction::Min,
                None if names_a_loss(name) => Direction::Min,
                None if name.ends_with("accuracy") => Direction::Max,
                None => {
                    let names: Vec<_> = logged.iter().map(|(name, _)| &**name).collect();
                    if self.unconfirmed_owner.is_some()
                        && nearest(name, names.iter().copied()).is_some()
                    {
                        return Err(self.not_logged(owner, progress, names));
                    }
                    bail!(
                        Argument,
                        "{owner} cannot tell which way {name:?} improves";
                        "give it mode \"min\" or \"max\""
                    )
                }
            };
        }
        Ok(())
    }

    fn not_logged(&self, owner: &str, progress: &Progress, names: Vec<&str>) -> Error {
        let name = &*self.name;
        let advice = if name.starts_with("val_") && !progress.validates {
            "give fit validation_data or a validation_split".into()
        } else if let Some(near) = nearest(name, names.iter().copied()) {
            format!("did you mean {near:?}?")
        } else {
            "add that metric in compile, or log it from a callback that comes before this one"
                .into()
        };
        error!(
            Argument,
            "{owner} monitors {name:?}, but this fit logs only {}",
            names.join(", ");
            "{advice}"
        )
    }

    /// Whether `value` is an improvement on `other`.
    pub fn beats(&self, value: f64, other: f64) -> bool {
        let sign = if self.mode == Direction::Max {
            1.0
        } else {
            -1.0
        };
        !value.is_nan() && (other.is_nan() || sign * value - self.min_delta > sign * other)
    }

    /// Replays the history of a resumed fit. Returns the best value as of each of its epochs.
    pub fn catch_up(&mut self, progress: &Progress) -> Vec<f64> {
        let mut curve = Vec::new();
        for &value in progress.history.get(&self.name).unwrap_or_default() {
            if self.beats(value, self.value) {
                self.value = value;
            }
            curve.push(self.value);
        }
        curve
    }

    /// Whether the number is due in this epoch, which `validation_freq` may leave out.
    pub fn is_due(&self, progress: &Progress) -> bool {
        !(progress.skips_validation && self.name.starts_with("val_"))
    }

    /// Whether the number in the current logs is a new best. If so, it is stored.
    pub fn improves(&mut self, progress: &Progress) -> Result<bool> {
        if !self.is_due(progress) {
            return Ok(false);
        }
        let logs = progress.logs()?;
        if let Some(owner) = self.unconfirmed_owner.take()
            && logs.get(&self.name).is_none()
        {
            return Err(self.not_logged(
                &owner,
                progress,
                logs.iter().map(|(name, _)| name).collect(),
            ));
        }
        if let Some(value) = logs.get(&self.name)
            && self.beats(value, self.value)
        {
            self.value = value;
            return Ok(true);
        }
        Ok(false)
    }
}
