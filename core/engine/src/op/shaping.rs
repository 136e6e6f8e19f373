//! Operations that are told a shape: reshaping, broadcasting, filling, and a size as a number.

use alloc::vec::Vec;

use super::{rules::*, *};
use crate::{
    dtype::DType,
    shape::{Sizes, Unknown},
};

/// One size of a requested shape.
#[derive(Clone, Debug, PartialEq)]
pub enum Extent {
    /// This size.
    Exactly(Size),
    /// The size of this axis of the input.
    Like(usize),
    /// Whatever keeps the number of elements.
    Rest,
}

impl Extent {
    fn resolve(extents: &[Self], input: &TensorType) -> Result<Sizes> {
        let from = &input.sizes;
        let mut rest = None;
        for (axis, extent) in extents.iter().enumerate() {
            match *extent {
                Self::Exactly(_) => {}
                Self::Like(source) => check_axis(input, source)?,
                Self::Rest => ensure!(
                    rest.replace(axis).is_none(),
                    Shape,
                    "only one size of a shape may be -1"
                ),
            }
        }
        let known = Sizes::new(extents.iter().map(|extent| match extent {
            Self::Exactly(size) => size.clone(),
            Self::Like(source) => from.get(*source),
            Self::Rest => 1.into(),
        }))?;
        match rest {
            Some(axis) => known.with(
                axis,
                from.elements() / with_axes_of(&known, from)?.elements(),
            ),
            None => Ok(known),
        }
    }
}

/// `asked`, where an open axis of some other input is taken to be the same axis of `from`. Two
/// inputs' batch sizes are separate variables, yet either should cancel in `reshape([batch, -1])`.
fn with_axes_of(asked: &Sizes, from: &Sizes) -> Result<Sizes> {
    let is_input_axis = |size: &Size| matches!(size.as_variable(), Some(Unknown::InputAxis { .. }));
    let is_foreign = |size: &Size| !from.iter().any(|own| own.mentions(size));
    Sizes::new(asked.iter().enumerate().map(|(axis, size)| {
        let is_replaced = axis < from.rank()
            && is_input_axis(&size)
            && is_input_axis(&from.get(axis))
            && is_foreign(&size);
        if is_replaced { from.get(axis) } else { size }
    }))
}

/// The same elements under another shape. It shares its input's buffer and has no kernel.
#[derive(Clone, Debug)]
pub struct Reshape(pub Vec<Extent>);

impl Rules for Reshape {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self(Vec::new()));
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "reshape",
            operands: Operands::Each(&[ANY]),
            execution: Execution::View,
            activations: Activations::Passed,
            bfloat16: Bfloat16::AllOrNone,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("shape", Attribute::Extents(&mut self.0))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let from = &inputs[0].sizes;
        let sizes = Extent::resolve(&self.0, inputs[0])?;
        if !sizes.elements().may_equal(&from.elements()) {
            let shown = |(extent, size)| {
                if extent == &Extent::Rest {
                    Size::from(-1)
                } else {
                    size
                }
            };
            let asked: Vec<Size> = self.0.iter().zip(sizes.iter()).map(shown).collect();
            bail!(
                Shape,
                "cannot reshape {from}, which has {} elements, to {asked:?}",
                from.elements();
                "the sizes must multiply to the number of elements; one of them may be -1"
            );
        }
        one(inputs[0].with_sizes(sizes))
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        at.grad()?.reshape_to(at.inputs[0].sizes()).map(Some)
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::RowByRow
    }
}

/// Repeats a tensor along new axes, and along axes of size one.
#[derive(Clone, Debug)]
pub struct Broadcast(pub Vec<Extent>);

impl Rules for Broadcast {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self(Vec::new()));
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "broadcast_to",
            operands: Operands::Each(&[ANY]),
            execution: Execution::Elementwise,
            activations: Activations::Passed,
            bfloat16: Bfloat16::Any,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("shape", Attribute::Extents(&mut self.0))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let from = &inputs[0].sizes;
        let sizes = Extent::resolve(&self.0, inputs[0])?;
        let fits = from
            .broadcast(&sizes)
            .is_some_and(|both| both.is_ok_and(|both| both.may_equal(&sizes)));
        ensure!(
            fits,
            Shape,
            "the shape {from} cannot be broadcast to {sizes}";
            "counting from the last axis, each size must be 1 or already the one asked for"
        );
        one(inputs[0].with_sizes(sizes))
    }

    fn gradient(&self, at: &Backward, _: usize) -> Result<Option<Tensor>> {
        at.grad().map(Some)
    }

    fn along_batch(&self, operands: &[Sharded], result_rank: usize) -> AlongBatch<'_> {
        AlongBatch::when_broadcast(operands, result_rank)
    }
}

/// A tensor with one value everywhere.
#[derive(Clone, Debug)]
pub struct Fill {
    /// Its shape.
    pub sizes: Sizes,
    /// Its type.
    pub dtype: DType,
    /// The value.
    pub value: f64,
}

impl Rules for Fill {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self {
            sizes: Sizes::default(),
            dtype: DType::F32,
            value: 0.0,
        });
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "fill",
            operands: Operands::Each(&[]),
            execution: Execution::Elementwise,
            activations: Activations::Passed,
            bfloat16: Bfloat16::Any,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("shape", Attribute::Sizes(&mut self.sizes))?;
        visit("dtype", Attribute::DType(&mut self.dtype))?;
        visit("value", Attribute::Number(&mut self.value))
    }

    fn outputs(&self, _: &[&TensorType]) -> Result<Vec<TensorType>> {
        one(TensorType {
            sizes: self.sizes.clone(),
            dtype: self.dtype,
        })
    }

    fn gradient(&self, _: &Backward, _: usize) -> Result<Option<Tensor>> {
        unreachable!("it has no input")
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::RowByRow
    }
}

/// A size as a single `int32`.
#[derive(Clone, Debug)]
pub struct SizeValue(pub Size);

impl Rules for SizeValue {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self(0.into()));
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "size",
            operands: Operands::Each(&[]),
            execution: Execution::Elementwise,
            activations: Activations::Passed,
            bfloat16: Bfloat16::Any,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("size", Attribute::Size(&mut self.0))
    }

    fn outputs(&self, _: &[&TensorType]) -> Result<Vec<TensorType>> {
        let fits = self
            .0
            .fixed()
            .is_none_or(|size| i32::try_from(size).is_ok());
        ensure!(
            fits,
            Argument,
            "the size {} is used as a number, but does not fit in int32",
            self.0
        );
        one(TensorType {
            sizes: Sizes::default(),
            dtype: DType::I32,
        })
    }

    fn gradient(&self, _: &Backward, _: usize) -> Result<Option<Tensor>> {
        unreachable!("it has no input")
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::RowByRow
    }
}
