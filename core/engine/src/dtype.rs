//! Element types, how they mix, and their Rust counterparts.

use alloc::vec::Vec;
use core::{fmt, str::FromStr};

use half::{bf16, f16};

use crate::error::{Error, Result};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DType {
    /// One byte, 0 or 1.
    Bool,
    /// `u8`
    U8,
    /// `i32`
    I32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// `f32`
    F32,
    /// Text, which stays on the host and can only be reshaped: see
    /// [`Engine::strings`](crate::Engine::strings).
    String,
}

impl DType {
    /// Every type of number.
    pub const ALL: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::I32,
        Self::U8,
        Self::Bool,
    ];

    /// The name in NumPy and Keras, such as `float32`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::U8 => "uint8",
            Self::I32 => "int32",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::String => "string",
        }
    }

    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::String => 1,
            Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::F32 => 4,
        }
    }

    /// Whether this is a floating-point type. Only those have gradients.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32)
    }

    /// Whether this is one of the 16-bit floating-point types.
    pub(crate) fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// The type that holds values of both.
    pub fn promote(self, other: Self) -> Self {
        match (self.min(other), self.max(other)) {
            (Self::F16, Self::BF16) => Self::F32,
            (_, wider) => wider,
        }
    }

    /// The type of a fractional result: this one if it is floating-point, and otherwise `float32`.
    pub fn or_float(self) -> Self {
        if self.is_float() { self } else { Self::F32 }
    }

    /// The type of a sum or a product, which must not wrap at 255.
    pub(crate) fn or_int(self) -> Self {
        self.max(Self::I32)
    }

    /// The nearest value of this type.
    pub(crate) fn round(self, value: f64) -> f64 {
        for_dtype!(self, T => <T as Number>::from_f64(value).to_f64())
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL
            .iter()
            .copied()
            .chain([Self::String])
            .find(|dtype| dtype.name().eq_ignore_ascii_case(name))
            .ok_or_else(|| {
                let names: Vec<_> = Self::ALL.iter().map(|dtype| dtype.name()).collect();
                error!(Argument, "there is no dtype {name:?}"; "use one of {}", names.join(", "))
            })
    }
}

/// Evaluates the body with `$T` as the Rust type of `$dtype`.
macro_rules! for_dtype {
    ($dtype:expr, $T:ident => $body:expr) => {
        for_dtype!(
            @ $dtype, $T, $body,
            // No buffer has strings. They count as bytes until the allocation refuses them.
            Bool: bool, U8 | String: u8, I32: i32, F16: half::f16, BF16: half::bf16, F32: f32
        )
    };
    (@ $dtype:expr, $T:ident, $body:expr, $($($variant:ident)|+: $type:ty),+) => {
        match $dtype {
            $($($crate::dtype::DType::$variant)|+ => {
                type $T = $type;
                $body
            })+
        }
    };
}
pub(crate) use for_dtype;

/// A Rust type that tensors are made from and read as: `f32`, [`f16`](struct@f16), [`bf16`], `i32`,
/// `u8` or `bool`.
pub trait Element: Number {
    /// The matching tensor type.
    const DTYPE: DType;
}

/// Conversions between elements. Nothing outside the crate can name it, which seals [`Element`].
pub trait Number: Copy + Send + Sync + 'static {
    /// Rounds floats to nearest; truncates and saturates integers.
    fn from_f64(value: f64) -> Self;
    fn from_f32(value: f32) -> Self;
    fn to_f64(self) -> f64;
    fn to_f32(self) -> f32;
    fn read(bytes: &[u8]) -> Self;
    fn write(self, bytes: &mut [u8]);
    /// Writes or reads as many values as both slices have room for. These are not inlined, so that
    /// they are compiled with this crate's optimisation and not the host's.
    fn write_all(values: &[Self], bytes: &mut [u8]);
    fn read_all(bytes: &[u8], values: &mut [Self]);
}

macro_rules! element {
    (
        $type:ty, $dtype:ident,
        $from_f64:expr, $from_f32:expr, $to_f32:expr, $read:expr, $write:expr
    ) => {
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        #[allow(clippy::redundant_closure_call, clippy::unnecessary_cast)]
        impl Number for $type {
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                $from_f64(value)
            }
            #[inline(always)]
            fn from_f32(value: f32) -> Self {
                $from_f32(value)
            }
            #[inline(always)]
            fn to_f64(self) -> f64 {
                self.into()
            }
            #[inline(always)]
            fn to_f32(self) -> f32 {
                $to_f32(self)
            }
            #[inline(always)]
            fn read(bytes: &[u8]) -> Self {
                $read(core::array::from_fn(|i| bytes[i]))
            }
            #[inline(always)]
            fn write(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&$write(self));
            }

            fn write_all(values: &[Self], bytes: &mut [u8]) {
                for (bytes, value) in bytes.chunks_exact_mut(size_of::<Self>()).zip(values) {
                    value.write(bytes);
                }
            }

            fn read_all(bytes: &[u8], values: &mut [Self]) {
                for (bytes, value) in bytes.chunks_exact(size_of::<Self>()).zip(values) {
                    *value = Self::read(bytes);
                }
            }
        }
    };
    ($type:ty, $dtype:ident, primitive) => {
        element!(
            $type,
            $dtype,
            |v| v as $type,
            |v| v as $type,
            |v| v as f32,
            Self::from_le_bytes,
            Self::to_le_bytes
        );
    };
    ($type:ty, $dtype:ident, half) => {
        element!(
            $type,
            $dtype,
            // Its own `from_f64` drops the low bits first, and so takes a near tie for a tie.
            |v| <$type>::from_f32(v as f32),
            <$type>::from_f32,
            f32::from,
            Self::from_le_bytes,
            Self::to_le_bytes
        );
    };
}

element!(f32, F32, primitive);
element!(i32, I32, primitive);
element!(u8, U8, primitive);
element!(f16, F16, half);
element!(bf16, BF16, half);
element!(
    bool,
    Bool,
    |v| v != 0.0,
    |v| v != 0.0,
    f32::from,
    |[b]: [u8; 1]| b != 0,
    |v| [u8::from(v)]
);

#[cfg(target_endian = "big")]
compile_error!("tensors are stored little-endian, and kernels read them natively");

#[cfg(test)]
mod tests {
    use super::DType;

    #[test]
    fn a_value_just_past_a_tie_rounds_away_from_it() {
        for (dtype, step) in [(DType::BF16, 1.0 / 128.0), (DType::F16, 1.0 / 1024.0)] {
            let tie = 1.0f32 + step / 2.0;
            assert_eq!(dtype.round(tie.into()), 1.0);
            assert_eq!(dtype.round(tie.next_up().into()), f64::from(1.0 + step));
        }
    }
}
