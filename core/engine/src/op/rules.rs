//! What every operation has to declare.

use alloc::{vec, vec::Vec};
use core::cell::OnceCell;

use super::{Reduce, Visit};
use crate::{
    dtype::DType,
    error::Result,
    shape::{Size, Sizes, TensorType},
    tensor::Tensor,
};

/// No method has a default, so that an operation which leaves one out fails to compile.
pub(super) trait Rules {
    /// Offers one operation of each name that this type is stored under, with any attributes.
    fn blanks(offer: &mut dyn FnMut(Self))
    where
        Self: Sized;

    fn signature(&self) -> Signature;

    /// Shows `visit` all that its name does not say. Saving, loading and filling in open sizes go
    /// through this.
    fn attributes(&mut self, visit: Visit) -> Result<()>;

    /// The shape rule, for inputs that the signature accepts. It must refuse all that a kernel
    /// cannot handle, whatever the attributes are, since they may come from a file.
    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>>;

    /// The gradient with respect to one input, in ordinary operations. It is `None` where it is
    /// zero, and an error where there is no rule. The caller sums it over broadcast axes and gives
    /// it the input's type.
    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>>;

    /// What it does to the rows of a batch that is divided among ranks.
    fn along_batch(&self, operands: &[Sharded], result_rank: usize) -> AlongBatch<'_>;
}

/// The facts about an operation that do not depend on its inputs.
#[derive(Clone, Copy, Debug)]
pub struct Signature {
    /// What files call it.
    pub name: &'static str,
    /// The inputs that it takes.
    pub operands: Operands,
    /// How it reaches a back end.
    pub execution: Execution,
    /// Whether its results are activations.
    pub activations: Activations,
    pub(crate) bfloat16: Bfloat16,
}

/// The number and the types of an operation's inputs.
#[derive(Clone, Copy, Debug)]
pub enum Operands {
    /// One for each entry, of that type or of any.
    Each(&'static [Option<DType>]),
    /// One or more, all of one type.
    Alike,
    /// Whatever its shape rule accepts.
    Any,
}

pub(super) const ANY: Option<DType> = None;
pub(super) const F32: Option<DType> = Some(DType::F32);

impl Operands {
    pub(super) fn accept(self, inputs: &[&TensorType]) -> bool {
        match self {
            Self::Each(types) => {
                let mut pairs = types.iter().zip(inputs);
                types.len() == inputs.len()
                    && pairs.all(|(dtype, input)| dtype.is_none_or(|dtype| dtype == input.dtype))
            }
            Self::Any => true,
            Self::Alike => {
                !inputs.is_empty() && inputs.iter().all(|input| input.dtype == inputs[0].dtype)
            }
        }
    }
}

/// How an operation reaches a back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Execution {
    /// It never does: its result is its input's memory.
    View,
    /// As terms of a fused elementwise kernel.
    Elementwise,
    /// As a kernel of its own.
    Kernel,
    /// As a kernel that can hand its result, tile by tile, to a fused elementwise epilogue.
    KernelWithEpilogue,
}

/// Whether an operation's results are activations, which mixed precision may keep in `bfloat16`.
#[derive(Clone, Copy, Debug)]
pub enum Activations {
    /// They are, as a matmul's are.
    Made,
    /// They are if an input is.
    Passed,
    /// They are not: statistics and weights' gradients need all their digits.
    None,
}

/// Which operands an operation's kernels can read and write as `bfloat16`, in place of `float32`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Bfloat16 {
    None,
    Any,
    AnyInput,
    AnyButInput(usize),
    AllOrNone,
    /// All or none of this many first inputs, and all or none of the other operands.
    AllOrNoneAround(usize),
}

/// An operand, as data parallelism sees it.
#[derive(Clone, Copy)]
pub(crate) struct Sharded {
    /// Whether its first axis has only this rank's rows of the batch. Otherwise every rank has the
    /// same.
    pub is_sharded: bool,
    pub rank: usize,
}

/// What an operation does to the rows of a batch.
pub(crate) enum AlongBatch<'a> {
    /// Each row of the result needs only that row of the sharded operands.
    RowByRow,
    /// It reduces them, which an all-reduce may complete.
    Reduces(&'a Reduce),
    /// It is a sum over the rows of all its operands, as a weight's gradient is.
    Sums,
    /// It needs other ranks' rows.
    Mixes,
}

impl AlongBatch<'_> {
    pub(super) fn mixes_if(condition: bool) -> Self {
        if condition {
            Self::Mixes
        } else {
            Self::RowByRow
        }
    }

    /// For a sum over rows, which needs the same rows of every operand.
    pub(super) fn sums(operands: &[Sharded]) -> Self {
        if operands.iter().all(|operand| operand.is_sharded) {
            Self::Sums
        } else {
            Self::Mixes
        }
    }

    /// Broadcasting adds axes in front, which moves a sharded operand's rows off the first.
    pub(super) fn when_broadcast(operands: &[Sharded], result_rank: usize) -> Self {
        Self::mixes_if(
            operands
                .iter()
                .any(|operand| operand.is_sharded && operand.rank < result_rank),
        )
    }
}

/// One application of an operation, as the backward pass meets it.
pub(crate) struct Backward<'a> {
    pub inputs: &'a [Tensor],
    pub outputs: &'a [Tensor],
    /// The gradient of each output that has one.
    pub upstream: &'a [Option<Tensor>],
    /// Which inputs' gradients will be asked for.
    pub wanted: &'a [bool],
    /// What a rule works out once for all its inputs.
    pub shared_tensors: OnceCell<Vec<Tensor>>,
    pub shared_sizes: OnceCell<Vec<Size>>,
}

impl Backward<'_> {
    /// The gradient of the first output, which for most operations is the only one.
    pub(crate) fn grad(&self) -> Result<Tensor> {
        match &self.upstream[0] {
            Some(gradient) => Ok(gradient.clone()),
            None => self.outputs[0].zeros_like(),
        }
    }
}

/// The answer of an operation that has no gradient rule. `what` is a noun phrase.
pub(super) fn no_gradient(what: &str) -> Result<Option<Tensor>> {
    bail!(
        Argument,
        "{what} cannot be differentiated";
        "apply stop_gradient to it, or leave it out of the loss"
    )
}

pub(super) fn one(output: TensorType) -> Result<Vec<TensorType>> {
    Ok(vec![output])
}

/// Refuses an axis that `input` lacks.
pub(super) fn check_axis(input: &TensorType, axis: usize) -> Result<()> {
    ensure!(
        axis < input.rank(),
        Shape,
        "the shape {} has no axis {axis}",
        input.sizes
    );
    Ok(())
}

/// The type of an optional operand that is left out.
pub(super) fn absent() -> Result<TensorType> {
    Ok(TensorType {
        sizes: Sizes::new([0])?,
        dtype: DType::F32,
    })
}

pub(super) fn is_absent(operand: &TensorType) -> bool {
    operand.shape() == [0]
}
