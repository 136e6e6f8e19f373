//! Transposes of four-byte elements that move the last axis, a square of vectors at a time.

use super::odometer::Axes;
use crate::{
    backend::OpCall,
    cpu::{Machine, Operands, Routine, simd::Vector},
    error::Result,
    op,
};

/// The rows of the output in a task: enough to use whole cache lines of the input.
pub(in crate::cpu) const BAND: usize = 32;

/// Matrices with a shorter side are left to a strided copy.
pub(in crate::cpu) const MIN_SIDE: usize = 8;

pub(in crate::cpu) struct Transpose {
    /// Where each matrix starts, in the input and in the output.
    starts: [Axes; 2],
    matrices: usize,
    /// Of the output. Its rows are the input's last axis.
    rows: usize,
    columns: usize,
    /// From one line to the next, in the input and in the output.
    steps: [usize; 2],
}

impl Transpose {
    /// `None` if a plain strided copy is as good.
    pub fn new(op: &op::Transpose, call: &OpCall) -> Option<Self> {
        let input = call.inputs[0];
        let output = call.outputs[0].shape;
        let last = output.rank().checked_sub(1)?;
        let row_axis = op.0.iter().position(|&axis| axis == last)?;
        let rows = output[row_axis];
        let columns = output[last];
        if input.dtype.size() != size_of::<f32>()
            || row_axis == last
            || rows.min(columns) < MIN_SIDE
        {
            return None;
        }
        let from = input.shape.strides_over(&input.shape);
        let to = output.strides_over(&output);
        let others = || (0..last).filter(|&axis| axis != row_axis);
        let starts = [
            Axes::new(others().map(|axis| (output[axis], from[op.0[axis]] as isize))),
            Axes::new(others().map(|axis| (output[axis], to[axis] as isize))),
        ];
        let matrices = output.size() / (rows * columns);
        let steps = [from[op.0[last]], to[row_axis]];
        Some(Self {
            starts,
            matrices,
            rows,
            columns,
            steps,
        })
    }

    /// # Safety
    /// `operands` must be valid, and no other thread may use this band.
    #[inline(always)]
    unsafe fn band<V: Vector>(&self, operands: Operands, matrix: usize, first: usize) {
        let [from_step, to_step] = self.steps;
        let rows = BAND.min(self.rows - first);
        // SAFETY: the caller guarantees the operands and this band, and whole squares are used only
        // where they fit. Values are only moved, so any four-byte type is preserved.
        unsafe {
            let from = operands
                .input::<f32>(0)
                .offset(self.starts[0].at(matrix).offset)
                .add(first);
            let to = operands
                .output::<f32>(0)
                .offset(self.starts[1].at(matrix).offset)
                .add(first * to_step);
            for column in (0..self.columns).step_by(V::LANES) {
                let count = V::LANES.min(self.columns - column);
                let whole = if count == V::LANES {
                    rows - rows % V::LANES
                } else {
                    0
                };
                let from = from.add(column * from_step);
                let to = to.add(column);
                for row in (0..whole).step_by(V::LANES) {
                    V::transpose(from.add(row), from_step, to.add(row * to_step), to_step);
                }
                for row in whole..rows {
                    (0..count).for_each(|column| {
                        *to.add(row * to_step + column) = *from.add(column * from_step + row)
                    });
                }
            }
        }
    }
}

impl Routine for Transpose {
    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let bands = self.rows.div_ceil(BAND);
        // SAFETY: each task writes only its own bands.
        unsafe {
            let cycles = self.matrices * self.rows * self.columns / 2;
            machine.split(self.matrices * bands, 1, cycles, &|tasks| {
                tasks.for_each(|task| {
                    dispatch!(machine.isa, V => {
                        self.band::<V>(operands, task / bands, task % bands * BAND)
                    })
                });
            });
        }
        Ok(())
    }
}
