//! Convolutions and their gradients.

use alloc::vec::Vec;

use crate::op::{rules::*, *};
use crate::shape::Sizes;

/// Cross-correlation. Inputs: images, and a kernel of shape `[height, width, channels, filters]`.
#[derive(Clone, Debug)]
pub struct Conv(pub Window);

impl Rules for Conv {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self(Window::new([1, 1])));
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "conv2d",
            operands: Operands::Each(&[F32, F32]),
            execution: Execution::KernelWithEpilogue,
            activations: Activations::Made,
            bfloat16: Bfloat16::AnyButInput(1),
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        self.0.attributes(visit)
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let images = &inputs[0].sizes;
        let kernel = &inputs[1].sizes;
        let positions = self.0.slide(images)?;
        let [height, width] = self.0.size;
        let channels = images.get(3);
        let leading = Sizes::new([height.into(), width.into(), channels.clone()])?;
        ensure!(
            kernel.rank() == 4 && kernel.may_start_with(&leading) && kernel.shape()[3] > 0,
            Shape,
            "images of shape {images} need a kernel of shape [{height}, {width}, {channels}, \
             filters], not {kernel}"
        );
        one(inputs[0].with_sizes(positions.with(3, kernel.get(3))?))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        let g = at.grad()?;
        let images = &at.inputs[0];
        let gradient = if input == 0 {
            g.apply_with(
                ConvInputGradient {
                    window: self.0,
                    images: images.sizes().clone(),
                },
                &[&at.inputs[1]],
            )
        } else {
            images.apply_with(ConvKernelGradient(self.0), &[&g])
        };
        gradient.map(Some)
    }

    fn along_batch(&self, operands: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::mixes_if(operands[1].is_sharded)
    }
}

/// The transposed convolution. Inputs: the gradient of a [`Conv`]'s output, and its kernel.
#[derive(Clone, Debug)]
pub struct ConvInputGradient {
    /// The convolution's window.
    pub window: Window,
    /// The shape of its images, and so of this result.
    pub images: Sizes,
}

impl Rules for ConvInputGradient {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self {
            window: Window::new([1, 1]),
            images: Sizes::default(),
        });
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "conv2d_transpose",
            operands: Operands::Each(&[F32, F32]),
            execution: Execution::KernelWithEpilogue,
            activations: Activations::Made,
            bfloat16: Bfloat16::AnyButInput(1),
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        self.window.attributes(visit)?;
        visit("images", Attribute::Sizes(&mut self.images))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let given = &inputs[0].sizes;
        let images = inputs[0].with_sizes(self.images.clone());
        let convolved = &Conv(self.window).outputs(&[&images, inputs[1]])?[0].sizes;
        ensure!(
            given.may_equal(convolved),
            Shape,
            "a kernel of shape {} makes images of shape {} from {convolved}, not {given}",
            inputs[1].sizes,
            self.images
        );
        one(images)
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        let gradient = if input == 0 {
            at.grad()?.apply_with(Conv(self.window), &[&at.inputs[1]])
        } else {
            at.grad()?
                .apply_with(ConvKernelGradient(self.window), &[&at.inputs[0]])
        };
        gradient.map(Some)
    }

    fn along_batch(&self, operands: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::mixes_if(operands[1].is_sharded)
    }
}

/// Inputs: a [`Conv`]'s images, and the gradient of its output.
#[derive(Clone, Debug)]
pub struct ConvKernelGradient(pub Window);

