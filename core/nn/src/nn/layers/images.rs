//! Resizing images, and moving them at random in training.

use super::kit::*;
use crate::{Distribution, RandomStream};

choices! {
    /// How a value between pixels is found.
    Interpolation "interpolation" {
        /// From the nearest pixel.
        Nearest "nearest",
        /// From the four around it.
        Bilinear "bilinear",
    }
}

choices! {
    /// What lies beyond the edge of an image.
    FillMode "fill_mode" {
        /// Its mirror image.
        Reflect "reflect",
        /// The image again.
        Wrap "wrap",
        /// The nearest pixel.
        Nearest "nearest",
        /// `fill_value`.
        Constant "constant",
    }
}

choices! {
    /// Which ways [`RandomFlip`] flips.
    FlipMode "mode" {
        /// Left and right change places.
        Horizontal "horizontal",
        /// Top and bottom change places.
        Vertical "vertical",
        /// Each, independently.
        Both "horizontal_and_vertical",
    }
}

/// Images resampled so that pixel centres line up.
pub(super) fn resize(x: &Tensor, sizes: [usize; 2], interpolation: Interpolation) -> Result<Tensor> {
    (1..).zip(sizes).try_fold(x.astype(DType::F32)?, |x, (axis, size)| {
        let len = x.shape()[axis as usize] as f64;
        let centres = x.engine().count_to(size)?.add(0.5)?.mul(len)?.div(size as f64)?;
        if interpolation == Interpolation::Nearest {
            return x.take(&centres.floor()?, axis);
        }
        let places = centres.sub(0.5)?.clip(0.0, len - 1.0)?;
        let (below, above) =
            (x.take(&places.floor()?, axis)?, x.take(&places.floor()?.add(1)?.minimum(len - 1.0)?, axis)?);
        let share = (axis..3).try_fold(places.sub(places.floor()?)?, |share, _| share.expand_dims(-1))?;
        above.sub(&below)?.mul(share)? + below
    })
}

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
    positional: 3, unimplemented: [crop_to_aspect_ratio, pad_to_aspect_ratio, fill_mode, fill_value, antialias, data_format]
}

impl Definition for Resizing {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        layer.expect_spatial(2)?;
        let Self { height, width, interpolation } = *self;
        unmasked(move |x, _| resize(x, [height, width], interpolation))
    }
}

/// A layer that applies `change` in training only.
fn augmentation(
    layer: &mut Builder,
    seed: Option<u64>,
    change: impl Fn(&Tensor, &RandomStream) -> Result<Tensor> + 'static,
) -> Result<Forward> {
    layer.expect_spatial(2)?;
    let stream = layer.random_stream(seed)?;
    unmasked(move |x, call| {
        x.astype(DType::F32).and_then(|x| if call.context.training { change(&x, &stream) } else { Ok(x) })
    })
}

/// A number for each image, of shape `[batch, 1, 1]`.
fn each_image(x: &Tensor, stream: &RandomStream, [low, high]: [f64; 2]) -> Result<Tensor> {
    stream.draw_by_sample([x.shape()[0], 1, 1], Distribution::Uniform { low, high })
}

class! {
    /// In training, mirrors each image with a chance of a half.
    pub RandomFlip: Layer () {
        /// `"horizontal"`, `"vertical"` or `"horizontal_and_vertical"`.
        mode: FlipMode = FlipMode::Both,
        /// Fixes the flips. By default they follow the engine's seed.
        seed: Option<u64> = None,
    }
    positional: 2, unimplemented: [data_format]
}

impl Definition for RandomFlip {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let axes: &[isize] = [&[2][..], &[1], &[1, 2]][self.mode as usize];
        augmentation(layer, self.seed, move |x, stream| {
            axes.iter().try_fold(x.clone(), |x, &axis| {
                each_image(&x, stream, [0.0, 1.0])?.expand_dims(3)?.less(0.5)?.select(x.flip(axis)?, &x)
            })
        })
    }
}

/// How an image is read at places that are not its pixels.
#[derive(Clone, Copy)]
struct Sampler(FillMode, Interpolation, f64);

impl Sampler {
    /// Each output pixel from the given line and column, which broadcast to `[batch, height, width]`.
    fn sample(self, x: &Tensor, lines: &Tensor, columns: &Tensor) -> Result<Tensor> {
        if self.1 == Interpolation::Nearest {
            return self.pixels(x, &lines.round()?, &columns.round()?);
        }
        let between = |places: &Tensor, read: &dyn Fn(&Tensor) -> Result<Tensor>| {
            let below = places.floor()?;
            let (first, second) = (read(&below)?, read(&below.add(1)?)?);
            second.sub(&first)?.mul(places.sub(below)?.expand_dims(-1)?)? + first
        };
        between(lines, &|lines| between(columns, &|columns| self.pixels(x, lines, columns)))
    }

