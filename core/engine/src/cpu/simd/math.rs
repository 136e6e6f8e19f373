//! Functions of vectors, each within a few units in the last place.
//!
//! The polynomials are Chebyshev interpolants on the stated ranges.

use core::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use super::Vector;
use crate::op::{SELU_ALPHA, SELU_SCALE};

/// From here on a float has no fraction, so adding it rounds to a whole number.
const WHOLE: f32 = (1 << 23) as f32;

/// `ln 2` in two parts, the first so short that its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (core::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

/// Coefficients go from the highest power down.
#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = V::splat(coefficients[0]);
    for i in 1..N {
        sum = sum.mul_add(x, V::splat(coefficients[i]));
    }
    sum
}

#[inline(always)]
fn sign_bit<V: Vector>(x: V) -> V {
    x.and(V::splat(-0.0))
}

#[inline(always)]
pub fn neg<V: Vector>(x: V) -> V {
    x.xor(V::splat(-0.0))
}

#[inline(always)]
pub fn abs<V: Vector>(x: V) -> V {
    x.and(V::splat(f32::from_bits(!0 >> 1)))
}

#[inline(always)]
pub fn sign<V: Vector>(x: V) -> V {
    V::splat(0.0)
        .less(abs(x))
        .select(V::splat(1.0).xor(sign_bit(x)), x)
}

/// 1 where the mask is set, and 0 elsewhere.
#[inline(always)]
pub fn flag<V: Vector>(mask: V) -> V {
    mask.and(V::splat(1.0))
}

#[inline(always)]
pub fn maximum<V: Vector>(a: V, b: V) -> V {
    b.equal(b).select(a.at_least(b), b)
}

#[inline(always)]
pub fn minimum<V: Vector>(a: V, b: V) -> V {
    b.equal(b).select(a.at_most(b), b)
}

#[inline(always)]
pub fn round<V: Vector>(x: V) -> V {
    let size = abs(x);
    let whole = V::splat(WHOLE);
    size.less(whole)
        .select((size + whole - whole).xor(sign_bit(x)), x)
}

#[inline(always)]
pub fn floor<V: Vector>(x: V) -> V {
    let nearest = round(x);
    nearest - flag(x.less(nearest))
}

/// Results below about 1.7e-38 become zero.
#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    // exp(x) = 2^n * exp(r), with |r| at most ln(2) / 2. The sum keeps n + 126 in its lowest bits.
    let x = x.at_least(V::splat(-87.5)).at_most(V::splat(89.0));
    let bias = V::splat(WHOLE + 126.0);
    let biased = x.mul_add(V::splat(LOG2_E), bias);
    let n = biased - bias;
    let r = n.mul_add(V::splat(-LN_2_LOW), n.mul_add(V::splat(-LN_2_HIGH), x));
    // Computes 2 * exp(r) * 2^(n - 1), so that the exponent does not overflow for n = 128.
    let twice = polynomial(
        r,
        [
            0.002_785_235_2,
            0.016_726_346,
            0.083_333_11,
            0.333_331_56,
            1.0,
            2.0,
            2.0,
        ],
    );
    twice * biased.shift_up()
}

#[inline(always)]
pub fn log<V: Vector>(x: V) -> V {
    let zero = V::splat(0.0);
    let one = V::splat(1.0);
    let whole = V::splat(WHOLE);
    let denormal = x.less(V::splat(f32::MIN_POSITIVE));
    let normal = denormal.select(x * whole, x);
    // x = 2^n * m, with m between 1 / sqrt(2) and sqrt(2).
    let half_to_one = normal
        .and(V::splat(f32::from_bits((1 << 23) - 1)))
        .xor(V::splat(0.5));
    let low = half_to_one.less(V::splat(FRAC_1_SQRT_2));
    let m = half_to_one + low.and(half_to_one);
    let n = normal.shift_down().xor(whole)
        - V::splat(WHOLE + 126.0)
        - flag(low)
        - denormal.and(V::splat(23.0));
    // log(m) = 2 * atanh(s), whose series is short because |s| is below 0.18.
    let s = (m - one) / (m + one);
    let result = n.mul_add(
        V::splat(LN_2),
        s * polynomial(s * s, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]),
    );
    let special = x.equal(zero).select(
        V::splat(f32::NEG_INFINITY),
        x.less(zero).select(V::splat(f32::NAN), x),
    );
    zero.less(x)
        .and(x.less(V::splat(f32::INFINITY)))
        .select(result, special)
}

