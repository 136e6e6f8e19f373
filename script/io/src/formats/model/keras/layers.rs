//! Keras's layers and models as ours, with where each one's weights are in the HDF5 file.

use std::collections::{BTreeMap, BTreeSet};

use nnscript_core::config::Value;
use nnscript_core::nn::{Layer, Model, Named};
use nnscript_core::{DType, Engine, OPEN, Result, Shape, Tensor};
use nnscript_nn::binding::Setting;
use serde_json::Value as Json;

use super::options::{self, is_built_in};
use super::{class_of, graph, invalid, items, operations, shown};
use crate::formats::model::limits;
use crate::names;

/// A layer, and what applying it involves.
#[derive(Clone)]
pub(super) struct Part {
    pub layer: Layer,
    /// Its layers and operations, with nested models written out.
    pub steps: usize,
    /// Whether it can mark steps of a sequence as padding.
    pub masks: bool,
}

pub(super) struct Builder<'a> {
    pub engine: &'a Engine,
    /// The `16` of Keras 3.16.
    pub minor_version: u32,
    /// Each layer that is not a model, with the HDF5 groups that hold its weights, in their order.
    pub weighted: Vec<(Layer, Vec<String>)>,
    /// An attention layer after which Keras loses a mask that we keep.
    pub loses_mask: Option<String>,
    /// The layers that several models use, by Keras's id. The first use has the weights.
    shared: BTreeMap<u64, Part>,
    layers: usize,
    steps: usize,
    /// Whether the inputs keep their batch size, which only a stateful layer needs.
    keeps_batch_size: bool,
}

fn is_stateful(entry: &Json) -> bool {
    let wrapped = &entry["config"]["layer"];
    entry["config"]["stateful"] == true
        || entries(entry).iter().any(is_stateful)
        || (wrapped.is_object() && is_stateful(wrapped))
}

fn is_model(entry: &Json) -> bool {
    is_built_in(entry) && ["Sequential", "Functional"].contains(&class_of(entry))
}

pub(super) fn is_input(entry: &Json) -> bool {
    class_of(entry) == "InputLayer"
}

pub(super) fn entries(model: &Json) -> &[Json] {
    items(&model["config"]["layers"]).unwrap_or_default()
}

