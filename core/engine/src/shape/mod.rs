//! Shapes: as plain numbers in a [`Shape`], and with expressions for the open ones in [`Sizes`].

mod polynomial;
mod size;
mod sizes;
#[cfg(test)]
mod tests;

use alloc::vec::Vec;
use core::{
    fmt,
    ops::{Deref, Range},
};

pub(crate) use polynomial::Unknown;
pub use size::{Arithmetic, Expression, Size};
pub use sizes::{IntoSizes, Sizes, TensorType};

use crate::{dtype::DType, error::Result};

/// Marks a size that is not known yet, such as the batch size of a model's input. It prints as
/// `()`.
///
/// It is no number, and using it as one is an error. To compute with such a size, ask for
/// [`Tensor::size_of`](crate::Tensor::size_of).
pub const OPEN: usize = usize::MAX;

pub(crate) const MAX_RANK: usize = 6;

/// The sizes of a tensor's axes, outermost first. It derefs to `[usize]`.
#[derive(Clone, Copy, PartialEq, Eq, Default)]
pub struct Shape {
    rank: u8,
    sizes: [usize; MAX_RANK],
}

impl Shape {
    /// The shape of a single number.
    pub const SCALAR: Self = Self {
        rank: 0,
        sizes: [0; MAX_RANK],
    };

    /// Fails if there are more than six axes, or more elements than memory can address.
    pub fn new(sizes: impl AsRef<[usize]>) -> Result<Self> {
        Self::checked(sizes.as_ref())
    }

    fn checked(sizes: &[usize]) -> Result<Self> {
        let rank = sizes.len();
        ensure!(
            rank <= MAX_RANK,
            Shape,
            "a tensor has at most {MAX_RANK} axes, but this one would have {rank}"
        );
        let mut shape = Self {
            rank: rank as u8,
            ..Self::SCALAR
        };
        shape.sizes[..rank].copy_from_slice(sizes);
        // Zeros count as ones, so that every partial product fits as well.
        let mut known = sizes.iter().filter(|&&size| size != OPEN);
        let elements = known.try_fold(1usize, |product, &size| product.checked_mul(size.max(1)));
        ensure!(
            elements.is_some_and(|n| n <= usize::MAX / 8),
            Shape,
            "the shape {shape} has too many elements to address"
        );
        Ok(shape)
    }

    /// One axis of as many elements as this has.
    pub(crate) fn flat(&self) -> Self {
        let mut sizes = [0; MAX_RANK];
        sizes[0] = self.size();
        Self { rank: 1, sizes }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.rank.into()
    }

    /// The number of elements, or [`OPEN`] if any size is.
    pub fn size(&self) -> usize {
        product(self)
    }

    /// Whether any size is [`OPEN`].
    pub fn is_open(&self) -> bool {
        self.contains(&OPEN)
    }

    /// The position of `axis`, which counts from the end when negative.
    pub fn axis(&self, axis: isize) -> Result<usize> {
        position(axis, self.rank())
            .ok_or_else(|| error!(Shape, "the shape {self} has no axis {axis}"))
    }

    /// This shape with `axes` replaced by `sizes`.
    ///
    /// # Panics
    /// If it does not have those axes.
    pub fn splice(&self, axes: Range<usize>, sizes: &[usize]) -> Result<Self> {
        Self::new([&self[..axes.start], sizes, &self[axes.end..]].concat())
    }

    /// This shape with another size on one axis.
    pub fn with(&self, axis: usize, size: usize) -> Result<Self> {
        ensure!(
            axis < self.rank(),
            Shape,
            "the shape {self} has no axis {axis}"
        );
        let mut sizes = self.sizes;
        sizes[axis] = size;
        Self::new(&sizes[..self.rank()])
    }

    /// The numbers of elements before, within and after `axes`, each of which may be [`OPEN`].
    ///
    /// # Panics
    /// If it does not have those axes.
    pub fn around(&self, axes: Range<usize>) -> [usize; 3] {
        [&self[..axes.start], &self[axes.clone()], &self[axes.end..]].map(product)
    }

