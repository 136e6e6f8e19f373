//! Fused elementwise operations: the functions themselves, broadcasting, and types.

use super::*;
use crate::op::{self, Binary, Unary, unary};

type Reference = fn(f64) -> f64;

const UNARY: [(Unary, Reference); Unary::ALL.len()] = [
    (Unary::Neg, |x| -x),
    (Unary::Abs, f64::abs),
    (Unary::Sign, |x| if x == 0.0 { 0.0 } else { x.signum() }),
    (Unary::Square, |x| x * x),
    (Unary::Sqrt, f64::sqrt),
    (Unary::Exp, f64::exp),
    (Unary::Log, f64::ln),
    (Unary::Sin, f64::sin),
    (Unary::Cos, f64::cos),
    (Unary::Erf, libm::erf),
    (Unary::Floor, f64::floor),
    (Unary::Round, f64::round_ties_even),
    (Unary::Relu, |x| if x < 0.0 { 0.0 } else { x }),
    (Unary::Elu, |x| if x > 0.0 { x } else { x.exp_m1() }),
    (Unary::Selu, |x| {
        1.050_700_987
            * if x > 0.0 {
                x
            } else {
                1.673_263_242 * x.exp_m1()
            }
    }),
    (Unary::Sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
    (Unary::Tanh, f64::tanh),
    (
        Unary::Softplus,
        |x| if x > 40.0 { x } else { x.exp().ln_1p() },
    ),
];

#[test]
fn functions_are_accurate_over_the_whole_range_and_keep_nan() {
    on_every_machine(1, |engine, _| {
        let special = [
            0.0,
            0.5,
            1.5,
            2.5,
            1.0,
            88.7,
            88.8,
            1e-42,
            8_388_607.5,
            3e38,
            f64::INFINITY,
            f64::NAN,
        ];
        let sizes = (0..4001)
            .map(|i| 10f64.powf(f64::from(i) / 250.0 - 10.0))
            .chain(special);
        let xs: Vec<f64> = sizes
            .flat_map(|x| [x, -x])
            .map(|x| f64::from(x as f32))
            .collect();
        let x = tensor(engine, &[xs.len()], &xs);
        for (function, reference) in UNARY {
            // ELUs subtract one from an exponential, so their error is absolute near zero.
            let floor = if matches!(function, Unary::Elu | Unary::Selu) {
                0.5
            } else {
                1e-31
            };
            for (&x, actual) in xs.iter().zip(values(&unary(function, &x)?)) {
                let expected = f64::from(reference(x) as f32);
                let close = expected.is_finite()
                    && (actual - expected).abs() <= 6e-7 * expected.abs().max(floor);
                assert!(
                    close || actual == expected || (actual.is_nan() && expected.is_nan()),
                    "{function:?}({x}) is {actual}, not {expected}"
                );
            }
        }
        Ok(vec![])
    });
}

fn binary(function: Binary, a: f64, b: f64) -> f64 {
    match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Pow => f64::from(a.powf(b) as f32),
        Binary::Maximum | Binary::Minimum if a.is_nan() || b.is_nan() => f64::NAN,
        Binary::Maximum => a.max(b),
        Binary::Minimum => a.min(b),
        Binary::Equal => f64::from(a == b),
        Binary::NotEqual => f64::from(a != b),
        Binary::Less => f64::from(a < b),
        Binary::LessEqual => f64::from(a <= b),
        Binary::Greater => f64::from(a > b),
        Binary::GreaterEqual => f64::from(a >= b),
    }
}

const BINARY: [Binary; 13] = {
    use Binary::*;
    [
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
    ]
};

