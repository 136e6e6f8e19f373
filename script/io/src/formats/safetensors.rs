//! safetensors files. Types that the engine lacks are narrowed, unless a value would not fit.

use std::io::{self, BufRead, Read, Seek, Write};
use std::path::Path;

use nnscript_core::{Engine, Error, ErrorKind, Result, Spec, Tensor};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::elements::{self, Kind, Stored};
use super::input::{BufReadSeek, MEMORY_NAME, wrong_format};
use super::{Location, in_file, malformed, unreadable, unwritable, write_whole};
use crate::names;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Where the header keeps its notes, so no tensor can have this name.
const NOTES_KEY: &str = "__metadata__";

const KINDS: [(Dtype, Kind); 13] = [
    (Dtype::BOOL, Kind::Bool),
    (Dtype::U8, Kind::U8),
    (Dtype::I8, Kind::I8),
    (Dtype::U16, Kind::U16),
    (Dtype::I16, Kind::I16),
    (Dtype::U32, Kind::U32),
    (Dtype::I32, Kind::I32),
    (Dtype::U64, Kind::U64),
    (Dtype::I64, Kind::I64),
    (Dtype::F16, Kind::F16),
    (Dtype::BF16, Kind::BF16),
    (Dtype::F32, Kind::F32),
    (Dtype::F64, Kind::F64),
];

/// A file whose header has been read and checked against its length.
pub struct Reader<'a> {
    path: &'a Path,
    file: Box<dyn BufReadSeek + 'a>,
    header: Metadata,
}

impl<'a> Reader<'a> {
    /// Opens the file and reads its header.
    pub fn open(path: &'a Path) -> Result<Self> {
        Self::new(Location::Disk(path))
    }

    pub(super) fn new(location: Location<'a>) -> Result<Self> {
        let path = location.name();
        let broken =
            |why: String| unreadable(path, format!("it is not a whole safetensors file: {why}"));
        let (mut file, length) = location.open()?;
        let head = file.fill_buf().map_err(|error| unreadable(path, error))?;
        // A header's length can look like another format's first bytes.
        if head.get(8) != Some(&b'{')
            && let Some(error) = wrong_format(head, "a whole safetensors file")
        {
            return Err(in_file(path)(error));
        }
        let start =
            next_bytes(&mut file, 8).map_err(|_| broken(format!("it has only {length} bytes")))?;
        let header_bytes = start
            .iter()
            .rev()
            .fold(0, |number, &byte| number << 8 | u64::from(byte));
        if header_bytes > length.saturating_sub(8).min(MAX_HEADER_BYTES) {
            return Err(broken(format!(
                "its header claims {header_bytes} bytes, and the file has {length}"
            )));
        }
        let header = next_bytes(&mut file, header_bytes as usize)
            .map_err(|error| unreadable(path, error))?;
        let header: Metadata =
            serde_json::from_slice(&header).map_err(|error| broken(error.to_string()))?;
        let claimed = (header.data_len() as u64).saturating_add(8 + header_bytes);
        if claimed != length {
            return Err(broken(format!(
                "its header claims {claimed} bytes in all, and the file has {length}"
            )));
        }
        Ok(Self { path, file, header })
    }

    /// A text from the header's `__metadata__`.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.header
            .metadata()
            .as_ref()?
            .get(key)
            .map(String::as_str)
    }

    /// The names of the tensors, in the order of their data.
    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    /// The name and the shape of each tensor.
    pub fn shapes(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        self.header
            .tensors()
            .into_iter()
            .map(|(name, entry)| (name, entry.shape.clone()))
    }

    /// Reads straight into the tensors, so that the file is never in memory beside them.
    pub fn tensors(self, engine: &Engine) -> Result<Vec<(String, Tensor)>> {
        self.tensors_where(engine, |_| true)
    }

    /// Reads the tensors whose names `is_wanted` accepts.
    pub fn tensors_where(
        self,
        engine: &Engine,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<(String, Tensor)>> {
        let mut tensors = Vec::new();
        self.for_each_tensor(engine, is_wanted, |name, tensor| {
            tensors.push((name, tensor));
            Ok(())
        })?;
        Ok(tensors)
    }

    /// Hands each of those to `take` before it reads the next.
    pub fn for_each_tensor(
        mut self,
        engine: &Engine,
        is_wanted: impl Fn(&str) -> bool,
        mut take: impl FnMut(String, Tensor) -> Result<()>,
    ) -> Result<()> {
        let mut entries: Vec<_> = self.header.tensors().into_iter().collect();
        entries.sort_by_key(|(name, entry)| (entry.data_offsets, name.clone()));
        for (name, entry) in entries {
            if !is_wanted(&name) {
                let bytes = entry.data_offsets.1 - entry.data_offsets.0;
                self.file
                    .seek_relative(bytes as i64)
                    .map_err(|error| unreadable(self.path, error))?;
                continue;
            }
            let tensor = match KINDS.iter().find(|(dtype, _)| *dtype == entry.dtype) {
                Some(&(_, kind)) => {
                    Stored::little_endian(kind).tensor(engine, &entry.shape, &mut self.file)
                }
                None => Err(malformed(format!(
                    "the type {} is not supported",
                    entry.dtype
                ))),
            };
            let tensor = tensor
                .map_err(|error| error.within(format_args!("tensor {}", names::quoted(&name))));
            take(name, tensor.map_err(in_file(self.path))?)?;
        }
        Ok(())
    }
}

