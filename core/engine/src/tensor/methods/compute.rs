//! Elementwise arithmetic and the matrix product, as methods and as operators.

use alloc::vec::Vec;
use core::ops;

use crate::{
    Binary, DType, Engine, Result, Tensor, Unary,
    op::{Elementwise, Function, Literal, MatMul, Op},
    order::TryVec,
};

/// A tensor or a plain number. A number takes the tensor's type where it fits.
#[derive(Clone, Debug)]
pub struct Operand(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Tensor(Tensor),
    Number(Literal),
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

impl Engine {
    /// `function(a, b)` at every position, where either operand may be a plain number.
    #[doc(hidden)]
    pub fn binary(&self, function: Binary, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Tensor> {
        self.elementwise(Function::Binary(function), &[a.into(), b.into()])
    }

    fn elementwise(&self, function: Function, operands: &[Operand]) -> Result<Tensor> {
        let (op, inputs) = split(function, operands);
        self.apply(op, &inputs)
    }
}

/// The operation with the plain numbers among `operands` in it, and the tensors.
fn split(function: Function, operands: &[Operand]) -> (Op, Vec<&Tensor>) {
    let (mut inputs, mut literals) = (Vec::with_capacity(operands.len()), [None; 3]);
    for (operand, literal) in operands.iter().zip(&mut literals) {
        match &operand.0 {
            Kind::Tensor(tensor) => inputs.push(tensor),
            Kind::Number(number) => *literal = Some(*number),
        }
    }
    (Elementwise { function, literals }.into(), inputs)
}

macro_rules! unary_methods {
    ($($name:ident $function:ident $doc:literal,)+) => {
        $(#[doc = $doc]
        pub fn $name(&self) -> Result<Self> {
            self.unary(Unary::$function)
        })+
    };
}

macro_rules! binary_methods {
    ($($name:ident $function:ident $doc:literal,)+) => {
        $(#[doc = $doc]
        pub fn $name(&self, other: impl Into<Operand>) -> Result<Self> {
            self.engine().binary(Binary::$function, self, other)
        })+
    };
}

impl Tensor {
    /// Becomes `function(self, other)`, as `+=` does. Where nothing else can see a large tensor, the
    /// result takes its memory.
    #[doc(hidden)]
    pub fn combine(&mut self, function: Binary, other: impl Into<Operand>) -> Result<()> {
        let other = other.into();
        // Integer arithmetic can overflow, which must leave the tensor as it was.
        let is_alone = self.spec().bytes() >= 1 << 16 && self.dtype().is_float() && self.is_only_handle();
        let (engine, operands) = (self.engine(), [Operand::from(&*self), other]);
        let (op, inputs) = split(Function::Binary(function), &operands);
        let is_reusable = is_alone
            && inputs.iter().all(|input| input.engine() == engine && input.is_plain())
            && !engine.is_recording()
            && engine.0.tape.borrow().is_none()
            && op.outputs(&inputs.iter().map(|input| input.spec()).collect::<Vec<_>>())? == [self.spec()];
        *self = match is_reusable {
            true => engine.run_in_place(&op, &inputs)?,
            false => engine.apply(op, &inputs)?,
        };
        Ok(())
    }

    /// `function` at every position.
    #[doc(hidden)]
    pub fn unary(&self, function: Unary) -> Result<Self> {
        self.apply(Elementwise { function: Function::Unary(function), literals: [None; 3] })
    }

    unary_methods! {
        neg Neg "`-x`",
        abs Abs "The distance from zero.",
        sign Sign "-1, 0 or 1.",
        square Square "`x * x`",
        sqrt Sqrt "The square root.",
        exp Exp "`e` to the power of `x`.",
        log Log "The natural logarithm.",
        sin Sin "The sine, of radians.",
        cos Cos "The cosine, of radians.",
        erf Erf "The error function.",
        floor Floor "The whole number at or below `x`.",
        round Round "The nearest whole number; halves go to the even one.",
        relu Relu "`max(x, 0)`",
        elu Elu "`x` above zero, and `exp(x) - 1` elsewhere.",
        selu Selu "The scaled ELU that keeps activations normalised.",
        sigmoid Sigmoid "`1 / (1 + exp(-x))`",
        tanh Tanh "The hyperbolic tangent.",
        softplus Softplus "`log(1 + exp(x))`",
    }

    binary_methods! {
        add Add "`self + other`. `uint8` and `bool` widen to `int32`, and a result that does not fit in that is an error.",
        sub Sub "`self - other`",
        mul Mul "`self * other`",
        div Div "`self / other`. Integers give `float32`.",
        pow Pow "`self` to the power of `other`.",
        maximum Maximum "The larger of the two, or NaN if either is.",
        minimum Minimum "The smaller of the two, or NaN if either is.",
        equal Equal "`self == other`, as `bool`.",
        not_equal NotEqual "`self != other`, as `bool`.",
        less Less "`self < other`, as `bool`.",
        less_equal LessEqual "`self <= other`, as `bool`.",
        greater Greater "`self > other`, as `bool`.",
        greater_equal GreaterEqual "`self >= other`, as `bool`.",
    }

    /// Each value moved into the range from `low` to `high`.
    pub fn clip(&self, low: impl Into<Operand>, high: impl Into<Operand>) -> Result<Self> {
        self.maximum(low)?.minimum(high)
    }

    /// `a` where this tensor is true or not zero, and `b` elsewhere: NumPy's `where`.
    pub fn select(&self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Self> {
        self.engine().elementwise(Function::Select, &[self.into(), a.into(), b.into()])
    }

    /// The values as another type. Conversion to an integer drops the fraction and saturates.
    pub fn astype(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() { Ok(self.clone()) } else { self.apply(Elementwise::cast(dtype)) }
    }

    /// The same values in memory of their own, which gradients treat as a constant.
    pub fn stop_gradient(&self) -> Result<Self> {
        self.apply(Elementwise { function: Function::StopGradient, literals: [None; 3] })
    }

    /// The matrix product as in NumPy: leading axes are batches and broadcast, and a vector counts
    /// as a row on the left and as a column on the right. Integers give `float32`.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        match (self.rank(), other.rank()) {
            (0, _) | (_, 0) => {
                bail!(Shape, "matmul needs vectors or matrices, not shapes {} and {}", self.shape(), other.shape();
                    "multiply by a single number with *")
            }
            (_, 1) => self.matmul(&other.expand_dims(1)?)?.squeeze_axis(-1),
            (1, _) => self.expand_dims(0)?.matmul(other)?.squeeze_axis(-2),
            _ => self.apply_as_f32(MatMul::default(), &[other]),
        }
    }

    /// As `float32` if it is of half precision, and otherwise as it is.
    pub(crate) fn upcast(&self) -> Result<Self> {
        if self.dtype().is_half() { self.astype(DType::F32) } else { Ok(self.clone()) }
    }

    /// Applies a function of several steps so that a half-precision tensor is rounded only at the end.
    pub(crate) fn in_full_precision(&self, function: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        let result = function(&self.upcast()?)?;
        if self.dtype().is_half() { result.astype(self.dtype()) } else { Ok(result) }
    }

    /// Applies an operation whose kernel is `float32`, and returns to 16 bits if all inputs had them.
    pub(crate) fn apply_as_f32(&self, op: impl Into<crate::op::Op>, others: &[&Self]) -> Result<Self> {
        let dtype = others.iter().fold(self.dtype(), |dtype, other| dtype.promote(other.dtype()));
        let others = others.iter().map(|other| other.astype(DType::F32)).try_vec()?;
        self.astype(DType::F32)?.apply_with(op, &others.iter().collect::<Vec<_>>())?.astype(dtype.or_float())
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
                self.engine().clone().binary(Binary::$operator, self, other)
            }
        }

        impl ops::$operator<$tensor> for f64 {
            type Output = Result<Tensor>;

            fn $method(self, other: $tensor) -> Result<Tensor> {
                other.engine().clone().binary(Binary::$operator, self, other)
            }
        }
    };
}
operators!(Add add, Sub sub, Mul mul, Div div);
