//! Opening files: unpacking gzip on the way, refusing bombs, and telling what a wrong file really
//! is.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, Take};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use nnscript_core::{Error, Result};
use nnscript_engine::ext::Bytes;

use super::{in_file, malformed, unreadable};

/// Real data seldom packs a tenth as well as this, and a bomb packs four times better.
pub(super) const MAX_PACKING_RATIO: u64 = 250;
/// What a gzip stream may unpack to beyond that ratio.
const GZIP_ALLOWANCE: u64 = 32_000_000;
/// Deflate can do no better.
pub(super) const BEST_PACKING_RATIO: u64 = 1032;
const BUFFER_BYTES: usize = 1 << 16;

/// How files begin, what they are, and what to do with one.
const SIGNATURES: [(&[u8], &str, &str); 20] = [
    (
        b"PK\x03\x04",
        "a zip archive, as .npz, .xlsx, .keras and PyTorch files are",
        "load reads .npz; save a spreadsheet as CSV, and unpack other archives",
    ),
    (
        b"\x89HDF",
        "an HDF5 file",
        "load_model reads Keras's; save other data as .npz",
    ),
    (
        b"\x93NUMPY",
        "a .npy file",
        "end its name with .npy, and use load",
    ),
    (b"\x89PNG", "a PNG image", "use load_img"),
    (b"\xff\xd8\xff", "a JPEG image", "use load_img"),
    (b"GIF87a", "a GIF image", "use load_img"),
    (b"GIF89a", "a GIF image", "use load_img"),
    (b"II*\0", "a TIFF image", "convert it to PNG"),
    (b"MM\0*", "a TIFF image", "convert it to PNG"),
    (
        b"\xd0\xcf\x11\xe0",
        "an old Office file, such as .xls",
        "save it as CSV",
    ),
    (
        b"PAR1\x15",
        "a Parquet file",
        "end its name with .parquet, and use load",
    ),
    (b"SQLite format 3", "an SQLite database", "export it as CSV"),
    (b"%PDF-", "a PDF document", "export the data itself"),
    (b"\x1f\x8b", "gzipped", "unpack it first"),
    (b"BZh91AY", "packed with bzip2", "unpack it first"),
    (b"\xfd7zXZ", "packed with xz", "unpack it first"),
    (b"\x28\xb5\x2f\xfd", "packed with zstd", "unpack it first"),
    (
        b"version https://git-lfs",
        "a Git LFS pointer",
        "run git lfs pull",
    ),
    (
        b"<!doctype html",
        "a web page",
        "download the raw file, not the page that shows it",
    ),
    (
        b"<html",
        "a web page",
        "download the raw file, not the page that shows it",
    ),
];

/// The error for a file that should be `expected`, if its first bytes show that it is something
/// else.
pub(super) fn wrong_format(head: &[u8], expected: &str) -> Option<Error> {
    let head = head.trim_ascii_start();
    let matches = |start: &[u8]| {
        head.get(..start.len())
            .is_some_and(|head| head.eq_ignore_ascii_case(start))
    };
    let (_, what, help) = SIGNATURES.iter().find(|(start, ..)| matches(start))?;
    Some(malformed(format!("it is not {expected}: it is {what}")).with_help(*help))
}

/// Opens a file for reading, with an error that names it.
pub fn open(path: &Path) -> Result<File> {
    if path.is_dir() {
        return Err(unreadable(path, "it is a folder"));
    }
    File::open(path).map_err(|error| {
        if path.is_relative() {
            unreadable(path, error).with_help(
                "a path is relative to the working directory; script_dir() gives the script's \
                 folder",
            )
        } else {
            unreadable(path, error)
        }
    })
}

/// What error messages call a file that is in memory, in place of a path.
pub(super) const MEMORY_NAME: &str = "the bytes";

/// Where the contents of a file are.
#[derive(Clone, Copy)]
pub(crate) enum Location<'a> {
    Disk(&'a Path),
    Memory(&'a [u8]),
}

pub(super) trait BufReadSeek: BufRead + Seek {}

impl<R: BufRead + Seek> BufReadSeek for R {}

impl<'a> Location<'a> {
    /// What error messages call the file.
    pub(super) fn name(self) -> &'a Path {
        match self {
            Self::Disk(path) => path,
            Self::Memory(_) => Path::new(MEMORY_NAME),
        }
    }

    /// Returns a reader at the start of the contents, and their length.
    pub(super) fn open(self) -> Result<(Box<dyn BufReadSeek + 'a>, u64)> {
        match self {
            Self::Disk(path) => {
                let file = open(path)?;
                let length = file
                    .metadata()
                    .map_err(|error| unreadable(path, error))?
                    .len();
                Ok((Box::new(BufReader::new(file)), length))
            }
            Self::Memory(bytes) => Ok((Box::new(Cursor::new(bytes)), bytes.len() as u64)),
        }
    }
}

/// What is known of how much a source holds before it is read.
#[derive(Clone, Copy)]
pub(super) enum Length {
    Exactly(u64),
    AtMost(u64),
}

