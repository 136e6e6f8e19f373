//! Changing a tensor's shape, and picking or joining its parts. Only reshaping shares memory.
//!
//! An axis counts from the end when it is negative.

use alloc::{vec, vec::Vec};
use core::ops::{Bound, RangeBounds};

use super::{Storage, create::check_fits};
use crate::{
    DType, OPEN, Result, Shape, Tensor,
    op::{Broadcast, Concatenate, Flip, OneHot, Pad, Reshape, RowsAt, Size, Slice, Take, Transpose},
    order::TryVec,
    shape::position,
};

impl Tensor {
    /// The same elements in another shape. One size may be -1, for whatever fits.
    pub fn reshape(&self, shape: impl AsRef<[isize]>) -> Result<Self> {
        self.reshape_keeping(shape.as_ref().iter().copied().map(Some).collect::<Vec<_>>())
    }

    /// [`reshape`](Self::reshape), where `None` keeps the size that the axis has now, open or not.
    pub fn reshape_keeping(&self, shape: impl AsRef<[Option<isize>]>) -> Result<Self> {
        let sizes = shape.as_ref().iter().enumerate().map(|(axis, size)| match *size {
            None => self.shape().axis(axis as isize).map(Size::Like),
            Some(-1) => Ok(Size::Rest),
            Some(size @ 0..) => Ok(Size::Exactly(size as usize)),
            Some(size) => {
                bail!(Shape, "a shape cannot have the size {size}"; "only -1 stands for whatever fits")
            }
        });
        let sizes = sizes.try_vec()?;
        ensure!(
            sizes.iter().filter(|&&size| size == Size::Rest).count() <= 1,
            Shape,
            "only one size of a shape may be -1"
        );
        self.apply(Reshape(sizes))
    }

    pub(crate) fn reshape_to(&self, shape: Shape) -> Result<Self> {
        if shape == self.shape() {
            return Ok(self.clone());
        }
        self.apply(Reshape(shape.iter().copied().map(Size::Exactly).collect()))
    }

    /// All axes but the last as one.
    pub(crate) fn as_matrix(&self) -> Result<Self> {
        let [rows, columns, _] = self.shape().around(self.rank() - 1..self.rank());
        self.reshape_to(Shape::new([rows, columns])?)
    }

    /// All elements along one axis.
    pub fn flatten(&self) -> Result<Self> {
        self.reshape([-1])
    }

    /// Without any axis of size one.
    pub fn squeeze(&self) -> Result<Self> {
        self.apply(Reshape(
            (0..self.rank()).filter(|&axis| self.shape()[axis] != 1).map(Size::Like).collect(),
        ))
    }

    /// Without `axis`, which must have size one.
    pub fn squeeze_axis(&self, axis: isize) -> Result<Self> {
        let (shape, dropped) = (self.shape(), self.shape().axis(axis)?);
        ensure!(shape[dropped] == 1, Shape, "cannot squeeze axis {axis} of {shape}, as its size is not 1");
        self.without_axis(dropped)
    }

    fn without_axis(&self, dropped: usize) -> Result<Self> {
        self.apply(Reshape((0..self.rank()).filter(|&axis| axis != dropped).map(Size::Like).collect()))
    }

    /// With a new axis of size one, which is `axis` of the result.
    pub fn expand_dims(&self, axis: isize) -> Result<Self> {
        let Some(at) = position(axis, self.rank() + 1) else {
            bail!(Shape, "cannot add an axis at {axis} to the shape {}", self.shape());
        };
        let mut sizes: Vec<_> = (0..self.rank()).map(Size::Like).collect();
        sizes.insert(at, Size::Exactly(1));
        self.apply(Reshape(sizes))
    }

    /// With the axes in reverse order.
    pub fn transpose(&self) -> Result<Self> {
        self.apply(Transpose((0..self.rank()).rev().collect()))
    }

    /// With axis `order[i]` as axis `i`.
    pub fn permute(&self, order: impl AsRef<[isize]>) -> Result<Self> {
        self.apply(Transpose(
            order.as_ref().iter().map(|&axis| self.shape().axis(axis)).collect::<Result<_>>()?,
        ))
    }

    /// Applies `function`, which works on the last axis and keeps the shape, along `axis`.
    pub(super) fn along(&self, axis: isize, function: impl Fn(&Self) -> Result<Self>) -> Result<Self> {
        let axis = self.shape().axis(axis)?;
        if axis == self.rank() - 1 {
            return function(self);
        }
        let mut order: Vec<usize> = (0..self.rank()).collect();
        order.swap(axis, self.rank() - 1);
        function(&self.apply(Transpose(order.clone()))?)?.apply(Transpose(order))
    }

