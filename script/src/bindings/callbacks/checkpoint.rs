//! Keras's `ModelCheckpoint`: saves the model as it trains.

use std::cell::RefCell;
use std::path::PathBuf;

use nnscript_core::DType;
use nnscript_core::train::{self, CallbackState, Direction, Event};
use nnscript_io::formats::{make_parent, model, unwritable};
use nnscript_io::names;
use nnscript_nn::binding::Best;

use super::backup::FitFiles;
use super::{Callback, Frequency, is_worth_keeping};
use crate::Progress;
use crate::bindings::calls::call::Call;
use crate::bindings::calls::classes;
use crate::bindings::calls::registry::{Function, function};
use crate::fault::{Fault, Result};
use crate::runner::Run;

/// The widest number, and the most decimals, that a file name may ask for.
const MOST_DIGITS: usize = 20;

#[derive(Clone)]
pub(in crate::bindings) struct ModelCheckpoint {
    filepath: String,
    template: Vec<Piece>,
    monitor: String,
    /// With none, every checkpoint is written.
    best: Option<Best>,
    frequency: Frequency,
    include_optimizer: bool,
    is_verbose: bool,
}

/// A part of a file name such as `model-{epoch:02d}-{val_loss:.2f}.safetensors`.
#[derive(Clone, Debug, PartialEq)]
enum Piece {
    Text(String),
    Number {
        name: String,
        width: usize,
        decimals: Option<usize>,
    },
}

pub(super) fn declare() -> Function {
    function(
        "ModelCheckpoint(filepath, monitor = \"val_loss\", verbose = 0, save_best_only = false, \
         save_weights_only = false, mode = \"auto\", save_freq = \"epoch\", \
         initial_value_threshold = ())",
        "Saves the model after each epoch, or each `save_freq` batches. The path may have \
         `{epoch:02d}`, `{batch}` and logs such as `{val_loss:.2f}`.",
        create,
    )
}

fn create(call: &Call) -> Result<Callback> {
    model::check_name(&call.get::<PathBuf>("filepath")?)?;
    let filepath: String = call.get("filepath")?;
    let monitor: String = call.get("monitor")?;
    let mode: Direction = classes::setting(call, "mode", &call.get("mode")?)?;
    let mut best = Best::new(&monitor, mode, 0.0);
    let best_only = call.get::<bool>("save_best_only")?;
    let threshold = call.get::<Option<f64>>("initial_value_threshold")?;
    best.value = threshold.unwrap_or(f64::NAN);
    if threshold.is_some() && !best_only {
        return Err(call.misuse("initial_value_threshold needs save_best_only"));
    }
    let template = parse(&filepath)?;
    let frequency = Frequency::of(call, "save_freq")?;
    let needed = template
        .iter()
        .filter_map(Piece::name)
        .chain(best_only.then_some(&*monitor));
    if let (Frequency::Batches(_), Some(name)) =
        (frequency, { needed }.find(|name| name.starts_with("val_")))
    {
        return Err(Fault::argument(format!(
            "ModelCheckpoint needs {name}, which is known only at the end of an epoch"
        ))
        .help("leave save_freq at \"epoch\", or use a number from training"));
    }
    Ok(Callback::Checkpoint(ModelCheckpoint {
        filepath,
        template,
        monitor,
        best: best_only.then_some(best),
        frequency,
        include_optimizer: !call.get::<bool>("save_weights_only")?,
        is_verbose: crate::bindings::models::training::verbosity(call)? > 0,
    }))
}

/// Reads the part of Python's format strings that people use in file names.
fn parse(filepath: &str) -> Result<Vec<Piece>> {
    let malformed = || {
        Fault::argument(format!(
            "the braces in {} are not understood",
            names::quoted(filepath)
        ))
        .help("write {epoch}, {epoch:03d} or {val_loss:.2f}, and {{ or }} for a brace")
    };
    let mut pieces = Vec::new();
    let mut rest = filepath;
    while let Some(at) = rest.find(['{', '}']) {
        let (text, tail) = rest.split_at(at);
        if tail.starts_with("{{") || tail.starts_with("}}") {
            pieces.push(Piece::Text(rest[..=at].into()));
            rest = &tail[2..];
            continue;
        }
        let (field, tail) = tail
            .strip_prefix('{')
            .and_then(|tail| tail.split_once('}'))
            .ok_or_else(malformed)?;
        pieces.extend([
            Piece::Text(text.into()),
            Piece::number(field).ok_or_else(malformed)?,
        ]);
        rest = tail;
    }
    pieces.push(Piece::Text(rest.into()));
    Ok(pieces)
}

impl Piece {
    fn number(field: &str) -> Option<Self> {
        let (name, format) = field.split_once(':').unwrap_or((field, ""));
        let digits = |text: &str| text.parse().ok().filter(|&count| count <= MOST_DIGITS);
        let (width, decimals) = match format
            .strip_suffix('f')
            .map(|format| (format, format.split_once('.')))
        {
            Some((_, Some((width, decimals)))) => (width, Some(digits(decimals)?)),
            Some((width, None)) => (width, Some(6)),
            None => format
                .strip_suffix('d')
                .map_or((format, None), |width| (width, Some(0))),
        };
        // Python pads with spaces unless the width starts with a zero, which no file name wants.
        let width = if width.is_empty() {
            0
        } else {
            digits(width).filter(|_| width.starts_with('0'))?
        };
        (!name.is_empty()).then(|| Self::Number {
            name: name.into(),
            width,
            decimals,
        })
    }

