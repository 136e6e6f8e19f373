//! Shorthands for the kinds of error that this crate returns.

use nnscript_core::{Error, ErrorKind};

pub(crate) fn argument(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Argument, message)
}

pub(crate) fn shape(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Shape, message)
}

pub(crate) fn file(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::File, message)
}
