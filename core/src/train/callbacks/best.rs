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
    /// NaN until there is one.
    pub value: f64,
}

impl Best {
    /// Of the number logged as `name`, which improves by more than `min_delta` or not at all.
    pub fn new(name: &str, mode: Direction, min_delta: f64) -> Self {
        Self { name: name.into(), mode, min_delta, value: f64::NAN }
    }

    /// As training begins: checks that the fit logs the number, and settles [`Direction::Auto`].
    /// Errors name the `owner`.
    pub fn begin(&mut self, owner: &str, progress: &Progress) -> Result<()> {
        let (name, prefixes) = (&*self.name, &["", "val_"][..1 + usize::from(progress.validates)]);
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
        if self.mode == Direction::Auto {
            let Some(rises) = metric.as_ref().map_or(Some(false), |metric| metric.higher_is_better()) else {
                bail!(Argument, "{owner} cannot tell which way {name:?} improves"; "give it mode \"min\" or \"max\"")
            };
            self.mode = if rises { Direction::Max } else { Direction::Min };
        }
        Ok(())
    }

    /// Whether `value` is an improvement on `other`.
    pub fn beats(&self, value: f64, other: f64) -> bool {
        let sign = if self.mode == Direction::Max { 1.0 } else { -1.0 };
        !value.is_nan() && (other.is_nan() || sign * value - self.min_delta > sign * other)
    }

    /// Takes in the epochs from before a fit was resumed, and gives the best value up to each.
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

    /// Whether the number in the logs is a new best, which it then becomes.
    pub fn improves(&mut self, progress: &Progress) -> Result<bool> {
        let better = progress.logs()?.get(&self.name).filter(|&value| self.beats(value, self.value));
        self.value = better.unwrap_or(self.value);
        Ok(better.is_some())
    }
}
