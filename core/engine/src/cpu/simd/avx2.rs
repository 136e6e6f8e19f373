//! Eight lanes with AVX2 and fused multiply-add.

use core::arch::x86_64::*;

use super::{Vector, arithmetic, intrinsics};

/// Named only by `dispatch!`, for an [`Isa::Avx2`](super::Isa), which only detection makes.
#[derive(Clone, Copy)]
pub struct Avx2(__m256);

/// Runs `body` with the instructions switched on.
#[inline(always)]
pub fn enabled<R>(body: impl FnOnce() -> R) -> R {
    #[target_feature(enable = "avx2,fma")]
    #[inline(never)]
    fn run<R>(body: impl FnOnce() -> R) -> R {
        body()
    }
    // SAFETY: `dispatch!` comes here only for a processor that was found to have them.
    unsafe { run(body) }
}

/// Set in the first `count` lanes.
#[inline(always)]
fn first_lanes(count: usize) -> __m256i {
    // SAFETY: see `Avx2`.
    unsafe {
        _mm256_cmpgt_epi32(
            _mm256_set1_epi32(count as i32),
            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
        )
    }
}

arithmetic!(Avx2: _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);

impl Vector for Avx2 {
    const LANES: usize = 8;

    intrinsics! {
        fn splat(value: f32) = _mm256_set1_ps(value);
        @unsafe fn load(from: *const f32) = _mm256_loadu_ps(from);
        @unsafe fn load_partial(from: *const f32, count: usize) =
            _mm256_maskload_ps(from, first_lanes(count));
        fn mul_add(self, factor: Self, term: Self) = _mm256_fmadd_ps(self.0, factor.0, term.0);
        fn sqrt(self) = _mm256_sqrt_ps(self.0);
        fn less(self, other: Self) = _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0);
        fn less_equal(self, other: Self) = _mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0);
        fn equal(self, other: Self) = _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0);
        fn select(self, yes: Self, no: Self) = _mm256_blendv_ps(no.0, yes.0, self.0);
        fn and(self, bits: Self) = _mm256_and_ps(self.0, bits.0);
        fn xor(self, bits: Self) = _mm256_xor_ps(self.0, bits.0);
        fn shift_up(self) =
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0)));
        fn shift_down(self) =
            _mm256_castsi256_ps(_mm256_srli_epi32::<23>(_mm256_castps_si256(self.0)));
        // These give their second operand when either is NaN.
        fn at_least(self, floor: Self) = _mm256_max_ps(floor.0, self.0);
        fn at_most(self, ceiling: Self) = _mm256_min_ps(ceiling.0, self.0);
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller guarantees `LANES` writable floats, and the store needs no alignment.
        unsafe { _mm256_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize) {
        // SAFETY: the mask covers only the `count` floats that the caller guarantees.
        unsafe { _mm256_maskstore_ps(to, first_lanes(count), self.0) }
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_step: usize, to: *mut f32, to_step: usize) {
        // Rows `r` and `r + 4` are loaded side by side, which leaves a 4 by 4 transpose in each
        // half.
        for first in [0, 4] {
            // SAFETY: all offsets are inside the two 8 by 8 squares that the caller guarantees.
            unsafe {
                let mut rows = [_mm256_setzero_ps(); 4];
                for r in 0..4 {
                    rows[r] = _mm256_loadu2_m128(
                        from.add((r + 4) * from_step + first),
                        from.add(r * from_step + first),
                    );
                }
                let low = [
                    _mm256_unpacklo_ps(rows[0], rows[1]),
                    _mm256_unpacklo_ps(rows[2], rows[3]),
                ];
                let high = [
                    _mm256_unpackhi_ps(rows[0], rows[1]),
                    _mm256_unpackhi_ps(rows[2], rows[3]),
                ];
                _mm256_storeu_ps(
                    to.add(first * to_step),
                    _mm256_shuffle_ps::<0x44>(low[0], low[1]),
                );
                _mm256_storeu_ps(
                    to.add((first + 1) * to_step),
                    _mm256_shuffle_ps::<0xee>(low[0], low[1]),
                );
                _mm256_storeu_ps(
                    to.add((first + 2) * to_step),
                    _mm256_shuffle_ps::<0x44>(high[0], high[1]),
                );
                _mm256_storeu_ps(
                    to.add((first + 3) * to_step),
                    _mm256_shuffle_ps::<0xee>(high[0], high[1]),
                );
            }
        }
    }
}
