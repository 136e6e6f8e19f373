//! A small SIMD abstraction, so that each kernel is written once, and the choice of instruction set
//! at run time.
//!
//! Code that is generic over [`Vector`] is `#[inline(always)]` all the way down, so that it is
//! compiled inside the one function of [`dispatch!`] that has the instructions switched on.

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
pub(super) mod math;
#[cfg(target_arch = "aarch64")]
pub(super) mod neon;
pub(super) mod portable;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
pub(super) mod wasm;

use core::ops::{Add, Div, Mul, Sub};

/// The most lanes that any [`Vector`] has.
pub(super) const MAX_LANES: usize = if cfg!(any(target_arch = "x86_64", test)) {
    16
} else {
    4
};

/// A microcontroller has no vectors, so each lane is another copy of a kernel's code in its flash.
pub(super) const NARROW_LANES: usize = 2;

/// The lanes of [`Isa::Portable`].
pub(super) const PORTABLE_LANES: usize = if cfg!(target_os = "none") {
    NARROW_LANES
} else {
    4
};

/// Vector instructions that this processor has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Isa {
    /// Plain arrays, which the compiler vectorises for whatever the target always has.
    Portable,
    /// Plain arrays as wide as AVX-512, so that kernels can be tested at that width on any
    /// processor.
    #[cfg(test)]
    Wide,
    /// The same, with the dot products of `bfloat16` emulated.
    #[cfg(test)]
    WideBf16,
    /// Plain arrays as narrow as a microcontroller's, for the same purpose.
    #[cfg(test)]
    Narrow,
    /// With 512-bit vectors.
    #[cfg(target_arch = "x86_64")]
    Avx512,
    /// The same, and dot products of pairs of `bfloat16`.
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    /// With fused multiply-add.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// Arm's vectors.
    #[cfg(target_arch = "aarch64")]
    Neon,
    /// WebAssembly's vectors.
    #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
    Simd128,
}

impl Isa {
    /// The best that this processor has.
    pub fn detect() -> Self {
        #[cfg(all(target_arch = "x86_64", feature = "std"))]
        if std::is_x86_feature_detected!("avx2") && std::is_x86_feature_detected!("fma") {
            let is_wide = std::is_x86_feature_detected!("avx512f")
                && std::is_x86_feature_detected!("avx512dq");
            let has_pairs = std::is_x86_feature_detected!("avx512bf16")
                && std::is_x86_feature_detected!("avx512bw");
            return match (is_wide, has_pairs) {
                (true, true) => Self::Avx512Bf16,
                (true, false) => Self::Avx512,
                (false, _) => Self::Avx2,
            };
        }
        #[cfg(target_arch = "x86_64")]
        if cfg!(all(target_feature = "avx2", target_feature = "fma")) {
            return if cfg!(all(
                target_feature = "avx512dq",
                target_feature = "avx512bf16"
            )) {
                Self::Avx512Bf16
            } else if cfg!(target_feature = "avx512dq") {
                Self::Avx512
            } else {
                Self::Avx2
            };
        }
        #[cfg(target_arch = "aarch64")]
        if cfg!(target_feature = "neon") {
            return Self::Neon;
        }
        #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
        if cfg!(target_feature = "simd128") {
            return Self::Simd128;
        }
        Self::Portable
    }
}

