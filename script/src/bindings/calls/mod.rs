//! How a call gets from a script to Rust: declaring functions, checking their arguments and
//! converting values.

pub(crate) mod call;
pub(crate) mod classes;
pub(crate) mod convert;
pub(crate) mod hints;
pub(crate) mod natives;
pub(crate) mod registry;
pub(crate) mod strings;
pub(crate) mod types;
pub(crate) mod usage;
