//! Convolution of each channel on its own, alone or followed by a mixing of the channels.

use super::kit::*;

/// The last two axes of `kernel` together count the outputs, which come channel by channel.
pub(super) fn convolve(x: &Tensor, kernel: &Tensor, window: Window) -> Result<Tensor> {
    let sizes = x.sizes();
    let outputs = kernel.shape()[2] * kernel.shape()[3];
    let repeated = match outputs / x.shape()[3] {
        1 => x.clone(),
        times => x
            .expand_dims(4)?
            .broadcast_to(sizes.splice(4..4, [times])?)?
            .reshape_to(sizes.with(3, outputs)?)?,
    };
    repeated.depthwise_conv2d(
        &kernel.reshape_to(kernel.shape().splice(2..4, &[outputs])?)?,
        window,
    )
}

macro_rules! depthwise {
    ($doc:literal $type:ident $axes:literal) => {
        sliding_class!($doc $type $axes () {
            /// The filters for each channel.
            depth_multiplier: usize = 1 => POSITIVE,
            /// The kernel's first values.
            depthwise_initializer: Initializer = GlorotUniform::new().into(),
            /// A penalty on the kernel.
            depthwise_regularizer: Option<Regularizer> = None,
            /// A constraint on the kernel.
            depthwise_constraint: Option<Constraint> = None,
        } 3, []);

        impl Definition for $type {
            fn build(&self, layer: &mut Builder) -> Result<Forward> {
                let (window, channels) = self.slide(layer)?;
                let shape = self.kernel_shape([channels, self.depth_multiplier]);
                let kernel = layer.weight(
                    "kernel",
                    &shape,
                    &self.depthwise_initializer,
                    &self.depthwise_regularizer,
                    &self.depthwise_constraint,
                )?;
                let finish = self.finish(layer, channels * self.depth_multiplier)?;
                unmasked(move |x, _| {
                    finish(as_images(x, |x| {
                        convolve(x, &image_kernel(kernel.value()?)?, window)
                    })?)
                })
            }
        }

        impl Stock for $type {}
    };
}

depthwise!(" Slides a filter of its own along each channel of a sequence." DepthwiseConv1D 1);
depthwise!(" Slides a filter of its own over each channel of an image." DepthwiseConv2D 2);

macro_rules! separable {
    ($doc:literal $type:ident $axes:literal) => {
        sliding_class!($doc $type $axes (
            /// The number of output channels.
            filters: usize => POSITIVE,
        ) {
            /// The depthwise filters for each channel.
            depth_multiplier: usize = 1 => POSITIVE,
            /// The depthwise kernel's first values.
            depthwise_initializer: Initializer = GlorotUniform::new().into(),
            /// The mixing kernel's first values.
            pointwise_initializer: Initializer = GlorotUniform::new().into(),
            /// A penalty on the depthwise kernel.
            depthwise_regularizer: Option<Regularizer> = None,
            /// A constraint on the depthwise kernel.
            depthwise_constraint: Option<Constraint> = None,
            /// A penalty on the mixing kernel.
            pointwise_regularizer: Option<Regularizer> = None,
            /// A constraint on the mixing kernel.
            pointwise_constraint: Option<Constraint> = None,
        } 4, []);

        impl Definition for $type {
            fn build(&self, layer: &mut Builder) -> Result<Forward> {
                let (window, channels) = self.slide(layer)?;
                let shape = self.kernel_shape([channels, self.depth_multiplier]);
                let kernel = layer.weight(
                    "depthwise_kernel",
                    &shape,
                    &self.depthwise_initializer,
                    &self.depthwise_regularizer,
                    &self.depthwise_constraint,
                )?;
                let shape = [
                    &[1; $axes][..],
                    &[channels * self.depth_multiplier, self.filters],
                ]
                .concat();
                let mixing = layer.weight(
                    "pointwise_kernel",
                    &shape,
                    &self.pointwise_initializer,
                    &self.pointwise_regularizer,
                    &self.pointwise_constraint,
                )?;
                let finish = self.finish(layer, self.filters)?;
                unmasked(move |x, _| {
                    let filtered = as_images(x, |x| convolve(x, &image_kernel(kernel.value()?)?, window))?;
                    finish(filtered.matmul(&mixing.value()?.as_matrix()?)?)
                })
            }
        }

        impl Stock for $type {}
    };
}

separable!(" A `DepthwiseConv1D` followed by a mixing of the channels." SeparableConv1D 1);
separable!(" A `DepthwiseConv2D` followed by a mixing of the channels." SeparableConv2D 2);
