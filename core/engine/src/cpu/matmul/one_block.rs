//! A slice of a small dense layer's matmul, which is one call of the microkernel. Its few rows use each weight too few
//! times to pay for packing, so the weights are read where they lie if they are in whole vectors.

use super::{
    panel::{self, Gemm, Matrix, Rows, Run},
    tiling::MAX_DEPTH,
};
use crate::{
    backend::OpCall,
    cpu::{
        Isa, Machine, Operands, Routine,
        fused::{InRegisters, Program},
    },
    error::Result,
    op,
};

/// With more rows than this, packing pays.
const MAX_ROWS: usize = 64;

pub(in crate::cpu) struct OneBlock {
    rows: usize,
    depth: usize,
    columns: usize,
    is_transposed: bool,
    /// Zero if the weights are read in place.
    packed_len: usize,
    epilogue: Option<Program>,
}

impl OneBlock {
    /// For a slice whose operands are `float32`.
    pub fn suits(isa: Isa, op: &op::MatMul, slice: &OpCall, epilogue: Option<&Program>) -> bool {
        let (_, depth, columns) = op.matrix(&slice.inputs, 1);
        isa != Isa::Portable
            && !op.transposed[0]
            && depth <= MAX_DEPTH
            && slice.inputs[0].shape.size() <= MAX_ROWS * depth
            && epilogue.is_none_or(|epilogue| epilogue.fits_registers(columns))
    }

    pub fn new(isa: Isa, op: &op::MatMul, slice: &OpCall, epilogue: Option<Program>) -> Self {
        let (_, depth, columns) = op.matrix(&slice.inputs, 1);
        let is_transposed = op.transposed[1];
        let is_packed = is_transposed || !columns.is_multiple_of(isa.lanes());
        Self {
            rows: slice.inputs[0].shape.size() / depth,
            depth,
            columns,
            is_transposed,
            packed_len: if is_packed {
                panel::packed_len(isa, depth, columns)
            } else {
                0
            },

            epilogue,
        }
    }
}

impl Routine for OneBlock {
    fn scratch_bytes(&self) -> usize {
        self.packed_len * size_of::<f32>()
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let isa = machine.isa;
        let Self { depth, columns, .. } = *self;
        let weights = operands.input::<f32>(1);
        let finish = self
            .epilogue
            .as_ref()
            .map_or(InRegisters::Nothing, |epilogue| {
                epilogue
                    .in_registers(operands.for_epilogue(), columns)
                    .expect("it suits")
            });
        let rows = Rows {
            groups: 1,
            per_group: self.rows,
            a: operands.input(0),
            a_steps: [0, depth],
            c: operands.output(0),
            c_steps: [0, columns],
        };
        let packed = operands.scratch.cast::<f32>();
        let runs = [Run {
            a: 0,
            b: 0,
            len: depth,
        }];
        let mut gemm = Gemm {
            finish,
            ..Gemm::packed(isa, &runs, packed, depth, columns)
        };
        // SAFETY: weights that are read in place are whole vectors, and the scratch has room for any others.
        unsafe {
            if self.packed_len == 0 {
                gemm.b = weights;
                gemm.b_step = columns;
                gemm.is_b_spread = true;
                gemm.panel_step = panel::width(isa);
            } else {
                let mut from = Matrix {
                    first: weights,
                    row_step: columns,
                    column_step: 1,
                };
                if self.is_transposed {
                    (from.row_step, from.column_step) = (1, depth);
                }
                panel::pack(isa, from, depth, columns, packed, depth);
            }
            gemm.run(isa, &rows);
        }
        Ok(())
    }
}
