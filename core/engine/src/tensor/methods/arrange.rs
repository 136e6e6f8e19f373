//! Changing a tensor's shape, and joining tensors. Only reshaping shares memory.
//!
//! An axis counts from the end when it is negative.

use alloc::vec::Vec;

use super::create::check_fits;
use crate::{
    collect::TryVec,
    error::Result,
    op::{Broadcast, Concatenate, Extent, Flip, Pad, Reshape, Transpose},
    shape::{IntoSizes, Size, Sizes, position},
    tensor::{Tensor, TensorExt},
};

impl Tensor {
    /// The same elements in another shape. One size may be -1, for whatever fits.
    pub fn reshape(&self, shape: impl AsRef<[isize]>) -> Result<Self> {
        self.reshape_sized(shape.as_ref().iter().map(|&size| Some(size.into())))
    }

    /// [`reshape`](Self::reshape), where `None` keeps the size that the axis has now, open or not.
    pub fn reshape_keeping(&self, shape: impl AsRef<[Option<isize>]>) -> Result<Self> {
        self.reshape_sized(shape.as_ref().iter().map(|size| size.map(Size::from)))
    }

    /// [`reshape_keeping`](Self::reshape_keeping) with sizes that may be open.
    pub fn reshape_sized(&self, shape: impl IntoIterator<Item = Option<Size>>) -> Result<Self> {
        let extent = |(axis, size): (usize, Option<Size>)| match size {
            None => self.shape().axis(axis as isize).map(Extent::Like),
            Some(size) if size.fixed() == Some(-1) => Ok(Extent::Rest),
            Some(size) if size.fixed().is_some_and(i64::is_negative) => {
                bail!(
                    Shape,
                    "a shape cannot have the size {size}";
                    "only -1 stands for whatever fits"
                )
            }
            Some(size) => Ok(Extent::Exactly(size)),
        };
        self.apply(Reshape(
            shape.into_iter().enumerate().map(extent).try_vec()?,
        ))
    }

    /// The same elements in exactly this shape, such as another tensor's [`sizes`](Self::sizes).
    pub fn reshape_to(&self, shape: impl IntoSizes) -> Result<Self> {
        self.reshape_to_sizes(&shape.into_sizes()?)
    }

    fn reshape_to_sizes(&self, sizes: &Sizes) -> Result<Self> {
        if sizes == self.sizes() {
            return Ok(self.clone());
        }
        let extent = |(axis, size): (usize, Size)| {
            if size.is_unnamed() {
                Extent::Like(axis)
            } else {
                Extent::Exactly(size)
            }
        };
        self.apply(Reshape(sizes.iter().enumerate().map(extent).collect()))
    }

    /// All elements along one axis.
    pub fn flatten(&self) -> Result<Self> {
        self.reshape([-1])
    }

    /// Without any axis of size one.
    pub fn squeeze(&self) -> Result<Self> {
        self.apply(Reshape(
            (0..self.rank())
                .filter(|&axis| self.shape()[axis] != 1)
                .map(Extent::Like)
                .collect(),
        ))
    }

    /// Without `axis`, which must have size one.
    pub fn squeeze_axis(&self, axis: isize) -> Result<Self> {
        let shape = self.shape();
        let dropped = shape.axis(axis)?;
        ensure!(
            shape[dropped] == 1,
            Shape,
            "cannot squeeze axis {axis} of {shape}, as its size is not 1"
        );
        self.without_axis(dropped)
    }

    pub(super) fn without_axis(&self, dropped: usize) -> Result<Self> {
        self.apply(Reshape(
            (0..self.rank())
                .filter(|&axis| axis != dropped)
                .map(Extent::Like)
                .collect(),
        ))
    }

    /// With a new axis of size one, which is `axis` of the result.
    pub fn expand_dims(&self, axis: isize) -> Result<Self> {
        let Some(at) = position(axis, self.rank() + 1) else {
            bail!(
                Shape,
                "cannot add an axis at {axis} to the shape {}",
                self.shape()
            );
        };
        let mut sizes: Vec<_> = (0..self.rank()).map(Extent::Like).collect();
        sizes.insert(at, Extent::Exactly(1.into()));
        self.apply(Reshape(sizes))
    }

    /// With the axes in reverse order.
    pub fn transpose(&self) -> Result<Self> {
        self.apply(Transpose((0..self.rank()).rev().collect()))
    }

    /// With axis `order[i]` as axis `i`.
    pub fn permute(&self, order: impl AsRef<[isize]>) -> Result<Self> {
        self.apply(Transpose(
            order
                .as_ref()
                .iter()
                .map(|&axis| self.shape().axis(axis))
                .try_vec()?,
        ))
    }

