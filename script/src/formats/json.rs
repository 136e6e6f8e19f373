//! The engine's plain data as JSON, and back, with nothing lost either way.

use nnscript_core::config::Value;
use serde_json::{Value as Json, json};

/// The only key of an object that stands for infinity or NaN, which JSON lacks.
const NOT_FINITE: &str = "$float";

/// Fails with a description of the first thing that is not plain data.
pub(super) fn from_value(value: &Value) -> Result<Json, String> {
    Ok(match value {
        Value::None => Json::Null,
        Value::Bool(flag) => json!(flag),
        Value::Int(number) => json!(number),
        Value::Float(number) if number.is_finite() => json!(number),
        Value::Float(number) => json!({ NOT_FINITE: number.to_string() }),
        Value::Text(text) => json!(text),
        Value::List(items) => Json::Array(items.iter().map(from_value).collect::<Result<_, _>>()?),
        Value::Map(entries) if entries.iter().any(|(key, _)| key == NOT_FINITE) => {
            return Err(format!("the key {NOT_FINITE:?}"));
        }
        Value::Map(entries) => {
            let entries = entries.iter().map(|(key, value)| Ok((key.clone(), from_value(value)?)));
            Json::Object(entries.collect::<Result<_, String>>()?)
        }
        other => return Err(other.to_string()),
    })
}

pub(super) fn to_value(json: Json) -> Value {
    match json {
        Json::Null => Value::None,
        Json::Bool(flag) => Value::Bool(flag),
        Json::Number(number) => {
            number.as_i64().map_or_else(|| Value::Float(number.as_f64().unwrap_or(f64::NAN)), Value::Int)
        }
        Json::String(text) => Value::Text(text),
        Json::Array(items) => Value::List(items.into_iter().map(to_value).collect()),
        Json::Object(entries) => match entries.get(NOT_FINITE).and_then(|text| text.as_str()?.parse().ok()) {
            Some(number) => Value::Float(number),
            None => Value::Map(entries.into_iter().map(|(key, json)| (key, to_value(json))).collect()),
        },
    }
}
