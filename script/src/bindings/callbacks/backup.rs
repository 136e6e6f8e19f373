//! Keras's `BackupAndRestore`: a file from which a fit goes on after its process has died.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use nnscript_core::config::Value;
use nnscript_core::nn::{Model, Saved};
use nnscript_core::train::{self, Event};
use nnscript_core::{Engine, Error, ErrorKind};
use rhai::Dynamic;

use super::{Callback, Frequency, is_worth_keeping, last_part};
use crate::Progress;
use crate::bindings::registry::{Function, function};
use crate::fault::{Fault, Result};
use crate::formats::{model::file, unwritable};
use crate::names::printable;
use crate::runner::Run;

#[derive(Clone)]
pub(in crate::bindings) struct BackupAndRestore {
    folder: PathBuf,
    /// With none, only an interruption is a reason to write.
    frequency: Option<Frequency>,
    keeps_previous: bool,
    deletes: bool,
    /// For each folder, the fits outside a search that have used it and ended. A script that is started
    /// again counts them again, so each of its fits finds its own backup and no other.
    finished: Rc<RefCell<BTreeMap<PathBuf, usize>>>,
}

pub(super) fn declare() -> Function {
    let finished = Rc::default();
    function(
        "BackupAndRestore(backup_dir, save_freq = \"epoch\", double_checkpoint = false, delete_checkpoint = true)",
        "Backs the fit up after each epoch, or each `save_freq` batches, and on Ctrl-C. Started again, the fit goes on from there and ends with the same bits.",
        move |call| {
            let frequency = match call.get::<Dynamic>("save_freq")?.as_bool() {
                Ok(false) => None,
                _ => Some(Frequency::of(call, "save_freq")?),
            };
            Ok(Callback::Backup(BackupAndRestore {
                folder: call.get("backup_dir")?,
                frequency,
                keeps_previous: call.get("double_checkpoint")?,
                deletes: call.get("delete_checkpoint")?,
                finished: Rc::clone(&finished),
            }))
        },
    )
}

/// The backup of one fit.
pub(in crate::bindings) struct Keeper<'a> {
    options: &'a BackupAndRestore,
    run: &'a Run,
    model: &'a Model,
    is_verbose: bool,
    /// In a search, the trial's own.
    folder: PathBuf,
    latest: PathBuf,
    previous: PathBuf,
    /// The file that was read, until the fit has got going from it.
    resuming: Option<PathBuf>,
    /// Set once the host has asked the run to stop.
    is_last: bool,
}

impl BackupAndRestore {
    pub fn start<'a>(&'a self, run: &'a Run, model: &'a Model, is_verbose: bool) -> Keeper<'a> {
        let (folder, finished) = match &*run.trial.borrow() {
            Some(trial) => (self.folder.join(&trial.name), trial.backed_up_fits),
            None => (self.folder.clone(), self.finished.borrow().get(&self.folder).copied().unwrap_or(0)),
        };
        let number = finished + 1;
        let [latest, previous] =
            ["", ".previous"].map(|age| folder.join(format!("fit-{number}{age}.safetensors")));
        Keeper {
            options: self,
            run,
            model,
            is_verbose,
            folder,
            latest,
            previous,
            resuming: None,
            is_last: false,
        }
    }
}

