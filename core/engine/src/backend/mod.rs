//! What a device must do: allocate, copy, and run work into memory that it is given.

mod fault;
mod group;
mod work;

use alloc::boxed::Box;

pub use fault::Fault;
pub use group::{Dataflow, Group, Grouping, PrepareGroup};
pub use work::{Fusion, Load, OpCall, Store, Term, Work};

use crate::error::Result;

/// A place in a device's memory. Only the device's backend may look behind it.
pub type Address = *mut u8;

/// Every buffer, and every place in an arena, starts on a multiple of this.
pub const ALIGNMENT: usize = 64;

/// A device. [`host::engine`](crate::host::engine) makes an engine that computes on one.
///
/// # Safety
/// An address from `allocate` must be [aligned](ALIGNMENT), and be the only way to that many bytes
/// until it is freed. The kernels from `prepare` must be able to use such addresses.
pub unsafe trait Backend {
    /// `None` when the device is full, or has failed, which [`finish`](Self::finish) then reports. `bytes` is never
    /// zero.
    fn allocate(&self, bytes: usize) -> Option<Address>;

    /// Memory of the host that kernels can also use, though slowly, if the device has its own.
    fn allocate_on_host(&self, _bytes: usize, _host_free: Option<usize>) -> Option<Address> {
        None
    }

    /// Gives back any freed memory that it has kept for reuse.
    fn trim(&self) {}

    /// The size of the device's own memory.
    fn capacity(&self) -> usize {
        usize::MAX
    }

    /// How much of that is free. `None` says that its memory is the host's heap.
    fn free_bytes(&self) -> Option<usize> {
        None
    }

    /// Gives memory back.
    ///
    /// # Safety
    /// `address` came from allocating `bytes`, and is not used again.
    unsafe fn free(&self, address: Address, bytes: usize);

    /// Copies from the host.
    ///
    /// # Safety
    /// `to` has room for `from`.
    unsafe fn upload(&self, from: &[u8], to: Address) -> Result<()>;

    /// Copies to the host. Fails as [`finish`](Self::finish) does.
    ///
    /// # Safety
    /// `from` holds as many written bytes as `to` takes.
    unsafe fn download(&self, from: Address, to: &mut [u8]) -> Result<()>;

    /// Copies within the device.
    ///
    /// # Safety
    /// Both ranges are allocated, and they do not overlap.
    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()>;

    /// Works out everything that depends only on shapes.
    fn prepare(&self, work: &Work) -> Box<dyn Kernel>;

    /// Which of a plan's launches are quicker together.
    fn group(&self, launches: &[Dataflow]) -> Grouping {
        Grouping::none(launches.len())
    }

    /// What runs one plan's kernels, if the device has a better way than one by one.
    fn replay(&self) -> Option<Box<dyn Replay>> {
        None
    }

    /// Waits for the device, and reports, once, any [`Fault`] that a [`Replay`] has met.
    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

/// Runs a plan without waiting for it. After a [`Fault`], no fused kernel of any plan stores
/// anything until the fault has been reported, so the weights stay as that step found them.
pub trait Replay {
    /// Has the effect of `kernels`, which it may or may not call.
    ///
    /// # Safety
    /// `kernels` only runs kernels, the same ones every time, and on the same memory whenever
    /// `addresses` and `arena` are the same.
    unsafe fn run(
        &mut self,
        addresses: &[Address],
        arena: Address,
        kernels: &dyn Fn() -> Result<()>,
    ) -> Result<()>;
}

/// Prepared [`Work`], which runs any number of times without allocating.
pub trait Kernel {
    /// The temporary memory that a run needs.
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// The threads that each have an equal share of that scratch to themselves, if it is so
    /// divided.
    fn scratch_shares(&self) -> usize {
        1
    }

    /// Has those shares start this many bytes apart, which is at least the size of one.
    fn space_shares(&mut self, _bytes: usize) {}

    /// Fails only for a [`Fault`], which the shapes could not show, or because the device does.
    ///
    /// # Safety
    /// The addresses hold tensors as the `Work` described them, and `scratch` has `scratch_bytes`.
    /// No output overlaps anything else, except as [`Store::overwrites`] says.
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address], scratch: Address) -> Result<()>;
}
