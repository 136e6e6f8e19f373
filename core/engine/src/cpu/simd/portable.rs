//! Vectors as plain arrays, for any processor.

use core::array::from_fn;

use super::Vector;

#[derive(Clone, Copy)]
pub struct Portable<const N: usize>([f32; N]);

#[inline(always)]
fn zip<const N: usize>(a: [f32; N], b: [f32; N], function: impl Fn(f32, f32) -> f32) -> [f32; N] {
    from_fn(|lane| function(a[lane], b[lane]))
}

impl<const N: usize> Portable<N> {
    #[inline(always)]
    fn bits(self, other: Self, function: impl Fn(u32, u32) -> u32) -> Self {
        Self(zip(self.0, other.0, |a, b| {
            f32::from_bits(function(a.to_bits(), b.to_bits()))
        }))
    }

    #[inline(always)]
    fn mask(self, other: Self, holds: impl Fn(&f32, &f32) -> bool) -> Self {
        Self(zip(self.0, other.0, |a, b| {
            f32::from_bits(if holds(&a, &b) { !0 } else { 0 })
        }))
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),+) => {
        $(impl<const N: usize> core::ops::$operator for Portable<N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(zip(self.0, other.0, core::ops::$operator::$method))
            }
        })+
    };
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl<const N: usize> Vector for Portable<N> {
    const LANES: usize = N;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; N])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller guarantees `LANES` readable floats, and the array is aligned as one
        // float.
        Self(unsafe { *from.cast() })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller guarantees `LANES` writable floats, and the array is aligned as one
        // float.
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
