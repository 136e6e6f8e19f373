//! A function whose gradient the user gives.
//!
//! The function runs as usual. Its results then pass through an operation that copies them, and
//! whose gradient rule is the user's, recorded. No gradient reaches the function's own operations.

use alloc::{boxed::Box, collections::BTreeSet, rc::Rc, vec::Vec};

use super::{Body, is_never_planned, refuse_symbols, types_of};
use crate::{
    backend::{Address, Kernel},
    collect::TryVec,
    device::Device,
    error::Result,
    op::{Backward, Function, Nested, Op, Subprogram},
    program::Program,
    shape::TensorType,
    tensor::{Engine, Tensor, apply},
};

/// From a gradient for each of a function's outputs, one for each of its inputs.
pub type GradientRule<'a> = Box<dyn FnOnce(&[Tensor]) -> Result<Vec<Tensor>> + 'a>;

/// The outputs of `function`, which also gives the rule to use for their gradient.
pub fn custom_gradient<'a>(
    engine: &Engine,
    inputs: &[Tensor],
    function: impl FnOnce(&[Tensor]) -> Result<(Vec<Tensor>, GradientRule<'a>)>,
) -> Result<Vec<Tensor>> {
    let start = engine
        .0
        .tape
        .borrow()
        .as_ref()
        .map_or(0, |tape| tape.entries.len());
    let (outputs, rule) = function(inputs)?;
    if let Some(tape) = &*engine.0.tape.borrow() {
        let mut own = BTreeSet::from_iter(inputs.iter().map(Tensor::id));
        for entry in tape.entries.iter().skip(start) {
            let stops =
                matches!(&entry.op, Op::Elementwise(op) if op.function == Function::StopGradient);
            let is_foreign =
                |input: &Tensor| tape.tracked.contains(&input.id()) && !own.contains(&input.id());
            ensure!(
                stops || !entry.inputs.iter().any(is_foreign),
                Argument,
                "a function with a custom gradient uses a weight or a tensor that is not among its \
                 arguments, and which would get no gradient";
                "pass it as an argument, or apply stop_gradient to it"
            );
            own.extend(entry.outputs.iter().map(Tensor::id));
        }
    }
    with_gradient(engine, inputs, &outputs, rule)
}

/// `outputs`, whose gradient goes to `inputs` by `rule` and to nothing else.
pub fn with_gradient(
    engine: &Engine,
    inputs: &[Tensor],
    outputs: &[Tensor],
    rule: GradientRule,
) -> Result<Vec<Tensor>> {
    refuse_symbols(engine, "custom_gradient", &[inputs, outputs].concat())?;
    ensure!(
        !outputs.is_empty(),
        Argument,
        "a function with a custom gradient must give a tensor"
    );
    if is_never_planned(engine) {
        return Ok(outputs.to_vec());
    }
    let checked = |upstream: &[Tensor]| {
        let gradients = rule(upstream)?;
        check_gradients(inputs, &gradients).map(|()| gradients)
    };
    let rule = Body::record(engine, &types_of(outputs), checked)?;
    ensure!(
        rule.assigned.is_empty(),
        Argument,
        "a custom gradient cannot assign to a variable or draw random numbers";
        "do that in its function, and use the result"
    );

    let operands = [inputs, outputs, &rule.captured].concat();
    let op = WithGradient {
        types: [types_of(&operands), types_of(outputs)],
        arguments: inputs.len(),
        rule: rule.program,
    };
    apply(engine, Subprogram(Rc::new(op)), &Vec::from_iter(&operands))
}

/// Checks what a rule gave for a function of `inputs`.
pub fn check_gradients(inputs: &[Tensor], gradients: &[Tensor]) -> Result<()> {
    let shapes = |tensors: &[Tensor]| Vec::from_iter(tensors.iter().map(Tensor::shape));
    ensure!(
        shapes(inputs) == shapes(gradients),
        Shape,
        "a custom gradient must give the shapes of its function's arguments, {:?}, not {:?}",
        shapes(inputs),
        shapes(gradients)
    );
    Ok(())
}

/// Inputs: a function's arguments, its results, and what `rule` has captured. Outputs: those
/// results.
struct WithGradient {
    types: [Vec<TensorType>; 2],
    arguments: usize,
    rule: Program,
}

impl Nested for WithGradient {
    fn name(&self) -> &'static str {
        "custom_gradient"
    }

    fn types(&self) -> &[Vec<TensorType>; 2] {
        &self.types
    }

    fn is_differentiable_in(&self, input: usize) -> bool {
        input < self.arguments
    }

    fn gradients(&self, at: &Backward) -> Result<Vec<Tensor>> {
        let given = |(gradient, output): (&Option<Tensor>, &Tensor)| {
            gradient.clone().map_or_else(|| output.zeros_like(), Ok)
        };
        let mut inputs = at.upstream.iter().zip(at.outputs).map(given).try_vec()?;
        inputs.extend_from_slice(&at.inputs[self.arguments + at.outputs.len()..]);
        let all = self
            .rule
            .replay(at.outputs[0].engine(), [&inputs, &[], &[]])?;
        let wanted = all
            .into_iter()
            .zip(at.wanted)
            .filter(|&(_, &is_wanted)| is_wanted);
        Ok(wanted.map(|(gradient, _)| gradient).collect())
    }

    fn kernel(&self, engine: &Engine) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(Copies {
            device: engine.device().clone(),
            first: self.arguments,
            bytes: self.types[1].iter().map(|ty| ty.spec().bytes()).collect(),
        }))
    }
}

/// Copies the inputs from `first` on to the outputs.
struct Copies {
    device: Rc<Device>,
    first: usize,
    bytes: Vec<usize>,
}

impl Kernel for Copies {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address], _: Address) -> Result<()> {
        for ((&from, &to), &bytes) in inputs[self.first..].iter().zip(outputs).zip(&self.bytes) {
            // SAFETY: each output has the type of its input, and overlaps nothing.
            unsafe { self.device.copy(from, to, bytes) }?;
        }
        Ok(())
    }
}
