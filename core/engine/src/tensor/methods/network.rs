//! The building blocks of neural networks that have kernels of their own.

use crate::{
    DType, Padding, Result, Spec, Tensor, Window,
    op::{Conv, ConvInputGradient, CrossEntropy, Depthwise, MaxPool, Softmax},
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
}

// These depend on real sizes, so only layers may use them.
#[cfg_attr(not(feature = "nn"), allow(dead_code))]
impl Tensor {
    /// The transposed convolution, which makes the images whose [`conv2d`](Self::conv2d) has this
    /// tensor's shape. The kernel is `[window height, window width, filters, channels]`.
    pub(crate) fn conv2d_transpose(&self, kernel: &Self, window: Window) -> Result<Self> {
        let (&[batch, height, width, _], &[_, _, filters, _]) = (&*self.shape(), &*kernel.shape()) else {
            bail!(
                Shape,
                "a transposed convolution needs four axes in the images and the kernel, not {} and {}",
                self.shape(),
                kernel.shape()
            );
        };
        let grown = |axis: usize, len: usize| {
            let span =
                window.size[axis].saturating_sub(1).saturating_mul(window.dilation[axis]).saturating_add(1);
            let edge =
                if window.padding == Padding::Valid { span.saturating_sub(window.strides[axis]) } else { 0 };
            len.saturating_mul(window.strides[axis]).saturating_add(edge)
        };
        let images = Spec::new([batch, grown(0, height), grown(1, width), filters], DType::F32)?.shape;
        self.apply_as_f32(ConvInputGradient { window, images }, &[kernel])
    }

    /// Convolves each channel with its own kernel, of shape `[window height, window width, channels]`.
    pub(crate) fn depthwise_conv2d(&self, kernel: &Self, window: Window) -> Result<Self> {
        let images = Spec::new(self.shape(), DType::F32)?.shape;
        self.apply_as_f32(Depthwise { window, images, makes: 2 }, &[kernel])
    }
}
