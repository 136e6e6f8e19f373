//! The operations that a model's graph can hold, as plain data. The names here are a stored format.

use alloc::{format, string::String, vec, vec::Vec};

use crate::{
    Binary, DType, Reduction, Result, Spec, Unary, Window,
    config::{Setting, Value, choose},
    op::*,
    order::TryVec,
};

const FUNCTIONS: &[(&str, Function)] = {
    use {Binary::*, Function::Binary as Two, Function::Unary as One, Unary::*};
    &[
        ("neg", One(Neg)),
        ("abs", One(Abs)),
        ("sign", One(Sign)),
        ("square", One(Square)),
        ("sqrt", One(Sqrt)),
        ("exp", One(Exp)),
        ("log", One(Log)),
        ("sin", One(Sin)),
        ("cos", One(Cos)),
        ("erf", One(Erf)),
        ("floor", One(Floor)),
        ("round", One(Round)),
        ("relu", One(Relu)),
        ("elu", One(Elu)),
        ("selu", One(Selu)),
        ("sigmoid", One(Sigmoid)),
        ("tanh", One(Tanh)),
        ("softplus", One(Softplus)),
        ("add", Two(Add)),
        ("sub", Two(Sub)),
        ("mul", Two(Mul)),
        ("div", Two(Div)),
        ("pow", Two(Pow)),
        ("maximum", Two(Maximum)),
        ("minimum", Two(Minimum)),
        ("equal", Two(Equal)),
        ("not_equal", Two(NotEqual)),
        ("less", Two(Less)),
        ("less_equal", Two(LessEqual)),
        ("greater", Two(Greater)),
        ("greater_equal", Two(GreaterEqual)),
        ("where", Function::Select),
        ("stop_gradient", Function::StopGradient),
    ]
};

const REDUCTIONS: &[(&str, Reduction)] = {
    use Reduction::*;
    &[
        ("sum", Sum),
        ("mean", Mean),
        ("moments", Variance),
        ("min", Min),
        ("max", Max),
        ("argmin", ArgMin),
        ("argmax", ArgMax),
    ]
};

