//! Keras's `BackupAndRestore`: files from which a script's fits go on after its process has died.
//!
//! ```text
//! backup_dir/lock                         held while the script runs
//!            fit-1.safetensors            the model and the place in the fit, replaced at each
//!                                         backup
//!            fit-1.previous.safetensors   with `double_checkpoint`
//!            fit-1.jsonl                  the record: the history, and what the callbacks have
//!                                         written
//!            fit-1.checkpoints/           copies of the checkpoints
//! ```
//!
//! A script that is run again comes to its fits in the same order. Each goes back to its backup,
//! files and all, and does what is left, which for a fit that had ended is nothing. So the code
//! between the fits finds the same model and the same checkpoints as it did the first time.

mod copies;
mod folders;
mod record;
mod state;

use std::cell::{Cell, RefCell};
use std::fs;
use std::path::PathBuf;

use nnscript_core::nn::{Model, Saved};
use nnscript_core::train::{self, Event, Fit, History};
use nnscript_core::{Engine, Error, ErrorKind};
use nnscript_engine::ext::EngineExt;
use nnscript_io::formats::{model::file, unwritable};
use nnscript_io::names::printable;
use rhai::Dynamic;

use self::copies::CheckpointCopies;
pub(crate) use self::folders::{Backups, ScriptEnd};
use self::folders::{Failure, Part};
pub(super) use self::record::{Entry, LogStart, RecordedLog, crc32};
use self::record::{Record, Recorded, Seeds};
use super::{Callback, Frequency, is_worth_keeping};
use crate::Progress;
use crate::bindings::calls::registry::{Function, function};
use crate::fault::{Fault, Result};
use crate::runner::Run;

#[derive(Clone)]
pub(in crate::bindings) struct BackupAndRestore {
    folder: PathBuf,
    /// With none, only an interruption or the fit's end is a reason to write.
    frequency: Option<Frequency>,
    keeps_previous: bool,
    deletes: bool,
}

pub(super) fn declare() -> Function {
    function(
        "BackupAndRestore(backup_dir, save_freq = \"epoch\", double_checkpoint = false, \
         delete_checkpoint = true)",
        "Backs the fit up after each epoch, or each `save_freq` batches, and on Ctrl-C. Started \
         again, the fit goes on from there and ends with the same bits.",
        |call| {
            let frequency = match call.get::<Dynamic>("save_freq")?.as_bool() {
                Ok(false) => None,
                _ => Some(Frequency::of(call, "save_freq")?),
            };
            Ok(Callback::Backup(BackupAndRestore {
                folder: call.get("backup_dir")?,
                frequency,
                keeps_previous: call.get("double_checkpoint")?,
                deletes: call.get("delete_checkpoint")?,
            }))
        },
    )
}

/// What a fit's backup shares with the callbacks that write files.
#[derive(Default)]
pub(super) struct FitFiles {
    pub backup_dir: PathBuf,
    pub is_resumed: bool,
    /// Whether the callbacks must write nothing, since the files have this fit and later ones in
    /// them already.
    pub is_read_only: bool,
    /// Whether the fit adds to logs, and so would log twice if it ran again without its record.
    pub has_logs: bool,
    pub recorded: Recorded,
    pub record: Record,
    pub checkpoints: CheckpointCopies,
    names: Vec<String>,
}

impl FitFiles {
    /// What the record knows a callback's file by: its `name`, with a number if another callback
    /// has the same.
    pub fn key(&mut self, name: &str) -> String {
        let earlier = self.names.iter().filter(|known| *known == name).count();
        self.names.push(name.to_owned());
        if earlier == 0 {
            name.to_owned()
        } else {
            format!("{name}/{}", earlier + 1)
        }
    }
}

/// The backup of one fit.
pub(in crate::bindings) struct FitBackup<'a> {
    options: &'a BackupAndRestore,
    run: &'a Run,
    /// What is being fitted, once the fit has begun.
    model: RefCell<Option<Model>>,
    is_verbose: bool,
    /// In a search, the trial's own.
    folder: PathBuf,
    number: usize,
    seeds: Seeds,
    /// Whether it follows a fit that failed, and the script has since set the seed or drawn random
    /// numbers.
    is_retry_with_other_seed: bool,
    pub(super) files: RefCell<FitFiles>,
    /// Until the fit has got going from it.
    resuming: RefCell<Option<Resuming>>,
    /// For each name in the history, how many of its numbers the record has.
    recorded_history: RefCell<Vec<usize>>,
    /// The numbers that it is to get with the next backup.
    new_history: RefCell<Vec<Entry>>,
    /// Whether the fit has moved on from its last backup.
    has_moved_on: Cell<bool>,
    occasion: Cell<Occasion>,
}

