//! The building blocks of neural networks that have kernels of their own.

use crate::{
    DType, Result, Tensor, Window,
    op::{Conv, CrossEntropy, Lstm, MaxPool, Softmax},
};

impl Tensor {
    /// Positive values that sum to one along `axis`.
    pub fn softmax(&self, axis: isize) -> Result<Self> {
        self.along(axis, |x| x.apply_as_f32(Softmax { log: false }, &[]))
    }

    /// The logarithm of [`softmax`](Self::softmax), accurate where that rounds to zero.
    pub fn log_softmax(&self, axis: isize) -> Result<Self> {
        self.along(axis, |x| x.apply_as_f32(Softmax { log: true }, &[]))
    }

    /// The cross-entropy of each row of these logits against a row of target probabilities.
    pub fn softmax_cross_entropy(&self, targets: &Self) -> Result<Self> {
        self.apply_as_f32(CrossEntropy { sparse: false }, &[targets])
    }

    /// The cross-entropy of each row of these logits against a class id.
    pub fn sparse_softmax_cross_entropy(&self, labels: &Self) -> Result<Self> {
        self.astype(DType::F32)?
            .apply_with(CrossEntropy { sparse: true }, &[labels])?
            .astype(self.dtype().or_float())
    }

    /// Convolves images `[batch, height, width, channels]` with a kernel
    /// `[window height, window width, channels, filters]`, which as in Keras is not flipped.
    pub fn conv2d(&self, kernel: &Self, window: Window) -> Result<Self> {
        self.apply_as_f32(Conv(window), &[kernel])
    }

    /// The largest value in each window of images `[batch, height, width, channels]`.
    pub fn max_pool2d(&self, window: Window) -> Result<Self> {
        self.apply_as_f32(MaxPool(window), &[])
    }

    /// The hidden states `[batch, steps, units]` of an LSTM that starts from zero, given its
    /// projected inputs `[batch, steps, 4 * units]` and a recurrent kernel `[units, 4 * units]`.
    pub fn lstm(&self, recurrent_kernel: &Self) -> Result<Self> {
        self.apply_as_f32(Lstm, &[recurrent_kernel])
    }
}
