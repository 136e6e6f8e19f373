//! The `keras.ops` functions and Python operators that a functional model may have between its
//! layers.

use std::cell::RefCell;

use nnscript_core::config::{OneOrMore, Value};
use nnscript_core::nn::Activation;
use nnscript_core::{DType, Engine, Error, Operand, Reduction, Result, Size, Sizes, Tensor, ops};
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
    ("Var", Reduction::Variance),
    ("Max", Reduction::Max),
    ("Min", Reduction::Min),
];

type Function = fn(&Tensor) -> Result<Tensor>;

/// Those that are composed of several of the engine's operations.
const COMPOSED: &[(&str, Function)] = &[
    ("Ceil", ops::ceil),
    ("Trunc", ops::trunc),
    ("Reciprocal", ops::reciprocal),
    ("Rsqrt", ops::rsqrt),
    ("Log2", ops::log2),
    ("Log10", ops::log10),
    ("Log1p", ops::log1p),
    ("Expm1", ops::expm1),
    ("Tan", ops::tan),
    ("Sinh", ops::sinh),
    ("Cosh", ops::cosh),
    ("Arcsin", ops::arcsin),
    ("Arccos", ops::arccos),
    ("Arctan", ops::arctan),
    ("Arctanh", ops::arctanh),
    ("Isnan", ops::isnan),
    ("Isinf", ops::isinf),
    ("Isfinite", ops::isfinite),
    ("StopGradient", Tensor::stop_gradient),
];

type Combination = fn(&Tensor, &Tensor) -> Result<Tensor>;

const COMBINATIONS: &[(&str, Combination)] = &[
    ("Matmul", Tensor::matmul),
    ("Dot", ops::dot),
    ("Outer", ops::outer),
    ("Mod", ops::remainder),
    ("FloorDivide", ops::floor_divide),
    ("DivideNoNan", ops::divide_no_nan),
    ("Logaddexp", ops::logaddexp),
    ("Arctan2", ops::arctan2),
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
) -> Result<Vec<Tensor>> {
    // A few options come with the call.
    let mut config = entry["config"].as_object().cloned().unwrap_or_default();
    config.extend(call["kwargs"].as_object().cloned().unwrap_or_default());
    let operation = Operation {
        engine,
        class: class_of(entry),
        config: &config.into(),
        arguments: items(&call["args"]).unwrap_or_default(),
        tensors,
        read: RefCell::new(vec!["name"]),
    };
    let outputs = operation.outputs()?;
    for (key, value) in operation.config.as_object().into_iter().flatten() {
        let is_read = operation.read.borrow().contains(&key.as_str());
        let is_policy = key == "dtype" && value.is_object();
        if !(is_read || is_policy || value.is_null() || is_default(key, value)) {
            let key = key.escape_debug();
            return Err(operation.lacking(&format!(" with {key} = {}", shown(value))));
        }
    }
    Ok(outputs)
}

/// For the options that are implemented only as they are by default.
fn is_default(key: &str, value: &Json) -> bool {
    match key {
        "keepdims" | "sparse" | "ragged" => value == false,
        "sorted" | "is_stable" => value == true,
        "decimals" => value == 0,
        "alpha" => value == 1.0,
        _ => false,
    }
}

/// One call of an operation.
struct Operation<'a, 'file> {
    engine: &'a Engine,
    class: &'a str,
    config: &'a Json,
    arguments: &'file [Json],
    tensors: &'a dyn Fn(&'file Json) -> Result<Vec<Tensor>>,
    /// The options that have been looked at. Any other that is set is an error.
    read: RefCell<Vec<&'static str>>,
}

