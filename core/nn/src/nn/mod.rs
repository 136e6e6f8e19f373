//! Layers and models, written as tensor operations, with Keras's defaults, formulas and weight
//! order.

mod activation;
pub mod constraints;
mod custom;
mod finite;
pub mod initializers;
mod layer;
mod layers;
mod model;
pub mod regularizers;
mod store;

pub use activation::{Activation, AnyActivation};
pub use constraints::Constraint;
pub(crate) use custom::{TracedFunction, function_as_layer};
pub use custom::{custom_gradient, scan};
pub(crate) use finite::check_finite;
pub use initializers::Initializer;
pub use layer::{
    Apply, Layer,
    builder::{Builder, Weight},
    definition::{Call, Definition, Forward},
    lora::Lora,
    names::Named,
};
pub(crate) use layer::{
    definition::Context,
    notes::{Notes, PlanSettings},
    with_given_mask,
};
pub use layers::*;
pub(crate) use model::network::{Attached, PaddingMask};
pub use model::{Model, Sequential, predictor::Predictor, snapshot::Snapshot};
pub use nnscript_engine::control::{GradientRule, ScanOptions, Scanned};
pub use regularizers::Regularizer;
pub use store::Saved;
pub(crate) use store::{Loader, Saver};
