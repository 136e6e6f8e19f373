//! The one declaration of a class's options, and the description that it leaves for hosts.

use alloc::{format, string::String, vec, vec::Vec};

use super::{Args, Value, choose};
use crate::Result;

/// A layer, initializer, optimizer or loss, as Keras names it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Class {
    /// Such as `Conv2D`.
    pub name: &'static str,
    /// What it is: `layer`, `initializer`, `optimizer` or `loss`.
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
    /// An instance: a [`Value::Object`] that holds a [`Layer`](crate::nn::Layer), an
    /// [`Initializer`](crate::nn::Initializer), an [`Optimizer`](crate::train::Optimizer) or a
    /// [`Loss`](crate::train::Loss).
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
    fn configure(&self, _args: &Args) -> Result<()> {
        Ok(())
    }
}

/// An instance of the family, or the name of a class to make with its defaults.
pub(crate) fn by_name<F: Family>(value: &Value, older_names: &[(&'static str, &'static Class)]) -> Result<F> {
    let made = match value {
        Value::Text(_) => {
            let classes =
                F::CLASSES.iter().map(|class| (class.name, class)).chain(older_names.iter().copied());
            &choose(F::NAME, value, &classes.collect::<Vec<_>>())?.create(vec![], vec![])?
        }
        _ => value,
    };
    made.downcast()
        .cloned()
        .ok_or_else(|| value.unexpected(&format!("one of the {} classes, or its name", F::NAME)))
}

/// What `class!` implements.
pub(crate) trait Described {
    fn class(&self) -> &'static Class;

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

impl Given<[usize; 2]> for usize {
    fn into_setting(self) -> [usize; 2] {
        [self; 2]
    }
}

impl Given<Option<[usize; 2]>> for usize {
    fn into_setting(self) -> Option<[usize; 2]> {
        Some([self; 2])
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
        $(#[doc = $doc:literal])+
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
                        let made = $family::of(options);
                        made.configure(args)?;
                        Ok(Value::object(Self::CLASS.name, made))
                    },
                }
            };
        }

        impl $crate::config::Described for $type {
            fn class(&self) -> &'static $crate::config::Class {
                &Self::CLASS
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
