//! Keras's `TensorBoard` callback: scalars and histograms as event files, under Keras's tags.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use crc::{CRC_32_ISCSI, Crc};
use nnscript_core::Variable;
use nnscript_core::train::{self, CallbackState, Event, Progress};
use nnscript_io::formats::unwritable;
use prost::Message;

use super::backup::{Entry, FitFiles};
use super::{Callback, Frequency, last_part, reopen};
use crate::bindings::calls::registry::{Function, function};
use crate::fault::{Relay, Result};

/// As in Keras.
const BUCKETS: usize = 30;
/// The subfolders, which TensorBoard shows as two runs.
const RUNS: [&str; 2] = ["train", "validation"];

#[derive(Clone)]
pub(in crate::bindings) struct TensorBoard {
    folder: PathBuf,
    /// The epochs between histograms of the weights, or 0 for none.
    histogram_every: usize,
    frequency: Frequency,
}

pub(super) fn declare() -> Function {
    function(
        "TensorBoard(log_dir = \"logs\", histogram_freq = 0, #{ update_freq: \"epoch\" })",
        "Writes each epoch's logs for TensorBoard, with the weights' histograms every \
         `histogram_freq` epochs and the running logs every `update_freq` batches.",
        |call| {
            Ok(Callback::Board(TensorBoard {
                folder: call.get("log_dir")?,
                histogram_every: call.get("histogram_freq")?,
                frequency: Frequency::of(call, "update_freq")?,
            }))
        },
    )
}

/// The event files of one fit.
pub(super) struct Writer<'a> {
    options: &'a TensorBoard,
    relay: &'a Relay,
    backup: Option<&'a RefCell<FitFiles>>,
    /// In microseconds since 1970. It names the files.
    began: u64,
    files: [Option<File>; 2],
    /// What each file holds. A resumed fit drops anything after that, so no step is logged twice.
    lengths: [u64; 2],
}

impl TensorBoard {
    pub(super) fn start<'a>(
        &'a self,
        relay: &'a Relay,
        backup: Option<&'a RefCell<FitFiles>>,
    ) -> Writer<'a> {
        Writer {
            options: self,
            relay,
            backup,
            began: (now() * 1e6) as u64,
            files: [None, None],
            lengths: [0; 2],
        }
    }
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs_f64()
}

impl Writer<'_> {
    fn begin(&mut self) -> Result<()> {
        if let Some(backup) = self.backup {
            let mut backup = backup.borrow_mut();
            backup.has_logs = true;
            let board = backup.key(&last_part(&self.options.folder));
            // An attempt that was killed before its first backup has files too, which this one
            // writes over.
            match backup.recorded.event_files.get(&board) {
                Some(&began) => self.began = began,
                None => backup.record.append(&Entry::EventFiles {
                    board,
                    began: self.began,
                })?,
            }
            for run in 0..RUNS.len() {
                if self.path(run).exists() {
                    self.write(run, 0, Vec::new())?;
                }
            }
            // The fit may have nothing left to log.
            if backup.is_resumed {
                return Ok(());
            }
        }
        // Opening the file now shows at once if it cannot be written.
        self.write(0, 0, Vec::new())
    }

    fn path(&self, run: usize) -> PathBuf {
        let seconds = self.began / 1_000_000;
        let microseconds = self.began % 1_000_000;
        let name = format!("events.out.tfevents.{seconds}.{microseconds:06}.nnscript");
        self.options.folder.join(RUNS[run]).join(name)
    }

    fn log(&mut self, event: Event, progress: &Progress) -> Result<()> {
        let scalar = |prefix: &str, name: &str, value: f64| SummaryValue {
            tag: format!("{prefix}_{name}"),
            simple_value: Some(value as f32),
            histo: None,
        };
        match event {
            Event::TrainBegin => self.begin(),
            Event::BatchEnd if self.options.frequency.is_due(event, progress) => {
                let values = progress
                    .logs()?
                    .iter()
                    .map(|(name, value)| scalar("batch", name, value))
                    .collect();
                self.write(0, Frequency::batches_done(progress), values)
            }
            Event::EpochEnd => {
                let logs = progress.logs()?;
                let mut runs = [Vec::new(), Vec::new()];
                for (name, value) in logs.iter() {
                    let (run, name) = name
                        .strip_prefix("val_")
                        .map_or((0, name), |name| (1, name));
                    runs[run].push(scalar("epoch", name, value));
                }
                if logs.get("learning_rate").is_none()
                    && let Some(rate) = progress.learning_rate()?
                {
                    runs[0].push(scalar("epoch", "learning_rate", rate));
                }
                if progress.epoch().checked_rem(self.options.histogram_every) == Some(0) {
                    runs[0].extend(histograms(&progress.model().weights())?);
                }
                let mut runs = runs
                    .into_iter()
                    .enumerate()
                    .filter(|(_, values)| !values.is_empty());
                runs.try_for_each(|(run, values)| self.write(run, progress.epoch() as u64, values))
            }
            _ => Ok(()),
        }
    }

    fn write(&mut self, run: usize, step: u64, value: Vec<SummaryValue>) -> Result<()> {
        let path = self.path(run);
        let slot = &mut self.files[run];
        let length = &mut self.lengths[run];
        let write = || {
            let file = match slot {
                Some(file) => file,
                None => slot.insert(reopen(&path, *length)?),
            };
            let event = LoggedEvent {
                wall_time: now(),
                ..LoggedEvent::default()
            };
            if file.stream_position()? == 0 {
                append(
                    file,
                    &LoggedEvent {
                        file_version: Some("brain.Event:2".into()),
                        ..event.clone()
                    },
                )?;
            }
            if !value.is_empty() {
                append(
                    file,
                    &LoggedEvent {
                        step: step as i64,
                        summary: Some(Summary { value }),
                        ..event
                    },
                )?;
            }
            file.stream_position().map(|end| *length = end)
        };
        Ok(write().map_err(|error| unwritable(&path, error))?)
    }
}

