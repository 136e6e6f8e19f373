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
mod kept;
mod tracker;
mod trainer;

use alloc::{boxed::Box, vec::Vec};

pub(crate) use arena::Arena;
pub use budget::Footprint;
pub(crate) use budget::{MemoryBudget, missing_bytes, recompute_notice};
pub(crate) use kept::KeptPlans;
pub(crate) use tracker::Tracker;
pub(crate) use trainer::{Trainer, apply_class_weights};

use super::{
    compile::Precision,
    data::{Batch, Counts, Feed, Purpose},
};
use crate::{
    Error, ErrorKind, Plan, Result, Spec, Tensor,
    budget::{PlanOptions, plan_with},
    ext::EngineExt,
    nn::Model,
    parallel,
};

/// A generator may bring new shapes for ever, so only this many of the latest plans are kept.
const MAX_CACHED_PLANS: usize = 16;

type BatchFn<'a> = dyn Fn(Batch) -> Result<Vec<Tensor>> + 'a;

/// Whether a plan computes a whole batch, or under data parallelism only this rank's shard of it.
#[derive(Clone, Copy)]
enum Coverage {
    WholeBatch,
    Shard,
    /// The function is given the whole batch, and splits its own work.
    Partitioned,
}

/// Runs a function on each batch of a [`Feed`], by replaying a plan of it.
pub(crate) struct Runner<'a> {
    model: &'a Model,
    pub feed: Feed,
    function: Box<BatchFn<'a>>,
    /// The most recently used comes last.
    plans: Vec<CachedPlan>,
    /// Those of earlier calls that this one has not needed yet.
    spare: Vec<CachedPlan>,
}

/// A plan, with the kind of batch that it is for.
struct CachedPlan {
    size: usize,
    /// The steps that its rows are cut to, if their padding is left out.
    length: Option<usize>,
    counts: Counts,
    specs: Vec<Spec>,
    plan: Plan,
}

impl<'a> Runner<'a> {
    /// Plans `function` for the batches that are known to come, which finds shape errors early.
    pub fn new(
        model: &'a Model,
        mut feed: Feed,
        kept: Option<KeptPlans>,
        function: impl Fn(Batch) -> Result<Vec<Tensor>> + 'a,
    ) -> Result<Self> {
        let spare = kept.map_or(Vec::new(), |kept| kept.lend_to(model, &mut feed));
        let mut runner = Self {
            model,
            feed,
            function: Box::new(function),
            plans: Vec::new(),
            spare,
        };
        for size in runner.feed.known_sizes() {
            runner.plan(size, None)?;
        }
        Ok(runner)
    }

    /// Finds or records the plan for `size` samples of the feed's current inputs, and moves it to
    /// the end of `plans`. Returns whether it is new. A new one recomputes activations if it would
    /// take more than `most_bytes`.
    fn plan(&mut self, size: usize, most_bytes: Option<usize>) -> Result<bool> {
        let feed = &self.feed;
        let length = feed.length();
        let fits = |cached: &CachedPlan| {
            cached.size == size
                && cached.length == length
                && cached.counts == feed.counts
                && feed.specs(size).eq(cached.specs.iter().copied())
        };
        if let Some(index) = self.plans.iter().rposition(fits) {
            self.plans[index..].rotate_left(1);
            return Ok(false);
        }
        if let Some(index) = self.spare.iter().position(fits) {
            self.plans.push(self.spare.remove(index));
            return Ok(true);
        }
        self.model.prepare(&feed.model_inputs(size)?)?;
        let plan = self
            .record(size, length, most_bytes)
            .map_err(|error| self.with_full_shapes(error))?;
        if self.plans.len() == MAX_CACHED_PLANS {
            self.plans.remove(0);
        }
        self.plans.push(CachedPlan {
            size,
            length,
            counts: feed.counts,
            specs: feed.specs(size).collect(),
            plan,
        });
        Ok(true)
    }

    /// Reproduces a shape error with all the samples as one batch, so that its message has the
    /// shapes of the tensors that the user passed.
    fn with_full_shapes(&self, error: Error) -> Error {
        let takes_any_batch = !self.model.is_step() && self.model.batch_size().is_none();
        if error.kind() == ErrorKind::Shape
            && takes_any_batch
            && let Some(samples) = self.feed.samples()
            && let Err(reproduced) = self.record_rows(samples, None, None, Coverage::WholeBatch)
        {
            return reproduced;
        }
        error
    }

