//! Choosing which recorded operations run, and in what order.

use alloc::{vec, vec::Vec};

use crate::{
    collect::sorted_by,
    program::{Program, Source},
};

/// The nodes that an output or a variable needs, in an order that they can run in.
///
/// Heavy operations keep their order, and each elementwise one moves up to the earliest moment
/// that it can run. So a weight is updated right after its gradient is made and its old value is
/// last read, and the gradients are never all alive at once.
pub(super) fn schedule(program: &Program) -> Vec<usize> {
    let needed = program.needed_values();
    let is_needed = |&index: &usize| needed[program.nodes[index].outputs.clone()].contains(&true);
    let order = Vec::from_iter((0..program.nodes.len()).filter(is_needed));

    // A moment is one more than the index of the heavy node to follow.
    let mut moment = vec![0; program.nodes.len()];
    let mut last_read = vec![0; program.variables.len()];
    for &index in &order {
        let node = &program.nodes[index];
        let sources = || {
            node.inputs
                .iter()
                .map(|input| program.values[input.value].source)
        };
        let inputs_ready = sources().map(|source| {
            if let Source::Node(node) = source {
                moment[node]
            } else {
                0
            }
        });
        let target_free = program.values[node.outputs.start]
            .assigned_to
            .map(|variable| last_read[variable]);
        moment[index] = if node.op.is_elementwise() {
            inputs_ready.chain(target_free).max().unwrap_or(0)
        } else {
            index + 1
        };
        for source in sources() {
            if let Source::Variable(variable) = source {
                last_read[variable] = last_read[variable].max(moment[index]);
            }
        }
    }
    sorted_by(order, |&index| moment[index])
}
