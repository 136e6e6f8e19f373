//! A small reference-counted tensor engine: tensors, operations, gradients, plans and a CPU back
//! end.
//!
//! A [`Tensor`] is freed when its last handle drops, nothing global holds one, and a function of
//! tensors runs as a [`Plan`] whose memory is known beforehand. The crate has no I/O, clock, thread
//! or global state: a host passes those in.
//!
//! ```
//! use nnscript_engine::{Engine, Variable};
//!
//! let engine = Engine::cpu();
//! let w = [Variable::new(&engine.scalar(3.0)?)?];
//! let (loss, gradients) = engine.value_and_grad(&w, || w[0].value()?.square())?;
//! assert_eq!((loss.item()?, gradients[0].item()?), (9.0, 6.0));
//! # Ok::<(), nnscript_engine::Error>(())
//! ```
//!
//! # What is promised
//!
//! The types at the top of this crate, and its [`prelude`], keep working in later releases. Its
//! other modules and its macros are for writing a back end, an operation or a library of layers.
//! They are outside that promise and may change in any release, so a crate that uses them depends
//! on one exact version.

#![no_std]

extern crate alloc;
#[cfg(any(feature = "std", test))]
extern crate std;

// Each module uses only those above it, except that `op` writes its gradient rules with tensors.
#[macro_use]
mod error;

pub mod collect;

mod dtype;

mod shape;

pub mod op;

pub mod backend;

mod cpu;

mod device;

mod tensor;

pub mod parallel;

mod gradient;

pub mod program;

mod plan;

pub mod budget;
pub mod control;

pub mod ext;

pub mod host;

#[cfg(any(feature = "testing", test))]
pub mod testing;

pub use cpu::Threads;
pub use device::{LiveTensor, Memory, Origin, Ranks};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use gradient::GradientSource;
pub use half::{bf16, f16};
pub use op::{Distribution, Padding, Reduction, Window};
pub use plan::{Outputs, Plan, Workspace};
pub use shape::{IntoSizes, OPEN, Shape, Size, Sizes, Spec};
pub use tensor::{Engine, HostNumber, Operand, RandomStream, Tensor, Variable};

/// What most programs that compute with tensors need.
pub mod prelude {
    pub use crate::{DType, Distribution, Engine, Error, OPEN, Padding, Tensor, Variable};
}