impl<'file> Operation<'_, 'file> {
    fn lacking(&self, what: &str) -> Error {
        invalid(format!(
            "the operation {}{what} is not implemented",
            names::quoted(self.class)
        ))
    }

    fn argument(&self, index: usize) -> &'file Json {
        self.arguments.get(index).unwrap_or(&Json::Null)
    }

    fn tensor(&self, index: usize) -> Result<Tensor> {
        let argument = self.argument(index);
        if let Some(number) = argument.as_f64() {
            let dtype = if argument.is_f64() {
                DType::F32
            } else {
                DType::I32
            };
            return self.engine.full([], number, dtype);
        }
        match <[_; 1]>::try_from((self.tensors)(argument)?) {
            Ok([tensor]) => Ok(tensor),
            Err(_) => Err(invalid(format!("its argument {index} is not one tensor"))),
        }
    }

    fn operand(&self, index: usize) -> Result<Operand> {
        let argument = self.argument(index);
        match (argument.as_i64(), argument.as_f64()) {
            (Some(whole), _) => Ok(whole.into()),
            (_, Some(number)) => Ok(number.into()),
            _ => self.tensor(index).map(Operand::from),
        }
    }

    fn raw(&self, key: &'static str) -> &Json {
        self.read.borrow_mut().push(key);
        &self.config[key]
    }

    fn option<T: Setting>(&self, key: &'static str) -> Result<T> {
        T::from_value(&options::plain(self.raw(key))?).map_err(|error| error.within(key))
    }

    fn axis(&self) -> Result<isize> {
        self.option("axis")
    }

    /// By default, all those of `x`.
    fn axes(&self, x: &Tensor) -> Result<Vec<isize>> {
        let axes = self.option::<OneOrMore<isize>>("axis")?.0;
        Ok(if axes.is_empty() { x.axes() } else { axes })
    }

    fn keepdims(&self) -> bool {
        self.raw("keepdims") == true
    }

    /// `x` in the type that the option `dtype` names, if it names one.
    fn cast(&self, x: Tensor) -> Result<Tensor> {
        match self.raw("dtype") {
            dtype @ Json::String(_) => x.astype(options::dtype(dtype)?),
            _ => Ok(x),
        }
    }

    fn outputs(&self) -> Result<Vec<Tensor>> {
        if let Some(function) = lookup(BINARY, self.class) {
            let result = op::binary(self.engine, function, self.operand(0)?, self.operand(1)?);
            return Ok(vec![result?]);
        }
        let list = || (self.tensors)(self.argument(0));
        let output = match self.class {
            "Concatenate" => Tensor::concatenate(&list()?, self.axis()?),
            "Stack" => Tensor::stack(&list()?, self.axis()?),
            "Einsum" => {
                let operands = (0..self.arguments.len()).map(|index| self.tensor(index));
                let operands = operands.collect::<Result<Vec<_>>>()?;
                ops::einsum(&self.option::<String>("subscripts")?, &operands)
            }
            "Split" => return self.split(&self.tensor(0)?),
            "TopK" => {
                return Ok(<[_; 2]>::from(ops::top_k(&self.tensor(0)?, self.option("k")?)?).into());
            }
            _ => self.of_tensor(self.tensor(0)?),
        };
        Ok(vec![output?])
    }

    fn split(&self, x: &Tensor) -> Result<Vec<Tensor>> {
        const KEY: &str = "indices_or_sections";
        if self.config[KEY].is_number() {
            return ops::split(x, self.option(KEY)?, self.axis()?);
        }
        let cuts = self.option::<Vec<usize>>(KEY)?.into_iter().map(Size::from);
        ops::split_at(x, &Vec::from_iter(cuts), self.axis()?)
    }

    /// For those that give one tensor, and whose first argument is `x`.
    fn of_tensor(&self, x: Tensor) -> Result<Tensor> {
        let class = self.class;
        if let Some(function) = lookup(UNARY, class) {
            return op::unary(function, &x);
        }
        if let Some(function) = lookup(COMPOSED, class) {
            return function(&x);
        }
        if let Some(function) = lookup(COMBINATIONS, class) {
            return function(&x, &self.tensor(1)?);
        }
        if let Some(reduction) = lookup(REDUCTIONS, class) {
            return x.reduce(reduction, self.axes(&x)?, self.keepdims());
        }
        let flags = |index| self.tensor(index)?.astype(DType::Bool);
        match class {
            "Any" => x.any(self.axes(&x)?, self.keepdims()),
            "All" => x.all(self.axes(&x)?, self.keepdims()),
            "Prod" => ops::prod(&x, &self.axes(&x)?, self.keepdims()),
            "Logsumexp" => ops::logsumexp(&x, &self.axes(&x)?, self.keepdims()),
            "Std" => x.std_over(self.axes(&x)?, self.keepdims()),

            "Norm" => {
                let order = self.option::<Option<f64>>("ord")?;
                ops::norm(&x, order.unwrap_or(2.0), &[self.axis()?], self.keepdims())
            }
            "Normalize" => {
                let epsilon = self.option::<Option<f64>>("epsilon")?;
                ops::normalize(
                    &x,
                    self.option("order")?,
                    &self.axes(&x)?,
                    epsilon.unwrap_or(1e-7),
                )
            }
            "Argmax" => x.argmax(self.axis()?),
            "Argmin" => x.argmin(self.axis()?),
            "Cumsum" => x.cumsum(self.axis()?),
            "Sort" => x.sort(self.axis()?),
            "Argsort" => x.argsort(self.axis()?),
            "Softmax" => x.softmax(self.axis()?),
            "LogSoftmax" => x.log_softmax(self.axis()?),
            "LogicalAnd" => flags(0)?.minimum(flags(1)?),
            "LogicalOr" => flags(0)?.maximum(flags(1)?),
            "LogicalNot" => x.equal(0),
            "Where" => x.select(self.operand(1)?, self.operand(2)?),
            "Clip" => x.clip(self.option::<f64>("x_min")?, self.option::<f64>("x_max")?),
            "Round" => x.round(),
            "Cast" | "ConvertToTensor" => self.cast(x),
            "ZerosLike" => self.cast(x.zeros_like()?),
            "OnesLike" => self.cast(self.engine.full(x.sizes(), 1.0, x.dtype())?),
            "Gelu" if self.raw("approximate") == true => ops::gelu_tanh(&x),
            "LeakyRelu" => {
                let slope = self.option::<f64>("negative_slope")?;
                x.greater_equal(0)?.select(&x, x.mul(slope)?)
            }
            _ => match lookup(Activation::ALL, class) {
                Some(activation) => activation.apply(&x),
                None => self.rearranged(x),
            },
        }
    }

    /// For those that only move the elements of `x`.
    fn rearranged(&self, x: Tensor) -> Result<Tensor> {
        match self.class {
            "ExpandDims" => x.expand_dims(self.axis()?),
            "Squeeze" => match &self.option::<OneOrMore<isize>>("axis")?.0[..] {
                &[axis] => x.squeeze_axis(axis),
                _ => Err(self.lacking(" on other than one axis")),
            },
            "Flip" => self
                .axes(&x)?
                .into_iter()
                .try_fold(x, |x, axis| x.flip(axis)),
            "Reshape" => x.reshape(self.option::<Vec<isize>>("newshape")?),
            "Transpose" => match self.option::<Option<Vec<isize>>>("axes")? {
                Some(axes) => x.permute(axes),
                None => x.permute(Vec::from_iter(x.axes().into_iter().rev())),
            },
            "Swapaxes" => ops::swapaxes(&x, self.option("axis1")?, self.option("axis2")?),
            "Moveaxis" => ops::moveaxis(&x, self.option("source")?, self.option("destination")?),
            "BroadcastTo" => self.broadcast(&x),
            "Tile" => x.tile(self.option::<Vec<usize>>("repeats")?),
            "Repeat" => ops::repeat(&x, self.option::<usize>("repeats")?, self.axis()?),
            "Roll" => ops::roll(&x, self.option::<isize>("shift")?, self.axis()?),
            "Tril" => ops::tril(&x, self.option::<isize>("k")? as i32),
            "Triu" => ops::triu(&x, self.option::<isize>("k")? as i32),
            "Pad" => self.padded(&x),
            "Take" => x.take(&self.tensor(1)?, self.axis()?),
            "TakeAlongAxis" => ops::take_along_axis(&x, &self.tensor(1)?, self.axis()?),
            "GetItem" => subscript(x, self.argument(1)),
            _ => Err(self.lacking("")),
        }
    }

    /// An axis that is open in the shape keeps its size.
    fn broadcast(&self, x: &Tensor) -> Result<Tensor> {
        let shape = self.option::<Vec<Option<usize>>>("shape")?;
        let shape = Vec::from_iter(shape.into_iter().map(|size| size.unwrap_or(1)));
        let sizes = x.sizes().broadcast(&Sizes::new(shape)?);
        x.broadcast_to(sizes.ok_or_else(|| invalid("its shapes cannot be broadcast"))??)
    }

    fn padded(&self, x: &Tensor) -> Result<Tensor> {
        let widths = self.option::<Vec<[usize; 2]>>("pad_width")?;
        match self.raw("mode") {
            mode if mode == "constant" => {
                let value = self.option::<Option<f64>>("constant_values")?;
                x.pad(widths, value.or(self.argument(1).as_f64()).unwrap_or(0.0))
            }
            _ => {
                let widths = Vec::from_iter(widths.into_iter().map(|pair| pair.map(Size::from)));
                ops::pad_from_edges(x, &widths, self.option("mode")?)
            }
        }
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
                let [start, stop] = [bound("start")?, bound("stop")?].map(|it| it.map(Size::from));
                x = match bound("step")?.unwrap_or(1) {
                    1 if start.is_none() && stop.is_none() => x,
                    step => ops::strided_slice(&x, axis, start, stop, step)?,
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
