//! The layers. Each is its options and a `build` that declares weights and returns the forward
//! pass.

mod activations;
mod attention;
mod augmentation;
mod categorical;
mod convolution;
mod dense;
mod depthwise;
mod einsum_dense;
mod luong_attention;
mod merging;
mod noise;
mod normalization;
mod pooling;
mod recurrence;
mod recurrent;
mod reshaping;
mod resizing;
mod scaling;
mod sequences;

/// Exports the layers, and lists them for scripts.
macro_rules! layers {
    ($($module:ident: $($layer:ident),+;)+) => {
        $(pub use $module::{$($layer),+};)+

        pub(super) const CLASSES: &[crate::config::Class] = &[$($($layer::CLASS,)+)+];
    };
}

layers! {
    dense: Dense, Embedding;
    einsum_dense: EinsumDense;
    activations: ActivationLayer, ReLU, LeakyReLU, PReLU, Elu, SoftmaxLayer;
    convolution: Conv1D, Conv2D, Conv3D, Conv1DTranspose, Conv2DTranspose, Conv3DTranspose;
    depthwise: DepthwiseConv1D, DepthwiseConv2D, SeparableConv1D, SeparableConv2D;
    pooling: MaxPooling1D, MaxPooling2D, MaxPooling3D,
        AveragePooling1D, AveragePooling2D, AveragePooling3D,
        GlobalMaxPooling1D, GlobalMaxPooling2D, GlobalMaxPooling3D,
        GlobalAveragePooling1D, GlobalAveragePooling2D, GlobalAveragePooling3D;
    recurrent: SimpleRnn, Gru, Lstm, Bidirectional;
    sequences: TimeDistributed, Masking, Positions;
    attention: MultiHeadAttention, GroupQueryAttention;
    luong_attention: Attention, AdditiveAttention;
    normalization: BatchNormalization, LayerNormalization, GroupNormalization,
        RmsNormalization, UnitNormalization;
    scaling: Normalization, Rescaling;
    noise: Dropout, SpatialDropout1D, SpatialDropout2D, SpatialDropout3D,
        GaussianNoise, GaussianDropout;
    resizing: Resizing, CenterCrop, RandomCrop;
    augmentation: RandomFlip, RandomTranslation, RandomRotation, RandomZoom,
        RandomContrast, RandomBrightness;
    categorical: TextVectorization, StringLookup, IntegerLookup, CategoryEncoding, Discretization;
    merging: Add, Subtract, Multiply, Average, Maximum, Minimum, Concatenate, Dot;
    reshaping: Identity, Flatten, Reshape, Permute, RepeatVector,
        ZeroPadding1D, ZeroPadding2D, ZeroPadding3D, Cropping1D, Cropping2D, Cropping3D,
        UpSampling1D, UpSampling2D, UpSampling3D;
}

pub use augmentation::{FillMode, FlipMode};
pub use categorical::{Adaptable, Ngrams, OutputMode, Split, Standardize};
pub(crate) use categorical::{StandIn, VocabularyLayer};
pub use luong_attention::ScoreMode;
pub(super) use recurrence::Recurrence;
pub use recurrent::MergeMode;
pub(super) use reshaping::InputLayer;

pub use crate::ops::Interpolation;

/// What nearly every layer's file needs.
mod kit {
    pub(super) use alloc::{boxed::Box, vec, vec::Vec};

    pub(super) use crate::{
        DType, Padding, Reduction, Result, Shape, Size, Sizes, Tensor, Variable, Window,
        collect::TryVec,
        config::OneOrMore,
        ext::{EngineExt, TensorExt},
        nn::{
            Activation, AnyActivation, Constraint, Initializer, Layer, Regularizer,
            initializers::{GlorotUniform, Ones, Zeros},
            layer::{
                builder::{Builder, Role},
                definition::{
                    Batches, Call, Definition, Forward, Stock, Takes, stepwise, unmasked,
                },
            },
        },
    };

    pub(super) fn add_bias(x: Tensor, bias: &Option<Variable>) -> Result<Tensor> {
        match bias {
            Some(bias) => x + bias.value()?,
            None => Ok(x),
        }
    }

