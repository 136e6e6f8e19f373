//! The sweeps of softmax, sorting, running sums and random numbers.

use alloc::vec;

use super::*;
use crate::{
    cpu::{narrow_rows, random, softmax},
    dtype::DType,
    op::{self, Distribution},
};

#[test]
fn softmax_and_cross_entropy_are_right_across_blocks() {
    let shapes = |isa: Isa, _: &mut Rng| {
        let mut shapes = vec![[0, 3], [softmax::BLOCK + 1, 1], [2, 8 * softmax::BLOCK + 1]];
        shapes
            .extend(around(isa.lanes()).map(|classes| [3 * softmax::BLOCK / classes + 1, classes]));
        shapes.extend(around(narrow_rows::MAX_WIDTH).map(|classes| [37, classes]));
        shapes.extend(around(isa.lanes()).map(|rows| [rows, 10]));
        shapes.extend(around(softmax::BLOCK / 20).map(|rows| [rows, 20]));
        shapes.extend(around(softmax::BLOCK).map(|classes| [11, classes]));
        shapes
    };
    sweep(shapes, check_softmax);
}

fn check_softmax(
    &[rows, classes]: &[usize; 2],
    engine: &Engine,
    rng: &mut Rng,
) -> Result<Vec<Tensor>> {
    let logits = rng.tensor(engine, &[rows, classes]).mul(3.0)?;
    let labels = engine.tensor_from_fn([rows], DType::I32, |_| rng.below(classes) as f64)?;
    let mut logs = Vec::new();
    for row in values(&logits).chunks(classes) {
        let log_total = row
            .iter()
            .map(|logit| (logit - row[0]).exp())
            .sum::<f64>()
            .ln();
        logs.extend(row.iter().map(|logit| logit - row[0] - log_total));
    }
    let probabilities: Vec<f64> = logs.iter().map(|log| log.exp()).collect();
    let mut losses = Vec::new();
    let mut derivatives = probabilities.clone();
    for (row, label) in values(&labels).into_iter().enumerate() {
        let at = row * classes + label as usize;
        losses.push(-logs[at]);
        derivatives[at] -= 1.0;
    }

    let mut results = vec![logits.softmax(-1)?, logits.log_softmax(-1)?];
    results.extend(op::apply(
        engine,
        op::CrossEntropy { sparse: true },
        &[&logits, &labels],
    )?);
    results.extend(op::apply(
        engine,
        op::CrossEntropy { sparse: false },
        &[&logits, &labels.one_hot(classes)?],
    )?);
    let expected = [
        ("softmax", &probabilities),
        ("its logarithm", &logs),
        ("the sparse loss", &losses),
        ("its derivative", &derivatives),
        ("the dense loss", &losses),
        ("its derivative", &derivatives),
    ];
    for (result, (name, expected)) in results.iter().zip(expected) {
        assert_within(&values(result), expected, 2e-6 * largest(expected), name);
    }
    Ok(results)
}

/// Whole numbers with many ties, which every type but `bool` holds.
fn tied(engine: &Engine, rng: &mut Rng, shape: &[usize], dtype: DType) -> Result<Tensor> {
    engine.tensor_from_fn(shape, dtype, |_| rng.below(200) as f64)
}

#[test]
fn sorting_is_stable_in_long_rows_and_across_threads() {
    let cases = |_, rng: &mut Rng| {
        // The longest has positions that need more than 16 bits.
        let shapes = [[0, 5], [5, 0], [3001, 1], [501, 7], [9, 1001], [1, 70_001]];
        Vec::from(shapes.map(|shape| {
            (
                shape,
                rng.pick(&[DType::F32, DType::BF16, DType::I32, DType::U8]),
            )
        }))
    };
    sweep(cases, |&(shape, dtype), engine, rng| {
        let x = tied(engine, rng, &shape, dtype)?;
        let mut sorted = Vec::new();
        let mut order = Vec::new();
        for row in values(&x).chunks(shape[1].max(1)) {
            let mut positions: Vec<usize> = (0..row.len()).collect();
            positions.sort_by_key(|&position| row[position] as u8);
            sorted.extend(positions.iter().map(|&position| row[position]));
            order.extend(positions.iter().map(|&position| position as f64));
        }
        let results = op::apply(engine, op::Sort, &[&x])?;
        assert_within(&values(&results[0]), &sorted, 0.0, "the values");
        assert_within(&values(&results[1]), &order, 0.0, "the positions");
        Ok(results)
    });
}

#[test]
fn running_sums_are_exact_along_long_and_wide_axes() {
    let cases = |_, _: &mut Rng| {
        // The longest passes 2^24, beyond which a `float32` total would round at every step.
        let shapes = [[2, 0, 3], [1, 180_001, 1], [3, 2, 5001], [1001, 3, 2]];
        shapes
            .into_iter()
            .flat_map(|shape| [(shape, DType::F32), (shape, DType::U8)])
            .collect()
    };
    sweep(cases, |&(shape, dtype), engine, rng| {
        let [_, len, inner] = shape;
        let x = tied(engine, rng, &shape, dtype)?;
        let result = x.cumsum(1)?;
        let mut totals = values(&x);
        for at in (0..totals.len()).filter(|at| at / inner % len > 0) {
            totals[at] += totals[at - inner];
        }
        let expected: Vec<f64> = totals
            .into_iter()
            .map(|total| result.dtype().round(total))
            .collect();
        assert_within(&values(&result), &expected, 0.0, "the running sum");
        Ok(vec![result])
    });
}

#[test]
fn a_random_number_depends_only_on_its_position() {
    let cases = |_, _: &mut Rng| {
        let distributions = [
            Distribution::Uniform {
                low: -1.0,
                high: 3.0,
            },
            Distribution::Normal {
                mean: 1.0,
                stddev: 2.0,
            },
            Distribution::TruncatedNormal {
                mean: 0.0,
                stddev: 1.0,
            },
            Distribution::Integers {
                low: -5,
                high: 1000,
            },
        ];
        let lens = around(random::BLOCK)
            .into_iter()
            .chain([FOR_ALL_THREADS / 4 + 1]);
        lens.flat_map(|len| distributions.map(|distribution| (len, distribution)))
            .collect()
    };
    sweep(cases, |&(len, distribution), engine, rng| {
        let draw = |first: usize| {
            let sizes = crate::Sizes::new([len - first])?;
            engine.apply(
                op::Random {
                    distribution,
                    sizes,
                    seed: 1,
                    first,
                    has_state: false,
                },
                &[],
            )
        };
        // Starting later moves every boundary between blocks.
        let skipped = 1 + rng.below(random::BLOCK / 2);
        let whole = draw(0)?;
        assert_within(
            &values(&draw(skipped)?),
            &values(&whole)[skipped..],
            0.0,
            "the later numbers",
        );
        Ok(vec![whole])
    });
}
