//! Running one function over batches, with a recorded plan for each shape of batch.
//!
//! ```text
//! Feed --batch--> Runner --runs a Plan in--> Arena
//!                    |                         ^
//!                    +----> MemoryBudget ------+  sizes it, or reports that it cannot fit
//! ```

mod arena;
mod budget;
pub(crate) mod checks;
mod tracker;

use alloc::{boxed::Box, vec::Vec};

pub(crate) use arena::Arena;
pub(crate) use budget::MemoryBudget;
pub use budget::Footprint;
pub(crate) use tracker::Tracker;

use super::{compile::Precision, data::{Batch, Feed, Purpose}};
use crate::{Error, ErrorKind, Plan, Result, Spec, Tensor, nn::Model, plan::Thrift};

/// A generator may bring new shapes for ever, so only this many of the latest plans are kept.
const MAX_CACHED_PLANS: usize = 16;

type BatchFn<'a> = dyn Fn(Batch) -> Result<Vec<Tensor>> + 'a;

pub(crate) struct Runner<'a> {
    model: &'a Model,
    pub feed: Feed,
    function: Box<BatchFn<'a>>,
    /// The most recently used comes last.
    plans: Vec<CachedPlan>,
}

/// A plan, with the kind of batch that it is for.
struct CachedPlan {
    size: usize,
    counts: [usize; 3],
    specs: Vec<Spec>,
    plan: Plan,
}

impl<'a> Runner<'a> {
    /// Plans `function` for the batches that are known to come, which finds shape errors early.
    pub fn new(
        model: &'a Model,
        feed: Feed,
        function: impl Fn(Batch) -> Result<Vec<Tensor>> + 'a,
    ) -> Result<Self> {
        let mut runner = Self { model, feed, function: Box::new(function), plans: Vec::new() };
        runner.feed.known_sizes().try_for_each(|size| runner.plan(size).map(drop))?;
        Ok(runner)
    }

    /// Makes the plan for `size` samples of the feed's current inputs the last one. Says whether it is new.
    fn plan(&mut self, size: usize) -> Result<bool> {
        let feed = &self.feed;
        let fits = |cached: &CachedPlan| {
            (cached.size, cached.counts) == (size, feed.counts)
                && feed.specs(size).eq(cached.specs.iter().copied())
        };
        if let Some(index) = self.plans.iter().rposition(fits) {
            self.plans[index..].rotate_left(1);
            return Ok(false);
        }
        self.model.prepare(&feed.model_inputs()?)?;
        // Told again for all the samples, a shape error has the shapes that the user knows.
        let retold = |error: Error| {
            feed.samples()
                .filter(|_| error.kind() == ErrorKind::Shape)
                .and_then(|all| self.record_rows(all, None, false).err())
                .unwrap_or(error)
        };
        let plan = self.record(size, None).map_err(retold)?;
        if self.plans.len() == MAX_CACHED_PLANS {
            self.plans.remove(0);
        }
        self.plans.push(CachedPlan { size, counts: feed.counts, specs: feed.specs(size).collect(), plan });
        Ok(true)
    }

    fn record(&self, size: usize, most_bytes: Option<usize>) -> Result<Plan> {
        // Every rank needs every prediction.
        self.record_rows(size, most_bytes, self.feed.purpose != Purpose::Predicting)
    }

    fn record_rows(&self, size: usize, most_bytes: Option<usize>, is_sharded: bool) -> Result<Plan> {
        let thrift = Thrift { is_mixed: self.model.precision() == Precision::MixedBfloat16, most_bytes };
        let specs: Vec<_> = self.feed.specs(size).collect();
        Plan::record_with(self.model.engine(), &specs, thrift, |inputs| {
            let rows = if is_sharded { self.model.engine().take_share(size) } else { 0..size };
            (self.function)(self.feed.gather(inputs, size, rows)?)
        })
    }

    /// If it has no plan yet, as a generator's pass has not, plans the first batch.
    pub fn plan_first_batch(&mut self) -> Result<()> {
        if self.plans.is_empty() {
            let size = self.feed.advance()?;
            self.plan(size)?;
        }
        Ok(())
    }

    /// Has the plans that need more than `max_bytes` bytes recompute, where that is enough.
    pub fn shrink_to(&mut self, max_bytes: usize) -> Result<()> {
        if self.feed.known_sizes().next().is_none() {
            // The generator has moved on from all but the last.
            self.plans.drain(..self.plans.len().saturating_sub(1));
        }
        for index in 0..self.plans.len() {
            if self.plans[index].plan.workspace_bytes() > max_bytes {
                let plan = self.record(self.plans[index].size, Some(max_bytes))?;
                if plan.workspace_bytes() <= max_bytes {
                    self.plans[index].plan = plan;
                }
            }
        }
        Ok(())
    }

    /// Whether batches of at most `size` samples would run in `room` bytes.
    pub fn would_fit(&self, size: usize, room: usize) -> bool {
        let size = size.min(self.batch_size());
        let last = self.feed.count().and_then(|count| count.checked_rem(size));
        let mut sizes = [size].into_iter().chain(last).filter(|&size| size > 0);
        sizes.all(|size| self.record(size, Some(room)).is_ok_and(|plan| plan.workspace_bytes() <= room))
    }

    /// Waits for any other ranks, which must be at the same `place` with the same data and `facts`.
    pub fn barrier(&self, place: &str, facts: [usize; 3]) -> Result<()> {
        let (engine, feed) = (self.model.engine(), &self.feed);
        if engine.ranks().is_none() {
            return Ok(());
        }
        let shapes = feed.specs(feed.batch_size).map(|spec| spec.shape.size());
        let sizes = facts.into_iter().chain([feed.batch_size, feed.steps]).chain(shapes);
        let sizes = sizes.chain(self.model.weights().into_iter().map(|weight| weight.shape().size()));
        let facts: Vec<u64> = sizes.map(|size| size as u64).chain([engine.seed()]).collect();
        engine.meet_ranks(place, &facts, false).map(drop)
    }

    /// The most samples that any of its plans takes.
    pub fn batch_size(&self) -> usize {
        self.plans.iter().map(|cached| cached.size).max().unwrap_or(0)
    }

    pub fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.plans.iter().map(|cached| &cached.plan)
    }

    pub fn workspace_bytes(&self) -> usize {
        self.plans().map(Plan::workspace_bytes).max().unwrap_or(0)
    }

    /// The outputs of the first kind of batch that was planned.
    pub fn output_specs(&self) -> Vec<Spec> {
        self.plans.first().into_iter().flat_map(|cached| cached.plan.output_specs()).collect()
    }

}

