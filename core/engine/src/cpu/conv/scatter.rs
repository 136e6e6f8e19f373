//! The transposed convolution onto images of very few channels, such as a decoder's last layer.
//!
//! [`direct`](super::direct) gives each channel of the target a vector lane, so one channel leaves
//! the rest idle. Here a GEMM's columns are all the taps of all the channels. Each source pixel
//! gives a whole window, which is then added to the target (col2im):
//!
//! ```text
//!  a source pixel        kernel          its window       added to the target
//!                                                           . a b c . .
//!    [filters]     *   [filters, taps]  =  [a b c d e f]    . d e f . .
//! ```
//!
//! A task is one band of lines of the target. Windows are added in the order of their pixels, so
//! the result does not depend on the bands.

use core::ops::Range;

use super::bands::BAND_FLOATS;
use crate::{
    backend::OpCall,
    cpu::{
        Isa, Machine, Operands, Routine,
        fused::{Interpreter, Program},
        matmul::panel::{self, Gemm, Matrix, Rows, Run},
        mixed_precision::FloatFormat,
        padded, slice_at, slice_at_mut,
    },
    error::Result,
    op::Window,
    shape::Shape,
};

/// With more channels, or fewer filters, adding the windows costs more than the idle lanes do.
pub(super) const MAX_CHANNELS: usize = 3;
pub(super) const MIN_FILTERS: usize = 16;

/// The source pixels in one GEMM.
pub(super) const CHUNK_PIXELS: usize = 8 * panel::TILE_ROWS;

/// A band is at least this many windows high, since those at its edges are computed twice.
const MIN_BAND_WINDOWS: usize = 4;

/// Whether it is faster than the direct way, for a kernel of this shape.
pub(in crate::cpu) fn suits(window: &Window, kernel: Shape) -> bool {
    !cfg!(target_os = "none")
        && window.dilation == [1, 1]
        && window.size != [1, 1]
        && kernel[2] <= MAX_CHANNELS
        && kernel[3] >= MIN_FILTERS
}

pub(in crate::cpu) struct ScatterConv {
    window: Window,
    source: Shape,
    target: Shape,
    format: FloatFormat,
    /// How far the first window starts above, and to the left of, the target.
    overhang: [usize; 2],
    /// The floats in a window.
    window_len: usize,
    band_height: usize,
    pub(super) bands_per_image: usize,
    pub(super) workers: usize,
    /// The parts of the scratch, in floats. Each worker has the last three of its own.
    packed_len: usize,
    windows_len: usize,
    converted_len: usize,
    results_len: usize,
    epilogue: Option<Program>,
}

impl ScatterConv {
    pub fn new(
        machine: &Machine,
        window: &Window,
        call: &OpCall,
        epilogue: Option<Program>,
    ) -> Self {
        let source = call.inputs[0].shape;
        let target = call.outputs[0].shape;
        let format = FloatFormat::of(call.inputs[0]);
        let filters = source[3];
        let window_len = window.size[0] * window.size[1] * target[3];
        let line = target[2] * target[3];
        let band_height = (BAND_FLOATS / line)
            .max(MIN_BAND_WINDOWS * window.size[0])
            .min(target[1]);
        let bands_per_image = target[1].div_ceil(band_height);
        let panels = window_len.div_ceil(panel::width(machine.isa));
        let cycles = (source.size() / filters).saturating_mul(panels * filters + window_len);
        Self {
            window: *window,
            source,
            target,
            format,
            overhang: [0, 1].map(|axis| window.place(axis, target[1 + axis]).1),
            window_len,
            band_height,
            bands_per_image,
            workers: machine.workers(cycles).min(target[0] * bands_per_image),
            packed_len: panel::packed_len(machine.isa, filters, window_len),
            windows_len: padded(CHUNK_PIXELS * window_len),
            converted_len: format.scratch_len(CHUNK_PIXELS * filters),
            results_len: if epilogue.is_some() {
                padded(band_height * line)
            } else {
                0
            },
            epilogue,
        }
    }

    fn worker_len(&self) -> usize {
        self.windows_len + self.converted_len + self.results_len
    }

    /// The lines of the source whose windows reach these lines of the target.
    fn source_lines(&self, lines: &Range<usize>) -> Range<usize> {
        let stride = self.window.strides[0];
        let first = (lines.start + self.overhang[0] + 1).saturating_sub(self.window.size[0]);
        let end = (lines.end + self.overhang[0]).div_ceil(stride);
        first.div_ceil(stride)..end.min(self.source[1])
    }

