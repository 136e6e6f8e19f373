//! The command on CUDA.
