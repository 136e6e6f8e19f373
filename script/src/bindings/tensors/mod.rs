//! Script functions and operators on tensors.

pub(crate) mod assertions;
pub(crate) mod basics;
pub(crate) mod gradients;
pub(crate) mod index;
pub(crate) mod math;
pub(crate) mod open_sizes;
pub(crate) mod operators;
