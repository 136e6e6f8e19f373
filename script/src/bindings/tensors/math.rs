//! Computing with tensors: elementwise functions, reductions and sorting.

use nnscript_core::nn::Activation;
use nnscript_core::{Operand, Reduction, Tensor, ops};
use nnscript_engine::op::{self, Binary, Unary};
use rhai::Dynamic;

use super::arranging::along_axis;
use super::basics::axes;
use crate::bindings::calls::call::Call;
use crate::bindings::calls::registry::{Function, function};
use crate::fault::Result;

type Plain = fn(f64) -> f64;

/// The last column is for plain numbers that Rhai has no function for, as in `sqrt(2)`.
const UNARY: [(&str, &str, Unary, Plain); 9] = [
    (
        "t.exp()",
        "e to the power of each element.",
        Unary::Exp,
        f64::exp,
    ),
    ("t.sqrt()", "The square root.", Unary::Sqrt, f64::sqrt),
    (
        "t.square()",
        "Each element times itself.",
        Unary::Square,
        |x| x * x,
    ),
    ("t.abs()", "The distance from zero.", Unary::Abs, f64::abs),
    ("t.sign()", "-1, 0 or 1.", Unary::Sign, |x| {
        f64::from(x > 0.0) - f64::from(x < 0.0)
    }),
    ("t.sin()", "The sine, of radians.", Unary::Sin, f64::sin),
    ("t.cos()", "The cosine, of radians.", Unary::Cos, f64::cos),
    (
        "t.floor()",
        "The whole number at or below.",
        Unary::Floor,
        f64::floor,
    ),
    (
        "t.round()",
        "The nearest whole number; halves go to the even one.",
        Unary::Round,
        f64::round,
    ),
];

const REDUCTIONS: [(&str, &str, Reduction); 7] = [
    ("sum", "The total.", Reduction::Sum),
    ("mean", "The average.", Reduction::Mean),
    (
        "variance",
        "The mean squared distance from the mean.",
        Reduction::Variance,
    ),
    ("min", "The smallest element.", Reduction::Min),
    ("max", "The largest element.", Reduction::Max),
    ("argmin", "The position of the smallest.", Reduction::ArgMin),
    ("argmax", "The position of the largest.", Reduction::ArgMax),
];

pub(crate) fn computing() -> Vec<Function> {
    let unary = UNARY.map(|(usage, doc, unary, plain)| {
        function(usage, doc, move |call| match call.positional.first() {
            Some(number) if number.is_int() || number.is_float() => {
                Ok(Dynamic::from(plain(call.get("t")?)))
            }
            _ => Ok(Dynamic::from(op::unary(unary, &call.tensor()?)?)),
        })
    });
    let others = [
        function(
            "t.log()",
            "The natural logarithm. Of a plain number, Rhai's `log` is to base 10: use `ln`.",
            |call| match call.positional.first() {
                Some(number) if number.is_int() => Ok(Dynamic::from(call.get::<f64>("t")?.log10())),
                _ => Ok(Dynamic::from(call.tensor()?.log()?)),
            },
        ),
        function(
            "t.matmul(other)",
            "The matrix product, batched over leading axes. Also `t @ other`.",
            |call| Ok(call.tensor()?.matmul(&call.get("other")?)?),
        ),
        function(
            "t.clip(low, high)",
            "Each element moved into the range.",
            |call| {
                Ok(call
                    .tensor()?
                    .clip(call.get::<Operand>("low")?, call.get::<Operand>("high")?)?)
            },
        ),
        function("maximum(a, b)", "The larger at each position.", |call| {
            binary(call, Binary::Maximum)
        }),
        function("minimum(a, b)", "The smaller at each position.", |call| {
            binary(call, Binary::Minimum)
        }),
        function(
            "where(condition, a, b)",
            "`a` where the condition holds, and `b` elsewhere.",
            |call| {
                Ok(call
                    .get::<Tensor>("condition")?
                    .select(call.get::<Operand>("a")?, call.get::<Operand>("b")?)?)
            },
        ),
        function(
            "t.stop_gradient()",
            "The same values, which gradients treat as a constant.",
            |call| Ok(call.tensor()?.stop_gradient()?),
        ),
        function(
            "t.gelu(approximate = false)",
            "`t` times the normal distribution's probability of being below `t`, or its `tanh` form.",
            |call| {
                let form = if call.get("approximate")? {
                    Activation::GeluTanh
                } else {
                    Activation::Gelu
                };
                Ok(form.apply(&call.tensor()?)?)
            },
        ),
        function(
            "t.softmax(axis = -1)",
            "Positive values that sum to 1.",
            |call| Ok(call.tensor()?.softmax(call.get("axis")?)?),
        ),
        function(
            "t.log_softmax(axis = -1)",
            "The logarithm of `softmax`, accurate where that rounds to 0.",
            |call| Ok(call.tensor()?.log_softmax(call.get("axis")?)?),
        ),
    ];
    unary.into_iter().chain(others).collect()
}