impl Length {
    /// Refuses a header that claims what cannot be there. `what` is its shape and type.
    pub fn check(self, claimed: u64, what: impl std::fmt::Display) -> Result<()> {
        let claim = format!("its header claims {what}, or {claimed} bytes in all");
        match self {
            Self::Exactly(length) if claimed < length => Err(malformed(format!(
                "{claim}, but there are {length}: more follows the array"
            ))),
            Self::Exactly(length) if claimed > length => {
                Err(cut_short(format!("{claim}, but it ends after {length}")))
            }
            Self::AtMost(length) if claimed > length => Err(cut_short(format!(
                "{claim}, but it cannot unpack to that much"
            ))),
            _ => Ok(()),
        }
    }
}

pub(super) fn cut_short(why: impl std::fmt::Display) -> Error {
    malformed(why).with_help("the file is cut short or damaged: copy or download it again")
}

/// Why reading failed, where more was due.
pub(super) fn failed_read(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => cut_short("it ends too soon"),
        _ => malformed(error),
    }
}

/// Reads on to the end, which must come at once. An archive's checksum is only compared there.
pub(super) fn expect_end(reader: &mut impl Read) -> Result<()> {
    match reader.read(&mut [0]).map_err(failed_read)? {
        0 => Ok(()),
        _ => Err(malformed("more follows the array than its header claims")),
    }
}

/// A file's contents, unpacked on the way if it is gzipped.
pub(super) struct Input {
    reader: Box<dyn BufRead>,
    pub length: Length,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let file = open(path)?;
        // A pipe has no length.
        let length = file
            .metadata()
            .ok()
            .filter(|about| about.is_file())
            .map(|about| about.len());
        Self::new(file, length).map_err(in_file(path))
    }

    pub fn new(source: impl Read + 'static, length: Option<u64>) -> Result<Self> {
        let mut source = BufReader::with_capacity(BUFFER_BYTES, source);
        if !source
            .fill_buf()
            .map_err(malformed)?
            .starts_with(&[0x1f, 0x8b])
        {
            let length = length.map_or(Length::AtMost(u64::MAX), Length::Exactly);
            return Ok(Self {
                reader: Box::new(source),
                length,
            });
        }
        let unpacker = Unpacker {
            decoder: MultiGzDecoder::new(source.take(u64::MAX)),
            unpacked: 0,
        };
        let length = Length::AtMost(
            length
                .unwrap_or(u64::MAX)
                .saturating_mul(BEST_PACKING_RATIO),
        );
        Ok(Self {
            reader: Box::new(BufReader::with_capacity(BUFFER_BYTES, unpacker)),
            length,
        })
    }

    /// The first bytes, which are still to be read.
    pub fn head(&mut self) -> Result<&[u8]> {
        self.reader.fill_buf().map_err(malformed)
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.read(buffer)
    }
}

struct Unpacker<R> {
    decoder: MultiGzDecoder<Take<R>>,
    unpacked: u64,
}

impl<R: BufRead> Read for Unpacker<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let damaged =
            |error| io::Error::other(format!("its gzip stream is cut short or damaged: {error}"));
        let count = self.decoder.read(buffer).map_err(damaged)?;
        self.unpacked += count as u64;
        let packed = u64::MAX - self.decoder.get_ref().limit();
        if self.unpacked > GZIP_ALLOWANCE + packed * MAX_PACKING_RATIO {
            return Err(io::Error::other(bomb(packed, self.unpacked)));
        }
        Ok(count)
    }
}

pub(super) fn bomb(packed: u64, unpacked: u64) -> String {
    let [packed, unpacked] =
        [packed, unpacked].map(|bytes| Bytes(bytes.try_into().unwrap_or(usize::MAX)));
    format!(
        "{packed} of it unpacks to {unpacked}, over {MAX_PACKING_RATIO} times as much, as a \
         decompression bomb does; if you trust it, unpack it first"
    )
}

/// Reads to the end, which must come within `limit` bytes. Memory grows only as data arrives.
pub(super) fn read_up_to(reader: impl Read, limit: u64, path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader
        .take(limit.saturating_add(1))
        .read_to_end(&mut bytes)
        .map_err(|error| unreadable(path, error))?;
    if bytes.len() as u64 > limit {
        return Err(unreadable(
            path,
            format!("it holds more than the {limit} bytes that it may"),
        ));
    }
    Ok(bytes)
}

/// Reads a text of at most `limit` bytes, which may be gzipped. It is UTF-8 unless a byte order
/// mark says UTF-16.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    let input = Input::open(path)?;
    if let Length::Exactly(length) = input.length
        && length > limit
    {
        return Err(unreadable(
            path,
            format!("it has {length} bytes, and the limit is {limit}"),
        ));
    }
    let bytes = read_up_to(
        encoding_rs_io::DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(input),
        limit,
        path,
    )?;
    // Most binary formats give themselves away by their zeros.
    let zero = bytes.iter().position(|&byte| byte == 0);
    let (bytes, at) = match (String::from_utf8(bytes), zero) {
        (Ok(text), None) => return Ok(text),
        (Ok(text), Some(at)) => (text.into_bytes(), at),
        (Err(error), _) => {
            let at = error.utf8_error().valid_up_to();
            (error.into_bytes(), at)
        }
    };
    if let Some(error) = wrong_format(&bytes, "text") {
        return Err(in_file(path)(error));
    }
    let line = 1 + bytes[..at].iter().filter(|&&byte| byte == b'\n').count();
    Err(unreadable(
        path,
        format!("line {line} is not UTF-8 text (byte {:#04x})", bytes[at]),
    )
    .with_help("save the file as UTF-8"))
}
