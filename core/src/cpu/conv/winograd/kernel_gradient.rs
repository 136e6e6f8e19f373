//! The gradient with respect to the kernel: each point's product sums over the tiles.

use super::{POINTS, Source, Tiles, transforms::to_taps};
use crate::{Result, Window, backend::Call, cpu::{Isa, Machine, Operands, Routine, matmul::{prefetch::Ahead, panel::{self, Product, Repeat, Rows, Run}}, machine::portion, padded, simd::Vector}};

/// The stretch of the sum that is done in registers.
pub(super) const BLOCK_TILES: usize = 32;

/// The blocks are dealt to a number of partial sums that depends only on the shapes.
pub(in crate::cpu) struct KernelGradient {
    /// The images, and the gradient of the results.
    sources: [Source; 2],
    tiles: Tiles,
    point_step: usize,
    /// The floats of one point of a partial sum.
    sum_len: usize,
    pub(super) partials: usize,
    workers: usize,
}

impl KernelGradient {
    pub fn new(machine: &Machine, window: &Window, call: &Call) -> Self {
        let (isa, images, gradient) = (machine.isa, call.inputs[0], call.inputs[1]);
        let overhang = [0, 1].map(|axis| window.place(axis, images.shape[1 + axis]).1);
        let sources = [Source::new(isa, images, 6, overhang), Source::new(isa, gradient, 4, [0; 2])];
        let (tiles, sum_len) =
            (Tiles::new(gradient, BLOCK_TILES), padded(images.shape[3] * sources[1].row_len));
        // Together they take less than half of what the images do.
        let affordable = images.shape.size() / (2 * POINTS * sum_len);
        let partials = (1 << affordable.clamp(2, 16).ilog2()).min(tiles.blocks());
        Self {
            point_step: tiles.point_step(sources[0].row_len.max(sources[1].row_len)),
            workers: machine.workers(gradient.shape.size().saturating_mul(images.shape[3]) / 4).min(partials),
            sources,
            tiles,
            sum_len,
            partials,
        }
    }

    fn worker_len(&self) -> usize {
        let strip = self.sources.iter().map(|source| source.scratch_len(&self.tiles)).max();
        2 * POINTS * self.point_step + strip.unwrap_or(0)
    }

    /// # Safety
    /// `at` holds the operands, and no other thread has this partial sum or `scratch`.
    unsafe fn add_blocks(&self, isa: Isa, at: Operands, partial: usize, scratch: *mut f32) {
        let ([images, gradients], step) = (&self.sources, self.point_step);
        let blocks = portion(self.tiles.blocks(), self.partials, partial);
        // SAFETY: the caller's promise.
        unsafe {
            let [a, b, strip_room] = [0, 1, 2].map(|index| scratch.add(index * POINTS * step));
            let c = at.scratch.cast::<f32>().add(partial * POINTS * self.sum_len);
            let rows = Rows {
                groups: 1,
                per_group: images.spec.shape[3],
                a,
                a_steps: [0, 1],
                c,
                c_steps: [0, gradients.row_len],
            };
            for block in blocks.clone() {
                let mut ahead = Ahead::default();
                for (input, (source, to)) in self.sources.iter().zip([a, b]).enumerate() {
                    self.tiles.strips(block).for_each(|strip| {
                        source.transform(isa, at.inputs[input], &strip, strip_room, to, step)
                    });
                    source.ahead(at.inputs[input], &self.tiles, block + 1, &mut ahead);
                }
                let product = Product {
                    runs: &[Run { a: 0, b: 0, len: self.tiles.len_of(block) }],
                    a_step: images.row_len,
                    b_step: gradients.row_len,
                    b,
                    panel_step: panel::width(isa),
                    columns: gradients.row_len,
                    accumulate: block > blocks.start,
                    unpacked: None,
                };
                product.run_with(
                    isa,
                    &rows,
                    Repeat { count: POINTS, a: step, b: step, c: self.sum_len },
                    &mut ahead,
                );
            }
        }
    }

    /// Adds up the partial sums for one channel, and turns them into its taps.
    ///
    /// # Safety
    /// The sums are complete, and no other thread has this channel.
    #[inline(always)]
    unsafe fn finish<V: Vector>(&self, at: Operands, channel: usize) {
        let [channels, filters] = [0, 1].map(|input| self.sources[input].spec.shape[3]);
        for filter in (0..filters).step_by(V::LANES) {
            // SAFETY: the caller's promise; the sums have whole vectors, and the taps are clipped.
            unsafe {
                let from = at.scratch.cast::<f32>().add(channel * self.sources[1].row_len + filter);
                let (to, mut sums) =
                    (at.output::<f32>(0).add(channel * filters + filter), [V::splat(0.0); POINTS]);
                for point in 0..self.partials * POINTS {
                    sums[point % POINTS] = sums[point % POINTS] + V::load(from.add(point * self.sum_len));
                }
                both_ways!(to_taps: 6 to 3,
                    |row, column| sums[row * 6 + column],
                    |value| value.store_some(to.add((row * 3 + column) * channels * filters), filters - filter));
            }
        }
    }
}

impl Routine for KernelGradient {
    fn scratch_bytes(&self) -> usize {
        (self.partials * POINTS * self.sum_len + self.workers * self.worker_len()) * size_of::<f32>()
    }

    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let (isa, sums_len) = (machine.isa, self.partials * POINTS * self.sum_len);
        // SAFETY: each task has its own partial sum or its own channels, and each worker its own scratch.
        unsafe {
            machine.parallel(self.workers, self.partials, &|partial, worker| {
                self.add_blocks(
                    isa,
                    at,
                    partial,
                    at.scratch.cast::<f32>().add(sums_len + worker * self.worker_len()),
                );
            });
            machine.split(self.sources[0].spec.shape[3], 1, sums_len / 2, &|channels| {
                channels.for_each(|channel| dispatch!(isa, V => self.finish::<V>(at, channel)));
            });
        }
        Ok(())
    }
}
