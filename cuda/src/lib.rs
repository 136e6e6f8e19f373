//! Runs [`nnscript_core`]'s tensors and models on an NVIDIA GPU.

use nnscript_core::{Engine, Error, ErrorKind, Result};

/// An engine on the GPU with this number, and the name of that GPU.
pub fn open(index: usize) -> Result<(Engine, String)> {
    Err(Error::new(ErrorKind::Device, format!("cannot use cuda:{index}: this build has no kernels")))
}
