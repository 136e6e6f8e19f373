//! Keras-style layers, models, losses, optimizers and training, on nnscript's tensor engine.
//!
//! Hosts depend on `nnscript-core`, which re-exports [`config`], [`ops`], [`nn`] and [`train`].
//! Those keep working in later releases. [`binding`] is outside that promise and may change in any
//! release.

#![no_std]

extern crate alloc;
#[macro_use(bail, ensure, error)]
extern crate nnscript_engine;
#[cfg(test)]
extern crate std;

// Each module uses only those above it.
#[macro_use]
pub mod config;

pub mod ops;

pub mod nn;

pub mod train;

pub mod binding;

// The engine's names that nearly every file uses.
use nnscript_engine::{
    DType, Distribution, Element, Engine, Error, ErrorKind, IntoSizes, OPEN, Origin, Outputs,
    Padding, Plan, RandomStream, Reduction, Result, Shape, Size, Sizes, Spec, Tensor, Variable,
    Window, Workspace, budget, collect, control, ext, host, op, parallel, program,
};

/// Everything that a program needs to build and train a model.
pub mod prelude {
    pub use nnscript_engine::prelude::*;

    pub use crate::{
        nn::{
            Activation::{self, Linear, Relu, Selu, Sigmoid, Softmax, Tanh},
            BatchNormalization, Conv2D, Dense, Dropout, Flatten, GlobalAveragePooling2D,
            Initializer, Layer, Lstm, MaxPooling2D, Model, Named, Reshape, TimeDistributed,
        },
        train::{Adam, Data, Fit, Loss, Metric, Sgd},
    };
}
