//! Arithmetic that treats every position alike, with NumPy's broadcasting.

use alloc::vec::Vec;

use super::{Backward, Rules, Size, one, signature::*};
use crate::{
    DType, Operand, Result, Shape, Spec, Tensor,
    backend::{Formula, Term},
};

pub const SELU_SCALE: f64 = 1.050_700_987_355_480_5;
pub const SELU_ALPHA: f64 = 1.673_263_242_354_377_2;

/// A function of one tensor, for [`Tensor::unary`]. Each is also a method of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Unary {
    Neg,
    Abs,
    Sign,
    Square,
    Sqrt,
    Exp,
    Log,
    Sin,
    Cos,
    Erf,
    Floor,
    Round,
    Relu,
    Elu,
    Selu,
    Sigmoid,
    Tanh,
    Softplus,
}

/// A function of two operands, for [`Engine::binary`](crate::Engine::binary). Each is also a method of [`Tensor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Binary {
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    Unary(Unary),
    Binary(Binary),
    /// The second operand where the first is not zero, and the third elsewhere.
    Select,
    Cast(DType),
    /// A copy that gradients do not pass.
    StopGradient,
}

impl Function {
    pub fn arity(self) -> usize {
        match self {
            Self::Binary(_) => 2,
            Self::Select => 3,
            _ => 1,
        }
    }
}

/// A plain number used as an operand. It needs no buffer.
#[derive(Clone, Copy, Debug)]
pub struct Literal {
    pub value: f64,
    pub integer: bool,
}

impl Literal {
    /// The type of a result that mixes this number with `dtype`.
    fn widen(self, dtype: DType) -> DType {
        let fits = |dtype: DType| self.integer && dtype.round(self.value) == self.value;
        match dtype {
            DType::F16 if self.value.is_finite() && dtype.round(self.value).is_infinite() => DType::F32,
            _ if dtype.is_float() => dtype,
            DType::U8 if fits(dtype) => dtype,
            _ if fits(DType::I32) => DType::I32,
            _ => DType::F32,
        }
    }
}

/// A function whose operands are literals where there are any, and the inputs in order elsewhere.
#[derive(Clone, Debug)]
pub struct Elementwise {
    pub function: Function,
    pub literals: [Option<Literal>; 3],
}

impl Elementwise {
    /// A copy, converted to `dtype`.
    pub fn cast(dtype: DType) -> Self {
        Self { function: Function::Cast(dtype), literals: [None; 3] }
    }

    /// The operands that are not literals.
    fn tensor_count(&self) -> usize {
        self.literals[..self.function.arity()].iter().filter(|literal| literal.is_none()).count()
    }

    /// The type that the operands are brought to. A condition has no say in it.
    pub fn operand_type(&self, inputs: &[Spec]) -> DType {
        let conditions = usize::from(self.function == Function::Select);
        let tensors =
            inputs[conditions..].iter().fold(DType::Bool, |dtype, input| dtype.promote(input.dtype));
        self.literals.iter().flatten().fold(tensors, |dtype, literal| literal.widen(dtype))
    }

    fn result_type(&self, inputs: &[Spec]) -> DType {
        use {Binary::*, Unary::*};
        let dtype = self.operand_type(inputs);
        match self.function {
            Function::Unary(Neg | Square) | Function::Binary(Add | Sub | Mul) => dtype.or_int(),
            Function::Binary(Pow) if self.literals[1].is_some_and(|power| power.value >= 0.0) => {
                dtype.or_int()
            }
            Function::Unary(Abs | Sign | Floor | Round | Relu) | Function::Binary(Maximum | Minimum) => dtype,
            Function::Unary(_) | Function::Binary(Div | Pow) => dtype.or_float(),
            Function::Binary(_) => DType::Bool,
            Function::Select | Function::StopGradient => dtype,
            Function::Cast(dtype) => dtype,
        }
    }

    pub fn write_terms(&self, formula: &mut Formula, inputs: &[Spec], arguments: &[usize]) -> usize {
        let dtype = self.operand_type(inputs);
        let mut arguments = arguments.iter().copied();
        let mut operands = [0; 3];
        for (operand, literal) in operands.iter_mut().zip(self.literals).take(self.function.arity()) {
            *operand = match literal {
                Some(literal) => formula.push(Term::Constant(dtype.round(literal.value))),
                None => arguments.next().unwrap_or_default(),
            };
        }
        match self.function {
            Function::Cast(DType::Bool) => {
                operands[1] = formula.push(Term::Constant(0.0));
                formula.push(Term::Apply(Function::Binary(Binary::NotEqual), operands))
            }
            // Loads and stores convert.
            Function::Cast(_) | Function::StopGradient => operands[0],
            function => formula.push(Term::Apply(function, operands)),
        }
    }
}

