//! Where each weight is in an HDF5 file. Keras has two layouts:
//!
//! ```text
//! by class, in .keras and .weights.h5    /layers/dense_1/vars/0       the first weight of the second Dense
//! by name, in .h5                        /model_weights/head/..       listed in the attribute weight_names
//! ```

use std::collections::{BTreeMap, BTreeSet};

use nnscript_core::nn::{Layer, Model};
use nnscript_core::{Result, Variable};
use nnscript_nn::binding;

use super::invalid;
use super::layers::Builder;
use super::weights::{Place, Weights};
use crate::formats::model::limits;
use crate::names;

/// The groups inside a layer's own that may hold its weights, in their order. Versions of Keras differ
/// in their underscores.
fn parts_of(class: &str) -> &'static [&'static str] {
    match class {
        "SimpleRNN" | "GRU" | "LSTM" => &["/cell"],
        "Bidirectional" => &["/forward_layer/cell", "/backward_layer/cell"],
        "MultiHeadAttention" | "GroupQueryAttention" => &[
            "/query_dense",
            "/_query_dense",
            "/key_dense",
            "/_key_dense",
            "/value_dense",
            "/_value_dense",
            "/output_dense",
            "/_output_dense",
        ],
        _ => &["", "/activation"],
    }
}

/// Hands out the HDF5 groups of one model's layers, which Keras numbers by class.
pub(super) struct Groups<'a> {
    parent: &'a str,
    counts: BTreeMap<String, usize>,
}

impl<'a> Groups<'a> {
    pub fn under(parent: &'a str) -> Self {
        Self {
            parent,
            counts: BTreeMap::new(),
        }
    }

    pub fn are_outermost(&self) -> bool {
        self.parent.is_empty()
    }

    pub fn next(&mut self, class: &str) -> String {
        // Python knows this class by another name than its users do.
        let class = class.replace("GroupQuery", "GroupedQuery").into_bytes();
        let mut name = String::new();
        for (at, letter) in class.iter().enumerate() {
            let is_lowercase = |at: usize| class.get(at).is_some_and(u8::is_ascii_lowercase);
            if at > 0
                && letter.is_ascii_uppercase()
                && (is_lowercase(at - 1) || is_lowercase(at + 1))
            {
                name.push('_');
            }
            name.push(letter.to_ascii_lowercase().into());
        }
        let count = self.counts.entry(name.clone()).or_default();
        *count += 1;
        match *count - 1 {
            0 => format!("{}/layers/{name}", self.parent),
            earlier => format!("{}/layers/{name}_{earlier}", self.parent),
        }
    }
}

/// The paths of the variables in a group, in their order.
pub(super) fn numbered(file: &Weights, group: &str) -> Result<Vec<String>> {
    let mut datasets = file.members(&format!("{group}/vars"))?.datasets;
    datasets.retain(|name| name.parse::<usize>().is_ok());
    Ok(Vec::from_iter(
        (0..datasets.len()).map(|index| format!("{group}/vars/{index}")),
    ))
}

/// The same in a file that lists them by name.
pub(super) fn listed(file: &Weights, group: &str) -> Result<Vec<String>> {
    let names = file.names(group, "weight_names")?;
    Ok(Vec::from_iter(
        names.iter().map(|name| format!("{group}/{name}")),
    ))
}

fn paired(layer: &Layer, weights: Vec<Variable>, paths: Vec<String>) -> Result<Vec<Place>> {
    if paths.len() != weights.len() {
        return Err(invalid(format!(
            "layer {}: it has {} weights, but {} are stored",
            names::quoted(&layer.name()),
            weights.len(),
            paths.len()
        )));
    }
    let place = |(path, variable)| Place { path, variable };
    Ok(paths.into_iter().zip(weights).map(place).collect())
}

/// For a layer that contains no other, whose group this is.
fn in_group(file: &Weights, layer: &Layer, group: &str) -> Result<Vec<Place>> {
    let weights = layer.weights();
    if weights.is_empty() {
        return Ok(Vec::new());
    }
    let mut paths = Vec::new();
    for part in parts_of(layer.class_name()) {
        paths.extend(numbered(file, &format!("{group}{part}"))?);
    }
    paired(layer, weights, paths)
}

/// The group that lists the layers, if the file is laid out by name.
pub(super) fn listing(file: &Weights) -> Result<Option<&'static str>> {
    for group in ["/model_weights", "/"] {
        if !file.names(group, "layer_names")?.is_empty() {
            return Ok(Some(group));
        }
    }
    Ok(None)
}

/// For a model that was built from the same file.
pub(super) fn of_loaded(file: &Weights, builder: &Builder) -> Result<Vec<Place>> {
    if let Some(root) = listing(file)? {
        return by_name(file, root, &builder.outermost);
    }
    let mut places = Vec::new();
    for (layer, group) in &builder.singles {
        places.extend(in_group(file, layer, group)?);
    }
    Ok(places)
}

