//! `compile`, `fit`, `evaluate` and `predict`, and the data that they take.

use std::fmt;

use nnscript_core::Tensor;
use nnscript_core::train::{Batching, Data, Fit, Metric, Optimizer};
use rhai::{Dynamic, FnPtr, Instant, Map};

use super::call::{Call, KeptSite, Site};
use super::callbacks::{self, Callback, Reporter};
use super::classes::{read_setting, setting};
use super::convert::{OneOrMore, array, map};
use super::models::{model, only};
use super::registry::{Function, function};
use super::types::describe;
use crate::Progress;
use crate::fault::{Fault, Result};

/// What `dataset` and `generator` give.
#[derive(Clone)]
pub(super) enum Batches {
    Rows(Data),
    /// It is bound to the script anew by each call that uses it.
    Generator {
        closure: FnPtr,
        steps: Option<usize>,
    },
}

impl fmt::Display for Batches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rows(data) => write!(f, "{data:?}"),
            Self::Generator { .. } => f.write_str("a generator"),
        }
    }
}

pub(super) fn functions() -> Vec<Function> {
    vec![
        function(
            "model.compile(optimizer, loss, #{ metrics })",
            "Each is a class or its name, and `metrics` an array. The optimizer's state starts afresh.",
            compile,
        ),
        function(
            "model.fit(x, y = (), #{ batch_size, epochs: 1, verbose: 1, callbacks, validation_split: 0, validation_data, \
             shuffle, initial_epoch: 0, steps_per_epoch, validation_steps, validation_batch_size })",
            "Trains on tensors (by default shuffled, in batches of 32), a dataset or a generator. Gives a map from each name to an array with a number for each epoch.",
            fit,
        ),
        function(
            "model.evaluate(x, y = (), #{ batch_size, verbose: 0, steps })",
            "A map of the loss and the metrics.",
            evaluate,
        ),
        function(
            "model.predict(x, #{ batch_size, verbose: 0, steps })",
            "The outputs, worked out a batch at a time.",
            predict,
        ),
        function("model.optimizer", "Its optimizer's state, once it is compiled.", |call| {
            Ok(model(call)?.optimizer()?)
        }),
        function(
            "model.stop_training",
            "A callback sets it to true, to end the fit after this batch.",
            |_| {
                Err::<(), _>(
                    Fault::argument("stop_training can only be set").help("write model.stop_training = true"),
                )
            },
        )
        .settable(|call, stop| match call.site.convert(stop, "stop_training")? {
            true => Ok(model(call)?.stop_training()?),
            false => Ok(()),
        }),
        function(
            "dataset(x, y, #{ batch_size: 32, shuffle: false })",
            "Rows of two tensors in batches. Nothing is copied.",
            |call| {
                Ok(Batches::Rows(Data::dataset(
                    &only(call, "x")?,
                    &only(call, "y")?,
                    call.get("batch_size")?,
                    call.get("shuffle")?,
                )?))
            },
        ),
        function(
            "generator(batch, #{ steps })",
            "Batches from `|step| [x, y]`, of which `steps` make an epoch.",
            |call| Ok(Batches::Generator { closure: call.get("batch")?, steps: call.get("steps")? }),
        ),
    ]
}

fn compile(call: &Call) -> Result<()> {
    let listed = call.get::<Dynamic>("metrics")?;
    let listed = if listed.is_unit() { Vec::new() } else { call.get::<OneOrMore<Dynamic>>("metrics")?.0 };
    let metrics =
        listed.iter().map(|metric| read_setting(metric, call, "metrics")).collect::<Result<Vec<Metric>>>()?;
    Ok(model(call)?.compile(setting::<Optimizer>(call, "optimizer")?, setting(call, "loss")?, metrics)?)
}

fn fit(call: &Call) -> Result<Map> {
    let callbacks =
        call.get::<Option<OneOrMore<Callback>>>("callbacks")?.map(|all| all.0).unwrap_or_default();
    let mut options = Fit::epochs(call.get("epochs")?)
        .initial_epoch(call.get("initial_epoch")?)
        .validation_split(call.get("validation_split")?)
        .validation_batching(batching(call, "validation_batch_size", "validation_steps")?);
    if let Some(batch_size) = call.get("batch_size")? {
        options = options.batch_size(batch_size);
    }
    if let Some(steps) = call.get("steps_per_epoch")? {
        options = options.steps_per_epoch(steps);
    }
    if let Some(shuffle) = call.get("shuffle")? {
        options = options.shuffle(shuffle);
    }
    if let Some(data) = validation_data(call)? {
        options = options.validation_data(data);
    }
    for callback in &callbacks {
        options = callback.attach(options, call.site);
    }
    if let level @ 1.. = verbosity(call)? {
        options = options.callback(Reporter::new(&*call.site.run.host, level == 1));
    }
    let history = model(call)?.fit_data(&labelled_data(call)?, options)?;
    Ok(map(history.iter().map(|(name, values)| (name, array(values.iter().copied()).into()))))
}

