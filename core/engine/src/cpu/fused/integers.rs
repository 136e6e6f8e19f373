//! Single `int32` operations, carried in `f64` because that holds every operand exactly.

use alloc::vec::Vec;
use core::{
    ops::RangeInclusive,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use super::View;
use crate::{op::{Binary, Unary, Function}, dtype::{DType, Number, for_dtype}, error::{Result}, backend::{Fault, Formula, Term}, cpu::{Machine, Operands, Routine, slice_at_mut}};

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
    pub fn new(formula: &Formula) -> Self {
        assert!(
            formula.terms.len() <= MAX_TERMS && formula.outputs.len() == 1,
            "integer operations are never fused"
        );
        let inputs = formula.inputs.iter().map(View::new).collect();
        let output = &formula.outputs[0];
        Self {
            len: formula.len,
            inputs,
            terms: formula.terms.clone(),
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
                    apply(function, operands.map(|term| &earlier[term]), to);
                    fits = to
                        .iter()
                        .fold(true, |fits, value| fits & INT32.contains(value));
                }
                Term::Product => unreachable!("integer operations are never fused"),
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

/// A result is exact if it fits in `int32`, and outside that range otherwise.
fn apply(function: Function, [a, b, c]: [&[f64; BLOCK]; 3], to: &mut [f64]) {
    macro_rules! each {
        (|$a:pat_param, $b:pat_param| $body:expr) => {
            to.iter_mut()
                .zip(a.iter().zip(b))
                .for_each(|(to, (&$a, &$b))| *to = f64::from($body))
        };
    }
    match function {
        Function::Select => {
            (0..to.len()).for_each(|i| to[i] = if a[i] != 0.0 { b[i] } else { c[i] })
        }
        Function::Unary(Unary::Neg) => each!(|a, _| -a),
        Function::Unary(Unary::Abs) => each!(|a, _| a.abs()),
        Function::Unary(Unary::Sign) => each!(|a, _| (a as i32).signum()),
        Function::Unary(Unary::Square) => each!(|a, _| a * a),
        Function::Unary(Unary::Relu) => each!(|a, _| a.max(0.0)),
        Function::Binary(Binary::Add) => each!(|a, b| a + b),
        Function::Binary(Binary::Sub) => each!(|a, b| a - b),
        Function::Binary(Binary::Mul) => each!(|a, b| a * b),
        Function::Binary(Binary::Pow) => {
            each!(|a, b| (a as i32)
                .checked_pow(b as u32)
                .map_or(f64::INFINITY, f64::from))
        }
        Function::Binary(Binary::Maximum) => each!(|a, b| a.max(b)),
        Function::Binary(Binary::Minimum) => each!(|a, b| a.min(b)),
        Function::Binary(Binary::Equal) => each!(|a, b| a == b),
        Function::Binary(Binary::NotEqual) => each!(|a, b| a != b),
        Function::Binary(Binary::Less) => each!(|a, b| a < b),
        Function::Binary(Binary::LessEqual) => each!(|a, b| a <= b),
        Function::Binary(Binary::Greater) => each!(|a, b| a > b),
        Function::Binary(Binary::GreaterEqual) => each!(|a, b| a >= b),
        // These leave a whole number as it is.
        Function::Unary(Unary::Floor | Unary::Round)
        | Function::Cast(_)
        | Function::StopGradient => {
            each!(|a, _| a)
        }
        Function::Unary(
            Unary::Sqrt
            | Unary::Exp
            | Unary::Log
            | Unary::Sin
            | Unary::Cos
            | Unary::Erf
            | Unary::Elu
            | Unary::Selu
            | Unary::Sigmoid
            | Unary::Tanh
            | Unary::Softplus,
        )
        | Function::Binary(Binary::Div) => {
            unreachable!("{function:?} is computed in floating point")
        }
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
