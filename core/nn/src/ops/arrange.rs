//! Cutting, repeating and reordering tensors.

use alloc::vec::Vec;

use super::{known_size, remainder};
use crate::{DType, Engine, Result, Size, Sizes, Tensor, collect::TryVec};

/// `sections` equal parts of `axis`.
pub fn split(x: &Tensor, sections: usize, axis: isize) -> Result<Vec<Tensor>> {
    let len = x.size_of(axis)?;
    let divides = |len: i64| (len as usize).is_multiple_of(sections) && sections as i64 <= len;
    ensure!(
        sections > 0 && len.fixed().is_none_or(divides),
        Shape,
        "axis {axis} of {} cannot be split into {sections} equal parts",
        x.sizes();
        "give the positions to cut at, as an array"
    );
    let part = len / sections;
    let cuts = Vec::from_iter((1..sections).map(|index| &part * index));
    split_at(x, &cuts, axis)
}

/// The parts of `axis` before, between and after the positions `cuts`.
pub fn split_at(x: &Tensor, cuts: &[Size], axis: isize) -> Result<Vec<Tensor>> {
    let starts = [0.into()].into_iter().chain(cuts.iter().cloned());
    let stops = cuts.iter().cloned().map(Some).chain([None]);
    starts
        .zip(stops)
        .map(|(start, stop)| x.slice_sized(axis, start, stop))
        .try_vec()
}

/// Each entry of `axis`, without that axis.
pub fn unstack(x: &Tensor, axis: isize) -> Result<Vec<Tensor>> {
    (0..known_size(x, axis, "unstack")? as isize)
        .map(|index| x.index(axis, index))
        .try_vec()
}

/// Each entry of `axis`, `times` over.
pub fn repeat(x: &Tensor, times: impl Into<Size>, axis: isize) -> Result<Tensor> {
    let times = times.into();
    let axis = x.shape().axis(axis)?;
    let sizes = x.sizes();
    // The later axes count as one, so that a tensor of the highest rank has room for the new one.
    let spread = |times: Size| {
        sizes.splice(
            axis + 1..x.rank(),
            [times, sizes.product(axis + 1..x.rank())],
        )
    };
    let stretched = if x.rank() < 6 {
        x.expand_dims(axis as isize + 1)?
            .broadcast_to(sizes.splice(axis + 1..axis + 1, [&times])?)?
    } else {
        x.reshape_to(spread(1.into())?)?
            .broadcast_to(spread(times.clone())?)?
    };
    stretched.reshape_to(sizes.with(axis, sizes.get(axis) * times)?)
}

/// Each entry of `axis` as many times as `counts` says for it.
pub fn repeat_each(x: &Tensor, counts: &[usize], axis: isize) -> Result<Tensor> {
    let len = known_size(x, axis, "repeat")?;
    ensure!(
        counts.len() == len,
        Shape,
        "repeat has {} counts for the {len} entries of axis {axis}",
        counts.len()
    );
    let total = counts
        .iter()
        .fold(0usize, |total, &count| total.saturating_add(count));
    let mut entries = (0..len).flat_map(|entry| core::iter::repeat_n(entry, counts[entry]));
    let next = |_| entries.next().unwrap_or_default() as f64;
    x.take(&x.engine().tensor_from_fn([total], DType::I32, next)?, axis)
}

/// With the entries of `axis` moved on by `shift`, and those that fall off the end put first.
pub fn roll(x: &Tensor, shift: impl Into<Size>, axis: isize) -> Result<Tensor> {
    let len = x.size_of(axis)?;
    if len.fixed() == Some(0) {
        return Ok(x.clone());
    }
    let cut = &len - shift.into() % &len;
    let parts = [
        x.slice_sized(axis, cut.clone(), None)?,
        x.slice_sized(axis, 0.into(), Some(cut))?,
    ];
    Tensor::concatenate(&parts, axis)?.reshape_to(x.sizes())
}

/// With two axes exchanged.
pub fn swapaxes(x: &Tensor, first: isize, second: isize) -> Result<Tensor> {
    let mut order = x.axes();
    order.swap(x.shape().axis(first)?, x.shape().axis(second)?);
    x.permute(order)
}

/// With the axis `source` at `destination`, and the others in their order.
pub fn moveaxis(x: &Tensor, source: isize, destination: isize) -> Result<Tensor> {
    let mut order = x.axes();
    let moved = order.remove(x.shape().axis(source)?);
    order.insert(x.shape().axis(destination)?, moved);
    x.permute(order)
}

/// Every `step`th entry of `axis`, as Python's `x[start:stop:step]`. A negative step goes backwards.
pub fn strided_slice(
    x: &Tensor,
    axis: isize,
    start: Option<Size>,
    stop: Option<Size>,
    step: isize,
) -> Result<Tensor> {
    ensure!(step != 0, Argument, "a slice's step cannot be 0");
    let range = if step > 0 {
        x.slice_sized(axis, start.unwrap_or(0.into()), stop)?
    } else {
        // Position `i` is `-1 - i` once the axis is reversed.
        let mirrored = |bound: Size| bound * -1 - 1;
        x.flip(axis)?
            .slice_sized(axis, start.map_or(0.into(), mirrored), stop.map(mirrored))?
    };
    let step = step.unsigned_abs().min(i32::MAX as usize);
    if step == 1 {
        return Ok(range);
    }
    let count = (range.size_of(axis)? + (step - 1)) / step;
    range.take(&x.engine().count_to(count)?.mul(step as i64)?, axis)
}

/// The difference between each entry of `axis` and the one before it.
pub fn diff(x: &Tensor, axis: isize) -> Result<Tensor> {
    x.slice(axis, 1..)? - x.slice(axis, ..-1)?
}

