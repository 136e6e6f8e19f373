//! Operations that slide a window over `float32` images of shape `[batch, height, width, channels]`.

use alloc::vec::Vec;

use super::{Backward, Rules, no_gradient, one, signature::*};
use crate::{Result, Shape, Spec, Tensor};

/// What a window does at the edge of an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Padding {
    /// It stays inside, so the output shrinks.
    #[default]
    Valid,
    /// It overhangs, so that a stride of one keeps the size. An odd overhang is larger at the end.
    Same,
    /// It overhangs only at the start, so that no output depends on a later step.
    Causal,
}

/// How a window moves over an image. Pairs are `[down, across]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub(crate) size: [usize; 2],
    pub(crate) strides: [usize; 2],
    pub(crate) dilation: [usize; 2],
    pub(crate) padding: Padding,
}

impl Window {
    /// A window that moves one pixel at a time and stays inside the image.
    pub fn new(size: [usize; 2]) -> Self {
        Self { size, strides: [1, 1], dilation: [1, 1], padding: Padding::Valid }
    }

    /// Sets how far it moves.
    #[must_use]
    pub fn strides(self, strides: [usize; 2]) -> Self {
        Self { strides, ..self }
    }

    /// Sets the distance between the pixels that it reads.
    #[must_use]
    pub fn dilation(self, dilation: [usize; 2]) -> Self {
        Self { dilation, ..self }
    }

    /// Sets what it does at the edges.
    #[must_use]
    pub fn padding(self, padding: Padding) -> Self {
        Self { padding, ..self }
    }

    /// The pixels from its first to its last, along `axis`.
    pub(crate) fn span(&self, axis: usize) -> usize {
        (self.size[axis] - 1) * self.dilation[axis] + 1
    }

    /// The number of positions along `axis` of an image `len` long, and the overhang before the first.
    pub(crate) fn place(&self, axis: usize, len: usize) -> (usize, usize) {
        let (span, stride) = (self.span(axis), self.strides[axis]);
        match self.padding {
            Padding::Valid => ((len - span) / stride + 1, 0),
            Padding::Causal => (len.div_ceil(stride), span - 1),
            Padding::Same => {
                let positions = len.div_ceil(stride);
                (positions, ((positions - 1) * stride + span).saturating_sub(len) / 2)
            }
        }
    }

    /// The shape that sliding over `images` gives.
    fn slide(&self, images: &Shape, channels: Option<usize>) -> Result<Shape> {
        const MOST: usize = 1 << 15;
        for (name, pair) in [("size", self.size), ("strides", self.strides), ("dilation", self.dilation)] {
            ensure!(
                pair.iter().all(|n| (1..=MOST).contains(n)),
                Argument,
                "a window's {name} must be from 1 to {MOST}, not {pair:?}"
            );
        }
        let spans = [self.span(0), self.span(1)];
        ensure!(
            spans[0].max(spans[1]) <= MOST,
            Argument,
            "a dilated window may span at most {MOST} pixels, not {spans:?}"
        );
        let [batch, height, width, depth] = **images else {
            bail!(Shape, "images must have shape [batch, height, width, channels], not {images}";
                "for images with no channel axis, use expand_dims(-1)");
        };
        let least = if self.padding == Padding::Valid { spans } else { [1, 1] };
        ensure!(height >= least[0] && width >= least[1] && depth > 0, Shape,
            "a window spanning {spans:?} does not fit in images of shape {images}";
            "use padding \"same\", a smaller window, or fewer layers that shrink the image");
        Shape::new([batch, self.place(0, height).0, self.place(1, width).0, channels.unwrap_or(depth)])
    }
}

/// Cross-correlation. Inputs: images, and a kernel of shape `[height, width, channels, filters]`.
#[derive(Clone, Debug)]
pub struct Conv(pub Window);

impl Rules for Conv {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[F32, F32]),
            execution: Execution::KernelWithEpilogue,
            activations: Activations::Made,
            bfloat16: Bfloat16::AnyButInput(1),
            rows: Rows::Independent,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let (images, kernel, [height, width]) = (inputs[0].shape, inputs[1].shape, self.0.size);
        let shape = self.0.slide(&images, kernel.last().copied())?;
        ensure!(
            kernel == [height, width, images[3], shape[3]] && shape[3] > 0,
            Shape,
            "images of shape {images} need a kernel of shape [{height}, {width}, {}, filters], not {kernel}",
            images[3]
        );
        one(inputs[0].with_shape(shape))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        let (g, images, kernel) = (at.grad()?, &at.inputs[0], &at.inputs[1]);
        match input {
            0 => g.apply_with(ConvInputGradient { window: self.0, images: images.shape() }, &[kernel]),
            _ => images.apply_with(ConvKernelGradient(self.0), &[&g]),
        }
        .map(Some)
    }
}

