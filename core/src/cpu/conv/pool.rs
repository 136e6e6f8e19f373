//! Max pooling and its gradient, a vector of channels at a time.

use alloc::vec::Vec;
use core::ops::Range;

use crate::{cpu::{Isa, Machine, Operands, Routine, part, part_mut, simd::{Vector, math}, mixed_precision::{Floats, narrow}}, Result, Shape, Window, backend::Call};

pub(in crate::cpu) struct MaxPool {
    window: Window,
    images: Shape,
    /// The positions and the overhang, down and across.
    places: [(usize, usize); 2],
    backward: bool,
    /// The inputs and then the output, each with its elements for one image.
    operands: Vec<(Floats, usize)>,
    workers: usize,
}

impl MaxPool {
    pub fn new(machine: &Machine, window: Window, call: &Call, backward: bool) -> Self {
        let images = call.inputs[0].shape;
        let places = [0, 1].map(|axis| window.place(axis, images[1 + axis]));
        let operands = call.inputs.iter().chain(&call.outputs);
        let operands = operands.map(|&spec| (Floats::of(spec), spec.shape[1..].iter().product())).collect();
        Self {
            window,
            images,
            places,
            backward,
            operands,
            workers: machine.workers(images.size()).min(images[0]),
        }
    }

    fn worker_len(&self) -> usize {
        self.operands.iter().map(|&(floats, len)| floats.scratch_len(len)).sum()
    }

    /// # Safety
    /// `at` holds the operands, and no other thread has this image or this scratch.
    unsafe fn image(&self, isa: Isa, at: Operands, image: usize, mut scratch: *mut f32) {
        let (count, mut places) = (at.inputs.len(), [at.scratch; 4]);
        // SAFETY: the caller's promise; the scratch has room for one image of each narrow operand.
        unsafe {
            for (index, (&(floats, len), &base)) in
                self.operands.iter().zip(at.inputs.iter().chain(at.outputs)).enumerate()
            {
                let place = floats.at(base, image * len);
                places[index] = if floats.is_narrow { scratch.cast() } else { place };
                if floats.is_narrow && index < count {
                    floats.read(isa, place, part_mut(scratch, 0, len));
                }
                scratch = scratch.wrapping_add(floats.scratch_len(len));
            }
            let (inputs, outputs) = places.split_at(count);
            dispatch!(isa, V => self.pool::<V>(Operands { inputs, outputs, ..at }));
            if let (Floats { is_narrow: true, .. }, len) = self.operands[count] {
                narrow(isa, part(outputs[0].cast(), 0, len), part_mut(at.output(0), image * len, len));
            }
        }
    }

    /// The pixels along `axis` that the window covers at `position`. There is always one.
    #[inline(always)]
    fn covered(&self, axis: usize, position: usize) -> Range<usize> {
        let (start, overhang) = (position * self.window.strides[axis], self.places[axis].1);
        start.saturating_sub(overhang)..self.images[1 + axis].min(start + self.window.size[axis] - overhang)
    }

    /// # Safety
    /// `at` holds one image of each operand as floats, and no other thread writes them.
    #[inline(always)]
    unsafe fn pool<V: Vector>(&self, at: Operands) {
        let (height, width, channels, zero) = (self.images[1], self.images[2], self.images[3], V::splat(0.0));
        let (x, mut pooled) = (at.input::<f32>(0), 0);
        if self.backward {
            // SAFETY: the caller's promise.
            unsafe { part_mut(at.output::<f32>(0), 0, height * width * channels) }.fill(0.0);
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
                                    let $place = (line * width + pixel) * channels + channel;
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
    fn scratch_bytes(&self) -> usize {
        self.workers.saturating_mul(self.worker_len()).saturating_mul(size_of::<f32>())
    }

    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        // SAFETY: each task writes only its own image, and each worker its own scratch.
        unsafe {
            machine.parallel(self.workers, self.images[0], &|image, worker| {
                let scratch = at.scratch.cast::<f32>().wrapping_add(worker * self.worker_len());
                self.image(machine.isa, at, image, scratch);
            });
        }
        Ok(())
    }
}
