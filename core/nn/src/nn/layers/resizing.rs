//! Layers that bring images to one size.

use super::{augmentation::augments, kit::*};
use crate::{
    Distribution,
    ops::{Interpolation, resize},
};

class! {
    /// Stretches images to a fixed size.
    pub Resizing: Layer (
        /// The new height.
        height: usize => POSITIVE,
        /// The new width.
        width: usize => POSITIVE,
    ) {
        /// `"bilinear"` or `"nearest"`.
        interpolation: Interpolation = Interpolation::Bilinear,
    }
    positional: 3,
    unimplemented: [
        crop_to_aspect_ratio, pad_to_aspect_ratio, fill_mode, fill_value, antialias, data_format
    ]
}

impl Definition for Resizing {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        layer.expect_spatial(2)?;
        let Self {
            height,
            width,
            interpolation,
        } = *self;
        unmasked(move |x, _| resize(x, [height.into(), width.into()], interpolation))
    }
}

impl Stock for Resizing {}

/// The middle of each image, of these sizes.
fn middle(x: &Tensor, sizes: [Size; 2]) -> Result<Tensor> {
    let mut part = x.clone();
    for (axis, size) in (1..).zip(&sizes) {
        let start = (x.size_of(axis)? - size) / 2;
        part = part.slice_sized(axis, start.clone(), Some(start + size))?;
    }
    part.reshape_to(x.sizes().splice(1..3, sizes)?)
}

/// The largest part of each image that has the proportions of `[height, width]`, at that size.
fn fitted(x: &Tensor, [height, width]: [usize; 2]) -> Result<Tensor> {
    let [lines, columns] = [1, 2].map(|axis| x.sizes().get(axis));
    let sizes = [
        (&columns * height / width).min(&lines).max(1),
        (&lines * width / height).min(&columns).max(1),
    ];
    resize(
        &middle(x, sizes)?,
        [height.into(), width.into()],
        Interpolation::Bilinear,
    )
}

fn has_room(x: &Tensor, [height, width]: [usize; 2]) -> bool {
    x.shape()[1] >= height && x.shape()[2] >= width
}

class! {
    /// Cuts the middle out of each image. One that is too small is enlarged first.
    pub CenterCrop: Layer (
        /// The new height.
        height: usize => POSITIVE,
        /// The new width.
        width: usize => POSITIVE,
    ) {}
    positional: 2, unimplemented: [data_format]
}

impl Definition for CenterCrop {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        layer.expect_spatial(2)?;
        let size = [self.height, self.width];
        unmasked(move |x, _| {
            let x = x.astype(DType::F32)?;
            if has_room(&x, size) {
                middle(&x, size.map(Size::from))
            } else {
                fitted(&x, size)
            }
        })
    }
}

impl Stock for CenterCrop {}

class! {
    /// In training, cuts the same random part out of each image of a batch. Otherwise, it resizes
    /// the largest middle part that has those proportions.
    pub RandomCrop: Layer (
        /// The new height.
        height: usize => POSITIVE,
        /// The new width.
        width: usize => POSITIVE,
    ) {
        /// Fixes the places. By default they follow the engine's seed.
        seed: Option<u64> = None,
    }
    positional: 3, unimplemented: [data_format]
}

impl Definition for RandomCrop {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        layer.expect_spatial(2)?;
        let stream = layer.random_stream(self.seed)?;
        let size = [self.height, self.width];
        unmasked(move |x, call| {
            if !(augments(call) && has_room(x, size)) {
                return fitted(x, size);
            }
            let mut part = x.clone();
            for (axis, len) in (1..).zip(size) {
                let last_start = x.size_of(axis)? - len;
                let drawn = stream.draw(
                    [],
                    Distribution::Uniform {
                        low: 0.0,
                        high: 1.0,
                    },
                )?;
                let start = drawn.mul(&last_start + 1)?.floor()?.minimum(last_start)?;
                part = part.take(&x.engine().count_to(len)?.add(start)?, axis)?;
            }
            part.astype(DType::F32)
        })
    }
}

impl Stock for RandomCrop {}
