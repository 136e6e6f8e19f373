//! Building models, and looking inside them and their layers.

use nnscript_core::Tensor;
use nnscript_core::config::Value;
use nnscript_core::nn::{Apply, Layer, Model, Named};
use nnscript_nn::binding::{self, Setting};
use rhai::Dynamic;

use crate::bindings::calls::call::Call;
use crate::bindings::calls::classes;
use crate::bindings::calls::convert::{Tensors, array, from_script, is_tensor, one_or_array, size};
use crate::bindings::calls::registry::{Function, function};
use crate::bindings::calls::strings::{Samples, has_strings};
use crate::bindings::custom::RecordedClosure;
use crate::bindings::data::datasets::{Batches, inputs_of_call, listed};
use crate::fault::{Fault, Result};

from_script!(Model: "a model");
from_script!(Layer: "a layer", |value| {
    let model = || value.read_lock::<Model>().map(|model| Layer::from(&*model));
    value.read_lock::<Layer>().map(|layer| layer.clone()).or_else(model)
});

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "Input(shape, #{ dtype: \"float32\", name, batch_size })",
            "Stands for a batch of samples of this shape, where `()` is any size. It works like a \
             tensor. Data in a map or a `Table` is matched to its `name`.",
            |call| {
                let shape = call.get::<nnscript_core::Sizes>("shape")?.shape();
                let name = call.get::<Option<String>>("name")?;
                Ok(call.engine().input_with(
                    shape,
                    call.get("dtype")?,
                    name.as_deref(),
                    call.get("batch_size")?,
                )?)
            },
        ),
        function(
            "Sequential(layers = (), #{ name })",
            "A stack of layers, which may start with an `Input`.",
            |call| {
                let model = Model::empty(call.engine());
                for layer in call
                    .get::<Option<Vec<Dynamic>>>("layers")?
                    .unwrap_or_default()
                {
                    add(call, &model, &layer)?;
                }
                finish_layer(call, model)
            },
        ),
        function(
            "Model(inputs, outputs, #{ name })",
            "The model that computes `outputs` from `Input`s. Several of either are an array.",
            |call| {
                finish_layer(
                    call,
                    Model::joining(
                        &call.get::<Tensors>("inputs")?.0,
                        &call.get::<Tensors>("outputs")?.0,
                    )?,
                )
            },
        ),
        function(
            "model.add(layer)",
            "Puts a layer on top of a `Sequential`.",
            |call| add(call, &model(call)?, &call.get("layer")?),
        ),
        function(
            "Lambda(function, #{ name })",
            "A layer from `|x| ..`, which is called once and recorded. A `Variable` that it uses \
             becomes a weight.",
            lambda,
        ),
        function(
            "layer.apply(x, value = (), key = (), #{ training, initial_state, mask, \
             attention_mask, query_mask, value_mask, key_mask, use_causal_mask: false, \
             return_attention_scores: false })",
            "The output of a layer or a model. Several inputs or outputs are an array; attention \
             takes its query, value and key. Dropout is off unless `training` is true.",
            apply,
        ),
        function(
            "layer.adapt(data)",
            "Has a layer learn its statistics, its bins or its vocabulary from a tensor, strings or a dataset.",
            adapt,
        ),
        function(
            "layer.get_vocabulary(include_special_tokens = true)",
            "The string or the integer of each id.",
            |call| {
                Ok(classes::plain(binding::vocabulary(
                    &layer(call)?,
                    call.get("include_special_tokens")?,
                )?))
            },
        ),
        function("layer.vocabulary_size()", "The number of ids.", |call| {
            Ok(size(
                Vec::<Value>::from_value(&binding::vocabulary(&layer(call)?, true)?)?.len(),
            ))
        }),
        function(
            "layer.set_vocabulary(vocabulary, idf_weights = ())",
            "Replaces the vocabulary.",
            |call| {
                let tokens = classes::setting(call, "vocabulary", &call.get("vocabulary")?)?;
                let weights: Option<Vec<f64>> =
                    classes::setting(call, "idf_weights", &call.get("idf_weights")?)?;
                Ok(binding::set_vocabulary(
                    &layer(call)?,
                    &tokens,
                    weights.as_deref(),
                )?)
            },
        ),
        function(
            "model.add_loss(term)",
            "Adds a tensor that follows from the model's inputs or weights to its loss.",
            |call| Ok(model(call)?.add_loss(&call.get("term")?)?),
        ),
        function(
            "layer.losses",
            "The `add_loss` terms of its last call and the regularizers' penalties, for a \
             training loop of the script's own.",
            |call| Ok(array(layer(call)?.losses()?)),
        ),
        function(
            "model.summary()",
            "Prints the layers with their shapes and sizes.",
            |call| {
                call.site.run.host.print(&model(call)?.summary()?);
                Ok(())
            },
        ),
        function("model.layers", "Its layers, in order.", |call| {
            Ok(array(model(call)?.layers().into_iter().map(classes::layer)))
        }),
        function(
            "model.get_layer(name = (), index = ())",
            "One of them.",
            get_layer,
        ),
        function(
            "layer.input",
            "What it was applied to in a model, or an array of such. For a model, its `Input`, or \
             `()` until that is known.",
            |call| Ok(ends(layer(call)?.input_tensors()?)),
        ),
        function(
            "layer.output",
            "What it computes from that, at which another `Model` can end.",
            |call| Ok(ends(layer(call)?.output_tensors()?)),
        ),
        function(
            "clone_model(model)",
            "A model of the same layers with new weights, not compiled.",
            |call| Ok(model(call)?.clone_model()?),
        ),
        function(
            "layer.reset_states()",
            "Has the stateful recurrent layers in it start from zeros again.",
            |call| Ok(layer(call)?.reset_states()?),
        ),
        function("layer.reset_state()", "The same.", |call| {
            Ok(layer(call)?.reset_states()?)
        }),
        function("model.inputs", "Always an array.", |call| {
            Ok(array(model(call)?.inputs()))
        }),
        function("model.outputs", "Always an array.", |call| {
            Ok(array(model(call)?.outputs()))
        }),
        function(
            "model.output_names",
            "What `compile` and the logs call its outputs.",
            |call| Ok(array(model(call)?.output_names())),
        ),
        function("layer.name", "Its name.", |call| Ok(layer(call)?.name())),
        function(
            "layer.count_params()",
            "The number of values in its weights.",
            |call| Ok(size(layer(call)?.count_params())),
        ),
        function(
            "layer.weights",
            "Its variables, in Keras's order.",
            |call| Ok(array(layer(call)?.weights())),
        ),
        function(
            "layer.trainable_weights",
            "Those that training changes.",
            |call| Ok(array(layer(call)?.trainable_weights())),
        ),
        function("layer.get_weights()", "Copies of the weights.", |call| {
            Ok(array(layer(call)?.get_weights()?))
        }),
        function(
            "layer.set_weights(weights)",
            "Replaces the weights.",
            |call| Ok(layer(call)?.set_weights(&call.get::<Vec<_>>("weights")?)?),
        ),
        function(
            "layer.trainable",
            "Set it to false to freeze the layer and those inside it.",
            |call| Ok(layer(call)?.trainable()),
        )
        .settable(|call, trainable| {
            layer(call)?.set_trainable(call.site.convert(trainable, "trainable")?);
            Ok(())
        }),
    ]
}