fn next_bytes(file: &mut impl Read, count: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(count)?;
    match file.take(count as u64).read_to_end(&mut bytes)? {
        read if read == count => Ok(bytes),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

/// Writes the tensors in their order, one at a time, with `notes` in the header.
pub fn write<const N: usize>(
    path: &Path,
    notes: [(&str, String); N],
    tensors: &[(String, Tensor)],
) -> Result<()> {
    let header = header(path, notes, specs(tensors))?;
    write_whole(path, |file| write_contents(file, &header, tensors))
}

/// [`write()`] for tensors that `make` computes from their index, so that only one exists at a time.
pub(crate) fn write_computed<const N: usize>(
    path: &Path,
    notes: [(&str, String); N],
    specs: &[(String, Spec)],
    make: impl Fn(usize) -> Result<Tensor>,
) -> Result<()> {
    let header = header(path, notes, specs.iter().cloned())?;
    write_whole(path, |file| {
        write_contents(file, &header, &[])?;
        (0..specs.len())
            .try_for_each(|index| elements::write(&make(index).map_err(io::Error::other)?, file))
    })
}

fn specs(tensors: &[(String, Tensor)]) -> impl Iterator<Item = (String, Spec)> {
    tensors
        .iter()
        .map(|(name, tensor)| (name.clone(), tensor.spec()))
}

/// Returns the bytes that [`write()`] would write.
pub(super) fn to_bytes<const N: usize>(
    notes: [(&str, String); N],
    tensors: &[(String, Tensor)],
) -> Result<Vec<u8>> {
    let name = Path::new(MEMORY_NAME);
    let header = header(name, notes, specs(tensors))?;
    let data_bytes: usize = tensors
        .iter()
        .map(|(_, tensor)| tensor.spec().bytes())
        .sum();
    let length = size_of::<u64>() + header.len() + data_bytes;
    let mut bytes = Vec::new();
    if bytes.try_reserve_exact(length).is_err() {
        let why = format!("out of memory: there is no room for a file of {length} bytes");
        return Err(Error::new(ErrorKind::OutOfMemory, why));
    }
    write_contents(&mut bytes, &header, tensors).map_err(|error| unwritable(name, error))?;
    Ok(bytes)
}

fn write_contents(
    file: &mut dyn Write,
    header: &str,
    tensors: &[(String, Tensor)],
) -> io::Result<()> {
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(header.as_bytes())?;
    tensors
        .iter()
        .try_for_each(|(_, tensor)| elements::write(tensor, file))
}

/// The JSON header, padded with spaces to a multiple of eight bytes. `path` is only for errors.
fn header<const N: usize>(
    path: &Path,
    notes: [(&str, String); N],
    specs: impl Iterator<Item = (String, Spec)>,
) -> Result<String> {
    let mut entries = Vec::new();
    let mut end = 0;
    for (name, spec) in specs {
        if name == NOTES_KEY {
            return Err(unwritable(
                path,
                format!("the format keeps the name {NOTES_KEY} for itself"),
            ));
        }
        let stored = KINDS
            .iter()
            .find(|(_, kind)| Some(*kind) == Kind::of(spec.dtype));
        let &(dtype, _) =
            stored.ok_or_else(|| unwritable(path, format!("{} cannot be stored", spec.dtype)))?;
        let data_offsets = (end, end + spec.bytes());
        entries.push((
            name,
            TensorInfo {
                dtype,
                shape: spec.shape.to_vec(),
                data_offsets,
            },
        ));
        end = data_offsets.1;
    }
    let notes = notes
        .into_iter()
        .map(|(key, text)| (key.to_owned(), text))
        .collect();
    let header = Metadata::new((N > 0).then_some(notes), entries)
        .map_err(|error| unwritable(path, error))?;
    // Going through a JSON value sorts the keys, so that the same model always gives the same
    // bytes.
    let header = serde_json::to_value(header)
        .map_err(|error| unwritable(path, error))?
        .to_string();
    let padded = header.len().next_multiple_of(8);
    if padded as u64 > MAX_HEADER_BYTES {
        return Err(unwritable(
            path,
            format!("its header would have {padded} bytes, and the limit is {MAX_HEADER_BYTES}"),
        ));
    }
    let padding = " ".repeat(padded - header.len());
    Ok(header + padding.as_str())
}
