//! Metrics outside `fit`.

use nnscript_core::config::Value;
use nnscript_core::train::{Loss, Metric, MetricState};
use nnscript_core::{Engine, Tensor};
use nnscript_engine::ext::EngineExt;
use nnscript_nn::binding;
use rhai::Dynamic;

use super::compile;
use crate::bindings::calls::call::Call;
use crate::bindings::calls::classes::Instance;
use crate::bindings::calls::convert::array;
use crate::bindings::calls::registry::{Function, function};
use crate::fault::{Fault, Result};

/// What `result()` gives inside `jit`. It becomes a number when the function has run.
#[derive(Clone)]
pub(crate) struct PendingResult {
    pub state: MetricState,
    engine: Engine,
}

impl PendingResult {
    /// The number, unless a function is still being recorded.
    pub fn resolve(&self) -> Result<Dynamic> {
        if self.engine.is_recording() {
            return Ok(Dynamic::from(self.clone()));
        }
        Ok(match self.state.result_by_class()? {
            Some(scores) => array(scores).into(),
            None => self.state.result()?.into(),
        })
    }
}

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "Metric(metric, #{ name })",
            "A metric from a name such as `\"accuracy\"`, or the mean of `|y_true, y_pred| ..`.",
            |call| {
                let mut metric = compile::metric(call, "metric", &call.get("metric")?)?;
                if let Some(name) = call.get::<Option<String>>("name")? {
                    metric = metric.named(&name);
                }
                Ok(Instance::new("Metric", Value::object("a metric", metric)))
            },
        ),
        function(
            "metric.update_state(y_true, y_pred = (), sample_weight = ())",
            "Takes a batch into account, also inside `jit`. A loss class is a metric too. `Mean` \
             and `Sum` take only values and their weights.",
            update_state,
        ),
        function(
            "metric.result()",
            "Its value over the batches so far. Inside `jit`, it can only be returned.",
            |call| {
                PendingResult {
                    state: state(call)?,
                    engine: call.engine().clone(),
                }
                .resolve()
            },
        ),
        function("metric.reset_state()", "Forgets those batches.", |call| {
            Ok(state(call)?.reset_state()?)
        }),
    ]
}

fn state(call: &Call) -> Result<MetricState> {
    let receiver: Dynamic = call.get("metric")?;
    if let Some(loss) = receiver.read_lock::<Loss>() {
        return Ok(binding::metric_state(&loss, call.engine())?);
    }
    let instance: Instance = receiver.cast();
    let Some(metric) = instance.value.downcast::<Metric>() else {
        return Err(Fault::argument(format!(
            "{} is no metric, so it has no {}",
            instance.name,
            call.name()
        )));
    };
    if let Some(state) = instance.metric_state.get() {
        return Ok(state.clone());
    }
    let state = metric.build(call.engine())?;
    Ok(instance.metric_state.get_or_init(|| state).clone())
}

fn update_state(call: &Call) -> Result<()> {
    let state = state(call)?;
    let first: Tensor = call.get("y_true")?;
    let second: Option<Tensor> = call.get("y_pred")?;
    let weights: Option<Tensor> = call.get("sample_weight")?;
    match (binding::has_targets(state.metric()), second, weights) {
        (true, Some(outputs), weights) => {
            Ok(state.update_state(&first, &outputs, weights.as_ref())?)
        }
        (true, None, _) => Err(call.misuse("update_state needs y_pred")),
        (false, Some(_), Some(_)) => Err(Fault::argument(
            "this metric takes values and perhaps their weights, but was given three tensors",
        )),
        (false, second, weights) => {
            Ok(state.update_with_values(&first, second.or(weights).as_ref())?)
        }
    }
}
