//! Walking the positions of a strided view without dividing at each one.

use crate::shape::MAX_RANK;

/// Sizes and strides, innermost first, with adjacent axes merged where they are contiguous. There
/// is always at least one axis.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Axes {
    pub rank: usize,
    pub sizes: [usize; MAX_RANK],
    pub strides: [isize; MAX_RANK],
}

impl Axes {
    /// From sizes and strides that are outermost first.
    pub fn new(axes: impl DoubleEndedIterator<Item = (usize, isize)>) -> Self {
        let mut merged = Self {
            rank: 0,
            sizes: [1; MAX_RANK],
            strides: [1; MAX_RANK],
        };
        for (size, stride) in axes.rev().filter(|&(size, _)| size != 1) {
            match merged.rank.checked_sub(1) {
                Some(last) if merged.strides[last] * merged.sizes[last] as isize == stride => {
                    merged.sizes[last] *= size
                }
                _ => {
                    merged.sizes[merged.rank] = size;
                    merged.strides[merged.rank] = stride;
                    merged.rank += 1;
                }
            }
        }
        Self {
            rank: merged.rank.max(1),
            ..merged
        }
    }

    /// An odometer at a row-major position. No size may be zero.
    #[inline]
    pub fn at(&self, mut position: usize) -> Odometer<'_> {
        let mut odometer = Odometer {
            axes: self,
            index: [0; MAX_RANK],
            offset: 0,
        };
        for axis in 0..self.rank {
            odometer.index[axis] = position % self.sizes[axis];
            position /= self.sizes[axis];
            odometer.offset += odometer.index[axis] as isize * self.strides[axis];
        }
        odometer
    }
}

pub(in crate::cpu) struct Odometer<'a> {
    axes: &'a Axes,
    pub index: [usize; MAX_RANK],
    pub offset: isize,
}

impl Odometer<'_> {
    /// The positions left on the innermost axis.
    #[inline(always)]
    pub fn run(&self) -> usize {
        self.axes.sizes[0] - self.index[0]
    }

    /// Moves on by at most [`run`](Self::run) positions.
    #[inline(always)]
    pub fn advance(&mut self, mut by: usize) {
        for axis in 0..self.axes.rank {
            let size = self.axes.sizes[axis];
            let stride = self.axes.strides[axis];
            self.index[axis] += by;
            self.offset += by as isize * stride;
            if self.index[axis] < size {
                return;
            }
            self.index[axis] = 0;
            self.offset -= size as isize * stride;
            by = 1;
        }
    }

    /// Fills `to` from the next positions of the view at `base`.
    ///
    /// # Safety
    /// The next `to.len()` positions must be inside the tensor at `base`.
    #[inline(always)]
    pub unsafe fn gather<T: Copy, U: Copy>(
        &mut self,
        base: *const T,
        mut to: &mut [U],
        convert: impl Fn(T) -> U,
    ) {
        while !to.is_empty() {
            let (now, rest) = to.split_at_mut(self.run().min(to.len()));
            // SAFETY: `now` ends within the innermost axis, so each offset is one of the positions
            // that the caller guarantees.
            unsafe {
                let from = base.offset(self.offset);
                match self.axes.strides[0] {
                    0 => now.fill(convert(*from)),
                    1 => now
                        .iter_mut()
                        .enumerate()
                        .for_each(|(i, to)| *to = convert(*from.add(i))),
                    stride => now
                        .iter_mut()
                        .zip(0..)
                        .for_each(|(to, i)| *to = convert(*from.offset(i * stride))),
                }
            }
            self.advance(now.len());
            to = rest;
        }
    }
}
