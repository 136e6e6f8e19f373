//! Reverse-mode differentiation on a flat tape that ends with the call that made it.

mod sums;

use alloc::vec::Vec;

use sums::Gradients;

use crate::{
    collect::TryVec,
    device::{Phase, Scope},
    error::{Error, Result},
    op::{Backward, Op, Reduction},
    shape::Sizes,
    tensor::{
        Engine, EngineExt, Tensor, Variable,
        record::tape::{Entry, Tape},
        with_slot,
    },
};

/// The gradients of `loss` by tensor id. Each entry lets go of its tensors once it is passed.
fn backward(mut tape: Tape, loss: &Tensor) -> Result<Gradients> {
    let engine = loss.engine();
    let mut gradients = Gradients::default();
    gradients.add(loss, engine.ones(loss.shape(), loss.dtype())?)?;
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
        let at = Backward {
            inputs: &inputs,
            outputs: &outputs,
            upstream: &upstream,
            shared_tensors: Default::default(),
            shared_sizes: Default::default(),
        };
        for (index, input) in inputs.iter().enumerate() {
            if tape.tracked.contains(&input.id())
                && let Some(gradient) = op.gradient(&at, index)?
            {
                gradients.add(
                    input,
                    sum_to(&gradient, input.sizes())?.astype(input.dtype())?,
                )?;
            }
        }
    }
    Ok(gradients)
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

impl Engine {
    /// Runs `loss`, which must give one number, and returns it with its gradient for each variable.
    ///
    /// Gradients exist only during this call, so a tensor that is kept never holds a graph.
    /// It is an error if the loss does not depend on one of the variables.
    ///
    /// ```
    /// # use nnscript_engine::prelude::*;
    /// let engine = Engine::cpu();
    /// let w = Variable::new(&engine.scalar(3.0)?)?;
    /// let (loss, gradients) = engine.value_and_grad(&[w.clone()], || w.value()?.square())?;
    /// assert_eq!((loss.item()?, gradients[0].item()?), (9.0, 6.0));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn value_and_grad(
        &self,
        variables: &[Variable],
        loss: impl FnOnce() -> Result<Tensor>,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let (value, gradients) = self.partial_gradients(variables, loss)?;
        let gradients =
            gradients.into_iter().zip(variables).enumerate().map(
                |(index, (gradient, variable))| gradient.ok_or_else(|| unused(index, variable)),
            );
        Ok((value, gradients.collect::<Result<_>>()?))
    }

    /// [`value_and_grad`](Self::value_and_grad), with `None` for a variable that the loss does not
    /// depend on.
    pub fn partial_gradients(
        &self,
        variables: &[Variable],
        loss: impl FnOnce() -> Result<Tensor>,
    ) -> Result<(Tensor, Vec<Option<Tensor>>)> {
        ensure!(
            self.0.tape.borrow().is_none(),
            Argument,
            "value_and_grad cannot be used inside value_and_grad";
            "gradients of gradients are not implemented"
        );
        ensure!(
            !self.is_tracing(),
            Argument,
            "value_and_grad cannot be recorded into a custom layer, loss or metric";
            "take the gradient in a training loop of your own"
        );
        let mut leaves = Vec::with_capacity(variables.len());
        for variable in variables {
            self.check_owns(variable.engine())?;
            ensure!(
                variable.spec().dtype.is_float(),
                Argument,
                "{variable:?} has no gradient, as it is not floating-point";
                "make it from astype(\"float32\"), or from numbers with a decimal point"
            );
            leaves.push(variable.value()?.id());
        }
        let mut tape = Tape::default();
        tape.tracked.extend(&leaves);
        let (value, tape) = with_slot(&self.0.tape, Some(tape), loss);
        let value = value?;
        self.check_owns(value.engine())?;
        ensure!(
            value.size() == 1,
            Shape,
            "the loss must be one number, but it has shape {}",
            value.shape();
            "reduce it with mean() or sum()"
        );
        let tape = tape.expect("only this function removes a tape");
        let gradients = self.within(Scope::default(), || {
            let mut gradients = backward(tape, &value)?;
            leaves.iter().map(|&id| gradients.get(id)).try_vec()
        })?;
        Ok((value, gradients))
    }
}

fn unused(index: usize, variable: &Variable) -> Error {
    error!(
        Argument,
        "the loss does not depend on variable {index}, {variable:?}";
        "compute from the variable inside the function, or leave it out of the list; gradients do \
         not pass through predict, item, integers, rounding or stop_gradient"
    )
}
