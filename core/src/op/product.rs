//! The matrix product of `float32` tensors, batched over their leading axes.

use alloc::vec::Vec;

use super::{Backward, Rules, one, signature::*};
use crate::{Result, Shape, Spec, Tensor};

/// Each flag reads the last two axes of that input swapped, which saves gradients a copy.
#[derive(Clone, Copy, Debug, Default)]
pub struct MatMul {
    pub transposed: [bool; 2],
}

impl MatMul {
    /// The batch axes, rows and columns of one input, as the product reads it.
    pub fn matrix(&self, inputs: &[Spec], input: usize) -> (Shape, usize, usize) {
        let shape = inputs[input].shape;
        let first = shape.rank() - 2;
        let (rows, columns) = (shape[first], shape[first + 1]);
        let batch = Shape::new(&shape[..first]).unwrap_or_default();
        if self.transposed[input] { (batch, columns, rows) } else { (batch, rows, columns) }
    }
}

impl Rules for MatMul {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[F32, F32]),
            execution: Execution::KernelWithEpilogue,
            activations: Activations::Made,
            bfloat16: Bfloat16::Any,
            rows: Rows::Multiplied { is_first_transposed: self.transposed[0] },
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let a = inputs[0].shape;
        let b = inputs[1].shape;
        ensure!(a.rank().min(b.rank()) >= 2, Shape, "matrices have two axes, unlike the shapes {a} and {b}");
        let ((a_batch, rows, a_depth), (b_batch, b_depth, columns)) =
            (self.matrix(inputs, 0), self.matrix(inputs, 1));
        ensure!(a_depth == b_depth, Shape, "cannot multiply matrices of shapes {a} and {b}";
            "the first has {a_depth} columns, so the second needs as many rows, not {b_depth}");
        let Some(batch) = a_batch.broadcast(&b_batch) else {
            bail!(Shape, "cannot multiply batches of matrices of shapes {a} and {b}";
                "the axes before the last two must broadcast together");
        };
        one(inputs[0].with_shape(Shape::new([&batch?[..], &[rows, columns]].concat())?))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        let (g, a, b) = (&at.grad()?, &at.inputs[0], &at.inputs[1]);
        let product = |x: &Tensor, x_transposed, y: &Tensor, y_transposed| {
            x.apply_with(Self { transposed: [x_transposed, y_transposed] }, &[y])
        };
        match (input, self.transposed) {
            (0, [false, tb]) => product(g, false, b, !tb),
            (0, [true, tb]) => product(b, tb, g, true),
            // One matrix serves the whole batch, so its gradient is one long product and not a sum of many.
            (_, [false, false]) if b.rank() == 2 => product(&a.as_matrix()?, true, &g.as_matrix()?, false),
            (_, [ta, false]) => product(a, !ta, g, false),
            (_, [ta, true]) => product(g, true, a, ta),
        }
        .map(Some)
    }
}
