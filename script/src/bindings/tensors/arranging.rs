//! Cutting, repeating and reordering tensors.

use nnscript_core::{DType, Size, Tensor, ops};
use rhai::{Array, Dynamic};

use crate::bindings::calls::call::Call;
use crate::bindings::calls::convert::{Count, OneOrMore, array};
use crate::bindings::calls::registry::{Function, function};
use crate::fault::Result;

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "t.split(indices_or_sections, axis = 0)",
            "An array of so many equal parts, or of the parts between an array of positions.",
            split,
        ),
        function(
            "t.unstack(num = (), axis = 0)",
            "An array of the entries of an axis, of which there must be `num`.",
            unstack,
        ),
        function(
            "t.repeat(repeats, axis = ())",
            "Each entry of an axis, or each element, so many times. An array has a count for each.",
            repeat,
        ),
        function(
            "t.roll(shift, axis = ())",
            "With the entries of an axis moved on, and the last put first. Both may be arrays.",
            roll,
        ),
        function(
            "t.swapaxes(axis1, axis2)",
            "With two axes exchanged.",
            |call| {
                Ok(ops::swapaxes(
                    &call.tensor()?,
                    call.get("axis1")?,
                    call.get("axis2")?,
                )?)
            },
        ),
        function(
            "t.moveaxis(source, destination)",
            "With one axis in another place.",
            |call| {
                Ok(ops::moveaxis(
                    &call.tensor()?,
                    call.get("source")?,
                    call.get("destination")?,
                )?)
            },
        ),
        function(
            "t.diff(n = 1, axis = -1)",
            "The differences between neighbours, taken `n` times.",
            |call| {
                let axis = call.get("axis")?;
                let tensor = call.tensor()?;
                let times = call
                    .get::<usize>("n")?
                    .min(tensor.shape()[tensor.shape().axis(axis)?]);
                Ok((0..times).try_fold(tensor, |tensor, _| ops::diff(&tensor, axis))?)
            },
        ),
        function(
            "t.tril(k = 0)",
            "Each matrix with zeros above diagonal `k`.",
            |call| Ok(ops::tril(&call.tensor()?, call.get("k")?)?),
        ),
        function(
            "t.triu(k = 0)",
            "Each matrix with zeros below diagonal `k`.",
            |call| Ok(ops::triu(&call.tensor()?, call.get("k")?)?),
        ),
        function(
            "tri(N, M = (), k = 0, dtype = \"float32\")",
            "A matrix of ones on and below diagonal `k`.",
            |call| {
                let Count(rows) = call.get("N")?;
                let columns = call
                    .get::<Option<Count>>("M")?
                    .map_or(rows.clone(), |count| count.0);
                Ok(ops::tri(call.engine(), rows, columns, call.get("k")?)?
                    .astype(call.get::<DType>("dtype")?)?)
            },
        ),
        function(
            "t.diag(k = 0)",
            "A matrix's diagonal, or the matrix that has a vector as its diagonal.",
            |call| Ok(ops::diag(&call.tensor()?, call.get("k")?)?),
        ),
        function(
            "t.diagonal(offset = 0, axis1 = 0, axis2 = 1)",
            "The diagonal of two axes, as a new last axis.",
            diagonal,
        ),
        function(
            "meshgrid(x, y, z = (), #{ indexing: \"xy\" })",
            "An array with each vector's values at every point of their grid. `\"ij\"` keeps the \
             axes in the vectors' order.",
            meshgrid,
        ),
    ]
}

pub(super) fn diagonal(call: &Call) -> Result<Tensor> {
    Ok(ops::diagonal(
        &call.tensor()?,
        call.get("offset")?,
        [call.get("axis1")?, call.get("axis2")?],
    )?)
}

fn split(call: &Call) -> Result<Array> {
    let tensor = call.tensor()?;
    let axis = call.get("axis")?;
    let parts = if call.get::<Dynamic>("indices_or_sections")?.is_array() {
        ops::split_at(
            &tensor,
            &call.get::<Vec<Size>>("indices_or_sections")?,
            axis,
        )
    } else {
        ops::split(&tensor, call.get("indices_or_sections")?, axis)
    };
    Ok(array(parts?))
}

fn unstack(call: &Call) -> Result<Array> {
    let parts = ops::unstack(&call.tensor()?, call.get("axis")?)?;
    match call.get::<Option<usize>>("num")? {
        Some(count) if count != parts.len() => {
            Err(call.misuse(format!("the axis has {} entries, not {count}", parts.len())))
        }
        _ => Ok(array(parts)),
    }
}

/// The tensor and the call's `axis`. With none, that is the only axis of the flattened tensor.
pub(super) fn along_axis(call: &Call) -> Result<(Tensor, isize)> {
    Ok(match call.get("axis")? {
        Some(axis) => (call.tensor()?, axis),
        None => (call.tensor()?.flatten()?, 0),
    })
}

fn repeat(call: &Call) -> Result<Tensor> {
    let (tensor, axis) = along_axis(call)?;
    if let Ok(Count(times)) = call.get("repeats") {
        return Ok(ops::repeat(&tensor, times, axis)?);
    }
    let counts = call.get::<Tensor>("repeats")?.to_f64_vec()?;
    if counts
        .iter()
        .any(|&count| count < 0.0 || count.fract() != 0.0)
    {
        return Err(call.misuse("repeats must be whole numbers that are not negative"));
    }
    Ok(match counts[..] {
        [times] => ops::repeat(&tensor, times as usize, axis)?,
        _ => ops::repeat_each(
            &tensor,
            &Vec::from_iter(counts.iter().map(|&it| it as usize)),
            axis,
        )?,
    })
}

fn roll(call: &Call) -> Result<Tensor> {
    let tensor = call.tensor()?;
    let OneOrMore(shifts) = call.get::<OneOrMore<Size>>("shift")?;
    let (mut rolled, axes) = match call.get::<Option<OneOrMore<isize>>>("axis")? {
        Some(OneOrMore(axes)) => (tensor.clone(), axes),
        None => (tensor.flatten()?, vec![0]),
    };
    if shifts.len() != 1 && shifts.len() != axes.len() {
        return Err(call.misuse(format!(
            "roll has {} shifts for {} axes",
            shifts.len(),
            axes.len()
        )));
    }
    for (axis, shift) in axes.into_iter().zip(shifts.iter().cycle()) {
        rolled = ops::roll(&rolled, shift, axis)?;
    }
    Ok(rolled.reshape_to(tensor.sizes())?)
}

fn meshgrid(call: &Call) -> Result<Array> {
    let mut vectors: Vec<Tensor> = vec![call.get("x")?, call.get("y")?];
    vectors.extend(call.get::<Option<Tensor>>("z")?);
    match &*call.get::<String>("indexing")? {
        "ij" => Ok(array(ops::meshgrid(&vectors)?)),
        "xy" => {
            vectors.swap(0, 1);
            let mut grids = ops::meshgrid(&vectors)?;
            grids.swap(0, 1);
            Ok(array(grids))
        }
        other => Err(call.misuse(format!("indexing must be \"xy\" or \"ij\", not {other:?}"))),
    }
}
