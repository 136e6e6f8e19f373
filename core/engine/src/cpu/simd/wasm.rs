//! Four lanes with WebAssembly's SIMD, which is chosen when compiling: `-C
//! target-feature=+simd128`.

// Most of these intrinsics are safe, unlike those of other processors.
#![allow(unused_unsafe)]

use core::arch::wasm32::*;

use super::{Vector, arithmetic, intrinsics};

#[derive(Clone, Copy)]
pub struct Simd128(v128);

arithmetic!(Simd128: f32x4_add, f32x4_sub, f32x4_mul, f32x4_div);

impl Vector for Simd128 {
    const LANES: usize = 4;

    intrinsics! {
        fn splat(value: f32) = f32x4_splat(value);
        @unsafe fn load(from: *const f32) = v128_load(from.cast());
        // The fused instruction is in relaxed SIMD, whose results differ from one machine to the
        // next.
        fn mul_add(self, factor: Self, term: Self) = f32x4_add(f32x4_mul(self.0, factor.0), term.0);
        fn sqrt(self) = f32x4_sqrt(self.0);
        fn less(self, other: Self) = f32x4_lt(self.0, other.0);
        fn less_equal(self, other: Self) = f32x4_le(self.0, other.0);
        fn equal(self, other: Self) = f32x4_eq(self.0, other.0);
        fn select(self, yes: Self, no: Self) = v128_bitselect(yes.0, no.0, self.0);
        fn and(self, bits: Self) = v128_and(self.0, bits.0);
        fn xor(self, bits: Self) = v128_xor(self.0, bits.0);
        fn shift_up(self) = u32x4_shl(self.0, 23);
        fn shift_down(self) = u32x4_shr(self.0, 23);
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller guarantees `LANES` writable floats, and the store needs no alignment.
        unsafe { v128_store(to.cast(), self.0) }
    }
}
