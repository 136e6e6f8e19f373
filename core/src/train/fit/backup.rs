//! Backing up a fit, so that it can resume after a crash with bit-identical results.

use alloc::{boxed::Box, collections::BTreeMap, format, string::{String, ToString}, vec, vec::Vec};

use crate::{DType, Error, ErrorKind, Result, Tensor, config::{Setting, Value}, nn::{Saved, Saver}, order::TryVec,
train::{callbacks::{Callback, CallbackState, Event, Progress}, data::Data, logs::History, runner::{Arena, Runner}}};

/// Where a fit keeps its state: see [`Fit::backup`](super::Fit::backup).
pub trait Backup {
    /// What an earlier attempt last wrote, if anything. The tensors may be on any engine, and on
    /// another than the model's they take none of the fit's memory.
    fn read(&mut self) -> Result<Option<Saved>>;

    /// Whether to write now. It is asked after every [`BatchEnd`](Event::BatchEnd) and
    /// [`EpochEnd`](Event::EpochEnd), once the callbacks have had their turn.
    fn is_due(&mut self, event: Event, progress: &Progress) -> bool;

    /// Keeps `state`, which is also a [saved model](crate::nn::Model::from_saved). An error ends the fit.
    fn write(&mut self, state: Saved) -> Result<()>;

    /// Whether it stores [`Progress::history`] itself, an epoch at a time. If so, the state that it is
    /// given has an empty history, and the state that it reads must have the whole.
    #[doc(hidden)]
    fn stores_history(&self) -> bool {
        false
    }

    /// Whether to write after the last epoch, before [`TrainEnd`](Event::TrainEnd).
    #[doc(hidden)]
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

/// The rows of each tensor by which one data set is told from another.
const SAMPLED_ROWS: usize = 16;

/// What the loop knows beside its [`Progress`].
#[derive(Default)]
pub(super) struct FitPosition {
    /// The epoch to go on with, and the steps of it that are done.
    pub epoch: usize,
    pub step: usize,
    /// The engine's seed when this pass through the data began, from which its order follows.
    pub shuffle_seed: u64,
}

/// One fit's use of a [`Backup`].
pub(super) struct BackupWriter<'a> {
    pub backup: Box<dyn Backup + 'a>,
    /// What the fit trains on. A backup of a fit on anything else is refused.
    data: Value,
}

/// A backup that suits the fit, and has yet to be put into it.
pub(super) struct PendingRestore {
    fit: Value,
    /// Each is let go as it is put back.
    tensors: Vec<Option<Tensor>>,
    indices: BTreeMap<String, usize>,
}

impl<'a> BackupWriter<'a> {
    pub fn new(backup: Box<dyn Backup + 'a>, data: &Data, training: &Runner) -> Result<Self> {
        let (mut shapes, mut sums) = (Vec::new(), Vec::new());
        if let Some(rows) = data.as_rows() {
            shapes.extend(training.feed.specs(training.feed.batch_size).map(|spec| spec.to_string()));
            for tensor in rows.whole.tensors() {
                let count = tensor.shape()[0];
                for row in (0..count as isize).step_by(count.div_ceil(SAMPLED_ROWS)) {
                    sums.push(tensor.slice(0, row..row + 1)?.astype(DType::F32)?.abs()?.sum()?.item()?);
                }
            }
        }
        let data = Value::map([
            ("batch_size", training.feed.batch_size.to_value()),
            ("steps_per_epoch", training.feed.steps.to_value()),
            ("samples", training.feed.samples().to_value()),
            ("shapes", shapes.to_value()),
            ("sums of sampled rows", sums.to_value()),
        ]);
        Ok(Self { backup, data })
    }

