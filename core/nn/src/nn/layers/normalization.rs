//! Layers that bring values to a standard scale.

use super::kit::*;
use crate::{
    OPEN, Spec,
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
struct Features {
    axes: Vec<isize>,
    others: Vec<isize>,
    sizes: Vec<usize>,
    /// The shape in which such values broadcast against the input.
    lined_up: Shape,
}

impl Features {
    fn new(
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
    /// Standardises each feature with a mean and a variance that are given, or learned by `adapt`.
    pub Normalization: Layer () {
        /// The axis or axes of the features. With none, all values share one mean and variance.
        axis: OneOrMore<isize> = OneOrMore(vec![-1]),
        /// One mean for all features, or one for each.
        mean: OneOrMore<f64> = OneOrMore(vec![]),
        /// One variance for all features, or one for each.
        variance: OneOrMore<f64> = OneOrMore(vec![]) => AT_LEAST_ZERO,
        /// Whether to turn standardised values back instead.
        invert: bool = false,
    }
    positional: 4, unimplemented: []
}

fn feature_size(input: Shape, axis: isize) -> Result<usize> {
    ensure!(
        axis > 0,
        Shape,
        "the features cannot lie along the first axis of {input}, which counts the samples";
        "for a plain column of numbers, give it axis: (), or use expand_dims(-1)"
    );
    let size = input[axis as usize];
    ensure!(
        size != OPEN && size > 0,
        Shape,
        "axis {axis} of the input {input} must have a known size";
        "give that size in the Input"
    );
    Ok(size)
}

impl Definition for Normalization {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let Self {
            invert,
            axis: OneOrMore(axes),
            ..
        } = self.clone();
        let built_for = layer.input;
        let sizes = Features::new(built_for, &axes, |axis| feature_size(built_for, axis))?.sizes;
        let spec = Spec::new(&sizes, DType::F32)?;
        let given = !self.mean.0.is_empty();
        ensure!(
            given != self.variance.0.is_empty(),
            Argument,
            "give both mean and variance, or neither and call adapt"
        );
        let mut statistic = |name, values: &[f64], default| {
            let values = if given {
                values.to_vec()
            } else {
                vec![default]
            };
            ensure!(
                [1, spec.shape.size()].contains(&values.len()),
                Shape,
                "{name} has {} values for features of shape {}",
                values.len(),
                spec.shape
            );
            let variable = Variable::deferred(&layer.engine, spec, move |engine| {
                engine.tensor_from_fn(spec.shape, DType::F32, |i| values[i % values.len()])
            });
            layer.add(
                name,
                variable,
                if given { Role::Hidden } else { Role::Statistic },
            )
        };
        let mean = statistic("mean", &self.mean.0, 0.0)?;
        let variance = statistic("variance", &self.variance.0, 1.0)?;
        if !given {
            // Keras has this third weight, and leaves it at zero.
            layer.add(
                "count",
                Variable::zeros(&layer.engine, Spec::new([], DType::I32)?),
                Role::Statistic,
            )?;
        }
        stepwise(move |x, _| {
            // The features are found anew, since the input may have another rank than the adapted
            // data had.
            let features = Features::new(x.shape(), &axes, |axis| Ok(x.shape()[axis as usize]))?;
            ensure!(
                features.sizes == sizes,
                Shape,
                "it has statistics for features of shape {sizes:?}, from inputs like {built_for}, \
                 but got {}",
                x.shape();
                "adapt it to data with the same features, or make a new layer"
            );
            let lined_up = features.lined_up;
            let mean = mean.value()?.reshape_to(lined_up)?;
            let deviation = variance
                .value()?
                .sqrt()?
                .maximum(1e-7)?
                .reshape_to(lined_up)?;
            if invert {
                x.mul(deviation)? + mean
            } else {
                x.sub(mean)? / deviation
            }
        })
    }
}

impl Stock for Normalization {
    fn adapted(&self, data: &Tensor) -> Result<Vec<Tensor>> {
        ensure!(
            self.mean.0.is_empty(),
            Argument,
            "it was given its mean and variance, so it has nothing to adapt"
        );
        let features = Features::new(data.shape(), &self.axis.0, |axis| {
            feature_size(data.shape(), axis)
        })?;
        let (mean, variance) = data.upcast()?.moments(features.others, false)?;
        let variances = variance.to_f64_vec()?;
        let mut constant = (0..variances.len()).filter(|&feature| variances[feature] == 0.0);
        if let Some(first) = constant.next() {
            data.engine().warn(format_args!(
                "Normalization was adapted to data in which {} of {} feature(s) are constant, the \
                 first being feature {first}, counting from 0; any other value there will be \
                 multiplied by ten million, so drop such features",
                1 + constant.count(),
                variances.len()
            ));
        }
        Ok(vec![mean, variance, data.engine().zeros([], DType::I32)?])
    }
}

class! {
    /// `x * scale + offset`
    pub Rescaling: Layer (
        /// The factor.
        scale: f64,
    ) {
        /// What is added.
        offset: f64 = 0.0,
    }
    positional: 2, unimplemented: []
}

impl Definition for Rescaling {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let Self { scale, offset } = *self;
        stepwise(move |x, _| x.astype(DType::F32)?.mul(scale)? + offset)
    }
}

impl Stock for Rescaling {}