/// Names all that is missing at once, so that nobody has to find it out layer by layer.
pub(super) fn check_classes(model: &Json) -> Result<()> {
    if !is_model(model) {
        return Err(invalid(format!(
            "the model is of the class {}, whose code is not in the file",
            shown(model)
        ))
        .with_help("only Sequential and functional models can be loaded"));
    }
    let mut missing = BTreeSet::new();
    let mut pending = vec![model];
    while let Some(entry) = pending.pop() {
        let wrapped = ["layer", "backward_layer"].map(|key| &entry["config"][key]);
        pending.extend(
            entries(entry)
                .iter()
                .chain(wrapped.into_iter().filter(|layer| layer.is_object())),
        );
        if !(is_model(entry)
            || is_input(entry)
            || operations::is_operation(entry)
            || options::find(&["layer"], entry).is_some())
        {
            missing.insert(class_of(entry).escape_debug().take(60).collect::<String>());
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    let help = if missing.contains("Lambda") {
        "a Lambda holds Python code, which is never run; use keras.ops on the tensors instead"
    } else {
        "replace them in Keras, or build the model here and give it the weights with set_weights"
    };
    let missing = names::list(&Vec::from_iter(missing), 20);
    Err(invalid(format!("it has layers that nnscript lacks: {missing}")).with_help(help))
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

    pub fn next(&mut self, entry: &Json) -> String {
        let class = class_of(entry).as_bytes();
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

impl<'a> Builder<'a> {
    pub fn new(engine: &'a Engine, minor_version: u32) -> Self {
        Self {
            engine,
            minor_version,
            weighted: Vec::new(),
            loses_mask: None,
            shared: BTreeMap::new(),
            layers: 0,
            steps: 0,
            keeps_batch_size: false,
        }
    }

    pub fn model(&mut self, entry: &Json) -> Result<Model> {
        self.keeps_batch_size = is_stateful(entry);
        self.part(entry, "")?
            .layer
            .as_model()
            .ok_or_else(|| invalid("it is a single layer"))
    }

    /// Counts work before it is done.
    pub fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps += steps;
        limits::check_size(self.layers, self.steps).map_err(invalid)
    }

    pub fn part(&mut self, entry: &Json, group: &str) -> Result<Part> {
        let id = entry["shared_object_id"].as_u64();
        let config = &entry["config"];
        if let Some(part) = id.and_then(|id| self.shared.get(&id)) {
            return Ok(part.clone());
        }
        self.layers += 1;
        self.spend(0)?;
        let part = match class_of(entry) {
            "Sequential" => self.sequential(entry, group),
            "Functional" => graph::functional(self, entry, group),
            _ => self
                .single(entry, group)
                .map_err(|error| error.within(format_args!("layer {}", shown(&config["name"])))),
        }?;
        if let Some(name) = config["name"].as_str() {
            (&part.layer).named(name);
        }
        if config["trainable"] == false {
            part.layer.set_trainable(false);
        }
        self.shared.extend(id.map(|id| (id, part.clone())));
        Ok(part)
    }

    pub fn input(&self, entry: &Json) -> Result<Tensor> {
        let config = &entry["config"];
        // Keras numbers the inputs that were given no name.
        let name = config["name"]
            .as_str()
            .filter(|name| !name.starts_with("input_layer"));
        self.input_of_shape(&config["batch_shape"], &config["dtype"], name)
    }

    fn input_of_shape(
        &self,
        batch_shape: &Json,
        dtype: &Json,
        name: Option<&str>,
    ) -> Result<Tensor> {
        let shape = Shape::from_value(&options::plain(batch_shape)?)?;
        let sample = shape
            .get(1..)
            .ok_or_else(|| invalid("an input has no batch axis"))?;
        let batch_size = Some(shape[0]).filter(|&size| self.keeps_batch_size && size != OPEN);
        self.engine
            .input_with(sample, options::dtype(dtype)?, name, batch_size)
    }

    fn sequential(&mut self, entry: &Json, group: &str) -> Result<Part> {
        let model = Model::empty(self.engine);
        let mut groups = Groups::under(group);
        let mut steps = 1;
        let mut masks = false;
        let built_for = &entry["build_config"]["input_shape"];
        if !entries(entry).first().is_some_and(is_input) && !built_for.is_null() {
            model.set_input(&self.input_of_shape(built_for, &Json::Null, None)?)?;
        }
        for entry in entries(entry) {
            if is_input(entry) {
                model.set_input(&self.input(entry)?)?;
                continue;
            }
            let part = self.part(entry, &groups.next(entry))?;
            self.spend(part.steps)?;
            steps += part.steps;
            masks = masks || part.masks;
            model.add(part.layer)?;
        }
        Ok(Part {
            layer: model.into(),
            steps,
            masks,
        })
    }

    fn single(&mut self, entry: &Json, group: &str) -> Result<Part> {
        let config = &entry["config"];
        let within = |paths: &[&str]| paths.iter().map(|path| format!("{group}{path}")).collect();
        options::dtype(&config["dtype"])?;
        let mut masks = class_of(entry) == "Masking" || config["mask_zero"] == true;
        let mut steps = 1;
        let mut given = Vec::new();
        let groups: Vec<String> = match class_of(entry) {
            "SimpleRNN" | "GRU" | "LSTM" => within(&["/cell"]),
            "MultiHeadAttention" => within(&[
                "/query_dense",
                "/key_dense",
                "/value_dense",
                "/output_dense",
            ]),
            "Bidirectional" => {
                for key in ["layer", "backward_layer"]
                    .into_iter()
                    .filter(|&key| config[key].is_object())
                {
                    // Keras sets this for the wrapper's sake, and ours does the same of itself.
                    let mut inner = config[key].clone();
                    inner
                        .get_mut("config")
                        .and_then(Json::as_object_mut)
                        .map(|it| it.remove("zero_output_for_mask"));
                    given.push((key, create(&inner, Vec::new())?.to_value()));
                }
                within(&["/forward_layer/cell", "/backward_layer/cell"])
            }
            "TimeDistributed" => {
                let inner = self.part(&config["layer"], &format!("{group}/layer"))?;
                steps = inner.steps + 1;
                masks = inner.masks;
                given.push(("layer", inner.layer.to_value()));
                Vec::new()
            }
            "Normalization" => {
                for key in ["mean", "variance"] {
                    given.push((
                        key,
                        Value::List(options::flattened(options::plain(&config[key])?)),
                    ));
                }
                within(&[""])
            }
            "Rescaling" if !(config["scale"].is_number() && config["offset"].is_number()) => {
                return Ok(Part {
                    layer: self.rescaling(config)?,
                    steps,
                    masks,
                });
            }
            _ => within(&[""]),
        };
        let layer = create(entry, given)?;
        self.weighted
            .extend((!groups.is_empty()).then(|| (layer.clone(), groups)));
        Ok(Part {
            layer,
            steps,
            masks,
        })
    }

    /// With a factor for each channel, as in Keras's EfficientNet.
    fn rescaling(&self, config: &Json) -> Result<Layer> {
        let constant = |key| operations::constant(self.engine, &config[key])?.astype(DType::F32);
        let scale = constant("scale")?;
        let offset = constant("offset")?;
        Ok(Layer::lambda(self.engine, move |x| {
            Ok(vec![x[0].mul(&scale)?.add(&offset)?])
        }))
    }
}

fn create(entry: &Json, given: Vec<(&str, Value)>) -> Result<Layer> {
    let class = options::find(&["layer"], entry)
        .ok_or_else(|| invalid(format!("{} cannot be used here", shown(entry))))?;
    Layer::from_value(&options::create(class, entry, given)?)
}
