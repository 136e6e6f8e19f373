//! Softmax, alone or with cross-entropy.

use nnscript_engine::Result;
use nnscript_engine::backend::OpCall;
use nnscript_engine::op;

use super::{FaultKind, Job, THREADS, WARP, group_size, indices};
use crate::launch::{Arguments, Place};

/// A row takes more than one warp only if each thread gets this many classes.
const CLASSES_PER_THREAD: usize = 16;

/// The kernel's `Mode`.
enum Mode {
    Plain,
    Logarithm,
    DenseLoss,
    SparseLoss,
}

/// The kernel's `Indices`, for an operand that is only an address and is not checked.
fn unchecked(data: Place) -> Arguments {
    fields![data, Place::Null, 0usize, 0, 0]
}

impl Job {
    pub(super) fn softmax(&mut self, op: &op::Softmax, call: &OpCall) -> Result<()> {
        let operands = fields![unchecked(Place::Null), Place::Output(0), Place::Null];
        self.over_rows(
            call,
            operands,
            if op.log { Mode::Logarithm } else { Mode::Plain },
        )
    }

    pub(super) fn cross_entropy(&mut self, op: &op::CrossEntropy, call: &OpCall) -> Result<()> {
        let (targets, mode) = match (op.sparse, call.inputs[0].shape.last()) {
            (true, Some(&classes)) => (
                indices(call, 1, classes, FaultKind::Label),
                Mode::SparseLoss,
            ),
            _ => (unchecked(Place::Input(1)), Mode::DenseLoss),
        };
        self.over_rows(
            call,
            fields![targets, Place::Output(1), Place::Output(0)],
            mode,
        )
    }

    fn over_rows(&mut self, call: &OpCall, operands: Arguments, mode: Mode) -> Result<()> {
        let shape = call.inputs[0].shape;
        let [rows, classes, _] = shape.around(shape.rank() - 1..shape.rank());
        // Up to a warp, a row needs only shuffles.
        let span = group_size(classes, WARP).max(group_size(classes / CLASSES_PER_THREAD, THREADS));
        let arguments = fields![
            Place::Input(0),
            operands,
            rows,
            classes as u32,
            span as u32,
            mode as u32
        ];
        self.for_each("softmax", rows * span, arguments)
    }
}
