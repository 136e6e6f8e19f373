//! Computing cheap values again in the backward pass, instead of keeping them.
//!
//! A normalization or an activation leaves intermediate values that its gradient reads. Each follows
//! from values that are kept anyway by a few elementwise operations, which then fuse into the kernel that
//! reads it. For a large tensor that is quicker than a trip through main memory, so it is always done.

use alloc::{vec, vec::Vec};

use crate::{
    device::Phase,
    program::{Node, Program, Source},
};

/// A smaller value is likely to be in the cache still.
const MIN_BYTES: usize = 1 << 19;
/// The most operations that one value may take to compute again.
const MAX_OPERATIONS: usize = 8;
/// An operand that is this many times smaller than the result is as good as free to keep.
const SMALL_FRACTION: usize = 16;

/// Adds the repeated nodes to `program`, and gives `order` with them in it.
pub(super) fn rematerialize(program: &mut Program, order: Vec<usize>) -> Vec<usize> {
    // Elementwise work is scheduled as early as it can be, so it does not show where the passes meet.
    let starts_backward = |&index: &usize| {
        let node = &program.nodes[index];
        !node.op.is_elementwise() && node.scope.phase == Phase::Backward
    };
    let Some(turn) = order.iter().position(starts_backward) else {
        return order;
    };
    let (forward, backward) = order.split_at(turn);
    let is_dropped = choose(program, forward, backward);

    let mut copies = vec![None; is_dropped.len()];
    let mut result = forward.to_vec();
    for &index in backward {
        for input in 0..program.nodes[index].inputs.len() {
            let value = program.nodes[index].inputs[input].value;
            let copy = repeat(program, value, &is_dropped, &mut copies, &mut result);
            program.nodes[index].inputs[input].value = copy;
        }
        result.push(index);
    }
    without_unread(program, result, &is_dropped)
}

/// Leaves out the first making of each dropped value that only the backward pass read, such as a ReLU's mask.
fn without_unread(program: &Program, mut order: Vec<usize>, is_dropped: &[bool]) -> Vec<usize> {
    let mut is_read = vec![false; program.values.len()];
    order.reverse();
    order.retain(|&index| {
        let node = &program.nodes[index];
        let value = node.outputs.start;
        let is_needed = is_read[value] || is_dropped.get(value) != Some(&true);
        for input in &node.inputs {
            is_read[input.value] |= is_needed;
        }
        is_needed
    });
    order.reverse();
    order
}

/// For each value, whether the backward pass is to compute it again if it needs it.
fn choose(program: &Program, forward: &[usize], backward: &[usize]) -> Vec<bool> {
    let mut is_saved = vec![false; program.values.len()];
    let mut must_stay = Vec::from_iter(
        program
            .values
            .iter()
            .map(|value| value.assigned_to.is_some()),
    );
    for output in &program.outputs {
        must_stay[output.value] = true;
    }
    for node in backward.iter().map(|&index| &program.nodes[index]) {
        let size = program.values[node.outputs.start].ty.shape().size();
        for input in &node.inputs {
            is_saved[input.value] = true;
            // Only such a reader would take the operations into its own kernel.
            must_stay[input.value] |=
                !node.op.is_elementwise() || input.sizes.shape().size() != size;
        }
    }
    let mut changes = vec![false; program.variables.len()];
    for variable in program.values.iter().filter_map(|value| value.assigned_to) {
        changes[variable] = true;
    }

    let mut is_dropped = vec![false; program.values.len()];
    let mut operations = vec![0; program.values.len()];
    let bytes = |value: usize| program.values[value].ty.spec().bytes();
    for node in forward.iter().map(|&index| &program.nodes[index]) {
        let value = node.outputs.start;
        if !node.op.is_elementwise() || must_stay[value] || bytes(value) < MIN_BYTES {
            continue;
        }
        let is_available = |input: usize| match program.values[input].source {
            Source::Input(_) | Source::Constant(_) => true,
            Source::Variable(variable) => !changes[variable],
            Source::Node(_) => {
                is_saved[input]
                    || is_dropped[input]
                    || bytes(input) <= bytes(value) / SMALL_FRACTION
            }
        };
        let inputs = || node.inputs.iter().map(|input| input.value);
        let count = 1 + inputs().map(|input| operations[input]).sum::<usize>();
        if count <= MAX_OPERATIONS && inputs().all(is_available) {
            is_dropped[value] = true;
            operations[value] = count;
        }
    }
    is_dropped
}

/// What the backward pass reads for `value`: itself, or a copy whose nodes are added to `order` once.
fn repeat(
    program: &mut Program,
    value: usize,
    is_dropped: &[bool],
    copies: &mut [Option<usize>],
    order: &mut Vec<usize>,
) -> usize {
    let Some(maker) = program.maker(value).filter(|_| is_dropped[value]) else {
        return value;
    };
    if let Some(copy) = copies[value] {
        return copy;
    }
    let op = maker.op.clone();
    let scope = maker.scope.clone();
    let mut inputs = maker.inputs.clone();
    for input in &mut inputs {
        input.value = repeat(program, input.value, is_dropped, copies, order);
    }
    let index = program.nodes.len();
    let copy = program.add_value(program.values[value].ty.clone(), Source::Node(index));
    program.nodes.push(Node {
        op,
        inputs,
        outputs: copy..copy + 1,
        scope,
    });
    order.push(index);
    copies[value] = Some(copy);
    copy
}