choices! {
    /// What [`pad_from_edges`] puts beyond the edge of `1 2 3`.
    PadMode "mode" {
        /// `2 1`: the mirror image, without the edge itself.
        Reflect "reflect",
        /// `3 2`: the mirror image.
        Symmetric "symmetric",
        /// `3 3`
        Edge "edge",
        /// `1 2`
        Wrap "wrap",
    }
}

/// With `[before, after]` entries added around each axis, which are copies of its own.
pub fn pad_from_edges(x: &Tensor, widths: &[[Size; 2]], mode: PadMode) -> Result<Tensor> {
    ensure!(
        widths.len() == x.rank(),
        Shape,
        "padding the shape {} takes {} pairs of [before, after], not {}",
        x.sizes(),
        x.rank(),
        widths.len()
    );
    let engine = x.engine();
    let mut padded = x.clone();
    for (axis, [before, after]) in (0..).zip(widths) {
        if before.fixed() == Some(0) && after.fixed() == Some(0) {
            continue;
        }
        let len = x.size_of(axis)?;
        let places = engine.count_to(&len + before + after)?.sub(before)?;
        let wrapped = |period: &Size| remainder(&places, &engine.size_as_tensor(period.clone())?);
        // Forwards and then backwards, where the two places of an entry add up to `sum`.
        let mirrored = |period: Size, sum: Size| {
            let place = wrapped(&period)?;
            place.minimum(place.neg()?.add(sum)?)
        };
        let sources = match mode {
            PadMode::Reflect => mirrored(&len * 2 - 2, &len * 2 - 2)?,
            PadMode::Symmetric => mirrored(&len * 2, &len * 2 - 1)?,
            PadMode::Edge => places.clip(0, &len - 1)?,
            PadMode::Wrap => wrapped(&len)?,
        };
        padded = padded.take(&sources, axis)?;
    }
    Ok(padded)
}

/// A `bool` matrix that is true on and below diagonal `k`. Diagonals above the main one are
/// positive.
pub fn tri(
    engine: &Engine,
    rows: impl Into<Size>,
    columns: impl Into<Size>,
    k: i32,
) -> Result<Tensor> {
    engine
        .count_to(columns)?
        .sub(engine.count_to(rows)?.expand_dims(1)?)?
        .less_equal(k)
}

fn lower_triangle(x: &Tensor, k: i32) -> Result<Tensor> {
    ensure!(
        x.rank() >= 2,
        Shape,
        "a triangle is part of a matrix, not of the shape {}",
        x.sizes()
    );
    tri(x.engine(), x.size_of(-2)?, x.size_of(-1)?, k)
}

/// Each matrix with zeros above diagonal `k`.
pub fn tril(x: &Tensor, k: i32) -> Result<Tensor> {
    lower_triangle(x, k)?.select(x, 0)?.astype(x.dtype())
}

/// Each matrix with zeros below diagonal `k`.
pub fn triu(x: &Tensor, k: i32) -> Result<Tensor> {
    lower_triangle(x, k.saturating_sub(1))?
        .select(0, x)?
        .astype(x.dtype())
}

/// Diagonal `offset` of the matrices that two axes span, as a new last axis.
pub fn diagonal(x: &Tensor, offset: i32, axes: [isize; 2]) -> Result<Tensor> {
    let [first, second] = [x.shape().axis(axes[0])?, x.shape().axis(axes[1])?];
    ensure!(
        first != second,
        Argument,
        "a diagonal needs two different axes, not {axes:?}"
    );
    let mut order = x.axes();
    order.retain(|&axis| ![first, second].contains(&(axis as usize)));
    order.extend([first as isize, second as isize]);
    let matrices = x.permute(order)?;

    let [rows, columns] = [first, second].map(|axis| x.sizes().get(axis));
    let [top, left] = [-i64::from(offset), offset.into()].map(|skipped| skipped.max(0));
    let len = (&rows - top).min(&columns - left).max(0);
    let places = x
        .engine()
        .count_to(len)?
        .mul(&columns + 1)?
        .add(&columns * top + left)?;
    let flat = matrices
        .sizes()
        .splice(x.rank() - 2..x.rank(), [rows * columns])?;
    matrices.reshape_to(flat)?.take(&places, -1)
}

/// Diagonal `k` of a matrix, or the matrix that has a vector as that diagonal.
pub fn diag(x: &Tensor, k: i32) -> Result<Tensor> {
    if x.rank() == 2 {
        return diagonal(x, k, [0, 1]);
    }
    ensure!(
        x.rank() == 1,
        Shape,
        "diag needs a vector or a matrix, not the shape {}",
        x.sizes()
    );
    let places = x.engine().count_to(x.size_of(0)?)?;
    let square = places
        .expand_dims(1)?
        .equal(&places)?
        .select(x, 0)?
        .astype(x.dtype())?;
    let [below, above] = [-i64::from(k), k.into()].map(|width| width.max(0) as usize);
    square.pad([[below, above], [above, below]], 0.0)
}

/// For each vector, its values at every point of the grid that they all span, in NumPy's `"ij"`
/// order.
pub fn meshgrid(vectors: &[Tensor]) -> Result<Vec<Tensor>> {
    let grid = Sizes::new(vectors.iter().map(|vector| vector.sizes().elements()))?;
    let spread = |(axis, vector): (usize, &Tensor)| {
        let ones = Sizes::new(vectors.iter().map(|_| 1))?;
        vector
            .reshape_to(ones.with(axis, grid.get(axis))?)?
            .broadcast_to(&grid)
    };
    vectors.iter().enumerate().map(spread).try_vec()
}
