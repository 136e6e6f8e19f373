//! What a binding to another language or an exporter needs: every class with its options, and a
//! model as a flat program.

use alloc::{boxed::Box, rc::Rc, string::String, vec::Vec};

use crate::{
    Engine, OPEN, Result, Tensor, Variable,
    collect::TryVec,
    config::{Closure, Family, Value},
    ext::VariableExt,
    nn::{Constraint, Context, Initializer, Layer, Model, Regularizer, function_as_layer},
    op::TensorType,
    program::{self, Program},
    train::{Batch, Data, Loss, Metric, MetricState, Monitor, Optimizer, Progress, Schedule},
};
pub use crate::{
    config::{
        class::{Class, Parameter},
        names::{choose, nearest, same_name},
        setting::Setting,
    },
    train::{
        callbacks::best::Best,
        data::{data_from_loader, order::Order},
        jit::{Logged, Plans, Recorder, Step},
    },
};

/// A layer's weights, without its adapters.
pub fn base_weights(layer: &Layer) -> Vec<Variable> {
    let base = layer.base_weights();
    let mut weights = layer.weights();
    weights.retain(|weight| base.iter().any(|it| it.identity() == weight.identity()));
    weights
}

/// The value of one of those, with what any adapter adds to it.
pub fn merged_value(layer: &Layer, weight: &Variable) -> Result<Tensor> {
    layer.merged_value(weight)
}

/// Every class there is, family by family.
pub fn classes() -> impl Iterator<Item = &'static Class> {
    let of_models = [
        Layer::CLASSES,
        Initializer::CLASSES,
        Regularizer::CLASSES,
        Constraint::CLASSES,
    ];
    let of_training = [
        Optimizer::CLASSES,
        Schedule::CLASSES,
        Loss::CLASSES,
        Metric::CLASSES,
        Monitor::CLASSES,
    ];
    of_models.into_iter().chain(of_training).flatten()
}

/// What a model computes outside training, with its layers and masks spelled out as operations.
///
/// The sizes that its inputs leave open stay open, and all inputs share one batch size.
pub fn inference_program(model: &Model) -> Result<Program> {
    let specs = Vec::from_iter(model.inputs().iter().map(|input| input.spec()));
    ensure!(
        !specs.is_empty(),
        Argument,
        "it does not know the shape of its input yet";
        "start it with Input(shape)"
    );
    model.prepare(&specs)?;
    let mut types = specs.into_iter().map(TensorType::of_input).try_vec()?;
    let batch = types[0].sizes.iter().next();
    if let Some(batch) = batch {
        for ty in types
            .iter_mut()
            .filter(|ty| ty.shape().first() == Some(&OPEN))
        {
            ty.sizes = ty.sizes.with(0, &batch)?;
        }
    }
    program::record(model.engine(), &types, |inputs| {
        model.run(inputs, Context::default())
    })
}

/// A function of the other language as the value of an option, such as an activation.
///
/// `call` is given the parameters that the function should have, as in `|shape|`, and the
/// arguments. A tensor is a [`Value::Object`].
pub fn closure(call: impl Fn(&str, Vec<Value>) -> Result<Value> + 'static) -> Value {
    Value::object(
        "a closure",
        Closure {
            call: Rc::new(call),
            to_layer: function_as_layer,
        },
    )
}

/// Notes that `layer` has just been made, which sets its place among the layers of a custom one.
pub fn note_made(layer: &Layer, engine: &Engine) {
    layer.note_made(engine);
}

/// Tells layers apart for as long as they live.
pub fn layer_identity(layer: &Layer) -> usize {
    layer.identity()
}

/// The same for variables.
pub fn variable_identity(variable: &Variable) -> usize {
    variable.identity()
}

/// The layer that a wrapper such as `TimeDistributed` applies.
pub fn wrapped_layer(layer: &Layer) -> Option<&Layer> {
    layer.inner()
}

/// `x` with a mask that a user gave, which has to cover its first axes.
pub fn masked(x: &Tensor, mask: &Tensor) -> Result<Tensor> {
    crate::nn::with_given_mask(x, mask)
}

/// The names by which data is matched to a model's inputs, or an error if one has none.
pub fn input_names(model: &Model) -> Result<Vec<String>> {
    model.require_input_names()
}

/// Whether a metric compares outputs with targets, rather than adding up any values.
pub fn has_targets(metric: &Metric) -> bool {
    metric.has_targets()
}

/// The state that a loss keeps as a metric. One that came from [`Class::create`] shares it with its
/// clones.
pub fn metric_state(loss: &Loss, engine: &Engine) -> Result<MetricState> {
    let Some(slot) = &loss.metric_state else {
        bail!(
            Argument,
            "this loss was made by the host, and keeps no state";
            "make one in the script"
        )
    };
    if slot.get().is_none() {
        let state = Metric::from(loss.clone()).build(engine)?;
        slot.get_or_init(|| Box::new(state));
    }
    Ok(slot
        .get()
        .and_then(|state| state.downcast_ref())
        .cloned()
        .expect("only this function fills the slot"))
}

/// The strings or the integers that a layer has ids for.
pub fn vocabulary(layer: &Layer, with_special_tokens: bool) -> Result<Value> {
    layer.vocabulary(with_special_tokens)
}

/// Replaces those.
pub fn set_vocabulary(layer: &Layer, tokens: &Value, idf_weights: Option<&[f64]>) -> Result<()> {
    layer.replace_vocabulary(tokens, idf_weights)
}

/// The batch size of data whose samples can be had in any order, and whether they are shuffled.
pub fn batching_of(data: &Data) -> (Option<usize>, bool) {
    (data.batch_size(), data.shuffles())
}

/// One pass through `data` that shuffles nothing.
pub fn batches_in_order(data: &Data) -> impl Iterator<Item = Result<Batch>> + use<> {
    data.pass(None)
}

/// The names that this fit logs after an epoch in which it validates, beside those of others.
pub fn validation_names(progress: &Progress) -> Vec<String> {
    let entries = progress.validates.then(|| progress.tracker.directions());
    entries
        .into_iter()
        .flatten()
        .map(|(name, _)| ["val_", &name].concat())
        .collect()
}