/// The backup that was read.
struct Resuming {
    path: PathBuf,
    notice: String,
    /// How its random numbers differ from this fit's, if they do.
    other_seed: Option<String>,
}

/// Why a backup is being written.
#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    Regular,
    Interruption,
    End { epochs: u64 },
}

impl BackupAndRestore {
    pub fn start<'a>(&'a self, run: &'a Run, is_verbose: bool) -> FitBackup<'a> {
        let mut folder = self.folder.clone();
        if let Some(trial) = &mut *run.trial.borrow_mut() {
            folder.push(&trial.name);
            trial.backup_folders.insert(folder.clone());
        }
        let mut backups = run.backups.borrow_mut();
        let seed = run.engine.seed();
        // A fit that failed may be called again. It has drawn random numbers, but is still the same
        // fit.
        let failure = backups.folder(&folder).failure;
        let is_retry_with_other_seed = failure
            .is_some_and(|failure| seed != failure.seed_at_call && seed != failure.seed_after);
        FitBackup {
            options: self,
            run,
            model: RefCell::default(),
            is_verbose,
            number: backups.folder(&folder).next_number(),
            folder,
            seeds: Seeds {
                run: backups.run_seed,
                fit: failure.map_or(seed, |failure| failure.seed_at_call),
            },
            is_retry_with_other_seed,
            files: RefCell::default(),
            resuming: RefCell::default(),
            recorded_history: RefCell::default(),
            new_history: RefCell::default(),
            has_moved_on: Cell::new(false),
            occasion: Cell::new(Occasion::Regular),
        }
    }
}

