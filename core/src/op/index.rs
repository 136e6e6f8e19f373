//! Operations steered by the values of a tensor of indices.
//!
//! Indices may have any type. Their kernels fail on one that is fractional or out of range.

use alloc::vec::Vec;

use super::{Backward, Rules, check_axis, one, signature::*};
use crate::{DType, Result, Spec, Tensor};

/// Picks entries of one axis. Inputs: the tensor, the indices.
#[derive(Clone, Debug)]
pub struct Take {
    pub axis: usize,
    /// Whether a negative index counts from the end, or is an error.
    pub from_end: bool,
}

impl Rules for Take {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[ANY, ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
            rows: Rows::Gathered { axis: self.axis },
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        check_axis(&inputs[0], self.axis)?;
        one(inputs[0].with_shape(inputs[0].shape.splice(self.axis..self.axis + 1, &inputs[1].shape)?))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        let scatter = ScatterAdd { axis: self.axis, len: at.inputs[0].shape()[self.axis] };
        (input == 0).then(|| at.grad()?.astype(DType::F32)?.apply_with(scatter, &[&at.inputs[1]])).transpose()
    }
}

/// The reverse of [`Take`]: adds each entry into a zeroed axis of `len`. Inputs: the values, the indices.
#[derive(Clone, Debug)]
pub struct ScatterAdd {
    pub axis: usize,
    pub len: usize,
}

impl Rules for ScatterAdd {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[F32, ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
            rows: Rows::Mixed,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let values = inputs[0].shape;
        let indices = inputs[1].shape;
        let picked = self.axis..self.axis.saturating_add(indices.rank());
        ensure!(
            values.get(picked.clone()) == Some(&*indices),
            Shape,
            "values of shape {values} do not have the indices' shape {indices} from axis {} on",
            self.axis
        );
        one(inputs[0].with_shape(values.splice(picked, &[self.len])?))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        let take = Take { axis: self.axis, from_end: true };
        (input == 0).then(|| at.grad()?.apply_with(take, &[&at.inputs[1]])).transpose()
    }
}

/// This many rows, from a position that is itself a tensor. Inputs: the tensor, the position.
#[derive(Clone, Debug)]
pub struct RowsAt(pub usize);

impl Rules for RowsAt {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[ANY, ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
            rows: Rows::Mixed,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let (from, start, count) = (inputs[0].shape, inputs[1].shape, self.0);
        ensure!(start.size() == 1, Shape, "the first row must be one number, but it has shape {start}");
        ensure!(
            from.first().is_some_and(|&rows| count <= rows),
            Shape,
            "the shape {from} does not have {count} rows"
        );
        one(inputs[0].with_shape(from.with(0, count)?))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        if input == 1 {
            return Ok(None);
        }
        let (g, len) = (at.grad()?.astype(DType::F32)?, at.inputs[0].shape()[0]);
        let rows = g.engine().arange(0.0, self.0 as f64, 1.0, DType::I32)?.add(at.inputs[1].flatten()?)?;
        g.apply_with(ScatterAdd { axis: 0, len }, &[&rows]).map(Some)
    }
}

/// Turns class ids into rows of this many zeros with a single one.
#[derive(Clone, Debug)]
pub struct OneHot(pub usize);

impl Rules for OneHot {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
            rows: Rows::Independent,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        ensure!(self.0 > 0, Argument, "one-hot rows need at least one class");
        one(Spec::new([&inputs[0].shape[..], &[self.0]].concat(), DType::F32)?)
    }

    fn gradient(&self, _: &Backward, _: usize) -> Result<Option<Tensor>> {
        Ok(None)
    }
}
