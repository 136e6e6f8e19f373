//! Numbers as binary files store them, turned into the engine's types a chunk at a time.

use std::io::{self, Read, Write};

use nnscript_core::{DType, Engine, Result, Tensor};

use super::input::failed_read;
use super::malformed;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

impl Kind {
    /// The kind that stores `dtype` as it is.
    pub fn of(dtype: DType) -> Option<Self> {
        [
            Self::Bool,
            Self::U8,
            Self::I32,
            Self::F16,
            Self::BF16,
            Self::F32,
        ]
        .into_iter()
        .find(|kind| kind.dtype() == dtype)
    }

    /// What it is read as.
    pub fn dtype(self) -> DType {
        match self {
            Self::Bool => DType::Bool,
            Self::U8 => DType::U8,
            Self::I8 | Self::U16 | Self::I16 | Self::U32 | Self::I32 | Self::U64 | Self::I64 => {
                DType::I32
            }
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::F32 | Self::F64 => DType::F32,
        }
    }

    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    /// The bytes of an array of `shape`, or the most that can be counted.
    pub fn bytes(self, shape: &[usize]) -> u64 {
        shape.iter().fold(self.size() as u64, |bytes, &size| {
            bytes.saturating_mul(size as u64)
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub kind: Kind,
    pub is_big_endian: bool,
}

impl Stored {
    pub fn little_endian(kind: Kind) -> Self {
        Self {
            kind,
            is_big_endian: false,
        }
    }

    /// The tensor whose elements come next in `reader`.
    pub fn tensor(
        self,
        engine: &Engine,
        shape: &[usize],
        reader: &mut impl Read,
    ) -> Result<Tensor> {
        let dtype = self.kind.dtype();
        let mut scratch = Vec::new();
        let mut done = 0;
        engine.tensor_from_chunks(shape, dtype, |chunk| {
            self.read(reader, done, chunk, &mut scratch)?;
            done += (chunk.len() / dtype.size()) as u64;
            Ok(())
        })
    }

    /// Fills `chunk` with the next elements, of which the first is number `first` of its array.
    pub fn read(
        self,
        reader: &mut impl Read,
        first: u64,
        chunk: &mut [u8],
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        let size = self.kind.size();
        let dtype = self.kind.dtype();
        let mut fill = |bytes: &mut [u8]| {
            reader.read_exact(bytes).map_err(failed_read)?;
            if self.is_big_endian {
                bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
            }
            Ok(())
        };
        macro_rules! narrow {
            ($stored:ty, $convert:expr) => {{
                scratch.resize(chunk.len() / dtype.size() * size, 0);
                fill(scratch)?;
                let pairs = scratch.as_chunks().0.iter().zip(chunk.as_chunks_mut().0);
                for (index, (from, to)) in (first..).zip(pairs) {
                    let value = <$stored>::from_le_bytes(*from);
                    *to = $convert(value).ok_or_else(|| {
                        malformed(format!(
                            "element {index} is {value:?}, which {dtype} cannot hold"
                        ))
                        .with_help("scale or renumber the values before saving them")
                    })?;
                }
                Ok(())
            }};
        }
        match self.kind {
            Kind::Bool | Kind::U8 | Kind::I32 | Kind::F16 | Kind::BF16 | Kind::F32 => fill(chunk),
            Kind::I8 => narrow!(i8, whole),
            Kind::U16 => narrow!(u16, whole),
            Kind::I16 => narrow!(i16, whole),
            Kind::U32 => narrow!(u32, whole),
            Kind::U64 => narrow!(u64, whole),
            Kind::I64 => narrow!(i64, whole),
            Kind::F64 => narrow!(f64, single),
        }
    }
}

fn whole(value: impl TryInto<i32>) -> Option<[u8; 4]> {
    value.try_into().ok().map(i32::to_le_bytes)
}

fn single(value: f64) -> Option<[u8; 4]> {
    let narrow = value as f32;
    (narrow.is_finite() == value.is_finite()).then(|| narrow.to_le_bytes())
}

/// The first of these elements that has every bit of its exponent set.
pub(super) fn first_not_finite(bytes: &[u8], dtype: DType) -> Option<usize> {
    let exponent: u16 = match dtype {
        DType::F16 => 0x7c00,
        DType::BF16 | DType::F32 => 0x7f80,
        _ => return None,
    };
    let size = dtype.size();
    bytes.chunks_exact(size).position(|element| {
        u16::from_le_bytes([element[size - 2], element[size - 1]]) & exponent == exponent
    })
}

/// Writes the tensor's little-endian elements.
pub(super) fn write(tensor: &Tensor, file: &mut dyn Write) -> io::Result<()> {
    let written = tensor.for_each_chunk(|chunk| file.write_all(chunk).map_err(malformed));
    written.map_err(|error| io::Error::other(error.to_string()))
}
