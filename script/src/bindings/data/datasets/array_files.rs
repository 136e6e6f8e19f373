//! `dataset` over `.npy` files, of which only the batch at hand is ever in memory.

use std::ops::Range;
use std::path::PathBuf;

use nnscript_core::train::{Batch, Data};
use nnscript_core::{Engine, Shape, Tensor};
use nnscript_io::formats::{extension, npy, unreadable};
use nnscript_nn::binding::{Order, data_from_loader};
use rhai::Dynamic;

use crate::bindings::calls::call::Call;
use crate::bindings::calls::convert::is_tensor;
use crate::fault::{Fault, Result};

const ARGUMENTS: [&str; 3] = ["x", "y", "sample_weight"];

enum Samples {
    File(npy::Rows),
    Tensor(Tensor),
}

impl Samples {
    fn shape(&self) -> Shape {
        match self {
            Self::File(rows) => rows.shape(),
            Self::Tensor(tensor) => tensor.shape(),
        }
    }

    fn take(&self, engine: &Engine, rows: &[usize]) -> nnscript_core::Result<Tensor> {
        match self {
            Self::File(file) => file.take(engine, rows),
            Self::Tensor(tensor) if rows.is_empty() => {
                engine.zeros([&[0], &tensor.shape()[1..]].concat(), tensor.dtype())
            }
            Self::Tensor(tensor) => tensor.take(
                &engine.tensor_from_fn([rows.len()], nnscript_core::DType::I32, |at| {
                    rows[at] as f64
                })?,
                0,
            ),
        }
    }
}

/// The call's data, if any of it is given as a path.
pub(super) fn of_call(call: &Call) -> Result<Option<Data>> {
    let given = ARGUMENTS
        .iter()
        .map(|name| Ok(listed(call.get(name)?)))
        .collect::<Result<Vec<_>>>()?;
    // Any other array of strings is texts.
    let is_npy =
        |value: &Dynamic| value.is_string() && value.to_string().to_lowercase().ends_with(".npy");
    let has_path = |(name, values): (&&str, &Vec<Dynamic>)| {
        call.get::<String>(name).is_ok()
            || (values.iter().any(is_npy) && values.iter().all(|it| is_npy(it) || !it.is_string()))
    };
    if !ARGUMENTS.iter().zip(&given).any(has_path) {
        return Ok(None);
    }
    let (mut parts, mut first): ([Vec<Samples>; 3], Option<(String, usize)>) = Default::default();
    for ((name, values), part) in ARGUMENTS.into_iter().zip(given).zip(&mut parts) {
        for value in values {
            let (samples, name) = if value.is_string() {
                (open(call.site.convert(&value, name)?)?, value.to_string())
            } else {
                (
                    Samples::Tensor(call.site.convert(&value, name)?),
                    name.to_owned(),
                )
            };
            let Some(&count) = samples.shape().first() else {
                return Err(Fault::shape(format!(
                    "{name} is a single number, with no first axis to count the samples"
                )));
            };
            let (first, expected) = first.get_or_insert((name.clone(), count));
            if count != *expected {
                return Err(Fault::shape(format!(
                    "{first} has {expected} samples but {name} has {count}"
                ))
                .help("give one row of each for each sample"));
            }
            part.push(samples);
        }
    }
    let engine = call.engine().clone();
    let batch = move |rows: &[usize]| {
        let take = |part: &Vec<Samples>| {
            part.iter()
                .map(|samples| samples.take(&engine, rows))
                .collect::<Result<Vec<_>, _>>()
        };
        let mut batch = Batch::new(&take(&parts[0])?, &take(&parts[1])?);
        batch.weights = take(&parts[2])?;
        Ok(batch)
    };
    let empty = batch(&[])?;
    let load = move |order: Order, positions: Range<usize>| {
        batch(
            &positions
                .map(|position| order.sample(position))
                .collect::<Vec<_>>(),
        )
    };
    Ok(Some(data_from_loader(
        empty,
        first.map_or(0, |(_, count)| count),
        load,
    )?))
}

/// One path or tensor, or an array of them. An array of plain numbers is one tensor.
fn listed(value: Dynamic) -> Vec<Dynamic> {
    let items = value
        .as_array_ref()
        .ok()
        .filter(|items| items.iter().any(|item| item.is_string() || is_tensor(item)))
        .map(|items| items.clone());
    items.unwrap_or_else(|| {
        if value.is_unit() {
            Vec::new()
        } else {
            vec![value]
        }
    })
}

fn open(path: PathBuf) -> Result<Samples> {
    match extension(&path).as_str() {
        "npy" => Ok(Samples::File(npy::Rows::open(&path)?)),
        _ => Err(
            unreadable(&path, "only .npy files can be read a batch at a time")
                .with_help("pass the tensors that load or read_csv gives")
                .into(),
        ),
    }
}
