//! The vocabulary that a layer learned, which a `.keras` file keeps as a text file of its own.

use nnscript_core::config::Value;
use nnscript_core::{DType, Engine, Result};
use serde_json::Value as Json;

use super::{Contents, class_of, invalid};
use crate::names;

/// The options that give the layer in `group` its vocabulary, unless that is in its description.
pub(super) fn options(
    contents: &Contents,
    engine: &Engine,
    entry: &Json,
    group: &str,
) -> Result<Vec<(&'static str, Value)>> {
    let config = &entry["config"];
    let Some(text) = contents.vocabularies.get(group) else {
        return match &config["vocabulary"] {
            Json::Null | Json::String(_) => Err(invalid("its vocabulary is not in the file")
                .with_help("adapt the layer in Keras, and save the model as .keras")),
            _ => Ok(Vec::new()),
        };
    };
    // The last token may be the empty string, which `lines` would drop.
    let lines = text.split('\n').map(|line| line.trim_end_matches('\r'));
    let token = |line: &str| match class_of(entry) {
        "IntegerLookup" => line.parse().map(Value::Int).map_err(|_| {
            invalid(format!(
                "its vocabulary has {}, which is not an integer",
                names::quoted(line)
            ))
        }),
        _ => Ok(Value::Text(line.into())),
    };
    let tokens = lines.map(token).collect::<Result<Vec<_>>>()?;
    let size = &config["vocabulary_size"];
    if config["pad_to_max_tokens"] != true && size.is_u64() && *size != tokens.len() {
        return Err(invalid(format!(
            "it had {size} tokens, but its vocabulary has {} lines",
            tokens.len()
        ))
        .with_help("Keras cannot store a token that has a line break in it"));
    }

    let mut options = Vec::new();
    if config["output_mode"] == "tf_idf" {
        let path = format!("{group}/vars/idf_weights");
        let weights = contents.weights.read(&path, engine, DType::F32)?;
        // With pad_to_max_tokens, zeros follow.
        let weights = weights.to_f64_vec()?.into_iter().take(tokens.len());
        options.push((
            "idf_weights",
            Value::List(weights.map(Value::Float).collect()),
        ));
    }
    options.push(("vocabulary", Value::List(tokens)));
    Ok(options)
}
