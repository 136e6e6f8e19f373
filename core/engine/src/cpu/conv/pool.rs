//! Max pooling and its gradient, a vector of channels at a time.

use alloc::vec::Vec;
use core::ops::Range;

use crate::{
    backend::OpCall,
    cpu::{
        Isa, Machine, Operands, Routine,
        mixed_precision::{FloatFormat, round_to_bf16},
        simd::{Vector, math},
        slice_at, slice_at_mut,
    },
    error::Result,
    op::Window,
    shape::Shape,
};

pub(in crate::cpu) struct MaxPool {
    window: Window,
    images: Shape,
    /// The number of window positions and the leading padding, vertically and horizontally.
    places: [(usize, usize); 2],
    backward: bool,
    /// The format of each input and then of the output, with its number of elements for one image.
    formats: Vec<(FloatFormat, usize)>,
    workers: usize,
}

impl MaxPool {
    pub fn new(machine: &Machine, window: Window, call: &OpCall, backward: bool) -> Self {
        let images = call.inputs[0].shape;
        let places = [0, 1].map(|axis| window.place(axis, images[1 + axis]));
        let formats = call.inputs.iter().chain(&call.outputs);
        let formats = formats
            .map(|&spec| (FloatFormat::of(spec), spec.shape[1..].iter().product()))
            .collect();
        Self {
            window,
            images,
            places,
            backward,
            formats,
            workers: machine.workers(images.size()).min(images[0]),
        }
    }

    fn worker_len(&self) -> usize {
        self.formats
            .iter()
            .map(|&(format, len)| format.scratch_len(len))
            .sum()
    }

    /// # Safety
    /// `operands` must be valid, and no other thread may use this image or this scratch.
    unsafe fn image(&self, isa: Isa, operands: Operands, image: usize, mut scratch: *mut f32) {
        let count = operands.inputs.len();
        let mut places = [operands.scratch; 4];
        // SAFETY: the caller guarantees the operands and that this image is this thread's. The
        // scratch has room for one image of each `bfloat16` operand.
        unsafe {
            for (index, (&(format, len), &base)) in self
                .formats
                .iter()
                .zip(operands.inputs.iter().chain(operands.outputs))
                .enumerate()
            {
                let place = format.at(base, image * len);
                places[index] = if format.is_bf16 {
                    scratch.cast()
                } else {
                    place
                };
                if format.is_bf16 && index < count {
                    format.read(isa, place, slice_at_mut(scratch, 0, len));
                }
                scratch = scratch.wrapping_add(format.scratch_len(len));
            }
            let (inputs, outputs) = places.split_at(count);
            dispatch!(isa, V => self.pool::<V>(Operands { inputs, outputs, ..operands }));
            if let (FloatFormat { is_bf16: true, .. }, len) = self.formats[count] {
                round_to_bf16(
                    isa,
                    slice_at(outputs[0].cast(), 0, len),
                    slice_at_mut(operands.output(0), image * len, len),
                );
            }
        }
    }

    /// The pixels along `axis` that the window covers at `position`. There is always one.
    #[inline(always)]
    fn covered(&self, axis: usize, position: usize) -> Range<usize> {
        let start = position * self.window.strides[axis];
        let overhang = self.places[axis].1;
        start.saturating_sub(overhang)
            ..self.images[1 + axis].min(start + self.window.size[axis] - overhang)
    }

    /// # Safety
    /// `operands` must hold one image of each operand as `f32`, and no other thread may write them.
    #[inline(always)]
    unsafe fn pool<V: Vector>(&self, operands: Operands) {
        let height = self.images[1];
        let width = self.images[2];
        let channels = self.images[3];
        let zero = V::splat(0.0);
        let x = operands.input::<f32>(0);
        let mut pooled = 0;
        if self.backward {
            // SAFETY: the output is one image of this size, which the caller gave to this thread
            // alone.
            unsafe { slice_at_mut(operands.output::<f32>(0), 0, height * width * channels) }
                .fill(0.0);
        }
        for down in 0..self.places[0].0 {
            for across in 0..self.places[1].0 {
                let lines = self.covered(0, down);
                let pixels = self.covered(1, across);
                for channel in (0..channels).step_by(V::LANES) {
                    let lanes = channels - channel;
                    let result = pooled + channel;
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
                    // SAFETY: each operand is one image, `covered` keeps the window inside it, and
                    // every access is clipped to the channels.
                    unsafe {
                        if self.backward {
                            let largest = V::load_some(operands.input::<f32>(1).add(result), lanes);
                            let mut unspent =
                                V::load_some(operands.input::<f32>(2).add(result), lanes);
                            for_each_place!(|place| {
                                let won = V::load_some(x.add(place), lanes).equal(largest);
                                let to = operands.output::<f32>(0).add(place);
                                (V::load_some(to, lanes) + won.and(unspent)).store_some(to, lanes);
                                unspent = won.select(zero, unspent);
                            });
                        } else {
                            let mut largest = V::splat(f32::NEG_INFINITY);
                            for_each_place!(|place| {
                                largest = math::maximum(largest, V::load_some(x.add(place), lanes))
                            });
                            largest.store_some(operands.output::<f32>(0).add(result), lanes);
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
        self.workers
            .saturating_mul(self.worker_len())
            .saturating_mul(size_of::<f32>())
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        // SAFETY: each task writes only its own image, and each worker its own scratch.
        unsafe {
            machine.parallel(self.workers, self.images[0], &|image, worker| {
                let scratch = operands
                    .scratch
                    .cast::<f32>()
                    .wrapping_add(worker * self.worker_len());
                self.image(machine.isa, operands, image, scratch);
            });
        }
        Ok(())
    }
}
