//! The engine's plain data as JSON, and back, with nothing lost either way.

use std::path::Path;

use nnscript_core::Result;
use nnscript_core::config::Value;
use serde_json::{Value as Json, json};

use super::input::wrong_format;
use super::output::write_packed;
use super::{check_room, in_file, read_text, unreadable, unwritable};

const MAX_BYTES: u64 = 32_000_000;
/// About the most that these take on their way into a script, however short their text.
const BYTES_A_VALUE: usize = 128;
const BYTES_A_MAP: usize = 1024;
/// The only key of an object that stands for infinity or NaN, which JSON lacks.
const NOT_FINITE: &str = "$float";

/// Reads a JSON file. It fails if the values might take more than `room` bytes.
pub fn read(path: &Path, room: Option<usize>) -> Result<Value> {
    let text = read_text(path, MAX_BYTES)?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    if let Some(error) = wrong_format(text.as_bytes(), "JSON") {
        return Err(in_file(path)(error));
    }
    let count = |marks: &[u8]| text.bytes().filter(|byte| marks.contains(byte)).count();
    let bytes = count(b"{")
        .saturating_mul(BYTES_A_MAP)
        .saturating_add(count(b",:[").saturating_mul(BYTES_A_VALUE));
    check_room(bytes, room, "values").map_err(in_file(path))?;
    serde_json::from_str(text).map(to_value).map_err(|error| {
        let line = text
            .lines()
            .nth(error.line().saturating_sub(1))
            .unwrap_or_default();
        let why = error.to_string().replace(
            "recursion limit exceeded",
            "it is nested more than 127 deep",
        );
        let invalid = unreadable(path, format!("it is not valid JSON: {why}"));
        match line
            .get(error.column().saturating_sub(1)..)
            .and_then(|rest| rest.chars().next())
        {
            Some('/' | '#' | '`') => {
                invalid.with_help("JSON has no comments or code fences: remove this line")
            }
            Some('N' | 'I') => invalid.with_help("JSON has no NaN, None or Infinity: write null"),
            _ => invalid,
        }
    })
}

/// Writes indented JSON, gzipped if the name ends in `.gz`.
pub fn write(path: &Path, value: &Value) -> Result<()> {
    let json = from_value(value)
        .map_err(|what| unwritable(path, format!("{what} cannot be stored as JSON")))?;
    let text = format!("{json:#}\n");
    if text.len() as u64 > MAX_BYTES {
        let why = format!(
            "it would have {} bytes, and the limit for JSON is {MAX_BYTES}",
            text.len()
        );
        return Err(unwritable(path, why).with_help("save tensors as .npz or .safetensors"));
    }
    write_packed(path, |file| file.write_all(text.as_bytes()))
}

/// Fails with a description of the first thing that is not plain data.
pub fn from_value(value: &Value) -> Result<Json, String> {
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
            let entries = entries
                .iter()
                .map(|(key, value)| Ok((key.clone(), from_value(value)?)));
            Json::Object(entries.collect::<Result<_, String>>()?)
        }
        other => return Err(other.to_string()),
    })
}

/// Undoes [`from_value`].
pub fn to_value(json: Json) -> Value {
    match json {
        Json::Null => Value::None,
        Json::Bool(flag) => Value::Bool(flag),
        Json::Number(number) => number.as_i64().map_or_else(
            || Value::Float(number.as_f64().unwrap_or(f64::NAN)),
            Value::Int,
        ),
        Json::String(text) => Value::Text(text),
        Json::Array(items) => Value::List(items.into_iter().map(to_value).collect()),
        Json::Object(entries) => match entries
            .get(NOT_FINITE)
            .and_then(|text| text.as_str()?.parse().ok())
        {
            Some(number) => Value::Float(number),
            None => Value::Map(
                entries
                    .into_iter()
                    .map(|(key, json)| (key, to_value(json)))
                    .collect(),
            ),
        },
    }
}
