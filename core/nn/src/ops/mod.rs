//! The functions of `keras.ops` and `keras.random` that are not methods of [`Tensor`].
//!
//! Each is composed of the engine's operations, so it has a gradient, runs on every device, is
//! fused in a plan and is saved with a model. An axis counts from the end when it is negative.
//!
//! ```
//! # use nnscript_nn::{ops, prelude::*};
//! let x = Engine::cpu().tensor([2, 3], &[1.0f32, 5.0, 3.0, 4.0, 2.0, 6.0])?;
//! let (_, positions) = ops::top_k(&x, 1)?;
//! assert_eq!(positions.to_vec::<i32>()?, [1, 2]);
//! assert_eq!(ops::einsum("ij,ij->i", &[x.clone(), x])?.to_vec::<f32>()?, [35.0, 56.0]);
//! # Ok::<(), Error>(())
//! ```

mod arrange;
mod attention;
mod einsum;
mod elementwise;
mod images;
mod indexing;
mod random;
mod reduce;

pub use arrange::*;
pub use attention::*;
pub(crate) use einsum::Equation;
pub use einsum::{dot, einsum, outer, tensordot};
pub use elementwise::*;
pub use images::*;
pub use indexing::*;
pub use random::*;
pub use reduce::*;

use crate::{Result, Tensor};

/// The size of `axis`, for a `function` whose steps depend on it.
fn known_size(x: &Tensor, axis: isize, function: &str) -> Result<usize> {
    let Some(size) = x.size_of(axis)?.fixed() else {
        bail!(
            Shape,
            "{function} needs to know the size of axis {axis} of {}",
            x.sizes();
            "give that size in the Input"
        );
    };
    Ok(size as usize)
}
