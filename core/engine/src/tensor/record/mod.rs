//! The ways in which operations are kept for later.
//!
//! A [`program::Program`] is the one form in which they are replayed, planned, stored and exported.
//! A [`recording`] writes one directly. A [`symbol`] points at its operands, so that a model can
//! grow in any direction until a program is cut out of it.

pub mod program;
pub mod provenance;
pub mod recording;
pub mod symbol;
pub mod tape;
