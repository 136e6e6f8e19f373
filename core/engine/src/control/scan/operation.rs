//! A scan as an operation. Its gradient is another scan, in the other direction, which runs each
//! step again from the carry that it started with. So only the carries are kept between the passes.

use alloc::{boxed::Box, vec, vec::Vec};

use super::{Scanned, time_major};
use crate::{
    backend::Kernel,
    collect::TryVec,
    error::Result,
    gradient::pull_back,
    op::{Backward, Nested},
    program::Program,
    shape::TensorType,
    tensor::{Engine, Tensor},
};

/// Inputs: the carries, the sequences, and what stays the same at every step. Outputs: the last
/// carries, and then the other outputs of `program`, stacked.
pub(super) struct Scan {
    pub types: [Vec<TensorType>; 2],
    /// One step, with inputs and outputs in the same order.
    pub program: Program,
    pub carries: usize,
    pub sequences: usize,
    pub steps: usize,
    pub reverse: bool,
    /// Whether the last outputs are the carries that each step started with.
    pub keeps_starts: bool,
}

impl Scan {
    pub(super) fn step(&self, engine: &Engine, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.program.replay(engine, [inputs, &[], &[]])
    }

    /// The carries that each step started with, stacked.
    fn starts(&self, engine: &Engine, at: &Backward) -> Result<Vec<Tensor>> {
        if self.keeps_starts {
            return Ok(at.outputs[at.outputs.len() - self.carries..].to_vec());
        }
        let (carry, rest) = at.inputs.split_at(self.carries);
        let (sequences, fixed) = rest.split_at(self.sequences);
        let again = time_major(
            engine,
            carry,
            sequences,
            self.steps,
            self.reverse,
            &|carry, step| {
                let mut next = self.step(engine, &[carry, step, fixed].concat())?;
                next.truncate(self.carries);
                Ok(Scanned {
                    carry: next,
                    outputs: carry.to_vec(),
                })
            },
        )?;
        Ok(again.outputs)
    }
}

impl Nested for Scan {
    fn name(&self) -> &'static str {
        "scan"
    }

    fn types(&self) -> &[Vec<TensorType>; 2] {
        &self.types
    }

    fn is_differentiable_in(&self, _: usize) -> bool {
        true
    }

    fn gradients(&self, at: &Backward) -> Result<Vec<Tensor>> {
        let engine = at.outputs[0].engine();
        let varying = self.carries + self.sequences;
        let fixed = &at.inputs[varying..];

        // Each gradient is carried, stacked or summed, as its input was carried, sliced or fixed. A
        // carry's must be followed even if that of its first value is not wanted.
        let is_followed = |input: usize| {
            at.wanted[input] || (input < self.carries && at.inputs[input].dtype().is_float())
        };
        let followed = Vec::from_iter((0..at.inputs.len()).map(is_followed));
        let stacked = Vec::from_iter((self.carries..varying).filter(|&input| followed[input]));
        let others = (0..self.carries).chain(varying..at.inputs.len());
        let carried = Vec::from_iter(others.filter(|&input| followed[input]));

        let first = |&input: &usize| match at.upstream.get(input) {
            Some(Some(gradient)) if input < self.carries => Ok(gradient.clone()),
            _ => at.inputs[input].zeros_like(),
        };
        let of_outputs = &at.upstream[self.carries..];
        let mut sequences = self.starts(engine, at)?;
        sequences.extend_from_slice(&at.inputs[self.carries..varying]);
        sequences.extend(of_outputs.iter().flatten().cloned());

        let cell = |so_far: &[Tensor], step: &[Tensor]| {
            let inputs = [&step[..varying], fixed].concat();
            let mut upstream = vec![None; self.carries];
            for (&input, gradient) in carried
                .iter()
                .zip(so_far)
                .filter(|&(&input, _)| input < self.carries)
            {
                upstream[input] = Some(gradient.clone());
            }
            let mut given = step[varying..].iter();
            upstream.extend(
                of_outputs
                    .iter()
                    .map(|whole| whole.as_ref().and_then(|_| given.next().cloned())),
            );

            let gradients = pull_back(engine, &inputs, &followed, &upstream, &|inputs| {
                self.step(engine, inputs)
            })?;
            let of = |&input: &usize| {
                gradients[input]
                    .clone()
                    .map_or_else(|| inputs[input].zeros_like(), Ok)
            };
            let next = |(input, so_far): (&usize, &Tensor)| {
                if *input < self.carries {
                    of(input)
                } else {
                    so_far.add(of(input)?)
                }
            };
            Ok(Scanned {
                carry: carried.iter().zip(so_far).map(next).try_vec()?,
                outputs: stacked.iter().map(of).try_vec()?,
            })
        };
        let back = time_major(
            engine,
            &carried.iter().map(first).try_vec()?,
            &sequences,
            self.steps,
            !self.reverse,
            &cell,
        )?;

        let mut all = vec![None; at.inputs.len()];
        for (&input, gradient) in carried
            .iter()
            .zip(back.carry)
            .chain(stacked.iter().zip(back.outputs))
        {
            all[input] = Some(gradient).filter(|_| at.wanted[input]);
        }
        Ok(all.into_iter().flatten().collect())
    }

    fn kernel(&self, engine: &Engine) -> Result<Box<dyn Kernel>> {
        self.prepare(engine)
    }
}
