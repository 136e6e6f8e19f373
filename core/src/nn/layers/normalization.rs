//! Batch normalisation.

use alloc::{vec, vec::Vec};

use super::kit::*;
use crate::Shape;

class! {
    /// Gives each feature zero mean and unit variance: by the batch's statistics in training, and
    /// by their moving averages otherwise or when frozen.
    pub BatchNormalization: Layer () {
        /// The axis of the features.
        axis: isize = -1,
        /// How much of a moving average is kept at each step.
        momentum: f64 = 0.99 => UP_TO_ONE,
        /// Added to the variance.
        epsilon: f64 = 0.001 => AT_LEAST_ZERO,
        /// Whether a learned `beta` is added.
        center: bool = true,
        /// Whether a learned `gamma` multiplies.
        scale: bool = true,
        /// The first values of `beta`.
        beta_initializer: Initializer = Zeros::new().into(),
        /// The first values of `gamma`.
        gamma_initializer: Initializer = Ones::new().into(),
        /// The first values of the moving mean.
        moving_mean_initializer: Initializer = Zeros::new().into(),
        /// The first values of the moving variance.
        moving_variance_initializer: Initializer = Ones::new().into(),
    }
    positional: 9,
    unimplemented: [beta_regularizer, gamma_regularizer, beta_constraint, gamma_constraint, synchronized]
}

impl Definition for BatchNormalization {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        layer.fix_rank();
        let (size, axis, rank) =
            (&[layer.size_of(self.axis)?], layer.input.axis(self.axis)?, layer.input.rank());
        let gamma = self.scale.then(|| layer.weight("gamma", size, &self.gamma_initializer)).transpose()?;
        let beta = self.center.then(|| layer.weight("beta", size, &self.beta_initializer)).transpose()?;
        let moving_mean = layer.statistic("moving_mean", size, &self.moving_mean_initializer)?;
        let moving_variance = layer.statistic("moving_variance", size, &self.moving_variance_initializer)?;

        let others: Vec<isize> =
            (0..rank).filter(|&other| other != axis).map(|other| other as isize).collect();
        let per_feature = Shape::new(vec![1; rank - axis])?.with(0, size[0])?;
        let Self { momentum, epsilon, .. } = *self;
        let blend = move |average: &Variable, new: &Tensor| {
            average.assign(&average.value()?.mul(momentum)?.add(new.mul(1.0 - momentum)?)?)
        };
        Ok(Box::new(move |x, mode| {
            let (mean, variance) = if mode.training && !mode.frozen {
                let (mean, variance) = x.moments(&others, false)?;
                blend(&moving_mean, &mean)?;
                blend(&moving_variance, &variance)?;
                (mean, variance)
            } else {
                (moving_mean.value()?, moving_variance.value()?)
            };
            let scale = gamma
                .iter()
                .try_fold((1.0 / variance.add(epsilon)?.sqrt()?)?, |scale, gamma| scale * gamma.value()?)?;
            let shift = add_bias(mean.mul(&scale)?.neg()?, &beta)?;
            x.mul(scale.reshape_to(per_feature)?)? + shift.reshape_to(per_feature)?
        }))
    }
}