fn name_in<T: PartialEq>(table: &[(&'static str, T)], item: &T) -> &'static str {
    table.iter().find(|(_, other)| other == item).map_or("", |(name, _)| name)
}

/// Infinities and NaN as text, since JSON has none.
pub(super) fn number(value: f64) -> Value {
    if value.is_finite() { Value::Float(value) } else { Value::Text(format!("{value}")) }
}

pub(super) fn number_from(saved: &Value) -> Result<f64> {
    if let Value::Text(text) = saved {
        text.parse().map_err(|_| saved.unexpected("a number"))
    } else {
        f64::from_value(saved)
    }
}

fn sizes(sizes: &[Size]) -> Value {
    let size = |size: &Size| match size {
        Size::Exactly(size) => size.to_value(),
        Size::Like(axis) => Value::map([("axis", axis.to_value())]),
        Size::Rest => Value::None,
    };
    Value::List(sizes.iter().map(size).collect())
}

pub(super) fn window(window: &Window) -> Vec<(&'static str, Value)> {
    let Window { size, strides, dilation, padding } = window;
    vec![
        ("size", size.to_value()),
        ("strides", strides.to_value()),
        ("dilation", dilation.to_value()),
        ("padding", padding.to_value()),
    ]
}

pub(super) fn describe(op: &Op) -> Result<Vec<(&'static str, Value)>> {
    let axis = |axis: &usize| ("axis", axis.to_value());
    let (name, fields) = match op {
        Op::Elementwise(Elementwise { function: Function::Cast(dtype), .. }) => {
            ("astype", vec![("dtype", dtype.to_value())])
        }
        Op::Elementwise(Elementwise { function, literals }) => {
            let literal = |literal: &Option<Literal>| {
                literal.map_or(Value::None, |it| {
                    if it.integer { Value::Int(it.value as i64) } else { number(it.value) }
                })
            };
            (
                name_in(FUNCTIONS, function),
                vec![("numbers", Value::List(literals[..function.arity()].iter().map(literal).collect()))],
            )
        }
        Op::Broadcast(Broadcast(to)) => ("broadcast_to", vec![("shape", sizes(to))]),
        Op::Reshape(Reshape(to)) => ("reshape", vec![("shape", sizes(to))]),
        Op::Transpose(Transpose(order)) => ("transpose", vec![("order", order.to_value())]),
        Op::Slice(slice) => {
            let stop = Some(slice.stop).filter(|&stop| stop != isize::MAX);
            ("slice", vec![axis(&slice.axis), ("start", slice.start.to_value()), ("stop", stop.to_value())])
        }
        Op::Flip(Flip(at)) => ("flip", vec![axis(at)]),
        Op::Pad(pad) => (
            "pad",
            vec![
                axis(&pad.axis),
                ("widths", [pad.before, pad.after].to_value()),
                ("value", number(pad.value)),
            ],
        ),
        Op::Concatenate(Concatenate(at)) => ("concatenate", vec![axis(at)]),
        Op::Take(take) => (if take.from_end { "take" } else { "lookup" }, vec![axis(&take.axis)]),
        Op::RowsAt(RowsAt(count)) => ("rows_at", vec![("count", count.to_value())]),
        Op::OneHot(OneHot(classes)) => ("one_hot", vec![("count", classes.to_value())]),
        Op::Reduce(Reduce { reduction, axes, keepdims }) => (
            name_in(REDUCTIONS, reduction),
            vec![("axes", [axes.start, axes.end].to_value()), ("keepdims", keepdims.to_value())],
        ),
        Op::CumulativeSum(CumulativeSum(at)) => ("cumsum", vec![axis(at)]),
        Op::Sort(_) => ("sort", vec![]),
        Op::Softmax(softmax) => (if softmax.log { "log_softmax" } else { "softmax" }, vec![]),
        Op::CrossEntropy(loss) => {
            (if loss.sparse { "sparse_cross_entropy" } else { "cross_entropy" }, vec![])
        }
        Op::MatMul(MatMul { transposed: [false, false] }) => ("matmul", vec![]),
        Op::Conv(Conv(sliding)) => ("conv2d", window(sliding)),
        Op::MaxPool(MaxPool(sliding)) => ("max_pool2d", window(sliding)),
        _ => bail!(Argument, "the operation {op:?} cannot be saved"),
    };
    Ok([("op", Value::Text(name.into()))].into_iter().chain(fields).collect())
}

/// The operation, checked for all that the tensor method which first made it had made sure of.
pub(super) fn restore(saved: &Value, inputs: &[Spec]) -> Result<Op> {
    let (name, Some(first)) = (saved.field::<String>("op")?, inputs.first()) else {
        bail!(File, "an operation has no inputs")
    };
    let within = |axis: usize| first.shape.axis(isize::try_from(axis).unwrap_or(isize::MAX));
    let axis = || within(saved.field("axis")?);
    let size = |size: &Value| match size {
        Value::None => Ok(Size::Rest),
        Value::Map(_) => within(size.field("axis")?).map(Size::Like),
        _ => usize::from_value(size).map(Size::Exactly),
    };
    let sizes = || saved.field::<Vec<Value>>("shape")?.iter().map(size).try_vec();
    let window = || -> Result<_> {
        Ok(Window {
            size: saved.field("size")?,
            strides: saved.field("strides")?,
            dilation: saved.field("dilation")?,
            padding: saved.field("padding")?,
        })
    };
    let all_are = |dtype, count: usize| inputs.iter().take(count).all(|input| input.dtype == dtype);
    // Each with its number of inputs, and whether their types and ranks will do.
    let (op, count, is_sound): (Op, _, _) = match &*name {
        "astype" => (Elementwise::cast(saved.field("dtype")?).into(), 1, true),
        "broadcast_to" => (Broadcast(sizes()?).into(), 1, true),
        "reshape" => (Reshape(sizes()?).into(), 1, true),
        "transpose" => (Transpose(saved.field("order")?).into(), 1, true),
        "slice" => (
            Slice {
                axis: axis()?,
                start: saved.field("start")?,
                stop: saved.field::<Option<_>>("stop")?.unwrap_or(isize::MAX),
            }
            .into(),
            1,
            true,
        ),
        "flip" => (Flip(axis()?).into(), 1, true),
        "pad" => {
            let [before, after] = saved.field("widths")?;
            (
                Pad { axis: axis()?, before, after, value: number_from(&saved.field("value")?)? }.into(),
                1,
                true,
            )
        }
        "concatenate" => (Concatenate(axis()?).into(), inputs.len(), all_are(first.dtype, inputs.len())),
        "take" | "lookup" => (Take { axis: axis()?, from_end: name == "take" }.into(), 2, true),
        "rows_at" => (RowsAt(saved.field("count")?).into(), 2, true),
        "one_hot" => (OneHot(saved.field("count")?).into(), 1, true),
        "cumsum" => (CumulativeSum(axis()?).into(), 1, true),
        "sort" => (Sort.into(), 1, true),
        "softmax" | "log_softmax" => {
            (Softmax { log: name == "log_softmax" }.into(), 1, all_are(DType::F32, 1))
        }
        "cross_entropy" => (CrossEntropy { sparse: false }.into(), 2, all_are(DType::F32, 2)),
        "sparse_cross_entropy" => (CrossEntropy { sparse: true }.into(), 2, all_are(DType::F32, 1)),
        "matmul" => (
            MatMul::default().into(),
            2,
            all_are(DType::F32, 2) && inputs.iter().all(|input| input.shape.rank() >= 2),
        ),
        "conv2d" => (Conv(window()?).into(), 2, all_are(DType::F32, 2)),
        "max_pool2d" => (MaxPool(window()?).into(), 1, all_are(DType::F32, 1)),
        _ if saved.get("axes").is_some() => {
            let ([start, end], reduction): ([usize; 2], _) =
                (saved.field("axes")?, choose("reduction", &name.to_value(), REDUCTIONS)?);
            (
                Reduce { reduction, axes: start..end, keepdims: saved.field("keepdims")? }.into(),
                1,
                start <= end && end <= first.shape.rank(),
            )
        }
        _ => {
            let (function, numbers, mut literals) = (
                choose("operation", &name.to_value(), FUNCTIONS)?,
                saved.field::<Vec<Value>>("numbers")?,
                [None; 3],
            );
            for (literal, saved) in
                literals.iter_mut().zip(&numbers).filter(|(_, saved)| !matches!(saved, Value::None))
            {
                *literal =
                    Some(Literal { value: number_from(saved)?, integer: matches!(saved, Value::Int(_)) });
            }
            let is_sound =
                numbers.len() == function.arity() && (function != Function::Select || literals[0].is_none());
            (
                Elementwise { function, literals }.into(),
                numbers.len() - literals.iter().flatten().count(),
                is_sound,
            )
        }
    };
    ensure!(
        is_sound && inputs.len() == count,
        File,
        "the operation {name:?} cannot take the inputs {inputs:?}"
    );
    Ok(op)
}
