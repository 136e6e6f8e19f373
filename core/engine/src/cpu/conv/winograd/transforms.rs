//! The transforms along one axis, between pixels, results or taps and the values at the six points.

use crate::cpu::simd::Vector;

/// The points are 0, ±A, ±B and infinity. These are exact in binary, and lose fewer digits than 1
/// and 2.
const A: f32 = 0.625;
const B: f32 = 1.5;

/// Applies a transform down the columns of a square of vectors, and then along its rows. Columns that fail the
/// condition are zeros, and are not loaded.
macro_rules! transform_2d {
    (
        $transform:ident: $from:literal to $to:literal,
        |$row:ident, $column:ident| $load:expr,
        $(if $exists:expr,)?
        |$value:ident| $store:expr
    ) => {{
        let mut halfway = [[V::splat(0.0); $from]; $to];
        for $column in 0..$from {
            $(if !$exists {
                continue;
            })?
            let mut line = [V::splat(0.0); $from];
            for $row in 0..$from {
                line[$row] = $load;
            }
            let line = $transform::<V>(line);
            for row in 0..$to {
                halfway[row][$column] = line[row];
            }
        }
        for $row in 0..$to {
            let line = $transform::<V>(halfway[$row]);
            for $column in 0..$to {
                let $value = line[$column];
                $store;
            }
        }
    }};
}

/// `sum + factor * x`
#[inline(always)]
fn plus<V: Vector>(sum: V, factor: f32, x: V) -> V {
    x.mul_add(V::splat(factor), sum)
}

#[inline(always)]
pub(super) fn from_pixels<V: Vector>(d: [V; 6]) -> [V; 6] {
    let even_a = plus(d[4], -B * B, d[2]);
    let odd_a = plus(d[3], -B * B, d[1]);
    let even_b = plus(d[4], -A * A, d[2]);
    let odd_b = plus(d[3], -A * A, d[1]);
    [
        plus(plus(d[4], -(A * A + B * B), d[2]), A * A * B * B, d[0]),
        plus(even_a, A, odd_a),
        plus(even_a, -A, odd_a),
        plus(even_b, B, odd_b),
        plus(even_b, -B, odd_b),
        plus(plus(d[5], -(A * A + B * B), d[3]), A * A * B * B, d[1]),
    ]
}

#[inline(always)]
pub(super) fn to_results<V: Vector>(m: [V; 6]) -> [V; 4] {
    let sum_a = m[1] + m[2];
    let gap_a = m[1] - m[2];
    let sum_b = m[3] + m[4];
    let gap_b = m[3] - m[4];
    [
        m[0] + sum_a + sum_b,
        plus(gap_a * V::splat(A), B, gap_b),
        plus(sum_a * V::splat(A * A), B * B, sum_b),
        plus(plus(m[5], A * A * A, gap_a), B * B * B, gap_b),
    ]
}

/// The transpose of [`to_results`].
#[inline(always)]
pub(super) fn from_gradients<V: Vector>(y: [V; 4]) -> [V; 6] {
    let even_a = plus(y[0], A * A, y[2]);
    let odd_a = plus(y[1], A * A, y[3]);
    let even_b = plus(y[0], B * B, y[2]);
    let odd_b = plus(y[1], B * B, y[3]);
    [
        y[0],
        plus(even_a, A, odd_a),
        plus(even_a, -A, odd_a),
        plus(even_b, B, odd_b),
        plus(even_b, -B, odd_b),
        y[3],
    ]
}

/// One over the product of each finite point's distances from the others.
const SCALES: [f32; 3] = [
    1.0 / (A * A * B * B),
    0.5 / (A * A * (A * A - B * B)),
    0.5 / (B * B * (B * B - A * A)),
];

#[inline(always)]
pub(super) fn from_taps<V: Vector>(g: [V; 3]) -> [V; 6] {
    let even_a = plus(g[0], A * A, g[2]);
    let even_b = plus(g[0], B * B, g[2]);
    let scale_a = V::splat(SCALES[1]);
    let scale_b = V::splat(SCALES[2]);
    [
        g[0] * V::splat(SCALES[0]),
        plus(even_a, A, g[1]) * scale_a,
        plus(even_a, -A, g[1]) * scale_a,
        plus(even_b, B, g[1]) * scale_b,
        plus(even_b, -B, g[1]) * scale_b,
        g[2],
    ]
}

/// The transpose of [`from_taps`].
#[inline(always)]
pub(super) fn to_taps<V: Vector>(u: [V; 6]) -> [V; 3] {
    let sum_a = (u[1] + u[2]) * V::splat(SCALES[1]);
    let sum_b = (u[3] + u[4]) * V::splat(SCALES[2]);
    [
        plus(sum_a + sum_b, SCALES[0], u[0]),
        plus(
            (u[1] - u[2]) * V::splat(A * SCALES[1]),
            B * SCALES[2],
            u[3] - u[4],
        ),
        plus(plus(u[5], A * A, sum_a), B * B, sum_b),
    ]
}
