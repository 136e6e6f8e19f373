//! Data parallelism: training one model on several processes. Each takes a [`Shard`] of every
//! batch, and whatever is a sum over the batch is all-reduced, so every rank ends each step where a
//! single process would.
//!
//! Outside a plan that has [taken a shard](take_shard), these functions compute as for one process.

use alloc::{rc::Rc, vec, vec::Vec};
use core::ops::Range;

pub use crate::device::Shard;
use crate::{
    collect::TryVec,
    device::{BUCKET, Ranks, Team},
    dtype::DType,
    error::Result,
    op::{AllReduce, Distribution, Reduction, mix},
    shape::IntoSizes,
    tensor::{Engine, RandomStream, Tensor},
};

impl Engine {
    /// Has `fit` and `evaluate` split each batch among `ranks`, or with `None` work alone again.
    /// Gives the last ones.
    ///
    /// Every rank must make the same calls, on the same model, data and seed.
    pub fn set_ranks(&self, ranks: Option<Rc<dyn Ranks>>) -> Option<Rc<dyn Ranks>> {
        let team = ranks
            .filter(|ranks| ranks.count() > 1)
            .map(|ranks| Rc::new(Team::new(ranks)));
        self.0.team.replace(team).map(|team| team.ranks.clone())
    }

    /// Its ranks, if there are several.
    pub fn ranks(&self) -> Option<Rc<dyn Ranks>> {
        self.0.team.borrow().as_ref().map(|team| team.ranks.clone())
    }
}

/// Waits for the other ranks, and says whether `flag` is set on any. On at least one of them, it is
/// an error if they are not all at the same `place`, with the same `facts`.
pub fn barrier(engine: &Engine, place: &str, facts: &[u64], flag: bool) -> Result<bool> {
    let Some(ranks) = engine.ranks() else {
        return Ok(flag);
    };
    let hash = place
        .bytes()
        .map(u64::from)
        .chain(facts.iter().copied())
        .fold(0, mix);
    // Sums of bytes are exact, and unless all are equal some rank's is not their mean.
    let mut own = hash.to_le_bytes().map(f32::from);
    own[0] = flag.into();
    let mut sums = own;
    ranks.sum(&mut sums)?;
    ensure!(
        (1..own.len()).all(|at| sums[at] == own[at] * ranks.count() as f32),
        Device,
        "the ranks have parted ways: rank {} is at {place}, and another is elsewhere or has other \
         data",
        ranks.rank();
        "every rank must see the same files and take the same path through the script, which the \
         clock must not steer"
    );
    Ok(sums[0] > 0.0)
}

/// While a plan is recorded: makes it this rank's part of a batch of `whole` rows, and gives those.
pub fn take_shard(engine: &Engine, whole: usize) -> Range<usize> {
    let Some(team) = engine.0.team.borrow().clone() else {
        return 0..whole;
    };
    let shard = Shard::new(team, whole);
    let rows = shard.rows.clone();
    if let Some(recording) = &mut *engine.0.recording.borrow_mut() {
        recording.program.shard = Some(shard);
    }
    rows
}

/// The shard of the plan that is being recorded.
pub fn shard(engine: &Engine) -> Option<Shard> {
    engine.0.recording.borrow().as_ref()?.program.shard.clone()
}

/// From a sum over this rank's rows, the sum over the batch.
pub fn all_reduce(part: Tensor) -> Result<Tensor> {
    Ok(all_reduce_each(vec![part])?.swap_remove(0))
}

/// Each of `parts` summed over the ranks. Small ones travel together.
pub fn all_reduce_each(parts: Vec<Tensor>) -> Result<Vec<Tensor>> {
    if parts
        .first()
        .and_then(|part| shard(part.engine()))
        .is_none()
    {
        return Ok(parts);
    }
    let mut sums = Vec::with_capacity(parts.len());
    let mut left = &parts[..];
    while !left.is_empty() {
        let mut size = 0;
        let fits = |part: &&Tensor| {
            size += part.size();
            size <= BUCKET
        };
        let (bucket, rest) = left.split_at(left.iter().take_while(fits).count().max(1));
        left = rest;

        let flat = bucket
            .iter()
            .map(|part| part.astype(DType::F32)?.flatten())
            .try_vec()?;
        let joined = bucket[0]
            .engine()
            .apply(AllReduce, &Vec::from_iter(&flat))?;
        let mut start = 0;
        for part in bucket {
            let end = start + part.size() as isize;
            let sum = if bucket.len() == 1 {
                joined.clone()
            } else {
                joined.slice(0, start..end)?
            };
            sums.push(sum.reshape_to(part.shape())?.astype(part.dtype())?);
            start = end;
        }
    }
    Ok(sums)
}

/// From a mean over this rank's rows, or a number that all ranks have, what this rank adds to the
/// batch's.
pub fn scale_by_shard(value: Tensor) -> Result<Tensor> {
    match shard(value.engine()) {
        Some(shard) => value.mul(shard.rows.len() as f64 / shard.whole as f64),
        None => Ok(value),
    }
}

/// [`Tensor::moments`] of the whole batch, where the batch's axis is among `axes`.
pub fn moments(x: &Tensor, axes: &[isize], keepdims: bool) -> Result<(Tensor, Tensor)> {
    if shard(x.engine()).is_none() {
        return x.moments(axes, keepdims);
    }
    let mean_of = |x: &Tensor, keepdims| {
        all_reduce(scale_by_shard(x.reduce(
            Reduction::Mean,
            axes,
            keepdims,
        )?)?)
    };
    let mean = mean_of(x, true)?;
    let variance = mean_of(&x.sub(&mean)?.square()?, keepdims)?;
    Ok((mean.reshape_to(variance.shape())?, variance))
}

/// [`RandomStream::draw`] where the first axis runs over the samples, so that a rank gets its rows
/// of the numbers that a single process would draw.
pub fn draw_by_sample(
    stream: &RandomStream,
    shape: impl IntoSizes,
    distribution: Distribution,
) -> Result<Tensor> {
    let sizes = shape.into_sizes()?;
    let mut first = 0;
    if let Some(shard) = shard(stream.state.engine()) {
        let count = sizes.shape().size();
        // Past 2^32 numbers, a rank's are still its own but no longer those of a single process.
        let room = (u32::MAX as usize).saturating_sub(count);
        first = (count / shard.rows.len())
            .wrapping_mul(shard.rows.start)
            .checked_rem(room)
            .unwrap_or(0);
    }
    stream.draw_from(first, sizes, distribution)
}
