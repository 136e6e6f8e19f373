//! A graph's plain operations when a batch is split among ranks: which can run on a share, and which must pool.

use alloc::{collections::BTreeSet, vec, vec::Vec};

use super::symbol::{Node, Source, Step, Symbol};
use crate::{OPEN, Reduction, Result, Tensor, op::Op, op::Reduce};

/// The values of a graph that have a row for each of this rank's samples. All others are the same on every rank.
pub(super) struct Sharing(BTreeSet<(usize, usize)>);

impl Sharing {
    pub fn new(inputs: &[Symbol]) -> Self {
        Self(inputs.iter().map(Symbol::key).collect())
    }

    pub fn is_split(&self, symbol: &Symbol) -> bool {
        self.0.contains(&symbol.key())
    }

    /// Takes note of the node of `first`, its first output. Gives its outputs if they are not those of its usual step.
    pub fn pass(&mut self, first: Symbol, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let Node { step, sources, .. } = &*first.node;
        let is_split = |source: &Source| matches!(source, Source::Symbol(symbol) if self.is_split(symbol));
        let split: Vec<bool> = sources.iter().map(is_split).collect();
        let (has_samples, shape) = (split.contains(&true), first.spec().shape);
        let is_open = shape.first() == Some(&OPEN);
        match step {
            Step::Op(Op::Reduce(op)) if has_samples && op.axes.contains(&0) => {
                return reduce(op, &operands[0]).map(Some);
            }
            Step::Op(op)
                if has_samples && (!is_open || mixes_samples(op, operands, &split, shape.rank())) =>
            {
                return Err(refusal(op.name()));
            }
            _ => {}
        }
        if has_samples || (is_open && sources.is_empty()) {
            self.0.extend((0..first.node.outputs()).map(|output| (first.key().0, output)));
        }
        Ok(None)
    }
}

fn reduce(op: &Reduce, x: &Tensor) -> Result<Vec<Tensor>> {
    Ok(match op.reduction {
        Reduction::Sum => vec![x.apply(op.clone())?.pooled()?],
        Reduction::Mean => vec![x.apply(op.clone())?.apportioned()?.pooled()?],
        Reduction::Variance => {
            let (mean, variance) = x.pooled_moments(&Vec::from_iter(0..op.axes.end as isize), op.keepdims)?;
            vec![variance, mean]
        }
        other => return Err(refusal(format_args!("{other:?}"))),
    })
}

/// Whether a row of the result, which has `rank` axes, needs more than that row of the `split` operands.
fn mixes_samples(op: &Op, operands: &[Tensor], split: &[bool], rank: usize) -> bool {
    let is_stretched = operands.iter().zip(split).any(|(operand, &split)| split && operand.rank() < rank);
    match op {
        Op::Elementwise(_) | Op::Broadcast(_) => is_stretched,
        Op::MatMul(product) => is_stretched || (rank == 2 && (split[1] || product.transposed[0])),
        Op::Take(take) => split[0] && (take.axis == 0 || split[1]),
        Op::Transpose(order) => order.0[0] != 0,
        Op::Slice(slice) => slice.axis == 0,
        Op::Pad(pad) => pad.axis == 0,
        Op::Flip(axis) => axis.0 == 0,
        Op::Concatenate(axis) => axis.0 == 0,
        Op::CumulativeSum(axis) => axis.0 == 0,
        Op::Sort(_) | Op::Softmax(_) => rank == 1,
        _ => false,
    }
}

fn refusal(what: impl core::fmt::Display) -> crate::Error {
    error!(Argument, "the batch cannot be split among ranks, since the model or its loss has a {what} across the samples";
        "only sum, mean and variance may cross the batch axis; rewrite that step, or train on one rank")
}
