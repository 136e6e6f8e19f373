//! The recurrence of an LSTM, a GRU or a plain RNN over whole `float32` sequences, with Keras's
//! gate order and default activations. Projecting the inputs is an ordinary matmul and happens
//! outside.
//!
//! An operand that a cell or a call does not have is a tensor of shape `[0]`.

use alloc::{vec, vec::Vec};

use super::{rules::*, *};
use crate::dtype::DType;

/// What a recurrence does at each step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell {
    /// The hyperbolic tangent of the sum.
    Simple,
    /// Its gates are update, reset and candidate. The reset gate applies after the recurrent
    /// matmul.
    Gru,
    /// Its gates are input, forget, candidate and output.
    Lstm,
}

impl Cell {
    const ALL: [Self; 3] = [Self::Simple, Self::Gru, Self::Lstm];

    /// The sums that it makes for each unit.
    pub fn gates(self) -> usize {
        match self {
            Self::Simple => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }
}

/// Inputs: projections `[batch, steps, gates * units]`, the recurrent kernel `[units, gates *
/// units]`, the first state and an LSTM's first cell `[batch, units]`, a `bool` mask `[batch,
/// steps]`, and a GRU's recurrent bias for its candidate `[units]`. A masked step repeats the
/// state.
///
/// Outputs: the states `[batch, steps, units]`, an LSTM's cells or a GRU's recurrent sums for its
/// candidate, and the activated gates.
#[derive(Clone, Debug)]
pub struct Recurrent(pub Cell);

impl Rules for Recurrent {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        Cell::ALL.map(Self).into_iter().for_each(offer);
    }

    fn signature(&self) -> Signature {
        Signature {
            name: match self.0 {
                Cell::Simple => "simple_rnn",
                Cell::Gru => "gru",
                Cell::Lstm => "lstm",
            },
            operands: Operands::Each(&[F32, F32, F32, F32, ANY, F32]),
            execution: Execution::Kernel,
            activations: Activations::Made,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, _: Visit) -> Result<()> {
        Ok(())
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let [projected, kernel, state, cell, mask, bias] = inputs else {
            unreachable!("the signature has six")
        };
        let (&[_, steps, sums], &[units, columns]) = (&*projected.shape(), &*kernel.shape()) else {
            bail!(
                Shape,
                "a recurrence needs sequences and a matrix, not shapes {} and {}",
                projected.sizes,
                kernel.sizes
            );
        };
        ensure!(
            steps.min(units) > 0
                && sums == columns
                && Some(sums) == units.checked_mul(self.0.gates()),
            Shape,
            "a recurrence needs at least one step, and a kernel that suits the shape {}, not {}",
            projected.sizes,
            kernel.sizes
        );

        let states = projected.with_sizes(projected.sizes.with(2, units)?);
        let of_state = states.sizes.without(1..2)?;
        let optional = [
            ("state", state, true, &of_state),
            ("cell state", cell, self.0 == Cell::Lstm, &of_state),
            (
                "mask",
                mask,
                mask.dtype == DType::Bool,
                &states.sizes.without(2..3)?,
            ),
            (
                "bias",
                bias,
                self.0 == Cell::Gru,
                &states.sizes.without(0..2)?,
            ),
        ];
        for (name, given, is_allowed, needed) in optional {
            if !is_absent(given) {
                ensure!(
                    is_allowed,
                    Argument,
                    "a {:?} cell takes no {name} of {}",
                    self.0,
                    given.spec()
                );
                ensure!(
                    given.sizes.may_equal(needed),
                    Shape,
                    "the {name} must have shape {needed}, not {}",
                    given.sizes
                );
            }
        }
        let cells = if self.0 == Cell::Simple {
            absent()?
        } else {
            states.clone()
        };
        Ok(vec![states, cells, (*projected).clone()])
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        let [_, kernel, state, cell, mask, _] = at.inputs else {
            unreachable!("the signature has six")
        };
        let [states, cells, gates] = at.outputs else {
            unreachable!("it has three outputs")
        };
        if at.upstream[2].is_some() || (at.upstream[1].is_some() && self.0 != Cell::Lstm) {
            return no_gradient("the gradient of a recurrence");
        }
        if at.inputs[input].shape() == [0] {
            return Ok(None);
        }
        if at.shared_tensors.get().is_none() {
            let of_cells = match &at.upstream[1] {
                Some(of_cells) => of_cells.clone(),
                None => kernel.engine().zeros([0], DType::F32)?,
            };
            let operands = [
                &at.grad()?,
                kernel,
                state,
                cell,
                mask,
                &of_cells,
                states,
                cells,
                gates,
            ];
            let _ = at.shared_tensors.set(apply(
                kernel.engine(),
                RecurrentGradient(self.0),
                &operands,
            )?);
        }
        let Some([of_projected, of_gru_sums, of_state, of_cell]) =
            at.shared_tensors.get().map(Vec::as_slice)
        else {
            unreachable!("the gradient has four outputs");
        };
        let of_sums = if self.0 == Cell::Gru {
            of_gru_sums
        } else {
            of_projected
        };
        let gradient = match input {
            0 => of_projected.clone(),
            1 => {
                let earlier = states.slice(1, ..-1)?;
                let previous = if state.shape() == [0] {
                    earlier.pad([[0, 0], [1, 0], [0, 0]], 0.0)?
                } else {
                    Tensor::concatenate(&[state.expand_dims(1)?, earlier], 1)?
                };
                previous.as_matrix()?.apply_with(
                    MatMul {
                        transposed: [true, false],
                    },
                    &[&of_sums.as_matrix()?],
                )?
            }
            2 => of_state.clone(),
            3 => of_cell.clone(),
            4 => return Ok(None),
            _ => {
                let units = kernel.shape()[0] as isize;
                of_sums
                    .reduce(Reduction::Sum, [0, 1], false)?
                    .slice(0, -units..)?
            }
        };
        Ok(Some(gradient))
    }

    fn along_batch(&self, operands: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::mixes_if(operands[1].is_sharded)
    }
}

/// Inputs: the gradient of a [`Recurrent`]'s states; its kernel, first state, first cell and mask;
/// the gradient of an LSTM's cells; and its three outputs.
///
/// Outputs: the gradients of the projections, of a GRU's recurrent sums, of the first state and of
/// the first cell.
#[derive(Clone, Debug)]
pub struct RecurrentGradient(pub Cell);

impl Rules for RecurrentGradient {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        Cell::ALL.map(Self).into_iter().for_each(offer);
    }

