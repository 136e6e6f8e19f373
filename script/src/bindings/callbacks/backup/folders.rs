//! What a script's backups have in common: the folders with their locks, the fits' numbers, and the
//! tidying up.
//!
//! A fit's backup outlives the fit. If the script is killed later on and run again, that is how it
//! knows not to train and log the same fit twice.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use nnscript_io::formats::{LockFile, unwritable};

use crate::bindings::callbacks::shared_logs::SharedLogs;
use crate::bindings::callbacks::{identity, last_part};
use crate::fault::{Fault, Result};
use crate::runner::Run;

/// Each lock is an open file, so a script with more folders than this holds the rest only while
/// their fits run. A second run of the script still stops at the first.
const MOST_LOCKS: usize = 64;

/// One of the files of a fit's backup.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    Latest,
    Previous,
    Checkpoints,
    Record,
}

impl Part {
    const ALL: [Self; 4] = [
        Self::Latest,
        Self::Previous,
        Self::Checkpoints,
        Self::Record,
    ];

    fn suffix(self) -> &'static str {
        match self {
            Self::Latest => "safetensors",
            Self::Previous => "previous.safetensors",
            Self::Checkpoints => "checkpoints",
            Self::Record => "jsonl",
        }
    }

    pub fn path(self, folder: &Path, number: usize) -> PathBuf {
        folder.join(format!("fit-{number}.{}", self.suffix()))
    }

    /// The fit's number and the part that a file is, or that it was to be when its writer was
    /// killed.
    fn parse(name: &str) -> Option<(usize, Self)> {
        let (number, suffix) = name.strip_prefix("fit-")?.split_once('.')?;
        let is_it = |part: &Self| {
            suffix == part.suffix()
                || (suffix.starts_with(part.suffix()) && suffix.ends_with(".partial"))
        };
        Some((number.parse().ok()?, Self::ALL.into_iter().find(is_it)?))
    }
}

/// How a script, or one input at the prompt, came to its end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ScriptEnd {
    Success,
    Error,
    /// Ctrl-C, or one of the host's limits.
    Stopped,
}

pub(crate) struct Backups {
    /// The engine's seed when the run began.
    pub(super) run_seed: u64,
    /// Whether one of the fits so far was extended after it had ended, which changed all later
    /// random numbers.
    pub(super) has_extended_fit: bool,
    pub(in crate::bindings::callbacks) logs: SharedLogs,
    /// This and the next are by the folder's [`identity`].
    folders: BTreeMap<PathBuf, Folder>,
    locks: BTreeMap<PathBuf, LockFile>,
    /// There are several if a callback has a fit of its own.
    running_fits: usize,
}

/// The fits that have used one folder. A script that is run again numbers them again, so each finds
/// its own backup.
#[derive(Default)]
pub(super) struct Folder {
    path: PathBuf,
    /// The fits that have ended.
    finished: usize,
    /// Those of them that belong to earlier inputs at the prompt, and have been dealt with.
    tidied: usize,
    /// Those with `delete_checkpoint: false`.
    kept: BTreeSet<usize>,
    /// The last fit, if it failed. The next takes its number, and so goes on from its backup.
    pub failure: Option<Failure>,
    /// Whether a fit has a log that would have to be undone before it could run again.
    has_logs: bool,
    is_fitting: bool,
    /// Whether this script has locked it, as only the rank that writes does.
    is_in_use: bool,
    /// The highest number of a backup of version 1, once the folder has been searched for one.
    last_of_version_1: Option<usize>,
}

/// The engine's seed when a fit was first called, and when it last failed.
#[derive(Clone, Copy)]
pub(super) struct Failure {
    pub seed_at_call: u64,
    pub seed_after: u64,
}

impl Backups {
    pub fn new(run_seed: u64) -> Self {
        Self {
            run_seed,
            has_extended_fit: false,
            logs: SharedLogs::default(),
            folders: BTreeMap::new(),
            locks: BTreeMap::new(),
            running_fits: 0,
        }
    }

    pub(super) fn folder(&mut self, path: &Path) -> &mut Folder {
        let new = || Folder {
            path: path.to_owned(),
            ..Folder::default()
        };
        self.folders.entry(identity(path)).or_insert_with(new)
    }

    /// Keeps other processes out of a folder until the script ends.
    pub(super) fn lock(&mut self, folder: &Path) -> Result<()> {
        let key = identity(folder);
        if self.locks.contains_key(&key) {
            return Ok(());
        }
        let lock =
            LockFile::acquire(&key.join("lock")).map_err(|error| unwritable(folder, error))?;
        let Some(lock) = lock else {
            let message = format!(
                "cannot use the backup folder {}: another run is using it",
                folder.display()
            );
            return Err(Fault::file(message)
                .help("wait for it to end, or give this run another backup_dir"));
        };
        self.locks.insert(key, lock);
        Ok(())
    }

    pub(super) fn begin_fit(&mut self, run: &Run, path: &Path, deletes: bool) -> Result<()> {
        let folder = self.folder(path);
        if folder.is_fitting {
            let message = format!(
                "a fit inside another cannot share its backup folder {}",
                path.display()
            );
            return Err(Fault::argument(message).help("give it another backup_dir"));
        }
        folder.is_fitting = true;
        folder.is_in_use = run.is_first_rank();
        let number = folder.next_number();
        if deletes {
            folder.kept.remove(&number);
        } else {
            folder.kept.insert(number);
        }
        self.running_fits += 1;
        Ok(())
    }

