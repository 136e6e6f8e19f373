//! The closed set of operations. Each has its signature, its shape rule and its gradient rule, side by side.
//!
//! An operation keeps what was asked (a mean over an axis, a reshape with -1) and not the sizes
//! that it first met, so that a model's graph can apply it again at any batch size.

// Other crates reach the operations only through the hidden `device` module.
#![allow(missing_docs)]

mod elementwise;
mod index;
#[cfg(test)]
mod misuse;
mod movement;
mod product;
mod random;
mod recurrent;
mod reduce;
mod signature;
mod softmax;
#[cfg(test)]
mod tests;
mod window;

use alloc::vec::Vec;
use core::cell::OnceCell;

pub use elementwise::{
    Binary, Broadcast, Elementwise, Fill, Function, Literal, SELU_ALPHA, SELU_SCALE, Unary,
};
pub use index::{OneHot, RowsAt, ScatterAdd, Take};
pub use movement::{Concatenate, Flip, Pad, Reshape, Size, Slice, Transpose};
pub use product::MatMul;
pub use random::Random;
pub use recurrent::{Cell, Recurrent, RecurrentGradient};
pub use reduce::{CumulativeSum, Reduce, Reduction, Sort};
pub(crate) use signature::{Activations, Bfloat16, Execution, Signature};
pub use softmax::{CrossEntropy, Softmax};
pub use window::{
    Conv, ConvInputGradient, ConvKernelGradient, Depthwise, MaxPool, MaxPoolGradient, Padding, Window,
};

use crate::{
    DType, Result, Spec, Tensor,
    backend::{Formula, Term},
};

/// No method has a default, so an operation that leaves one out fails to compile.
trait Rules {
    fn signature(&self) -> Signature;

    /// The shape rule, for inputs that the signature accepts. Kernels check nothing, so it must refuse
    /// all that they cannot handle, whatever the operation's fields are.
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>>;

    /// The gradient with respect to one input, in ordinary operations. It is `None` where it is zero, and
    /// an error where there is no rule. The caller sums it over broadcast axes and gives it the input's type.
    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>>;
}

/// One application of an operation, as the backward pass meets it.
pub(crate) struct Backward<'a> {
    pub inputs: &'a [Tensor],
    pub outputs: &'a [Tensor],
    /// The gradient of each output that has one.
    pub upstream: &'a [Option<Tensor>],
    /// What a rule works out once for all its inputs.
    pub shared: OnceCell<Vec<Tensor>>,
    pub offsets: OnceCell<Vec<usize>>,
}

impl Backward<'_> {
    /// The gradient of the first output, which for most operations is the only one.
    fn grad(&self) -> Result<Tensor> {
        self.upstream[0].clone().map_or_else(|| self.outputs[0].zeros_like(), Ok)
    }
}

macro_rules! operations {
    ($($name:ident),+ $(,)?) => {
        #[derive(Clone, Debug)]
        pub enum Op {
            $($name($name)),+
        }

        $(impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        })+

        impl Op {
            #[cfg(test)]
            const COUNT: usize = [$(stringify!($name)),+].len();

            pub(crate) fn name(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => stringify!($name)),+
                }
            }

            fn rules(&self) -> &dyn Rules {
                match self {
                    $(Self::$name(op) => op),+
                }
            }
        }
    };
}

operations! {
    Elementwise, Broadcast, Fill,
    Reshape, Transpose, Slice, Flip, Pad, Concatenate,
    Take, ScatterAdd, RowsAt, OneHot,
    Reduce, CumulativeSum, Sort,
    Softmax, CrossEntropy,
    MatMul,
    Conv, ConvInputGradient, ConvKernelGradient, Depthwise, MaxPool, MaxPoolGradient,
    Recurrent, RecurrentGradient,
    Random,
}

impl Op {
    pub fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        ensure!(
            self.signature().operands.accept(inputs),
            Argument,
            "the operation {} cannot take the inputs {inputs:?}",
            self.name()
        );
        let outputs = self.rules().outputs(inputs)?;
        for output in &outputs {
            ensure!(!output.shape.is_open(), Shape, "the result of {} is too large", self.name());
        }
        Ok(outputs)
    }

    pub(crate) fn signature(&self) -> Signature {
        self.rules().signature()
    }

    pub(crate) fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        self.rules().gradient(at, input)
    }

    /// Whether it runs as part of a [`Formula`].
    pub fn is_elementwise(&self) -> bool {
        self.signature().execution == Execution::Elementwise
    }

    /// Whether a [`Formula`] can take its result tile by tile.
    pub fn feeds_formulas(&self) -> bool {
        self.signature().execution == Execution::KernelWithEpilogue
    }

    /// Whether this elementwise operation needs more digits than `f32` has.
    pub fn is_integer(&self, inputs: &[Spec], output: DType) -> bool {
        match self {
            Self::Elementwise(op) if output == DType::Bool => op.operand_type(inputs) == DType::I32,
            _ => output == DType::I32,
        }
    }

    /// An upper bound on the constant terms that this elementwise operation writes.
    pub fn literal_count(&self) -> usize {
        match self {
            Self::Elementwise(op) if op.function == Function::Cast(DType::Bool) => 1,
            Self::Elementwise(op) => op.literals.iter().flatten().count(),
            _ => 0,
        }
    }

    /// Writes this elementwise operation into `formula`, given the terms of its inputs.
    pub fn write_terms(&self, formula: &mut Formula, inputs: &[Spec], arguments: &[usize]) -> usize {
        match self {
            Self::Elementwise(op) => op.write_terms(formula, inputs, arguments),
            Self::Fill(fill) => formula.push(Term::Constant(fill.spec.dtype.round(fill.value))),
            _ => arguments[0],
        }
    }
}

fn one(spec: Spec) -> Result<Vec<Spec>> {
    Ok(alloc::vec![spec])
}

fn check_axis(input: &Spec, axis: usize) -> Result<()> {
    ensure!(axis < input.shape.rank(), Shape, "the shape {} has no axis {axis}", input.shape);
    Ok(())
}

/// The answer of an operation that has no gradient rule.
fn no_gradient(what: &str) -> Result<Option<Tensor>> {
    bail!(Argument, "the gradient of {what} cannot itself be differentiated")
}
