//! Memory on a device: getting it, moving data to the host when it runs out, and giving it back.

use alloc::{
    rc::{Rc, Weak},
    vec::Vec,
};
use core::fmt;

use super::{
    Device, Observation, Origin,
    ledger::{Home, Key},
};
use crate::{
    backend::{ALIGNMENT, Address},
    dtype::DType,
    error::Result,
    shape::Spec,
};

/// The handle to one allocation, which the device's ledger owns. Dropping it gives the memory back.
pub(crate) struct Buffer {
    device: Rc<Device>,
    key: Key,
    pub bytes: usize,
}

impl Device {
    /// Memory for one tensor, not yet written. One as large as a data set may be on the host.
    pub fn allocate(self: &Rc<Self>, spec: Spec) -> Result<Buffer> {
        ensure!(
            spec.dtype != DType::String,
            Argument,
            "a tensor of numbers cannot have the dtype string"
        );
        let host_will_do =
            spec.bytes() > self.backend.capacity() / 8 && !self.must_be_resident.get();
        self.allocate_for(
            format_args!("a {} tensor of shape {}", spec.dtype, spec.shape),
            spec,
            host_will_do,
        )
    }

    /// Memory for kernels to work in.
    pub fn allocate_workspace(self: &Rc<Self>, bytes: usize) -> Result<Buffer> {
        let what = "the workspace";
        let spec = Spec::new([bytes], DType::U8)
            .map_err(|_| self.ledger.borrow().out_of_memory(what, bytes))?;
        let buffer = self.allocate_for(what, spec, false)?;
        buffer.describe(self.origin.get(), Some("workspace".into()));
        Ok(buffer)
    }

    fn allocate_for(
        self: &Rc<Self>,
        what: impl fmt::Display,
        spec: Spec,
        host_will_do: bool,
    ) -> Result<Buffer> {
        self.check_idle()?;
        let bytes = spec.bytes();
        let has_room = self.ledger.borrow().has_room_for(bytes);
        let on_host = || host_will_do.then(|| self.allocate_on_host(bytes))?;
        let home = match bytes {
            0 => Some(Home::Device(core::ptr::without_provenance_mut(ALIGNMENT))),
            _ if has_room => self.allocate_on_device(bytes).or_else(on_host),
            _ => None,
        };
        let Some(home) = home else {
            // A device that has failed is not full.
            self.backend.finish()?;
            return Err(self.ledger.borrow().out_of_memory(what, bytes));
        };
        let key = self
            .ledger
            .borrow_mut()
            .enter(spec, self.origin.get(), home);
        let buffer = Buffer {
            device: self.clone(),
            key,
            bytes,
        };
        self.tell(Observation::Held(self.origin.get(), bytes as isize));
        Ok(buffer)
    }

    /// Makes room, if it must and can, by moving data to the host, largest first.
    fn allocate_on_device(&self, bytes: usize) -> Option<Home> {
        let backend = &self.backend;
        loop {
            if let Some(address) = backend.allocate(bytes) {
                return Some(Home::Device(address));
            }
            let largest = self
                .movable()
                .into_iter()
                .filter(|_| bytes <= backend.capacity())
                .max_by_key(|data| data.bytes)?;
            largest
                .move_to(self.allocate_on_host(largest.bytes)?)
                .ok()?;
        }
    }

    fn allocate_on_host(&self, bytes: usize) -> Option<Home> {
        let free = self
            .heap_probe
            .get()
            .and_then(|probe| self.while_busy(probe));
        self.backend.allocate_on_host(bytes, free).map(Home::Host)
    }

    /// The data on the device that could move to the host, each buffer once.
    pub fn movable(&self) -> Vec<Rc<Buffer>> {
        const WORTH_MOVING: usize = 1 << 20;
        let mut movable: Vec<Rc<Buffer>> = Vec::new();
        for data in self.streamable.borrow().iter().filter_map(Weak::upgrade) {
            if !data.is_on_host()
                && data.bytes >= WORTH_MOVING
                && !movable.iter().any(|known| Rc::ptr_eq(known, &data))
            {
                movable.push(data);
            }
        }
        movable
    }
}

impl Buffer {
    /// Where it is until the device next allocates.
    pub fn address(&self) -> Address {
        self.home().address()
    }

    /// `None` if it has been moved to the host.
    pub fn address_on_device(&self) -> Option<Address> {
        match self.home() {
            Home::Device(address) => Some(address),
            Home::Host(_) => None,
        }
    }

    fn home(&self) -> Home {
        self.device.ledger.borrow().home(self.key)
    }

    fn is_on_host(&self) -> bool {
        matches!(self.home(), Home::Host(_))
    }

    /// Brings it from the host, if it is there. The error calls it `what`.
    pub fn keep_on_device(&self, what: impl fmt::Display) -> Result<()> {
        if !self.is_on_host() {
            return Ok(());
        }
        let home = self.device.allocate_on_device(self.bytes);
        self.move_to(
            home.ok_or_else(|| self.device.ledger.borrow().out_of_memory(what, self.bytes))?,
        )
    }

    /// Takes over `home`, which was just allocated with this buffer's size.
    fn move_to(&self, home: Home) -> Result<()> {
        let backend = &self.device.backend;
        // SAFETY: both homes have that size.
        let copied = unsafe { backend.copy(self.address(), home.address(), self.bytes) };
        let unused = if copied.is_ok() {
            self.device.ledger.borrow_mut().rehome(self.key, home)
        } else {
            home
        };
        // SAFETY: it was allocated with that size, and the ledger does not hold it.
        unsafe { backend.free(unused.address(), self.bytes) };
        copied
    }

    pub fn describe(&self, origin: Origin, label: Option<Rc<str>>) {
        let before = self
            .device
            .ledger
            .borrow_mut()
            .describe(self.key, origin, label);
        if before != origin {
            self.device
                .tell(Observation::Held(before, -(self.bytes as isize)));
            self.device
                .tell(Observation::Held(origin, self.bytes as isize));
        }
    }

    /// The address of `bytes` bytes at `offset`. Callers have checked the range, so a miss is a
    /// bug.
    fn range(&self, offset: usize, bytes: usize) -> Result<Address> {
        self.device.check_idle()?;
        assert!(offset <= self.bytes && bytes <= self.bytes - offset);
        Ok(self.address().wrapping_add(offset))
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: `range` keeps the copy inside the buffer.
        unsafe {
            self.device
                .backend
                .upload(bytes, self.range(offset, bytes.len())?)
        }
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: `range` keeps the copy inside the buffer, and a buffer is written before it is
        // shared.
        unsafe {
            self.device
                .backend
                .download(self.range(offset, bytes.len())?, bytes)
        }
    }

    pub fn copy_from(
        &self,
        offset: usize,
        source: &Self,
        source_offset: usize,
        bytes: usize,
    ) -> Result<()> {
        assert!(self.key != source.key);
        // SAFETY: `range` keeps the copy inside both buffers, which are distinct.
        unsafe {
            self.device.backend.copy(
                source.range(source_offset, bytes)?,
                self.range(offset, bytes)?,
                bytes,
            )
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let (home, origin) = self.device.ledger.borrow_mut().remove(self.key);
        if self.bytes > 0 {
            // SAFETY: it came from this backend, and the ledger, which had the only record of it,
            // has let go.
            unsafe { self.device.backend.free(home.address(), self.bytes) };
        }
        self.device
            .tell(Observation::Held(origin, -(self.bytes as isize)));
    }
}
