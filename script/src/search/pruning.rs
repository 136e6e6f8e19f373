//! `MedianStopping`: ends the fits of a trial that is doing worse than most did by the same epoch.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use nnscript_core::Result;
use nnscript_core::train::{Callback, CallbackState, Event, Progress};
use nnscript_nn::binding::Best;

use super::trial::{Curves, Ordered, Running};
use crate::runner::Run;

/// Fewer curves than this say too little about what is usual.
const FEWEST_CURVES: usize = 5;

/// For each fit and epoch, the median over the complete trials. A curve that has ended stays level.
#[derive(Default)]
pub(super) struct Medians {
    fits: Vec<FitMedians>,
}

#[derive(Default)]
struct FitMedians {
    epochs: Vec<RunningMedian>,
    /// Of each curve's last value, which is what it has at an epoch that no curve has reached yet.
    beyond: RunningMedian,
}

impl Medians {
    pub fn add(&mut self, curves: &Curves) {
        if self.fits.len() < curves.len() {
            self.fits.resize_with(curves.len(), FitMedians::default);
        }
        for (fit, curve) in self.fits.iter_mut().zip(curves) {
            let Some(&last) = curve.last() else { continue };
            while fit.epochs.len() < curve.len() {
                fit.epochs.push(fit.beyond.clone());
            }
            for (epoch, median) in fit.epochs.iter_mut().enumerate() {
                median.add(curve.get(epoch).copied().unwrap_or(last));
            }
            fit.beyond.add(last);
        }
    }

    pub fn curves(&self) -> Curves {
        self.fits
            .iter()
            .map(|fit| fit.epochs.iter().map(RunningMedian::value).collect())
            .collect()
    }
}

/// The finite values so far, split in the middle. The lower half has the odd one.
#[derive(Clone, Default)]
struct RunningMedian {
    lower: BinaryHeap<Ordered>,
    upper: BinaryHeap<Reverse<Ordered>>,
}

impl RunningMedian {
    fn add(&mut self, value: f64) {
        if !value.is_finite() {
            return;
        }
        // A value passes through the other half, so that it is the one nearest the middle that
        // changes sides.
        if self.lower.len() == self.upper.len() {
            self.upper.push(Reverse(Ordered(value)));
            self.lower
                .extend(self.upper.pop().map(|Reverse(least)| least));
        } else {
            self.lower.push(Ordered(value));
            self.upper.extend(self.lower.pop().map(Reverse));
        }
    }

    /// NaN while there are too few values.
    fn value(&self) -> f64 {
        let count = self.lower.len() + self.upper.len();
        match (self.lower.peek(), self.upper.peek()) {
            (Some(below), Some(Reverse(above))) if count >= FEWEST_CURVES => {
                if count.is_multiple_of(2) {
                    below.0.midpoint(above.0)
                } else {
                    below.0
                }
            }
            _ => f64::NAN,
        }
    }
}

#[derive(Clone)]
pub(crate) struct MedianStopping {
    pub best: Best,
    pub start_from_epoch: usize,
}

/// The callback for one fit.
pub(crate) struct Watching<'a> {
    options: MedianStopping,
    run: &'a Run,
}

impl MedianStopping {
    pub fn start<'a>(&self, run: &'a Run) -> Watching<'a> {
        Watching {
            options: self.clone(),
            run,
        }
    }
}

impl Callback for Watching<'_> {
    fn on(&mut self, event: Event, progress: &mut Progress) -> Result<()> {
        let MedianStopping {
            best,
            start_from_epoch,
        } = &mut self.options;
        let mut trial = self.run.trial.borrow_mut();
        match (event, &mut *trial) {
            (Event::TrainBegin, trial) => {
                best.begin("MedianStopping", progress)?;
                // A resumed fit's curve follows from its history, so no backup has to hold it.
                let curve = best.catch_up(progress);
                if let Some(trial) = trial {
                    trial.curves.push(curve);
                }
            }
            (
                Event::EpochEnd,
                Some(Running {
                    medians,
                    curves,
                    is_pruned,
                    ..
                }),
            ) => {
                best.improves(progress)?;
                let medians = medians.get(curves.len() - 1).map_or(&[][..], Vec::as_slice);
                let Some(curve) = curves.last_mut() else {
                    return Ok(());
                };
                let median = medians.get(curve.len()).or(medians.last());
                curve.push(best.value);
                let may_stop =
                    (*start_from_epoch..progress.epochs() - 1).contains(&progress.epoch());
                *is_pruned |=
                    may_stop && median.is_some_and(|&median| best.beats(median, best.value));
                if *is_pruned {
                    progress.stop();
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether the trial is pruned.
    fn state(&self) -> Option<CallbackState> {
        let is_pruned = self.run.trial.borrow().as_ref()?.is_pruned;
        Some(CallbackState::new(
            "MedianStopping".into(),
            [f64::from(is_pruned)],
        ))
    }

    fn restore(&mut self, state: CallbackState) -> Result<()> {
        if let (Some(trial), [is_pruned, ..]) =
            (&mut *self.run.trial.borrow_mut(), &state.numbers[..])
        {
            trial.is_pruned |= *is_pruned != 0.0;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::random::Random;
    use super::*;

    #[test]
    fn running_medians_are_those_of_sorting() {
        let mut random = Random::new(1, 0);
        let mut medians = Medians::default();
        let mut curves: Curves = Vec::new();
        for trial in 0..200 {
            let epochs = random.bits() % (2 + trial / 20);
            let value = |_| {
                if random.unit() < 0.1 {
                    f64::NAN
                } else {
                    (20.0 * random.unit()).floor()
                }
            };
            let curve: Vec<f64> = (0..epochs).map(value).collect();
            medians.add(&vec![curve.clone()]);
            curves.push(curve);

            let by_sorting = |epoch: usize| {
                let values = curves
                    .iter()
                    .filter_map(|curve| curve.get(epoch).or(curve.last()).copied());
                let mut values: Vec<f64> = values.filter(|value| value.is_finite()).collect();
                values.sort_by(f64::total_cmp);
                match values.len() {
                    count @ FEWEST_CURVES.. => (values[(count - 1) / 2] + values[count / 2]) / 2.0,
                    _ => f64::NAN,
                }
            };
            let longest = curves.iter().map(Vec::len).max().unwrap();
            let expected: Vec<f64> = (0..longest).map(by_sorting).collect();
            assert_eq!(
                format!("{:?}", medians.curves()),
                format!("{:?}", [expected])
            );
        }
    }
}
