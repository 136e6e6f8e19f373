//! Keras's activation functions.

use core::f64::consts::FRAC_1_SQRT_2;

use super::{Context, Layer, layer::builder::Builder};
use crate::{
    Result, Tensor,
    config::{Closure, Given, Setting, Sizing, Value, choose},
    ext::TensorExt,
};

macro_rules! activations {
    (|$x:ident| $(#[doc = $doc:literal] $variant:ident $name:literal => $body:expr,)+) => {
        /// An activation function. It also converts into a [`Layer`](super::Layer) of its own.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Activation {
            $(#[doc = $doc] $variant,)+
        }

        impl Activation {
            /// Every activation, with its name in Keras.
            pub const ALL: &[(&str, Self)] = &[$(($name, Self::$variant)),+];

            /// Its name in Keras.
            pub fn name(self) -> &'static str {
                Self::ALL[self as usize].0
            }

            /// The function of `x`.
            pub fn apply(self, x: &Tensor) -> Result<Tensor> {
                if self == Self::Linear {
                    return Ok(x.clone());
                }
                x.in_full_precision(|$x| match self {
                    $(Self::$variant => $body,)+
                })
            }
        }
    };
}

activations! { |x|
    /// `x` itself.
    Linear "linear" => Ok(x.clone()),
    /// `max(x, 0)`
    Relu "relu" => x.relu(),
    /// `min(max(x, 0), 6)`
    Relu6 "relu6" => x.relu()?.minimum(6),
    /// `x` above zero, and `0.2 * x` elsewhere.
    LeakyRelu "leaky_relu" => x.greater_equal(0)?.select(x, x.mul(0.2)?),
    /// `x` above zero, and `exp(x) - 1` elsewhere.
    Elu "elu" => x.elu(),
    /// The scaled ELU that keeps activations normalised.
    Selu "selu" => x.selu(),
    /// `x` times the normal distribution's probability of being below `x`.
    Gelu "gelu" => x.mul(FRAC_1_SQRT_2).and_then(|u| u.erf()?.add(1.0)?.mul(u)? * FRAC_1_SQRT_2),
    /// `x * sigmoid(x)`, also called swish.
    Silu "silu" => x * x.sigmoid()?,
    /// `x * tanh(softplus(x))`
    Mish "mish" => x * x.softplus()?.tanh()?,
    /// `1 / (1 + exp(-x))`
    Sigmoid "sigmoid" => x.sigmoid(),
    /// `x / 6 + 0.5`, kept between 0 and 1.
    HardSigmoid "hard_sigmoid" => x.add(3.0)?.clip(0.0, 6.0)? / 6.0,
    /// The hyperbolic tangent.
    Tanh "tanh" => x.tanh(),
    /// `log(1 + exp(x))`
    Softplus "softplus" => x.softplus(),
    /// `x / (1 + |x|)`
    Softsign "softsign" => x / x.abs()?.add(1.0)?,
    /// `exp(x)`
    Exponential "exponential" => x.exp(),
    /// Probabilities along the last axis.
    Softmax "softmax" => x.softmax(-1),
    /// Their logarithms.
    LogSoftmax "log_softmax" => x.log_softmax(-1),
    /// `x * hard_sigmoid(x)`, also called hard swish.
    HardSilu "hard_silu" => x.add(3.0)?.clip(0.0, 6.0)?.mul(x)? / 6.0,
    /// `gelu` by way of `tanh`: Keras's `approximate=True`.
    GeluTanh "gelu_tanh" => crate::ops::gelu_tanh(x),
    /// `x` kept between -1 and 1.
    HardTanh "hard_tanh" => x.clip(-1.0, 1.0),
    /// `log(sigmoid(x))`
    LogSigmoid "log_sigmoid" => x.neg()?.softplus()?.neg(),
}

impl Activation {
    /// Refuses a softmax whose every value would be one.
    pub(super) fn over(self, width: usize) -> Result<Self> {
        ensure!(
            width != 1 || !matches!(self, Self::Softmax | Self::LogSoftmax),
            Argument,
            "{} over a single unit gives the same output for every input",
            self.name();
            "use \"sigmoid\" for one yes-or-no output, or a unit for each class"
        );
        Ok(self)
    }
}

impl Setting for Activation {
    fn from_value(value: &Value) -> Result<Self> {
        match value {
            Value::None => Ok(Self::Linear),
            _ => choose(
                "activation",
                value,
                &[
                    Self::ALL,
                    &[("swish", Self::Silu), ("hard_swish", Self::HardSilu)],
                ]
                .concat(),
            ),
        }
    }

    fn to_value(&self) -> Value {
        Value::Text(self.name().into())
    }
}

/// What a layer's `activation` can be: one of Keras's, or any layer. [`Layer::lambda`] makes one of
/// your own function.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum AnyActivation {
    /// One of Keras's functions.
    Named(Activation),
    /// A layer, whose weights count among those of the layer that it serves.
    Layer(Layer),
}

impl AnyActivation {
    /// The activation as a part of `layer`, whose last axis has this size.
    pub(super) fn build(&self, layer: &mut Builder, width: usize) -> Result<Self> {
        match self {
            Self::Named(activation) => {
                activation.over(width)?;
            }
            Self::Layer(activation) => layer.activations.push(activation.clone()),
        }
        Ok(self.clone())
    }

    pub(super) fn apply(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Named(activation) => activation.apply(x),
            Self::Layer(layer) => layer.only(layer.run(&[x.with_mask(None)], Context::default())?),
        }
    }
}

impl From<Activation> for AnyActivation {
    fn from(activation: Activation) -> Self {
        Self::Named(activation)
    }
}

impl Given<AnyActivation> for Activation {
    fn into_setting(self) -> AnyActivation {
        self.into()
    }
}

impl Given<AnyActivation> for Layer {
    fn into_setting(self) -> AnyActivation {
        AnyActivation::Layer(self)
    }
}

impl Setting for AnyActivation {
    fn from_value(value: &Value) -> Result<Self> {
        match value.downcast::<Closure>() {
            Some(closure) => Ok(Self::Layer(closure.unary("|x|", Sizing::Batch))),
            None if matches!(value, Value::Object(..)) => Layer::from_value(value).map(Self::Layer),
            None => Activation::from_value(value).map(Self::Named),
        }
    }

    fn to_value(&self) -> Value {
        match self {
            Self::Named(activation) => activation.to_value(),
            Self::Layer(layer) => layer.to_value(),
        }
    }
}
