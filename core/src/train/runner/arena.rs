//! The workspace that a runner's plans share, and running batches in it.

use alloc::{string::String, vec};

use super::{MemoryBudget, Runner, checks};
use crate::{Engine, Outputs, Result, Workspace};

/// The workspace of one call. It grows only when a generator brings a larger batch.
pub(crate) struct Arena {
    engine: Engine,
    workspace: Option<Workspace>,
    /// Says that the call recomputes, until someone passes it on.
    pub notice: Option<String>,
}

impl Arena {
    /// Fails if the call cannot fit, before it has allocated anything.
    pub fn new(budget: MemoryBudget) -> Result<Self> {
        let mut arena = Self { engine: budget.model.engine().clone(), workspace: None, notice: None };
        arena.make_room(budget).map(|()| arena)
    }

    fn make_room(&mut self, mut budget: MemoryBudget) -> Result<()> {
        self.notice = budget.make_room()?.or(self.notice.take());
        self.at_least(budget.arena_bytes()).map(drop)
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

impl Runner<'_> {
    /// The arena for a call that has only this pass, and will allocate `reserved` bytes more.
    pub fn arena(&mut self, reserved: usize) -> Result<Arena> {
        Arena::new(MemoryBudget { model: self.model, runners: vec![self], reserved, arena: 0 })
    }

    /// Brings the next batch, with its plan and the memory for that, and returns its number of samples.
    pub fn advance(&mut self, arena: &mut Arena) -> Result<usize> {
        let size = self.feed.advance()?;
        let is_new = self.plan(size)?;
        if let Some((batch, name)) = self.feed.incoming_batch() {
            checks::batch(self.model, &batch).map_err(|error| error.within(name))?;
        }
        if is_new {
            arena.make_room(MemoryBudget {
                model: self.model,
                runners: vec![self],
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