impl Rules for Elementwise {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[ANY; 3][..self.tensor_count()]),
            execution: Execution::Elementwise,
            activations: Activations::Passed,
            bfloat16: Bfloat16::Any,
            rows: Rows::Broadcast,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let has_literal_condition = self.function == Function::Select && self.literals[0].is_some();
        ensure!(!has_literal_condition, Argument, "the condition must be a tensor");
        let shape = inputs.iter().try_fold(Shape::SCALAR, |shape, input| {
            shape.broadcast(&input.shape).unwrap_or_else(|| {
                bail!(Shape, "the shapes {shape} and {} cannot be broadcast together", input.shape;
                    "counting from the last axis, sizes must be equal or 1; reshape or expand_dims lines them up")
            })
        })?;
        one(Spec { shape, dtype: self.result_type(inputs) })
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        let (g, y) = (&at.grad()?.upcast()?, &at.outputs[0]);
        let mut tensors = at.inputs.iter();
        let mut operand = |i: usize| match self.literals[i] {
            Some(literal) => Operand::from(literal.value),
            None => tensors.next().map_or(Operand::from(0.0), Operand::from),
        };
        let (a, b) = (&operand(0), &operand(1));
        let position = (0..3).filter(|&i| self.literals[i].is_none()).nth(input);
        match self.function {
            Function::Unary(function) => unary_gradient(function, &at.inputs[0].upcast()?, &y.upcast()?, g),
            Function::Binary(function) => binary_gradient(function, a, b, position == Some(0), y, g),
            Function::Select if position == Some(1) => at.inputs[0].select(g, 0).map(Some),
            Function::Select if position == Some(2) => at.inputs[0].select(0, g).map(Some),
            Function::Cast(_) => Ok(Some(g.clone())),
            Function::Select | Function::StopGradient => Ok(None),
        }
    }
}

/// Activations use their output `y` where they can, so that `x` need not be kept.
fn unary_gradient(function: Unary, x: &Tensor, y: &Tensor, g: &Tensor) -> Result<Option<Tensor>> {
    match function {
        Unary::Sign | Unary::Floor | Unary::Round => return Ok(None),
        Unary::Neg => g.neg(),
        Unary::Abs => g * x.sign()?,
        Unary::Square => g * x.mul(2.0)?,
        Unary::Sqrt => g / y.mul(2.0)?,
        Unary::Exp => g * y,
        Unary::Log => g / x,
        Unary::Sin => g * x.cos()?,
        Unary::Cos => g * x.sin()?.neg()?,
        Unary::Erf => g * x.square()?.neg()?.exp()?.mul(core::f64::consts::FRAC_2_SQRT_PI)?,
        Unary::Relu => y.greater(0.0)?.select(g, 0.0),
        Unary::Elu => g * y.greater(0.0)?.select(1.0, y.add(1.0)?)?,
        Unary::Selu => g * y.greater(0.0)?.select(SELU_SCALE, y.add(SELU_SCALE * SELU_ALPHA)?)?,
        Unary::Sigmoid => g * y.mul((1.0 - y)?)?,
        Unary::Tanh => g * (1.0 - y.square()?)?,
        Unary::Softplus => g * x.sigmoid()?,
    }
    .map(Some)
}

/// The gradient for `a` if `first`, and for `b` otherwise.
fn binary_gradient(
    function: Binary,
    a: &Operand,
    b: &Operand,
    first: bool,
    y: &Tensor,
    g: &Tensor,
) -> Result<Option<Tensor>> {
    use Binary::*;
    let of = |function, a: &Operand, b: Operand| g.engine().binary(function, a, b);
    let to_the_winner = |a_wins: Tensor| if first { a_wins.select(g, 0.0) } else { a_wins.select(0.0, g) };
    match (function, first) {
        (Add, _) | (Sub, true) => Ok(g.clone()),
        (Sub, false) => g.neg(),
        (Mul, _) => g * if first { b } else { a },
        (Div, true) => g / b,
        (Div, false) => g.mul(y)?.neg()? / b,
        (Pow, true) => {
            // Lowering a power of zero would give 0 * inf at a = 0.
            let lowered = of(Sub, b, of(NotEqual, b, 0.0.into())?.into())?;
            g.mul(b)? * of(Pow, a, lowered.into())?
        }
        (Pow, false) => g.mul(y)? * of(Equal, a, 0.0.into())?.select(1.0, a)?.log()?,
        (Maximum, _) => to_the_winner(of(GreaterEqual, a, b.into())?),
        (Minimum, _) => to_the_winner(of(LessEqual, a, b.into())?),
        (Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual, _) => return Ok(None),
    }
    .map(Some)
}

/// Repeats a tensor along new axes, and along axes of size one.
#[derive(Clone, Debug)]
pub struct Broadcast(pub Vec<Size>);

impl Rules for Broadcast {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[ANY]),
            execution: Execution::Elementwise,
            activations: Activations::Passed,
            bfloat16: Bfloat16::Any,
            rows: Rows::Broadcast,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let from = inputs[0].shape;
        let shape = Size::resolve(&self.0, &from)?;
        ensure!(from.broadcast(&shape) == Some(Ok(shape)), Shape, "the shape {from} cannot be broadcast to {shape}";
            "counting from the last axis, each size must be 1 or already the one asked for");
        one(inputs[0].with_shape(shape))
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        at.grad().map(Some)
    }
}

/// A tensor with one value everywhere.
#[derive(Clone, Debug)]
pub struct Fill {
    pub spec: Spec,
    pub value: f64,
}

impl Rules for Fill {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[]),
            execution: Execution::Elementwise,
            activations: Activations::Passed,
            bfloat16: Bfloat16::Any,
            rows: Rows::Independent,
        }
    }

    fn outputs(&self, _: &[Spec]) -> Result<Vec<Spec>> {
        one(self.spec)
    }

    fn gradient(&self, _: &Backward, _: usize) -> Result<Option<Tensor>> {
        Ok(None)
    }
}
