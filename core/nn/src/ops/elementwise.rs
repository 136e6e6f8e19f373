//! Functions of each element.

use core::f64::consts::{FRAC_PI_2, FRAC_PI_4, LN_2, LN_10, SQRT_2};

use crate::{DType, Result, Tensor, ext::TensorExt};

/// `function` of `x` as a float, rounded only at the end.
fn of_float(x: &Tensor, function: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    x.astype(x.dtype().or_float())?.in_full_precision(function)
}

/// Whether each element is NaN.
pub fn isnan(x: &Tensor) -> Result<Tensor> {
    x.not_equal(x)
}

/// Whether each element is infinite.
pub fn isinf(x: &Tensor) -> Result<Tensor> {
    x.abs()?.equal(f64::INFINITY)
}

/// Whether each element is neither infinite nor NaN.
pub fn isfinite(x: &Tensor) -> Result<Tensor> {
    x.abs()?.less(f64::INFINITY)
}

/// Whether `|a - b| <= atol + rtol * |b|`, or the two are the same infinity.
pub fn isclose(a: &Tensor, b: &Tensor, rtol: f64, atol: f64) -> Result<Tensor> {
    let is_near = a
        .sub(b)?
        .abs()?
        .less_equal(b.abs()?.mul(rtol)?.add(atol)?)?;
    is_near.minimum(isfinite(b)?)?.maximum(a.equal(b)?)
}

/// With `nan` for NaN, and `infinities` for the negative and the positive one.
pub fn nan_to_num(x: &Tensor, nan: f64, infinities: [f64; 2]) -> Result<Tensor> {
    if !x.dtype().is_float() {
        return Ok(x.clone());
    }
    let x = x.equal(f64::NEG_INFINITY)?.select(infinities[0], x)?;
    let x = x.equal(f64::INFINITY)?.select(infinities[1], &x)?;
    isnan(&x)?.select(nan, &x)
}

/// The whole number at or above.
pub fn ceil(x: &Tensor) -> Result<Tensor> {
    if x.dtype().is_float() {
        x.neg()?.floor()?.neg()
    } else {
        Ok(x.clone())
    }
}

/// Without its fraction.
pub fn trunc(x: &Tensor) -> Result<Tensor> {
    x.less(0)?.select(ceil(x)?, x.floor()?)
}

/// `1 / x`
pub fn reciprocal(x: &Tensor) -> Result<Tensor> {
    1.0 / x
}

/// `1 / sqrt(x)`
pub fn rsqrt(x: &Tensor) -> Result<Tensor> {
    of_float(x, |x| 1.0 / x.sqrt()?)
}

/// The logarithm to base 2.
pub fn log2(x: &Tensor) -> Result<Tensor> {
    of_float(x, |x| x.log()? / LN_2)
}

/// The logarithm to base 10.
pub fn log10(x: &Tensor) -> Result<Tensor> {
    of_float(x, |x| x.log()? / LN_10)
}

/// `log(1 + x)`, accurate for a tiny `x`.
pub fn log1p(x: &Tensor) -> Result<Tensor> {
    of_float(x, |x| {
        let sum = x.add(1.0)?;
        // What the sum lost to rounding, times the logarithm's slope.
        let lost = x.sub(sum.sub(1.0)?)?.div(&sum)?.stop_gradient()?;
        sum.log()? + isfinite(&lost)?.select(&lost, 0.0)?
    })
}

/// `exp(x) - 1`, accurate for a tiny `x`.
pub fn expm1(x: &Tensor) -> Result<Tensor> {
    of_float(x, |x| {
        let half = x.clip(-1.0, 1.0)?.mul(0.5)?.tanh()?;
        let near_zero = half.mul(2.0)?.div((1.0 - &half)?)?;
        x.abs()?.less(0.5)?.select(near_zero, x.exp()?.sub(1.0)?)
    })
}

/// `log(exp(a) + exp(b))`, which does not overflow.
pub fn logaddexp(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    // Two equal infinities have no difference.
    let gap = a.equal(b)?.minimum(isinf(a)?)?.select(0.0, a.sub(b)?)?;
    gap.greater(0.0)?
        .select(a.add(gap.neg()?.softplus()?)?, b.add(gap.softplus()?)?)
}

/// The tangent, of radians.
pub fn tan(x: &Tensor) -> Result<Tensor> {
    of_float(x, |x| x.sin()? / x.cos()?)
}

/// The hyperbolic sine.
pub fn sinh(x: &Tensor) -> Result<Tensor> {
    of_float(x, |x| expm1(x)?.sub(expm1(&x.neg()?)?)? * 0.5)
}

/// The hyperbolic cosine.
pub fn cosh(x: &Tensor) -> Result<Tensor> {
    of_float(x, |x| x.exp()?.add(x.neg()?.exp()?)? * 0.5)
}

/// The inverse of `tanh`.
pub fn arctanh(x: &Tensor) -> Result<Tensor> {
    of_float(x, |x| log1p(x)?.sub(log1p(&x.neg()?)?)? * 0.5)
}

