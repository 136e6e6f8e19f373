//! A fit's record, `fit-N.jsonl`: all of a backup that grows with the epochs, so that it is written
//! only once.
//!
//! The record is only ever appended to, and each backup holds a [`Mark`] that says how much of it
//! counts. What came after the mark is done again when the fit resumes, so a `rewind` entry then
//! cancels it:
//!
//! ```text
//! header, log_start, log_rows, history | log_rows | rewind | log_rows, history, end
//!                                      ^ mark     ^ killed and resumed         ^ the next mark
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use flate2::Crc;
use nnscript_core::config::Value;
use nnscript_io::formats::model::file::BACKUP_VERSION;
use nnscript_io::formats::{json, unreadable, unwritable};
use serde_json::{Value as Json, json};

use crate::bindings::callbacks::reopen;
use crate::fault::Result;

const FORMAT: &str = "nnscript fit";

/// The length of a record's first part, with its CRC-32.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub length: u64,
    pub checksum: u32,
}

/// Where a fit's random numbers come from.
#[derive(Clone, Copy, Default)]
pub(super) struct Seeds {
    /// The seed that the run began with, which users know.
    pub run: u64,
    /// The engine's seed when the fit was called, which follows from that and from all that was
    /// drawn since.
    pub fit: u64,
}

/// Where a fit's rows begin in a CSV log.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::bindings::callbacks) struct LogStart {
    pub offset: u64,
    /// Of the last bytes before the offset, to tell whether it is still the same file.
    pub checksum: u32,
}

/// A `log` or a `board` is a key from [`FitFiles::key`](super::FitFiles::key).
pub(in crate::bindings::callbacks) enum Entry {
    // These count wherever they are, so that a fit which was killed before its first backup can be
    // undone.
    LogStart {
        log: String,
        start: LogStart,
    },
    LogColumns {
        log: String,
        names: Vec<String>,
    },
    EventFiles {
        board: String,
        began: u64,
    },
    End {
        epochs: u64,
        is_kept: bool,
    },
    // These count only before the mark.
    History {
        name: String,
        values: Vec<f64>,
    },
    LogRows {
        log: String,
        text: String,
    },
    Checkpoint {
        template: String,
        name: String,
        copy: u64,
    },
    Rewind {
        to: u64,
    },
}

/// What earlier attempts at a fit have recorded.
#[derive(Default)]
pub(in crate::bindings::callbacks) struct Recorded {
    pub logs: BTreeMap<String, RecordedLog>,
    /// For each `TensorBoard`, the time that names its files.
    pub event_files: BTreeMap<String, u64>,
    /// By the checkpoint's file name.
    pub(super) checkpoints: BTreeMap<String, RecordedCheckpoint>,
    /// There are none if there is no record.
    pub(super) seeds: Option<Seeds>,
    pub(super) history: Vec<(String, Vec<f64>)>,
    /// The epochs that the fit has ended after. There are several if it was extended.
    pub(super) ends: Vec<u64>,
    /// Whether it last ended with `delete_checkpoint: false`.
    pub(super) is_kept: bool,
}

#[derive(Default)]
pub(in crate::bindings::callbacks) struct RecordedLog {
    pub start: Option<LogStart>,
    pub columns: Vec<String>,
    /// The rows up to the backup.
    pub rows: String,
    /// Those of epochs that came after a backup, and so are run again.
    pub cancelled_rows: String,
}

pub(super) struct RecordedCheckpoint {
    /// The `filepath` of the `ModelCheckpoint` that saved it.
    pub template: String,
    /// The number of its copy in the backup.
    pub copy: u64,
}

/// Writes a record. It touches no file until there is something to add, so a refused backup stays
/// as it is.
#[derive(Default)]
pub(in crate::bindings::callbacks) struct Record {
    path: PathBuf,
    seeds: Seeds,
    file: Option<File>,
    length: u64,
    checksum: Crc,
    /// The `rewind` entry that has to come before any other.
    rewind_to: Option<u64>,
}

impl Record {
    /// A record that takes the place of any at `path`.
    pub(super) fn new(path: &Path, seeds: Seeds) -> Self {
        Self {
            path: path.to_owned(),
            seeds,
            ..Self::default()
        }
    }

