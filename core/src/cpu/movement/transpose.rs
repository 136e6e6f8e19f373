//! Transposes of four-byte elements that move the last axis, a square of vectors at a time.

use super::odometer::Axes;
use crate::{cpu::{Machine, Operands, Routine, simd::Vector}, Result, backend::Call, op};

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
    pub fn new(op: &op::Transpose, call: &Call) -> Option<Self> {
        let (input, output) = (call.inputs[0], call.outputs[0].shape);
        let last = output.rank().checked_sub(1)?;
        let row_axis = op.0.iter().position(|&axis| axis == last)?;
        let (rows, columns) = (output[row_axis], output[last]);
        if input.dtype.size() != size_of::<f32>() || row_axis == last || rows.min(columns) < MIN_SIDE {
            return None;
        }
        let (from, to) = (input.shape.strides_over(&input.shape), output.strides_over(&output));
        let others = || (0..last).filter(|&axis| axis != row_axis);
        let starts = [
            Axes::new(others().map(|axis| (output[axis], from[op.0[axis]] as isize))),
            Axes::new(others().map(|axis| (output[axis], to[axis] as isize))),
        ];
        let (matrices, steps) = (output.size() / (rows * columns), [from[op.0[last]], to[row_axis]]);
        Some(Self { starts, matrices, rows, columns, steps })
    }

    /// # Safety
    /// `at` holds the operands, and no other thread has this band.
    #[inline(always)]
    unsafe fn band<V: Vector>(&self, at: Operands, matrix: usize, first: usize) {
        let ([from_step, to_step], rows) = (self.steps, BAND.min(self.rows - first));
        // SAFETY: the caller's promise. Nothing is computed, so any four bytes come through as they were.
        unsafe {
            let from = at.input::<f32>(0).offset(self.starts[0].at(matrix).offset).add(first);
            let to = at.output::<f32>(0).offset(self.starts[1].at(matrix).offset).add(first * to_step);
            for column in (0..self.columns).step_by(V::LANES) {
                let count = V::LANES.min(self.columns - column);
                let whole = if count == V::LANES { rows - rows % V::LANES } else { 0 };
                let (from, to) = (from.add(column * from_step), to.add(column));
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
    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let bands = self.rows.div_ceil(BAND);
        // SAFETY: each task writes only its own bands.
        unsafe {
            machine.split(self.matrices * bands, 1, self.matrices * self.rows * self.columns / 2, &|tasks| {
                tasks.for_each(
                    |task| dispatch!(machine.isa, V => self.band::<V>(at, task / bands, task % bands * BAND)),
                );
            });
        }
        Ok(())
    }
}
