//! Picking parts of a tensor. An axis or an index counts from the end when it is negative.

use core::ops::{Bound, RangeBounds};

use crate::{
    dtype::DType,
    error::Result,
    op::{OneHot, Slice, Take},
    shape::{OPEN, Size},
    tensor::{Tensor, TensorExt},
};

impl Tensor {
    /// A copy of a range of `axis`. As in Python, negative bounds count from the end, and a range
    /// that reaches past an end stops there.
    ///
    /// ```
    /// # use nnscript_engine::prelude::*;
    /// let x = Engine::cpu().tensor([4], &[1, 2, 3, 4])?;
    /// assert_eq!(x.slice(0, -2..)?.to_vec::<i32>()?, [3, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn slice(&self, axis: isize, range: impl RangeBounds<isize>) -> Result<Self> {
        let after = |&i: &isize| {
            if i == -1 {
                isize::MAX
            } else {
                i.saturating_add(1)
            }
        };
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
        self.slice_sized(
            axis,
            start.into(),
            (stop != isize::MAX).then(|| stop.into()),
        )
    }

    /// [`slice`](Self::slice) with bounds that may be open. With no `stop`, it runs to the end.
    ///
    /// ```
    /// # use nnscript_engine::prelude::*;
    /// let engine = Engine::cpu();
    /// let x = engine.input([OPEN, 8], DType::F32)?;
    /// let table = engine.ones([512, 8], DType::F32)?;
    /// let positions = table.slice_sized(0, 0.into(), Some(x.size_of(1)?))?;
    /// assert_eq!(x.add(positions)?.sizes(), x.sizes());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn slice_sized(&self, axis: isize, start: Size, stop: Option<Size>) -> Result<Self> {
        self.apply(Slice {
            axis: self.shape().axis(axis)?,
            start,
            stop,
        })
    }

    /// A copy of one entry of `axis`, without that axis. A negative index counts from the end.
    pub fn index(&self, axis: isize, index: isize) -> Result<Self> {
        self.index_sized(axis, index.into())
    }

    /// [`index`](Self::index) with an index that may be open.
    pub fn index_sized(&self, axis: isize, index: Size) -> Result<Self> {
        let shape = self.shape();
        let at = shape.axis(axis)?;
        let Some(fixed) = index.fixed() else {
            return self.take(&self.engine().size_as_tensor(index)?, axis);
        };
        let len = shape[at] as i64;
        ensure!(
            shape[at] == OPEN || (-len..len).contains(&fixed),
            Argument,
            "index {index} is out of range for axis {at} of the shape {shape}"
        );
        let stop = (fixed != -1).then(|| &index + 1);
        self.slice_sized(axis, index, stop)?.without_axis(at)
    }

    /// The entries of `axis` that `indices` name, which may have any shape and any type.
    pub fn take(&self, indices: &Self, axis: isize) -> Result<Self> {
        self.apply_with(
            Take {
                axis: self.shape().axis(axis)?,
                from_end: true,
            },
            &[indices],
        )
    }

    /// The rows that `ids` name. Unlike an index, an id cannot be negative.
    pub fn lookup(&self, ids: &Self) -> Result<Self> {
        self.apply_with(
            Take {
                axis: self.shape().axis(0)?,
                from_end: false,
            },
            &[ids],
        )
    }

    /// The entries where `mask`, which has the shape of the leading axes, is true.
    pub fn masked(&self, mask: &Self) -> Result<Self> {
        let shape = self.shape();
        let leading = mask.shape();
        ensure!(
            shape.starts_with(&leading),
            Shape,
            "a mask of shape {leading} does not match the first axes of {shape}"
        );
        let flags = mask.to_vec::<bool>()?;
        ensure!(
            !shape.is_open(),
            Shape,
            "a mask cannot pick from a model's future data of shape {shape}";
            "multiply by the mask, or use where, which keep the shape"
        );
        let mut positions = (0..flags.len()).filter(|&position| flags[position]);
        let count = positions.clone().count();
        let next = |_| positions.next().unwrap_or_default() as f64;
        let positions = self.engine().tensor_from_fn([count], DType::I32, next)?;
        self.reshape_to(self.sizes().splice(0..mask.rank(), [flags.len()])?)?
            .take(&positions, 0)
    }

    /// Class ids as `float32` rows of `classes` zeros with a single one.
    pub fn one_hot(&self, classes: usize) -> Result<Self> {
        self.one_hot_sized(classes.into())
    }

    /// [`one_hot`](Self::one_hot) with a number of classes that may be open.
    pub fn one_hot_sized(&self, classes: Size) -> Result<Self> {
        self.apply(OneHot(classes))
    }
}
