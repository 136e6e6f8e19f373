//! Training one model on several processes. Each takes some rows of every batch, and whatever is a sum over the
//! batch is pooled, so every rank ends each step where a single process would.

use alloc::{boxed::Box, rc::Rc, vec::Vec};
use core::{cell::RefCell, ops::Range};

use crate::{
    DType, Engine, Reduction, Result, Tensor,
    backend::{Address, Kernel},
    op::Concatenate,
    order::TryVec,
};

/// The most numbers that are summed at once: enough to hide a network's latency, and few enough to stay in cache.
const BUCKET: usize = 1 << 18;

/// The processes that train a model together, such as those of an MPI job: see [`Engine::set_ranks`].
pub trait Ranks {
    /// This one's number, from 0.
    fn rank(&self) -> usize;

    /// How many there are.
    fn count(&self) -> usize;

    /// Replaces `values` with their sums over all the ranks, with the same bits on each.
    /// Every rank makes the same calls in the same order. The engine is busy meanwhile, so using its
    /// tensors or variables here is an error.
    fn sum(&self, values: &mut [f32]) -> Result<()>;
}

/// An engine's ranks, with the host memory that sums pass through.
pub(crate) struct Team {
    ranks: Rc<dyn Ranks>,
    bucket: RefCell<Vec<f32>>,
}

/// One rank's part in a batch.
#[derive(Clone)]
pub(crate) struct Share {
    team: Rc<Team>,
    pub rows: Range<usize>,
    pub whole: usize,
    /// With fewer rows than ranks, it has none. It runs another's row, and adds zero to every sum.
    is_idle: bool,
}

impl Engine {
    /// Has `fit` and `evaluate` split each batch among `ranks`, or with `None` work alone again. Gives the last ones.
    ///
    /// Every rank must make the same calls, on the same model, data and seed.
    pub fn set_ranks(&self, ranks: Option<Rc<dyn Ranks>>) -> Option<Rc<dyn Ranks>> {
        let team =
            ranks.filter(|ranks| ranks.count() > 1).map(|ranks| Team { ranks, bucket: RefCell::default() });
        self.0.team.replace(team.map(Rc::new)).map(|team| team.ranks.clone())
    }

    /// Its ranks, if there are several.
    pub fn ranks(&self) -> Option<Rc<dyn Ranks>> {
        self.0.team.borrow().as_ref().map(|team| team.ranks.clone())
    }

    /// Waits for the other ranks, and says whether `flag` is set on any. On at least one of them, it is an error
    /// if they are not all at the same `place`, with the same `facts`.
    #[doc(hidden)]
    pub fn meet_ranks(&self, place: &str, facts: &[u64], flag: bool) -> Result<bool> {
        let Some(ranks) = self.ranks() else { return Ok(flag) };
        let hash = place.bytes().map(u64::from).chain(facts.iter().copied()).fold(0, crate::random::mix);
        // Sums of bytes are exact, and unless all are equal some rank's is not their mean.
        let mut own = hash.to_le_bytes().map(f32::from);
        own[0] = flag.into();
        let mut sums = own;
        ranks.sum(&mut sums)?;
        ensure!((1..own.len()).all(|at| sums[at] == own[at] * ranks.count() as f32), Device,
            "the ranks have parted ways: rank {} is at {place}, and another is elsewhere or has other data", ranks.rank();
            "every rank must see the same files and take the same path through the script, which the clock must not steer");
        Ok(sums[0] > 0.0)
    }

    /// While a plan is recorded: makes it this rank's part of a batch of `whole` rows, and gives those.
    pub(crate) fn take_share(&self, whole: usize) -> Range<usize> {
        let Some(team) = self.0.team.borrow().clone() else { return 0..whole };
        let (rank, count) = (team.ranks.rank(), team.ranks.count());
        let start = |rank: usize| rank * (whole / count) + rank.min(whole % count);
        let is_idle = rank >= whole;
        let rows = if is_idle { 0..1 } else { start(rank)..start(rank + 1) };
        if let Some(recording) = &mut *self.0.recording.borrow_mut() {
            recording.program.share = Some(Share { team, rows: rows.clone(), whole, is_idle });
        }
        rows
    }

    /// That of the plan which is being recorded.
    pub(crate) fn share(&self) -> Option<Share> {
        self.0.recording.borrow().as_ref()?.program.share.clone()
    }

