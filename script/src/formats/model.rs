//! A model as one safetensors file: its tensors, and its architecture as JSON in the header. Loading one
//! runs no code.

use std::path::Path;

use nnscript_core::config::Value;
use nnscript_core::nn::{Model, Saved};
use nnscript_core::{Engine, ErrorKind};

use super::safetensors::{self, Reader};
use super::{json, unreadable, unwritable};
use crate::fault::Result;
use crate::names;

const VERSION_KEY: &str = "nnscript.format_version";
const MODEL_KEY: &str = "nnscript.model";
/// The version that is written, and the newest that is read.
const VERSION: u32 = 1;

pub(crate) fn save(path: &Path, model: &Model) -> Result<()> {
    if path
        .extension()
        .is_some_and(|end| ["keras", "h5", "onnx"].iter().any(|other| end.eq_ignore_ascii_case(other)))
    {
        return Err(unwritable(path, "its name promises another format than safetensors")
            .help("end the name with .safetensors"));
    }
    let saved = model.to_saved()?;
    let config = json::from_value(&saved.config)
        .map_err(|what| unwritable(path, format!("{what} cannot be stored")))?
        .to_string();
    // A file that could not be opened again is worse than none.
    serde_json::from_str::<serde_json::Value>(&config)
        .map_err(|error| unwritable(path, format!("the model is nested too deeply: {error}")))?;
    safetensors::write(path, [(VERSION_KEY, VERSION.to_string()), (MODEL_KEY, config)], &saved.tensors)
}

pub(crate) struct Stored {
    pub model: Model,
    version: u32,
    /// Its optimizer and losses as plain data, if it was compiled.
    compiled: Option<Value>,
}

impl Stored {
    /// What is in the file, for people.
    pub fn describe(&self) -> Result<String> {
        let mut text = format!("nnscript model, format version {}\n{}", self.version, self.model.summary()?);
        for (label, tensors) in [("Input", self.model.inputs()), ("Output", self.model.outputs())] {
            text.extend(tensors.iter().map(|tensor| format!("\n{label}: {}", tensor.spec())));
        }
        match self.compiled.as_ref().map(|compiled| (compiled.get("optimizer"), compiled.get("objectives"))) {
            Some((Some(optimizer), Some(Value::List(objectives)))) => {
                text += &format!("\nOptimizer: {}", class_name(optimizer));
                let losses = objectives.iter().filter_map(|objective| objective.get("loss"));
                text.extend(losses.map(|loss| format!("\nLoss: {}", class_name(loss))));
            }
            _ => text += "\nNot compiled",
        }
        if let Ok(metadata) = json::from_value(&self.model.metadata()) {
            text += &format!("\nMetadata: {metadata}");
        }
        Ok(names::printable(&text))
    }
}

/// The class of a stored optimizer or loss.
fn class_name(stored: &Value) -> &str {
    match (stored, stored.get("optimizer").unwrap_or(stored).get("class_name")) {
        (_, Some(Value::Text(name))) => name,
        (Value::None, _) => "none",
        _ => "a recorded function",
    }
}

pub(crate) fn load(path: &Path, engine: &Engine) -> Result<Stored> {
    let file = Reader::open(path)?;
    let (Some(version), Some(config)) = (file.note(VERSION_KEY), file.note(MODEL_KEY)) else {
        return Err(
            unreadable(path, "it holds tensors, but no nnscript model").help("load(path) gives its tensors")
        );
    };
    let Ok(version @ 1..=VERSION) = version.parse() else {
        let why = format!(
            "its format version is {}, and this nnscript reads up to {VERSION}",
            names::quoted(version)
        );
        return Err(unreadable(path, why).help("use a newer nnscript"));
    };
    let config = serde_json::from_str(config)
        .map_err(|error| unreadable(path, format!("its model is not valid JSON: {error}")))?;
    let saved = Saved { config: json::to_value(config), tensors: file.tensors(engine)? };
    let compiled = saved.config.get("compiled").cloned();
    match Model::from_saved(engine, saved) {
        Err(error) if error.kind() != ErrorKind::OutOfMemory => Err(unreadable(path, error)),
        model => Ok(Stored { model: model?, version, compiled }),
    }
}
