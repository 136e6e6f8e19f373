//! Keras's files. A `.keras` file is a zip of `config.json`, which describes the layers, an HDF5 file
//! of their weights, and any vocabularies. The older `.h5` file is in [`legacy`].

mod compile;
mod graph;
mod layers;
mod layouts;
pub(super) mod legacy;
mod operations;
mod options;
mod vocabulary;
mod weights;

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::Path;

use nnscript_core::nn::Model;
use nnscript_core::{Engine, Error, ErrorKind, Result};
use serde_json::Value as Json;

use self::layers::Builder;
pub(super) use self::weights::Weights;
use super::{LoadedModel, limits};
use crate::formats::zip::Archive;
use crate::formats::{Location, unreadable};
use crate::names;

const WEIGHTS: &str = "model.weights.h5";

/// Of the Keras that saved a file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(u32, u32);

impl Version {
    pub fn parse(text: &str) -> Result<Self> {
        let mut numbers = text.split('.').map(|number| number.parse().ok());
        match (numbers.next().flatten(), numbers.next().flatten()) {
            (Some(major @ (2 | 3)), Some(minor)) => Ok(Self(major, minor)),
            _ => Err(invalid(format!(
                "it was saved by Keras {}, and only the files of Keras 2 and 3 are read",
                names::quoted(text)
            ))
            .with_help("load it in Keras 2 or 3, and save it again")),
        }
    }

    fn is_keras_2(self) -> bool {
        self.0 == 2
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// What is in a file of either kind.
pub(super) struct Contents {
    pub version: Version,
    /// The model's description, as Keras 3 puts it in a `.keras` file.
    pub config: Json,
    pub weights: Weights,
    /// The text of each vocabulary, by its layer's group.
    pub vocabularies: BTreeMap<String, String>,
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

/// Names the file in an error, whose text may come from that file.
fn in_file(path: &Path) -> impl Fn(Error) -> Error {
    move |error| match error.kind() {
        ErrorKind::OutOfMemory | ErrorKind::Device => error,
        _ => unreadable(path, names::printable(&error.to_string())),
    }
}

/// Reads a `.keras` file.
pub(super) fn unzip(location: Location) -> Result<Contents> {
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
    let metadata = json("metadata.json")?;
    let version = Version::parse(metadata["keras_version"].as_str().unwrap_or_default())
        .map_err(in_file(path))?;
    let mut config = json("config.json")?;
    if version.is_keras_2() {
        legacy::upgrade(&mut config, version).map_err(in_file(path))?;
    }

    let mut vocabularies = BTreeMap::new();
    for name in &entries {
        let asset = name.strip_prefix("assets");
        if let Some(group) = asset.and_then(|asset| asset.strip_suffix("/vocabulary.txt")) {
            let text = String::from_utf8(archive.read(name, limits::MAX_JSON_BYTES as u64)?)
                .map_err(|_| unreadable(path, format!("{} is not UTF-8", names::quoted(name))))?;
            vocabularies.insert(group.to_owned(), text);
        }
    }
    let weights = archive.read(WEIGHTS, isize::MAX as u64)?;
    Ok(Contents {
        version,
        config,
        weights: Weights::open(weights).map_err(in_file(path))?,
        vocabularies,
    })
}

fn open_hdf5(location: Location) -> Result<Weights> {
    let path = location.name();
    let (mut file, _) = location.open()?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)
        .map_err(|error| unreadable(path, error))?;
    Weights::open(bytes).map_err(in_file(path))
}

/// Reads a `.h5` file.
pub(super) fn read_hdf5(location: Location) -> Result<Contents> {
    let weights = open_hdf5(location)?;
    legacy::description(&weights)
        .and_then(|config| legacy::contents(config, weights))
        .map_err(in_file(location.name()))
}

/// Gives `model` the weights in a `.h5` or `.weights.h5` file. If they do not suit it, none changes.
pub(super) fn load_weights(location: Location, model: &Model) -> Result<()> {
    let weights = open_hdf5(location)?;
    layouts::of_model(&weights, model)
        .and_then(|places| weights.fill(&places))
        .map_err(in_file(location.name()))
}

/// With `compile`, it also takes the loss, the metrics, the optimizer and its state.
pub(super) fn load(
    path: &Path,
    contents: &Contents,
    engine: &Engine,
    compile: bool,
) -> Result<LoadedModel> {
    let (model, warnings) = assemble(contents, engine, compile).map_err(in_file(path))?;
    Ok(LoadedModel {
        model,
        format: format!("Keras model, saved by Keras {}", contents.version),
        warnings: warnings
            .iter()
            .map(|warning| format!("{}: {warning}", path.display()))
            .collect(),
    })
}

/// The model, and any warnings.
fn assemble(contents: &Contents, engine: &Engine, compile: bool) -> Result<(Model, Vec<String>)> {
    let weights = &contents.weights;
    layers::check_classes(&contents.config)?;
    let mut builder = Builder::new(engine, contents);
    let model = builder.model()?;
    weights.fill(&layouts::of_loaded(weights, &builder)?)?;
    if contents.version.is_keras_2() {
        builder.freeze_within_frozen_models();
    }
    let warning = if compile {
        compile::restore(&model, contents)?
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
