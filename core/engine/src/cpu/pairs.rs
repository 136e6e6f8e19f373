//! Operands for the processor's dot products of `bfloat16`, which do twice the work of a multiply-add.
//!
//! Two values that are neighbours along the depth of a GEMM share one 32-bit word. Everything else treats such a word
//! as a float, so the same tiling and packing serve, over half the depth:
//!
//! ```text
//!  a0 a1 a2 a3 a4   ->   (a0 a1) (a2 a3) (a4 0)
//! ```

use super::{
    Isa, matmul::panel::Matrix, mixed_precision::FloatFormat, simd::Vector, slice_at, slice_at_mut,
};
use crate::{
    backend::{Address, OpCall},
    dtype::DType,
};

/// A shorter sum, or a narrower result, gains less than converting its operands costs.
pub(super) const MIN_DEPTH: usize = 32;
pub(super) const MIN_COLUMNS: usize = 16;

/// Whether a GEMM of `call` with this depth and these columns is computed in pairs, which rounds both operands.
pub(super) fn suits(isa: Isa, call: &OpCall, depth: usize, columns: usize) -> bool {
    let may_round =
        call.is_mixed_precision || call.inputs.iter().any(|input| input.dtype == DType::BF16);
    isa.has_pairs() && may_round && depth >= MIN_DEPTH && columns >= MIN_COLUMNS
}

impl FloatFormat {
    /// The `[rows, depth]` at `first` as rows of pairs: where they lie, or converted into `scratch`. One of the
    /// `steps` between rows and along the depth is 1.
    ///
    /// # Safety
    /// The processor has pairs, and the block must be inside the operand. `scratch` must hold `rows` times half of
    /// `depth`, rounded up, in floats that no other thread uses.
    pub unsafe fn pairs(
        self,
        isa: Isa,
        first: Address,
        [row_step, depth_step]: [usize; 2],
        [rows, depth]: [usize; 2],
        scratch: *mut f32,
    ) -> Matrix {
        let words = depth.div_ceil(2);
        let matrix = |first, row_step, column_step| Matrix {
            first,
            row_step,
            column_step,
        };
        let is_aligned = (row_step | depth).is_multiple_of(2) && first.cast::<f32>().is_aligned();
        if self.is_bf16 && depth_step == 1 && is_aligned {
            return matrix(first.cast::<f32>().cast_const(), row_step / 2, 1);
        }
        // SAFETY: each line lies inside the block, and goes to its own part of the scratch.
        unsafe {
            if depth_step == 1 {
                dispatch!(isa, V => for row in 0..rows {
                    self.narrow_line::<V>(self.at(first, row * row_step), depth, scratch.add(row * words));
                });
                return matrix(scratch.cast_const(), words, 1);
            }
            dispatch!(isa, V => for word in 0..words {
                let line = |step: usize| self.at(first, step * depth_step);
                let second = (2 * word + 1 < depth).then(|| line(2 * word + 1));
                self.interleave_lines::<V>(line(2 * word), second, rows, scratch.add(word * rows));
            });
            matrix(scratch.cast_const(), 1, rows)
        }
    }

    /// Pairs each of `len` neighbouring elements with the next.
    ///
    /// # Safety
    /// The processor has pairs, `from` has `len` elements, and `to` has room for their pairs.
    #[inline(always)]
    unsafe fn narrow_line<V: Vector>(self, from: Address, len: usize, to: *mut f32) {
        // SAFETY: the loads and stores are clipped to the lengths that the caller guarantees.
        unsafe {
            if self.is_bf16 {
                let to = slice_at_mut(to.cast::<u16>(), 0, len.next_multiple_of(2));
                to[..len].copy_from_slice(slice_at(from.cast(), 0, len));
                return to[len..].fill(0);
            }
            for place in (0..len).step_by(2 * V::LANES) {
                let from = from.cast::<f32>().add(place);
                let left = len - place;
                let second =
                    V::load_some(from.wrapping_add(V::LANES), left.saturating_sub(V::LANES));
                V::load_some(from, left)
                    .narrow(second)
                    .store_some(to.add(place / 2), left.div_ceil(2));
            }
        }
    }

    /// Pairs each of `len` elements with the one at the same place in `second`, or with zero.
    ///
    /// # Safety
    /// The processor has pairs, each line has `len` elements, and `to` has room for as many floats. It may be `first`,
    /// if that is `float32`.
    #[inline(always)]
    pub unsafe fn interleave_lines<V: Vector>(
        self,
        first: Address,
        second: Option<Address>,
        len: usize,
        to: *mut f32,
    ) {
        // SAFETY: the loads and stores are clipped to `len`, and each vector is read before it is written.
        unsafe {
            if self.is_bf16 {
                let words = slice_at_mut(to.cast::<u32>(), 0, len)
                    .iter_mut()
                    .zip(slice_at(first.cast::<u16>(), 0, len));
                let Some(second) = second else {
                    return words.for_each(|(word, &low)| *word = low.into());
                };
                for ((word, &low), &high) in words.zip(slice_at(second.cast::<u16>(), 0, len)) {
                    *word = u32::from(low) | u32::from(high) << 16;
                }
                return;
            }
            for place in (0..len).step_by(V::LANES) {
                let mut high = V::splat(0.0);
                if let Some(second) = second {
                    high = V::load_some(second.cast::<f32>().add(place), len - place);
                }
                let low = V::load_some(first.cast::<f32>().add(place), len - place);
                low.interleave(high).store_some(to.add(place), len - place);
            }
        }
    }
}
