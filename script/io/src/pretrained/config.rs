//! A checkpoint's `config.json`.

use std::path::Path;

use nnscript_core::config::Value;
use nnscript_core::nn::Activation;
use nnscript_core::{Error, Result};
use serde_json::{Map, Value as Json, json};

use crate::errors;
use crate::formats::{json, read_text, unreadable};

const MAX_BYTES: u64 = 16 << 20;
const MAX_SIZE: usize = 1 << 20;
const MAX_BLOCKS: usize = 256;

/// A setting that is null counts as left out, and each reader is given transformers' default.
#[derive(Clone, Default)]
pub(super) struct Config(Map<String, Json>);

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let settings = serde_json::from_str(&read_text(path, MAX_BYTES)?);
        settings.map(Self).map_err(|error| unreadable(path, error))
    }

    pub fn of_value(value: &Value) -> Option<Self> {
        Some(Self(json::from_value(value).ok()?.as_object()?.clone()))
    }

    pub fn into_value(self) -> Value {
        json::to_value(Json::Object(self.0))
    }

    pub fn get(&self, key: &str) -> Option<&Json> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn set(&mut self, key: &str, value: Json) {
        self.0.insert(key.into(), value);
    }

    #[cfg(feature = "tokenizer")]
    pub fn entries(&self) -> &Map<String, Json> {
        &self.0
    }

    /// Takes over the settings of `other`.
    #[cfg(feature = "tokenizer")]
    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    fn typed<'a, T>(
        &'a self,
        key: &str,
        default: T,
        what: &str,
        read: impl Fn(&'a Json) -> Option<T>,
    ) -> Result<T> {
        self.get(key).map_or(Ok(default), |value| {
            read(value)
                .ok_or_else(|| errors::file(format!("its {key} must be {what}, not {value}")))
        })
    }

    pub fn size(&self, key: &str, default: usize) -> Result<usize> {
        let what = format!("a whole number from 1 to {MAX_SIZE}");
        self.typed(key, default, &what, |value| up_to(value, MAX_SIZE))
    }

    /// A number of layers.
    pub fn blocks(&self, key: &str, default: usize) -> Result<usize> {
        let what = format!("a whole number from 1 to {MAX_BLOCKS}");
        self.typed(key, default, &what, |value| up_to(value, MAX_BLOCKS))
    }

    /// A size for each of a network's stages.
    pub fn sizes(&self, key: &str, default: &[usize]) -> Result<Vec<usize>> {
        self.list(key, default, MAX_SIZE)
    }

    /// A number of layers for each of a network's stages.
    pub fn depths(&self, key: &str, default: &[usize]) -> Result<Vec<usize>> {
        self.list(key, default, MAX_BLOCKS)
    }

    fn list(&self, key: &str, default: &[usize], most: usize) -> Result<Vec<usize>> {
        const MAX_STAGES: usize = 16;
        let what = format!("up to {MAX_STAGES} whole numbers from 1 to {most}");
        self.typed(key, default.to_vec(), &what, |list| {
            let items = list.as_array().filter(|items| items.len() <= MAX_STAGES)?;
            items.iter().map(|item| up_to(item, most)).collect()
        })
    }

    /// A height and a width, which may be given as one number.
    pub fn pair(&self, key: &str, default: usize) -> Result<[usize; 2]> {
        self.typed(key, [default; 2], "a size or two", |value| {
            match value.as_array().map(Vec::as_slice) {
                Some([height, width]) => Some([up_to(height, MAX_SIZE)?, up_to(width, MAX_SIZE)?]),
                _ => Some([up_to(value, MAX_SIZE)?; 2]),
            }
        })
    }

    pub fn number(&self, key: &str, default: f64) -> Result<f64> {
        self.typed(key, default, "a number of zero or more", |value| {
            value.as_f64().filter(|&number| number >= 0.0)
        })
    }

    /// One token's id, or several, or none.
    pub fn ids(&self, key: &str) -> Result<Vec<i32>> {
        self.typed(key, Vec::new(), "an id or several", |value| {
            let items = value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice);
            items
                .iter()
                .map(|id| i32::try_from(id.as_i64()?).ok())
                .collect()
        })
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        self.typed(key, default, "true or false", Json::as_bool)
    }

    pub fn text<'a>(&'a self, key: &str, default: &'a str) -> Result<&'a str> {
        self.typed(key, default, "a string", Json::as_str)
    }

    /// The settings under `key`, which may be none.
    pub fn section(&self, key: &str) -> Result<Self> {
        self.typed(key, Map::new(), "a map", |value| value.as_object().cloned())
            .map(Self)
    }

    pub fn activation(&self, key: &str, default: &str) -> Result<Activation> {
        Ok(match self.text(key, default)? {
            "gelu" | "gelu_python" => Activation::Gelu,
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::GeluTanh,
            "relu" => Activation::Relu,
            "silu" | "swish" => Activation::Silu,
            "tanh" => Activation::Tanh,
            _ => return Err(self.unimplemented(key)),
        })
    }

    /// Refuses any other value of a setting than the one that is implemented.
    pub fn require(&self, key: &str, implemented: impl Into<Json>) -> Result<()> {
        match self.get(key) {
            Some(value) if *value != implemented.into() => Err(self.unimplemented(key)),
            _ => Ok(()),
        }
    }

    pub fn unimplemented(&self, key: &str) -> Error {
        let value = self.get(key).unwrap_or(&Json::Null);
        errors::file(format!(
            "its {key} is {value}, which nnscript does not implement"
        ))
    }

    /// The name of each class.
    pub fn labels(&self) -> Result<Vec<String>> {
        let named = self.section("id2label")?;
        if named.0.is_empty() {
            return Ok(numbered_labels(self.size("num_labels", 2)?));
        }
        let label = |id: usize| {
            Ok(named
                .text(&id.to_string(), &format!("LABEL_{id}"))?
                .to_owned())
        };
        (0..named.0.len()).map(label).collect()
    }

    /// The names stay if there are as many.
    pub fn set_label_count(&mut self, count: usize) -> Result<()> {
        if !(1..=MAX_SIZE).contains(&count) {
            return Err(errors::argument(format!(
                "num_labels must be from 1 to {MAX_SIZE}, not {count}"
            )));
        }
        if self.labels()?.len() != count {
            self.set_labels(&numbered_labels(count));
            self.0.remove("problem_type");
        }
        Ok(())
    }

    pub fn rename_labels(&mut self, labels: &Value) -> Result<()> {
        let count = self.labels()?.len();
        let labels = json::from_value(labels)
            .ok()
            .and_then(|list| serde_json::from_value::<Vec<String>>(list).ok());
        let labels = labels
            .filter(|labels| labels.len() == count)
            .ok_or_else(|| {
                errors::argument(format!(
                    "the labels in the model's metadata must be {count} strings, one for each class"
                ))
            })?;
        self.set_labels(&labels);
        Ok(())
    }

    fn set_labels(&mut self, labels: &[String]) {
        let numbered = || labels.iter().enumerate();
        self.set(
            "id2label",
            numbered()
                .map(|(id, label)| (id.to_string(), json!(label)))
                .collect(),
        );
        self.set(
            "label2id",
            numbered()
                .map(|(id, label)| (label.clone(), json!(id)))
                .collect(),
        );
        self.0.remove("num_labels");
    }

    /// transformers computes in this type, which it has had two names for.
    pub fn set_stored_type(&mut self, name: &str) {
        self.set("dtype", json!(name));
        self.set("torch_dtype", json!(name));
    }
}

fn up_to(value: &Json, most: usize) -> Option<usize> {
    usize::try_from(value.as_u64()?)
        .ok()
        .filter(|size| (1..=most).contains(size))
}

fn numbered_labels(count: usize) -> Vec<String> {
    (0..count).map(|id| format!("LABEL_{id}")).collect()
}
