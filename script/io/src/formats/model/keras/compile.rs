//! What a Keras model was compiled with, and its optimizer's state.

use nnscript_core::nn::Model;
use nnscript_core::train::{Metric, Objective, Optimizer};
use nnscript_core::{Result, Variable};
use serde_json::Value as Json;

use super::weights::Weights;
use super::{class_of, graph, invalid, items, options};

/// Gives a warning if the model can predict, but will not go on training as it would in Keras.
pub(super) fn restore(
    model: &Model,
    config: &Json,
    weights: &mut Weights,
) -> Result<Option<String>> {
    let optimizer = &config["compile_config"]["optimizer"];
    if optimizer.is_null() {
        return Ok(None);
    }
    if let Err(error) = compile(model, config) {
        let why = error.message();
        return Ok(Some(format!(
            "the model is left uncompiled: {why}\nhelp: compile it yourself, and load it with \
             compile: false"
        )));
    }
    let is_restored = restore_state(model, optimizer, weights)?;
    Ok((!is_restored).then(|| {
        "the optimizer's stored state does not suit the model, so it starts afresh".into()
    }))
}

fn compile(model: &Model, config: &Json) -> Result<()> {
    let names = model.output_names();
    let keys = graph::ends(&config["config"]["output_layers"]);
    let count = names.len().max(1);
    // An entry for each output, from a list, from a dictionary, or from one for all.
    let by_output = |option: &str, is_list: bool| -> Result<Vec<&Json>> {
        let given = &config["compile_config"][option];
        let is_nested = |item: &Json| items(item).is_some();
        match (
            items(given),
            given.as_object().filter(|_| class_of(given).is_empty()),
        ) {
            (Some(items), _) if is_list && count == 1 && !items.iter().any(is_nested) => {
                Ok(vec![given])
            }
            (Some(items), _) if items.len() == count => Ok(items.iter().collect()),
            (Some([]), _) => Ok(vec![&Json::Null; count]),
            (Some(_), _) => Err(invalid(format!(
                "{option} does not have an entry for each output"
            ))),
            (_, Some(entries)) => {
                let entry = |(index, name): (usize, &String)| {
                    keys.get(index)
                        .and_then(|(key, _)| entries.get((*key)?))
                        .or(entries.get(name))
                };
                let found: Vec<_> = names.iter().enumerate().map(entry).collect();
                if found.iter().flatten().count() == entries.len() {
                    Ok(found
                        .into_iter()
                        .map(|entry| entry.unwrap_or(&Json::Null))
                        .collect())
                } else {
                    Err(invalid(format!(
                        "{option} has an entry that is for no output"
                    )))
                }
            }
            _ => Ok(vec![given; count]),
        }
    };
    let metrics = |list: &Json| -> Result<Vec<Metric>> {
        let list = items(list)
            .unwrap_or(std::slice::from_ref(list))
            .iter()
            .filter(|metric| !metric.is_null());
        list.map(|metric| options::setting(&["metric", "loss"], metric))
            .collect()
    };
    let losses = by_output("loss", false)?;
    let shares = by_output("loss_weights", false)?;
    let plain = by_output("metrics", true)?;
    let weighted = by_output("weighted_metrics", true)?;
    let mut objectives = Vec::new();
    for output in 0..count {
        let mut objective =
            Objective::new(options::setting::<Option<_>>(&["loss"], losses[output])?);
        objective.weight = shares[output].as_f64().unwrap_or(1.0);
        objective.metrics = metrics(plain[output])?;
        objective.weighted_metrics = metrics(weighted[output])?;
        objectives.push(objective);
    }
    let optimizer: Optimizer =
        options::setting(&["optimizer"], &config["compile_config"]["optimizer"])?;
    model.compile_outputs(optimizer, &objectives)
}

/// Keras stores the step count, the learning rate unless it follows a schedule, and then the slots.
fn restore_state(model: &Model, optimizer: &Json, weights: &mut Weights) -> Result<bool> {
    let state = model.optimizer()?;
    let paths = weights.list("/optimizer").unwrap_or_default();
    let counters = 1 + usize::from(optimizer["config"]["learning_rate"].is_number());
    let Some(stored @ [_, ..]) = paths.get(counters..) else {
        // One that has no slots, or has yet to take a step.
        return paths
            .first()
            .map_or(Ok(()), |path| weights.read(path, state.steps()))
            .map(|()| true);
    };
    let slots: Vec<Vec<Variable>> = model
        .trainable_weights()
        .iter()
        .map(|weight| state.slots_of(weight))
        .collect();
    // Each run holds some of a weight's slots, for every weight in turn.
    let runs: &[&[usize]] = match class_of(optimizer) {
        "Adam" | "AdamW" => &[&[0, 1], &[2]],
        _ => &[&[0], &[2], &[1]],
    };
    let ordered: Vec<&Variable> = runs
        .iter()
        .flat_map(|run| {
            slots
                .iter()
                .flat_map(|own| run.iter().filter_map(|&slot| own.get(slot)))
        })
        .collect();
    let fit = stored
        .iter()
        .zip(&ordered)
        .map(|(path, slot)| weights.fits(path, slot))
        .collect::<Result<Vec<_>>>()?;
    if stored.len() != ordered.len() || fit.contains(&false) {
        return Ok(false);
    }
    weights.read(&paths[0], state.steps())?;
    stored
        .iter()
        .zip(ordered)
        .try_for_each(|(path, slot)| weights.read(path, slot))
        .map(|()| true)
}
