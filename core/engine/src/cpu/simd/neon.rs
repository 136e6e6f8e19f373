//! Four lanes with NEON, which every 64-bit ARM processor with an operating system has.

use core::arch::aarch64::{vreinterpretq_f32_u32 as floats, vreinterpretq_u32_f32 as bits_of, *};

use super::{Vector, arithmetic, intrinsics};

/// Named only by `dispatch!`, for an [`Isa::Neon`](super::Isa), which only detection makes.
#[derive(Clone, Copy)]
pub struct Neon(float32x4_t);

arithmetic!(Neon: vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);

impl Vector for Neon {
    const LANES: usize = 4;

    intrinsics! {
        fn splat(value: f32) = vdupq_n_f32(value);
        @unsafe fn load(from: *const f32) = vld1q_f32(from);
        fn mul_add(self, factor: Self, term: Self) = vfmaq_f32(term.0, self.0, factor.0);
        fn sqrt(self) = vsqrtq_f32(self.0);
        fn less(self, other: Self) = floats(vcltq_f32(self.0, other.0));
        fn less_equal(self, other: Self) = floats(vcleq_f32(self.0, other.0));
        fn equal(self, other: Self) = floats(vceqq_f32(self.0, other.0));
        fn select(self, yes: Self, no: Self) = vbslq_f32(bits_of(self.0), yes.0, no.0);
        fn and(self, bits: Self) = floats(vandq_u32(bits_of(self.0), bits_of(bits.0)));
        fn xor(self, bits: Self) = floats(veorq_u32(bits_of(self.0), bits_of(bits.0)));
        fn shift_up(self) = floats(vshlq_n_u32::<23>(bits_of(self.0)));
        fn shift_down(self) = floats(vshrq_n_u32::<23>(bits_of(self.0)));
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller guarantees `LANES` writable floats.
        unsafe { vst1q_f32(to, self.0) }
    }
}