    pub(super) fn end_fit(
        &mut self,
        run: &Run,
        path: &Path,
        has_logs: bool,
        failure: Option<Failure>,
    ) {
        self.running_fits -= 1;
        let is_nested = self.running_fits > 0;
        let folder = self.folder(path);
        folder.is_fitting = false;
        folder.has_logs |= has_logs;
        folder.failure = failure;
        if failure.is_none() {
            folder.finished += 1;
            // A resumed fit does not repeat its callbacks' fits, so theirs would get other numbers.
            if is_nested {
                folder.delete(run, &Part::ALL);
                folder.tidied = folder.finished;
            }
        }
        if self.locks.len() > MOST_LOCKS {
            self.locks.remove(&identity(path));
        }
    }

    /// Deletes the backups in a trial's `folders`, since nothing resumes a trial that is over.
    pub fn end_trial(&mut self, run: &Run, folders: &BTreeSet<PathBuf>, has_journal: bool) {
        for path in folders {
            let folder = self.folder(path);
            if folder.failure.take().is_some() {
                folder.finished += 1;
            }
            folder.delete(run, &[Part::Latest, Part::Previous, Part::Checkpoints]);
            self.locks.remove(&identity(path));
        }
        for path in folders {
            // With no journal, a search that is run again repeats the trial.
            let folder = self.folder(path);
            if has_journal || !folder.has_logs {
                folder.delete(run, &[Part::Record]);
                folder.remove_if_empty();
                self.folders.remove(&identity(path));
            }
        }
    }

    /// Deletes the backups that no later run should go on from, and unlocks the folders.
    pub fn end_script(&mut self, run: &Run, end: ScriptEnd) {
        self.logs.end_script(run);
        let mut folders: Vec<&mut Folder> = self
            .folders
            .values_mut()
            .filter(|it| it.is_in_use)
            .collect();
        let has_failed_fit = folders.iter().any(|folder| folder.failure.is_some());
        // After an error outside the fits, the script will be changed, perhaps in ways that no
        // backup would notice.
        let will_resume = end == ScriptEnd::Stopped || (end == ScriptEnd::Error && has_failed_fit);
        let is_complete = end == ScriptEnd::Success && !has_failed_fit;
        if !will_resume {
            for folder in &folders {
                folder.delete(run, &[Part::Latest, Part::Previous, Part::Checkpoints]);
            }
            // The records go last, so that after a kill in between the fits run again over their
            // own logs.
            for folder in folders
                .iter()
                .filter(|folder| is_complete || !folder.has_logs)
            {
                folder.delete(run, &[Part::Record]);
            }
        }
        self.locks.clear();
        // One folder may be inside another.
        for folder in folders.iter_mut().rev() {
            folder.remove_if_empty();
            if is_complete {
                folder.tidied = folder.finished;
            }
            folder.is_in_use = false;
            folder.last_of_version_1 = None;
        }
    }
}

impl Folder {
    pub fn next_number(&self) -> usize {
        self.finished + 1
    }

    /// Whether a fit after the next has a backup of version 1, which comes without a record.
    pub fn has_later_backup_of_version_1(&mut self) -> bool {
        let path = &self.path;
        let last = *self.last_of_version_1.get_or_insert_with(|| {
            let backups = parts_in(path).filter(|&(_, part, _)| part == Part::Latest);
            let numbers = backups.map(|(number, ..)| number);
            numbers
                .filter(|&number| !Part::Record.path(path, number).exists())
                .max()
                .unwrap_or(0)
        });
        last > self.next_number()
    }

    /// The fits whose backups are still to be deleted, unless they are kept.
    fn untidied(&self) -> RangeInclusive<usize> {
        self.tidied + 1..=self.finished
    }

    fn delete(&self, run: &Run, parts: &[Part]) {
        if !self.is_in_use {
            return;
        }
        let is_due = |number| self.untidied().contains(&number) && !self.kept.contains(&number);
        let found: Vec<_> = parts_in(&self.path)
            .filter(|&(number, ..)| is_due(number))
            .collect();
        for wanted in parts {
            for (.., path) in found.iter().filter(|(_, part, _)| part == wanted) {
                let outcome = if path.is_dir() {
                    fs::remove_dir_all(path)
                } else {
                    fs::remove_file(path)
                };
                // The script's result is worth more than a tidy folder.
                if let Err(error) = outcome
                    && error.kind() != io::ErrorKind::NotFound
                {
                    run.warn(&format!(
                        "cannot delete the backup {}: {error}",
                        path.display()
                    ));
                }
            }
        }
    }

    fn remove_if_empty(&self) {
        if self.is_in_use {
            let _ = fs::remove_dir(&self.path);
        }
    }
}

/// The backups' files in a folder, each with its fit's number.
fn parts_in(folder: &Path) -> impl Iterator<Item = (usize, Part, PathBuf)> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| {
            let path = entry.path();
            let (number, part) = Part::parse(&last_part(&path))?;
            Some((number, part, path))
        })
}
