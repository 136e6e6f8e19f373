//! `fit`, `evaluate` and `predict`.

use nnscript_core::OPEN;
use nnscript_core::nn::Model;
use nnscript_core::train::{Batching, Data, Fit, Footprint, History, Logs};
use rhai::{Dynamic, Instant, Map};

use super::building::model;
use super::compile;
use crate::Progress;
use crate::bindings::callbacks::{self, Callback, FitBackup, Reporter};
use crate::bindings::calls::call::Call;
use crate::bindings::calls::convert::{OneOrMore, array, map, one_or_array, size};
use crate::bindings::calls::registry::{Function, function};
use crate::bindings::calls::types::describe;
use crate::bindings::data::datasets;
use crate::fault::{Fault, Result};

pub(crate) const FIT_OPTIONS: &str = "#{ batch_size, epochs: 1, verbose: 1, callbacks, validation_split: 0, \
    validation_data, shuffle, class_weight, sample_weight, initial_epoch: 0, steps_per_epoch, \
    validation_steps, validation_batch_size, validation_freq }";

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "model.compile(optimizer = \"rmsprop\", loss = (), #{ loss_weights, metrics, \
             weighted_metrics, precision: \"float32\" })",
            "Each is a class or its name; a loss or a metric may also be `|y_true, y_pred| ..`. \
             For several outputs, give arrays, or maps by name. The optimizer's state starts \
             afresh. `precision` may be `\"mixed_bfloat16\"`.",
            compile::compile,
        ),
        function(
            format!("model.fit(x, y = (), {FIT_OPTIONS})"),
            "Trains on tensors (by default shuffled, in batches of 32), a dataset or a generator. \
             For named inputs, `x` is a map or a `Table`. Gives a map from each name to an array \
             with a number for each epoch.",
            fit,
        ),
        function(
            format!("model.plan(x = (), y = (), {FIT_OPTIONS})"),
            "What that `fit` would hold at its peak, in bytes: `#{ weights, optimizer, workspace, \
             total }`. It allocates nothing. With no data, it plans one step of `batch_size`.",
            plan,
        ),
        function(
            "model.train_on_batch(x, y = (), sample_weight = (), class_weight = ())",
            "Takes one step. Gives a map of the loss and the metrics from before it.",
            |call| {
                let model = model(call)?;
                let logs = model.train_on_batch(
                    datasets::batch_of_call(call, Some(&model))?,
                    &class_weights(call)?,
                )?;
                Ok(callbacks::logs_map(&logs))
            },
        ),
        function(
            "model.evaluate(x, y = (), #{ batch_size, verbose: 0, sample_weight, steps })",
            "A map of the loss and the metrics.",
            evaluate,
        ),
        function(
            "model.predict(x, #{ batch_size, verbose: 0, steps })",
            "The output, or an array of them, worked out a batch at a time.",
            predict,
        ),
        super::plot::plot(),
        function(
            "model.optimizer",
            "Its optimizer's state, once it is compiled.",
            |call| Ok(model(call)?.optimizer()?),
        ),
        function(
            "model.stop_training",
            "A callback sets it to true, to end the fit after this batch.",
            |_| read_stop_training(),
        )
        .settable(|call, stop| {
            if call.site.convert(stop, "stop_training")? {
                Ok(model(call)?.stop_training()?)
            } else {
                Ok(())
            }
        }),
    ]
}

pub(crate) fn read_stop_training() -> Result<()> {
    Err(Fault::argument("stop_training can only be set").help("write model.stop_training = true"))
}

fn fit(call: &Call) -> Result<Map> {
    let model = model(call)?;
    fit_with(call, Some(&model), |data, options| {
        model.fit_data(data, options)
    })
}

/// Calls `fit` with the call's data and options. A user's step has no `model`.
pub(crate) fn fit_with(
    call: &Call,
    model: Option<&Model>,
    fit: impl FnOnce(&Data, Fit) -> nnscript_core::Result<History>,
) -> Result<Map> {
    let callbacks = callbacks_of(call)?;
    let verbosity = verbosity(call)?;
    let mut backups = callbacks.iter().filter_map(|it| {
        if let Callback::Backup(it) = it {
            Some(it)
        } else {
            None
        }
    });
    let backup = backups
        .next()
        .map(|backup| backup.start(call.site.run, verbosity > 0));
    if backups.next().is_some() {
        return Err(
            Fault::argument("fit was given two BackupAndRestore callbacks").help("keep one"),
        );
    }
    let mut options = fit_options(call, model, &callbacks, backup.as_ref())?;
    options = options.callback(Reporter::new(call.site.run, verbosity));
    let data = datasets::labelled(call, model)?;
    let history = match &backup {
        Some(backup) => backup.fit(|| fit(&data, options))?,
        None => fit(&data, options)?,
    };
    Ok(map(history.iter().map(|(name, values)| {
        (name, array(values.iter().copied()).into())
    })))
}

fn callbacks_of(call: &Call) -> Result<Vec<Callback>> {
    Ok(call
        .get::<Option<OneOrMore<Callback>>>("callbacks")?
        .map(|all| all.0)
        .unwrap_or_default())
}

