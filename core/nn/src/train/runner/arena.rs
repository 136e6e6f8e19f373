//! The workspace that a runner's plans share, and running batches in it.

use alloc::{string::String, vec};

use super::{MemoryBudget, Runner, checks};
use crate::{Engine, Outputs, Result, Workspace};

/// The workspace of one `fit`, `evaluate` or `predict`. It grows only when a generator brings a
/// larger batch.
pub(crate) struct Arena {
    engine: Engine,
    workspace: Option<Workspace>,
    /// A warning that activations are recomputed, which `fit` takes and sends to its callbacks.
    pub notice: Option<String>,
}

impl Arena {
    /// Fails before allocating anything if the budget cannot be met.
    pub fn new(budget: MemoryBudget) -> Result<Self> {
        let mut arena = Self {
            engine: budget.model.engine().clone(),
            workspace: None,
            notice: None,
        };
        arena.make_room(budget)?;
        Ok(arena)
    }

    fn make_room(&mut self, mut budget: MemoryBudget) -> Result<()> {
        if let Some(notice) = budget.make_room()? {
            self.notice = Some(notice);
        }
        self.at_least(budget.arena_bytes())?;
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.workspace.as_ref().map_or(0, Workspace::bytes)
    }

    fn at_least(&mut self, bytes: usize) -> Result<&mut Workspace> {
        // A workspace that is too small is freed first, so that the two never exist together.
        let kept = self
            .workspace
            .take()
            .filter(|workspace| workspace.bytes() >= bytes);
        let workspace = match kept {
            Some(workspace) => workspace,
            None => Workspace::new(&self.engine, bytes)?,
        };
        Ok(self.workspace.insert(workspace))
    }
}

impl Runner<'_> {
    /// An arena for this runner alone, which leaves room for `reserved` more bytes.
    pub fn arena(&mut self, reserved: usize) -> Result<Arena> {
        Arena::new(MemoryBudget {
            model: self.model,
            runners: vec![self],
            reserved,
            arena: 0,
        })
    }

    /// Fetches the next batch, and makes sure that it has a plan and enough memory. Returns its
    /// size.
    pub fn advance(&mut self, arena: &mut Arena) -> Result<usize> {
        let size = self.feed.advance()?;
        // The arena was sized for the longest rows, and the plans for shorter ones keep within it.
        let room = self.feed.length().map(|_| arena.bytes());
        let is_new = self.plan(size, room)?;
        let has_room = room.is_some_and(|room| self.workspace_bytes() <= room);
        if let Some((batch, name)) = self.feed.incoming_batch() {
            checks::batch(self.model, &batch).map_err(|error| error.within(name))?;
        }
        if is_new && !has_room {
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
        let plan = &mut self
            .plans
            .last_mut()
            .expect("one was just made the last")
            .plan;
        let workspace = arena.at_least(plan.workspace_bytes())?;
        Ok((size, plan.run(workspace, &self.feed.inputs)?))
    }
}
