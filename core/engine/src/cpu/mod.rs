//! The CPU backend: memory from the global allocator, and a kernel for each operation.

// Index loops over short fixed arrays are what the compiler turns into registers.
#![allow(clippy::needless_range_loop)]

#[macro_use]
mod simd;

mod attention;
mod conv;
mod denormals;
mod fused;
mod machine;
mod matmul;
mod mixed_precision;
mod movement;
mod narrow_rows;
mod pairs;
mod random;
mod recurrent;
mod reduce;
mod scan;
mod softmax;
#[cfg(test)]
mod tests;

use alloc::{
    alloc::{Layout, alloc, dealloc},
    boxed::Box,
    rc::Rc,
};
use core::cell::Cell;

use conv::{depthwise, direct, kernel_gradient, pool, scatter, winograd};
use machine::Machine;
pub use machine::Threads;
use movement::{index, strided, transpose};
pub use simd::Isa;
#[cfg(any(feature = "testing", test))]
pub(crate) use {
    fused::fast_path,
    matmul::{panel::TILE_ROWS, prefetch::L2_FLOATS},
};

use crate::{
    backend::{ALIGNMENT, Address, Backend, Kernel, OpCall, Work},
    dtype::DType,
    error::Result,
    op::Op,
};

/// Allocators start large blocks at the same offset in a page. The tensors that an optimizer
/// streams through together would then compete for the same L1 cache sets, which can halve its
/// speed. Buffers of at least this size are therefore given different offsets.
const MIN_STAGGERED_BYTES: usize = 1 << 20;
const PAGE: usize = 4096;
const CACHE_LINE: usize = 64;
const CACHE_LINE_FLOATS: usize = CACHE_LINE / size_of::<f32>();

/// How far each staggered buffer starts after the last. An odd number of cache lines visits every
/// cache set before it repeats.
const STAGGER_STEP: usize = 21 * ALIGNMENT;

/// The most terms of an in-place fusion that is taken for a single operation, and not for an
/// optimizer update.
const MAX_UNFUSED_TERMS: usize = 3;

pub(crate) struct Cpu {
    machine: Rc<Machine>,
    /// Where in its page the last staggered buffer starts.
    stagger: Cell<usize>,
}

fn layout(bytes: usize) -> Option<Layout> {
    if bytes < MIN_STAGGERED_BYTES {
        Layout::from_size_align(bytes, ALIGNMENT).ok()
    } else {
        Layout::from_size_align(bytes.checked_add(PAGE)?, PAGE).ok()
    }
}

impl Cpu {
    pub fn new(isa: Isa, threads: Option<Box<dyn Threads>>) -> Self {
        Self {
            machine: Rc::new(Machine::new(isa, threads)),
            stagger: Cell::new(0),
        }
    }

