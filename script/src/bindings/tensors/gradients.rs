//! Variables, gradients and optimizers, for a training loop of the script's own.

use std::path::PathBuf;
use std::rc::Rc;

use nnscript_core::train::{Loss, Optimizer, OptimizerState, Schedule};
use nnscript_core::{Engine, GradientSource, Tensor, Variable};
use nnscript_engine::ext::EngineExt;
use nnscript_io::formats::model::{check_name, file};
use rhai::{Dynamic, Map};

use crate::bindings::calls::call::Call;
use crate::bindings::calls::convert::{OneOrMore, array, from_script, map};
use crate::bindings::calls::registry::{Function, function};
use crate::fault::{Fault, Result};

from_script!(Optimizer: "an optimizer");
from_script!(Rc<OptimizerState>: "an optimizer's state");
from_script!(Schedule: "a schedule");
from_script!(Loss: "a loss");
from_script!(GradientSource: "a Variable or a tensor", |value| {
    let tensor = || value.read_lock::<Tensor>().map(|it| GradientSource::from(&*it));
    let variable = value.read_lock::<Variable>();
    variable.map(|it| GradientSource::from(&*it)).or_else(tensor)
});

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "Variable(initializer, #{ name, trainable: true })",
            "A value that can be replaced. It works wherever a tensor does, and a copy is the \
             same variable.",
            |call| {
                if call.engine().is_recording() {
                    return Err(Fault::argument(
                        "a Variable cannot be made inside jit or scan, whose closure is recorded \
                         once",
                    )
                    .help("make it before, and capture it"));
                }
                let variable = Variable::new(&call.get("initializer")?)?;
                variable.set_trainable(call.get("trainable")?);
                if let Some(name) = call.get::<Option<String>>("name")? {
                    variable.set_name(&name);
                }
                Ok(variable)
            },
        ),
        function("w.value", "What it holds now, as a tensor.", |call| {
            Ok(call.get::<Variable>("w")?.value()?)
        }),
        function("w.name", "What memory reports call it, or `()`.", |call| {
            Ok(call
                .get::<Variable>("w")?
                .name()
                .map_or(Dynamic::UNIT, |name| (*name).into()))
        }),
        function(
            "w.trainable",
            "Whether `fit` changes it, which can be set.",
            |call| Ok(call.get::<Variable>("w")?.trainable()),
        )
        .settable(|call, trainable| {
            call.get::<Variable>("w")?
                .set_trainable(call.site.convert(trainable, "trainable")?);
            Ok(())
        }),
        function(
            "w.assign(value)",
            "Replaces what it holds with a tensor of the same shape.",
            |call| Ok(call.get::<Variable>("w")?.assign(&call.get("value")?)?),
        ),
        function(
            "value_and_grad(variables, loss)",
            "Runs `|| ..`, and gives `#{ value, grads }` with a gradient for each variable or \
             tensor. Calls nest. If the closure gives a map with a `loss`, the other entries come \
             back as `aux`.",
            value_and_grad,
        ),
        function(
            "optimizer.build(variables)",
            "Fresh state for updating these variables.",
            |call| {
                let variables = call.get::<OneOrMore<_>>("variables")?.0;
                Ok(Rc::new(
                    call.get::<Optimizer>("optimizer")?
                        .build(call.engine(), &variables)?,
                ))
            },
        ),
        function(
            "state.apply(grads, variables = ())",
            "Takes one step, given a gradient for each variable, or for these alone.",
            |call| {
                let gradients = call.get::<OneOrMore<_>>("grads")?.0;
                match call.get::<Option<OneOrMore<_>>>("variables")? {
                    Some(variables) => Ok(state(call)?.apply_to(&gradients, &variables.0)?),
                    None => Ok(state(call)?.apply(&gradients)?),
                }
            },
        ),
        function(
            "state.variables",
            "Its step count, its learning rate and each variable's slots.",
            |call| Ok(array(state(call)?.variables())),
        ),
        function(
            "state.finalize_variable_values()",
            "With `use_ema`, sets the variables to their moving averages, as a fit does when it ends.",
            |call| Ok(state(call)?.finalize_variable_values()?),
        ),
        function(
            "state.save(path)",
            "Writes those to a safetensors file.",
            |call| {
                let path: PathBuf = call.get("path")?;
                check_name(&path)?;
                Ok(file::write(&path, &state(call)?.to_saved()?)?)
            },
        ),
        function(
            "state.load(path)",
            "Goes back to what `save` wrote.",
            |call| {
                let path: PathBuf = call.get("path")?;
                let saved = file::read(&path, &Engine::cpu())?;
                Ok(state(call)?.restore(&saved).map_err(|error| {
                    error.within(format_args!("cannot load {}", path.display()))
                })?)
            },
        ),
        function(
            "state.learning_rate",
            "The current rate, which can be set.",
            |call| Ok(state(call)?.learning_rate()?),
        )
        .settable(|call, rate| {
            Ok(state(call)?.set_learning_rate(call.site.convert(rate, "learning_rate")?)?)
        }),
        function(
            "schedule.apply(step)",
            "The learning rate after so many steps.",
            |call| Ok(call.get::<Schedule>("schedule")?.at(&call.get("step")?)?),
        ),
        function(
            "loss.apply(y_true, y_pred, sample_weight = ())",
            "The loss of a batch, as its `reduction` says.",
            |call| {
                let loss: Loss = call.get("loss")?;
                let targets = call.get("y_true")?;
                let outputs = call.get("y_pred")?;
                match call.get("sample_weight")? {
                    Some(weights) => Ok(loss.compute_weighted(&targets, &outputs, &weights)?),
                    None => Ok(loss.compute(&targets, &outputs)?),
                }
            },
        ),
    ]
}

fn state(call: &Call) -> Result<Rc<OptimizerState>> {
    call.get("state")
}

fn value_and_grad(call: &Call) -> Result<Map> {
    let OneOrMore(sources) = call.get::<OneOrMore<GradientSource>>("variables")?;
    if sources.is_empty() {
        return Err(
            Fault::argument("value_and_grad was given no variables").help(
                "a model has no weights until it knows its input: start it with Input(shape), or \
                 apply it once; a frozen one has no trainable_weights",
            ),
        );
    }
    let closure = call.get("loss")?;
    let mut aux = None;
    let mut loss = || {
        let mut loss = call.site.invoke(&closure, "||", [])?;
        if loss.is_map() {
            let entries = aux.insert(loss.cast::<Map>());
            loss = entries.remove("loss").ok_or_else(|| {
                Fault::argument("the map that value_and_grad's closure gives has no loss")
                    .help("write #{ loss: .., other: .. }")
            })?;
        }
        call.site.convert::<Tensor>(&loss, "the loss")
    };
    let (value, gradients) = call
        .engine()
        .differentiate(&sources, || call.site.run.relay.send(loss()))?;
    let mut result = map([
        ("value", Dynamic::from(value)),
        ("grads", array(gradients).into()),
    ]);
    result.extend(aux.map(|aux| ("aux".into(), aux.into())));
    Ok(result)
}
