//! The first stage: reading tiles of pixels, or of the results' gradient, and evaluating them at the points.

use core::ops::Range;

use super::{
    Strip, Tiles,
    products::Points,
    transforms::{from_gradients, from_pixels},
};
use crate::{
    backend::Address,
    cpu::{
        CACHE_LINE_FLOATS, Isa,
        matmul::prefetch::{Prefetcher, Purpose},
        mixed_precision::FloatFormat,
        padded,
        simd::{Vector, align_spills},
        slice_at_mut,
    },
    dtype::DType,
    shape::Spec,
};

/// Reads and transforms the tiles of a tensor: 6×6 pixels each, or 4×4 for the gradient of the
/// results.
pub(super) struct TileReader {
    pub spec: Spec,
    side: usize,
    /// The padding above and to the left of the image.
    overhang: [usize; 2],
    /// The vectors that the channels take.
    pub planes: usize,
    /// Whether each strip is copied first, because it is not whole vectors of `float32`.
    is_copied: bool,
}

impl TileReader {
    pub fn new(isa: Isa, spec: Spec, side: usize, overhang: [usize; 2]) -> Self {
        let channels = spec.shape[3];
        Self {
            spec,
            side,
            overhang,
            planes: channels.div_ceil(isa.lanes()),
            is_copied: spec.dtype != DType::F32 || !channels.is_multiple_of(isa.lanes()),
        }
    }

    /// The floats in a line of a strip's copy. Whole vectors are read, so it ends with a spare one.
    fn line_len(&self, tiles: usize) -> usize {
        padded((4 * tiles + self.side - 4) * self.spec.shape[3]) + CACHE_LINE_FLOATS
    }

    /// Room for a strip's copy, or else for the one line of zeros that is read above and below the image.
    pub fn scratch_len(&self, tiles: &Tiles) -> usize {
        let lines = if self.is_copied { self.side } else { 1 };
        lines * self.line_len(tiles.longest_strip())
    }

    /// Prefetches the lines of the images that `block` reads and earlier blocks did not.
    pub fn prefetch(
        &self,
        images: Address,
        tiles: &Tiles,
        block: usize,
        prefetcher: &mut Prefetcher,
    ) {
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

    /// Writes each point of each of a strip's tiles into the slot after its own.
    ///
    /// # Safety
    /// `images` must match `spec`, and `strip` must come from [`Tiles::strips`]. `scratch` must
    /// hold `scratch_len` floats and `to` the block's planes, and no other thread may use either.
    pub unsafe fn transform(
        &self,
        isa: Isa,
        images: Address,
        strip: &Strip,
        scratch: *mut f32,
        to: Points,
    ) {
        let [height, width, channels] = [1, 2, 3].map(|axis| self.spec.shape[axis]);
        let format = FloatFormat::of(self.spec);
        let line_len = self.line_len(strip.places.len());
        let span = 4 * strip.places.len() + self.side - 4;
        let before = self.overhang[1].saturating_sub(strip.corner[1]);
        let first = strip.corner[1] + before - self.overhang[1];
        let inside = (span - before).min(width.saturating_sub(first));

        // Where each line's first pixel inside the image is.
        let mut lines = [scratch.cast_const(); 6];
        for row in 0..self.side {
            let line = (strip.corner[0] + row).wrapping_sub(self.overhang[0]);
            // SAFETY: the pixels are clipped to the image, and a line of the scratch holds them and a spare vector.
            unsafe {
                let copy = slice_at_mut(
                    scratch,
                    if self.is_copied { row * line_len } else { 0 },
                    line_len,
                );
                if line >= height || inside == 0 {
                    copy.fill(0.0);
                    lines[row] = copy.as_ptr();
                    continue;
                }
                let from = format.at(
                    images,
                    ((strip.image * height + line) * width + first) * channels,
                );
                lines[row] = from.cast();
                if self.is_copied {
                    let (pixels, spare) = copy.split_at_mut(inside * channels);
                    format.read(isa, from, pixels);
                    spare.fill(0.0);
                    lines[row] = copy.as_ptr();
                }
            }
        }
        let pixels = StripPixels {
            lines,
            channels,
            before,
            inside,
        };
        // SAFETY: the lines have been set up so, and the caller gave this thread the points.
        dispatch!(isa, V => unsafe { pixels.transform::<V>(self.side, strip.places.clone(), to) });
    }
}

/// A strip's pixels. The first `before` of each line are zeros, then `inside` are in memory, and the rest are zeros.
#[derive(Clone, Copy)]
struct StripPixels {
    lines: [*const f32; 6],
    channels: usize,
    before: usize,
    inside: usize,
}

impl StripPixels {
    /// # Safety
    /// The first `side` lines must be readable in whole vectors, and no other thread may use `places` of `points`.
    #[inline(always)]
    unsafe fn transform<V: Vector>(self, side: usize, places: Range<usize>, points: Points) {
        align_spills();
        let Self {
            lines,
            channels,
            before,
            inside,
        } = self;
        for (tile, place) in places.enumerate() {
            for plane in 0..channels.div_ceil(V::LANES) {
                let to = points.at::<V>(plane, place, 1);
                let pixel = |column: usize| (4 * tile + column).wrapping_sub(before);
                macro_rules! transform {
                    ($transform:ident, $side:literal) => {
                        transform_2d!($transform: $side to 6,
                            |row, column| V::load(lines[row].add(pixel(column) * channels + plane * V::LANES)),
                            if pixel(column) < inside,
                            |value| value.store(to.add((row * 6 + column) * V::LANES)))
                    };
                }
                // SAFETY: only the pixels in memory are read, and each tile has its own slots.
                unsafe {
                    if side == 6 {
                        transform!(from_pixels, 6)
                    } else {
                        transform!(from_gradients, 4)
                    }
                }
            }
        }
    }
}
