//! The `.h5` file of Keras 2, which Keras 3 can write too. Its description is JSON in an attribute. That
//! is rewritten into what Keras 3 would put in a `.keras` file, and then loaded the same way.

mod calls;

use std::collections::BTreeMap;

use nnscript_core::Result;
use serde_json::{Map, Value as Json, json};

use super::{Contents, Version, Weights, class_of, invalid, layouts, options};
use crate::formats::model::limits;

/// Options of Keras 2 that choose only how it computes, or repeat what the model's input says.
const DROPPED_OPTIONS: &[&str] = &[
    "batch_input_shape",
    "input_length",
    "implementation",
    "query_shape",
    "key_shape",
    "value_shape",
    "jit_compile",
    "is_legacy_optimizer",
    "fn",
];

/// The operations of Keras 3 that have the name of a layer.
const NAMESAKES: &[&str] = &[
    "Add",
    "Subtract",
    "Multiply",
    "Maximum",
    "Minimum",
    "Concatenate",
    "Reshape",
    "Softmax",
    "Dot",
    "Average",
];

/// The model's description as the file has it, with what it was compiled with.
pub(in crate::formats::model) fn description(weights: &Weights) -> Result<Json> {
    let json = |name| match weights.string("/", name)? {
        Some(text) => {
            limits::parse(text.as_bytes()).map_err(|why| invalid(format!("{name}: {why}")))
        }
        None => Ok(Json::Null),
    };
    let mut config = json("model_config")?;
    if !config.is_object() {
        let has_weights =
            layouts::listing(weights)?.is_some() || !weights.members("/layers")?.groups.is_empty();
        return Err(if has_weights {
            invalid("it holds weights, and no model")
                .with_help("build the model, and call its load_weights")
        } else {
            invalid("it is an HDF5 file, but not one of a Keras model")
        });
    }
    if let Json::Object(mut training) = json("training_config")? {
        let optimizer = training.remove("optimizer_config").unwrap_or_default();
        training.insert("optimizer".into(), optimizer);
        config["compile_config"] = training.into();
    }
    Ok(config)
}

pub(in crate::formats::model) fn contents(mut config: Json, weights: Weights) -> Result<Contents> {
    let version = Version::parse(&weights.string("/", "keras_version")?.unwrap_or_default())?;
    upgrade(&mut config, version)?;
    Ok(Contents {
        version,
        config,
        weights,
        vocabularies: BTreeMap::new(),
    })
}

/// Rewrites a description and all that is in it, from the inside out.
pub(in crate::formats::model) fn upgrade(value: &mut Json, version: Version) -> Result<()> {
    match value {
        Json::Array(items) => items.iter_mut().try_for_each(|it| upgrade(it, version))?,
        Json::Object(entries) => entries
            .values_mut()
            .try_for_each(|it| upgrade(it, version))?,
        _ => {}
    }
    match class_of(value) {
        "" => {}
        "__tuple__" | "TensorShape" if value.get("items").is_some() => {
            *value = value["items"].take()
        }
        class if class.starts_with("__") => {}
        _ => {
            // Before 2.2, a stack's options were just its layers.
            if value["config"].is_array() {
                value["config"] = json!({ "layers": value["config"].take() });
            }
            if value["config"].is_object() {
                upgrade_object(value, version)?;
            }
        }
    }
    Ok(())
}

/// For a layer, a model, an optimizer or the like, whose `config` is a map.
fn upgrade_object(entry: &mut Json, version: Version) -> Result<()> {
    let class = match class_of(entry) {
        "Model" if entry["config"]["output_layers"].is_null() => "Model",
        "Model" => "Functional",
        // From 2.11 on, its own optimizers are registered as a user's classes would be.
        class if entry["config"].get("is_legacy_optimizer").is_some() => {
            class.trim_start_matches("Custom>")
        }
        class => class,
    }
    .to_owned();
    entry["class_name"] = json!(class);
    // These files do not say where a class comes from.
    if entry.get("module").is_none() || entry["module"].as_str().is_some_and(is_keras_2_module) {
        entry["module"] = json!("keras");
        if !version.is_keras_2() && is_operation(entry) {
            entry["module"] = json!("keras.src.ops");
        }
    }
    if !version.is_keras_2() {
        return Ok(());
    }

    let is_optimizer = options::find(&["optimizer"], entry).is_some();
    if is_optimizer && entry["config"]["is_legacy_optimizer"] != false {
        entry["stores_slot_by_slot"] = json!(true);
    }
    match &*class {
        "Functional" => calls::upgrade(&mut entry["config"])?,
        "Sequential" => {
            let first = &entry["config"]["layers"][0];
            if let Some(input) = first.get("input").cloned() {
                entry["build_config"] = input;
            }
        }
        // What wraps a function as a metric goes by that function's name, unless it is the general one.
        "MeanMetricWrapper" => {
            let name = match entry["config"]["name"].as_str() {
                Some("accuracy" | "acc") => "name",
                _ => "fn",
            };
            *entry = entry["config"][name].take();
            return Ok(());
        }
        _ => {}
    }
    let shape = entry["config"]["batch_input_shape"].clone();
    if class == "InputLayer" {
        entry["config"]["batch_shape"] = shape;
    } else if !shape.is_null() {
        entry["input"] = json!({ "input_shape": shape, "dtype": entry["config"]["dtype"] });
    }
    if let Some(config) = entry["config"].as_object_mut() {
        upgrade_options(&class, config);
    }
    Ok(())
}

fn is_keras_2_module(module: &str) -> bool {
    module.starts_with("tf_keras.")
}

/// Only layers are trainable or not.
fn is_operation(entry: &Json) -> bool {
    let class = class_of(entry);
    let is_layer = options::find(&["layer"], entry).is_some() && !NAMESAKES.contains(&class);
    entry.get("inbound_nodes").is_some()
        && entry["config"].get("trainable").is_none()
        && !is_layer
        && !["InputLayer", "Sequential", "Functional"].contains(&class)
}

fn upgrade_options(class: &str, config: &mut Map<String, Json>) {
    config.retain(|name, value| match name.as_str() {
        "groups" => *value != 1,
        "reduction" => *value != "auto",
        name => !DROPPED_OPTIONS.contains(&name),
    });
    let mut rename = |old: &str, new: &str| {
        if let Some(value) = config.remove(old) {
            config.insert(new.into(), value);
        }
    };
    rename("lr", "learning_rate");
    match class {
        "LeakyReLU" => rename("alpha", "negative_slope"),
        "GRU" => _ = config.entry("reset_after").or_insert(json!(false)),
        "BatchNormalization" => {
            if let Some(Json::Array(axes)) = config.get("axis")
                && let [axis] = &axes[..]
            {
                config.insert("axis".into(), axis.clone());
            }
        }
        _ => {}
    }
}
