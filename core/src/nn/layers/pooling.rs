//! Layers that shrink images.

use super::kit::*;
use crate::{Padding, Reduction, Window};

class! {
    /// Keeps the largest value of each window, channel by channel.
    pub MaxPooling2D: Layer () {
        /// The window's height and width, or one number for both.
        pool_size: [usize; 2] = [2, 2] => POSITIVE,
        /// How far the window moves. By default, by its size.
        strides: Option<[usize; 2]> = None => POSITIVE,
        /// `"valid"` stays inside the image, and `"same"` lets the window overhang.
        padding: Padding = Padding::Valid,
    }
    positional: 3, unimplemented: [data_format]
}

impl Definition for MaxPooling2D {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        layer.expect_axes(IMAGE_AXES)?;
        let window =
            Window::new(self.pool_size).strides(self.strides.unwrap_or(self.pool_size)).padding(self.padding);
        Ok(Box::new(move |x, _| x.max_pool2d(window)))
    }
}

class! {
    /// Averages each channel over the whole image.
    pub GlobalAveragePooling2D: Layer () {
        /// Whether the height and the width stay, with size one.
        keepdims: bool = false,
    }
    positional: 0, unimplemented: [data_format]
}

impl Definition for GlobalAveragePooling2D {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        layer.expect_axes(IMAGE_AXES)?;
        let keepdims = self.keepdims;
        Ok(Box::new(move |x, _| x.reduce(Reduction::Mean, [1, 2], keepdims)))
    }
}
