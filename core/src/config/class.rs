//! The one declaration of a class's options, and the description that it leaves for hosts.

use alloc::{format, string::String, vec, vec::Vec};

use super::{Args, OneOrMore, Value, choose};
use crate::Result;

/// A layer, initializer, optimizer or loss, as Keras names it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Class {
    /// Such as `Conv2D`.
    pub name: &'static str,
    /// What it is, such as `layer` or `optimizer`.
    pub family: &'static str,
    /// What it does.
    pub doc: &'static str,
    /// Its own parameters, in Keras's order.
    pub parameters: &'static [Parameter],
    /// The options that every class of its family takes.
    pub common: &'static [Parameter],
    /// How many parameters may be given by position.
    pub positional: usize,
    /// Keras's options that it lacks.
    pub unimplemented: &'static [&'static str],
    pub(crate) make: fn(&Args) -> Result<Value>,
}

/// One parameter of a [`Class`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Parameter {
    /// Such as `use_bias`.
    pub name: &'static str,
    /// What it means.
    pub doc: &'static str,
    /// Gives the default, unless the parameter is required.
    pub default: Option<fn() -> Value>,
}

impl Class {
    /// An instance: a [`Value::Object`] that holds its family's type, such as a
    /// [`Layer`](crate::nn::Layer) or an [`Optimizer`](crate::train::Optimizer).
    pub fn create(&self, positional: Vec<Value>, named: Vec<(String, Value)>) -> Result<Value> {
        let names: Vec<_> =
            self.parameters.iter().chain(self.common).map(|parameter| parameter.name).collect();
        let made = match positional.len() {
            count if count > self.positional => Err(error!(
                Argument,
                "{} takes at most {} by position, but got {count} arguments", self.name, self.positional
            )),
            _ => Args::new(self.name, &names, self.unimplemented, positional, named)
                .and_then(|args| (self.make)(&args)),
        };
        made.map_err(|error| {
            if error.help().is_some() { error } else { error.with_help(format!("usage: {}", self.usage())) }
        })
    }

    /// How a script calls it, as in `Dropout(rate, #{ seed, .. })`.
    pub fn usage(&self) -> String {
        let names = |required| {
            self.parameters.iter().filter(move |p| p.default.is_none() == required).map(|p| p.name)
        };
        let options: Vec<_> = names(false).chain(self.common.first().map(|_| "..")).collect();
        let map = format!("#{{ {} }}", options.join(", "));
        let arguments: Vec<_> = names(true).chain((!options.is_empty()).then_some(&*map)).collect();
        format!("{}({})", self.name, arguments.join(", "))
    }
}

/// What the classes of one kind have in common.
pub(crate) trait Family: Clone + 'static {
    const NAME: &'static str;
    const CLASSES: &'static [Class];
    const COMMON: &'static [Parameter] = &[];

    /// Applies the common options.
    fn configure(self, _args: &Args) -> Result<Self> {
        Ok(self)
    }
}

/// An instance of the family, its plain data, or the name of a class to make with its defaults.
pub(crate) fn by_name<F: Family>(value: &Value, older_names: &[(&'static str, &'static Class)]) -> Result<F> {
    let find = |name| {
        let classes = F::CLASSES.iter().map(|class| (class.name, class)).chain(older_names.iter().copied());
        choose(F::NAME, name, &classes.collect::<Vec<_>>())
    };
    let made = match (value, value.get("class_name"), value.get("config")) {
        (Value::Text(_), ..) => &find(value)?.create(vec![], vec![])?,
        (_, Some(name), Some(Value::Map(options))) => &find(name)?.create(vec![], options.clone())?,
        _ => value,
    };
    made.downcast()
        .cloned()
        .ok_or_else(|| value.unexpected(&format!("one of the {} classes, or its name", F::NAME)))
}

/// What `class!` implements.
pub(crate) trait Described {
    fn class(&self) -> &'static Class;

    /// Its class and options as plain data.
    fn config(&self) -> Value;

    /// Checks each option against its [`Rule`].
    fn check(&self) -> Result<()>;
}

