//! Further methods and helpers, for a library of layers or a binding to another language.

pub use crate::{
    device::{Bytes, Phase, Scope},
    tensor::{EngineExt, TensorExt, VariableExt, set_rows, with_slot},
};
