//! The methods that make tensors and compute with them. Each asks for one or a few operations.

mod arrange;
mod assign;
mod compute;
mod create;
mod display;
mod network;
mod pick;
mod reduce;

pub use assign::{binary_assign, set_rows};
pub use compute::{Operand, binary, unary};
pub use create::HostNumber;
