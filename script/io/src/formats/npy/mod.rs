//! NumPy's `.npy` files, whole or a few rows at a time, and `.npz` archives of them.
//!
//! `npyz` and `ndarray-npy` parse the header with `py_literal`, whose build needs a C compiler. It
//! does not get through a header of 24 nested brackets in 20 seconds, and `npyz` allocates whatever
//! length a header claims.

mod text;

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use nnscript_core::{DType, Engine, Result, Shape, Spec, Tensor};
use serde_json::Value as Json;
use zip::write::{SimpleFileOptions, ZipWriter};

use self::text::Text;
use super::elements::{self, Kind, Stored};
use super::input::{Input, Length, expect_end, failed_read, wrong_format};
use super::output::{write_packed, write_seeking};
use super::zip::Archive;
use super::{check_room, in_file, malformed, open, unreadable, unwritable};
use crate::names;

const MAGIC: &[u8] = b"\x93NUMPY";
const NEWEST_VERSION: u8 = 3;
/// NumPy's own limit.
const MAX_HEADER_BYTES: u32 = 10_000;
const ALIGNMENT: usize = 64;
/// About what a string takes in memory besides its letters.
const BYTES_BESIDE_A_STRING: usize = 100;

const KINDS: [(&str, Kind); 12] = [
    ("b1", Kind::Bool),
    ("u1", Kind::U8),
    ("i1", Kind::I8),
    ("u2", Kind::U16),
    ("i2", Kind::I16),
    ("u4", Kind::U32),
    ("i4", Kind::I32),
    ("u8", Kind::U64),
    ("i8", Kind::I64),
    ("f2", Kind::F16),
    ("f4", Kind::F32),
    ("f8", Kind::F64),
];

#[derive(Clone, Copy)]
enum Elements {
    Numbers(Stored),
    Text(Text),
}

struct Header {
    elements: Elements,
    shape: Shape,
    /// Whether the first axis varies fastest, where that makes a difference.
    is_transposed: bool,
    /// Where the elements start.
    bytes: u64,
}

impl Header {
    fn read(reader: &mut impl Read, length: Length) -> Result<Self> {
        let mut start = Vec::new();
        reader
            .by_ref()
            .take(8)
            .read_to_end(&mut start)
            .map_err(failed_read)?;
        let Some(&[version, _]) = start.strip_prefix(MAGIC) else {
            reader
                .take(64)
                .read_to_end(&mut start)
                .map_err(failed_read)?;
            let unknown = || malformed("it is not a .npy file: it does not start as one");
            return Err(wrong_format(&start, "a .npy file")
                .filter(|_| !start.starts_with(MAGIC))
                .unwrap_or_else(unknown));
        };
        if !(1..=NEWEST_VERSION).contains(&version) {
            let why = format!(
                "its .npy format version is {version}, and this nnscript reads 1 to \
                 {NEWEST_VERSION}"
            );
            return Err(malformed(why).with_help("use a newer nnscript"));
        }
        let mut size = [0; 4];
        let size_bytes = if version == 1 { 2 } else { 4 };
        reader
            .read_exact(&mut size[..size_bytes])
            .map_err(failed_read)?;
        let size = u32::from_le_bytes(size);
        if size > MAX_HEADER_BYTES {
            return Err(malformed(format!(
                "its header claims {size} bytes, and the limit is {MAX_HEADER_BYTES}"
            )));
        }
        let mut text = vec![0; size as usize];
        reader.read_exact(&mut text).map_err(failed_read)?;
        let text = String::from_utf8_lossy(&text);

        let (descr, is_fortran, sizes) = fields(&text).ok_or_else(|| {
            malformed(format!(
                "its header is not NumPy's: {}",
                names::quoted(text.trim())
            ))
        })?;
        let (elements, data_bytes) = match descr.as_str().and_then(Text::parse) {
            Some(text) => {
                let times = |bytes: u64, &size: &usize| bytes.saturating_mul(size as u64);
                (
                    Elements::Text(text),
                    sizes.iter().fold(text.size as u64, times),
                )
            }
            None => {
                let stored = stored(&descr)?;
                (Elements::Numbers(stored), stored.kind.bytes(&sizes))
            }
        };
        let bytes = (start.len() + size_bytes) as u64 + u64::from(size);
        length.check(
            data_bytes.saturating_add(bytes),
            format_args!("{sizes:?} of {descr}"),
        )?;
        let is_transposed = is_fortran && sizes.iter().filter(|&&size| size > 1).count() > 1;
        let dtype = match elements {
            Elements::Numbers(stored) => stored.kind.dtype(),
            Elements::Text(_) => DType::U8,
        };
        Ok(Self {
            elements,
            shape: Spec::new(sizes, dtype)?.shape,
            is_transposed,
            bytes,
        })
    }
}

