//! Functions that are steered by tensors of indices.

use nnscript_core::{DType, Sizes, Tensor, ops};
use nnscript_engine::ext::TensorExt;

use super::arranging::along_axis;
use crate::bindings::calls::call::Call;
use crate::bindings::calls::convert::{Count, array};
use crate::bindings::calls::registry::{Function, function};
use crate::fault::Result;

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "t.take_along_axis(indices, axis = ())",
            "At each position on the other axes, the entries of `axis` that `indices` name there.",
            |call| {
                let (tensor, axis) = along_axis(call)?;
                Ok(ops::take_along_axis(&tensor, &call.get("indices")?, axis)?)
            },
        ),
        function(
            "t.top_k(k, sorted = true)",
            "`[values, indices]` of the `k` largest along the last axis, always with the largest first.",
            |call| {
                call.get::<bool>("sorted")?;
                let (values, indices) = ops::top_k(&call.tensor()?, call.get("k")?)?;
                Ok(array([values, indices]))
            },
        ),
        function(
            "t.segment_sum(segment_ids, num_segments = (), sorted = false)",
            "For each id, the sum of the rows that have it. A negative id leaves its row out.",
            |call| {
                call.get::<bool>("sorted")?;
                let ids = call.get("segment_ids")?;
                let segments = match call.get("num_segments")? {
                    Some(Count(segments)) => segments,
                    None => id_count(call, &ids, "num_segments")?.into(),
                };
                Ok(ops::segment_sum(&call.tensor()?, &ids, segments)?)
            },
        ),
        function(
            "t.bincount(weights = (), minlength = 0)",
            "How often each id occurs along the last axis, or the sum of its weights. In a model or a step, there \
             are exactly `minlength` bins.",
            bincount,
        ),
        function(
            "t.multi_hot(num_classes)",
            "Whether each id occurs along the last axis, as `float32`.",
            |call| Ok(ops::multi_hot(&call.tensor()?, call.get("num_classes")?)?),
        ),
        function(
            "t.searchsorted(values, side = \"left\")",
            "Where each of `values` would go in this sorted vector: before those that equal it, or \
             with `\"right\"` after them.",
            |call| {
                let counts_equal = match &*call.get::<String>("side")? {
                    "left" => false,
                    "right" => true,
                    other => {
                        return Err(call
                            .misuse(format!("side must be \"left\" or \"right\", not {other:?}")));
                    }
                };
                Ok(ops::searchsorted(
                    &call.tensor()?,
                    &call.get("values")?,
                    counts_equal,
                )?)
            },
        ),
        function(
            "t.digitize(bins)",
            "The bin of each element, given the bins' rising boundaries.",
            |call| {
                Ok(ops::searchsorted(
                    &call.get("bins")?,
                    &call.tensor()?,
                    true,
                )?)
            },
        ),
        function(
            "scatter(indices, values, shape)",
            "Zeros with `values` added at `indices`, whose last axis has the positions.",
            |call| {
                Ok(ops::scatter(
                    &call.get("indices")?,
                    &call.get("values")?,
                    &call.get::<Sizes>("shape")?,
                )?)
            },
        ),
        function(
            "t.scatter_update(indices, updates)",
            "With `updates` at such indices.",
            |call| {
                Ok(ops::scatter_update(
                    &call.tensor()?,
                    &call.get("indices")?,
                    &call.get("updates")?,
                )?)
            },
        ),
    ]
}

/// One more than the largest of `ids`, for a call that lacks `option`.
fn id_count(call: &Call, ids: &Tensor, option: &str) -> Result<usize> {
    if ids.check_has_values().is_err() {
        return Err(call.misuse(format!(
            "in a model or a step, {} needs {option}",
            call.name()
        )));
    }
    let mut count = 0.0;
    ids.for_each_value(|id| count = f64::max(count, id + 1.0))?;
    Ok(count as usize)
}

fn bincount(call: &Call) -> Result<Tensor> {
    let ids = call.tensor()?;
    let mut bins: usize = call.get("minlength")?;
    if bins == 0 || ids.check_has_values().is_ok() {
        bins = bins.max(id_count(call, &ids, "minlength")?);
    }
    let weights = call.get::<Option<Tensor>>("weights")?;
    let counts = ops::bincount(&ids, weights.as_ref(), bins)?;
    Ok(counts.astype(weights.map_or(DType::I32, |weights| weights.dtype().promote(DType::I32)))?)
}
