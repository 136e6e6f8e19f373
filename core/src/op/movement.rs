//! Operations that rearrange elements without changing them.

use alloc::vec::Vec;
use core::ops::Range;

use super::{Backward, Rules, check_axis, one, signature::*};
use crate::{
    Result, Shape, Spec, Tensor,
    order::{TryVec, sorted_by},
};

/// One size of a requested shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    Exactly(usize),
    /// The size of this axis of the input.
    Like(usize),
    /// Whatever keeps the number of elements.
    Rest,
}

impl Size {
    pub fn resolve(sizes: &[Self], from: &Shape) -> Result<Shape> {
        let known = |size: &Self| match *size {
            Self::Exactly(size) => Ok(size),
            Self::Like(axis) => from.axis(isize::try_from(axis).unwrap_or(isize::MAX)).map(|axis| from[axis]),
            Self::Rest => Ok(1),
        };
        let shape = Spec::new(sizes.iter().map(known).try_vec()?, crate::DType::F32)?.shape;
        match sizes.iter().position(|&size| size == Self::Rest) {
            Some(axis) => shape.with(axis, from.size().checked_div(shape.size()).unwrap_or(0)),
            None => Ok(shape),
        }
    }
}

/// The same elements under another shape. It shares its input's buffer and has no kernel.
#[derive(Clone, Debug)]
pub struct Reshape(pub Vec<Size>);

impl Rules for Reshape {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[ANY]),
            execution: Execution::View,
            activations: Activations::Passed,
            bfloat16: Bfloat16::AllOrNone,
            rows: Rows::Independent,
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let from = inputs[0].shape;
        let shape = Size::resolve(&self.0, &from)?;
        if shape.size() != from.size() {
            let sizes = self.0.iter().zip(shape.iter());
            let asked: Vec<isize> =
                sizes.map(|(&size, &n)| if size == Size::Rest { -1 } else { n as isize }).collect();
            bail!(Shape, "cannot reshape {from}, which has {} elements, to {asked:?}", from.size();
                "the sizes must multiply to the number of elements; one of them may be -1");
        }
        one(inputs[0].with_shape(shape))
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        at.grad()?.reshape_to(at.inputs[0].shape()).map(Some)
    }
}

/// Axis `i` of the output is axis `self.0[i]` of the input.
#[derive(Clone, Debug)]
pub struct Transpose(pub Vec<usize>);

impl Rules for Transpose {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::AllOrNone,
            rows: Rows::mixed_if(self.0.first() != Some(&0)),
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let (from, order) = (inputs[0].shape, &self.0);
        ensure!(order.len() == from.rank() && (0..from.rank()).all(|axis| order.contains(&axis)),
            Shape, "{order:?} is not an order of the axes of {from}"; "name each axis exactly once");
        one(inputs[0].with_shape(Shape::new(order.iter().map(|&axis| from[axis]).collect::<Vec<_>>())?))
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        let inverse = sorted_by(0..self.0.len(), |&axis| self.0[axis]);
        at.grad()?.apply(Self(inverse)).map(Some)
    }
}

/// A range of one axis, as in Python: negative bounds count from the end, and both are clamped.
#[derive(Clone, Debug)]
pub struct Slice {
    pub axis: usize,
    pub start: isize,
    pub stop: isize,
}

impl Slice {
    pub fn range(&self, shape: &Shape) -> Range<usize> {
        let len = shape[self.axis];
        let clamp = |i: isize| if i < 0 { len.saturating_sub(i.unsigned_abs()) } else { len.min(i as usize) };
        clamp(self.start)..clamp(self.stop).max(clamp(self.start))
    }
}

impl Rules for Slice {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::AllOrNone,
            rows: Rows::mixed_if(self.axis == 0),
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        check_axis(&inputs[0], self.axis)?;
        let from = inputs[0].shape;
        one(inputs[0].with_shape(from.with(self.axis, self.range(&from).len())?))
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        let (axis, from) = (self.axis, at.inputs[0].shape());
        let range = self.range(&from);
        at.grad()?
            .apply(Pad { axis, before: range.start, after: from[axis] - range.end, value: 0.0 })
            .map(Some)
    }
}

/// Reverses one axis.
#[derive(Clone, Debug)]
pub struct Flip(pub usize);

impl Rules for Flip {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::AllOrNone,
            rows: Rows::mixed_if(self.0 == 0),
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        check_axis(&inputs[0], self.0)?;
        one(inputs[0])
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        at.grad()?.apply(self.clone()).map(Some)
    }
}

/// Lengthens one axis with a constant at both ends.
#[derive(Clone, Debug)]
pub struct Pad {
    pub axis: usize,
    pub before: usize,
    pub after: usize,
    pub value: f64,
}

impl Rules for Pad {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Each(&[ANY]),
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::AllOrNone,
            rows: Rows::mixed_if(self.axis == 0),
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        check_axis(&inputs[0], self.axis)?;
        let from = inputs[0].shape;
        one(inputs[0].with_shape(from.with(self.axis, total([self.before, from[self.axis], self.after]))?))
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        part(at, self.axis, self.before, at.inputs[0].shape()[self.axis])
    }
}

/// Joins tensors of one type along an axis.
#[derive(Clone, Debug)]
pub struct Concatenate(pub usize);

impl Rules for Concatenate {
    fn signature(&self) -> Signature {
        Signature {
            operands: Operands::Alike,
            execution: Execution::Kernel,
            activations: Activations::Passed,
            bfloat16: Bfloat16::AllOrNone,
            rows: Rows::mixed_if(self.0 == 0),
        }
    }

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let axis = self.0;
        check_axis(&inputs[0], axis)?;
        let first = inputs[0].shape;
        for Spec { shape, .. } in inputs {
            ensure!(shape.rank() == first.rank() && shape.with(axis, 1)? == first.with(axis, 1)?,
                Shape, "cannot join the shapes {first} and {shape} along axis {axis}";
                "the sizes on every other axis must be equal");
        }
        one(inputs[0].with_shape(first.with(axis, total(inputs.iter().map(|input| input.shape[axis])))?))
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        // Where each input starts is worked out once, since there may be thousands.
        let starts = at.offsets.get_or_init(|| {
            let lengths = at.inputs.iter().map(|input| input.shape()[self.0]);
            lengths.scan(0, |next, len| Some(core::mem::replace(next, *next + len))).collect()
        });
        part(at, self.0, starts[input], at.inputs[input].shape()[self.0])
    }
}

/// A sum of sizes that stays too large, and never becomes `OPEN`, when it overflows.
fn total(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(0, usize::saturating_add).min(isize::MAX as usize)
}

/// The part of the output's gradient that one input filled.
fn part(at: &Backward, axis: usize, start: usize, len: usize) -> Result<Option<Tensor>> {
    at.grad()?.apply(Slice { axis, start: start as isize, stop: (start + len) as isize }).map(Some)
}
