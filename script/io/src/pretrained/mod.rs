//! Models in the folders that Hugging Face's transformers reads and writes.
//!
//! Each family builds an ordinary model whose layers are named after the checkpoint's modules, which is
//! all that reading and writing the weights need to know.

mod checkpoint;
mod config;
mod families;
mod generate;
mod net;
mod parameters;
mod sampling;
mod source;
#[cfg(feature = "tokenizer")]
pub mod tokenizer;

use std::path::Path;

use nnscript_core::config::Value;
use nnscript_core::nn::Model;
use nnscript_core::{DType, Engine, Result, Spec};
use serde_json::json;

use self::checkpoint::Checkpoint;
use self::config::Config;
use self::families::Family;
pub use self::generate::{Generation, generate};
use self::net::Net;
pub use self::sampling::Sampling;
pub use self::source::Source;
use crate::formats::{in_file, json, make_parent, safetensors, unwritable};
use crate::{errors, names};

const CONFIG_FILE: &str = "config.json";
const WEIGHTS_FILE: &str = "model.safetensors";
/// The entry of a model's metadata that has its configuration.
const CONFIG_KEY: &str = "config";

/// What a model gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    /// The last hidden state.
    Features,
    /// Logits for each text or image.
    Classification,
    /// Logits for each token.
    TokenClassification,
    /// Logits of the token after each.
    CausalLm,
}

impl Task {
    const NAMES: [(Self, &str); 4] = [
        (Self::Features, "features"),
        (Self::Classification, "classification"),
        (Self::TokenClassification, "token_classification"),
        (Self::CausalLm, "causal_lm"),
    ];

    /// The task that a script calls `name`.
    pub fn named(name: &str) -> Result<Self> {
        let found = Self::NAMES.iter().find(|(_, known)| *known == name);
        found.map(|&(task, _)| task).ok_or_else(|| {
            errors::argument(format!("there is no task {}", names::quoted(name))).with_help(
                format!("the tasks are {:?}", Self::NAMES.map(|(_, name)| name)),
            )
        })
    }

    fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    fn has_labels(self) -> bool {
        matches!(self, Self::Classification | Self::TokenClassification)
    }
}

/// What is to differ from the checkpoint.
#[derive(Clone, Copy, Default)]
pub struct Options {
    /// By default the checkpoint's own, or the features if its head is of another kind.
    pub task: Option<Task>,
    /// The number of classes.
    pub num_labels: Option<usize>,
    /// Whether the dense layers and the embeddings below the head are frozen in `bfloat16`.
    pub in_bfloat16: bool,
}

/// A model that was read from a folder.
pub struct Loaded {
    /// The model itself.
    pub model: Model,
    /// The layers of its head that the checkpoint had no weights for, which are untrained.
    pub new_layers: Vec<String>,
}

/// Reads the model in `source`, one tensor at a time.
pub fn load(source: &Source, engine: &Engine, options: Options) -> Result<Loaded> {
    let config_path = source.require(CONFIG_FILE)?;
    let mut config = Config::read(&config_path)?;
    let family = Family::of(&config).map_err(in_file(&config_path))?;
    let task = options.task.unwrap_or_else(|| family.task_of(&config));
    config.set("architectures", json!([family.class_for(task)?]));
    match options.num_labels {
        Some(_) if !task.has_labels() => {
            let why = format!("num_labels has no use in the task {:?}", task.name());
            return Err(errors::argument(why).with_help("add task: \"classification\""));
        }
        Some(count) => config.set_label_count(count)?,
        None => {}
    }

    // A chat model lists the tokens that end a turn only here.
    if task == Task::CausalLm
        && let Some(generation_path) = source.find("generation_config.json")?
        && let Some(ends) = Config::read(&generation_path)?.get("eos_token_id")
    {
        config.set("eos_token_id", ends.clone());
    }

    let mut net = Net::new(engine, &config, family.prefix_for(task));
    net.in_bfloat16 = options.in_bfloat16;
    let output = (family.build)(&net, task).map_err(in_file(&config_path))?;
    let (model, head) = net.finish(&output)?;
    let new_layers =
        Checkpoint::open(source)?.fill(&parameters::of(&model)?, family.prefix, &head)?;

    let mut metadata = Vec::new();
    if task.has_labels() {
        metadata.push(("labels".to_owned(), json::to_value(json!(config.labels()?))));
    }
    metadata.push((CONFIG_KEY.to_owned(), config.into_value()));
    model.set_metadata(Value::Map(metadata))?;
    Ok(Loaded { model, new_layers })
}

/// Writes a model that [`load`] gave as a folder that transformers opens, with any adapters merged in.
pub fn save(folder: &Path, model: &Model) -> Result<()> {
    let (mut config, _) =
        origin_of(model).map_err(|error| error.with_help("model.save(path) writes any model"))?;
    if let Some(labels) = model.metadata().get("labels") {
        config.rename_labels(labels)?;
    }
    config.set_stored_type("float32");

    let parameters = parameters::of(model)?;
    let mut specs = Vec::new();
    for parameter in &parameters {
        specs.push((
            parameter.name.clone(),
            Spec::new(parameter.stored_shape(), DType::F32)?,
        ));
    }
    let weights_path = folder.join(WEIGHTS_FILE);
    make_parent(&weights_path).map_err(|error| unwritable(folder, error))?;
    safetensors::write_computed(
        &weights_path,
        [("format", "pt".to_owned())],
        &specs,
        |index| parameters[index].stored_value(),
    )?;
    json::write(&folder.join(CONFIG_FILE), &config.into_value())
}

/// What a model that [`load`] gave was built from.
fn origin_of(model: &Model) -> Result<(Config, &'static Family)> {
    let config = model.metadata().get(CONFIG_KEY).and_then(Config::of_value);
    let origin = config.and_then(|config| Family::of(&config).ok().map(|family| (config, family)));
    origin.ok_or_else(|| {
        errors::argument("the model's metadata lacks the config that from_pretrained puts there")
    })
}
