//! Direct convolution, and its gradient with respect to the images, which is a convolution too.
//!
//! It is a GEMM that reads its A straight from the image, with no im2col copy. Each output pixel
//! is a row of A, and each line of its window is one contiguous run of the depth:
//!
//! ```text
//!  band of the image      one row of A                     B            one row of C
//!  . a b c . .
//!  . d e f . .       ->   [a b c] [d e f] [g h i]    *   packed    =   the pixel's filters
//!  . g h i . .             run 0   run 1   run 2         kernel
//!  (each letter is all the channels of one pixel)
//! ```
//!
//! A task is one band of lines of one image, which [`Bands`] copies first if it needs padding.

use alloc::vec::Vec;

use super::bands::{BAND_FLOATS, Bands, ConvAxis};
use crate::{
    backend::OpCall,
    cpu::{
        Isa, Machine, Operands, Routine,
        fused::{InRegisters, Interpreter, Program},
        matmul::{
            panel::{self, Gemm, Matrix, Rows, Run},
            prefetch::Prefetcher,
        },
        mixed_precision::FloatFormat,
        padded, pairs,
    },
    dtype::DType,
    error::Result,
    op::Window,
    shape::Shape,
};

pub(in crate::cpu) struct DirectConv {
    pub(super) bands: Bands,
    images: usize,
    /// The target's channels.
    columns: usize,
    /// Where each tap's matrix is in the kernel, in the order that they are packed.
    pub(super) taps: Vec<usize>,
    /// The steps of that matrix between source channels and between target channels.
    tap_steps: [usize; 2],
    /// For each pair of vertical and horizontal phases, the runs that make up its depth.
    pub(super) phases: Vec<([usize; 2], Vec<Run>)>,
    pub(super) workers: usize,
    /// Whether it is computed in [`pairs`] of channels, which `bands` then counts as one.
    in_pairs: bool,
    /// The packed kernel, and after it in the scratch its taps as pairs.
    packed_len: usize,
    results_len: usize,
    epilogue: Option<Program>,
}

impl DirectConv {
    pub fn forward(
        machine: &Machine,
        window: &Window,
        call: &OpCall,
        epilogue: Option<Program>,
    ) -> Self {
        let axes =
            [0, 1].map(|axis| ConvAxis::forward(window, axis, call.inputs[0].shape[1 + axis]));
        Self::new(machine, axes, call, [call.inputs[1].shape[3], 1], epilogue)
    }

    pub fn backward(
        machine: &Machine,
        window: &Window,
        call: &OpCall,
        epilogue: Option<Program>,
    ) -> Self {
        let axes =
            [0, 1].map(|axis| ConvAxis::backward(window, axis, call.outputs[0].shape[1 + axis]));
        Self::new(machine, axes, call, [1, call.inputs[1].shape[3]], epilogue)
    }

    fn new(
        machine: &Machine,
        axes: [ConvAxis; 2],
        call: &OpCall,
        tap_steps: [usize; 2],
        epilogue: Option<Program>,
    ) -> Self {
        let kernel: Shape = call.inputs[1].shape;
        let target: Shape = call.outputs[0].shape;
        let columns = target[3];
        let mut source = call.inputs[0];
        let in_pairs = source.dtype == DType::BF16
            && source.shape[3].is_multiple_of(2)
            && pairs::suits(machine.isa, call, kernel.size() / columns, columns);
        if in_pairs {
            source.dtype = DType::F32;
            source.shape = source
                .shape
                .with(3, source.shape[3] / 2)
                .expect("it is smaller");
        }
        let channels = source.shape[3];
        let width = panel::width(machine.isa);
        let target_band = axes[0].phases.len() * target[2] * columns;
        let bands = Bands::new(axes, source, BAND_FLOATS / target_band);

        let down = &bands.down;
        let across = &bands.across;
        let mut taps = Vec::new();
        let mut phases = Vec::new();
        for (row_phase, rows) in down.phases.iter().enumerate() {
            for (column_phase, columns) in across.phases.iter().enumerate() {
                let mut runs: Vec<Run> = Vec::new();
                for (&(row, below), &(column, right)) in rows
                    .iter()
                    .flat_map(|row| columns.iter().map(move |column| (row, column)))
                {
                    let a = bands.tap_start(below) + (right - across.lowest) as usize * channels;
                    match runs.last_mut() {
                        Some(run) if run.a + run.len == a => run.len += channels,
                        _ => runs.push(Run {
                            a,
                            b: taps.len() * channels * width,
                            len: channels,
                        }),
                    }
                    taps.push((row * kernel[1] + column) * kernel[2] * kernel[3]);
                }
                phases.push(([row_phase, column_phase], runs));
            }
        }
        let multiplications =
            (target[0] * down.count() * across.count()).saturating_mul(kernel.size());
        let cycles = (multiplications / width).saturating_add(target.size());
        Self {
            images: target[0],
            // For a 1-D convolution a band is a whole sequence, so scratch for idle workers would
            // be large.
            workers: machine.workers(cycles).min(target[0] * bands.per_image()),
            in_pairs,
            packed_len: panel::packed_len(machine.isa, taps.len() * channels, columns)
                * (1 + usize::from(in_pairs)),
            results_len: if epilogue
                .as_ref()
                .is_some_and(|epilogue| !epilogue.fits_registers(columns))
            {
                padded(bands.height * target_band)
            } else {
                0
            },
            bands,
            columns,
            taps,
            tap_steps,
            phases,
            epilogue,
        }
    }

