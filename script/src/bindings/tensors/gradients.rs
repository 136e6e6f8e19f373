//! Variables, gradients and optimizers, for a training loop of the script's own.

use std::rc::Rc;

use nnscript_core::train::{Loss, Optimizer, OptimizerState, Schedule};
use nnscript_core::{Tensor, Variable};
use rhai::{Dynamic, Map};

use crate::bindings::calls::call::Call;
use crate::bindings::calls::convert::{OneOrMore, array, from_script, map};
use crate::bindings::calls::registry::{Function, function};
use crate::fault::Result;

from_script!(Optimizer: "an optimizer");
from_script!(Rc<OptimizerState>: "an optimizer's state");
from_script!(Schedule: "a schedule");
from_script!(Loss: "a loss");

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "Variable(initializer, #{ name })",
            "A value that can be replaced. It works wherever a tensor does, and a copy is the \
             same variable.",
            |call| {
                let variable = Variable::new(&call.get("initializer")?)?;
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
            "w.assign(value)",
            "Replaces what it holds with a tensor of the same shape.",
            |call| Ok(call.get::<Variable>("w")?.assign(&call.get("value")?)?),
        ),
        function(
            "value_and_grad(variables, loss)",
            "Runs `|| ..`, and gives `#{ value, grads }` with a gradient for each variable.",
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
            "state.apply(grads)",
            "Takes one step, given a gradient for each variable.",
            |call| Ok(state(call)?.apply(&call.get::<OneOrMore<_>>("grads")?.0)?),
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
            "loss.apply(y_true, y_pred)",
            "The mean loss of a batch.",
            |call| {
                Ok(call
                    .get::<Loss>("loss")?
                    .compute(&call.get("y_true")?, &call.get("y_pred")?)?)
            },
        ),
    ]
}

fn state(call: &Call) -> Result<Rc<OptimizerState>> {
    call.get("state")
}

fn value_and_grad(call: &Call) -> Result<Map> {
    let OneOrMore(variables) = call.get("variables")?;
    let closure = call.get("loss")?;
    let loss = || {
        call.site
            .convert::<Tensor>(&call.site.invoke(&closure, "||", [])?, "the loss")
    };
    let (value, gradients) = call
        .engine()
        .value_and_grad(&variables, || call.site.run.relay.send(loss()))?;
    Ok(map([
        ("value", Dynamic::from(value)),
        ("grads", array(gradients).into()),
    ]))
}