    /// Applies `function`, which works on the last axis and keeps the shape, along `axis`.
    pub(super) fn along(
        &self,
        axis: isize,
        function: impl Fn(&Self) -> Result<Self>,
    ) -> Result<Self> {
        let axis = self.shape().axis(axis)?;
        if axis == self.rank() - 1 {
            return function(self);
        }
        let mut order: Vec<usize> = (0..self.rank()).collect();
        order.swap(axis, self.rank() - 1);
        function(&self.apply(Transpose(order.clone()))?)?.apply(Transpose(order))
    }

    /// Repeated to fill `shape`, as broadcasting would. An [`OPEN`](crate::OPEN) size stays as it
    /// is.
    pub fn broadcast_to(&self, shape: impl IntoSizes) -> Result<Self> {
        self.broadcast_to_sizes(&shape.into_sizes()?)
    }

    fn broadcast_to_sizes(&self, sizes: &Sizes) -> Result<Self> {
        let extent =
            |(axis, size): (usize, Size)| match (axis + self.rank()).checked_sub(sizes.rank()) {
                Some(own_axis) if size.is_unnamed() => Extent::Like(own_axis),
                _ => Extent::Exactly(size),
            };
        self.apply(Broadcast(sizes.iter().enumerate().map(extent).collect()))
    }

    /// With `[before, after]` entries of `value` added around each axis.
    pub fn pad(&self, widths: impl AsRef<[[usize; 2]]>, value: f64) -> Result<Self> {
        let widths = widths.as_ref().iter().map(|pair| pair.map(Size::from));
        self.pad_sized(&Vec::from_iter(widths), value)
    }

    /// [`pad`](Self::pad) with widths that may be open.
    pub fn pad_sized(&self, widths: &[[Size; 2]], value: f64) -> Result<Self> {
        let shape = self.shape();
        ensure!(
            widths.len() == shape.rank(),
            Shape,
            "padding the shape {shape} takes {} pairs of [before, after], not {}",
            shape.rank(),
            widths.len()
        );
        check_fits(value, self.dtype())?;
        let mut padded = self.clone();
        for (axis, widths) in widths.iter().enumerate() {
            if widths.iter().any(|width| width.fixed() != Some(0)) {
                padded = padded.apply(Pad {
                    axis,
                    widths: widths.clone(),
                    value,
                })?;
            }
        }
        Ok(padded)
    }

    /// The whole tensor repeated `repeats[i]` times along each axis, as NumPy's `tile`.
    pub fn tile(&self, repeats: impl AsRef<[usize]>) -> Result<Self> {
        self.tile_sized(&Vec::from_iter(
            repeats.as_ref().iter().copied().map(Size::from),
        ))
    }

    /// [`tile`](Self::tile) with repeats that may be open.
    pub fn tile_sized(&self, repeats: &[Size]) -> Result<Self> {
        let mut tiled = self.clone();
        while tiled.rank() < repeats.len() {
            tiled = tiled.expand_dims(0)?;
        }
        let rank = tiled.rank();
        for (axis, times) in (rank - repeats.len()..).zip(repeats) {
            if times.fixed() == Some(1) {
                continue;
            }
            let mut stretched = Vec::from_iter((0..=rank).map(Extent::Like));
            stretched[axis] = Extent::Exactly(times.clone());
            let mut merged =
                Vec::from_iter((0..=rank).filter(|&other| other != axis).map(Extent::Like));
            merged[axis] = Extent::Exactly(tiled.sizes().get(axis) * times);
            tiled = tiled
                .expand_dims(axis as isize)?
                .apply(Broadcast(stretched))?
                .apply(Reshape(merged))?;
        }
        Ok(tiled)
    }

    /// With `axis` reversed.
    pub fn flip(&self, axis: isize) -> Result<Self> {
        self.apply(Flip(self.shape().axis(axis)?))
    }

    /// The tensors joined along an axis that they have.
    pub fn concatenate(tensors: &[Self], axis: isize) -> Result<Self> {
        let Some(first) = tensors.first() else {
            bail!(Argument, "there are no tensors to join")
        };
        let dtype = tensors
            .iter()
            .fold(first.dtype(), |dtype, tensor| dtype.promote(tensor.dtype()));
        let tensors = tensors
            .iter()
            .map(|tensor| tensor.astype(dtype))
            .try_vec()?;
        first.engine().apply(
            Concatenate(first.shape().axis(axis)?),
            &tensors.iter().collect::<Vec<_>>(),
        )
    }

    /// Tensors of one shape joined along a new axis.
    pub fn stack(tensors: &[Self], axis: isize) -> Result<Self> {
        let mut expanded = Vec::with_capacity(tensors.len());
        for tensor in tensors {
            ensure!(
                tensor.shape() == tensors[0].shape(),
                Shape,
                "stack needs tensors of one shape, not {} and {}",
                tensors[0].shape(),
                tensor.shape()
            );
            expanded.push(tensor.expand_dims(axis)?);
        }
        Self::concatenate(&expanded, axis)
    }
}
