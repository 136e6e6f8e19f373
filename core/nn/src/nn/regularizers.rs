//! Penalties on the size of a weight, which are added to the loss.

use super::TracedFunction;
use crate::{Result, Tensor, Variable, config::Described};

family! {
    /// Any of the classes in this module, or [your own function](Regularizer::custom).
    Regularizer "regularizer": Penalty = [L1, L2, L1L2],
    also [("custom", &Custom::CLASS)],
    from_closure |closure| Custom::new(TracedFunction::of_closure(closure, "|weight|")).into()
}

pub(super) trait Penalty: Described {
    fn penalty(&self, weight: &Tensor) -> Result<Tensor>;

    /// Reports now what would go wrong for `weight`.
    fn prepare(&self, _weight: &Variable) -> Result<()> {
        Ok(())
    }
}

impl Regularizer {
    /// The sum of your own function of a weight. It is traced, and saved with the model.
    pub fn custom(function: impl Fn(&Tensor) -> Result<Tensor> + 'static) -> Self {
        Custom::new(TracedFunction::unary(function)).into()
    }

    pub(super) fn penalty(&self, weight: &Tensor) -> Result<Tensor> {
        self.0.check()?;
        self.0.penalty(weight)
    }

    pub(super) fn prepare(&self, weight: &Variable) -> Result<()> {
        self.0.prepare(weight)
    }
}

class! {
    /// The user's own function.
    Custom: Regularizer (
        /// From a weight to its penalty.
        function: TracedFunction,
    ) {}
    positional: 0, unimplemented: []
}

impl Penalty for Custom {
    fn penalty(&self, weight: &Tensor) -> Result<Tensor> {
        self.function.apply(weight)?.sum()
    }

    fn prepare(&self, weight: &Variable) -> Result<()> {
        self.function
            .prepare(weight.engine(), &[weight.spec()])
            .map(drop)
    }
}

/// `factors` are those on the sum of sizes and on the sum of squares.
fn l1_l2(weight: &Tensor, factors: [f64; 2]) -> Result<Tensor> {
    match factors {
        [0.0, l2] => weight.square()?.sum()? * l2,
        [l1, 0.0] => weight.abs()?.sum()? * l1,
        [l1, l2] => weight.abs()?.mul(l1)?.add(weight.square()?.mul(l2)?)?.sum(),
    }
}

macro_rules! penalty {
    (
        $doc:literal $type:ident { $($factor:ident = $default:literal),+ } $positional:literal,
        |$it:ident| $factors:expr
    ) => {
        class! {
            #[doc = $doc]
            pub $type: Regularizer () {$(
                /// The factor of that name.
                $factor: f64 = $default => AT_LEAST_ZERO,
            )+}
            positional: $positional, unimplemented: []
        }

        impl Penalty for $type {
            fn penalty(&self, weight: &Tensor) -> Result<Tensor> {
                let $it = self;
                l1_l2(weight, $factors)
            }
        }
    };
}

penalty!(" `l1 * sum(abs(w))`" L1 { l1 = 0.01 } 1, |it| [it.l1, 0.0]);
penalty!(" `l2 * sum(square(w))`" L2 { l2 = 0.01 } 1, |it| [0.0, it.l2]);
penalty!(
    " `l1 * sum(abs(w)) + l2 * sum(square(w))`"
    L1L2 { l1 = 0.0, l2 = 0.0 } 2, |it| [it.l1, it.l2]
);
