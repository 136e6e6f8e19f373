//! The building blocks of neural networks that have kernels of their own.

use crate::{
    dtype::DType,
    error::Result,
    op::{
        Conv, ConvInputGradient, CrossEntropy, Depthwise, DepthwisePart, MaxPool, Padding, Softmax,
        Window,
    },
    shape::Sizes,
    tensor::{Tensor, TensorExt},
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

    /// The cross-entropy of each row of these logits against a class id. In a [`Plan`](crate::Plan), a
    /// large output layer's logits are computed for it a few rows at a time.
    pub fn sparse_softmax_cross_entropy(&self, labels: &Self) -> Result<Self> {
        if let Some(losses) = crate::gradient::output_layer::chunked_cross_entropy(self, labels)? {
            return Ok(losses);
        }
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

    /// The transposed convolution, which makes the images whose [`conv2d`](Self::conv2d) has this
    /// tensor's shape. The kernel is `[window height, window width, filters, channels]`.
    pub fn conv2d_transpose(&self, kernel: &Self, window: Window) -> Result<Self> {
        ensure!(
            self.rank() == 4 && kernel.rank() == 4,
            Shape,
            "a transposed convolution needs four axes in the images and the kernel, not {} and {}",
            self.shape(),
            kernel.shape()
        );
        window.check()?;
        let grown = |axis: usize| {
            let stride = window.strides[axis];
            let edge = if window.padding == Padding::Valid {
                window.span(axis).saturating_sub(stride)
            } else {
                0
            };
            self.sizes().get(1 + axis) * stride + edge
        };
        let images = Sizes::new([
            self.sizes().get(0),
            grown(0),
            grown(1),
            kernel.sizes().get(2),
        ])?;
        self.apply_as_f32(ConvInputGradient { window, images }, &[kernel])
    }

    /// Convolves each channel with its own kernel, of shape `[window height, window width,
    /// channels]`.
    pub fn depthwise_conv2d(&self, kernel: &Self, window: Window) -> Result<Self> {
        let images = self.sizes().clone();
        self.apply_as_f32(
            Depthwise {
                window,
                images,
                makes: DepthwisePart::Result,
            },
            &[kernel],
        )
    }
}
