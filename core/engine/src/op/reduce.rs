//! Operations that run along axes: reductions, running sums and sorting.

use alloc::{vec, vec::Vec};
use core::{iter::repeat_n, ops::Range};

use super::{rules::*, *};
use crate::{dtype::DType, shape::OPEN};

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
    /// How.
    pub reduction: Reduction,
    /// Which axes.
    pub axes: Range<usize>,
    /// Whether they stay, with size one.
    pub keepdims: bool,
}

impl Rules for Reduce {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        use Reduction::*;
        for reduction in [Sum, Mean, Variance, Min, Max, ArgMin, ArgMax] {
            offer(Self {
                reduction,
                axes: 0..0,
                keepdims: false,
            });
        }
    }

    fn signature(&self) -> Signature {
        Signature {
            name: match self.reduction {
                Reduction::Sum => "sum",
                Reduction::Mean => "mean",
                Reduction::Variance => "moments",
                Reduction::Min => "min",
                Reduction::Max => "max",
                Reduction::ArgMin => "argmin",
                Reduction::ArgMax => "argmax",
            },
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::None,
            bfloat16: Bfloat16::AnyInput,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        let mut axes = [self.axes.start, self.axes.end];
        visit("axes", Attribute::Pair(&mut axes))?;
        self.axes = axes[0]..axes[1];
        visit("keepdims", Attribute::Flag(&mut self.keepdims))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let TensorType { sizes: from, dtype } = inputs[0];
        let axes = self.axes.clone();
        ensure!(
            axes.start <= axes.end && axes.end <= from.rank(),
            Shape,
            "the shape {from} has no axes {axes:?}"
        );
        let [_, len, _] = from.shape().around(axes.clone());
        ensure!(
            len > 0 || self.reduction == Reduction::Sum,
            Shape,
            "cannot take the {:?} of no elements: the shape is {from}",
            self.reduction
        );
        let kept = if self.keepdims { axes.len() } else { 0 };
        let result = inputs[0].with_sizes(from.splice(axes, repeat_n(1, kept))?);
        Ok(match self.reduction {
            Reduction::Sum => vec![result.with_dtype(dtype.or_int())],
            Reduction::Mean => vec![result.with_dtype(dtype.or_float())],
            Reduction::Variance => vec![result.with_dtype(dtype.or_float()); 2],
            Reduction::Min | Reduction::Max => vec![result],
            Reduction::ArgMin | Reduction::ArgMax => vec![positions(&result, len)?],
        })
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        let x = &at.inputs[0];
        let count = x.sizes().product(self.axes.clone());
        let kept = &x
            .sizes()
            .splice(self.axes.clone(), repeat_n(1, self.axes.len()))?;
        let g = at.grad()?.upcast()?.reshape_to(kept)?;
        let gradient = match self.reduction {
            Reduction::Sum => g.broadcast_to(x.sizes())?,
            Reduction::Mean => g.div(&count)?.broadcast_to(x.sizes())?,
            Reduction::Variance => {
                let centred = x.upcast()?.sub(at.outputs[1].reshape_to(kept)?)?;
                let scale = match count.fixed() {
                    Some(count) => g.mul(2.0 / count as f64)?,
                    None => g.mul(2.0)?.div(&count)?,
                };
                let of_variance = centred.mul(scale)?;
                match &at.upstream[1] {
                    Some(of_mean) => {
                        of_variance.add(of_mean.upcast()?.reshape_to(kept)?.div(&count)?)?
                    }
                    None => of_variance,
                }
            }
            Reduction::Min | Reduction::Max => {
                let winners = x.equal(at.outputs[0].reshape_to(kept)?)?;
                let ties = winners.apply(Self {
                    reduction: Reduction::Sum,
                    axes: self.axes.clone(),
                    keepdims: true,
                })?;
                winners.select(g.div(ties)?, 0.0)?
            }
            Reduction::ArgMin | Reduction::ArgMax => return Ok(None),
        };
        Ok(Some(gradient))
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        if self.axes.contains(&0) {
            AlongBatch::Reduces(self)
        } else {
            AlongBatch::RowByRow
        }
    }
}

/// The running total along this axis.
#[derive(Clone, Debug)]
pub struct CumulativeSum(pub usize);

impl Rules for CumulativeSum {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self(0));
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "cumsum",
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::None,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("axis", Attribute::Index(&mut self.0))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        check_axis(inputs[0], self.0)?;
        one(inputs[0].with_dtype(inputs[0].dtype.or_int()))
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        at.grad()?
            .apply(Flip(self.0))?
            .apply(self.clone())?
            .apply(Flip(self.0))
            .map(Some)
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::mixes_if(self.0 == 0)
    }
}

/// A stable ascending sort of the last axis, with NaN last. Outputs: the values, their old
/// positions.
#[derive(Clone, Debug)]
pub struct Sort;

impl Rules for Sort {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self);
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "sort",
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, _: Visit) -> Result<()> {
        Ok(())
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let shape = inputs[0].shape();
        Ok(vec![
            inputs[0].clone(),
            positions(inputs[0], shape[shape.axis(-1)?])?,
        ])
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        let g = at.grad()?.astype(DType::F32)?;
        let sizes = at.inputs[0].sizes();
        let old_columns = at.outputs[1].as_matrix()?;
        let rows = g.engine().count_to(old_columns.sizes().get(0))?;
        let sources = old_columns.add(rows.mul(old_columns.sizes().get(1))?.expand_dims(1)?)?;
        let scatter = ScatterAdd {
            axis: 0,
            len: sizes.elements(),
        };
        g.flatten()?
            .apply_with(scatter, &[&sources.flatten()?])?
            .reshape_to(sizes)
            .map(Some)
    }

    fn along_batch(&self, _: &[Sharded], result_rank: usize) -> AlongBatch<'_> {
        AlongBatch::mixes_if(result_rank == 1)
    }
}

/// The type of positions along an axis of `len`.
fn positions(like: &TensorType, len: usize) -> Result<TensorType> {
    ensure!(
        len == OPEN || i32::try_from(len).is_ok(),
        Shape,
        "positions among {len} elements do not fit in int32"
    );
    Ok(like.with_dtype(DType::I32))
}