/// `dispatch!(isa, V => body)` evaluates the body with `V` as the vector type of `isa`.
macro_rules! dispatch {
    ($isa:expr, $V:ident => $body:expr) => {
        match $isa {
            $crate::cpu::Isa::Portable => {
                #[allow(dead_code)]
                type $V =
                    $crate::cpu::simd::portable::Portable<{ $crate::cpu::simd::PORTABLE_LANES }>;
                $crate::cpu::simd::outlined(
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(test)]
            $crate::cpu::Isa::Wide | $crate::cpu::Isa::WideBf16 => {
                #[allow(dead_code)]
                type $V = $crate::cpu::simd::portable::Portable<16>;
                $crate::cpu::simd::outlined(
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(test)]
            $crate::cpu::Isa::Narrow => {
                #[allow(dead_code)]
                type $V =
                    $crate::cpu::simd::portable::Portable<{ $crate::cpu::simd::NARROW_LANES }>;
                $crate::cpu::simd::outlined(
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::Isa::Avx512 | $crate::cpu::Isa::Avx512Bf16 => {
                #[allow(dead_code)]
                type $V = $crate::cpu::simd::avx512::Avx512;
                $crate::cpu::simd::avx512::enabled(
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::Isa::Avx2 => {
                #[allow(dead_code)]
                type $V = $crate::cpu::simd::avx2::Avx2;
                $crate::cpu::simd::avx2::enabled(
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::Isa::Neon => {
                #[allow(dead_code)]
                type $V = $crate::cpu::simd::neon::Neon;
                $crate::cpu::simd::outlined(
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            $crate::cpu::Isa::Simd128 => {
                #[allow(dead_code)]
                type $V = $crate::cpu::simd::wasm::Simd128;
                $crate::cpu::simd::outlined(
                    #[inline(always)]
                    || $body,
                )
            }
        }
    };
}

impl Isa {
    /// Whether the methods of [`Vector`] that work on pairs of `bfloat16` may be used.
    pub(super) fn has_pairs(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => true,
            #[cfg(test)]
            Self::WideBf16 => true,
            _ => false,
        }
    }

    #[inline(always)]
    pub(super) fn lanes(self) -> usize {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => avx2::Avx2::LANES,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 | Self::Avx512Bf16 => avx512::Avx512::LANES,
            #[cfg(test)]
            Self::Wide | Self::WideBf16 => portable::Portable::<16>::LANES,
            #[cfg(test)]
            Self::Narrow => NARROW_LANES,
            #[cfg(target_arch = "aarch64")]
            Self::Neon => neon::Neon::LANES,
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            Self::Simd128 => wasm::Simd128::LANES,
            Self::Portable => PORTABLE_LANES,
        }
    }
}

/// A hint that this address, which need not be valid, will be read soon.
#[inline(always)]
pub(super) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        core::arch::x86_64::_mm_prefetch::<{ core::arch::x86_64::_MM_HINT_T0 }>(_address.cast())
    }
}

/// The same for what will be read a little later, and should wait in the second-level cache.
#[inline(always)]
pub(super) fn prefetch_to_l2<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as for `prefetch`.
    unsafe {
        core::arch::x86_64::_mm_prefetch::<{ core::arch::x86_64::_MM_HINT_T1 }>(_address.cast())
    }
}

/// The same for what will be written.
#[inline(always)]
pub(super) fn prefetch_to_write<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it never faults, and processors that lack it pass over it.
    unsafe {
        core::arch::asm!(
            "prefetchw [{}]",
            in(reg) _address,
            options(nostack, readonly, preserves_flags),
        )
    }
}

/// For a kernel with more vectors than registers. Unless a function has something aligned on its stack, the compiler
/// spills vectors across cache lines.
#[inline(always)]
pub(super) fn align_spills() {
    #[repr(align(64))]
    struct Anchor(#[expect(dead_code)] u8);
    core::hint::black_box(&mut Anchor(0));
}

/// Hides how an offset grows. The compiler would otherwise advance every address that it is added to.
#[inline(always)]
pub(super) fn opaque(#[allow(unused_mut)] mut offset: usize) -> usize {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is only a comment.
    unsafe {
        core::arch::asm!("/* {} */", inout(reg) offset, options(pure, nomem, nostack, preserves_flags));
    }
    offset
}

#[inline(never)]
pub(super) fn outlined<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// Several `f32` handled as one. A comparison gives a mask: all ones in each lane where it holds.
pub(super) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;

    fn splat(value: f32) -> Self;

    /// # Safety
    /// `from` must be valid for reading `LANES` floats.
    unsafe fn load(from: *const f32) -> Self;

    /// # Safety
    /// `to` must be valid for writing `LANES` floats.
    unsafe fn store(self, to: *mut f32);

    /// `self * factor + term`, in one rounding where the processor can.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    fn sqrt(self) -> Self;
    fn less(self, other: Self) -> Self;
    fn less_equal(self, other: Self) -> Self;
    fn equal(self, other: Self) -> Self;
    /// `yes` in the lanes where this mask is set, and `no` in the others.
    fn select(self, yes: Self, no: Self) -> Self;
    fn and(self, bits: Self) -> Self;
    fn xor(self, bits: Self) -> Self;
    /// Shifts each lane left by 23 bits, from the mantissa into the exponent.
    fn shift_up(self) -> Self;
    /// The reverse of [`shift_up`](Self::shift_up).
    fn shift_down(self) -> Self;

    /// Each lane of `self` and `factor` holds two `bfloat16`. Adds both their products to `term`.
    ///
    /// # Safety
    /// The processor [has pairs](Isa::has_pairs), as for the two methods below.
    #[inline(always)]
    unsafe fn dot_pairs(self, factor: Self, term: Self) -> Self {
        let half = |pairs: Self, shift: u32| {
            let lanes = pairs
                .lanes()
                .map(|pair| f32::from_bits(pair.to_bits() << shift & 0xffff_0000));
            // SAFETY: the array is as long as any vector.
            unsafe { Self::load(lanes.as_ptr()) }
        };
        half(self, 16).mul_add(
            half(factor, 16),
            half(self, 0).mul_add(half(factor, 0), term),
        )
    }

    /// Rounds both to `bfloat16`. Each lane of the result has that of `self` and then that of `second`.
    ///
    /// # Safety
    /// As for [`dot_pairs`](Self::dot_pairs).
    #[inline(always)]
    unsafe fn interleave(self, second: Self) -> Self {
        let [first, second] = [self.lanes(), second.lanes()];
        let pairs: [f32; MAX_LANES] = core::array::from_fn(|lane| pair(first[lane], second[lane]));
        // SAFETY: the array is as long as any vector.
        unsafe { Self::load(pairs.as_ptr()) }
    }

    /// Rounds both to `bfloat16`, with all of `self` and then all of `second`, two to a lane.
    ///
    /// # Safety
    /// As for [`dot_pairs`](Self::dot_pairs).
    #[inline(always)]
    unsafe fn narrow(self, second: Self) -> Self {
        let both = [self.lanes(), second.lanes()];
        let value = |index: usize| both[index / Self::LANES % 2][index % Self::LANES];
        let pairs: [f32; MAX_LANES] =
            core::array::from_fn(|lane| pair(value(2 * lane), value(2 * lane + 1)));
        // SAFETY: the array is as long as any vector.
        unsafe { Self::load(pairs.as_ptr()) }
    }

    /// At least `floor`. NaN stays NaN.
    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        self.less(floor).select(floor, self)
    }

    /// At most `ceiling`. NaN stays NaN.
    #[inline(always)]
    fn at_most(self, ceiling: Self) -> Self {
        ceiling.less(self).select(ceiling, self)
    }

    /// The first `count` lanes, or all if that is more, with zeros in the rest.
    ///
    /// # Safety
    /// `from` must be valid for reading `min(count, LANES)` floats.
    #[inline(always)]
    unsafe fn load_some(from: *const f32, count: usize) -> Self {
        // SAFETY: either branch reads `min(count, LANES)` floats, which the caller guarantees.
        unsafe {
            if count >= Self::LANES {
                Self::load(from)
            } else {
                Self::load_partial(from, count)
            }
        }
    }

    /// # Safety
    /// `to` must be valid for writing `min(count, LANES)` floats.
    #[inline(always)]
    unsafe fn store_some(self, to: *mut f32, count: usize) {
        // SAFETY: either branch writes `min(count, LANES)` floats, which the caller guarantees.
        unsafe {
            if count >= Self::LANES {
                self.store(to)
            } else {
                self.store_partial(to, count)
            }
        }
    }

    /// # Safety
    /// `count` must be below `LANES`, and `from` valid for reading that many floats.
    #[inline(always)]
    unsafe fn load_partial(from: *const f32, count: usize) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        for lane in 0..Self::LANES {
            if lane < count {
                // SAFETY: `lane` is below `count`, and the caller guarantees that many readable
                // floats.
                lanes[lane] = unsafe { *from.add(lane) };
            }
        }
        // SAFETY: the array is as long as any vector.
        unsafe { Self::load(lanes.as_ptr()) }
    }

    /// # Safety
    /// `count` must be below `LANES`, and `to` valid for writing that many floats.
    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize) {
        let lanes = self.lanes();
        for lane in 0..Self::LANES {
            if lane < count {
                // SAFETY: `lane` is below `count`, and the caller guarantees that many writable
                // floats.
                unsafe { *to.add(lane) = lanes[lane] };
            }
        }
    }

    /// Copies a square of `LANES` rows, so that they become columns.
    ///
    /// # Safety
    /// `from` must be readable and `to` writable for `LANES` rows of `LANES` floats, the given
    /// steps apart.
    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_step: usize, to: *mut f32, to_step: usize) {
        for row in 0..Self::LANES {
            for column in 0..Self::LANES {
                // SAFETY: `row` and `column` are below `LANES`, so both are inside the caller's
                // squares.
                unsafe { *to.add(row * to_step + column) = *from.add(column * from_step + row) };
            }
        }
    }

    #[inline(always)]
    fn lanes(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the array is as long as any vector.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }
}

