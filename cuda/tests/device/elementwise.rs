//! Functions, conversions, broadcasting and random numbers.

use nnscript_core::RandomStream;
use nnscript_engine::op::Binary::*;
use nnscript_engine::op::Unary::*;
use nnscript_engine::op::{Binary, Unary};

use super::*;

const UNARY: [Unary; 18] = [
    Neg, Abs, Sign, Square, Sqrt, Exp, Log, Sin, Cos, Erf, Floor, Round, Relu, Elu, Selu, Sigmoid,
    Tanh, Softplus,
];
const BINARY: [Binary; 13] = [
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Maximum,
    Minimum,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
];

const EDGES: [f32; 20] = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -1.5,
    2.5,
    2.0,
    1e-40,
    1e-20,
    88.0,
    -88.0,
    100.0,
    255.5,
    65520.0,
    3e9,
    -3e9,
    f32::INFINITY,
    f32::NEG_INFINITY,
    f32::NAN,
];

#[test]
fn every_function_agrees_on_every_type() {
    agree(DTYPES.len() as u64 * 3, 2e-6, |engine, rng| {
        let len = rng.pick(&[1, 33, 600]);
        let mut results = Vec::new();
        for dtype in [DTYPES[rng.below(6)], DType::F32, DType::I32] {
            let x = rng.any(engine, &[len], dtype)?;
            let y = rng.any(engine, &[len], rng.pick(&DTYPES))?;
            for function in UNARY {
                results.push(op::unary(function, &x)?);
            }
            for function in BINARY {
                results.extend([
                    op::binary(engine, function, &x, &y)?,
                    op::binary(engine, function, &x, 3)?,
                ]);
            }
            results.extend([y.select(&x, 2)?, x.select(0.5, &y)?]);
        }
        Ok(results)
    });
}

#[test]
fn zeros_infinities_and_nan_go_as_on_the_cpu() {
    agree(1, 2e-6, |engine, _| {
        let x = engine.tensor([20], &EDGES)?;
        let y = engine.tensor([20, 1], &EDGES)?;
        UNARY
            .map(|function| op::unary(function, &x))
            .into_iter()
            .chain(BINARY.map(|function| op::binary(engine, function, &x, &y)))
            .collect()
    });
}

#[test]
fn conversions_round_and_saturate_alike() {
    agree(1, 0.0, |engine, rng| {
        let values = Tensor::concatenate(
            &[
                engine.tensor([20], &EDGES)?,
                rng.floats(engine, &[2000])?.mul(300.0)?,
            ],
            0,
        )?;
        DTYPES
            .iter()
            .flat_map(|&from| DTYPES.map(|to| values.astype(from)?.astype(to)))
            .collect()
    });
}

#[test]
fn integers_are_exact() {
    agree(2, 0.0, |engine, rng| {
        let [x, y] = [(); 2].map(|()| {
            rng.whole(engine, &[100], -1 << 30, 1 << 30, DType::I32)
                .unwrap()
        });
        let small = rng.whole(engine, &[100], -73, 74, DType::I32)?;
        let filled = engine.full([3], 16_777_217.0, DType::I32)?;
        let powers = [
            small.pow(5)?,
            small.pow(0)?,
            small.sign()?.pow(i32::MAX)?,
            small.sign()?.pow(1 << 30)?,
        ];
        let others = [
            x.add(&y)?,
            powers[0].mul(small.sign()?)?,
            x.less(x.add(1)?)?,
            x.abs()?,
            x.neg()?,
            filled,
        ];
        Ok([&powers[..], &others].concat())
    });
}

#[test]
fn every_pattern_of_broadcasting_reads_the_right_elements() {
    agree(80, 0.0, |engine, rng| {
        let whole = rng.shape(rng.below(7), &[1, 2, 3, 5]);
        let dtype = rng.pick(&DTYPES);
        let part = || {
            let sizes = whole[rng.below(whole.len() + 1).min(rng.pick(&[0, 6]))..].iter();
            rng.any(
                engine,
                &sizes.map(|&size| rng.pick(&[1, size])).collect::<Vec<_>>(),
                dtype,
            )
        };
        Ok(vec![
            part()?.broadcast_to(&whole)?,
            part()?.select(part()?, part()?)?,
        ])
    });
}

#[test]
fn a_tensor_of_many_blocks_is_computed_whole() {
    agree(1, 0.0, |engine, rng| {
        Ok(vec![
            rng.floats(engine, &[4401, 1])?
                .add(rng.floats(engine, &[1001])?)?,
        ])
    });
}

#[test]
fn a_tensor_that_nothing_else_holds_is_changed_in_place() {
    agree(12, 0.0, |engine, rng| {
        let dtype = rng.pick(&[DType::F32, DType::BF16, DType::I32]);
        let shape = [131, 257];
        let mut results = Vec::new();
        for other in [&shape[..], &[257], &[131, 1], &[]] {
            let mut x = rng.any(engine, &shape, dtype)?;
            let y = rng.any(engine, other, dtype)?;
            let function = rng.pick(&[Add, Sub, Mul, Maximum]);
            let expected = op::binary(engine, function, &x, &y)?.mul(3)?;
            engine.reset_peak();
            op::binary_assign(&mut x, function, (&y).into())?;
            op::binary_assign(&mut x, Mul, 3.into())?;
            // Integers are copied, so that an overflow leaves the tensor as it was.
            let is_in_place = engine.memory().peak_bytes == engine.memory().bytes;
            assert_eq!(is_in_place, dtype.is_float(), "{function:?} of {dtype}");
            assert_close(&x, &expected, 0.0, (function, other));
            results.push(x);
        }
        Ok(results)
    });
}

#[test]
fn random_numbers_have_the_bits_of_the_cpu() {
    agree(3, 0.0, |engine, rng| {
        let stream = RandomStream::new(engine, rng.below(1000) as u64);
        let len = rng.pick(&[5000, 20_001]);
        let distributions = [
            Distribution::Uniform {
                low: -0.3,
                high: 7.1,
            },
            Distribution::Normal {
                mean: 1.0,
                stddev: 0.7,
            },
            Distribution::TruncatedNormal {
                mean: -2.0,
                stddev: 3.0,
            },
            Distribution::Integers {
                low: i32::MIN,
                high: 99,
            },
        ];
        let draws = |distribution| {
            [
                engine.random([len], distribution),
                stream.draw([3], distribution),
            ]
        };
        distributions
            .into_iter()
            .flat_map(draws)
            .chain([engine.permutation(100)])
            .collect()
    });
}
