//! Max pooling and its gradient, a vector of channels at a time.

use core::ops::Range;

use super::{
    Machine, Operands, Routine, part_mut,
    simd::{Vector, math},
};
use crate::{Result, Shape, Window, backend::Call};

pub(super) struct MaxPool {
    window: Window,
    images: Shape,
    /// The positions and the overhang, down and across.
    places: [(usize, usize); 2],
    backward: bool,
}

impl MaxPool {
    pub fn new(window: Window, call: &Call, backward: bool) -> Self {
        let images = call.inputs[0].shape;
        Self { window, images, places: [0, 1].map(|axis| window.place(axis, images[1 + axis])), backward }
    }

    /// The pixels along `axis` that the window covers at `position`. There is always one.
    #[inline(always)]
    fn covered(&self, axis: usize, position: usize) -> Range<usize> {
        let (start, overhang) = (position * self.window.strides[axis], self.places[axis].1);
        start.saturating_sub(overhang)..self.images[1 + axis].min(start + self.window.size[axis] - overhang)
    }

    /// # Safety
    /// `at` holds the operands, and no other thread has this image.
    #[inline(always)]
    unsafe fn image<V: Vector>(&self, at: Operands, image: usize) {
        let (height, width, channels, zero) = (self.images[1], self.images[2], self.images[3], V::splat(0.0));
        let (x, first) = (at.input::<f32>(0), image * height * width * channels);
        let mut pooled = image * self.places[0].0 * self.places[1].0 * channels;
        if self.backward {
            // SAFETY: the caller's promise.
            unsafe { part_mut(at.output::<f32>(0), first, height * width * channels) }.fill(0.0);
        }
        for down in 0..self.places[0].0 {
            for across in 0..self.places[1].0 {
                let (lines, pixels) = (self.covered(0, down), self.covered(1, across));
                for channel in (0..channels).step_by(V::LANES) {
                    let (lanes, result) = (channels - channel, pooled + channel);
                    macro_rules! for_each_place {
                        (|$place:ident| $body:block) => {
                            for line in lines.clone() {
                                for pixel in pixels.clone() {
                                    let $place = first + (line * width + pixel) * channels + channel;
                                    $body
                                }
                            }
                        };
                    }
                    // SAFETY: the caller's promise; `covered` keeps the window inside the image.
                    unsafe {
                        if self.backward {
                            let largest = V::load_some(at.input::<f32>(1).add(result), lanes);
                            let mut unspent = V::load_some(at.input::<f32>(2).add(result), lanes);
                            for_each_place!(|place| {
                                let (won, to) = (
                                    V::load_some(x.add(place), lanes).equal(largest),
                                    at.output::<f32>(0).add(place),
                                );
                                (V::load_some(to, lanes) + won.and(unspent)).store_some(to, lanes);
                                unspent = won.select(zero, unspent);
                            });
                        } else {
                            let mut largest = V::splat(f32::NEG_INFINITY);
                            for_each_place!(|place| {
                                largest = math::maximum(largest, V::load_some(x.add(place), lanes))
                            });
                            largest.store_some(at.output::<f32>(0).add(result), lanes);
                        }
                    }
                }
                pooled += channels;
            }
        }
    }
}

impl Routine for MaxPool {
    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        // SAFETY: each task writes only its own images.
        unsafe {
            machine.split(self.images[0], 1, self.images.size(), &|images| {
                images.for_each(|image| dispatch!(machine.isa, V => self.image::<V>(at, image)));
            });
        }
        Ok(())
    }
}
