//! What an operation tells the engine, the planner and data parallelism about itself.

use crate::{DType, Spec};

/// The facts about an operation that do not depend on its inputs. It has no `Default`, so that a new
/// field has to be decided for every operation.
#[derive(Clone, Copy)]
pub(crate) struct Signature {
    pub operands: Operands,
    pub execution: Execution,
    pub activations: Activations,
    pub bfloat16: Bfloat16,
    #[cfg_attr(not(feature = "nn"), allow(dead_code))]
    pub rows: Rows,
}

/// The number and the types of an operation's inputs.
#[derive(Clone, Copy)]
pub(crate) enum Operands {
    /// One for each entry, of that type or of any.
    Each(&'static [Option<DType>]),
    /// One of that type, or none.
    Optional(DType),
    /// One or more, all of one type.
    Alike,
}

pub(super) const ANY: Option<DType> = None;
pub(super) const F32: Option<DType> = Some(DType::F32);

impl Operands {
    pub fn accept(self, inputs: &[Spec]) -> bool {
        let all_are = |dtype| inputs.iter().all(|input| input.dtype == dtype);
        match self {
            Self::Each(dtypes) => {
                let mut pairs = dtypes.iter().zip(inputs);
                dtypes.len() == inputs.len()
                    && pairs.all(|(dtype, input)| dtype.is_none_or(|dtype| dtype == input.dtype))
            }
            Self::Optional(dtype) => inputs.len() <= 1 && all_are(dtype),
            Self::Alike => inputs.first().is_some_and(|first| all_are(first.dtype)),
        }
    }
}

/// How an operation reaches a back end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Execution {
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
#[derive(Clone, Copy)]
pub(crate) enum Activations {
    /// They are, as a matmul's are.
    Made,
    /// They are if an input is.
    Passed,
    /// They are not: statistics and weights' gradients need all their digits.
    None,
}

/// Which operands an operation's kernels can read and write as `bfloat16`, in place of `float32`.
#[derive(Clone, Copy)]
pub(crate) enum Bfloat16 {
    None,
    Any,
    AnyInput,
    AnyButInput(usize),
    AllOrNone,
    /// All or none of this many first inputs, and all or none of the other operands.
    AllOrNoneAround(usize),
}

/// Whether a row of the result needs other rows of the batch. Data parallelism gives each rank only
/// some rows, so it has to refuse an operation that mixes them.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "nn"), allow(dead_code))]
pub(crate) enum Rows {
    Independent,
    Mixed,
    /// Mixed if broadcasting adds axes in front of the batch.
    Broadcast,
    /// Mixed if the last axis is also the first.
    AlongLastAxis,
    /// As `Broadcast`, and mixed if the batch is the axis that a matmul sums over.
    Multiplied {
        is_first_transposed: bool,
    },
    /// Mixed if the indices can pick among the rows.
    Gathered {
        axis: usize,
    },
}

impl Rows {
    pub(super) fn mixed_if(condition: bool) -> Self {
        if condition { Self::Mixed } else { Self::Independent }
    }

    /// `is_split` says which inputs have only this rank's rows. The others are the same on every rank.
    #[cfg(feature = "nn")]
    pub fn are_mixed(self, inputs: &[crate::Tensor], is_split: &[bool], result_rank: usize) -> bool {
        let gains_axes =
            inputs.iter().zip(is_split).any(|(input, &split)| split && input.rank() < result_rank);
        match self {
            Self::Independent => false,
            Self::Mixed => true,
            Self::Broadcast => gains_axes,
            Self::AlongLastAxis => result_rank == 1,
            Self::Multiplied { is_first_transposed } => {
                gains_axes || (result_rank == 2 && (is_split[1] || is_first_transposed))
            }
            Self::Gathered { axis } => is_split[0] && (axis == 0 || is_split[1]),
        }
    }
}
