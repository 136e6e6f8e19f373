//! Keras's layers and models as ours.

use std::collections::{BTreeMap, BTreeSet};

use nnscript_core::config::Value;
use nnscript_core::nn::{Layer, Model, Named};
use nnscript_core::{DType, Engine, OPEN, Result, Shape, Tensor};
use nnscript_nn::binding::Setting;
use serde_json::Value as Json;

use super::layouts::Groups;
use super::options::{self, is_built_in};
use super::{Contents, class_of, graph, invalid, items, operations, shown, vocabulary};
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
    pub contents: &'a Contents,
    /// Each layer that contains no other, with its HDF5 group.
    pub singles: Vec<(Layer, String)>,
    /// The layers of the model itself, in the file's order.
    pub outermost: Vec<Layer>,
    /// Whether each layer is trainable. A model comes after the layers in it.
    trainable: Vec<(Layer, bool)>,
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

impl<'a> Builder<'a> {
    pub fn new(engine: &'a Engine, contents: &'a Contents) -> Self {
        Self {
            engine,
            contents,
            singles: Vec::new(),
            outermost: Vec::new(),
            trainable: Vec::new(),
            loses_mask: None,
            shared: BTreeMap::new(),
            layers: 0,
            steps: 0,
            keeps_batch_size: is_stateful(&contents.config),
        }
    }

    pub fn model(&mut self) -> Result<Model> {
        let whole = self.part(&self.contents.config, "")?.layer;
        // Freezing a model freezes its layers, and some of those may have been thawed afterwards.
        for (layer, trainable) in self.trainable.iter().rev() {
            if layer.trainable() != *trainable {
                layer.set_trainable(*trainable);
            }
        }
        whole
            .as_model()
            .ok_or_else(|| invalid("it is a single layer"))
    }

    /// Keras 2 trains nothing in a frozen model, whatever its layers say.
    pub fn freeze_within_frozen_models(&self) {
        for (layer, _) in self.trainable.iter().filter(|(_, trainable)| !trainable) {
            layer.set_trainable(false);
        }
    }

    /// Counts work before it is done.
    pub fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps += steps;
        limits::check_size(self.layers, self.steps).map_err(invalid)
    }

    fn part(&mut self, entry: &Json, group: &str) -> Result<Part> {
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
        if let Some(trainable) = config["trainable"].as_bool() {
            self.trainable.push((part.layer.clone(), trainable));
        }
        self.shared.extend(id.map(|id| (id, part.clone())));
        Ok(part)
    }

    /// One of the layers of a model, whose `groups` these are.
    pub fn member(&mut self, entry: &Json, groups: &mut Groups) -> Result<Part> {
        let part = self.part(entry, &groups.next(class_of(entry)))?;
        if groups.are_outermost() {
            self.outermost.push(part.layer.clone());
        }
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
            let dtype = &entry["build_config"]["dtype"];
            model.set_input(&self.input_of_shape(built_for, dtype, None)?)?;
        }
        for entry in entries(entry) {
            if is_input(entry) {
                model.set_input(&self.input(entry)?)?;
                continue;
            }
            let part = self.member(entry, &mut groups)?;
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
        options::dtype(&config["dtype"])?;
        let mut masks = class_of(entry) == "Masking" || config["mask_zero"] == true;
        let mut steps = 1;
        let mut given = Vec::new();
        match class_of(entry) {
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
                    given.push((key, self.create(&inner, Vec::new())?.to_value()));
                }
            }
            "TimeDistributed" => {
                let inner = self.part(&config["layer"], &format!("{group}/layer"))?;
                steps = inner.steps + 1;
                masks = inner.masks;
                given.push(("layer", inner.layer.to_value()));
            }
            "Normalization" => {
                for key in ["mean", "variance"] {
                    given.push((
                        key,
                        Value::List(options::flattened(options::plain(&config[key])?)),
                    ));
                }
            }
            "TextVectorization" | "StringLookup" | "IntegerLookup" => {
                given = vocabulary::options(self.contents, self.engine, entry, group)?;
            }
            "Rescaling" if !(config["scale"].is_number() && config["offset"].is_number()) => {
                return Ok(Part {
                    layer: self.rescaling(config)?,
                    steps,
                    masks,
                });
            }
            _ => {}
        }
        let layer = self.create(entry, given)?;
        if class_of(entry) != "TimeDistributed" {
            self.singles.push((layer.clone(), group.to_owned()));
        }
        Ok(Part {
            layer,
            steps,
            masks,
        })
    }

    fn create(&self, entry: &Json, mut given: Vec<(&str, Value)>) -> Result<Layer> {
        let class = options::find(&["layer"], entry)
            .ok_or_else(|| invalid(format!("{} cannot be used here", shown(entry))))?;
        for key in ["activation", "recurrent_activation"] {
            let activation = &entry["config"][key];
            if options::find(&["layer"], activation).is_some() {
                given.push((key, self.create(activation, Vec::new())?.to_value()));
            } else if activation == "hard_sigmoid" && self.contents.version.is_keras_2() {
                // Keras 3 changed its slope to a sixth.
                let steeper = |x: &[Tensor]| Ok(vec![x[0].mul(0.2)?.add(0.5)?.clip(0.0, 1.0)?]);
                given.push((key, Layer::lambda(self.engine, steeper).to_value()));
            }
        }
        Layer::from_value(&options::create(class, entry, given)?)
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
