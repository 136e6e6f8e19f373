//! The weights in a folder, in one safetensors file or in several.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use nnscript_core::Result;
use serde_json::Value as Json;

use super::parameters::Parameter;
use super::{Source, WEIGHTS_FILE};
use crate::formats::safetensors::Reader;
use crate::formats::{read_text, unreadable};
use crate::names;

const INDEX_FILE: &str = "model.safetensors.index.json";
const MAX_INDEX_BYTES: u64 = 16 << 20;
/// What a layer normalization's weights are called now, and in checkpoints from TensorFlow's days.
const OLDER_NAMES: [(&str, &str); 2] = [
    ("LayerNorm.weight", "LayerNorm.gamma"),
    ("LayerNorm.bias", "LayerNorm.beta"),
];

pub(super) struct Checkpoint<'a> {
    name: &'a Path,
    files: Vec<PathBuf>,
    shapes: BTreeMap<String, Vec<usize>>,
}

impl<'a> Checkpoint<'a> {
    /// Reads only the headers.
    pub fn open(source: &Source<'a>) -> Result<Self> {
        let files = files_in(source)?;
        let mut shapes = BTreeMap::new();
        for file in &files {
            shapes.extend(Reader::open(file)?.shapes());
        }
        Ok(Self {
            name: source.name,
            files,
            shapes,
        })
    }

    /// The name that it has for a weight. A model with a head puts `prefix` before the rest.
    fn find(&self, name: &str, prefix: &str) -> Option<String> {
        let bare = name.strip_prefix(prefix).unwrap_or(name);
        let with_older = |name: String| {
            let older = OLDER_NAMES
                .iter()
                .find_map(|(now, then)| Some(format!("{}{then}", name.strip_suffix(now)?)));
            [name].into_iter().chain(older)
        };
        let mut spellings = [format!("{prefix}{bare}"), bare.to_owned()]
            .into_iter()
            .flat_map(with_older);
        spellings.find(|name| self.shapes.contains_key(name))
    }

    /// Gives the parameters their values. Returns the modules of the `head` that it has none for.
    pub fn fill(
        &self,
        parameters: &[Parameter],
        prefix: &str,
        head: &BTreeSet<String>,
    ) -> Result<Vec<String>> {
        let mut wanted = BTreeMap::new();
        let mut new_modules = Vec::new();
        for parameter in parameters {
            let needed = parameter.stored_shape();
            let why = match self.find(&parameter.name, prefix) {
                Some(name) if self.shapes[&name] == needed => {
                    wanted.insert(name, parameter);
                    continue;
                }
                Some(name) => format!(
                    "its weight {} has shape {:?}, but its config.json calls for {needed:?}",
                    names::quoted(&name),
                    self.shapes[&name]
                ),
                None => format!("it has no weight {:?}", parameter.name),
            };
            if !head.contains(&parameter.module) {
                return Err(
                    unreadable(self.name, why).with_help("the files may be of different models")
                );
            }
            new_modules.push(parameter.module.clone());
        }
        new_modules.dedup();
        wanted.retain(|_, parameter| !new_modules.contains(&parameter.module));

        let Some(engine) = parameters
            .first()
            .map(|parameter| parameter.variable.engine())
        else {
            return Ok(new_modules);
        };
        for file in &self.files {
            let is_wanted = |name: &str| wanted.contains_key(name);
            Reader::open(file)?.for_each_tensor(engine, is_wanted, |name, tensor| {
                wanted[&name].assign(&tensor)
            })?;
        }
        Ok(new_modules)
    }
}

fn files_in(source: &Source) -> Result<Vec<PathBuf>> {
    if let Some(whole) = source.find(WEIGHTS_FILE)? {
        return Ok(vec![whole]);
    }
    let Some(index) = source.find(INDEX_FILE)? else {
        return Err(unreadable(source.name, format!("it has neither {WEIGHTS_FILE} nor {INDEX_FILE}")).with_help(
            "a pytorch_model.bin is a pickle, which runs code; open it in transformers, and call save_pretrained",
        ));
    };
    let text = read_text(&index, MAX_INDEX_BYTES)?;
    let json: Json = serde_json::from_str(&text).map_err(|error| unreadable(&index, error))?;
    let Some(places) = json["weight_map"].as_object() else {
        return Err(unreadable(&index, "it has no weight_map"));
    };
    let mut names = BTreeSet::new();
    for place in places.values() {
        let is_bare = |name: &&str| Path::new(name).file_name() == Some(name.as_ref());
        let Some(name) = place.as_str().filter(is_bare) else {
            return Err(unreadable(
                &index,
                format!("{place} is no name of a file beside it"),
            ));
        };
        names.insert(name);
    }
    names.into_iter().map(|name| source.require(name)).collect()
}