/// What every number in an option must satisfy.
pub(crate) struct Rule(&'static str, fn(f64) -> bool);

pub(crate) const POSITIVE: Rule = Rule("above 0", |x| x > 0.0 && x.is_finite());
pub(crate) const AT_LEAST_ZERO: Rule = Rule("at least 0", |x| x >= 0.0 && x.is_finite());
pub(crate) const BELOW_ONE: Rule = Rule("at least 0 and below 1", |x| (0.0..1.0).contains(&x));
pub(crate) const UP_TO_ONE: Rule = Rule("from 0 to 1", |x| (0.0..=1.0).contains(&x));

impl Rule {
    pub fn check(&self, owner: &str, option: &str, value: &Value) -> Result<()> {
        ensure!(self.holds(value), Argument, "{owner}'s {option} must be {}, not {value}", self.0);
        Ok(())
    }

    fn holds(&self, value: &Value) -> bool {
        match value {
            Value::Int(n) => self.1(*n as f64),
            Value::Float(x) => self.1(*x),
            Value::List(items) => items.iter().all(|item| self.holds(item)),
            _ => true,
        }
    }
}

/// What a builder method accepts for an option of type `T`: the type itself, a bare value for an
/// `Option`, one number for a pair, an array for a `Vec`, and any class of the right family.
pub trait Given<T> {
    /// The option's value.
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

/// Declares a class: its struct, `new`, a builder method for each option, and its [`Class`].
///
/// Required parameters go in the parentheses and options in the braces, in Keras's order, each
/// with `=> RULE` if its numbers are restricted. The family must have a function `of(the struct)`.
macro_rules! class {
    (
        $(#[doc = $doc:expr])+
        $visibility:vis $type:ident $(as $name:literal)?: $family:ident ($(
            $(#[doc = $required_doc:literal])+
            $required:ident: $required_type:ty $(=> $required_rule:ident)?,
        )*) {$(
            $(#[doc = $option_doc:literal])+
            $option:ident: $option_type:ty = $default:expr $(=> $option_rule:ident)?,
        )*}
        positional: $positional:literal, unimplemented: [$($unimplemented:ident),* $(,)?]
    ) => {
        $(#[doc = $doc])+
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        $visibility struct $type {
            $($required: $required_type,)*
            $($option: $option_type,)*
        }

        // A class that only scripts can name has no use for its builder methods.
        #[allow(dead_code, clippy::wrong_self_convention)]
        impl $type {
            /// With Keras's defaults for every option.
            $(#[doc = concat!("\n* `", stringify!($required), "`:", $($required_doc),+)])*
            pub fn new($($required: impl $crate::config::Given<$required_type>),*) -> Self {
                Self { $($required: $required.into_setting(),)* $($option: $default,)* }
            }

            $($(#[doc = $option_doc])+
            #[must_use]
            pub fn $option(mut self, $option: impl $crate::config::Given<$option_type>) -> Self {
                self.$option = $option.into_setting();
                self
            })*

            pub(crate) const CLASS: $crate::config::Class = {
                #[allow(unused_imports)]
                use $crate::config::{Class, Described, Family, Parameter, Setting, Value};
                Class {
                    name: [$($name,)? stringify!($type)][0],
                    family: $family::NAME,
                    doc: concat!($($doc),+).trim_ascii(),
                    parameters: &[
                        $(Parameter { name: stringify!($required), doc: concat!($($required_doc),+).trim_ascii(), default: None },)*
                        $(Parameter {
                            name: stringify!($option),
                            doc: concat!($($option_doc),+).trim_ascii(),
                            default: Some(|| <$option_type>::to_value(&$default)),
                        },)*
                    ],
                    common: $family::COMMON,
                    positional: $positional,
                    unimplemented: &[$(stringify!($unimplemented)),*],
                    make: |args| {
                        let options = Self {
                            $($required: args.required(stringify!($required))?,)*
                            $($option: args.optional(stringify!($option))?.unwrap_or_else(|| $default),)*
                        };
                        options.check()?;
                        Ok(Value::object(Self::CLASS.name, $family::of(options).configure(args)?))
                    },
                }
            };
        }

        impl $crate::config::Described for $type {
            fn class(&self) -> &'static $crate::config::Class {
                &Self::CLASS
            }

            fn config(&self) -> $crate::config::Value {
                $crate::config::Value::instance(Self::CLASS.name, [
                    $((stringify!($required), $crate::config::Setting::to_value(&self.$required)),)*
                    $((stringify!($option), $crate::config::Setting::to_value(&self.$option)),)*
                ])
            }

            fn check(&self) -> $crate::Result<()> {
                $($(class!(@check self, $required, $required_rule);)?)*
                $($(class!(@check self, $option, $option_rule);)?)*
                Ok(())
            }
        }

        impl From<$type> for $family {
            fn from(options: $type) -> Self {
                Self::of(options)
            }
        }

        impl $crate::config::Given<$family> for $type {
            fn into_setting(self) -> $family {
                self.into()
            }
        }

        impl $crate::config::Given<Option<$family>> for $type {
            fn into_setting(self) -> Option<$family> {
                Some(self.into())
            }
        }

        class!(@default $type $($required)*);
    };
    (@check $self:ident, $field:ident, $rule:ident) => {
        let value = $crate::config::Setting::to_value(&$self.$field);
        $crate::config::$rule.check(Self::CLASS.name, stringify!($field), &value)?;
    };
    (@default $type:ident) => {
        impl Default for $type {
            fn default() -> Self {
                Self::new()
            }
        }
    };
    (@default $type:ident $($required:ident)+) => {};
}

/// Declares an option that is one of a few names.
macro_rules! choices {
    ($(#[doc = $doc:literal])+ $type:ident $what:literal { $($(#[doc = $variant_doc:literal])+ $variant:ident $name:literal,)+ }) => {
        $(#[doc = $doc])+
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[doc = $variant_doc])+ $variant,)+
        }

        impl $crate::config::Setting for $type {
            fn from_value(value: &$crate::config::Value) -> $crate::Result<Self> {
                $crate::config::choose($what, value, &[$(($name, Self::$variant)),+])
            }

            fn to_value(&self) -> $crate::config::Value {
                $crate::config::Value::Text([$($name),+][*self as usize].into())
            }
        }
    };
}

/// Declares a family whose instances are shared descriptions that implement `$behaviour`.
macro_rules! family {
    ($(#[doc = $doc:literal])+ $family:ident $name:literal: $behaviour:ident = [$($class:ident),+ $(,)?] $(, also $older:expr)?) => {
        $(#[doc = $doc])+
        #[derive(Clone)]
        pub struct $family(alloc::rc::Rc<dyn $behaviour>);

        impl $family {
            pub(super) fn of(options: impl $behaviour + 'static) -> Self {
                Self(alloc::rc::Rc::new(options))
            }
        }

        impl $crate::config::Family for $family {
            const NAME: &'static str = $name;
            const CLASSES: &'static [$crate::config::Class] = &[$($class::CLASS),+];
        }

        impl $crate::config::Setting for $family {
            fn from_value(value: &$crate::config::Value) -> $crate::Result<Self> {
                $crate::config::by_name(value, [$(&$older[..],)? &[]][0])
            }

            fn to_value(&self) -> $crate::config::Value {
                self.0.config()
            }
        }

        impl core::fmt::Debug for $family {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                write!(f, "{}", self.0.config())
            }
        }
    };
}
