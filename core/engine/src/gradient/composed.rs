//! A recurrence and attention in ordinary operations. Their backward kernels have no gradient rules, so
//! these forms are differentiated in their place when a gradient of the gradient is wanted.

use alloc::{vec, vec::Vec};

use crate::{
    dtype::DType,
    error::Result,
    op::{Attention, Cell, Reduction},
    shape::Sizes,
    tensor::{Tensor, TensorExt},
};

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

/// The outputs of an [`Attention`] with these operands.
pub(crate) fn attention(op: Attention, operands: &[Tensor]) -> Result<Vec<Tensor>> {
    let query = &operands[0];
    let engine = query.engine();
    let [batch, queries, heads] = [0, 1, 2].map(|axis| query.sizes().get(axis));
    let keys = operands[1].sizes().get(1);
    let group = query.shape()[2] / operands[1].shape()[2];
    let by_head = |x: &Tensor| x.permute([0, 2, 1, 3]);
    let for_each_head = |x: &Tensor| {
        let repeated = x
            .expand_dims(3)?
            .broadcast_to(x.sizes().splice(3..3, [group])?)?;
        by_head(&repeated.reshape_to(x.sizes().with(2, &heads)?)?)
    };

    let transposed_keys = for_each_head(&operands[1])?.permute([0, 1, 3, 2])?;
    let mut logits = by_head(query)?.matmul(&transposed_keys)?.mul(op.scale)?;
    if operands[3].rank() == 4 {
        logits = operands[3].select(logits, f64::NEG_INFINITY)?;
    }
    if op.causal {
        let is_seen = engine
            .count_to(&queries)?
            .expand_dims(1)?
            .greater_equal(engine.count_to(&keys)?)?;
        logits = is_seen.select(logits, f64::NEG_INFINITY)?;
    }
    let top = logits.reduce(Reduction::Max, [-1], true)?.stop_gradient()?;
    let sees_any = top.greater(f64::NEG_INFINITY)?;
    let weights = logits.sub(sees_any.select(&top, 0)?)?.exp()?;
    let total = sees_any.select(weights.reduce(Reduction::Sum, [-1], true)?, 1)?;
    let mut scores = weights.div(&total)?;

    if op.dropout > 0.0 {
        // With equal logits and the identity for values, the kernel gives what dropout does to each score.
        let zeros =
            |steps| engine.zeros(Sizes::new([&batch, steps, &heads, &1.into()])?, DType::F32);
        let count = keys
            .fixed()
            .ok_or_else(|| error!(Shape, "the number of keys must be known"))?
            as usize;
        let identity = engine.eye(count, DType::F32)?.expand_dims(1)?;
        let identity = identity.broadcast_to(Sizes::new([&batch, &keys, &heads, &keys])?)?;
        let no_mask = engine.zeros([0], DType::Bool)?;
        let unmasked = Attention {
            causal: false,
            ..op
        };
        let shares = zeros(&queries)?.apply_with(
            unmasked,
            &[&zeros(&keys)?, &identity, &no_mask, &operands[4]],
        )?;
        scores = by_head(&shares)?.select(scores.div(1.0 - op.dropout)?, 0)?;
    }
    let result = scores.matmul(&for_each_head(&operands[2])?)?;
    let denominators = by_head(&total.log()?.add(top)?)?.squeeze_axis(-1)?;
    Ok(vec![by_head(&result)?, denominators])
}
