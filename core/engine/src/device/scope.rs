//! What the operations being asked for belong to: which named block, and which part of a training
//! step.

use alloc::rc::Rc;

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
    /// The innermost named block. Mixed precision applies only inside one.
    pub name: Option<Rc<str>>,
    /// The part of the step.
    pub phase: Phase,
}
