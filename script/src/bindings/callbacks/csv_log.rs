//! Keras's `CSVLogger`: a row for each epoch, on disk as soon as the epoch ends.
//!
//! With a backup, each row goes into the fit's record first. A resumed fit cuts the log back to
//! where its own rows begin, and puts in those that its backup has.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

use nnscript_core::train::{Callback, CallbackState, Event, Progress};
use nnscript_io::formats::csv::{guarded, unguarded};
use nnscript_io::formats::{make_parent, unwritable};
use nnscript_io::table::number_text;
use nnscript_nn::binding::validation_names;

use super::backup::{Entry, FitFiles, LogStart, RecordedLog, crc32};
use super::shared_logs::read_header;
use super::{last_part, reopen};
use crate::fault::{Fault, Result};
use crate::runner::Run;

/// A log is recognised by this many bytes before a fit's rows. Reading all would take longer with
/// each fit.
const CHECKED_BYTES: u64 = 1024;
/// Enough for most headers in one read.
const HEADER_BUFFER_BYTES: usize = 256;

#[derive(Clone)]
pub(in crate::bindings) struct CsvLog {
    pub path: PathBuf,
    pub separator: u8,
    pub append: bool,
}

impl CsvLog {
    pub(super) fn start<'a>(
        &'a self,
        run: &'a Run,
        backup: Option<&'a RefCell<FitFiles>>,
    ) -> Logger<'a> {
        Logger {
            log: self,
            run,
            backup,
            key: String::new(),
            file: None,
            columns: Vec::new(),
            recorded: RecordedLog::default(),
            length_in_version_1: None,
            is_in_step: false,
        }
    }

    fn failed(&self, error: impl std::fmt::Display) -> Fault {
        unwritable(&self.path, error).into()
    }

    fn line(&self, cells: impl IntoIterator<Item = String>) -> Result<String> {
        let mut writer = csv::WriterBuilder::new()
            .delimiter(self.separator)
            .from_writer(Vec::new());
        writer
            .write_record(cells)
            .map_err(|error| self.failed(error))?;
        let line = writer.into_inner().map_err(|error| self.failed(error))?;
        Ok(String::from_utf8_lossy(&line).into_owned())
    }

    fn header_line(&self, columns: &[String]) -> Result<String> {
        self.line(columns.iter().cloned().map(guarded))
    }

    fn columns_in(&self, header: &[u8]) -> Result<Vec<String>> {
        let mut reader = csv::ReaderBuilder::new()
            .delimiter(self.separator)
            .from_reader(header);
        let names = reader.headers().map_err(|error| self.failed(error))?;
        Ok(names
            .iter()
            .map(|name| unguarded(name).to_owned())
            .collect())
    }

    /// A pipe or a terminal has no length, and is never read or cut.
    fn length(&self) -> u64 {
        self.path
            .metadata()
            .ok()
            .filter(|about| about.is_file())
            .map_or(0, |about| about.len())
    }

    fn header(&self) -> Result<Vec<u8>> {
        if self.length() == 0 {
            return Ok(Vec::new());
        }
        let header = File::open(&self.path)
            .and_then(|file| read_header(BufReader::with_capacity(HEADER_BUFFER_BYTES, file)));
        header.map_err(|error| self.failed(error))
    }

    fn read(&self, start: u64, end: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if start < end {
            let mut read = || -> io::Result<usize> {
                let mut file = File::open(&self.path)?;
                file.seek(SeekFrom::Start(start))?;
                file.take(end - start).read_to_end(&mut bytes)
            };
            read().map_err(|error| self.failed(error))?;
        }
        Ok(bytes)
    }

    fn cut(&self, length: u64) -> Result<()> {
        if self.length() > length {
            reopen(&self.path, length).map_err(|error| self.failed(error))?;
        }
        Ok(())
    }

    fn start_at(&self, offset: u64) -> Result<LogStart> {
        let before = self.read(offset.saturating_sub(CHECKED_BYTES), offset)?;
        Ok(LogStart {
            offset,
            checksum: crc32(&before),
        })
    }
}

/// The log of one fit.
pub(super) struct Logger<'a> {
    log: &'a CsvLog,
    run: &'a Run,
    backup: Option<&'a RefCell<FitFiles>>,
    /// What the fit's record knows this log by.
    key: String,
    file: Option<File>,
    /// Empty until the file has a header.
    columns: Vec<String>,
    recorded: RecordedLog,
    /// All that a backup of version 1 knows of the log.
    length_in_version_1: Option<u64>,
    /// Whether the log is known to have nothing in it from fits that are still to come.
    is_in_step: bool,
}

