//! Vectors as plain arrays, for any processor.

use core::array::from_fn;

use super::{Vector, arithmetic};

type Lanes = [f32; 4];

#[derive(Clone, Copy)]
pub struct Portable(Lanes);

#[inline(always)]
fn zip(a: Lanes, b: Lanes, function: impl Fn(f32, f32) -> f32) -> Lanes {
    from_fn(|lane| function(a[lane], b[lane]))
}

impl Portable {
    #[inline(always)]
    fn bits(self, other: Self, function: impl Fn(u32, u32) -> u32) -> Self {
        Self(zip(self.0, other.0, |a, b| f32::from_bits(function(a.to_bits(), b.to_bits()))))
    }

    #[inline(always)]
    fn mask(self, other: Self, holds: impl Fn(&f32, &f32) -> bool) -> Self {
        Self(zip(self.0, other.0, |a, b| f32::from_bits(if holds(&a, &b) { !0 } else { 0 })))
    }
}

arithmetic!(Portable:
    |a, b| zip(a, b, |a, b| a + b),
    |a, b| zip(a, b, |a, b| a - b),
    |a, b| zip(a, b, |a, b| a * b),
    |a, b| zip(a, b, |a, b| a / b)
);

impl Vector for Portable {
    const LANES: usize = 4;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { *from.cast() })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { *to.cast() = self.0 }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        self * factor + term
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(self.0.map(libm::sqrtf))
    }

    #[inline(always)]
    fn less(self, other: Self) -> Self {
        self.mask(other, f32::lt)
    }

    #[inline(always)]
    fn less_equal(self, other: Self) -> Self {
        self.mask(other, f32::le)
    }

    #[inline(always)]
    fn equal(self, other: Self) -> Self {
        self.mask(other, f32::eq)
    }

    #[inline(always)]
    fn select(self, yes: Self, no: Self) -> Self {
        no.xor(self.and(yes.xor(no)))
    }

    #[inline(always)]
    fn and(self, bits: Self) -> Self {
        self.bits(bits, |a, b| a & b)
    }

    #[inline(always)]
    fn xor(self, bits: Self) -> Self {
        self.bits(bits, |a, b| a ^ b)
    }

    #[inline(always)]
    fn shift_up(self) -> Self {
        self.bits(self, |a, _| a << 23)
    }

    #[inline(always)]
    fn shift_down(self) -> Self {
        self.bits(self, |a, _| a >> 23)
    }
}