    pub fn write(
        &mut self,
        position: &FitPosition,
        progress: &Progress,
        training: &Runner,
        callbacks: &[Box<dyn Callback + '_>],
    ) -> Result<()> {
        let (mut config, mut saver) = describe(progress)?;
        let callback = |CallbackState { key, numbers, tensors }| {
            let names: Vec<_> = tensors.into_iter().map(|tensor| saver.tensor("callback", tensor)).collect();
            Value::map([
                ("key", key.to_value()),
                ("numbers", numbers.to_value()),
                ("tensors", names.to_value()),
            ])
        };
        let callbacks = callbacks.iter().filter_map(|callback| callback.state()).map(callback).collect();
        let series = |(name, values): (&str, &[f64])| {
            Value::map([("name", Value::Text(name.into())), ("values", values.to_vec().to_value())])
        };
        let logs = progress.extra.iter().map(|(name, value)| series((name, &[value])));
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
        self.backup.write(Saved { config: Value::map(config), tensors: saver.into_tensors()? })
    }

    /// Reads any backup and checks it against this fit. If it suits, the callbacks, the data's
    /// position, the history and `position` are put as they were.
    pub fn resume(
        &mut self,
        position: &mut FitPosition,
        progress: &mut Progress,
        training: &mut Runner,
        arena: &mut Arena,
        callbacks: &mut [Box<dyn Callback + '_>],
    ) -> Result<Option<PendingRestore>> {
        let Some(Saved { config, tensors }) = self.backup.read()? else { return Ok(None) };
        let mut stored_fit = PendingRestore { fit: config.field("fit")?, tensors: Vec::new(), indices: BTreeMap::new() };
        for (name, tensor) in tensors {
            stored_fit.indices.insert(name, stored_fit.tensors.len());
            stored_fit.tensors.push(Some(tensor));
        }
        let engine = progress.model.engine();
        check_same("its data's", &stored_fit.fit.field("data").map_err(damaged)?, &self.data)?;
        (position.epoch, position.step) = (stored_fit.field("epoch")?, stored_fit.field("step")?);
        let batches_taken = stored_fit.field::<usize>("position")?;
        if position.step > progress.steps || batches_taken == 0 || batches_taken > isize::MAX as usize {
            return Err(damaged(error!(File, "it stands at step {} and position {batches_taken}", position.step)));
        }
        let epochs = position.epoch.saturating_add(usize::from(position.step > 0));
        ensure!(epochs <= progress.epochs, File, "the backup has reached epoch {epochs}, but this fit has only {}", progress.epochs;
            "ask for more epochs, or delete the backup");

        // The first batch of the pass draws its order again, and makes any weights that wait for data.
        position.shuffle_seed = stored_fit.field::<i64>("pass_seed")? as u64;
        engine.set_seed(position.shuffle_seed);
        training.advance(arena)?;
        training.feed.skip_to(batches_taken)?;
        let (ours, saver) = describe(progress)?;
        for (key, ours) in ours.iter().filter(|(key, _)| *key != "metadata") {
            check_same("its model's", &config.field(key)?, ours)?;
        }
        for (name, variable) in saver.into_variables() {
            if stored_fit.slot(&name).and_then(|slot| slot.as_ref().map(Tensor::spec)) != Some(variable.spec()) {
                return Err(damaged(error!(File, "it has no tensor {name:?} of {}", variable.spec())));
            }
        }

        progress.history = History(stored_fit.series("history")?);
        let mut stored = stored_fit.field::<Vec<Value>>("callbacks")?;
        for callback in callbacks {
            let Some(CallbackState { key, .. }) = callback.state() else { continue };
            let is_its = |state: &Value| state.field::<String>("key").is_ok_and(|stored| stored == key);
            let Some(state) = stored.iter().position(is_its).map(|at| stored.remove(at)) else { continue };
            let mut tensor = |name: String| {
                let tensor = stored_fit.take(&name)?;
                engine.tensor_from_bytes(tensor.shape(), tensor.dtype(), &tensor.to_bytes()?)
            };
            let mut restore = || {
                let names = state.field::<Vec<String>>("tensors")?;
                let tensors = names.into_iter().map(&mut tensor).try_vec()?;
                let numbers = state.field("numbers")?;
                callback.restore(CallbackState { key: key.clone(), numbers, tensors })
            };
            restore().map_err(damaged)?;
        }
        Ok(Some(stored_fit))
    }
}

impl PendingRestore {
    /// Puts back the variables and the engine's seed, undoing what the start of training did to them.
    pub fn restore(mut self, position: &FitPosition, progress: &mut Progress) -> Result<()> {
        for (name, values) in self.series("logs")? {
            values.iter().for_each(|&value| progress.log(&name, value));
        }
        progress.compiled.stopping.set(self.field("stopping")?);
        progress.tracker.is_empty.set(false);
        progress
            .tracker
            .restore(&self.field::<Option<Vec<Value>>>("totals")?.unwrap_or_default())
            .map_err(damaged)?;
        progress.step = position.step.saturating_sub(1);
        progress.model.engine().set_seed(self.field::<i64>("seed")? as u64);
        let variables = describe(progress)?.1.into_variables();
        variables.iter().try_for_each(|(name, variable)| variable.reload(&self.take(name)?))
    }

    fn field<T: Setting>(&self, name: &str) -> Result<T> {
        self.fit.field(name).map_err(damaged)
    }

    fn series(&self, key: &str) -> Result<Vec<(String, Vec<f64>)>> {
        let series = |entry: &Value| Ok((entry.field("name")?, entry.field("values")?));
        self.field::<Vec<Value>>(key)?.iter().map(series).try_vec().map_err(damaged)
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

/// The model as it is saved, with the epoch's running sums.
fn describe(progress: &Progress) -> Result<(Vec<(&'static str, Value)>, Saver)> {
    let (mut config, mut saver) = Saver::of(&progress.model)?;
    config.push(("sums", saver.variables(&progress.tracker.variables())));
    Ok((config, saver))
}

fn damaged(error: Error) -> Error {
    match error.kind() {
        ErrorKind::OutOfMemory => error,
        _ => {
            error!(File, "the backup does not fit together: {}", error.message(); "delete it to start afresh")
        }
    }
}

/// Refuses a backup that describes anything otherwise than this fit does.
fn check_same(whose: &str, stored: &Value, ours: &Value) -> Result<()> {
    let mut pending = vec![("description", stored, ours)];
    while let Some((name, stored, ours)) = pending.pop() {
        let is_same = match (stored, ours) {
            (Value::Map(_), Value::Map(entries)) => {
                // A callback may have frozen or thawed a layer, and an option may be newer than the backup.
                let compared = entries.iter().filter(|(key, _)| key != "trainable").rev();
                pending.extend(compared.filter_map(|(key, ours)| Some((&**key, stored.get(key)?, ours))));
                true
            }
            (Value::List(stored), Value::List(ours)) => {
                ensure!(stored.len() == ours.len(), File,
                    "the backup is of another fit: {whose} {name} has {} entries there, and {} here", stored.len(), ours.len();
                    "delete it to start afresh, or give this fit a backup of its own");
                pending.extend(stored.iter().zip(ours).rev().map(|(stored, ours)| (name, stored, ours)));
                true
            }
            // Another device adds up a row in another order.
            (Value::Float(a), Value::Float(b)) if a.is_finite() => (a - b).abs() <= 1e-5 * a.abs(),
            _ => format!("{stored}") == format!("{ours}"),
        };
        ensure!(is_same, File, "the backup is of another fit: {whose} {name} is {stored} there, and {ours} here";
            "delete it to start afresh, or give this fit a backup of its own");
    }
    Ok(())
}
