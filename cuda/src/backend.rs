//! The core's `Backend` trait, implemented with the driver's memory and the hand-written kernels.
//!
//! There is no pool: each buffer is one allocation of the driver's, and freeing it gives it back.

use std::rc::Rc;

use cust::memory::{
    DevicePointer, cuda_free, cuda_free_locked, cuda_malloc, cuda_malloc_locked, mem_get_info,
    memcpy_htod,
};
use cust::sys;
use nnscript_engine::Result;
use nnscript_engine::backend::{Address, Backend, Kernel, Replay, Work};

use crate::driver::Outcome;
use crate::gpu::Gpu;
use crate::graph::Graph;
use crate::kernels::Job;

pub struct Cuda(pub Rc<Gpu>);

impl Cuda {
    fn is_on_host(&self, address: Address) -> bool {
        self.0
            .pinned
            .borrow()
            .iter()
            .any(|(&start, &bytes)| (start..start + bytes).contains(&address.addr()))
    }
}

// SAFETY: the driver aligns its allocations to 256 bytes, and kernels reach both kinds.
unsafe impl Backend for Cuda {
    fn allocate(&self, bytes: usize) -> Option<Address> {
        self.0.enter().ok()?;
        // SAFETY: the engine writes a buffer before it reads it.
        unsafe { cuda_malloc::<u8>(bytes) }
            .ok()
            .map(|pointer| pointer.as_mut_ptr())
    }

    /// With unified addressing, kernels reach pinned memory at the host's own address for it.
    fn allocate_on_host(&self, bytes: usize, host_free: Option<usize>) -> Option<Address> {
        let mut pinned = self.0.pinned.borrow_mut();
        // Pinned memory cannot be paged out, and Linux kills a process rather than refuse it. So
        // this leaves at least as much memory free as is pinned.
        let all = bytes.saturating_add(pinned.values().sum());
        if host_free.is_some_and(|free| free.saturating_sub(bytes) < all) {
            return None;
        }
        self.0.enter().ok()?;
        // SAFETY: as in `allocate`.
        let address = unsafe { cuda_malloc_locked::<u8>(bytes) }.ok()?;
        pinned.insert(address.addr(), bytes);
        Some(address)
    }

    fn capacity(&self) -> usize {
        self.0.capacity
    }

    fn free_bytes(&self) -> Option<usize> {
        // If the driver cannot say, the next call that can fail will tell why.
        Some(
            self.0
                .enter()
                .and_then(|()| mem_get_info().checked())
                .map_or(self.0.capacity, |(free, _)| free),
        )
    }

    unsafe fn free(&self, address: Address, _: usize) {
        // A GPU that has failed keeps failing, so the next call that can report it will.
        let _ = self.0.wait();
        // SAFETY: the caller guarantees that this backend allocated `address` and that it is not
        // used again. The wait above ended every kernel that used it.
        let _ = unsafe {
            match self.0.pinned.borrow_mut().remove(&address.addr()) {
                Some(_) => cuda_free_locked(address),
                None => cuda_free(DevicePointer::<u8>::from_raw(address as u64)),
            }
        };
    }

    unsafe fn upload(&self, from: &[u8], to: Address) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        if self.is_on_host(to) {
            // SAFETY: `to` is pinned host memory with room for `from`, and after the wait no kernel
            // uses it.
            return self
                .0
                .wait()
                .map(|()| unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) });
        }
        self.0.enter()?;
        // SAFETY: the caller guarantees that `to` has room for `from`. The copy is on the default
        // stream, which synchronises with ours.
        unsafe { memcpy_htod(to as u64, from.as_ptr().cast(), from.len()) }.checked()
    }

    unsafe fn download(&self, from: Address, to: &mut [u8]) -> Result<()> {
        self.0.finish()?;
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
                .0
                .wait()
                .map(|()| unsafe { to.copy_from_nonoverlapping(from, bytes) });
        }
        self.0.start(false)?;
        // SAFETY: the caller guarantees that both ranges are allocated and disjoint. They outlive
        // the copy, because `free` waits for the stream.
        unsafe { sys::cuMemcpyAsync(to as u64, from as u64, bytes, self.0.stream.as_inner()) }
            .checked()
    }

    fn prepare(&self, work: &Work) -> Box<dyn Kernel> {
        Box::new(Prepared {
            gpu: self.0.clone(),
            job: Job::new(self.0.card, work),
        })
    }

    fn replay(&self) -> Option<Box<dyn Replay>> {
        Some(Box::new(Graph::new(self.0.clone())))
    }

    fn finish(&self) -> Result<()> {
        self.0.finish()
    }
}

struct Prepared {
    gpu: Rc<Gpu>,
    /// Work that is too large is refused when it is to run, so that it can still be planned.
    job: Result<Job>,
}

impl Kernel for Prepared {
    fn scratch_bytes(&self) -> usize {
        self.job.as_ref().map_or(0, |job| job.scratch_bytes)
    }

    unsafe fn run(&self, inputs: &[Address], outputs: &[Address], scratch: Address) -> Result<()> {
        let gpu = &self.gpu;
        let mut may_fault = false;
        for launch in &self.job.as_ref().map_err(Clone::clone)?.launches {
            let bound = gpu.bind(launch, inputs, outputs, scratch)?;
            match gpu.collected.borrow_mut().as_mut() {
                Some(collected) => collected.push(bound),
                None => {
                    may_fault |= bound.may_fault;
                    // SAFETY: the caller guarantees that the addresses hold the tensors of this
                    // job. They outlive the launch, because `free` waits for the stream.
                    unsafe { gpu.launch(&bound) }?;
                }
            }
        }
        // On its own, an operation fails where it is called.
        if may_fault { gpu.finish() } else { Ok(()) }
    }
}
