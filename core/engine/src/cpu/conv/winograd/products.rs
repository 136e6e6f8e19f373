//! The GEMMs between the transforms, and the layout that all three stages share.
//!
//! A block's points are stored as `[vector of channels][tile][slot][lane]`, with a slot for each point. Whatever the
//! number of channels, the steps between tiles and between points are then constants, which the compiler writes into
//! the addresses. These GEMMs are too shallow to hide any other work on addresses.

use super::POINTS;
use crate::cpu::{Isa, matmul::prefetch::Prefetcher, padded, simd::Vector};

/// The spare slot lets a point's results overwrite the point before it. An odd number also spreads the tiles over the
/// cache's sets.
pub(super) const SLOTS: usize = POINTS + 1;

/// The convolution multiplies this many tiles at a time, or half as many.
pub(super) const TILE_GROUP: usize = 12;

/// The points of a block of tiles.
#[derive(Clone, Copy)]
pub(super) struct Points {
    pub first: *mut f32,
    /// The floats from one vector of channels to the next.
    pub plane_len: usize,
}

impl Points {
    pub fn plane_len(isa: Isa, tiles: usize) -> usize {
        padded(tiles * SLOTS * isa.lanes())
    }

    #[inline(always)]
    pub fn at<V: Vector>(self, plane: usize, tile: usize, slot: usize) -> *mut f32 {
        self.first
            .wrapping_add(plane * self.plane_len + (tile * SLOTS + slot) * V::LANES)
    }
}

/// Adds `depth` outer products to `sums`. The steps of A and of B are `[within a product, between products]`.
///
/// # Safety
/// Every element of A, and every vector of B, that the steps reach must be readable.
#[inline(always)]
unsafe fn add_products<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    (mut a, a_steps): (*const f32, [usize; 2]),
    (mut b, b_steps): (*const f32, [usize; 2]),
    depth: usize,
) {
    for _ in 0..depth {
        // SAFETY: these are the reads that the caller guarantees.
        unsafe {
            let mut row = [V::splat(0.0); VECTORS];
            for j in 0..VECTORS {
                row[j] = V::load(b.add(j * b_steps[0]));
            }
            for i in 0..ROWS {
                let factor = V::splat(*a.add(i * a_steps[0]));
                for j in 0..VECTORS {
                    sums[i][j] = factor.mul_add(row[j], sums[i][j]);
                }
            }
        }
        a = a.wrapping_add(a_steps[1]);
        b = b.wrapping_add(b_steps[1]);
    }
}

/// Each point's pixels, in the slot after its own, times its kernel. The results go into its own slot.
pub(super) struct ThroughKernel {
    pub points: Points,
    /// A multiple of [`TILE_GROUP`].
    pub tiles: usize,
    pub channels: usize,
    pub columns: usize,
    /// Each point's is packed into panels, and takes `packed_len` floats.
    pub kernel: *const f32,
    pub packed_len: usize,
}

impl ThroughKernel {
    /// # Safety
    /// The kernel and the pixels must have been written. The points must have a plane for each vector of channels and
    /// of columns, and no other thread may use them.
    pub unsafe fn run(&self, isa: Isa, prefetcher: &mut Prefetcher) {
        let panels = self.columns.div_ceil(2 * isa.lanes());
        prefetcher.spread_over(POINTS * panels * self.tiles / TILE_GROUP);
        // SAFETY: each panel's vectors are among those of the columns.
        dispatch!(isa, V => unsafe {
            for point in 0..POINTS {
                for panel in 0..panels {
                    if self.columns <= (2 * panel + 1) * V::LANES {
                        self.panel::<V, TILE_GROUP, 1>(point, panel, prefetcher);
                    } else if V::LANES == 16 {
                        self.panel::<V, TILE_GROUP, 2>(point, panel, prefetcher);
                    } else {
                        self.panel::<V, { TILE_GROUP / 2 }, 2>(point, panel, prefetcher);
                    }
                }
            }
        });
    }