#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> V {
    V::splat(1.0) / (V::splat(1.0) + exp(neg(x)))
}

#[inline(always)]
pub fn tanh<V: Vector>(x: V) -> V {
    let size = abs(x);
    let one = V::splat(1.0);
    let square = x * x;
    let far = (one - V::splat(2.0) / (exp(size + size) + one)).xor(sign_bit(x));
    // Below a half, that difference would lose digits.
    let near = (x * square).mul_add(
        polynomial(
            square,
            [0.017_988_741, -0.053_387_105, 0.133_304_76, -0.333_333_1],
        ),
        x,
    );
    size.less(V::splat(0.5)).select(near, far)
}

#[inline(always)]
pub fn erf<V: Vector>(x: V) -> V {
    let size = abs(x);
    let one = V::splat(1.0);
    let near = [
        7.875_875e-5,
        -8.016_864e-4,
        5.189_087_4e-3,
        -0.026_854_212,
        0.112_835_95,
        -0.376_126_26,
        core::f32::consts::FRAC_2_SQRT_PI,
    ];
    // log(1 - erf(|x|)) for |x| from 1 to 4. Beyond 4, erf rounds to 1.
    let far = [
        -1.823_041_8e-5,
        2.691_332_6e-4,
        -1.967_369_4e-3,
        0.010_000_886,
        -0.041_540_86,
        -0.843_112_2,
        -2.638_967,
        -1.849_605_6,
    ];
    let far = (one - exp(polynomial(size.at_most(V::splat(4.0)) - one, far))).xor(sign_bit(x));
    size.less(one).select(x * polynomial(x * x, near), far)
}

#[inline(always)]
pub fn softplus<V: Vector>(x: V) -> V {
    let small = exp(neg(abs(x)));
    let one = V::splat(1.0);
    // The last term gives back what rounding took from `1 + small`.
    let sum = one + small;
    x.at_least(V::splat(0.0)) + (log(sum) + (small - (sum - one)) / sum)
}

#[inline(always)]
pub fn elu<V: Vector>(x: V) -> V {
    V::splat(0.0).less(x).select(x, exp(x) - V::splat(1.0))
}

#[inline(always)]
pub fn selu<V: Vector>(x: V) -> V {
    let scale = V::splat(0.0).less(x).select(
        V::splat(SELU_SCALE as f32),
        V::splat((SELU_SCALE * SELU_ALPHA) as f32),
    );
    elu(x) * scale
}

/// The `z` for which a standard normal number is nearer zero than `|z|` with chance `|x|`, which is
/// `sqrt(2) * erfinv(x)`. It holds for `|x|` up to `1 - 2^-24`.
#[inline(always)]
pub fn normal_quantile<V: Vector>(x: V) -> V {
    let w = neg(log((V::splat(1.0) - x) * (V::splat(1.0) + x)));
    let centre = [
        5.037_158e-7,
        -4.487_788e-6,
        -6.411_284_6e-6,
        3.071_954_7e-4,
        -1.772_403e-3,
        -5.905_745_6e-3,
        0.348_802_18,
        2.123_313_2,
    ];
    let tail = [
        -1.751_930_5e-4,
        1.618_114_9e-3,
        -4.855_206e-3,
        8.207_118e-3,
        -0.010_883_994,
        0.013_339_78,
        1.416_589,
        4.006_434_4,
    ];
    let centre = polynomial(w - V::splat(2.5), centre);
    let tail = polynomial(w.sqrt() - V::splat(3.0), tail);
    x * w.less(V::splat(5.0)).select(centre, tail)
}