/// The header is a Python literal, which differs from JSON only in its spelling.
fn fields(text: &str) -> Option<(Json, bool, Vec<usize>)> {
    let compact: String = text.chars().filter(|c| !c.is_ascii_whitespace()).collect();
    // Python 2 ends long integers with an L.
    let spellings = [
        ("'", "\""),
        ("True", "true"),
        ("False", "false"),
        ("L,", ","),
        ("L)", ")"),
        (",)", ")"),
        (",}", "}"),
        ("(", "["),
        (")", "]"),
    ];
    let json = spellings
        .iter()
        .fold(compact, |text, (python, json)| text.replace(python, json));
    let header: Json = serde_json::from_str(&json).ok()?;
    let sizes = header
        .get("shape")?
        .as_array()?
        .iter()
        .map(|size| size.as_u64()?.try_into().ok());
    Some((
        header.get("descr")?.clone(),
        header.get("fortran_order")?.as_bool()?,
        sizes.collect::<Option<_>>()?,
    ))
}

fn stored(descr: &Json) -> Result<Stored> {
    let Some(descr) = descr.as_str() else {
        return Err(malformed("it holds records with named fields")
            .with_help("save each field as an array of its own"));
    };
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    if let Some(&(_, kind)) = KINDS.iter().find(|(known, _)| *known == code) {
        return Ok(Stored {
            kind,
            is_big_endian: descr.starts_with('>'),
        });
    }
    let (what, help) = match code.chars().next() {
        Some('O') => (
            "pickled Python objects, which are never loaded",
            "save an array of numbers, with rows of one length, or text with astype(str)",
        ),
        Some('M' | 'm') => ("dates or durations", "save them as numbers, such as days"),
        Some('c') => ("complex numbers", "save their real and imaginary parts"),
        Some('V') => (
            "raw bytes, as NumPy saves bfloat16",
            "save bfloat16 as .safetensors",
        ),
        _ => (
            "a type that is not supported",
            "convert it with astype(\"float32\")",
        ),
    };
    Err(malformed(format!("it holds {what} ({})", names::quoted(descr))).with_help(help))
}

/// The array that is all of `reader`.
pub(super) fn array(engine: &Engine, mut reader: impl Read, length: Length) -> Result<Tensor> {
    let Header {
        elements,
        shape,
        is_transposed,
        ..
    } = Header::read(&mut reader, length)?;
    let stored = match elements {
        Elements::Numbers(stored) => stored,
        Elements::Text(_) if is_transposed => {
            return Err(malformed("it holds text in Fortran order")
                .with_help("save np.ascontiguousarray(x)"));
        }
        Elements::Text(text) => {
            let count = shape.iter().product::<usize>();
            let memory = engine.memory();
            let room = memory
                .limit_bytes
                .map(|limit| limit.saturating_sub(memory.bytes));
            // The script's arrays are made even where they are empty.
            let arrays = shape
                .iter()
                .fold(1, |all: usize, &size| all.saturating_mul(size.max(1)));
            check_room(
                arrays.saturating_mul(BYTES_BESIDE_A_STRING + text.size / 4),
                room,
                "text",
            )?;
            let strings = text.read(&mut reader, count)?;
            expect_end(&mut reader)?;
            return engine.strings(shape, strings);
        }
    };
    let mut sizes = shape.to_vec();
    if is_transposed {
        sizes.reverse();
    }
    let tensor = stored.tensor(engine, &sizes, &mut reader)?;
    expect_end(&mut reader)?;
    if is_transposed {
        tensor.permute(tensor.axes().into_iter().rev().collect::<Vec<_>>())
    } else {
        Ok(tensor)
    }
}

