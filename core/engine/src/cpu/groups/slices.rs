//! Cutting a launch into slices that each make some rows of its outputs, with the same bits as the whole.

use alloc::vec::Vec;

use crate::{
    backend::{Fusion, Load, OpCall, Work},
    op::Op,
    shape::{Shape, Spec},
};

/// What a slice uses of an operand.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    All,
    Rows,
    /// Of a matrix that is multiplied transposed.
    Columns,
}

/// A way to cut one launch. The first axis of each output, and of the inputs that are cut too, is counted as `rows`
/// equal rows.
#[derive(Clone)]
pub(super) struct Cut {
    pub rows: usize,
    pub inputs: Vec<Part>,
}

impl Cut {
    /// `None` if the rows depend on each other, or the outputs do not divide into so many.
    pub fn new(work: &Work, rows: usize) -> Option<Self> {
        let divides = |shape: Shape| shape.first().is_some_and(|len| len.is_multiple_of(rows));
        let mut inputs = Vec::new();
        if let Some(call) = work.call() {
            let rank = call.inputs.first()?.shape.rank();
            inputs.extend_from_slice(match &call.op {
                Op::MatMul(_) if call.inputs[1].shape.rank() > 2 => return None,
                Op::MatMul(op) if !op.transposed[0] => &[Part::Rows, Part::All],
                Op::MatMul(_) if rank == 2 => &[Part::Columns, Part::All],
                Op::Take(op) if op.axis == 0 => &[Part::All, Part::Rows],
                Op::RowsAt(_) => &[Part::All; 2],
                Op::Reduce(op) if op.axes.start > 0 => &[Part::Rows],
                Op::Softmax(_) if rank > 1 => &[Part::Rows],
                Op::CrossEntropy(_) if rank > 1 => &[Part::Rows; 2],
                _ => return None,
            });
            let cut_inputs = call
                .inputs
                .iter()
                .zip(&inputs)
                .filter(|&(_, &part)| part == Part::Rows);
            let mut cut = cut_inputs.map(|(input, _)| input).chain(&call.outputs);
            if !cut.all(|operand| divides(operand.shape)) {
                return None;
            }
        }
        if let Some(fusion) = work.fusion() {
            if !fusion.len.is_multiple_of(rows)
                || !fusion
                    .inputs
                    .iter()
                    .all(|load| is_scalar(load) || divides(load.over))
            {
                return None;
            }
            inputs.extend(fusion.inputs.iter().map(part_of_load));
        }
        Some(Self { rows, inputs })
    }

    /// The work of `count` of the rows. An input that is cut by columns keeps the distance between its rows, which its
    /// shape here does not show.
    pub fn slice(&self, work: &Work, count: usize) -> Work {
        match work {
            Work::Op(call) => Work::Op(self.slice_call(call, count)),
            Work::Elementwise(fusion) => Work::Elementwise(self.slice_fusion(fusion, count)),
            Work::WithEpilogue(call, fusion) => Work::WithEpilogue(
                self.slice_call(call, count),
                self.slice_fusion(fusion, count),
            ),
        }
    }

    /// Where a slice that starts at `row` finds its part of an operand, in bytes.
    pub fn offset(&self, spec: Spec, part: Part, row: usize) -> usize {
        match part {
            Part::All => 0,
            Part::Rows => spec.bytes() / self.rows * row,
            Part::Columns => spec.shape[1] / self.rows * row * spec.dtype.size(),
        }
    }

    fn shrink(&self, shape: Shape, part: Part, count: usize) -> Shape {
        let axis = match part {
            Part::All => return shape,
            Part::Rows => 0,
            Part::Columns => 1,
        };
        shape
            .with(axis, shape[axis] / self.rows * count)
            .expect("it is no larger")
    }

    fn slice_call(&self, call: &OpCall, count: usize) -> OpCall {
        let mut call = call.clone();
        for (input, &part) in call.inputs.iter_mut().zip(&self.inputs) {
            input.shape = self.shrink(input.shape, part, count);
        }
        for output in &mut call.outputs {
            output.shape = self.shrink(output.shape, Part::Rows, count);
        }
        call
    }

    fn slice_fusion(&self, fusion: &Fusion, count: usize) -> Fusion {
        let mut fusion = fusion.clone();
        fusion.len = fusion.len / self.rows * count;
        for load in &mut fusion.inputs {
            let shape = self.shrink(load.spec.shape, part_of_load(load), count);
            let over = if is_scalar(load) {
                Shape::new([fusion.len]).expect("it is no larger")
            } else {
                self.shrink(load.over, Part::Rows, count)
            };
            *load = Load::new(load.spec.with_shape(shape), over);
        }
        fusion
    }
}

fn is_scalar(load: &Load) -> bool {
    load.spec.shape.size() == 1
}

fn part_of_load(load: &Load) -> Part {
    let shape = load.spec.shape;
    if is_scalar(load) || shape.rank() < load.over.rank() || shape[0] == 1 {
        Part::All
    } else {
        Part::Rows
    }
}
