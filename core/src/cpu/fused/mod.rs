//! Elementwise formulas in one pass over memory.
//!
//! A formula is compiled for a small machine whose accumulator is eight vector registers. Each
//! instruction combines them with a strip of memory, so its dispatch is shared by 64 elements, and
//! intermediate values never leave the first-level cache.

mod compile;
mod integers;
mod interpret;
mod fast_path;
#[cfg(test)]
mod tests;

use alloc::vec::Vec;

pub(super) use integers::Integers;
pub(super) use interpret::Session;

use fast_path::Shortcut;

use super::{Machine, Operands, Routine, movement::odometer::Axes};
use crate::{Binary, DType, Result, Unary, backend::Load};

/// The vectors in the accumulator. That many elements are a strip.
const DEPTH: usize = 8;

/// The floats of stack that a run keeps its constants, temporaries and converted operands in.
const STORE: usize = if cfg!(target_os = "none") { 1 << 11 } else { 1 << 13 };
const MAX_SLOTS: usize = 64;

pub(super) struct Program {
    len: usize,
    /// Takes the place of the instructions.
    shortcut: Option<Shortcut>,
    instructions: Vec<Instruction>,
    slots: Vec<Slot>,
    /// The slots of inputs that are too large for any cache, and are fetched ahead of their use.
    fetched: Vec<u8>,
    /// The elements that are converted or broadcast at a time.
    block: usize,
    /// Roughly, for a strip.
    cycles: usize,
}

/// Somewhere that an instruction reads or writes.
struct Slot {
    kind: Kind,
    /// Its room in the store.
    offset: usize,
}

enum Kind {
    Temporary,
    Constant(f32),
    /// An input with one element.
    Scalar(usize, DType),
    Input(usize, View),
    Product,
    Output(usize, DType),
}

impl Kind {
    /// Whether it has a place for every position, rather than one strip for all.
    fn is_stream(&self) -> bool {
        matches!(self, Self::Input(..) | Self::Product | Self::Output(..))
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
    code: Code,
    slots: [u8; 2],
    /// For each slot: all ones if it is a stream, so that it picks up the position.
    streams: [i8; 2],
}

/// What an instruction does to the accumulator `x`, with its slots `a` and `b`.
#[derive(Clone, Copy, PartialEq)]
enum Code {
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
    Blend,
    /// `b / (sqrt(x) + a)`, which scales a step by one.
    OverRoot,
    /// `x` where it is not zero gives `a`, and elsewhere `b`.
    Select,
    Unary(Unary),
    /// Any other function of `x` and `a`.
    Binary(Binary),
}

impl Program {
    /// About how long it takes on `len` elements.
    pub fn cycles(&self, len: usize) -> usize {
        (len / 64).saturating_mul(self.cycles)
    }
}

impl Routine for Program {
    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        // SAFETY: each task reads and writes only the positions of its range.
        unsafe {
            machine.split(self.len, self.block, self.cycles(self.len), &|range| {
                Session::with(self, machine.isa, at, |session| {
                    session.run(range.start, range.len(), core::ptr::null())
                });
            });
        }
        Ok(())
    }
}
