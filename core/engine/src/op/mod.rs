//! The closed set of operations.
//!
//! Each declares all that the engine knows of it in one `impl Rules`, which has no defaults: its
//! stored name, its operands' types, its attributes, its shape rule, its gradient, and what it does
//! along the batch axis. A back end then matches on [`Op`] to pick a kernel.
//!
//! An operation keeps what was asked (a mean over an axis, a reshape with -1) and not the sizes
//! that it first met, so that a recorded program can apply it again at any size.

mod attention;
mod attribute;
mod elementwise;
mod index;
mod matmul;
#[cfg(test)]
mod misuse;
mod movement;
mod random;
mod recurrent;
mod reduce;
mod rules;
mod shaping;
mod softmax;
mod subprogram;
#[cfg(test)]
mod tests;
mod window;

use alloc::vec::Vec;

pub use attention::{Attention, AttentionGradient, AttentionSizes};
pub use attribute::{Attribute, Visit};
pub use elementwise::{Binary, Elementwise, Function, Literal, SELU_ALPHA, SELU_SCALE, Unary};
pub use index::{OneHot, PutRows, RowsAt, ScatterAdd, Take};
pub use matmul::MatMul;
pub use movement::{AllReduce, Concatenate, Flip, Pad, Slice, Transpose};
pub(crate) use random::state_for_seed;
pub use random::{Distribution, Random, mix};
pub use recurrent::{Cell, Recurrent, RecurrentGradient};
pub use reduce::{CumulativeSum, Reduce, Reduction, Sort};
use rules::Rules;
pub use rules::{Activations, Execution, Operands, Signature};
pub(crate) use rules::{AlongBatch, Backward, Bfloat16, Sharded};
pub use shaping::{Broadcast, Extent, Fill, Reshape, SizeValue};
pub use softmax::{CrossEntropy, Softmax};
pub(crate) use subprogram::Nested;
pub use subprogram::Subprogram;
pub use window::{
    Conv, ConvInputGradient, ConvKernelGradient, Depthwise, DepthwisePart, MaxPool,
    MaxPoolGradient, Padding, Slide, Window,
};

pub use crate::shape::{Arithmetic, Expression, TensorType};
pub use crate::tensor::{apply, binary, binary_assign, unary};
use crate::{
    dtype::DType,
    error::Result,
    shape::Size,
    tensor::{Tensor, TensorExt},
};

macro_rules! operations {
    ($($name:ident),+ $(,)?) => {
        /// Any operation.
        #[derive(Clone, Debug)]
        pub enum Op {
            $(#[doc = concat!("See [`", stringify!($name), "`].")]
            $name($name)),+
        }

        $(impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        })+

        impl Op {
            /// One operation of each stored name, whose [attributes](Self::attributes) are yet to
            /// be set.
            pub fn blanks() -> Vec<Self> {
                let mut blanks = Vec::new();
                $($name::blanks(&mut |op| blanks.push(op.into()));)+
                blanks
            }

            /// The name of its variant, for profiles and messages.
            pub fn kind(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => stringify!($name)),+
                }
            }

            /// How it reaches a back end. Planning asks this often, so it is not a virtual call.
            pub(crate) fn execution(&self) -> Execution {
                match self {
                    $(Self::$name(op) => op.signature().execution),+
                }
            }

            fn rules(&self) -> &dyn Rules {
                match self {
                    $(Self::$name(op) => op),+
                }
            }

            /// Shows each attribute to `visit` under its stored name, to be read or changed.
            pub fn attributes(&mut self, visit: Visit) -> Result<()> {
                match self {
                    $(Self::$name(op) => op.attributes(visit)),+
                }
            }
        }
    };
}

operations! {
    Elementwise, Broadcast, Fill, SizeValue,
    Reshape, Transpose, Slice, Flip, Pad, Concatenate, AllReduce,
    Take, ScatterAdd, PutRows, RowsAt, OneHot,
    Reduce, CumulativeSum, Sort,
    Softmax, CrossEntropy,
    MatMul,
    Conv, ConvInputGradient, ConvKernelGradient, Depthwise, MaxPool, MaxPoolGradient,
    Recurrent, RecurrentGradient,
    Attention, AttentionGradient,
    Random,
    Subprogram,
}

impl Op {
    /// Its stored name, its operands, and how it runs.
    pub fn signature(&self) -> Signature {
        self.rules().signature()
    }

    /// Checks the inputs and describes the outputs. A kernel may rely on all of these checks.
    pub fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let Signature { name, operands, .. } = self.signature();
        ensure!(
            operands.accept(inputs),
            Argument,
            "the operation {name:?} cannot take the inputs {:?}",
            inputs.iter().map(|input| input.spec()).collect::<Vec<_>>()
        );
        let is_view = self.execution() == Execution::View;
        let has_strings = |ty: &TensorType| ty.dtype == DType::String && !is_view;
        ensure!(
            !inputs.iter().copied().any(has_strings),
            Argument,
            "strings cannot be computed with";
            "turn them into numbers first, with TextVectorization or StringLookup"
        );
        let outputs = self.rules().outputs(inputs)?;
        ensure!(
            !outputs.iter().any(has_strings),
            Argument,
            "numbers cannot be turned into strings"
        );
        Ok(outputs)
    }

    /// Whether it runs as terms of a fused elementwise kernel.
    pub fn is_elementwise(&self) -> bool {
        self.execution() == Execution::Elementwise
    }

    /// Whether its kernel can hand its result to a fused elementwise epilogue.
    pub fn has_epilogue(&self) -> bool {
        self.execution() == Execution::KernelWithEpilogue
    }

    pub(crate) fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        self.rules().gradient(at, input)
    }

    pub(crate) fn along_batch(&self, operands: &[Sharded], result_rank: usize) -> AlongBatch<'_> {
        self.rules().along_batch(operands, result_rank)
    }

    /// Replaces each open size among its attributes with what `change` gives for it.
    pub(crate) fn change_open_sizes(
        &mut self,
        change: &mut dyn FnMut(&Size) -> Result<Size>,
    ) -> Result<()> {
        self.attributes(&mut |_, attribute| attribute.change_open_sizes(change))
    }

    pub(crate) fn has_open_sizes(&mut self) -> bool {
        let mut is_open = false;
        // Nothing changes, so nothing can fail.
        let _ = self.change_open_sizes(&mut |size| {
            is_open = true;
            Ok(size.clone())
        });
        is_open
    }
}
