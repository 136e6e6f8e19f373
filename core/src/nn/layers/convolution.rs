//! Convolution over images.

use super::kit::*;
use crate::{Padding, Window};

class! {
    /// Slides learned filters over images of shape `[batch, height, width, channels]`.
    pub Conv2D: Layer (
        /// The number of output channels.
        filters: usize => POSITIVE,
        /// The window's height and width, or one number for both.
        kernel_size: [usize; 2] => POSITIVE,
    ) {
        /// How far the window moves.
        strides: [usize; 2] = [1, 1] => POSITIVE,
        /// `"valid"` stays inside the image, and `"same"` pads it with zeros.
        padding: Padding = Padding::Valid,
        /// The distance between the pixels that the window reads.
        dilation_rate: [usize; 2] = [1, 1] => POSITIVE,
        /// The function applied last.
        activation: Activation = Activation::Linear,
        /// Whether there is a bias.
        use_bias: bool = true,
        /// The kernel's first values.
        kernel_initializer: Initializer = GlorotUniform::new().into(),
        /// The bias's first values.
        bias_initializer: Initializer = Zeros::new().into(),
    }
    positional: 4,
    unimplemented: [data_format, groups, kernel_regularizer, bias_regularizer, activity_regularizer, kernel_constraint, bias_constraint]
}

impl Definition for Conv2D {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        layer.expect_axes(IMAGE_AXES)?;
        let ([height, width], channels, activation) = (self.kernel_size, layer.size_of(-1)?, self.activation);
        let window = Window::new(self.kernel_size)
            .strides(self.strides)
            .dilation(self.dilation_rate)
            .padding(self.padding);
        let kernel =
            layer.weight("kernel", &[height, width, channels, self.filters], &self.kernel_initializer)?;
        let bias = self
            .use_bias
            .then(|| layer.weight("bias", &[self.filters], &self.bias_initializer))
            .transpose()?;
        Ok(Box::new(move |x, _| activation.apply(&add_bias(x.conv2d(&kernel.value()?, window)?, &bias)?)))
    }
}
