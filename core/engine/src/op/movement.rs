//! Operations that rearrange elements without changing them.

use alloc::vec::Vec;
use core::ops::Range;

use super::{rules::*, *};
use crate::{
    collect::sorted_by,
    shape::{Shape, Sizes},
};

/// Axis `i` of the output is axis `self.0[i]` of the input.
#[derive(Clone, Debug)]
pub struct Transpose(pub Vec<usize>);

impl Rules for Transpose {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self(Vec::new()));
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "transpose",
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::AllOrNone,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("order", Attribute::Indices(&mut self.0))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let from = &inputs[0].sizes;
        let order = &self.0;
        ensure!(
            order.len() == from.rank() && (0..from.rank()).all(|axis| order.contains(&axis)),
            Shape,
            "{order:?} is not an order of the axes of {from}";
            "name each axis exactly once"
        );
        one(inputs[0].with_sizes(Sizes::new(order.iter().map(|&axis| from.get(axis)))?))
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        let inverse = sorted_by(0..self.0.len(), |&axis| self.0[axis]);
        at.grad()?.apply(Self(inverse)).map(Some)
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::mixes_if(self.0.first() != Some(&0))
    }
}

/// A range of one axis, as in Python: negative bounds count from the end, and both stop at the
/// ends.
#[derive(Clone, Debug)]
pub struct Slice {
    /// That axis.
    pub axis: usize,
    /// The first entry.
    pub start: Size,
    /// The entry after the last, unless the slice runs to the end.
    pub stop: Option<Size>,
}

impl Slice {
    /// The entries that it takes from an input of `shape`. Its bounds must be fixed, as they are
    /// for a kernel.
    pub fn range(&self, shape: &Shape) -> Range<usize> {
        let len = shape[self.axis].into();
        let start = self.first(&len).shown();
        start..start + self.length(&len).shown()
    }

    fn first(&self, len: &Size) -> Size {
        position(&self.start, len)
    }

    fn length(&self, len: &Size) -> Size {
        let is_from_end = |bound: &Size| bound.fixed().is_some_and(i64::is_negative);
        // The common cases mention `len` once, so that a chain of slices stays a short expression.
        let exact = match &self.stop {
            None if self.start.is_never_negative() => len - &self.start,
            None if is_from_end(&self.start) => (&self.start * -1).min(len),
            None => len - self.first(len),
            Some(stop) if self.start.is_never_negative() && is_from_end(stop) => {
                len + stop - &self.start
            }
            Some(stop) if self.start.is_never_negative() => position(stop, len) - &self.start,
            Some(stop) => position(stop, len) - self.first(len),
        }
        .max(0);
        if exact.fixed().is_some() {
            return exact;
        }

        let inside = |bound: &Size| {
            Some(if bound.is_usually_negative()? {
                len + bound
            } else {
                bound.clone()
            })
        };
        let stop = self.stop.as_ref().map_or(Some(len.clone()), inside);
        let Some(shown) = stop
            .zip(inside(&self.start))
            .map(|(stop, start)| stop - start)
        else {
            return exact;
        };
        let shown = shown.nominal().map_or(shown, |length| length.max(0).into());
        Arithmetic::ShownAs.apply(&exact, &shown)
    }
}

/// Where a bound of a slice falls on an axis of `len`.
fn position(bound: &Size, len: &Size) -> Size {
    if bound.is_never_negative() {
        bound.min(len)
    } else if bound.fixed().is_some() {
        (len + bound).max(0)
    } else {
        let one_if_negative = (bound * -1).max(0).min(1);
        (bound + one_if_negative * len).max(0).min(len)
    }
}

impl Rules for Slice {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self {
            axis: 0,
            start: 0.into(),
            stop: None,
        });
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "slice",
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::AllOrNone,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("axis", Attribute::Index(&mut self.axis))?;
        visit("start", Attribute::Size(&mut self.start))?;
        visit("stop", Attribute::OptionalSize(&mut self.stop))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        check_axis(inputs[0], self.axis)?;
        let from = &inputs[0].sizes;
        one(inputs[0].with_sizes(from.with(self.axis, self.length(&from.get(self.axis)))?))
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        let len = at.inputs[0].sizes().get(self.axis);
        let before = self.first(&len);
        let after = &len - &before - self.length(&len);
        at.grad()?
            .apply(Pad {
                axis: self.axis,
                widths: [before, after],
                value: 0.0,
            })
            .map(Some)
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::mixes_if(self.axis == 0)
    }
}

/// Reverses this axis.
#[derive(Clone, Debug)]
pub struct Flip(pub usize);

impl Rules for Flip {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self(0));
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "flip",
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::AllOrNone,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("axis", Attribute::Index(&mut self.0))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        check_axis(inputs[0], self.0)?;
        one(inputs[0].clone())
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        at.grad()?.apply(self.clone()).map(Some)
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::mixes_if(self.0 == 0)
    }
}

