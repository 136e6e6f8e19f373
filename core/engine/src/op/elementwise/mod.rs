//! Arithmetic that treats every position alike, with NumPy's broadcasting.

mod table;

use alloc::vec::Vec;

pub use table::{Binary, SELU_ALPHA, SELU_SCALE, Unary};

use super::{rules::*, *};
use crate::{dtype::DType, shape::Sizes, tensor::Operand};

/// What an [`Elementwise`] operation computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    /// A function of one operand.
    Unary(Unary),
    /// A function of two.
    Binary(Binary),
    /// The second operand where the first is not zero, and the third elsewhere.
    Select,
    /// A copy as this type.
    Cast(DType),
    /// A copy that gradients do not pass.
    StopGradient,
}

/// How a function's result type follows from the type of its operands.
#[derive(Clone, Copy)]
enum ResultType {
    Same,
    AtLeastInt32,
    Float,
    Bool,
    /// As `AtLeastInt32` for a plain exponent that is not negative, and otherwise as `Float`.
    Power,
}

impl Function {
    /// The number of its operands.
    pub fn arity(self) -> usize {
        match self {
            Self::Unary(_) | Self::Cast(_) | Self::StopGradient => 1,
            Self::Binary(_) => 2,
            Self::Select => 3,
        }
    }
}

/// A plain number used as an operand. It needs no buffer.
#[derive(Clone, Copy, Debug)]
pub struct Literal {
    /// The number.
    pub value: f64,
    /// Whether it was written as an integer, and so leaves an integer tensor one.
    pub integer: bool,
}

impl Literal {
    /// The type of a result that mixes this number with `dtype`.
    fn promote(self, dtype: DType) -> DType {
        let fits = |dtype: DType| self.integer && dtype.round(self.value) == self.value;
        let overflows_f16 =
            dtype == DType::F16 && self.value.is_finite() && dtype.round(self.value).is_infinite();
        if (dtype.is_float() && !overflows_f16) || (dtype == DType::U8 && fits(dtype)) {
            dtype
        } else if !dtype.is_float() && fits(DType::I32) {
            DType::I32
        } else {
            DType::F32
        }
    }
}

/// A function at every position.
#[derive(Clone, Debug)]
pub struct Elementwise {
    /// The function.
    pub function: Function,
    /// For each of its operands: a plain number, or `None` for the next input.
    pub literals: [Option<Literal>; 3],
}

impl Elementwise {
    /// `function` of tensors alone.
    pub fn of(function: Function) -> Self {
        Self {
            function,
            literals: [None; 3],
        }
    }

    /// A copy as `dtype`.
    pub fn cast(dtype: DType) -> Self {
        Self::of(Function::Cast(dtype))
    }

    /// The type that the operands are brought to, for inputs of these types. A condition has no say
    /// in it.
    pub fn operand_type(&self, inputs: impl IntoIterator<Item = DType>) -> DType {
        let conditions = usize::from(self.function == Function::Select);
        let of_tensors = inputs
            .into_iter()
            .skip(conditions)
            .fold(DType::Bool, DType::promote);
        self.literals
            .iter()
            .flatten()
            .fold(of_tensors, |dtype, literal| literal.promote(dtype))
    }

    fn result_type(&self, operand_type: DType) -> DType {
        let rule = match self.function {
            Function::Unary(function) => function.result_type(),
            Function::Binary(function) => function.result_type(),
            Function::Select | Function::StopGradient => ResultType::Same,
            Function::Cast(dtype) => return dtype,
        };
        match rule {
            ResultType::Same => operand_type,
            ResultType::AtLeastInt32 => operand_type.or_int(),
            ResultType::Power if self.literals[1].is_some_and(|power| power.value >= 0.0) => {
                operand_type.or_int()
            }
            ResultType::Float | ResultType::Power => operand_type.or_float(),
            ResultType::Bool => DType::Bool,
        }
    }

    /// Which of the function's operands are inputs.
    fn tensor_operands(&self) -> impl Iterator<Item = usize> {
        (0..self.function.arity()).filter(|&operand| self.literals[operand].is_none())
    }
}

impl Rules for Elementwise {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        let unary = Unary::ALL.iter().copied().map(Function::Unary);
        let binary = Binary::ALL.iter().copied().map(Function::Binary);
        let others = [
            Function::Select,
            Function::Cast(DType::F32),
            Function::StopGradient,
        ];
        unary
            .chain(binary)
            .chain(others)
            .map(Self::of)
            .for_each(offer);
    }

    fn signature(&self) -> Signature {
        Signature {
            name: match self.function {
                Function::Unary(function) => function.name(),
                Function::Binary(function) => function.name(),
                Function::Select => "where",
                Function::Cast(_) => "astype",
                Function::StopGradient => "stop_gradient",
            },
            operands: Operands::Each(&[ANY; 3][..self.tensor_operands().count()]),
            execution: Execution::Elementwise,
            activations: Activations::Passed,
            bfloat16: Bfloat16::Any,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        if let Function::Cast(dtype) = &mut self.function {
            return visit("dtype", Attribute::DType(dtype));
        }
        visit(
            "numbers",
            Attribute::Literals(&mut self.literals[..self.function.arity()]),
        )
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let has_spare_literal = self.literals[self.function.arity()..]
            .iter()
            .any(Option::is_some);
        let lacks_tensor =
            !matches!(self.function, Function::Binary(_)) && self.literals[0].is_some();
        ensure!(
            !has_spare_literal && !lacks_tensor,
            Argument,
            "the operation {:?} cannot take the numbers {:?}",
            self.signature().name,
            self.literals
        );
        let mut sizes = Sizes::default();
        for input in inputs {
            let Some(both) = sizes.broadcast(&input.sizes) else {
                bail!(
                    Shape,
                    "the shapes {sizes} and {} cannot be broadcast together",
                    input.sizes;
                    "counting from the last axis, sizes must be equal or 1; reshape or \
                     expand_dims lines them up"
                );
            };
            sizes = both?;
        }
        let operand_type = self.operand_type(inputs.iter().map(|input| input.dtype));
        one(TensorType {
            sizes,
            dtype: self.result_type(operand_type),
        })
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        let g = &at.grad()?.upcast()?;
        let y = &at.outputs[0];
        let position = self
            .tensor_operands()
            .nth(input)
            .expect("each input is an operand");
        match self.function {
            Function::Unary(function) => {
                let Some(rule) = function.gradient() else {
                    return Ok(None);
                };
                rule(&at.inputs[0].upcast()?, &y.upcast()?, g).map(Some)
            }
            Function::Binary(function) => {
                let Some(rules) = function.gradient() else {
                    return Ok(None);
                };
                let operand = |literal: Option<Literal>, tensor: Option<&Tensor>| match literal {
                    Some(literal) => Operand::from(literal.value),
                    None => Operand::from(tensor.expect("there is an input to differentiate")),
                };
                let a = operand(self.literals[0], at.inputs.first());
                let b = operand(self.literals[1], at.inputs.last());
                rules[position](&a, &b, y, g).map(Some)
            }
            Function::Select if position == 1 => at.inputs[0].select(g, 0).map(Some),
            Function::Select if position == 2 => at.inputs[0].select(0, g).map(Some),
            Function::Cast(_) => Ok(Some(g.clone())),
            Function::Select | Function::StopGradient => Ok(None),
        }
    }

    fn along_batch(&self, operands: &[Sharded], result_rank: usize) -> AlongBatch<'_> {
        AlongBatch::when_broadcast(operands, result_rank)
    }
}