/// The transposed convolution. Inputs: the gradient of a [`Conv`]'s output, and its kernel.
#[derive(Clone, Debug)]
pub struct ConvInputGradient {
    pub window: Window,
    pub images: Shape,
}

impl Rules for ConvInputGradient {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[F32, F32]),
            execution: Execution::KernelWithEpilogue,
            activations: Activations::Made,
            bfloat16: Bfloat16::AnyButInput(1),
            rows: Rows::Independent,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let given = inputs[0].shape;
        let images = Spec::new(self.images, inputs[0].dtype)?;
        let convolved = Conv(self.window).outputs(&[images, inputs[1]])?[0].shape;
        ensure!(
            given == convolved,
            Shape,
            "a kernel of shape {} makes images of shape {} from {convolved}, not {given}",
            inputs[1].shape,
            self.images
        );
        one(images)
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        match input {
            0 => at.grad()?.apply_with(Conv(self.window), &[&at.inputs[1]]),
            _ => at.grad()?.apply_with(ConvKernelGradient(self.window), &[&at.inputs[0]]),
        }
        .map(Some)
    }
}

/// Inputs: a [`Conv`]'s images, and the gradient of its output.
#[derive(Clone, Debug)]
pub struct ConvKernelGradient(pub Window);

impl Rules for ConvKernelGradient {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[F32, F32]),
            execution: Execution::Kernel,
            activations: Activations::None,
            bfloat16: Bfloat16::Any,
            rows: Rows::Mixed,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let images = inputs[0].shape;
        let convolved = self.0.slide(&images, inputs[1].shape.last().copied())?;
        check_shapes(&inputs[1..], convolved)?;
        let [height, width] = self.0.size;
        one(inputs[0].with_shape(Shape::new([height, width, images[3], convolved[3]])?))
    }

    fn gradient(&self, _: &Backward, _: usize) -> Result<Option<Tensor>> {
        no_gradient("a convolution's kernel")
    }
}

/// A convolution of each channel on its own, or one of its two gradients. Of the images, the kernel
/// `[height, width, channels]` and the result, the inputs are the two that it does not make.
#[derive(Clone, Debug)]
pub struct Depthwise {
    pub window: Window,
    pub images: Shape,
    /// 0 for the images' gradient, 1 for the kernel's, and 2 for the result.
    pub makes: usize,
}

impl Rules for Depthwise {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[F32, F32]),
            execution: Execution::Kernel,
            activations: Activations::Made,
            bfloat16: Bfloat16::None,
            rows: Rows::mixed_if(self.makes == 1),
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        ensure!(self.makes < 3, Argument, "a depthwise convolution has no operand {}", self.makes);
        let images = Spec::new(self.images, inputs[0].dtype)?.shape;
        let result = self.window.slide(&images, None)?;
        let [height, width] = self.window.size;
        let mut shapes = alloc::vec![images, Shape::new([height, width, result[3]])?, result];
        let made = shapes.remove(self.makes);
        ensure!(
            inputs.iter().map(|input| &input.shape).eq(&shapes),
            Shape,
            "a depthwise convolution needs the shapes {shapes:?}, not {} and {}",
            inputs[0].shape,
            inputs[1].shape
        );
        one(inputs[0].with_shape(made))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        at.inputs[1 - input].apply_with(Self { makes: input, ..*self }, &[&at.grad()?]).map(Some)
    }
}

/// The largest value in each window, channel by channel.
#[derive(Clone, Debug)]
pub struct MaxPool(pub Window);

impl Rules for MaxPool {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[F32]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::AllOrNone,
            rows: Rows::Independent,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        ensure!(self.0.dilation == [1, 1], Argument, "a pooling window cannot be dilated");
        one(inputs[0].with_shape(self.0.slide(&inputs[0].shape, None)?))
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        at.inputs[0].apply_with(MaxPoolGradient(self.0), &[&at.outputs[0], &at.grad()?]).map(Some)
    }
}

/// Sends each gradient to the first largest value of its window.
/// Inputs: a [`MaxPool`]'s images, its output, and the gradient of that.
#[derive(Clone, Debug)]
pub struct MaxPoolGradient(pub Window);

impl Rules for MaxPoolGradient {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[F32, F32, F32]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            // Each window's winner is found by comparing the first two, so they must round alike.
            bfloat16: Bfloat16::AllOrNoneAround(2),
            rows: Rows::Independent,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let pooled = MaxPool(self.0).outputs(&inputs[..1])?[0].shape;
        check_shapes(&inputs[1..], pooled)?;
        one(inputs[0])
    }

    fn gradient(&self, _: &Backward, _: usize) -> Result<Option<Tensor>> {
        no_gradient("max pooling")
    }
}

/// Refuses operands of a gradient that do not have the shape of the `forward` result.
fn check_shapes(inputs: &[Spec], forward: Shape) -> Result<()> {
    for Spec { shape, .. } in inputs {
        ensure!(*shape == forward, Shape, "the window gives the shape {forward}, not {shape}");
    }
    Ok(())
}
