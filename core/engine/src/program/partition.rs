//! Splitting any flat program among the ranks, with the results of a single process.
//!
//! The program was recorded for a whole batch, backward pass and updates included. Here each value
//! is either whole on every rank, or cut along its first axis as the batch is:
//!
//! ```text
//! an input, or a random draw             cut
//! an operation on whole values           whole
//! one that works row by row on cut ones  cut
//! one that sums over their rows          whole, after an all-reduce
//! any other                              whole, after its operands are gathered
//! ```
//!
//! A cut is only a layout, so it is right even if a first axis equals the batch size by chance.

use alloc::{vec, vec::Vec};

use super::{Node, Program, Source, Use, replay::Leaves, run::reduce_over_ranks};
use crate::{
    collect::TryVec,
    device::Shard,
    dtype::DType,
    error::Result,
    op::{AlongBatch, Attribute, Extent, Op, Pad, Random, Reduction, Sharded},
    parallel::{all_reduce, all_reduce_each},
    shape::{Size, Sizes, TensorType},
    tensor::{Engine, EngineExt, Tensor, TensorExt, apply},
};

pub(super) struct Partition<'a> {
    program: &'a Program,
    shard: Shard,
    /// Each value, as far as this rank has it.
    wholes: Vec<Option<Tensor>>,
    cuts: Vec<Option<Tensor>>,
}

/// How a node runs on this rank's rows.
struct Split<'a> {
    /// Which operands are read cut.
    is_cut: Vec<bool>,
    along_batch: AlongBatch<'a>,
}

impl<'a> Partition<'a> {
    pub fn new(program: &'a Program, shard: Shard, leaves: Leaves) -> Self {
        Self {
            program,
            shard,
            wholes: program
                .values
                .iter()
                .map(|value| value.source.among(leaves))
                .collect(),
            cuts: vec![None; program.values.len()],
        }
    }

    /// The program's [results](Program::results), whole.
    pub fn run(mut self, engine: &Engine) -> Result<Vec<Tensor>> {
        let program = self.program;
        for node in &program.nodes {
            engine.within(node.scope.clone(), || self.step(engine, node))?;
        }
        program.results().map(|used| self.whole(&used)).try_vec()
    }

    fn step(&mut self, engine: &Engine, node: &'a Node) -> Result<()> {
        let rows = self.shard.rows.len();
        let Some(Split {
            is_cut,
            along_batch,
        }) = self.split(node)
        else {
            let operands = node.inputs.iter().map(|used| self.whole(used)).try_vec()?;
            let mut op = node.op.clone();
            let is_cut_draw = matches!(&mut op, Op::Random(draw) if self.can_cut_draw(draw));
            if let Op::Random(draw) = &mut op
                && is_cut_draw
            {
                draw.first = draw.sizes.shape().size() / self.shard.whole * self.shard.rows.start;
                draw.sizes = self.resized(&draw.sizes, rows).expect("it can be cut");
            }
            let outputs = apply(engine, op, &Vec::from_iter(&operands))?;
            self.store(node, outputs, |output| is_cut_draw && output == 0);
            return Ok(());
        };

        let read = |(used, is_cut)| {
            if is_cut {
                self.cut(used)
            } else {
                self.whole(used)
            }
        };
        let operands = node.inputs.iter().zip(is_cut).map(read).try_vec()?;
        let op = self.for_rows(&node.op, rows)?;
        let run = || apply(engine, op, &Vec::from_iter(&operands));
        let outputs = match along_batch {
            AlongBatch::RowByRow => run()?,
            AlongBatch::Sums => all_reduce_each(run()?)?,
            AlongBatch::Reduces(reduce) => reduce_over_ranks(reduce, &operands[0])?,
            AlongBatch::Mixes => unreachable!("such a node is not split"),
        };
        let types = &self.program.values[node.outputs.clone()];
        let is_row_by_row = matches!(along_batch, AlongBatch::RowByRow);
        self.store(node, outputs, |output| {
            is_row_by_row && types[output].ty.shape().size() > 0
        });
        Ok(())
    }

    fn store(&mut self, node: &Node, outputs: Vec<Tensor>, is_cut: impl Fn(usize) -> bool) {
        for (index, (value, output)) in node.outputs.clone().zip(outputs).enumerate() {
            let slots = if is_cut(index) {
                &mut self.cuts
            } else {
                &mut self.wholes
            };
            slots[value] = Some(output);
        }
    }

    fn can_cut_draw(&self, draw: &Random) -> bool {
        draw.first == 0
            && self.can_cut(&draw.sizes)
            && u32::try_from(draw.sizes.shape().size()).is_ok()
    }

    fn can_cut(&self, sizes: &Sizes) -> bool {
        let shape = sizes.shape();
        shape.size() > 0
            && shape
                .first()
                .is_some_and(|len| len.is_multiple_of(self.shard.whole))
    }

    /// `sizes` for so many samples, if they can be cut.
    fn resized(&self, sizes: &Sizes, rows: usize) -> Option<Sizes> {
        let len = self
            .can_cut(sizes)
            .then(|| sizes.shape()[0] / self.shard.whole * rows)?;
        sizes.with(0, len).ok()
    }

