//! Running one function over batches: a plan for each shape of batch, all in one workspace.

use alloc::{boxed::Box, string::String, vec, vec::Vec};

use super::{
    Batch, Precision, checks,
    feed::{Feed, Purpose},
    footprint::Call,
};
use crate::{
    Engine, Error, ErrorKind, Outputs, Plan, Result, Spec, Tensor, Workspace, nn::Model, plan::Thrift,
};

/// A generator may bring new shapes for ever, so only this many of the latest plans are kept.
const MOST_PLANS: usize = 16;

type Step<'a> = dyn Fn(Batch) -> Result<Vec<Tensor>> + 'a;

pub(super) struct Pass<'a> {
    model: &'a Model,
    pub feed: Feed,
    step: Box<Step<'a>>,
    /// The most recently used comes last.
    plans: Vec<Planned>,
}

/// A plan, with the kind of batch that it is for.
struct Planned {
    size: usize,
    counts: [usize; 3],
    specs: Vec<Spec>,
    plan: Plan,
}

impl<'a> Pass<'a> {
    /// Plans `step` for the batches that are known to come, which finds shape errors early.
    pub fn new(
        model: &'a Model,
        feed: Feed,
        step: impl Fn(Batch) -> Result<Vec<Tensor>> + 'a,
    ) -> Result<Self> {
        let mut pass = Self { model, feed, step: Box::new(step), plans: Vec::new() };
        pass.feed.known_sizes().try_for_each(|size| pass.plan(size).map(drop))?;
        Ok(pass)
    }

    /// Makes the plan for `size` samples of the feed's current inputs the last one. Says whether it is new.
    fn plan(&mut self, size: usize) -> Result<bool> {
        let feed = &self.feed;
        let fits = |known: &Planned| {
            (known.size, known.counts) == (size, feed.counts)
                && feed.specs(size).eq(known.specs.iter().copied())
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
        if self.plans.len() == MOST_PLANS {
            self.plans.remove(0);
        }
        self.plans.push(Planned { size, counts: feed.counts, specs: feed.specs(size).collect(), plan });
        Ok(true)
    }

    fn record(&self, size: usize, most_bytes: Option<usize>) -> Result<Plan> {
        // Every rank needs every prediction.
        self.record_rows(size, most_bytes, self.feed.purpose != Purpose::Predicting)
    }

    fn record_rows(&self, size: usize, most_bytes: Option<usize>, is_shared: bool) -> Result<Plan> {
        let thrift = Thrift { is_mixed: self.model.precision() == Precision::MixedBfloat16, most_bytes };
        let specs: Vec<_> = self.feed.specs(size).collect();
        Plan::record_with(self.model.engine(), &specs, thrift, |inputs| {
            let rows = if is_shared { self.model.engine().take_share(size) } else { 0..size };
            (self.step)(self.feed.gather(inputs, size, rows)?)
        })
    }

    /// If it has no plan yet, as a generator's pass has not, plans the first batch.
    pub fn sample(&mut self) -> Result<()> {
        if self.plans.is_empty() {
            let size = self.feed.advance()?;
            self.plan(size)?;
        }
        Ok(())
    }

    /// Has the plans that need more than `most` bytes recompute, where that is enough.
    pub fn shrink_to(&mut self, most: usize) -> Result<()> {
        if self.feed.known_sizes().next().is_none() {
            // The generator has moved on from all but the last.
            self.plans.drain(..self.plans.len().saturating_sub(1));
        }
        for index in 0..self.plans.len() {
            if self.plans[index].plan.workspace_bytes() > most {
                let plan = self.record(self.plans[index].size, Some(most))?;
                if plan.workspace_bytes() <= most {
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
    pub fn meet(&self, place: &str, facts: [usize; 3]) -> Result<()> {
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
        self.plans.iter().map(|known| known.size).max().unwrap_or(0)
    }

    pub fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.plans.iter().map(|known| &known.plan)
    }

    pub fn workspace_bytes(&self) -> usize {
        self.plans().map(Plan::workspace_bytes).max().unwrap_or(0)
    }

    /// The arena for a call that has only this pass, and will allocate `reserved` bytes more.
    pub fn arena(&mut self, reserved: usize) -> Result<Arena> {
        Arena::new(Call { model: self.model, passes: vec![self], reserved, arena: 0 })
    }

    /// The outputs of the first kind of batch that was planned.
    pub fn output_specs(&self) -> Vec<Spec> {
        self.plans.first().into_iter().flat_map(|known| known.plan.output_specs()).collect()
    }

    /// Brings the next batch, with its plan and the memory for that, and returns its number of samples.
    pub fn advance(&mut self, arena: &mut Arena) -> Result<usize> {
        let size = self.feed.advance()?;
        let is_new = self.plan(size)?;
        if let Some((batch, name)) = self.feed.arrival() {
            checks::batch(self.model, &batch).map_err(|error| error.within(name))?;
        }
        if is_new {
            arena.make_room(Call {
                model: self.model,
                passes: vec![self],
                reserved: 0,
                arena: arena.bytes(),
            })?;
        }
        Ok(size)
    }

    /// Runs the next batch, and returns its number of samples and its outputs.
    pub fn run<'b>(&'b mut self, arena: &'b mut Arena) -> Result<(usize, Outputs<'b>)> {
        let size = self.advance(arena)?;
        let plan = &mut self.plans.last_mut().expect("one was just made the last").plan;
        Ok((size, plan.run(arena.at_least(plan.workspace_bytes())?, &self.feed.inputs)?))
    }
}

/// The workspace of one call. It grows only when a generator brings a larger batch.
pub(super) struct Arena {
    engine: Engine,
    workspace: Option<Workspace>,
    /// Says that the call recomputes, until someone passes it on.
    pub notice: Option<String>,
}

impl Arena {
    /// Fails if the call cannot fit, before it has allocated anything.
    pub fn new(call: Call) -> Result<Self> {
        let mut arena = Self { engine: call.model.engine().clone(), workspace: None, notice: None };
        arena.make_room(call).map(|()| arena)
    }

    fn make_room(&mut self, mut call: Call) -> Result<()> {
        self.notice = call.make_room()?.or(self.notice.take());
        self.at_least(call.arena_bytes()).map(drop)
    }

    fn bytes(&self) -> usize {
        self.workspace.as_ref().map_or(0, Workspace::bytes)
    }

    fn at_least(&mut self, bytes: usize) -> Result<&mut Workspace> {
        // The old one goes first, so that the two never count together.
        let kept = self.workspace.take().filter(|workspace| workspace.bytes() >= bytes);
        Ok(self.workspace.insert(kept.map_or_else(|| Workspace::new(&self.engine, bytes), Ok)?))
    }
}
