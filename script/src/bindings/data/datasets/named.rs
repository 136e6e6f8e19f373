//! Inputs that are given by name, in a map or as a table's columns.

use nnscript_core::nn::Model;
use nnscript_core::train::Batch;
use nnscript_io::table::{Cells, Table};
use nnscript_nn::binding::input_names;
use rhai::Dynamic;

use crate::bindings::calls::call::{Call, Site};
use crate::bindings::calls::convert::{Tensors, map, one_or_array};
use crate::fault::Result;

/// The call's `x`, as a batch with no targets.
pub(crate) fn inputs_of_call(call: &Call, model: Option<&Model>) -> Result<Batch> {
    match named_inputs(call.site, model, &call.get("x")?)? {
        Some(batch) => Ok(batch),
        None => Ok(Batch::new(&call.get::<Tensors>("x")?.0, &[])),
    }
}

/// The entries of a map or a table: those that `model` takes, in its order, or else all of numbers.
pub(super) fn named_inputs(
    site: Site,
    model: Option<&Model>,
    x: &Dynamic,
) -> Result<Option<Batch>> {
    let mut batch = Batch::default();
    if let Some(table) = x.read_lock::<Table>() {
        batch.input_names = match model {
            Some(model) => input_names(model).map_err(|error| {
                error.with_help("give each Input the name of a column, or pass table.to_tensor()")
            })?,
            None => columns_of_numbers(&table)?,
        };
        for name in &batch.input_names {
            let column = table.sound_column(name)?.0;
            batch
                .inputs
                .push(table.vector(site.engine(), column, |warning| site.run.warn(warning))?);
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
                batch
                    .inputs
                    .push(site.convert(value, format_args!("the input {name}"))?);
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

fn columns_of_numbers(table: &Table) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for column in table.columns.iter() {
        if let Cells::Numbers(_) = *column.cells()? {
            names.push(column.name.to_string());
        }
    }
    Ok(names)
}

/// A batch's inputs as a script gave them.
pub(crate) fn inputs_value(batch: &Batch) -> Dynamic {
    if batch.input_names.is_empty() {
        return one_or_array(batch.inputs.clone());
    }
    map(batch
        .input_names
        .iter()
        .zip(batch.inputs.iter().cloned().map(Dynamic::from)))
    .into()
}
