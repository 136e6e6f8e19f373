//! safetensors files. Types that the engine lacks are narrowed, unless a value would not fit.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use nnscript_core::{DType, Engine, ErrorKind, Tensor};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::{open, unreadable, unwritable, write_whole};
use crate::fault::{Fault, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

const SAME_TYPES: [(Dtype, DType); 6] = [
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::I32, DType::I32),
    (Dtype::U8, DType::U8),
    (Dtype::BOOL, DType::Bool),
];

/// A file whose header has been read and checked against its length.
pub(crate) struct Reader<'a> {
    path: &'a Path,
    file: File,
    header: Metadata,
}

impl<'a> Reader<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let malformed = |why: String| unreadable(path, format!("it is not a whole safetensors file: {why}"));
        let mut file = open(path)?;
        let length = file.metadata().map_err(|error| unreadable(path, error))?.len();
        let start = next_bytes(&mut file, 8).map_err(|_| malformed(format!("it has only {length} bytes")))?;
        if start.starts_with(b"PK\x03\x04") || start.starts_with(b"\x89HDF") {
            return Err(malformed("it is a zip or HDF5 file, as Keras and PyTorch save".to_owned()));
        }
        let header_bytes = start.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
        if header_bytes > (length - 8).min(MAX_HEADER_BYTES) {
            return Err(malformed(format!(
                "its header claims {header_bytes} bytes, and the file has {length}"
            )));
        }
        let header = next_bytes(&mut file, header_bytes as usize).map_err(|error| unreadable(path, error))?;
        let header: Metadata =
            serde_json::from_slice(&header).map_err(|error| malformed(error.to_string()))?;
        let claimed = (header.data_len() as u64).saturating_add(8 + header_bytes);
        if claimed != length {
            return Err(malformed(format!(
                "its header claims {claimed} bytes in all, and the file has {length}"
            )));
        }
        Ok(Self { path, file, header })
    }

    /// A text from the header's `__metadata__`.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    /// Reads one tensor at a time, so that the file is never in memory beside its tensors.
    pub fn tensors(mut self, engine: &Engine) -> Result<Vec<(String, Tensor)>> {
        let mut entries: Vec<_> = self.header.tensors().into_iter().collect();
        entries.sort_by_key(|(name, entry)| (entry.data_offsets, name.clone()));
        let tensors = entries.into_iter().map(|(name, entry)| {
            let bytes = next_bytes(&mut self.file, entry.data_offsets.1 - entry.data_offsets.0);
            let bytes = bytes.map_err(|error| unreadable(self.path, error))?;
            match tensor(engine, &entry.shape, entry.dtype, &bytes) {
                Err(Fault::Raised(error)) if error.kind() != ErrorKind::OutOfMemory => {
                    Err(unreadable(self.path, format!("tensor {name:?}: {}", error.message())))
                }
                tensor => Ok((name, tensor?)),
            }
        });
        tensors.collect()
    }
}

fn next_bytes(file: &mut File, count: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(count)?;
    match file.take(count as u64).read_to_end(&mut bytes)? {
        read if read == count => Ok(bytes),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

/// Writes the tensors in their order, one at a time, with `notes` in the header.
pub(crate) fn write<const N: usize>(
    path: &Path,
    notes: [(&str, String); N],
    tensors: &[(String, Tensor)],
) -> Result<()> {
    let (mut entries, mut end) = (Vec::new(), 0);
    for (name, tensor) in tensors {
        let stored = SAME_TYPES.iter().find(|(_, ours)| *ours == tensor.dtype());
        let &(dtype, _) =
            stored.ok_or_else(|| unwritable(path, format!("{} cannot be stored", tensor.dtype())))?;
        let data_offsets = (end, end + tensor.spec().bytes());
        entries.push((name.clone(), TensorInfo { dtype, shape: tensor.shape().to_vec(), data_offsets }));
        end = data_offsets.1;
    }
    let notes = notes.into_iter().map(|(key, text)| (key.to_owned(), text)).collect();
    let header = Metadata::new(Some(notes), entries).map_err(|error| unwritable(path, error))?;
    // Going through a JSON value sorts the keys, so that the same model always gives the same bytes.
    let header = serde_json::to_value(header).map_err(|error| unwritable(path, error))?.to_string();
    let padded = header.len().next_multiple_of(8);
    if padded as u64 > MAX_HEADER_BYTES {
        return Err(unwritable(
            path,
            format!("its header would have {padded} bytes, and the limit is {MAX_HEADER_BYTES}"),
        ));
    }
    write_whole(path, |file| {
        file.write_all(&(padded as u64).to_le_bytes())?;
        file.write_all(header.as_bytes())?;
        file.write_all(&b"        "[..padded - header.len()])?;
        for (_, tensor) in tensors {
            file.write_all(&tensor.to_bytes().map_err(|error| io::Error::other(error.to_string()))?)?;
        }
        Ok(())
    })
}

fn tensor(engine: &Engine, shape: &[usize], dtype: Dtype, bytes: &[u8]) -> Result<Tensor> {
    if let Some(&(_, same)) = SAME_TYPES.iter().find(|(stored, _)| *stored == dtype) {
        return Ok(engine.tensor_from_bytes(shape, same, bytes)?);
    }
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
