//! A slice of the gradient of a small dense layer's weights, `X' * G`, with Adam's update as its epilogue.
//!
//! The update waits on its square roots and divisions, which leave the multipliers idle. So each tile's update is done
//! a row at a time between the multiplications of the next tile.

use super::{panel, streaming::add_products, tiling::MAX_DEPTH};
use crate::{
    backend::OpCall,
    cpu::{
        CACHE_LINE_FLOATS, Isa, Machine, Operands, Routine,
        fused::{BoundAdam, Program},
        simd::{Vector, prefetch_to_l2, prefetch_to_write},
    },
    error::Result,
    op,
};

/// The rows of a tile.
const ROWS: usize = 8;

/// Narrower vectors have too few registers for both.
const LANES: usize = 16;

pub(in crate::cpu) struct OverlappedAdam {
    rows: usize,
    columns: usize,
    depth: usize,
    /// The floats between the samples in `X`.
    sample_step: usize,
    update: Program,
}

/// A tile of the gradient, and where it starts among the weights.
type Waiting<V> = ([[V; 2]; ROWS], usize);

impl OverlappedAdam {
    pub fn suits(isa: Isa, op: &op::MatMul, slice: &OpCall, update: &Program) -> bool {
        let (_, rows, depth) = op.matrix(&slice.inputs, 0);
        let (_, _, columns) = op.matrix(&slice.inputs, 1);
        isa.lanes() == LANES
            && op.transposed == [true, false]
            && update.is_adam_epilogue()
            && rows.is_multiple_of(ROWS)
            && columns.is_multiple_of(panel::width(isa))
            && depth <= MAX_DEPTH
    }

    pub fn new(slice: &OpCall, whole: &OpCall, update: Program) -> Self {
        Self {
            rows: slice.inputs[0].shape[1],
            columns: slice.inputs[1].shape[1],
            depth: slice.inputs[0].shape[0],
            sample_step: whole.inputs[0].shape[1],
            update,
        }
    }

    /// # Safety
    /// The tile's weights must be this thread's.
    #[inline(always)]
    unsafe fn update_row<V: Vector>(
        &self,
        adam: &BoundAdam,
        (tile, first): &Waiting<V>,
        row: usize,
    ) {
        for j in 0..2 {
            // SAFETY: the row is inside the tile.
            unsafe {
                adam.update(
                    first + row * self.columns + j * V::LANES,
                    tile[row][j],
                    V::LANES,
                )
            };
        }
    }

    /// # Safety
    /// `operands` must be valid.
    #[inline(always)]
    unsafe fn run_with<V: Vector>(&self, operands: Operands, adam: BoundAdam) {
        let [x, g] = [0, 1].map(|input| operands.input::<f32>(input));
        // Other threads have made most of the samples.
        for line in (0..self.depth * self.columns).step_by(CACHE_LINE_FLOATS) {
            prefetch_to_l2(g.wrapping_add(line));
        }
        let run_len = self.depth.div_ceil(ROWS);
        let mut waiting: Option<Waiting<V>> = None;
        // SAFETY: the tiles are whole, and together they are the slice.
        unsafe {
            for first_row in (0..self.rows).step_by(ROWS) {
                let mut a = [x; ROWS];
                for i in 0..ROWS {
                    a[i] = x.add(first_row + i);
                }
                if first_row.is_multiple_of(CACHE_LINE_FLOATS) {
                    for sample in 0..self.depth {
                        prefetch_to_l2(
                            a[0].wrapping_add(sample * self.sample_step + CACHE_LINE_FLOATS),
                        );
                    }
                }
                for column in (0..self.columns).step_by(2 * V::LANES) {
                    let first = first_row * self.columns + column;
                    let mut sums = [[V::splat(0.0); 2]; ROWS];
                    for row in 0..ROWS {
                        if let Some(waiting) = &waiting {
                            self.update_row(&adam, waiting, row);
                        }
                        // Other threads have read the weights since they last changed.
                        let weights = adam.new_weights().add(first + row * self.columns);
                        prefetch_to_write(weights);
                        prefetch_to_write(weights.add(V::LANES));
                        let steps = row * run_len..self.depth.min((row + 1) * run_len);
                        add_products(
                            &mut sums,
                            a,
                            g.add(column),
                            [self.sample_step, self.columns],
                            steps,
                        );
                    }
                    waiting = Some((sums, first));
                }
            }
            if let Some(waiting) = &waiting {
                for row in 0..ROWS {
                    self.update_row(&adam, waiting, row);
                }
            }
        }
    }
}

impl Routine for OverlappedAdam {
    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        // SAFETY: the operands are valid, and the program is Adam's.
        unsafe {
            let adam = self
                .update
                .as_adam(operands.for_epilogue())
                .expect("it suits");
            dispatch!(machine.isa, V => if V::LANES == LANES { self.run_with::<V>(operands, adam) });
        }
        Ok(())
    }
}
