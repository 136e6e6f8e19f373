//! Sixteen lanes with AVX-512.

use core::arch::asm;
use core::arch::x86_64::{_mm512_castps_si512 as bits_of, _mm512_castsi512_ps as floats, *};

use super::{Vector, arithmetic, avx2::Avx2, intrinsics};

/// Named only by `dispatch!`, for an [`Isa::Avx512`](super::Isa), which only detection makes.
#[derive(Clone, Copy)]
pub struct Avx512(__m512);

/// Runs `body` with the instructions switched on.
#[inline(always)]
pub fn enabled<R>(body: impl FnOnce() -> R) -> R {
    #[target_feature(enable = "avx2,fma,avx512f,avx512dq")]
    #[inline(never)]
    fn run<R>(body: impl FnOnce() -> R) -> R {
        body()
    }
    // SAFETY: `dispatch!` comes here only for a processor that was found to have them.
    unsafe { run(body) }
}

/// Set in the first `count` lanes, which are fewer than all.
#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    (1 << count) - 1
}

// These are in assembly, since their intrinsics could not be inlined into `enabled`, which serves processors without
// them too.

/// # Safety
/// The processor has AVX512-BF16.
#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn dot_pairs(a: __m512, b: __m512, mut sum: __m512) -> __m512 {
    // SAFETY: the caller guarantees the instruction, which touches only these registers.
    unsafe {
        asm!(
            "vdpbf16ps {}, {}, {}",
            inout(zmm_reg) sum,
            in(zmm_reg) a,
            in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// # Safety
/// The processor has AVX512-BF16.
#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn narrow(first: __m512, second: __m512) -> __m512 {
    let both;
    // SAFETY: the caller guarantees the instruction, which touches only these registers.
    unsafe {
        asm!(
            "vcvtne2ps2bf16 {}, {}, {}",
            lateout(zmm_reg) both,
            in(zmm_reg) second,
            in(zmm_reg) first,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    both
}

/// Takes 16-bit values in turn from the low and the high half.
///
/// # Safety
/// The processor has AVX512-BW.
#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn interleave_halves(mut values: __m512) -> __m512 {
    let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    let order = _mm512_add_epi32(
        _mm512_mullo_epi32(lanes, _mm512_set1_epi32(0x1_0001)),
        _mm512_set1_epi32(16 << 16),
    );
    // SAFETY: the caller guarantees the instruction, which touches only these registers.
    unsafe {
        asm!(
            "vpermw {0}, {1}, {0}",
            inout(zmm_reg) values,
            in(zmm_reg) order,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    values
}

arithmetic!(Avx512: _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);

impl Vector for Avx512 {
    const LANES: usize = 16;

    // A mask is spread over the lanes, as everywhere else. The compiler keeps it in a mask register
    // where it can.
    intrinsics! {
        fn splat(value: f32) = _mm512_set1_ps(value);
        @unsafe fn load(from: *const f32) = _mm512_loadu_ps(from);
        @unsafe fn load_partial(from: *const f32, count: usize) =
            _mm512_maskz_loadu_ps(first_lanes(count), from);
        fn mul_add(self, factor: Self, term: Self) = _mm512_fmadd_ps(self.0, factor.0, term.0);
        fn sqrt(self) = _mm512_sqrt_ps(self.0);
        @unsafe fn dot_pairs(self, factor: Self, term: Self) = dot_pairs(self.0, factor.0, term.0);
        @unsafe fn interleave(self, second: Self) = interleave_halves(narrow(self.0, second.0));
        @unsafe fn narrow(self, second: Self) = narrow(self.0, second.0);
        fn less(self, other: Self) =
            floats(_mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0)));
        fn less_equal(self, other: Self) =
            floats(_mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0)));
        fn equal(self, other: Self) =
            floats(_mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0)));
        fn select(self, yes: Self, no: Self) =
            _mm512_mask_blend_ps(_mm512_movepi32_mask(bits_of(self.0)), no.0, yes.0);
        fn and(self, bits: Self) = _mm512_and_ps(self.0, bits.0);
        fn xor(self, bits: Self) = _mm512_xor_ps(self.0, bits.0);
        fn shift_up(self) = floats(_mm512_slli_epi32::<23>(bits_of(self.0)));
        fn shift_down(self) = floats(_mm512_srli_epi32::<23>(bits_of(self.0)));
        // These give their second operand when either is NaN.
        fn at_least(self, floor: Self) = _mm512_max_ps(floor.0, self.0);
        fn at_most(self, ceiling: Self) = _mm512_min_ps(ceiling.0, self.0);
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller guarantees `LANES` writable floats, and the store needs no alignment.
        unsafe { _mm512_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize) {
        // SAFETY: the mask covers only the `count` floats that the caller guarantees.
        unsafe { _mm512_mask_storeu_ps(to, first_lanes(count), self.0) }
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_step: usize, to: *mut f32, to_step: usize) {
        for (row, column) in [(0, 0), (0, 8), (8, 0), (8, 8)] {
            // SAFETY: each 8 by 8 quarter is inside the caller's squares, and AVX-512 implies AVX2.
            unsafe {
                Avx2::transpose(
                    from.add(row * from_step + column),
                    from_step,
                    to.add(column * to_step + row),
                    to_step,
                )
            };
        }
    }
}
