//! Layers that shrink sequences, images and volumes.

use super::kit::*;
use crate::ops::{average_pool2d, on_planes};

macro_rules! pooling {
    ($doc:literal $type:ident $axes:literal $pool:path) => {
        class! {
            #[doc = $doc]
            pub $type: Layer () {
                /// The window's size: one number, or one for each axis.
                pool_size: [usize; $axes] = [2; $axes] => POSITIVE,
                /// How far the window moves. By default, by its size.
                strides: Option<[usize; $axes]> = None => POSITIVE,
                /// `"valid"` stays inside, and `"same"` lets the window overhang.
                padding: Padding = Padding::Valid,
            }
            positional: 3, unimplemented: [data_format]
        }

        impl Definition for $type {
            fn build(&self, layer: &mut Builder) -> Result<Forward> {
                layer.expect_spatial($axes)?;
                let size = self.pool_size;
                let strides = self.strides.unwrap_or(size);
                let plane = window(size, strides, [1; $axes], self.padding)?;
                let depth = plane_to_plane(size[0], strides[0], self.padding);
                unmasked(move |x, _| match $axes {
                    3 => pool_volumes(x, plane, depth, $pool),
                    _ => as_images(x, |x| $pool(x, plane)),
                })
            }
        }

        impl Stock for $type {}
    };
}

pooling!(
    " Keeps the largest value of each window along a sequence."
    MaxPooling1D 1 Tensor::max_pool2d
);
pooling!(
    " Keeps the largest value of each window of an image."
    MaxPooling2D 2 Tensor::max_pool2d
);
pooling!(
    " Averages each window along a sequence."
    AveragePooling1D 1 average_pool2d
);
pooling!(
    " Averages each window of an image."
    AveragePooling2D 2 average_pool2d
);

pooling!(
    " Keeps the largest value of each window of a volume."
    MaxPooling3D 3 Tensor::max_pool2d
);
pooling!(
    " Averages each window of a volume."
    AveragePooling3D 3 average_pool2d
);

/// A window along the depth of a volume, where each plane counts as one line of an image.
fn plane_to_plane(size: usize, stride: usize, padding: Padding) -> Window {
    Window::new([size, 1]).strides([stride, 1]).padding(padding)
}

/// Pools each plane, and then across the planes.
fn pool_volumes(
    x: &Tensor,
    plane: Window,
    depth: Window,
    pool: fn(&Tensor, Window) -> Result<Tensor>,
) -> Result<Tensor> {
    let planes = on_planes(x, |images| pool(images, plane))?;
    let sizes = planes.sizes();
    let pooled = pool(
        &planes.reshape_to(sizes.splice(2..4, [sizes.product(2..4)])?)?,
        depth,
    )?;
    pooled.reshape_to(sizes.with(1, pooled.sizes().get(1))?)
}

macro_rules! global_pooling {
    ($doc:literal $type:ident $axes:literal $reduction:ident) => {
        class! {
            #[doc = $doc]
            pub $type: Layer () {
                /// Whether the pooled axes stay, with size one.
                keepdims: bool = false,
            }
            positional: 0, unimplemented: [data_format]
        }

        impl Definition for $type {
            fn build(&self, layer: &mut Builder) -> Result<Forward> {
                layer.expect_spatial($axes)?;
                let keepdims = self.keepdims;
                unmasked(move |x, _| globally(x, Reduction::$reduction, keepdims))
            }
        }

        impl Stock for $type {
            fn consumes_mask(&self) -> bool {
                $axes == 1 && Reduction::$reduction == Reduction::Mean
            }
        }
    };
}

global_pooling!(
    " Keeps each channel's largest value in the whole sequence."
    GlobalMaxPooling1D 1 Max
);
global_pooling!(
    " Keeps each channel's largest value in the whole image."
    GlobalMaxPooling2D 2 Max
);
global_pooling!(
    " Averages each channel over the steps that are not masked."
    GlobalAveragePooling1D 1 Mean
);
global_pooling!(
    " Averages each channel over the whole image."
    GlobalAveragePooling2D 2 Mean
);

global_pooling!(
    " Keeps each channel's largest value in the whole volume."
    GlobalMaxPooling3D 3 Max
);
global_pooling!(
    " Averages each channel over the whole volume."
    GlobalAveragePooling3D 3 Mean
);

fn globally(x: &Tensor, reduction: Reduction, keepdims: bool) -> Result<Tensor> {
    let over_space =
        |x: &Tensor, reduction| x.reduce(reduction, &[1, 2, 3][..x.rank() - 2], keepdims);
    let Some(mask) = x
        .mask()
        .filter(|_| reduction == Reduction::Mean && x.rank() == 3)
    else {
        return over_space(x, reduction);
    };
    let mask = mask.lined_up_with(x)?;
    // A sequence that is all padding gives zeros.
    let steps = over_space(&mask, Reduction::Sum)?.maximum(1)?;
    x.in_full_precision(|x| over_space(&mask.select(x, 0)?, Reduction::Sum)? / steps)
}
