//! Activation functions as layers of their own.

use super::{attention::MASKED_LOGIT, kit::*};

/// The forward pass of a function of several steps.
fn activation(function: impl Fn(&Tensor) -> Result<Tensor> + 'static) -> Result<Forward> {
    stepwise(move |x, _| x.in_full_precision(&function))
}

class! {
    /// Any activation function.
    pub ActivationLayer as "Activation": Layer (
        /// The function.
        activation: AnyActivation,
    ) {}
    positional: 1, unimplemented: []
}

impl Definition for ActivationLayer {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let width = layer.input.last().copied().unwrap_or(1);
        let activation = self.activation.build(layer, width)?;
        stepwise(move |x, _| activation.apply(x))
    }
}

impl Stock for ActivationLayer {}

impl From<Activation> for Layer {
    fn from(activation: Activation) -> Self {
        ActivationLayer::new(activation).into()
    }
}

class! {
    /// `x` above the threshold, and `negative_slope * (x - threshold)` elsewhere.
    pub ReLU: Layer () {
        /// The most that the output can be.
        max_value: Option<f64> = None => AT_LEAST_ZERO,
        /// The slope below the threshold.
        negative_slope: f64 = 0.0 => AT_LEAST_ZERO,
        /// Where the function bends.
        threshold: f64 = 0.0 => AT_LEAST_ZERO,
    }
    positional: 3, unimplemented: []
}

impl Definition for ReLU {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let Self {
            max_value,
            negative_slope,
            threshold,
        } = *self;
        activation(move |x| {
            let y = if negative_slope == 0.0 && threshold == 0.0 {
                x.relu()?
            } else {
                x.greater(threshold)?
                    .select(x, x.sub(threshold)?.mul(negative_slope)?)?
            };
            match max_value {
                Some(most) => y.minimum(most),
                None => Ok(y),
            }
        })
    }
}

impl Stock for ReLU {}

class! {
    /// `x` from zero up, and `negative_slope * x` below.
    pub LeakyReLU: Layer () {
        /// The slope below zero.
        negative_slope: f64 = 0.3 => AT_LEAST_ZERO,
    }
    positional: 1, unimplemented: [alpha]
}

impl Definition for LeakyReLU {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let slope = self.negative_slope;
        activation(move |x| x.greater_equal(0)?.select(x, x.mul(slope)?))
    }
}

impl Stock for LeakyReLU {}

class! {
    /// A leaky ReLU that learns a slope for each feature.
    pub PReLU: Layer () {
        /// The slopes' first values.
        alpha_initializer: Initializer = Zeros::new().into(),
        /// A penalty on the slopes.
        alpha_regularizer: Option<Regularizer> = None,
        /// A constraint on the slopes.
        alpha_constraint: Option<Constraint> = None,
        /// The axes along which one slope serves.
        shared_axes: OneOrMore<isize> = OneOrMore(vec![]),
    }
    positional: 2, unimplemented: []
}

impl Definition for PReLU {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        layer.fix_rank();
        let shared = self
            .shared_axes
            .0
            .iter()
            .map(|&axis| layer.input.axis(axis))
            .try_vec()?;
        let sizes = (1..layer.input.rank()).map(|axis| {
            if shared.contains(&axis) {
                Ok(1)
            } else {
                layer.size_of(axis as isize)
            }
        });
        let shape = sizes.try_vec()?;
        let alpha = layer.weight(
            "alpha",
            &shape,
            &self.alpha_initializer,
            &self.alpha_regularizer,
            &self.alpha_constraint,
        )?;
        stepwise(move |x, _| x.relu()? - x.neg()?.relu()?.mul(alpha.value()?)?)
    }
}

impl Stock for PReLU {}

class! {
    /// `x` above zero, and `alpha * (exp(x) - 1)` elsewhere.
    pub Elu as "ELU": Layer () {
        /// How far below zero the output can go.
        alpha: f64 = 1.0,
    }
    positional: 1, unimplemented: []
}

impl Definition for Elu {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let alpha = self.alpha;
        activation(move |x| x.greater(0)?.select(x, x.elu()?.mul(alpha)?))
    }
}

impl Stock for Elu {}

class! {
    /// Probabilities along an axis.
    pub SoftmaxLayer as "Softmax": Layer () {
        /// That axis.
        axis: isize = -1,
    }
    positional: 1, unimplemented: []
}

impl Definition for SoftmaxLayer {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let axis = self.axis;
        Activation::Softmax.over(layer.input[layer.input.axis(axis)?])?;
        stepwise(move |x, call| match call.mask {
            Some(mask) => mask.select(mask.select(x, MASKED_LOGIT)?.softmax(axis)?, 0),
            None => x.softmax(axis),
        })
    }
}

impl Stock for SoftmaxLayer {
    fn takes(&self) -> Takes {
        Takes::Logits
    }
}
