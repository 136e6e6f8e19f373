//! The `keras.ops` functions and Python operators that a functional model may have between its
//! layers.

use nnscript_core::config::{OneOrMore, Value};
use nnscript_core::nn::Activation;
use nnscript_core::{DType, Engine, Operand, Reduction, Result, Tensor};
use nnscript_engine::op::{self, Binary, Unary};
use nnscript_nn::binding::{Setting, same_name};
use serde_json::Value as Json;

use super::{class_of, invalid, items, options, shown};
use crate::names;

const UNARY: &[(&str, Unary)] = {
    use Unary::*;
    &[
        ("Negative", Neg),
        ("Absolute", Abs),
        ("Abs", Abs),
        ("Sign", Sign),
        ("Square", Square),
        ("Sqrt", Sqrt),
        ("Exp", Exp),
        ("Log", Log),
        ("Sin", Sin),
        ("Cos", Cos),
        ("Erf", Erf),
        ("Floor", Floor),
    ]
};

const BINARY: &[(&str, Binary)] = {
    use Binary::*;
    &[
        ("Add", Add),
        ("Subtract", Sub),
        ("Multiply", Mul),
        ("Divide", Div),
        ("TrueDivide", Div),
        ("Power", Pow),
        ("Maximum", Maximum),
        ("Minimum", Minimum),
        ("Equal", Equal),
        ("NotEqual", NotEqual),
        ("Less", Less),
        ("LessEqual", LessEqual),
        ("Greater", Greater),
        ("GreaterEqual", GreaterEqual),
    ]
};

const REDUCTIONS: &[(&str, Reduction)] = &[
    ("Sum", Reduction::Sum),
    ("Mean", Reduction::Mean),
    ("Max", Reduction::Max),
    ("Min", Reduction::Min),
];

/// The options that are read, for the operations that have any. Any other that is set is an error.
const OPTIONS: &[(&str, &[&str])] = &[
    ("Sum Mean Max Min Any All", &["axis", "keepdims"]),
    (
        "Concatenate Stack ExpandDims Squeeze Flip Softmax LogSoftmax",
        &["axis"],
    ),
    ("Reshape", &["newshape"]),
    ("Transpose", &["axes"]),
    ("Clip", &["x_min", "x_max"]),
    ("Cast", &["dtype"]),
];

pub(super) fn is_operation(entry: &Json) -> bool {
    entry["module"]
        .as_str()
        .is_some_and(|module| module.starts_with("keras.src.ops"))
}

fn lookup<T: Copy>(table: &[(&str, T)], class: &str) -> Option<T> {
    table
        .iter()
        .find(|(name, _)| same_name(name, class))
        .map(|&(_, item)| item)
}

/// A number, or arrays of them.
pub(super) fn constant(engine: &Engine, value: &Json) -> Result<Tensor> {
    let plain = options::plain(value)?;
    let mut shape = Vec::new();
    let mut first = &plain;
    while let Value::List(items) = first {
        shape.push(items.len());
        first = items.first().unwrap_or(&Value::None);
    }
    let number = |value: &Value| {
        if let Value::Bool(flag) = value {
            Ok(f64::from(*flag))
        } else {
            f64::from_value(value)
        }
    };
    let numbers = options::flattened(plain)
        .iter()
        .map(|value| Ok(number(value)? as f32))
        .collect::<Result<Vec<_>>>()?;
    engine
        .tensor(shape, &numbers)?
        .astype(options::dtype(&value["config"]["dtype"])?)
}

