//! Dropout.

use super::kit::*;
use crate::{Distribution, RandomStream};

class! {
    /// In training, sets values to zero at random and scales the rest up to keep the mean.
    pub Dropout: Layer (
        /// The chance that a value is dropped.
        rate: f64 => BELOW_ONE,
    ) {
        /// Fixes what is dropped. By default that follows the engine's seed.
        seed: Option<u64> = None,
    }
    positional: 1, unimplemented: [noise_shape]
}

impl Definition for Dropout {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let stream = RandomStream::new(&layer.engine, self.seed.unwrap_or_else(|| layer.engine.next_seed()));
        let rate = self.rate;
        Ok(Box::new(move |x, mode| {
            if !mode.training || rate == 0.0 {
                return Ok(x.clone());
            }
            let kept =
                stream.draw(x.shape(), Distribution::Uniform { low: 0.0, high: 1.0 })?.greater_equal(rate)?;
            kept.select(x.mul(1.0 / (1.0 - rate))?, 0.0)
        }))
    }
}