    fn signature(&self) -> Signature {
        Signature {
            name: match self.0 {
                Cell::Simple => "simple_rnn_gradient",
                Cell::Gru => "gru_gradient",
                Cell::Lstm => "lstm_gradient",
            },
            operands: Operands::Each(&[F32, F32, F32, F32, ANY, F32, F32, F32, F32]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, _: Visit) -> Result<()> {
        Ok(())
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let &[
            of_states,
            kernel,
            state,
            cell,
            mask,
            of_cells,
            states,
            cells,
            gates,
        ] = inputs
        else {
            unreachable!("the signature has nine");
        };
        let forward = Recurrent(self.0).outputs(&[gates, kernel, state, cell, mask, &absent()?])?;
        let fits = of_states.sizes.may_equal(&forward[0].sizes)
            && states.sizes.may_equal(&forward[0].sizes)
            && cells.sizes.may_equal(&forward[1].sizes)
            && (is_absent(of_cells)
                || (self.0 == Cell::Lstm && of_cells.sizes.may_equal(&cells.sizes)));
        ensure!(
            fits,
            Shape,
            "the states and gradients do not belong to a recurrence with gates of shape {}",
            gates.sizes
        );
        let of_gru_sums = if self.0 == Cell::Gru {
            gates.clone()
        } else {
            absent()?
        };
        Ok(vec![
            gates.clone(),
            of_gru_sums,
            state.clone(),
            cell.clone(),
        ])
    }

    fn gradient(&self, _: &Backward, _: usize) -> Result<Option<Tensor>> {
        // Under a nested gradient, the backward pass uses a composed form and never this kernel.
        no_gradient("the gradient of a recurrence")
    }

    fn along_batch(&self, operands: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::mixes_if(operands[1].is_sharded)
    }
}
