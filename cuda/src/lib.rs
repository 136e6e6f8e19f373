//! Runs nnscript's tensors, and so its models, on an NVIDIA GPU, with hand-written kernels.
//!
//! It needs only the driver, which it looks for when [`open`] is called. Everything else is the
//! same as on the CPU.
//!
//! ```
//! use nnscript_core::Engine;
//!
//! let engine = nnscript_cuda::open(0).map_or_else(|_| Engine::cpu(), |gpu| gpu.engine);
//! let x = engine.tensor([2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
//! assert_eq!(x.matmul(&x)?.to_vec::<f32>()?, [7.0, 10.0, 15.0, 22.0]);
//! # Ok::<(), nnscript_core::Error>(())
//! ```
//!
//! `docs/cuda.md` says what has been run on a card.
//!
//! # Building without a CUDA toolkit
//!
//! The build script of cust, through which this crate calls the driver, demands a toolkit. Cargo
//! applies a `[patch]` only in the workspace that has it, so a workspace that depends on this crate
//! must repeat nnscript's, with a copy of the two files in the repository's
//! `cuda/find_cuda_helper`:
//!
//! ```toml
//! [patch.crates-io]
//! find_cuda_helper = { path = "find_cuda_helper" }
//! ```

#[macro_use]
mod launch;

mod backend;
mod driver;
mod gpu;
mod graph;
mod kernels;
mod modules;
mod pool;
mod prepared;
mod ptx;
mod schedule;

use nnscript_engine::{DType, Engine, Error, ErrorKind, Result};

/// A GPU that is ready for use.
#[derive(Debug)]
#[non_exhaustive]
pub struct Device {
    /// Computes on it.
    pub engine: Engine,
    /// What its driver calls it.
    pub name: String,
}

/// The GPU with this number, counted from 0.
///
/// It fails, and says why, if there is no driver, no such GPU, or one that cannot run a kernel.
pub fn open(index: usize) -> Result<Device> {
    open_as_if(index, None)
}

/// [`open`], with kernels chosen as for a card with this many multiprocessors. It is for this crate's tests, and
/// outside the compatibility promise.
#[doc(hidden)]
pub fn open_as_if(index: usize, multiprocessors: Option<usize>) -> Result<Device> {
    let open = || {
        let (mut gpu, name) = gpu::Gpu::open(index)?;
        gpu.card.multiprocessors = multiprocessors.unwrap_or(gpu.card.multiprocessors).max(1);
        let engine = nnscript_engine::host::engine(backend::Cuda::new(gpu));
        // One hand-written kernel, and one that is generated.
        if engine.full([], 3.0, DType::I32)?.add(4)?.mul(0.5)?.item()? != 3.5 {
            return Err(Error::new(
                ErrorKind::Device,
                "a test kernel gave the wrong result",
            ));
        }
        engine.reset_peak();
        Ok(Device { engine, name })
    };
    open().map_err(|error| error.within(format_args!("cannot use cuda:{index}")))
}