    /// A window over the last two of `N` axes. A sequence is an image with one line.
    pub(super) fn window<const N: usize>(
        size: [usize; N],
        strides: [usize; N],
        dilation: [usize; N],
        padding: Padding,
    ) -> Result<Window> {
        ensure!(
            N == 1 || padding != Padding::Causal,
            Argument,
            "padding \"causal\" is only for sequences"
        );
        let pair = |sizes: [usize; N]| {
            if N == 1 {
                [1, sizes[0]]
            } else {
                [sizes[N.saturating_sub(2)], sizes[N - 1]]
            }
        };
        Ok(Window::new(pair(size))
            .strides(pair(strides))
            .dilation(pair(dilation))
            .padding(padding))
    }

    /// Applies a function of images to images or to sequences.
    pub(super) fn as_images(
        x: &Tensor,
        function: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        if x.rank() == 3 {
            function(&x.expand_dims(1)?)?.squeeze_axis(1)
        } else {
            function(x)
        }
    }

    /// `class!` for a layer that ends in a bias and an activation. Its own options come first.
    macro_rules! biased_class {
        (
            $doc:literal $type:ident ($($required:tt)*) { $($options:tt)* } $positional:literal,
            [$($unimplemented:ident),*]
        ) => {
            class! {
                #[doc = $doc]
                pub $type: Layer ($($required)*) {
                    $($options)*
                    /// The bias's first values.
                    bias_initializer: Initializer = Zeros::new().into(),
                    /// A penalty on the bias.
                    bias_regularizer: Option<Regularizer> = None,
                    /// A constraint on the bias.
                    bias_constraint: Option<Constraint> = None,
                }
                positional: $positional,
                unimplemented: [$($unimplemented),*]
            }

            impl $type {
                /// Declares the bias, and returns what adds it and activates.
                fn finish(
                    &self,
                    layer: &mut Builder,
                    width: usize,
                ) -> Result<impl Fn(Tensor) -> Result<Tensor> + use<>> {
                    let bias = self.use_bias.then(|| {
                        layer.weight(
                            "bias",
                            &[width],
                            &self.bias_initializer,
                            &self.bias_regularizer,
                            &self.bias_constraint,
                        )
                    });
                    let bias = bias.transpose()?;
                    let activation = self.activation.build(layer, width)?;
                    Ok(move |x| activation.apply(&add_bias(x, &bias)?))
                }
            }
        };
    }
    pub(super) use biased_class;

    /// `biased_class!` for a layer with a window of `$axes` axes.
    macro_rules! sliding_class {
        (
            $doc:literal $type:ident $axes:literal ($($required:tt)*) { $($options:tt)* }
            $positional:literal, [$($unimplemented:ident),*]
        ) => {
            biased_class!($doc $type (
                $($required)*
                /// The window's size: one number, or one for each axis.
                kernel_size: [usize; $axes] => POSITIVE,
            ) {
                /// How far the window moves.
                strides: [usize; $axes] = [1; $axes] => POSITIVE,
                /// `"valid"` stays inside, `"same"` pads with zeros, and for sequences `"causal"`
                /// pads only the start.
                padding: Padding = Padding::Valid,
                /// The distance between the places that the window reads.
                dilation_rate: [usize; $axes] = [1; $axes] => POSITIVE,
                /// The function applied last.
                activation: AnyActivation = Activation::Linear.into(),
                /// Whether there is a bias.
                use_bias: bool = true,
                $($options)*
            } $positional, [data_format $(, $unimplemented)*]);

            impl $type {
                /// The window, and the number of channels that it slides over.
                fn slide(&self, layer: &mut Builder) -> Result<(Window, usize)> {
                    layer.expect_spatial($axes)?;
                    let window = window(
                        self.kernel_size,
                        self.strides,
                        self.dilation_rate,
                        self.padding,
                    )?;
                    Ok((window, layer.size_of(-1)?))
                }

                /// For volumes, the window's way along their depth.
                #[allow(dead_code, reason = "depthwise layers take no volumes")]
                fn depth(&self) -> Option<crate::ops::Slide> {
                    ($axes == 3).then_some(crate::ops::Slide {
                        size: self.kernel_size[0],
                        stride: self.strides[0],
                        dilation: self.dilation_rate[0],
                        padding: self.padding,
                    })
                }

                fn kernel_shape(&self, channels: [usize; 2]) -> Vec<usize> {
                    [&self.kernel_size[..], &channels].concat()
                }
            }
        };
    }
    pub(super) use sliding_class;

    /// A kernel for sequences or images as one for images.
    pub(super) fn image_kernel(kernel: Tensor) -> Result<Tensor> {
        if kernel.rank() == 3 {
            kernel.expand_dims(0)
        } else {
            Ok(kernel)
        }
    }
}
