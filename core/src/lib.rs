//! A small reference-counted tensor engine with Keras-style models.
//!
//! A [`Tensor`] is freed when its last handle drops, nothing global holds one, and a training
//! step runs as a [`Plan`] whose memory is known beforehand. The crate has no I/O, clock, thread
//! or global state: a host passes those in.
//!
//! ```
//! use nnscript_core::prelude::*;
//!
//! let engine = Engine::cpu();
//! let x = engine.tensor([4, 2], &[0.0f32, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0])?;
//! let y = engine.tensor([4], &[0, 1, 1, 0])?;
//! let before = engine.memory().bytes;
//!
//! let model = Model::sequential(&engine, [2])
//!     .add(Dense::new(16).activation(Tanh))
//!     .add(Dense::new(2).activation(Softmax))
//!     .build()?;
//! model.compile(Adam::default().learning_rate(0.05), Loss::SparseCategoricalCrossentropy, [Metric::Accuracy])?;
//! let history = model.fit(&x, &y, Fit::epochs(100))?;
//! assert_eq!(history.last("accuracy"), Some(1.0));
//!
//! drop(model);
//! assert_eq!(engine.memory().bytes, before);
//! # Ok::<(), Error>(())
//! ```
//!
//! What these pages show keeps working in later releases. What they hide is for nnscript's own crates.

#![no_std]

extern crate alloc;
#[cfg(any(feature = "std", test))]
extern crate std;

#[macro_use]
mod error;

mod autodiff;
mod backend;
mod buffer;
mod cpu;
mod dtype;
mod engine;
mod ledger;
mod observe;
mod op;
mod order;
mod plan;
mod random;
#[cfg_attr(not(feature = "nn"), allow(dead_code))]
mod ranks;
mod scope;
mod shape;
mod tensor;
mod variable;

#[cfg(feature = "nn")]
#[macro_use]
pub mod config;
#[cfg(feature = "nn")]
pub mod nn;
#[cfg(feature = "nn")]
pub mod train;
#[doc(hidden)]
pub mod unstable;

#[cfg(test)]
mod testing;

#[cfg(all(doctest, feature = "nn"))]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;

pub use cpu::Threads;
pub use dtype::{DType, Element};
pub use engine::Engine;
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
#[cfg(feature = "nn")]
use ledger::Bytes;
pub use ledger::{LiveTensor, Memory, Origin};
use op::{Binary, Unary};
pub use op::{Padding, Reduction, Window};
pub use plan::{Outputs, Plan, Workspace};
pub use random::{Distribution, RandomStream};
pub use ranks::Ranks;
pub use shape::{OPEN, Shape, Spec};
pub use tensor::{Operand, Tensor};
pub use variable::Variable;

/// Everything that a program needs to build and train a model.
pub mod prelude {
    #[cfg(feature = "nn")]
    pub use crate::nn::{
        Activation::{self, Linear, Relu, Selu, Sigmoid, Softmax, Tanh},
        BatchNormalization, Conv2D, Dense, Dropout, Flatten, GlobalAveragePooling2D, Initializer, Layer,
        Lstm, MaxPooling2D, Model, Named, Reshape, TimeDistributed,
    };
    #[cfg(feature = "nn")]
    pub use crate::train::{Adam, Data, Fit, Loss, Metric, Sgd};
    pub use crate::{DType, Distribution, Engine, Error, OPEN, Padding, Tensor, Variable};
}
