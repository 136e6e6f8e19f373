//! Errors as values: what went wrong, with the shapes or numbers involved, and what to do.

use alloc::{boxed::Box, fmt::format, string::String};
use core::fmt;

/// The result of anything that can fail in this crate.
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// The family that an [`Error`] belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes that do not go together.
    Shape,
    /// A value that the function cannot use.
    Argument,
    /// The memory limit was reached, or the device is full.
    OutOfMemory,
    /// A file is missing, unreadable or malformed.
    File,
    /// The loss became NaN or infinite.
    Diverged,
    /// Memory kept growing.
    Leak,
    /// A check made by the user failed.
    Assertion,
    /// The device failed.
    Device,
    /// The host asked the engine to stop.
    Interrupted,
}

impl ErrorKind {
    /// The name that scripts see, such as `out_of_memory`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shape => "shape",
            Self::Argument => "argument",
            Self::OutOfMemory => "out_of_memory",
            Self::File => "file",
            Self::Diverged => "diverged",
            Self::Leak => "leak",
            Self::Assertion => "assertion",
            Self::Device => "device",
            Self::Interrupted => "interrupted",
        }
    }
}

/// What went wrong and, where there is a known remedy, what to do.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    message: String,
    help: Option<String>,
}

impl Error {
    /// An error with no advice attached.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            help: None,
        }))
    }

    /// An error from `format_args!`. It is never inlined, so a place that can fail carries little
    /// code.
    #[cold]
    #[inline(never)]
    pub fn formatted(
        kind: ErrorKind,
        message: fmt::Arguments,
        help: Option<fmt::Arguments>,
    ) -> Self {
        Self(Box::new(Details {
            kind,
            message: format(message),
            help: help.map(format),
        }))
    }

    /// Attaches advice on what to do.
    #[must_use]
    pub fn with_help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    /// Says where it happened, as in `layer dense_1: ..`.
    #[must_use]
    pub fn within(mut self, place: impl fmt::Display) -> Self {
        self.0.message = format(format_args!("{place}: {}", self.0.message));
        self
    }

    /// The family that this error belongs to.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What went wrong. The first line stands alone; any others are details.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// What to do about it.
    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())?;
        self.help()
            .map_or(Ok(()), |help| write!(f, "\nhelp: {help}"))
    }
}

// `main` and `unwrap` print with `Debug`, so it is made for people too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} error: {self}", self.kind().name())
    }
}

impl core::error::Error for Error {}

/// Makes an [`Error`]: `error!(Shape, "format", ..; "help", ..)`, where the help is optional.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:expr),+) => {
        $crate::Error::formatted($crate::ErrorKind::$kind, format_args!($($message),+), None)
    };
    ($kind:ident, $($message:expr),+; $($help:expr),+) => {
        $crate::Error::formatted(
            $crate::ErrorKind::$kind,
            format_args!($($message),+),
            Some(format_args!($($help),+)),
        )
    };
}

/// Returns an [`error!`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error!($($error)+)) };
}

/// Returns an [`error!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        match $condition {
            true => {}
            false => $crate::bail!($($error)+),
        }
    };
}