pub(super) fn apply<'a>(
    engine: &Engine,
    entry: &Json,
    call: &'a Json,
    tensors: &dyn Fn(&'a Json) -> Result<Vec<Tensor>>,
) -> Result<Tensor> {
    let class = class_of(entry);
    let config = &entry["config"];
    let lacking = |what: String| {
        invalid(format!(
            "the operation {}{what} is not implemented",
            names::quoted(class)
        ))
    };
    let read = OPTIONS
        .iter()
        .find(|(classes, _)| classes.split(' ').any(|name| name == class))
        .map_or(&[][..], |it| it.1);
    for (key, value) in config
        .as_object()
        .into_iter()
        .flatten()
        .chain(call["kwargs"].as_object().into_iter().flatten())
    {
        let is_policy = key == "dtype" && value.is_object();
        if !(read.contains(&key.as_str()) && config[key] == *value
            || key == "name"
            || is_policy
            || value.is_null())
        {
            return Err(lacking(format!(
                " with {} = {}",
                key.escape_debug(),
                shown(value)
            )));
        }
    }

    let argument = |index: usize| {
        items(&call["args"])
            .and_then(|all| all.get(index))
            .unwrap_or(&Json::Null)
    };
    let tensor = |index| match <[_; 1]>::try_from(tensors(argument(index))?) {
        Ok([tensor]) => Ok(tensor),
        Err(_) => Err(invalid(format!("its argument {index} is not one tensor"))),
    };
    let operand = |index| match (argument(index).as_i64(), argument(index).as_f64()) {
        (Some(whole), _) => Ok(Operand::from(whole)),
        (_, Some(number)) => Ok(number.into()),
        _ => tensor(index).map(Operand::from),
    };
    let option = |key: &str| options::plain(&config[key]);
    let axis = || isize::from_value(&option("axis")?);
    let keepdims = config["keepdims"] == true;
    let axes = || match OneOrMore::<isize>::from_value(&option("axis")?)?.0 {
        axes if axes.is_empty() => tensor(0).map(|x| x.axes()),
        axes => Ok(axes),
    };
    let flag = |index| tensor(index)?.astype(DType::Bool);

    if let Some(function) = lookup(BINARY, class) {
        return op::binary(engine, function, operand(0)?, operand(1)?);
    }
    if let Some(function) = lookup(UNARY, class) {
        return op::unary(function, &tensor(0)?);
    }
    if let Some(reduction) = lookup(REDUCTIONS, class) {
        return tensor(0)?.reduce(reduction, axes()?, keepdims);
    }
    match class {
        "Any" => tensor(0)?.any(axes()?, keepdims),
        "All" => tensor(0)?.all(axes()?, keepdims),
        "LogicalAnd" => flag(0)?.minimum(flag(1)?),
        "LogicalOr" => flag(0)?.maximum(flag(1)?),
        "LogicalNot" => tensor(0)?.equal(0),
        "Where" => tensor(0)?.select(operand(1)?, operand(2)?),
        "Clip" => tensor(0)?.clip(
            f64::from_value(&option("x_min")?)?,
            f64::from_value(&option("x_max")?)?,
        ),
        "Cast" => tensor(0)?.astype(options::dtype(&config["dtype"])?),
        "StopGradient" => tensor(0)?.stop_gradient(),
        "Matmul" => tensor(0)?.matmul(&tensor(1)?),
        "Softmax" => tensor(0)?.softmax(axis()?),
        "LogSoftmax" => tensor(0)?.log_softmax(axis()?),
        "Concatenate" => Tensor::concatenate(&tensors(argument(0))?, axis()?),
        "Stack" => Tensor::stack(&tensors(argument(0))?, axis()?),
        "ExpandDims" => tensor(0)?.expand_dims(axis()?),
        "Squeeze" => tensor(0)?.squeeze_axis(axis()?),
        "Flip" => axes()?
            .into_iter()
            .try_fold(tensor(0)?, |x, axis| x.flip(axis)),
        "Reshape" => tensor(0)?.reshape(Vec::from_value(&option("newshape")?)?),
        "Transpose" if config["axes"].is_null() => {
            tensor(0)?.permute(Vec::from_iter(tensor(0)?.axes().into_iter().rev()))
        }
        "Transpose" => tensor(0)?.permute(Vec::from_value(&option("axes")?)?),
        "GetItem" => subscript(tensor(0)?, argument(1)),
        _ => lookup(Activation::ALL, class)
            .ok_or_else(|| lacking(String::new()))?
            .apply(&tensor(0)?),
    }
}

/// Python's `x[..]`, with numbers, slices, `None` and `...`.
fn subscript(mut x: Tensor, key: &Json) -> Result<Tensor> {
    let keys = items(key).unwrap_or(std::slice::from_ref(key));
    let mut axis = 0;
    for (place, key) in keys.iter().enumerate() {
        let bound = |name| Option::<isize>::from_value(&options::plain(&key["config"][name])?);
        match (
            class_of(key),
            key.as_i64().and_then(|index| isize::try_from(index).ok()),
        ) {
            (_, Some(index)) => x = x.index(axis, index)?,
            ("__ellipsis__", _) => {
                axis = x.rank() as isize
                    - keys[place + 1..]
                        .iter()
                        .filter(|key| !key.is_null())
                        .count() as isize
            }
            ("__slice__", _) => {
                x = match (bound("start")?, bound("stop")?, bound("step")?.unwrap_or(1)) {
                    (None, None, 1) => x,
                    (None, None, -1) => x.flip(axis)?,
                    (start, None, 1) => x.slice(axis, start.unwrap_or(0)..)?,
                    (start, Some(stop), 1) => x.slice(axis, start.unwrap_or(0)..stop)?,
                    (.., step) => {
                        return Err(invalid(format!(
                            "a slice with the step {step} is not implemented"
                        )));
                    }
                };
                axis += 1;
            }
            _ if key.is_null() => (x, axis) = (x.expand_dims(axis)?, axis + 1),
            _ => {
                return Err(invalid(format!(
                    "indexing with {} is not implemented",
                    shown(key)
                )));
            }
        }
    }
    Ok(x)
}
