//! Gradient checkpointing, which trades time for memory: letting activations go after the forward
//! pass, and making them again when the backward pass asks.
//!
//! The forward pass is cut into segments. What crosses a cut is kept, and so is the last segment.
//! Any other launch is repeated at most once, as it was, so the results have the same bits.

use alloc::{vec, vec::Vec};

use super::fuse::Launch;
use crate::{
    backend::Work,
    collect::sorted_by,
    device::Phase,
    op::Op,
    program::{Program, Value},
};

/// What the forward pass leaves for the backward pass.
pub(super) struct Saved<'a> {
    launches: &'a [Launch],
    /// The first launch of the backward pass.
    turn: usize,
    /// For each temporary of the forward pass: the launch that makes it, and the last there to read
    /// it.
    spans: Vec<Option<(usize, usize)>>,
    /// Before each launch: the bytes saved so far, and the bytes that a cut there would have to
    /// keep.
    so_far: Vec<u128>,
    crossing: Vec<u128>,
}

impl<'a> Saved<'a> {
    pub fn new(program: &Program, launches: &'a [Launch]) -> Self {
        // Elementwise work is scheduled as early as it can be, so it does not show where the passes
        // meet.
        let starts_backward = |launch: &Launch| {
            !matches!(launch.work, Work::Elementwise(_))
                && program.nodes[launch.node].scope.phase == Phase::Backward
        };
        let turn = launches.iter().position(starts_backward).unwrap_or(0);
        let mut spans = vec![None; program.values.len()];
        let mut is_saved = vec![false; program.values.len()];
        for (index, launch) in launches[..turn].iter().enumerate() {
            for &value in &launch.inputs {
                spans[value] = spans[value].map(|(made, _)| (made, index));
            }
            for &value in launch
                .outputs
                .iter()
                .filter(|&&value| program.values[value].assigned_to.is_none())
            {
                spans[value] = Some((index, index));
            }
        }
        program
            .outputs
            .iter()
            .for_each(|output| spans[output.value] = None);
        // An all-reduce involves the other ranks, so it must run exactly once.
        for node in program
            .nodes
            .iter()
            .filter(|node| matches!(node.op, Op::AllReduce(_)))
        {
            spans[node.outputs.start] = None;
        }
        launches[turn..]
            .iter()
            .flat_map(|launch| &launch.inputs)
            .for_each(|&value| is_saved[value] = true);

        let mut so_far = vec![0u128; turn + 1];
        let mut crossing = vec![0u128; turn + 1];
        for ((span, value), is_saved) in spans.iter().zip(&program.values).zip(is_saved) {
            let Some((made, read)) = *span else { continue };
            let bytes = value.ty.spec().bytes() as u128;
            so_far[made + 1] += if is_saved { bytes } else { 0 };
            crossing[made + 1] = crossing[made + 1].wrapping_add(bytes);
            crossing[read + 1] = crossing[read + 1].wrapping_sub(bytes);
        }
        for index in 0..turn {
            so_far[index + 1] += so_far[index];
            crossing[index + 1] = crossing[index + 1].wrapping_add(crossing[index]);
        }
        // Keeping everything this small, such as batch statistics, costs a hundredth at most.
        let trifle = so_far[turn] / 100 / spans.iter().flatten().count().max(1) as u128;
        for (span, value) in spans.iter_mut().zip(&program.values) {
            span.take_if(|_| value.ty.spec().bytes() as u128 <= trifle);
        }
        Self {
            launches,
            turn,
            spans,
            so_far,
            crossing,
        }
    }

    /// The numbers of segments that are worth trying, the fastest first.
    pub fn choices(&self) -> impl Iterator<Item = usize> + use<> {
        // The least memory is near the square root of the depth.
        let most = (2 * self.turn.isqrt()).min(self.turn);
        core::iter::successors(Some(2), |count| Some(count + 1 + count / 4))
            .take_while(move |&count| count <= most)
    }

    /// Where each of `count` segments but the first starts: near equal shares, where least crosses.
    fn cuts(&self, count: usize) -> Vec<usize> {
        let share = self.so_far[self.turn] / count as u128;
        let cut = |index: usize| {
            let target = share * index as u128;
            let distance = |at: usize| self.so_far[at].abs_diff(target);
            (0..=self.turn).min_by_key(|&at| {
                (
                    distance(at).saturating_sub(share / 8),
                    self.crossing[at],
                    distance(at),
                )
            })
        };
        (1..count).filter_map(cut).collect()
    }

    /// The launches with the forward pass cut into `count` segments. Their new values are added to
    /// `program`.
    pub fn recompute(&self, program: &mut Program, count: usize) -> Vec<Launch> {
        let cuts = self.cuts(count);
        let segment = |index: usize| cuts.partition_point(|&cut| cut <= index);
        let maker_of_dropped = |value: usize| {
            let (made, read) = self.spans[value]?;
            (segment(made) == segment(read) && segment(made) < cuts.len()).then_some(made)
        };
        let mut current: Vec<usize> = (0..self.spans.len()).collect();
        let mut is_repeated = vec![false; self.turn];
        let mut result = self.launches[..self.turn].to_vec();
        for launch in &self.launches[self.turn..] {
            let mut wanted = launch.inputs.clone();
            let mut needed = Vec::new();
            while let Some(value) = wanted.pop() {
                if let Some(maker) = maker_of_dropped(value).filter(|&maker| !is_repeated[maker]) {
                    is_repeated[maker] = true;
                    needed.push(maker);
                    wanted.extend(&self.launches[maker].inputs);
                }
            }
            for maker in sorted_by(needed, |&maker| maker) {
                let mut again = self.launches[maker].reading(&current);
                for output in &mut again.outputs {
                    program.values.push(Value {
                        assigned_to: None,
                        ..program.values[*output].clone()
                    });
                    let old = core::mem::replace(output, program.values.len() - 1);
                    if maker_of_dropped(old).is_some() {
                        current[old] = *output;
                    }
                }
                result.push(Launch {
                    is_repeat: true,
                    ..again
                });
            }
            result.push(launch.reading(&current));
        }
        result
    }
}

impl Launch {
    fn reading(&self, current: &[usize]) -> Self {
        Self {
            inputs: self.inputs.iter().map(|&value| current[value]).collect(),
            ..self.clone()
        }
    }
}
