//! The gradient of a convolution with respect to its kernel.
//!
//! It is a GEMM with a row for each tap and input channel, a column for each filter, and the pixels
//! of a band as its depth. The bands are divided among several partial sums, which are added at the
//! end. Their number depends only on the shapes, so the result does not depend on the threads.

use alloc::vec::Vec;
use core::ops::Range;

use super::bands::{Bands, ConvAxis};
use crate::{
    backend::OpCall,
    cpu::{
        Isa, Machine, Operands, Routine,
        machine::portion,
        matmul::panel::{self, Gemm, Rows, Run},
        mixed_precision::FloatFormat,
        padded, slice_at, slice_at_mut,
    },
    error::Result,
    op::Window,
};

/// The pixels in a band: as many as fit in the L1 cache with one panel of their gradients.
pub(in crate::cpu) const BAND_PIXELS: usize = 192;

/// The partial sums together take at most this many floats, unless there is only one.
pub(in crate::cpu) const PARTIALS_LEN: usize = if cfg!(target_os = "none") { 0 } else { 1 << 18 };
pub(in crate::cpu) const MAX_TASKS: usize = 32;

pub(in crate::cpu) struct DirectKernelGradient {
    bands: Bands,
    band_count: usize,
    window: Window,
    filters: usize,
    gradient: FloatFormat,
    /// One for each line of a band.
    runs: Vec<Run>,
    /// A task is one partial sum for one chunk of the filters.
    pub partials: usize,
    pub chunk_filters: usize,
    workers: usize,
    kernel_len: usize,
    packed_len: usize,
}

impl DirectKernelGradient {
    pub fn new(machine: &Machine, window: &Window, call: &OpCall) -> Self {
        let images = call.inputs[0].shape;
        let gradient = call.inputs[1].shape;
        let kernel_len = call.outputs[0].shape.size();
        let axes = [0, 1].map(|axis| ConvAxis::forward(window, axis, images[1 + axis]));
        let bands = Bands::new(axes, call.inputs[0], BAND_PIXELS / gradient[2]);
        let band_count = images[0] * bands.per_image();
        let filters = gradient[3];
        let width = panel::width(machine.isa);
        let line = |line| Run {
            a: line * bands.row_step(),
            b: line * gradient[2] * width,
            len: gradient[2],
        };

        let partials = (PARTIALS_LEN / kernel_len)
            .min(band_count)
            .clamp(1, MAX_TASKS);
        let chunk_filters = filters
            .div_ceil(MAX_TASKS / partials)
            .next_multiple_of(width);
        let cycles = (gradient.size() / filters).saturating_mul(kernel_len) / width;
        let tasks = partials * filters.div_ceil(chunk_filters);
        Self {
            runs: (0..bands.height).map(line).collect(),
            workers: machine.workers(cycles).min(tasks),
            packed_len: panel::packed_len(machine.isa, bands.height * gradient[2], chunk_filters),
            window: *window,
            gradient: FloatFormat::of(call.inputs[1]),
            bands,
            band_count,
            filters,
            partials,
            chunk_filters,
            kernel_len,
        }
    }

    /// The first partial sum is the output itself, and the others start the scratch.
    fn partial(&self, operands: Operands, index: usize) -> *mut f32 {
        index.checked_sub(1).map_or(operands.output(0), |index| {
            operands
                .scratch
                .cast::<f32>()
                .wrapping_add(index * padded(self.kernel_len))
        })
    }

    fn worker_len(&self) -> usize {
        self.bands.scratch_len() + self.packed_len + self.gradient.scratch_len(self.packed_len)
    }

    /// # Safety
    /// `operands` must be valid, and no other thread may use these filters of this sum, or this
    /// scratch.
    unsafe fn add_bands(
        &self,
        isa: Isa,
        operands: Operands,
        index: usize,
        filters: Range<usize>,
        scratch: *mut f32,
    ) {
        let Bands {
            down,
            across,
            channels,
            ..
        } = &self.bands;
        let Window { size, dilation, .. } = self.window;
        let tap_step = self.bands.tap_step(dilation[0]);
        let share = portion(self.band_count, self.partials, index);
        // Without dilation, each line of the window is contiguous, and one GEMM covers the whole
        // window.
        let (calls, groups, per_group, group_step) = match dilation[1] {
            1 => (1, size[0], size[1] * channels, tap_step),
            _ => (size[0], size[1], *channels, dilation[1] * channels),
        };
        for band in share.clone() {
            let (image, lines) = self.bands.locate(band);
            let pixels = lines.len() * across.count();
            let first_pixel = (image * down.count() + lines.start) * across.count();
            // SAFETY: the caller guarantees the operands and the scratch. The rows and runs stay
            // inside the band, and only these filters of this partial sum are written.
            unsafe {
                let source = self
                    .bands
                    .read(isa, operands.inputs[0], image, &lines, scratch);
                let packed = scratch.add(self.bands.scratch_len());
                let first = self.gradient.at(
                    operands.inputs[1],
                    first_pixel * self.filters + filters.start,
                );
                let size = [pixels, filters.len()];
                let converted = packed.add(self.packed_len);
                let gradient = self
                    .gradient
                    .matrix(isa, first, [self.filters, 1], size, converted);
                let mut gemm = Gemm::packed(
                    isa,
                    &self.runs[..lines.len()],
                    packed,
                    pixels,
                    filters.len(),
                );
                if self.filters == panel::width(isa) {
                    gemm.b = gradient.first;
                } else {
                    panel::pack(isa, gradient, pixels, filters.len(), packed, pixels);
                }
                let gemm = Gemm {
                    a_step: across.step * channels,
                    accumulate: band > share.start,
                    ..gemm
                };
                for call in 0..calls {
                    let a = source.add(call * tap_step);
                    let c = self
                        .partial(operands, index)
                        .add(call * groups * per_group * self.filters + filters.start);
                    let c_steps = [per_group * self.filters, self.filters];
                    gemm.run(
                        isa,
                        &Rows {
                            groups,
                            per_group,
                            a,
                            a_steps: [group_step, 1],
                            c,
                            c_steps,
                        },
                    );
                }
            }
        }
    }
}

impl Routine for DirectKernelGradient {
    fn scratch_bytes(&self) -> usize {
        let others = (self.partials - 1) * padded(self.kernel_len);
        self.workers
            .saturating_mul(self.worker_len())
            .saturating_add(others)
            .saturating_mul(size_of::<f32>())
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let chunks = self.filters.div_ceil(self.chunk_filters);
        let scratch = operands
            .scratch
            .cast::<f32>()
            .wrapping_add((self.partials - 1) * padded(self.kernel_len));
        // SAFETY: each task has its own filters of its own partial sum, and each worker its own
        // scratch.
        unsafe {
            if self.band_count == 0 {
                slice_at_mut(self.partial(operands, 0), 0, self.kernel_len).fill(0.0);
            }
            machine.parallel(self.workers, self.partials * chunks, &|task, worker| {
                let first = task % chunks * self.chunk_filters;
                let filters = first..self.filters.min(first + self.chunk_filters);
                self.add_bands(
                    machine.isa,
                    operands,
                    task / chunks,
                    filters,
                    scratch.add(worker * self.worker_len()),
                );
            });
            let total = slice_at_mut(self.partial(operands, 0), 0, self.kernel_len);
            for other in (1..self.partials)
                .map(|index| slice_at(self.partial(operands, index), 0, self.kernel_len))
            {
                total
                    .iter_mut()
                    .zip(other)
                    .for_each(|(total, other)| *total += other);
            }
        }
        Ok(())
    }
}
