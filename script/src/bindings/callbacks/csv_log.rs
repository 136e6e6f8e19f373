//! Keras's `CSVLogger`: a row for each epoch, on disk as soon as the epoch ends.

use std::fs::File;
use std::path::PathBuf;

use nnscript_core::train::{Callback, CallbackState, Event, Progress};

use super::{last_part, reopen};
use crate::fault::{Relay, Result};
use crate::formats::unwritable;
use crate::table::number_text;

#[derive(Clone)]
pub(in crate::bindings) struct CsvLog {
    pub path: PathBuf,
    pub separator: u8,
    pub append: bool,
}

/// The log of one fit.
pub(super) struct Logger<'a> {
    log: &'a CsvLog,
    relay: &'a Relay,
    writer: Option<csv::Writer<File>>,
    /// Empty until the file has one.
    header: Vec<String>,
    /// The bytes up to its last row. A resumed fit drops any after that, so no epoch is logged twice.
    length: Option<u64>,
}

impl CsvLog {
    pub(super) fn start<'a>(&'a self, relay: &'a Relay) -> Logger<'a> {
        Logger { log: self, relay, writer: None, header: Vec::new(), length: None }
    }
}

impl Callback for Logger<'_> {
    fn on(&mut self, event: Event, progress: &mut Progress) -> nnscript_core::Result<()> {
        let outcome = match event {
            Event::TrainBegin => self.open().map_err(|error| unwritable(&self.log.path, error)),
            Event::EpochEnd => self.write_row(progress),
            _ => Ok(()),
        };
        self.relay.send(outcome)
    }

    fn state(&self) -> Option<CallbackState> {
        let key = format!("CSVLogger to {}", last_part(&self.log.path));
        Some(CallbackState::new(key, [self.length.unwrap_or(0) as f64]))
    }

    fn restore(&mut self, state: CallbackState) -> nnscript_core::Result<()> {
        state.to_array().map(|[length]| self.length = Some(length as u64))
    }
}

impl Logger<'_> {
    fn open(&mut self) -> csv::Result<()> {
        let CsvLog { path, separator, append } = self.log;
        let file = reopen(path, self.length.or((!append).then_some(0)))?;
        self.length = Some(file.metadata()?.len());
        if self.length > Some(0) {
            let mut reader = csv::ReaderBuilder::new().delimiter(*separator).from_path(path)?;
            self.header = reader.headers()?.iter().map(str::to_owned).collect();
        }
        self.writer = Some(csv::WriterBuilder::new().delimiter(*separator).from_writer(file));
        Ok(())
    }

    fn write_row(&mut self, progress: &Progress) -> Result<()> {
        let (path, logs) = (&self.log.path, progress.logs()?);
        let mut cells: Vec<(&str, f64)> = logs.iter().collect();
        cells.sort_by_key(|&(name, _)| name);
        cells.insert(0, ("epoch", progress.epoch() as f64));
        let names: Vec<String> = cells.iter().map(|&(name, _)| name.to_owned()).collect();
        if !self.header.is_empty() && self.header != names {
            let why = format!("its columns are {:?}, but this fit logs {names:?}", self.header);
            return Err(unwritable(path, why).help("log to another file, or without append"));
        }
        let Some(writer) = &mut self.writer else { return Ok(()) };
        let mut write = || {
            if self.header.is_empty() {
                writer.write_record(&names)?;
                self.header.clone_from(&names);
            }
            writer.write_record(cells.iter().map(|&(_, value)| number_text(value)))?;
            writer.flush()?;
            writer.get_ref().metadata().map(|file| self.length = Some(file.len()))
        };
        write().map_err(|error| unwritable(path, error))
    }
}
