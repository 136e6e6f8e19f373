//! Running sums and sorting.

use super::{Machine, Operands, Routine, part, part_mut};
use crate::{
    DType, Result, Spec,
    backend::Call,
    dtype::{Number, for_dtype},
    op,
};

pub(super) struct CumulativeSum {
    sizes: [usize; 3],
    input: DType,
    output: DType,
}

impl CumulativeSum {
    pub fn new(op: &op::CumulativeSum, call: &Call) -> Self {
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

    unsafe fn run(&self, _: &Machine, at: Operands) -> Result<()> {
        let [outer, len, inner] = self.sizes;
        // SAFETY: the sizes are those of the operands and the scratch.
        unsafe {
            let totals = part_mut(at.scratch.cast::<f64>(), 0, inner);
            for row in 0..outer * len {
                if row % len == 0 {
                    totals.fill(0.0);
                }
                for_dtype!(self.input, T => {
                    totals.iter_mut().zip(part(at.input::<T>(0), row * inner, inner)).for_each(|(total, &value)| *total += Number::to_f64(value));
                });
                ensure!(self.output.is_float() || totals.iter().all(|&total| total == f64::from(total as i32)), Argument,
                    "the running sum does not fit in int32"; "use astype(\"float32\") first");
                for_dtype!(self.output, T => {
                    part_mut(at.output::<T>(0), row * inner, inner).iter_mut().zip(&*totals).for_each(|(to, &total)| *to = Number::from_f64(total));
                });
            }
        }
        Ok(())
    }
}

pub(super) struct Sort(pub Spec);

fn sort<T: Number>(values: &[T], sorted: &mut [T], order: &mut [i32]) {
    order.iter_mut().zip(0..).for_each(|(place, position)| *place = position);
    // Breaking ties by position makes it stable, without the allocation of a stable sort.
    order.sort_unstable_by(|&i, &j| {
        let (a, b) = (values[i as usize].to_f64(), values[j as usize].to_f64());
        a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan())).then(i.cmp(&j))
    });
    sorted.iter_mut().zip(order).for_each(|(to, position)| *to = values[*position as usize]);
}

impl Routine for Sort {
    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let Spec { shape, dtype } = self.0;
        let [rows, len, _] = shape.around(shape.rank() - 1..shape.rank());
        // SAFETY: each task writes only its own rows.
        unsafe {
            machine.split(rows, 1, shape.size().saturating_mul(50), &|rows| {
                for first in rows.map(|row| row * len) {
                    let order = part_mut(at.output(1), first, len);
                    for_dtype!(dtype, T => sort::<T>(part(at.input(0), first, len), part_mut(at.output(0), first, len), order));
                }
            });
        }
        Ok(())
    }
}
