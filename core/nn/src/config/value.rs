//! Plain data.

use alloc::{rc::Rc, string::String, vec::Vec};
use core::{any::Any, fmt};

use crate::Error;

/// Plain data, as JSON has it: a model's [metadata](crate::nn::Model::metadata), or its
/// [description](crate::nn::Saved).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Value {
    /// Keras's `None`, and a script's `()`.
    None,
    /// `true` or `false`.
    Bool(bool),
    /// A whole number.
    Int(i64),
    /// Any other number.
    Float(f64),
    /// A string.
    Text(String),
    /// An array.
    List(Vec<Value>),
    /// Values by name.
    Map(Vec<(String, Value)>),
    /// Anything else, such as a layer, with what error messages call it.
    Object(&'static str, Rc<dyn Any>),
}

impl Value {
    /// Wraps a Rust value. `description` reads like "a layer".
    pub fn object(description: &'static str, object: impl Any) -> Self {
        Self::Object(description, Rc::new(object))
    }

    /// The wrapped Rust value, if it is a `T`.
    pub fn downcast<T: Any>(&self) -> Option<&T> {
        if let Self::Object(_, object) = self {
            object.downcast_ref()
        } else {
            None
        }
    }

    /// A map with these entries.
    pub(crate) fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        // Not generic, so that all callers share one copy of the code.
        fn owned(entries: &mut dyn Iterator<Item = (&str, Value)>) -> Value {
            Value::Map(entries.map(|(name, value)| (name.into(), value)).collect())
        }
        owned(&mut entries.into_iter())
    }

    /// The entry `name`, if this is a map that has one.
    pub fn get(&self, name: &str) -> Option<&Self> {
        let Self::Map(entries) = self else {
            return None;
        };
        entries
            .iter()
            .find(|(key, _)| key == name)
            .map(|(_, value)| value)
    }

    /// The error for this value where something else was `expected`.
    pub(crate) fn unexpected(&self, expected: &str) -> Error {
        error!(Argument, "expected {expected}, but got {self}")
    }
}

/// Prints as a script would write it.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// Longer lists and maps are cut short with `..`.
        const SHOWN: usize = 8;
        match self {
            Self::None => f.write_str("()"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Text(text) => write!(f, "{text:?}"),
            Self::Object(description, _) => f.write_str(description),
            Self::Map(entries) => match (self.get("class_name"), self.get("config")) {
                (Some(Self::Text(class)), Some(Self::Map(options)))
                    if options.iter().all(|(_, value)| matches!(value, Self::None)) =>
                {
                    write!(f, "{}()", class.escape_debug())
                }
                (Some(Self::Text(class)), Some(options)) => {
                    write!(f, "{}({options})", class.escape_debug())
                }
                _ => {
                    let shown: Vec<_> = entries
                        .iter()
                        .take(SHOWN)
                        .map(|(name, value)| alloc::format!("{}: {value}", name.escape_debug()))
                        .collect();
                    let ellipsis = if entries.len() > SHOWN { ", .." } else { "" };
                    write!(f, "#{{ {}{ellipsis} }}", shown.join(", "))
                }
            },
            Self::List(items) => {
                f.write_str("[")?;
                for (index, item) in items.iter().take(SHOWN).enumerate() {
                    write!(f, "{}{item}", if index == 0 { "" } else { ", " })?;
                }
                f.write_str(if items.len() > SHOWN { ", ..]" } else { "]" })
            }
        }
    }
}