impl Callback for Logger<'_> {
    fn on(&mut self, event: Event, progress: &mut Progress) -> nnscript_core::Result<()> {
        if self
            .backup
            .is_some_and(|backup| backup.borrow().is_read_only)
        {
            return Ok(());
        }
        let outcome = match event {
            Event::TrainBegin => self.begin(progress),
            Event::BatchBegin => self.open(progress),
            Event::EpochEnd => self.open(progress).and_then(|()| self.write_row(progress)),
            Event::TrainEnd if self.is_in_step => {
                self.run
                    .backups
                    .borrow_mut()
                    .logs
                    .get(&self.log.path)
                    .is_in_step = true;
                Ok(())
            }
            _ => Ok(()),
        };
        self.run.relay.send(outcome)
    }

    /// It has no numbers, but the key lets a backup of version 1 give its own.
    fn state(&self) -> Option<CallbackState> {
        Some(CallbackState::new(
            format!("CSVLogger to {}", last_part(&self.log.path)),
            [],
        ))
    }

    fn restore(&mut self, state: CallbackState) -> nnscript_core::Result<()> {
        self.length_in_version_1 = state.numbers.first().map(|&length| length as u64);
        Ok(())
    }
}

impl Logger<'_> {
    fn begin(&mut self, progress: &Progress) -> Result<()> {
        if let Some(backup) = self.backup {
            let mut backup = backup.borrow_mut();
            backup.has_logs |= self.log.append;
            self.key = backup.key(&last_part(&self.log.path));
            self.recorded = backup.recorded.logs.remove(&self.key).unwrap_or_default();
            // What no record has could not be put back, so the log is left alone unless there are
            // epochs to log.
            if backup.is_resumed
                && (self.recorded.start.is_none() || self.length_in_version_1.is_some())
            {
                return Ok(());
            }
        }
        self.open(progress)
    }

    fn open(&mut self, progress: &Progress) -> Result<()> {
        if self.file.is_some() {
            return Ok(());
        }
        let log = self.log;
        let file = make_parent(&log.path)
            .and_then(|()| File::options().create(true).append(true).open(&log.path));
        let mut file = file.map_err(|error| log.failed(error))?;
        let missing = match self.backup {
            Some(backup) => {
                let backup = &mut backup.borrow_mut();
                if let Some(length) = self.length_in_version_1 {
                    self.recorded = self.record_version_1(length, progress.epoch(), backup)?;
                }
                self.rewind(backup)?
            }
            None if log.append => self.end_last_line()?,
            None => {
                log.cut(0)?;
                String::new()
            }
        };
        file.write_all(missing.as_bytes())
            .map_err(|error| log.failed(error))?;
        let header = match log.length() {
            // A pipe cannot be read back, but has only what was just written.
            0 => missing.into_bytes(),
            _ => log.header()?,
        };
        self.columns = log.columns_in(&header)?;
        self.file = Some(file);
        Ok(())
    }

    /// The line break that a log lacks after a full disk or an editor, if it does.
    fn end_last_line(&self) -> Result<String> {
        let length = self.log.length();
        let last = self.log.read(length.saturating_sub(1), length)?;
        Ok(if last.is_empty() || last == b"\n" {
            String::new()
        } else {
            "\n".to_owned()
        })
    }

    /// Cuts from the log what it did not have at the backup, and gives what it had but now lacks.
    fn rewind(&mut self, backup: &mut FitFiles) -> Result<String> {
        let log = self.log;
        let mut backups = self.run.backups.borrow_mut();
        let shared = backups.logs.get(&log.path);
        shared.claim(&self.recorded.rows);
        shared.claim(&self.recorded.cancelled_rows);
        shared.find_set_aside(&log.path, &backup.backup_dir);
        let was_in_step = std::mem::take(&mut shared.is_in_step);

        let own_header = log.header_line(&self.recorded.columns)?;
        self.drop_torn_header(&own_header)?;
        let header = log.header()?;
        // Rows would not fit under other columns. If there are more to log, that is an error.
        let fits = header.is_empty()
            || self.recorded.columns.is_empty()
            || log.columns_in(&header)? == self.recorded.columns;
        let known_start = match self.recorded.start {
            _ if !log.append => Some(0),
            Some(start) if fits && !was_in_step && log.start_at(start.offset)? == start => {
                Some(start.offset.max(header.len() as u64))
            }
            _ => None,
        };
        self.is_in_step = was_in_step || known_start.is_some();
        let start = known_start.unwrap_or(log.length());
        let new_start = log.start_at(start)?;
        if self.recorded.start != Some(new_start) {
            backup.record.append(&Entry::LogStart {
                log: self.key.clone(),
                start: new_start,
            })?;
        }

        let rows = std::mem::take(&mut self.recorded.rows);
        let wanted = match start {
            0 if !rows.is_empty() => own_header + rows.as_str(),
            _ if fits => rows,
            _ => String::new(),
        };
        // Rows that are in their place stay there, so running a finished script again writes as
        // little as it can.
        let end = start + wanted.len() as u64;
        let is_in_place = log.read(start, end.min(log.length()))? == wanted.as_bytes();
        let kept = if is_in_place { end } else { start };
        if log.append {
            shared.set_aside(
                &log.path,
                &backup.backup_dir,
                &header,
                &log.read(kept, log.length())?,
            )?;
        }
        log.cut(kept)?;
        let mut missing = self.end_last_line()?;
        if !is_in_place {
            missing.push_str(&wanted);
        }
        Ok(missing)
    }

    /// Empties the log if this fit began it, and got no further than a part of the header.
    fn drop_torn_header(&self, own_header: &str) -> Result<()> {
        let began_log = self.recorded.start.is_some_and(|start| start.offset == 0);
        let header = self.log.header()?;
        if began_log
            && header.len() < own_header.len()
            && own_header.as_bytes().starts_with(&header)
        {
            self.log.cut(0)?;
        }
        Ok(())
    }

    /// Records what the log had when it was `length` bytes long, at the start of `epoch`, in whole
    /// rows.
    fn record_version_1(
        &self,
        length: u64,
        epoch: usize,
        backup: &mut FitFiles,
    ) -> Result<RecordedLog> {
        let log = self.log;
        let mut text = log.read(0, length.min(log.length()))?;
        text.truncate(
            text.iter()
                .rposition(|&byte| byte == b'\n')
                .map_or(0, |last| last + 1),
        );
        if log.append {
            // Where this fit's rows begin is not known, so it goes on as if those before were
            // another's.
            let start = log.start_at(text.len() as u64)?;
            backup.record.append(&Entry::LogStart {
                log: self.key.clone(),
                start,
            })?;
            // The rows that follow are this fit's for as long as they go on counting its epochs.
            let tail = String::from_utf8_lossy(&log.read(start.offset, log.length())?).into_owned();
            let is_own = |(row, epoch): &(&str, usize)| {
                row.starts_with(&format!("{epoch}{}", log.separator as char))
            };
            let cancelled_rows = tail
                .split_inclusive('\n')
                .zip(epoch..)
                .take_while(is_own)
                .map(|(row, _)| row)
                .collect();
            return Ok(RecordedLog {
                start: Some(start),
                cancelled_rows,
                ..RecordedLog::default()
            });
        }
        let header = read_header(&text[..]).map_err(|error| log.failed(error))?;
        let columns = log.columns_in(&header)?;
        let rows = String::from_utf8_lossy(&text[header.len()..]).into_owned();
        backup.record.append(&Entry::LogColumns {
            log: self.key.clone(),
            names: columns.clone(),
        })?;
        backup.record.append(&Entry::LogRows {
            log: self.key.clone(),
            text: rows.clone(),
        })?;
        Ok(RecordedLog {
            columns,
            rows,
            ..RecordedLog::default()
        })
    }

    fn write_row(&mut self, progress: &Progress) -> Result<()> {
        let log = self.log;
        let logs = progress.logs()?;
        let mut cells: Vec<(&str, Option<f64>)> = logs
            .iter()
            .map(|(name, value)| (name, Some(value)))
            .collect();
        // With `validation_freq`, some epochs lack these.
        let validated = validation_names(progress);
        cells.extend(
            validated
                .iter()
                .filter(|name| logs.get(name).is_none())
                .map(|name| (&**name, None)),
        );
        cells.sort_by_key(|&(name, _)| name);
        cells.insert(0, ("epoch", Some(progress.epoch() as f64)));
        let names: Vec<String> = cells.iter().map(|&(name, _)| name.to_owned()).collect();
        if !self.columns.is_empty() && self.columns != names {
            let why = format!(
                "its columns are {:?}, but this fit logs {names:?}",
                self.columns
            );
            return Err(log
                .failed(why)
                .help("log to another file, or without append"));
        }
        let mut text = log.line(
            cells
                .iter()
                .map(|&(_, value)| value.map_or("NA".into(), number_text)),
        )?;

        if let Some(backup) = self.backup {
            let record = &mut backup.borrow_mut().record;
            if self.recorded.columns != names {
                record.append(&Entry::LogColumns {
                    log: self.key.clone(),
                    names: names.clone(),
                })?;
                self.recorded.columns.clone_from(&names);
            }
            record.append(&Entry::LogRows {
                log: self.key.clone(),
                text: text.clone(),
            })?;
        }
        if self.columns.is_empty() {
            text.insert_str(0, &log.header_line(&names)?);
            self.columns = names;
        }
        let Some(file) = &mut self.file else {
            return Ok(());
        };
        file.write_all(text.as_bytes())
            .map_err(|error| log.failed(error))
    }
}
