//! Backing up a fit, so that it can resume after a crash with bit-identical results.

use alloc::{
    boxed::Box,
    collections::BTreeMap,
    format,
    string::{String, ToString},
    vec,
    vec::Vec,
};

use crate::{
    DType, Engine, Error, ErrorKind, Result, Tensor, Variable,
    collect::TryVec,
    config::{Setting, Value},
    ext::{EngineExt, VariableExt, copy_rows},
    nn::{Saved, Saver},
    train::{
        callbacks::{Callback, CallbackState, Event, Progress},
        data::Data,
        logs::History,
        runner::{Arena, Runner},
    },
};

/// Where a fit keeps its state: see [`Fit::backup`](super::Fit::backup).
pub trait Backup {
    /// What an earlier attempt last wrote, if anything. The tensors may be on any engine, and on
    /// another than the model's they take none of the fit's memory.
    fn read(&mut self) -> Result<Option<Saved>>;

    /// Whether to write now. It is asked after every [`BatchEnd`](Event::BatchEnd) and
    /// [`EpochEnd`](Event::EpochEnd), once the callbacks have had their turn.
    fn is_due(&mut self, event: Event, progress: &Progress) -> bool;

    /// Keeps `state`, which is also a [saved model](crate::nn::Model::from_saved). An error ends
    /// the fit.
    fn write(&mut self, state: Saved) -> Result<()>;

    /// Whether it stores [`Progress::history`] itself, an epoch at a time. If so, the state that it
    /// is given has an empty history, and the state that it reads must have the whole.
    fn stores_history(&self) -> bool {
        false
    }

    /// Whether to write after the last epoch, before [`TrainEnd`](Event::TrainEnd).
    fn is_due_at_end(&mut self, _progress: &Progress) -> bool {
        false
    }
}

impl<B: Backup + ?Sized> Backup for &mut B {
    fn read(&mut self) -> Result<Option<Saved>> {
        (**self).read()
    }

    fn is_due(&mut self, event: Event, progress: &Progress) -> bool {
        (**self).is_due(event, progress)
    }

    fn write(&mut self, state: Saved) -> Result<()> {
        (**self).write(state)
    }

    fn stores_history(&self) -> bool {
        (**self).stores_history()
    }

    fn is_due_at_end(&mut self, progress: &Progress) -> bool {
        (**self).is_due_at_end(progress)
    }
}

/// The relative difference up to which two sums of a row count as equal. Another device may add the
/// values in another order.
const SUM_TOLERANCE: f64 = 1e-5;

/// How many rows of each tensor go into the fingerprint of a data set.
const SAMPLED_ROWS: usize = 16;

/// How far a fit has got, and so where it would resume.
#[derive(Default)]
pub(super) struct FitPosition {
    /// The epoch that is under way, or else the next one.
    pub epoch: usize,
    /// The steps of that epoch that are done.
    pub step: usize,
    /// The engine's seed when this pass through the data began, which determines the shuffle.
    pub shuffle_seed: u64,
}

/// What the training loop asks of a [`BackupWriter`]. It is a trait so that a program which never
/// backs up, as on a microcontroller, links no code for saving a model.
pub(super) trait Resumable {
    fn backup(&mut self) -> &mut dyn Backup;

    /// Takes a fingerprint of the training data.
    fn note_data(&mut self, data: &Data, training: &Runner) -> Result<()>;

    fn write(
        &mut self,
        position: &FitPosition,
        progress: &Progress,
        training: &Runner,
        callbacks: &[Box<dyn Callback + '_>],
    ) -> Result<()>;

    /// If the backup holds a state, goes back to its place in the data, its history and its
    /// callbacks.
    fn resume(
        &mut self,
        position: &mut FitPosition,
        progress: &mut Progress,
        training: &mut Runner,
        arena: &mut Arena,
        callbacks: &mut [Box<dyn Callback + '_>],
    ) -> Result<()>;

    /// Restores the rest of that state, after `TrainBegin`.
    fn restore(&mut self, position: &FitPosition, progress: &mut Progress) -> Result<()>;
}

/// Writes one fit's state to a [`Backup`], and reads it back to resume.
pub(super) struct BackupWriter<'a> {
    backup: Box<dyn Backup + 'a>,
    /// A fingerprint of the training data. A backup with a different one is refused.
    data: Value,
    pending: Option<PendingRestore>,
}

/// A backup that matches the fit, and whose variables have not been restored yet.
struct PendingRestore {
    fit: Value,
    /// Each is dropped as soon as it has been restored.
    tensors: Vec<Option<Tensor>>,
    /// The index in `tensors` of each name.
    indices: BTreeMap<String, usize>,
    /// Those of the data's maps.
    random_states: Vec<Variable>,
}

impl<'a> BackupWriter<'a> {
    pub fn new(backup: Box<dyn Backup + 'a>) -> Self {
        Self {
            backup,
            data: Value::None,
            pending: None,
        }
    }
}

impl Resumable for BackupWriter<'_> {
    fn backup(&mut self) -> &mut dyn Backup {
        &mut *self.backup
    }