    fn prepare_call(&self, call: &OpCall, epilogue: Option<fused::Program>) -> Box<dyn Routine> {
        let machine = &*self.machine;
        // The filters are the last axis of the kernel, and of the results' gradient.
        // Pairs of `bfloat16` save as many multiplications, with no transforms.
        let is_in_pairs = machine.isa.has_pairs()
            && call
                .inputs
                .first()
                .is_some_and(|input| input.dtype == DType::BF16);
        let is_winograd = |window, images| {
            !is_in_pairs && winograd::suits(machine.isa, window, images, call.inputs[1].shape[3])
        };
        match &call.op {
            Op::MatMul(op) if matmul::FewRows::suits(op, call) => {
                Box::new(matmul::FewRows::new(op, call, epilogue))
            }
            Op::MatMul(op) if matmul::SmallBatch::suits(machine.isa, op, call) => {
                Box::new(matmul::SmallBatch::new(machine, op, call, epilogue))
            }
            Op::MatMul(op) => Box::new(matmul::MatMul::new(machine, op, call, epilogue)),
            Op::Conv(op) if is_winograd(&op.0, call.inputs[0]) => Box::new(
                winograd::WinogradConv::new(machine, &op.0, call, false, epilogue),
            ),
            Op::ConvInputGradient(op) if is_winograd(&op.window, call.outputs[0]) => Box::new(
                winograd::WinogradConv::new(machine, &op.window, call, true, epilogue),
            ),
            Op::ConvKernelGradient(op) if is_winograd(&op.0, call.inputs[0]) => {
                Box::new(winograd::WinogradKernelGradient::new(machine, &op.0, call))
            }
            Op::ConvInputGradient(op) if scatter::suits(&op.window, call.inputs[1].shape) => {
                Box::new(scatter::ScatterConv::new(
                    machine, &op.window, call, epilogue,
                ))
            }
            Op::Conv(op) => Box::new(direct::DirectConv::forward(machine, &op.0, call, epilogue)),
            Op::ConvInputGradient(op) => Box::new(direct::DirectConv::backward(
                machine, &op.window, call, epilogue,
            )),
            Op::ConvKernelGradient(op) => Box::new(kernel_gradient::DirectKernelGradient::new(
                machine, &op.0, call,
            )),
            Op::MaxPool(op) => Box::new(pool::MaxPool::new(machine, op.0, call, false)),
            Op::MaxPoolGradient(op) => Box::new(pool::MaxPool::new(machine, op.0, call, true)),
            Op::Depthwise(op) => Box::new(depthwise::Depthwise::new(op)),
            Op::Recurrent(op) => Box::new(recurrent::Recurrent::new(machine, op.0, call, false)),
            Op::RecurrentGradient(op) => {
                Box::new(recurrent::Recurrent::new(machine, op.0, call, true))
            }
            Op::Attention(op) => Box::new(attention::Attention::new(machine, *op, call, false)),
            Op::AttentionGradient(op) => {
                Box::new(attention::Attention::new(machine, op.0, call, true))
            }
            Op::Softmax(op) => Box::new(softmax::Softmax::new(op, call)),
            Op::CrossEntropy(op) => Box::new(softmax::Softmax::cross_entropy(op, call)),
            Op::Reduce(op) => Box::new(reduce::Reduce::new(op, call)),
            Op::CumulativeSum(op) => Box::new(scan::CumulativeSum::new(op, call)),
            Op::Sort(_) => Box::new(scan::Sort::new(machine, call)),
            Op::Take(op) => Box::new(index::Take::new(op, call)),
            Op::ScatterAdd(op) => Box::new(index::ScatterAdd::new(op, call)),
            Op::PutRows(_) => Box::new(index::PutRows::new(call)),
            Op::RowsAt(op) => Box::new(index::RowsAt::new(op, call)),
            Op::OneHot(_) => Box::new(index::OneHot::new(call)),
            Op::Random(op) => Box::new(random::Random::new(op, call)),
            Op::Transpose(op) => {
                if let Some(by_squares) = transpose::Transpose::new(op, call) {
                    Box::new(by_squares)
                } else {
                    Box::new(strided::Movement::transpose(op, call))
                }
            }
            Op::Slice(op) => Box::new(strided::Movement::slice(op, call)),
            Op::Flip(op) => Box::new(strided::Movement::flip(op, call)),
            Op::Pad(op) => Box::new(strided::Movement::pad(op, call)),
            Op::Concatenate(op) => Box::new(strided::Movement::concatenate(op, call)),
            Op::Elementwise(_)
            | Op::Broadcast(_)
            | Op::Fill(_)
            | Op::SizeValue(_)
            | Op::Reshape(_)
            | Op::Subprogram(_)
            | Op::AllReduce(_) => {
                unreachable!("{} has no kernel of its own", call.op.kind())
            }
        }
    }
}

// SAFETY: its memory comes aligned from the global allocator, and its kernels run on the host.
unsafe impl Backend for Cpu {
    fn allocate(&self, bytes: usize) -> Option<Address> {
        // SAFETY: the engine never asks for zero bytes.
        let start = Some(unsafe { alloc(layout(bytes)?) }).filter(|start| !start.is_null())?;
        if bytes < MIN_STAGGERED_BYTES {
            return Some(start);
        }
        self.stagger.update(|offset| (offset + STAGGER_STEP) % PAGE);
        Some(start.wrapping_add(self.stagger.get()))
    }

    unsafe fn free(&self, address: Address, bytes: usize) {
        let layout = layout(bytes).expect("it was allocated");
        // SAFETY: this is the layout that `allocate` used, and the block starts on a multiple of
        // its alignment.
        unsafe { dealloc(address.sub(address.addr() % layout.align()), layout) }
    }

    unsafe fn upload(&self, from: &[u8], to: Address) -> Result<()> {
        // SAFETY: the caller guarantees that `to` has room for `from`, and `from` is only read.
        unsafe { self.copy(from.as_ptr().cast_mut(), to, from.len()) }
    }

    unsafe fn download(&self, from: Address, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller guarantees that `from` holds `to.len()` written bytes, and `to` is
        // borrowed exclusively, so they do not overlap.
        unsafe { self.copy(from, to.as_mut_ptr(), to.len()) }
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller guarantees that both ranges are allocated and do not overlap.
        unsafe { to.copy_from_nonoverlapping(from, bytes) };
        Ok(())
    }

