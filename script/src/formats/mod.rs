//! File formats. Each reader checks what a header claims before it allocates for it, and its errors name
//! the file. A file is written whole or not at all.

pub(crate) mod cifar;
pub(crate) mod csv;
pub(crate) mod idx;
mod json;
pub(crate) mod model;
pub(crate) mod safetensors;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

use crate::fault::{Fault, Result};

/// An error about the file at `path`.
pub(crate) fn unreadable(path: &Path, why: impl Display) -> Fault {
    Fault::file(format!("cannot read {}: {why}", path.display()))
}

pub(crate) fn unwritable(path: &Path, why: impl Display) -> Fault {
    Fault::file(format!("cannot write {}: {why}", path.display()))
}

/// Writes a temporary file beside `path`, syncs it and renames it, so that a failure or a kill leaves the
/// previous file as it was.
pub(crate) fn write_whole(
    path: &Path,
    write: impl FnOnce(&mut dyn io::Write) -> io::Result<()>,
) -> Result<()> {
    // A link is written through, not replaced.
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    if target.exists() && !target.is_file() {
        return Err(unwritable(path, "it is not a regular file"));
    }
    let mut temporary = target.clone().into_os_string();
    let process = if cfg!(target_os = "wasi") { 0 } else { std::process::id() };
    temporary.push(format!(".{process}.partial"));
    let written = File::create(&temporary).and_then(|file| {
        let mut writer = BufWriter::new(file);
        write(&mut writer)?;
        let file = writer.into_inner()?;
        if let Ok(previous) = target.metadata() {
            file.set_permissions(previous.permissions())?;
        }
        file.sync_all()?;
        drop(file);
        std::fs::rename(&temporary, &target)
    });
    written.map_err(|error| {
        let _ = std::fs::remove_file(&temporary);
        unwritable(path, error)
    })
}

fn open(path: &Path) -> Result<File> {
    if path.is_dir() {
        return Err(unreadable(path, "it is a folder"));
    }
    File::open(path).map_err(|error| match path.is_relative() {
        true => unreadable(path, error)
            .help("a path is relative to the working directory; script_dir() gives the script's folder"),
        false => unreadable(path, error),
    })
}

/// Opens a file, unpacking it on the way if it is gzipped.
fn open_unzipped(path: &Path) -> Result<Box<dyn Read>> {
    let mut file = BufReader::new(open(path)?);
    let is_gzip = file.fill_buf().map_err(|error| unreadable(path, error))?.starts_with(&[0x1f, 0x8b]);
    Ok(if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) })
}

/// Reads to the end, which must come within `limit` bytes. Memory grows only as data arrives.
fn read_up_to(reader: impl Read, limit: u64, path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(limit + 1).read_to_end(&mut bytes).map_err(|error| unreadable(path, error))?;
    if bytes.len() as u64 > limit {
        return Err(unreadable(path, format!("it holds more than the {limit} bytes that it may")));
    }
    Ok(bytes)
}

/// Reads a UTF-8 text of at most `limit` bytes, which may be gzipped.
pub(crate) fn read_text(path: &Path, limit: u64) -> Result<String> {
    if let Ok(metadata) = path.metadata()
        && metadata.len() > limit
    {
        return Err(unreadable(path, format!("it has {} bytes, and the limit is {limit}", metadata.len())));
    }
    let bytes = read_up_to(open_unzipped(path)?, limit, path)?;
    // UTF-16 and most binary formats give themselves away by their zeros.
    let zero = bytes.iter().position(|&byte| byte == 0);
    let (bytes, at) = match (String::from_utf8(bytes), zero) {
        (Ok(text), None) => return Ok(text),
        (Ok(text), Some(at)) => (text.into_bytes(), at),
        (Err(error), _) => {
            let at = error.utf8_error().valid_up_to();
            (error.into_bytes(), at)
        }
    };
    let line = 1 + bytes[..at].iter().filter(|&&byte| byte == b'\n').count();
    Err(unreadable(path, format!("line {line} is not UTF-8 text (byte {:#04x})", bytes[at]))
        .help("save the file as UTF-8"))
}

/// Bytes in row-major order, as image data sets come.
pub(crate) struct ByteArray {
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// Images with a label each.
pub(crate) struct Labelled {
    pub images: ByteArray,
    pub labels: ByteArray,
}

/// A data set, as it is published.
pub(crate) struct Split {
    pub train: Labelled,
    pub test: Labelled,
}
