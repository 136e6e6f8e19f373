//! The gradient of a dense layer's weights, `X' * G`, with Adam's update as its epilogue.
//!
//! The update waits on its square roots and divisions, which leave the multipliers idle. So each tile's update is done
//! a row at a time between the multiplications of the next tile.

use super::{panel, streaming::add_products, tiling::MAX_DEPTH};
use crate::{
    backend::OpCall,
    cpu::{
        Isa, Machine, Operands, Routine,
        fused::{BoundAdam, Program},
        simd::{Vector, prefetch_to_write},
    },
    error::Result,
    op,
};

/// The rows of a tile.
pub(super) const ROWS: usize = 8;

/// Narrower vectors have too few registers for both.
pub(super) const LANES: usize = 16;

/// Computes tiles of the gradient, and updates their weights one tile late.
pub(super) struct Pipeline<V> {
    adam: BoundAdam,
    /// The floats in a row of the weights.
    row_len: usize,
    /// The samples, and the floats between them in `X` and in `G`.
    depth: usize,
    strides: [usize; 2],
    /// The last tile, and where it starts among the weights.
    waiting: Option<([[V; 2]; ROWS], usize)>,
}

impl<V: Vector> Pipeline<V> {
    #[inline(always)]
    pub fn new(adam: BoundAdam, row_len: usize, depth: usize, strides: [usize; 2]) -> Self {
        Self {
            adam,
            row_len,
            depth,
            strides,
            waiting: None,
        }
    }

    /// Does the tile whose weights start at `first`. Before each run of multiplications, `prefetch` is given a row of
    /// the tile and the steps in the run.
    ///
    /// # Safety
    /// Each sample must have [`ROWS`] floats at `x` and two vectors at `g`. The tile's weights must be this thread's.
    #[inline(always)]
    pub unsafe fn push(
        &mut self,
        [x, g]: [*const f32; 2],
        first: usize,
        mut prefetch: impl FnMut(usize, usize),
    ) {
        let mut a = [x; ROWS];
        for i in 0..ROWS {
            a[i] = x.wrapping_add(i);
        }
        let run_len = self.depth.div_ceil(ROWS);
        let mut sums = [[V::splat(0.0); 2]; ROWS];
        for row in 0..ROWS {
            let steps = row * run_len..self.depth.min((row + 1) * run_len);
            // SAFETY: the caller guarantees this tile, as an earlier one did the tile that is waiting.
            unsafe {
                self.update_row(row);
                prefetch(row, steps.len());
                add_products(&mut sums, a, g, self.strides, steps);
            }
        }
        self.waiting = Some((sums, first));
    }

    /// # Safety
    /// The last tile's weights must still be this thread's.
    #[inline(always)]
    pub unsafe fn finish(self) {
        for row in 0..ROWS {
            // SAFETY: the caller guarantees the tile.
            unsafe { self.update_row(row) };
        }
    }

    /// # Safety
    /// As for [`finish`](Self::finish).
    #[inline(always)]
    unsafe fn update_row(&self, row: usize) {
        let Some((tile, first)) = &self.waiting else {
            return;
        };
        for j in 0..2 {
            let position = first + row * self.row_len + j * V::LANES;
            // SAFETY: the position is inside the tile.
            unsafe { self.adam.update(position, tile[row][j], V::LANES) };
        }
    }
}

/// A stage's slice of such a gradient, in whole tiles.
pub(in crate::cpu) struct OverlappedAdam {
    rows: usize,
    columns: usize,
    depth: usize,
    /// The floats between the samples in `X`.
    sample_step: usize,
    update: Program,
}

impl OverlappedAdam {
    /// For a slice whose operands are `float32`.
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
    /// `operands` must be valid, and `adam` bound to them.
    #[inline(always)]
    unsafe fn run_with<V: Vector>(&self, operands: Operands, adam: BoundAdam) {
        let [x, g] = [0, 1].map(|input| operands.input::<f32>(input));
        let mut pipeline = Pipeline::<V>::new(
            adam,
            self.columns,
            self.depth,
            [self.sample_step, self.columns],
        );
        // SAFETY: the tiles are whole, and together they are the slice.
        unsafe {
            for column in (0..self.columns).step_by(2 * V::LANES) {
                for first_row in (0..self.rows).step_by(ROWS) {
                    let first = first_row * self.columns + column;
                    pipeline.push([x.add(first_row), g.add(column)], first, |row, _| {
                        // Other threads have read the weights since they last changed.
                        let weights = adam.new_weights().add(first + row * self.columns);
                        prefetch_to_write(weights);
                        prefetch_to_write(weights.add(V::LANES));
                    });
                }
            }
            pipeline.finish();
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
