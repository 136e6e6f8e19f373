//! 3×3 convolution and its gradients by Winograd's F(4×4, 3×3), with a quarter of the
//! multiplications.
//!
//! The output is divided into 4×4 tiles, each of which depends on 6×6 pixels. A tile and the kernel
//! are both treated as polynomials and evaluated at 6×6 points, where convolving is multiplying.
//! Summing over the channels then makes one GEMM for each of the 36 points:
//!
//! ```text
//!  6×6 pixels --from_pixels--> 36 × [tiles, channels] --+
//!                                                       +-- 36 GEMMs --> 36 × [tiles, filters]
//!  3×3 kernel --from_taps--> 36 × [channels, filters] --+                        |
//!                                                       4×4 results <--to_results+
//! ```
//!
//! A block of tiles goes through all three stages while it is in cache.

#[macro_use]
mod transforms;

mod conv;
mod kernel_gradient;
mod products;
mod reader;
#[cfg(test)]
mod tests;

use core::ops::Range;

pub(in crate::cpu) use conv::WinogradConv;
pub(in crate::cpu) use kernel_gradient::WinogradKernelGradient;

use crate::{cpu::Isa, op::Window, shape::Spec};

const POINTS: usize = 36;

/// The fewest channels and filters, and the fewest tiles, for which the transforms pay.
const MIN_CHANNELS: usize = 12;
const MIN_TILES: usize = 64;

/// The most channels times filters. The transformed kernel has 36 floats for each.
const MAX_CHANNEL_PAIRS: usize = 1 << 16;

/// On average, this many of a tile's 16 results must lie inside the image.
const MIN_RESULTS_PER_TILE: usize = 9;

/// The floats that are left unused after each worker's scratch. The points are written with long strides, which the
/// hardware prefetcher follows this far into the next worker's, taking its cache lines away.
fn gap_between(workers: usize) -> usize {
    if workers > 1 { 20 << 10 } else { 0 }
}

/// Whether Winograd's method applies and beats direct convolution. The image transforms are
/// amortised over the channels, and the kernel's over the tiles.
pub(in crate::cpu) fn suits(isa: Isa, window: &Window, images: Spec, filters: usize) -> bool {
    let shape = images.shape;
    let channels = images.shape[3];
    let [height, width] = [0, 1].map(|axis| window.place(axis, shape[1 + axis]).0);
    let tiles = height.div_ceil(4) * width.div_ceil(4);
    !cfg!(target_os = "none")
        && (window.size, window.strides, window.dilation) == ([3; 2], [1; 2], [1; 2])
        && channels.min(filters) >= isa.lanes().max(MIN_CHANNELS)
        && channels.saturating_mul(filters) <= MAX_CHANNEL_PAIRS
        && tiles.saturating_mul(shape[0]) >= channels.max(filters).max(MIN_TILES)
        && height * width >= MIN_RESULTS_PER_TILE * tiles
}

/// The tiles of a batch of results, numbered in row-major order and grouped into blocks.
struct Tiles {
    /// Of the results, in pixels.
    size: [usize; 2],
    count: usize,
    per_block: usize,
}

/// A horizontal run of tiles: their image, the first one's corner, and their indices in the block.
struct Strip {
    image: usize,
    corner: [usize; 2],
    places: Range<usize>,
}

impl Tiles {
    fn new(results: Spec, per_block: usize) -> Self {
        let size = [results.shape[1], results.shape[2]];
        Self {
            size,
            count: results.shape[0] * size[0].div_ceil(4) * size[1].div_ceil(4),
            per_block,
        }
    }

    fn blocks(&self) -> usize {
        self.count.div_ceil(self.per_block)
    }

    fn len_of(&self, block: usize) -> usize {
        self.per_block.min(self.count - block * self.per_block)
    }

    /// The lines of results, counted through the batch, whose first tile is in `block`.
    fn lines(&self, block: usize) -> Range<usize> {
        let [down, across] = self.size.map(|len| len.div_ceil(4));
        let line = |block: usize| {
            let strip = (block * self.per_block).min(self.count).div_ceil(across);
            strip / down * self.size[0] + strip % down * 4
        };
        line(block)..line(block + 1)
    }

    fn longest_strip(&self) -> usize {
        self.per_block.min(self.size[1].div_ceil(4))
    }

    fn strips(&self, block: usize) -> impl Iterator<Item = Strip> {
        let [down, across] = self.size.map(|len| len.div_ceil(4));
        let len = self.len_of(block);
        let mut done = 0;
        core::iter::from_fn(move || {
            let tile = block * self.per_block + done;
            let line = tile / across;
            let first = tile % across;
            let places = done..len.min(done + across - first);
            done = places.end;
            (!places.is_empty()).then(|| Strip {
                image: line / down,
                corner: [line % down * 4, first * 4],
                places,
            })
        })
    }
}
