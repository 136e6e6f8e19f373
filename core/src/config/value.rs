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
setting!([usize; 2], "a whole number or a pair of them",
    one @ Value::Int(_) => usize::from_value(one).ok().map(|n| [n, n]),
    pair @ Value::List(_) => Vec::from_value(pair).ok().and_then(|pair: Vec<usize>| pair.try_into().ok());
    |it| it.to_vec().to_value());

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

impl Setting for Padding {
    fn from_value(value: &Value) -> Result<Self> {
        choose("padding", value, &[("valid", Self::Valid), ("same", Self::Same)])
    }

    fn to_value(&self) -> Value {
        Value::Text(if *self == Self::Valid { "valid" } else { "same" }.into())
    }
}
