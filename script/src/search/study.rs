//! A search's books: which trial comes next, what became of the others, and when to give up. It runs no script.

use std::collections::BTreeMap;
use std::path::Path;

use nnscript_core::{Error, Result};
use serde_json::Value as Json;

use super::design::Design;
use super::journal::Journal;
use super::pruning;
use super::trial::{self, Curves, Failure, Trial};

/// A trial that is to be run.
pub(super) struct Assignment {
    pub number: u32,
    pub seed: u32,
    pub params: Vec<Json>,
    /// What it must keep up with, or be stopped.
    pub medians: Curves,
}

pub(super) struct Study<'a> {
    pub design: &'a Design,
    pub budget: u32,
    /// It is given up once this many trials have all failed the same way.
    patience: usize,
    journal: Option<Journal>,
    pub trials: BTreeMap<u32, Trial>,
    running: BTreeMap<u32, Vec<Json>>,
    /// Every trial below this has been handed out.
    next: u32,
    /// The trials that have ended since the user was last told.
    pub news: Vec<u32>,
    /// Why it has ended early.
    verdict: Option<Error>,
}

impl<'a> Study<'a> {
    pub fn open(design: &'a Design, budget: u32, patience: usize, journal: Option<&Path>) -> Result<Self> {
        let (journal, trials) = journal.map(|path| Journal::open(path, design)).transpose()?.unzip();
        let (trials, running, news) = (trials.unwrap_or_default(), BTreeMap::new(), Vec::new());
        let mut study =
            Self { design, budget, patience, journal, trials, running, next: 0, news, verdict: None };
        study.check_progress().map(|()| study)
    }

    /// The lowest-numbered trial that is neither finished nor running.
    pub fn assign(&mut self) -> Option<Assignment> {
        let is_open = |number: &u32| self.verdict.is_none() && !self.trials.contains_key(number);
        let number = (self.next..self.budget).find(is_open)?;
        let finished = trial::ranked(self.trials.values());
        let scored = finished.partition_point(|trial| trial.outcome.is_ok());
        // A running trial counts as a poor one, so that the ranks do not all try the same place.
        let others = finished.iter().map(|trial| &trial.params).chain(self.running.values());
        let (seed, params) =
            self.design.propose(number, &others.map(Vec::as_slice).collect::<Vec<_>>(), scored);
        self.running.insert(number, params.clone());
        self.next = number + 1;
        Some(Assignment { number, seed, params, medians: pruning::medians(&finished[..scored]) })
    }

    /// Takes a finished trial, or the news that the search cannot go on.
    pub fn record(&mut self, report: Result<Trial>) {
        if self.verdict.is_none() {
            self.verdict = report.and_then(|trial| self.add(trial)).err();
        }
    }

    fn add(&mut self, trial: Trial) -> Result<()> {
        self.journal.iter_mut().try_for_each(|journal| journal.add(&trial, self.design))?;
        self.running.remove(&trial.number);
        self.news.push(trial.number);
        self.trials.insert(trial.number, trial);
        self.check_progress()
    }

    /// Whether nothing more will be recorded, once there is nothing left to assign.
    pub fn is_settled(&self) -> bool {
        self.verdict.is_some() || self.running.is_empty()
    }

    /// The trials, best first, unless it has ended early.
    pub fn conclude(&self) -> Result<Vec<Trial>> {
        self.verdict.clone().map_or_else(|| Ok(super::ranked(self.trials.values())), Err)
    }

    fn check_progress(&mut self) -> Result<()> {
        let Some(Trial { outcome: Err(first), .. }) = self.trials.values().next() else { return Ok(()) };
        let is_alike = |other: &Failure| (&other.kind, &other.place) == (&first.kind, &first.place);
        let count = self.trials.len();
        if count < self.patience
            || !self.trials.values().all(|it| it.outcome.as_ref().is_err_and(|it| is_alike(it)))
        {
            return Ok(());
        }
        self.journal.iter_mut().try_for_each(Journal::give_up)?;
        let place =
            first.place.as_ref().map(|(file, line)| format!(", at {file}:{line}")).unwrap_or_default();
        let what = match count {
            1 => "the first trial failed".to_owned(),
            _ => format!("the first {count} trials all failed the same way"),
        };
        let message = format!("{what}{place}\n{}", first.message);
        Err(Error::new(super::kind_named(&first.kind), message).with_help(
            "put that right and run the search again; if so many failures are expected, raise give_up_after",
        ))
    }
}
