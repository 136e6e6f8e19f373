//! The tokenizers of pretrained models.

use std::path::PathBuf;
use std::rc::Rc;

use nnscript_core::Tensor;
use nnscript_io::pretrained::tokenizer::{Encode, Tokenizer};
use rhai::{Array, Dynamic, INT, Map};

use super::pretrained::{prompts, with_source};
use crate::bindings::calls::call::Call;
use crate::bindings::calls::convert::{OneOrMore, from_script, is_tensor};
use crate::bindings::calls::registry::{Function, function};
use crate::fault::Result;

from_script!(Rc<Tokenizer>: "a Tokenizer");

pub(crate) fn functions() -> Vec<Function> {
    let special = |setting: &'static str, doc: &'static str| {
        function(format!("tokenizer.{setting}_id"), doc, move |call| {
            Ok(id_or_unit(tokenizer(call)?.special_id(setting)))
        })
    };
    vec![
        function(
            "Tokenizer(source, #{ revision })",
            "The tokenizer of a pretrained model, from a folder or by its name on the Hugging Face Hub.",
            |call| with_source(call, Tokenizer::load).map(Rc::new),
        ),
        function(
            "tokenizer.encode(texts, #{ text_pair, max_length, truncation, padding: \"longest\", \
             add_special_tokens: true })",
            "A map of `input_ids`, `attention_mask` and, for BERT, `token_type_ids`, with a row for each text. Rows \
             are cut to `max_length`, or with `truncation: true` to the model's limit. They are padded on the right, \
             to the longest or to `\"max_length\"`.",
            encode,
        ),
        function(
            "tokenizer.decode(ids, #{ skip_special_tokens: true })",
            "The text of a row of ids, or an array with the text of each row.",
            decode,
        ),
        function(
            "tokenizer.tokenize(text)",
            "An array of its tokens, as strings.",
            |call| {
                let tokens = tokenizer(call)?.tokenize(call.get("text")?)?;
                Ok(Array::from_iter(tokens.into_iter().map(Dynamic::from)))
            },
        ),
        function("tokenizer.token_to_id(token)", "Its id, or `()`.", |call| {
            Ok(id_or_unit(
                tokenizer(call)?.token_to_id(&call.get::<String>("token")?),
            ))
        }),
        function(
            "tokenizer.save_pretrained(path)",
            "Writes its files into a folder.",
            |call| Ok(tokenizer(call)?.save(&call.get::<PathBuf>("path")?)?),
        ),
        function("tokenizer.vocab_size", "The number of tokens.", |call| {
            Ok(tokenizer(call)?.vocab_size() as INT)
        }),
        special(
            "pad_token",
            "The id of padding, or `()`. Without one, `encode` pads with the end token.",
        ),
        special("bos_token", "The id that starts a text, or `()`."),
        special("eos_token", "The id that ends one, or `()`."),
    ]
}

fn tokenizer(call: &Call) -> Result<Rc<Tokenizer>> {
    call.get("tokenizer")
}

fn id_or_unit(id: Option<u32>) -> Dynamic {
    id.map_or(Dynamic::UNIT, |id| INT::from(id).into())
}

fn encode(call: &Call) -> Result<Map> {
    let tokenizer = tokenizer(call)?;
    let given: Option<usize> = call.get("max_length")?;
    let limit = || {
        let limit = given.or(tokenizer.model_max_length());
        limit.ok_or_else(|| {
            call.misuse("the tokenizer does not know its model's limit, so give max_length")
        })
    };
    let padding: Dynamic = call.get("padding")?;
    let options = Encode {
        max_length: match call.get("truncation")? {
            Some(true) => Some(limit()?),
            Some(false) => None,
            None => given,
        },
        pad_to: match &*padding.to_string() {
            "longest" | "true" => None,
            "max_length" => Some(limit()?),
            other => {
                return Err(call.misuse(format!(
                    "padding must be \"longest\" or \"max_length\", not {other}"
                )));
            }
        },
        add_special_tokens: call.get("add_special_tokens")?,
    };
    let has_pairs = !call.get::<Dynamic>("text_pair")?.is_unit();
    let seconds = has_pairs.then(|| texts(call, "text_pair")).transpose()?;
    let inputs = tokenizer.encode(call.engine(), texts(call, "texts")?, seconds, &options)?;
    Ok(inputs
        .into_iter()
        .map(|(name, rows)| (name.into(), Dynamic::from(rows)))
        .collect())
}

/// A string, an array of them, or a tensor of them as a dataset of text gives.
fn texts(call: &Call, name: &str) -> Result<Vec<String>> {
    if !is_tensor(&call.get(name)?) {
        return Ok(call.get::<OneOrMore<String>>(name)?.0);
    }
    let tensor: Tensor = call.get(name)?;
    match tensor.as_strings() {
        Ok(texts) if tensor.shape().iter().skip(1).all(|&size| size == 1) => {
            Ok(texts.iter().map(|text| text.to_string()).collect())
        }
        _ => Err(call.misuse(format!(
            "{name} must have one string for each row, not {}",
            tensor.spec()
        ))),
    }
}

fn decode(call: &Call) -> Result<Dynamic> {
    let tokenizer = tokenizer(call)?;
    let skips_special = call.get("skip_special_tokens")?;
    let ids: Dynamic = call.get("ids")?;
    let decode = |row: &Vec<i32>| Ok(tokenizer.decode(row, skips_special)?.into());
    let mut texts = prompts(call, &ids)?
        .iter()
        .map(decode)
        .collect::<Result<Array>>()?;
    let is_one_row = match ids.read_lock::<Tensor>() {
        Some(tensor) => tensor.rank() == 1,
        None => ids
            .as_array_ref()
            .is_ok_and(|items| !items.iter().any(|item| item.is_array() || is_tensor(item))),
    };
    Ok(if is_one_row {
        texts.swap_remove(0)
    } else {
        texts.into()
    })
}
