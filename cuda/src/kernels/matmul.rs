//! Matmul, and convolution as an implicit GEMM, whose matrix of patches is never written to memory.

use nnscript_engine::backend::{Fusion, OpCall};
use nnscript_engine::op::{MatMul, Slide};
use nnscript_engine::{DType, Result, Shape, Window};

use super::fused::{Program, store_only};
use super::tiling::{
    GemmSize, LARGE, MEDIUM, NARROW, SMALL, TENSOR_LARGE, TENSOR_MEDIUM, Tile, Tiling,
};
use super::{Broadcast, Job, THREADS};
use crate::launch::{Arguments, Divisor, Place, Pointer};

// The kernels' `Access`.
const SINGLY: u32 = 1;
const AS_BFLOAT16: u32 = 2;
const ROUNDED_TO_BFLOAT16: u32 = 4;

/// The kernels' `Matrix`, `Filters` or `Patches`.
pub struct Operand {
    data: Pointer,
    dtype: DType,
    /// Whether four consecutive elements can always be read with one aligned load.
    has_quads: bool,
    /// The fields that follow `Access`. `outers` is kept apart because it shares a 64-bit word with
    /// it.
    outers: usize,
    rest: Arguments,
}

impl Operand {
    /// One `float32` matrix whose rows are `stride` apart.
    pub fn strided(data: Pointer, sizes: [usize; 2], stride: usize) -> Self {
        Self::matrices(data, DType::F32, sizes, stride, Broadcast::none())
    }

    fn matrices(
        data: Pointer,
        dtype: DType,
        [outers, inners]: [usize; 2],
        stride: usize,
        batches: Broadcast,
    ) -> Self {
        let has_quads = (inners | stride).is_multiple_of(4) && data.bytes.is_multiple_of(16);
        Self {
            data,
            dtype,
            has_quads,
            outers,
            rest: fields![inners as u32, stride as u32, batches],
        }
    }

    /// An input as one matrix whose columns are its last axis.
    fn flat(call: &OpCall, input: usize) -> Self {
        let spec = call.inputs[input];
        let [rows, columns, _] = spec.shape.around(3..4);
        Self::matrices(
            Place::Input(input).plus(0),
            spec.dtype,
            [rows, columns],
            columns,
            Broadcast::none(),
        )
    }

    /// The first input, as a row for each position of a window. Going `backward` that input is a
    /// convolution's result, and there is a row for each pixel of the convolved images.
    fn patches(call: &OpCall, slides: [Slide; 2], backward: bool) -> Self {
        let shape = call.inputs[0].shape;
        let dtype = call.inputs[0].dtype;
        let axis = |Slide {
                        len,
                        stride,
                        dilation,
                        positions,
                        overhang,
                        ..
                    }| {
            let [step, reach, overhang] = [stride, dilation, overhang].map(|n| n as i32);
            if backward {
                fields![
                    Divisor(len),
                    Divisor(stride),
                    overhang,
                    1,
                    -reach,
                    ((positions - 1) * stride + 1) as u32
                ]
            } else {
                fields![
                    Divisor(positions),
                    Divisor(1),
                    -overhang,
                    step,
                    reach,
                    len as u32
                ]
            }
        };
        let [down, across] = slides;
        let channels = shape[3];
        let per_image = if backward {
            down.len * across.len
        } else {
            down.positions * across.positions
        };
        let rest = fields![
            (down.taps * across.taps * channels) as u32,
            (shape[1] * shape[2] * channels) as u32,
            (shape[2] * channels) as u32,
            down.stride * across.stride > 1,
            Divisor(channels),
            Divisor(across.taps),
            axis(down),
            axis(across),
        ];
        let has_quads = channels.is_multiple_of(4);
        Self {
            data: Place::Input(0).plus(0),
            dtype,
            has_quads,
            outers: shape[0] * per_image,
            rest,
        }
    }

    /// The second input, a convolution's kernel, with a row for each channel.
    fn filters(call: &OpCall) -> Self {
        let shape = call.inputs[1].shape;
        let dtype = call.inputs[1].dtype;
        let [taps, channels, filters] = shape.around(2..3);
        let rest = fields![
            (taps * filters) as u32,
            (channels * filters) as u32,
            Divisor(filters)
        ];
        Self {
            data: Place::Input(1).plus(0),
            dtype,
            has_quads: filters.is_multiple_of(4),
            outers: channels,
            rest,
        }
    }

    fn access(&self, in_bfloat16: bool) -> u32 {
        let precision = match self.dtype {
            DType::BF16 => AS_BFLOAT16,
            DType::F32 if in_bfloat16 => ROUNDED_TO_BFLOAT16,
            DType::F32 => 0,
            other => unreachable!("the core gives a product no {other}"),
        };
        precision | if self.has_quads { 0 } else { SINGLY }
    }
}

pub struct Gemm {
    /// The kernel's name, less its tile.
    pub kind: &'static str,
    pub operands: [Operand; 2],
    pub sizes: GemmSize,
}

impl Gemm {
    fn is_in_bfloat16(&self) -> bool {
        self.operands
            .iter()
            .any(|operand| operand.dtype == DType::BF16)
    }

