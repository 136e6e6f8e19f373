//! Layers and models, written as tensor operations, with Keras's defaults, formulas and weight
//! order.

mod activation;
mod finite;
pub mod initializers;
mod layer;
mod layers;
mod model;
pub mod regularizers;
mod store;

pub use activation::Activation;
pub(crate) use finite::check_finite;
pub use initializers::Initializer;
pub(crate) use layer::definition::Context;
pub use layer::{Apply, Layer, names::Named};
pub use layers::*;
pub(crate) use model::network::{Attached, Function};
pub use model::{Model, Sequential, predictor::Predictor, snapshot::Snapshot};
pub use regularizers::Regularizer;
pub use store::Saved;
pub(crate) use store::{Loader, Saver};
