//! Why a run failed and where, laid out as a compiler would show it.

use std::fmt;

use nnscript_io::names::printable;

/// A longer line is shown only around the caret.
const WIDEST_LINE: usize = 160;

/// Why a script failed. `Display` gives the whole report: the message, the line with a caret, and
/// what to do.
#[derive(Debug)]
pub struct Error {
    pub(crate) cause: Cause,
    /// A headline, then any details and help, a line each.
    pub(crate) message: String,
    /// Where it happened, then the calls that led there.
    pub(crate) places: Vec<Place>,
}

/// Whose doing an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The script did not parse, or threw something that it did not catch; or a model could not be
    /// inspected.
    Script,
    /// The script could not be read, or was given arguments that it does not take.
    Usage,
    /// The script went past its operations, its heap or its stack. No script can catch this.
    Limit,
    /// The host cancelled the run.
    Cancelled,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Place {
    pub file: String,
    pub line: usize,
    pub column: usize,
    pub text: String,
}

impl Error {
    /// Whose doing it is.
    pub fn cause(&self) -> Cause {
        self.cause
    }

    /// What went wrong and what to do, without the place.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The file and line, where there is one.
    pub fn location(&self) -> Option<(&str, usize)> {
        self.places
            .first()
            .map(|place| (place.file.as_str(), place.line))
    }
}

impl std::error::Error for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = printable(&self.message);
        let mut lines = message.lines();
        write!(f, "error: {}", lines.next().unwrap_or_default())?;
        let gutter = " ".repeat(
            self.places
                .first()
                .map_or(1, |place| place.line.to_string().len()),
        );
        if let Some(place) = self.places.first() {
            let (text, indent, width) = place.excerpt();
            write!(
                f,
                "\n{gutter}--> {place}\n{gutter} |\n{} | {text}",
                place.line
            )?;
            write!(
                f,
                "\n{gutter} | {}{}",
                " ".repeat(indent),
                "^".repeat(width)
            )?;
        }
        for line in lines.filter(|line| !line.is_empty()) {
            // An indented line belongs to a table.
            let mark = if line.starts_with(' ') { "" } else { "= " };
            write!(f, "\n{gutter} {mark}{line}")?;
        }
        self.places
            .iter()
            .skip(1)
            .try_for_each(|place| write!(f, "\n{gutter} = called from {place}"))
    }
}

impl Place {
    /// The line as shown, and where the caret starts and how long it is.
    fn excerpt(&self) -> (String, usize, usize) {
        let text: Vec<char> = printable(&self.text).chars().collect();
        let column = self.column.saturating_sub(1).min(text.len());
        let word = text[column..]
            .iter()
            .take_while(|c| c.is_alphanumeric() || **c == '_')
            .count();
        let start = if text.len() > WIDEST_LINE {
            column.saturating_sub(WIDEST_LINE / 2)
        } else {
            0
        };
        (
            text[start..].iter().take(WIDEST_LINE).collect(),
            column - start,
            word.clamp(1, WIDEST_LINE / 2),
        )
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", printable(&self.file), self.line, self.column)
    }
}
