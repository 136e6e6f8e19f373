//! Choosing which recorded operations run, and in what order.

use alloc::{vec, vec::Vec};

use super::record::{Program, Source};
use crate::order::sorted_by;

/// The nodes that an output or a variable needs, in an order that they can run in.
///
/// Heavy operations keep their order, and each elementwise one moves up to the earliest moment
/// that it can run. So a weight is updated right after its gradient is made and its old value is
/// last read, and the gradients are never all alive at once.
pub(super) fn schedule(program: &Program) -> Vec<usize> {
    let mut needed: Vec<bool> = program.values.iter().map(|value| value.assigned_to.is_some()).collect();
    program.outputs.iter().for_each(|output| needed[output.value] = true);
    let mut order = Vec::new();
    for (index, node) in program.nodes.iter().enumerate().rev() {
        if node.outputs.iter().any(|&value| needed[value]) {
            node.inputs.iter().for_each(|input| needed[input.value] = true);
            order.push(index);
        }
    }
    order.reverse();

    // A moment is one more than the index of the heavy node to follow.
    let mut moment = vec![0; program.nodes.len()];
    let mut last_read = vec![0; program.variables.len()];
    for &index in &order {
        let node = &program.nodes[index];
        let sources = || node.inputs.iter().map(|input| program.values[input.value].source);
        let inputs_ready =
            sources().map(|source| if let Source::Node(node) = source { moment[node] } else { 0 });
        let target_free = program.values[node.outputs[0]].assigned_to.map(|variable| last_read[variable]);
        moment[index] = match node.op.is_elementwise() {
            true => inputs_ready.chain(target_free).max().unwrap_or(0),
            false => index + 1,
        };
        for source in sources() {
            if let Source::Variable(variable) = source {
                last_read[variable] = last_read[variable].max(moment[index]);
            }
        }
    }
    sorted_by(order, |&index| moment[index])
}
