//! Asking the back end which launches should run as one kernel.

use alloc::vec::Vec;

use super::fuse::Launch;
use crate::{
    backend::{Dataflow, Grouping},
    program::{Program, Source},
    tensor::Engine,
};

pub(super) fn group(engine: &Engine, program: &Program, launches: &[Launch]) -> Grouping {
    let memory_of = |&value: &usize| {
        let variable = match program.values[value].source {
            Source::Variable(variable) => Some(variable),
            _ => program.values[value].assigned_to,
        };
        variable.unwrap_or(program.variables.len() + value)
    };
    let operands = launches
        .iter()
        .flat_map(|launch| launch.inputs.iter().chain(&launch.outputs));
    let memory = Vec::from_iter(operands.map(memory_of));
    let mut rest = &memory[..];
    let mut take = |count: usize| rest.split_off(..count).expect("every operand is listed");
    let dataflow = Vec::from_iter(launches.iter().map(|launch| {
        let inputs = take(launch.inputs.len());
        let outputs = take(launch.outputs.len());
        Dataflow {
            work: &launch.work,
            inputs,
            outputs,
            assigns: outputs
                .iter()
                .any(|&memory| memory < program.variables.len()),
        }
    }));
    let device = engine.device();
    let mut grouping = device.backend.group(&dataflow);
    if device.is_observed() {
        // An observer is told the time of each layer and operation, so at most two of one layer stay together.
        grouping.groups.retain(|group| {
            let scope_of = |&launch: &usize| &program.nodes[launches[launch].node].scope;
            let members = &grouping.order[group.members.clone()];
            matches!(members, [first, second] if scope_of(first) == scope_of(second))
        });
    }
    grouping
}