impl Keeper<'_> {
    /// Tidies up after a fit that got to its end, and says which file a refused backup is in.
    pub fn conclude<T>(self, outcome: Result<T, Error>) -> Result<T> {
        if self.options.deletes && self.run.is_first_rank() {
            match (&outcome, &mut *self.run.trial.borrow_mut()) {
                (Ok(_), _) => self.delete(),
                (Err(_), Some(trial)) => trial.leftovers.push(self.folder.clone()),
                (Err(_), None) => {}
            }
        }
        let history = match (outcome, &self.resuming) {
            (Err(error), Some(path)) if error.kind() == ErrorKind::File => {
                return Err(error.within(format_args!("cannot resume from {}", path.display())).into());
            }
            (outcome, _) => outcome?,
        };
        match &mut *self.run.trial.borrow_mut() {
            Some(trial) => trial.backed_up_fits += 1,
            None => *self.options.finished.borrow_mut().entry(self.folder).or_default() += 1,
        }
        Ok(history)
    }

    /// Removes this fit's files, with any half-written one that a kill left, and then the folder if it is empty.
    fn delete(&self) {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_ours = |path: &PathBuf| {
            [&self.previous, &self.latest].into_iter().any(|ours| {
                path == ours
                    || (last_part(path).starts_with(&*last_part(ours))
                        && last_part(path).ends_with(".partial"))
            })
        };
        for path in entries.filter(is_ours) {
            // The fit's result is worth more than a tidy folder.
            if let Err(error) = fs::remove_file(&path) {
                self.run.warn(&format!("cannot delete the backup {}: {error}", path.display()));
            }
        }
        let _ = fs::remove_dir(&self.folder);
    }

    fn open(&mut self) -> Result<Option<Saved>> {
        if self.run.is_first_rank() {
            fs::create_dir_all(&self.folder).map_err(|error| unwritable(&self.folder, error))?;
        }
        // On an engine of its own, so that resuming needs no more of the device than the fit does.
        let read = |path: &Path| path.exists().then(|| file::read(path, &Engine::cpu())).transpose();
        let (path, saved) = match read(&self.latest) {
            Ok(Some(saved)) => (&self.latest, saved),
            Ok(None) | Err(_) if self.previous.exists() => {
                let saved = file::read(&self.previous, &Engine::cpu())?;
                self.run.warn(&format!(
                    "{} is missing or damaged, so the backup before it is used",
                    self.latest.display()
                ));
                // A damaged file must not take the good one's place at the next write.
                let _ = self.run.is_first_rank().then(|| fs::remove_file(&self.latest));
                (&self.previous, saved)
            }
            Ok(None) => return Ok(None),
            Err(fault) => return Err(fault.help("delete it to start afresh")),
        };
        let count = |key| saved.config.get("fit").and_then(|fit| fit.get(key));
        if let (true, Some(Value::Int(epochs)), Some(Value::Int(steps))) =
            (self.is_verbose, count("epoch"), count("step"))
        {
            self.say(&format!(
                "Resuming from {}, after {epochs} epoch(s) and {steps} step(s)",
                path.display()
            ));
        }
        self.resuming = Some(path.clone());
        Ok(Some(saved))
    }

    fn store(&self, state: &Saved) -> Result<()> {
        if is_worth_keeping(self.model)? {
            if self.options.keeps_previous && self.latest.exists() {
                fs::rename(&self.latest, &self.previous)
                    .map_err(|error| unwritable(&self.previous, error))?;
            }
            file::write(&self.latest, state)?;
            if self.is_last {
                self.say(&format!("Backed up to {}; run the script again to go on", self.latest.display()));
            }
        } else {
            self.run.warn("no backup is written, since the weights are no longer finite");
        }
        if self.is_last { Err(Fault::new(ErrorKind::Interrupted, "interrupted")) } else { Ok(()) }
    }

    fn say(&self, text: &str) {
        self.run.host.progress(Progress::Notice(&printable(text)));
    }
}

impl train::Backup for Keeper<'_> {
    fn read(&mut self) -> Result<Option<Saved>, Error> {
        self.run.relay.send(self.open())
    }

    fn is_due(&mut self, event: Event, progress: &train::Progress) -> bool {
        (self.resuming, self.is_last) = (None, self.run.host.is_cancelled());
        self.run.is_first_rank()
            && (self.is_last
                || self.options.frequency.is_some_and(|frequency| frequency.is_due(event, progress)))
    }

    fn write(&mut self, state: Saved) -> Result<(), Error> {
        self.run.relay.send(self.store(&state))
    }
}
