//! Sampling from distributions that are not the engine's own.

use crate::{DType, Distribution, IntoSizes, Reduction, Result, Sizes, Tensor};

const UNIT_INTERVAL: Distribution = Distribution::Uniform {
    low: 0.0,
    high: 1.0,
};
const STANDARD_NORMAL: Distribution = Distribution::Normal {
    mean: 0.0,
    stddev: 1.0,
};

/// For each row of `logits`, `samples` class ids drawn by the row's softmax.
pub fn random_categorical(logits: &Tensor, samples: usize) -> Result<Tensor> {
    /// Keeps a draw below the total, which would name a class past the last.
    const JUST_BELOW_ONE: f64 = 1.0 - f32::EPSILON as f64;

    let last = logits.shape().axis(-1)?;
    let cumulative = logits
        .stop_gradient()?
        .astype(DType::F32)?
        .softmax(-1)?
        .cumsum(-1)?;
    let total = cumulative.slice(-1, -1..)?.mul(JUST_BELOW_ONE)?;
    let drawn = logits
        .engine()
        .random(logits.sizes().with(last, samples)?, UNIT_INTERVAL)?;
    let is_passed = cumulative
        .expand_dims(-2)?
        .less_equal(drawn.mul(total)?.expand_dims(-1)?)?;
    is_passed.reduce(Reduction::Sum, [-1], false)
}

/// From the gamma distribution of scale 1, whose `alpha` is broadcast to `shape`. Where `alpha` is
/// not above zero, the result is NaN.
pub fn random_gamma(shape: impl IntoSizes, alpha: &Tensor) -> Result<Tensor> {
    log_of_gamma(&shape.into_sizes()?, alpha)?.exp()
}

/// From the beta distribution, whose `alpha` and `beta` are broadcast to `shape`.
pub fn random_beta(shape: impl IntoSizes, alpha: &Tensor, beta: &Tensor) -> Result<Tensor> {
    let sizes = shape.into_sizes()?;
    // This is `a / (a + b)`, even where both would round to zero.
    log_of_gamma(&sizes, alpha)?
        .sub(log_of_gamma(&sizes, beta)?)?
        .sigmoid()
}

/// Marsaglia and Tsang's rejection method for `alpha + 1`, scaled down to `alpha`.
fn log_of_gamma(sizes: &Sizes, alpha: &Tensor) -> Result<Tensor> {
    /// A plan cannot loop until every draw is accepted. Each attempt fails less than once in
    /// twenty times, so all of them do about once in a hundred million.
    const ATTEMPTS: usize = 6;

    let engine = alpha.engine();
    let log_of_uniform = || (1.0 - engine.random(sizes, UNIT_INTERVAL)?)?.log();
    let alpha = alpha
        .stop_gradient()?
        .astype(DType::F32)?
        .broadcast_to(sizes)?;
    let d = alpha.add(2.0 / 3.0)?;
    let c = super::rsqrt(&d.mul(9.0)?)?;

    let mut accepted = d.zeros_like()?;
    for _ in 0..ATTEMPTS {
        let normal = engine.random(sizes, STANDARD_NORMAL)?;
        // This is NaN for a candidate below zero, which the comparison then rejects.
        let log_v = super::log1p(&normal.mul(&c)?)?.mul(3.0)?;
        let bound = log_v
            .sub(super::expm1(&log_v)?)?
            .mul(&d)?
            .add(normal.square()?.mul(0.5)?)?;
        accepted = log_of_uniform()?.less(bound)?.select(log_v, accepted)?;
    }
    let sample = accepted
        .add(d.log()?)?
        .add(log_of_uniform()?.div(&alpha)?)?;
    alpha.greater(0.0)?.select(sample, f64::NAN)
}
