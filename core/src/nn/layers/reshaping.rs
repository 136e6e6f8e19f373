//! Layers that change the shape of each sample.

use alloc::vec::Vec;

use super::kit::*;
use crate::Shape;

class! {
    /// Makes each sample a vector.
    pub Flatten: Layer () {}
    positional: 0, unimplemented: [data_format]
}

impl Definition for Flatten {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        Ok(Box::new(|x, _| {
            let [_, samples, features] = x.shape().around(x.shape().axis(0)?..1);
            x.reshape_to(Shape::new([samples, features])?)
        }))
    }
}

class! {
    /// Gives each sample another shape.
    pub Reshape: Layer (
        /// That shape, without the batch axis. One size may be -1.
        target_shape: Vec<isize>,
    ) {}
    positional: 1, unimplemented: []
}

impl Definition for Reshape {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let sizes: Vec<_> = [None].into_iter().chain(self.target_shape.iter().copied().map(Some)).collect();
        Ok(Box::new(move |x, _| x.reshape_keeping(&sizes)))
    }
}
