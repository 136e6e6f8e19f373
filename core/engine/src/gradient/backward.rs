//! The backward pass over a tape. It is made of ordinary operations, so an outer tape can note it
//! and differentiate it again.

use alloc::{boxed::Box, vec::Vec};

use super::{composed, sums::Gradients};
use crate::{
    collect::TryVec,
    device::{Phase, Scope},
    error::Result,
    op::{Backward, Op, Reduction},
    shape::Sizes,
    tensor::{
        Engine, EngineExt, Tensor,
        record::tape::{Entry, Tape},
        with_slot,
    },
};

impl Engine {
    /// Runs `body` on `tape`, inside any tape that is already present.
    pub(super) fn taped<R>(
        &self,
        mut tape: Tape,
        body: impl FnOnce() -> Result<R>,
    ) -> Result<(R, Tape)> {
        tape.outer = self.0.tape.take().map(Box::new);
        let (result, tape) = with_slot(&self.0.tape, Some(tape), body);
        // It is gone only if the host caught a panic that unwound through a nested gradient.
        let mut tape = tape.ok_or_else(|| error!(Argument, "a nested gradient did not end"))?;
        if let Some(mut outer) = tape.outer.take() {
            outer.has_nested = true;
            self.0.tape.replace(Some(*outer));
        }
        Ok((result?, tape))
    }
}

/// Pulls the `upstream` gradients of what `function` gives back to its inputs: the vector-Jacobian
/// product. Only the inputs that are `wanted` get one.
pub(crate) fn pull_back(
    engine: &Engine,
    inputs: &[Tensor],
    wanted: &[bool],
    upstream: &[Option<Tensor>],
    function: &dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Vec<Option<Tensor>>> {
    // One tensor may be given twice, and each use needs a gradient of its own.
    let inputs = inputs
        .iter()
        .map(|input| input.reshape_to(input.sizes()))
        .try_vec()?;
    let mut tape = Tape::default();
    for (input, &is_wanted) in inputs.iter().zip(wanted) {
        if is_wanted && input.dtype().is_float() {
            tape.tracked.insert(input.id());
        }
    }
    let (outputs, tape) = engine.taped(tape, || function(&inputs))?;

    let mut gradients = Gradients::default();
    for (output, gradient) in outputs.iter().zip(upstream) {
        if let Some(gradient) = gradient
            && tape.tracked.contains(&output.id())
        {
            gradients.add(output, gradient.clone())?;
        }
    }
    engine.within(Scope::default(), || {
        backward(engine, tape, &mut gradients)?;
        inputs
            .iter()
            .map(|input| gradients.get(input.id()))
            .try_vec()
    })
}

/// Carries `gradients` back to the sources. Each entry lets go of its tensors once it is passed. It
/// changes the engine's scope, which the caller must put back.
pub(super) fn backward(engine: &Engine, mut tape: Tape, gradients: &mut Gradients) -> Result<()> {
    let mut wanted = Vec::new();
    while let Some(Entry {
        op,
        inputs,
        outputs,
        name,
    }) = tape.entries.pop()
    {
        engine.0.scope.replace(Some(Scope {
            name,
            phase: Phase::Backward,
        }));
        let upstream = outputs
            .iter()
            .map(|output| gradients.take(output.id()))
            .try_vec()?;
        if upstream.iter().all(Option::is_none) {
            continue;
        }
        if let Op::Slice(slice) = &op
            && let [Some(gradient)] = &upstream[..]
            && inputs[0].sizes().is_fixed()
            && gradient.sizes().is_fixed()
        {
            gradients.add_slice(&inputs[0], slice, gradient.clone())?;
            continue;
        }

        wanted.clear();
        wanted.extend(
            inputs
                .iter()
                .map(|input| tape.tracked.contains(&input.id())),
        );
        let at = Backward {
            inputs: &inputs,
            outputs: &outputs,
            upstream: &upstream,
            wanted: &wanted,
            shared_tensors: Default::default(),
            shared_sizes: Default::default(),
        };
        let composed = match &op {
            Op::Recurrent(op) if is_differentiated_again(engine, &at) => {
                Some(pull_back(engine, &inputs, &wanted, &upstream, &|inputs| {
                    composed::recurrence(op.0, inputs)
                })?)
            }
            Op::Attention(op) if is_differentiated_again(engine, &at) => {
                Some(pull_back(engine, &inputs, &wanted, &upstream, &|inputs| {
                    composed::attention(*op, inputs)
                })?)
            }
            _ => None,
        };
        // A convolution's kernel goes first. The gradient of its images is then the last to read them, and can take
        // their memory.
        let first = usize::from(matches!(op, Op::Conv(_)));
        for index in (first..inputs.len())
            .chain(0..first)
            .filter(|&index| wanted[index])
        {
            let input = &inputs[index];
            let gradient = match &composed {
                Some(composed) => composed[index].clone(),
                None => op.gradient(&at, index)?,
            };
            if let Some(gradient) = gradient {
                gradients.add(
                    input,
                    sum_to(&gradient, input.sizes())?.astype(input.dtype())?,
                )?;
            }
        }
    }
    Ok(())
}

fn is_differentiated_again(engine: &Engine, at: &Backward) -> bool {
    let mut operands = at.inputs.iter().chain(at.upstream.iter().flatten());
    engine
        .0
        .tape
        .borrow()
        .as_ref()
        .is_some_and(|outer| operands.any(|operand| outer.tracks(operand)))
}

/// Undoes broadcasting, by summing over the axes that `sizes` was stretched along.
fn sum_to(gradient: &Tensor, sizes: &Sizes) -> Result<Tensor> {
    if gradient.sizes().elements() == sizes.elements() {
        return gradient.reshape_to(sizes);
    }
    let added = gradient.rank() - sizes.rank();
    let stretched =
        (0..gradient.rank()).filter(|&axis| axis < added || sizes.shape()[axis - added] == 1);
    let axes = Vec::from_iter(stretched.map(|axis| axis as isize));
    gradient
        .reduce(Reduction::Sum, axes, false)?
        .reshape_to(sizes)
}
