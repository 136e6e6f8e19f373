//! Which routine does each piece of work.

use alloc::boxed::Box;

use super::{
    Machine, Routine, attention,
    conv::{depthwise, direct, kernel_gradient, pool, scatter, winograd},
    fused, matmul,
    movement::{index, strided, transpose},
    random, recurrent, reduce, scan, softmax,
};
use crate::{
    backend::{OpCall, Work},
    op::Op,
};

/// The most terms of an in-place fusion that is taken for a single operation, and not for an
/// optimizer update.
const MAX_UNFUSED_TERMS: usize = 3;

pub(super) fn routine_of(machine: &Machine, work: &Work) -> Box<dyn Routine> {
    match work {
        Work::Elementwise(fusion) if fusion.integer => Box::new(fused::Integers::new(fusion)),
        Work::Elementwise(fusion) => Box::new(fused::Program::new(machine.isa, fusion)),
        Work::Op(call) | Work::WithEpilogue(call, _) => {
            routine_of_call(machine, call, epilogue_of(machine, work))
        }
    }
}

pub(super) fn epilogue_of(machine: &Machine, work: &Work) -> Option<fused::Program> {
    work.fusion()
        .map(|fusion| fused::Program::new(machine.isa, fusion))
}

/// Training meets denormals in matmuls, convolutions and optimizer updates, so those flush them to zero. A single
/// elementwise operation keeps IEEE behaviour.
pub(super) fn flushes_denormals(work: &Work) -> bool {
    match work {
        Work::Elementwise(fusion) => fusion.is_update && fusion.terms.len() > MAX_UNFUSED_TERMS,
        Work::Op(call) | Work::WithEpilogue(call, _) => {
            call.op.has_epilogue()
                || matches!(
                    call.op,
                    Op::ConvKernelGradient(_)
                        | Op::Depthwise(_)
                        | Op::Recurrent(_)
                        | Op::RecurrentGradient(_)
                        | Op::Attention(_)
                        | Op::AttentionGradient(_)
                )
        }
    }
}

fn routine_of_call(
    machine: &Machine,
    call: &OpCall,
    epilogue: Option<fused::Program>,
) -> Box<dyn Routine> {
    // The filters are the last axis of the kernel, and of the results' gradient.
    let is_winograd =
        |window, images| winograd::suits(machine.isa, window, images, call.inputs[1].shape[3]);
    match &call.op {
        Op::MatMul(op) if matmul::FewRows::suits(op, call) => {
            Box::new(matmul::FewRows::new(op, call, epilogue))
        }
        Op::MatMul(op) if matmul::SmallBatch::suits(machine.isa, op, call) => {
            Box::new(matmul::SmallBatch::new(machine, op, call, epilogue))
        }
        Op::MatMul(op) => Box::new(matmul::MatMul::new(machine, op, call, epilogue)),
        Op::Conv(op) if is_winograd(&op.0, call.inputs[0]) => Box::new(
            winograd::WinogradConv::new(machine, &op.0, call, false, epilogue),
        ),
        Op::ConvInputGradient(op) if is_winograd(&op.window, call.outputs[0]) => Box::new(
            winograd::WinogradConv::new(machine, &op.window, call, true, epilogue),
        ),
        Op::ConvKernelGradient(op) if is_winograd(&op.0, call.inputs[0]) => {
            Box::new(winograd::WinogradKernelGradient::new(machine, &op.0, call))
        }
        Op::ConvInputGradient(op) if scatter::suits(&op.window, call.inputs[1].shape) => Box::new(
            scatter::ScatterConv::new(machine, &op.window, call, epilogue),
        ),
        Op::Conv(op) => Box::new(direct::DirectConv::forward(machine, &op.0, call, epilogue)),
        Op::ConvInputGradient(op) => Box::new(direct::DirectConv::backward(
            machine, &op.window, call, epilogue,
        )),
        Op::ConvKernelGradient(op) => Box::new(kernel_gradient::DirectKernelGradient::new(
            machine, &op.0, call,
        )),
        Op::MaxPool(op) => Box::new(pool::MaxPool::new(machine, op.0, call, false)),
        Op::MaxPoolGradient(op) => Box::new(pool::MaxPool::new(machine, op.0, call, true)),
        Op::Depthwise(op) => Box::new(depthwise::Depthwise::new(op)),
        Op::Recurrent(op) => Box::new(recurrent::Recurrent::new(machine, op.0, call, false)),
        Op::RecurrentGradient(op) => Box::new(recurrent::Recurrent::new(machine, op.0, call, true)),
        Op::Attention(op) => Box::new(attention::Attention::new(machine, *op, call, false)),
        Op::AttentionGradient(op) => Box::new(attention::Attention::new(machine, op.0, call, true)),
        Op::Softmax(op) => Box::new(softmax::Softmax::new(op, call)),
        Op::CrossEntropy(op) => Box::new(softmax::Softmax::cross_entropy(op, call)),
        Op::Reduce(op) => Box::new(reduce::Reduce::new(op, call)),
        Op::CumulativeSum(op) => Box::new(scan::CumulativeSum::new(op, call)),
        Op::Sort(_) => Box::new(scan::Sort::new(machine, call)),
        Op::Take(op) => Box::new(index::Take::new(op, call)),
        Op::ScatterAdd(op) => Box::new(index::ScatterAdd::new(op, call)),
        Op::PutRows(_) => Box::new(index::PutRows::new(call)),
        Op::RowsAt(op) => Box::new(index::RowsAt::new(op, call)),
        Op::OneHot(_) => Box::new(index::OneHot::new(call)),
        Op::Random(op) => Box::new(random::Random::new(op, call)),
        Op::Transpose(op) => {
            if let Some(by_squares) = transpose::Transpose::new(op, call) {
                Box::new(by_squares)
            } else {
                Box::new(strided::Movement::transpose(op, call))
            }
        }
        Op::Slice(op) => Box::new(strided::Movement::slice(op, call)),
        Op::Flip(op) => Box::new(strided::Movement::flip(op, call)),
        Op::Pad(op) => Box::new(strided::Movement::pad(op, call)),
        Op::Concatenate(op) => Box::new(strided::Movement::concatenate(op, call)),
        Op::Elementwise(_)
        | Op::Broadcast(_)
        | Op::Fill(_)
        | Op::SizeValue(_)
        | Op::Reshape(_)
        | Op::Subprogram(_)
        | Op::AllReduce(_) => {
            unreachable!("{} has no kernel of its own", call.op.kind())
        }
    }
}
