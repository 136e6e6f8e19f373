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
//! model.compile(
//!     Adam::default().learning_rate(0.05),
//!     Loss::SparseCategoricalCrossentropy,
//!     [Metric::Accuracy],
//! )?;
//! let history = model.fit(&x, &y, Fit::epochs(100))?;
//! assert_eq!(history.last("accuracy"), Some(1.0));
//!
//! drop(model);
//! assert_eq!(engine.memory().bytes, before);
//! # Ok::<(), Error>(())
//! ```
//!
//! This crate is the name that a host depends on. It re-exports the tensor engine,
//! `nnscript-engine`, and with the feature `nn` the layers and the training of `nnscript-nn`. All
//! that it exports keeps working in later releases.

#![no_std]

pub use nnscript_engine::{
    DType, Distribution, Element, Engine, Error, ErrorKind, GradientSource, HostNumber, IntoSizes,
    LiveTensor, Memory, OPEN, Operand, Origin, Outputs, Padding, Plan, RandomStream, Ranks,
    Reduction, Result, Shape, Size, Sizes, Spec, Tensor, Threads, Variable, Window, Workspace,
    bf16, f16,
};
#[cfg(feature = "nn")]
pub use nnscript_nn::{config, nn, ops, train};

#[cfg(all(doctest, feature = "nn"))]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;

/// Everything that a program needs to build and train a model.
pub mod prelude {
    #[cfg(not(feature = "nn"))]
    pub use nnscript_engine::prelude::*;
    #[cfg(feature = "nn")]
    pub use nnscript_nn::prelude::*;
}
