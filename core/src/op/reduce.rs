//! Operations that run along axes: reductions, running sums and sorting.

use alloc::{vec, vec::Vec};
use core::ops::Range;

use super::{Backward, Flip, Rules, ScatterAdd, check_axis, one, signature::*};
use crate::{DType, Result, Spec, Tensor};

/// A way of summing up axes, for [`Tensor::reduce`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// The total. Integers give `int32`.
    Sum,
    /// The average. Integers give `float32`.
    Mean,
    /// The mean squared distance from the mean.
    Variance,
    /// The smallest value, or NaN if there is one.
    Min,
    /// The largest value, or NaN if there is one.
    Max,
    /// The position of the first smallest value.
    ArgMin,
    /// The position of the first largest value.
    ArgMax,
}

/// Reduces neighbouring axes. A variance has the mean as a second output.
#[derive(Clone, Debug)]
pub struct Reduce {
    pub reduction: Reduction,
    pub axes: Range<usize>,
    pub keepdims: bool,
}

impl Rules for Reduce {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::None,
            bfloat16: Bfloat16::AnyInput,
            rows: Rows::mixed_if(self.axes.contains(&0)),
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        use Reduction::*;
        let Spec { shape: from, dtype } = inputs[0];
        ensure!(from.get(self.axes.clone()).is_some(), Shape, "the shape {from} has no axes {:?}", self.axes);
        let [_, len, _] = from.around(self.axes.clone());
        ensure!(
            len > 0 || self.reduction == Sum,
            Shape,
            "cannot take the {:?} of no elements: the shape is {from}",
            self.reduction
        );
        let ones = vec![1; if self.keepdims { self.axes.len() } else { 0 }];
        let result = inputs[0].with_shape(from.splice(self.axes.clone(), &ones)?);
        Ok(match self.reduction {
            Sum => vec![result.with_dtype(dtype.or_int())],
            Mean => vec![result.with_dtype(dtype.or_float())],
            Variance => vec![result.with_dtype(dtype.or_float()); 2],
            Min | Max => vec![result],
            ArgMin | ArgMax => vec![positions(result, len)?],
        })
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        let x = &at.inputs[0];
        let count = x.shape().around(self.axes.clone())[1] as f64;
        let kept = x.shape().splice(self.axes.clone(), &vec![1; self.axes.len()])?;
        let g = at.grad()?.upcast()?.reshape_to(kept)?;
        match self.reduction {
            Reduction::Sum => g.broadcast_to(x.shape()),
            Reduction::Mean => g.div(count)?.broadcast_to(x.shape()),
            Reduction::Variance => {
                let spread = x.upcast()?.sub(at.outputs[1].reshape_to(kept)?)?.mul(g.mul(2.0 / count)?)?;
                match &at.upstream[1] {
                    Some(of_mean) => spread + of_mean.upcast()?.reshape_to(kept)?.div(count)?,
                    None => Ok(spread),
                }
            }
            Reduction::Min | Reduction::Max => {
                let winners = x.equal(at.outputs[0].reshape_to(kept)?)?;
                let ties = winners.apply(Self {
                    reduction: Reduction::Sum,
                    axes: self.axes.clone(),
                    keepdims: true,
                })?;
                winners.select(g.div(ties)?, 0.0)
            }
            Reduction::ArgMin | Reduction::ArgMax => return Ok(None),
        }
        .map(Some)
    }
}

/// The running total along an axis.
#[derive(Clone, Debug)]
pub struct CumulativeSum(pub usize);

impl Rules for CumulativeSum {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::None,
            bfloat16: Bfloat16::None,
            rows: Rows::mixed_if(self.0 == 0),
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        check_axis(&inputs[0], self.0)?;
        one(inputs[0].with_dtype(inputs[0].dtype.or_int()))
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        at.grad()?.apply(Flip(self.0))?.apply(self.clone())?.apply(Flip(self.0)).map(Some)
    }
}

/// A stable ascending sort of the last axis, with NaN last. Outputs: the values, their old positions.
#[derive(Clone, Debug)]
pub struct Sort;

impl Rules for Sort {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
            rows: Rows::AlongLastAxis,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let shape = inputs[0].shape;
        Ok(vec![inputs[0], positions(inputs[0], shape[shape.axis(-1)?])?])
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        let (g, shape) = (at.grad()?.astype(DType::F32)?, at.inputs[0].shape());
        let width = shape[shape.rank() - 1].max(1);
        let row_starts = g.engine().arange(0.0, shape.size() as f64, width as f64, DType::I32)?;
        let sources = at.outputs[1].reshape([-1, width as isize])?.add(row_starts.expand_dims(1)?)?;
        let scatter = ScatterAdd { axis: 0, len: shape.size() };
        g.flatten()?.apply_with(scatter, &[&sources.flatten()?])?.reshape_to(shape).map(Some)
    }
}

/// The type of positions along an axis of `len`.
fn positions(spec: Spec, len: usize) -> Result<Spec> {
    ensure!(i32::try_from(len).is_ok(), Shape, "positions among {len} elements do not fit in int32");
    Ok(spec.with_dtype(DType::I32))
}
