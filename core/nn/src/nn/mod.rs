//! Layers and models, written as tensor operations, with Keras's defaults, formulas and weight order.

mod activation;
mod definition;
mod graph;
pub mod initializers;
mod layer;
mod layers;
pub(crate) mod lineage;
mod model;
mod names;
mod nesting;
mod network;
mod options;
mod predictor;
pub mod regularizers;
mod sharing;
mod snapshot;
mod store;
mod summary;
pub(crate) mod symbol;
mod weights;

pub use activation::Activation;
pub(crate) use definition::{Context, Notes};
pub use initializers::Initializer;
pub use layer::{Apply, Layer};
pub use layers::*;
pub use model::{Model, Sequential};
pub use names::Named;
pub(crate) use network::Function;
pub use predictor::Predictor;
pub use regularizers::Regularizer;
pub use snapshot::Snapshot;
pub use store::Saved;
pub(crate) use store::{Loader, Saver};
