//! A backup's copies of its fit's checkpoints, since another fit may save over those.
//!
//! A copy is a hard link where the file system allows. It then takes no space until the checkpoint
//! is replaced, which a save does by renaming a new file over it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use nnscript_io::formats::model::file;
use nnscript_io::formats::{make_parent, sync_parent, unreadable, unwritable, write_whole};

use super::record::{Entry, Record, RecordedCheckpoint};
use crate::fault::Result;
use crate::runner::Run;

#[derive(Default)]
pub(in crate::bindings::callbacks) struct CheckpointCopies {
    folder: PathBuf,
    /// By the checkpoint's file name, as the script gave it.
    copies: BTreeMap<String, RecordedCheckpoint>,
    /// The checkpoints that were saved since the last backup, each with its template.
    saved: BTreeMap<String, String>,
    /// Copies that only the backup before needs.
    outdated: Vec<PathBuf>,
}

impl CheckpointCopies {
    pub(super) fn new(folder: PathBuf, copies: BTreeMap<String, RecordedCheckpoint>) -> Self {
        let mut this = Self {
            folder,
            copies,
            ..Self::default()
        };
        // A kill may have left copies that no backup refers to.
        let needed: BTreeSet<PathBuf> = this
            .copies
            .values()
            .map(|it| this.path_of(it.copy))
            .collect();
        let found = fs::read_dir(&this.folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        this.outdated = found.filter(|path| !needed.contains(path)).collect();
        this
    }

    /// Puts the checkpoints of the `ModelCheckpoint` with this `template` as they were at the
    /// backup.
    pub fn restore(&self, template: &str, run: &Run) -> Result<()> {
        for (name, recorded) in self
            .copies
            .iter()
            .filter(|(_, recorded)| recorded.template == template)
        {
            run.tick()?;
            let copy = self.path_of(recorded.copy);
            // The backup before the last lacks the copies that the last replaced. The fit will save
            // those again.
            let Some(checksum) = file::stored_checksum(&copy) else {
                continue;
            };
            let path = run.admit(name)?;
            if file::stored_checksum(&path) != Some(checksum) {
                copy_whole(&copy, &path)?;
            }
        }
        Ok(())
    }

    pub fn note_saved(&mut self, template: &str, name: &str) {
        self.saved.insert(name.to_owned(), template.to_owned());
    }

    /// Before a backup: copies and records the checkpoints that were saved since the last.
    pub(super) fn update(&mut self, record: &mut Record, run: &Run) -> Result<()> {
        for (name, template) in std::mem::take(&mut self.saved) {
            // Someone may be clearing old checkpoints away as the fit goes on.
            let Ok(path) = run.admit(&name)?.canonicalize() else {
                continue;
            };
            let copy = record.unused_number();
            record.append(&Entry::Checkpoint {
                template: template.clone(),
                name: name.clone(),
                copy,
            })?;

            let target = self.path_of(copy);
            // One of this number can only be left from a record that was begun anew.
            if fs::remove_file(&target).is_ok() {
                self.outdated.retain(|outdated| *outdated != target);
            }
            match make_parent(&target).and_then(|()| fs::hard_link(&path, &target)) {
                Ok(()) => sync_parent(&target),
                Err(_) => copy_whole(&path, &target)?,
            }
            if let Some(replaced) = self
                .copies
                .insert(name, RecordedCheckpoint { template, copy })
            {
                self.outdated.push(self.path_of(replaced.copy));
            }
        }
        Ok(())
    }

    /// After a backup: deletes the copies that it does not need.
    pub(super) fn delete_outdated(&mut self) {
        for path in self.outdated.drain(..) {
            let _ = fs::remove_file(path);
        }
    }

    fn path_of(&self, copy: u64) -> PathBuf {
        self.folder.join(format!("{copy}.safetensors"))
    }
}

fn copy_whole(from: &Path, to: &Path) -> Result<()> {
    let mut source = File::open(from).map_err(|error| unreadable(from, error))?;
    make_parent(to).map_err(|error| unwritable(to, error))?;
    Ok(write_whole(to, |file| {
        io::copy(&mut source, file).map(drop)
    })?)
}