fn evaluate(call: &Call) -> Result<Map> {
    let (verbosity, started) = (verbosity(call)?, Instant::now());
    let (data, batching) = (labelled_data(call)?, batching(call, "batch_size", "steps")?);
    let logs = model(call)?.evaluate_data(&data, batching)?;
    if verbosity > 0 {
        call.site.run.host.progress(Progress::Done {
            call: "evaluate",
            elapsed: started.elapsed(),
            logs: &logs,
        });
    }
    Ok(callbacks::logs_map(&logs))
}

fn predict(call: &Call) -> Result<Tensor> {
    let (verbosity, started) = (verbosity(call)?, Instant::now());
    let data = match batches(&call.get("x")?, call.site)? {
        Some(data) => data,
        None => only(call, "x").and_then(|x| Ok(Data::new(&x, &x)?))?,
    };
    let outputs = model(call)?.predict_data(&data, batching(call, "batch_size", "steps")?)?;
    if verbosity > 0 {
        let logs = &Default::default();
        call.site.run.host.progress(Progress::Done { call: "predict", elapsed: started.elapsed(), logs });
    }
    Ok(outputs)
}

/// As in Keras: 0 is silent, 1 has a bar, and 2 has only a line an epoch.
fn verbosity(call: &Call) -> Result<i64> {
    let verbose: Dynamic = call.get("verbose")?;
    match (verbose.as_int(), verbose.as_bool()) {
        (Ok(level @ 0..=2), _) => Ok(level),
        (_, Ok(flag)) => Ok(flag.into()),
        _ if verbose.is_string() && verbose.to_string() == "auto" => Ok(1),
        _ => Err(call.misuse(format!("verbose must be 0, 1 or 2, not {}", describe(&verbose)))),
    }
}

fn batching(call: &Call, batch_size: &str, steps: &str) -> Result<Batching> {
    let mut batching = Batching::default();
    (batching.batch_size, batching.steps) = (call.get(batch_size)?, call.get(steps)?);
    Ok(batching)
}

/// The call's `x` and `y`.
fn labelled_data(call: &Call) -> Result<Data> {
    match (batches(&call.get("x")?, call.site)?, call.get::<Dynamic>("y")?.is_unit()) {
        (Some(data), true) => Ok(data),
        (Some(_), false) => {
            Err(call.misuse("a dataset or a generator has its own targets, so y must be left out"))
        }
        (None, true) => {
            Err(call.misuse(format!("{} needs y, unless x is a dataset or a generator", call.name())))
        }
        (None, false) => Ok(Data::new(&only(call, "x")?, &only(call, "y")?)?),
    }
}

fn validation_data(call: &Call) -> Result<Option<Data>> {
    let Some(given) = call.get::<Option<Dynamic>>("validation_data")? else { return Ok(None) };
    if let Some(data) = batches(&given, call.site)? {
        return Ok(Some(data));
    }
    let (x, y) = pair(&given, call.site, "validation_data must be a dataset, a generator or")?;
    Ok(Some(Data::new(&x, &y).map_err(|error| error.within("validation_data"))?))
}

/// The engine's form of `value`, if that is a dataset or a generator.
fn batches(value: &Dynamic, site: Site) -> Result<Option<Data>> {
    match value.read_lock::<Batches>().map(|batches| batches.clone()) {
        None => Ok(None),
        Some(Batches::Rows(data)) => Ok(Some(data)),
        Some(Batches::Generator { closure, steps }) => {
            let site = KeptSite::new(site);
            let batch = move |step: usize, site: Site| {
                pair(
                    &site.invoke(&closure, "|step|", [super::convert::size(step)])?,
                    site,
                    "a generator must give",
                )
            };
            Ok(Some(Data::generator(steps, move |step| site.enter(|site| batch(step, site)))?))
        }
    }
}

/// Reads `[x, y]`, or fails with a message that starts with `demand`.
fn pair(value: &Dynamic, site: Site, demand: &str) -> Result<(Tensor, Tensor)> {
    match value.as_array_ref().as_deref().map(Vec::as_slice) {
        Ok([x, y]) => Ok((site.convert(x, "x")?, site.convert(y, "y")?)),
        _ => Err(Fault::argument(format!("{demand} [x, y], not {}", describe(value)))),
    }
}