    /// Reads the record at `path`, to go on from `mark`, or with none from the fit's beginning.
    pub(super) fn open(path: &Path, seeds: Seeds, mark: Option<Mark>) -> Result<(Self, Recorded)> {
        let text = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && mark.is_none() => Vec::new(),
            text => text.map_err(|error| unreadable(path, error))?,
        };
        let mut record = Self::new(path, seeds);
        let mut recorded = Recorded::default();
        let mut entries = Vec::new();
        // A kill may have torn the last line. Damage before the mark shows in the checksum.
        for line in text
            .split_inclusive(|&byte| byte == b'\n')
            .filter(|line| line.ends_with(b"\n"))
        {
            let json: Json = serde_json::from_slice(line).unwrap_or_default();
            if recorded.seeds.is_none() {
                let Some(seeds) = seeds_from_header(&json) else {
                    break;
                };
                recorded.seeds = Some(seeds);
            } else {
                let Some(entry) = Entry::from_json(&json) else {
                    break;
                };
                entries.push((record.length, entry));
            }
            record.length += line.len() as u64;
            record.checksum.update(line);
        }
        if let Some(mark) = mark
            && (mark.length > record.length
                || crc32(&text[..mark.length as usize]) != mark.checksum)
        {
            return Err(unreadable(path, "it is damaged, or belongs to another backup").into());
        }
        let counted = mark.map_or(0, |mark| mark.length);
        record.rewind_to = (record.length > counted).then_some(counted);
        recorded.take_in(entries, counted);
        Ok((record, recorded))
    }

    pub fn append(&mut self, entry: &Entry) -> Result<()> {
        self.write_lines(Some(entry))
    }

    /// A number that no earlier entry has, even a cancelled one.
    pub(super) fn unused_number(&self) -> u64 {
        self.length
    }

    /// Makes all that has been appended outlast a power cut, for a backup to refer to.
    pub(super) fn sync(&mut self) -> Result<Mark> {
        self.write_lines(None)?;
        if let Some(file) = &self.file {
            file.sync_data()
                .map_err(|error| unwritable(&self.path, error))?;
        }
        Ok(Mark {
            length: self.length,
            checksum: self.checksum.sum(),
        })
    }

    fn write_lines(&mut self, entry: Option<&Entry>) -> Result<()> {
        let mut lines = Vec::new();
        if self.length == 0 {
            lines.push(header(self.seeds));
        }
        lines.extend(self.rewind_to.map(|to| Entry::Rewind { to }.to_json()));
        lines.extend(entry.map(Entry::to_json));
        let text: String = lines.iter().map(|line| format!("{line}\n")).collect();

        // After a failure the file is opened anew, which drops what was half written.
        let failed = |error| unwritable(&self.path, error);
        let mut file = match self.file.take() {
            Some(file) => file,
            None => reopen(&self.path, self.length).map_err(failed)?,
        };
        file.write_all(text.as_bytes()).map_err(failed)?;
        self.file = Some(file);
        self.length += text.len() as u64;
        self.checksum.update(text.as_bytes());
        self.rewind_to = None;
        Ok(())
    }
}

pub(in crate::bindings::callbacks) fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = Crc::new();
    crc.update(bytes);
    crc.sum()
}

impl Recorded {
    /// Takes in the entries, each with its offset. The record's first `counted` bytes are before
    /// the mark.
    fn take_in(&mut self, entries: Vec<(u64, Entry)>, mut counted: u64) {
        // From the back, since a rewind cancels what is before it.
        let mut judged = Vec::new();
        for (offset, entry) in entries.into_iter().rev() {
            let counts = offset < counted;
            if counts && let Entry::Rewind { to } = entry {
                counted = to;
            }
            judged.push((entry, counts));
        }
        for (entry, counts) in judged.into_iter().rev() {
            match entry {
                Entry::LogStart { log, start } => {
                    self.logs.entry(log).or_default().start = Some(start)
                }
                Entry::LogColumns { log, names } => {
                    self.logs.entry(log).or_default().columns = names
                }
                Entry::EventFiles { board, began } => {
                    self.event_files.insert(board, began);
                }
                Entry::End { epochs, is_kept } => {
                    self.ends.push(epochs);
                    self.is_kept = is_kept;
                }
                Entry::LogRows { log, text } if counts => {
                    self.logs.entry(log).or_default().rows += &text
                }
                Entry::LogRows { log, text } => {
                    self.logs.entry(log).or_default().cancelled_rows += &text
                }
                Entry::History { name, values } if counts => {
                    match self.history.iter_mut().find(|(known, _)| *known == name) {
                        Some((_, series)) => series.extend(values),
                        None => self.history.push((name, values)),
                    }
                }
                Entry::Checkpoint {
                    template,
                    name,
                    copy,
                } if counts => {
                    self.checkpoints
                        .insert(name, RecordedCheckpoint { template, copy });
                }
                Entry::History { .. } | Entry::Checkpoint { .. } | Entry::Rewind { .. } => {}
            }
        }
    }
}

fn header(seeds: Seeds) -> Json {
    json!({
        "format": FORMAT,
        "version": BACKUP_VERSION,
        "run_seed": seeds.run,
        "fit_seed": seeds.fit,
    })
}

fn seeds_from_header(header: &Json) -> Option<Seeds> {
    if header["format"] != FORMAT || header["version"] != BACKUP_VERSION {
        return None;
    }
    Some(Seeds {
        run: header["run_seed"].as_u64()?,
        fit: header["fit_seed"].as_u64()?,
    })
}

