//! Shapes whose open sizes know what they stand for. Every shape rule computes with these.

use alloc::{rc::Rc, vec::Vec};
use core::{fmt, ops::Range};

use super::{MAX_RANK, OPEN, Shape, Size, Spec, Unknown};
use crate::{dtype::DType, error::Result};

/// The [`Size`] of each axis of a tensor.
///
/// ```
/// # use nnscript_engine::{DType, Engine, OPEN};
/// let engine = Engine::cpu();
/// let x = engine.input([OPEN, 4], DType::F32)?;
/// let shorter = x.slice(1, 1..)?;
/// assert_eq!(engine.ones(shorter.sizes(), DType::F32)?.sizes(), shorter.sizes());
/// # Ok::<(), nnscript_engine::Error>(())
/// ```
#[derive(Clone, Default, PartialEq)]
pub struct Sizes {
    shape: Shape,
    /// Every size, unless all are fixed.
    open: Option<Rc<[Size]>>,
}

/// What is accepted as a shape: [`Sizes`], or any array of `usize`.
///
/// In an array, [`OPEN`] takes its meaning from the model that it ends up in: the size that it is
/// combined with, or else the batch size on the first axis and the model's only open length on any
/// other. If the model has several lengths, that is an error.
pub trait IntoSizes {
    /// Fails as [`Shape::new`] does.
    fn into_sizes(self) -> Result<Sizes>;
}

impl<T: AsRef<[usize]>> IntoSizes for T {
    fn into_sizes(self) -> Result<Sizes> {
        Sizes::from_numbers(self.as_ref())
    }
}

impl IntoSizes for Sizes {
    fn into_sizes(self) -> Result<Sizes> {
        Ok(self)
    }
}

impl IntoSizes for &Sizes {
    fn into_sizes(self) -> Result<Sizes> {
        Ok(self.clone())
    }
}

impl Sizes {
    /// Fails if a size is negative, or as [`Shape::new`] does.
    pub fn new(sizes: impl IntoIterator<Item: Into<Size>>) -> Result<Self> {
        Self::collect(&mut sizes.into_iter().map(Into::into))
    }

    fn collect(sizes: &mut dyn Iterator<Item = Size>) -> Result<Self> {
        let mut shown = [0; MAX_RANK];
        let mut rank = 0;
        // Stays empty, and so unallocated, until there is an open size.
        let mut all = Vec::new();
        while let Some(size) = sizes.next() {
            ensure!(
                rank < MAX_RANK,
                Shape,
                "a tensor has at most {MAX_RANK} axes, but this one would have {}",
                rank + 1 + sizes.count()
            );
            ensure!(
                size.nominal().is_none_or(|size| size >= 0),
                Shape,
                "a shape cannot have the size {size}"
            );
            shown[rank] = size.shown();
            if size.fixed().is_none() || !all.is_empty() {
                all.extend(shown[all.len()..rank].iter().copied().map(Size::from));
                all.push(size);
            }
            rank += 1;
        }
        let open = (!all.is_empty()).then(|| all.into());
        Ok(Self {
            shape: Shape::new(&shown[..rank])?,
            open,
        })
    }

    fn from_numbers(numbers: &[usize]) -> Result<Self> {
        Self::with_variables(Shape::new(numbers)?, |axis| Unknown::Unnamed {
            is_first_axis: axis == 0,
        })
    }

    /// `shape`, with a new variable for each open size.
    pub(crate) fn with_variables(shape: Shape, unknown: fn(usize) -> Unknown) -> Result<Self> {
        if !shape.is_open() {
            return Ok(Self::fixed(shape));
        }
        let size = |axis| match shape[axis] {
            OPEN => Size::variable(unknown(axis)),
            fixed => fixed.into(),
        };
        Self::new((0..shape.rank()).map(size))
    }

    /// For a shape that is known not to be open.
    pub(crate) fn fixed(shape: Shape) -> Self {
        debug_assert!(!shape.is_open());
        Self { shape, open: None }
    }

