//! Running one function over batches: a plan for each shape of batch, all in one workspace.

use alloc::{boxed::Box, vec::Vec};

use super::data::{BatchKey, Feed};
use crate::{Engine, Outputs, Plan, Result, Spec, Tensor, Workspace, nn::Model};

/// A generator may bring new shapes for ever, so only this many of the latest plans are kept.
const MOST_PLANS: usize = 16;

type Step<'a> = dyn Fn(&Tensor, &Tensor) -> Result<Vec<Tensor>> + 'a;

pub(super) struct Pass<'a> {
    model: &'a Model,
    pub feed: Feed,
    step: Box<Step<'a>>,
    /// The most recently used comes last.
    plans: Vec<(BatchKey, Plan)>,
}

impl<'a> Pass<'a> {
    /// Plans `step(x, y)` for the batches that are known to come, which finds shape errors early.
    pub fn new(
        model: &'a Model,
        feed: Feed,
        step: impl Fn(&Tensor, &Tensor) -> Result<Vec<Tensor>> + 'a,
    ) -> Result<Self> {
        let mut pass = Self { model, feed, step: Box::new(step), plans: Vec::new() };
        pass.feed.known_keys().try_for_each(|key| pass.plan(key).map(drop))?;
        Ok(pass)
    }

    fn plan(&mut self, key: BatchKey) -> Result<&mut Plan> {
        if let Some(index) = self.plans.iter().rposition(|(known, _)| *known == key) {
            self.plans[index..].rotate_left(1);
        } else {
            self.model.prepare(key.inputs[0].shape)?;
            let record = |rows| {
                Plan::record(self.model.engine(), &key.inputs, |inputs| {
                    let (x, y) = self.feed.gather(inputs, rows)?;
                    (self.step)(&x, &y)
                })
            };
            // Told again for all the rows, an error has the shapes that the user knows.
            let plan =
                record(key.rows).map_err(|error| record(key.inputs[0].shape[0]).err().unwrap_or(error))?;
            if self.plans.len() == MOST_PLANS {
                self.plans.remove(0);
            }
            self.plans.push((key, plan));
        }
        let last = self.plans.len() - 1;
        Ok(&mut self.plans[last].1)
    }

    pub fn workspace_bytes(&self) -> usize {
        self.plans.iter().map(|(_, plan)| plan.workspace_bytes()).max().unwrap_or(0)
    }

    /// The first output of a batch, if one has been planned.
    pub fn output_spec(&self) -> Option<Spec> {
        self.plans.first()?.1.output_specs().next()
    }

    /// Runs the next batch, and returns its number of samples and its outputs.
    pub fn run<'b>(&'b mut self, arena: &'b mut Arena) -> Result<(usize, Outputs<'b>)> {
        let (inputs, key) = self.feed.next()?;
        let plan = self.plan(key)?;
        let workspace = arena.at_least(plan.workspace_bytes())?;
        Ok((key.rows, plan.run(workspace, &inputs.each_ref())?))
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