#[test]
fn broadcasting_and_mixed_types_match_the_reference() {
    on_every_machine(400, |engine, rng| {
        let shape = awkward_shape(rng, 30_000);
        let operand = |rng: &mut Rng| {
            let own: Vec<_> = shape[rng.below(2)..]
                .iter()
                .map(|&size| if rng.below(3) == 0 { 1 } else { size })
                .collect();
            let dtype = if rng.flip() {
                DType::F32
            } else {
                rng.pick(DType::ALL)
            };
            whole_numbers(engine, rng, &own, dtype)
        };
        let operands = [operand(rng)?, operand(rng)?, operand(rng)?];
        let function = rng.pick(&BINARY);
        let [a, b, c] = &operands;
        let all = operands.each_ref().map(values);
        let results = [op::binary(engine, function, a, b)?, a.select(b, c)?];
        for (which, result) in results.iter().enumerate() {
            let shape = result.shape();
            let expected = indices(&shape).map(|index| {
                let at = |i: usize| all[i][position(&operands[i].shape(), &index)];
                result.dtype().round(if which == 0 {
                    binary(function, at(0), at(1))
                } else {
                    at(if at(0) != 0.0 { 1 } else { 2 })
                })
            });
            assert_close(
                result,
                &expected.collect::<Vec<_>>(),
                1e-6,
                (which, function, &operands),
            );
        }
        Ok(results.into())
    });
}

#[test]
fn nan_and_infinity_pass_through_functions_of_two_operands() {
    on_every_machine(1, |engine, _| {
        let xs = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -2.0, 3.0];
        let a = tensor(engine, &[6, 1], &xs);
        let b = tensor(engine, &[6], &xs);
        for function in BINARY {
            let expected: Vec<_> = xs
                .iter()
                .flat_map(|&a| xs.map(|b| binary(function, a, b)))
                .collect();
            assert_close(
                &op::binary(engine, function, &a, &b)?,
                &expected,
                1e-6,
                function,
            );
        }
        Ok(vec![])
    });
}

#[test]
fn int32_is_exact_beyond_what_float32_holds() -> Result<()> {
    let x = engine().tensor([3], &[16_777_217, -2_000_000_001, i32::MAX])?;
    assert_eq!(
        x.sub(2)?.to_vec::<i32>()?,
        [16_777_215, -2_000_000_003, i32::MAX - 2]
    );
    assert_eq!(x.equal(16_777_216)?.to_vec::<bool>()?, [false; 3]);
    assert_eq!(
        x.greater(0)?.select(&x, x.abs()?)?.to_vec::<i32>()?,
        [16_777_217, 2_000_000_001, i32::MAX]
    );
    assert_eq!(
        x.sign()?
            .mul(3)?
            .pow(3)?
            .neg()?
            .relu()?
            .square()?
            .floor()?
            .to_vec::<i32>()?,
        [0, 729, 0]
    );
    assert_eq!(x.broadcast_to([1, 3])?.sum()?.item()?, 164_260_863.0);
    Ok(())
}

#[test]
fn types_mix_as_documented() -> Result<()> {
    use DType::*;
    let engine = engine();
    let of = |dtype| engine.full([2], 1.0, dtype);
    for (a, b, sum) in [
        (Bool, Bool, I32),
        (U8, U8, I32),
        (U8, I32, I32),
        (I32, F16, F16),
        (F16, BF16, F32),
        (BF16, F32, F32),
    ] {
        assert_eq!(of(a)?.add(of(b)?)?.dtype(), sum);
    }
    let byte = engine.tensor([1], &[200u8])?;
    assert_eq!(
        (byte.add(&byte)?.item()?, byte.neg()?.item()?),
        (400.0, -200.0)
    );
    assert_eq!(
        [
            byte.maximum(7)?,
            byte.maximum(300)?,
            byte.maximum(0.5)?,
            byte.div(2)?
        ]
        .map(|x| x.dtype()),
        [U8, I32, F32, F32]
    );
    assert_eq!(
        [
            of(F16)?.mul(0.1)?,
            of(F16)?.mul(1e6)?,
            of(I32)?.pow(-1)?,
            of(I32)?.mean()?
        ]
        .map(|x| x.dtype()),
        [F16, F32, F32, F32]
    );
    let floats = engine.tensor([4], &[-1.7f32, 0.4, 300.9, f32::NAN])?;
    assert_eq!(floats.astype(U8)?.to_vec::<u8>()?, [0, 0, 255, 0]);
    assert_eq!(floats.astype(I32)?.to_vec::<i32>()?, [-1, 0, 300, 0]);
    assert_eq!(floats.astype(Bool)?.to_vec::<bool>()?, [true; 4]);
    Ok(())
}
