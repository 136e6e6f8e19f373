//! File formats. Each reader checks what a header claims before it allocates for it, and its errors
//! name the file. A file is written whole or not at all.

pub mod cifar;
pub mod csv;
mod elements;
pub mod folder;
#[cfg(test)]
mod fuzz;
pub mod idx;
pub mod image;
mod input;
pub mod json;
mod lock;
pub mod model;
pub mod npy;
mod output;
pub mod parquet;
pub mod safetensors;
mod zip;

use std::fmt::Display;
use std::path::Path;

use nnscript_core::{Error, ErrorKind, Result, Tensor};
use nnscript_engine::ext::Bytes;

pub(crate) use self::input::Location;
pub use self::input::{open, read_text};
pub use self::lock::{LockFile, open_locked};
pub use self::output::{check_writable, make_parent, sync_parent, write_whole};
use crate::errors;

/// An error about the file at `path`.
pub fn unreadable(path: &Path, why: impl Display) -> Error {
    errors::file(format!("cannot read {}: {why}", path.display()))
}

/// An error about writing the file at `path`.
pub fn unwritable(path: &Path, why: impl Display) -> Error {
    errors::file(format!("cannot write {}: {why}", path.display()))
}

/// An error about the contents of a file. [`in_file`] adds the name of the file to it.
fn malformed(why: impl Display) -> Error {
    Error::new(ErrorKind::File, why.to_string())
}

/// Names the file in what went wrong with reading it. Running out of memory stays that kind of
/// error.
pub fn in_file(path: &Path) -> impl Fn(Error) -> Error {
    move |error| {
        let error = match (error.kind(), error.help()) {
            (
                ErrorKind::File
                | ErrorKind::OutOfMemory
                | ErrorKind::Interrupted
                | ErrorKind::Device,
                _,
            ) => error,
            (_, None) => malformed(error.message()),
            (_, Some(help)) => malformed(error.message()).with_help(help),
        };
        error.within(format_args!("cannot read {}", path.display()))
    }
}

/// Whether the system would give this much now, for code that would end the process if it did not.
fn can_allocate(bytes: usize) -> bool {
    let mut probe = Vec::<u8>::new();
    let outcome = probe.try_reserve_exact(bytes);
    // An allocation that is never used could be optimised away.
    std::hint::black_box(&probe);
    outcome.is_ok()
}

/// Fails unless the system has `bytes` for `what`, and they are within any `room` that the memory
/// limit leaves.
pub fn check_room(bytes: usize, room: Option<usize>, what: &str) -> Result<()> {
    if room.is_none_or(|room| bytes <= room) && can_allocate(bytes) {
        Ok(())
    } else {
        Err(Error::new(
            ErrorKind::OutOfMemory,
            format!(
                "out of memory: there is no room for {} of {what}",
                Bytes(bytes)
            ),
        ))
    }
}

/// The file's extension in lower case, looking past a `.gz`.
pub fn extension(path: &Path) -> String {
    let name = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    name.rsplit_once('.')
        .map_or("", |(_, extension)| extension)
        .to_owned()
}

/// Whether the file's name ends in `.gz`.
pub fn is_named_gz(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("gz"))
}

/// Images with a label each.
pub struct Labelled {
    /// The images, along the first axis.
    pub images: Tensor,
    /// The class of each image.
    pub labels: Tensor,
}

/// A data set, as it is published.
pub struct Split {
    /// The training set.
    pub train: Labelled,
    /// The test set.
    pub test: Labelled,
}