impl Rules for ConvKernelGradient {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self(Window::new([1, 1])));
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "conv2d_kernel_gradient",
            operands: Operands::Each(&[F32, F32]),
            execution: Execution::Kernel,
            activations: Activations::None,
            bfloat16: Bfloat16::Any,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        self.0.attributes(visit)
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let images = &inputs[0].sizes;
        let given = &inputs[1].sizes;
        let positions = self.0.slide(images)?.without(3..4)?;
        ensure!(
            given.rank() == 4 && given.may_start_with(&positions) && given.shape()[3] > 0,
            Shape,
            "a convolution of images of shape {images} has no result of shape {given}"
        );
        let [height, width] = self.0.size;
        one(inputs[0].with_sizes(Sizes::new([
            height.into(),
            width.into(),
            images.get(3),
            given.get(3),
        ])?))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        let kernel = at.grad()?;
        let images = &at.inputs[0];
        let gradient = if input == 0 {
            at.inputs[1].apply_with(
                ConvInputGradient {
                    window: self.0,
                    images: images.sizes().clone(),
                },
                &[&kernel],
            )
        } else {
            images.apply_with(Conv(self.0), &[&kernel])
        };
        gradient.map(Some)
    }

    fn along_batch(&self, operands: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::sums(operands)
    }
}

/// One of the three tensors of a [`Depthwise`] convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DepthwisePart {
    /// The images.
    Images,
    /// The kernel, of shape `[height, width, channels]`.
    Kernel,
    /// The result.
    Result,
}

impl DepthwisePart {
    const ALL: [Self; 3] = [Self::Images, Self::Kernel, Self::Result];

    /// The other two, in order.
    fn others(self) -> [Self; 2] {
        match self {
            Self::Images => [Self::Kernel, Self::Result],
            Self::Kernel => [Self::Images, Self::Result],
            Self::Result => [Self::Images, Self::Kernel],
        }
    }
}

/// A convolution of each channel on its own, or one of its two gradients.
#[derive(Clone, Debug)]
pub struct Depthwise {
    /// The window.
    pub window: Window,
    /// The shape of the images.
    pub images: Sizes,
    /// The result, or the part whose gradient it makes. Its inputs are the other two parts, in
    /// order.
    pub makes: DepthwisePart,
}

impl Rules for Depthwise {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        for makes in DepthwisePart::ALL {
            offer(Self {
                window: Window::new([1, 1]),
                images: Sizes::default(),
                makes,
            });
        }
    }

    fn signature(&self) -> Signature {
        Signature {
            name: match self.makes {
                DepthwisePart::Images => "depthwise_conv2d_input_gradient",
                DepthwisePart::Kernel => "depthwise_conv2d_kernel_gradient",
                DepthwisePart::Result => "depthwise_conv2d",
            },
            operands: Operands::Each(&[F32, F32]),
            execution: Execution::Kernel,
            activations: Activations::Made,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        self.window.attributes(visit)?;
        visit("images", Attribute::Sizes(&mut self.images))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let result = self.window.slide(&self.images)?;
        let [height, width] = self.window.size;
        let kernel = Sizes::new([height.into(), width.into(), result.get(3)])?;
        let parts = [&self.images, &kernel, &result];
        let needed = self.makes.others().map(|part| parts[part as usize]);
        ensure!(
            inputs[0].sizes.may_equal(needed[0]) && inputs[1].sizes.may_equal(needed[1]),
            Shape,
            "a depthwise convolution needs the shapes {needed:?}, not {} and {}",
            inputs[0].sizes,
            inputs[1].sizes
        );
        one(inputs[0].with_sizes(parts[self.makes as usize].clone()))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        // It is linear in each part, so a gradient is the same operation with the parts in other
        // roles.
        let makes = self.makes.others()[input];
        let g = at.grad()?;
        let other = &at.inputs[1 - input];
        let operands = makes
            .others()
            .map(|part| if part == self.makes { &g } else { other });
        operands[0]
            .apply_with(
                Self {
                    makes,
                    ..self.clone()
                },
                &operands[1..],
            )
            .map(Some)
    }

    fn along_batch(&self, operands: &[Sharded], _: usize) -> AlongBatch<'_> {
        match self.makes {
            DepthwisePart::Kernel => AlongBatch::sums(operands),
            DepthwisePart::Images => AlongBatch::mixes_if(operands[0].is_sharded),
            DepthwisePart::Result => AlongBatch::mixes_if(operands[1].is_sharded),
        }
    }
}