/// Writes a TFRecord: the length and the message, each with its checksum.
fn append(file: &mut File, event: &LoggedEvent) -> io::Result<()> {
    const CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
    let masked = |bytes: &[u8]| {
        CRC.checksum(bytes)
            .rotate_right(15)
            .wrapping_add(0xa282_ead8)
            .to_le_bytes()
    };
    let message = event.encode_to_vec();
    let length = (message.len() as u64).to_le_bytes();
    file.write_all(&[&length[..], &masked(&length), &message, &masked(&message)].concat())
}

fn histograms(weights: &[Variable]) -> Result<Vec<SummaryValue>> {
    let mut histograms: Vec<SummaryValue> = Vec::new();
    let mut tags = BTreeSet::new();
    for (index, weight) in weights.iter().enumerate() {
        let mut values = weight.value()?.to_f64_vec()?;
        values.retain(|value| value.is_finite());
        let (Some(min), Some(max)) = (
            values.iter().copied().reduce(f64::min),
            values.iter().copied().reduce(f64::max),
        ) else {
            continue;
        };
        let buckets = if max > min { BUCKETS } else { 1 };
        let width = (max - min) / buckets as f64;
        let mut bucket = vec![0.0; buckets];
        for value in values.iter() {
            bucket[(((value - min) / width) as usize).min(buckets - 1)] += 1.0;
        }
        let histo = Some(Histogram {
            min,
            max,
            num: values.len() as f64,
            sum: values.iter().sum(),
            sum_squares: values.iter().map(|value| value * value).sum(),
            bucket_limit: (1..=buckets)
                .map(|count| min + width * count as f64)
                .collect(),
            bucket,
        });
        let mut tag = format!(
            "{}/histogram",
            weight.name().as_deref().unwrap_or("variable")
        );
        // Nested models number their layers apart, so names can repeat.
        if !tags.insert(tag.clone()) {
            tag += &format!("_{index}");
        }
        histograms.push(SummaryValue {
            tag,
            simple_value: None,
            histo,
        });
    }
    Ok(histograms)
}

impl train::Callback for Writer<'_> {
    fn on(&mut self, event: Event, progress: &mut Progress) -> nnscript_core::Result<()> {
        if self
            .backup
            .is_some_and(|backup| backup.borrow().is_read_only)
        {
            return Ok(());
        }
        self.relay.send(self.log(event, progress))
    }

    fn state(&self) -> Option<CallbackState> {
        let numbers = [self.began, self.lengths[0], self.lengths[1]].map(|number| number as f64);
        Some(CallbackState::new(
            format!("TensorBoard in {}", last_part(&self.options.folder)),
            numbers,
        ))
    }

    fn restore(&mut self, state: CallbackState) -> nnscript_core::Result<()> {
        let [began, train, validation] = state.to_array()?.map(|number| number as u64);
        self.began = began;
        self.lengths = [train, validation];
        Ok(())
    }
}

// The fields of TensorFlow's event.proto, summary.proto and histogram.proto that are written here.

#[derive(Clone, Message)]
struct LoggedEvent {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Clone, Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<SummaryValue>,
}

#[derive(Clone, Message)]
struct SummaryValue {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
    #[prost(message, optional, tag = "5")]
    histo: Option<Histogram>,
}

#[derive(Clone, Message)]
struct Histogram {
    #[prost(double, tag = "1")]
    min: f64,
    #[prost(double, tag = "2")]
    max: f64,
    #[prost(double, tag = "3")]
    num: f64,
    #[prost(double, tag = "4")]
    sum: f64,
    #[prost(double, tag = "5")]
    sum_squares: f64,
    #[prost(double, repeated, tag = "6")]
    bucket_limit: Vec<f64>,
    #[prost(double, repeated, tag = "7")]
    bucket: Vec<f64>,
}
