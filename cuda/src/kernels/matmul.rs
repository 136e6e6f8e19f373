//! Matmul, and convolution as an implicit GEMM, whose matrix of patches is never written to memory.

use nnscript_engine::backend::{Fusion, Load, OpCall};
use nnscript_engine::op::{MatMul, Slide};
use nnscript_engine::{DType, Result, Shape, Window, bf16};

use super::fused::{Program, store_only};
use super::operands::{Operand, Phase, Stored};
use super::tiling::{
    GemmSize, LARGE, MEDIUM, NARROW, SMALL, TENSOR_LARGE, TENSOR_MEDIUM, Tiling, WIDE,
};
use super::{Broadcast, Job};
use crate::launch::{Arguments, Divisor};

pub struct Gemm {
    /// The kernel's name, less its tile.
    pub kind: &'static str,
    pub operands: [Operand; 2],
    pub sizes: GemmSize,
    /// Whether both operands are rounded to `bfloat16`.
    pub is_rounded: bool,
}

impl Gemm {
    fn is_on_tensor_cores(&self, job: &Job) -> bool {
        self.is_rounded && job.card.has_tensor_cores
    }

    pub fn tiling(&self, job: &Job, may_split: bool) -> Tiling {
        let depth = self.sizes.depth;
        let is_plain = self.operands.iter().all(Operand::is_plain);
        let mut tiles = match (self.is_on_tensor_cores(job), self.kind) {
            (true, "matmul_tt") => vec![&TENSOR_MEDIUM],
            (true, _) => vec![&TENSOR_LARGE, &TENSOR_MEDIUM],
            (false, "matmul_tt") => vec![&MEDIUM],
            (false, "matmul_nn" | "matmul_nt") => vec![&MEDIUM, &SMALL, &NARROW, &WIDE],
            (false, _) => vec![&MEDIUM, &SMALL, &NARROW],
        };
        if is_plain && self.kind != "matmul_tt" && depth > 0 && depth.is_multiple_of(LARGE.depth) {
            tiles.push(&LARGE);
        }
        Tiling::best(job.card, self.sizes, &tiles, may_split)
    }

    /// Hands each part's results to `epilogue`, one part after another.
    pub fn launch(&self, job: &mut Job, tiling: &Tiling, epilogue: &Program) -> Result<()> {
        let Tiling {
            tile,
            parts,
            part_depth,
        } = tiling;
        let GemmSize {
            rows,
            columns,
            depth,
            ..
        } = self.sizes;
        let vector = if self.is_on_tensor_cores(job) { 8 } else { 4 };
        let mut arguments = Arguments::default();
        for operand in &self.operands {
            arguments.push(operand.arguments(self.is_rounded, vector));
        }
        for count in [
            columns.div_ceil(tile.columns),
            rows.div_ceil(tile.rows),
            *parts,
        ] {
            arguments.push(Divisor(count));
        }
        for size in [rows, columns, depth, *part_depth, self.sizes.len()] {
            arguments.push(size as u32);
        }
        let kernel = format!("{}_{}", self.kind, tile.name);
        let shared_bytes = tile.buffer_bytes.max(tile.stage_bytes);
        job.launch_with(
            kernel,
            tiling.blocks(self.sizes),
            shared_bytes,
            arguments,
            epilogue,
        )
    }
}

/// As on the CPU, `float32` values that meet weights stored as `bfloat16` stay exact in a product smaller than this.
const MIN_ROUNDED: GemmSize = GemmSize {
    batch: 1,
    rows: 5,
    columns: 16,
    depth: 32,
};

fn has_bfloat16(call: &OpCall) -> bool {
    call.inputs.iter().any(|input| input.dtype == DType::BF16)
}

/// The epilogue that a GEMM was given, or else the one that stores its results.
fn program(call: &OpCall, epilogue: Option<&Fusion>) -> Program {
    let result = call.outputs[0];
    let plain = store_only(result.shape.size(), result.dtype);
    Program::of_work(
        epilogue.unwrap_or(&plain),
        result.shape[result.shape.rank() - 1],
        call.inputs.len(),
    )
}

impl Job {
    /// The two inputs of a GEMM. Tensor cores are fed by copies that cannot convert, so if the product
    /// `is_rounded`, one in `float32` is rounded into the scratch first.
    fn factors(&mut self, call: &OpCall, is_rounded: bool) -> Result<[Stored; 2]> {
        let mut factors = [0, 1].map(|input| Stored::input(call, input));
        if is_rounded
            && self.card.has_tensor_cores
            && let Some(wide) = factors
                .iter_mut()
                .find(|factor| factor.spec.dtype == DType::F32)
        {
            let len = wide.spec.shape.size();
            let mut rounding = store_only(len, DType::BF16);
            rounding.terms.clear();
            rounding.load(Load::new(wide.spec, wide.spec.shape));
            let rounded = self.reserve::<bf16>(len);
            self.fusion(
                Program::new(&rounding, len, |_| wide.data, |_| rounded),
                len,
            )?;
            wide.data = rounded;
            wide.spec.dtype = DType::BF16;
        }
        Ok(factors)
    }

