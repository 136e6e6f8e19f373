//! Running one function over batches: a plan for each shape of batch, all in one workspace.

use alloc::{boxed::Box, vec::Vec};

use super::{Batch, checks, feed::Feed};
use crate::{Engine, Error, ErrorKind, Outputs, Plan, Result, Spec, Tensor, Workspace, nn::Model};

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
        pass.feed.known_sizes().try_for_each(|size| pass.plan(size))?;
        Ok(pass)
    }

    /// Makes the plan for `size` samples of the feed's current inputs the last one.
    pub fn plan(&mut self, size: usize) -> Result<()> {
        let feed = &self.feed;
        let fits = |known: &Planned| {
            (known.size, known.counts) == (size, feed.counts) && feed.specs().eq(known.specs.iter().copied())
        };
        if let Some(index) = self.plans.iter().rposition(fits) {
            self.plans[index..].rotate_left(1);
            return Ok(());
        }
        self.model.prepare(&feed.model_inputs()?)?;
        let specs: Vec<_> = feed.specs().collect();
        let record = |size| {
            Plan::record(self.model.engine(), &specs, |inputs| (self.step)(feed.gather(inputs, size)?))
        };
        // Told again for all the samples, a shape error has the shapes that the user knows.
        let retold = |error: Error| {
            feed.samples()
                .filter(|_| error.kind() == ErrorKind::Shape)
                .and_then(|all| record(all).err())
                .unwrap_or(error)
        };
        let plan = record(size).map_err(retold)?;
        if self.plans.len() == MOST_PLANS {
            self.plans.remove(0);
        }
        self.plans.push(Planned { size, counts: feed.counts, specs, plan });
        Ok(())
    }

    pub fn workspace_bytes(&self) -> usize {
        self.plans.iter().map(|known| known.plan.workspace_bytes()).max().unwrap_or(0)
    }

    /// The outputs of the first kind of batch that was planned.
    pub fn output_specs(&self) -> Vec<Spec> {
        self.plans.first().into_iter().flat_map(|known| known.plan.output_specs()).collect()
    }

    /// Runs the next batch, and returns its number of samples and its outputs.
    pub fn run<'b>(&'b mut self, arena: &'b mut Arena) -> Result<(usize, Outputs<'b>)> {
        let size = self.feed.advance()?;
        self.plan(size)?;
        if let Some((batch, name)) = self.feed.arrival() {
            checks::batch(self.model, &batch).map_err(|error| error.within(name))?;
        }
        let plan = &mut self.plans.last_mut().expect("one was just made the last").plan;
        Ok((size, plan.run(arena.at_least(plan.workspace_bytes())?, &self.feed.inputs)?))
    }
}

/// The workspace of one call. It grows only when a generator brings a larger batch.
pub(super) struct Arena {
    engine: Engine,
    workspace: Option<Workspace>,
}

impl Arena {
    pub fn new(engine: &Engine, bytes: usize) -> Result<Self> {
        Ok(Self { engine: engine.clone(), workspace: Some(Workspace::new(engine, bytes)?) })
    }

    fn at_least(&mut self, bytes: usize) -> Result<&mut Workspace> {
        // The old one goes first, so that the two never count together.
        let kept = self.workspace.take().filter(|workspace| workspace.bytes() >= bytes);
        Ok(self.workspace.insert(kept.map_or_else(|| Workspace::new(&self.engine, bytes), Ok)?))
    }
}
