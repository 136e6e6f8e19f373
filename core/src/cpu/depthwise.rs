//! Depthwise convolution and its two gradients, a vector of channels at a time.

use core::ops::Range;

use super::{Machine, Operands, Routine, machine::portion, padded, part, part_mut, simd::Vector};
use crate::{Result, op};

/// The partial sums of the kernel's gradient, at most.
const PARTIALS: usize = 16;

pub(super) struct Depthwise {
    op: op::Depthwise,
    /// The positions and the overhang, down and across.
    places: [(usize, usize); 2],
    kernel_len: usize,
    /// The groups that the images are dealt to, each a task.
    groups: usize,
}

impl Depthwise {
    pub fn new(op: &op::Depthwise) -> Self {
        let (window, images) = (op.window, op.images);
        let groups = if op.makes == 1 { images[0].clamp(1, PARTIALS) } else { images[0] };
        let places = [0, 1].map(|axis| window.place(axis, images[1 + axis]));
        Self { op: op.clone(), places, kernel_len: window.size[0] * window.size[1] * images[3], groups }
    }

    /// The taps along `axis` that fall inside the image at `position`, and the pixel of the first.
    #[inline(always)]
    fn inside(&self, axis: usize, position: usize) -> (Range<usize>, usize) {
        let (window, overhang) = (&self.op.window, self.places[axis].1);
        let (start, dilation) = (position * window.strides[axis], window.dilation[axis]);
        let taps_in = |pixels: usize| if dilation == 1 { pixels } else { pixels.div_ceil(dilation) };
        let first = taps_in(overhang.saturating_sub(start));
        let end = taps_in(self.op.images[1 + axis] + overhang - start).min(window.size[axis]);
        (first..end, start + first * dilation - overhang)
    }

    /// One image, given the images, the kernel and the result, of which the one being made is added to.
    ///
    /// # Safety
    /// They are valid, and no other thread writes this image's part of the one being made.
    #[inline(always)]
    unsafe fn image<V: Vector, const MAKES: usize>(&self, [x, kernel, y]: [*mut f32; 3], image: usize) {
        let (window, [height, width, channels]) =
            (&self.op.window, [1, 2, 3].map(|axis| self.op.images[axis]));
        let mut result = image * self.places[0].0 * self.places[1].0 * channels;
        for down in 0..self.places[0].0 {
            let (rows, first_line) = self.inside(0, down);
            for across in 0..self.places[1].0 {
                let (columns, first_pixel) = self.inside(1, across);
                for channel in (0..channels).step_by(V::LANES) {
                    // SAFETY: the caller's promise; `inside` keeps the taps within the image.
                    unsafe {
                        let (lanes, y) = (channels - channel, y.add(result + channel));
                        let mut value = if MAKES == 2 { V::splat(0.0) } else { V::load_some(y, lanes) };
                        for row in rows.clone() {
                            let line = image * height + first_line + (row - rows.start) * window.dilation[0];
                            for column in columns.clone() {
                                let pixel = line * width
                                    + first_pixel
                                    + (column - columns.start) * window.dilation[1];
                                let (x, weight) = (
                                    x.add(pixel * channels + channel),
                                    kernel.add((row * window.size[1] + column) * channels + channel),
                                );
                                let (from_x, from_kernel) =
                                    (V::load_some(x, lanes), V::load_some(weight, lanes));
                                match MAKES {
                                    0 => value.mul_add(from_kernel, from_x).store_some(x, lanes),
                                    1 => value.mul_add(from_x, from_kernel).store_some(weight, lanes),
                                    _ => value = from_x.mul_add(from_kernel, value),
                                }
                            }
                        }
                        if MAKES == 2 {
                            value.store_some(y, lanes);
                        }
                    }
                }
                result += channels;
            }
        }
    }
}

impl Routine for Depthwise {
    fn scratch_bytes(&self) -> usize {
        if self.op.makes == 1 { self.groups * padded(self.kernel_len) * size_of::<f32>() } else { 0 }
    }

    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let ([a, b], made, images) =
            ([0, 1].map(|input| at.input::<f32>(input).cast_mut()), at.output::<f32>(0), self.op.images);
        let (isa, image_len) = (machine.isa, images[1] * images[2] * images[3]);
        let partial = |group: usize| at.scratch.cast::<f32>().wrapping_add(group * padded(self.kernel_len));
        let workers = machine
            .workers((images[0] * self.places[0].0 * self.places[1].0).saturating_mul(self.kernel_len) / 4);
        // SAFETY: each task has its own images, or its own partial sum.
        unsafe {
            machine.parallel(workers, self.groups, &|group, _| match self.op.makes {
                0 => {
                    part_mut(made, group * image_len, image_len).fill(0.0);
                    dispatch!(isa, V => self.image::<V, 0>([made, a, b], group));
                }
                1 => {
                    part_mut(partial(group), 0, self.kernel_len).fill(0.0);
                    for image in portion(images[0], self.groups, group) {
                        dispatch!(isa, V => self.image::<V, 1>([a, partial(group), b], image));
                    }
                }
                _ => dispatch!(isa, V => self.image::<V, 2>([a, b, made], group)),
            });
            if self.op.makes == 1 {
                let total = part_mut(made, 0, self.kernel_len);
                total.fill(0.0);
                for sums in (0..self.groups).map(|group| part(partial(group), 0, self.kernel_len)) {
                    total.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
                }
            }
        }
        Ok(())
    }
}