    fn prepare(&self, work: &Work) -> Box<dyn Kernel> {
        let routine: Box<dyn Routine> = match work {
            Work::Elementwise(fusion) if fusion.integer => Box::new(fused::Integers::new(fusion)),
            Work::Elementwise(fusion) => Box::new(fused::Program::new(self.machine.isa, fusion)),
            Work::Op(call) => self.prepare_call(call, None),
            Work::WithEpilogue(call, fusion) => {
                self.prepare_call(call, Some(fused::Program::new(self.machine.isa, fusion)))
            }
        };
        // Training meets denormals in matmuls, convolutions and optimizer updates, so those flush
        // them to zero. A single elementwise operation keeps IEEE behaviour.
        let flushes_denormals = match work {
            Work::Elementwise(fusion) => fusion.is_update && fusion.terms.len() > MAX_UNFUSED_TERMS,
            Work::Op(call) | Work::WithEpilogue(call, _) => {
                call.op.has_epilogue()
                    || matches!(
                        call.op,
                        Op::ConvKernelGradient(_)
                            | Op::Depthwise(_)
                            | Op::Recurrent(_)
                            | Op::RecurrentGradient(_)
                            | Op::Attention(_)
                            | Op::AttentionGradient(_)
                    )
            }
        };
        Box::new(CpuKernel {
            machine: self.machine.clone(),
            routine,
            flushes_denormals,
        })
    }
}

/// The CPU's implementation of one piece of work: a [`Kernel`] whose `run` is also given the
/// [`Machine`].
trait Routine {
    fn scratch_bytes(&self) -> usize {
        0
    }

    fn scratch_shares(&self) -> usize {
        1
    }

    fn space_shares(&mut self, _bytes: usize) {}

    /// # Safety
    /// `operands` must be valid. Throughout this backend, that means what [`Kernel::run`] requires:
    /// the addresses hold tensors as the `Work` described them, the scratch has `scratch_bytes`,
    /// and no output overlaps anything but an input that it is declared to overwrite.
    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()>;
}

/// Adapts a [`Routine`] to the [`Kernel`] interface.
struct CpuKernel {
    machine: Rc<Machine>,
    routine: Box<dyn Routine>,
    flushes_denormals: bool,
}

impl Kernel for CpuKernel {
    fn scratch_bytes(&self) -> usize {
        self.routine.scratch_bytes()
    }

    fn scratch_shares(&self) -> usize {
        self.routine.scratch_shares()
    }

    fn space_shares(&mut self, bytes: usize) {
        self.routine.space_shares(bytes);
    }

    unsafe fn run(&self, inputs: &[Address], outputs: &[Address], scratch: Address) -> Result<()> {
        let _flushing = self.flushes_denormals.then(denormals::Flushing::begin);
        // SAFETY: `Kernel::run` requires of these addresses exactly what `Routine::run` does.
        unsafe {
            self.routine.run(
                &self.machine,
                Operands {
                    inputs,
                    outputs,
                    scratch,
                },
            )
        }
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

    /// The operands of the epilogue: the elementwise operations that are fused onto a matmul or
    /// convolution. Its inputs follow that operation's two.
    fn for_epilogue(&self) -> Self {
        Self {
            inputs: &self.inputs[2..],
            ..*self
        }
    }
}

/// `len` elements from `start` on.
///
/// # Safety
/// Those elements must be inside one allocation, and nothing may write them while the slice lives.
#[inline(always)]
unsafe fn slice_at<'a, T>(base: *const T, start: usize, len: usize) -> &'a [T] {
    // SAFETY: the caller guarantees that the range is in bounds and is not written meanwhile.
    unsafe { core::slice::from_raw_parts(base.add(start), len) }
}

/// # Safety
/// The `len` elements from `start` must be inside one allocation, and nothing else may read or
/// write them while the slice lives.
#[inline(always)]
unsafe fn slice_at_mut<'a, T>(base: *mut T, start: usize, len: usize) -> &'a mut [T] {
    // SAFETY: the caller guarantees that the range is in bounds and that this is its only use.
    unsafe { core::slice::from_raw_parts_mut(base.add(start), len) }
}

/// A count of floats in scratch, rounded up so that what follows starts on a cache line.
fn padded(floats: usize) -> usize {
    floats.next_multiple_of(ALIGNMENT / size_of::<f32>())
}
