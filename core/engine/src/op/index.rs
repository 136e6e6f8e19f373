//! Operations steered by the values of a tensor of indices.
//!
//! Indices may have any type. Their kernels fail on one that is fractional or out of range.

use alloc::vec::Vec;

use super::{rules::*, *};
use crate::dtype::DType;

/// Picks entries of one axis. Inputs: the tensor, the indices.
#[derive(Clone, Debug)]
pub struct Take {
    /// That axis.
    pub axis: usize,
    /// Whether a negative index counts from the end, or is an error.
    pub from_end: bool,
}

impl Rules for Take {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self {
            axis: 0,
            from_end: true,
        });
        offer(Self {
            axis: 0,
            from_end: false,
        });
    }

    fn signature(&self) -> Signature {
        Signature {
            name: if self.from_end { "take" } else { "lookup" },
            operands: Operands::Each(&[ANY, ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("axis", Attribute::Index(&mut self.axis))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        check_axis(inputs[0], self.axis)?;
        one(inputs[0].with_sizes(
            inputs[0]
                .sizes
                .splice(self.axis..self.axis + 1, inputs[1].sizes.iter())?,
        ))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        if input == 1 {
            return Ok(None);
        }
        let scatter = ScatterAdd {
            axis: self.axis,
            len: at.inputs[0].sizes().get(self.axis),
        };
        at.grad()?
            .astype(DType::F32)?
            .apply_with(scatter, &[&at.inputs[1]])
            .map(Some)
    }

    fn along_batch(&self, operands: &[Sharded], _: usize) -> AlongBatch<'_> {
        let [table, indices] = [operands[0].is_sharded, operands[1].is_sharded];
        AlongBatch::mixes_if(table && (self.axis == 0 || indices))
    }
}

/// The reverse of [`Take`]: adds each entry into an axis of zeros. Inputs: the values, the indices.
#[derive(Clone, Debug)]
pub struct ScatterAdd {
    /// That axis.
    pub axis: usize,
    /// Its size.
    pub len: Size,
}

impl Rules for ScatterAdd {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self {
            axis: 0,
            len: 0.into(),
        });
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "scatter_add",
            operands: Operands::Each(&[F32, ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("axis", Attribute::Index(&mut self.axis))?;
        visit("length", Attribute::Size(&mut self.len))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let values = &inputs[0].sizes;
        let indices = &inputs[1].sizes;
        let fits =
            self.axis <= values.rank() && values.without(0..self.axis)?.may_start_with(indices);
        ensure!(
            fits,
            Shape,
            "values of shape {values} do not match indices of shape {indices} from axis {}",
            self.axis
        );
        one(inputs[0]
            .with_sizes(values.splice(self.axis..self.axis + indices.rank(), [&self.len])?))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        if input == 1 {
            return Ok(None);
        }
        at.grad()?
            .apply_with(
                Take {
                    axis: self.axis,
                    from_end: true,
                },
                &[&at.inputs[1]],
            )
            .map(Some)
    }

    fn along_batch(&self, operands: &[Sharded], _: usize) -> AlongBatch<'_> {
        if self.axis == 0 {
            return AlongBatch::sums(operands);
        }
        AlongBatch::mixes_if(operands[1].is_sharded)
    }
}

/// Replaces some rows of a table. Inputs: the table, an `int32` place for each new row, and those rows.
///
/// A row whose place is outside the table is left out, and no two may have the same place. Where the table is a
/// variable that the result is assigned to, a plan writes only those rows.
#[derive(Clone, Debug)]
pub struct PutRows;

impl Rules for PutRows {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self);
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "put_rows",
            operands: Operands::Each(&[ANY, Some(DType::I32), ANY]),
            execution: Execution::Kernel,
            activations: Activations::None,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, _: Visit) -> Result<()> {
        Ok(())
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let [table, places, rows] = [0, 1, 2].map(|input| inputs[input].spec());
        let fits = places.shape.rank() == 1
            && table.shape.rank() > 0
            && rows == table.with_shape(table.shape.with(0, places.shape[0])?);
        ensure!(
            fits,
            Shape,
            "{rows} are not rows of {table} for the places {places}"
        );
        one(inputs[0].clone())
    }

    fn gradient(&self, _: &Backward, _: usize) -> Result<Option<Tensor>> {
        bail!(Argument, "put_rows has no gradient")
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::mixes_if(true)
    }
}

/// This many rows, from a position that is itself a tensor. Inputs: the tensor, the position.
#[derive(Clone, Debug)]
pub struct RowsAt(pub usize);

impl Rules for RowsAt {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self(0));
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "rows_at",
            operands: Operands::Each(&[ANY, ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("count", Attribute::Index(&mut self.0))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let from = &inputs[0].sizes;
        let start = inputs[1].shape();
        let count = self.0;
        ensure!(
            start.size() == 1,
            Shape,
            "the first row must be one number, but it has shape {start}"
        );
        ensure!(
            from.shape().first().is_some_and(|&rows| count <= rows),
            Shape,
            "the shape {from} does not have {count} rows"
        );
        one(inputs[0].with_sizes(from.with(0, count)?))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        if input == 1 {
            return Ok(None);
        }
        let g = at.grad()?.astype(DType::F32)?;
        let rows = g.engine().count_to(self.0)?.add(at.inputs[1].flatten()?)?;
        g.apply_with(
            ScatterAdd {
                axis: 0,
                len: at.inputs[0].sizes().get(0),
            },
            &[&rows],
        )
        .map(Some)
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::Mixes
    }
}

/// Turns class ids into rows of this many zeros with a single one.
#[derive(Clone, Debug)]
pub struct OneHot(pub Size);

impl Rules for OneHot {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self(1.into()));
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "one_hot",
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("count", Attribute::Size(&mut self.0))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        ensure!(
            self.0.fixed().is_none_or(|classes| classes > 0),
            Argument,
            "one-hot rows need at least one class"
        );
        let rank = inputs[0].rank();
        one(TensorType {
            sizes: inputs[0].sizes.splice(rank..rank, [&self.0])?,
            dtype: DType::F32,
        })
    }

    fn gradient(&self, _: &Backward, _: usize) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::RowByRow
    }
}
