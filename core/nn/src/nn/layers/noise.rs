//! Layers that disturb their input in training, and pass it on otherwise.

use super::kit::*;
use crate::{Distribution, OPEN, RandomStream, nn::definition::Call};

/// Drops what a tensor of `shape`, broadcast against `x`, says. An open first size stands for one draw for all samples.
pub(super) fn drop_out(
    x: &Tensor,
    call: &Call,
    stream: &RandomStream,
    rate: f64,
    shape: Shape,
) -> Result<Tensor> {
    if !call.context.training || rate == 0.0 {
        return Ok(x.clone());
    }
    let unit = Distribution::Uniform { low: 0.0, high: 1.0 };
    let drawn = if shape.first() == Some(&OPEN) {
        stream.draw(shape.with(0, 1)?, unit)
    } else {
        stream.draw_by_sample(shape, unit)
    };
    let kept = drawn?.greater_equal(rate)?;
    kept.select(x.mul(1.0 / (1.0 - rate))?, 0.0)
}

class! {
    /// In training, sets values to zero at random and scales the rest up to keep the mean.
    pub Dropout: Layer (
        /// The chance that a value is dropped.
        rate: f64 => BELOW_ONE,
    ) {
        /// The shape of the draw, with 1 for an axis that is dropped as a whole and `()` for the input's size.
        noise_shape: Option<Shape> = None,
        /// Fixes what is dropped. By default that follows the engine's seed.
        seed: Option<u64> = None,
    }
    positional: 3, unimplemented: []
}

impl Definition for Dropout {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let (stream, Self { rate, noise_shape, .. }) = (layer.random_stream(self.seed)?, self.clone());
        stepwise(move |x, call| {
            let (shape, asked) = (x.shape(), noise_shape.unwrap_or(x.shape()));
            ensure!(
                asked.rank() == shape.rank()
                    && asked.iter().zip(&*shape).all(|(asked, size)| [1, OPEN, *size].contains(asked)),
                Shape,
                "the noise_shape {asked} does not suit the input {shape}"
            );
            let mut sizes: Vec<_> =
                asked.iter().zip(&*shape).map(|(&asked, &size)| asked.min(size)).collect();
            if noise_shape.is_some_and(|asked| asked.first() == Some(&1)) {
                sizes[0] = OPEN;
            }
            drop_out(x, call, &stream, rate, Shape::new(sizes)?)
        })
    }
}

macro_rules! spatial_dropout {
    ($doc:literal $type:ident $axes:literal) => {
        class! {
            #[doc = $doc]
            pub $type: Layer (
                /// The chance that a channel is dropped.
                rate: f64 => BELOW_ONE,
            ) {
                /// Fixes what is dropped. By default that follows the engine's seed.
                seed: Option<u64> = None,
            }
            positional: 1, unimplemented: [data_format]
        }

        impl Definition for $type {
            fn build(&self, layer: &mut Builder) -> Result<Forward> {
                layer.expect_spatial($axes)?;
                let (stream, rate) = (layer.random_stream(self.seed)?, self.rate);
                stepwise(move |x, call| {
                    drop_out(x, call, &stream, rate, x.shape().splice(1..1 + $axes, &[1; $axes])?)
                })
            }
        }
    };
}

spatial_dropout!(" Dropout of whole channels of a sequence." SpatialDropout1D 1);
spatial_dropout!(" Dropout of whole channels of an image." SpatialDropout2D 2);

class! {
    /// In training, adds normal noise.
    pub GaussianNoise: Layer (
        /// The noise's standard deviation.
        stddev: f64 => AT_LEAST_ZERO,
    ) {
        /// Fixes the noise. By default it follows the engine's seed.
        seed: Option<u64> = None,
    }
    positional: 2, unimplemented: []
}

impl Definition for GaussianNoise {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let (stream, noise) =
            (layer.random_stream(self.seed)?, Distribution::Normal { mean: 0.0, stddev: self.stddev });
        stepwise(move |x, call| {
            if call.context.training { x + stream.draw_by_sample(x.shape(), noise)? } else { Ok(x.clone()) }
        })
    }
}
