//! Operations that hold a program of their own: a loop over time, and a gradient of the user's.
//!
//! These take tensors that have values or are being recorded. A library of layers adds the forms
//! for a model's symbols.

mod custom_gradient;
mod scan;
#[cfg(test)]
mod tests;

use alloc::vec::Vec;

pub use custom_gradient::{GradientRule, check_gradients, custom_gradient, with_gradient};
pub use scan::{Cell, ScanOptions, Scanned, scan};

use crate::{
    collect::TryVec,
    error::Result,
    program::Program,
    shape::TensorType,
    tensor::{
        Engine, EngineExt, Tensor, Variable,
        record::recording::{Purpose, record_for},
    },
};

/// A recorded function with all that it used from around it turned into inputs and outputs.
struct Body {
    /// It takes its own inputs and then `captured`, and gives its own outputs and then the new
    /// values of `assigned`. It has no constant and no variable.
    program: Program,
    /// The tensors that it used, and then the values of its variables.
    captured: Vec<Tensor>,
    /// Each variable that it assigns, with the place of its old value in `captured`.
    assigned: Vec<(Variable, usize)>,
}

impl Body {
    fn record(
        engine: &Engine,
        types: &[TensorType],
        function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Self> {
        let open = record_for(Purpose::Body, engine, types, function)?;
        refuse_symbols(engine, "scan or custom_gradient", &open.constants)?;
        open.pass_on_seeds_and_guards(engine)?;
        let constants = open.constants.len();
        let values = open.variables.iter().map(Variable::value).try_vec()?;
        let captured = [&open.constants[..], &values].concat();

        let program = record_for(
            Purpose::Body,
            engine,
            &[types, &types_of(&captured)].concat(),
            |all| {
                let (own, captured) = all.split_at(types.len());
                open.replay(
                    engine,
                    [own, &captured[..constants], &captured[constants..]],
                )
            },
        )?;
        let assigned = open
            .assignments()
            .map(|(index, _)| (open.variables[index].clone(), constants + index))
            .collect();
        Ok(Self {
            program,
            captured,
            assigned,
        })
    }
}

fn types_of(tensors: &[Tensor]) -> Vec<TensorType> {
    tensors.iter().map(|tensor| tensor.ty().clone()).collect()
}

/// Whether what is being recorded is for its types or for an exporter, and will never be planned.
fn is_never_planned(engine: &Engine) -> bool {
    let recording = engine.0.recording.borrow();
    recording
        .as_ref()
        .is_some_and(|it| matches!(it.purpose, Purpose::Types | Purpose::Export))
}

fn refuse_symbols(engine: &Engine, what: &str, tensors: &[Tensor]) -> Result<()> {
    tensors
        .iter()
        .try_for_each(|tensor| engine.check_owns(tensor.engine()))?;
    ensure!(
        !engine.is_tracing() && !tensors.iter().any(Tensor::is_symbolic),
        Argument,
        "the engine's own {what} cannot be part of a model";
        "use that of the nn module"
    );
    Ok(())
}
