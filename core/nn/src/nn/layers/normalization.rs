//! Layers that bring values to a standard scale.

use super::kit::*;
use crate::{
    ops::{normalize, rsqrt},
    parallel::{self, all_reduce},
};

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
        /// A penalty on `beta`.
        beta_regularizer: Option<Regularizer> = None,
        /// A penalty on `gamma`.
        gamma_regularizer: Option<Regularizer> = None,
        /// A constraint on `beta`.
        beta_constraint: Option<Constraint> = None,
        /// A constraint on `gamma`.
        gamma_constraint: Option<Constraint> = None,
    }
    positional: 11, unimplemented: [synchronized]
}

/// The axes that a layer has a value for each index of, and the others.
#[derive(Clone)]
pub(super) struct Features {
    axes: Vec<isize>,
    pub others: Vec<isize>,
    pub sizes: Vec<usize>,
    /// The shape in which such values broadcast against the input.
    pub lined_up: Shape,
}

impl Features {
    pub fn new(
        input: Shape,
        axes: &[isize],
        mut size_of: impl FnMut(isize) -> Result<usize>,
    ) -> Result<Self> {
        let named = axes.iter().map(|&axis| input.axis(axis)).try_vec()?;
        let (axes, others): (Vec<_>, _) =
            (0..input.rank() as isize).partition(|&axis| named.contains(&(axis as usize)));
        let sizes = axes.iter().map(|&axis| size_of(axis)).try_vec()?;
        let lined_up = Shape::new(
            (0..input.rank())
                .map(|axis| {
                    if named.contains(&axis) {
                        input[axis]
                    } else {
                        1
                    }
                })
                .collect::<Vec<_>>(),
        )?;
        Ok(Self {
            axes,
            others,
            sizes,
            lined_up,
        })
    }

    fn of(layer: &mut Builder, axes: &[isize]) -> Result<Self> {
        layer.fix_rank();
        Self::new(layer.input, axes, |axis| layer.size_of(axis))
    }

    /// `x * gamma + beta`, with those of the two that there are.
    fn affine(&self, mut x: Tensor, [gamma, beta]: &[Option<Variable>; 2]) -> Result<Tensor> {
        if let Some(gamma) = gamma {
            x = x.mul(gamma.value()?.reshape_to(self.lined_up)?)?;
        }
        if let Some(beta) = beta {
            x = x.add(beta.value()?.reshape_to(self.lined_up)?)?;
        }
        Ok(x)
    }
}

/// Declares `gamma` and `beta` as the layer's options say.
macro_rules! gamma_and_beta {
    ($it:ident, $layer:ident, $sizes:expr) => {
        [
            $it.scale
                .then(|| {
                    $layer.weight(
                        "gamma",
                        $sizes,
                        &$it.gamma_initializer,
                        &$it.gamma_regularizer,
                        &$it.gamma_constraint,
                    )
                })
                .transpose()?,
            $it.center
                .then(|| {
                    $layer.weight(
                        "beta",
                        $sizes,
                        &$it.beta_initializer,
                        &$it.beta_regularizer,
                        &$it.beta_constraint,
                    )
                })
                .transpose()?,
        ]
    };
}

impl Definition for BatchNormalization {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let Features {
            others,
            sizes,
            lined_up,
            ..
        } = Features::of(layer, &[self.axis])?;
        let [gamma, beta] = gamma_and_beta!(self, layer, &sizes);
        let moving_mean = layer.statistic("moving_mean", &sizes, &self.moving_mean_initializer)?;
        let moving_variance =
            layer.statistic("moving_variance", &sizes, &self.moving_variance_initializer)?;
        let Self {
            momentum, epsilon, ..
        } = *self;
        let blend = move |average: &Variable, new: &Tensor| {
            average.assign(
                &average
                    .value()?
                    .mul(momentum)?
                    .add(new.mul(1.0 - momentum)?)?,
            )
        };
        stepwise(move |x, call| {
            let (mean, variance) = if call.context.training && call.layer.trainable() {
                let (mean, variance) = match x.mask() {
                    Some(mask) => masked_moments(&x.upcast()?, mask, &others, lined_up)?,
                    None => parallel::moments(&x.upcast()?, &others, false)?,
                };
                blend(&moving_mean, &mean)?;
                blend(&moving_variance, &variance)?;
                (mean, variance)
            } else {
                (moving_mean.value()?, moving_variance.value()?)
            };
            let mut scale = (1.0 / variance.add(epsilon)?.sqrt()?)?;
            if let Some(gamma) = &gamma {
                scale = scale.mul(gamma.value()?)?;
            }
            let shift = add_bias(mean.mul(&scale)?.neg()?, &beta)?;
            x.mul(scale.reshape_to(lined_up)?)? + shift.reshape_to(lined_up)?
        })
    }
}

impl Stock for BatchNormalization {}

fn masked_moments(
    x: &Tensor,
    mask: &Tensor,
    axes: &[isize],
    lined_up: Shape,
) -> Result<(Tensor, Tensor)> {
    let mask = mask.lined_up_with(x)?;
    let count = all_reduce(
        mask.broadcast_to(x.sizes())?
            .reduce(Reduction::Sum, axes, false)?,
    )?
    .add(1e-7)?;
    let average = |values: &Tensor| {
        all_reduce(
            mask.select(values, 0)?
                .reduce(Reduction::Sum, axes, false)?,
        )? / &count
    };
    let mean = average(x)?;
    Ok((
        mean.clone(),
        average(&x.sub(mean.reshape_to(lined_up)?)?.square()?)?,
    ))
}

