//! The fused elementwise kernel: it evaluates a whole `Fusion` in one pass over memory, alone or
//! as the epilogue of a matmul or convolution.
//!
//! A fusion is compiled for an interpreter whose accumulator `x` is eight vector registers. Each
//! instruction works on a strip of that many vectors, which amortises its dispatch, and
//! intermediate values never leave the L1 cache. For `y = relu(a * b + c)`:
//!
//! ```text
//!  a, b, c, y:  | strip | strip | strip | ...      for each strip:
//!               \______ block ________/               Load  a     x = a
//!                                                     Mul   b     x = x * b
//!  Operands that are broadcast or not float32         Add   c     x = x + c
//!  are converted a block at a time, in a buffer       Relu        x = max(x, 0)
//!  on the stack. Others are used in place.            Store y     y = x
//! ```
//!
//! A new function needs one row in [`functions`].

mod compile;
pub(crate) mod fast_path;
mod functions;
mod in_registers;
mod integers;
mod interpret;
#[cfg(test)]
mod tests;

use alloc::vec::Vec;

pub(super) use in_registers::{InRegisters, for_each_kind};
pub(super) use integers::Integers;
pub(super) use interpret::Interpreter;

pub(super) use fast_path::BoundAdam;
use fast_path::FastPath;

use super::{Machine, Operands, Routine, movement::odometer::Axes};
use crate::{
    backend::Load,
    dtype::DType,
    error::Result,
    op::{Binary, Unary},
};

/// The vectors in the accumulator. The elements that they hold are called a strip.
/// On a microcontroller, more than four would not fit in its registers.
const STRIP_VECTORS: usize = if cfg!(target_os = "none") { 4 } else { 8 };

/// The size of the stack buffer that holds constants, temporaries and converted operands.
const BUFFER_FLOATS: usize = if cfg!(target_os = "none") {
    1 << 11
} else {
    1 << 13
};
const MAX_SLOTS: usize = 64;

/// The number of elements that cycle estimates are given for.
const ESTIMATE_LEN: usize = 64;

/// A compiled fusion.
pub(super) struct Program {
    len: usize,
    /// A hand-written loop that runs instead of the instructions.
    fast_path: Option<FastPath>,
    instructions: Vec<Instruction>,
    slots: Vec<Slot>,
    /// The slots of inputs that are too large for any cache, and so are prefetched.
    prefetched: Vec<u8>,
    /// The elements that are converted or broadcast at a time.
    block: usize,
    /// The floats that its slots take.
    buffer_len: usize,
    /// The estimated cycles for `ESTIMATE_LEN` elements.
    cycles: usize,
}

/// An operand of an instruction.
struct Slot {
    kind: SlotKind,
    /// The start of its area in the stack buffer.
    offset: usize,
}

enum SlotKind {
    Temporary,
    Constant(f32),
    /// An input with one element.
    Scalar(usize, DType),
    Input(usize, View),
    /// The result of the matmul or convolution that this fusion is the epilogue of.
    GemmResult,
    Output(usize, DType),
}

impl SlotKind {
    /// Whether it has a different value at each position. Other slots are one strip that is reused.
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
            return Self {
                dtype: load.spec.dtype,
                axes: Axes::new([(len, 1)].into_iter()),
            };
        }
        let strides = load
            .spec
            .shape
            .strides_over(&load.over)
            .into_iter()
            .map(|stride| stride as isize);
        Self {
            dtype: load.spec.dtype,
            axes: Axes::new(load.over.iter().copied().zip(strides)),
        }
    }
}

#[derive(Clone, Copy)]
struct Instruction {
    opcode: Opcode,
    slots: [u8; 2],
    /// For each slot, a mask for the position: all ones for a stream, and zero for a reused strip.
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
    /// `(x - a) * b + a`, the update of an exponential moving average.
    MovingAverage,
    /// `b / (sqrt(x) + a)`, the step of Adam and RMSprop.
    DivBySqrt,
    /// `if x != 0 { a } else { b }`
    Select,
    Unary(Unary),
    /// Any other function of `x` and `a`.
    Binary(Binary),
}

impl Program {
    pub fn is_interpreted(&self) -> bool {
        self.fast_path.is_none()
    }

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
