//! Transposing, slicing, flipping, padding and joining: all are copies between strided views.

use alloc::{vec, vec::Vec};

use super::odometer::Axes;
use crate::{
    backend::OpCall,
    cpu::{Machine, Operands, Routine, slice_at_mut},
    dtype::{DType, Number, for_dtype},
    error::Result,
    op,
    shape::Shape,
};

/// Tasks start on multiples of this many elements.
const TASK_GRAIN: usize = 64;

pub(in crate::cpu) struct Movement {
    dtype: DType,
    /// The output is seen as rows, and each segment fills the same columns of every row.
    rows: usize,
    row_len: usize,
    segments: Vec<Segment>,
}

struct Segment {
    source: SegmentSource,
    /// The first column that it fills, and the number of columns.
    start: usize,
    len: usize,
}

enum SegmentSource {
    /// An input, the offset of its first element, and how the others follow.
    View(usize, isize, Axes),
    Value(f64),
}

/// The strides of a tensor as it lies in memory.
fn strides(shape: &Shape) -> Vec<isize> {
    shape
        .strides_over(shape)
        .into_iter()
        .map(|stride| stride as isize)
        .collect()
}

impl Movement {
    /// The whole output from one view of the input.
    fn view(call: &OpCall, first: isize, strides: Vec<isize>) -> Self {
        let output = call.outputs[0];
        let source = SegmentSource::View(
            0,
            first,
            Axes::new(output.shape.iter().copied().zip(strides)),
        );
        let len = output.shape.size();
        Self {
            dtype: output.dtype,
            rows: 1,
            row_len: len,
            segments: vec![Segment {
                source,
                start: 0,
                len,
            }],
        }
    }

    pub fn transpose(op: &op::Transpose, call: &OpCall) -> Self {
        let strides = strides(&call.inputs[0].shape);
        Self::view(call, 0, op.0.iter().map(|&axis| strides[axis]).collect())
    }

    pub fn slice(op: &op::Slice, call: &OpCall) -> Self {
        let strides = strides(&call.inputs[0].shape);
        Self::view(
            call,
            op.range(&call.inputs[0].shape).start as isize * strides[op.axis],
            strides,
        )
    }

    pub fn flip(op: &op::Flip, call: &OpCall) -> Self {
        let mut strides = strides(&call.inputs[0].shape);
        let last = (call.inputs[0].shape[op.0] as isize - 1) * strides[op.0];
        strides[op.0] *= -1;
        Self::view(call, last, strides)
    }

    pub fn pad(op: &op::Pad, call: &OpCall) -> Self {
        let [before, after] = op.fixed_widths();
        let value = |len| (SegmentSource::Value(op.value), len);
        Self::join(
            call,
            op.axis,
            [value(before), Self::whole(call, 0, op.axis), value(after)].into_iter(),
        )
    }

    pub fn concatenate(op: &op::Concatenate, call: &OpCall) -> Self {
        Self::join(
            call,
            op.0,
            (0..call.inputs.len()).map(|input| Self::whole(call, input, op.0)),
        )
    }

    /// An input as it is, with its size along `axis`.
    fn whole(call: &OpCall, input: usize, axis: usize) -> (SegmentSource, usize) {
        let shape = call.inputs[input].shape;
        (
            SegmentSource::View(input, 0, Axes::new([(shape.size(), 1)].into_iter())),
            shape[axis],
        )
    }

    fn join(
        call: &OpCall,
        axis: usize,
        parts: impl Iterator<Item = (SegmentSource, usize)>,
    ) -> Self {
        let [rows, _, inner] = call.outputs[0].shape.around(axis..axis + 1);
        let mut row_len = 0;
        let segments = parts.filter(|&(_, size)| size > 0).map(|(source, size)| {
            row_len += size * inner;
            Segment {
                source,
                start: row_len - size * inner,
                len: size * inner,
            }
        });
        Self {
            dtype: call.outputs[0].dtype,
            segments: segments.collect(),
            rows,
            row_len,
        }
    }

    /// # Safety
    /// `operands` must be valid, whose elements are `T`.
    unsafe fn copy<T: Number>(&self, machine: &Machine, operands: Operands, segment: &Segment) {
        let len = self.rows * segment.len;
        let task = |range: core::ops::Range<usize>| {
            let mut position = range.start;
            while position < range.end {
                let row = position / segment.len;
                let column = position % segment.len;
                let count = (segment.len - column).min(range.end - position);
                // SAFETY: the columns are inside their row, and the view has as many positions as
                // the segment.
                unsafe {
                    let to = slice_at_mut(
                        operands.output::<T>(0),
                        row * self.row_len + segment.start + column,
                        count,
                    );
                    match &segment.source {
                        SegmentSource::View(input, first, axes) => axes.at(position).gather(
                            operands.input::<T>(*input).offset(*first),
                            to,
                            |x| x,
                        ),
                        SegmentSource::Value(value) => to.fill(T::from_f64(*value)),
                    }
                }
                position += count;
            }
        };
        // SAFETY: each task writes only the positions of its range.
        unsafe { machine.split(len, TASK_GRAIN, len / 2, &task) }
    }
}

impl Routine for Movement {
    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        for segment in &self.segments {
            // SAFETY: the caller guarantees the operands, and `T` is their element type.
            for_dtype!(self.dtype, T => unsafe { self.copy::<T>(machine, operands, segment) });
        }
        Ok(())
    }
}
