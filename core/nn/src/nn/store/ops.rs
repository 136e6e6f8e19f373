//! The operations that a model's graph can hold, as plain data. The names here are a stored format.

use alloc::{format, string::String, vec, vec::Vec};

use crate::{
    Binary, Reduction, Result, Spec, Unary, Window,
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

/// The operation, if it can take that many inputs of those types. Its shape rule checks the rest.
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
    let op: Op = match &*name {
        "astype" => Elementwise::cast(saved.field("dtype")?).into(),
        "broadcast_to" => Broadcast(sizes()?).into(),
        "reshape" => Reshape(sizes()?).into(),
        "transpose" => Transpose(saved.field("order")?).into(),
        "slice" => {
            let stop = saved.field::<Option<_>>("stop")?.unwrap_or(isize::MAX);
            Slice { axis: axis()?, start: saved.field("start")?, stop }.into()
        }
        "flip" => Flip(axis()?).into(),
        "pad" => {
            let [before, after] = saved.field("widths")?;
            Pad { axis: axis()?, before, after, value: number_from(&saved.field("value")?)? }.into()
        }
        "concatenate" => Concatenate(axis()?).into(),
        "take" | "lookup" => Take { axis: axis()?, from_end: name == "take" }.into(),
        "rows_at" => RowsAt(saved.field("count")?).into(),
        "one_hot" => OneHot(saved.field("count")?).into(),
        "cumsum" => CumulativeSum(axis()?).into(),
        "sort" => Sort.into(),
        "softmax" | "log_softmax" => Softmax { log: name == "log_softmax" }.into(),
        "cross_entropy" => CrossEntropy { sparse: false }.into(),
        "sparse_cross_entropy" => CrossEntropy { sparse: true }.into(),
        "matmul" => MatMul::default().into(),
        "conv2d" => Conv(window()?).into(),
        "max_pool2d" => MaxPool(window()?).into(),
        _ if saved.get("axes").is_some() => {
            let [start, end]: [usize; 2] = saved.field("axes")?;
            let reduction = choose("reduction", &name.to_value(), REDUCTIONS)?;
            Reduce { reduction, axes: start..end, keepdims: saved.field("keepdims")? }.into()
        }
        _ => restore_elementwise(&name, &saved.field::<Vec<Value>>("numbers")?)?.into(),
    };
    ensure!(
        op.signature().operands.accept(inputs),
        File,
        "the operation {name:?} cannot take the inputs {inputs:?}"
    );
    Ok(op)
}

/// `numbers` has a literal, or nothing where there is a tensor, for each operand.
fn restore_elementwise(name: &str, numbers: &[Value]) -> Result<Elementwise> {
    let function = choose("operation", &Value::Text(name.into()), FUNCTIONS)?;
    ensure!(
        numbers.len() == function.arity(),
        File,
        "the operation {name:?} cannot take {} operands",
        numbers.len()
    );
    let mut literals = [None; 3];
    for (literal, saved) in literals.iter_mut().zip(numbers) {
        if !matches!(saved, Value::None) {
            *literal = Some(Literal { value: number_from(saved)?, integer: matches!(saved, Value::Int(_)) });
        }
    }
    Ok(Elementwise { function, literals })
}
