//! Softmax over the last axis of a `float32` tensor, alone or joined with cross-entropy.

use alloc::{vec, vec::Vec};

use super::{Backward, Rules, one, signature::*};
use crate::{Reduction, Result, Spec, Tensor};

#[derive(Clone, Debug)]
pub struct Softmax {
    pub log: bool,
}

impl Rules for Softmax {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[F32]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
            rows: Rows::AlongLastAxis,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        inputs[0].shape.axis(-1)?;
        one(inputs[0])
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        let (g, y) = (&at.grad()?, &at.outputs[0]);
        let row_sum = |x: &Tensor| x.reduce(Reduction::Sum, [-1], true);
        if self.log { g - y.exp()?.mul(row_sum(g)?)? } else { y * g.sub(row_sum(&g.mul(y)?)?)? }.map(Some)
    }
}

/// Inputs: logits, and class ids if `sparse` or else `float32` probabilities.
/// Outputs: each row's loss, and its derivative with respect to the logits.
#[derive(Clone, Debug)]
pub struct CrossEntropy {
    pub sparse: bool,
}

impl Rules for CrossEntropy {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(if self.sparse { &[F32, ANY] } else { &[F32, F32] }),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
            rows: Rows::Independent,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let (logits, targets) = (inputs[0].shape, inputs[1].shape);
        let last = logits.axis(-1)?;
        ensure!(
            logits[last] > 0,
            Shape,
            "cross-entropy needs at least one class, but the logits have shape {logits}"
        );
        let rows = logits.splice(last..last + 1, &[])?;
        let expected = if self.sparse { rows } else { logits };
        ensure!(
            targets == expected,
            Shape,
            "logits of shape {logits} need targets of shape {expected}, not {targets}"
        );
        Ok(vec![inputs[0].with_shape(rows), inputs[0]])
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        let g = at.grad()?.expand_dims(-1)?;
        match input {
            0 => g.mul(&at.outputs[1]).map(Some),
            _ if self.sparse => Ok(None),
            _ => g.neg()?.mul(at.inputs[0].log_softmax(-1)?).map(Some),
        }
    }
}
