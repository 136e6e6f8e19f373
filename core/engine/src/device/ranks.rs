//! The processes that share each batch under data parallelism, and the kernel that sums over them.

use alloc::{boxed::Box, rc::Rc, vec::Vec};
use core::{cell::RefCell, ops::Range};

use super::Device;
use crate::{
    backend::{Address, Kernel},
    error::Result,
};

/// The most numbers that are summed at once: enough to hide a network's latency, and few enough to
/// stay in cache.
pub(crate) const BUCKET: usize = 1 << 18;

/// The processes that train a model together, such as those of an MPI job: see
/// [`Engine::set_ranks`](crate::Engine::set_ranks).
pub trait Ranks {
    /// This one's number, from 0.
    fn rank(&self) -> usize;

    /// How many there are.
    fn count(&self) -> usize;

    /// Replaces `values` with their sums over all the ranks, with the same bits on each. Every rank
    /// makes the same calls in the same order. The engine is busy meanwhile, so using its tensors
    /// or variables here is an error.
    fn sum(&self, values: &mut [f32]) -> Result<()>;
}

/// An engine's ranks, with the host memory that sums pass through.
pub(crate) struct Team {
    pub ranks: Rc<dyn Ranks>,
    bucket: RefCell<Vec<f32>>,
}

impl Team {
    pub fn new(ranks: Rc<dyn Ranks>) -> Self {
        Self {
            ranks,
            bucket: RefCell::default(),
        }
    }
}

/// One rank's rows of a batch.
#[derive(Clone)]
pub struct Shard {
    team: Rc<Team>,
    /// Those rows.
    pub rows: Range<usize>,
    /// The size of the whole batch.
    pub whole: usize,
    /// With fewer rows than ranks, it has none. It runs another's row, and adds zero to every sum.
    is_idle: bool,
}

impl Shard {
    /// This rank's part of a batch of `whole` rows.
    pub(crate) fn new(team: Rc<Team>, whole: usize) -> Self {
        let rank = team.ranks.rank();
        let count = team.ranks.count();
        let start = |rank: usize| rank * (whole / count) + rank.min(whole % count);
        let is_idle = rank >= whole;
        let rows = if is_idle {
            0..1
        } else {
            start(rank)..start(rank + 1)
        };
        Self {
            team,
            rows,
            whole,
            is_idle,
        }
    }

    /// `kernel`, and then the sum over the ranks of the `len` numbers that it wrote.
    pub(crate) fn all_reduce_after(
        &self,
        device: &Rc<Device>,
        kernel: Box<dyn Kernel>,
        len: usize,
    ) -> Box<dyn Kernel> {
        Box::new(AllReduceKernel {
            device: device.clone(),
            shard: self.clone(),
            kernel,
            len,
        })
    }
}

struct AllReduceKernel {
    device: Rc<Device>,
    shard: Shard,
    kernel: Box<dyn Kernel>,
    len: usize,
}

impl Kernel for AllReduceKernel {
    fn scratch_bytes(&self) -> usize {
        self.kernel.scratch_bytes()
    }

    unsafe fn run(&self, inputs: &[Address], outputs: &[Address], scratch: Address) -> Result<()> {
        // SAFETY: the inner kernel was prepared for the same work, so it needs what this one does.
        unsafe { self.kernel.run(inputs, outputs, scratch) }?;
        let backend = &self.device.backend;
        let mut bucket = self.shard.team.bucket.borrow_mut();
        if bucket.len() < self.len.min(BUCKET) {
            bucket.resize(self.len.min(BUCKET), 0.0);
        }
        for first in (0..self.len).step_by(BUCKET) {
            let values = &mut bucket[..BUCKET.min(self.len - first)];
            let place = outputs[0].wrapping_add(first * size_of::<f32>());
            // SAFETY: the output is `len` written `float32`, of which these are a part.
            unsafe { backend.download(place, bytes_of(values)) }?;
            if self.shard.is_idle {
                values.fill(0.0);
            }
            self.shard.team.ranks.sum(values)?;
            // SAFETY: the same part.
            unsafe { backend.upload(bytes_of(values), place) }?;
        }
        Ok(())
    }
}

fn bytes_of(values: &mut [f32]) -> &mut [u8] {
    // SAFETY: an `f32` has no padding, and any four bytes are one.
    unsafe { core::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) }
}
