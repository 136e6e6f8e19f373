//! NumPy's arrays of text. Every string takes the same room, and is padded with zeros.

use std::io::{self, Read, Write};

use nnscript_core::Result;

use crate::formats::input::failed_read;
use crate::formats::malformed;

/// The type of such an array.
#[derive(Clone, Copy)]
pub(super) struct Text {
    /// The bytes that each string takes.
    pub size: usize,
    encoding: Encoding,
}

#[derive(Clone, Copy)]
enum Encoding {
    /// Python's `bytes`, which are taken for UTF-8.
    Bytes,
    Utf32 {
        is_big_endian: bool,
    },
}

impl Text {
    /// From a description such as `<U12` or `|S3`.
    pub fn parse(descr: &str) -> Option<Self> {
        let code = descr.trim_start_matches(['<', '>', '|', '=']);
        let length: usize = code.get(1..)?.parse().ok().filter(|&length| length > 0)?;
        let is_big_endian = descr.starts_with('>');
        let (size, encoding) = match code.get(..1)? {
            "S" => (length, Encoding::Bytes),
            "U" => (length.checked_mul(4)?, Encoding::Utf32 { is_big_endian }),
            _ => return None,
        };
        Some(Self { size, encoding })
    }

    pub fn read(self, reader: &mut impl Read, count: usize) -> Result<Vec<String>> {
        let mut strings = Vec::new();
        let mut bytes = Vec::new();
        for index in 0..count {
            bytes.clear();
            let mut one = reader.take(self.size as u64);
            if one.read_to_end(&mut bytes).map_err(failed_read)? < self.size {
                return Err(failed_read(io::ErrorKind::UnexpectedEof.into()));
            }
            let text = self.decode(&bytes).ok_or_else(|| {
                malformed(format!("string {index} is not valid text"))
                    .with_help("decode it before saving it")
            })?;
            strings.push(text.trim_end_matches('\0').to_owned());
        }
        Ok(strings)
    }

    fn decode(self, bytes: &[u8]) -> Option<String> {
        let Encoding::Utf32 { is_big_endian } = self.encoding else {
            return String::from_utf8(bytes.to_vec()).ok();
        };
        let number = if is_big_endian {
            u32::from_be_bytes
        } else {
            u32::from_le_bytes
        };
        let (letters, _) = bytes.as_chunks();
        letters
            .iter()
            .map(|&letter| char::from_u32(number(letter)))
            .collect()
    }
}

/// The letters that each of `strings` has room for, when they are written.
pub(super) fn width(strings: &[impl AsRef<str>]) -> usize {
    let lengths = strings.iter().map(|text| text.as_ref().chars().count());
    lengths.fold(1, usize::max)
}

/// As little-endian UTF-32.
pub(super) fn write(strings: &[impl AsRef<str>], file: &mut dyn Write) -> io::Result<()> {
    let width = width(strings);
    for text in strings {
        let padded = text
            .as_ref()
            .chars()
            .chain(std::iter::repeat('\0'))
            .take(width);
        file.write_all(&Vec::from_iter(
            padded.flat_map(|letter| u32::from(letter).to_le_bytes()),
        ))?;
    }
    Ok(())
}
