//! A model's inputs: in order, or by name in a map or as a table's columns.

use nnscript_core::nn::Model;
use nnscript_core::train::Batch;
use nnscript_core::{DType, Tensor};
use nnscript_io::table::{Cells, Table};
use nnscript_nn::binding::input_names;
use rhai::Dynamic;

use crate::bindings::calls::call::{Call, Site};
use crate::bindings::calls::convert::{Tensors, is_tensor, map, one_or_array};
use crate::bindings::calls::strings::{Samples, has_strings, tensor_value};
use crate::fault::Result;

/// The call's `x`, as a batch with no targets.
pub(crate) fn inputs_of_call(call: &Call, model: Option<&Model>) -> Result<Batch> {
    let x = call.get("x")?;
    // A dataset does not know its model yet, so it keeps the columns of text too.
    match named_inputs(call.site, model, &x, call.name() == "dataset")? {
        Some(batch) => Ok(batch),
        None if has_any_strings(&x) => Ok(Batch::new(&listed(call.site, model, &x, "x")?, &[])),
        None => Ok(Batch::new(&call.get::<Tensors>("x")?.0, &[])),
    }
}

fn has_any_strings(value: &Dynamic) -> bool {
    let is_list = |items: &[Dynamic]| items.iter().any(is_tensor) && items.iter().any(has_strings);
    has_strings(value) || value.as_array_ref().is_ok_and(|items| is_list(&items))
}

/// One input of numbers or strings, or an array of several. Errors call it `name`.
pub(crate) fn listed(
    site: Site,
    model: Option<&Model>,
    value: &Dynamic,
    name: &str,
) -> Result<Vec<Tensor>> {
    if !has_any_strings(value) {
        return Ok(site.convert::<Tensors>(value, name)?.0);
    }
    // Arrays of strings in an array are the rows of one input, unless the model has that many.
    let inputs = model.map_or(1, |model| model.inputs().len());
    let is_list =
        |items: &[Dynamic]| items.iter().any(is_tensor) || (inputs > 1 && items.len() == inputs);
    match value.as_array_ref() {
        Ok(items) if is_list(&items) => items
            .iter()
            .map(|item| Ok(site.convert::<Samples>(item, name)?.0))
            .collect(),
        _ => Ok(vec![site.convert::<Samples>(value, name)?.0]),
    }
}

/// The entries of a map or a table: those that `model` takes, in its order, or else all. With
/// no model, a table's text is left out unless it `keeps_text`.
pub(super) fn named_inputs(
    site: Site,
    model: Option<&Model>,
    x: &Dynamic,
    keeps_text: bool,
) -> Result<Option<Batch>> {
    let mut batch = Batch::default();
    if let Some(table) = x.read_lock::<Table>() {
        batch.input_names = match model {
            Some(model) => input_names(model).map_err(|error| {
                error.with_help("give each Input the name of a column, or pass table.to_tensor()")
            })?,
            None => usable_columns(&table, keeps_text)?,
        };
        let inputs = model.map(Model::inputs).unwrap_or_default();
        for (index, name) in batch.input_names.iter().enumerate() {
            let cells = table.column(name)?.cells()?;
            // A few rows of a column of codes may look like numbers, so the model decides.
            let is_text = match inputs.get(index) {
                Some(input) => input.dtype() == DType::String,
                None => matches!(*cells, Cells::Text(_)),
            };
            batch.inputs.push(if is_text {
                let texts = (0..cells.len()).map(|row| cells.text(row).unwrap_or_default());
                site.engine().strings([cells.len()], texts)?
            } else {
                table.input(site.engine(), table.sound_column(name)?.0, |warning| {
                    site.run.warn(warning)
                })?
            });
        }
    } else if let Ok(entries) = x.as_map_ref() {
        let wanted = model.map(input_names).transpose()?;
        let has_all = |wanted: &Vec<String>| {
            wanted
                .iter()
                .all(|name| entries.contains_key(name.as_str()))
        };
        let wanted = wanted.filter(has_all);
        for (name, value) in entries.iter() {
            if wanted
                .as_ref()
                .is_none_or(|wanted| wanted.iter().any(|it| it == name.as_str()))
            {
                batch.inputs.push(
                    site.convert::<Samples>(value, format_args!("the input {name}"))?
                        .0,
                );
                batch.input_names.push(name.to_string());
            }
        }
    } else {
        return Ok(None);
    }
    Ok(Some(match model {
        Some(model) => batch.ordered_for(model)?,
        None => batch,
    }))
}

fn usable_columns(table: &Table, keeps_text: bool) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for column in table.columns.iter() {
        if keeps_text || matches!(*column.cells()?, Cells::Numbers(_)) {
            names.push(column.name.to_string());
        }
    }
    Ok(names)
}

/// A batch's inputs as a script gave them.
fn inputs_value(batch: &Batch) -> Dynamic {
    if batch.input_names.is_empty() {
        return one_or_array(batch.inputs.clone());
    }
    map(batch
        .input_names
        .iter()
        .zip(batch.inputs.iter().cloned().map(tensor_value)))
    .into()
}

/// A batch as the arguments of a closure: `x`, and then any `y` and `sample_weight`. Also gives the
/// parameters that the closure should have.
pub(crate) fn arguments_for(batch: &Batch) -> (Vec<Dynamic>, &'static str) {
    let mut arguments = vec![inputs_value(batch)];
    let rest = [&batch.targets, &batch.weights]
        .into_iter()
        .filter(|part| !part.is_empty());
    arguments.extend(rest.cloned().map(one_or_array));
    let parameters = ["|x|", "|x, y|", "|x, y, sample_weight|"][arguments.len() - 1];
    (arguments, parameters)
}
