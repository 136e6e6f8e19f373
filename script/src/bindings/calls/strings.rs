//! Strings on their way to and from a model. A script has them in arrays, and the engine in tensors.

use std::rc::Rc;

use nnscript_core::{Engine, Tensor};
use rhai::Dynamic;

use super::convert::{from_script, measure, nest};
use super::types::describe;
use crate::fault::{Fault, Result};

/// One input of a model: numbers or strings.
pub(crate) struct Samples(pub Tensor);

from_script!(Samples: "a tensor, or an array of strings", |value, engine| {
    if has_strings(value) {
        Some(Samples(string_tensor(value, engine)?))
    } else {
        Tensor::from_script(value, engine)?.map(Samples)
    }
});

/// Whether `value` is a string, or arrays whose first item that is not missing is one.
pub(crate) fn has_strings(value: &Dynamic) -> bool {
    fn within(value: &Dynamic, depth: usize) -> bool {
        match value.as_array_ref() {
            Ok(items) => {
                let first = items.iter().find(|item| !item.is_unit());
                depth > 0 && first.is_some_and(|item| within(item, depth - 1))
            }
            Err(_) => value.is_string() || value.is_char(),
        }
    }
    const MOST_AXES: usize = 6;
    within(value, MOST_AXES)
}

fn string_tensor(value: &Dynamic, engine: &Engine) -> Result<Tensor> {
    let mut sizes = Vec::new();
    measure(value, &mut sizes)?;
    let mut strings = Vec::new();
    gather(value, &sizes, &mut strings)?;
    Ok(engine.strings(sizes, strings)?)
}

/// A missing value, as a table's column has for an empty cell, is the empty string.
fn gather(value: &Dynamic, sizes: &[usize], strings: &mut Vec<Rc<str>>) -> Result<()> {
    match (sizes, value.as_array_ref()) {
        ([size, inner @ ..], Ok(items)) if items.len() == *size => {
            return items
                .iter()
                .try_for_each(|item| gather(item, inner, strings));
        }
        ([size, ..], _) => {
            return Err(Fault::shape(format!(
                "rows of strings must be alike, but {} is where an array of {size} should be",
                describe(value)
            ))
            .help("pad the rows with \"\", or give TextVectorization whole texts"));
        }
        ([], _) if value.is_string() || value.is_char() || value.is_unit() => {
            strings.push(value.to_string().into())
        }
        ([], _) => {
            return Err(Fault::argument(format!(
                "an array of strings also has {}",
                describe(value)
            )));
        }
    }
    Ok(())
}

/// A tensor as a script has it, which for strings is as arrays.
pub(crate) fn tensor_value(tensor: Tensor) -> Dynamic {
    let Ok(strings) = tensor.as_strings() else {
        return Dynamic::from(tensor);
    };
    let mut strings = strings.iter();
    nest(&tensor.shape(), &mut || {
        strings.next().map_or("", |text| text).into()
    })
}
