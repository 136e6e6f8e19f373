//! The gradient of a lookup as the few rows that it has, so that a plan need never make it whole.

use crate::{
    dtype::DType,
    error::Result,
    op::{Op, PutRows, ScatterAdd, Sort, apply},
    tensor::{Tensor, TensorExt},
};

/// A table must have this many rows for each that is looked up, or going over all of it is as quick as sorting.
const MIN_ROWS_PER_LOOKUP: usize = 4;

/// A gradient that is zero in all but a few rows.
pub struct SparseRows {
    /// Where each row belongs, as `int32`. No place comes twice, and those that are left over are -1.
    pub places: Tensor,
    /// The rows, with the bits that they have in the whole gradient.
    pub rows: Tensor,
}

impl SparseRows {
    /// `None` unless `gradient` is that of one lookup in a large table, and is being recorded.
    pub fn of(gradient: &Tensor) -> Result<Option<Self>> {
        let engine = gradient.engine();
        let operands = match engine
            .0
            .recording
            .borrow()
            .as_ref()
            .and_then(|recording| recording.maker_of(gradient))
        {
            Some((Op::ScatterAdd(ScatterAdd { axis: 0, len }), operands))
                if len.fixed() == gradient.shape().first().map(|&len| len as i64) =>
            {
                operands
            }
            _ => return Ok(None),
        };
        let shape = gradient.shape();
        let count = operands[1].size();
        let is_worthwhile =
            operands[1].sizes().is_fixed() && count > 1 && count <= shape[0] / MIN_ROWS_PER_LOOKUP;
        if !is_worthwhile || i32::try_from(shape[0]).is_err() {
            return Ok(None);
        }
        let ids = operands[1].flatten()?.astype(DType::I32)?;
        let ids = ids.less(0)?.select(ids.add(shape[0] as i64)?, &ids)?;

        // Each different id gets the next slot, in rising order.
        let [sorted, order] =
            <[Tensor; 2]>::try_from(apply(engine, Sort, &[&ids])?).expect("a sort has two outputs");
        let is_first = sorted.not_equal(sorted.slice(0, ..-1)?.pad([[1, 0]], -1.0)?)?;
        let slots = is_first.astype(DType::I32)?.cumsum(0)?.sub(1)?;
        let none = engine.full([count], -1.0, DType::I32)?;
        let places = none.apply_with(PutRows, &[&is_first.select(&slots, -1)?, &sorted])?;
        let slot_of_each = none.apply_with(PutRows, &[&order, &slots])?;
        let sum = ScatterAdd {
            axis: 0,
            len: count.into(),
        };
        let rows = operands[0]
            .reshape_to(shape.with(0, count)?)?
            .apply_with(sum, &[&slot_of_each])?;
        Ok(Some(Self { places, rows }))
    }

    /// The rows of `table` that it has a gradient for.
    pub fn take(&self, table: &Tensor) -> Result<Tensor> {
        table.take(&self.places, 0)
    }

    /// `table` with those rows replaced.
    pub fn put(&self, table: &Tensor, rows: &Tensor) -> Result<Tensor> {
        table.apply_with(PutRows, &[&self.places, rows])
    }
}