    /// The distance between neighbours on each axis of `over`, when this shape is broadcast to it.
    pub fn strides_over(&self, over: &[usize]) -> Vec<usize> {
        let mut strides = alloc::vec![0; over.len()];
        let mut step = 1;
        for (stride, &size) in strides.iter_mut().rev().zip(self.iter().rev()) {
            *stride = if size == 1 { 0 } else { step };
            step *= size;
        }
        strides
    }
}

fn product(sizes: &[usize]) -> usize {
    let mut product = 1;
    for &size in sizes {
        if size == OPEN {
            return OPEN;
        }
        product *= size;
    }
    product
}

/// Refuses [`OPEN`] as a float, alone or with a small factor, and the reciprocals of those. They
/// are what a host gets by computing with an open size in [`Shape`].
pub(crate) fn refuse_open_as_number(value: f64) -> Result<()> {
    // The host may have computed in `f32`.
    let is_whole = |factor: f64, most: f64| {
        let nearest = libm::round(factor);
        (1.0..=most).contains(&nearest) && libm::fabs(factor - nearest) <= 2e-7 * nearest
    };
    let magnitude = libm::fabs(value);
    let open = OPEN as f64;
    // With 32-bit sizes, such numbers are ordinary ones, and only `OPEN` itself stands out.
    let is_open = if usize::BITS < 64 {
        magnitude == open
    } else {
        // These stop short of the usual constants, such as `i64::MAX` and the epsilon of `f64`.
        is_whole(magnitude / open, 4096.0)
            || is_whole(1.0 / (magnitude * open), 4096.0)
            || is_whole(magnitude * open, 16.0)
    };
    ensure!(
        !is_open,
        Argument,
        "the open size OPEN is no number, but {value:e} was computed from it";
        "take the size from Tensor::size_of, which works in arithmetic and beside a tensor"
    );
    Ok(())
}

/// Where `index` falls among `len` items, counting from the end when negative.
pub(crate) fn position(index: isize, len: usize) -> Option<usize> {
    if index < 0 {
        len.checked_sub(index.unsigned_abs())
    } else {
        Some(index as usize).filter(|&i| i < len)
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.sizes[..self.rank()]
    }
}

impl AsRef<[usize]> for Shape {
    fn as_ref(&self) -> &[usize] {
        self
    }
}

impl<const N: usize> PartialEq<[usize; N]> for Shape {
    fn eq(&self, sizes: &[usize; N]) -> bool {
        **self == *sizes
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[")?;
        for (axis, &size) in self.iter().enumerate() {
            f.write_str(if axis == 0 { "" } else { ", " })?;
            if size == OPEN {
                f.write_str("()")
            } else {
                write!(f, "{size}")
            }?;
        }
        f.write_str("]")
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A shape and an element type: all that is known of a tensor before it is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    /// The sizes of the axes.
    pub shape: Shape,
    /// The type of the elements.
    pub dtype: DType,
}

impl Spec {
    /// Fails if a size is [`OPEN`], or as [`Shape::new`] does.
    pub fn new(shape: impl AsRef<[usize]>, dtype: DType) -> Result<Self> {
        let shape = Shape::new(shape)?;
        ensure!(
            !shape.is_open(),
            Shape,
            "a tensor cannot have the open size () in its shape {shape}";
            "only a model's Input leaves sizes open"
        );
        Ok(Self { shape, dtype })
    }

    /// The memory that such a tensor takes.
    pub fn bytes(&self) -> usize {
        self.shape.size().saturating_mul(self.dtype.size())
    }

    /// A single number of this type.
    pub fn scalar(dtype: DType) -> Self {
        Self {
            shape: Shape::SCALAR,
            dtype,
        }
    }

    /// The same type with another shape.
    #[must_use]
    pub fn with_shape(self, shape: Shape) -> Self {
        Self { shape, ..self }
    }

    /// The same shape with another type.
    #[must_use]
    pub fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.dtype, self.shape)
    }
}