impl FitBackup<'_> {
    /// Adds this to `options`. It comes before the callbacks, so that a backup is refused before
    /// they write.
    pub fn attach<'a>(&'a self, options: Fit<'a>) -> Fit<'a> {
        options.backup(self).on(Event::TrainBegin, |progress| {
            self.model.replace(Some(progress.model().clone()));
            self.accept()
        })
    }

    /// Runs the fit that this is [attached](Self::attach) to.
    pub fn fit(&self, fit: impl FnOnce() -> Result<History, Error>) -> Result<History> {
        // Ctrl-C waits for the end of the batch, where the backup is written.
        let _deferred = self.run.defer_cancellation();
        self.run.on_first_rank("BackupAndRestore", || self.lock())?;
        self.run
            .backups
            .borrow_mut()
            .begin_fit(self.run, &self.folder, self.options.deletes)?;
        let outcome = fit();
        let failure = outcome.is_err().then(|| Failure {
            seed_at_call: self.seeds.fit,
            seed_after: self.run.engine.seed(),
        });
        let has_logs = self.files.borrow().has_logs;
        self.run
            .backups
            .borrow_mut()
            .end_fit(self.run, &self.folder, has_logs, failure);
        outcome.map_err(|error| self.explain(error).into())
    }

    /// Says which file a refused backup is in.
    fn explain(&self, error: Error) -> Error {
        match self.resuming.take() {
            Some(Resuming {
                path, other_seed, ..
            }) if error.kind() == ErrorKind::File => {
                // Another seed may be why the data differ.
                let error = match (other_seed, error.help()) {
                    (Some(difference), Some(help)) => {
                        let message = format!("{}; besides, {difference}", error.message());
                        Error::new(ErrorKind::File, message).with_help(help)
                    }
                    _ => error,
                };
                error.within(format_args!("cannot resume from {}", path.display()))
            }
            _ => error,
        }
    }

    fn path(&self, part: Part) -> PathBuf {
        part.path(&self.folder, self.number)
    }

    fn open(&self) -> Result<Option<Saved>> {
        let found = self.find()?;
        let is_resumed = found.is_some();
        let (saved, mut record, mut recorded) = match found {
            Some((saved, record, recorded)) => (Some(saved), record, recorded),
            None => {
                let (record, recorded) = Record::open(&self.path(Part::Record), self.seeds, None)?;
                (None, record, recorded)
            }
        };
        let other_seed = self.compare_seeds(recorded.seeds, is_resumed);
        if let Some(resuming) = &mut *self.resuming.borrow_mut() {
            resuming.other_seed = other_seed;
        } else if other_seed.is_some() || recorded.is_kept {
            // It is left from another run, or from a kept backup that was deleted. Those logs are
            // not ours to undo.
            record = Record::new(&self.path(Part::Record), self.seeds);
            recorded = Recorded::default();
        }
        self.recorded_history.replace(
            recorded
                .history
                .drain(..)
                .map(|(_, values)| values.len())
                .collect(),
        );
        let copies = std::mem::take(&mut recorded.checkpoints);
        self.files.replace(FitFiles {
            backup_dir: self.options.folder.clone(),
            is_resumed,
            is_read_only: self.was_deleted_by_version_1(),
            has_logs: false,
            recorded,
            record,
            checkpoints: CheckpointCopies::new(self.path(Part::Checkpoints), copies),
            names: Vec::new(),
        });
        Ok(saved)
    }

    fn lock(&self) -> Result<()> {
        // Ranks that run trials side by side share `backup_dir`, so each locks only its trial's
        // folder.
        let is_shared = self.run.host.mailbox().is_some();
        self.run.backups.borrow_mut().lock(if is_shared {
            &self.folder
        } else {
            &self.options.folder
        })?;
        Ok(fs::create_dir_all(&self.folder).map_err(|error| unwritable(&self.folder, error))?)
    }

    /// The latest backup that can be read, with its record.
    fn find(&self) -> Result<Option<(Saved, Record, Recorded)>> {
        let latest = self.path(Part::Latest);
        let previous = self.path(Part::Previous);
        let found = latest
            .exists()
            .then(|| self.read_backup(Part::Latest))
            .transpose();
        if matches!(found, Ok(Some(_))) || !previous.exists() {
            return found;
        }
        let found = self.read_backup(Part::Previous)?;
        self.run.warn(&format!(
            "{} is missing or damaged, so the backup before it is used",
            latest.display()
        ));
        if self.run.is_first_rank() {
            // A damaged file must not take the good one's place at the next write.
            let _ = fs::remove_file(&latest);
        }
        Ok(Some(found))
    }

    fn read_backup(&self, part: Part) -> Result<(Saved, Record, Recorded)> {
        let path = self.path(part);
        // On an engine of its own, so that resuming needs no more of the device than the fit does.
        let mut saved = file::read(&path, &Engine::cpu())
            .map_err(|error| error.with_help("delete it to start afresh"))?;
        let mark = state::mark(&saved, &path)?;
        let (record, recorded) =
            Record::open(&self.path(Part::Record), self.seeds, mark).map_err(|fault| {
                fault.help(format!(
                    "restore it, or delete {} to start afresh",
                    path.display()
                ))
            })?;
        if mark.is_some() {
            state::set_history(&mut saved, &recorded.history);
        }
        let (epochs, steps) = state::place(&saved);
        let notice = format!(
            "Resuming from {}, after {epochs} epoch(s) and {steps} step(s)",
            path.display()
        );
        self.resuming.replace(Some(Resuming {
            path,
            notice,
            other_seed: None,
        }));
        Ok((saved, record, recorded))
    }

    /// How a record's seeds show that it is of another run, if they do.
    fn compare_seeds(&self, recorded: Option<Seeds>, is_resumed: bool) -> Option<String> {
        let recorded = recorded.filter(|recorded| recorded.fit != self.seeds.fit)?;
        if recorded.run != self.seeds.run {
            return Some(format!(
                "it was made with the seed {}, and this run has {}",
                recorded.run, self.seeds.run
            ));
        }
        if !self.run.backups.borrow().has_extended_fit {
            return Some(
                "it was made with another seed, or after other random numbers had been drawn"
                    .into(),
            );
        }
        if is_resumed {
            self.run.warn(&format!(
                "an earlier fit has been extended, but this one still goes on from the weights in \
                 {}\n\
                 help: delete that file to start this fit afresh",
                self.path(Part::Latest).display()
            ));
        }
        None
    }

    /// Version 1 deleted a backup when its fit ended, so that fit has to run again although its
    /// files are written.
    fn was_deleted_by_version_1(&self) -> bool {
        self.options.deletes
            && self
                .run
                .backups
                .borrow_mut()
                .folder(&self.folder)
                .has_later_backup_of_version_1()
    }

    /// Refuses a backup from another seed. That waits until the model and the data have been
    /// compared, since another model draws other random numbers too, and naming the layer that
    /// differs is of more help.
    fn accept(&self) -> Result<(), Error> {
        if let Some(resuming) = &mut *self.resuming.borrow_mut() {
            if let Some(difference) = resuming.other_seed.take() {
                let message = format!("the backup is of another run: {difference}");
                let help = "use the same seed, delete it to start afresh, or give this run another \
                    backup_dir";
                return Err(Error::new(ErrorKind::File, message).with_help(help));
            }
            if self.is_retry_with_other_seed {
                self.run.warn(&format!(
                    "this fit goes on from {}, with the weights and the random numbers of the fit \
                     that failed\n\
                     help: if it is another fit, give it another backup_dir",
                    resuming.path.display()
                ));
            }
            if self.is_verbose {
                self.say(&resuming.notice);
            }
        }
        if self.files.borrow().is_read_only {
            self.run.warn(&format!(
                "{} has a later fit's backup from an older nnscript, so this fit runs again \
                 without writing its logs or checkpoints",
                self.folder.display()
            ));
        }
        Ok(())
    }

    /// Notes what the history has gained, since [`store`](Self::store) is not shown the history.
    fn collect_history(&self, history: &History) {
        let mut counts = self.recorded_history.borrow_mut();
        counts.resize(history.iter().count(), 0);
        for ((name, values), count) in history.iter().zip(counts.iter_mut()) {
            if values.len() > *count {
                let entry = Entry::History {
                    name: name.to_owned(),
                    values: values[*count..].to_vec(),
                };
                self.new_history.borrow_mut().push(entry);
                *count = values.len();
            }
        }
    }

    fn store(&self, mut saved: Saved) -> Result<()> {
        if let Some(model) = &*self.model.borrow()
            && !is_worth_keeping(model)?
        {
            self.run
                .warn("no backup is written, since the weights are no longer finite");
            return Ok(());
        }
        let files = &mut *self.files.borrow_mut();
        for entry in self.new_history.take() {
            files.record.append(&entry)?;
        }
        files.checkpoints.update(&mut files.record, self.run)?;
        state::set_mark(&mut saved, files.record.sync()?);

        let latest = self.path(Part::Latest);
        if self.options.keeps_previous && latest.exists() {
            let previous = self.path(Part::Previous);
            fs::rename(&latest, &previous).map_err(|error| unwritable(&previous, error))?;
        }
        file::write(&latest, &saved)?;
        files.checkpoints.delete_outdated();
        if self.occasion.get() == Occasion::Interruption {
            self.say(&format!(
                "Backed up to {}; run the script again to go on",
                latest.display()
            ));
        }
        Ok(())
    }

    /// Notes that the fit has ended after this many epochs.
    fn record_end(&self, epochs: u64) -> Result<()> {
        let files = &mut *self.files.borrow_mut();
        let Recorded { ends, is_kept, .. } = &files.recorded;
        if ends.last() == Some(&epochs) && *is_kept != self.options.deletes {
            return Ok(());
        }
        files.record.append(&Entry::End {
            epochs,
            is_kept: !self.options.deletes,
        })
    }

    /// The fit's result is worth more than the means to skip it in a later run.
    fn warn_of_failure_at_end(&self, outcome: Result<()>) {
        if let Err(fault) = outcome {
            self.run.warn(&format!(
                "the fit has ended, but that is not backed up: {fault}"
            ));
        }
    }

    fn say(&self, text: &str) {
        self.run.host.progress(Progress::Notice(&printable(text)));
    }
}

