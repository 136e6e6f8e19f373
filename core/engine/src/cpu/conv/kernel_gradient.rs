//! The gradient of a convolution with respect to its kernel.
//!
//! It is a GEMM with a row for each tap and input channel, a column for each filter, and the pixels
//! of a band as its depth. The bands are divided among several partial sums, which are added at the
//! end. Their number depends only on the shapes, so the result does not depend on the threads.
//!
//! In [`pairs`], the two halves of a word are the same pixel of two images.

use alloc::vec::Vec;
use core::ops::Range;

use super::bands::{Bands, ConvAxis};
use crate::{
    backend::OpCall,
    cpu::{
        Isa, Machine, Operands, Routine,
        machine::portion,
        matmul::{
            panel::{self, Gemm, Matrix, Rows, Run},
            prefetch::{Prefetcher, Purpose},
        },
        mixed_precision::FloatFormat,
        padded, pairs, slice_at, slice_at_mut,
    },
    error::Result,
    op::Window,
};

/// The pixels in a band: as many as fit in the L1 cache with one panel of their gradients.
pub(in crate::cpu) const BAND_PIXELS: usize = 192;

/// The partial sums together take at most this many floats, unless there is only one.
pub(in crate::cpu) const PARTIALS_LEN: usize = if cfg!(target_os = "none") { 0 } else { 1 << 18 };
pub(in crate::cpu) const MAX_TASKS: usize = 32;

/// The fewest rows of the kernel that are worth a task, which copies and packs its operands anew.
const MIN_TASK_ROWS: usize = 2 * panel::TILE_ROWS;

