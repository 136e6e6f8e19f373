//! Mixed precision: keeping activations, and their gradients, in `bfloat16` between launches.
//!
//! Sums and elementwise arithmetic stay in `float32`, as do weights, statistics, the outputs and whatever is
//! outside a named scope. A device that multiplies `bfloat16` faster may round the operands of a matmul.

use alloc::{vec, vec::Vec};

use super::fuse::Launch;
use crate::{
    backend::{Fusion, Store, Term, Work},
    device::Phase,
    dtype::DType,
    op::{Activations, Bfloat16, Function, Op},
    program::{Program, Source, Value},
};

/// Has each matmul read a `bfloat16` weight itself, and not a copy of it in `float32`.
pub(super) fn read_bfloat16_weights_in_place(program: &mut Program) {
    for index in 0..program.nodes.len() {
        if !matches!(program.nodes[index].op, Op::MatMul(_)) {
            continue;
        }
        let Some(cast) = program.maker(program.nodes[index].inputs[1].value) else {
            continue;
        };
        if let (Op::Elementwise(op), [source]) = (&cast.op, &cast.inputs[..])
            && op.function == Function::Cast(DType::F32)
            && let Value {
                ty,
                source: Source::Variable(_),
                ..
            } = &program.values[source.value]
            && ty.dtype == DType::BF16
        {
            program.nodes[index].inputs[1].value = source.value;
        }
    }
}

pub(super) fn use_bfloat16(program: &mut Program, order: &[usize], launches: &mut [Launch]) {
    let mut chosen = activations(program, order);
    // Refusing one value can break up a group that has to share a type, so this goes on until none
    // does.
    let mut changed = true;
    while changed {
        changed = false;
        for launch in launches.iter() {
            changed |= refuse(launch, &mut chosen);
        }
    }

    for (value, _) in program
        .values
        .iter_mut()
        .zip(&chosen)
        .filter(|&(_, &chosen)| chosen)
    {
        value.ty.dtype = DType::BF16;
    }
    for Launch {
        work,
        inputs,
        outputs,
        node,
        ..
    } in launches
    {
        if let Work::Op(call) = work
            && call.op.has_epilogue()
            && chosen[outputs[0]]
        {
            let store = Store {
                term: 0,
                dtype: DType::F32,
                overwrites: None,
            };
            let len = call.outputs[0].shape.size();
            let terms = vec![Term::OpResult];
            *work = Work::WithEpilogue(
                call.clone(),
                Fusion {
                    len,
                    terms,
                    outputs: vec![store],
                    ..Fusion::default()
                },
            );
        }
        let (call, fusion) = match work {
            Work::Op(call) => (Some(call), None),
            Work::Elementwise(fusion) => (None, Some(fusion)),
            Work::WithEpilogue(call, fusion) => (Some(call), Some(fusion)),
        };
        let mut read: Vec<&mut DType> = Vec::new();
        let mut written: Vec<&mut DType> = Vec::new();
        if let Some(call) = call {
            let scope = &program.nodes[*node].scope;
            call.is_mixed_precision = scope.name.is_some() && scope.phase != Phase::Update;
            read.extend(call.inputs.iter_mut().map(|spec| &mut spec.dtype));
            written.extend(
                call.outputs
                    .iter_mut()
                    .map(|spec| &mut spec.dtype)
                    .filter(|_| fusion.is_none()),
            );
        }
        if let Some(fusion) = fusion {
            read.extend(fusion.inputs.iter_mut().map(|load| &mut load.spec.dtype));
            written.extend(fusion.outputs.iter_mut().map(|store| &mut store.dtype));
        }
        let operands = read
            .into_iter()
            .zip(&*inputs)
            .chain(written.into_iter().zip(&*outputs));
        operands
            .filter(|&(_, &value)| chosen[value])
            .for_each(|(dtype, _)| *dtype = DType::BF16);
    }
}

/// For each value, whether it is an activation that may be kept in `bfloat16`. Those are the
/// results of matmuls, convolutions and recurrences and what follows from them, up to the next
/// reduction, as long as they are made and read only inside named scopes.
fn activations(program: &Program, order: &[usize]) -> Vec<bool> {
    let mut activations = vec![false; program.values.len()];
    let mut private: Vec<bool> = program
        .values
        .iter()
        .map(|value| value.ty.dtype == DType::F32 && value.assigned_to.is_none())
        .collect();
    program
        .outputs
        .iter()
        .for_each(|output| private[output.value] = false);
    for node in order.iter().map(|&index| &program.nodes[index]) {
        let inputs = || node.inputs.iter().map(|input| input.value);
        let is_activation = match node.op.signature().activations {
            Activations::Made => true,
            Activations::Passed => inputs().any(|value| activations[value]),
            Activations::None => false,
        };
        activations[node.outputs.clone()].fill(is_activation);
        if node.scope.name.is_none()
            || node.scope.phase == Phase::Update
            || matches!(node.op, Op::AllReduce(_))
        {
            inputs()
                .chain(node.outputs.clone())
                .for_each(|value| private[value] = false);
        }
    }
    private
        .into_iter()
        .zip(activations)
        .map(|(is_private, is_activation)| is_private && is_activation)
        .collect()
}

/// Takes back the choice of any value that this launch cannot have in `bfloat16`. Says whether
/// there was one.
fn refuse(
    Launch {
        work,
        inputs,
        outputs,
        ..
    }: &Launch,
    chosen: &mut [bool],
) -> bool {
    let mut changed = false;
    let mut all_or_none = |groups: &[&[usize]], possible: bool| {
        let values = || groups.iter().copied().flatten();
        if !(possible && values().all(|&value| chosen[value])) {
            values().for_each(|&value| changed |= core::mem::take(&mut chosen[value]));
        }
    };
    match work {
        Work::Elementwise(fusion) if !fusion.integer => {}
        Work::Elementwise(_) => all_or_none(&[inputs, outputs], false),
        Work::Op(call) | Work::WithEpilogue(call, _) => match call.op.signature().bfloat16 {
            Bfloat16::Any => {}
            Bfloat16::AnyButInput(input) => all_or_none(&[&inputs[input..=input]], false),
            Bfloat16::AnyInput => all_or_none(&[outputs], false),
            Bfloat16::AllOrNone => all_or_none(&[inputs, outputs], true),
            Bfloat16::AllOrNoneAround(count) => {
                all_or_none(&[&inputs[..count]], true);
                all_or_none(&[&inputs[count..], outputs], true);
            }
            Bfloat16::None => all_or_none(&[inputs, outputs], false),
        },
    }
    changed
}