    fn pixels(self, x: &Tensor, lines: &Tensor, columns: &Tensor) -> Result<Tensor> {
        let ([batch, height, width], Self(mode, _, fill)) = ([0, 1, 2].map(|axis| x.shape()[axis]), self);
        let inside = |places: &Tensor, len: usize| {
            let len = len as f64;
            let wrapped = |period: f64| places - places.add(0.5)?.div(period)?.floor()?.mul(period)?;
            match mode {
                FillMode::Wrap => wrapped(len),
                FillMode::Reflect => {
                    wrapped(2.0 * len).and_then(|place| place.minimum((2.0 * len - 1.0 - &place)?))
                }
                FillMode::Nearest | FillMode::Constant => places.clip(0.0, len - 1.0),
            }?
            .astype(DType::I32)
        };
        let (line, column, images) = (
            inside(lines, height)?,
            inside(columns, width)?,
            x.engine().count_to(batch)?.reshape([-1, 1, 1])?,
        );
        let values = x
            .as_matrix()?
            .lookup(&images.mul(height as i64)?.add(&line)?.mul(width as i64)?.add(&column)?)?;
        if mode != FillMode::Constant {
            return Ok(values);
        }
        line.equal(lines)?.minimum(column.equal(columns)?)?.expand_dims(-1)?.select(values, fill)
    }
}

/// Each pixel's line and column, of shapes `[height, 1]` and `[width]`.
fn grid(x: &Tensor) -> Result<(Tensor, Tensor)> {
    Ok((x.engine().count_to(x.shape()[1])?.expand_dims(1)?, x.engine().count_to(x.shape()[2])?))
}

/// One number `f` means from `-f` to `f`.
fn bounds(factor: &OneOrMore<f64>) -> Result<[f64; 2]> {
    match factor.0[..] {
        [most @ 0.0..=1.0] => Ok([-most, most]),
        [low @ -1.0..=1.0, high @ -1.0..=1.0] if low <= high => Ok([low, high]),
        _ => bail!(
            Argument,
            "a factor must be one number from 0 to 1, or two in order from -1 to 1, not {:?}",
            factor.0
        ),
    }
}

macro_rules! random_motion {
    ($doc:literal $type:ident ($($required:tt)*) $positional:literal) => {
        class! {
            #[doc = $doc]
            pub $type: Layer ($($required)*) {
                /// What fills the gaps: `"reflect"`, `"wrap"`, `"nearest"` or `"constant"`.
                fill_mode: FillMode = FillMode::Reflect,
                /// `"bilinear"` or `"nearest"`.
                interpolation: Interpolation = Interpolation::Bilinear,
                /// Fixes the motion. By default it follows the engine's seed.
                seed: Option<u64> = None,
                /// The constant.
                fill_value: f64 = 0.0,
            }
            positional: $positional, unimplemented: [data_format]
        }
    };
}

random_motion!(" In training, shifts each image at random." RandomTranslation (
    /// The most that it moves up or down as a share of the height, or the two bounds. Down is positive.
    height_factor: OneOrMore<f64>,
    /// The same across. Right is positive.
    width_factor: OneOrMore<f64>,
) 6);

impl Definition for RandomTranslation {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let (factors, sampler) = (
            [bounds(&self.height_factor)?, bounds(&self.width_factor)?],
            Sampler(self.fill_mode, self.interpolation, self.fill_value),
        );
        augmentation(layer, self.seed, move |x, stream| {
            let (shift, (lines, columns)) =
                (|axis: usize| each_image(x, stream, factors[axis])? * x.shape()[1 + axis] as f64, grid(x)?);
            sampler.sample(x, &lines.sub(shift(0)?)?, &columns.sub(shift(1)?)?)
        })
    }
}

random_motion!(" In training, turns each image about its centre at random." RandomRotation (
    /// The most that it turns either way as a share of a circle, or the two bounds. Anticlockwise is positive.
    factor: OneOrMore<f64>,
) 5);

impl Definition for RandomRotation {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let (turns, sampler) =
            (bounds(&self.factor)?, Sampler(self.fill_mode, self.interpolation, self.fill_value));
        augmentation(layer, self.seed, move |x, stream| {
            let (angle, (lines, columns)) =
                (each_image(x, stream, turns)?.mul(core::f64::consts::TAU)?, grid(x)?);
            let [middle, centre] = [1, 2].map(|axis| (x.shape()[axis] as f64 - 1.0) / 2.0);
            let (down, across, sin, cos) =
                (lines.sub(middle)?, columns.sub(centre)?, angle.sin()?, angle.cos()?);
            let lines = across.mul(&sin)?.add(down.mul(&cos)?)?.add(middle)?;
            sampler.sample(x, &lines, &across.mul(cos)?.sub(down.mul(sin)?)?.add(centre)?)
        })
    }
}