    fn gemm(&mut self, gemm: Gemm, epilogue: &Program) -> Result<()> {
        let tiling = gemm.tiling(self, true);
        if tiling.parts == 1 {
            return gemm.launch(self, &tiling, epilogue);
        }
        let len = gemm.sizes.len();
        let parts = self.reserve::<f32>(tiling.parts * len);
        gemm.launch(self, &tiling, &Program::writing(parts, gemm.sizes.columns))?;
        self.sum_parts(parts, tiling.parts, len, epilogue)
    }

    pub(super) fn matmul(
        &mut self,
        op: &MatMul,
        call: &OpCall,
        epilogue: Option<&Fusion>,
    ) -> Result<()> {
        let (a_batch, mut rows, depth) = op.matrix(&call.inputs, 0);
        let (b_batch, _, columns) = op.matrix(&call.inputs, 1);
        let result = call.outputs[0].shape;
        let mut batch = Shape::new(&result[..result.rank() - 2])?;
        if b_batch.size() == 1 && !op.transposed[0] {
            // Every matrix of the batch meets the same B, so the batch is one tall matrix.
            rows *= batch.size();
            batch = Shape::SCALAR;
        }
        let is_small =
            rows < MIN_ROUNDED.rows || columns < MIN_ROUNDED.columns || depth < MIN_ROUNDED.depth;
        let stays_exact =
            is_small && !call.is_mixed_precision && call.inputs[0].dtype == DType::F32;
        let is_rounded = has_bfloat16(call) && !stays_exact;
        let factors = self.factors(call, is_rounded)?;
        let operands = [(0, a_batch, [rows, depth]), (1, b_batch, [depth, columns])].map(
            |(input, own, mut sizes)| {
                if op.transposed[input] {
                    sizes.reverse();
                }
                let batches = if batch.size() == 1 {
                    Broadcast::none()
                } else {
                    Broadcast::new(&own, &batch)
                };
                let Stored { data, spec } = factors[input];
                Operand::matrices(data, spec.dtype, sizes, sizes[1], batches)
            },
        );
        let kind = match op.transposed {
            [false, false] => "matmul_nn",
            [false, true] => "matmul_nt",
            [true, false] => "matmul_tn",
            [true, true] => "matmul_tt",
        };
        let sizes = GemmSize {
            batch: batch.size(),
            rows,
            columns,
            depth,
        };
        self.gemm(
            Gemm {
                kind,
                is_rounded,
                operands,
                sizes,
            },
            &program(call, epilogue),
        )
    }

    pub(super) fn conv(
        &mut self,
        window: &Window,
        call: &OpCall,
        epilogue: Option<&Fusion>,
    ) -> Result<()> {
        let [images, kernel] = self.factors(call, has_bfloat16(call))?;
        let operands = [
            Operand::patches(images, Slide::both(window, &images.spec.shape)),
            Operand::flat(kernel),
        ];
        let sizes = GemmSize {
            batch: 1,
            rows: operands[0].outers,
            columns: call.outputs[0].shape[3],
            depth: operands[1].outers,
        };
        self.gemm(
            Gemm {
                kind: "conv",
                is_rounded: has_bfloat16(call),
                operands,
                sizes,
            },
            &program(call, epilogue),
        )
    }

    /// With strides, each pixel meets only some of the taps. So there is a GEMM for each phase, over only those.
    pub(super) fn conv_input_gradient(
        &mut self,
        window: &Window,
        call: &OpCall,
        epilogue: Option<&Fusion>,
    ) -> Result<()> {
        let [gradient, kernel] = self.factors(call, has_bfloat16(call))?;
        let [down, across] = Slide::both(window, &call.outputs[0].shape);
        let columns = call.outputs[0].shape[3];
        let epilogue = program(call, epilogue);
        for phases in
            Phase::all(down).flat_map(|down| Phase::all(across).map(move |across| [down, across]))
        {
            let patches = Operand::phase_patches(gradient, phases, columns);
            let (filters, depth) = Operand::filters(kernel, phases);
            let gemm = Gemm {
                kind: "conv_input",
                is_rounded: has_bfloat16(call),
                sizes: GemmSize {
                    batch: 1,
                    rows: patches.outers,
                    columns,
                    depth,
                },
                operands: [patches, filters],
            };
            if down.stride * across.stride == 1 {
                self.gemm(gemm, &epilogue)?;
            } else {
                // The parts of a split depth are summed as whole tensors, and a phase's results are scattered.
                gemm.launch(self, &gemm.tiling(self, false), &epilogue)?;
            }
        }
        Ok(())
    }

    pub(super) fn conv_kernel_gradient(
        &mut self,
        window: &Window,
        call: &OpCall,
        epilogue: Option<&Fusion>,
    ) -> Result<()> {
        let [images, gradient] = self.factors(call, has_bfloat16(call))?;
        let [rows, columns, _] = call.outputs[0].shape.around(3..4);
        let operands = [
            Operand::patches(images, Slide::both(window, &images.spec.shape)),
            Operand::flat(gradient),
        ];
        let sizes = GemmSize {
            batch: 1,
            rows,
            columns,
            depth: operands[1].outers,
        };
        self.gemm(
            Gemm {
                kind: "conv_kernel",
                is_rounded: has_bfloat16(call),
                operands,
                sizes,
            },
            &program(call, epilogue),
        )
    }
}