pub(crate) fn model(call: &Call) -> Result<Model> {
    call.get("model")
}

pub(super) fn layer(call: &Call) -> Result<Layer> {
    call.get("layer")
}

fn add(call: &Call, model: &Model, layer: &Dynamic) -> Result<()> {
    match layer.read_lock::<Tensor>() {
        Some(input) => Ok(model.set_input(&input)?),
        None => Ok(model.add(
            call.site
                .convert::<Layer>(layer, "each part of a Sequential")?,
        )?),
    }
}

/// Gives a new layer the call's `name`.
pub(crate) fn finish_layer<T: Clone + Into<Layer>>(call: &Call, layer: T) -> Result<T> {
    binding::note_made(&layer.clone().into(), call.engine());
    if let Some(name) = call.get::<Option<String>>("name")? {
        layer.clone().named(&name);
    }
    Ok(layer)
}

fn apply(call: &Call) -> Result<Dynamic> {
    let mut inputs = match layer(call)?.as_model() {
        Some(model) => inputs_of_call(call, Some(&model))?.inputs,
        None => match call.get("x")? {
            x if has_strings(&x) => listed(call.site, None, &x, "x")?,
            _ => call.get::<Tensors>("x")?.0,
        },
    };
    match (call.get("value")?, call.get::<Option<Tensor>>("key")?) {
        (None, Some(_)) => return Err(call.misuse("attention was given a key, but no value")),
        (value, key) => inputs.extend([value, key].into_iter().flatten()),
    }
    let mut options = Apply::default();
    options.training = call.get("training")?;
    options.initial_state = call
        .get::<Option<Tensors>>("initial_state")?
        .map_or_else(Vec::new, |states| states.0);
    let mask = attach_masks(call, &mut inputs)?;
    options.mask = match (mask, call.get("attention_mask")?) {
        (Some(_), Some(_)) => {
            return Err(call.misuse("apply was given both mask and attention_mask"));
        }
        (mask, other) => mask.or(other),
    };
    options.use_causal_mask = call.get("use_causal_mask")?;
    options.return_attention_scores = call.get("return_attention_scores")?;
    Ok(one_or_array(layer(call)?.apply_all(&inputs, options)?))
}