fn fit_options<'a>(
    call: &Call<'a>,
    model: Option<&Model>,
    callbacks: &'a [Callback],
    backup: Option<&'a FitBackup>,
) -> Result<Fit<'a>> {
    let mut options = Fit::epochs(call.get("epochs")?)
        .initial_epoch(call.get("initial_epoch")?)
        .class_weight(class_weights(call)?)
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
    match call.get::<Dynamic>("validation_freq")? {
        given if given.is_array() => {
            options = options.validation_epochs(call.get::<Vec<usize>>("validation_freq")?)
        }
        given if given.is_unit() || given.as_int() == Ok(1) => {}
        _ => options = options.validation_freq(call.get("validation_freq")?),
    }
    if let Some(data) = datasets::for_validation(call, model)? {
        options = options.validation_data(data);
    }
    if let Some(backup) = backup {
        options = backup.attach(options);
    }
    for callback in callbacks {
        options = callback.attach(options, call.site, backup);
    }
    Ok(options)
}

fn plan(call: &Call) -> Result<Map> {
    let model = model(call)?;
    if !call.get::<Dynamic>("x")?.is_unit() {
        return plan_with(call, Some(&model), |data, options| {
            model.plan(data, options)
        });
    }
    if let Some(option) = call.named.keys().find(|&option| option != "batch_size") {
        return Err(call.misuse(format!(
            "with no data, plan takes only batch_size, not {option}"
        )));
    }
    let declared = model
        .inputs()
        .first()
        .map(|input| input.shape()[0])
        .filter(|&size| size != OPEN);
    let batch_size = call.get::<Option<usize>>("batch_size")?.or(declared);
    Ok(footprint_map(model.plan_step(batch_size.unwrap_or(32))?))
}

/// As [`fit_with`], for planning that fit.
pub(crate) fn plan_with(
    call: &Call,
    model: Option<&Model>,
    plan: impl FnOnce(&Data, Fit) -> nnscript_core::Result<Footprint>,
) -> Result<Map> {
    let callbacks = callbacks_of(call)?;
    let data = datasets::labelled(call, model)?;
    Ok(footprint_map(plan(
        &data,
        fit_options(call, model, &callbacks, None)?,
    )?))
}

pub(crate) fn footprint_map(footprint: Footprint) -> Map {
    let parts = [
        ("weights", footprint.weights),
        ("optimizer", footprint.optimizer),
        ("workspace", footprint.workspace),
        ("total", footprint.total),
    ];
    map(parts.map(|(name, bytes)| (name, size(bytes))))
}

fn evaluate(call: &Call) -> Result<Map> {
    let model = model(call)?;
    evaluate_with(call, Some(&model), |data, batching| {
        model.evaluate_data(data, batching)
    })
}

/// As [`fit_with`], for `evaluate`.
pub(crate) fn evaluate_with(
    call: &Call,
    model: Option<&Model>,
    evaluate: impl FnOnce(&Data, Batching) -> nnscript_core::Result<Logs>,
) -> Result<Map> {
    let report = when_done(call)?;
    let logs = evaluate(
        &datasets::labelled(call, model)?,
        batching(call, "batch_size", "steps")?,
    )?;
    report(&logs);
    Ok(callbacks::logs_map(&logs))
}

fn predict(call: &Call) -> Result<Dynamic> {
    let model = model(call)?;
    let report = when_done(call)?;
    let outputs = model.predict_data(
        &datasets::unlabelled(call, &model)?,
        batching(call, "batch_size", "steps")?,
    )?;
    report(&Logs::default());
    Ok(one_or_array(outputs))
}

/// Starts the clock, and gives what tells the host of the end if the call is verbose.
fn when_done(call: &Call) -> Result<impl Fn(&Logs)> {
    let is_verbose = verbosity(call)? > 0;
    let started = Instant::now();
    Ok(move |logs: &Logs| {
        if is_verbose {
            call.site.run.host.progress(Progress::Done {
                call: call.name(),
                elapsed: started.elapsed(),
                logs,
            });
        }
    })
}

/// From a map whose keys are class ids, or from an array.
fn class_weights(call: &Call) -> Result<Vec<(usize, f64)>> {
    if let Ok(weights) = call.get::<Vec<f64>>("class_weight") {
        return Ok(weights.into_iter().enumerate().collect());
    }
    let entry = |(class, weight): (_, Dynamic)| match str::parse(&String::from(class)) {
        Ok(class) => Ok((class, call.site.convert(&weight, "each class's weight")?)),
        Err(_) => Err(Fault::argument("class_weight's keys must be class ids")
            .help("write #{ \"0\": 1, \"1\": 5 }")),
    };
    call.get::<Option<Map>>("class_weight")?
        .unwrap_or_default()
        .into_iter()
        .map(entry)
        .collect()
}

/// As in Keras: 0 is silent, 1 has a bar, and 2 has only a line an epoch. In a trial, the default
/// is 0.
pub(crate) fn verbosity(call: &Call) -> Result<i64> {
    if call.site.run.trial.borrow().is_some()
        && matches!(call.name(), "fit" | "search")
        && !call.named.contains_key("verbose")
    {
        return Ok(0);
    }
    let verbose: Dynamic = call.get("verbose")?;
    match (verbose.as_int(), verbose.as_bool()) {
        (Ok(level @ 0..=2), _) => Ok(level),
        (_, Ok(flag)) => Ok(flag.into()),
        _ if verbose.is_string() && verbose.to_string() == "auto" => Ok(1),
        _ => Err(call.misuse(format!(
            "verbose must be 0, 1 or 2, not {}",
            describe(&verbose)
        ))),
    }
}

fn batching(call: &Call, batch_size: &str, steps: &str) -> Result<Batching> {
    let mut batching = Batching::default();
    batching.batch_size = call.get(batch_size)?;
    batching.steps = call.get(steps)?;
    Ok(batching)
}