    /// Each of `parts` summed over the ranks. Small ones travel together.
    pub(crate) fn pool(&self, parts: Vec<Tensor>) -> Result<Vec<Tensor>> {
        if self.share().is_none() {
            return Ok(parts);
        }
        let (mut sums, mut left) = (Vec::with_capacity(parts.len()), &parts[..]);
        while !left.is_empty() {
            let mut size = 0;
            let fits = |part: &&Tensor| {
                size += part.size();
                size <= BUCKET
            };
            let bucket;
            (bucket, left) = left.split_at(left.iter().take_while(fits).count().max(1));
            let flat = bucket.iter().map(|part| part.astype(DType::F32)?.flatten()).try_vec()?;
            let (joined, mut start) = (self.pool_joined(&flat)?, 0);
            for part in bucket {
                let end = start + part.size() as isize;
                let sum = if bucket.len() == 1 { joined.clone() } else { joined.slice(0, start..end)? };
                sums.push(sum.reshape_to(part.shape())?.astype(part.dtype())?);
                start = end;
            }
        }
        Ok(sums)
    }

    /// The parts joined, by an operation whose result is then summed where it lies.
    pub(crate) fn pool_joined(&self, parts: &[Tensor]) -> Result<Tensor> {
        let joined = self.apply(Concatenate(0), &parts.iter().collect::<Vec<_>>())?;
        let mut recording = self.0.recording.borrow_mut();
        if let Some(node) = recording.as_mut().and_then(|recording| recording.program.nodes.last_mut()) {
            node.is_pooled = true;
        }
        if let Some(tape) = &mut *self.0.tape.borrow_mut() {
            tape.pooled.insert(joined.id());
        }
        Ok(joined)
    }
}

/// Outside a shared plan, these change nothing.
impl Tensor {
    /// From a sum over this rank's rows, the sum over the batch.
    pub(crate) fn pooled(self) -> Result<Self> {
        Ok(self.engine().clone().pool(alloc::vec![self])?.swap_remove(0))
    }

    /// From a mean over this rank's rows, or a number that all ranks have, what this rank adds to the batch's.
    pub(crate) fn apportioned(self) -> Result<Self> {
        match self.engine().share() {
            Some(share) => self.mul(share.rows.len() as f64 / share.whole as f64),
            None => Ok(self),
        }
    }

    /// [`moments`](Self::moments) over `axes`, of which one is the batch's.
    pub(crate) fn pooled_moments(&self, axes: &[isize], keepdims: bool) -> Result<(Self, Self)> {
        if self.engine().share().is_none() {
            return self.moments(axes, keepdims);
        }
        let mean_of = |x: &Self, keepdims| x.reduce(Reduction::Mean, axes, keepdims)?.apportioned()?.pooled();
        let mean = mean_of(self, true)?;
        let variance = mean_of(&self.sub(&mean)?.square()?, keepdims)?;
        Ok((mean.reshape_to(variance.shape())?, variance))
    }
}

impl Share {
    /// `kernel`, and then the sum over the ranks of the `len` numbers that it wrote.
    pub fn pooling(&self, engine: &Engine, kernel: Box<dyn Kernel>, len: usize) -> Box<dyn Kernel> {
        Box::new(Pooling { engine: engine.clone(), share: self.clone(), kernel, len })
    }
}

struct Pooling {
    engine: Engine,
    share: Share,
    kernel: Box<dyn Kernel>,
    len: usize,
}

impl Kernel for Pooling {
    fn scratch_bytes(&self) -> usize {
        self.kernel.scratch_bytes()
    }

    unsafe fn run(&self, inputs: &[Address], outputs: &[Address], scratch: Address) -> Result<()> {
        // SAFETY: the caller's promises are this kernel's.
        unsafe { self.kernel.run(inputs, outputs, scratch) }?;
        let (backend, mut bucket) = (&self.engine.0.backend, self.share.team.bucket.borrow_mut());
        if bucket.len() < self.len.min(BUCKET) {
            bucket.resize(self.len.min(BUCKET), 0.0);
        }
        for first in (0..self.len).step_by(BUCKET) {
            let values = &mut bucket[..BUCKET.min(self.len - first)];
            let place = outputs[0].wrapping_add(first * size_of::<f32>());
            // SAFETY: the output is `len` written `float32`, of which these are a part.
            unsafe { backend.download(place, bytes_of(values)) }?;
            if self.share.is_idle {
                values.fill(0.0);
            }
            self.share.team.ranks.sum(values)?;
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
