//! Keras 3's `.keras` file: a zip of `config.json`, which describes the layers, and an HDF5 file of
//! their weights.

mod compile;
mod graph;
mod layers;
mod operations;
mod options;
mod weights;

use nnscript_core::nn::Model;
use nnscript_core::{Engine, Error, ErrorKind, Result};
use serde_json::Value as Json;

use self::layers::Builder;
use self::weights::Weights;
use super::limits;
use crate::formats::zip::Archive;
use crate::formats::{Location, unreadable};
use crate::names;

const WEIGHTS: &str = "model.weights.h5";

pub(super) struct Loaded {
    pub model: Model,
    /// Of the Keras that saved it.
    pub version: String,
    /// Where it will not do as it does in Keras.
    pub warnings: Vec<String>,
}

fn invalid(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::File, why)
}

fn class_of(entry: &Json) -> &str {
    entry["class_name"].as_str().unwrap_or_default()
}

/// The items of an array or of a Python tuple.
fn items(list: &Json) -> Option<&[Json]> {
    let list = if class_of(list) == "__tuple__" {
        &list["config"]["value"]
    } else {
        list
    };
    list.as_array().map(Vec::as_slice)
}

/// A value from the file, short enough for a message.
fn shown(value: &Json) -> String {
    match (value, value["config"].as_str()) {
        (_, Some(function)) if class_of(value) == "function" => names::quoted(function),
        (Json::String(text), _) => names::quoted(text),
        _ if !class_of(value).is_empty() => names::quoted(class_of(value)),
        _ => value.to_string().chars().take(60).collect(),
    }
}

/// With `compile`, it also takes the loss, the metrics, the optimizer and its state.
pub(super) fn load(location: Location, engine: &Engine, compile: bool) -> Result<Loaded> {
    let path = location.name();
    let mut archive = Archive::open(location)?;
    let entries = archive.names();
    if let Some(missing) = ["config.json", "metadata.json", WEIGHTS]
        .into_iter()
        .find(|name| !entries.iter().any(|entry| entry == name))
    {
        let error = unreadable(
            path,
            format!("it is a zip archive with no {missing}, so it is not a Keras model"),
        );
        return Err(if entries.iter().any(|entry| entry.ends_with("data.pkl")) {
            error.with_help(
                "it is PyTorch's: save its state_dict as safetensors, for model.load_torch_weights",
            )
        } else {
            error
        });
    }
    let mut json = |name| {
        let bytes = archive.read(name, limits::MAX_JSON_BYTES as u64)?;
        limits::parse(&bytes).map_err(|why| unreadable(path, format!("{name}: {why}")))
    };
    let version = json("metadata.json")?["keras_version"]
        .as_str()
        .unwrap_or_default()
        .to_owned();
    let Some(minor) = version
        .strip_prefix("3.")
        .and_then(|rest| rest.split('.').next()?.parse().ok())
    else {
        return Err(unreadable(
            path,
            format!(
                "it was saved by Keras {}, and only Keras 3's files are read",
                names::quoted(&version)
            ),
        )
        .with_help("load it in Keras 3 and save it again"));
    };
    let config = json("config.json")?;
    let weights = archive.read(WEIGHTS, isize::MAX as u64)?;

    let (model, warnings) =
        assemble(&config, weights, engine, minor, compile).map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory | ErrorKind::Device => error,
            _ => unreadable(path, names::printable(&error.to_string())),
        })?;
    let warnings = warnings
        .iter()
        .map(|warning| format!("{}: {warning}", path.display()))
        .collect();
    Ok(Loaded {
        model,
        version,
        warnings,
    })
}

/// The model, and any warnings, from the two parts of a file that Keras 3.`minor` saved.
pub(super) fn assemble(
    config: &Json,
    weights: Vec<u8>,
    engine: &Engine,
    minor: u32,
    compile: bool,
) -> Result<(Model, Vec<String>)> {
    layers::check_classes(config)?;
    let mut builder = Builder::new(engine, minor);
    let mut weights = Weights::open(weights)?;
    let model = builder.model(config)?;
    for (layer, groups) in builder.weighted.iter() {
        weights.fill(layer, groups)?;
    }
    let warning = if compile {
        compile::restore(&model, config, &mut weights)?
    } else {
        None
    };
    let about_mask = builder.loses_mask.map(|layer| {
        format!(
            "Keras drops the mask of what goes into {layer} for other layers that read it too, and \
             nnscript keeps it, so padded sequences may get other predictions"
        )
    });
    Ok((model, warning.into_iter().chain(about_mask).collect()))
}