    fn name(&self) -> Option<&str> {
        if let Self::Number { name, .. } = self {
            Some(name)
        } else {
            None
        }
    }
}

/// The checkpoints of one fit.
pub(super) struct Saver<'a> {
    options: &'a ModelCheckpoint,
    run: &'a Run,
    backup: Option<&'a RefCell<FitFiles>>,
    best: Option<Best>,
}

impl ModelCheckpoint {
    pub(super) fn start<'a>(
        &'a self,
        run: &'a Run,
        backup: Option<&'a RefCell<FitFiles>>,
    ) -> Saver<'a> {
        Saver {
            options: self,
            run,
            backup,
            best: self.best.clone(),
        }
    }

    fn file_name(&self, mut value_of: impl FnMut(&str) -> Option<f64>) -> Result<String> {
        let text = |piece: &Piece| match *piece {
            Piece::Text(ref text) => Ok(text.clone()),
            Piece::Number {
                ref name,
                width,
                decimals,
            } => match (value_of(name), decimals) {
                (Some(value), Some(decimals)) => Ok(format!("{value:0width$.decimals$}")),
                (Some(value), None) if value.fract() == 0.0 => Ok(format!("{value:0width$}")),
                (Some(value), None) => Ok(format!("{:0width$}", value as f32)),
                (None, _) => Err(Fault::argument(format!(
                    "ModelCheckpoint's filepath has {}, which this fit does not log",
                    names::quoted(name)
                ))
                .help("use epoch, batch, or a name from the history")),
            },
        };
        self.template.iter().map(text).collect()
    }
}

impl Saver<'_> {
    /// Finds now what would otherwise fail after the first epoch.
    fn begin(&mut self, progress: &train::Progress) -> Result<()> {
        for best in self.best.iter_mut() {
            best.begin("ModelCheckpoint", progress)?;
        }
        let is_logged = |name: &str| {
            ["epoch", "batch", "learning_rate"].contains(&name)
                || Best::new(name, Direction::Min, 0.0)
                    .begin("", progress)
                    .is_ok()
        };
        let [one, other] = [1.0, 2.0].map(|value| {
            self.options
                .file_name(|name| is_logged(name).then_some(value))
        });
        let [one, other] = [self.run.admit(one?)?, self.run.admit(other?)?];
        if one.parent() == other.parent() {
            make_parent(&one).map_err(|error| unwritable(&one, error))?;
        }
        match self.backup {
            Some(backup) => backup
                .borrow()
                .checkpoints
                .restore(&self.options.filepath, self.run),
            None => Ok(()),
        }
    }

    fn save(&mut self, progress: &train::Progress) -> Result<()> {
        let ModelCheckpoint {
            monitor,
            include_optimizer,
            ..
        } = self.options;
        let epoch = progress.epoch() + 1;
        let logs = progress.logs()?;
        if logs.get("loss").is_some_and(|loss| !loss.is_finite())
            || !is_worth_keeping(progress.model())?
        {
            self.run
                .warn("no checkpoint is saved, since the loss or the weights are no longer finite");
            return Ok(());
        }
        let mut reason = String::new();
        if let Some(best) = &mut self.best {
            if !best.is_due(progress) {
                return Ok(());
            }
            let before = best.value as f32;
            let has_improved = best.improves(progress)?;
            if !has_improved {
                self.say(|| format!("Epoch {epoch}: {monitor} did not improve on {before}"));
                return Ok(());
            }
            reason = format!("{monitor} improved to {}; ", best.value as f32);
        }
        let name = self.options.file_name(|name| match name {
            "epoch" => Some(epoch as f64),
            "batch" => Some(progress.step() as f64 + 1.0),
            _ => logs.get(name),
        })?;
        let path = self.run.admit(&name)?;
        make_parent(&path).map_err(|error| unwritable(&path, error))?;
        model::save(
            &path,
            progress.model(),
            model::SaveOptions {
                dtype: DType::F32,
                include_optimizer: *include_optimizer,
            },
        )?;
        if let Some(backup) = self.backup {
            backup
                .borrow_mut()
                .checkpoints
                .note_saved(&self.options.filepath, &name);
        }
        self.say(|| format!("Epoch {epoch}: {reason}saved {name}"));
        Ok(())
    }

    fn say(&self, text: impl FnOnce() -> String) {
        if self.options.is_verbose {
            self.run
                .host
                .progress(Progress::Notice(&names::printable(&text())));
        }
    }
}

impl train::Callback for Saver<'_> {
    fn on(&mut self, event: Event, progress: &mut train::Progress) -> nnscript_core::Result<()> {
        if self
            .backup
            .is_some_and(|backup| backup.borrow().is_read_only)
        {
            return Ok(());
        }
        let outcome = match event {
            Event::TrainBegin => self.begin(progress),
            _ if self.options.frequency.is_due(event, progress) => self.save(progress),
            _ => Ok(()),
        };
        self.run.relay.send(outcome)
    }

    fn state(&self) -> Option<CallbackState> {
        let key = format!(
            "ModelCheckpoint of {} in {}",
            self.options.monitor, self.options.filepath
        );
        self.best
            .as_ref()
            .map(|best| CallbackState::new(key, [best.value]))
    }

    fn restore(&mut self, state: CallbackState) -> nnscript_core::Result<()> {
        let [value] = state.to_array()?;
        for best in self.best.iter_mut() {
            best.value = value;
        }
        Ok(())
    }
}
