//! Mixed precision: keeping activations, and their gradients, in `bfloat16` between launches.
//!
//! Only what is stored changes. Every launch still computes in `float32`, and weights, statistics,
//! the model's outputs and the loss stay as they are.

use alloc::{vec, vec::Vec};

use super::{fuse::Launch, record::Program};
use crate::{
    DType,
    backend::{Formula, Store, Term, Work},
    op::{Activations, Bfloat16},
    scope::Phase,
};

pub(super) fn narrow(program: &mut Program, launches: &mut [Launch]) {
    let mut chosen = activations(program);
    // Refusing one value can break up a group that has to share a type, so this goes on until none does.
    while launches.iter().fold(false, |changed, launch| refuse(launch, &mut chosen) | changed) {}

    for (value, _) in program.values.iter_mut().zip(&chosen).filter(|&(_, &chosen)| chosen) {
        value.spec.dtype = DType::BF16;
    }
    for Launch { work, inputs, outputs, .. } in launches {
        if let Work::Op(call) = work
            && call.op.feeds_formulas()
            && chosen[outputs[0]]
        {
            let store = Store { term: 0, dtype: DType::F32, overwrites: None };
            let (len, terms) = (call.outputs[0].shape.size(), vec![Term::Product]);
            *work =
                Work::Fused(call.clone(), Formula { len, terms, outputs: vec![store], ..Formula::default() });
        }
        let (call, formula) = match work {
            Work::Op(call) => (Some(call), None),
            Work::Formula(formula) => (None, Some(formula)),
            Work::Fused(call, formula) => (Some(call), Some(formula)),
        };
        let (mut read, mut written): (Vec<&mut DType>, Vec<&mut DType>) = (Vec::new(), Vec::new());
        if let Some(call) = call {
            read.extend(call.inputs.iter_mut().map(|spec| &mut spec.dtype));
            written.extend(call.outputs.iter_mut().map(|spec| &mut spec.dtype).filter(|_| formula.is_none()));
        }
        if let Some(formula) = formula {
            read.extend(formula.inputs.iter_mut().map(|load| &mut load.spec.dtype));
            written.extend(formula.outputs.iter_mut().map(|store| &mut store.dtype));
        }
        let operands = read.into_iter().zip(&*inputs).chain(written.into_iter().zip(&*outputs));
        operands.filter(|&(_, &value)| chosen[value]).for_each(|(dtype, _)| *dtype = DType::BF16);
    }
}

/// The values that come from a product, by way of no sum, and that only layers make and read.
fn activations(program: &Program) -> Vec<bool> {
    let mut from_product = vec![false; program.values.len()];
    let mut private: Vec<bool> = program
        .values
        .iter()
        .map(|value| value.spec.dtype == DType::F32 && value.assigned_to.is_none())
        .collect();
    program.outputs.iter().for_each(|output| private[output.value] = false);
    for node in &program.nodes {
        let inputs = || node.inputs.iter().map(|input| input.value);
        let is_activation = match node.op.signature().activations {
            Activations::Made => true,
            Activations::Passed => inputs().any(|value| from_product[value]),
            Activations::None => false,
        };
        node.outputs.iter().for_each(|&value| from_product[value] = is_activation);
        if node.scope.layer.is_none() || node.scope.phase == Phase::Update || node.is_pooled {
            inputs().chain(node.outputs.iter().copied()).for_each(|value| private[value] = false);
        }
    }
    private.into_iter().zip(from_product).map(|(private, from_product)| private && from_product).collect()
}

/// Takes back the choice of any value that this launch cannot have in `bfloat16`. Says whether there was one.
fn refuse(Launch { work, inputs, outputs, .. }: &Launch, chosen: &mut [bool]) -> bool {
    let mut changed = false;
    let mut all_or_none = |groups: &[&[usize]], possible: bool| {
        let values = || groups.iter().copied().flatten();
        if !(possible && values().all(|&value| chosen[value])) {
            values().for_each(|&value| changed |= core::mem::take(&mut chosen[value]));
        }
    };
    match work {
        Work::Formula(formula) if !formula.integer => {}
        Work::Formula(_) => all_or_none(&[inputs, outputs], false),
        Work::Op(call) | Work::Fused(call, _) => match call.op.signature().bfloat16 {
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