    pub fn tiling(&self, job: &Job) -> Tiling {
        let depth = self.sizes.depth;
        let is_plain = self
            .operands
            .iter()
            .all(|operand| operand.access(false) == 0);
        let tiles: &[&'static Tile] = match (
            self.is_in_bfloat16() && job.card.has_tensor_cores,
            self.kind,
        ) {
            (true, "matmul_tt") => &[&TENSOR_MEDIUM],
            (true, _) => &[&TENSOR_LARGE, &TENSOR_MEDIUM],
            (false, "matmul_tt") => &[&MEDIUM],
            _ if is_plain && depth > 0 && depth.is_multiple_of(LARGE.depth) => {
                &[&LARGE, &MEDIUM, &SMALL, &NARROW]
            }
            _ => &[&MEDIUM, &SMALL, &NARROW],
        };
        Tiling::best(job.card, self.sizes, tiles)
    }

    /// Hands the results to `epilogue`, or else writes each part's as `float32` at `direct`.
    pub fn launch(
        &self,
        job: &mut Job,
        tiling: &Tiling,
        direct: Pointer,
        epilogue: Option<&Program>,
    ) -> Result<()> {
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
        let mut arguments = Arguments::default();
        for operand in &self.operands {
            let access = operand.access(self.is_in_bfloat16());
            arguments.push(fields![
                operand.data,
                access,
                operand.outers as u32,
                operand.rest.clone()
            ]);
        }
        arguments.push(direct);
        for count in [
            columns.div_ceil(tile.columns),
            rows.div_ceil(tile.rows),
            *parts,
        ] {
            arguments.push(Divisor(count));
        }
        [rows, columns, depth, *part_depth, self.sizes.len()]
            .into_iter()
            .for_each(|size| arguments.push(size as u32));
        let (program, shared_bytes) = if let Some(program) = epilogue {
            program.arguments(
                program.max_lanes(tile.stage_bytes),
                tile.stage_bytes,
                tile.buffer_bytes,
            )
        } else {
            (Program::none(), tile.buffer_bytes.max(tile.stage_bytes))
        };
        arguments.push(program);
        job.launch(
            &format!("{}_{}", self.kind, tile.name),
            tiling.blocks(self.sizes),
            THREADS,
            shared_bytes,
            arguments,
        )
    }
}

impl Job {
    fn gemm(&mut self, gemm: Gemm, call: &OpCall, epilogue: Option<&Fusion>) -> Result<()> {
        let len = gemm.sizes.len();
        let dtype = call.outputs[0].dtype;
        let program = Program::new(
            epilogue.unwrap_or(&store_only(len, dtype)),
            call.inputs.len(),
        );
        let needed = Some(&program).filter(|_| epilogue.is_some() || dtype != DType::F32);
        let tiling = gemm.tiling(self);
        if tiling.parts == 1 {
            let direct = if needed.is_some() {
                Place::Null
            } else {
                Place::Output(0)
            };
            return gemm.launch(self, &tiling, direct.plus(0), needed);
        }
        let parts = self.reserve::<f32>(tiling.parts * len);
        gemm.launch(self, &tiling, parts, None)?;
        self.sum_parts(parts, tiling.parts, len, &program)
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
                Operand::matrices(
                    Place::Input(input).plus(0),
                    call.inputs[input].dtype,
                    sizes,
                    sizes[1],
                    batches,
                )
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
                operands,
                sizes,
            },
            call,
            epilogue,
        )
    }

    pub(super) fn conv(
        &mut self,
        window: &Window,
        call: &OpCall,
        epilogue: Option<&Fusion>,
    ) -> Result<()> {
        let slides = Slide::both(window, &call.inputs[0].shape);
        let [patches, kernel] = [
            Operand::patches(call, slides, false),
            Operand::flat(call, 1),
        ];
        let sizes = GemmSize {
            batch: 1,
            rows: patches.outers,
            columns: call.outputs[0].shape[3],
            depth: kernel.outers,
        };
        self.gemm(
            Gemm {
                kind: "conv",
                operands: [patches, kernel],
                sizes,
            },
            call,
            epilogue,
        )
    }

    pub(super) fn conv_input_gradient(
        &mut self,
        window: &Window,
        call: &OpCall,
        epilogue: Option<&Fusion>,
    ) -> Result<()> {
        let slides = Slide::both(window, &call.outputs[0].shape);
        let [taps, columns, filters] = call.inputs[1].shape.around(2..3);
        let operands = [Operand::patches(call, slides, true), Operand::filters(call)];
        let sizes = GemmSize {
            batch: 1,
            rows: operands[0].outers,
            columns,
            depth: taps * filters,
        };
        self.gemm(
            Gemm {
                kind: "conv_input",
                operands,
                sizes,
            },
            call,
            epilogue,
        )
    }

    pub(super) fn conv_kernel_gradient(
        &mut self,
        window: &Window,
        call: &OpCall,
        epilogue: Option<&Fusion>,
    ) -> Result<()> {
        let slides = Slide::both(window, &call.inputs[0].shape);
        let [rows, columns, _] = call.outputs[0].shape.around(3..4);
        let operands = [
            Operand::patches(call, slides, false),
            Operand::flat(call, 1),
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
                operands,
                sizes,
            },
            call,
            epilogue,
        )
    }
}
