//! Conversions from the arguments of builder methods into the types of their options.

use alloc::{string::String, vec, vec::Vec};

/// An option that takes one item or an array of them.
#[derive(Clone, Debug, PartialEq)]
pub struct OneOrMore<T>(pub Vec<T>);

/// What a builder method accepts for an option of type `T`: the type itself, a bare value for an
/// `Option`, one number for a pair, an array for a `Vec`, and any class of the right family.
pub trait Given<T> {
    /// Converts the argument into the option's type.
    fn into_setting(self) -> T;
}

impl<T> Given<T> for T {
    fn into_setting(self) -> T {
        self
    }
}

impl<T> Given<Option<T>> for T {
    fn into_setting(self) -> Option<T> {
        Some(self)
    }
}

impl<const N: usize> Given<[usize; N]> for usize {
    fn into_setting(self) -> [usize; N] {
        [self; N]
    }
}

impl<const N: usize> Given<Option<[usize; N]>> for usize {
    fn into_setting(self) -> Option<[usize; N]> {
        Some([self; N])
    }
}

impl<T> Given<OneOrMore<T>> for T {
    fn into_setting(self) -> OneOrMore<T> {
        OneOrMore(vec![self])
    }
}

impl<T, const N: usize> Given<OneOrMore<T>> for [T; N] {
    fn into_setting(self) -> OneOrMore<T> {
        OneOrMore(self.into())
    }
}

impl Given<String> for &str {
    fn into_setting(self) -> String {
        self.into()
    }
}

impl<T, const N: usize> Given<Vec<T>> for [T; N] {
    fn into_setting(self) -> Vec<T> {
        self.into()
    }
}
