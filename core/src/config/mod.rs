//! Building layers, optimizers, losses and initializers from plain data.
//!
//! Each class declares its options once. That one declaration gives the Rust builder, the checks,
//! and the [`Class`] from which a script binding or a reference page is made.
//!
//! ```
//! use nnscript_core::{config::{self, Setting, Value}, nn::Layer};
//!
//! let dense = config::classes().find(|class| class.name == "Dense").unwrap();
//! let made = dense.create(vec![Value::Int(4)], vec![("useBias".into(), Value::Bool(false))])?;
//! assert_eq!(Layer::from_value(&made)?.class_name(), "Dense");
//! # Ok::<(), nnscript_core::Error>(())
//! ```

#[macro_use]
mod class;
mod args;
mod value;

pub use args::{Args, choose, nearest, same_name};
pub(crate) use class::{AT_LEAST_ZERO, BELOW_ONE, Described, Family, POSITIVE, UP_TO_ONE, by_name};
pub use class::{Class, Given, Parameter};
pub use value::{OneOrMore, Setting, Value};

/// Every class there is, family by family.
pub fn classes() -> impl Iterator<Item = &'static Class> {
    use crate::{nn::*, train::*};
    let of_models = [Layer::CLASSES, Initializer::CLASSES, Regularizer::CLASSES];
    let of_training =
        [Optimizer::CLASSES, Schedule::CLASSES, Loss::CLASSES, Metric::CLASSES, Monitor::CLASSES];
    of_models.into_iter().chain(of_training).flatten()
}
