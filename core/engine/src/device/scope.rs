//! What the operations being asked for belong to: which layer, and which part of a training step.

use alloc::rc::Rc;

use crate::{Engine, engine::with_slot};

/// A part of a training step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Phase {
    /// Anything that is not one of the others.
    #[default]
    Forward,
    /// Working out gradients.
    Backward,
    /// Applying them.
    Update,
    /// The forward pass again, to save memory.
    Recompute,
}

/// Where an operation was asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scope {
    /// The innermost layer or model. A loss has none.
    pub layer: Option<Rc<str>>,
    /// The part of the step.
    pub phase: Phase,
}

impl Engine {
    pub(crate) fn scope(&self) -> Scope {
        self.0.scope.borrow().clone().unwrap_or_default()
    }

    pub(crate) fn within<R>(&self, scope: Scope, body: impl FnOnce() -> R) -> R {
        with_slot(&self.0.scope, Some(scope), body).0
    }
}
