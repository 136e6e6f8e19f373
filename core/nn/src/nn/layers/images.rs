//! Resizing images, and moving them at random in training.

use super::kit::*;
use crate::{
    Distribution, RandomStream,
    op::{Binary, binary},
    parallel::draw_by_sample,
};
use nnscript_engine::Operand;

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
pub(super) fn resize(x: &Tensor, sizes: [Size; 2], interpolation: Interpolation) -> Result<Tensor> {
    let [height, width] = sizes;
    let resized = resize_axis(&x.astype(DType::F32)?, 1, height, interpolation)?;
    resize_axis(&resized, 2, width, interpolation)
}

fn resize_axis(
    x: &Tensor,
    axis: isize,
    size: Size,
    interpolation: Interpolation,
) -> Result<Tensor> {
    let len = x.size_of(axis)?;
    let centres = x.engine().count_to(&size)?.add(0.5)?.mul(&len)?.div(size)?;
    if interpolation == Interpolation::Nearest {
        return x.take(&centres.floor()?, axis);
    }
    let last = len - 1;
    let places = centres.sub(0.5)?.clip(0.0, &last)?;
    let below = x.take(&places.floor()?, axis)?;
    let above = x.take(&places.floor()?.add(1)?.minimum(last)?, axis)?;
    let mut fraction = places.sub(places.floor()?)?;
    for _ in axis..3 {
        fraction = fraction.expand_dims(-1)?;
    }
    above.sub(&below)?.mul(fraction)? + below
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

/// A layer that applies `change` in training, or when it is applied directly.
fn augmentation(
    layer: &mut Builder,
    seed: Option<u64>,
    change: impl Fn(&Tensor, &RandomStream) -> Result<Tensor> + 'static,
) -> Result<Forward> {
    layer.expect_spatial(2)?;
    let stream = layer.random_stream(seed)?;
    unmasked(move |x, call| {
        let x = x.astype(DType::F32)?;
        if call.context.training || call.context.augments {
            change(&x, &stream)
        } else {
            Ok(x)
        }
    })
}

/// A number for each image, of shape `[batch, 1, 1]`.
fn each_image(x: &Tensor, stream: &RandomStream, [low, high]: [f64; 2]) -> Result<Tensor> {
    draw_by_sample(
        stream,
        x.sizes().splice(1..4, [1, 1])?,
        Distribution::Uniform { low, high },
    )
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
        let axes: &[isize] = match self.mode {
            FlipMode::Horizontal => &[2],
            FlipMode::Vertical => &[1],
            FlipMode::Both => &[1, 2],
        };
        augmentation(layer, self.seed, move |x, stream| {
            let mut x = x.clone();
            for &axis in axes {
                let is_flipped = each_image(&x, stream, [0.0, 1.0])?
                    .expand_dims(3)?
                    .less(0.5)?;
                x = is_flipped.select(x.flip(axis)?, &x)?;
            }
            Ok(x)
        })
    }
}

impl Stock for RandomFlip {}

/// How an image is read at places that are not its pixels.
#[derive(Clone, Copy)]
struct Sampler {
    fill_mode: FillMode,
    interpolation: Interpolation,
    fill_value: f64,
}

impl Sampler {
    /// Each output pixel from the given line and column, which broadcast to `[batch, height,
    /// width]`.
    fn sample(self, x: &Tensor, lines: &Tensor, columns: &Tensor) -> Result<Tensor> {
        if self.interpolation == Interpolation::Nearest {
            return self.pixels(x, &lines.round()?, &columns.round()?);
        }
        let between = |places: &Tensor, read: &dyn Fn(&Tensor) -> Result<Tensor>| {
            let below = places.floor()?;
            let first = read(&below)?;
            let second = read(&below.add(1)?)?;
            second
                .sub(&first)?
                .mul(places.sub(below)?.expand_dims(-1)?)?
                + first
        };
        between(lines, &|lines| {
            between(columns, &|columns| self.pixels(x, lines, columns))
        })
    }