    fn record(
        &self,
        size: usize,
        length: Option<usize>,
        most_bytes: Option<usize>,
    ) -> Result<Plan> {
        let coverage = match self.feed.purpose {
            _ if self.model.is_step() => Coverage::Partitioned,
            // Every rank needs every prediction.
            Purpose::Predicting => Coverage::WholeBatch,
            Purpose::Training { .. } | Purpose::Evaluating => Coverage::Shard,
        };
        self.record_rows(size, length, most_bytes, coverage)
    }

    fn record_rows(
        &self,
        size: usize,
        length: Option<usize>,
        most_bytes: Option<usize>,
        coverage: Coverage,
    ) -> Result<Plan> {
        let options = PlanOptions {
            mixed_precision: self.model.precision() == Precision::MixedBfloat16,
            most_bytes,
        };
        let specs: Vec<_> = self.feed.specs(size).collect();
        plan_with(self.model.engine(), &specs, options, |inputs| {
            let take_shard = |size| match coverage {
                Coverage::WholeBatch => 0..size,
                Coverage::Shard => parallel::take_shard(self.model.engine(), size),
                Coverage::Partitioned => {
                    parallel::take_shard(self.model.engine(), size);
                    0..size
                }
            };
            (self.function)(self.feed.gather(inputs, size, length, &take_shard)?)
        })
    }

    /// Fetches and plans the first batch if there is no plan yet, as is the case for a generator.
    pub fn plan_first_batch(&mut self) -> Result<()> {
        if self.plans.is_empty() {
            let size = self.feed.peek()?;
            self.plan(size, None)?;
        }
        Ok(())
    }

    /// Records each plan that needs more than `max_bytes` again with recomputation, and keeps the
    /// new plan if it fits.
    pub fn shrink_to(&mut self, max_bytes: usize) -> Result<()> {
        if self.feed.known_sizes().next().is_none() {
            // Only the generator's current batch is still there to record from, so the plans for
            // earlier batches are dropped.
            self.plans.drain(..self.plans.len().saturating_sub(1));
        }
        for index in 0..self.plans.len() {
            if self.plans[index].plan.workspace_bytes() > max_bytes {
                let CachedPlan { size, length, .. } = self.plans[index];
                let plan = self.record(size, length, Some(max_bytes))?;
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
        sizes.all(|size| {
            self.record(size, self.feed.longest(), Some(room))
                .is_ok_and(|plan| plan.workspace_bytes() <= room)
        })
    }

    /// Under data parallelism, waits for the other ranks. It is an error if they are not at the
    /// same `place` with the same `facts`, sizes of data and weights, and seed.
    pub fn barrier(&self, place: &str, facts: [usize; 3]) -> Result<()> {
        let engine = self.model.engine();
        let feed = &self.feed;
        if engine.ranks().is_none() {
            return Ok(());
        }
        let shapes = feed.specs(feed.batch_size).map(|spec| spec.shape.size());
        let sizes = facts
            .into_iter()
            .chain([feed.batch_size, feed.steps])
            .chain(shapes);
        let sizes = sizes.chain(
            self.model
                .weights()
                .into_iter()
                .map(|weight| weight.shape().size()),
        );
        let facts: Vec<u64> = sizes
            .map(|size| size as u64)
            .chain([engine.seed()])
            .collect();
        parallel::barrier(engine, place, &facts, false).map(drop)
    }

    /// The most samples that any of its plans takes.
    pub fn batch_size(&self) -> usize {
        self.plans
            .iter()
            .map(|cached| cached.size)
            .max()
            .unwrap_or(0)
    }

    pub fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.plans.iter().map(|cached| &cached.plan)
    }

    pub fn workspace_bytes(&self) -> usize {
        self.plans().map(Plan::workspace_bytes).max().unwrap_or(0)
    }

    /// The outputs of the first kind of batch that was planned.
    pub fn output_specs(&self) -> Vec<Spec> {
        self.plans
            .first()
            .into_iter()
            .flat_map(|cached| cached.plan.output_specs())
            .collect()
    }
}
