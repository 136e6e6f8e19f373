//! What an optimizer does to a weight after each step.

use alloc::vec::Vec;

use super::TracedFunction;
use crate::{
    Reduction, Result, Tensor, Variable,
    config::{Described, OneOrMore},
};

/// Keras adds this to a norm before dividing by it.
const EPSILON: f64 = 1e-7;

family! {
    /// Any of the classes in this module, or [your own function](Constraint::custom).
    Constraint "constraint": Projection = [MaxNorm, MinMaxNorm, NonNeg, UnitNorm],
    also [("custom", &Custom::CLASS)],
    from_closure |closure| Custom::new(TracedFunction::of_closure(closure, "|weight|")).into()
}

pub(super) trait Projection: Described {
    fn project(&self, weight: &Tensor) -> Result<Tensor>;

    /// Reports now what would go wrong for `weight`.
    fn prepare(&self, _weight: &Variable) -> Result<()> {
        Ok(())
    }
}

impl Constraint {
    /// Your own function from a weight to what it should be. It is traced, and saved with the
    /// model.
    pub fn custom(function: impl Fn(&Tensor) -> Result<Tensor> + 'static) -> Self {
        Custom::new(TracedFunction::unary(function)).into()
    }

    /// `weight` as the constraint leaves it.
    pub fn apply(&self, weight: &Tensor) -> Result<Tensor> {
        self.0.check()?;
        self.0.project(weight)
    }

    pub(super) fn prepare(&self, weight: &Variable) -> Result<()> {
        self.0.check()?;
        self.0.prepare(weight)
    }
}

/// `weight` with the norms along `axes` changed to what `wanted` gives for them.
fn with_norms(
    weight: &Tensor,
    axes: &OneOrMore<isize>,
    wanted: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let axes = if axes.0.is_empty() {
        weight.axes()
    } else {
        axes.0.clone()
    };
    let norms = weight
        .square()?
        .reduce(Reduction::Sum, axes, true)?
        .sqrt()?;
    weight * wanted(&norms)?.div(norms.add(EPSILON)?)?
}

class! {
    /// Scales down the vectors whose norm is too large.
    pub MaxNorm: Constraint () {
        /// The largest norm.
        max_value: f64 = 2.0 => AT_LEAST_ZERO,
        /// The axes that a vector lies along.
        axis: OneOrMore<isize> = OneOrMore(Vec::from([0])),
    }
    positional: 2, unimplemented: []
}

impl Projection for MaxNorm {
    fn project(&self, weight: &Tensor) -> Result<Tensor> {
        with_norms(weight, &self.axis, |norms| norms.minimum(self.max_value))
    }
}

class! {
    /// Moves the norms of vectors into a range.
    pub MinMaxNorm: Constraint () {
        /// The smallest norm.
        min_value: f64 = 0.0 => AT_LEAST_ZERO,
        /// The largest norm.
        max_value: f64 = 1.0 => AT_LEAST_ZERO,
        /// How much of the way they are moved at each step.
        rate: f64 = 1.0 => UP_TO_ONE,
        /// The axes that a vector lies along.
        axis: OneOrMore<isize> = OneOrMore(Vec::from([0])),
    }
    positional: 4, unimplemented: []
}

impl Projection for MinMaxNorm {
    fn project(&self, weight: &Tensor) -> Result<Tensor> {
        with_norms(weight, &self.axis, |norms| {
            norms.clip(self.min_value, self.max_value)?.mul(self.rate)?
                + norms.mul(1.0 - self.rate)?
        })
    }
}

class! {
    /// Sets negative values to zero.
    pub NonNeg: Constraint () {}
    positional: 0, unimplemented: []
}

impl Projection for NonNeg {
    fn project(&self, weight: &Tensor) -> Result<Tensor> {
        weight.relu()
    }
}

class! {
    /// Gives vectors a norm of one.
    pub UnitNorm: Constraint () {
        /// The axes that a vector lies along.
        axis: OneOrMore<isize> = OneOrMore(Vec::from([0])),
    }
    positional: 1, unimplemented: []
}

impl Projection for UnitNorm {
    fn project(&self, weight: &Tensor) -> Result<Tensor> {
        with_norms(weight, &self.axis, |norms| norms.engine().scalar(1.0))
    }
}

class! {
    /// The user's own function.
    Custom: Constraint (
        /// From a weight to what it should be.
        function: TracedFunction,
    ) {}
    positional: 0, unimplemented: []
}

impl Projection for Custom {
    fn project(&self, weight: &Tensor) -> Result<Tensor> {
        self.function.apply(weight)
    }

    fn prepare(&self, weight: &Variable) -> Result<()> {
        let shape = self.function.prepare(weight.engine(), &[weight.spec()])?[0].shape();
        ensure!(
            shape == weight.shape(),
            Shape,
            "a constraint must keep its weight's shape, {}, but gave {shape}",
            weight.shape()
        );
        Ok(())
    }
}
