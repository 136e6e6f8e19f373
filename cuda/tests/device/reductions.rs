//! Reductions, running sums, softmax and cross-entropy.

use nnscript_core::Reduction::{self, *};

use super::*;

/// `[outer, len, inner]`: short and long, narrow and wide, and long enough to take two launches.
const SHAPES: [[usize; 3]; 11] = [
    [1, 1, 1],
    [5, 3, 1],
    [40, 33, 1],
    [3, 700, 1],
    [1, 70_000, 1],
    [2, 50, 3],
    [2, 4000, 16],
    [1, 9000, 5],
    [3, 2, 100],
    [1, 900, 70],
    [300, 9, 2],
];

fn reduce(x: &Tensor, reduction: Reduction) -> Result<Vec<Tensor>> {
    nnscript_engine::op::apply(
        x.engine(),
        op::Reduce {
            reduction,
            axes: 1..2,
            keepdims: false,
        },
        &[x],
    )
}

#[test]
fn every_reduction_agrees_on_every_shape_and_type() {
    agree(5, 2e-6, |engine, rng| {
        let mut results = Vec::new();
        for shape in SHAPES {
            let x = rng.any(
                engine,
                &shape,
                if rng.flip() {
                    DType::F32
                } else {
                    rng.pick(&DTYPES)
                },
            )?;
            // Sixteenths add up exactly in any order, so a sum near zero can be held to the same
            // tolerance.
            let x = if x.dtype().is_float() {
                x.mul(16.0)?.round()?.div(16.0)?
            } else {
                x
            };
            for reduction in [Sum, Mean, Variance, Min, Max, ArgMin, ArgMax] {
                results.extend(reduce(&x, reduction)?);
            }
            results.push(x.cumsum(1)?);
        }
        results.extend(reduce(&engine.zeros([2, 0, 3], DType::F32)?, Sum)?);
        Ok(results)
    });
}

#[test]
fn the_first_nan_or_infinity_is_the_extreme() {
    agree(6, 0.0, |engine, rng| {
        let x = rng.floats(engine, &rng.pick(&SHAPES[2..]))?;
        let odd = rng.pick(&[f32::NAN, f32::NEG_INFINITY]);
        let x = x.greater(rng.pick(&[0.9, -2.0]))?.select(odd, x)?;
        Ok([Min, Max, ArgMin, ArgMax]
            .map(|reduction| reduce(&x, reduction).unwrap())
            .concat())
    });
}

#[test]
fn sums_of_large_integers_are_exact_and_a_variance_survives_an_offset_or_an_outlier() {
    agree(1, 1e-5, |engine, rng| {
        let large = rng.whole(engine, &[1, 100, 2], 1 << 24, 20_000_000, DType::I32)?;
        let far = rng.floats(engine, &[1, 50_000, 1])?.add(10_000.0)?;
        let spiked = far.pad([[0, 0], [1, 0], [0, 0]], 0.0)?;
        Ok([
            reduce(&large, Sum)?,
            reduce(&large, Max)?,
            reduce(&far, Variance)?,
            reduce(&spiked, Variance)?,
        ]
        .concat())
    });
}

#[test]
fn softmax_and_cross_entropy_agree_on_rows_of_any_width() {
    agree(2, 1e-5, |engine, rng| {
        let mut results = Vec::new();
        for classes in [1, 2, 10, 32, 33, 600, 1500, 5000] {
            let rows = if classes < 100 { 45 } else { 3 };
            let labels = rng.whole(
                engine,
                &[rows],
                0,
                classes as i32,
                rng.pick(&[DType::I32, DType::F32]),
            )?;
            let logits = rng
                .floats(engine, &[rows, classes])?
                .mul(rng.pick(&[3.0, 200.0]))?;
            let targets = labels.one_hot(classes)?.mul(0.75)?;
            // A class that the targets rule out may be impossible.
            let masked = logits
                .add(targets.mul(1000.0)?)?
                .less(-2.5)?
                .select(f32::NEG_INFINITY, &logits)?;
            results.extend([masked.softmax(-1)?, masked.log_softmax(-1)?]);
            results.extend(nnscript_engine::op::apply(
                engine,
                op::CrossEntropy { sparse: true },
                &[&logits, &labels],
            )?);
            results.extend(nnscript_engine::op::apply(
                engine,
                op::CrossEntropy { sparse: false },
                &[&masked, &targets],
            )?);
        }
        Ok(results)
    });
}

#[test]
fn a_running_sum_of_a_long_axis_is_shared_between_blocks() {
    agree(1, 0.0, |engine, rng| {
        let shapes: [&[usize]; 4] = [&[1, 100_003], &[2, 40_000, 3], &[1, 3000, 33], &[3, 16_641]];
        shapes
            .into_iter()
            .map(|shape| rng.whole(engine, shape, -9, 10, DType::I32)?.cumsum(1))
            .collect()
    });
}
