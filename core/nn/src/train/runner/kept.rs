//! The plans that a model keeps between calls of `predict` or `train_on_batch`. They hold no tensor
//! memory beside the model's own.

use alloc::vec::Vec;

use super::{CachedPlan, Runner};
use crate::{
    Result, Variable,
    ext::VariableExt,
    nn::{Model, PlanSettings},
    train::data::Feed,
};

const MAX_KEPT_PLANS: usize = 8;

pub(crate) struct KeptPlans {
    /// The most recently used comes last.
    plans: Vec<CachedPlan>,
    /// The position in the data that they all read.
    cursor: Variable,
    settings: PlanSettings,
}

impl KeptPlans {
    /// The plans, if they still hold for `model` and can read from `feed`.
    pub(super) fn lend_to(self, model: &Model, feed: &mut Feed) -> Vec<CachedPlan> {
        let engine = model.engine();
        if !feed.has_plain_rows()
            || engine.ranks().is_some()
            || !self.settings.are_unchanged(engine)
        {
            return Vec::new();
        }
        feed.cursor = Some(self.cursor);
        self.plans
    }
}

impl Runner<'_> {
    /// Its plans, if a later call could use them.
    pub fn into_kept(mut self) -> Result<Option<KeptPlans>> {
        let engine = self.model.engine();
        let can_be_kept = self.feed.has_plain_rows() && engine.ranks().is_none();
        let Some(cursor) = self.feed.cursor.take().filter(|_| can_be_kept) else {
            return Ok(None);
        };
        cursor.release()?;
        let mut plans = self.spare;
        plans.append(&mut self.plans);
        plans.drain(..plans.len().saturating_sub(MAX_KEPT_PLANS));
        let settings = PlanSettings::of(
            engine,
            &self.model.flatten(),
            self.model.weights().into_iter(),
        );
        Ok(Some(KeptPlans {
            plans,
            cursor,
            settings,
        }))
    }
}
