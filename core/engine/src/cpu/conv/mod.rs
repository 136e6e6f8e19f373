//! Kernels that slide a window over images of shape `[batch, height, width, channels]`.
//!
//! A convolution uses [`winograd`] or [`scatter`] where that is faster, and otherwise [`direct`] and
//! [`kernel_gradient`].

mod bands;
pub(super) mod depthwise;
pub(super) mod direct;
pub(super) mod kernel_gradient;
pub(super) mod pool;
pub(super) mod scatter;
#[cfg(test)]
mod tests;
pub(super) mod winograd;