pub(in crate::cpu) struct DirectKernelGradient {
    bands: Bands,
    band_count: usize,
    images: usize,
    in_pairs: bool,
    window: Window,
    filters: usize,
    gradient: FloatFormat,
    /// One for each line of a band.
    runs: Vec<Run>,
    /// Whether the gradients are copied into panels.
    is_packed: bool,
    /// A task is one partial sum for one chunk of the filters, and one part of the kernel's rows.
    pub partials: usize,
    pub chunk_filters: usize,
    /// More than one only where threads would be idle otherwise. Unlike `partials`, it has no effect on rounding.
    pub row_parts: usize,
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
        let mut bands = Bands::new(axes, call.inputs[0], BAND_PIXELS / gradient[2]);
        let filters = gradient[3];
        // Each element is used once for each row of the kernel, so with few of those converting it does not pay.
        let in_pairs =
            images[0] > 1 && pairs::suits(machine.isa, call, kernel_len / filters, filters);
        bands.is_copied |= in_pairs;
        let band_count = images[0].div_ceil(1 + usize::from(in_pairs)) * bands.per_image();
        let width = panel::width(machine.isa);
        // Gradients that are one or two whole vectors already are a panel.
        let is_packed = filters != width && filters != width / 2;
        let b_step = if is_packed { width } else { filters };
        let line = |line| Run {
            a: line * bands.row_step(),
            b: line * gradient[2] * b_step,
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
        let workers = machine.workers(cycles);
        let contiguous_rows = images[3]
            * if window.dilation[1] == 1 {
                window.size[1]
            } else {
                1
            };
        let row_parts = (workers / tasks)
            .min(contiguous_rows / MIN_TASK_ROWS)
            .max(1);
        Self {
            runs: (0..bands.height).map(line).collect(),
            is_packed,
            workers: workers.min(tasks * row_parts),
            row_parts,
            packed_len: panel::packed_len(machine.isa, bands.height * gradient[2], chunk_filters),
            window: *window,
            gradient: FloatFormat::of(call.inputs[1]),
            bands,
            band_count,
            images: images[0],
            in_pairs,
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
        // In pairs, the gradient is always converted, and the second image's band comes last.
        let converted = if self.in_pairs {
            self.packed_len + self.bands.scratch_len()
        } else {
            self.gradient.scratch_len(self.packed_len)
        };
        self.bands.scratch_len() + self.packed_len + converted
    }

    /// The top left corner of a band of the images, and its pixels' gradients for these filters.
    ///
    /// # Safety
    /// As for [`add_bands`](Self::add_bands), and `image` and `lines` come from `Bands::locate`.
    unsafe fn read(
        &self,
        isa: Isa,
        operands: Operands,
        image: usize,
        lines: &Range<usize>,
        filters: &Range<usize>,
        scratch: *mut f32,
    ) -> (*const f32, Matrix) {
        let bands = &self.bands;
        let pixels = lines.len() * bands.across.count();
        let gradient_of = |image: usize, pixel: usize| {
            let first = (image * bands.down.count() + lines.start) * bands.across.count();
            self.gradient.at(
                operands.inputs[1],
                (first + pixel) * self.filters + filters.start,
            )
        };
        let converted = scratch.wrapping_add(bands.scratch_len() + self.packed_len);
        // SAFETY: the images and their pixels exist, and `worker_len` has room for all that is converted.
        unsafe {
            let band_of =
                |image, scratch| bands.read(isa, operands.inputs[0], image, lines, scratch);
            if !self.in_pairs {
                let size = [pixels, filters.len()];
                return (
                    band_of(image, scratch),
                    self.gradient.matrix(
                        isa,
                        gradient_of(image, 0),
                        [self.filters, 1],
                        size,
                        converted,
                    ),
                );
            }
            let second = Some(2 * image + 1).filter(|&second| second < self.images);
            let first_band = band_of(2 * image, scratch).cast_mut().cast();
            let second_band = second.map(|image| {
                band_of(image, converted.add(self.packed_len))
                    .cast_mut()
                    .cast()
            });
            let (count, len) = if filters.len() == self.filters {
                (1, pixels * self.filters)
            } else {
                (pixels, filters.len())
            };
            dispatch!(isa, V => {
                for part in bands.copied_parts(lines.len()) {
                    let second = second_band.map(|band| FloatFormat::FLOAT32.at(band, part.start));
                    let first = FloatFormat::FLOAT32.at(first_band, part.start);
                    FloatFormat::FLOAT32.interleave_lines::<V>(first, second, part.len(), scratch.add(part.start));
                }
                for pixel in 0..count {
                    let second = second.map(|image| gradient_of(image, pixel));
                    let first = gradient_of(2 * image, pixel);
                    self.gradient.interleave_lines::<V>(first, second, len, converted.add(pixel * len));
                }
            });
            (
                scratch,
                Matrix {
                    first: converted,
                    row_step: filters.len(),
                    column_step: 1,
                },
            )
        }
    }

    /// Queues what `band` reads. It need not exist.
    fn prefetcher(&self, operands: Operands, band: usize, filters: &Range<usize>) -> Prefetcher {
        let mut prefetcher = Prefetcher::default();
        if self.in_pairs {
            return prefetcher;
        }
        let Bands { down, across, .. } = &self.bands;
        let (image, lines) = self.bands.locate(band);
        let pixel = (image * down.count() + lines.start) * across.count();
        let gradients = self
            .gradient
            .at(operands.inputs[1], pixel * self.filters + filters.start);
        let bytes = self.gradient.bytes();
        let size = [lines.len() * across.count(), filters.len() * bytes];
        prefetcher.add(Purpose::Reading, gradients, size, self.filters * bytes);
        self.bands
            .prefetch(operands.inputs[0], band, &mut prefetcher);
        prefetcher
    }

    /// # Safety
    /// `operands` must be valid, and no other thread may use these filters and rows of this sum, or
    /// this scratch.
    unsafe fn add_bands(
        &self,
        isa: Isa,
        operands: Operands,
        index: usize,
        filters: Range<usize>,
        row_part: usize,
        scratch: *mut f32,
    ) {
        let Bands {
            across, channels, ..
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
        let rows = portion(per_group, self.row_parts, row_part);
        for band in share.clone() {
            let (image, lines) = self.bands.locate(band);
            let pixels = lines.len() * across.count();
            // SAFETY: the caller guarantees the operands and the scratch. The rows and runs stay
            // inside the band, and only these filters of this partial sum are written.
            unsafe {
                let (source, gradient) = self.read(isa, operands, image, &lines, &filters, scratch);
                let packed = scratch.add(self.bands.scratch_len());
                let mut gemm = Gemm::packed(
                    isa,
                    &self.runs[..lines.len()],
                    packed,
                    pixels,
                    filters.len(),
                );
                if self.is_packed {
                    panel::pack(isa, gradient, pixels, filters.len(), packed, pixels);
                } else {
                    gemm.b = gradient.first;
                    gemm.b_step = self.filters;
                }
                let mut prefetcher = self.prefetcher(operands, band + 1, &filters);
                let gemm = Gemm {
                    a_step: across.step * channels,
                    accumulate: band > share.start,
                    in_pairs: self.in_pairs,
                    ..gemm
                };
                for call in 0..calls {
                    let a = source.add(call * tap_step + rows.start);
                    let c = self.partial(operands, index).add(
                        (call * groups * per_group + rows.start) * self.filters + filters.start,
                    );
                    let c_steps = [per_group * self.filters, self.filters];
                    gemm.run_with(
                        isa,
                        &Rows {
                            groups,
                            per_group: rows.len(),
                            a,
                            a_steps: [group_step, 1],
                            c,
                            c_steps,
                        },
                        &mut prefetcher,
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
        // SAFETY: each task has its own filters and rows of a partial sum, and each worker its own
        // scratch.
        unsafe {
            if self.band_count == 0 {
                slice_at_mut(self.partial(operands, 0), 0, self.kernel_len).fill(0.0);
            }
            machine.parallel(
                self.workers,
                self.partials * chunks * self.row_parts,
                &|task, worker| {
                    let row_part = task % self.row_parts;
                    let task = task / self.row_parts;
                    let first = task % chunks * self.chunk_filters;
                    let filters = first..self.filters.min(first + self.chunk_filters);
                    self.add_bands(
                        machine.isa,
                        operands,
                        task / chunks,
                        filters,
                        row_part,
                        scratch.add(worker * self.worker_len()),
                    );
                },
            );
            let cycles = (self.partials - 1) * self.kernel_len / 4;
            machine.split(
                self.kernel_len,
                crate::cpu::CACHE_LINE_FLOATS,
                cycles,
                &|part| {
                    let total = slice_at_mut(self.partial(operands, 0), part.start, part.len());
                    for index in 1..self.partials {
                        let other = slice_at(self.partial(operands, index), part.start, part.len());
                        total
                            .iter_mut()
                            .zip(other)
                            .for_each(|(total, other)| *total += other);
                    }
                },
            );
        }
        Ok(())
    }
}