impl train::Backup for &FitBackup<'_> {
    fn read(&mut self) -> Result<Option<Saved>, Error> {
        self.run.relay.send(self.open())
    }

    fn stores_history(&self) -> bool {
        true
    }

    fn is_due(&mut self, event: Event, progress: &train::Progress) -> bool {
        self.resuming.take();
        let is_cancelled = self.run.host.is_cancelled();
        self.occasion.set(if is_cancelled {
            Occasion::Interruption
        } else {
            Occasion::Regular
        });
        let is_regular = self
            .options
            .frequency
            .is_some_and(|frequency| frequency.is_due(event, progress));
        let is_due = self.run.is_first_rank() && (is_cancelled || is_regular);
        // Whether another rank has stopped the fit is known only after this backup.
        self.has_moved_on
            .set(!is_due || self.run.engine.ranks().is_some());
        if is_due {
            self.collect_history(progress.history());
        }
        is_due
    }

    fn is_due_at_end(&mut self, progress: &train::Progress) -> bool {
        self.resuming.take();
        let epochs = progress
            .history()
            .iter()
            .next()
            .map_or(0, |(_, values)| values.len()) as u64;
        let was_extended = self
            .files
            .borrow()
            .recorded
            .ends
            .iter()
            .any(|&earlier| earlier != epochs);
        self.run.backups.borrow_mut().has_extended_fit |= was_extended;
        if !self.run.is_first_rank() {
            return false;
        }
        if !self.has_moved_on.get() {
            self.warn_of_failure_at_end(self.record_end(epochs));
            return false;
        }
        self.occasion.set(Occasion::End { epochs });
        self.collect_history(progress.history());
        true
    }

    fn write(&mut self, saved: Saved) -> Result<(), Error> {
        let outcome = self.store(saved);
        match self.occasion.get() {
            Occasion::Regular => self.run.relay.send(outcome),
            Occasion::Interruption => self
                .run
                .relay
                .send(outcome.and(Err(Fault::new(ErrorKind::Interrupted, "interrupted")))),
            Occasion::End { epochs } => {
                self.warn_of_failure_at_end(outcome.and_then(|()| self.record_end(epochs)));
                Ok(())
            }
        }
    }
}