    fn worker_len(&self) -> usize {
        self.bands.scratch_len() + self.results_len
    }

    /// # Safety
    /// `operands` must be valid with the kernel packed, and no other thread may use this band or
    /// this worker's scratch.
    unsafe fn band(
        &self,
        isa: Isa,
        operands: Operands,
        band: usize,
        worker: usize,
        mut epilogue: Option<&mut Interpreter>,
    ) {
        let Bands {
            down,
            across,
            channels,
            ..
        } = &self.bands;
        let (image, lines) = self.bands.locate(band);
        let row_phases = down.phases.len();
        let column_phases = across.phases.len();
        let target_line = across.target_len * self.columns;
        let target_lines = down.target_len.min(lines.end * row_phases) - lines.start * row_phases;
        let position = (image * down.target_len + lines.start * row_phases) * target_line;
        let packed = operands.scratch.cast::<f32>();
        // SAFETY: the caller guarantees the operands and this worker's scratch. The runs stay
        // inside the band that `read` returns, and the rows inside this band's lines of the target.
        unsafe {
            let scratch = packed.add(self.packed_len + worker * self.worker_len());
            let source = self
                .bands
                .read(isa, operands.inputs[0], image, &lines, scratch);
            let in_registers = InRegisters::of(epilogue.as_deref(), self.columns);
            let target = if in_registers.is_none() {
                scratch.add(self.bands.scratch_len())
            } else {
                operands.output::<f32>(0).add(position)
            };
            let mut prefetcher = Prefetcher::default();
            self.bands
                .prefetch(operands.inputs[0], band + 1, &mut prefetcher);
            if let (Some(interpreter), None | Some(InRegisters::ReluGradient { .. })) =
                (&mut epilogue, in_registers)
            {
                interpreter.prefetch_operands(
                    &mut prefetcher,
                    position,
                    [target_lines, target_line],
                    target_line,
                );
            }
            for ([row_phase, column_phase], runs) in &self.phases {
                let rows = Rows {
                    groups: target_lines.saturating_sub(*row_phase).div_ceil(row_phases),
                    per_group: (across.target_len - column_phase).div_ceil(column_phases),
                    a: source,
                    a_steps: [self.bands.row_step(), across.step * channels],
                    c: target.wrapping_add(row_phase * target_line + column_phase * self.columns),
                    c_steps: [row_phases * target_line, column_phases * self.columns],
                };
                if rows.groups > 0 {
                    let gemm = Gemm {
                        in_pairs: self.in_pairs,
                        finish: in_registers.unwrap_or(InRegisters::Nothing),
                        ..Gemm::packed(isa, runs, packed, self.taps.len() * channels, self.columns)
                    };
                    gemm.run_with(isa, &rows, &mut prefetcher);
                }
            }
            if let (Some(interpreter), None) = (epilogue, in_registers) {
                interpreter.run(position, target_lines * target_line, target);
            }
        }
    }
}

impl Routine for DirectConv {
    fn scratch_bytes(&self) -> usize {
        self.workers
            .saturating_mul(self.worker_len())
            .saturating_add(self.packed_len)
            .saturating_mul(size_of::<f32>())
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let isa = machine.isa;
        let channels = self.bands.channels;
        let [row_step, column_step] = self.tap_steps;
        // SAFETY: taps have their own rows of the packed kernel, bands their own lines of the
        // target, and workers their own scratch.
        unsafe {
            machine.split(self.taps.len(), 1, self.packed_len / 2, &|taps| {
                for tap in taps {
                    let first = operands.input::<f32>(1).add(self.taps[tap]);
                    let mut matrix = Matrix {
                        first,
                        row_step,
                        column_step,
                    };
                    if self.in_pairs {
                        let room = operands
                            .scratch
                            .cast::<f32>()
                            .add(self.packed_len / 2 + tap * channels * self.columns);
                        let size = [self.columns, 2 * channels];
                        matrix = FloatFormat::FLOAT32
                            .pairs(
                                isa,
                                first.cast_mut().cast(),
                                [column_step, row_step],
                                size,
                                room,
                            )
                            .transposed();
                    }
                    let to = operands
                        .scratch
                        .cast::<f32>()
                        .add(tap * channels * panel::width(isa));
                    panel::pack(
                        isa,
                        matrix,
                        channels,
                        self.columns,
                        to,
                        self.taps.len() * channels,
                    );
                }
            });
            machine.parallel(
                self.workers,
                self.images * self.bands.per_image(),
                &|band, worker| {
                    Interpreter::with_optional(
                        self.epilogue.as_ref(),
                        isa,
                        operands.for_epilogue(),
                        |epilogue| self.band(isa, operands, band, worker, epilogue),
                    );
                },
            );
        }
        Ok(())
    }
}
