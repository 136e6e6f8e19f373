//! Mixed precision: operands that are stored as `bfloat16`. Kernels convert them to `f32` a block at a
//! time, unless they work in [`pairs`](super::pairs).

use half::bf16;

use super::{
    Isa,
    matmul::panel::Matrix,
    simd::{MAX_LANES, Vector},
    slice_at, slice_at_mut,
};
use crate::{backend::Address, dtype::DType, shape::Spec};

/// Whether an operand is `float32` or `bfloat16`, and whether it can be read in place.
#[derive(Clone, Copy)]
pub(super) struct FloatFormat {
    pub is_bf16: bool,
    /// Whether blocks are copied to scratch first: to convert them, or to make strided rows
    /// contiguous.
    pub is_copied: bool,
}

impl FloatFormat {
    pub const FLOAT32: Self = Self {
        is_bf16: false,
        is_copied: false,
    };

    pub fn of(spec: Spec) -> Self {
        let is_bf16 = spec.dtype == DType::BF16;
        Self {
            is_bf16,
            is_copied: is_bf16,
        }
    }

    /// The floats of scratch needed to copy `len` elements.
    pub fn scratch_len(self, len: usize) -> usize {
        if self.is_copied {
            super::padded(len + MAX_LANES)
        } else {
            0
        }
    }

    /// The size of an element.
    pub fn bytes(self) -> usize {
        if self.is_bf16 {
            size_of::<bf16>()
        } else {
            size_of::<f32>()
        }
    }

    /// The address of element `index`.
    pub fn at(self, base: Address, index: usize) -> Address {
        base.wrapping_add(index * self.bytes())
    }

    /// Fills `to` with the elements at `from`.
    ///
    /// # Safety
    /// `from` must point to at least `to.len()` elements of this format.
    pub unsafe fn read(self, isa: Isa, from: Address, to: &mut [f32]) {
        // SAFETY: the caller guarantees `to.len()` elements at `from`, of the type that each branch
        // reads.
        unsafe {
            if !self.is_bf16 {
                return to.copy_from_slice(slice_at(from.cast(), 0, to.len()));
            }
            let from = slice_at(from.cast::<bf16>(), 0, to.len());
            dispatch!(isa, V => to.iter_mut().zip(from).for_each(|(to, from)| *to = from.to_f32()));
        }
    }

    /// The `[rows, columns]` at `first` as floats: where they lie, or copied into `scratch`.
    /// One of the `steps` between rows and between columns is 1.
    ///
    /// # Safety
    /// The block must be inside the operand. `scratch` must hold [`scratch_len`](Self::scratch_len)
    /// of `rows * columns` floats that no other thread uses.
    pub unsafe fn matrix(
        self,
        isa: Isa,
        first: Address,
        [row_step, column_step]: [usize; 2],
        [rows, columns]: [usize; 2],
        scratch: *mut f32,
    ) -> Matrix {
        if !self.is_copied || rows * columns == 0 {
            return Matrix {
                first: first.cast(),
                row_step,
                column_step,
            };
        }
        let (lines, len, step, [row_step, column_step]) = match column_step {
            1 => (rows, columns, row_step, [columns, 1]),
            _ => (columns, rows, column_step, [1, rows]),
        };
        let (lines, len) = if step == len {
            (1, lines * len)
        } else {
            (lines, len)
        };
        // SAFETY: the caller guarantees that the block is readable. The copy writes `rows *
        // columns` floats and at most one vector more, which `scratch_len` allows for.
        unsafe {
            if self.is_bf16 {
                (0..lines).for_each(|line| {
                    self.read(
                        isa,
                        self.at(first, line * step),
                        slice_at_mut(scratch, line * len, len),
                    )
                });
            } else {
                // The rows are too short to be worth a `memcpy` each. A row's last vector may write
                // past its end, and the next row overwrites that.
                dispatch!(isa, V => for line in 0..lines {
                    let from = first.cast::<f32>().add(line * step);
                    let to = scratch.add(line * len);
                    for place in (0..len).step_by(V::LANES) {
                        V::load_some(from.add(place), len - place).store(to.add(place));
                    }
                });
            }
        }
        Matrix {
            first: scratch,
            row_step,
            column_step,
        }
    }
}

pub(super) fn round_to_bf16(isa: Isa, from: &[f32], to: &mut [bf16]) {
    dispatch!(isa, V => to.iter_mut().zip(from).for_each(|(to, &from)| *to = bf16::from_f32(from)));
}
