//! Layers that change images at random in training.

use super::kit::*;
use crate::{
    Distribution, RandomStream,
    op::{Binary, binary},
    ops::Interpolation,
    parallel::draw_by_sample,
};
use nnscript_engine::Operand;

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

/// Whether an augmentation layer acts in this call.
pub(super) fn augments(call: &Call) -> bool {
    call.context.training || call.context.augments
}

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
        if augments(call) {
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
        [most @ -1.0..=1.0] => Ok([-most.abs(), most.abs()]),
        [a @ -1.0..=1.0, b @ -1.0..=1.0] => Ok([a.min(b), a.max(b)]),
        _ => bail!(
            Argument,
            "a factor must be one or two numbers from -1 to 1, not {:?}",
            factor.0
        ),
    }
}

macro_rules! random_motion {
    ($doc:literal $type:ident ($($required:tt)*) { $($options:tt)* } $positional:literal) => {
        class! {
            #[doc = $doc]
            pub $type: Layer ($($required)*) {
                $($options)*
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

        impl $type {
            fn sampler(&self) -> Sampler {
                Sampler {
                    fill_mode: self.fill_mode,
                    interpolation: self.interpolation,
                    fill_value: self.fill_value,
                }
            }
        }
    };
}

random_motion!(" In training, shifts each image at random." RandomTranslation (
    /// The most that it moves up or down as a share of the height, or the two bounds. Down is
    /// positive.
    height_factor: OneOrMore<f64>,
    /// The same across. Right is positive.
    width_factor: OneOrMore<f64>,
) {} 6);

impl Definition for RandomTranslation {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let factors = [bounds(&self.height_factor)?, bounds(&self.width_factor)?];
        let sampler = self.sampler();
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
) {} 5);

impl Definition for RandomRotation {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let turns = bounds(&self.factor)?;
        let sampler = self.sampler();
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

random_motion!(" In training, zooms each image about its centre at random." RandomZoom (
    /// The most that it zooms either way as a share of the height, or the two bounds. Zooming out
    /// is positive.
    height_factor: OneOrMore<f64>,
) {
    /// The same across. By default the image keeps its proportions.
    width_factor: OneOrMore<f64> = OneOrMore(vec![]),
} 6);

impl Definition for RandomZoom {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let heights = bounds(&self.height_factor)?;
        let has_width = !self.width_factor.0.is_empty();
        let widths = has_width.then(|| bounds(&self.width_factor)).transpose()?;
        let sampler = self.sampler();
        augmentation(layer, self.seed, move |x, stream| {
            let down = each_image(x, stream, heights)?;
            let across = match widths {
                Some(widths) => each_image(x, stream, widths)?,
                None => down.clone(),
            };
            let zoomed =
                |places: Tensor, axis, factor| places.sub(centre(x, axis)?)?.mul(factor)? + places;
            let (lines, columns) = grid(x)?;
            sampler.sample(x, &zoomed(lines, 1, down)?, &zoomed(columns, 2, across)?)
        })
    }
}

impl Stock for RandomZoom {}

macro_rules! random_colour {
    ($doc:literal $type:ident $factor_doc:literal) => {
        class! {
            #[doc = $doc]
            pub $type: Layer (
                #[doc = $factor_doc]
                factor: OneOrMore<f64>,
            ) {
                /// The least and the most that a pixel can be.
                value_range: [f64; 2] = [0.0, 255.0],
                /// Fixes the changes. By default they follow the engine's seed.
                seed: Option<u64> = None,
            }
            positional: 3, unimplemented: [data_format]
        }

        impl $type {
            fn range(&self) -> Result<[f64; 2]> {
                let [least, most] = self.value_range;
                ensure!(
                    least < most,
                    Argument,
                    "value_range must rise, but is [{least}, {most}]"
                );
                Ok(self.value_range)
            }
        }

        impl Stock for $type {}
    };
}

random_colour!(
    " In training, moves each image's pixels towards or away from their channel's mean at random."
    RandomContrast
    " The contrast is scaled by between `1 - factor` and `1 + factor`. Two numbers set each side."
);

impl Definition for RandomContrast {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let [low, high] = bounds(&self.factor)?;
        let scales = [
            1.0 - if self.factor.0.len() == 1 { high } else { low },
            1.0 + high,
        ];
        let [least, most] = self.range()?;
        augmentation(layer, self.seed, move |x, stream| {
            let mean = x.reduce(Reduction::Mean, [1, 2], true)?;
            let scale = each_image(x, stream, scales)?.expand_dims(3)?;
            x.sub(&mean)?.mul(scale)?.add(mean)?.clip(least, most)
        })
    }
}

random_colour!(
    " In training, makes each image lighter or darker at random."
    RandomBrightness
    " The most that is added or taken as a share of `value_range`, or the two bounds."
);

impl Definition for RandomBrightness {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let [least, most] = self.range()?;
        let shifts = bounds(&self.factor)?.map(|share| share * (most - least));
        augmentation(layer, self.seed, move |x, stream| {
            x.add(each_image(x, stream, shifts)?.expand_dims(3)?)?
                .clip(least, most)
        })
    }
}
