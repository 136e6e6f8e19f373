//! What a kernel can find wrong with its operands' values, which their shapes could not show.

use crate::error::Error;

/// A bad value that a kernel met.
#[derive(Clone, Copy)]
pub enum Fault {
    /// An index into an axis.
    Index {
        /// The index.
        value: f64,
        /// The size of the axis.
        len: usize,
    },
    /// An id for a row of a table.
    Id {
        /// The id.
        value: f64,
        /// The rows of the table.
        len: usize,
    },
    /// A class id.
    Label {
        /// The id.
        value: f64,
        /// The number of classes.
        len: usize,
    },
    /// A range of rows that reaches past the last.
    Rows {
        /// The first of the range.
        first: usize,
        /// Its length.
        count: usize,
        /// The rows that there are.
        len: usize,
    },
    /// A sum that overflows `int32`.
    Sum,
    /// A running sum that does.
    RunningSum,
    /// Elementwise arithmetic that does.
    Arithmetic,
}

impl Fault {
    /// The error that the user sees.
    pub fn error(self) -> Error {
        match self {
            Fault::Index { value, .. } if value != libm::floor(value) => {
                error!(
                    Argument,
                    "indices must be whole numbers, not {}", value as f32
                )
            }
            Fault::Index { value, len } => {
                error!(
                    Argument,
                    "index {value} is out of range for an axis of size {len}"
                )
            }
            Fault::Id { value, len } => {
                error!(
                    Argument,
                    "{} is not an id for a table of {len} rows",
                    value as f32;
                    "ids are whole numbers from 0, and an Embedding's input_dim must be above the \
                     largest, as must an encoding's num_tokens"
                )
            }
            Fault::Label { value, len } => {
                error!(
                    Argument,
                    "{} is not a class id for {len} classes",
                    value as f32;
                    "class ids are whole numbers from 0 to {}; check the labels and the number of \
                     outputs",
                    len - 1
                )
            }
            Fault::Rows { first, count, len } => {
                error!(
                    Argument,
                    "there are not {count} rows from row {first} on, as there are {len} in all"
                )
            }
            Fault::Sum => {
                error!(
                    Argument,
                    "the sum does not fit in int32";
                    "use mean, or astype(\"float32\") first"
                )
            }
            Fault::RunningSum => {
                error!(
                    Argument,
                    "the running sum does not fit in int32";
                    "use astype(\"float32\") first"
                )
            }
            Fault::Arithmetic => {
                error!(
                    Argument,
                    "the result of this arithmetic does not fit in int32";
                    "use astype(\"float32\") first"
                )
            }
        }
    }
}
