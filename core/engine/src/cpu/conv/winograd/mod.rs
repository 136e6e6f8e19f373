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
#[cfg(test)]
mod tests;

use core::ops::Range;

pub(in crate::cpu) use conv::WinogradConv;
pub(in crate::cpu) use kernel_gradient::WinogradKernelGradient;
use transforms::{from_gradients, from_pixels};

use crate::{
    backend::Address,
    cpu::{
        CACHE_LINE_FLOATS, Isa,
        matmul::prefetch::{Prefetcher, Purpose},
        mixed_precision::FloatFormat,
        padded,
        simd::Vector,
        slice_at_mut,
    },
    op::Window,
    shape::Spec,
};

const POINTS: usize = 36;

/// The fewest channels and filters, and the fewest tiles, for which the transforms pay.
const MIN_CHANNELS: usize = 12;
const MIN_TILES: usize = 64;

/// The most channels times filters. The transformed kernel has 36 floats for each.
const MAX_CHANNEL_PAIRS: usize = 1 << 16;

/// On average, this many of a tile's 16 results must lie inside the image.
const MIN_RESULTS_PER_TILE: usize = 9;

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

    /// The floats from one point's matrix to the next. An odd number of cache lines keeps the
    /// matrices out of each other's cache sets.
    fn point_step(&self, row_len: usize) -> usize {
        padded(self.per_block * row_len) | CACHE_LINE_FLOATS
    }
}

/// Reads and transforms the tiles of a tensor: 6×6 pixels each, or 4×4 for the gradient of the
/// results.
struct TileReader {
    spec: Spec,
    side: usize,
    /// The padding above and to the left of the image.
    overhang: [usize; 2],
    /// The number of channels, rounded up to whole vectors.
    row_len: usize,
}

impl TileReader {
    fn new(isa: Isa, spec: Spec, side: usize, overhang: [usize; 2]) -> Self {
        Self {
            spec,
            side,
            overhang,
            row_len: spec.shape[3].next_multiple_of(isa.lanes()),
        }
    }

    /// The floats in a line of a strip's copy. Whole vectors are read, so it ends with a spare one.
    fn line_len(&self, tiles: usize) -> usize {
        padded((4 * tiles + self.side - 4) * self.spec.shape[3]) + CACHE_LINE_FLOATS
    }

    fn scratch_len(&self, tiles: &Tiles) -> usize {
        self.side * self.line_len(tiles.longest_strip())
    }

    /// Prefetches the lines of the images that `block` reads and earlier blocks did not.
    fn prefetch(&self, images: Address, tiles: &Tiles, block: usize, prefetcher: &mut Prefetcher) {
        let shape = self.spec.shape;
        let lines = tiles.lines(block);
        let line_bytes = shape[2] * shape[3] * self.spec.dtype.size();
        // The gradient of an unpadded convolution has more lines than its source. Unclipped, its
        // last ones would count as lines of the next image, and `end` could come before `first`.
        let source_line = |line: usize| {
            let image = line / tiles.size[0];
            image * shape[1] + (line % tiles.size[0]).min(shape[1])
        };
        let [first, end] = [lines.start, lines.end].map(source_line);
        prefetcher.add(
            Purpose::Reading,
            images.wrapping_add((first + (self.side - 4) / 2) * line_bytes),
            [end - first, line_bytes],
            line_bytes,
        );
    }

    /// Writes each point of each of a block's tiles as a row of that point's matrix.
    ///
    /// # Safety
    /// `images` must match `spec`, and `strip` must come from [`Tiles::strips`]. `scratch` must
    /// hold `scratch_len` floats and `to` a matrix for each point, `point_step` apart, and no other
    /// thread may use either.
    unsafe fn transform(
        &self,
        isa: Isa,
        images: Address,
        strip: &Strip,
        scratch: *mut f32,
        to: *mut f32,
        point_step: usize,
    ) {
        let [height, width, channels] = [1, 2, 3].map(|axis| self.spec.shape[axis]);
        let format = FloatFormat::of(self.spec);
        let line_len = self.line_len(strip.places.len());
        let span = 4 * strip.places.len() + self.side - 4;
        let before = self.overhang[1].saturating_sub(strip.corner[1]);
        let first = strip.corner[1] + before - self.overhang[1];
        let copied = (span - before).min(width.saturating_sub(first)) * channels;
        let before = before * channels;
        // SAFETY: the copy is clipped to the image and fits in `scratch_len`. It covers every tile
        // of the strip, with a spare vector, and each tile has its own row of the matrices.
        unsafe {
            for row in 0..self.side {
                let line = (strip.corner[0] + row).wrapping_sub(self.overhang[0]);
                let copy = slice_at_mut(scratch, row * line_len, line_len);
                let copied = if line < height { copied } else { 0 };
                copy[..before].fill(0.0);
                copy[before + copied..].fill(0.0);
                if copied > 0 {
                    let from = format.at(
                        images,
                        ((strip.image * height + line) * width + first) * channels,
                    );
                    format.read(isa, from, &mut copy[before..][..copied]);
                }
            }
            dispatch!(isa, V => for (tile, place) in strip.places.clone().enumerate() {
                for channel in (0..channels).step_by(V::LANES) {
                    let from = scratch.add(4 * tile * channels + channel);
                    let to = to.add(place * self.row_len + channel);
                    macro_rules! transform {
                        ($transform:ident, $side:literal) => {
                            transform_2d!($transform: $side to 6,
                                |row, column| V::load(from.add(row * line_len + column * channels)),
                                |value| value.store(to.add((row * 6 + column) * point_step)))
                        };
                    }
                    if self.side == 6 {
                        transform!(from_pixels, 6)
                    } else {
                        transform!(from_gradients, 4)
                    }
                }
            });
        }
    }
}
