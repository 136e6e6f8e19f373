//! One device with the memory on it: a back end, the ledger that owns its buffers, and whoever
//! observes it. Nothing here knows of tensors.

mod buffer;
mod ledger;
mod observe;
mod ranks;
mod scope;

use alloc::{
    boxed::Box,
    rc::{Rc, Weak},
    vec::Vec,
};
use core::cell::{Cell, RefCell};

pub(crate) use buffer::Buffer;
use ledger::Ledger;
pub use ledger::{Bytes, LiveTensor, Memory, Origin};
pub use observe::{Label, Observation, Observer};
pub(crate) use ranks::{BUCKET, Team};
pub use ranks::{Ranks, Shard};
pub use scope::{Phase, Scope};

use crate::{
    backend::{Address, Backend, Kernel},
    error::Result,
};

/// Says how many bytes the host has free.
pub type HeapProbe = fn() -> Option<usize>;

pub(crate) struct Device {
    pub backend: Box<dyn Backend>,
    pub ledger: RefCell<Ledger>,
    /// The tag that new buffers get.
    pub origin: Cell<Origin>,
    /// See [`Device::while_busy`].
    is_busy: Cell<bool>,
    pub observer: RefCell<Option<Rc<Observer>>>,
    pub heap_probe: Cell<Option<HeapProbe>>,
    /// The data of the calls under way, which moves to the host if the device runs out of room.
    pub streamable: RefCell<Vec<Weak<Buffer>>>,
    /// Set while a plan's variables are made, which must be on the device.
    pub must_be_resident: Cell<bool>,
}

impl Device {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        Self {
            backend,
            ledger: RefCell::default(),
            origin: Cell::default(),
            is_busy: Cell::default(),
            observer: RefCell::default(),
            heap_probe: Cell::default(),
            streamable: RefCell::default(),
            must_be_resident: Cell::default(),
        }
    }

    /// Runs `body`, which holds raw addresses and may call the host: its threads, its ranks or its
    /// observer. Meanwhile nothing can allocate, read, write or replace the device's memory, so the
    /// addresses stay valid.
    pub fn while_busy<R>(&self, body: impl FnOnce() -> R) -> R {
        with_flag(&self.is_busy, true, body)
    }

    pub fn check_idle(&self) -> Result<()> {
        ensure!(
            !self.is_busy.get(),
            Argument,
            "the engine cannot be used while it is running an operation";
            "Threads::broadcast and Ranks::sum must leave its tensors and variables alone; use \
             another engine there"
        );
        Ok(())
    }

    /// Copies between addresses, from inside a kernel.
    ///
    /// # Safety
    /// Unless `bytes` is zero, both ranges must be allocated, and must not overlap.
    pub unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller guarantees what the back end asks for.
        unsafe { self.backend.copy(from, to, bytes) }
    }

    /// Runs `kernel` once. `buffers` are its inputs and then its outputs.
    ///
    /// # Safety
    /// The buffers must be on this device and as its work describes them, with the inputs written.
    /// Nothing that is still in use may see the outputs.
    pub unsafe fn launch(
        self: &Rc<Self>,
        kernel: &dyn Kernel,
        buffers: &[&Buffer],
        input_count: usize,
        label: Option<&Label>,
    ) -> Result<()> {
        self.check_idle()?;

        let scratch = match kernel.scratch_bytes() {
            0 => None,
            bytes => Some(self.allocate_workspace(bytes)?),
        };
        // Only now, since allocating may move a buffer.
        let addresses: Vec<Address> = buffers.iter().map(|buffer| buffer.address()).collect();
        let (inputs, outputs) = addresses.split_at(input_count);
        let scratch = scratch
            .as_ref()
            .map_or(core::ptr::null_mut(), Buffer::address);
        // SAFETY: the caller guarantees that the buffers suit the work, the scratch was just made
        // for this kernel, and no buffer can move or be freed while the device is busy.
        let run = || unsafe { kernel.run(inputs, outputs, scratch) };
        self.while_busy(|| self.timed(label, run))
    }
}

/// Runs `body` with `flag` set to `value`, and puts it back even if `body` panics.
pub(crate) fn with_flag<R>(flag: &Cell<bool>, value: bool, body: impl FnOnce() -> R) -> R {
    struct Restore<'a>(&'a Cell<bool>, bool);
    impl Drop for Restore<'_> {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _restore = Restore(flag, flag.replace(value));
    body()
}
