//! Replaces the crate that cust's build scripts use to find a CUDA toolkit and link its `libcuda`.

/// Links nothing: `nnscript-cuda` defines the driver's functions and finds the driver when it runs.
pub fn include_cuda() {}
