//! Telling whether a logged number has improved.

use alloc::{format, string::String, vec::Vec};

use super::Progress;
use crate::{Result, config::nearest};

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
        let mut logged = Vec::new();
        for prefix in prefixes {
            for (entry, metric) in &progress.compiled.entries {
                logged.push((format!("{prefix}{entry}"), metric));
            }
        }
        let Some((_, metric)) = logged.iter().find(|(entry, _)| entry == name) else {
            let names: Vec<_> = logged.iter().map(|(name, _)| &**name).collect();
            let advice = if name.starts_with("val_") && !progress.validates {
                "give fit validation_data or a validation_split".into()
            } else if let Some(near) = nearest(name, names.iter().copied()) {
                format!("did you mean {near:?}?")
            } else {
                "add that metric in compile".into()
            };
            bail!(
                Argument,
                "{owner} monitors {name:?}, but this fit logs only {}",
                names.join(", ");
                "{advice}"
            );
        };
        if self.mode == Direction::Auto {
            // An entry with no metric is a loss.
            let higher_is_better = metric
                .as_ref()
                .map_or(Some(false), |metric| metric.higher_is_better());
            self.mode = match higher_is_better {
                Some(true) => Direction::Max,
                Some(false) => Direction::Min,
                None => {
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

    /// Whether the number in the current logs is a new best. If so, it is stored.
    pub fn improves(&mut self, progress: &Progress) -> Result<bool> {
        if let Some(value) = progress.logs()?.get(&self.name)
            && self.beats(value, self.value)
        {
            self.value = value;
            return Ok(true);
        }
        Ok(false)
    }
}
