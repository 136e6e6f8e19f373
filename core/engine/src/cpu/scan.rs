//! Running sums and sorting.

use super::{Machine, Operands, Routine, slice_at, slice_at_mut};
use crate::{
    backend::{Fault, OpCall},
    dtype::{DType, Number, for_dtype},
    error::Result,
    op,
    shape::Spec,
};

/// An estimate, for choosing the number of threads.
const SORT_CYCLES_PER_ELEMENT: usize = 30;

pub(super) struct CumulativeSum {
    sizes: [usize; 3],
    input: DType,
    output: DType,
}

impl CumulativeSum {
    pub fn new(op: &op::CumulativeSum, call: &OpCall) -> Self {
        Self {
            sizes: call.inputs[0].shape.around(op.0..op.0 + 1),
            input: call.inputs[0].dtype,
            output: call.outputs[0].dtype,
        }
    }
}

impl Routine for CumulativeSum {
    /// A running total for each column.
    fn scratch_bytes(&self) -> usize {
        self.sizes[2] * size_of::<f64>()
    }

    unsafe fn run(&self, _: &Machine, operands: Operands) -> Result<()> {
        let [outer, len, inner] = self.sizes;
        // SAFETY: the sizes are those of the operands and the scratch.
        unsafe {
            let totals = slice_at_mut(operands.scratch.cast::<f64>(), 0, inner);
            for row in 0..outer * len {
                if row % len == 0 {
                    totals.fill(0.0);
                }
                for_dtype!(self.input, T => {
                    totals
                        .iter_mut()
                        .zip(slice_at(operands.input::<T>(0), row * inner, inner))
                        .for_each(|(total, &value)| *total += Number::to_f64(value));
                });
                if !self.output.is_float()
                    && totals.iter().any(|&total| total != f64::from(total as i32))
                {
                    return Err(Fault::RunningSum.error());
                }
                for_dtype!(self.output, T => {
                    slice_at_mut(operands.output::<T>(0), row * inner, inner)
                        .iter_mut()
                        .zip(&*totals)
                        .for_each(|(to, &total)| *to = Number::from_f64(total));
                });
            }
        }
        Ok(())
    }
}

pub(super) struct Sort {
    rows: usize,
    len: usize,
    dtype: DType,
    workers: usize,
}

impl Sort {
    pub fn new(machine: &Machine, call: &OpCall) -> Self {
        let Spec { shape, dtype } = call.inputs[0];
        let [rows, len, _] = shape.around(shape.rank() - 1..shape.rank());
        Self {
            rows,
            len,
            dtype,
            workers: machine
                .workers(shape.size().saturating_mul(SORT_CYCLES_PER_ELEMENT))
                .min(rows),
        }
    }

    /// Sorts one row by 64-bit keys: an order-preserving encoding of the value in the high half,
    /// and its position in the low half, which makes the sort stable.
    fn row<T: Number>(&self, values: &[T], keys: &mut [u64], sorted: &mut [T], order: &mut [i32]) {
        const SIGN: u32 = 1 << 31;
        for ((key, value), position) in keys.iter_mut().zip(values).zip(0..) {
            // Adding zero makes -0 equal to 0.
            let rank = match value.to_f32() + 0.0 {
                _ if self.dtype == DType::I32 => value.to_f64() as i32 as u32 ^ SIGN,
                x if x.is_nan() => u32::MAX,
                x if x < 0.0 => !x.to_bits(),
                x => x.to_bits() | SIGN,
            };
            *key = u64::from(rank) << 32 | position;
        }
        keys.sort_unstable();
        for ((value, position), &key) in sorted.iter_mut().zip(order).zip(&*keys) {
            *value = values[key as u32 as usize];
            *position = key as i32;
        }
    }
}

impl Routine for Sort {
    fn scratch_bytes(&self) -> usize {
        self.workers * self.len * size_of::<u64>()
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let len = self.len;
        // SAFETY: each task writes only its own row, and each worker has its own keys.
        unsafe {
            machine.parallel(self.workers, self.rows, &|row, worker| {
                let keys = slice_at_mut(operands.scratch.cast(), worker * len, len);
                let order = slice_at_mut(operands.output(1), row * len, len);
                for_dtype!(self.dtype, T => {
                    let values = slice_at(operands.input(0), row * len, len);
                    let sorted = slice_at_mut(operands.output(0), row * len, len);
                    self.row::<T>(values, keys, sorted, order);
                });
            });
        }
        Ok(())
    }
}
