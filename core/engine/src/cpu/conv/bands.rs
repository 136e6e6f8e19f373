//! Reading images in cache-sized bands of rows, for direct convolution and its gradients.

use alloc::{vec, vec::Vec};
use core::ops::Range;

use crate::{
    backend::Address,
    cpu::{
        Isa,
        matmul::prefetch::{Prefetcher, Purpose},
        mixed_precision::FloatFormat,
        padded, slice_at_mut,
    },
    op::Window,
    shape::Spec,
};

/// The floats that a band should read or write, at most, to stay in cache.
pub(super) const BAND_FLOATS: usize = if cfg!(target_os = "none") {
    1 << 9
} else {
    1 << 13
};

/// With fewer pixels in a band, register tiles would be partly empty and the kernel reread too
/// often.
pub(super) const MIN_BAND_PIXELS: usize = 48;

/// Which source positions each target position reads, along one axis of a convolution.
///
/// Target position `j * phases.len() + p` reads the source at `j * step + offset`, for each tap
/// (kernel position) of phase `p`. The forward pass has one phase. The backward pass has one for
/// each position within the stride, which avoids multiplying by the zeros of a transposed
/// convolution.
pub(super) struct ConvAxis {
    /// Each tap's index in the kernel and its offset, by rising offset.
    pub phases: Vec<Vec<(usize, isize)>>,
    pub step: usize,
    source_len: usize,
    pub target_len: usize,
    /// The lowest offset, and the distance from there to just past the highest.
    pub lowest: isize,
    reach: usize,
}

impl ConvAxis {
    pub fn forward(window: &Window, axis: usize, len: usize) -> Self {
        let (positions, overhang) = window.place(axis, len);
        let taps = (0..window.size[axis]).map(|tap| {
            (
                tap,
                (tap * window.dilation[axis]) as isize - overhang as isize,
            )
        });
        Self::new(vec![taps.collect()], window.strides[axis], len, positions)
    }

    pub fn backward(window: &Window, axis: usize, len: usize) -> Self {
        let (positions, overhang) = window.place(axis, len);
        let stride = window.strides[axis] as isize;
        let taps = |phase: usize| {
            let distances = (0..window.size[axis]).rev().map(|tap| {
                (
                    tap,
                    (phase + overhang) as isize - (tap * window.dilation[axis]) as isize,
                )
            });
            distances
                .filter(|(_, distance)| distance % stride == 0)
                .map(|(tap, distance)| (tap, distance / stride))
                .collect()
        };
        Self::new(
            (0..window.strides[axis].min(len)).map(taps).collect(),
            1,
            positions,
            len,
        )
    }

    fn new(
        phases: Vec<Vec<(usize, isize)>>,
        step: usize,
        source_len: usize,
        target_len: usize,
    ) -> Self {
        let offsets = || phases.iter().flatten().map(|&(_, offset)| offset);
        let lowest = offsets().min().unwrap_or(0);
        let highest = offsets().max().unwrap_or(0);
        Self {
            phases,
            step,
            source_len,
            target_len,
            lowest,
            reach: (highest - lowest) as usize + 1,
        }
    }

    /// How many values `j` takes.
    pub fn count(&self) -> usize {
        self.target_len.div_ceil(self.phases.len())
    }

    /// The source positions that `count` values of `j` read.
    fn span(&self, count: usize) -> usize {
        (count - 1) * self.step + self.reach
    }

    /// The offsets of all the phases' taps, rising and each only once.
    fn offsets(&self) -> Vec<isize> {
        let mut offsets: Vec<isize> = self
            .phases
            .iter()
            .flatten()
            .map(|&(_, offset)| offset)
            .collect();
        offsets.sort_unstable();
        offsets.dedup();
        offsets
    }

    fn overhangs(&self) -> bool {
        self.lowest != 0 || self.span(self.count()) > self.source_len
    }
}

/// Source images, read a band at a time with zeros around them.
///
/// A band is usually a run of neighbouring lines. Where dilation or a stride leaves most of those
/// unread, the copy holds only each tap's own lines, one tap after another. For a band two lines
/// high and three taps with a dilation of 100:
///
/// ```text
/// neighbouring:  0 1 2 3 .. 200 201
/// by tap:        0 1 | 100 101 | 200 201
/// ```
pub(super) struct Bands {
    pub down: ConvAxis,
    pub across: ConvAxis,
    pub channels: usize,
    /// The values of `j`, going down, in a band.
    pub height: usize,
    format: FloatFormat,
    /// Whether each band is copied, to pad it or to convert it from `bfloat16`.
    pub is_copied: bool,
    /// The taps' offsets going down, if the copy is laid out by tap.
    pub tap_offsets: Option<Vec<isize>>,
}

impl Bands {
    /// A band is at most `most` lines high, and lower if it would not fit in cache, but has at
    /// least `MIN_BAND_PIXELS`.
    pub fn new([down, across]: [ConvAxis; 2], images: Spec, most: usize) -> Self {
        let channels = images.shape[3];
        let format = FloatFormat::of(images);
        let is_copied = format.is_bf16 || down.overhangs() || across.overhangs();
        let mut bands = Self {
            down,
            across,
            channels,
            height: 1,
            format,
            is_copied,
            tap_offsets: None,
        };
        let least = MIN_BAND_PIXELS.div_ceil(bands.across.count());
        let height = (BAND_FLOATS / bands.line_step() / bands.down.step)
            .min(most)
            .max(least);
        bands.height = bands
            .down
            .count()
            .div_ceil(bands.down.count().div_ceil(height));
        let offsets = bands.down.offsets();
        if is_copied && offsets.len() * bands.height < bands.down.span(bands.height) {
            bands.tap_offsets = Some(offsets);
        }
        bands
    }

