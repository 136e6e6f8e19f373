//! Replaying a model's program on tensors, which may have values, be symbols or be in a recording.

use alloc::{vec, vec::Vec};
use core::fmt;

use super::{Callee, Node, Program, Source, Step, Use};
use crate::{
    collect::TryVec,
    device::Shard,
    error::{Error, Result},
    op::{AlongBatch, Op, Reduce, Reduction, Sharded, SizeValue},
    parallel,
    shape::{Size, Sizes, Unknown},
    tensor::{Engine, EngineExt, Tensor, TensorExt},
};

/// Makes a call. Under data parallelism it is told which inputs are sharded.
pub type CallHandler<'a> =
    &'a dyn Fn(&dyn Callee, &[Tensor], Option<&[bool]>) -> Result<Vec<Tensor>>;

/// One result of a run.
pub struct Output {
    /// The result.
    pub tensor: Tensor,
    /// Whether it has only this rank's rows of the batch. Otherwise every rank has the same.
    pub is_sharded: bool,
}

impl Program<Step> {
    /// The outputs for `inputs`, which must have the ranks of its own.
    ///
    /// Under data parallelism, `sharded` says which inputs have only this rank's rows. By default
    /// all do.
    pub fn run(
        &self,
        engine: &Engine,
        inputs: &[Tensor],
        sharded: Option<&[bool]>,
        call: CallHandler,
    ) -> Result<Vec<Output>> {
        let has_rank = |(input, own): (&Tensor, &super::Value)| input.rank() == own.ty.rank();
        ensure!(
            inputs.len() == self.inputs && inputs.iter().zip(&self.values).all(has_rank),
            Shape,
            "the program cannot take the inputs {inputs:?}"
        );
        self.guards
            .iter()
            .try_for_each(|guard| engine.guard(guard))?;
        let mut run = Run {
            program: self,
            engine,
            inputs,
            sharded,
            shard: parallel::shard(engine),
            values: vec![None; self.values.len()],
            found_sizes: Vec::new(),
        };

        let mut last_use = vec![0; self.values.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            node.inputs
                .iter()
                .for_each(|input| last_use[input.value] = index);
        }
        self.outputs
            .iter()
            .for_each(|output| last_use[output.value] = usize::MAX);

        for (index, node) in self.nodes.iter().enumerate() {
            let operands = node.inputs.iter().map(|input| run.read(input)).try_vec()?;
            for input in node
                .inputs
                .iter()
                .filter(|input| last_use[input.value] == index)
            {
                run.values[input.value] = None;
            }
            let outputs = run.step(node, &operands, call)?;
            ensure!(
                outputs.len() == node.outputs.len(),
                Argument,
                "a call gave another number of outputs than before"
            );
            for (value, output) in node.outputs.clone().zip(outputs) {
                if self.uses_sizes {
                    if matches!(node.op, Step::Call(_)) {
                        run.note_sizes(value, &output);
                    }
                    run.check_sizes(value, &output)?;
                }
                run.values[value] = Some(output);
            }
        }
        let output = |used: &Use| {
            Ok(Output {
                tensor: run.read(used)?,
                is_sharded: run.is_sharded(&used.sizes),
            })
        };
        self.outputs.iter().map(output).try_vec()
    }
}

struct Run<'a> {
    program: &'a Program<Step>,
    engine: &'a Engine,
    inputs: &'a [Tensor],
    sharded: Option<&'a [bool]>,
    shard: Option<Shard>,
    /// What the nodes have made, until its last use.
    values: Vec<Option<Tensor>>,
    /// The sizes that calls have decided, each with what it came to.
    found_sizes: Vec<(Size, Size)>,
}

