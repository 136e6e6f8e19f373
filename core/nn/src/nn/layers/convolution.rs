//! Convolution over sequences, images and volumes, and its transpose.

use super::kit::*;
use crate::ops::{conv3d, conv3d_transpose};

macro_rules! convolution {
    ($doc:literal $type:ident $axes:literal) => {
        sliding_class!($doc $type $axes (
            /// The number of output channels.
            filters: usize => POSITIVE,
        ) {
            /// Splits the channels and the filters into this many groups that do not mix.
            groups: usize = 1 => POSITIVE,
            /// The kernel's first values.
            kernel_initializer: Initializer = GlorotUniform::new().into(),
            /// A penalty on the kernel.
            kernel_regularizer: Option<Regularizer> = None,
            /// A constraint on the kernel.
            kernel_constraint: Option<Constraint> = None,
        } 4, [lora_rank]);

        impl Definition for $type {
            fn build(&self, layer: &mut Builder) -> Result<Forward> {
                let (window, channels) = self.slide(layer)?;
                let Self { filters, groups, .. } = *self;
                ensure!(
                    channels.is_multiple_of(groups) && filters.is_multiple_of(groups),
                    Argument,
                    "{groups} groups must divide both the {channels} channels and the {filters} \
                     filters"
                );
                let shape = self.kernel_shape([channels / groups, filters]);
                let kernel = layer.weight(
                    "kernel",
                    &shape,
                    &self.kernel_initializer,
                    &self.kernel_regularizer,
                    &self.kernel_constraint,
                )?;
                let kernel = layer.adaptable(kernel, shape.len() - 1)?;
                let finish = self.finish(layer, filters)?;
                let depth = self.depth();
                unmasked(move |x, _| {
                    let kernel = image_kernel(kernel.value()?)?;
                    finish(match depth {
                        Some(depth) => by_group(x, &kernel, groups, &|x, kernel| {
                            conv3d(x, kernel, depth, window)
                        }),
                        None => as_images(x, |x| grouped(x, &kernel, window, groups)),
                    }?)
                })
            }
        }

        impl Stock for $type {}
    };
}

convolution!(
    " Slides learned filters along sequences of shape `[batch, steps, channels]`."
    Conv1D 1
);
convolution!(
    " Slides learned filters over images of shape `[batch, height, width, channels]`."
    Conv2D 2
);

convolution!(
    " Slides learned filters through volumes of shape `[batch, depth, height, width, channels]`."
    Conv3D 3
);

fn grouped(x: &Tensor, kernel: &Tensor, window: Window, groups: usize) -> Result<Tensor> {
    if groups > 1 && groups == x.shape()[3] {
        return super::depthwise::convolve(x, kernel, window);
    }
    by_group(x, kernel, groups, &|x, kernel| x.conv2d(kernel, window))
}

/// Convolves each group of channels with its own filters.
fn by_group(
    x: &Tensor,
    kernel: &Tensor,
    groups: usize,
    convolve: &dyn Fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    if groups == 1 {
        return convolve(x, kernel);
    }
    let part = |whole: &Tensor, group: usize| {
        let size = whole.shape()[whole.rank() - 1] / groups;
        whole.slice(-1, (group * size) as isize..((group + 1) * size) as isize)
    };
    let parts = (0..groups).map(|group| convolve(&part(x, group)?, &part(kernel, group)?));
    Tensor::concatenate(&parts.try_vec()?, -1)
}

macro_rules! transposed {
    ($doc:literal $type:ident $axes:literal) => {
        sliding_class!($doc $type $axes (
            /// The number of output channels.
            filters: usize => POSITIVE,
        ) {
            /// The kernel's first values.
            kernel_initializer: Initializer = GlorotUniform::new().into(),
            /// A penalty on the kernel.
            kernel_regularizer: Option<Regularizer> = None,
            /// A constraint on the kernel.
            kernel_constraint: Option<Constraint> = None,
        } 4, [output_padding]);

        impl Definition for $type {
            fn build(&self, layer: &mut Builder) -> Result<Forward> {
                ensure!(
                    self.padding != Padding::Causal,
                    Argument,
                    "a transposed convolution cannot be causal"
                );
                let (window, channels) = self.slide(layer)?;
                let shape = self.kernel_shape([self.filters, channels]);
                let kernel = layer.weight(
                    "kernel",
                    &shape,
                    &self.kernel_initializer,
                    &self.kernel_regularizer,
                    &self.kernel_constraint,
                )?;
                let kernel = layer.adaptable(kernel, shape.len() - 1)?;
                let finish = self.finish(layer, self.filters)?;
                let depth = self.depth();
                unmasked(move |x, _| {
                    let kernel = image_kernel(kernel.value()?)?;
                    finish(match depth {
                        Some(depth) => conv3d_transpose(x, &kernel, depth, window),
                        None => as_images(x, |x| x.conv2d_transpose(&kernel, window)),
                    }?)
                })
            }
        }

        impl Stock for $type {}
    };
}

transposed!(" The reverse of `Conv1D`: its strides make sequences longer." Conv1DTranspose 1);
transposed!(" The reverse of `Conv2D`: its strides make images larger." Conv2DTranspose 2);
transposed!(" The reverse of `Conv3D`: its strides make volumes larger." Conv3DTranspose 3);
