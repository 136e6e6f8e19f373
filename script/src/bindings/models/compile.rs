//! `compile`: a loss, a weight and metrics for each of a model's outputs, which may be the script's
//! own.

use std::collections::BTreeSet;

use nnscript_core::Tensor;
use nnscript_core::nn::Model;
use nnscript_core::train::{Loss, Metric, Objective, Optimizer};
use nnscript_io::names;
use rhai::{Dynamic, FnPtr};

use super::building::model;
use crate::bindings::calls::call::{Call, Site};
use crate::bindings::calls::classes::setting;
use crate::bindings::calls::convert::OneOrMore;
use crate::bindings::custom::RecordedClosure;
use crate::fault::{Fault, Result};

pub(crate) fn compile(call: &Call) -> Result<()> {
    let model = model(call)?;
    let outputs = model.outputs().len().max(1);
    let for_each = |name: &str, one_serves_all: bool| match call.get::<Dynamic>(name)? {
        given if given.is_unit() || (one_serves_all && !given.is_array() && !given.is_map()) => {
            Ok(vec![given; outputs])
        }
        given => by_output(&model, name, &given),
    };
    let metrics = |name: &str| {
        let given: Dynamic = call.get(name)?;
        let is_flat = outputs == 1 && (!given.is_map() || is_named_function(&given));
        let lists = if is_flat {
            vec![given]
        } else {
            for_each(name, false)?
        };
        lists
            .iter()
            .map(|list| metrics(call, name, list))
            .collect::<Result<Vec<_>>>()
    };
    let losses = for_each("loss", true)?;
    let weights = for_each("loss_weights", outputs == 1)?;
    let plain = metrics("metrics")?;
    let weighted = metrics("weighted_metrics")?;

    let mut objectives = Vec::new();
    for (output, (metrics, weighted_metrics)) in plain.into_iter().zip(weighted).enumerate() {
        let mut objective = Objective::new(loss(call, &losses[output])?);
        objective.weight = call
            .site
            .convert::<Option<f64>>(&weights[output], "each of loss_weights")?
            .unwrap_or(1.0);
        objective.metrics = metrics;
        objective.weighted_metrics = weighted_metrics;
        objectives.push(objective);
    }
    let precision = setting(call, "precision", &call.get("precision")?)?;
    model.compile_outputs(
        setting::<Optimizer>(call, "optimizer", &call.get("optimizer")?)?,
        &objectives,
    )?;
    Ok(model.set_precision(precision)?)
}

/// An item for each output, from an array or from a map by the outputs' names. What a map leaves
/// out is `()`.
pub(crate) fn by_output(model: &Model, what: &str, given: &Dynamic) -> Result<Vec<Dynamic>> {
    let names = model.output_names();
    if let Ok(map) = given.as_map_ref() {
        let known: BTreeSet<&str> = names.iter().map(String::as_str).collect();
        if let Some(stray) = map.keys().find(|key| !known.contains(key.as_str())) {
            return Err(Fault::argument(format!(
                "{what} has an entry for {stray:?}, but the model has no such output"
            ))
            .help(names::suggest(stray, names.iter().map(String::as_str))));
        }
        return Ok(names
            .iter()
            .map(|name| map.get(name.as_str()).cloned().unwrap_or_default())
            .collect());
    }
    match given.as_array_ref() {
        Ok(items) if items.len() == names.len().max(1) => Ok(items.clone()),
        _ => Err(Fault::argument(format!(
            "{what} must have an entry for each of the model's outputs, {names:?}"
        ))
        .help("give an array in that order, or a map by those names")),
    }
}

fn loss(call: &Call, given: &Dynamic) -> Result<Option<Loss>> {
    match given.read_lock::<FnPtr>() {
        Some(closure) => Ok(Some(Loss::custom(of_targets_and_outputs(
            call.site,
            closure.clone(),
        )))),
        None => setting(call, "loss", given),
    }
}

fn is_named_function(given: &Dynamic) -> bool {
    given
        .as_map_ref()
        .is_ok_and(|map| map.contains_key("function"))
}

fn metrics(call: &Call, what: &str, list: &Dynamic) -> Result<Vec<Metric>> {
    let list = call
        .site
        .convert::<Option<OneOrMore<Dynamic>>>(list, what)?;
    list.iter()
        .flat_map(|list| &list.0)
        .map(|given| metric(call, what, given))
        .collect()
}

pub(super) fn metric(call: &Call, what: &str, given: &Dynamic) -> Result<Metric> {
    let (name, closure): (String, FnPtr) = match (given.read_lock::<FnPtr>(), given.as_map_ref()) {
        (Some(closure), _) if closure.is_anonymous() => ("custom".to_owned(), closure.clone()),
        (Some(function), _) => (function.fn_name().to_owned(), function.clone()),
        (_, Ok(map)) if map.keys().eq(["function", "name"]) => (
            call.site.convert(&map["name"], "a metric's name")?,
            call.site.convert(&map["function"], "its function")?,
        ),
        (_, Ok(_)) => {
            return Err(Fault::argument(
                "a map among the metrics must be #{ name, function }",
            ));
        }
        _ => return setting(call, what, given),
    };
    Ok(Metric::custom(
        &name,
        of_targets_and_outputs(call.site, closure),
    ))
}

/// The engine calls this to record its operations, and then drops it.
fn of_targets_and_outputs(
    site: Site,
    closure: FnPtr,
) -> impl Fn(&Tensor, &Tensor) -> nnscript_core::Result<Tensor> + use<> {
    let closure = RecordedClosure::new(site, closure, "a loss or a metric");
    move |targets, outputs| {
        closure.record(|site, closure| {
            let arguments = [targets, outputs].map(|tensor| Dynamic::from(tensor.clone()));
            site.convert(
                &site.invoke(closure, "|y_true, y_pred|", arguments)?,
                "what a loss or a metric gives",
            )
        })
    }
}
