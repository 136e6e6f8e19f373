//! Layers that disturb their input in training, and pass it on otherwise.

use super::kit::*;
use crate::{Distribution, OPEN, RandomStream, parallel::draw_by_sample};

pub(super) const UNIT_INTERVAL: Distribution = Distribution::Uniform {
    low: 0.0,
    high: 1.0,
};

/// In training, drops what a draw of `sizes`, broadcast against `x`, says. Its first axis runs over
/// the samples.
pub(super) fn drop_out(
    x: &Tensor,
    call: &Call,
    stream: &RandomStream,
    rate: f64,
    sizes: &Sizes,
) -> Result<Tensor> {
    if !call.context.training || rate == 0.0 {
        return Ok(x.clone());
    }
    drop_below(x, draw_by_sample(stream, sizes, UNIT_INTERVAL)?, rate)
}

fn drop_below(x: &Tensor, drawn: Tensor, rate: f64) -> Result<Tensor> {
    let kept = drawn.greater_equal(rate)?;
    drop(drawn);
    kept.select(x.mul(1.0 / (1.0 - rate))?, 0.0)
}

class! {
    /// In training, sets values to zero at random and scales the rest up to keep the mean.
    pub Dropout: Layer (
        /// The chance that a value is dropped.
        rate: f64 => BELOW_ONE,
    ) {
        /// The shape of the draw, with 1 for an axis that is dropped as a whole and `()` for the
        /// input's size.
        noise_shape: Option<Shape> = None,
        /// Fixes what is dropped. By default that follows the engine's seed.
        seed: Option<u64> = None,
    }
    positional: 3, unimplemented: []
}

impl Definition for Dropout {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let stream = layer.random_stream(self.seed)?;
        let Self {
            rate, noise_shape, ..
        } = *self;
        stepwise(move |x, call| {
            let Some(asked) = noise_shape else {
                return drop_out(x, call, &stream, rate, x.sizes());
            };
            let shape = x.shape();
            let suits = |(asked, &size): (&usize, &usize)| [1, OPEN, size].contains(asked);
            ensure!(
                asked.rank() == shape.rank() && asked.iter().zip(&*shape).all(suits),
                Shape,
                "the noise_shape {asked} does not suit the input {shape}"
            );
            let size = |(&asked, size): (&usize, Size)| if asked == 1 { 1.into() } else { size };
            let sizes = Sizes::new(asked.iter().zip(x.sizes().iter()).map(size))?;
            if asked.first() == Some(&1) && call.context.training && rate > 0.0 {
                // One draw serves all the samples, on every rank.
                return drop_below(x, stream.draw(sizes, UNIT_INTERVAL)?, rate);
            }
            drop_out(x, call, &stream, rate, &sizes)
        })
    }
}

impl Stock for Dropout {}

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
                let stream = layer.random_stream(self.seed)?;
                let rate = self.rate;
                stepwise(move |x, call| {
                    drop_out(
                        x,
                        call,
                        &stream,
                        rate,
                        &x.sizes().splice(1..1 + $axes, [1; $axes])?,
                    )
                })
            }
        }

        impl Stock for $type {}
    };
}

spatial_dropout!(" Dropout of whole channels of a sequence." SpatialDropout1D 1);
spatial_dropout!(" Dropout of whole channels of an image." SpatialDropout2D 2);
spatial_dropout!(" Dropout of whole channels of a volume." SpatialDropout3D 3);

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
        let stream = layer.random_stream(self.seed)?;
        let noise = Distribution::Normal {
            mean: 0.0,
            stddev: self.stddev,
        };
        stepwise(move |x, call| {
            if call.context.training {
                x + draw_by_sample(&stream, x.sizes(), noise)?
            } else {
                Ok(x.clone())
            }
        })
    }
}

impl Stock for GaussianNoise {}

class! {
    /// In training, multiplies by normal noise around one.
    pub GaussianDropout: Layer (
        /// The noise has the variance that dropout of this rate would bring.
        rate: f64 => BELOW_ONE,
    ) {
        /// Fixes the noise. By default it follows the engine's seed.
        seed: Option<u64> = None,
    }
    positional: 2, unimplemented: []
}

impl Definition for GaussianDropout {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let stream = layer.random_stream(self.seed)?;
        let noise = Distribution::Normal {
            mean: 1.0,
            stddev: libm::sqrt(self.rate / (1.0 - self.rate)),
        };
        stepwise(move |x, call| {
            if call.context.training {
                x * draw_by_sample(&stream, x.sizes(), noise)?
            } else {
                Ok(x.clone())
            }
        })
    }
}

impl Stock for GaussianDropout {}
