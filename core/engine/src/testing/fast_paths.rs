//! Which of the CPU's hand-written loops a plan takes. They match the arithmetic of an optimizer,
//! so the crate that has the optimizers tests that they still do.

use alloc::vec::Vec;

use crate::{
    cpu::{self, fast_path::FastPath},
    error::Result,
    plan::{record_fixed, work_of},
    shape::Spec,
    tensor::{Engine, Tensor},
};

/// The shortest bias that has a fast path.
pub const MIN_BIAS_LEN: usize = cpu::fast_path::MIN_BIAS_LEN;
/// The rows of a matmul's register tile.
pub const TILE_ROWS: usize = cpu::TILE_ROWS;
/// The floats beyond which an operand is prefetched.
pub const L2_FLOATS: usize = cpu::L2_FLOATS;

/// How often a plan of `function` takes the fast path of a bias, of a ReLU's gradient and of Adam.
pub fn taken(
    engine: &Engine,
    inputs: &[Spec],
    function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<[usize; 3]> {
    let mut taken = [0; 3];
    for work in work_of(&record_fixed(engine, inputs, function)?) {
        match work.fusion().and_then(FastPath::find) {
            Some(FastPath::Bias { .. }) => taken[0] += 1,
            Some(FastPath::ReluGradient { .. }) => taken[1] += 1,
            Some(FastPath::Adam(_)) => taken[2] += 1,
            None => {}
        }
    }
    Ok(taken)
}
