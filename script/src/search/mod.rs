//! Hyperparameter search: runs trials, on one rank or on several, and outlives those that fail.

mod design;
mod history;
mod journal;
mod pruning;
mod random;
pub(crate) mod report;
mod space;
mod study;
mod team;
mod tpe;
mod trial;

use std::path::PathBuf;

use nnscript_core::{Error, ErrorKind};
use rhai::{EvalAltResult, Instant, Map};
use serde_json::Value as Json;

pub(crate) use self::design::{Design, Sampler};
pub(crate) use self::journal::Contents;
pub(crate) use self::pruning::MedianStopping;
pub(crate) use self::space::{Choices, Range, Space};
use self::study::{Assignment, Study};
use self::trial::Failure;
pub(crate) use self::trial::{Running, Trial};
use crate::Progress;
use crate::fault::{Fault, Result};
use crate::runner::Run;

/// A failure's message is cut here, so that a script cannot throw a journal full.
const LONGEST_MESSAGE: usize = 4000;

pub(crate) struct Search<'a> {
    pub run: &'a Run,
    pub design: Design,
    pub budget: u32,
    pub give_up_after: usize,
    pub journal: Option<PathBuf>,
    pub is_verbose: bool,
    /// Scores the parameters, which are in the order of the space.
    pub objective: &'a dyn Fn(&[Json]) -> Result<f64>,
}

impl Search<'_> {
    /// All the trials, the journal's among them, best first.
    pub fn run(&self) -> Result<Vec<Trial>> {
        // What the script draws next must not depend on which trials ran in this process.
        let seed_after = self.run.engine.next_seed();
        let trials = match self.run.host.mailbox().zip(self.run.engine.ranks()) {
            Some((mailbox, ranks)) => self.together(mailbox, ranks.count()),
            None => self.alone(),
        };
        self.run.engine.set_seed(seed_after);
        if self.is_verbose {
            self.run.host.progress(Progress::Stopped);
        }
        let trials = trials?;
        if self.is_verbose {
            self.run.host.progress(Progress::Notice(&report::ranking(
                &self.design.space,
                &trials,
            )));
        }
        if let Some(Trial {
            outcome: Err(failure),
            ..
        }) = trials.first()
        {
            self.run.warn(&format!(
                "no trial has a score; the first failed so: {}",
                failure.message
            ));
        }
        Ok(trials)
    }

    fn alone(&self) -> Result<Vec<Trial>> {
        let mut study = self.open()?;
        let clock = (Instant::now(), study.trials.len());
        while let Some(assignment) = study.assign() {
            study.record(Ok(self.attempt(assignment)?));
            self.announce(&mut study, clock);
        }
        Ok(study.conclude()?)
    }

    fn open(&self) -> Result<Study<'_>> {
        let study = Study::open(
            &self.design,
            self.budget,
            self.give_up_after,
            self.journal.as_deref(),
        )?;
        if let (true, Some(path), done @ 1..) = (self.is_verbose, &self.journal, study.trials.len())
        {
            let notice = format!(
                "Resuming from {}, which has {done} trial(s)",
                path.display()
            );
            self.run
                .host
                .progress(Progress::Notice(&nnscript_io::names::printable(&notice)));
        }
        let done = study.trials.len();
        if self.is_verbose && done < self.budget as usize {
            let text = &report::progress(&study, None, None);
            self.run.host.progress(Progress::Searching {
                done,
                trials: self.budget as usize,
                text,
            });
        }
        Ok(study)
    }

    /// Tells the host of the trials that have ended. `began` is when this process did, with the
    /// trials that it found.
    fn announce(&self, study: &mut Study, began: (Instant, usize)) {
        let news = std::mem::take(&mut study.news);
        let trials = (study.budget as usize).max(study.trials.len());
        let counts = study.trials.len() + 1 - news.len()..;
        for (number, done) in news.iter().zip(counts).filter(|_| self.is_verbose) {
            let left = began
                .0
                .elapsed()
                .mul_f64((trials - done) as f64 / (done - began.1) as f64);
            let text = &report::progress(
                study,
                study.trials.get(number),
                Some(left).filter(|_| done < trials),
            );
            self.run
                .host
                .progress(Progress::Searching { done, trials, text });
        }
    }

    /// Runs a trial. It is an error only if no other trial could run either.
    fn attempt(
        &self,
        Assignment {
            number,
            seed,
            params,
            medians,
        }: Assignment,
    ) -> Result<Trial> {
        self.run.tick()?;
        self.run.engine.set_seed(seed.into());
        let mut digest = flate2::Crc::new();
        digest.update(serde_json::json!([seed, params]).to_string().as_bytes());
        let name = format!("trial-{number}-{:08x}", digest.sum());
        let outer = self.run.trial.replace(Some(Running {
            number,
            name,
            medians,
            ..Running::default()
        }));
        let began = Instant::now();
        let score = self.run.relay.receive((self.objective)(&params));
        let seconds = began.elapsed().as_millis() as f64 / 1e3;
        let Running {
            curves,
            is_pruned,
            backup_folders,
            ..
        } = self.run.trial.replace(outer).unwrap_or_default();
        let outcome = match score {
            Ok(score) if score.is_finite() => Ok(score),
            Ok(score) => Err(self.failure(Fault::new(
                ErrorKind::Diverged,
                format!("the score is {score}"),
            ))?),
            Err(fault) => Err(self.failure(fault)?),
        };
        self.run
            .backups
            .borrow_mut()
            .end_trial(self.run, &backup_folders, self.journal.is_some());
        Ok(Trial {
            number,
            seed,
            params,
            outcome,
            is_pruned,
            curves,
            seconds,
        })
    }

    /// What to record of a fault, or the fault itself if it is not the trial's own.
    fn failure(&self, fault: Fault) -> Result<Box<Failure>> {
        let thrown = self.run.throw(fault, rhai::Position::NONE);
        let kind = match thrown.unwrap_inner() {
            inner if !inner.is_catchable() => return Err(thrown.into()),
            EvalAltResult::ErrorRuntime(value, _) => value
                .read_lock::<Map>()
                .and_then(|map| map.get("kind")?.clone().into_string().ok()),
            _ => None,
        };
        let kind = kind.unwrap_or("script".into());
        let error = self.run.explain(*thrown);
        if kind == ErrorKind::Device.name() {
            return Err(Error::new(ErrorKind::Device, error.message()).into());
        }
        let [kind, message] =
            [&*kind, error.message()].map(|text| text.chars().take(LONGEST_MESSAGE).collect());
        Ok(Box::new(Failure {
            kind,
            message,
            place: error.location().map(|(file, line)| (file.into(), line)),
        }))
    }
}

/// The lowest score first, and the failures last.
pub(crate) fn ranked<'a>(trials: impl IntoIterator<Item = &'a Trial>) -> Vec<Trial> {
    let mut trials: Vec<Trial> = trials.into_iter().cloned().collect();
    trials.sort_by_key(Trial::rank);
    trials
}

fn kind_named(name: &str) -> ErrorKind {
    use ErrorKind::*;
    let kinds = [Shape, OutOfMemory, File, Diverged, Leak, Assertion, Device];
    kinds
        .into_iter()
        .find(|kind| kind.name() == name)
        .unwrap_or(Argument)
}
