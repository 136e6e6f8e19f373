//! Every kernel against a plain `f64` reference, on awkward sizes, for each set of instructions.

mod elementwise;
mod matmul;

mod movement;
mod pairs;
mod random;
pub(super) mod reductions;
pub(super) mod sweep;

use alloc::{vec, vec::Vec};

use crate::{Engine, Tensor, Variable, dtype::DType, error::Result, ext::TensorExt, testing::*};

/// Around the edges of vectors, tiles and strips.
const AWKWARD: &[usize] = &[1, 2, 3, 5, 6, 7, 8, 9, 13, 16, 17, 31, 33, 64, 65];

/// A shape of up to four axes and at most about `most` elements.
fn awkward_shape(rng: &mut Rng, most: usize) -> Vec<usize> {
    let mut shape: Vec<usize> = Vec::new();
    for _ in 0..=rng.below(4) {
        let size = if rng.below(8) == 0 {
            100 + rng.below(2000)
        } else {
            rng.pick(AWKWARD)
        };
        shape.push(size.min(most / shape.iter().product::<usize>()).max(1));
    }
    shape
}

/// The result of `function`, and each input's gradient when the result's is `upstream`.
pub(super) fn with_gradients(
    inputs: &[Tensor],
    upstream: &Tensor,
    function: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let variables = inputs
        .iter()
        .map(Variable::new)
        .collect::<Result<Vec<_>>>()?;
    let (_, gradients) = upstream.engine().value_and_grad(&variables, || {
        function(
            &variables
                .iter()
                .map(Variable::value)
                .collect::<Result<Vec<_>>>()?,
        )?
        .mul(upstream)?
        .sum()
    })?;
    Ok([vec![function(inputs)?], gradients].concat())
}

/// Small whole numbers, which every type holds.
fn whole_numbers(engine: &Engine, rng: &mut Rng, shape: &[usize], dtype: DType) -> Result<Tensor> {
    engine.tensor_from_fn(shape, dtype, |_| {
        rng.below(if dtype == DType::Bool { 2 } else { 100 }) as f64
    })
}
