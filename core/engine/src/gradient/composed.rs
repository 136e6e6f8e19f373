//! A recurrence in ordinary operations. Its backward kernel has no gradient rule, so this form is
//! differentiated in its place when a gradient of the gradient is wanted.

use alloc::{vec, vec::Vec};

use crate::{dtype::DType, error::Result, op::Cell, tensor::Tensor};

/// The states of a [`Recurrent`](crate::op::Recurrent) with these operands, and an LSTM's cells.
pub(super) fn recurrence(cell: Cell, operands: &[Tensor]) -> Result<Vec<Tensor>> {
    let given = |index: usize| Some(&operands[index]).filter(|operand| operand.shape() != [0]);
    let projected = &operands[0];
    let kernel = &operands[1];
    let units = kernel.shape()[0];
    let zeros = projected
        .engine()
        .zeros([projected.shape()[0], units], DType::F32)?;
    let mut carried = vec![given(2).unwrap_or(&zeros).clone()];
    if cell == Cell::Lstm {
        carried.push(given(3).unwrap_or(&zeros).clone());
    }

    let mut sequences = vec![Vec::new(); carried.len()];
    for time in 0..projected.shape()[1] as isize {
        let next = step(cell, &projected.index(1, time)?, &carried, kernel, given(5))?;
        for ((state, next), sequence) in carried.iter_mut().zip(next).zip(&mut sequences) {
            *state = match given(4) {
                Some(mask) => mask.slice(1, time..=time)?.select(next, &*state)?,
                None => next,
            };
            sequence.push(state.clone());
        }
    }
    sequences
        .iter()
        .map(|sequence| Tensor::stack(sequence, 1))
        .collect()
}

fn step(
    cell: Cell,
    x: &Tensor,
    carried: &[Tensor],
    kernel: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Vec<Tensor>> {
    let units = kernel.shape()[0] as isize;
    let part = |sums: &Tensor, gate: isize| sums.slice(1, gate * units..(gate + 1) * units);
    let recurrent = carried[0].matmul(kernel)?;
    let sums = x.add(&recurrent)?;
    let gate = |index| part(&sums, index)?.sigmoid();
    Ok(match cell {
        Cell::Simple => vec![sums.tanh()?],
        Cell::Gru => {
            let mut reset = part(&recurrent, 2)?;
            if let Some(bias) = bias {
                reset = reset.add(bias)?;
            }
            let candidate = part(x, 2)?.add(reset.mul(gate(1)?)?)?.tanh()?;
            vec![gate(0)?.mul(carried[0].sub(&candidate)?)?.add(candidate)?]
        }
        Cell::Lstm => {
            let written = gate(0)?.mul(part(&sums, 2)?.tanh()?)?;
            let memory = gate(1)?.mul(&carried[1])?.add(written)?;
            vec![gate(3)?.mul(memory.tanh()?)?, memory]
        }
    })
}
