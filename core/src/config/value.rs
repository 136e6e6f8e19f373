//! Plain data, and reading typed settings out of it.

use alloc::{rc::Rc, string::String, vec::Vec};
use core::{any::Any, fmt};

use super::choose;
use crate::{DType, Error, OPEN, Padding, Result, Shape};

/// An argument as a dynamic language would pass it.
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
        if let Self::Object(_, object) = self { object.downcast_ref() } else { None }
    }

    /// A map with these entries.
    pub(crate) fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        Self::Map(entries.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }

    /// An instance of a class as plain data, in Keras's layout.
    pub(crate) fn instance<'a>(class: &str, options: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        Self::map([("class_name", Self::Text(class.into())), ("config", Self::map(options))])
    }

    /// The entry `name`, if this is a map that has one.
    pub fn get(&self, name: &str) -> Option<&Self> {
        let Self::Map(entries) = self else { return None };
        entries.iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    /// The entry `name` as a `T`. A missing one reads as `None`.
    pub(crate) fn field<T: Setting>(&self, name: &str) -> Result<T> {
        T::from_value(self.get(name).unwrap_or(&Self::None)).map_err(|error| error.within(name))
    }

    /// The error for this value where something else was `expected`.
    pub fn unexpected(&self, expected: &str) -> Error {
        error!(Argument, "expected {expected}, but got {self}")
    }
}

/// Prints as a script would write it.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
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
                (Some(Self::Text(class)), Some(options)) => write!(f, "{}({options})", class.escape_debug()),
                _ => {
                    let shown: Vec<_> = entries
                        .iter()
                        .take(SHOWN)
                        .map(|(name, value)| alloc::format!("{}: {value}", name.escape_debug()))
                        .collect();
                    write!(
                        f,
                        "#{{ {}{} }}",
                        shown.join(", "),
                        if entries.len() > SHOWN { ", .." } else { "" }
                    )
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

/// A type that an option can have.
pub trait Setting: Sized {
    /// Reads it, or says what was expected.
    fn from_value(value: &Value) -> Result<Self>;

    /// It as a script would write it.
    fn to_value(&self) -> Value;
}

/// `setting!(Type, "what it takes", pattern => Option<Type>, ..; |it| Value)`
macro_rules! setting {
    ($type:ty, $expected:literal, $($pattern:pat => $read:expr),+; |$it:ident| $write:expr) => {
        impl Setting for $type {
            fn from_value(value: &Value) -> Result<Self> {
                let read = match value {
                    $($pattern => $read,)+
                    _ => None,
                };
                read.ok_or_else(|| value.unexpected($expected))
            }

            fn to_value(&self) -> Value {
                let $it = self;
                $write
            }
        }
    };
}

setting!(bool, "true or false", &Value::Bool(flag) => Some(flag); |it| Value::Bool(*it));
setting!(i64, "a whole number", &Value::Int(n) => Some(n); |it| Value::Int(*it));
setting!(isize, "a whole number", &Value::Int(n) => n.try_into().ok(); |it| Value::Int(*it as i64));
setting!(usize, "a whole number of at least 0", &Value::Int(n) => n.try_into().ok(); |it| Value::Int(*it as i64));
setting!(u64, "a whole number of at least 0", &Value::Int(n) => n.try_into().ok(); |it| Value::Int(*it as i64));
setting!(f64, "a number", &Value::Float(x) => Some(x), &Value::Int(n) => Some(n as f64); |it| Value::Float(*it));
setting!(String, "a string", Value::Text(text) => Some(text.clone()); |it| Value::Text(it.clone()));

/// One item stands for as many of itself as are needed.
impl<T: Setting + Copy, const N: usize> Setting for [T; N] {
    fn from_value(value: &Value) -> Result<Self> {
        let Value::List(items) = value else { return T::from_value(value).map(|item| [item; N]) };
        let each = items.iter().map(T::from_value).collect::<Result<Vec<_>>>()?;
        each.try_into().map_err(|_| value.unexpected(&alloc::format!("one value or an array of {N}")))
    }

    fn to_value(&self) -> Value {
        self.to_vec().to_value()
    }
}

/// An option that takes one item or an array of them. `()` is none.
#[derive(Clone, Debug, PartialEq)]
pub struct OneOrMore<T>(pub Vec<T>);

impl<T: Setting> Setting for OneOrMore<T> {
    fn from_value(value: &Value) -> Result<Self> {
        match value {
            Value::None => Ok(Vec::new()),
            Value::List(_) => Vec::from_value(value),
            _ => T::from_value(value).map(|item| alloc::vec![item]),
        }
        .map(Self)
    }

    fn to_value(&self) -> Value {
        match &self.0[..] {
            [] => Value::None,
            [item] => item.to_value(),
            _ => self.0.to_value(),
        }
    }
}

impl Setting for Value {
    fn from_value(value: &Value) -> Result<Self> {
        Ok(value.clone())
    }

    fn to_value(&self) -> Value {
        self.clone()
    }
}

impl<T: Setting> Setting for Option<T> {
    fn from_value(value: &Value) -> Result<Self> {
        if matches!(value, Value::None) { Ok(None) } else { T::from_value(value).map(Some) }
    }

    fn to_value(&self) -> Value {
        self.as_ref().map_or(Value::None, T::to_value)
    }
}

impl<T: Setting> Setting for Vec<T> {
    fn from_value(value: &Value) -> Result<Self> {
        let Value::List(items) = value else { return Err(value.unexpected("an array")) };
        items.iter().map(T::from_value).collect()
    }

    fn to_value(&self) -> Value {
        Value::List(self.iter().map(T::to_value).collect())
    }
}

/// An array of sizes, where `()` is [`OPEN`].
impl Setting for Shape {
    fn from_value(value: &Value) -> Result<Self> {
        let sizes = Vec::<Option<usize>>::from_value(value)
            .map_err(|_| value.unexpected("a shape such as [28, 28]"))?;
        Self::new(sizes.iter().map(|size| size.unwrap_or(OPEN)).collect::<Vec<_>>())
    }

    fn to_value(&self) -> Value {
        self.iter().map(|&size| Some(size).filter(|&size| size != OPEN)).collect::<Vec<_>>().to_value()
    }
}

impl Setting for DType {
    fn from_value(value: &Value) -> Result<Self> {
        choose("dtype", value, &Self::ALL.map(|dtype| (dtype.name(), dtype)))
    }

    fn to_value(&self) -> Value {
        Value::Text(self.name().into())
    }
}

const PADDINGS: &[(&str, Padding)] =
    &[("valid", Padding::Valid), ("same", Padding::Same), ("causal", Padding::Causal)];

impl Setting for Padding {
    fn from_value(value: &Value) -> Result<Self> {
        choose("padding", value, PADDINGS)
    }

    fn to_value(&self) -> Value {
        Value::Text(PADDINGS[*self as usize].0.into())
    }
}
