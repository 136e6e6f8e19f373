//! Matrix multiplication of `float32` tensors, batched over their leading axes.

use alloc::vec::Vec;

use super::{rules::*, *};
use crate::shape::{Shape, Spec};

/// Inputs: two matrices, or batches of them that broadcast together.
#[derive(Clone, Copy, Debug, Default)]
pub struct MatMul {
    /// Each flag reads the last two axes of that input swapped, which saves gradients a copy.
    pub transposed: [bool; 2],
}

impl MatMul {
    /// The batch axes, rows and columns of one input, as the multiplication reads it.
    pub fn matrix(&self, inputs: &[Spec], input: usize) -> (Shape, usize, usize) {
        let shape = inputs[input].shape;
        let [rows, columns] = self.axes(shape.rank(), input);
        let batch = Shape::new(&shape[..shape.rank() - 2]).unwrap_or_default();
        (batch, shape[rows], shape[columns])
    }

    /// The axes of one input that are read as its rows and its columns.
    fn axes(&self, rank: usize, input: usize) -> [usize; 2] {
        if self.transposed[input] {
            [rank - 1, rank - 2]
        } else {
            [rank - 2, rank - 1]
        }
    }
}

impl Rules for MatMul {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self::default());
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "matmul",
            operands: Operands::Each(&[F32, F32]),
            execution: Execution::KernelWithEpilogue,
            activations: Activations::Made,
            bfloat16: Bfloat16::Any,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("transposed", Attribute::Flags(&mut self.transposed))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let a = &inputs[0].sizes;
        let b = &inputs[1].sizes;
        ensure!(
            a.rank() >= 2 && b.rank() >= 2,
            Shape,
            "cannot multiply the shapes {a} and {b} as matrices"
        );
        let [rows, a_depth] = self.axes(a.rank(), 0).map(|axis| a.get(axis));
        let [b_depth, columns] = self.axes(b.rank(), 1).map(|axis| b.get(axis));
        ensure!(
            a_depth.may_equal(&b_depth),
            Shape,
            "cannot multiply matrices of shapes {a} and {b}";
            "the first has {a_depth} columns, so the second needs as many rows, not {b_depth}"
        );
        let a_batch = a.without(a.rank() - 2..a.rank())?;
        let b_batch = b.without(b.rank() - 2..b.rank())?;
        let Some(batch) = a_batch.broadcast(&b_batch).transpose()? else {
            bail!(
                Shape,
                "cannot multiply batches of matrices of shapes {a} and {b}";
                "the axes before the last two must broadcast together"
            );
        };
        one(inputs[0].with_sizes(batch.splice(batch.rank()..batch.rank(), [rows, columns])?))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        let g = &at.grad()?;
        let a = &at.inputs[0];
        let b = &at.inputs[1];
        let matmul =
            |x: &Tensor, y: &Tensor, transposed| x.apply_with(Self { transposed }, &[y]).map(Some);
        match (input, self.transposed) {
            (0, [false, b_transposed]) => matmul(g, b, [false, !b_transposed]),
            (0, [true, b_transposed]) => matmul(b, g, [b_transposed, true]),
            // One matrix serves the whole batch, so its gradient is one long matmul and not a sum
            // of many.
            (_, [false, false]) if b.rank() == 2 => {
                matmul(&a.as_matrix()?, &g.as_matrix()?, [true, false])
            }
            (_, [a_transposed, false]) => matmul(a, g, [!a_transposed, false]),
            (_, [a_transposed, true]) => matmul(g, a, [true, a_transposed]),
        }
    }

    fn along_batch(&self, operands: &[Sharded], result_rank: usize) -> AlongBatch<'_> {
        if result_rank == 2 && self.transposed == [true, false] {
            return AlongBatch::sums(operands);
        }
        if result_rank == 2 {
            return AlongBatch::mixes_if(operands[1].is_sharded || self.transposed[0]);
        }
        AlongBatch::when_broadcast(operands, result_rank)
    }
}
