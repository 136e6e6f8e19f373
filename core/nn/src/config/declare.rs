//! The macros that declare a class, a choice of names, or a family of classes.

// These macros write `[$($argument,)? default][0]` to choose an optional argument, or else a
// default.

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
                        $(Parameter {
                            name: stringify!($required),
                            doc: concat!($($required_doc),+).trim_ascii(),
                            default: None,
                            rule: [$(Some($crate::config::$required_rule),)? None][0],
                        },)*
                        $(Parameter {
                            name: stringify!($option),
                            doc: concat!($($option_doc),+).trim_ascii(),
                            default: Some(|| <$option_type>::to_value(&$default)),
                            rule: [$(Some($crate::config::$option_rule),)? None][0],
                        },)*
                    ],
                    common: $family::COMMON,
                    positional: $positional,
                    unimplemented: &[$(stringify!($unimplemented)),*],
                    make: |args| {
                        #[allow(unused_mut)]
                        let mut options = Self::new($(
                            args.required::<$required_type>(stringify!($required))?
                        ),*);
                        $(args.read(stringify!($option), &mut options.$option)?;)*
                        options.check()?;
                        let instance = $family::of(options).configure(args)?;
                        Ok(Value::object(Self::CLASS.name, instance))
                    },
                }
            };
        }

        impl $crate::config::Described for $type {
            fn class(&self) -> &'static $crate::config::Class {
                &Self::CLASS
            }

            fn options(&self) -> alloc::vec::Vec<&dyn $crate::config::class::AnySetting> {
                alloc::vec![$(&self.$required,)* $(&self.$option,)*]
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
    (
        $(#[doc = $doc:literal])+
        $type:ident $what:literal {$(
            $(#[doc = $variant_doc:literal])+
            $variant:ident $name:literal,
        )+}
    ) => {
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
    (
        $(#[doc = $doc:literal])+
        $family:ident $name:literal: $behaviour:ident = [$($class:ident),+ $(,)?]
        $(, also $aliases:expr)? $(, from_closure $from_closure:expr)?
        $(, from_other $from_other:expr)?
    ) => {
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
                $(if let Some(closure) = value.downcast::<$crate::config::Closure>() {
                    let from_closure: fn(&$crate::config::Closure) -> Self = $from_closure;
                    return Ok(from_closure(closure));
                })?
                $(if let Some(instance) = $from_other(value) {
                    return Ok(instance);
                })?
                $crate::config::by_name(value, [$(&$aliases[..],)? &[]][0])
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
