//! Reverse-mode differentiation on a flat tape that ends with the call that made it.

mod backward;
pub(crate) mod composed;
pub(crate) mod output_layer;
pub(crate) mod sparse;
mod sums;

use alloc::vec::Vec;
use core::fmt;

use backward::backward;
pub(crate) use backward::pull_back;
use sums::Gradients;

use crate::{
    collect::TryVec,
    device::Scope,
    error::Result,
    tensor::{Engine, EngineExt, Tensor, Variable, VariableExt, record::tape::Tape},
};

/// What a gradient is taken with respect to.
#[derive(Clone)]
#[non_exhaustive]
pub enum GradientSource {
    /// A variable, however often it is read.
    Variable(Variable),
    /// A tensor, which the function uses from outside.
    Tensor(Tensor),
}

impl From<&Variable> for GradientSource {
    fn from(variable: &Variable) -> Self {
        Self::Variable(variable.clone())
    }
}

impl From<&Tensor> for GradientSource {
    fn from(tensor: &Tensor) -> Self {
        Self::Tensor(tensor.clone())
    }
}

impl fmt::Debug for GradientSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Variable(variable) => variable.fmt(f),
            Self::Tensor(tensor) => write!(f, "a tensor of {}", tensor.spec()),
        }
    }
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
        self.differentiate(&Vec::from_iter(variables.iter().map(Into::into)), loss)
    }

    /// [`value_and_grad`](Self::value_and_grad) with respect to tensors as well as variables. Calls
    /// nest, which gives derivatives of any order.
    ///
    /// ```
    /// # use nnscript_engine::prelude::*;
    /// let engine = Engine::cpu();
    /// let x = engine.scalar(2.0)?;
    /// let slope = || Ok(engine.differentiate(&[(&x).into()], || x.pow(3))?.1.remove(0));
    /// let (first, second) = engine.differentiate(&[(&x).into()], slope)?;
    /// assert_eq!((first.item()?, second[0].item()?), (12.0, 12.0));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn differentiate(
        &self,
        sources: &[GradientSource],
        loss: impl FnOnce() -> Result<Tensor>,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let (value, gradients) = self.gradients(sources, loss)?;
        let required = |(index, (gradient, source)): (usize, (Option<Tensor>, &GradientSource))| {
            let what = match source {
                GradientSource::Variable(_) => "variable",
                GradientSource::Tensor(_) => "source",
            };
            gradient.ok_or_else(|| error!(
                Argument,
                "the loss does not depend on {what} {index}, {source:?}";
                "compute from the {what} inside the function, or leave it out of the list; \
                 gradients do not pass through predict, item, integers, rounding or stop_gradient"
            ))
        };
        let gradients = gradients
            .into_iter()
            .zip(sources)
            .enumerate()
            .map(required)
            .try_vec()?;
        Ok((value, gradients))
    }

    /// [`value_and_grad`](Self::value_and_grad), with `None` for a variable that the loss does not
    /// depend on.
    pub fn partial_gradients(
        &self,
        variables: &[Variable],
        loss: impl FnOnce() -> Result<Tensor>,
    ) -> Result<(Tensor, Vec<Option<Tensor>>)> {
        self.gradients(&Vec::from_iter(variables.iter().map(Into::into)), loss)
    }

    fn gradients(
        &self,
        sources: &[GradientSource],
        loss: impl FnOnce() -> Result<Tensor>,
    ) -> Result<(Tensor, Vec<Option<Tensor>>)> {
        ensure!(
            !self.is_tracing(),
            Argument,
            "value_and_grad cannot be recorded into a custom layer, loss or metric";
            "take the gradient in a step of your own, and plan that with jit"
        );
        let mut tape = Tape::default();
        let firsts = sources
            .iter()
            .map(|source| self.track(source, &mut tape))
            .try_vec()?;
        let (value, mut tape) = self.taped(tape, loss)?;
        self.check_owns(value.engine())?;
        ensure!(
            value.size() == 1,
            Shape,
            "the loss must be one number, but it has shape {}",
            value.shape();
            "reduce it with mean() or sum()"
        );

        // A source may reach the loss only through an inner gradient that is constant in it, as
        // that of a ReLU network is in its biases. Its gradient is then zero, and no mistake.
        let mut used = Vec::new();
        if tape.has_nested {
            used.extend(
                tape.entries
                    .iter()
                    .flat_map(|entry| &entry.inputs)
                    .map(Tensor::id),
            );
        }
        let reads = core::mem::take(&mut tape.reads);
        let gradients = self.within(Scope::default(), || {
            let mut gradients = Gradients::default();
            gradients.add(&value, self.ones(value.shape(), value.dtype())?)?;
            backward(self, tape, &mut gradients)?;

            let gradient = |(source, first): (&GradientSource, &u64)| {
                let (ids, spec) = match source {
                    GradientSource::Variable(it) => (&reads[&it.identity()][..], it.spec()),
                    GradientSource::Tensor(it) => (core::slice::from_ref(first), it.spec()),
                };
                match gradients.total(ids)? {
                    None if used.contains(first) => self.zeros(spec.shape, spec.dtype).map(Some),
                    total => Ok(total),
                }
            };
            sources.iter().zip(&firsts).map(gradient).try_vec()
        })?;
        Ok((value, gradients))
    }

    /// Has `tape` follow `source`, and gives the id of its value now.
    fn track(&self, source: &GradientSource, tape: &mut Tape) -> Result<u64> {
        let value = match source {
            GradientSource::Variable(variable) => &variable.value()?,
            GradientSource::Tensor(tensor) => tensor,
        };
        self.check_owns(value.engine())?;
        ensure!(
            value.dtype().is_float(),
            Argument,
            "{source:?} has no gradient, as it is not floating-point";
            "make it from astype(\"float32\"), or from numbers with a decimal point"
        );
        ensure!(
            !value.is_symbolic(),
            Argument,
            "a gradient cannot be taken with respect to a model's Input or what follows from it";
            "make a Model that starts there, and apply it to a tensor with values"
        );
        tape.tracked.insert(value.id());
        if let GradientSource::Variable(variable) = source {
            tape.reads
                .insert(variable.identity(), alloc::vec![value.id()]);
        }
        Ok(value.id())
    }
}
