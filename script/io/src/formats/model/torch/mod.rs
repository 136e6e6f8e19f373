//! A PyTorch `state_dict`, saved as safetensors, as the weights of a model that is built alike.

mod flattening;
mod layouts;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use nnscript_core::nn::{Layer, Model};
use nnscript_core::{Engine, Error, ErrorKind, Result, Result as CoreResult, Tensor, Variable};

use crate::errors;
use crate::formats::safetensors::Reader;
use crate::formats::unreadable;
use crate::names;

/// How a model's layers are found in a file.
pub struct Names {
    /// The module for each layer whose name is not its module's, or none for one that is to be left
    /// as it is.
    pub modules: BTreeMap<String, Option<String>>,
    /// Modules and tensors that the model has no use for.
    pub ignored: Vec<String>,
}

/// The file's tensors, and a record of what was asked of them.
struct State {
    tensors: BTreeMap<String, Tensor>,
    used: BTreeSet<String>,
    /// In the order of the layers, with repeats.
    missing: Vec<String>,
}

fn mismatch(why: String) -> Error {
    Error::new(ErrorKind::File, why)
}

/// PyTorch's name for something inside a module.
fn joined(module: &str, name: &str) -> String {
    if module.is_empty() || name.is_empty() {
        format!("{module}{name}")
    } else {
        format!("{module}.{name}")
    }
}

impl State {
    fn get(&mut self, key: String) -> Option<Tensor> {
        let tensor = self.tensors.get(&key).cloned();
        match tensor {
            Some(_) => _ = self.used.insert(key),
            None => self.missing.push(key),
        }
        tensor
    }
}

/// If anything is missing, unused or of the wrong shape, no weight is changed.
pub fn load(path: &Path, model: &Model, names: &Names) -> Result<()> {
    if model.inputs().is_empty() {
        return Err(errors::argument("the model has no weights yet")
            .with_help("start it with Input(shape)"));
    }
    let mut matcher = Matcher {
        names,
        mapped: BTreeSet::new(),
        known: Vec::new(),
        layers: Vec::new(),
        met: BTreeMap::new(),
    };
    matcher.visit(model, "", "");
    if let Some(stray) = names
        .modules
        .keys()
        .find(|name| !matcher.mapped.contains(*name))
    {
        return Err(errors::argument(format!(
            "the name map has {}, but the model has no such layer",
            names::quoted(stray)
        ))
        .with_help(names::suggest(
            stray,
            matcher.known.iter().map(String::as_str),
        )));
    }

    // The layouts are converted on the host, so the device never holds a second copy.
    let tensors = Reader::open(path)?
        .tensors(&Engine::cpu())?
        .into_iter()
        .collect();
    let mut state = State {
        tensors,
        used: BTreeSet::new(),
        missing: Vec::new(),
    };
    let mut values = Vec::new();
    for (layer, weights, module) in &matcher.layers {
        let converted = layouts::convert(layer, weights, module, &mut state);
        let within = |error: Error| {
            unreadable(
                path,
                error.within(format_args!("layer {}", names::quoted(&layer.name()))),
            )
        };
        values.extend(converted.map_err(within)?);
    }
    check_names(&state, &names.ignored).map_err(|error| unreadable(path, error))?;
    drop(state);
    flattening::reorder(model, &mut values)?;
    for (weight, value) in values {
        weight.assign(&model.engine().tensor_from_bytes(
            value.shape(),
            value.dtype(),
            &value.to_bytes()?,
        )?)?;
    }
    Ok(())
}

/// The modules that `key` is in, and `key` itself.
fn enclosing(key: &str) -> impl Iterator<Item = &str> {
    key.match_indices('.')
        .map(|(dot, _)| &key[..dot])
        .chain([key])
}

fn check_names(state: &State, ignored: &[String]) -> CoreResult<()> {
    let keys = || state.tensors.keys();
    let present: BTreeSet<&str> = keys().flat_map(|key| enclosing(key)).collect();
    if let Some(stray) = ignored
        .iter()
        .find(|module| !present.contains(module.as_str()))
    {
        return Err(mismatch(format!(
            "ignore has {}, but the file has nothing of that name",
            names::quoted(stray)
        )));
    }
    let ignored: BTreeSet<&str> = ignored.iter().map(String::as_str).collect();
    // PyTorch counts the batches that a batch normalization has seen, for a kind of average that
    // Keras lacks.
    let is_wanted = |key: &&String| {
        !key.ends_with("num_batches_tracked")
            && !enclosing(key).any(|module| ignored.contains(module))
    };
    let unused: Vec<_> = keys()
        .filter(is_wanted)
        .filter(|key| !state.used.contains(*key))
        .cloned()
        .collect();
    let mut seen = BTreeSet::new();
    let missing: Vec<_> = state
        .missing
        .iter()
        .filter(|key| seen.insert(*key))
        .cloned()
        .collect();
    let lists = [
        (
            "it lacks",
            &missing,
            "map each layer to its module, or to () to leave it as it is",
        ),
        (
            "the model has no use for",
            &unused,
            "list what is not needed in ignore",
        ),
    ];
    let mut faults = Vec::new();
    let mut helps = Vec::new();
    for (error, keys, help) in lists.into_iter().filter(|(_, keys, _)| !keys.is_empty()) {
        faults.push(format!(
            "{error} {}",
            names::list(
                &Vec::from_iter(keys.iter().map(|key| names::quoted(key))),
                8
            )
        ));
        helps.push(help);
    }
    if faults.is_empty() {
        Ok(())
    } else {
        Err(mismatch(faults.join(", and ")).with_help(helps.join("; ")))
    }
}

/// Finds each layer's module.
struct Matcher<'a> {
    names: &'a Names,
    /// The keys of the name map that have been met, and every name that could have been one.
    mapped: BTreeSet<String>,
    known: Vec<String>,
    /// Each layer that has weights of its own, with them and its module.
    layers: Vec<(Layer, Vec<Variable>, String)>,
    /// The same layers by their names, which nested models may repeat.
    met: BTreeMap<String, Vec<Layer>>,
}

impl Matcher<'_> {
    /// `path` is the layer's name with those of the nested models around it.
    fn visit(&mut self, layer: &Layer, path: &str, module: &str) {
        let children = layer
            .as_model()
            .map(|model| model.layers())
            .unwrap_or_default();
        let mut inner = BTreeMap::<_, Vec<Variable>>::new();
        for weight in children.iter().flat_map(Layer::weights) {
            inner.entry(weight.name()).or_default().push(weight);
        }
        let is_inner = |weight: &Variable| {
            inner
                .get(&weight.name())
                .is_some_and(|named| named.contains(weight))
        };
        let own: Vec<_> = layer
            .weights()
            .into_iter()
            .filter(|weight| !is_inner(weight))
            .collect();
        let namesakes = self.met.entry(layer.name()).or_default();
        if !own.is_empty() && !namesakes.contains(layer) {
            namesakes.push(layer.clone());
            self.layers.push((layer.clone(), own, module.to_owned()));
        }
        for child in &children {
            let path = joined(path, &child.name());
            let mapping = self.names.modules.get(&path);
            self.mapped.extend(mapping.map(|_| path.clone()));
            self.known.push(path.clone());
            match mapping {
                Some(Some(mapped)) => self.visit(child, &path, mapped),
                Some(None) => {}
                None => self.visit(child, &path, &joined(module, &child.name())),
            }
        }
    }
}
