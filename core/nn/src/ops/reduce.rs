//! Reductions beside the engine's own. Each reduces `axes`, which vanish unless `keepdims` leaves
//! them with size one.

use alloc::vec::Vec;

use super::{isfinite, known_size, rsqrt};
use crate::{DType, Reduction, Result, Sizes, Tensor, collect::TryVec, ext::TensorExt};

/// Applies `function`, which reduces the last axis away, to `axes` as one.
fn as_last_axis(
    x: &Tensor,
    axes: &[isize],
    keepdims: bool,
    function: impl FnOnce(Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let reduced = axes.iter().map(|&axis| x.shape().axis(axis)).try_vec()?;
    let mut order = Vec::from_iter((0..x.rank()).filter(|axis| !reduced.contains(axis)));
    let kept = order.len();
    order.extend(&reduced);
    let moved = x.permute(Vec::from_iter(order.iter().map(|&axis| axis as isize)))?;
    let sizes = moved.sizes();
    let result = function(
        moved.reshape_to(sizes.splice(kept..x.rank(), [sizes.product(kept..x.rank())])?)?,
    )?;
    if !keepdims {
        return Ok(result);
    }
    let size = |(axis, size)| {
        if reduced.contains(&axis) {
            1.into()
        } else {
            size
        }
    };
    result.reshape_to(Sizes::new(x.sizes().iter().enumerate().map(size))?)
}

/// `x` in a type whose products neither wrap nor round early.
fn widened(x: &Tensor) -> Result<Tensor> {
    x.astype(x.dtype().promote(DType::I32))?.upcast()
}

/// `x` with ones added before and after its last axis.
fn with_ones(x: &Tensor, before: usize, after: usize) -> Result<Tensor> {
    let mut widths = alloc::vec![[0, 0]; x.rank() - 1];
    widths.push([before, after]);
    x.pad(widths, 1.0)
}

/// The product.
pub fn prod(x: &Tensor, axes: &[isize], keepdims: bool) -> Result<Tensor> {
    let product = as_last_axis(&widened(x)?, axes, keepdims, |mut rows| {
        // Multiplying halves, unlike adding logarithms, is right for zeros and negative numbers.
        let mut len = known_size(&rows, -1, "prod")?;
        while len != 1 {
            let half = len.div_ceil(2).max(1);
            rows = with_ones(&rows, 0, 2 * half - len)?;
            rows = rows
                .slice(-1, ..half as isize)?
                .mul(rows.slice(-1, half as isize..)?)?;
            len = half;
        }
        rows.squeeze_axis(-1)
    })?;
    product.astype(x.dtype().promote(DType::I32))
}

/// The running product along `axis`.
pub fn cumprod(x: &Tensor, axis: isize) -> Result<Tensor> {
    let len = known_size(x, axis, "cumprod")?;
    let mut rows = super::swapaxes(&widened(x)?, axis, -1)?;
    // Each pass doubles the number of factors that an entry has.
    let mut distance = 1;
    while distance < len {
        let earlier = rows.slice(-1, ..(len - distance) as isize)?;
        rows = rows.mul(with_ones(&earlier, distance, 0)?)?;
        distance *= 2;
    }
    super::swapaxes(&rows, axis, -1)?.astype(x.dtype().promote(DType::I32))
}

/// `log(sum(exp(x)))`, which does not overflow.
pub fn logsumexp(x: &Tensor, axes: &[isize], keepdims: bool) -> Result<Tensor> {
    x.in_full_precision(|x| {
        let largest = x.stop_gradient()?.reduce(Reduction::Max, axes, true)?;
        let shift = isfinite(&largest)?.select(&largest, 0)?;
        let total = x
            .sub(&shift)?
            .exp()?
            .reduce(Reduction::Sum, axes, keepdims)?;
        total.log()? + shift.reshape_to(total.sizes())?
    })
}

/// The vector norm of this `order`: 2 is the length, 0 counts what is not zero, and the infinities
/// give the largest and the smallest size. Where the norm is zero, so is its gradient.
pub fn norm(x: &Tensor, order: f64, axes: &[isize], keepdims: bool) -> Result<Tensor> {
    x.astype(x.dtype().or_float())?.in_full_precision(|x| {
        let reduce = |values: Tensor, reduction| values.reduce(reduction, axes, keepdims);
        let sum = match order {
            f64::INFINITY => return reduce(x.abs()?, Reduction::Max),
            f64::NEG_INFINITY => return reduce(x.abs()?, Reduction::Min),
            0.0 => return reduce(x.not_equal(0)?.astype(x.dtype())?, Reduction::Sum),
            1.0 => return reduce(x.abs()?, Reduction::Sum),
            2.0 => reduce(x.square()?, Reduction::Sum)?,
            _ => reduce(x.abs()?.pow(order)?, Reduction::Sum)?,
        };
        // The root's slope at zero is infinite, so it is never taken there.
        let above_zero = sum.select(&sum, 1.0)?;
        let root = if order == 2.0 {
            above_zero.sqrt()?
        } else {
            above_zero.pow(1.0 / order)?
        };
        sum.select(root, 0.0)
    })
}

/// `x` divided by its [`norm`] along `axes`, or by `epsilon` where that is larger.
pub fn normalize(x: &Tensor, order: f64, axes: &[isize], epsilon: f64) -> Result<Tensor> {
    x.astype(x.dtype().or_float())?.in_full_precision(|x| {
        if order != 2.0 {
            return x / norm(x, order, axes, true)?.maximum(epsilon)?;
        }
        let squares = x.square()?.reduce(Reduction::Sum, axes, true)?;
        x * rsqrt(&squares.maximum(epsilon * epsilon)?)?
    })
}

/// The value that a share `q` of the elements lies below, interpolated between two of them.
pub fn quantile(x: &Tensor, q: f64, axes: &[isize], keepdims: bool) -> Result<Tensor> {
    ensure!(
        (0.0..=1.0).contains(&q),
        Argument,
        "a quantile must be from 0 to 1, not {q}"
    );
    as_last_axis(&x.astype(x.dtype().or_float())?, axes, keepdims, |rows| {
        let len = known_size(&rows, -1, "quantile")?;
        ensure!(len > 0, Shape, "there is no quantile of no values");
        let place = q * (len - 1) as f64;
        let fraction = place - libm::floor(place);
        let sorted = rows.sort(-1)?;
        let mut value = sorted.index(-1, place as isize)?;
        if fraction > 0.0 {
            let above = sorted.index(-1, place as isize + 1)?;
            value = above.sub(&value)?.mul(fraction)?.add(&value)?;
        }
        // NaN sorts last.
        let last = sorted.index(-1, -1)?;
        super::isnan(&last)?.select(&last, value)
    })
}
