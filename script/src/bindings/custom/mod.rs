//! The script's own layers, planned steps, loops and gradient rules. Each is a closure that the
//! engine records.

pub(super) mod control;
mod jit;
mod layers;
mod recorded;
mod tree;

pub(crate) use self::jit::Jit;
pub(crate) use self::layers::LayerFrame;
pub(crate) use self::recorded::RecordedClosure;
use super::calls::registry::Function;

pub(super) fn layer_functions() -> Vec<Function> {
    layers::functions()
        .into_iter()
        .chain(control::functions())
        .collect()
}

pub(super) use self::jit::functions as step_functions;
