//! Layers and models, written as tensor operations, with Keras's defaults, formulas and weight order.

mod activation;
mod graph;
pub mod initializers;
mod layer;
mod layers;
mod model;
mod summary;
pub(crate) mod symbol;

pub use activation::Activation;
pub use initializers::Initializer;
pub use layer::{Layer, Named};
pub use layers::*;
pub use model::{Model, Sequential};
