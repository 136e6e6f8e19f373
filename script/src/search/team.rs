//! A search on several ranks. Each asks for a trial whenever it is free. Rank 0 keeps the books,
//! and answers on a second thread so that it can run trials too.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use nnscript_core::{Error, ErrorKind};
use nnscript_engine::parallel::barrier;
use rhai::{EvalAltResult, Instant};
use serde_json::{Value as Json, json};

use super::study::{Assignment, Study};
use super::trial::curves_from_json;
use super::{Search, Space, Trial, kind_named, ranked};
use crate::command::Mailbox;
use crate::fault::{Fault, Result};

/// How long to sleep between looks. MPI's own waiting would take a core from the trials.
const PAUSE: Duration = Duration::from_millis(1);

type Report = nnscript_core::Result<Trial>;

impl Search<'_> {
    pub(super) fn together(&self, mailbox: &dyn Mailbox, ranks: usize) -> Result<Vec<Trial>> {
        barrier(
            &self.run.engine,
            "a search",
            &[self.design.seed.into(), self.design.space.len() as u64],
            false,
        )?;
        let study = self.run.on_first_rank("search", || self.open())?;
        // Within a trial, a rank works alone.
        let team = self.run.engine.set_ranks(None);
        let trials = study.map_or_else(
            || self.follow(mailbox),
            |study| self.lead(study, mailbox, ranks),
        );
        self.run.engine.set_ranks(team);
        trials
    }

    fn lead(&self, study: Study, mailbox: &dyn Mailbox, ranks: usize) -> Result<Vec<Trial>> {
        struct Abandon<'a>(&'a AtomicBool);
        impl Drop for Abandon<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let clock = (Instant::now(), study.trials.len());
        let study = Mutex::new(study);
        let is_abandoned = AtomicBool::new(false);
        thread::scope(|scope| {
            let server = thread::Builder::new()
                .spawn_scoped(scope, || serve(&study, mailbox, ranks, &is_abandoned));
            let server = server.map_err(|error| {
                Fault::new(ErrorKind::Device, format!("cannot start a thread: {error}"))
            })?;
            // The scope waits for the server, however this thread leaves it.
            let _abandon = Abandon(&is_abandoned);
            while !server.is_finished() {
                let assignment = lock(&study).assign();
                match assignment {
                    Some(assignment) => self
                        .report_on(assignment)
                        .map(|report| lock(&study).record(report))?,
                    None => self.pause()?,
                }
                self.announce(&mut lock(&study), clock);
            }
            server
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            let mut study = lock(&study);
            self.announce(&mut study, clock);
            Ok(study.conclude()?)
        })
    }

    fn follow(&self, mailbox: &dyn Mailbox) -> Result<Vec<Trial>> {
        let space = &self.design.space;
        let mut request = Json::Null;
        loop {
            mailbox.send(0, request.to_string().as_bytes())?;
            let answer = loop {
                match mailbox.receive()? {
                    Some((_, answer)) => break parse(&answer)?,
                    None => self.pause()?,
                }
            };
            if let Some(reports) = answer.as_array() {
                let trials = reports.iter().map(|report| report_from_json(report, space));
                return Ok(ranked(&trials.collect::<nnscript_core::Result<Vec<_>>>()?));
            }
            let report = self.report_on(assignment_from_json(&answer).ok_or_else(garbled)?)?;
            request = report_to_json(report.as_ref(), space);
        }
    }

    /// Runs a trial. What ends the search without ending the job is reported, so that no rank is
    /// left waiting.
    fn report_on(&self, assignment: Assignment) -> Result<Report> {
        match self.attempt(assignment) {
            Err(Fault::Raised(error)) if error.kind() != ErrorKind::Interrupted => Ok(Err(error)),
            Err(Fault::Thrown(error))
                if matches!(error.unwrap_inner(), EvalAltResult::Exit(..)) =>
            {
                Ok(Err(Error::new(
                    ErrorKind::Argument,
                    "a trial called exit, which only one rank could obey",
                )))
            }
            outcome => outcome.map(Ok),
        }
    }

    fn pause(&self) -> Result<()> {
        thread::sleep(PAUSE);
        self.run.tick()
    }
}

fn lock<'a, 'b>(study: &'a Mutex<Study<'b>>) -> MutexGuard<'a, Study<'b>> {
    study.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Answers the other ranks until there is nothing left to run, and then sends each the outcome.
fn serve(
    study: &Mutex<Study>,
    mailbox: &dyn Mailbox,
    ranks: usize,
    is_abandoned: &AtomicBool,
) -> nnscript_core::Result<()> {
    let design = lock(study).design;
    let space = &design.space;
    let mut idle = 0;
    while idle < ranks - 1 || !lock(study).is_settled() {
        if is_abandoned.load(Relaxed) {
            return Ok(());
        }
        let Some((rank, request)) = mailbox.receive()? else {
            thread::sleep(PAUSE);
            continue;
        };
        let request = parse(&request)?;
        let mut study = lock(study);
        if !request.is_null() {
            study.record(report_from_json(&request, space));
        }
        match study.assign() {
            Some(Assignment {
                number,
                seed,
                params,
                medians,
            }) => {
                let answer =
                    json!({ "trial": number, "seed": seed, "params": params, "medians": medians });
                mailbox.send(rank, answer.to_string().as_bytes())?;
            }
            None => idle += 1,
        }
    }
    let outcome: Json = match lock(study).conclude() {
        Ok(trials) => trials.iter().map(|trial| trial.to_json(space)).collect(),
        Err(error) => json!([report_to_json(Err(&error), space)]),
    };
    let outcome = outcome.to_string();
    (1..ranks).try_for_each(|rank| mailbox.send(rank, outcome.as_bytes()))
}

fn parse(message: &[u8]) -> nnscript_core::Result<Json> {
    serde_json::from_slice(message).map_err(|_| garbled())
}

fn garbled() -> Error {
    Error::new(ErrorKind::Device, "the ranks do not agree on the search")
        .with_help("every rank must run the same script with the same arguments")
}

fn assignment_from_json(json: &Json) -> Option<Assignment> {
    let whole = |key: &str| json[key].as_u64()?.try_into().ok();
    let params = json["params"].as_array()?.clone();
    let medians = curves_from_json(&json["medians"])?;
    Some(Assignment {
        number: whole("trial")?,
        seed: whole("seed")?,
        params,
        medians,
    })
}

fn report_to_json(report: Result<&Trial, &Error>, space: &Space) -> Json {
    report.map_or_else(
        |error| json!({ "kind": error.kind().name(), "end": error.to_string() }),
        |trial| trial.to_json(space),
    )
}

fn report_from_json(json: &Json, space: &Space) -> Report {
    match json["kind"].as_str().zip(json["end"].as_str()) {
        Some((kind, message)) => Err(Error::new(kind_named(kind), message)),
        None => Trial::from_json(json, space).map_err(|_| garbled()),
    }
}
