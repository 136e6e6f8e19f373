//! A graph's plain operations when a batch is split among ranks: which can run on a share, and which must pool.

use alloc::{vec, vec::Vec};

use super::{
    graph::Graph,
    symbol::{Node, Source, Step, Symbol},
};
use crate::{
    OPEN, Reduction, Result, Tensor,
    op::{Op, Reduce},
};

pub(super) struct Sharing<'a> {
    graph: &'a Graph,
    /// For each value so far, whether it has a row for each of this rank's samples. If not, every rank has the same.
    split: Vec<bool>,
}

impl<'a> Sharing<'a> {
    pub fn new(graph: &'a Graph, inputs: Option<&[bool]>) -> Self {
        Self { graph, split: inputs.map_or(vec![true; graph.ends.inputs.len()], Vec::from) }
    }

    pub fn is_split(&self, symbol: &Symbol) -> bool {
        self.split[self.graph.number(symbol)]
    }

    /// Which of a node's operands are split.
    pub fn operands_of(&self, node: &Node) -> Vec<bool> {
        node.sources.iter().map(|source| matches!(source, Source::Symbol(it) if self.is_split(it))).collect()
    }

    /// Takes note of the graph's next node. Gives its outputs if they are not those of its usual step.
    pub fn pass(&mut self, node: &Node, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let split = self.operands_of(node);
        let (has_samples, is_open) =
            (split.contains(&true), |output| node.spec(output).shape.first() == Some(&OPEN));
        // A custom layer or an inner model may pool its samples, as a plain reduction does.
        self.split
            .extend((0..node.outputs()).map(|output| is_open(output) && (has_samples || split.is_empty())));
        match &node.step {
            Step::Op(Op::Reduce(op)) if has_samples && op.axes.contains(&0) => {
                reduce(op, &operands[0]).map(Some)
            }
            Step::Op(op)
                if has_samples
                    && (!is_open(0)
                        || op.signature().rows.are_mixed(operands, &split, node.spec(0).shape.rank())) =>
            {
                Err(refusal(op.name()))
            }
            _ => Ok(None),
        }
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

fn refusal(what: impl core::fmt::Display) -> crate::Error {
    error!(Argument, "the batch cannot be split among ranks, since the model or its loss has a {what} across the samples";
        "only sum, mean and variance may cross the batch axis; rewrite that step, or train on one rank")
}
