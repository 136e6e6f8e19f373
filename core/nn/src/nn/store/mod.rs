//! A model as plain data and named tensors, which a host can write in any format.
//!
//! Layers form one table, each after those that it uses. Loading builds them again through the
//! ordinary calls, so it runs no stored code and checks every shape.

mod attributes;
mod clone;
mod nodes;

use alloc::{
    collections::{BTreeMap, BTreeSet},
    format,
    string::String,
    vec,
    vec::Vec,
};

use super::{
    Layer, Model,
    custom::{self, Subgraph},
    layer::{
        Body,
        builder::{OwnWeight, Role},
        kernel::Adapter,
        names::{Giver, Name},
    },
    layers::InputLayer,
    model::network::Kind,
};
use crate::{
    DType, Engine, Error, ErrorKind, Result, Shape, Tensor, Variable,
    collect::TryVec,
    config::{Setting, Value, by_name},
    ext::{EngineExt, VariableExt},
};

/// Everything that a model is: its architecture, weights, optimizer state and metadata.
#[derive(Clone, Debug)]
pub struct Saved {
    /// It refers to tensors by name. Its layout may grow, and later releases read what earlier ones
    /// wrote.
    pub config: Value,
    /// Each with a name of its own, such as `dense/kernel`.
    pub tensors: Vec<(String, Tensor)>,
}

#[derive(Default)]
pub(crate) struct Saver {
    layers: Vec<Value>,
    /// By identity: the place of each layer in the table, and of each variable among the parts.
    places: BTreeMap<usize, usize>,
    uses_of_name: BTreeMap<String, usize>,
    /// Variables are read only at the end, so a model can be described without being given memory.
    parts: Vec<(String, Part)>,
}

enum Part {
    Variable(Variable),
    Constant(Tensor),
}

