//! The recurrence of an LSTM, a GRU or a plain RNN over whole `float32` sequences, with Keras's
//! gate order and default activations. Projecting the inputs is an ordinary product and happens outside.
//!
//! An operand that a cell or a call does not have is an empty tensor.

use alloc::{vec, vec::Vec};

use super::{Backward, MatMul, Rules, no_gradient, signature::*};
use crate::{DType, Reduction, Result, Shape, Spec, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(feature = "nn"), allow(dead_code))]
pub enum Cell {
    Simple,
    /// Update, reset, candidate. The reset gate applies after the recurrent product.
    Gru,
    /// Input, forget, candidate, output.
    Lstm,
}

impl Cell {
    pub fn gates(self) -> usize {
        [1, 3, 4][self as usize]
    }
}

/// Inputs: projections `[batch, steps, gates * units]`, the recurrent kernel `[units, gates * units]`,
/// the first state and the first cell `[batch, units]`, a `bool` mask `[batch, steps]`, and a GRU's
/// recurrent bias for its candidate `[units]`. A masked step repeats the state.
///
/// Outputs: the states `[batch, steps, units]`, an LSTM's cells or a GRU's recurrent sums for its
/// candidate, and the activated gates.
#[derive(Clone, Debug)]
pub struct Recurrent(pub Cell);

impl Rules for Recurrent {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[F32, F32, F32, F32, ANY, F32]),
            execution: Execution::Kernel,
            activations: Activations::Made,
            bfloat16: Bfloat16::None,
            rows: Rows::Independent,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let (projected, kernel) = (inputs[0].shape, inputs[1].shape);
        let (&[batch, steps, sums], &[units, columns]) = (&*projected, &*kernel) else {
            bail!(Shape, "a recurrence needs sequences and a matrix, not shapes {projected} and {kernel}");
        };
        ensure!(
            steps.min(units) > 0 && sums == columns && sums == self.0.gates() * units,
            Shape,
            "a recurrence needs at least one step, and a kernel that suits the shape {projected}, not {kernel}"
        );
        let optional = [
            ("state", &[batch, units][..]),
            ("state", &[batch, units]),
            ("mask", &[batch, steps]),
            ("bias", &[units]),
        ];
        for (Spec { shape, .. }, (name, needed)) in inputs[2..].iter().zip(optional) {
            ensure!(
                *shape == [0] || **shape == *needed,
                Shape,
                "the {name} must have shape {needed:?}, not {shape}"
            );
        }
        let mask = inputs[4];
        ensure!(
            mask.shape == [0] || mask.dtype == DType::Bool,
            Argument,
            "the mask must be bool, not {}",
            mask.dtype
        );
        let states = inputs[0].with_shape(projected.with(2, units)?);
        Ok(vec![states, if self.0 == Cell::Simple { absent() } else { states }, inputs[0]])
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        let ([_, kernel, state, cell, mask, _], [states, cells, gates]) = (at.inputs, at.outputs) else {
            return Ok(None);
        };
        if at.inputs[input].shape() == [0] {
            return Ok(None);
        }
        if at.shared.get().is_none() {
            let of_cells =
                at.upstream[1].clone().map_or_else(|| kernel.engine().zeros([0], DType::F32), Ok)?;
            let operands = [&at.grad()?, kernel, state, cell, mask, &of_cells, states, cells, gates];
            let _ = at.shared.set(kernel.engine().apply_all(RecurrentGradient(self.0), &operands)?);
        }
        let Some([of_projected, of_gru_sums, of_state, of_cell]) = at.shared.get().map(|all| &all[..]) else {
            return Ok(None);
        };
        let of_sums = if self.0 == Cell::Gru { of_gru_sums } else { of_projected };
        match input {
            0 => Ok(of_projected.clone()),
            1 => {
                let earlier = states.slice(1, ..-1)?;
                let previous = match state.rank() {
                    2 => Tensor::concatenate(&[state.expand_dims(1)?, earlier], 1)?,
                    _ => earlier.pad([[0, 0], [1, 0], [0, 0]], 0.0)?,
                };
                previous
                    .as_matrix()?
                    .apply_with(MatMul { transposed: [true, false] }, &[&of_sums.as_matrix()?])
            }
            2 => Ok(of_state.clone()),
            3 => Ok(of_cell.clone()),
            _ => of_sums.reduce(Reduction::Sum, [0, 1], false)?.slice(0, -(kernel.shape()[0] as isize)..),
        }
        .map(Some)
    }
}

fn absent() -> Spec {
    Spec { shape: Shape::new([0]).unwrap_or_default(), dtype: DType::F32 }
}

/// Inputs: the gradient of a [`Recurrent`]'s states; its kernel, first state, first cell and mask;
/// the gradient of its cells; and its three outputs.
///
/// Outputs: the gradients of the projections, of a GRU's recurrent sums, of the first state and of
/// the first cell.
#[derive(Clone, Debug)]
pub struct RecurrentGradient(pub Cell);

impl Rules for RecurrentGradient {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[F32, F32, F32, F32, ANY, F32, F32, F32, F32]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
            rows: Rows::Independent,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let &[of_states, kernel, state, cell, mask, of_cells, states, cells, gates] = inputs else {
            unreachable!("the signature has nine operands")
        };
        let forward = Recurrent(self.0).outputs(&[gates, kernel, state, cell, mask, absent()])?;
        ensure!(
            forward == [states, cells, gates] && of_states == states && [absent(), cells].contains(&of_cells),
            Shape,
            "a recurrence gives {forward:?}, which the operands of its gradient, {inputs:?}, do not match"
        );
        Ok(vec![gates, if self.0 == Cell::Gru { gates } else { absent() }, state, cell])
    }

    fn gradient(&self, _: &Backward, _: usize) -> Result<Option<Tensor>> {
        no_gradient("a recurrent layer")
    }
}
