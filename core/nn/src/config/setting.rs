//! Reading typed options out of plain data, and writing them back.

use alloc::{string::String, vec::Vec};

use super::{OneOrMore, Value, choose};
use crate::{DType, OPEN, Padding, Result, Shape, collect::TryVec};

/// A type that an option can have.
pub trait Setting: Sized {
    /// Reads the option from plain data. The error says what was expected.
    fn from_value(value: &Value) -> Result<Self>;

    /// The option as plain data, in the form that a script would give it.
    fn to_value(&self) -> Value;
}

impl Value {
    /// The entry `name` as a `T`. A missing one reads as `None`.
    pub(crate) fn field<T: Setting>(&self, name: &str) -> Result<T> {
        T::from_value(self.get(name).unwrap_or(&Self::None)).map_err(|error| error.within(name))
    }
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

setting! {
    bool, "true or false",
    &Value::Bool(flag) => Some(flag);
    |it| Value::Bool(*it)
}

setting! {
    i64, "a whole number",
    &Value::Int(n) => Some(n);
    |it| Value::Int(*it)
}

setting! {
    isize, "a whole number",
    &Value::Int(n) => n.try_into().ok();
    |it| Value::Int(*it as i64)
}

setting! {
    usize, "a whole number of at least 0",
    &Value::Int(n) => n.try_into().ok();
    |it| Value::Int(*it as i64)
}

setting! {
    u64, "a whole number of at least 0",
    &Value::Int(n) => n.try_into().ok();
    |it| Value::Int(*it as i64)
}

setting! {
    f64, "a number",
    &Value::Float(x) => Some(x),
    &Value::Int(n) => Some(n as f64);
    |it| Value::Float(*it)
}

setting! {
    String, "a string",
    Value::Text(text) => Some(text.clone());
    |it| Value::Text(it.clone())
}

/// A single item is repeated `N` times.
impl<T: Setting + Copy, const N: usize> Setting for [T; N] {
    fn from_value(value: &Value) -> Result<Self> {
        let Value::List(_) = value else {
            return T::from_value(value).map(|item| [item; N]);
        };
        Vec::from_value(value)?
            .try_into()
            .map_err(|_| value.unexpected(&alloc::format!("one value or an array of {N}")))
    }

    fn to_value(&self) -> Value {
        self.to_vec().to_value()
    }
}

impl<T: Setting> Setting for OneOrMore<T> {
    fn from_value(value: &Value) -> Result<Self> {
        let items = match value {
            Value::None => Ok(Vec::new()),
            Value::List(_) => Vec::from_value(value),
            _ => T::from_value(value).map(|item| alloc::vec![item]),
        };
        items.map(Self)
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
        if matches!(value, Value::None) {
            Ok(None)
        } else {
            T::from_value(value).map(Some)
        }
    }

    fn to_value(&self) -> Value {
        self.as_ref().map_or(Value::None, T::to_value)
    }
}

impl<T: Setting> Setting for Vec<T> {
    fn from_value(value: &Value) -> Result<Self> {
        let Value::List(items) = value else {
            return Err(value.unexpected("an array"));
        };
        items.iter().map(T::from_value).try_vec()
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
        Self::new(
            sizes
                .iter()
                .map(|size| size.unwrap_or(OPEN))
                .collect::<Vec<_>>(),
        )
    }

    fn to_value(&self) -> Value {
        let sizes: Vec<_> = self
            .iter()
            .map(|&size| (size != OPEN).then_some(size))
            .collect();
        sizes.to_value()
    }
}

impl Setting for DType {
    fn from_value(value: &Value) -> Result<Self> {
        choose(
            "dtype",
            value,
            &Vec::from_iter(
                Self::ALL
                    .iter()
                    .chain(&[Self::String])
                    .map(|&dtype| (dtype.name(), dtype)),
            ),
        )
    }

    fn to_value(&self) -> Value {
        Value::Text(self.name().into())
    }
}

const PADDINGS: &[(&str, Padding)] = &[
    ("valid", Padding::Valid),
    ("same", Padding::Same),
    ("causal", Padding::Causal),
];

impl Setting for Padding {
    fn from_value(value: &Value) -> Result<Self> {
        choose("padding", value, PADDINGS)
    }

    fn to_value(&self) -> Value {
        Value::Text(PADDINGS[*self as usize].0.into())
    }
}
