//! Recorded programs: the one form of models, plans, stored graphs and exports.
//!
//! ```text
//!   input -> symbols --Program::between--> Program<Step> --run--> tensors
//!            (a model being built)         (a model)       |
//!                                                          | inside `record`
//!                                                          v
//!                                                     Program<Op> --> Plan, or an exporter
//! ```
//!
//! Sizes in a program are expressions over the open axes of its inputs. A run fills in the sizes of
//! the inputs that it is given, which may be open again.
//!
//! Effects are part of a program, and happen at each run. A flat program has both assignments and
//! random draws. A model's program has draws, and assignments where it was
//! [traced with them](trace_function).

mod build;
mod partition;
mod replay;
mod run;
#[cfg(test)]
mod tests;

use alloc::{
    collections::BTreeSet,
    rc::{Rc, Weak},
    vec::Vec,
};

pub use replay::{Effects, Function};
pub use run::{CallHandler, Output};

pub use crate::tensor::record::{
    program::{Node, Program, Source, Use, Value},
    recording::record,
    symbol::{Callee, Draw, Step, Traced, carrying_mask, extend, input, input_like, input_of_type},
};
use crate::{
    error::Result,
    op::Elementwise,
    shape::{Size, Unknown},
    tensor::{
        Engine, Tensor, TensorExt,
        record::{
            provenance,
            symbol::{Kind, Symbol, SymbolNode, in_order},
        },
        with_slot,
    },
};

/// Runs a user's function so that all it does can become part of a model: variables and random
/// draws give symbols, and assigning is an error. A gradient or a recording that is under way
/// waits.
pub fn trace<R>(engine: &Engine, function: impl FnOnce() -> R) -> R {
    engine.suspended(true, function)
}

/// A [`trace`] that also gives what the function did beside computing, for
/// [`Program::of_function`]. With `may_assign`, its assignments become steps.
pub fn trace_function<R>(
    engine: &Engine,
    may_assign: bool,
    function: impl FnOnce() -> R,
) -> (R, Traced) {
    let traced = Traced {
        may_assign,
        ..Traced::default()
    };
    let (result, traced) = trace(engine, || {
        with_slot(&engine.0.traced, Some(traced), function)
    });
    (result, traced.unwrap_or_default())
}

/// Runs `body` on real values, outside any gradient, recording or trace.
pub fn eagerly<R>(engine: &Engine, body: impl FnOnce() -> R) -> R {
    engine.suspended(false, body)
}

/// Runs `body` on real values, even inside a [`trace`].
pub fn untraced<R>(engine: &Engine, body: impl FnOnce() -> R) -> R {
    crate::device::with_flag(&engine.0.tracing, false, body)
}

/// Whether a [`call`] on these inputs, of which there must be one, would give symbols.
pub fn is_building(inputs: &[Tensor]) -> bool {
    inputs
        .iter()
        .any(|input| input.is_symbolic() || input.engine().is_tracing())
}

/// Adds a call to a model that [is being built](is_building), or else makes it now.
pub fn call(callee: impl Callee, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    if is_building(inputs) {
        return extend(
            inputs[0].engine(),
            Step::Call(Rc::new(callee)),
            &Vec::from_iter(inputs),
        );
    }
    // Keeping the callee, to do it again if an output meets a symbol, would keep its weights alive.
    let is_from_variables = inputs.iter().any(Tensor::has_provenance);
    let mark = |output: Tensor| {
        if output.has_provenance() && (is_from_variables || callee.learns()) {
            output.with_lost_provenance()
        } else {
            output.without_provenance()
        }
    };
    Ok(callee.run(inputs)?.into_iter().map(mark).collect())
}

/// `tensor` as something that a program can end in, unless it is a constant.
pub fn as_output(tensor: &Tensor) -> Result<Option<Tensor>> {
    let tensor = provenance::resolve(tensor)?;
    match Symbol::of(&tensor).map(|symbol| &symbol.node.kind) {
        None => Ok(None),
        Some(Kind::Read(_)) => tensor.apply(Elementwise::cast(tensor.dtype())).map(Some),
        Some(Kind::Input(_) | Kind::Step(_)) => Ok(Some(tensor)),
    }
}

/// Whether `tensor` is an [`input`].
pub fn is_input(tensor: &Tensor) -> bool {
    Symbol::of(tensor).is_some_and(|symbol| matches!(symbol.node.kind, Kind::Input(_)))
}

/// The name of an [input](Engine::input_with).
pub fn input_name(tensor: &Tensor) -> Option<Rc<str>> {
    let Kind::Input(name) = &Symbol::of(tensor)?.node.kind else {
        return None;
    };
    name.clone()
}

/// The symbols from before the engine gave the id `since` that `outputs` are computed from, each
/// once: what a function that was traced since then has captured. Variables are left out.
pub fn captured(outputs: &[Tensor], since: u64) -> Vec<Tensor> {
    let is_old =
        |symbol: &Symbol| symbol.node.id < since && !matches!(symbol.node.kind, Kind::Read(_));
    let operands = in_order(outputs, &is_old)
        .into_iter()
        .flat_map(|symbol| &symbol.node.operands);
    let mut met = BTreeSet::new();
    let is_captured = |tensor: &&Tensor| {
        Symbol::of(tensor)
            .is_some_and(|symbol| is_old(symbol) && met.insert((symbol.node.id, symbol.output)))
    };
    operands
        .chain(outputs)
        .filter(is_captured)
        .cloned()
        .collect()
}

/// Where a step stands among the symbols of a model, without keeping them alive.
pub struct WeakStep {
    node: Weak<SymbolNode>,
    engine: Engine,
}

impl WeakStep {
    /// The step that made `symbol`.
    pub fn of(symbol: &Tensor) -> Option<Self> {
        Some(Self {
            node: Rc::downgrade(&Symbol::of(symbol)?.node),
            engine: symbol.engine().clone(),
        })
    }

    /// Whether a model or a symbol still has it.
    pub fn is_alive(&self) -> bool {
        self.node.strong_count() > 0
    }

    /// Its operands and its outputs.
    pub fn ends(&self) -> Option<[Vec<Tensor>; 2]> {
        let node = self.node.upgrade()?;
        Some([
            node.operands.clone(),
            SymbolNode::outputs(&node, &self.engine),
        ])
    }
}

/// Whether both tensors are one symbol.
pub fn is_same_symbol(a: &Tensor, b: &Tensor) -> bool {
    matches!((Symbol::of(a), Symbol::of(b)), (Some(a), Some(b)) if a.is(b))
}

/// The step that computes `tensor`, if it is a symbol that has one.
pub fn step_of(tensor: &Tensor) -> Option<&Step> {
    let Kind::Step(step) = &Symbol::of(tensor)?.node.kind else {
        return None;
    };
    Some(step)
}

/// An open size for an axis of a call's result that depends on the values of its inputs. Each run
/// of the program takes it from that result.
pub fn size_of_result() -> Size {
    Size::variable(Unknown::Result)
}

/// Whether `size` follows from a [`size_of_result`].
pub fn depends_on_result(size: &Size) -> bool {
    let mut depends = false;
    size.for_each_variable(&mut |variable| {
        depends |= variable.as_variable() == Some(Unknown::Result)
    });
    depends
}
