//! The types that options and metadata are given in.

// Each class declares its options once. That declaration gives the Rust builder, the checks, and the `Class` from
// which a script binding or a reference page is made.
#[macro_use]
mod declare;

pub(crate) mod args;
pub(crate) mod class;
mod given;
pub(crate) mod setting;
mod value;

pub(crate) use args::{Args, choose, nearest};
pub(crate) use class::{
    AT_LEAST_ZERO, Alias, BELOW_ONE, Class, Described, Family, POSITIVE, Parameter, UP_TO_ONE, by_name,
};
pub use given::{Given, OneOrMore};
pub(crate) use setting::Setting;
pub use value::Value;