impl Saver {
    /// The entries of [`Saved::config`], and the saver that knows what they name. `compiled`
    /// describes what compiling has attached to the model.
    pub fn of(
        model: &Model,
        compiled: &dyn Fn(&mut Self) -> Result<Value>,
    ) -> Result<(Vec<(&'static str, Value)>, Self)> {
        let mut saver = Self::default();
        let reference = saver.layer(model)?;
        let compiled = compiled(&mut saver)?;
        let layers = Value::List(core::mem::take(&mut saver.layers));
        let mut config = vec![
            ("model", reference),
            ("layers", layers),
            ("compiled", compiled),
            ("metadata", model.metadata()),
        ];
        let frozen = saver.frozen(model);
        if !frozen.is_empty() {
            config.push(("non_trainable", Value::List(frozen)));
        }
        Ok((config, saver))
    }

    /// The names of the variables that are not trainable, though loading would make them so.
    fn frozen(&self, model: &Model) -> Vec<Value> {
        let mut implied = BTreeSet::new();
        for layer in model.flatten() {
            let is_implied = |weight: &&OwnWeight| {
                !layer.trainable() || !matches!(weight.role, Role::Trained(_))
            };
            implied.extend(
                layer
                    .own_weights()
                    .iter()
                    .filter(is_implied)
                    .map(|it| it.variable.identity()),
            );
        }
        let name = |(name, part): &(String, Part)| match part {
            Part::Variable(it) if !it.trainable() && !implied.contains(&it.identity()) => {
                Some(name.to_value())
            }
            Part::Variable(_) | Part::Constant(_) => None,
        };
        self.parts.iter().filter_map(name).collect()
    }

    pub fn into_tensors(self) -> Result<Vec<(String, Tensor)>> {
        let read = |(name, part)| match part {
            Part::Variable(variable) => Ok((name, variable.value()?)),
            Part::Constant(tensor) => Ok((name, tensor)),
        };
        self.parts.into_iter().map(read).try_vec()
    }

    pub fn into_variables(self) -> Vec<(String, Variable)> {
        let variable = |(name, part)| {
            if let Part::Variable(it) = part {
                Some((name, it))
            } else {
                None
            }
        };
        self.parts.into_iter().filter_map(variable).collect()
    }

    pub fn tensor(&mut self, wanted: &str, tensor: Tensor) -> String {
        self.part(wanted, Part::Constant(tensor))
    }

    fn part(&mut self, wanted: &str, part: Part) -> String {
        // A number sign never survives in a wanted name, so the numbered ones cannot clash with
        // any.
        let wanted = wanted.replace('#', "_");
        let uses = self.uses_of_name.entry(wanted.clone()).or_default();
        *uses += 1;
        let name = if *uses == 1 {
            wanted
        } else {
            format!("{wanted}#{uses}")
        };
        self.parts.push((name.clone(), part));
        name
    }

    pub fn variable(&mut self, variable: &Variable) -> Value {
        let place = *self
            .places
            .entry(variable.identity())
            .or_insert(self.parts.len());
        if place == self.parts.len() {
            self.part(
                variable.name().as_deref().unwrap_or("variable"),
                Part::Variable(variable.clone()),
            );
        }
        self.parts[place].0.to_value()
    }

    pub fn variables(&mut self, variables: &[Variable]) -> Value {
        Value::List(
            variables
                .iter()
                .map(|variable| self.variable(variable))
                .collect(),
        )
    }

    /// A reference to `layer`, which joins the table if it is new.
    pub fn layer(&mut self, layer: &Layer) -> Result<Value> {
        if !self.places.contains_key(&layer.identity()) {
            let Name { text, giver } = layer.0.name.borrow().clone();
            let mut entry = vec![
                ("class_name", Value::Text(layer.class_name().into())),
                (
                    "name",
                    if giver == Giver::Class {
                        Value::None
                    } else {
                        Value::Text((*text).into())
                    },
                ),
                ("name_was_chosen", Value::Bool(giver == Giver::User)),
                ("trainable", Value::Bool(layer.trainable())),
            ];
            entry.append(&mut match &layer.0.body {
                Body::Single { definition, .. } => {
                    definition.check_can_be_stored()?;
                    let options = self.plain(definition.config())?;
                    let own = layer
                        .own_weights()
                        .iter()
                        .map(|weight| weight.variable.clone());
                    let weights = Vec::from_iter(own.chain(layer.adapter_weights()));
                    vec![
                        ("options", options),
                        (
                            "built_for",
                            layer
                                .built()
                                .map_or(Value::None, |(builder, _)| builder.inputs.to_value()),
                        ),
                        ("weights", self.variables(&weights)),
                    ]
                }
                Body::Network(network) => self.network(network)?,
            });
            if layer.0.kernel_dtype.get() == DType::BF16 {
                entry.push(("in_bfloat16", Value::Bool(true)));
            }
            let alphas = Vec::from_iter(layer.kernels().iter().map(|it| Some(it.adapter()?.alpha)));
            if alphas.iter().any(Option::is_some) {
                entry.push(("lora_alphas", alphas.to_value()));
            }
            if let Some(regularizer) = &*layer.0.activity_regularizer.borrow() {
                entry.push(("activity_regularizer", self.plain(regularizer.to_value())?));
            }
            self.places.insert(layer.identity(), self.layers.len());
            self.layers.push(Value::map(entry));
        }
        Ok(Value::map([(
            "layer",
            self.places[&layer.identity()].to_value(),
        )]))
    }

    /// Options with references in place of layers, and programs written out.
    pub fn plain(&mut self, value: Value) -> Result<Value> {
        if let Some(Subgraph(graph)) = value.downcast() {
            return Ok(Value::map([("program", Value::map(self.graph(graph)?))]));
        }
        match value.downcast::<Layer>() {
            Some(layer) => self.layer(layer),
            None => with_entries(value, &mut |entry| self.plain(entry)),
        }
    }
}

/// `value` with `change` made to each entry, if it is a map or a list.
fn with_entries(mut value: Value, change: &mut dyn FnMut(Value) -> Result<Value>) -> Result<Value> {
    let entries: Vec<&mut Value> = match &mut value {
        Value::Map(entries) => entries.iter_mut().map(|(_, entry)| entry).collect(),
        Value::List(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    for entry in entries {
        *entry = change(core::mem::replace(entry, Value::None))?;
    }
    Ok(value)
}

pub(crate) struct Loader {
    pub engine: Engine,
    layers: Vec<Layer>,
    variables: Vec<Variable>,
    /// The place of each of those by its name.
    places: BTreeMap<String, usize>,
}

/// Attaches the stored result of compiling to a model.
type Compile<'a> = &'a dyn Fn(&Model, &Value, &Loader) -> Result<()>;

impl Loader {
    /// The model that a [`Saver`] described. It takes over the tensors' memory.
    pub fn load(engine: &Engine, saved: Saved, compile: Compile) -> Result<Model> {
        let variable = |(name, tensor): (String, Tensor)| {
            engine.check_owns(tensor.engine())?;
            Ok((name, Variable::adopting(&tensor)?))
        };
        Self::new(engine, saved.tensors.into_iter().map(variable).try_vec()?)
            .model(&saved.config, compile)
            .map_err(|error: Error| match error.kind() {
                ErrorKind::OutOfMemory => error,
                _ => error!(
                    File,
                    "the stored model does not fit together: {}",
                    error.message();
                    "it may be damaged, or come from a newer version"
                ),
            })
    }

    fn new(engine: &Engine, variables: Vec<(String, Variable)>) -> Self {
        let mut loader = Self {
            engine: engine.clone(),
            layers: Vec::new(),
            variables: Vec::new(),
            places: BTreeMap::new(),
        };
        for (name, variable) in variables {
            variable.set_name(name.split('#').next().unwrap_or_default());
            loader.places.insert(name, loader.variables.len());
            loader.variables.push(variable);
        }
        loader
    }

    fn model(&mut self, config: &Value, compile: Compile) -> Result<Model> {
        for (place, entry) in config.field::<Vec<Value>>("layers")?.iter().enumerate() {
            let layer = self
                .entry(entry)
                .map_err(|error| error.within(format_args!("layer {place}")))?;
            self.layers.push(layer);
        }
        let Some(model) = self.required_layer(&config.field("model")?)?.as_model() else {
            bail!(File, "it is a single layer");
        };
        if let Some(compiled) = config.field::<Option<Value>>("compiled")? {
            compile(&model, &compiled, self)?;
        }
        for name in config
            .field::<Option<Vec<String>>>("non_trainable")?
            .unwrap_or_default()
        {
            self.variable(&name)?.set_trainable(false);
        }
        model.set_metadata(config.field("metadata")?)?;
        Ok(model)
    }

    pub fn variable(&self, name: &str) -> Result<Variable> {
        let place = self
            .places
            .get(name)
            .ok_or_else(|| error!(File, "there is no tensor named {name:?}"))?;
        Ok(self.variables[*place].clone())
    }

    /// The variables that the list `key` of `saved` names.
    pub fn variables(&self, saved: &Value, key: &str) -> Result<Vec<Variable>> {
        saved
            .field::<Vec<String>>(key)?
            .iter()
            .map(|name| self.variable(name))
            .try_vec()
    }

    /// The layer that `saved` refers to, if it is a reference.
    pub fn layer(&self, saved: &Value) -> Option<Result<Layer>> {
        let &Value::Int(place) = saved.get("layer")? else {
            return None;
        };
        Some(
            self.layers
                .get(place as usize)
                .cloned()
                .ok_or_else(|| error!(File, "layer {place} is used before it is described")),
        )
    }

    fn required_layer(&self, saved: &Value) -> Result<Layer> {
        self.layer(saved)
            .unwrap_or_else(|| Err(saved.unexpected("a reference to a layer")))
    }

    /// What [`Saver::plain`] was given.
    pub fn options(&self, saved: Value) -> Result<Value> {
        if let Some(program) = saved.get("program") {
            return Ok(self.subgraph(program)?.to_value());
        }
        match self.layer(&saved) {
            Some(layer) => Ok(layer?.to_value()),
            None => with_entries(saved, &mut |entry| self.options(entry)),
        }
    }

    fn entry(&self, saved: &Value) -> Result<Layer> {
        let class: String = saved.field("class_name")?;
        let layer = match Kind::ALL.into_iter().find(|kind| kind.name() == class) {
            Some(kind) => self.network(kind, saved)?.into(),
            None if class == "InputLayer" => InputLayer::new().into(),
            None => {
                let own = Vec::from_iter(custom::CLASSES.iter().map(|class| (class.name, class)));
                by_name::<Layer>(&self.options(saved.field("options")?)?, &own)?
            }
        };
        let giver = if saved.field("name_was_chosen")? {
            Giver::User
        } else {
            Giver::Model
        };
        if let Some(name) = saved.field::<Option<String>>("name")? {
            layer.0.name.replace(Name {
                text: name.into(),
                giver,
            });
        }
        if saved.field::<Option<bool>>("in_bfloat16")? == Some(true) {
            layer.freeze_in_bfloat16()?;
        }
        layer.0.trainable.set(saved.field("trainable")?);
        let regularizer = self.options(saved.field("activity_regularizer")?)?;
        layer
            .0
            .activity_regularizer
            .replace(Setting::from_value(&regularizer)?);
        layer.check_nesting()?;
        if let Some(inputs) = saved.field::<Option<Vec<Shape>>>("built_for")? {
            let mut stored = self.variables(saved, "weights")?;
            let alphas: Vec<Option<f64>> =
                saved.field::<Option<_>>("lora_alphas")?.unwrap_or_default();
            let factors = stored.split_off(
                stored
                    .len()
                    .saturating_sub(2 * alphas.iter().flatten().count()),
            );
            layer.check_count(inputs.len())?;
            layer.build(&self.engine, &inputs, stored.clone())?;
            ensure!(
                layer.own_weights().len() == stored.len(),
                File,
                "{layer:?} has {} weights, but {} are stored",
                layer.own_weights().len(),
                stored.len()
            );
            restore_adapters(&layer, &alphas, factors)?;
        }
        Ok(layer)
    }
}

/// `alphas` has an entry for each kernel, and `factors` two for each of those that is a number.
fn restore_adapters(layer: &Layer, alphas: &[Option<f64>], factors: Vec<Variable>) -> Result<()> {
    let mut factors = factors.into_iter();
    for (place, alpha) in alphas.iter().enumerate() {
        let Some(alpha) = *alpha else { continue };
        let (Some(kernel), Some(a), Some(b)) =
            (layer.kernels().get(place), factors.next(), factors.next())
        else {
            bail!(File, "{layer:?} has no place for adapter {place}");
        };
        let adapter = Adapter { a, b, alpha };
        kernel.check(&adapter)?;
        kernel.set_adapter(Some(adapter));
    }
    Ok(())
}

impl Model {
    /// Plain data that is saved with the model, such as class names. At first an empty map.
    pub fn metadata(&self) -> Value {
        self.network()
            .metadata
            .borrow()
            .clone()
            .unwrap_or(Value::Map(Vec::new()))
    }

    /// Replaces the metadata.
    pub fn set_metadata(&self, metadata: Value) -> Result<()> {
        let mut pending = vec![&metadata];
        while let Some(value) = pending.pop() {
            match value {
                Value::List(items) => pending.extend(items),
                Value::Map(entries) => pending.extend(entries.iter().map(|(_, value)| value)),
                Value::Object(what, _) => {
                    bail!(
                        Argument,
                        "metadata must be plain data, but this has {what}";
                        "use numbers, strings, arrays and maps"
                    )
                }
                _ => {}
            }
        }
        self.network().metadata.replace(Some(metadata));
        Ok(())
    }
}