/// Gives each input the mask that the call has for it. Returns any that is for the layer as a whole.
fn attach_masks(call: &Call, inputs: &mut [Tensor]) -> Result<Option<Tensor>> {
    let is_for_each = inputs.len() > 1
        && call
            .get::<Vec<Dynamic>>("mask")
            .is_ok_and(|masks| masks.iter().all(|mask| mask.is_unit() || is_tensor(mask)));
    let mut masks = Vec::new();
    if is_for_each {
        masks.extend((0..).zip(call.get::<Vec<Option<Tensor>>>("mask")?));
    }
    // With no key of its own, the key's mask is the value's.
    for (index, name) in [
        (0, "query_mask"),
        (1, "value_mask"),
        (inputs.len().max(2) - 1, "key_mask"),
    ] {
        masks.push((index, call.get(name)?));
    }
    for (index, mask) in masks {
        match (inputs.get_mut(index), mask) {
            (Some(input), Some(mask)) => *input = binding::masked(input, &mask)?,
            (None, Some(_)) => {
                return Err(call.misuse("apply has a mask for an input that it was not given"));
            }
            (_, None) => {}
        }
    }
    if is_for_each {
        Ok(None)
    } else {
        call.get("mask")
    }
}

fn adapt(call: &Call) -> Result<()> {
    let layer = layer(call)?;
    Ok(match call.get::<Batches>("data") {
        Ok(dataset) => layer.adapt_batches(dataset.inputs_in_order(call.site)?),
        Err(_) => layer.adapt(&call.get::<Samples>("data")?.0),
    }?)
}

fn lambda(call: &Call) -> Result<Layer> {
    let closure = RecordedClosure::new(call.site, call.get("function")?, "a Lambda");
    let layer = Layer::lambda(call.engine(), move |inputs| {
        closure.record(|site, closure| {
            let outputs = site.invoke(closure, "|x|", [one_or_array(inputs.to_vec())])?;
            Ok(site.convert::<Tensors>(&outputs, "what a Lambda gives")?.0)
        })
    });
    finish_layer(call, layer)
}

fn get_layer(call: &Call) -> Result<Dynamic> {
    let model = model(call)?;
    let name = call.get::<Option<String>>("name")?;
    let index = call.get::<Option<usize>>("index")?;
    let found = match (name, index) {
        (Some(name), None) => model.get_layer(&name)?,
        (None, Some(index)) => {
            let layers = model.layers();
            let missing = || {
                Fault::argument(format!(
                    "the model has {} layers, and none at index {index}",
                    layers.len()
                ))
            };
            layers.get(index).cloned().ok_or_else(missing)?
        }
        _ => return Err(call.misuse("get_layer needs either a name or an index")),
    };
    Ok(classes::layer(found))
}

/// A model's inputs or outputs, which are `()` until they are known.
fn ends(tensors: Vec<Tensor>) -> Dynamic {
    if tensors.is_empty() {
        Dynamic::UNIT
    } else {
        one_or_array(tensors)
    }
}