    /// # Safety
    /// As for [`run`](Self::run), and the panel must have `VECTORS` vectors of columns.
    #[inline(always)]
    unsafe fn panel<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        point: usize,
        panel: usize,
        prefetcher: &mut Prefetcher,
    ) {
        let Self {
            points, channels, ..
        } = *self;
        let width = 2 * V::LANES;
        // SAFETY: the rows are tiles of the block, and the depth runs over the channels that exist.
        unsafe {
            let kernel = self
                .kernel
                .add(point * self.packed_len + panel * channels * width);
            for tile in (0..self.tiles / ROWS).map(|group| group * ROWS) {
                prefetcher.issue();
                let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
                for plane in 0..channels.div_ceil(V::LANES) {
                    let channel = plane * V::LANES;
                    add_products(
                        &mut sums,
                        (
                            points.at::<V>(plane, tile, point + 1),
                            [SLOTS * V::LANES, 1],
                        ),
                        (kernel.add(channel * width), [V::LANES, width]),
                        V::LANES.min(channels - channel),
                    );
                }
                for j in 0..VECTORS {
                    let to = points.at::<V>(2 * panel + j, tile, point);
                    for i in 0..ROWS {
                        sums[i][j].store(to.add(i * SLOTS * V::LANES));
                    }
                }
            }
        }
    }
}

/// For each point, the sum over a block's tiles of its pixels times its gradients.
pub(super) struct OverTiles {
    /// Of the pixels and of the gradients. Each point is in the slot after its own.
    pub points: [Points; 2],
    pub planes: [usize; 2],
    pub tiles: usize,
    /// `[point][channel][filter]`, with whole vectors of both.
    pub sums: *mut f32,
    /// Whether to add to the sums, rather than replace them.
    pub accumulate: bool,
}

impl OverTiles {
    /// # Safety
    /// The points must have been written, and no other thread may use the sums.
    pub unsafe fn run(&self, isa: Isa, prefetcher: &mut Prefetcher) {
        let panels = self.planes[1].div_ceil(2);
        prefetcher.spread_over(POINTS * panels * self.planes[0]);
        // SAFETY: each panel's vectors are planes of the gradients, and each number of rows divides the lanes.
        dispatch!(isa, V => unsafe {
            for point in 0..POINTS {
                for panel in 0..panels {
                    match (V::LANES, self.planes[1] - 2 * panel) {
                        (8.., 1) => self.panel::<V, 8, 1>(point, panel, prefetcher),
                        (_, 1) => self.panel::<V, 2, 1>(point, panel, prefetcher),
                        (16, _) => self.panel::<V, 8, 2>(point, panel, prefetcher),
                        (4.., _) => self.panel::<V, 4, 2>(point, panel, prefetcher),
                        _ => self.panel::<V, 2, 2>(point, panel, prefetcher),
                    }
                }
            }
        });
    }

    /// # Safety
    /// As for [`run`](Self::run). The panel must have `VECTORS` planes, and `ROWS` must divide the lanes.
    #[inline(always)]
    unsafe fn panel<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        point: usize,
        panel: usize,
        prefetcher: &mut Prefetcher,
    ) {
        let [pixels, gradients] = self.points;
        let [channels, filters] = [self.planes[0] * V::LANES, self.planes[1] * V::LANES];
        let tile_step = SLOTS * V::LANES;
        for channel in (0..channels / ROWS).map(|group| group * ROWS) {
            if channel % V::LANES == 0 {
                prefetcher.issue();
            }
            // SAFETY: the rows are lanes of one plane, the depth runs over the block's tiles, and the sums have a row
            // for each lane.
            unsafe {
                let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
                add_products(
                    &mut sums,
                    (
                        pixels
                            .at::<V>(channel / V::LANES, 0, point + 1)
                            .add(channel % V::LANES),
                        [1, tile_step],
                    ),
                    (
                        gradients.at::<V>(2 * panel, 0, point + 1),
                        [gradients.plane_len, tile_step],
                    ),
                    self.tiles,
                );
                let corner = self
                    .sums
                    .add((point * channels + channel) * filters + 2 * panel * V::LANES);
                if self.accumulate {
                    for i in 0..ROWS {
                        for j in 0..VECTORS {
                            sums[i][j] =
                                sums[i][j] + V::load(corner.add(i * filters + j * V::LANES));
                        }
                    }
                }
                for i in 0..ROWS {
                    for j in 0..VECTORS {
                        sums[i][j].store(corner.add(i * filters + j * V::LANES));
                    }
                }
            }
        }
    }
}
