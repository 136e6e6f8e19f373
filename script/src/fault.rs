//! A failure on its way from Rust code to the script that called it.

use std::cell::RefCell;
use std::fmt;

use nnscript_core::{Error, ErrorKind};
use rhai::EvalAltResult;

pub(crate) type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) enum Fault {
    /// Ours, which a script can catch as `#{ kind, message, line }`.
    Raised(Error),
    /// The command line's, which no script can put right.
    Usage(Error),
    /// From script code that Rust called.
    Thrown(Box<EvalAltResult>),
}

impl Fault {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::Raised(Error::new(kind, message))
    }

    pub fn argument(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Argument, message)
    }

    pub fn shape(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Shape, message)
    }

    pub fn file(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::File, message)
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::Usage(Error::new(ErrorKind::Argument, message))
    }

    /// Says what to do.
    pub fn help(self, help: impl Into<String>) -> Self {
        match self {
            Self::Raised(error) => Self::Raised(error.with_help(help)),
            Self::Usage(error) => Self::Usage(error.with_help(help)),
            thrown => thrown,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Raised(error) | Self::Usage(error) => error.fmt(f),
            Self::Thrown(error) => error.fmt(f),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Raised(error)
    }
}

impl From<Box<EvalAltResult>> for Fault {
    fn from(error: Box<EvalAltResult>) -> Self {
        Self::Thrown(error)
    }
}

/// Carries a closure's failure past the engine, which only passes on errors of its own.
#[derive(Default)]
pub(crate) struct Relay(RefCell<Option<Fault>>);

impl Relay {
    /// Keeps the fault, and gives the engine an error to unwind with.
    pub fn send<T>(&self, result: Result<T>) -> Result<T, Error> {
        result.map_err(|fault| {
            self.0.replace(Some(fault));
            Error::new(ErrorKind::Interrupted, "a closure failed")
        })
    }

    /// Swaps the engine's error for the fault behind it. One that the engine got over is dropped.
    pub fn receive<T>(&self, result: Result<T>) -> Result<T> {
        match (&result, self.0.take()) {
            (Err(Fault::Raised(error)), Some(sent)) if error.kind() == ErrorKind::Interrupted => {
                Err(sent)
            }
            _ => result,
        }
    }
}
