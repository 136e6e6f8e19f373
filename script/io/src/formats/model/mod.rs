//! Models as files: our own format, and those of other frameworks. Loading one runs no code.

pub mod file;
#[cfg(test)]
mod fuzz;
mod keras;
mod limits;
pub mod onnx;
mod save_options;
pub mod torch;

use std::io::Read;
use std::path::Path;

use nnscript_core::config::Value;
use nnscript_core::nn::Model;
use nnscript_core::{DType, Engine, ErrorKind, Result, Variable};

use super::{Location, json, unreadable, unwritable};
use crate::names;

/// How much of a model is saved.
#[derive(Clone, Copy)]
pub struct SaveOptions {
    /// The type that the weights are stored in.
    pub dtype: DType,
    /// Whether to store the optimizer's state, which resuming training needs.
    pub include_optimizer: bool,
}

impl Default for SaveOptions {
    fn default() -> Self {
        Self {
            dtype: DType::F32,
            include_optimizer: true,
        }
    }
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension()
        .is_some_and(|end| end.eq_ignore_ascii_case(extension))
}

/// Refuses to write our format under a name that other programs would take for theirs.
pub fn check_name(path: &Path) -> Result<()> {
    let help = match ["keras", "h5", "hdf5", "pt", "pth", "onnx"]
        .into_iter()
        .find(|end| has_extension(path, end))
    {
        Some("onnx") => {
            "model.export_onnx(path) writes ONNX; otherwise end the name with .safetensors"
        }
        Some(_) => "end the name with .safetensors",
        None => return Ok(()),
    };
    Err(unwritable(path, "its name promises another format than safetensors").with_help(help))
}

/// Writes a model in nnscript's own format.
pub fn save(path: &Path, model: &Model, options: SaveOptions) -> Result<()> {
    check_name(path)?;
    let mut saved = model.to_saved()?;
    if !options.include_optimizer {
        save_options::drop_optimizer_state(&mut saved)?;
    }
    if options.dtype != DType::F32 {
        save_options::cast_weights(&mut saved, options.dtype)?;
    }
    file::write(path, &saved)
}

/// A model that was read from a file.
pub struct LoadedModel {
    /// The model itself.
    pub model: Model,
    /// What kind of file it came from.
    format: String,
    /// Where it will not do as it did in the framework that saved it.
    pub warnings: Vec<String>,
}

impl LoadedModel {
    /// What is in the file, for people.
    pub fn describe(&self) -> Result<String> {
        let mut text = format!("{}\n{}", self.format, self.model.summary()?);
        for (label, tensors) in [
            ("Input", self.model.inputs()),
            ("Output", self.model.outputs()),
        ] {
            text.extend(
                tensors
                    .iter()
                    .map(|tensor| format!("\n{label}: {}", tensor.spec())),
            );
        }
        let compiled = self.model.to_saved()?.config.get("compiled").cloned();
        match compiled
            .as_ref()
            .map(|compiled| (compiled.get("optimizer"), compiled.get("objectives")))
        {
            Some((Some(optimizer), Some(Value::List(objectives)))) => {
                text += &format!("\nOptimizer: {}", class_name(optimizer));
                let losses = objectives
                    .iter()
                    .filter_map(|objective| objective.get("loss"));
                text.extend(losses.map(|loss| format!("\nLoss: {}", class_name(loss))));
            }
            _ => text += "\nNot compiled",
        }
        if let Ok(metadata) = json::from_value(&self.model.metadata()) {
            text += &format!("\nMetadata: {metadata}");
        }
        text.extend(
            self.warnings
                .iter()
                .map(|warning| format!("\nWarning: {warning}")),
        );
        Ok(names::printable(&text))
    }
}

/// The class of a stored optimizer or loss.
fn class_name(stored: &Value) -> &str {
    match (
        stored,
        stored.get("optimizer").unwrap_or(stored).get("class_name"),
    ) {
        (_, Some(Value::Text(name))) => name,
        (Value::None, _) => "none",
        _ => "a recorded function",
    }
}

/// Reads a model in nnscript's format or in Keras's, whatever the file's name.
pub fn load(path: &Path, engine: &Engine) -> Result<LoadedModel> {
    load_with(path, engine, true)
}

/// Like [`load`]. Without `compile`, the optimizer, losses and metrics are left out.
pub fn load_with(path: &Path, engine: &Engine, compile: bool) -> Result<LoadedModel> {
    load_from(Location::Disk(path), engine, compile)
}

/// The kinds of file that a model can be in.
enum Format {
    Native,
    Keras,
    Hdf5,
}

fn format_of(location: Location) -> Result<Format> {
    let mut start = Vec::new();
    let (file, _) = location.open()?;
    file.take(9)
        .read_to_end(&mut start)
        .map_err(|error| unreadable(location.name(), error))?;
    Ok(match &start[..] {
        // Our header's length may be anything, but its first letter is a brace.
        [.., b'{'] if !start.starts_with(b"PK\x03\x04") => Format::Native,
        [b'P', b'K', ..] => Format::Keras,
        [0x89, b'H', b'D', b'F', ..] => Format::Hdf5,
        _ => Format::Native,
    })
}

pub(crate) fn load_from(location: Location, engine: &Engine, compile: bool) -> Result<LoadedModel> {
    let contents = match format_of(location)? {
        Format::Native => return load_native(location, engine, compile),
        Format::Keras => keras::unzip(location)?,
        Format::Hdf5 => keras::read_hdf5(location)?,
    };
    keras::load(location.name(), &contents, engine, compile)
}

/// Gives `model` the weights in a file that [`load`] reads, or in one that Keras's `save_weights`
/// wrote. If they do not suit it, none is changed.
pub fn load_weights(path: &Path, model: &Model) -> Result<()> {
    let location = Location::Disk(path);
    if let Format::Hdf5 = format_of(location)? {
        return keras::load_weights(location, model);
    }
    // A custom loss may have weights, so the file's model is compiled. It is not kept, nor any
    // warning about it.
    let weights = load(path, model.engine())?.model.weights();
    let values = weights.iter().map(Variable::value);
    model.set_weights(&values.collect::<Result<Vec<_>>>()?)
}

fn load_native(location: Location, engine: &Engine, compile: bool) -> Result<LoadedModel> {
    let mut saved = file::read_from(location, engine)?;
    if saved.config.get("optimizer_state").is_some() {
        return Err(unreadable(
            location.name(),
            "it holds an optimizer's state, and no model",
        )
        .with_help("build the optimizer, and call its load"));
    }
    if saved.config.get("lora").is_some() {
        return Err(
            unreadable(location.name(), "it holds LoRA adapters, and no model").with_help(
                "make the model that they were trained on, and call its load_lora_weights",
            ),
        );
    }
    let mut format = match file::backup_version(&saved) {
        Some(version) => format!("nnscript backup, format version {version}"),
        None => format!("nnscript model, format version {}", file::VERSION),
    };
    if let dtype @ (DType::F16 | DType::BF16) = save_options::restore_weights(&mut saved)? {
        format += &format!(", with {dtype} weights");
    }
    if let (false, Value::Map(entries)) = (compile, &mut saved.config) {
        entries.retain(|(key, _)| key != "compiled");
    }
    match Model::from_saved(engine, saved) {
        Err(error) if error.kind() != ErrorKind::OutOfMemory => {
            Err(unreadable(location.name(), error))
        }
        model => Ok(LoadedModel {
            model: model?,
            format,
            warnings: Vec::new(),
        }),
    }
}
