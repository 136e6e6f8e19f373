//! What listens to a `fit`: the script's closures, what writes files, and the host's progress
//! display.

mod backup;
mod checkpoint;
mod csv_log;
mod reporter;
mod shared_logs;
mod tensorboard;

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use nnscript_core::nn::Model;
use nnscript_core::train::{self, Event, Fit, LearningRateScheduler, Logs, Monitor};
use nnscript_core::{DType, Tensor};
use rhai::{Dynamic, FnPtr, Map};

use self::backup::BackupAndRestore;
pub(super) use self::backup::FitBackup;
pub(crate) use self::backup::{Backups, ScriptEnd};
use self::checkpoint::ModelCheckpoint;
use self::csv_log::CsvLog;
pub(super) use self::reporter::Reporter;
use self::tensorboard::TensorBoard;
use super::calls::call::{Call, Site};
use super::calls::classes::Instance;
use super::calls::convert::{FromScript, from_script, map, size};
use super::calls::registry::{Function, function};
use super::calls::types::describe;
use crate::fault::Result;
use crate::search::MedianStopping;

const HOOKS: [(&str, Event); 8] = [
    ("on_epoch_begin", Event::EpochBegin),
    ("on_epoch_end", Event::EpochEnd),
    ("on_train_begin", Event::TrainBegin),
    ("on_train_end", Event::TrainEnd),
    ("on_train_batch_begin", Event::BatchBegin),
    ("on_train_batch_end", Event::BatchEnd),
    ("on_batch_begin", Event::BatchBegin),
    ("on_batch_end", Event::BatchEnd),
];

/// A description with no state, so one can serve many fits.
#[derive(Clone)]
pub(super) enum Callback {
    Lambda(Vec<(Event, FnPtr)>),
    Schedule(FnPtr),
    Log(CsvLog),
    Board(TensorBoard),
    Checkpoint(ModelCheckpoint),
    Backup(BackupAndRestore),
    Pruning(MedianStopping),
    /// One of the engine's own, by its class's name.
    Monitor(&'static str, Monitor),
}

from_script!(Callback: "a callback", |value| match value.read_lock::<Instance>() {
    Some(instance) => instance
        .value
        .downcast()
        .cloned()
        .map(|monitor| Callback::Monitor(instance.name, monitor)),
    None => value.read_lock::<Callback>().map(|callback| callback.clone()),
});

pub(super) fn functions() -> Vec<Function> {
    vec![
        function(
            format!(
                "LambdaCallback(#{{ {} }})",
                HOOKS.map(|(name, _)| name).join(", ")
            ),
            "Closures to call during a fit: `|epoch, logs|`, `|logs|` for the whole training, and \
             `|batch, logs|`. A number that `on_epoch_end` puts in `logs` is logged.",
            lambda,
        ),
        function(
            "LearningRateScheduler(schedule)",
            "Sets each epoch's learning rate to what `|epoch, rate| ..` gives.",
            |call| Ok(Callback::Schedule(call.get("schedule")?)),
        ),
        function(
            "CSVLogger(filename, separator = \",\", append = false)",
            "Writes a row to a CSV file at the end of each epoch.",
            |call| {
                let separator = super::data::files::delimiter(call, "separator")?.unwrap_or(b',');
                Ok(Callback::Log(CsvLog {
                    path: call.get("filename")?,
                    separator,
                    append: call.get("append")?,
                }))
            },
        ),
        checkpoint::declare(),
        backup::declare(),
        tensorboard::declare(),
    ]
}

/// How often a callback acts.
#[derive(Clone, Copy)]
enum Frequency {
    Epoch,
    /// Counted across epochs.
    Batches(u64),
}

impl Frequency {
    pub fn of(call: &Call, option: &str) -> Result<Self> {
        let value: Dynamic = call.get(option)?;
        let is = |word| {
            value
                .as_immutable_string_ref()
                .is_ok_and(|text| nnscript_io::names::same_name(&text, word))
        };
        match value.as_int() {
            Ok(batches @ 1..) => Ok(Self::Batches(batches as u64)),
            _ if is("batch") => Ok(Self::Batches(1)),
            _ if is("epoch") => Ok(Self::Epoch),
            _ => Err(call.misuse(format!(
                "{option} must be \"epoch\" or a number of batches above 0, not {}",
                describe(&value)
            ))),
        }
    }

    pub fn is_due(self, event: Event, progress: &train::Progress) -> bool {
        match self {
            Self::Epoch => event == Event::EpochEnd,
            Self::Batches(count) => {
                event == Event::BatchEnd && Self::batches_done(progress).is_multiple_of(count)
            }
        }
    }

