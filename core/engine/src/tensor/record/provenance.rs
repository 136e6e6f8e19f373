//! Which variables a tensor with values was just computed from, in case it meets a symbol.
//!
//! In `x * w.exp()`, where `x` is a model's input, the exponential is computed before it meets `x`.
//! Taking it for a constant would silently stop `w` from learning, so its last few operations are
//! noted, and are then done again on symbols. The notes keep no tensor or variable alive.
//!
//! A traced function needs none of this, since a variable is a symbol there from the start.

use alloc::{
    rc::{Rc, Weak},
    vec::Vec,
};

use super::symbol::{self, Step};
use crate::{
    error::Result,
    op::{Function, Op},
    tensor::{Engine, State, Storage, Tensor, Variable, variable},
};

/// The most operations that are noted, so that a value built up in a loop keeps no growing record.
const MOST_STEPS: usize = 8;

#[derive(Clone)]
pub(crate) enum Provenance {
    /// The value that a variable had at this version.
    Read(Weak<variable::State>, u64),
    /// One output of an operation.
    Derived(Rc<Derivation>, usize),
    /// It came from variables, by steps that were not kept.
    Lost,
}

pub(crate) struct Derivation {
    op: Op,
    operands: Vec<Ancestor>,
    /// The operations behind it, its own included.
    steps: usize,
}

enum Ancestor {
    Constant(Weak<State>),
    FromVariables(Provenance),
}

impl Tensor {
    pub(crate) fn has_provenance(&self) -> bool {
        self.0.provenance.is_some()
    }

    pub(crate) fn without_provenance(self) -> Self {
        if self.has_provenance() {
            self.with_provenance(None)
        } else {
            self
        }
    }

    /// Marks it as made from variables by a step that cannot be done again.
    pub(crate) fn with_lost_provenance(self) -> Self {
        self.with_provenance(Some(Provenance::Lost))
    }

    fn with_provenance(mut self, provenance: Option<Provenance>) -> Self {
        Rc::make_mut(&mut self.0).provenance = provenance;
        self
    }
}

pub(crate) fn read(variable: &Variable, value: Tensor) -> Tensor {
    value.with_provenance(Some(Provenance::Read(
        Rc::downgrade(&variable.0),
        variable.version(),
    )))
}

/// Whether the results of `op` come from variables.
pub(crate) fn is_passed_on(op: &Op, inputs: &[&Tensor]) -> bool {
    let stops = matches!(op, Op::Elementwise(op) if op.function == Function::StopGradient);
    !stops && inputs.iter().any(|input| input.has_provenance())
}

pub(crate) fn of_op(op: Op, inputs: &[&Tensor], outputs: Vec<Tensor>) -> Vec<Tensor> {
    if !is_passed_on(&op, inputs) || outputs[0].0.storage.is_recorded() {
        return outputs;
    }
    let mut steps = 1;
    let mut operands = Vec::with_capacity(inputs.len());
    for input in inputs {
        steps += match &input.0.provenance {
            None | Some(Provenance::Read(..)) => 0,
            Some(Provenance::Derived(earlier, _)) => earlier.steps,
            Some(Provenance::Lost) => MOST_STEPS,
        };
        operands.push(match &input.0.provenance {
            Some(provenance) => Ancestor::FromVariables(provenance.clone()),
            None => Ancestor::Constant(Rc::downgrade(&input.0)),
        });
    }
    if steps > MOST_STEPS {
        return outputs
            .into_iter()
            .map(Tensor::with_lost_provenance)
            .collect();
    }
    let derivation = Rc::new(Derivation {
        op,
        operands,
        steps,
    });
    let noted = |(index, output): (usize, Tensor)| {
        output.with_provenance(Some(Provenance::Derived(derivation.clone(), index)))
    };
    outputs.into_iter().enumerate().map(noted).collect()
}

impl Storage {
    fn is_recorded(&self) -> bool {
        matches!(self, Self::Recorded { .. })
    }
}

/// `tensor` as the operand of a symbol: another symbol if it follows from an input or from
/// variables, and otherwise a constant.
pub(crate) fn resolve(tensor: &Tensor) -> Result<Tensor> {
    if tensor.is_symbolic() {
        return Ok(tensor.clone());
    }
    tensor.buffer()?;
    let redone = match &tensor.0.provenance {
        Some(Provenance::Read(variable, _)) if variable.strong_count() == 0 => None,
        Some(provenance) => redo(tensor.engine(), provenance)?,
        None => None,
    };
    Ok(redone.unwrap_or_else(|| tensor.clone().without_provenance()))
}

/// `None` if a variable has changed since, which makes the tensor a snapshot.
fn redo(engine: &Engine, provenance: &Provenance) -> Result<Option<Tensor>> {
    let lost = || {
        error!(
            Argument,
            "a tensor that was computed from weights outside the model cannot follow them as they \
             learn";
            "compute it inside a Lambda, or apply stop_gradient to keep it as a constant"
        )
    };
    let (derivation, output) = match provenance {
        Provenance::Lost => return Err(lost()),
        Provenance::Derived(derivation, output) => (derivation, *output),
        Provenance::Read(variable, version) => {
            let variable = Variable(variable.upgrade().ok_or_else(lost)?);
            return Ok((variable.version() == *version).then(|| symbol::read(&variable)));
        }
    };
    let mut operands = Vec::with_capacity(derivation.operands.len());
    for ancestor in &derivation.operands {
        let operand = match ancestor {
            Ancestor::Constant(tensor) => Some(Tensor(tensor.upgrade().ok_or_else(lost)?)),
            Ancestor::FromVariables(provenance) => redo(engine, provenance)?,
        };
        let Some(operand) = operand else {
            return Ok(None);
        };
        operands.push(operand);
    }
    let mut outputs = symbol::extend(
        engine,
        Step::Op(derivation.op.clone()),
        &Vec::from_iter(&operands),
    )?;
    Ok(Some(outputs.swap_remove(output)))
}