    /// Adds the part of a source pixel's window that lies in `band`, which holds `lines` of the
    /// target. `pixel` counts from the start of its image.
    fn add_window(&self, window: &[f32], pixel: usize, lines: &Range<usize>, band: &mut [f32]) {
        let [height, width] = self.window.size;
        let channels = self.target[3];
        let [above, before] = self.overhang;
        // Positions here include the overhang, so that none is negative.
        let top = pixel / self.source[2] * self.window.strides[0];
        let left = pixel % self.source[2] * self.window.strides[1];
        let columns = left.max(before)..(left + width).min(before + self.target[2]);
        if columns.is_empty() {
            return;
        }
        for row in top.max(lines.start + above)..(top + height).min(lines.end + above) {
            let from = ((row - top) * width + columns.start - left) * channels;
            let to =
                ((row - above - lines.start) * self.target[2] + columns.start - before) * channels;
            let sums = &mut band[to..][..columns.len() * channels];
            for (sum, value) in sums.iter_mut().zip(&window[from..]) {
                *sum += value;
            }
        }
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
        epilogue: Option<&mut Interpreter>,
    ) {
        let image = band / self.bands_per_image;
        let first_line = band % self.bands_per_image * self.band_height;
        let lines = first_line..self.target[1].min(first_line + self.band_height);
        let line = self.target[2] * self.target[3];
        let position = (image * self.target[1] + lines.start) * line;
        let source_lines = self.source_lines(&lines);
        let pixels = source_lines.start * self.source[2]..source_lines.end * self.source[2];
        let image_start = image * self.source[1] * self.source[2];
        let filters = self.source[3];
        let packed = operands.scratch.cast::<f32>();
        let runs = [Run {
            a: 0,
            b: 0,
            len: filters,
        }];
        let gemm = Gemm::packed(isa, &runs, packed, filters, self.window_len);
        // SAFETY: the caller guarantees the operands and this worker's scratch, whose parts hold a
        // chunk and a band. The pixels are inside this image, and only this band is written.
        unsafe {
            let windows = packed.add(self.packed_len + worker * self.worker_len());
            let converted = windows.add(self.windows_len);
            let target = if epilogue.is_some() {
                converted.add(self.converted_len)
            } else {
                operands.output::<f32>(0).add(position)
            };
            let sums = slice_at_mut(target, 0, lines.len() * line);
            sums.fill(0.0);
            for first in pixels.clone().step_by(CHUNK_PIXELS) {
                let count = CHUNK_PIXELS.min(pixels.end - first);
                let start = self
                    .format
                    .at(operands.inputs[0], (image_start + first) * filters);
                let chunk =
                    self.format
                        .matrix(isa, start, [filters, 1], [count, filters], converted);
                let rows = Rows {
                    groups: 1,
                    per_group: count,
                    a: chunk.first,
                    a_steps: [0, chunk.row_step],
                    c: windows,
                    c_steps: [0, self.window_len],
                };
                gemm.run(isa, &rows);
                let made = slice_at(windows, 0, count * self.window_len);
                for (pixel, window) in (first..).zip(made.chunks_exact(self.window_len)) {
                    self.add_window(window, pixel, &lines, sums);
                }
            }
            if let Some(interpreter) = epilogue {
                interpreter.run(position, lines.len() * line, target);
            }
        }
    }
}

impl Routine for ScatterConv {
    fn scratch_bytes(&self) -> usize {
        self.workers
            .saturating_mul(self.worker_len())
            .saturating_add(self.packed_len)
            .saturating_mul(size_of::<f32>())
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let isa = machine.isa;
        let filters = self.source[3];
        let kernel = Matrix {
            first: operands.input(1),
            row_step: 1,
            column_step: filters,
        };
        let bands = self.target[0] * self.bands_per_image;
        // SAFETY: the scratch starts with room for the packed kernel. Bands have their own lines of
        // the target, and workers their own scratch.
        unsafe {
            panel::pack(
                isa,
                kernel,
                filters,
                self.window_len,
                operands.scratch.cast(),
                filters,
            );
            machine.parallel(self.workers, bands, &|band, worker| {
                Interpreter::with_optional(
                    self.epilogue.as_ref(),
                    isa,
                    operands.for_epilogue(),
                    |epilogue| self.band(isa, operands, band, worker, epilogue),
                );
            });
        }
        Ok(())
    }
}
