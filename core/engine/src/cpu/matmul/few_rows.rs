//! A few rows times a large matrix, as in each step of generating text. The time goes into reading the
//! matrix from main memory, so it is read once, in its own order, and never packed.

use core::ops::Range;

use half::bf16;

use crate::{
    backend::OpCall,
    cpu::{
        Isa, Machine, Operands, Routine,
        fused::{Interpreter, Program},
        simd::{MAX_LANES, prefetch_to_l2},
        slice_at, slice_at_mut,
    },
    dtype::DType,
    error::Result,
    op,
};

pub(super) const MAX_ROWS: usize = 4;
/// A smaller matrix stays in the cache from one call to the next.
pub(super) const MIN_MATRIX_LEN: usize = 1 << 16;
/// The depth is summed in this many parts, each by one task. They fix the order of the additions.
const MAX_PARTS: usize = 16;
const MIN_PART_DEPTH: usize = 32;
/// How far ahead of the reading the matrix is prefetched.
const PREFETCH_BYTES: usize = 8192;

type Lanes<T> = [T; MAX_LANES];

pub(in crate::cpu) struct FewRows {
    rows: usize,
    depth: usize,
    columns: usize,
    /// Whether a line of the matrix in memory is a column.
    is_transposed: bool,
    is_bf16: bool,
    /// The depth of each part. Each has its own results in the scratch.
    part_depth: usize,
    epilogue: Option<Program>,
}

trait Weight: Copy {
    fn widened(self) -> f32;
}

impl Weight for f32 {
    #[inline(always)]
    fn widened(self) -> f32 {
        self
    }
}

impl Weight for bf16 {
    #[inline(always)]
    fn widened(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

impl FewRows {
    pub fn suits(op: &op::MatMul, call: &OpCall) -> bool {
        let (batch, depth, columns) = op.matrix(&call.inputs, 1);
        !op.transposed[0]
            && call.inputs[0].dtype == DType::F32
            && batch.size() == 1
            && depth * columns >= MIN_MATRIX_LEN
            && call.inputs[0].shape.size() <= MAX_ROWS * depth
    }

    pub fn new(op: &op::MatMul, call: &OpCall, epilogue: Option<Program>) -> Self {
        let (_, depth, columns) = op.matrix(&call.inputs, 1);
        let is_transposed = op.transposed[1];
        let part_depth = depth.div_ceil(MAX_PARTS).max(MIN_PART_DEPTH);
        Self {
            rows: call.inputs[0].shape.size() / depth,
            depth,
            columns,
            is_transposed,
            is_bf16: call.inputs[1].dtype == DType::BF16,
            part_depth: if is_transposed { depth } else { part_depth },
            epilogue,
        }
    }

    fn parts(&self) -> usize {
        self.depth.div_ceil(self.part_depth)
    }

    /// Leaves the results at the start of the scratch.
    ///
    /// # Safety
    /// `operands` must be valid, with a matrix of `W`.
    unsafe fn multiply<W: Weight>(&self, machine: &Machine, operands: Operands) {
        let Self {
            rows,
            depth,
            columns,
            ..
        } = *self;
        let len = rows * columns;
        let sums = operands.scratch.cast::<f32>();
        let cycles = rows * depth * columns / 4;
        // SAFETY: both inputs have these lengths. The scratch has `len` floats for each part, of which a
        // task writes only its own part or its own columns.
        unsafe {
            let x = slice_at::<f32>(operands.input(0), 0, rows * depth);
            let matrix = slice_at::<W>(operands.input(1), 0, depth * columns);
            if self.is_transposed {
                return machine.split(columns, MAX_LANES, cycles, &|all| {
                    dispatch!(machine.isa, V => for column in all {
                        let line = &matrix[column * depth..][..depth];
                        for (row, x) in x.chunks_exact(depth).enumerate() {
                            *sums.add(row * columns + column) = dot_product(x, line);
                        }
                    });
                });
            }
            machine.parallel(machine.workers(cycles), self.parts(), &|part, _| {
                let steps = part * self.part_depth..depth.min((part + 1) * self.part_depth);
                self.add_up_lines(
                    machine.isa,
                    x,
                    matrix,
                    steps,
                    slice_at_mut(sums, part * len, len),
                );
            });
            let (total, others) = slice_at_mut(sums, 0, self.parts() * len).split_at_mut(len);
            dispatch!(machine.isa, V => for part in others.chunks_exact(len) {
                total.iter_mut().zip(part).for_each(|(total, term)| *total += term);
            });
        }
    }

    /// The products over these `steps` of the depth.
    fn add_up_lines<W: Weight>(
        &self,
        isa: Isa,
        x: &[f32],
        matrix: &[W],
        steps: Range<usize>,
        sums: &mut [f32],
    ) {
        sums.fill(0.0);
        dispatch!(isa, V => for step in steps {
            let line = &matrix[step * self.columns..][..self.columns];
            let (chunks, rest) = line.as_chunks::<MAX_LANES>();
            for (row, sums) in sums.chunks_exact_mut(self.columns).enumerate() {
                let factor = x[row * self.depth + step];
                let (whole, last) = sums.as_chunks_mut::<MAX_LANES>();
                for (sums, &weights) in whole.iter_mut().zip(chunks.iter().inspect(prefetch_beyond)) {
                    *sums = add_products(*sums, [factor; MAX_LANES], weights);
                }
                last.iter_mut().zip(rest).for_each(|(sum, weight)| *sum += factor * weight.widened());
            }
        });
    }
}

#[inline(always)]
fn prefetch_beyond<W>(chunk: &&[W; MAX_LANES]) {
    prefetch_to_l2(chunk.as_ptr().wrapping_byte_add(PREFETCH_BYTES));
}

#[inline(always)]
fn add_products<W: Weight>(
    mut sums: Lanes<f32>,
    factors: Lanes<f32>,
    weights: Lanes<W>,
) -> Lanes<f32> {
    for lane in 0..MAX_LANES {
        sums[lane] += factors[lane] * weights[lane].widened();
    }
    sums
}

#[inline(always)]
fn dot_product<W: Weight>(x: &[f32], line: &[W]) -> f32 {
    let (chunks, rest) = line.as_chunks::<MAX_LANES>();
    let (factors, last) = x.as_chunks::<MAX_LANES>();
    let mut sums = [0.0; MAX_LANES];
    for (&factors, &weights) in factors.iter().zip(chunks.iter().inspect(prefetch_beyond)) {
        sums = add_products(sums, factors, weights);
    }
    let tail = last
        .iter()
        .zip(rest)
        .map(|(x, weight)| x * weight.widened());
    sums.into_iter().chain(tail).sum()
}

impl Routine for FewRows {
    fn scratch_bytes(&self) -> usize {
        self.parts() * self.rows * self.columns * size_of::<f32>()
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let results = operands.scratch.cast::<f32>();
        let size = [self.rows, self.columns];
        // SAFETY: the matrix has the type that `new` found, and the scratch then holds every result.
        unsafe {
            if self.is_bf16 {
                self.multiply::<bf16>(machine, operands);
            } else {
                self.multiply::<f32>(machine, operands);
            }
            Interpreter::with_optional(
                self.epilogue.as_ref(),
                machine.isa,
                operands.for_epilogue(),
                |epilogue| match epilogue {
                    Some(epilogue) => epilogue.run_rows(0, size, self.columns, results),
                    None => operands
                        .output::<f32>(0)
                        .copy_from_nonoverlapping(results, self.rows * self.columns),
                },
            );
        }
        Ok(())
    }
}
