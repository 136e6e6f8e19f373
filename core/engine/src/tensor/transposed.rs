//! Multiplying by a large transposed matrix without copying it, as a tied output layer does.
//!
//! A matmul can read either operand transposed. So the transpose of a large matrix waits until
//! something else needs its elements, and in a recording it is left unused.

use alloc::{rc::Rc, vec};
use core::cell::{OnceCell, RefCell};

use super::{EngineExt, Storage, Tensor, TensorExt};
use crate::{
    backend::Work,
    device::{Buffer, Origin},
    dtype::DType,
    error::Result,
    op::{Op, Transpose},
    shape::TensorType,
};

/// A smaller matrix is copied at once, which takes a few microseconds.
const WORTH_DEFERRING: usize = 1 << 18;

/// A transpose that has not been computed until its buffer is asked for.
pub(crate) struct Transposed {
    /// Let go once the copy has been made.
    matrix: RefCell<Option<Tensor>>,
    copy: OnceCell<Rc<Buffer>>,
    origin: Origin,
}

fn is_large_matrix(tensor: &Tensor) -> bool {
    tensor.rank() == 2
        && tensor.dtype() == DType::F32
        && tensor.sizes().is_fixed()
        && tensor.spec().bytes() >= WORTH_DEFERRING
}

fn swaps_two_axes(op: &Op) -> bool {
    matches!(op, Op::Transpose(Transpose(order)) if order[..] == [1, 0])
}

/// The result of `op`, if it is a transpose that can wait.
pub(super) fn defer(op: &Op, inputs: &[&Tensor], ty: &TensorType) -> Option<Tensor> {
    if !swaps_two_axes(op) || !is_large_matrix(inputs[0]) {
        return None;
    }
    let engine = inputs[0].engine();
    let matrix = Tensor::of_buffer(engine, inputs[0].spec(), inputs[0].buffer().ok()?.clone());
    let transposed = Transposed {
        matrix: RefCell::new(Some(matrix)),
        copy: OnceCell::new(),
        origin: engine.origin(),
    };
    Some(Tensor::new(
        engine,
        ty.clone(),
        Storage::Transposed(Rc::new(transposed)),
    ))
}

/// If `op` is a matmul of a transpose, the same matmul of the matrix itself.
pub(super) fn fold(op: &Op, inputs: &[&Tensor]) -> Option<(Op, [Tensor; 2])> {
    let &Op::MatMul(mut matmul) = op else {
        return None;
    };
    let matrices = [matrix_behind(inputs[0]), matrix_behind(inputs[1])];
    if matrices.iter().all(Option::is_none) {
        return None;
    }
    let operands = [0, 1].map(|side| {
        matmul.transposed[side] ^= matrices[side].is_some();
        matrices[side].as_ref().unwrap_or(inputs[side]).clone()
    });
    Some((matmul.into(), operands))
}

/// The large matrix that `tensor` is the transpose of.
fn matrix_behind(tensor: &Tensor) -> Option<Tensor> {
    if !is_large_matrix(tensor) {
        return None;
    }
    let matrix = match tensor.storage() {
        Storage::Transposed(it) if !tensor.engine().is_recording() => it.matrix.borrow().clone(),
        _ => tensor.made_by(swaps_two_axes),
    };
    // It may have been reshaped since.
    matrix.filter(|matrix| matrix.shape()[0] == tensor.shape()[1])
}

impl Transposed {
    /// The elements of `tensor`, whose storage this is.
    pub fn buffer(&self, tensor: &Tensor) -> Result<&Rc<Buffer>> {
        let matrix = self.matrix.borrow().clone();
        if let Some(matrix) = matrix {
            let specs = [tensor.spec()];
            let work = Work::single(&Transpose(vec![1, 0]).into(), &[matrix.spec()], &specs);
            let copy = tensor.engine().run(&work, &[&matrix], &specs)?[0]
                .buffer()?
                .clone();
            copy.describe(self.origin, None);
            self.copy.get_or_init(|| copy);
            self.matrix.take();
        }
        Ok(self
            .copy
            .get()
            .expect("the matrix is let go only for a copy"))
    }
}