    pub fn per_image(&self) -> usize {
        self.down.count().div_ceil(self.height)
    }

    /// The image and the values of `j` that make band `index`.
    pub fn locate(&self, index: usize) -> (usize, Range<usize>) {
        let first = index % self.per_image() * self.height;
        (
            index / self.per_image(),
            first..self.down.count().min(first + self.height),
        )
    }

    /// The floats from one line of a band to the next.
    pub fn line_step(&self) -> usize {
        self.channels
            * if self.is_copied {
                self.across.span(self.across.count())
            } else {
                self.across.source_len
            }
    }

    /// The floats from the line that a tap reads for one value of `j` to the one for the next.
    pub fn row_step(&self) -> usize {
        let lines = if self.tap_offsets.is_some() {
            1
        } else {
            self.down.step
        };
        lines * self.line_step()
    }

    /// The offset in a band of the first line that is read by the tap at vertical `offset`.
    pub fn tap_start(&self, offset: isize) -> usize {
        let line = if let Some(offsets) = &self.tap_offsets {
            offsets.partition_point(|&other| other < offset) * self.height
        } else {
            (offset - self.down.lowest) as usize
        };
        line * self.line_step()
    }

    /// The floats from one tap's lines to the next one's, where the taps are `dilation` lines
    /// apart.
    pub fn tap_step(&self, dilation: usize) -> usize {
        self.tap_start(self.down.lowest + dilation as isize)
    }

    pub fn scratch_len(&self) -> usize {
        let lines = match &self.tap_offsets {
            Some(offsets) => offsets.len() * self.height,
            None if self.is_copied => self.down.span(self.height),
            None => 0,
        };
        padded(lines * self.line_step())
    }

    /// The floats of the scratch that a copy of a band with this many lines fills.
    pub fn copied_parts(&self, lines: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let (count, len) = match &self.tap_offsets {
            Some(offsets) => (offsets.len(), lines * self.line_step()),
            None => (1, self.down.span(lines) * self.line_step()),
        };
        let step = self.height * self.line_step();
        (0..count).map(move |part| part * step..part * step + len)
    }

    /// Prefetches the lines that band `index` steps through. It need not exist.
    pub fn prefetch(&self, images: Address, index: usize, prefetcher: &mut Prefetcher) {
        let down = &self.down;
        let (image, lines) = self.locate(index);
        let line_bytes = self.across.source_len * self.channels * self.format.bytes();
        let first = image * down.source_len + lines.start * down.step;
        let start = images.wrapping_add(first * line_bytes);
        prefetcher.add(
            Purpose::Reading,
            start,
            [lines.len() * down.step + 1, line_bytes],
            line_bytes,
        );
    }

    /// Returns the top left corner of the band's first window: in the images, or in a padded copy
    /// that is made in `scratch`.
    ///
    /// # Safety
    /// `images` must be the tensor that `new` was told of, and `image` and `lines` must come from
    /// [`locate`](Self::locate). `scratch` must hold `scratch_len` floats that no other thread
    /// uses.
    pub unsafe fn read(
        &self,
        isa: Isa,
        images: Address,
        image: usize,
        lines: &Range<usize>,
        scratch: *mut f32,
    ) -> *const f32 {
        let down = &self.down;
        let across = &self.across;
        let line_step = self.line_step();
        let source_line = across.source_len * self.channels;
        let image = self
            .format
            .at(images, image * down.source_len * source_line);
        let first = (lines.start * down.step) as isize + down.lowest;
        if !self.is_copied {
            return self.format.at(image, first as usize * source_line).cast();
        }
        let before = (across.lowest.min(0).unsigned_abs() * self.channels).min(line_step);
        let skipped = (across.lowest.max(0) as usize * self.channels).min(source_line);
        let copied = (source_line - skipped).min(line_step - before);
        let copy_line = |index: usize, line: isize| {
            // SAFETY: `index` is below the lines that `scratch_len` counts, and the copy is clipped
            // to both lines.
            unsafe {
                let to = slice_at_mut(scratch, index * line_step, line_step);
                if (0..down.source_len as isize).contains(&line) {
                    to[..before].fill(0.0);
                    let from = self.format.at(image, line as usize * source_line + skipped);
                    self.format.read(isa, from, &mut to[before..][..copied]);
                    to[before + copied..].fill(0.0);
                } else {
                    to.fill(0.0);
                }
            }
        };
        if let Some(offsets) = &self.tap_offsets {
            for (tap, offset) in offsets.iter().enumerate() {
                for (row, j) in lines.clone().enumerate() {
                    copy_line(tap * self.height + row, (j * down.step) as isize + offset);
                }
            }
        } else {
            for index in 0..down.span(lines.len()) {
                copy_line(index, first + index as isize);
            }
        }
        scratch
    }
}