fn standardized(x: &Tensor, axes: &[isize], epsilon: f64) -> Result<Tensor> {
    x.in_full_precision(|x| {
        let (mean, variance) = x.moments(axes, true)?;
        x.sub(mean)? * (1.0 / variance.add(epsilon)?.sqrt()?)?
    })
}

macro_rules! per_sample {
    (
        $doc:literal $type:ident { $($options:tt)* } $positional:literal,
        [$($unimplemented:ident),*]
    ) => {
        class! {
            #[doc = $doc]
            pub $type: Layer () {
                $($options)*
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
                /// A penalty on `beta`.
                beta_regularizer: Option<Regularizer> = None,
                /// A penalty on `gamma`.
                gamma_regularizer: Option<Regularizer> = None,
                /// A constraint on `beta`.
                beta_constraint: Option<Constraint> = None,
                /// A constraint on `gamma`.
                gamma_constraint: Option<Constraint> = None,
            }
            positional: $positional,
            unimplemented: [$($unimplemented),*]
        }
    };
}

per_sample!(
    " Gives each sample or step zero mean and unit variance over its features."
    LayerNormalization {
        /// The axis or axes of the features.
        axis: OneOrMore<isize> = OneOrMore(vec![-1]),
    } 8, [rms_scaling]
);

impl Definition for LayerNormalization {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        ensure!(
            !self.axis.0.is_empty(),
            Argument,
            "it needs an axis to normalise over"
        );
        let features = Features::of(layer, &self.axis.0)?;
        let epsilon = self.epsilon;
        let weights = gamma_and_beta!(self, layer, &features.sizes);
        stepwise(move |x, _| features.affine(standardized(x, &features.axes, epsilon)?, &weights))
    }
}

impl Stock for LayerNormalization {}

per_sample!(
    " Gives each group of a sample's channels zero mean and unit variance."
    GroupNormalization {
        /// The number of groups, or -1 for one for each channel.
        groups: isize = 32,
        /// The axis of the channels.
        axis: isize = -1,
    } 9, []
);

impl Definition for GroupNormalization {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let features = Features::of(layer, &[self.axis])?;
        let epsilon = self.epsilon;
        let axis = features.axes[0] as usize;
        let channels = features.sizes[0];
        let groups = if self.groups == -1 {
            channels
        } else {
            self.groups.max(0) as usize
        };
        ensure!(
            channels.is_multiple_of(groups),
            Argument,
            "{} groups do not divide the {channels} channels",
            self.groups
        );
        let weights = gamma_and_beta!(self, layer, &features.sizes);
        stepwise(move |x, _| {
            let sizes = x.sizes();
            let within_group = sizes.product(axis + 1..x.rank()) * (channels / groups);
            let grouped = x.reshape_to(Sizes::new([
                sizes.get(0),
                sizes.product(1..axis),
                groups.into(),
                within_group,
            ])?)?;
            features.affine(
                standardized(&grouped, &[1, 3], epsilon)?.reshape_to(sizes)?,
                &weights,
            )
        })
    }
}

impl Stock for GroupNormalization {}

class! {
    /// Divides each sample or step by the root of its features' mean square, and scales it.
    pub RmsNormalization as "RMSNormalization": Layer () {
        /// The axis or axes of the features.
        axis: OneOrMore<isize> = OneOrMore(vec![-1]),
        /// Added to the mean square.
        epsilon: f64 = 1e-6 => AT_LEAST_ZERO,
    }
    positional: 2, unimplemented: []
}

impl Definition for RmsNormalization {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        ensure!(
            !self.axis.0.is_empty(),
            Argument,
            "it needs an axis to normalise over"
        );
        let features = Features::of(layer, &self.axis.0)?;
        let epsilon = self.epsilon;
        let scale = layer.weight("scale", &features.sizes, &Ones::new().into(), &None, &None)?;
        let weights = [Some(scale), None];
        stepwise(move |x, _| {
            let normalised = x.in_full_precision(|x| {
                let mean_square = x.square()?.reduce(Reduction::Mean, &features.axes, true)?;
                x * rsqrt(&mean_square.add(epsilon)?)?
            })?;
            features.affine(normalised, &weights)
        })
    }
}

impl Stock for RmsNormalization {}

class! {
    /// Gives each sample or step a length of one.
    pub UnitNormalization: Layer () {
        /// The axis or axes of the features.
        axis: OneOrMore<isize> = OneOrMore(vec![-1]),
    }
    positional: 1, unimplemented: []
}

impl Definition for UnitNormalization {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        const SHORTEST: f64 = 1e-12;
        let axes = self.axis.0.clone();
        ensure!(
            !axes.is_empty(),
            Argument,
            "it needs an axis to normalise over"
        );
        stepwise(move |x, _| normalize(x, 2.0, &axes, SHORTEST))
    }
}

impl Stock for UnitNormalization {}
