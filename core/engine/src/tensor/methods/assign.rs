//! Changing part or all of a tensor. Other handles keep the old values, so memory is written in
//! place only where nothing else can see it.

use alloc::vec::Vec;

use super::compute::{Operand, with_literals};
use crate::{
    dtype::DType,
    error::Result,
    op::{Binary, Function},
    shape::Shape,
    tensor::{EngineExt, Tensor},
};

/// Below this many bytes, reusing memory saves no time.
const WORTH_REUSING: usize = 1 << 16;

impl Tensor {
    /// A copy in which the rows that `indices` name are `values`, broadcast to fit.
    /// Where an index repeats, its last value wins.
    pub fn with_rows(&self, indices: &Self, values: &Self) -> Result<Self> {
        let engine = self.engine();
        let shape = self.shape();
        let rows = shape[shape.axis(0)?];
        self.buffer()?;
        let replaced = engine
            .arange(0.0, rows as f64, 1.0, DType::I32)?
            .take(indices, 0)?
            .to_vec::<i32>()?;
        let values = values
            .astype(self.dtype())?
            .broadcast_to(shape.splice(0..1, &indices.shape())?)?;
        let values = values.reshape_to(shape.with(0, replaced.len())?)?;

        let mut sources: Vec<usize> = (0..rows).collect();
        for (&row, source) in replaced.iter().zip(rows..) {
            sources[row as usize] = source;
        }
        let sources = engine.tensor_from_fn([rows], DType::I32, |row| sources[row] as f64)?;
        Self::concatenate(&[self.clone(), values], 0)?.take(&sources, 0)
    }
}

/// Makes `tensor` into `function(tensor, other)`, as `+=` does.
pub fn binary_assign(tensor: &mut Tensor, function: Binary, other: Operand) -> Result<()> {
    // Integer arithmetic can overflow, which must leave the tensor as it was.
    let is_alone = tensor.spec().bytes() >= WORTH_REUSING
        && tensor.dtype().is_float()
        && tensor.is_only_handle();
    let engine = tensor.engine();
    let (op, inputs) = with_literals(
        engine,
        Function::Binary(function),
        &[Operand::from(&*tensor), other],
    )?;
    let inputs = Vec::from_iter(&inputs);
    let is_reusable = is_alone
        && inputs
            .iter()
            .all(|input| input.engine() == engine && input.is_plain())
        && !engine.is_following_operations()
        && op.outputs(&[inputs[0].ty(), inputs[inputs.len() - 1].ty()][..inputs.len()])?[0]
            == *tensor.ty();
    *tensor = if is_reusable {
        engine.run_in_place(&op, &inputs)?
    } else {
        engine.apply(op, &inputs)?
    };
    Ok(())
}

/// Replaces rows of `tensor` with those of `values`, at a cost that follows the rows.
///
/// A row is all that lies beyond the first `axes` axes, and `rows` are row-major positions among
/// those. `values` is broadcast to `picked` followed by a row's shape.
///
/// # Panics
/// If the tensor has no such rows, or `picked` has another number of elements than there are
/// `rows`.
pub fn set_rows(
    tensor: &mut Tensor,
    axes: usize,
    rows: &[usize],
    picked: Shape,
    values: &Tensor,
) -> Result<()> {
    let engine = tensor.engine().clone();
    let shape = tensor.shape();
    let [_, row_count, row_size] = shape.around(0..axes);
    assert!(picked.size() == rows.len() && rows.iter().all(|&row| row < row_count));
    engine.check_owns(values.engine())?;
    tensor.buffer()?;
    let values = values
        .astype(tensor.dtype())?
        .broadcast_to(shape.splice(0..axes, &picked)?)?;
    if engine.is_following_operations() || values.buffer().is_err() {
        let indices = engine.tensor_from_fn(picked, DType::I32, |index| rows[index] as f64)?;
        let as_rows = tensor.reshape_to(shape.splice(0..axes, &[row_count])?)?;
        *tensor = as_rows.with_rows(&indices, &values)?.reshape_to(shape)?;
        return Ok(());
    }

    let target = if tensor.is_only_handle() {
        tensor.buffer()?.clone()
    } else {
        tensor.stop_gradient()?.buffer()?.clone()
    };
    let row_bytes = row_size * tensor.dtype().size();
    let mut done = 0;
    for run in rows.chunk_by(|row, next| row + 1 == *next) {
        target.copy_from(
            run[0] * row_bytes,
            values.buffer()?,
            done * row_bytes,
            run.len() * row_bytes,
        )?;
        done += run.len();
    }
    let changed = Tensor::of_buffer(&engine, tensor.spec(), target);
    let is_from_variables = tensor.has_provenance() || values.has_provenance();
    *tensor = if is_from_variables {
        changed.with_lost_provenance()
    } else {
        changed
    };
    Ok(())
}
