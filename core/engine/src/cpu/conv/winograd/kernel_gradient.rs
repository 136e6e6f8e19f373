//! The gradient with respect to the kernel. For each point it is a GEMM whose depth is the tiles.

use super::{
    POINTS, Tiles,
    products::{OverTiles, Points},
    reader::TileReader,
    transforms::to_taps,
};
use crate::{
    backend::OpCall,
    cpu::{
        Isa, Machine, Operands, Routine, machine::portion, matmul::prefetch::Prefetcher, padded,
        simd::Vector,
    },
    error::Result,
    op::Window,
};

/// The tiles in a block, which is the depth that is summed in registers.
pub(super) const BLOCK_TILES: usize = 32;

/// The fewest partial sums, unless there are fewer blocks.
const MIN_PARTIALS: usize = 2;

/// The most partial sums.
const MAX_PARTIALS: usize = 16;

/// The blocks are divided among partial sums. Their number depends only on the shapes, so the
/// result does not depend on the threads.
pub(in crate::cpu) struct WinogradKernelGradient {
    /// The images, and the gradient of the results.
    sources: [TileReader; 2],
    tiles: Tiles,
    plane_len: usize,
    /// The floats of one point of a partial sum.
    sum_len: usize,
    pub(super) partials: usize,
    workers: usize,
}

impl WinogradKernelGradient {
    pub fn new(machine: &Machine, window: &Window, call: &OpCall) -> Self {
        let isa = machine.isa;
        let images = call.inputs[0];
        let gradient = call.inputs[1];
        let overhang = [0, 1].map(|axis| window.place(axis, images.shape[1 + axis]).1);
        let sources = [
            TileReader::new(isa, images, 6, overhang),
            TileReader::new(isa, gradient, 4, [0; 2]),
        ];
        let tiles = Tiles::new(gradient, BLOCK_TILES);
        let sum_len = sources[0].planes * sources[1].planes * isa.lanes().pow(2);
        // The partial sums together should take less than half the memory of the images.
        let affordable = images.shape.size() / (2 * POINTS * sum_len);
        let partials =
            (1 << affordable.clamp(MIN_PARTIALS, MAX_PARTIALS).ilog2()).min(tiles.blocks());
        Self {
            plane_len: Points::plane_len(isa, BLOCK_TILES),
            workers: machine
                .workers(gradient.shape.size().saturating_mul(images.shape[3]) / 4)
                .min(partials),
            sources,
            tiles,
            sum_len,
            partials,
        }
    }

    fn sums_len(&self) -> usize {
        padded(self.partials * POINTS * self.sum_len)
    }

    fn worker_len(&self) -> usize {
        let strip = self
            .sources
            .iter()
            .map(|source| source.scratch_len(&self.tiles))
            .max();
        (self.sources[0].planes + self.sources[1].planes) * self.plane_len
            + strip.unwrap_or(0)
            + super::gap_between(self.workers)
    }

    /// # Safety
    /// `operands` must be valid, and no other thread may use this partial sum or `scratch`.
    unsafe fn add_blocks(&self, isa: Isa, operands: Operands, partial: usize, scratch: *mut f32) {
        let planes = self.sources.each_ref().map(|source| source.planes);
        let after = |planes: usize| scratch.wrapping_add(planes * self.plane_len);
        let points = [0, planes[0]].map(|skipped| Points {
            first: after(skipped),
            plane_len: self.plane_len,
        });
        let strip_buffer = after(planes[0] + planes[1]);
        let blocks = portion(self.tiles.blocks(), self.partials, partial);
        // SAFETY: `worker_len` sized `scratch` for two sets of points and a strip, and the caller
        // gave it and this partial sum to this thread alone.
        unsafe {
            for block in blocks.clone() {
                let mut prefetcher = Prefetcher::default();
                for (input, source) in self.sources.iter().enumerate() {
                    let tensor = operands.inputs[input];
                    for strip in self.tiles.strips(block) {
                        source.transform(isa, tensor, &strip, strip_buffer, points[input]);
                    }
                    source.prefetch(tensor, &self.tiles, block + 1, &mut prefetcher);
                }
                let products = OverTiles {
                    points,
                    planes,
                    tiles: self.tiles.len_of(block),
                    sums: operands
                        .scratch
                        .cast::<f32>()
                        .add(partial * POINTS * self.sum_len),
                    accumulate: block > blocks.start,
                };
                products.run(isa, &mut prefetcher);
            }
        }
    }

    /// Adds up the partial sums for one channel, and turns them into its taps.
    ///
    /// # Safety
    /// `operands` must be valid with every partial sum complete, `channel` must exist, and no other
    /// thread may write its taps.
    #[inline(always)]
    unsafe fn finish<V: Vector>(&self, operands: Operands, channel: usize) {
        let [channels, filters] = [0, 1].map(|input| self.sources[input].spec.shape[3]);
        for filter in (0..filters).step_by(V::LANES) {
            // SAFETY: the rows of the partial sums are padded to whole vectors, and the stores are
            // clipped to this channel's filters.
            unsafe {
                let from = operands
                    .scratch
                    .cast::<f32>()
                    .add(channel * self.sources[1].planes * V::LANES + filter);
                let to = operands.output::<f32>(0).add(channel * filters + filter);
                let mut sums = [V::splat(0.0); POINTS];
                for point in 0..self.partials * POINTS {
                    sums[point % POINTS] =
                        sums[point % POINTS] + V::load(from.add(point * self.sum_len));
                }
                transform_2d!(to_taps: 6 to 3,
                |row, column| sums[row * 6 + column],
                |value| value.store_some(
                    to.add((row * 3 + column) * channels * filters),
                    filters - filter,
                ));
            }
        }
    }
}

impl Routine for WinogradKernelGradient {
    fn scratch_bytes(&self) -> usize {
        (self.sums_len() + self.workers * self.worker_len()) * size_of::<f32>()
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let isa = machine.isa;
        let sums_len = self.sums_len();
        // SAFETY: each task has its own partial sum or its own channels, and each worker its own
        // scratch.
        unsafe {
            machine.parallel(self.workers, self.partials, &|partial, worker| {
                self.add_blocks(
                    isa,
                    operands,
                    partial,
                    operands
                        .scratch
                        .cast::<f32>()
                        .add(sums_len + worker * self.worker_len()),
                );
            });
            machine.split(
                self.sources[0].spec.shape[3],
                1,
                sums_len / 2,
                &|channels| {
                    channels.for_each(
                        |channel| dispatch!(isa, V => self.finish::<V>(operands, channel)),
                    );
                },
            );
        }
        Ok(())
    }
}
