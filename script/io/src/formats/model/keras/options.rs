//! Keras's description of a layer, optimizer, loss or metric as one of our classes. An option that
//! we lack is an error unless it is switched off.

use nnscript_core::config::Value;
use nnscript_core::{DType, Result};
use nnscript_nn::binding;
use nnscript_nn::binding::{Class, Setting};
use serde_json::{Value as Json, json};

use super::{class_of, invalid, items, shown};
use crate::formats::json::to_value;
use crate::names;

/// Whether an option that we lack makes no difference with this value.
fn is_off(option: &str, value: &Json) -> bool {
    let default = match option {
        // These choose only how Keras computes, or matter only beside an option that is refused.
        "name"
        | "trainable"
        | "dtype"
        | "unroll"
        | "use_cudnn"
        | "flash_attention"
        | "renorm_momentum"
        | "fill_mode"
        | "fill_value"
        | "autocast"
        | "vocabulary_size"
        | "vocabulary_dtype"
        | "has_input_vocabulary" => {
            return true;
        }
        "data_format" => json!("channels_last"),
        "reduction" => json!("sum_over_batch_size"),
        "axis" => json!(-1),
        "attention_axes" => {
            return items(value).is_none_or(|axes| axes == [json!(1)]) && !value.is_number();
        }
        "encoding" => json!("utf-8"),
        "oov_method" => json!("floormod"),
        "curve" => json!("ROC"),
        "summation_method" => json!("interpolation"),
        "class_aggregation" => json!("uniform_average"),
        _ => return value.is_null() || value == false || value.as_f64() == Some(0.0),
    };
    value.is_null() || *value == default
}

/// Whether Keras defines it, and not a program that has used one of Keras's names.
pub(super) fn is_built_in(entry: &Json) -> bool {
    entry["module"]
        .as_str()
        .is_some_and(|module| module == "keras" || module.starts_with("keras."))
}

pub(super) fn find(families: &[&str], entry: &Json) -> Option<&'static Class> {
    let name = match class_of(entry) {
        "GroupedQueryAttention" => "GroupQueryAttention",
        name => name,
    };
    let of_family =
        |family| binding::classes().find(|class| class.family == family && class.name == name);
    families
        .iter()
        .copied()
        .find_map(of_family)
        .filter(|_| is_built_in(entry))
}

/// An instance of `class` with the options in `entry`. Those that are `given` are not read from it.
pub(super) fn create(class: &Class, entry: &Json, given: Vec<(&str, Value)>) -> Result<Value> {
    let mut options: Vec<_> = given
        .iter()
        .map(|(name, value)| (name.to_string(), value.clone()))
        .collect();
    for (name, value) in entry["config"].as_object().into_iter().flatten() {
        let is_unused = name == "ema_overwrite_frequency" && entry["config"]["use_ema"] == false;
        // First values do not matter to weights that are about to be replaced.
        if name.ends_with("_initializer")
            || is_unused
            || given.iter().any(|(known, _)| known == name)
        {
            continue;
        }
        // A layer's name, dtype and shape are dealt with as the model is put together.
        let is_taken = class.family != "layer" || name == "activity_regularizer";
        let mut known = class
            .parameters
            .iter()
            .chain(class.common.iter().filter(|_| is_taken));
        if known.any(|parameter| parameter.name == name) {
            options.push((
                name.clone(),
                plain(value).map_err(|error| error.within(name.escape_debug()))?,
            ));
        } else if !is_off(name, value) {
            let name = name.escape_debug();
            let value = shown(value);
            return Err(invalid(format!(
                "{}'s option {name} = {value} is not implemented",
                class.name
            )));
        }
    }
    class.create(Vec::new(), options)
}

/// An optimizer, loss or metric of one of the `families`, whether it is a name, a function or a
/// class.
pub(super) fn setting<T: Setting>(families: &[&str], entry: &Json) -> Result<T> {
    T::from_value(&match find(families, entry) {
        Some(class) => create(class, entry, Vec::new())?,
        None => plain(entry)?,
    })
}

pub(super) fn plain(value: &Json) -> Result<Value> {
    if let Some(items) = items(value) {
        return items
            .iter()
            .map(plain)
            .collect::<Result<_>>()
            .map(Value::List);
    }
    match (
        class_of(value),
        find(&["regularizer", "constraint", "schedule"], value),
    ) {
        (_, Some(class)) => create(class, value, Vec::new()),
        ("__numpy__" | "__tensor__", _) => plain(&value["config"]["value"]),
        // Earlier Keras gives no module for a function, and looks it up among its own.
        ("function", _) if is_built_in(value) || value["module"] == "builtins" => {
            plain(&value["config"])
        }
        _ if value.is_object() => Err(invalid(format!("{} is not implemented", shown(value)))),
        _ => Ok(to_value(value.clone())),
    }
}

/// The numbers in arrays that may be nested.
pub(super) fn flattened(value: Value) -> Vec<Value> {
    match value {
        Value::List(items) => items.into_iter().flat_map(flattened).collect(),
        Value::None => Vec::new(),
        value => vec![value],
    }
}

/// The type that stands in for one of Keras's. Layers compute in float32, whatever their policy.
pub(super) fn dtype(value: &Json) -> Result<DType> {
    match value
        .as_str()
        .or(value["config"]["name"].as_str())
        .unwrap_or("float32")
    {
        "float32" | "float64" | "float16" | "bfloat16" | "mixed_float16" | "mixed_bfloat16" => {
            Ok(DType::F32)
        }
        "int8" | "int16" | "int32" | "int64" | "uint16" | "uint32" => Ok(DType::I32),
        "uint8" => Ok(DType::U8),
        "bool" => Ok(DType::Bool),
        "string" => Ok(DType::String),
        other => Err(invalid(format!(
            "the dtype {} is not implemented",
            names::quoted(other)
        ))),
    }
}
