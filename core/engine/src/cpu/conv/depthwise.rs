//! Depthwise convolution and its two gradients, a vector of channels at a time.

use alloc::vec::Vec;
use core::ops::Range;

use crate::{
    cpu::{
        Isa, Machine, Operands, Routine, machine::portion, padded, simd::Vector, slice_at,
        slice_at_mut,
    },
    error::Result,
    op::{self, DepthwisePart},
    shape::Shape,
};

/// The partial sums of the kernel's gradient, at most.
pub(in crate::cpu) const PARTIALS: usize = 16;

pub(in crate::cpu) struct Depthwise {
    op: op::Depthwise,
    images: Shape,
    /// The number of window positions and the leading padding, vertically and horizontally.
    places: [(usize, usize); 2],
    /// What [`inside`](Self::inside) gives for each tap, down and across.
    taps: [Vec<(Range<usize>, usize)>; 2],
    kernel_len: usize,
    /// The images are divided into this many groups, each of which is a task.
    groups: usize,
}

impl Depthwise {
    pub fn new(op: &op::Depthwise) -> Self {
        let window = op.window;
        let images = op.images.shape();
        let groups = if op.makes == DepthwisePart::Kernel {
            images[0].clamp(1, PARTIALS)
        } else {
            images[0]
        };
        let places = [0, 1].map(|axis| window.place(axis, images[1 + axis]));
        let kernel_len = window.size[0] * window.size[1] * images[3];
        let bare = Self {
            op: op.clone(),
            images,
            places,
            taps: Default::default(),
            kernel_len,
            groups,
        };
        Self {
            taps: [0, 1].map(|axis| {
                (0..window.size[axis])
                    .map(|tap| bare.inside(axis, tap))
                    .collect()
            }),
            ..bare
        }
    }

    /// The positions along `axis` at which a tap falls inside the image, and its pixel at the
    /// first.
    fn inside(&self, axis: usize, tap: usize) -> (Range<usize>, usize) {
        let window = &self.op.window;
        let (positions, overhang) = self.places[axis];
        let offset = tap * window.dilation[axis];
        let stride = window.strides[axis];
        let first = overhang.saturating_sub(offset).div_ceil(stride);
        let end = (self.images[1 + axis] + overhang)
            .saturating_sub(offset)
            .div_ceil(stride);
        (
            first..end.min(positions),
            first * stride + offset - overhang,
        )
    }

    /// Processes one image. Of the images `x`, the `kernel` and the result `y`, it adds to the one
    /// that `op.makes` names and reads the other two. Each tap handles a whole line at a time.
    ///
    /// # Safety
    /// The three pointers must be valid for the operation's shapes, and no other thread may use the
    /// part of the written one that this image adds to.
    unsafe fn image(&self, isa: Isa, [x, kernel, y]: [*mut f32; 3], image: usize) {
        let window = &self.op.window;
        let [height, width, channels] = [1, 2, 3].map(|axis| self.images[axis]);
        let [(lines, _), (pixels, _)] = self.places;
        let order = [0, 1, 2].map(|offset| (self.op.makes as usize + offset) % 3);
        let steps = order.map(|operand| [window.strides[1] * channels, 0, channels][operand]);
        for down in 0..lines {
            for (row, (rows, first_line)) in self.taps[0]
                .iter()
                .enumerate()
                .filter(|(_, (rows, _))| rows.contains(&down))
            {
                let line = image * height + first_line + (down - rows.start) * window.strides[0];
                for (column, (across, first_pixel)) in self.taps[1].iter().enumerate() {
                    let starts = [
                        x.wrapping_add((line * width + first_pixel) * channels),
                        kernel.wrapping_add((row * window.size[1] + column) * channels),
                        y.wrapping_add(((image * lines + down) * pixels + across.start) * channels),
                    ];
                    let starts = order.map(|operand| starts[operand]);
                    // SAFETY: the caller guarantees the three tensors, and `inside` keeps every tap
                    // within the image.
                    dispatch!(isa, V => unsafe {
                        multiply_add::<V>(starts, steps, across.len(), channels)
                    });
                }
            }
        }
    }
}

/// `sum += a * b` on each channel of `count` pixels. `steps` gives the distance between pixels in
/// each of the three.
///
/// # Safety
/// Each pointer must be valid for `channels` floats at each of those pixels, and no other thread
/// may use those of `sum`.
#[inline(always)]
unsafe fn multiply_add<V: Vector>(
    [sum, a, b]: [*mut f32; 3],
    steps: [usize; 3],
    count: usize,
    channels: usize,
) {
    let whole = channels - channels % V::LANES;
    let rest = channels % V::LANES;
    for pixel in 0..count {
        // SAFETY: `pixel` is below `count`, and the last vector is clipped to `channels`.
        unsafe {
            let sum = sum.add(pixel * steps[0]);
            let a = a.add(pixel * steps[1]);
            let b = b.add(pixel * steps[2]);
            for channel in (0..whole).step_by(V::LANES) {
                V::load(a.add(channel))
                    .mul_add(V::load(b.add(channel)), V::load(sum.add(channel)))
                    .store(sum.add(channel));
            }
            if rest > 0 {
                let sum = sum.add(whole);
                let a = V::load_some(a.add(whole), rest);
                let b = V::load_some(b.add(whole), rest);
                a.mul_add(b, V::load_some(sum, rest)).store_some(sum, rest);
            }
        }
    }
}

impl Routine for Depthwise {
    fn scratch_bytes(&self) -> usize {
        if self.op.makes == DepthwisePart::Kernel {
            self.groups * padded(self.kernel_len) * size_of::<f32>()
        } else {
            0
        }
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let [a, b] = [0, 1].map(|input| operands.input::<f32>(input).cast_mut());
        let made = operands.output::<f32>(0);
        let images = self.images;
        let isa = machine.isa;
        let image_len = images[1] * images[2] * images[3];
        let partial = |group: usize| {
            operands
                .scratch
                .cast::<f32>()
                .wrapping_add(group * padded(self.kernel_len))
        };
        let workers = machine.workers(
            (images[0] * self.places[0].0 * self.places[1].0).saturating_mul(self.kernel_len) / 4,
        );
        // SAFETY: each task has its own images, or its own partial sum.
        unsafe {
            machine.parallel(workers, self.groups, &|group, _| match self.op.makes {
                DepthwisePart::Images => {
                    slice_at_mut(made, group * image_len, image_len).fill(0.0);
                    self.image(isa, [made, a, b], group);
                }
                DepthwisePart::Kernel => {
                    slice_at_mut(partial(group), 0, self.kernel_len).fill(0.0);
                    for image in portion(images[0], self.groups, group) {
                        self.image(isa, [a, partial(group), b], image);
                    }
                }
                DepthwisePart::Result => {
                    let len = self.places[0].0 * self.places[1].0 * images[3];
                    slice_at_mut(made, group * len, len).fill(0.0);
                    self.image(isa, [a, b, made], group);
                }
            });
            if self.op.makes == DepthwisePart::Kernel {
                let total = slice_at_mut(made, 0, self.kernel_len);
                total.fill(0.0);
                for sums in
                    (0..self.groups).map(|group| slice_at(partial(group), 0, self.kernel_len))
                {
                    total
                        .iter_mut()
                        .zip(sums)
                        .for_each(|(total, sum)| *total += sum);
                }
            }
        }
        Ok(())
    }
}
