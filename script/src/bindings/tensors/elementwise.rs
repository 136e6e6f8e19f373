//! Keras's elementwise functions that the engine composes from its own.

use nnscript_core::{Operand, Tensor, ops};
use nnscript_engine::op::{self, Binary};
use rhai::Dynamic;

use crate::bindings::calls::call::Call;
use crate::bindings::calls::registry::{Function, function};
use crate::fault::Result;

type OfOne = fn(&Tensor) -> nnscript_core::Result<Tensor>;
type OfTwo = fn(&Tensor, &Tensor) -> nnscript_core::Result<Tensor>;
type OfNumber = fn(f64) -> f64;

/// Each with what it is of a plain number, if that is a number.
const OF_ONE: &[(&str, &str, OfOne, Option<OfNumber>)] = &[
    (
        "log1p",
        "`log(1 + t)`, accurate for a tiny `t`.",
        ops::log1p,
        Some(f64::ln_1p),
    ),
    (
        "expm1",
        "`exp(t) - 1`, accurate for a tiny `t`.",
        ops::expm1,
        Some(f64::exp_m1),
    ),
    (
        "log2",
        "The logarithm to base 2.",
        ops::log2,
        Some(f64::log2),
    ),
    (
        "log10",
        "The logarithm to base 10.",
        ops::log10,
        Some(f64::log10),
    ),
    (
        "rsqrt",
        "`1 / sqrt(t)`",
        ops::rsqrt,
        Some(|x| x.sqrt().recip()),
    ),
    ("reciprocal", "`1 / t`", ops::reciprocal, Some(f64::recip)),
    ("negative", "`-t`", Tensor::neg, None),
    (
        "ceil",
        "The whole number at or above.",
        ops::ceil,
        Some(f64::ceil),
    ),
    (
        "trunc",
        "Without its fraction.",
        ops::trunc,
        Some(f64::trunc),
    ),
    ("erf", "The error function.", Tensor::erf, None),
    ("tan", "The tangent, of radians.", ops::tan, Some(f64::tan)),
    ("sinh", "The hyperbolic sine.", ops::sinh, Some(f64::sinh)),
    ("cosh", "The hyperbolic cosine.", ops::cosh, Some(f64::cosh)),
    (
        "arcsin",
        "The inverse of `sin`.",
        ops::arcsin,
        Some(f64::asin),
    ),
    (
        "arccos",
        "The inverse of `cos`.",
        ops::arccos,
        Some(f64::acos),
    ),
    (
        "arctan",
        "The inverse of `tan`.",
        ops::arctan,
        Some(f64::atan),
    ),
    (
        "arctanh",
        "The inverse of `tanh`.",
        ops::arctanh,
        Some(f64::atanh),
    ),
    ("isnan", "Whether each element is NaN.", ops::isnan, None),
    ("isinf", "Whether each is infinite.", ops::isinf, None),
    ("isfinite", "Whether each is neither.", ops::isfinite, None),
    (
        "logical_not",
        "Whether each is false or zero.",
        |t| t.equal(0),
        None,
    ),
];

const OF_TWO: &[(&str, &str, OfTwo)] = &[
    (
        "floor_divide",
        "`a / b` rounded down. It is exact for integers, where dividing by zero gives zero.",
        ops::floor_divide,
    ),
    (
        "mod",
        "What that leaves, which has the sign of `b`. Also `a % b`.",
        ops::remainder,
    ),
    (
        "divide_no_nan",
        "`a / b`, and zero where `b` is.",
        ops::divide_no_nan,
    ),
    (
        "logaddexp",
        "`log(exp(a) + exp(b))`, which does not overflow.",
        ops::logaddexp,
    ),
    ("arctan2", "The angle of the point `(b, a)`.", ops::arctan2),
    (
        "logical_and",
        "Whether both are true or not zero.",
        |a, b| a.not_equal(0)?.minimum(b.not_equal(0)?),
    ),
    ("logical_or", "Whether either is.", |a, b| {
        a.not_equal(0)?.maximum(b.not_equal(0)?)
    }),
    ("logical_xor", "Whether just one is.", |a, b| {
        a.not_equal(0)?.not_equal(b.not_equal(0)?)
    }),
];

/// Keras's names for the operators.
const OPERATORS: &[(&str, &str, Binary)] = &[
    ("add", "`a + b`", Binary::Add),
    ("subtract", "`a - b`", Binary::Sub),
    ("multiply", "`a * b`", Binary::Mul),
    ("divide", "`a / b`", Binary::Div),
    ("power", "`a ** b`", Binary::Pow),
    ("equal", "`a == b`", Binary::Equal),
    ("not_equal", "`a != b`", Binary::NotEqual),
    ("less", "`a < b`", Binary::Less),
    ("less_equal", "`a <= b`", Binary::LessEqual),
    ("greater", "`a > b`", Binary::Greater),
    ("greater_equal", "`a >= b`", Binary::GreaterEqual),
];

pub(crate) fn functions() -> Vec<Function> {
    let of_one = OF_ONE.iter().map(|&(name, doc, of_tensor, of_number)| {
        function(format!("t.{name}()"), doc, move |call| {
            let is_number = call
                .positional
                .first()
                .is_some_and(|it| it.is_int() || it.is_float());
            Ok(match of_number.filter(|_| is_number) {
                Some(of_number) => Dynamic::from(of_number(call.get("t")?)),
                None => Dynamic::from(of_tensor(&call.tensor()?)?),
            })
        })
    });
    let of_two = OF_TWO.iter().map(|&(name, doc, of_tensors)| {
        function(format!("{name}(a, b)"), doc, move |call| {
            Ok(of_tensors(&call.get("a")?, &call.get("b")?)?)
        })
    });
    let operators = OPERATORS.iter().map(|&(name, doc, binary)| {
        function(format!("{name}(a, b)"), doc, move |call| {
            let [a, b] = ["a", "b"].map(|name| call.get::<Operand>(name));
            Ok(op::binary(call.engine(), binary, a?, b?)?)
        })
    });
    let others = [
        function(
            "isclose(a, b, rtol = 1e-5, atol = 1e-8)",
            "Whether `abs(a - b) <= atol + rtol * abs(b)`.",
            |call| {
                Ok(ops::isclose(
                    &call.get("a")?,
                    &call.get("b")?,
                    call.get("rtol")?,
                    call.get("atol")?,
                )?)
            },
        ),
        function(
            "t.nan_to_num(nan = 0, posinf = (), neginf = ())",
            "With numbers in place of NaN and the infinities, which by default are `float32`'s largest.",
            nan_to_num,
        ),
    ];
    of_one
        .chain(of_two)
        .chain(others)
        .chain(operators)
        .collect()
}

fn nan_to_num(call: &Call) -> Result<Tensor> {
    let lowest = call
        .get::<Option<f64>>("neginf")?
        .unwrap_or(f32::MIN.into());
    let highest = call
        .get::<Option<f64>>("posinf")?
        .unwrap_or(f32::MAX.into());
    Ok(ops::nan_to_num(
        &call.tensor()?,
        call.get("nan")?,
        [lowest, highest],
    )?)
}
