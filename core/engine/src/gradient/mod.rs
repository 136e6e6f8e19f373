//! Reverse-mode differentiation on a flat tape that ends with the call that made it.

mod sums;

use alloc::{collections::BTreeSet, rc::Rc, vec::Vec};

use sums::Gradients;

use crate::{
    Engine, Error, Reduction, Result, Shape, Tensor, Variable,
    engine::with_slot,
    op::{Backward, Op},
    order::TryVec,
    scope::{Phase, Scope},
};

pub(crate) struct Tape {
    /// The ids of the tensors that depend on a variable.
    tracked: BTreeSet<u64>,
    /// The ids of those that are sums over the ranks, as their gradients then are.
    pub pooled: BTreeSet<u64>,
    entries: Vec<Entry>,
}

struct Entry {
    op: Op,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    layer: Option<Rc<str>>,
}

impl Tape {
    pub fn note(&mut self, op: Op, inputs: &[&Tensor], outputs: &[Tensor]) {
        let mut floats = outputs.iter().filter(|output| output.dtype().is_float()).peekable();
        if floats.peek().is_some() && inputs.iter().any(|input| self.tracked.contains(&input.id())) {
            self.tracked.extend(floats.map(Tensor::id));
            self.entries.push(Entry {
                op,
                inputs: inputs.iter().copied().cloned().collect(),
                outputs: outputs.into(),
                layer: outputs[0].engine().scope().layer,
            });
        }
    }

    /// The gradients of `loss` by tensor id. Each entry lets go of its tensors once it is passed.
    fn backward(mut self, loss: &Tensor) -> Result<Gradients> {
        let mut gradients = Gradients::default();
        gradients.add(loss, loss.engine().ones(loss.shape(), loss.dtype())?)?;
        while let Some(Entry { op, inputs, outputs, layer }) = self.entries.pop() {
            loss.engine().0.scope.replace(Some(Scope { layer, phase: Phase::Backward }));
            let mut upstream = outputs.iter().map(|output| gradients.take(output.id())).try_vec()?;
            if upstream.iter().all(Option::is_none) {
                continue;
            }
            if let (Op::Slice(slice), [Some(gradient)]) = (&op, &upstream[..]) {
                gradients.add_slice(&inputs[0], slice, gradient.clone())?;
                continue;
            }
            if let ([Some(own)], true) = (&mut upstream[..], self.pooled.contains(&outputs[0].id())) {
                *own = loss.engine().pool_joined(core::slice::from_ref(own))?;
            }
            let at = Backward {
                inputs: &inputs,
                outputs: &outputs,
                upstream: &upstream,
                shared: Default::default(),
                offsets: Default::default(),
            };
            for (index, input) in
                inputs.iter().enumerate().filter(|(_, input)| self.tracked.contains(&input.id()))
            {
                if let Some(gradient) = op.gradient(&at, index)? {
                    gradients.add(input, sum_to(&gradient, input.shape())?.astype(input.dtype())?)?;
                }
            }
        }
        Ok(gradients)
    }
}

/// Undoes broadcasting, by summing over the axes that `shape` was stretched along.
fn sum_to(gradient: &Tensor, shape: Shape) -> Result<Tensor> {
    let from = gradient.shape();
    if from.size() == shape.size() {
        return gradient.reshape_to(shape);
    }
    let added = from.rank() - shape.rank();
    let stretched = (0..from.rank()).filter(|&axis| axis < added || shape[axis - added] == 1);
    gradient
        .reduce(Reduction::Sum, stretched.map(|axis| axis as isize).collect::<Vec<_>>(), false)?
        .reshape_to(shape)
}

impl Engine {
    /// Runs `loss`, which must give one number, and returns it with its gradient for each variable.
    ///
    /// Gradients exist only during this call, so a tensor that is kept never holds a graph.
    /// It is an error if the loss does not depend on one of the variables.
    ///
    /// ```
    /// # use nnscript_core::prelude::*;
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
        let gradients = gradients
            .into_iter()
            .zip(variables)
            .enumerate()
            .map(|(index, (gradient, variable))| gradient.ok_or_else(|| unused(index, variable)));
        Ok((value, gradients.collect::<Result<_>>()?))
    }

    /// [`value_and_grad`](Self::value_and_grad), with `None` for a variable that the loss does not depend on.
    pub fn partial_gradients(
        &self,
        variables: &[Variable],
        loss: impl FnOnce() -> Result<Tensor>,
    ) -> Result<(Tensor, Vec<Option<Tensor>>)> {
        ensure!(self.0.tape.borrow().is_none(), Argument, "value_and_grad cannot be used inside value_and_grad";
            "gradients of gradients are not implemented");
        let mut leaves = Vec::with_capacity(variables.len());
        for variable in variables {
            self.check_owns(variable.engine())?;
            ensure!(variable.spec().dtype.is_float(), Argument, "{variable:?} has no gradient, as it is not floating-point";
                "make it from astype(\"float32\"), or from numbers with a decimal point");
            leaves.push(variable.value()?.id());
        }
        let mut tape = Tape { tracked: BTreeSet::new(), pooled: BTreeSet::new(), entries: Vec::new() };
        tape.tracked.extend(&leaves);
        let (value, tape) = with_slot(&self.0.tape, Some(tape), loss);
        let value = value?;
        self.check_owns(value.engine())?;
        ensure!(value.size() == 1, Shape, "the loss must be one number, but it has shape {}", value.shape();
            "reduce it with mean() or sum()");
        let tape = tape.expect("only this function removes a tape");
        let gradients = self.within(Scope::default(), || {
            let mut gradients = tape.backward(&value)?;
            leaves.iter().map(|&id| gradients.get(id)).try_vec()
        })?;
        Ok((value, gradients))
    }
}

fn unused(index: usize, variable: &Variable) -> Error {
    error!(Argument, "the loss does not depend on variable {index}, {variable:?}";
        "compute from the variable inside the function, or leave it out of the list; \
        gradients do not pass through predict, item, integers, rounding or stop_gradient")
}
