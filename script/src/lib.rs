//! Runs Rhai scripts that read like Keras on an [`nnscript_core`] engine.
//!
//! The library never prints or exits: output, progress and cancellation go through a [`Host`]. When
//! a run ends, however it ends, all that it made and did not hand back has been freed. Scripts
//! touch no file unless the host grants [`Files`], and download nothing unless it grants a [`Hub`].
//!
//! ```
//! use nnscript::{Host, Runner, ThreadPool};
//! use nnscript_core::Engine;
//!
//! struct Console;
//!
//! impl Host for Console {
//!     fn print(&self, text: &str) {
//!         println!("{text}");
//!     }
//! }
//!
//! let engine = Engine::cpu_with_threads(ThreadPool::all_cores());
//! Runner::new(&engine, Console).run("demo", "let x = ones([2, 2]); print(x.matmul(x));")?;
//! assert_eq!(engine.memory().bytes, 0);
//! # Ok::<(), nnscript::Error>(())
//! ```

#![deny(clippy::exit, clippy::print_stderr, clippy::print_stdout)]

mod bindings;
mod chart;
mod cluster;
pub mod command;
mod error;
mod fault;
mod heap;
mod host;
mod hub;
mod leak;
mod pool;
#[cfg(feature = "cli")]
mod profile;
mod rhai_workarounds;
mod runner;
mod search;

#[cfg(doctest)]
#[doc = include_str!("../../docs/embedding.md")]
struct Guide;

pub use error::{Cause, Error};
pub use heap::HeapMeter;
pub use host::{Host, ProcessMemory, Progress, Status};
#[cfg(feature = "download")]
pub use hub::HuggingFaceHub;
pub use hub::{Hub, HubFile};
pub use nnscript_io::{load_model, save_model};
pub use pool::ThreadPool;
pub use rhai;
pub use runner::{Files, Runner, Session};