/// The angle of the point `(x, y)`, from -π to π.
pub fn arctan2(y: &Tensor, x: &Tensor) -> Result<Tensor> {
    /// Within π/8, the next term of the series is below `float32`'s precision.
    const TERMS: i32 = 9;

    let dtype = y.dtype().promote(x.dtype()).or_float();
    let y = y.astype(DType::F32)?;
    let x = x.astype(DType::F32)?;
    // Unlike `abs`, this has a slope at zero.
    let size = |value: &Tensor| value.less(0.0)?.select(value.neg()?, value);
    let [rise, run] = [size(&y)?, size(&x)?];

    // The symmetries of the circle bring every angle to within π/8 of zero.
    let is_steep = rise.greater(&run)?;
    let slope = divide_no_nan(
        &is_steep.select(&run, &rise)?,
        &is_steep.select(&rise, &run)?,
    )?;
    let is_turned = slope.greater(SQRT_2 - 1.0)?;
    let small = is_turned.select(slope.sub(1.0)?.div(slope.add(1.0)?)?, &slope)?;

    let squared = small.square()?;
    let mut series = squared.mul(0.0)?;
    for term in (0..TERMS).rev() {
        series = (1.0 / f64::from(2 * term + 1) - series.mul(&squared)?)?;
    }
    let mut angle = small.mul(series)?.add(is_turned.select(FRAC_PI_4, 0.0)?)?;
    angle = is_steep.select((FRAC_PI_2 - &angle)?, &angle)?;
    // The sign of a zero counts, and shows in its reciprocal.
    let is_negative = |value: &Tensor| value.minimum(reciprocal(value)?)?.less(0.0);
    angle = is_negative(&x)?.select((2.0 * FRAC_PI_2 - &angle)?, &angle)?;
    is_negative(&y)?.select(angle.neg()?, &angle)?.astype(dtype)
}

/// The inverse of `tan`.
pub fn arctan(x: &Tensor) -> Result<Tensor> {
    of_float(x, |x| arctan2(x, &x.engine().scalar(1.0)?))
}

/// `sqrt(1 - x * x)`
fn other_leg(x: &Tensor) -> Result<Tensor> {
    (1.0 - x)?.mul(x.add(1.0)?)?.sqrt()
}

/// The inverse of `sin`.
pub fn arcsin(x: &Tensor) -> Result<Tensor> {
    of_float(x, |x| arctan2(x, &other_leg(x)?))
}

/// The inverse of `cos`.
pub fn arccos(x: &Tensor) -> Result<Tensor> {
    of_float(x, |x| arctan2(&other_leg(x)?, x))
}

/// `a / b`, and zero where `b` is.
pub fn divide_no_nan(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    b.select(a.div(b.select(b, 1)?)?, 0.0)
}

/// `a / b` rounded down. It is exact for integers, where dividing by zero gives zero.
pub fn floor_divide(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    Ok(divide_with_remainder(a, b)?.0)
}

/// What [`floor_divide`] leaves, which has the sign of `b`: Python's `%`.
pub fn remainder(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    Ok(divide_with_remainder(a, b)?.1)
}

fn divide_with_remainder(a: &Tensor, b: &Tensor) -> Result<(Tensor, Tensor)> {
    if !a.dtype().promote(b.dtype()).is_float() {
        let (quotient, rest) = divide_integers(a, &b.select(b, 1)?)?;
        return Ok((b.select(quotient, 0)?, b.select(rest, 0)?));
    }
    let quotient = a.div(b)?.floor()?;
    let rest = a.sub(quotient.mul(b)?)?;
    round_down(&quotient, &rest, b)
}

/// Division gives `float32`, which has only 24 bits. So this estimates the quotient twice, each
/// time from what is left, and always a little low so that no product overflows.
fn divide_integers(a: &Tensor, b: &Tensor) -> Result<(Tensor, Tensor)> {
    const JUST_BELOW_ONE: f64 = 1.0 - 1.0 / (1 << 21) as f64;

    let estimate = |rest: &Tensor| rest.div(b)?.mul(JUST_BELOW_ONE)?.astype(DType::I32);
    let first = estimate(a)?;
    let rest = a.sub(first.mul(b)?)?;
    let second = estimate(&rest)?;
    let rest = rest.sub(second.mul(b)?)?;
    let last = rest
        .abs()?
        .greater_equal(b.abs()?)?
        .mul(rest.sign()?.mul(b.sign()?)?)?;
    round_down(&first.add(second)?.add(&last)?, &rest.sub(last.mul(b)?)?, b)
}

/// Moves a remainder whose sign is not the divisor's across zero.
fn round_down(quotient: &Tensor, rest: &Tensor, divisor: &Tensor) -> Result<(Tensor, Tensor)> {
    let is_across = rest.sign()?.mul(divisor.sign()?)?.less(0)?;
    Ok((
        quotient.sub(&is_across)?,
        rest.add(is_across.select(divisor, 0)?)?,
    ))
}

/// `gelu` by way of `tanh`, as GPT-2 has it: Keras's `approximate=True`.
pub fn gelu_tanh(x: &Tensor) -> Result<Tensor> {
    const SQRT_2_OVER_PI: f64 = 0.797_884_560_802_865_4;
    of_float(x, |x| {
        let inner = x.square()?.mul(0.044715)?.add(1.0)?.mul(x)?;
        // `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`.
        x * inner.mul(2.0 * SQRT_2_OVER_PI)?.sigmoid()?
    })
}
