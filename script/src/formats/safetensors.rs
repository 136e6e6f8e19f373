//! safetensors files. Types that the engine lacks are narrowed, unless a value would not fit.

use std::io::Read;
use std::path::Path;

use nnscript_core::{DType, Engine, ErrorKind, Tensor};
use safetensors::tensor::{Dtype, Metadata};

use super::{open, unreadable};
use crate::fault::{Fault, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Reads one tensor at a time, so that the file is never in memory beside its tensors.
pub(crate) fn read(path: &Path, engine: &Engine) -> Result<Vec<(String, Tensor)>> {
    let malformed = |why: String| unreadable(path, format!("it is not a whole safetensors file: {why}"));
    let mut file = open(path)?;
    let length = file.metadata().map_err(|error| unreadable(path, error))?.len();
    let mut next = |count: u64| {
        let mut bytes = Vec::new();
        match (&mut file).take(count).read_to_end(&mut bytes) {
            Ok(read) if read as u64 == count => Ok(bytes),
            Ok(_) => Err(malformed(format!("it ends after {length} bytes"))),
            Err(error) => Err(unreadable(path, error)),
        }
    };

    let header_bytes = next(8)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
    if header_bytes > length.min(MAX_HEADER_BYTES) {
        return Err(malformed(format!("its header claims {header_bytes} bytes, and the file has {length}")));
    }
    let header: Metadata =
        serde_json::from_slice(&next(header_bytes)?).map_err(|error| malformed(error.to_string()))?;
    let claimed = (header.data_len() as u64).saturating_add(8 + header_bytes);
    if claimed != length {
        return Err(malformed(format!(
            "its header claims {claimed} bytes in all, and the file has {length}"
        )));
    }

    let mut entries: Vec<_> = header.tensors().into_iter().collect();
    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    let tensors = entries.into_iter().map(|(name, entry)| {
        let bytes = next((entry.data_offsets.1 - entry.data_offsets.0) as u64)?;
        match tensor(engine, &entry.shape, entry.dtype, &bytes) {
            Err(Fault::Raised(error)) if error.kind() != ErrorKind::OutOfMemory => {
                Err(unreadable(path, format!("tensor {name:?}: {}", error.message())))
            }
            tensor => Ok((name, tensor?)),
        }
    });
    tensors.collect()
}

fn tensor(engine: &Engine, shape: &[usize], dtype: Dtype, bytes: &[u8]) -> Result<Tensor> {
    let same = |dtype| Ok(engine.tensor_from_bytes(shape, dtype, bytes)?);
    macro_rules! narrowed {
        ($stored:ty, $dtype:expr) => {{
            let (elements, _) = bytes.as_chunks();
            let value = |position: usize| <$stored>::from_le_bytes(elements[position]) as f64;
            match (0..elements.len())
                .map(value)
                .find(|value| value.is_finite() && (*value as f32).is_infinite())
            {
                Some(value) => Err(Fault::file(format!("float32 cannot hold the value {value:e}"))),
                None => Ok(engine.tensor_from_fn(shape, $dtype, value)?),
            }
        }};
    }
    match dtype {
        Dtype::F32 => same(DType::F32),
        Dtype::F16 => same(DType::F16),
        Dtype::BF16 => same(DType::BF16),
        Dtype::I32 => same(DType::I32),
        Dtype::U8 => same(DType::U8),
        Dtype::BOOL => same(DType::Bool),
        Dtype::F64 => narrowed!(f64, DType::F32),
        Dtype::I8 => narrowed!(i8, DType::I32),
        Dtype::I16 => narrowed!(i16, DType::I32),
        Dtype::U16 => narrowed!(u16, DType::I32),
        Dtype::U32 => narrowed!(u32, DType::I32),
        Dtype::I64 => narrowed!(i64, DType::I32),
        Dtype::U64 => narrowed!(u64, DType::I32),
        other => Err(Fault::file(format!("the type {other} is not supported"))),
    }
}