/// Reads a `.npy` file.
pub fn read(path: &Path, engine: &Engine) -> Result<Tensor> {
    let input = Input::open(path)?;
    let length = input.length;
    array(engine, input, length).map_err(in_file(path))
}

/// An `.npz` archive.
pub struct Arrays<'a> {
    path: &'a Path,
    archive: Archive<'a>,
}

impl<'a> Arrays<'a> {
    /// Opens the archive, without unpacking any array.
    pub fn open(path: &'a Path) -> Result<Self> {
        Ok(Self {
            path,
            archive: Archive::open(super::Location::Disk(path))?,
        })
    }

    /// The names of the arrays.
    pub fn names(&self) -> Vec<String> {
        self.archive
            .names()
            .iter()
            .map(|entry| array_name(entry).to_owned())
            .collect()
    }

    /// Reads the arrays whose names `is_wanted` accepts.
    pub fn tensors_where(
        mut self,
        engine: &Engine,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<(String, Tensor)>> {
        let mut tensors = Vec::new();
        for entry in self
            .archive
            .names()
            .iter()
            .filter(|entry| is_wanted(array_name(entry)))
        {
            let (reader, length) = self.archive.entry(entry).map_err(in_file(self.path))?;
            let tensor = array(engine, reader, Length::Exactly(length)).map_err(|error| {
                let help = error
                    .help()
                    .map_or(String::new(), |help| format!("{help}; "));
                let error =
                    error.with_help(help + "load(path, #{ only: [..] }) leaves other arrays out");
                in_file(self.path)(
                    error.within(format_args!("array {}", names::quoted(array_name(entry)))),
                )
            })?;
            tensors.push((array_name(entry).to_owned(), tensor));
        }
        Ok(tensors)
    }
}

fn array_name(entry: &str) -> &str {
    entry.strip_suffix(".npy").unwrap_or(entry)
}

/// A `.npy` file whose rows are read when they are asked for.
pub struct Rows {
    path: PathBuf,
    file: File,
    header: Header,
    stored: Stored,
}

impl Rows {
    /// Opens the file and reads its header.
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = open(path)?;
        let length = Length::Exactly(
            file.metadata()
                .map_err(|error| unreadable(path, error))?
                .len(),
        );
        let header = Header::read(&mut file, length).map_err(in_file(path))?;
        let Elements::Numbers(stored) = header.elements else {
            return Err(
                unreadable(path, "it holds text, which is not read a batch at a time")
                    .with_help("load it whole"),
            );
        };
        if header.is_transposed {
            return Err(unreadable(
                path,
                "it is in Fortran order, so each row is scattered all over it",
            )
            .with_help("save np.ascontiguousarray(x), or load it whole"));
        }
        Ok(Self {
            path: path.to_owned(),
            file,
            header,
            stored,
        })
    }

    /// The shape of the whole array.
    pub fn shape(&self) -> Shape {
        self.header.shape
    }