impl Run<'_> {
    fn read(&self, used: &Use) -> Result<Tensor> {
        match self.program.values[used.value].source {
            Source::Input(index) => Ok(self.inputs[index].clone()),
            Source::Constant(index) => Ok(self.program.constants[index].clone()),
            Source::Variable(index) => self.program.variables[index].value(),
            Source::Node(_) => Ok(self.values[used.value]
                .clone()
                .expect("a value is kept until its last use")),
        }
    }

    fn step(
        &self,
        node: &Node<Step>,
        operands: &[Tensor],
        call: CallHandler,
    ) -> Result<Vec<Tensor>> {
        let sharded = self.shard.as_ref().map(|_| {
            Vec::from_iter(
                node.inputs
                    .iter()
                    .map(|input| self.is_sharded(&input.sizes)),
            )
        });
        if let Step::Call(callee) = &node.op {
            return call(&**callee, operands, sharded.as_deref());
        }
        // As a number, the batch size is that of the whole batch.
        let is_whole = matches!(node.op, Step::Op(Op::SizeValue(SizeValue(_))));
        let mut step = node.op.clone();
        step.change_open_sizes(&mut |size| self.fill_in(size, is_whole))?;
        match sharded {
            Some(sharded) => self.step_on_shard(node, &step, operands, &sharded),
            None => step.run(self.engine, operands),
        }
    }

    /// Two open sizes that were broadcast together were taken to be equal. If one turns out to be
    /// 1,
    /// the steps that hold a size would go on with the wrong one.
    fn check_sizes(&self, value: usize, result: &Tensor) -> Result<()> {
        for (recorded, real) in self.program.values[value]
            .ty
            .sizes
            .iter()
            .zip(result.sizes().iter())
        {
            if let Some(real) = real.fixed()
                && let Some(recorded) = self
                    .fill_in(&recorded, false)
                    .ok()
                    .and_then(|size| size.fixed())
            {
                ensure!(
                    recorded == real,
                    Shape,
                    "an open size of {recorded} was broadcast to {real}, in a model that computes \
                     with its sizes";
                    "give the inputs equal sizes on that axis, or a fixed size of 1 in the Input"
                );
            }
        }
        Ok(())
    }

    fn note_sizes(&mut self, value: usize, result: &Tensor) {
        let pairs = self.program.values[value]
            .ty
            .sizes
            .iter()
            .zip(result.sizes().iter());
        self.found_sizes
            .extend(pairs.filter(|(recorded, _)| super::depends_on_result(recorded)));
    }

    /// `size` for the inputs of this run.
    fn fill_in(&self, size: &Size, is_whole: bool) -> Result<Size> {
        let given = |part: &Size| {
            if let Some((_, found)) = self
                .found_sizes
                .iter()
                .find(|(recorded, _)| recorded == part)
            {
                return Some(found.clone());
            }
            let axis_of = |input: usize| {
                self.program.values[input]
                    .ty
                    .sizes
                    .iter()
                    .position(|own| own == *part)
            };
            let (input, axis) =
                (0..self.inputs.len()).find_map(|input| Some((input, axis_of(input)?)))?;
            let size = self.inputs[input].sizes().get(axis);
            Some(match &self.shard {
                Some(shard) if is_whole && axis == 0 && self.is_input_sharded(input) => {
                    size * shard.whole / shard.rows.len()
                }
                _ => size,
            })
        };
        size.substitute(&given).ok_or_else(|| {
            error!(
                Shape,
                "an open size cannot be worked out from the model's inputs"
            )
        })
    }

    fn is_input_sharded(&self, input: usize) -> bool {
        self.sharded
            .is_none_or(|sharded| sharded.get(input) == Some(&true))
    }

    /// Whether a size of the program differs from rank to rank.
    fn follows_shard(&self, size: &Size) -> bool {
        let mut follows = false;
        size.for_each_variable(&mut |variable| {
            let is_batch_of = |input: usize| {
                let batch = self.program.values[input].ty.sizes.iter().next();
                self.is_input_sharded(input) && batch.is_some_and(|batch| batch.mentions(variable))
            };
            follows |= variable.as_variable() == Some(Unknown::TooComplex)
                || (0..self.inputs.len()).any(is_batch_of);
        });
        follows
    }

    /// Whether a size is a multiple of the batch size, so that the ranks' parts add up to it.
    fn is_whole_samples(&self, size: &Size) -> bool {
        let mut batches = self.program.values[..self.inputs.len()]
            .iter()
            .filter_map(|input| input.ty.sizes.iter().next());
        batches.any(|batch| (size % batch).fixed() == Some(0))
    }

    fn is_sharded(&self, sizes: &Sizes) -> bool {
        self.shard.is_some()
            && sizes
                .iter()
                .next()
                .is_some_and(|first| self.follows_shard(&first))
    }

    /// Runs a step on this rank's rows, with an all-reduce if it needs one.
    fn step_on_shard(
        &self,
        node: &Node<Step>,
        step: &Step,
        operands: &[Tensor],
        sharded: &[bool],
    ) -> Result<Vec<Tensor>> {
        let result = &self.program.values[node.outputs.start].ty.sizes;
        let is_sharded = self.is_sharded(result);
        let has_batch_elsewhere = result.iter().skip(1).any(|size| self.follows_shard(&size));
        let op = match step {
            Step::Op(op) => op,
            Step::Draw(_)
                if has_batch_elsewhere
                    || (is_sharded && !self.is_whole_samples(&result.get(0))) =>
            {
                return Err(refusal("random draw"));
            }
            Step::Draw(draw) if is_sharded => {
                return Ok(vec![parallel::draw_by_sample(
                    &draw.stream,
                    &draw.sizes,
                    draw.distribution,
                )?]);
            }
            Step::Assign(_) if sharded.contains(&true) => return Err(refusal("variable")),
            Step::Draw(_) | Step::Call(_) | Step::Assign(_) | Step::MaskOf(_) | Step::WithMask => {
                return step.run(self.engine, operands);
            }
        };

        let is_local = if sharded.contains(&true) {
            let describe = |(operand, &is_sharded): (&Tensor, &bool)| Sharded {
                is_sharded,
                rank: operand.rank(),
            };
            match op.along_batch(
                &Vec::from_iter(operands.iter().zip(sharded).map(describe)),
                result.rank(),
            ) {
                AlongBatch::Reduces(reduce) => return reduce_over_ranks(reduce, &operands[0]),
                AlongBatch::Sums if !is_sharded && !has_batch_elsewhere => {
                    return parallel::all_reduce_each(step.run(self.engine, operands)?);
                }
                AlongBatch::RowByRow => is_sharded,
                AlongBatch::Sums | AlongBatch::Mixes => false,
            }
        } else {
            // Filling and broadcasting make every row alike. Anything else would give each rank the
            // first rows.
            !is_sharded || (op.is_elementwise() && self.is_whole_samples(&result.get(0)))
        };
        if !is_local || has_batch_elsewhere {
            return Err(refusal(op.kind()));
        }
        step.run(self.engine, operands)
    }
}

pub(super) fn reduce_over_ranks(op: &Reduce, x: &Tensor) -> Result<Vec<Tensor>> {
    Ok(match op.reduction {
        Reduction::Sum => vec![parallel::all_reduce(x.apply(op.clone())?)?],
        Reduction::Mean => vec![parallel::all_reduce(parallel::scale_by_shard(
            x.apply(op.clone())?,
        )?)?],
        Reduction::Variance => {
            let (mean, variance) =
                parallel::moments(x, &Vec::from_iter(0..op.axes.end as isize), op.keepdims)?;
            vec![variance, mean]
        }
        Reduction::Min | Reduction::Max | Reduction::ArgMin | Reduction::ArgMax => {
            return Err(refusal(format_args!("{:?}", op.reduction)));
        }
    })
}

fn refusal(what: impl fmt::Display) -> Error {
    error!(
        Argument,
        "the batch cannot be split among ranks, since the model or its loss has a {what} across \
         the samples";
        "only sum, mean and variance may cross the batch axis; rewrite that step, or train on one \
         rank"
    )
}
