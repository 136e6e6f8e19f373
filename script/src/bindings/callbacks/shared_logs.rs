//! CSV logs that several fits, or several runs, append to.
//!
//! The first resumed fit cuts such a log back, and the later fits put their rows in again as the
//! script reaches them. But another run may have appended to the log since the kill. So the rows
//! that are cut are set aside in the backup folder, and when the script ends, those that none of
//! its fits has claimed go back into the log.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, Write};
use std::path::{Path, PathBuf};

use nnscript_io::formats::{unreadable, write_whole};

use super::backup::crc32;
use super::identity;
use crate::fault::Result;
use crate::runner::Run;

/// By the log's [`identity`].
#[derive(Default)]
pub(super) struct SharedLogs(BTreeMap<PathBuf, SharedLog>);

#[derive(Default)]
pub(super) struct SharedLog {
    /// Whether the log ends where an unbroken run's would by now, so that the next fit's rows
    /// belong at its end.
    pub is_in_step: bool,
    /// The rows that this script's fits wrote in earlier attempts.
    claimed: BTreeSet<Vec<u8>>,
    /// The file with the log's header and the rows that were cut, if there is one.
    set_aside: Option<PathBuf>,
}

impl SharedLogs {
    pub fn get(&mut self, log: &Path) -> &mut SharedLog {
        self.0.entry(identity(log)).or_default()
    }

    pub fn end_script(&mut self, run: &Run) {
        for (path, log) in std::mem::take(&mut self.0) {
            if let Some(set_aside) = &log.set_aside
                && let Err(error) = log.put_back(&path, set_aside)
            {
                let rows = set_aside.display();
                run.warn(&format!(
                    "cannot put the rows in {rows} back into {}: {error}",
                    path.display()
                ));
            }
        }
    }
}

impl SharedLog {
    pub fn claim(&mut self, text: &str) {
        self.claimed
            .extend(rows(text.as_bytes()).map(<[u8]>::to_vec));
    }

    /// Takes over the rows that an attempt which was killed had set aside.
    pub fn find_set_aside(&mut self, log: &Path, backup_dir: &Path) {
        if self.set_aside.is_none() {
            self.set_aside = Some(set_aside_path(log, backup_dir)).filter(|path| path.exists());
        }
    }

    /// Keeps the rows in `tail`, which is about to be cut from a log with this `header`.
    pub fn set_aside(
        &mut self,
        log: &Path,
        backup_dir: &Path,
        header: &[u8],
        tail: &[u8],
    ) -> Result<()> {
        let earlier = match &self.set_aside {
            Some(path) => fs::read(path).map_err(|error| unreadable(path, error))?,
            None => Vec::new(),
        };
        let earlier = earlier.strip_prefix(header).unwrap_or_default();
        let known: BTreeSet<&[u8]> = rows(earlier).collect();
        let new: Vec<&[u8]> = rows(tail)
            .filter(|row| !known.contains(row) && !self.claimed.contains(*row))
            .collect();
        if new.is_empty() {
            return Ok(());
        }
        let path = self
            .set_aside
            .clone()
            .unwrap_or_else(|| set_aside_path(log, backup_dir));
        write_whole(&path, |file| {
            file.write_all(&[header, earlier, &new.concat()].concat())
        })?;
        self.set_aside = Some(path);
        Ok(())
    }

    fn put_back(&self, log: &Path, set_aside: &Path) -> io::Result<()> {
        let text = fs::read(set_aside)?;
        let header = read_header(&text[..])?;
        // With another header, the log has been begun anew since.
        if let Some(logged) = fs::read(log)?.strip_prefix(&header[..]) {
            let present: BTreeSet<&[u8]> = rows(logged).collect();
            let is_missing = |row: &&[u8]| !present.contains(row) && !self.claimed.contains(*row);
            let missing: Vec<&[u8]> = rows(&text[header.len()..]).filter(is_missing).collect();

            let mut file = File::options().append(true).open(log)?;
            if !logged.is_empty() && !logged.ends_with(b"\n") {
                file.write_all(b"\n")?;
            }
            file.write_all(&missing.concat())?;
            file.sync_data()?;
        }
        fs::remove_file(set_aside)
    }
}

fn set_aside_path(log: &Path, backup_dir: &Path) -> PathBuf {
    backup_dir.join(format!(
        "set-aside-{:08x}.csv",
        crc32(log.as_os_str().as_encoded_bytes())
    ))
}

/// The whole lines of `text`, with their ends. A row has only numbers, so it is one line.
fn rows(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
        .filter(|row| row.ends_with(b"\n"))
}

/// A log's first line, or more where a quoted name has a line break in it.
pub(super) fn read_header(mut log: impl BufRead) -> io::Result<Vec<u8>> {
    let mut header = Vec::new();
    let mut is_in_quotes = false;
    loop {
        let start = header.len();
        let count = log.read_until(b'\n', &mut header)?;
        is_in_quotes ^= header[start..].iter().filter(|&&byte| byte == b'"').count() % 2 == 1;
        if count == 0 || !is_in_quotes {
            return Ok(header);
        }
    }
}
