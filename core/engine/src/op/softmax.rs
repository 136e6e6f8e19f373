//! Softmax over the last axis of a `float32` tensor, alone or joined with cross-entropy.

use alloc::{vec, vec::Vec};

use super::{rules::*, *};

/// Probabilities along the last axis.
#[derive(Clone, Debug)]
pub struct Softmax {
    /// Whether it gives their logarithms.
    pub log: bool,
}

impl Rules for Softmax {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self { log: false });
        offer(Self { log: true });
    }

    fn signature(&self) -> Signature {
        Signature {
            name: if self.log { "log_softmax" } else { "softmax" },
            operands: Operands::Each(&[F32]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, _: Visit) -> Result<()> {
        Ok(())
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        inputs[0].shape().axis(-1)?;
        one(inputs[0].clone())
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        let g = &at.grad()?;
        let y = &at.outputs[0];
        let row_sum = |x: &Tensor| x.reduce(Reduction::Sum, [-1], true);
        let gradient = if self.log {
            g - y.exp()?.mul(row_sum(g)?)?
        } else {
            y * g.sub(row_sum(&g.mul(y)?)?)?
        };
        gradient.map(Some)
    }

    fn along_batch(&self, _: &[Sharded], result_rank: usize) -> AlongBatch<'_> {
        AlongBatch::mixes_if(result_rank == 1)
    }
}

/// Inputs: logits, and their targets. Outputs: each row's loss, and its derivative with respect to
/// the logits.
#[derive(Clone, Debug)]
pub struct CrossEntropy {
    /// Whether the targets are class ids, or `float32` probabilities.
    pub sparse: bool,
}

impl Rules for CrossEntropy {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self { sparse: false });
        offer(Self { sparse: true });
    }

    fn signature(&self) -> Signature {
        Signature {
            name: if self.sparse {
                "sparse_cross_entropy"
            } else {
                "cross_entropy"
            },
            operands: Operands::Each(if self.sparse {
                &[F32, ANY]
            } else {
                &[F32, F32]
            }),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, _: Visit) -> Result<()> {
        Ok(())
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let logits = &inputs[0].sizes;
        let targets = &inputs[1].sizes;
        let last = logits.shape().axis(-1)?;
        ensure!(
            logits.shape()[last] > 0,
            Shape,
            "cross-entropy needs at least one class, but the logits have shape {logits}"
        );
        let rows = logits.without(last..last + 1)?;
        let expected = if self.sparse { &rows } else { logits };
        ensure!(
            targets.may_equal(expected),
            Shape,
            "logits of shape {logits} need targets of shape {expected}, not {targets}"
        );
        Ok(vec![inputs[0].with_sizes(rows), inputs[0].clone()])
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        if input == 1 && self.sparse {
            return Ok(None);
        }
        let logits = &at.inputs[0];
        let g = at.grad()?.expand_dims(-1)?;
        let of_loss = match input {
            0 => g.mul(&at.outputs[1])?,
            _ => g.neg()?.mul(logits.log_softmax(-1)?)?,
        };
        let Some(h) = &at.upstream[1] else {
            return Ok(Some(of_loss));
        };

        // The second output is `softmax(logits) * sum(targets) - targets`.
        let row_sum = |x: &Tensor| x.reduce(Reduction::Sum, [-1], true);
        let chances = logits.softmax(-1)?;
        let centred = h.sub(row_sum(&h.mul(&chances)?)?)?;
        let of_derivative = match input {
            0 if self.sparse => chances.mul(centred)?,
            0 => chances.mul(centred)?.mul(row_sum(&at.inputs[1])?)?,
            _ => centred.neg()?,
        };
        of_loss.add(of_derivative).map(Some)
    }

    fn along_batch(&self, _: &[Sharded], result_rank: usize) -> AlongBatch<'_> {
        AlongBatch::mixes_if(result_rank == 0)
    }
}