impl Entry {
    fn to_json(&self) -> Json {
        match self {
            Self::LogStart { log, start } => {
                json!({
                    "entry": "log_start",
                    "log": log,
                    "offset": start.offset,
                    "crc32": start.checksum,
                })
            }
            Self::LogColumns { log, names } => {
                json!({ "entry": "log_columns", "log": log, "names": names })
            }
            Self::EventFiles { board, began } => {
                json!({ "entry": "event_files", "board": board, "began": began })
            }
            Self::End { epochs, is_kept } => {
                json!({ "entry": "end", "epochs": epochs, "kept": is_kept })
            }
            Self::History { name, values } => {
                let values: Json = values.iter().map(|&value| number_to_json(value)).collect();
                json!({ "entry": "history", "name": name, "values": values })
            }
            Self::LogRows { log, text } => json!({ "entry": "log_rows", "log": log, "text": text }),
            Self::Checkpoint {
                template,
                name,
                copy,
            } => {
                json!({ "entry": "checkpoint", "template": template, "name": name, "copy": copy })
            }
            Self::Rewind { to } => json!({ "entry": "rewind", "to": to }),
        }
    }

    fn from_json(json: &Json) -> Option<Self> {
        let text = |key: &str| json[key].as_str().map(str::to_owned);
        let whole = |key: &str| json[key].as_u64();
        Some(match json["entry"].as_str()? {
            "log_start" => {
                let start = LogStart {
                    offset: whole("offset")?,
                    checksum: whole("crc32")?.try_into().ok()?,
                };
                Self::LogStart {
                    log: text("log")?,
                    start,
                }
            }
            "log_columns" => {
                let names = serde_json::from_value(json["names"].clone()).ok()?;
                Self::LogColumns {
                    log: text("log")?,
                    names,
                }
            }
            "event_files" => Self::EventFiles {
                board: text("board")?,
                began: whole("began")?,
            },
            "end" => Self::End {
                epochs: whole("epochs")?,
                is_kept: json["kept"].as_bool()?,
            },
            "history" => {
                let values = json["values"].as_array()?.iter().map(number_from_json);
                Self::History {
                    name: text("name")?,
                    values: values.collect::<Option<_>>()?,
                }
            }
            "log_rows" => Self::LogRows {
                log: text("log")?,
                text: text("text")?,
            },
            "checkpoint" => Self::Checkpoint {
                template: text("template")?,
                name: text("name")?,
                copy: whole("copy")?,
            },
            "rewind" => Self::Rewind { to: whole("to")? },
            _ => return None,
        })
    }
}

/// JSON has no infinity or NaN, so these are spelled as in a model file.
fn number_to_json(number: f64) -> Json {
    json::from_value(&Value::Float(number)).unwrap_or_default()
}

fn number_from_json(json: &Json) -> Option<f64> {
    match json::to_value(json.clone()) {
        Value::Float(number) => Some(number),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loss(value: f64) -> Entry {
        Entry::History {
            name: "loss".into(),
            values: vec![value],
        }
    }

    fn open(path: &Path, mark: Option<Mark>) -> (Record, Vec<f64>) {
        let (record, recorded) = Record::open(path, Seeds::default(), mark).unwrap();
        (
            record,
            recorded
                .history
                .into_iter()
                .flat_map(|(_, values)| values)
                .collect(),
        )
    }

    #[test]
    fn what_follows_a_mark_is_cancelled_wherever_the_file_was_cut() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("fit-1.jsonl");
        let (mut record, _) = open(&path, None);
        record.append(&loss(1.0)).unwrap();
        let first = record.sync().unwrap();
        record.append(&loss(2.0)).unwrap();
        drop(record);
        let text = fs::read(&path).unwrap();

        for length in first.length as usize..=text.len() {
            fs::write(&path, &text[..length]).unwrap();
            let (mut record, losses) = open(&path, Some(first));
            assert_eq!(losses, [1.0]);
            record.append(&loss(f64::INFINITY)).unwrap();
            let second = record.sync().unwrap();
            assert_eq!(open(&path, Some(second)).1, [1.0, f64::INFINITY]);
            assert_eq!(open(&path, Some(first)).1, [1.0]);
            assert!(open(&path, None).1.is_empty());
        }
    }

    #[test]
    fn any_change_before_the_mark_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("fit-1.jsonl");
        let (mut record, _) = open(&path, None);
        record.append(&loss(1.5)).unwrap();
        let mark = record.sync().unwrap();
        drop(record);
        let text = fs::read(&path).unwrap();

        for at in 0..text.len() {
            let mut flipped = text.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &text[..at]] {
                fs::write(&path, damaged).unwrap();
                assert!(
                    Record::open(&path, Seeds::default(), Some(mark)).is_err(),
                    "at byte {at}"
                );
            }
        }
    }
}