    /// As plain numbers, with [`OPEN`] for each size that has no [nominal](Size::nominal) value.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.rank()
    }

    /// Whether no size depends on an open one.
    pub fn is_fixed(&self) -> bool {
        self.open.is_none()
    }

    /// The size of one axis.
    ///
    /// # Panics
    /// If it has no such axis.
    pub fn get(&self, axis: usize) -> Size {
        match &self.open {
            Some(sizes) => sizes[axis].clone(),
            None => self.shape[axis].into(),
        }
    }

    /// The size of each axis.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Size> + ExactSizeIterator {
        self.of(0..self.rank())
    }

    /// The sizes of some axes, which it must have.
    pub fn of(
        &self,
        axes: Range<usize>,
    ) -> impl DoubleEndedIterator<Item = Size> + ExactSizeIterator {
        axes.map(|axis| self.get(axis))
    }

    /// The product of the sizes of some axes, which it must have.
    pub fn product(&self, axes: Range<usize>) -> Size {
        self.of(axes).fold(1.into(), |product, size| product * size)
    }

    /// The number of elements.
    pub fn elements(&self) -> Size {
        self.product(0..self.rank())
    }

    /// With `axes`, which it must have, replaced by `sizes`.
    pub fn splice(
        &self,
        axes: Range<usize>,
        sizes: impl IntoIterator<Item: Into<Size>>,
    ) -> Result<Self> {
        self.splice_sizes(axes, &mut sizes.into_iter().map(Into::into))
    }

    fn splice_sizes(
        &self,
        axes: Range<usize>,
        sizes: &mut dyn Iterator<Item = Size>,
    ) -> Result<Self> {
        Self::collect(
            &mut self
                .of(0..axes.start)
                .chain(sizes)
                .chain(self.of(axes.end..self.rank())),
        )
    }

    /// With another size on one axis, which it must have.
    pub fn with(&self, axis: usize, size: impl Into<Size>) -> Result<Self> {
        self.splice(axis..axis + 1, [size.into()])
    }

    /// Without `axes`, which it must have.
    pub fn without(&self, axes: Range<usize>) -> Result<Self> {
        self.splice_sizes(axes, &mut core::iter::empty())
    }

    /// Whether it has the rank of `other`, and each size [may equal](Size::may_equal) the other's.
    pub fn may_equal(&self, other: &Self) -> bool {
        self.rank() == other.rank() && self.may_start_with(other)
    }

    /// The same for as many of its first axes as `leading` has.
    pub fn may_start_with(&self, leading: &Self) -> bool {
        leading.rank() <= self.rank()
            && (0..leading.rank()).all(|axis| self.get(axis).may_equal(&leading.get(axis)))
    }

    /// NumPy's broadcast of two shapes, or `None` if they have none.
    pub fn broadcast(&self, other: &Self) -> Option<Result<Self>> {
        let (long, short) = if self.rank() >= other.rank() {
            (self, other)
        } else {
            (other, self)
        };
        if short.rank() == 0 || short == long {
            return Some(Ok(long.clone()));
        }
        let added = long.rank() - short.rank();
        let size = |axis: usize| {
            let own = long.get(axis);
            let Some(other) = axis.checked_sub(added).map(|axis| short.get(axis)) else {
                return Some(own);
            };
            match (own.nominal(), other.nominal()) {
                (_, Some(1)) => Some(own),
                (Some(1), _) => Some(other),
                _ => common(own, other),
            }
        };
        let is_possible = (added..long.rank()).all(|axis| size(axis).is_some());
        is_possible.then(|| Self::new((0..long.rank()).filter_map(size)))
    }

    /// The better known of each pair of sizes, if they all may be equal.
    pub(crate) fn common(&self, other: &Self) -> Option<Result<Self>> {
        let sizes = self
            .iter()
            .zip(other.iter())
            .filter_map(|(a, b)| common(a, b));
        self.may_equal(other).then(|| Self::new(sizes))
    }
}

/// The better known of two sizes that have to be equal, if they may be.
fn common(a: Size, b: Size) -> Option<Size> {
    let vagueness = |size: &Size| match size.as_variable() {
        _ if size.fixed().is_some() => 0,
        _ if size.nominal().is_some() => 1,
        Some(Unknown::InputAxis { .. } | Unknown::Result) => 2,
        None => 3,
        Some(Unknown::Unnamed { .. } | Unknown::TooComplex) => 4,
    };
    a.may_equal(&b)
        .then(|| if vagueness(&b) < vagueness(&a) { b } else { a })
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.shape, f)
    }
}

impl fmt::Debug for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A [`Spec`] whose open sizes know what they stand for.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorType {
    /// The sizes of the axes.
    pub sizes: Sizes,
    /// The type of the elements.
    pub dtype: DType,
}

impl TensorType {
    /// That of an input, each of whose open sizes is independent of all others.
    pub fn of_input(spec: Spec) -> Result<Self> {
        let sizes = Sizes::with_variables(spec.shape, |axis| Unknown::InputAxis {
            is_batch: axis == 0,
        })?;
        Ok(Self {
            sizes,
            dtype: spec.dtype,
        })
    }

    /// For a spec that is known not to be open.
    pub(crate) fn fixed(spec: Spec) -> Self {
        Self {
            sizes: Sizes::fixed(spec.shape),
            dtype: spec.dtype,
        }
    }

    /// The sizes as plain numbers.
    pub fn shape(&self) -> Shape {
        self.sizes.shape
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.sizes.rank()
    }

    /// With the sizes as plain numbers.
    pub fn spec(&self) -> Spec {
        Spec {
            shape: self.sizes.shape,
            dtype: self.dtype,
        }
    }

    /// The same element type with other sizes.
    #[must_use]
    pub fn with_sizes(&self, sizes: Sizes) -> Self {
        Self {
            sizes,
            dtype: self.dtype,
        }
    }

    /// The same sizes with another element type.
    #[must_use]
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self {
            sizes: self.sizes.clone(),
            dtype,
        }
    }
}