    /// Repeated to fill `shape`, as broadcasting would. An [`OPEN`] size stays as it is.
    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = Shape::new(shape)?;
        let sizes = shape.iter().enumerate().map(|(axis, &size)| match size {
            OPEN => self.shape().axis(axis as isize - shape.rank() as isize).map(Size::Like),
            _ => Ok(Size::Exactly(size)),
        });
        self.apply(Broadcast(sizes.collect::<Result<_>>()?))
    }

    /// With `[before, after]` entries of `value` added around each axis.
    pub fn pad(&self, widths: impl AsRef<[[usize; 2]]>, value: f64) -> Result<Self> {
        let (widths, shape) = (widths.as_ref(), self.shape());
        ensure!(
            widths.len() == shape.rank(),
            Shape,
            "padding the shape {shape} takes {} pairs of [before, after], not {}",
            shape.rank(),
            widths.len()
        );
        check_fits(value, self.dtype())?;
        let mut padded = widths.iter().enumerate().filter(|(_, width)| **width != [0, 0]);
        padded
            .try_fold(self.clone(), |x, (axis, &[before, after])| x.apply(Pad { axis, before, after, value }))
    }

    /// The whole tensor repeated `repeats[i]` times along each axis, as NumPy's `tile`.
    pub fn tile(&self, repeats: impl AsRef<[usize]>) -> Result<Self> {
        let (mut tiled, repeats) = (self.clone(), repeats.as_ref());
        while tiled.rank() < repeats.len() {
            tiled = tiled.expand_dims(0)?;
        }
        let rank = tiled.rank();
        for (axis, &times) in (rank - repeats.len()..).zip(repeats).filter(|(_, times)| **times != 1) {
            let mut stretched: Vec<_> = (0..=rank).map(Size::Like).collect();
            stretched[axis] = Size::Exactly(times);
            // "Whatever fits" could not be told from a tensor with no elements.
            let length = match tiled.shape()[axis] {
                OPEN => Size::Rest,
                known => Size::Exactly(known.saturating_mul(times).min(isize::MAX as usize)),
            };
            let merged =
                (0..rank).map(|i| if i == axis { length } else { Size::Like(i + usize::from(i > axis)) });
            tiled = tiled
                .expand_dims(axis as isize)?
                .apply(Broadcast(stretched))?
                .apply(Reshape(merged.collect()))?;
        }
        Ok(tiled)
    }

    /// With `axis` reversed.
    pub fn flip(&self, axis: isize) -> Result<Self> {
        self.apply(Flip(self.shape().axis(axis)?))
    }

    /// A copy of a range of `axis`. As in Python, negative bounds count from the end, and a range
    /// that reaches past an end stops there.
    ///
    /// ```
    /// # use nnscript_core::prelude::*;
    /// let x = Engine::cpu().tensor([4], &[1, 2, 3, 4])?;
    /// assert_eq!(x.slice(0, -2..)?.to_vec::<i32>()?, [3, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn slice(&self, axis: isize, range: impl RangeBounds<isize>) -> Result<Self> {
        let after = |&i: &isize| if i == -1 { isize::MAX } else { i.saturating_add(1) };
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(start) => after(start),
            Bound::Unbounded => 0,
        };
        let stop = match range.end_bound() {
            Bound::Included(last) => after(last),
            Bound::Excluded(&stop) => stop,
            Bound::Unbounded => isize::MAX,
        };
        self.apply(Slice { axis: self.shape().axis(axis)?, start, stop })
    }

    /// A copy of one entry of `axis`, without that axis. A negative index counts from the end.
    pub fn index(&self, axis: isize, index: isize) -> Result<Self> {
        let (shape, at) = (self.shape(), self.shape().axis(axis)?);
        ensure!(
            position(index, shape[at]).is_some(),
            Argument,
            "index {index} is out of range for axis {at} of the shape {shape}"
        );
        self.slice(axis, index..=index)?.without_axis(at)
    }

    /// The entries of `axis` that `indices` name, which may have any shape and any type.
    pub fn take(&self, indices: &Self, axis: isize) -> Result<Self> {
        self.apply_with(Take { axis: self.shape().axis(axis)?, from_end: true }, &[indices])
    }

    /// The rows that `ids` name. Unlike an index, an id cannot be negative.
    pub fn lookup(&self, ids: &Self) -> Result<Self> {
        self.apply_with(Take { axis: self.shape().axis(0)?, from_end: false }, &[ids])
    }

    /// `count` rows, starting where the one-element tensor `start` says. A plan uses this to walk
    /// through data without the host's help.
    #[doc(hidden)]
    pub fn rows_at(&self, start: &Self, count: usize) -> Result<Self> {
        self.apply_with(RowsAt(count), &[start])
    }

    /// The entries where `mask`, which has the shape of the leading axes, is true.
    pub fn masked(&self, mask: &Self) -> Result<Self> {
        let (shape, leading) = (self.shape(), mask.shape());
        ensure!(
            shape.starts_with(&leading),
            Shape,
            "a mask of shape {leading} does not match the first axes of {shape}"
        );
        self.take_flat(mask.rank(), &mask.true_positions()?)
    }

    /// The row-major positions of the elements that are true or not zero, as `int32`.
    pub(crate) fn true_positions(&self) -> Result<Self> {
        let flags = self.to_vec::<bool>()?;
        let mut positions = (0..flags.len()).filter(|&position| flags[position]);
        let count = positions.clone().count();
        self.engine().tensor_from_fn([count], DType::I32, |_| positions.next().unwrap_or_default() as f64)
    }

    /// Takes from the first `axes` axes as if they were one.
    fn take_flat(&self, axes: usize, positions: &Self) -> Result<Self> {
        ensure!(!self.shape().is_open(), Shape, "a mask cannot pick from a model's future data of shape {}", self.shape();
            "multiply by the mask, or use where, which keep the shape");
        let [_, rows, _] = self.shape().around(0..axes);
        self.reshape_to(self.shape().splice(0..axes, &[rows])?)?.take(positions, 0)
    }

    /// A copy in which the rows that `indices` name are `values`, broadcast to fit.
    /// Where an index repeats, its last value wins.
    pub fn with_rows(&self, indices: &Self, values: &Self) -> Result<Self> {
        let (engine, shape) = (self.engine(), self.shape());
        let rows = shape[shape.axis(0)?];
        self.buffer()?;
        let replaced = engine.arange(0.0, rows as f64, 1.0, DType::I32)?.take(indices, 0)?.to_vec::<i32>()?;
        let values = values.astype(self.dtype())?.broadcast_to(shape.splice(0..1, &indices.shape())?)?;
        let values = values.reshape_to(shape.with(0, replaced.len())?)?;
        let mut sources: Vec<usize> = (0..rows).collect();
        replaced.iter().zip(rows..).for_each(|(&row, source)| sources[row as usize] = source);
        let sources = engine.tensor_from_fn([rows], DType::I32, |row| sources[row] as f64)?;
        Self::concatenate(&[self.clone(), values], 0)?.take(&sources, 0)
    }

    /// Replaces rows with those of `values`, where a row is all that lies beyond the first `axes` axes, and
    /// `rows` are row-major positions among those. `values` is broadcast to `picked` followed by a row's shape.
    ///
    /// Only the rows are written if nothing else can see the tensor, and other handles keep the old values.
    #[doc(hidden)]
    pub fn set_rows(&mut self, axes: usize, rows: &[usize], picked: Shape, values: &Self) -> Result<()> {
        let engine = self.engine().clone();
        let shape = self.shape();
        let [_, row_count, row_size] = shape.around(0..axes);
        assert!(picked.size() == rows.len() && rows.iter().all(|&row| row < row_count));
        engine.check_owns(values.engine())?;
        self.buffer()?;
        let values = values.astype(self.dtype())?.broadcast_to(shape.splice(0..axes, &picked)?)?;

        if engine.is_following_operations() || values.buffer().is_err() {
            let indices = engine.tensor_from_fn(picked, DType::I32, |index| rows[index] as f64)?;
            let as_rows = self.reshape_to(shape.splice(0..axes, &[row_count])?)?;
            *self = as_rows.with_rows(&indices, &values)?.reshape_to(shape)?;
            return Ok(());
        }
        let target = if self.is_only_handle() {
            self.buffer()?.clone()
        } else {
            self.stop_gradient()?.buffer()?.clone()
        };
        let row_bytes = row_size * self.dtype().size();
        let mut done = 0;
        for run in rows.chunk_by(|row, next| row + 1 == *next) {
            target.copy_from(
                run[0] * row_bytes,
                values.buffer()?,
                done * row_bytes,
                run.len() * row_bytes,
            )?;
            done += run.len();
        }
        let changed = Self::new(&engine, self.spec(), Storage::Buffer(target));
        #[cfg(feature = "nn")]
        let changed = crate::nn::lineage::lost_if_any([self, &values], changed);
        *self = changed;
        Ok(())
    }

    /// Class ids as `float32` rows of `classes` zeros with a single one.
    pub fn one_hot(&self, classes: usize) -> Result<Self> {
        self.apply(OneHot(classes))
    }

    /// The tensors joined along an axis that they have.
    pub fn concatenate(tensors: &[Self], axis: isize) -> Result<Self> {
        let Some(first) = tensors.first() else { bail!(Argument, "there are no tensors to join") };
        let dtype = tensors.iter().fold(first.dtype(), |dtype, tensor| dtype.promote(tensor.dtype()));
        let tensors = tensors.iter().map(|tensor| tensor.astype(dtype)).try_vec()?;
        first.engine().apply(Concatenate(first.shape().axis(axis)?), &tensors.iter().collect::<Vec<_>>())
    }

    /// Tensors of one shape joined along a new axis.
    pub fn stack(tensors: &[Self], axis: isize) -> Result<Self> {
        let mut expanded = vec![];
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
