//! `jit`: a closure as a plan, and as the step of a fit.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use nnscript_core::Tensor;
use nnscript_core::train::Batch;
use nnscript_engine::ext::{EngineExt, Guard};
use nnscript_io::names::same_name;
use nnscript_nn::binding::{Logged, Plans, Recorder, Step};
use rhai::{Dynamic, FnPtr, Map};

use super::recorded::stale;
use super::tree::{Leaves, Tree};
use crate::bindings::calls::call::{Call, Site};
use crate::bindings::calls::classes::setting;
use crate::bindings::calls::convert::{from_script, map};
use crate::bindings::calls::registry::{Function, function};
use crate::bindings::calls::types::describe;
use crate::bindings::calls::usage::Usage;
use crate::bindings::data::datasets::{self, Batches};
use crate::bindings::models::metrics::PendingResult;
use crate::bindings::models::training::{self, FIT_OPTIONS};
use crate::fault::{Fault, Result};
use crate::rhai_workarounds::captured_values::{CapturedValues, takes};

/// What `jit` gives. A copy is the same function, with the same plans.
#[derive(Clone)]
pub(crate) struct Jit(Rc<State>);

struct State {
    closure: FnPtr,
    plans: Plans<Recording>,
    /// As of the latest recording.
    captured: RefCell<CapturedValues>,
    has_warned_of_side_effect: Cell<bool>,
    stopping: Rc<Cell<bool>>,
}

/// What is kept with each plan.
struct Recording {
    /// The [`Tree::key`] of the arguments.
    key: u64,
    /// What any closures among them had captured.
    captured: Vec<CapturedValues>,
    result: Tree,
}

from_script!(Jit: "a function from jit");

pub(in crate::bindings) fn functions() -> Vec<Function> {
    vec![
        function(
            "jit(function, #{ precision: \"float32\" })",
            "A closure as a plan, with its assignments, optimizer steps and random draws. It is \
             recorded again for new shapes, other whole numbers or flags, or a changed captured \
             value.",
            |call| {
                let precision = setting(call, "precision", &call.get("precision")?)?;
                Ok(Jit(Rc::new(State {
                    closure: call.get("function")?,
                    plans: Plans::new(call.engine(), precision),
                    captured: RefCell::default(),
                    has_warned_of_side_effect: Cell::default(),
                    stopping: Rc::default(),
                })))
            },
        ),
        function(
            "step.apply(..)",
            "Calls it. Tensors and floats, also in arrays and maps, are the plan's inputs.",
            |call| {
                let invocation = Invocation::new(call)?;
                let (outputs, recording) = invocation
                    .jit
                    .0
                    .plans
                    .run(&invocation.inputs, &invocation)?;
                recording.result.fill(&outputs)
            },
        )
        .variadic(),
        function(
            "step.plan(..)",
            "What that call would hold at its peak beside its tensors, as `model.plan` gives it.",
            plan,
        )
        .variadic(),
        function(
            format!("step.fit(x, y = (), {FIT_OPTIONS})"),
            "Calls `|x|`, `|x, y|` or `|x, y, sample_weight|` on each batch, and logs the map of \
             numbers that it gives. Validation runs it in inference mode, and changes only its \
             metrics.",
            |call| {
                as_step(call, |step| {
                    training::fit_with(call, None, |data, options| step.fit(data, options))
                })
            },
        ),
        function(
            format!("step.plan_fit(x, y = (), {FIT_OPTIONS})"),
            "What that `fit` would hold at its peak.",
            |call| {
                as_step(call, |step| {
                    training::plan_with(call, None, |data, options| step.plan(data, options))
                })
            },
        ),
        function(
            "step.evaluate(x, y = (), #{ batch_size, verbose: 0, sample_weight, steps })",
            "A map of what validation would log.",
            |call| {
                as_step(call, |step| {
                    training::evaluate_with(call, None, |data, batching| {
                        step.evaluate(data, batching)
                    })
                })
            },
        ),
        function("step.stop_training", "As a model's.", |_| {
            training::read_stop_training()
        })
        .settable(|call, stop| {
            call.get::<Jit>("step")?
                .0
                .stopping
                .set(call.site.convert(stop, "stop_training")?);
            Ok(())
        }),
    ]
}

impl Jit {
    pub fn closure(&self) -> &FnPtr {
        &self.0.closure
    }

    /// Drops the plans if a value that they took for a constant has changed.
    fn follow_captures(&self) {
        if self.0.captured.borrow().changed().is_some() {
            self.0.plans.clear();
            self.0.captured.take();
        }
    }

    /// Calls the closure, and notes what it has captured.
    fn invoke(&self, site: Site, parameters: &str, arguments: Vec<Dynamic>) -> Result<Dynamic> {
        let State {
            closure,
            captured,
            has_warned_of_side_effect,
            ..
        } = &*self.0;
        let before = CapturedValues::of(site.run, closure);
        let result = site.invoke(closure, parameters, arguments)?;
        if let Some(name) = before.changed()
            && site.engine().is_recording()
            && !has_warned_of_side_effect.replace(true)
        {
            site.run.warn(&format!(
                "jit's closure changes {name}, which happens only while it is recorded\n\
                 help: to change it at each call, keep it in a Variable and assign to that"
            ));
        }
        captured.replace(CapturedValues::of(site.run, closure));
        Ok(result)
    }
}

/// One call of a function from `jit`.
struct Invocation<'a> {
    site: Site<'a>,
    jit: Jit,
    arguments: Tree,
    key: u64,
    inputs: Vec<Tensor>,
}

