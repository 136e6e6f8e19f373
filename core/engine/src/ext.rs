//! Further methods and helpers, for a library of layers or a binding to another language.

use crate::dtype::Element;
pub use crate::{
    device::{Bytes, Phase, Scope},
    tensor::{
        Constraint, EngineExt, TensorExt, VariableExt, copy_rows, host_value,
        record::program::Guard, set_rows, stand_in_for_strings, with_slot,
    },
};

/// Writes as many `values` as there is room for, little-endian.
pub fn write_elements<T: Element>(values: &[T], bytes: &mut [u8]) {
    T::write_all(values, bytes);
}

/// Reads what [`write_elements`] writes.
pub fn read_elements<T: Element>(bytes: &[u8], values: &mut [T]) {
    T::read_all(bytes, values);
}
