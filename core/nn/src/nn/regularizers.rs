//! Penalties on the size of a weight, which are added to the loss.

use crate::{Result, Tensor, config::Described};

family! {
    /// Any of the classes in this module.
    Regularizer "regularizer": Penalty = [L1, L2, L1L2]
}

pub(super) trait Penalty: Described {
    /// The factors on the sum of sizes and on the sum of squares.
    fn factors(&self) -> [f64; 2];
}

impl Regularizer {
    pub(super) fn penalty(&self, weight: &Tensor) -> Result<Tensor> {
        self.0.check()?;
        match self.0.factors() {
            [0.0, l2] => weight.square()?.sum()? * l2,
            [l1, 0.0] => weight.abs()?.sum()? * l1,
            [l1, l2] => weight.abs()?.mul(l1)?.add(weight.square()?.mul(l2)?)?.sum(),
        }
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
            fn factors(&self) -> [f64; 2] {
                let $it = self;
                $factors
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
