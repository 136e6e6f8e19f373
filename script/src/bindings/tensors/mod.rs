//! Script functions and operators on tensors.

pub(crate) mod arranging;
pub(crate) mod assertions;
pub(crate) mod basics;
pub(crate) mod elementwise;
pub(crate) mod gradients;
pub(crate) mod images;
pub(crate) mod index;
pub(crate) mod indexing;
pub(crate) mod linear_algebra;
pub(crate) mod math;
pub(crate) mod open_sizes;
pub(crate) mod operators;
