//! The engine's layers, initializers, optimizers and losses, as functions. A class that the engine gains
//! appears in scripts with no change here.

use nnscript_core::config::{self, Class, Setting, Value};
use nnscript_core::nn::{Initializer, Layer, Model};
use nnscript_core::train::{Loss, Optimizer};
use rhai::Dynamic;

use super::call::Call;
use super::registry::{Function, function};
use super::types::describe;
use crate::fault::{Fault, Result};

/// Deeper than any option, so that a runaway array is refused rather than followed.
const MAX_NESTING: usize = 8;

pub(super) fn functions() -> impl Iterator<Item = Function> {
    config::classes().map(|class| function(class.usage(), class.doc, move |call| create(class, call)).raw())
}

fn create(class: &Class, call: &Call) -> Result<Dynamic> {
    let positional = call.positional.iter().map(|argument| value(argument, 0)).collect();
    let named = call.named.iter().map(|(name, argument)| (name.to_string(), value(argument, 0))).collect();
    let made = class.create(positional, named)?;
    (made.downcast().cloned().map(layer))
        .or_else(|| made.downcast::<Initializer>().cloned().map(Dynamic::from))
        .or_else(|| made.downcast::<Optimizer>().cloned().map(Dynamic::from))
        .or_else(|| made.downcast::<Loss>().copied().map(Dynamic::from))
        .ok_or_else(|| Fault::argument(format!("scripts cannot hold a {} yet", class.family)))
}

/// A layer as a script value, which has a model's methods if it is one.
pub(super) fn layer(layer: Layer) -> Dynamic {
    layer.as_model().map_or_else(|| Dynamic::from(layer), Dynamic::from)
}

/// An argument that the engine reads itself, such as an optimizer or its name.
pub(super) fn setting<T: Setting>(call: &Call, name: &str) -> Result<T> {
    read_setting(&call.get(name)?, call, name)
}

pub(super) fn read_setting<T: Setting>(argument: &Dynamic, call: &Call, name: &str) -> Result<T> {
    if argument.is_fnptr() {
        return Err(Fault::argument(format!(
            "{} as {}'s {name} is not implemented yet",
            describe(argument),
            call.name()
        )));
    }
    Ok(T::from_value(&value(argument, 0))
        .map_err(|error| error.within(format_args!("{}'s {name}", call.name())))?)
}

fn value(argument: &Dynamic, depth: usize) -> Value {
    fn object<T: Setting + Clone + 'static>(argument: &Dynamic) -> Option<Value> {
        argument.read_lock::<T>().map(|object| object.to_value())
    }
    if let Ok(items) = argument.as_array_ref()
        && depth < MAX_NESTING
    {
        return Value::List(items.iter().map(|item| value(item, depth + 1)).collect());
    }
    let foreign = match argument {
        _ if argument.is_unit() => return Value::None,
        _ if argument.is_string() => return Value::Text(argument.to_string()),
        _ if argument.is_map() => "a map",
        _ if argument.is_fnptr() => "a closure",
        _ if super::convert::is_tensor(argument) => "a tensor",
        _ => "a value of another kind",
    };
    (argument.as_bool().ok().map(Value::Bool))
        .or_else(|| argument.as_int().ok().map(Value::Int))
        .or_else(|| argument.as_float().ok().map(Value::Float))
        .or_else(|| object::<Layer>(argument))
        .or_else(|| object::<Optimizer>(argument))
        .or_else(|| argument.read_lock::<Model>().map(|model| model.to_value()))
        // These two would turn into their names, and lose their options.
        .or_else(|| argument.read_lock::<Loss>().map(|loss| Value::object("a loss", *loss)))
        .or_else(|| argument.read_lock::<Initializer>().map(|it| Value::object("an initializer", it.clone())))
        .unwrap_or_else(|| Value::object(foreign, ()))
}
