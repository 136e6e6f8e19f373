//! Functions that are steered by tensors of indices.

use super::known_size;
use crate::{DType, Reduction, Result, Size, Sizes, Tensor, ext::TensorExt, op::ScatterAdd};

/// For each position on the other axes, the entries of `axis` that `indices` name there. The two
/// have one rank, and are broadcast on those other axes.
pub fn take_along_axis(x: &Tensor, indices: &Tensor, axis: isize) -> Result<Tensor> {
    let along = x.shape().axis(axis)?;
    let is_compatible = x.rank() == indices.rank()
        && x.sizes()
            .with(along, 1)?
            .broadcast(indices.sizes())
            .is_some();
    ensure!(
        is_compatible,
        Shape,
        "indices of shape {} do not line up with the shape {} beside axis {axis}",
        indices.sizes(),
        x.sizes();
        "they need as many axes; expand_dims adds one"
    );
    let engine = x.engine();
    let mut flat = engine.zeros([], DType::I32)?;
    for (other, size) in x.sizes().iter().enumerate() {
        let all = engine.count_to(&size)?;
        let places = if other == along {
            // Taking from the axis's own numbers checks the indices' range.
            all.take(indices, 0)?
        } else {
            all.reshape_to(Sizes::new(x.sizes().iter().map(|_| 1))?.with(other, &size)?)?
        };
        flat = flat.mul(size)?.add(places)?;
    }
    x.flatten()?.lookup(&flat)
}

/// The `k` largest values along the last axis, largest first, and their positions.
pub fn top_k(x: &Tensor, k: usize) -> Result<(Tensor, Tensor)> {
    ensure!(
        k <= x.shape()[x.shape().axis(-1)?],
        Shape,
        "there are not {k} values along the last axis of {}",
        x.sizes()
    );
    let positions = x.neg()?.argsort(-1)?.slice(-1, ..k as isize)?;
    Ok((take_along_axis(x, &positions, -1)?, positions))
}

/// For each of `values`, how many entries of the rising vector `sorted` are below it. With
/// `counts_equal`, those that equal it count too: NumPy's `side="right"`.
pub fn searchsorted(sorted: &Tensor, values: &Tensor, counts_equal: bool) -> Result<Tensor> {
    ensure!(
        sorted.rank() == 1,
        Shape,
        "searchsorted needs a sorted vector, not the shape {}",
        sorted.sizes()
    );
    let len = known_size(sorted, 0, "searchsorted")? as i64;
    // A binary search, which settles one bit of the count at a time.
    let mut count = values.engine().zeros(values.sizes(), DType::I32)?;
    for bit in (0..i64::BITS - len.leading_zeros()).rev() {
        let tried = count.add(1i64 << bit)?.minimum(len)?;
        let entry = sorted.lookup(&tried.sub(1)?)?;
        let is_beyond = if counts_equal {
            entry.greater(values)?
        } else {
            entry.greater_equal(values)?
        };
        count = is_beyond.select(&count, tried)?;
    }
    Ok(count)
}

/// For each of `segments`, the sum of the rows of `data` whose id it is. A negative id leaves its
/// row out.
pub fn segment_sum(data: &Tensor, ids: &Tensor, segments: impl Into<Size>) -> Result<Tensor> {
    ensure!(
        data.sizes().may_start_with(ids.sizes()),
        Shape,
        "segment ids of shape {} do not match the first axes of {}",
        ids.sizes(),
        data.sizes()
    );
    let is_left_out = ids.less(0)?;
    let values = is_left_out
        .lined_up_with(data)?
        .select(0.0, data.astype(DType::F32)?)?;
    let scatter = ScatterAdd {
        axis: 0,
        len: segments.into(),
    };
    let sums = values.apply_with(scatter, &[&is_left_out.select(0, ids)?])?;
    sums.astype(data.dtype().promote(DType::I32))
}

/// How often each number below `bins` occurs along the last axis, or the sum of its `weights`
/// there, as `float32`. Negative numbers are left out.
pub fn bincount(x: &Tensor, weights: Option<&Tensor>, bins: usize) -> Result<Tensor> {
    let engine = x.engine();
    let matrix = x.as_matrix()?;
    let rows = matrix.size_of(0)?;
    // Taking from the bins' own numbers keeps a number that is too large out of the next row.
    let bin = engine.count_to(bins)?.lookup(&matrix.maximum(0)?)?;
    let ids = engine
        .count_to(&rows)?
        .expand_dims(1)?
        .mul(bins as i64)?
        .add(bin)?;
    let weights = match weights {
        Some(weights) => weights
            .astype(DType::F32)?
            .broadcast_to(x.sizes())?
            .as_matrix()?,
        None => engine.scalar(1.0)?,
    };
    let counts = segment_sum(&matrix.less(0)?.select(0.0, weights)?, &ids, rows * bins)?;
    counts.reshape_to(x.sizes().with(x.rank() - 1, bins)?)
}

/// Whether each number below `classes` occurs along the last axis, as `float32`.
pub fn multi_hot(x: &Tensor, classes: usize) -> Result<Tensor> {
    bincount(x, None, classes)?.minimum(1.0)
}

/// The row that each index names, if the first axes of `sizes` were one, and that shape. The last
/// axis of `indices` has a position for each of those axes.
fn flat_rows(indices: &Tensor, sizes: &Sizes) -> Result<(Tensor, Sizes)> {
    let axes = known_size(indices, -1, "scatter")?;
    ensure!(
        (1..=sizes.rank()).contains(&axes),
        Shape,
        "indices of shape {} need a position for each of the first axes of {sizes} on their last",
        indices.sizes()
    );
    let engine = indices.engine();
    let mut rows = engine.zeros([], DType::I32)?;
    for (axis, size) in (0..).zip(sizes.of(0..axes)) {
        let places = engine.count_to(&size)?.take(&indices.index(-1, axis)?, 0)?;
        rows = rows.mul(size)?.add(places)?;
    }
    Ok((rows, sizes.splice(0..axes, [sizes.product(0..axes)])?))
}

/// Zeros of `shape`, with `values` added at `indices`, whose last axis has the positions.
pub fn scatter(indices: &Tensor, values: &Tensor, shape: &Sizes) -> Result<Tensor> {
    let (rows, flat) = flat_rows(indices, shape)?;
    segment_sum(values, &rows, flat.get(0))?.reshape_to(shape)
}

/// `x` with `updates` at `indices`, whose last axis has the positions.
pub fn scatter_update(x: &Tensor, indices: &Tensor, updates: &Tensor) -> Result<Tensor> {
    let (rows, flat) = flat_rows(indices, x.sizes())?;
    x.reshape_to(flat)?
        .with_rows(&rows, updates)?
        .reshape_to(x.sizes())
}

/// How many elements along `axes` are true or not zero.
pub fn count_nonzero(x: &Tensor, axes: &[isize], keepdims: bool) -> Result<Tensor> {
    x.not_equal(0)?.reduce(Reduction::Sum, axes, keepdims)
}
