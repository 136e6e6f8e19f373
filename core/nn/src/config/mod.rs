//! The types that options and metadata are given in.

// Each class declares its options once, with `class!`. That declaration generates the Rust builder,
// the range checks, and the `Class` from which script bindings and reference pages are made.
#[macro_use]
mod declare;

mod args;
pub(crate) mod class;
pub(crate) mod closure;
mod into_setting;
pub(crate) mod names;

mod rule;
pub(crate) mod setting;
mod value;

pub(crate) use args::Args;
pub(crate) use class::{Alias, Class, Described, Family, Parameter, by_name};
pub(crate) use closure::{Closure, Function, Sizing};
pub use into_setting::{Given, OneOrMore};
pub(crate) use names::{choose, nearest};
pub(crate) use rule::{AT_LEAST_ZERO, BELOW_ONE, POSITIVE, UP_TO_ONE};
pub(crate) use setting::Setting;
pub use value::Value;
