//! Layers that bring data to a standard scale with statistics that training does not change.

use super::{kit::*, normalization::Features};
use crate::{OPEN, Spec};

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
    fn adapt(&self, layer: &Layer, batches: Batches) -> Result<()> {
        ensure!(
            self.mean.0.is_empty(),
            Argument,
            "it was given its mean and variance, so it has nothing to adapt"
        );
        let Some(first) = batches.next().transpose()? else {
            bail!(Shape, "there are no samples to adapt to")
        };
        let engine = first.engine().clone();
        let shape = first.shape();
        let mut moments = self.moments_of(first)?;
        for batch in batches {
            moments = moments.merged(self.moments_of(batch?)?)?;
        }
        let Moments { mean, variance, .. } = moments;
        let variances = variance.to_f64_vec()?;
        let mut constant = (0..variances.len()).filter(|&feature| variances[feature] == 0.0);
        if let Some(first) = constant.next() {
            engine.warn(format_args!(
                "Normalization was adapted to data in which {} of {} feature(s) are constant, the \
                 first being feature {first}, counting from 0; any other value there will be \
                 multiplied by ten million, so drop such features",
                1 + constant.count(),
                variances.len()
            ));
        }
        layer.build(&engine, &[shape.with(shape.axis(0)?, OPEN)?], vec![])?;
        layer.set_weights(&[mean, variance, engine.zeros([], DType::I32)?])
    }
}

impl Normalization {
    fn moments_of(&self, data: Tensor) -> Result<Moments> {
        let features = Features::new(data.shape(), &self.axis.0, |axis| {
            feature_size(data.shape(), axis)
        })?;
        let (mean, variance) = data.upcast()?.moments(features.others, false)?;
        Ok(Moments {
            count: (data.size() / mean.size()) as f64,
            mean,
            variance,
        })
    }
}

/// Each feature's mean and variance over `count` values.
struct Moments {
    count: f64,
    mean: Tensor,
    variance: Tensor,
}

impl Moments {
    fn merged(self, other: Self) -> Result<Self> {
        ensure!(
            self.mean.shape() == other.mean.shape(),
            Shape,
            "one batch has features of shape {}, and another {}",
            self.mean.shape(),
            other.mean.shape()
        );
        let count = self.count + other.count;
        let share = other.count / count;
        let gap = other.mean.sub(&self.mean)?;
        let spread = gap
            .square()?
            .mul(1.0 - share)?
            .add(other.variance)?
            .sub(&self.variance)?;
        Ok(Self {
            count,
            mean: self.mean.add(gap.mul(share)?)?,
            variance: self.variance.add(spread.mul(share)?)?,
        })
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