    fn pixels(self, x: &Tensor, lines: &Tensor, columns: &Tensor) -> Result<Tensor> {
        let [batch, height, width] = [0, 1, 2].map(|axis| x.sizes().get(axis));
        let line = self.inside(lines, &height)?;
        let column = self.inside(columns, &width)?;
        let images = x.engine().count_to(batch)?.reshape([-1, 1, 1])?;
        let values = x
            .as_matrix()?
            .lookup(&images.mul(height)?.add(&line)?.mul(width)?.add(&column)?)?;
        if self.fill_mode != FillMode::Constant {
            return Ok(values);
        }
        let is_inside = line.equal(lines)?.minimum(column.equal(columns)?)?;
        is_inside.expand_dims(-1)?.select(values, self.fill_value)
    }

    /// The pixel that stands in for each of `places`, on an axis of `len`.
    fn inside(self, places: &Tensor, len: &Size) -> Result<Tensor> {
        let wrapped =
            |period: &Size| places - places.add(0.5)?.div(period)?.floor()?.mul(period)?;
        let inside = match self.fill_mode {
            FillMode::Wrap => wrapped(len)?,
            FillMode::Reflect => {
                let place = wrapped(&(len * 2))?;
                place.minimum(binary(place.engine(), Binary::Sub, len * 2 - 1, &place)?)?
            }
            FillMode::Nearest | FillMode::Constant => places.clip(0.0, len - 1)?,
        };
        inside.astype(DType::I32)
    }
}

/// Each pixel's line and column, of shapes `[height, 1]` and `[width]`.
fn grid(x: &Tensor) -> Result<(Tensor, Tensor)> {
    Ok((
        x.engine().count_to(x.size_of(1)?)?.expand_dims(1)?,
        x.engine().count_to(x.size_of(2)?)?,
    ))
}

/// Halfway between the first and the last pixel of `axis`.
fn centre(x: &Tensor, axis: isize) -> Result<Operand> {
    let last = x.size_of(axis)? - 1;
    Ok(match last.fixed() {
        Some(last) => (last as f64 / 2.0).into(),
        None => x.engine().size_as_tensor(last)?.div(2)?.into(),
    })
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
    /// The most that it moves up or down as a share of the height, or the two bounds. Down is
    /// positive.
    height_factor: OneOrMore<f64>,
    /// The same across. Right is positive.
    width_factor: OneOrMore<f64>,
) 6);

impl Definition for RandomTranslation {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let factors = [bounds(&self.height_factor)?, bounds(&self.width_factor)?];
        let sampler = Sampler {
            fill_mode: self.fill_mode,
            interpolation: self.interpolation,
            fill_value: self.fill_value,
        };
        augmentation(layer, self.seed, move |x, stream| {
            let shift =
                |axis: usize| each_image(x, stream, factors[axis])? * x.sizes().get(1 + axis);
            let (lines, columns) = grid(x)?;
            sampler.sample(x, &lines.sub(shift(0)?)?, &columns.sub(shift(1)?)?)
        })
    }
}

impl Stock for RandomTranslation {}

random_motion!(" In training, turns each image about its centre at random." RandomRotation (
    /// The most that it turns either way as a share of a circle, or the two bounds. Anticlockwise
    /// is positive.
    factor: OneOrMore<f64>,
) 5);

impl Definition for RandomRotation {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let turns = bounds(&self.factor)?;
        let sampler = Sampler {
            fill_mode: self.fill_mode,
            interpolation: self.interpolation,
            fill_value: self.fill_value,
        };
        augmentation(layer, self.seed, move |x, stream| {
            let angle = each_image(x, stream, turns)?.mul(core::f64::consts::TAU)?;
            let (lines, columns) = grid(x)?;
            let centre_line = centre(x, 1)?;
            let centre_column = centre(x, 2)?;
            let down = lines.sub(&centre_line)?;
            let across = columns.sub(&centre_column)?;
            let sin = angle.sin()?;
            let cos = angle.cos()?;
            let lines = across.mul(&sin)?.add(down.mul(&cos)?)?.add(centre_line)?;
            let columns = across.mul(cos)?.sub(down.mul(sin)?)?.add(centre_column)?;
            sampler.sample(x, &lines, &columns)
        })
    }
}

impl Stock for RandomRotation {}