    /// `op` with the shapes that it holds made for so many samples.
    fn for_rows(&self, op: &Op, rows: usize) -> Result<Op> {
        let mut op = op.clone();
        op.attributes(&mut |_, attribute| {
            match attribute {
                Attribute::Sizes(sizes) => {
                    *sizes = self.resized(sizes, rows).unwrap_or(sizes.clone())
                }
                Attribute::Extents(extents) => {
                    if let Some(Extent::Exactly(len)) = extents.first_mut() {
                        *len = &*len / self.shard.whole * rows;
                    }
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(op)
    }

    /// How to run `node` on this rank's rows, if it has a cut operand and there is a way.
    fn split(&self, node: &'a Node) -> Option<Split<'a>> {
        let is_at_hand = |used: &Use| {
            let is_input = matches!(self.program.values[used.value].source, Source::Input(_));
            (is_input || self.cuts[used.value].is_some()) && self.can_cut(&used.sizes)
        };
        let at_hand = Vec::from_iter(node.inputs.iter().map(is_at_hand));
        if !at_hand.contains(&true) {
            return None;
        }
        // A whole operand that has the batch's rows too must be cut to match.
        let mut matching = at_hand.clone();
        for (index, used) in node.inputs.iter().enumerate() {
            matching[index] |= self.can_cut(&used.sizes);
            if matches!(self.along_batch(node, &matching), AlongBatch::Mixes) {
                matching[index] = at_hand[index];
            }
        }
        let mut splits = [at_hand, matching].into_iter().map(|is_cut| Split {
            along_batch: self.along_batch(node, &is_cut),
            is_cut,
        });
        splits.find(|split| self.is_consistent(node, split))
    }

    fn along_batch(&self, node: &'a Node, is_cut: &[bool]) -> AlongBatch<'a> {
        let describe = |(used, &is_sharded): (&Use, &bool)| Sharded {
            is_sharded,
            rank: used.sizes.rank(),
        };
        let operands = Vec::from_iter(node.inputs.iter().zip(is_cut).map(describe));
        node.op
            .along_batch(&operands, self.program.values[node.outputs.start].ty.rank())
    }

    /// Whether the shape rule agrees with `split`. It is asked about more rows than any rank has,
    /// so that no size matches by chance and all the ranks decide alike.
    fn is_consistent(&self, node: &Node, split: &Split) -> bool {
        let rows = self.shard.whole + 1;
        let resized = |ty: &TensorType| {
            self.resized(&ty.sizes, rows)
                .map(|sizes| ty.with_sizes(sizes))
        };
        let operand = |(used, &is_cut): (&Use, &bool)| {
            let ty = self.program.type_of(used);
            resized(&ty).filter(|_| is_cut).unwrap_or(ty)
        };
        let operands = Vec::from_iter(node.inputs.iter().zip(&split.is_cut).map(operand));
        let Ok(outputs) = self
            .for_rows(&node.op, rows)
            .and_then(|op| op.outputs(&Vec::from_iter(&operands)))
        else {
            return false;
        };
        let mut pairs = outputs
            .iter()
            .zip(&self.program.values[node.outputs.clone()]);
        match split.along_batch {
            AlongBatch::RowByRow => pairs.all(|(ty, whole)| {
                whole.ty.shape().size() == 0 || resized(&whole.ty).as_ref() == Some(ty)
            }),
            AlongBatch::Sums => pairs.all(|(ty, whole)| *ty == whole.ty),
            AlongBatch::Reduces(reduce) => {
                matches!(
                    reduce.reduction,
                    Reduction::Sum | Reduction::Mean | Reduction::Variance
                ) && operands[0].dtype == DType::F32
            }
            AlongBatch::Mixes => false,
        }
    }

    /// This rank's rows of a value that can be cut.
    fn cut(&mut self, used: &Use) -> Result<Tensor> {
        let rows = self.shard.rows.clone();
        if let Some(cut) = &self.cuts[used.value] {
            return cut.reshape_to(
                self.resized(&used.sizes, rows.len())
                    .expect("it can be cut"),
            );
        }
        let per_sample = used.sizes.shape()[0] / self.shard.whole;
        self.whole(used)?.slice(
            0,
            (rows.start * per_sample) as isize..(rows.end * per_sample) as isize,
        )
    }

    fn whole(&mut self, used: &Use) -> Result<Tensor> {
        if self.wholes[used.value].is_none()
            && let Some(cut) = &self.cuts[used.value]
        {
            self.wholes[used.value] = Some(self.gather(cut)?);
        }
        used.view(
            self.wholes[used.value]
                .as_ref()
                .expect("a value is made before it is read"),
        )
    }

    /// All the ranks' rows: each pads its own with zeros, and they are added up.
    fn gather(&self, cut: &Tensor) -> Result<Tensor> {
        let rows = &self.shard.rows;
        let per_sample = cut.shape()[0] / rows.len();
        let widths =
            [rows.start, self.shard.whole - rows.end].map(|rows| Size::from(rows * per_sample));
        let padded = cut.apply(Pad {
            axis: 0,
            widths,
            value: 0.0,
        })?;
        if padded.dtype() != DType::I32 {
            return all_reduce(padded);
        }
        // The sums are of `float32`, which holds half an `int32` exactly.
        const HALF: i64 = 1 << 16;
        let high = padded
            .div(HALF)?
            .floor()?
            .minimum(HALF / 2 - 1)?
            .astype(DType::I32)?;
        let low = padded.sub(high.mul(HALF)?)?;
        all_reduce(high)?.mul(HALF)? + all_reduce(low)?
    }
}
