//! Elementwise formulas in one pass over memory.
//!
//! A formula is compiled for a small machine whose accumulator is eight vector registers. Each
//! instruction combines them with a strip of memory, so its dispatch is shared by 64 elements, and
//! intermediate values never leave the first-level cache.

mod compile;
mod fast_path;
mod integers;
mod interpret;
#[cfg(test)]
mod tests;

use alloc::vec::Vec;

pub(super) use integers::Integers;
pub(super) use interpret::Interpreter;

use fast_path::FastPath;

use super::{Machine, Operands, Routine, movement::odometer::Axes};
use crate::{Binary, DType, Result, Unary, backend::Load};

/// The vectors in the accumulator. That many elements are a strip.
const STRIP_VECTORS: usize = 8;

/// The floats of stack that a run keeps its constants, temporaries and converted operands in.
const BUFFER_FLOATS: usize = if cfg!(target_os = "none") { 1 << 11 } else { 1 << 13 };
const MAX_SLOTS: usize = 64;

/// The number of elements that cycle estimates are given for.
const ESTIMATE_LEN: usize = 64;

pub(super) struct Program {
    len: usize,
    /// Takes the place of the instructions.
    fast_path: Option<FastPath>,
    instructions: Vec<Instruction>,
    slots: Vec<Slot>,
    /// The slots of inputs that are too large for any cache, and are fetched ahead of their use.
    prefetched: Vec<u8>,
    /// The elements that are converted or broadcast at a time.
    block: usize,
    /// Roughly, for a strip.
    cycles: usize,
}

/// Somewhere that an instruction reads or writes.
struct Slot {
    kind: SlotKind,
    /// Its room in the store.
    offset: usize,
}

enum SlotKind {
    Temporary,
    Constant(f32),
    /// An input with one element.
    Scalar(usize, DType),
    Input(usize, View),
    GemmResult,
    Output(usize, DType),
}

impl SlotKind {
    /// Whether it has a place for every position, rather than one strip for all.
    fn is_stream(&self) -> bool {
        matches!(self, Self::Input(..) | Self::GemmResult | Self::Output(..))
    }
}

/// How an input is read.
struct View {
    dtype: DType,
    axes: Axes,
}

impl View {
    fn new(load: &Load) -> Self {
        if let [len] = *load.over
            && load.spec.shape == load.over
        {
            return Self { dtype: load.spec.dtype, axes: Axes::new([(len, 1)].into_iter()) };
        }
        let strides = load.spec.shape.strides_over(&load.over).into_iter().map(|stride| stride as isize);
        Self { dtype: load.spec.dtype, axes: Axes::new(load.over.iter().copied().zip(strides)) }
    }
}

#[derive(Clone, Copy)]
struct Instruction {
    opcode: Opcode,
    slots: [u8; 2],
    /// For each slot: all ones if it is a stream, so that it picks up the position.
    streams: [i8; 2],
}

/// What an instruction does to the accumulator `x`, with its slots `a` and `b`.
#[derive(Clone, Copy, PartialEq)]
enum Opcode {
    Load,
    Store,
    Add,
    Mul,
    Sub,
    /// `a - x`
    SubFrom,
    Div,
    /// `a / x`
    DivInto,
    /// `(x - a) * b + a`, which moves an average.
    MovingAverage,
    /// `b / (sqrt(x) + a)`, which scales a step by one.
    DivBySqrt,
    /// `x` where it is not zero gives `a`, and elsewhere `b`.
    Select,
    Unary(Unary),
    /// Any other function of `x` and `a`.
    Binary(Binary),
}

impl Program {
    /// About how long it takes on `len` elements.
    pub fn cycles(&self, len: usize) -> usize {
        (len / ESTIMATE_LEN).saturating_mul(self.cycles)
    }
}

impl Routine for Program {
    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        // SAFETY: each task reads and writes only the positions of its range.
        unsafe {
            machine.split(self.len, self.block, self.cycles(self.len), &|range| {
                Interpreter::with(self, machine.isa, operands, |interpreter| {
                    interpreter.run(range.start, range.len(), core::ptr::null())
                });
            });
        }
        Ok(())
    }
}
