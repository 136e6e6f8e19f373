//! How a tensor with values came from variables, in case it goes into a model.
//!
//! In `x * w.exp()`, the exponential is computed before it meets the model's input. Taking it for
//! a constant would silently stop `w` from learning, so the steps are noted and done again as part
//! of the model. The notes hold no tensor or variable alive, except inside a custom layer's one call.

use alloc::{
    boxed::Box,
    rc::{Rc, Weak},
    vec::Vec,
};

use super::{
    Layer, Notes,
    definition::Switches,
    symbol::{self, Source, Step, Symbol},
};
use crate::{
    Engine, Result, Tensor, Variable,
    op::{Function, Op},
    variable,
};

/// The most steps that are noted, so that a value built up in a loop keeps no growing record.
const MOST_STEPS: usize = 8;
/// Inside a custom layer the notes end with the call, and this only bounds their recursion.
const MOST_TRACED_STEPS: usize = 500;

#[derive(Clone)]
pub(crate) enum Lineage {
    /// The value that a variable had at this version.
    Read(Weak<variable::State>, u64),
    /// One output of a step.
    Derived(Rc<Derivation>, usize),
    /// It came from variables, by steps that were not kept.
    Lost,
}

pub(crate) struct Derivation {
    step: Step,
    sources: Vec<Ancestor>,
    steps: usize,
    /// Keeps the sources alive during a custom layer's call.
    _held: Vec<(Tensor, Option<Variable>)>,
}

enum Ancestor {
    Constant(Box<dyn Fn() -> Option<Tensor>>),
    Line(Lineage),
}

fn noted(tensor: &Tensor, lineage: Option<Lineage>) -> Tensor {
    tensor.with_notes(Notes { mask: tensor.mask().cloned(), lineage })
}

pub(super) fn is_tracing(engine: &Engine) -> bool {
    engine.0.tracing.borrow().is_some() && !engine.is_recording()
}

pub(crate) fn read(variable: &Variable, value: &Tensor) -> Tensor {
    noted(value, Some(Lineage::Read(Rc::downgrade(&variable.0), variable.version())))
}

pub(crate) fn of_op(op: Op, inputs: &[&Tensor], outputs: Vec<Tensor>) -> Vec<Tensor> {
    let stops = matches!(&op, Op::Elementwise(op) if op.function == Function::StopGradient);
    if stops || inputs.iter().all(|input| input.notes().lineage.is_none()) {
        outputs
    } else {
        derive(Step::Op(op), inputs, outputs)
    }
}

/// `result`, which was made from `inputs` by a step that cannot be done again.
pub(crate) fn lost_if_any(inputs: [&Tensor; 2], result: Tensor) -> Tensor {
    noted(&result, inputs.iter().any(|input| input.notes().lineage.is_some()).then_some(Lineage::Lost))
}

/// Outside a custom layer, the layer itself is not kept, since that would keep its weights.
pub(super) fn of_layer(
    layer: &Layer,
    switches: Switches,
    inputs: &[Tensor],
    outputs: Vec<Tensor>,
) -> Vec<Tensor> {
    if is_tracing(inputs[0].engine()) {
        return derive(Step::Layer(layer.clone(), switches), &inputs.iter().collect::<Vec<_>>(), outputs);
    }
    let learns = |output: &Tensor| output.notes().lineage.is_some() && !layer.trainable_weights().is_empty();
    outputs.iter().map(|output| noted(output, learns(output).then_some(Lineage::Lost))).collect()
}

pub(super) fn derive(step: Step, inputs: &[&Tensor], outputs: Vec<Tensor>) -> Vec<Tensor> {
    let lineages = || inputs.iter().filter_map(|input| input.notes().lineage.as_ref());
    let steps = lineages().fold(1, |steps, lineage| match lineage {
        Lineage::Read(..) => steps,
        Lineage::Derived(earlier, _) => steps + earlier.steps,
        Lineage::Lost => steps + MOST_TRACED_STEPS,
    });
    let ancestor = |input: &&Tensor| {
        input
            .notes()
            .lineage
            .clone()
            .map_or_else(|| Ancestor::Constant(Box::new(input.downgrade())), Ancestor::Line)
    };
    let hold = |input: &&Tensor| match &input.notes().lineage {
        Some(Lineage::Read(variable, _)) => ((*input).clone(), variable.upgrade().map(Variable)),
        _ => ((*input).clone(), None),
    };
    let tracing = is_tracing(outputs[0].engine());
    let derivation = (steps <= if tracing { MOST_TRACED_STEPS } else { MOST_STEPS }).then(|| {
        let held = inputs.iter().filter(|_| tracing).map(hold).collect();
        Rc::new(Derivation { step, sources: inputs.iter().map(ancestor).collect(), steps, _held: held })
    });
    let lineage =
        |output| derivation.clone().map_or(Lineage::Lost, |derivation| Lineage::Derived(derivation, output));
    outputs.iter().enumerate().map(|(output, tensor)| noted(tensor, Some(lineage(output)))).collect()
}

/// What a model's graph should use for `tensor`.
pub(super) fn source_of(tensor: &Tensor) -> Result<Source> {
    if let Some(symbol) = Symbol::of(tensor) {
        return Ok(Source::Symbol(symbol.clone()));
    }
    tensor.buffer()?;
    let redone = match &tensor.notes().lineage {
        Some(Lineage::Read(variable, _)) if variable.strong_count() == 0 => None,
        Some(lineage) => redo(tensor.engine(), lineage)?,
        None => None,
    };
    Ok(redone.unwrap_or_else(|| Source::Constant(noted(tensor, None))))
}

/// `None` if a variable has changed since, which makes the tensor a snapshot.
fn redo(engine: &Engine, lineage: &Lineage) -> Result<Option<Source>> {
    let lost = || {
        error!(Argument, "a tensor that was computed from weights outside the model cannot follow them as they learn";
            "compute it inside a Lambda, or apply stop_gradient to keep it as a constant")
    };
    let (derivation, output) = match lineage {
        Lineage::Lost => return Err(lost()),
        Lineage::Derived(derivation, output) => (derivation, *output),
        Lineage::Read(variable, version) => {
            let variable = Variable(variable.upgrade().ok_or_else(lost)?);
            return Ok((variable.version() == *version).then_some(Source::Weight(variable)));
        }
    };
    let source = |ancestor: &Ancestor| match ancestor {
        Ancestor::Constant(tensor) => tensor().map(|tensor| Some(Source::Constant(tensor))).ok_or_else(lost),
        Ancestor::Line(lineage) => redo(engine, lineage),
    };
    let Some(sources) = derivation.sources.iter().map(source).collect::<Result<Option<Vec<_>>>>()? else {
        return Ok(None);
    };
    let outputs = symbol::extend(engine, derivation.step.clone(), sources)?;
    Ok(Symbol::of(&outputs[output]).cloned().map(Source::Symbol))
}
