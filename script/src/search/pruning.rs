//! `MedianStopping`: ends the fits of a trial that is doing worse than most did by the same epoch.

use nnscript_core::Result;
use nnscript_core::train::{Callback, CallbackState, Event, Progress};
use nnscript_core::unstable::Best;

use super::trial::{Curves, Running, Trial};
use crate::runner::Run;

/// Fewer curves than this say too little about what is usual.
const FEWEST_CURVES: usize = 5;

/// For each fit and epoch, the median over the trials that were not stopped. A curve that has ended stays level.
pub(super) fn medians(trials: &[&Trial]) -> Curves {
    let of_fit = |fit: usize| {
        let complete = trials.iter().filter(|trial| !trial.is_pruned);
        let curves: Vec<_> = complete.filter_map(|trial| trial.curves.get(fit)).collect();
        let median = |epoch: usize| {
            let values = curves.iter().filter_map(|curve| curve.get(epoch).or(curve.last()).copied());
            let mut values: Vec<f64> = values.filter(|value| value.is_finite()).collect();
            values.sort_by(f64::total_cmp);
            match values.len() {
                count @ FEWEST_CURVES.. => values[(count - 1) / 2].midpoint(values[count / 2]),
                _ => f64::NAN,
            }
        };
        Some((0..curves.iter().map(|curve| curve.len()).max()?).map(median).collect())
    };
    (0..).map_while(of_fit).collect()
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
        Watching { options: self.clone(), run }
    }
}

impl Callback for Watching<'_> {
    fn on(&mut self, event: Event, progress: &mut Progress) -> Result<()> {
        let (MedianStopping { best, start_from_epoch }, mut trial) =
            (&mut self.options, self.run.trial.borrow_mut());
        match (event, &mut *trial) {
            (Event::TrainBegin, trial) => {
                best.begin("MedianStopping", progress)?;
                // A resumed fit's curve follows from its history, so no backup has to hold it.
                let curve = best.catch_up(progress);
                if let Some(trial) = trial {
                    trial.curves.push(curve);
                }
            }
            (Event::EpochEnd, Some(Running { medians, curves, is_pruned, .. })) => {
                best.improves(progress)?;
                let medians = medians.get(curves.len() - 1).map_or(&[][..], Vec::as_slice);
                let Some(curve) = curves.last_mut() else { return Ok(()) };
                let median = medians.get(curve.len()).or(medians.last());
                curve.push(best.value);
                let may_stop = (*start_from_epoch..progress.epochs() - 1).contains(&progress.epoch());
                *is_pruned |= may_stop && median.is_some_and(|&median| best.beats(median, best.value));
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
        Some(CallbackState::new("MedianStopping".into(), [f64::from(is_pruned)]))
    }

    fn restore(&mut self, state: CallbackState) -> Result<()> {
        if let (Some(trial), [is_pruned, ..]) = (&mut *self.run.trial.borrow_mut(), &state.numbers[..]) {
            trial.is_pruned |= *is_pruned != 0.0;
        }
        Ok(())
    }
}