/// Two numbers as `bfloat16`, in the bits of one float.
#[inline(always)]
fn pair(first: f32, second: f32) -> f32 {
    let [low, high] = [first, second].map(|value| u32::from(half::bf16::from_f32(value).to_bits()));
    f32::from_bits(low | high << 16)
}

/// Replaces each of `values` by `$body`, which sees them as the vector `$x`.
macro_rules! map_in_place {
    ($V:ident, $values:expr, |$x:ident| $body:expr) => {
        for chunk in $values.chunks_mut($V::LANES) {
            // SAFETY: only the chunk's own floats are read.
            let $x = unsafe { $V::load_some(chunk.as_ptr(), chunk.len()) };
            let result = $body;
            // SAFETY: only the chunk's own floats are written.
            unsafe { result.store_some(chunk.as_mut_ptr(), chunk.len()) };
        }
    };
}

/// Implements the four operators of a vector type from four functions of its contents.
#[cfg(any(
    target_arch = "x86_64",
    target_arch = "aarch64",
    target_feature = "simd128"
))]
macro_rules! arithmetic {
    ($type:ident: $add:expr, $sub:expr, $mul:expr, $div:expr) => {
        arithmetic!(@ $type: Add add $add, Sub sub $sub, Mul mul $mul, Div div $div);
    };
    (@ $type:ident: $($operator:ident $method:ident $function:expr),+) => {
        $(impl core::ops::$operator for $type {
            type Output = Self;

            #[inline(always)]
            #[allow(unused_unsafe, clippy::redundant_closure_call)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: a vector type is named only where its instructions exist.
                Self(unsafe { $function(self.0, other.0) })
            }
        })+
    };
}
#[cfg(any(
    target_arch = "x86_64",
    target_arch = "aarch64",
    target_feature = "simd128"
))]
use arithmetic;

/// Implements methods of [`Vector`] that are each one expression of intrinsics.
#[cfg(any(
    target_arch = "x86_64",
    target_arch = "aarch64",
    target_feature = "simd128"
))]
macro_rules! intrinsics {
    ($($(@$unsafe:tt)? fn $name:ident($($parameters:tt)*) = $body:expr;)+) => {
        $(#[inline(always)]
        $($unsafe)? fn $name($($parameters)*) -> Self {
            // SAFETY: the type is named only where its instructions exist, and callers vouch for
            // pointers.
            Self(unsafe { $body })
        })+
    };
}
#[cfg(any(
    target_arch = "x86_64",
    target_arch = "aarch64",
    target_feature = "simd128"
))]
use intrinsics;
