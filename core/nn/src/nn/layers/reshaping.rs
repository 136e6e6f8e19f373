//! Layers that change the shape of each sample.

use super::kit::*;
use crate::ops::{Interpolation, repeat, resize};

class! {
    /// Stands for an input in a functional model's list of layers.
    pub(crate) InputLayer: Layer () {}
    positional: 0, unimplemented: []
}

impl Definition for InputLayer {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        stepwise(|x, _| Ok(x.clone()))
    }
}

impl Stock for InputLayer {}

class! {
    /// Gives its inputs as they are, as a placeholder or to name a tensor.
    pub Identity: Layer () {}
    positional: 0, unimplemented: []
}

impl Definition for Identity {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        Ok(Box::new(|call| Ok(call.inputs.to_vec())))
    }
}

impl Stock for Identity {
    fn takes(&self) -> Takes {
        Takes::Inputs(1..=usize::MAX)
    }
}

class! {
    /// Makes each sample a vector.
    pub Flatten: Layer () {}
    positional: 0, unimplemented: [data_format]
}

impl Definition for Flatten {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        unmasked(|x, _| {
            let batch = x.size_of(0)?;
            x.reshape_to(Sizes::new([batch, x.sizes().product(1..x.rank())])?)
        })
    }
}

impl Stock for Flatten {}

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
        let sizes: Vec<_> = [None]
            .into_iter()
            .chain(self.target_shape.iter().copied().map(Some))
            .collect();
        unmasked(move |x, _| x.reshape_keeping(&sizes))
    }
}

impl Stock for Reshape {}

class! {
    /// Reorders the axes of each sample.
    pub Permute: Layer (
        /// The new order, where a sample's axes count from 1.
        dims: Vec<isize> => POSITIVE,
    ) {}
    positional: 1, unimplemented: []
}

impl Definition for Permute {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let order = [&[0], &self.dims[..]].concat();
        unmasked(move |x, _| x.permute(&order))
    }
}

impl Stock for Permute {}

class! {
    /// Makes a sequence of a vector by repeating it.
    pub RepeatVector: Layer (
        /// The number of steps.
        n: usize => POSITIVE,
    ) {}
    positional: 1, unimplemented: []
}

impl Definition for RepeatVector {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        layer.expect_axes(&["batch", "features"])?;
        let steps = self.n;
        unmasked(move |x, _| x.expand_dims(1)?.tile([1, steps, 1]))
    }
}

impl Stock for RepeatVector {}

/// A class whose one option is how much to add or take at each edge.
macro_rules! edges {
    (
        $doc:literal $type:ident $option:ident: $edges:ty = $default:expr,
        $axes:literal, $change:path
    ) => {
        class! {
            #[doc = $doc]
            pub $type: Layer () {
                /// One number for every edge, or `[before, after]`, which images have for each
                /// axis.
                $option: $edges = $default,
            }
            positional: 1, unimplemented: [data_format]
        }

        impl Definition for $type {
            fn build(&self, layer: &mut Builder) -> Result<Forward> {
                layer.expect_spatial($axes)?;
                let edges = self.$option.sides().to_vec();
                unmasked(move |x, _| $change(x, edges.as_chunks().0))
            }
        }

        impl Stock for $type {}
    };
}

trait Edges {
    fn sides(&self) -> &[usize];
}

impl Edges for [usize; 2] {
    fn sides(&self) -> &[usize] {
        self
    }
}

impl<const AXES: usize> Edges for [[usize; 2]; AXES] {
    fn sides(&self) -> &[usize] {
        self.as_flattened()
    }
}

edges!(
    " Adds steps of zeros at the ends of a sequence."
    ZeroPadding1D padding: [usize; 2] = [1; 2], 1, pad
);
edges!(
    " Adds a border of zeros to an image."
    ZeroPadding2D padding: [[usize; 2]; 2] = [[1; 2]; 2], 2, pad
);
edges!(
    " Cuts steps from the ends of a sequence."
    Cropping1D cropping: [usize; 2] = [1; 2], 1, crop
);
edges!(
    " Cuts a border from an image."
    Cropping2D cropping: [[usize; 2]; 2] = [[0; 2]; 2], 2, crop
);

edges!(
    " Adds a border of zeros to a volume."
    ZeroPadding3D padding: [[usize; 2]; 3] = [[1; 2]; 3], 3, pad
);
edges!(
    " Cuts a border from a volume."
    Cropping3D cropping: [[usize; 2]; 3] = [[1; 2]; 3], 3, crop
);

fn pad(x: &Tensor, edges: &[[usize; 2]]) -> Result<Tensor> {
    x.pad([&[[0, 0]], edges, &[[0, 0]]].concat(), 0.0)
}

fn crop(x: &Tensor, edges: &[[usize; 2]]) -> Result<Tensor> {
    let mut cropped = x.clone();
    for (&[before, after], axis) in edges.iter().zip(1..) {
        ensure!(
            before.saturating_add(after) < x.shape()[axis],
            Shape,
            "cropping {edges:?} leaves nothing of the shape {}",
            x.shape()
        );
        let stop = (after > 0).then(|| Size::from(after) * -1);
        cropped = cropped.slice_sized(axis as isize, before.into(), stop)?;
    }
    Ok(cropped)
}

class! {
    /// Repeats each step of a sequence.
    pub UpSampling1D: Layer () {
        /// How many times.
        size: usize = 2 => POSITIVE,
    }
    positional: 1, unimplemented: []
}

impl Definition for UpSampling1D {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        layer.expect_spatial(1)?;
        let size = self.size;
        unmasked(move |x, _| repeat(x, size, 1))
    }
}

impl Stock for UpSampling1D {}

class! {
    /// Makes images a whole number of times larger.
    pub UpSampling2D: Layer () {
        /// How many times: one number, or one for each axis.
        size: [usize; 2] = [2, 2] => POSITIVE,
        /// `"nearest"` or `"bilinear"`.
        interpolation: Interpolation = Interpolation::Nearest,
    }
    positional: 1, unimplemented: [data_format]
}

impl Definition for UpSampling2D {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        layer.expect_spatial(2)?;
        let Self {
            size,
            interpolation,
        } = *self;
        unmasked(move |x, _| match interpolation {
            Interpolation::Nearest => repeat(&repeat(x, size[1], 2)?, size[0], 1),
            Interpolation::Bilinear => resize(
                x,
                [0, 1].map(|axis| x.sizes().get(1 + axis) * size[axis]),
                interpolation,
            ),
        })
    }
}

impl Stock for UpSampling2D {}

class! {
    /// Makes volumes a whole number of times larger.
    pub UpSampling3D: Layer () {
        /// How many times: one number, or one for each axis.
        size: [usize; 3] = [2; 3] => POSITIVE,
    }
    positional: 1, unimplemented: [data_format]
}

impl Definition for UpSampling3D {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        layer.expect_spatial(3)?;
        let [depth, height, width] = self.size;
        unmasked(move |x, _| repeat(&repeat(&repeat(x, width, 3)?, height, 2)?, depth, 1))
    }
}

impl Stock for UpSampling3D {}
