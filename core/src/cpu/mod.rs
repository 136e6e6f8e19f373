//! The CPU backend: memory from the global allocator, and a kernel for each operation.

// Index loops over short fixed arrays are what the compiler turns into registers.
#![allow(clippy::needless_range_loop)]

#[macro_use]
mod simd;

mod conv;
mod conv_kernel_gradient;
mod depthwise;
mod formula;
mod index;

mod machine;
mod matmul;
mod movement;
mod odometer;
mod panel;
mod pool;
mod random;
mod recurrent;
mod reduce;
mod scan;
mod softmax;
#[cfg(test)]
mod tests;
mod widen;

use alloc::{
    alloc::{Layout, alloc, dealloc},
    boxed::Box,
    rc::Rc,
};

use machine::Machine;
pub use machine::Threads;
pub(crate) use simd::Isa;

use crate::{
    Result,
    backend::{ALIGNMENT, Address, Backend, Call, Kernel, Work},
    op::Op,
};

pub(crate) struct Cpu(Rc<Machine>);

impl Cpu {
    pub fn new(isa: Isa, threads: Option<Box<dyn Threads>>) -> Self {
        Self(Rc::new(Machine::new(isa, threads)))
    }

    fn bind(&self, routine: impl Routine + 'static) -> Box<dyn Kernel> {
        Box::new(Bound { machine: self.0.clone(), routine })
    }

    fn prepare_call(&self, call: &Call, epilogue: Option<formula::Program>) -> Box<dyn Kernel> {
        let machine = &*self.0;
        match &call.op {
            Op::MatMul(op) => self.bind(matmul::MatMul::new(machine, op, call, epilogue)),
            Op::Conv(op) => self.bind(conv::Conv::forward(machine, &op.0, call, epilogue)),
            Op::ConvInputGradient(op) => self.bind(conv::Conv::backward(machine, &op.window, call, epilogue)),
            Op::ConvKernelGradient(op) => {
                self.bind(conv_kernel_gradient::KernelGradient::new(machine, &op.0, call))
            }
            Op::MaxPool(op) => self.bind(pool::MaxPool::new(machine, op.0, call, false)),
            Op::MaxPoolGradient(op) => self.bind(pool::MaxPool::new(machine, op.0, call, true)),
            Op::Depthwise(op) => self.bind(depthwise::Depthwise::new(op)),
            Op::Recurrent(op) => self.bind(recurrent::Recurrent::new(machine, op.0, call, false)),
            Op::RecurrentGradient(op) => self.bind(recurrent::Recurrent::new(machine, op.0, call, true)),
            Op::Softmax(op) => self.bind(softmax::Softmax::new(op, call)),
            Op::CrossEntropy(op) => self.bind(softmax::Softmax::cross_entropy(op, call)),
            Op::Reduce(op) => self.bind(reduce::Reduce::new(op, call)),
            Op::CumulativeSum(op) => self.bind(scan::CumulativeSum::new(op, call)),
            Op::Sort(_) => self.bind(scan::Sort::new(machine, call)),
            Op::Take(op) => self.bind(index::Take::new(op, call)),
            Op::ScatterAdd(op) => self.bind(index::ScatterAdd::new(op, call)),
            Op::RowsAt(op) => self.bind(index::RowsAt::new(op, call)),
            Op::OneHot(op) => self.bind(index::OneHot::new(op, call)),
            Op::Random(op) => self.bind(random::Random::new(op, call)),
            Op::Transpose(op) => self.bind(movement::Movement::transpose(op, call)),
            Op::Slice(op) => self.bind(movement::Movement::slice(op, call)),
            Op::Flip(op) => self.bind(movement::Movement::flip(op, call)),
            Op::Pad(op) => self.bind(movement::Movement::pad(op, call)),
            Op::Concatenate(op) => self.bind(movement::Movement::concatenate(op, call)),
            Op::Elementwise(_) | Op::Broadcast(_) | Op::Fill(_) | Op::Reshape(_) => {
                unreachable!("elementwise operations come as formulas, and reshaping has no work")
            }
        }
    }
}

impl Backend for Cpu {
    fn allocate(&self, bytes: usize) -> Option<Address> {
        let layout = Layout::from_size_align(bytes, ALIGNMENT).ok()?;
        // SAFETY: the engine never asks for zero bytes.
        Some(unsafe { alloc(layout) }).filter(|address| !address.is_null())
    }

    unsafe fn free(&self, address: Address, bytes: usize) {
        // SAFETY: this is the layout that `allocate` checked and used.
        unsafe { dealloc(address, Layout::from_size_align_unchecked(bytes, ALIGNMENT)) }
    }

    unsafe fn upload(&self, from: &[u8], to: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(from.as_ptr().cast_mut(), to, from.len()) }
    }

    unsafe fn download(&self, from: Address, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(from, to.as_mut_ptr(), to.len()) }
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(from, bytes) };
        Ok(())
    }

    fn prepare(&self, work: &Work) -> Box<dyn Kernel> {
        match work {
            Work::Formula(formula) if formula.integer => self.bind(formula::Integers::new(formula)),
            Work::Formula(formula) => self.bind(formula::Program::new(self.0.isa, formula)),
            Work::Op(call) => self.prepare_call(call, None),
            Work::Fused(call, formula) => {
                self.prepare_call(call, Some(formula::Program::new(self.0.isa, formula)))
            }
        }
    }
}

/// A [`Kernel`] that is handed the machine when it runs.
trait Routine {
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// # Safety
    /// As for [`Kernel::run`].
    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()>;
}

struct Bound<R> {
    machine: Rc<Machine>,
    routine: R,
}

impl<R: Routine> Kernel for Bound<R> {
    fn scratch_bytes(&self) -> usize {
        self.routine.scratch_bytes()
    }

    unsafe fn run(&self, inputs: &[Address], outputs: &[Address], scratch: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.routine.run(&self.machine, Operands { inputs, outputs, scratch }) }
    }
}

/// The addresses of one run.
#[derive(Clone, Copy)]
struct Operands<'a> {
    inputs: &'a [Address],
    outputs: &'a [Address],
    scratch: Address,
}

impl Operands<'_> {
    fn input<T>(&self, index: usize) -> *const T {
        self.inputs[index].cast()
    }

    fn output<T>(&self, index: usize) -> *mut T {
        self.outputs[index].cast()
    }

    /// What the formula after a call with two inputs sees.
    fn of_epilogue(&self) -> Self {
        Self { inputs: &self.inputs[2..], ..*self }
    }
}

/// `len` elements from `start` on.
///
/// # Safety
/// They are inside one operand, and nothing writes them while the slice lives.
#[inline(always)]
unsafe fn part<'a, T>(base: *const T, start: usize, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    unsafe { core::slice::from_raw_parts(base.add(start), len) }
}

/// # Safety
/// As for [`part`], and nothing else reads them either.
#[inline(always)]
unsafe fn part_mut<'a, T>(base: *mut T, start: usize, len: usize) -> &'a mut [T] {
    // SAFETY: the caller's promise.
    unsafe { core::slice::from_raw_parts_mut(base.add(start), len) }
}

/// A count of floats in scratch, rounded up so that what follows starts on a cache line.
fn padded(floats: usize) -> usize {
    floats.next_multiple_of(ALIGNMENT / size_of::<f32>())
}
