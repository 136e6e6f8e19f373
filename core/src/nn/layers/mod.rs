//! The layers. Each is its options and a `build` that declares weights and returns the forward pass.

mod convolution;
mod dense;
mod dropout;
mod normalization;
mod pooling;
mod recurrent;
mod reshaping;

pub use convolution::Conv2D;
pub use dense::Dense;
pub(super) use dense::InputLayer;
pub use dropout::Dropout;
pub use normalization::BatchNormalization;
pub use pooling::{GlobalAveragePooling2D, MaxPooling2D};
pub use recurrent::{Lstm, TimeDistributed};
pub use reshaping::{Flatten, Reshape};

pub(super) const CLASSES: &[crate::config::Class] = &[
    Dense::CLASS,
    dense::ActivationLayer::CLASS,
    Conv2D::CLASS,
    MaxPooling2D::CLASS,
    GlobalAveragePooling2D::CLASS,
    Lstm::CLASS,
    TimeDistributed::CLASS,
    BatchNormalization::CLASS,
    Dropout::CLASS,
    Flatten::CLASS,
    Reshape::CLASS,
];

/// What nearly every layer's file needs.
mod kit {
    pub(super) use alloc::boxed::Box;

    pub(super) use crate::{
        Result, Tensor, Variable,
        nn::{
            Activation, Initializer, Layer,
            initializers::{GlorotUniform, Ones, Orthogonal, Zeros},
            layer::{Builder, Definition, Forward},
        },
    };

    pub(super) const IMAGE_AXES: &[&str] = &["batch", "height", "width", "channels"];

    pub(super) fn add_bias(x: Tensor, bias: &Option<Variable>) -> Result<Tensor> {
        bias.iter().try_fold(x, |x, bias| x + bias.value()?)
    }
}
