//! Single `int32` operations, carried in `f64` because that holds every operand exactly.

use alloc::vec::Vec;
use core::{
    ops::RangeInclusive,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use super::View;
use super::functions;
use crate::{
    backend::{Fault, Fusion, Term},
    cpu::{Machine, Operands, Routine, slice_at_mut},
    dtype::{DType, Number, for_dtype},
    error::Result,
};

const BLOCK: usize = 64;

/// Three operands and their function.
const MAX_TERMS: usize = 4;

const INT32: RangeInclusive<f64> = i32::MIN as f64..=i32::MAX as f64;

/// An estimate, for choosing the number of threads.
const CYCLES_PER_ELEMENT: usize = 4;

pub struct Integers {
    len: usize,
    inputs: Vec<View>,
    terms: Vec<Term>,
    output: (usize, DType),
}

impl Integers {
    pub fn new(fusion: &Fusion) -> Self {
        assert!(
            fusion.terms.len() <= MAX_TERMS && fusion.outputs.len() == 1,
            "integer operations are never fused"
        );
        let inputs = fusion.inputs.iter().map(View::new).collect();
        let output = &fusion.outputs[0];
        Self {
            len: fusion.len,
            inputs,
            terms: fusion.terms.clone(),
            output: (output.term, output.dtype),
        }
    }

    /// Computes `count` positions, and says whether every result fits in `int32`.
    ///
    /// # Safety
    /// `operands` must be valid, `count` positions from `start` must exist, and no other thread may
    /// use them.
    unsafe fn block(
        &self,
        operands: Operands,
        start: usize,
        count: usize,
        values: &mut [[f64; BLOCK]; MAX_TERMS],
    ) -> bool {
        let mut fits = true;
        for (index, term) in self.terms.iter().enumerate() {
            let (earlier, rest) = values.split_at_mut(index);
            let to = &mut rest[0][..count];
            match *term {
                Term::Input(input) => for_dtype!(self.inputs[input].dtype, T => {
                    // SAFETY: the positions exist, and the view maps each of them into the input.
                    unsafe {
                        let mut odometer = self.inputs[input].axes.at(start);
                        odometer.gather(operands.input::<T>(input), to, Number::to_f64)
                    }
                }),
                Term::Constant(value) => to.fill(value),
                Term::Apply(function, operands) => {
                    functions::of_integers(function, operands.map(|term| &earlier[term][..]), to);
                    fits = to
                        .iter()
                        .fold(true, |fits, value| fits & INT32.contains(value));
                }
                Term::OpResult => unreachable!("integer operations are never fused"),
            }
        }
        for_dtype!(self.output.1, T => {
            // SAFETY: the positions exist in the output, and only this thread has them.
            let to = unsafe { slice_at_mut(operands.output::<T>(0), start, count) };
            to.iter_mut()
                .zip(&values[self.output.0])
                .for_each(|(to, &value)| *to = Number::from_f64(value));
        });
        fits
    }
}

impl Routine for Integers {
    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let overflowed = AtomicBool::new(false);
        // SAFETY: each task reads and writes only the positions of its range.
        unsafe {
            machine.split(
                self.len,
                BLOCK,
                self.len.saturating_mul(CYCLES_PER_ELEMENT),
                &|range| {
                    let mut values = [[0.0; BLOCK]; MAX_TERMS];
                    for start in range.clone().step_by(BLOCK) {
                        if !self.block(operands, start, BLOCK.min(range.end - start), &mut values) {
                            overflowed.store(true, Relaxed);
                        }
                    }
                },
            );
        }
        if overflowed.into_inner() {
            Err(Fault::Arithmetic.error())
        } else {
            Ok(())
        }
    }
}
