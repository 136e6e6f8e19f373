//! A search's books: which trial comes next, what became of the others, and when to give up. It
//! runs no script.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use nnscript_core::{Error, Result};
use serde_json::Value as Json;

use super::design::{Design, Sampler};
use super::history::History;
use super::journal::Journal;
use super::pruning::Medians;
use super::trial::{Curves, Ordered, Rank, Trial};

/// A trial that is to be run.
pub(super) struct Assignment {
    pub number: u32,
    pub seed: u32,
    pub params: Vec<Json>,
    /// What it must keep up with, or be stopped.
    pub medians: Curves,
}

/// How the finished trials have gone.
#[derive(Default)]
pub(super) struct Tally {
    best: Option<Rank>,
    pub pruned: usize,
    pub failed: usize,
    /// Whether one has failed with another kind of error than the first trial, or in another place.
    has_unlike_failures: bool,
}

impl Tally {
    /// The lowest score, and the number of the first trial that has it.
    pub fn best(&self) -> Option<(f64, u32)> {
        self.best.map(|(Ordered(score), number)| (score, number))
    }
}

pub(super) struct Study<'a> {
    pub design: &'a Design,
    pub budget: u32,
    /// It is given up once this many trials have all failed the same way.
    patience: usize,
    journal: Option<Journal>,
    pub trials: BTreeMap<u32, Trial>,
    running: BTreeSet<u32>,
    /// These three are brought up to date as each trial ends, so that no step goes through all the
    /// trials.
    pub tally: Tally,
    medians: Medians,
    history: History,
    /// Every trial below this has been handed out.
    next: u32,
    /// The trials that have ended since the user was last told.
    pub news: Vec<u32>,
    /// Why it has ended early.
    verdict: Option<Error>,
}

impl<'a> Study<'a> {
    pub fn open(
        design: &'a Design,
        budget: u32,
        patience: usize,
        journal: Option<&Path>,
    ) -> Result<Self> {
        let (journal, trials) = journal
            .map(|path| Journal::open(path, design))
            .transpose()?
            .unzip();
        let mut study = Self {
            design,
            budget,
            patience,
            journal,
            trials: BTreeMap::new(),
            running: BTreeSet::new(),
            tally: Tally::default(),
            medians: Medians::default(),
            history: History::default(),
            next: 0,
            news: Vec::new(),
            verdict: None,
        };
        for trial in trials.unwrap_or_default().into_values() {
            study.remember(trial);
        }
        study.check_progress().map(|()| study)
    }

    /// The lowest-numbered trial that is neither finished nor running.
    pub fn assign(&mut self) -> Option<Assignment> {
        while self.trials.contains_key(&self.next) && self.next < self.budget {
            self.next += 1;
        }
        if self.verdict.is_some() || self.next == self.budget {
            return None;
        }
        let number = self.next;
        self.next += 1;
        let (seed, params) = self.design.propose(number, &self.history);
        self.running.insert(number);
        if self.design.sampler == Sampler::Tpe {
            self.history.start(number, self.design.point_of(&params));
        }
        Some(Assignment {
            number,
            seed,
            params,
            medians: self.medians.curves(),
        })
    }

    /// Takes a finished trial, or the news that the search cannot go on.
    pub fn record(&mut self, report: Result<Trial>) {
        if self.verdict.is_none() {
            self.verdict = report.and_then(|trial| self.add(trial)).err();
        }
    }

    fn add(&mut self, trial: Trial) -> Result<()> {
        for journal in self.journal.iter_mut() {
            journal.add(&trial, self.design)?;
        }
        self.running.remove(&trial.number);
        self.news.push(trial.number);
        self.remember(trial);
        self.check_progress()
    }

    fn remember(&mut self, trial: Trial) {
        match &trial.outcome {
            Ok(_) => {
                self.tally.best = self.tally.best.into_iter().chain([trial.rank()]).min();
                if trial.is_pruned {
                    self.tally.pruned += 1;
                } else {
                    self.medians.add(&trial.curves);
                }
            }
            Err(failure) => {
                self.tally.failed += 1;
                if let Some(Trial {
                    outcome: Err(first),
                    ..
                }) = self.trials.values().next()
                {
                    self.tally.has_unlike_failures |=
                        failure.kind != first.kind || failure.place != first.place;
                }
            }
        }
        if self.design.sampler == Sampler::Tpe {
            self.history
                .finish(trial.rank(), self.design.point_of(&trial.params));
        }
        self.trials.insert(trial.number, trial);
    }

    /// Whether nothing more will be recorded, once there is nothing left to assign.
    pub fn is_settled(&self) -> bool {
        self.verdict.is_some() || self.running.is_empty()
    }

    /// The trials, best first, unless it has ended early.
    pub fn conclude(&self) -> Result<Vec<Trial>> {
        self.verdict
            .clone()
            .map_or_else(|| Ok(super::ranked(self.trials.values())), Err)
    }

    fn check_progress(&mut self) -> Result<()> {
        let Some(Trial {
            outcome: Err(first),
            ..
        }) = self.trials.values().next()
        else {
            return Ok(());
        };
        let count = self.trials.len();
        if count < self.patience || self.tally.failed < count || self.tally.has_unlike_failures {
            return Ok(());
        }
        self.journal.iter_mut().try_for_each(Journal::give_up)?;
        let place = first
            .place
            .as_ref()
            .map(|(file, line)| format!(", at {file}:{line}"))
            .unwrap_or_default();
        let what = match count {
            1 => "the first trial failed".to_owned(),
            _ => format!("the first {count} trials all failed the same way"),
        };
        let message = format!("{what}{place}\n{}", first.message);
        Err(
            Error::new(super::kind_named(&first.kind), message).with_help(
                "put that right and run the search again; if so many failures are expected, raise \
             give_up_after",
            ),
        )
    }
}