impl<'a> Invocation<'a> {
    fn new(call: &Call<'a>) -> Result<Self> {
        let jit: Jit = call.site.convert(&call.positional[0], "it")?;
        jit.follow_captures();
        let mut inputs = Vec::new();
        let trees = call.positional[1..]
            .iter()
            .map(|argument| Tree::of(call.site, argument, Leaves::Floats, &mut inputs));
        let arguments = Tree::Array(trees.collect::<Result<_>>()?);
        Ok(Self {
            site: call.site,
            jit,
            key: arguments.key(),
            arguments,
            inputs,
        })
    }

    fn call(&self, inputs: &[Tensor]) -> Result<(Vec<Tensor>, Recording)> {
        let arguments: Vec<Dynamic> = self.arguments.fill(inputs)?.cast();
        let parameters = format!("a closure of {} parameter(s), |..|", arguments.len());
        let result = self.jit.invoke(self.site, &parameters, arguments)?;
        let mut outputs = Vec::new();
        let result = Tree::of(self.site, &result, Leaves::Variables, &mut outputs)?;
        let closure = |other: &Dynamic| match other.read_lock::<Jit>() {
            Some(jit) => Some(jit.closure().clone()),
            None => other.read_lock::<FnPtr>().map(|closure| closure.clone()),
        };
        let closures = self.arguments.others().into_iter().filter_map(closure);
        let captured = closures
            .map(|closure| CapturedValues::of(self.site.run, &closure))
            .collect();
        Ok((
            outputs,
            Recording {
                key: self.key,
                captured,
                result,
            },
        ))
    }
}

impl Recorder<Recording> for Invocation<'_> {
    fn record(&self, inputs: &[Tensor]) -> nnscript_core::Result<(Vec<Tensor>, Recording)> {
        self.site.run.relay.send(self.call(inputs))
    }

    fn suits(&self, recording: &Recording) -> bool {
        recording.key == self.key && recording.captured.iter().all(|it| it.changed().is_none())
    }
}

fn plan(call: &Call) -> Result<Map> {
    let jit: Jit = call.site.convert(&call.positional[0], "it")?;
    let arguments = &call.positional[1..];
    let fit_usage = Usage::parse(&format!("fit({FIT_OPTIONS})"));
    let is_option = |key: &str| {
        fit_usage
            .parameters
            .iter()
            .any(|known| same_name(&known.name, key))
    };
    let has_options = arguments
        .last()
        .and_then(|last| last.as_map_ref().ok())
        .is_some_and(|last| {
            !takes(call.site.run, jit.closure(), arguments.len())
                || (arguments.len() > 1 && last.keys().all(|key| is_option(key)))
        });
    if has_options || arguments.first().is_some_and(Dynamic::is::<Batches>) {
        // These are the arguments of `fit`, as `model.plan` takes them.
        return Ok(call
            .site
            .run
            .registry
            .call("plan_fit", call.site, call.positional.clone())?
            .cast());
    }
    let before = call.engine().memory().bytes;
    let invocation = Invocation::new(call)?;
    let converted = call.engine().memory().bytes.saturating_sub(before);
    let mut footprint = jit.0.plans.footprint(&invocation.inputs, &invocation)?;
    // A call makes tensors of its plain numbers.
    footprint.workspace = footprint.workspace.saturating_add(converted);
    footprint.total = footprint.total.saturating_add(converted);
    Ok(training::footprint_map(footprint))
}

/// Runs `action` on the call's receiver as the step of a fit.
fn as_step<T>(call: &Call, action: impl FnOnce(Step) -> Result<T>) -> Result<T> {
    let site = call.site;
    let jit: Jit = call.get("step")?;
    jit.follow_captures();
    let watched = jit.clone();
    // A backup could not bring back what a callback has changed, so a fit refuses it.
    let guard: Rc<Guard> = Rc::new(move || {
        watched
            .0
            .captured
            .borrow()
            .changed()
            .map_or(Ok(()), |name| Err(stale(name, "the step")))
    });
    let step = |batch: &Batch| {
        site.engine().guard(&guard)?;
        let (arguments, parameters) = datasets::arguments_for(batch);
        logged(site, &jit.invoke(site, parameters, arguments)?)
    };
    action(Step::new(
        &jit.0.plans,
        Rc::clone(&jit.0.stopping),
        &|batch| site.run.relay.send(step(batch)),
    ))
}

/// What a step gave, with the loss first.
fn logged(site: Site, result: &Dynamic) -> Result<Vec<(String, Logged)>> {
    let entries = match result.as_map_ref() {
        Ok(entries) => entries.clone(),
        Err(_) if result.is_unit() => Map::new(),
        Err(_) if result.is::<Tensor>() => map([("loss", result.clone())]),
        Err(_) => {
            return Err(Fault::argument(format!(
                "a step must give a map of numbers, not {}",
                describe(result)
            ))
            .help("end it with #{ loss: result.value }"));
        }
    };
    let mut logged = Vec::new();
    for (name, value) in &entries {
        let entry = match value.read_lock::<PendingResult>() {
            Some(pending) => Logged::Metric(pending.state.clone()),
            None => Logged::Mean(site.convert(value, format_args!("the step's {name}"))?),
        };
        logged.push((name.to_string(), entry));
    }
    logged.sort_by_key(|(name, _)| name != "loss");
    Ok(logged)
}