pub(crate) fn activations() -> Vec<Function> {
    // Those that take an option are declared above.
    let elementwise = Activation::ALL
        .iter()
        .filter(|(name, _)| !name.ends_with("softmax") && *name != "gelu");
    let declare = |&(name, activation): &(&str, Activation)| {
        function(format!("t.{name}()"), "", move |call| {
            Ok(activation.apply(&call.tensor()?)?)
        })
    };
    elementwise.map(declare).collect()
}

pub(crate) fn reducing() -> Vec<Function> {
    let plain = REDUCTIONS.map(|(name, doc, kind)| {
        reduction(name, doc, move |t, axes, keep| t.reduce(kind, axes, keep))
    });
    let others = [
        reduction("std", "The standard deviation.", |t, axes, keep| {
            t.std_over(axes, keep)
        }),
        reduction(
            "any",
            "Whether any element is true or not zero.",
            |t, axes, keep| t.any(axes, keep),
        ),
        reduction("all", "Whether every element is.", |t, axes, keep| {
            t.all(axes, keep)
        }),
        reduction("prod", "The product.", |t, axes, keep| {
            ops::prod(t, &axes, keep)
        }),
        reduction(
            "logsumexp",
            "`log(sum(exp(t)))`, which does not overflow.",
            |t, axes, keep| ops::logsumexp(t, &axes, keep),
        ),
        reduction(
            "count_nonzero",
            "How many elements are true or not zero.",
            |t, axes, keep| ops::count_nonzero(t, &axes, keep),
        ),
        reduction("median", "The middle value.", |t, axes, keep| {
            ops::quantile(t, 0.5, &axes, keep)
        }),
        function(
            "t.quantile(q, axis = (), #{ keepdims: false })",
            "The value that a share `q` of the elements lies below.",
            |call| {
                let tensor = call.tensor()?;
                Ok(ops::quantile(
                    &tensor,
                    call.get("q")?,
                    &axes(call, &tensor)?,
                    call.get("keepdims")?,
                )?)
            },
        ),
        function(
            "t.cumsum(axis = ())",
            "The running total along an axis, or over all elements.",
            |call| {
                let (tensor, axis) = along_axis(call)?;
                Ok(tensor.cumsum(axis)?)
            },
        ),
        function("t.cumprod(axis = ())", "The running product.", |call| {
            let (tensor, axis) = along_axis(call)?;
            Ok(ops::cumprod(&tensor, axis)?)
        }),
        function("t.sort(axis = -1)", "In ascending order.", |call| {
            Ok(call.tensor()?.sort(call.get("axis")?)?)
        }),
        function(
            "t.argsort(axis = -1)",
            "The positions that would sort it.",
            |call| Ok(call.tensor()?.argsort(call.get("axis")?)?),
        ),
    ];
    plain.into_iter().chain(others).collect()
}

fn binary(call: &Call, binary: Binary) -> Result<Tensor> {
    Ok(op::binary(
        call.engine(),
        binary,
        call.get::<Operand>("a")?,
        call.get::<Operand>("b")?,
    )?)
}

fn reduction(
    name: &str,
    doc: &'static str,
    reduce: impl Fn(&Tensor, Vec<isize>, bool) -> nnscript_core::Result<Tensor> + 'static,
) -> Function {
    function(
        format!("t.{name}(axis = (), #{{ keepdims: false }})"),
        doc,
        move |call| {
            let tensor = call.tensor()?;
            Ok(reduce(
                &tensor,
                axes(call, &tensor)?,
                call.get("keepdims")?,
            )?)
        },
    )
}
