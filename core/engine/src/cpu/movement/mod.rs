//! Kernels that rearrange or select elements.

pub(super) mod index;
pub(super) mod odometer;
pub(super) mod strided;
pub(super) mod transpose;
