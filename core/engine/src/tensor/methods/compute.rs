//! Elementwise arithmetic and matrix multiplication, as methods and as operators. The methods for
//! single functions, such as `exp` and `add`, come from the table in `op`.

use alloc::vec::Vec;
use core::ops;

use crate::{
    dtype::DType,
    error::Result,
    op::{Binary, Elementwise, Function, Literal, MatMul, Op, Unary},
    shape::{Size, refuse_open_as_number},
    tensor::{Engine, Tensor, TensorExt},
};

/// A tensor, a plain number or a [`Size`]. A number takes the tensor's type where it fits, and an
/// open size is an `int32`.
#[derive(Clone, Debug)]
pub struct Operand(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Tensor(Tensor),
    Number(Literal),
    OpenSize(Size),
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Self {
        Self(Kind::Tensor(tensor))
    }
}

impl From<&Tensor> for Operand {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone().into()
    }
}

impl From<&Self> for Operand {
    fn from(operand: &Self) -> Self {
        operand.clone()
    }
}

macro_rules! numbers {
    ($($type:ty: $integer:literal),+) => {
        $(impl From<$type> for Operand {
            fn from(value: $type) -> Self {
                Self(Kind::Number(Literal { value: value as f64, integer: $integer }))
            }
        })+
    };
}
numbers!(f64: false, f32: false, i32: true, i64: true);

impl From<Size> for Operand {
    fn from(size: Size) -> Self {
        size.fixed().map_or(Self(Kind::OpenSize(size)), Self::from)
    }
}

impl From<&Size> for Operand {
    fn from(size: &Size) -> Self {
        size.clone().into()
    }
}

/// `function` at every position of `x`.
pub fn unary(function: Unary, x: &Tensor) -> Result<Tensor> {
    x.apply(Elementwise::of(Function::Unary(function)))
}

/// `function(a, b)` at every position, where either operand may be a plain number.
pub fn binary(
    engine: &Engine,
    function: Binary,
    a: impl Into<Operand>,
    b: impl Into<Operand>,
) -> Result<Tensor> {
    elementwise(engine, Function::Binary(function), &[a.into(), b.into()])
}

fn elementwise(engine: &Engine, function: Function, operands: &[Operand]) -> Result<Tensor> {
    let (op, inputs) = with_literals(engine, function, operands)?;
    engine.apply(op, &Vec::from_iter(&inputs))
}

/// The operation with the plain numbers among `operands` in it, and the others as its inputs.
pub(super) fn with_literals(
    engine: &Engine,
    function: Function,
    operands: &[Operand],
) -> Result<(Op, Vec<Tensor>)> {
    let mut inputs = Vec::with_capacity(operands.len());
    let mut literals = [None; 3];
    for (operand, literal) in operands.iter().zip(&mut literals) {
        match &operand.0 {
            Kind::Tensor(tensor) => inputs.push(tensor.clone()),
            Kind::OpenSize(size) => inputs.push(engine.size_as_tensor(size.clone())?),
            Kind::Number(number) => *literal = Some(*number),
        }
    }
    if engine.is_tracing() || inputs.iter().any(Tensor::is_symbolic) {
        literals
            .iter()
            .flatten()
            .try_for_each(|literal| refuse_open_as_number(literal.value))?;
    }
    Ok((Elementwise { function, literals }.into(), inputs))
}

impl Tensor {
    /// Each value moved into the range from `low` to `high`.
    pub fn clip(&self, low: impl Into<Operand>, high: impl Into<Operand>) -> Result<Self> {
        self.maximum(low)?.minimum(high)
    }

    /// `a` where this tensor is true or not zero, and `b` elsewhere: NumPy's `where`.
    pub fn select(&self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Self> {
        elementwise(
            self.engine(),
            Function::Select,
            &[self.into(), a.into(), b.into()],
        )
    }

    /// The values as another type. Conversion to an integer drops the fraction and saturates.
    pub fn astype(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            Ok(self.clone())
        } else {
            self.apply(Elementwise::cast(dtype))
        }
    }

    /// The same values in memory of their own, which gradients treat as a constant.
    pub fn stop_gradient(&self) -> Result<Self> {
        self.apply(Elementwise::of(Function::StopGradient))
    }

    /// The matrix product as in NumPy: leading axes are batches and broadcast, and a vector counts
    /// as a row on the left and as a column on the right. Integers give `float32`.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        match (self.rank(), other.rank()) {
            (0, _) | (_, 0) => {
                bail!(
                    Shape,
                    "matmul needs vectors or matrices, not shapes {} and {}",
                    self.shape(),
                    other.shape();
                    "multiply by a single number with *"
                )
            }
            (_, 1) => self.matmul(&other.expand_dims(1)?)?.squeeze_axis(-1),
            (1, _) => self.expand_dims(0)?.matmul(other)?.squeeze_axis(-2),
            _ => self.apply_as_f32(MatMul::default(), &[other]),
        }
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),+) => {
        $(operators!(@ $operator $method, Tensor);
        operators!(@ $operator $method, &Tensor);)+
    };
    (@ $operator:ident $method:ident, $tensor:ty) => {
        impl<T: Into<Operand>> ops::$operator<T> for $tensor {
            type Output = Result<Tensor>;

            fn $method(self, other: T) -> Result<Tensor> {
                binary(&self.engine().clone(), Binary::$operator, self, other)
            }
        }

        impl ops::$operator<$tensor> for f64 {
            type Output = Result<Tensor>;

            fn $method(self, other: $tensor) -> Result<Tensor> {
                binary(&other.engine().clone(), Binary::$operator, self, other)
            }
        }
    };
}
operators!(Add add, Sub sub, Mul mul, Div div);
