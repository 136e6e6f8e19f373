//! What a Keras model was compiled with, and its optimizer's state.

use nnscript_core::nn::Model;
use nnscript_core::train::{Metric, Objective, Optimizer};
use nnscript_core::{Result, Variable};
use serde_json::Value as Json;

use super::weights::Place;
use super::{Contents, class_of, graph, invalid, items, layouts, options};

/// Gives a warning if the model can predict, but will not go on training as it would in Keras.
pub(super) fn restore(model: &Model, contents: &Contents) -> Result<Option<String>> {
    let config = &contents.config;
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
    let is_restored = restore_state(model, optimizer, contents)?;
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
fn restore_state(model: &Model, optimizer: &Json, contents: &Contents) -> Result<bool> {
    let file = &contents.weights;
    let mut paths = layouts::numbered(file, "/optimizer")?;
    paths.extend(layouts::listed(file, "/optimizer_weights")?);
    if optimizer["config"]["learning_rate"].is_number()
        && !contents.version.is_keras_2()
        && paths.len() > 1
    {
        paths.remove(1);
    }
    let mut variables = vec![model.optimizer()?.steps().clone()];
    // Otherwise it has no slots, or has yet to take a step.
    if paths.len() > 1 {
        variables.extend(slots_in_order(model, optimizer)?);
        // Last comes the product of its momenta, which ours works out from the step count.
        if class_of(optimizer) == "Nadam" {
            paths.pop();
        }
    }
    if paths.len() != variables.len() {
        return Ok(paths.is_empty());
    }
    let place = |(path, variable)| Place { path, variable };
    let places = Vec::from_iter(paths.into_iter().zip(variables).map(place));
    if places.iter().any(|place| file.check(place).is_err()) {
        return Ok(false);
    }
    file.fill(&places).map(|()| true)
}

/// The optimizer's slots as Keras stores them: in runs, each with some slots of every weight in turn.
fn slots_in_order(model: &Model, optimizer: &Json) -> Result<Vec<Variable>> {
    let state = model.optimizer()?;
    let config = &optimizer["config"];
    // Ours has these after the rule's own, and Keras before.
    let shared = usize::from(config["use_ema"] == true)
        + usize::from(config["gradient_accumulation_steps"].is_u64());
    let weights = model.trainable_weights();
    let slots = Vec::from_iter(weights.iter().map(|weight| state.slots_of(weight)));
    let own = slots.first().map_or(0, |slots| slots.len() - shared);

    let runs: &[&[usize]] = match class_of(optimizer) {
        "RMSprop" => &[&[0], &[2], &[1]],
        _ if optimizer["stores_slot_by_slot"] == true => &[&[0], &[1], &[2]],
        _ => &[&[0, 1], &[2]],
    };
    let mut ordered = Vec::new();
    for index in own..own + shared {
        ordered.extend(slots.iter().map(|slots| slots[index].clone()));
    }
    for run in runs {
        for slots in &slots {
            ordered.extend(
                run.iter()
                    .filter_map(|&index| slots[..own].get(index).cloned()),
            );
        }
    }
    Ok(ordered)
}