/// For a model that is meant to be like the one that was saved. As in Keras, layers are matched by their
/// order.
pub(super) fn of_model(file: &Weights, model: &Model) -> Result<Vec<Place>> {
    if model.weights().is_empty() {
        return Err(invalid("the model has no weights to load").with_help(
            "weights are made when a layer first sees an input: start with Input(shape)",
        ));
    }
    if let Some(root) = listing(file)? {
        return by_name(file, root, &model.layers());
    }
    if file.members("/layers")?.groups.is_empty() {
        return Err(invalid(
            "it is an HDF5 file, but has no weights of a Sequential or functional model",
        ));
    }
    let mut walk = ByClass {
        file,
        seen: BTreeSet::new(),
        places: Vec::new(),
    };
    walk.model(model, "")?;
    Ok(walk.places)
}

fn by_name(file: &Weights, root: &str, layers: &[Layer]) -> Result<Vec<Place>> {
    if file.string(root, "backend")?.as_deref() == Some("theano") {
        return Err(invalid(
            "it was saved with Theano, whose convolutions flip their kernels",
        ));
    }
    let names = file.names(root, "layer_names")?;
    limits::check_size(names.len(), 0).map_err(invalid)?;
    let mut stored = Vec::new();
    for name in names {
        let paths = listed(file, &format!("{}/{name}", root.trim_end_matches('/')))?;
        stored.extend((!paths.is_empty()).then_some(paths));
    }
    let mut weighted = Vec::from_iter(layers.iter().map(|layer| (layer, layer.weights())));
    weighted.retain(|(_, weights)| !weights.is_empty());
    if weighted.len() != stored.len() {
        return Err(invalid(format!(
            "it has the weights of {} layers, but the model has {} layers with weights",
            stored.len(),
            weighted.len()
        )));
    }

    let version = file.string(root, "keras_version")?;
    let is_keras_3 = version.is_some_and(|version| version.starts_with("3."));
    let mut places = Vec::new();
    for ((layer, mut weights), paths) in weighted.into_iter().zip(stored) {
        // The trainable weights are stored first. Keras 3 counts none in a model that is itself frozen.
        if layer.trainable() || !is_keras_3 {
            let trainable = layer.trainable_weights();
            let identities = BTreeSet::from_iter(trainable.iter().map(binding::variable_identity));
            weights.sort_by_key(|weight| !identities.contains(&binding::variable_identity(weight)));
        }
        places.extend(paired(layer, weights, paths)?);
    }
    Ok(places)
}

/// Walks a model beside a file that is laid out by class.
struct ByClass<'a> {
    file: &'a Weights,
    /// A layer that several models share is stored with the first.
    seen: BTreeSet<usize>,
    places: Vec<Place>,
}

impl ByClass<'_> {
    fn model(&mut self, model: &Model, group: &str) -> Result<()> {
        let mut groups = Groups::under(group);
        let parent = format!("{group}/layers");
        let stored = self.file.members(&parent)?.groups;
        let mut unused = BTreeSet::from_iter(stored.iter().map(|name| format!("{parent}/{name}")));
        for layer in model.layers() {
            let group = groups.next(layer.class_name());
            unused.remove(&group);
            self.layer(&layer, &group)?;
        }
        for group in unused {
            if self.has_weights(&group)? {
                return Err(invalid(format!(
                    "it has weights in {}, for which the model has no layer",
                    names::quoted(&group)
                )));
            }
        }
        Ok(())
    }

    fn layer(&mut self, layer: &Layer, group: &str) -> Result<()> {
        if !self.seen.insert(binding::layer_identity(layer)) {
            return Ok(());
        }
        match (layer.as_model(), binding::wrapped_layer(layer)) {
            (Some(model), _) => self.model(&model, group),
            (_, Some(inner)) if layer.class_name() == "TimeDistributed" => {
                self.layer(inner, &format!("{group}/layer"))
            }
            _ => {
                self.places.extend(in_group(self.file, layer, group)?);
                Ok(())
            }
        }
    }

    fn has_weights(&self, group: &str) -> Result<bool> {
        let mut pending = vec![group.to_owned()];
        // Links can make a group contain itself.
        for _ in 0..limits::MAX_LAYERS {
            let Some(group) = pending.pop() else {
                return Ok(false);
            };
            if !numbered(self.file, &group)?.is_empty() {
                return Ok(true);
            }
            let mut inner = self.file.members(&group)?.groups;
            inner.retain(|name| name != "vars" && name != "seed_generator");
            pending.extend(inner.iter().map(|name| format!("{group}/{name}")));
            if group.matches('/').count() > MAX_GROUP_DEPTH {
                break;
            }
        }
        Ok(true)
    }
}

/// Two for each level to which models can be nested, and a few for a layer's parts.
const MAX_GROUP_DEPTH: usize = 70;
