//! Changing part or all of a tensor. Other handles keep the old values, so memory is written in
//! place only where nothing else can see it.

use alloc::vec::Vec;

use super::compute::{Operand, with_literals};
use crate::{
    dtype::DType,
    error::Result,
    op::{Binary, Function, ScatterAdd},
    shape::Shape,
    tensor::{EngineExt, Tensor, TensorExt},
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
        if engine.is_recording() || self.buffer().is_err() || indices.buffer().is_err() {
            return self.with_unknown_rows(indices, values);
        }
        let replaced = engine
            .arange(0.0, rows as f64, 1.0, DType::I32)?
            .take(indices, 0)?
            .to_vec::<i32>()?;
        let values = values
            .astype(self.dtype())?
            .broadcast_to(shape.splice(0..1, &indices.shape())?)?;
        self.replacing_rows(
            &Vec::from_iter(replaced.iter().map(|&row| row as usize)),
            &values,
        )
    }

    /// [`with_rows`](Self::with_rows) in operations alone, for tensors that have no values yet.
    fn with_unknown_rows(&self, indices: &Self, values: &Self) -> Result<Self> {
        let engine = self.engine();
        let count = indices.sizes().elements();
        // Each row is told its source as a `float32`.
        ensure!(
            count.fixed().is_none_or(|count| count <= 1 << 24),
            Shape,
            "a recorded assignment can pick at most 2^24 places, not {count}";
            "use where"
        );
        if count.fixed() == Some(0) {
            return Ok(self.clone());
        }
        let row = self.sizes().without(0..1)?;
        let values = values
            .astype(self.dtype())?
            .broadcast_to(row.splice(0..0, indices.sizes().iter())?)?
            .reshape_to(row.splice(0..0, [&count])?)?;
        // Taking from the rows' own numbers checks the indices' range.
        let rows = engine
            .count_to(self.size_of(0)?)?
            .take(&indices.flatten()?, 0)?;

        // The sort is stable, so the last of each run of equal rows is the one that wins.
        let order = rows.argsort(0)?;
        let sorted = rows.take(&order, 0)?;
        let next = sorted.pad([[0, 1]], -1.0)?.slice(0, 1..)?;
        let winners = sorted.not_equal(next)?.select(order.add(1.0)?, 0)?;
        let sources = winners.apply_with(
            ScatterAdd {
                axis: 0,
                len: self.size_of(0)?,
            },
            &[&sorted],
        )?;
        let replacements = values.take(&sources.sub(1)?.maximum(0)?.astype(DType::I32)?, 0)?;
        sources
            .greater(0)?
            .lined_up_with(self)?
            .select(replacements, self)
    }

    fn replacing_rows(&self, replaced: &[usize], values: &Self) -> Result<Self> {
        let engine = self.engine();
        let shape = self.shape();
        let rows = shape[0];
        let values = values.reshape_to(shape.with(0, replaced.len())?)?;
        let mut sources: Vec<usize> = (0..rows).collect();
        for (&row, source) in replaced.iter().zip(rows..) {
            sources[row] = source;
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
        let as_rows = tensor.reshape_to(shape.splice(0..axes, &[row_count])?)?;
        *tensor = as_rows.replacing_rows(rows, &values)?.reshape_to(shape)?;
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