/// Lengthens one axis with a constant at both ends.
#[derive(Clone, Debug)]
pub struct Pad {
    /// That axis.
    pub axis: usize,
    /// The entries before and after.
    pub widths: [Size; 2],
    /// The constant.
    pub value: f64,
}

impl Pad {
    /// The widths as numbers. They must be fixed, as they are for a kernel.
    pub fn fixed_widths(&self) -> [usize; 2] {
        self.widths.each_ref().map(Size::shown)
    }
}

impl Rules for Pad {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self {
            axis: 0,
            widths: [0.into(), 0.into()],
            value: 0.0,
        });
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "pad",
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::AllOrNone,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("axis", Attribute::Index(&mut self.axis))?;
        visit("widths", Attribute::SizePair(&mut self.widths))?;
        visit("value", Attribute::Number(&mut self.value))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        check_axis(inputs[0], self.axis)?;
        let [before, after] = &self.widths;
        ensure!(
            self.widths
                .iter()
                .all(|width| width.fixed().is_none_or(|width| width >= 0)),
            Argument,
            "padding cannot be negative, but its widths are {before} and {after}"
        );
        let from = &inputs[0].sizes;
        one(inputs[0].with_sizes(from.with(self.axis, from.get(self.axis) + before + after)?))
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        part_of_gradient(at, self.axis, &self.widths[0], &at.inputs[0])
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::mixes_if(self.axis == 0)
    }
}

/// Joins tensors of one type along this axis.
#[derive(Clone, Debug)]
pub struct Concatenate(pub usize);

impl Rules for Concatenate {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self(0));
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "concatenate",
            operands: Operands::Alike,
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::AllOrNone,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("axis", Attribute::Index(&mut self.0))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let axis = self.0;
        check_axis(inputs[0], axis)?;
        let first = &inputs[0].sizes;
        let mut others = first.with(axis, 1)?;
        let mut length = Size::from(0);
        for TensorType { sizes, .. } in inputs {
            let both = if sizes.rank() == first.rank() {
                others.common(&sizes.with(axis, 1)?)
            } else {
                None
            };
            let Some(both) = both else {
                bail!(
                    Shape,
                    "cannot join the shapes {first} and {sizes} along axis {axis}";
                    "the sizes on every other axis must be equal"
                );
            };
            others = both?;
            length = length + sizes.get(axis);
        }
        one(inputs[0].with_sizes(others.with(axis, length)?))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        // Where each input starts is worked out once, since there may be thousands.
        let starts = at.shared_sizes.get_or_init(|| {
            let mut starts = alloc::vec![Size::from(0)];
            for (index, input) in at.inputs.iter().enumerate() {
                starts.push(&starts[index] + input.sizes().get(self.0));
            }
            starts
        });
        part_of_gradient(at, self.0, &starts[input], &at.inputs[input])
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::mixes_if(self.0 == 0)
    }
}

/// The part of the output's gradient that `input` filled, from `start` on.
fn part_of_gradient(
    at: &Backward,
    axis: usize,
    start: &Size,
    input: &Tensor,
) -> Result<Option<Tensor>> {
    let stop = start + input.sizes().get(axis);
    at.grad()?
        .apply(Slice {
            axis,
            start: start.clone(),
            stop: Some(stop),
        })
        .map(Some)
}

/// Joins `float32` vectors, and sums the result over the ranks that share a batch.
///
/// A back end runs it as a [`Concatenate`], and the plan makes the sum.
#[derive(Clone, Debug)]
pub struct AllReduce;

impl Rules for AllReduce {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self);
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "all_reduce",
            operands: Operands::Alike,
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, _: Visit) -> Result<()> {
        Ok(())
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        ensure!(
            inputs[0].dtype == crate::dtype::DType::F32 && inputs[0].rank() == 1,
            Argument,
            "an all-reduce takes float32 vectors, not {}",
            inputs[0].spec()
        );
        Concatenate(0).outputs(inputs)
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        // Every rank's loss depends on the sum, so the gradients are summed too, once for all
        // inputs.
        if at.shared_tensors.get().is_none() {
            let _ = at.shared_tensors.set(alloc::vec![at.grad()?.apply(Self)?]);
        }
        let summed = at.shared_tensors.get().map(|summed| summed[0].clone());
        if at.inputs.len() == 1 {
            return Ok(summed);
        }
        let start = at.inputs[..input]
            .iter()
            .fold(Size::from(0), |start, input| start + input.sizes().get(0));
        let stop = Some(&start + at.inputs[input].sizes().get(0));
        summed
            .map(|summed| {
                summed.apply(Slice {
                    axis: 0,
                    start,
                    stop,
                })
            })
            .transpose()
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::Mixes
    }
}
