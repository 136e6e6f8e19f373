//! Building models, and looking inside them and their layers.

use nnscript_core::Tensor;
use nnscript_core::nn::{Layer, Model, Named};
use rhai::Dynamic;

use super::call::Call;
use super::classes;
use super::convert::{OneOrMore, Sizes, array, from_script, size};
use super::registry::{Function, function};
use crate::fault::{Fault, Result};

from_script!(Model: "a model");
from_script!(Layer: "a layer", |value| {
    let model = || value.read_lock::<Model>().map(|model| Layer::from(&*model));
    value.read_lock::<Layer>().map(|layer| layer.clone()).or_else(model)
});

pub(super) fn functions() -> Vec<Function> {
    vec![
        function(
            "Input(shape, #{ dtype: \"float32\" })",
            "Stands for a batch of samples of this shape, where `()` is any size. It works like a tensor.",
            |call| Ok(call.engine().input(call.get::<Sizes>("shape")?.0, call.get("dtype")?)?),
        ),
        function(
            "Sequential(layers = (), #{ name })",
            "A stack of layers, which may start with an `Input`.",
            |call| {
                let model = Model::empty(call.engine());
                for layer in call.get::<Option<Vec<Dynamic>>>("layers")?.unwrap_or_default() {
                    add(call, &model, &layer)?;
                }
                named(call, model)
            },
        ),
        function(
            "Model(inputs, outputs, #{ name })",
            "The model that computes `outputs` from an `Input`.",
            |call| named(call, Model::new(&only(call, "inputs")?, &only(call, "outputs")?)?),
        ),
        function("model.add(layer)", "Puts a layer on top of a `Sequential`.", |call| {
            add(call, &model(call)?, &call.get("layer")?)
        }),
        function(
            "layer.apply(x, #{ training })",
            "The output of a layer or a model for `x`. Dropout is off unless `training` is true.",
            |call| {
                Ok(match call.get("training")? {
                    Some(training) => layer(call)?.apply_in_mode(&only(call, "x")?, training)?,
                    None => layer(call)?.apply(&only(call, "x")?)?,
                })
            },
        ),
        function("model.summary()", "Prints the layers with their shapes and sizes.", |call| {
            call.site.run.host.print(&model(call)?.summary()?);
            Ok(())
        }),
        function("model.layers", "Its layers, in order.", |call| {
            Ok(array(model(call)?.layers().into_iter().map(classes::layer)))
        }),
        function("model.get_layer(name)", "The layer of this name.", |call| {
            Ok(classes::layer(model(call)?.get_layer(&call.get::<String>("name")?)?))
        }),
        function("model.input", "Its `Input`, or `()` until that is known.", |call| {
            Ok(model(call)?.input().map_or(Dynamic::UNIT, Dynamic::from))
        }),
        function("model.output", "What it computes from that.", |call| {
            Ok(model(call)?.output().map_or(Dynamic::UNIT, Dynamic::from))
        }),
        function("layer.name", "Its name.", |call| Ok(layer(call)?.name())),
        function("layer.count_params()", "The number of values in its weights.", |call| {
            Ok(size(layer(call)?.count_params()))
        }),
        function("layer.weights", "Its variables, in Keras's order.", |call| {
            Ok(array(layer(call)?.weights()))
        }),
        function("layer.trainable_weights", "Those that training changes.", |call| {
            Ok(array(layer(call)?.trainable_weights()))
        }),
        function("layer.get_weights()", "Copies of the weights.", |call| {
            Ok(array(layer(call)?.get_weights()?))
        }),
        function("layer.set_weights(weights)", "Replaces the weights.", |call| {
            Ok(layer(call)?.set_weights(&call.get::<Vec<_>>("weights")?)?)
        }),
        function("layer.trainable", "Set it to false to freeze the layer and those inside it.", |call| {
            Ok(layer(call)?.trainable())
        })
        .settable(|call, trainable| {
            layer(call)?.set_trainable(call.site.convert(trainable, "trainable")?);
            Ok(())
        }),
    ]
}

pub(super) fn model(call: &Call) -> Result<Model> {
    call.get("model")
}

fn layer(call: &Call) -> Result<Layer> {
    call.get("layer")
}

fn add(call: &Call, model: &Model, layer: &Dynamic) -> Result<()> {
    match layer.read_lock::<Tensor>() {
        Some(input) => Ok(model.set_input(&input)?),
        None => Ok(model.add(call.site.convert::<Layer>(layer, "each part of a Sequential")?)?),
    }
}

fn named(call: &Call, model: Model) -> Result<Model> {
    if let Some(name) = call.get::<Option<String>>("name")? {
        model.clone().named(&name);
    }
    Ok(model)
}

/// The one tensor where Keras would take several. An array of them must not be mistaken for their stack.
pub(super) fn only(call: &Call, name: &str) -> Result<Tensor> {
    let argument: Dynamic = call.get(name)?;
    if !argument.as_array_ref().is_ok_and(|items| items.iter().any(super::convert::is_tensor)) {
        return call.get(name);
    }
    match <[Tensor; 1]>::try_from(call.get::<OneOrMore<_>>(name)?.0) {
        Ok([tensor]) => Ok(tensor),
        Err(several) => Err(Fault::argument(format!(
            "{} was given {} tensors as {name}, and several inputs or outputs are not implemented yet",
            call.name(),
            several.len()
        ))),
    }
}
