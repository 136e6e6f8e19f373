//! The core's `Backend` trait, implemented with the driver's memory and the hand-written kernels.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use cust::memory::{
    DevicePointer, cuda_free, cuda_free_locked, cuda_malloc, cuda_malloc_locked, mem_get_info,
};
use cust::sys;
use nnscript_engine::Result;
use nnscript_engine::backend::{Address, Backend, Kernel, Replay, Work};

use crate::driver::Outcome;
use crate::gpu::Gpu;
use crate::graph::Graph;
use crate::pool::Pool;
use crate::prepared::Prepared;

pub struct Cuda {
    gpu: Rc<Gpu>,
    pool: RefCell<Pool>,
    /// The size of each piece of the host's memory that is pinned, by its address.
    pinned: RefCell<HashMap<usize, usize>>,
}

impl Cuda {
    pub fn new(gpu: Gpu) -> Self {
        Self {
            pool: RefCell::new(Pool::new(gpu.capacity)),
            pinned: RefCell::default(),
            gpu: Rc::new(gpu),
        }
    }

    /// `None` if there is no room, and also if the GPU has failed, which `finish` then reports.
    fn allocate_from_driver(&self, bytes: usize) -> Option<Address> {
        let allocate = || {
            self.gpu.enter()?;
            // On Windows and WSL the driver does not refuse, but spills to the host's memory, where kernels crawl.
            if bytes > mem_get_info().checked()?.0 {
                return Ok(None);
            }
            // SAFETY: the engine writes a buffer before it reads it.
            Ok(Some(
                unsafe { cuda_malloc::<u8>(bytes) }.checked()?.as_mut_ptr(),
            ))
        };
        allocate().map_err(|error| self.gpu.fail(error)).ok()?
    }

    /// # Safety
    /// Each block came from `allocate_from_driver`, and no work that is yet to be started uses it.
    unsafe fn give_back(&self, blocks: Vec<Address>) {
        for address in blocks {
            // `wait` notes a failure, for the next call that can report one.
            let _ = self.gpu.wait();
            // SAFETY: the wait has ended every kernel that used the block.
            let freed = unsafe { cuda_free(DevicePointer::<u8>::from_raw(address as u64)) };
            let _ = freed.checked().map_err(|error| self.gpu.fail(error));
        }
    }

    fn is_on_host(&self, address: Address) -> bool {
        self.pinned
            .borrow()
            .iter()
            .any(|(&start, &bytes)| (start..start + bytes).contains(&address.addr()))
    }
}

// SAFETY: the driver aligns its allocations to 256 bytes, and kernels reach both kinds.
unsafe impl Backend for Cuda {
    fn allocate(&self, bytes: usize) -> Option<Address> {
        let pooled = self.pool.borrow_mut().take(bytes);
        pooled
            .or_else(|| self.allocate_from_driver(bytes))
            .or_else(|| {
                let has_spare = self.pool.borrow().bytes > 0;
                self.trim();
                has_spare.then(|| self.allocate_from_driver(bytes))?
            })
    }

    fn trim(&self) {
        let blocks = self.pool.borrow_mut().empty();
        // SAFETY: the pool has only blocks that were freed.
        unsafe { self.give_back(blocks) }
    }

    /// With unified addressing, kernels reach pinned memory at the host's own address for it.
    fn allocate_on_host(&self, bytes: usize, host_free: Option<usize>) -> Option<Address> {
        let mut pinned = self.pinned.borrow_mut();
        // Pinned memory cannot be paged out, and Linux kills a process rather than refuse it. So
        // this leaves at least as much memory free as is pinned.
        let all = bytes.saturating_add(pinned.values().sum());
        if host_free.is_some_and(|free| free.saturating_sub(bytes) < all) {
            return None;
        }
        self.gpu.enter().ok()?;
        // SAFETY: the engine writes a buffer before it reads it.
        let address = unsafe { cuda_malloc_locked::<u8>(bytes) }.checked();
        let address = address.map_err(|error| self.gpu.fail(error)).ok()?;
        pinned.insert(address.addr(), bytes);
        Some(address)
    }

    fn capacity(&self) -> usize {
        self.gpu.capacity
    }

    fn free_bytes(&self) -> Option<usize> {
        // If the driver cannot say, the next call that can fail will tell why.
        Some(
            self.gpu
                .enter()
                .and_then(|()| mem_get_info().checked())
                .map_or(self.gpu.capacity, |(free, _)| {
                    free + self.pool.borrow().bytes
                }),
        )
    }

    unsafe fn free(&self, address: Address, bytes: usize) {
        if self.pinned.borrow_mut().remove(&address.addr()).is_some() {
            // `wait` notes a failure, for the next call that can report one.
            let _ = self.gpu.wait();
            // SAFETY: the caller guarantees that it is not used again, and the wait has ended every kernel.
            let _ = unsafe { cuda_free_locked(address) };
            return;
        }
        let evicted = self.pool.borrow_mut().put(address, bytes);
        // SAFETY: the caller guarantees that this block is not used again, as others did for the rest.
        unsafe { self.give_back(evicted) }
    }

    unsafe fn upload(&self, from: &[u8], to: Address) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        if self.is_on_host(to) {
            // SAFETY: `to` is pinned host memory with room for `from`, and after the wait no kernel
            // uses it.
            return self
                .gpu
                .wait()
                .map(|()| unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) });
        }
        self.gpu.start(false)?;
        let stream = self.gpu.stream.as_inner();
        // SAFETY: the caller guarantees that `to` has room for `from`. That is pageable memory, which the driver
        // has finished reading when it returns.
        unsafe { sys::cuMemcpyHtoDAsync_v2(to as u64, from.as_ptr().cast(), from.len(), stream) }
            .checked()
    }

    unsafe fn download(&self, from: Address, to: &mut [u8]) -> Result<()> {
        self.gpu.finish()?;
        if to.is_empty() {
            return Ok(());
        }
        if self.is_on_host(from) {
            // SAFETY: `from` is pinned host memory with `to.len()` written bytes, and `finish` has
            // waited for every kernel.
            unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
            return Ok(());
        }
        // SAFETY: the caller guarantees `to.len()` written bytes at `from`, and the copy is
        // synchronous.
        unsafe { sys::cuMemcpyDtoH_v2(to.as_mut_ptr().cast(), from as u64, to.len()) }.checked()
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        if self.is_on_host(from) && self.is_on_host(to) {
            // SAFETY: both ranges are pinned host memory and do not overlap, and after the wait no
            // kernel uses either.
            return self
                .gpu
                .wait()
                .map(|()| unsafe { to.copy_from_nonoverlapping(from, bytes) });
        }
        self.gpu.start(false)?;
        // SAFETY: the caller guarantees that both ranges are allocated and disjoint. They outlive
        // the copy, because memory is reused in the stream's order and given back only after a wait.
        unsafe { sys::cuMemcpyAsync(to as u64, from as u64, bytes, self.gpu.stream.as_inner()) }
            .checked()
    }

    fn prepare(&self, work: &Work) -> Box<dyn Kernel> {
        Box::new(Prepared::new(self.gpu.clone(), work))
    }

    fn replay(&self) -> Option<Box<dyn Replay>> {
        Some(Box::new(Graph::new(self.gpu.clone())))
    }

    fn finish(&self) -> Result<()> {
        self.gpu.finish()
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        self.trim();
    }
}