    /// The rows at `indices`, which are in range.
    pub fn take(&self, engine: &Engine, indices: &[usize]) -> Result<Tensor> {
        let stored = self.stored;
        let Header {
            shape,
            bytes: start,
            ..
        } = self.header;
        let dtype = stored.kind.dtype();
        let row_size = shape[1..].iter().product::<usize>() as u64;
        // Neighbours are read together.
        let mut runs = indices.chunk_by(|row, next| row + 1 == *next);
        let mut file = &self.file;
        let mut scratch = Vec::new();
        let mut elements = 0..0;
        let tensor = engine.tensor_from_chunks(
            [&[indices.len()], &shape[1..]].concat(),
            dtype,
            |mut chunk| {
                while !chunk.is_empty() {
                    if elements.is_empty() {
                        let run = runs
                            .next()
                            .expect("the tensor has no more rows than there are indices");
                        elements = run[0] as u64 * row_size..(run[0] + run.len()) as u64 * row_size;
                        file.seek(SeekFrom::Start(
                            start + elements.start * stored.kind.size() as u64,
                        ))
                        .map_err(malformed)?;
                    }
                    let count =
                        (elements.end - elements.start).min((chunk.len() / dtype.size()) as u64);
                    let (part, rest) = chunk.split_at_mut(count as usize * dtype.size());
                    stored.read(&mut file, elements.start, part, &mut scratch)?;
                    // The engine would refuse it too, but could only give its place in the batch.
                    if let Some(at) = elements::first_not_finite(part, dtype) {
                        let why = format!(
                            "row {} has a NaN or an infinity, counting from 0",
                            (elements.start + at as u64) / row_size
                        );
                        return Err(malformed(why).with_help("drop that row or fill in the value"));
                    }
                    elements.start += count;
                    chunk = rest;
                }
                Ok(())
            },
        );
        tensor.map_err(in_file(&self.path))
    }
}

/// Writes a `.npy` file.
pub fn write(path: &Path, tensor: &Tensor) -> Result<()> {
    let header = header_of(path, tensor)?;
    write_packed(path, |file| {
        file.write_all(&header)
            .and_then(|()| write_elements(tensor, file))
    })
}

/// Writes a `.npz` archive.
pub fn write_archive(path: &Path, tensors: &[(String, Tensor)]) -> Result<()> {
    let headers = tensors
        .iter()
        .map(|(_, tensor)| header_of(path, tensor))
        .collect::<Result<Vec<_>>>()?;
    write_seeking(path, |file| {
        let mut archive = ZipWriter::new(file);
        for ((name, tensor), header) in tensors.iter().zip(headers) {
            let bytes = match tensor.as_strings() {
                Ok(strings) => strings.len() * text::width(strings) * 4,
                Err(_) => tensor.spec().bytes(),
            };
            let is_large = (header.len() + bytes) as u64 >= u32::MAX.into();
            // An archive names the system that made it. One name gives the same bytes everywhere.
            let options = SimpleFileOptions::default()
                .system(zip::System::Unix)
                .compression_method(zip::CompressionMethod::Stored)
                .large_file(is_large);
            archive.start_file(format!("{name}.npy"), options)?;
            archive.write_all(&header)?;
            write_elements(tensor, &mut archive)?;
        }
        archive.finish().map(drop).map_err(io::Error::from)
    })
}

fn write_elements(tensor: &Tensor, file: &mut dyn Write) -> io::Result<()> {
    match tensor.as_strings() {
        Ok(strings) => text::write(strings, file),
        Err(_) => elements::write(tensor, file),
    }
}

/// As NumPy's version 1 has it.
fn header_of(path: &Path, tensor: &Tensor) -> Result<Vec<u8>> {
    let is_its_kind = |(_, kind): &&(&str, Kind)| Some(*kind) == Kind::of(tensor.dtype());
    let descr = match (tensor.as_strings(), KINDS.iter().find(is_its_kind)) {
        (Ok(strings), _) => format!("<U{}", text::width(strings)),
        (_, Some((code, kind))) if kind.size() == 1 => format!("|{code}"),
        (_, Some((code, _))) => format!("<{code}"),
        (_, None) => {
            return Err(unwritable(path, format!("NumPy has no {}", tensor.dtype()))
                .with_help("save it as .safetensors, or convert it with astype(\"float32\")"));
        }
    };
    let sizes: Vec<String> = tensor.shape().iter().map(usize::to_string).collect();
    let comma = if sizes.len() == 1 { "," } else { "" };
    let text = format!(
        "{{'descr': '{descr}', 'fortran_order': False, 'shape': ({}{comma}), }}",
        sizes.join(", ")
    );
    let before = MAGIC.len() + 4;
    let size = (before + text.len() + 1).next_multiple_of(ALIGNMENT) - before;
    Ok([
        MAGIC,
        &[1, 0],
        &(size as u16).to_le_bytes(),
        format!("{text:0$}\n", size - 1).as_bytes(),
    ]
    .concat())
}