    pub fn batches_done(progress: &train::Progress) -> u64 {
        (progress.epoch() as u64)
            .saturating_mul(progress.steps() as u64)
            .saturating_add(progress.step() as u64 + 1)
    }
}

/// Whether the last step has left the weights finite. If not, the next one ends the fit, and the
/// last good backup or checkpoint should outlive it.
fn is_worth_keeping(model: &Model) -> nnscript_core::Result<bool> {
    let mut is_finite = true;
    for weight in model
        .trainable_weights()
        .iter()
        .filter(|weight| weight.spec().dtype == DType::F32)
    {
        weight.value()?.for_each_chunk(|chunk| {
            is_finite &= chunk.as_chunks().0.iter().fold(true, |all, &bytes| {
                all & f32::from_le_bytes(bytes).is_finite()
            });
            Ok(())
        })?;
    }
    Ok(is_finite)
}

/// Opens a file to go on after its first `kept` bytes.
fn reopen(path: &Path, kept: u64) -> io::Result<File> {
    nnscript_io::formats::make_parent(path)?;
    let mut file = File::options()
        .create(true)
        .write(true)
        .truncate(false)
        .open(path)?;
    // A pipe or a terminal has no length, and no place to go to.
    if let length @ 1.. = file.metadata()?.len() {
        file.set_len(kept.min(length))?;
        file.seek(SeekFrom::End(0))?;
    }
    Ok(file)
}

/// What a backup knows a log by, so that the folder around it may move.
fn last_part(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

/// The same for `run/log.csv` and `./run/log.csv`, whether or not there is such a file yet.
fn identity(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

fn lambda(call: &Call) -> Result<Callback> {
    let mut hooks = Vec::new();
    for (name, event) in HOOKS {
        hooks.extend(
            call.get::<Option<FnPtr>>(name)?
                .map(|closure| (event, closure)),
        );
    }
    Ok(Callback::Lambda(hooks))
}

impl Callback {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Lambda(_) => "LambdaCallback",
            Self::Monitor(name, _) => name,
            Self::Log(_) => "CSVLogger",
            Self::Board(_) => "TensorBoard",
            Self::Checkpoint(_) => "ModelCheckpoint",
            Self::Backup(_) => "BackupAndRestore",
            Self::Pruning(_) => "MedianStopping",
            Self::Schedule(_) => "LearningRateScheduler",
        }
    }

    pub fn attach<'a>(
        &'a self,
        options: Fit<'a>,
        site: Site<'a>,
        backup: Option<&'a FitBackup>,
    ) -> Fit<'a> {
        let relay = &site.run.relay;
        let files = backup.map(|backup| &backup.files);
        match self {
            Self::Lambda(hooks) => hooks.iter().fold(options, |options, (event, closure)| {
                options.on(*event, move |progress| {
                    relay.send(notify(site, closure, *event, progress))
                })
            }),
            Self::Monitor(_, monitor) => options.monitor(monitor.clone()),
            Self::Pruning(pruning) => options.callback(pruning.start(site.run)),
            Self::Log(_) | Self::Board(_) | Self::Checkpoint(_) if !site.run.is_first_rank() => {
                options
            }
            Self::Log(log) => options.callback(log.start(site.run, files)),
            Self::Board(board) => options.callback(board.start(relay, files)),
            Self::Checkpoint(checkpoint) => options.callback(checkpoint.start(site.run, files)),
            // It is the fit's own business, since it keeps the other callbacks' state.
            Self::Backup(_) => options,
            Self::Schedule(closure) => {
                options.callback(LearningRateScheduler(move |epoch, rate: f64| {
                    let rate = site.invoke(closure, "|epoch, rate|", [size(epoch), rate.into()]);
                    relay.send(rate.and_then(|rate| {
                        site.convert(&rate, "what a learning rate schedule gives")
                    }))
                }))
            }
        }
    }
}

fn notify(site: Site, closure: &FnPtr, event: Event, progress: &mut train::Progress) -> Result<()> {
    let logs = Dynamic::from(logs_map(&progress.logs()?));
    match event {
        Event::EpochEnd => return end_epoch(site, closure, logs, progress),
        Event::EpochBegin => site.invoke(closure, "|epoch, logs|", [size(progress.epoch()), logs]),
        Event::BatchBegin | Event::BatchEnd => {
            site.invoke(closure, "|batch, logs|", [size(progress.step()), logs])
        }
        _ => site.invoke(closure, "|logs|", [logs]),
    }
    .map(drop)
}

/// Calls `on_epoch_end`, and logs the numbers that it has added or changed.
fn end_epoch(
    site: Site,
    closure: &FnPtr,
    logs: Dynamic,
    progress: &mut train::Progress,
) -> Result<()> {
    let before = progress.logs()?;
    let logs = site.run.share(logs);
    drop(site.invoke(
        closure,
        "|epoch, logs|",
        [size(progress.epoch()), logs.clone()],
    )?);
    for (name, value) in logs.flatten().try_cast::<Map>().unwrap_or_default() {
        let number = match value.read_lock::<Tensor>() {
            Some(tensor) if tensor.size() == 1 => Some(tensor.item()?),
            _ => f64::from_script(&value, site.engine())?,
        };
        if let Some(number) = number
            && before.get(&name).map(f64::to_bits) != Some(number.to_bits())
        {
            progress.log(&name, number);
        }
    }
    Ok(())
}

pub(super) fn logs_map(logs: &Logs) -> Map {
    map(logs.iter().map(|(name, value)| (name, value.into())))
}
