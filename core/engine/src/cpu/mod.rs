//! The CPU backend: memory from the global allocator, and a kernel for each operation.

// Index loops over short fixed arrays are what the compiler turns into registers.
#![allow(clippy::needless_range_loop)]

#[macro_use]
mod simd;

mod attention;
mod choose;
mod conv;
mod denormals;
mod fused;
mod groups;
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

use choose::{flushes_denormals, routine_of};
use machine::Machine;
pub use machine::Threads;
pub use simd::Isa;
#[cfg(any(feature = "testing", test))]
pub(crate) use {
    fused::fast_path,
    matmul::{panel::TILE_ROWS, prefetch::L2_FLOATS},
};

use crate::{
    backend::{ALIGNMENT, Address, Backend, Dataflow, Grouping, Kernel, Work},
    error::Result,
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

pub(crate) struct Cpu {
    machine: Rc<Machine>,
    /// Where in its page the last staggered buffer starts.
    stagger: Cell<usize>,
}

fn layout(bytes: usize) -> Option<Layout> {
    if bytes < MIN_STAGGERED_BYTES {
        // Whole cache lines, so that a worker which writes a scalar does not take its neighbours from the others.
        Layout::from_size_align(bytes.next_multiple_of(CACHE_LINE), ALIGNMENT).ok()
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
        let routine = routine_of(&self.machine, work);
        CpuKernel::boxed(self.machine.clone(), routine, flushes_denormals(work))
    }

    fn group(&self, launches: &[Dataflow]) -> Grouping {
        groups::group(&self.machine, launches)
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

impl CpuKernel {
    fn boxed(
        machine: Rc<Machine>,
        routine: Box<dyn Routine>,
        flushes_denormals: bool,
    ) -> Box<dyn Kernel> {
        Box::new(Self {
            machine,
            routine,
            flushes_denormals,
        })
    }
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
