//! The recurrence of an LSTM over whole `float32` sequences, with Keras's gate order: input,
//! forget, candidate, output. Projecting the inputs is an ordinary product and happens outside.

use alloc::{vec, vec::Vec};

use super::{Backward, MatMul, Rules, one};
use crate::{Result, Spec, Tensor};

/// Inputs: projections `[batch, steps, 4 * units]` and the recurrent kernel `[units, 4 * units]`.
/// Outputs: the hidden states, and for the backward pass the activated gates and the cell states.
#[derive(Clone, Debug)]
pub(crate) struct Lstm;

impl Rules for Lstm {
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let (projected, kernel) = (inputs[0].shape, inputs[1].shape);
        match (&*projected, &*kernel) {
            (&[_, steps, gates], &[units, columns])
                if steps.min(units) > 0 && gates == 4 * units && columns == gates =>
            {
                let states = inputs[0].with_shape(projected.with(2, units)?);
                Ok(vec![states, inputs[0], states])
            }
            _ => bail!(
                Shape,
                "an LSTM needs shapes [batch, steps, 4 * units] and [units, 4 * units] \
                with at least one step, not {projected} and {kernel}"
            ),
        }
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        let of_projections = match at.earlier.first() {
            Some(Some(known)) => known.clone(),
            _ => at.grad()?.apply_with(LstmGradient, &[&at.outputs[1], &at.outputs[2], &at.inputs[1]])?,
        };
        if input == 0 {
            return Ok(Some(of_projections));
        }
        let previous = at.outputs[0].slice(1, ..-1)?.pad([[0, 0], [1, 0], [0, 0]], 0.0)?.as_matrix()?;
        previous.apply_with(MatMul { transposed: [true, false] }, &[&of_projections.as_matrix()?]).map(Some)
    }
}

/// The gradient of an [`Lstm`]'s projections.
/// Inputs: the gradient of its hidden states, its gates, its cell states and its recurrent kernel.
#[derive(Clone, Debug)]
pub(crate) struct LstmGradient;

impl Rules for LstmGradient {
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        one(inputs[1])
    }
}
