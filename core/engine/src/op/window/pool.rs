//! Max pooling and its gradient.

use alloc::vec::Vec;

use crate::op::{rules::*, *};

/// The largest value in each window, channel by channel.
#[derive(Clone, Debug)]
pub struct MaxPool(pub Window);

impl Rules for MaxPool {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self(Window::new([1, 1])));
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "max_pool2d",
            operands: Operands::Each(&[F32]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::AllOrNone,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        self.0.attributes(visit)
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        ensure!(
            self.0.dilation == [1, 1],
            Argument,
            "a pooling window cannot be dilated"
        );
        one(inputs[0].with_sizes(self.0.slide(&inputs[0].sizes)?))
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        at.inputs[0]
            .apply_with(MaxPoolGradient(self.0), &[&at.outputs[0], &at.grad()?])
            .map(Some)
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::RowByRow
    }
}

/// Sends each gradient to the first largest value of its window.
/// Inputs: a [`MaxPool`]'s images, its output, and the gradient of that.
#[derive(Clone, Debug)]
pub struct MaxPoolGradient(pub Window);

impl Rules for MaxPoolGradient {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self(Window::new([1, 1])));
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "max_pool2d_gradient",
            operands: Operands::Each(&[F32, F32, F32]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            // The winner is found by comparing the first two inputs, so they must round alike.
            bfloat16: Bfloat16::AllOrNoneAround(2),
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        self.0.attributes(visit)
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let pooled = &MaxPool(self.0).outputs(&inputs[..1])?[0].sizes;
        ensure!(
            inputs[1].sizes.may_equal(pooled) && inputs[2].sizes.may_equal(pooled),
            Shape,
            "pooling images of shape {} gives {pooled}, not {} and {}",
            inputs[0].sizes,
            inputs[1].sizes,
            inputs[2].sizes
        );
        one(inputs[0].clone())
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        // The images and the output only choose the winners.
        if input < 2 {
            return Ok(None);
        }
        let [images, pooled, _] = at.inputs else {
            unreachable!("the signature has three")
        };
        let slides = Slide::both(&self.0, &images.shape());
        let [down, across] = slides.map(|slide| {
            let reach = (slide.positions - 1) * slide.stride + slide.taps;
            [
                slide.overhang,
                reach.saturating_sub(slide.overhang + slide.len),
            ]
        });
        let widths = [[0, 0], down, across, [0, 0]];
        let images = images.pad(widths, f64::NAN)?;
        let upstream = at.grad()?.pad(widths, 0.0)?;

        // What one tap of the window reads at all its positions along an axis.
        let tap = |x: &Tensor, axis: usize, tap: usize| {
            let Slide {
                positions, stride, ..
            } = slides[axis];
            let starts = x.engine().count_to(positions)?.mul(stride as i64)?;
            x.take(&starts.add(tap as i64)?, 1 + axis as isize)
        };
        // Going backwards leaves each window with its first winner.
        let mut picked = pooled.zeros_like()?;
        for row in (0..slides[0].taps).rev() {
            let image_rows = tap(&images, 0, row)?;
            let upstream_rows = tap(&upstream, 0, row)?;
            for column in (0..slides[1].taps).rev() {
                let wins = tap(&image_rows, 1, column)?.equal(pooled)?;
                picked = wins.select(tap(&upstream_rows, 1, column)?, picked)?;
            }
        }
        Ok(Some(picked))
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::RowByRow
    }
}