    fn note_data(&mut self, data: &Data, training: &Runner) -> Result<()> {
        let mut shapes = Vec::new();
        let mut sums = Vec::new();
        if let Some(rows) = data.rows_before_maps() {
            shapes.extend(
                training
                    .feed
                    .specs(training.feed.batch_size)
                    .map(|spec| spec.to_string()),
            );
            for tensor in rows.whole.tensors() {
                let count = tensor.shape()[0];
                for row in (0..count as isize).step_by(count.div_ceil(SAMPLED_ROWS)) {
                    sums.push(absolute_row_sum(tensor, row)?);
                }
            }
        }
        self.data = Value::map([
            ("batch_size", training.feed.batch_size.to_value()),
            ("steps_per_epoch", training.feed.steps.to_value()),
            ("samples", training.feed.samples().to_value()),
            ("shapes", shapes.to_value()),
            ("sums of sampled rows", sums.to_value()),
        ]);
        Ok(())
    }

    fn write(
        &mut self,
        position: &FitPosition,
        progress: &Progress,
        training: &Runner,
        callbacks: &[Box<dyn Callback + '_>],
    ) -> Result<()> {
        let (mut config, mut saver) = describe(progress, &training.feed.random_states())?;
        let callback = |CallbackState {
                            key,
                            numbers,
                            tensors,
                        }| {
            let names: Vec<_> = tensors
                .into_iter()
                .map(|tensor| saver.tensor("callback", tensor))
                .collect();
            Value::map([
                ("key", key.to_value()),
                ("numbers", numbers.to_value()),
                ("tensors", names.to_value()),
            ])
        };
        let callbacks = callbacks
            .iter()
            .filter_map(|callback| callback.state())
            .map(callback)
            .collect();
        let series = |(name, values): (&str, &[f64])| {
            Value::map([
                ("name", Value::Text(name.into())),
                ("values", values.to_vec().to_value()),
            ])
        };
        let logs = progress
            .extra
            .iter()
            .map(|(name, value)| series((name, &[value])));
        let history = if self.backup.stores_history() {
            Vec::new()
        } else {
            progress.history.iter().map(series).collect()
        };
        let fit = Value::map([
            ("data", self.data.clone()),
            ("epoch", position.epoch.to_value()),
            ("step", position.step.to_value()),
            ("position", training.feed.position().to_value()),
            ("pass_seed", Value::Int(position.shuffle_seed as i64)),
            ("seed", Value::Int(progress.model.engine().seed() as i64)),
            ("stopping", progress.compiled.stopping.get().to_value()),
            ("history", Value::List(history)),
            ("logs", Value::List(logs.collect())),
            ("callbacks", Value::List(callbacks)),
            ("totals", progress.tracker.save()?),
        ]);
        config.push(("fit", fit));
        self.backup.write(Saved {
            config: Value::map(config),
            tensors: saver.into_tensors()?,
        })
    }

    fn resume(
        &mut self,
        position: &mut FitPosition,
        progress: &mut Progress,
        training: &mut Runner,
        arena: &mut Arena,
        callbacks: &mut [Box<dyn Callback + '_>],
    ) -> Result<()> {
        self.pending = self.read(position, progress, training, arena, callbacks)?;
        Ok(())
    }

    fn restore(&mut self, position: &FitPosition, progress: &mut Progress) -> Result<()> {
        self.pending
            .take()
            .map_or(Ok(()), |pending| pending.restore(position, progress))
    }
}

impl BackupWriter<'_> {
    /// Reads any backup and checks it against this fit. If it matches, restores `position`, the
    /// place in the data, the history and the callbacks. [`PendingRestore::restore`] does the rest,
    /// after `TrainBegin`.
    fn read(
        &mut self,
        position: &mut FitPosition,
        progress: &mut Progress,
        training: &mut Runner,
        arena: &mut Arena,
        callbacks: &mut [Box<dyn Callback + '_>],
    ) -> Result<Option<PendingRestore>> {
        let Some(Saved { config, tensors }) = self.backup.read()? else {
            return Ok(None);
        };
        let mut restore = PendingRestore {
            fit: config.field("fit")?,
            tensors: Vec::new(),
            indices: BTreeMap::new(),
            random_states: Vec::new(),
        };
        for (name, tensor) in tensors {
            restore.indices.insert(name, restore.tensors.len());
            restore.tensors.push(Some(tensor));
        }
        let engine = progress.model.engine();
        check_same(
            "its data's",
            &restore.fit.field("data").map_err(damaged)?,
            &self.data,
        )?;
        position.epoch = restore.field("epoch")?;
        position.step = restore.field("step")?;
        let batches_taken = restore.field::<usize>("position")?;
        if position.step > training.feed.steps
            || batches_taken == 0
            || batches_taken > isize::MAX as usize
        {
            return Err(damaged(error!(
                File,
                "it stands at step {} and position {batches_taken}", position.step
            )));
        }
        let epochs = position
            .epoch
            .saturating_add(usize::from(position.step > 0));
        ensure!(
            epochs <= progress.epochs,
            File,
            "the backup has reached epoch {epochs}, but this fit has only {}",
            progress.epochs;
            "ask for more epochs, or delete the backup"
        );

        // Fetching the first batch repeats the shuffle, and builds any weights that need its
        // shapes.
        position.shuffle_seed = restore.field::<i64>("pass_seed")? as u64;
        engine.set_seed(position.shuffle_seed);
        training.advance(arena)?;
        training.feed.skip_to(batches_taken)?;
        let (ours, saver) = describe(progress, &training.feed.random_states())?;
        for (key, ours) in ours
            .iter()
            .filter(|(key, _)| !["metadata", "non_trainable"].contains(key))
        {
            check_same("its model's", &config.field(key)?, ours)?;
        }
        for (name, variable) in saver.into_variables() {
            let stored_spec = restore
                .slot(&name)
                .and_then(|slot| slot.as_ref().map(Tensor::spec));
            if stored_spec != Some(variable.spec()) {
                return Err(damaged(error!(
                    File,
                    "it has no tensor {name:?} of {}",
                    variable.spec()
                )));
            }
        }

        restore.random_states = training.feed.random_states();
        progress.history = History(restore.series("history")?);
        restore.restore_callbacks(engine, callbacks)?;
        Ok(Some(restore))
    }
}

impl PendingRestore {
    /// Restores the variables and the engine's seed, overwriting any change made at `TrainBegin`.
    fn restore(mut self, position: &FitPosition, progress: &mut Progress) -> Result<()> {
        for (name, values) in self.series("logs")? {
            for value in values {
                progress.log(&name, value);
            }
        }
        progress.compiled.stopping.set(self.field("stopping")?);
        progress.tracker.is_empty.set(false);
        let totals = self
            .field::<Option<Vec<Value>>>("totals")?
            .unwrap_or_default();
        progress.tracker.restore(&totals).map_err(damaged)?;
        progress.step = position.step.saturating_sub(1);
        progress
            .model
            .engine()
            .set_seed(self.field::<i64>("seed")? as u64);
        let variables = describe(progress, &self.random_states)?.1.into_variables();
        for (name, variable) in &variables {
            variable.reload(&self.take(name)?)?;
        }
        Ok(())
    }

    /// Gives each callback the state that is stored under its key, if there is one.
    fn restore_callbacks(
        &mut self,
        engine: &Engine,
        callbacks: &mut [Box<dyn Callback + '_>],
    ) -> Result<()> {
        let mut stored = self.field::<Vec<Value>>("callbacks")?;
        for callback in callbacks {
            let Some(CallbackState { key, .. }) = callback.state() else {
                continue;
            };
            let has_key = |state: &Value| {
                state
                    .field::<String>("key")
                    .is_ok_and(|stored| stored == key)
            };
            let Some(index) = stored.iter().position(has_key) else {
                continue;
            };
            let state = stored.remove(index);
            let mut copy_to_engine = |name: String| {
                let tensor = self.take(&name)?;
                engine.tensor_from_bytes(tensor.shape(), tensor.dtype(), &tensor.to_bytes()?)
            };
            let mut restore = || {
                let names = state.field::<Vec<String>>("tensors")?;
                let tensors = names.into_iter().map(&mut copy_to_engine).try_vec()?;
                let numbers = state.field("numbers")?;
                callback.restore(CallbackState {
                    key: key.clone(),
                    numbers,
                    tensors,
                })
            };
            restore().map_err(damaged)?;
        }
        Ok(())
    }

    fn field<T: Setting>(&self, name: &str) -> Result<T> {
        self.fit.field(name).map_err(damaged)
    }

    fn series(&self, key: &str) -> Result<Vec<(String, Vec<f64>)>> {
        let series = |entry: &Value| Ok((entry.field("name")?, entry.field("values")?));
        self.field::<Vec<Value>>(key)?
            .iter()
            .map(series)
            .try_vec()
            .map_err(damaged)
    }

    fn slot(&mut self, name: &str) -> Option<&mut Option<Tensor>> {
        Some(&mut self.tensors[*self.indices.get(name)?])
    }

    fn take(&mut self, name: &str) -> Result<Tensor> {
        self.slot(name)
            .and_then(Option::take)
            .ok_or_else(|| error!(File, "there is no tensor named {name:?}"))
    }
}

fn absolute_row_sum(tensor: &Tensor, row: isize) -> Result<f64> {
    if tensor.dtype() == DType::String {
        let row = copy_rows(tensor, &[row as usize])?;
        return Ok(row
            .as_strings()?
            .iter()
            .flat_map(|text| text.bytes())
            .map(f64::from)
            .sum());
    }
    tensor
        .slice(0, row..row + 1)?
        .astype(DType::F32)?
        .abs()?
        .sum()?
        .item()
}

/// The model in its saved form, with the epoch's running sums and the `random_states` of the data.
fn describe(
    progress: &Progress,
    random_states: &[Variable],
) -> Result<(Vec<(&'static str, Value)>, Saver)> {
    let (mut config, mut saver) = progress.model.describe()?;
    config.push(("sums", saver.variables(&progress.tracker.variables())));
    let of_step = progress.compiled.step_variables.borrow();
    if !of_step.is_empty() {
        config.push(("step_variables", saver.variables(&of_step)));
    }
    if !random_states.is_empty() {
        config.push(("data_variables", saver.variables(random_states)));
    }
    Ok((config, saver))
}

fn damaged(error: Error) -> Error {
    match error.kind() {
        ErrorKind::OutOfMemory => error,
        _ => {
            error!(
                File,
                "the backup does not fit together: {}",
                error.message();
                "delete it to start afresh"
            )
        }
    }
}

/// Compares two descriptions entry by entry, and reports the first difference. `whose` begins the
/// entry's name in the error, as in "its model's".
fn check_same(whose: &str, stored: &Value, ours: &Value) -> Result<()> {
    let mut pending = vec![("description", stored, ours)];
    while let Some((name, stored, ours)) = pending.pop() {
        let is_same = match (stored, ours) {
            (Value::Map(_), Value::Map(entries)) => {
                // A callback may have frozen or unfrozen a layer, and an option may be newer than
                // the backup.
                for (key, ours) in entries.iter().rev() {
                    if key != "trainable"
                        && let Some(stored) = stored.get(key)
                    {
                        pending.push((key, stored, ours));
                    }
                }
                true
            }
            (Value::List(stored), Value::List(ours)) => {
                ensure!(
                    stored.len() == ours.len(),
                    File,
                    "the backup is of another fit: {whose} {name} has {} entries there, and {} \
                     here",
                    stored.len(),
                    ours.len();
                    "delete it to start afresh, or give this fit a backup of its own"
                );
                pending.extend(
                    stored
                        .iter()
                        .zip(ours)
                        .rev()
                        .map(|(stored, ours)| (name, stored, ours)),
                );
                true
            }
            (Value::Float(a), Value::Float(b)) if a.is_finite() => {
                (a - b).abs() <= SUM_TOLERANCE * a.abs()
            }
            _ => format!("{stored}") == format!("{ours}"),
        };
        ensure!(
            is_same,
            File,
            "the backup is of another fit: {whose} {name} is {stored} there, and {ours} here";
            "delete it to start afresh, or give this fit a backup of its own"
        );
    }
    Ok(())
}
