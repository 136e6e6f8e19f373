//! The engine's classes as functions, and script values as the engine's plain data. A class that
//! the engine gains appears in scripts with no change here.

use std::cell::OnceCell;
use std::rc::Rc;

use nnscript_core::Tensor;
use nnscript_core::config::Value;
use nnscript_core::nn::{Layer, Model};
use nnscript_core::train::{Loss, MetricState, Optimizer, Schedule};
use nnscript_nn::binding;
use nnscript_nn::binding::{Class, Setting};
use rhai::{Dynamic, FnPtr, Map};

use super::call::{Call, Site};
use super::convert::{is_tensor, nested_arrays};
use super::registry::{Function, function};
use crate::bindings::custom::RecordedClosure;
use crate::fault::{Fault, Result};

/// So that a runaway array is refused rather than followed.
const MAX_NESTING: usize = 32;

/// An instance of a class that has no type of its own in scripts, such as an initializer or a
/// metric.
#[derive(Clone)]
pub(crate) struct Instance {
    /// That of its class.
    pub name: &'static str,
    pub value: Value,
    /// A metric's sums outside `fit`, once it has any.
    pub metric_state: Rc<OnceCell<MetricState>>,
}

impl Instance {
    pub fn new(name: &'static str, value: Value) -> Self {
        Self {
            name,
            value,
            metric_state: Rc::default(),
        }
    }
}

pub(crate) fn functions() -> impl Iterator<Item = Function> {
    binding::classes()
        .map(|class| function(class.usage(), class.doc, move |call| create(class, call)).raw())
}

fn create(mut class: &'static Class, call: &Call) -> Result<Dynamic> {
    // The layer `Identity` also serves as the initializer of that name, unless that needs a gain.
    if class.name == "Identity"
        && (!call.positional.is_empty()
            || call.named.keys().any(|key| binding::same_name(key, "gain")))
    {
        let is_initializer =
            |other: &&Class| other.name == class.name && other.family == "initializer";
        class = binding::classes().find(is_initializer).unwrap_or(class);
    }
    let positional = call
        .positional
        .iter()
        .map(|argument| value(call.site, argument, 0));
    let made = class.create(
        positional.collect::<Result<_>>()?,
        entries(call.site, &call.named, 0)?,
    )?;
    if let Some(layer) = made.downcast() {
        binding::note_made(layer, call.engine());
    }
    Ok((made.downcast().cloned().map(layer))
        .or_else(|| made.downcast::<Optimizer>().cloned().map(Dynamic::from))
        .or_else(|| made.downcast::<Schedule>().cloned().map(Dynamic::from))
        .or_else(|| made.downcast::<Loss>().cloned().map(Dynamic::from))
        .unwrap_or_else(|| Dynamic::from(Instance::new(class.name, made))))
}

/// A layer as a script value, which has a model's methods if it is one.
pub(crate) fn layer(layer: Layer) -> Dynamic {
    layer
        .as_model()
        .map_or_else(|| Dynamic::from(layer), Dynamic::from)
}

/// An argument that the engine reads itself, such as an optimizer or its name. Errors call it
/// `name`.
pub(crate) fn setting<T: Setting>(call: &Call, name: &str, argument: &Dynamic) -> Result<T> {
    let read = T::from_value(&value(call.site, argument, 0)?);
    Ok(read.map_err(|error| error.within(format_args!("{}'s {name}", call.name())))?)
}

fn entries(site: Site, map: &Map, depth: usize) -> Result<Vec<(String, Value)>> {
    map.iter()
        .map(|(name, item)| Ok((name.to_string(), value(site, item, depth)?)))
        .collect()
}

pub(crate) fn value(site: Site, argument: &Dynamic, depth: usize) -> Result<Value> {
    fn object<T: Clone + 'static>(argument: &Dynamic, description: &'static str) -> Option<Value> {
        argument
            .read_lock::<T>()
            .map(|object| Value::object(description, object.clone()))
    }
    if depth > MAX_NESTING {
        return Err(Fault::argument(format!(
            "arrays and maps may be nested at most {MAX_NESTING} deep here"
        )));
    }
    if let Ok(items) = argument.as_array_ref() {
        return items
            .iter()
            .map(|item| value(site, item, depth + 1))
            .collect::<Result<_>>()
            .map(Value::List);
    }
    if let Ok(map) = argument.as_map_ref() {
        return entries(site, &map, depth + 1).map(Value::Map);
    }
    if let Some(closure) = argument.read_lock::<FnPtr>() {
        return Ok(
            RecordedClosure::new(site, closure.clone(), "the closure of an option").into_value(),
        );
    }
    if is_tensor(argument) {
        return value(
            site,
            &nested_arrays(&site.convert::<Tensor>(argument, "it")?)?,
            depth,
        );
    }
    if let Some(plain) = crate::bindings::tensors::open_sizes::as_plain(argument) {
        return Ok(plain.as_int().map_or(Value::None, Value::Int));
    }
    Ok((argument.is_unit().then_some(Value::None))
        .or_else(|| {
            (argument.is_string() || argument.is_char()).then(|| Value::Text(argument.to_string()))
        })
        .or_else(|| argument.as_bool().ok().map(Value::Bool))
        .or_else(|| argument.as_int().ok().map(Value::Int))
        .or_else(|| argument.as_float().ok().map(Value::Float))
        .or_else(|| {
            argument
                .read_lock::<Instance>()
                .map(|instance| instance.value.clone())
        })
        .or_else(|| object::<Layer>(argument, "a layer"))
        .or_else(|| object::<Model>(argument, "a model"))
        .or_else(|| object::<Optimizer>(argument, "an optimizer"))
        .or_else(|| object::<Schedule>(argument, "a schedule"))
        .or_else(|| object::<Loss>(argument, "a loss"))
        .unwrap_or_else(|| Value::object("a value of another kind", ())))
}

/// Plain data, and any tensors in it, as a script value.
pub(crate) fn plain(value: Value) -> Dynamic {
    match value {
        Value::Bool(flag) => flag.into(),
        Value::Int(number) => number.into(),
        Value::Float(number) => number.into(),
        Value::Text(text) => text.into(),
        Value::List(items) => items.into_iter().map(plain).collect(),
        Value::Map(entries) => {
            super::convert::map(entries.into_iter().map(|(key, item)| (key, plain(item)))).into()
        }
        other => other
            .downcast::<Tensor>()
            .cloned()
            .map_or(Dynamic::UNIT, Dynamic::from),
    }
}
