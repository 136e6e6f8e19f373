//! The run-time description of a class, which `class!` generates and which creates instances by
//! name.

use alloc::{format, string::String, vec, vec::Vec};

use super::{Args, Setting, Value, choose, rule::Rule};
use crate::Result;

/// A layer, initializer, optimizer or loss, as Keras names it.
#[derive(Debug)]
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
    /// The options that Keras has and this class does not implement.
    pub unimplemented: &'static [&'static str],
    pub(crate) make: fn(&Args) -> Result<Value>,
}

/// One parameter of a [`Class`].
#[derive(Debug)]
pub struct Parameter {
    /// Such as `use_bias`.
    pub name: &'static str,
    /// What it means.
    pub doc: &'static str,
    /// Gives the default, unless the parameter is required.
    pub default: Option<fn() -> Value>,
    pub(crate) rule: Option<Rule>,
}

impl Parameter {
    /// An option that every class of a family takes.
    pub(crate) const fn common(
        name: &'static str,
        doc: &'static str,
        default: fn() -> Value,
    ) -> Self {
        Self {
            name,
            doc,
            default: Some(default),
            rule: None,
        }
    }
}

impl Class {
    /// Creates an instance: a [`Value::Object`] that holds its family's type, such as a
    /// [`Layer`](crate::nn::Layer) or an [`Optimizer`](crate::train::Optimizer).
    pub fn create(&self, positional: Vec<Value>, named: Vec<(String, Value)>) -> Result<Value> {
        let parameters = self.parameters.iter().chain(self.common);
        let names: Vec<_> = parameters.map(|parameter| parameter.name).collect();
        let count = positional.len();
        let instance = if count > self.positional {
            Err(error!(
                Argument,
                "{} takes at most {} by position, but got {count} arguments",
                self.name,
                self.positional
            ))
        } else {
            Args::new(self.name, &names, self.unimplemented, positional, named)
                .and_then(|args| (self.make)(&args))
        };
        instance.map_err(|error| {
            if error.help().is_some() {
                error
            } else {
                error.with_help(format!("usage: {}", self.usage()))
            }
        })
    }

    fn describe(&self, options: Vec<&dyn AnySetting>) -> Value {
        let entries = self
            .parameters
            .iter()
            .zip(options)
            .map(|(parameter, option)| (parameter.name, option.value()));
        Value::map([
            ("class_name", Value::Text(self.name.into())),
            ("config", Value::map(entries)),
        ])
    }

    fn check(&self, options: Vec<&dyn AnySetting>) -> Result<()> {
        for (Parameter { name, rule, .. }, option) in self.parameters.iter().zip(options) {
            if let Some(rule) = rule {
                rule.check(self.name, name, &option.value())?;
            }
        }
        Ok(())
    }

    /// How a script calls it, as in `Dropout(rate, #{ seed, .. })`.
    pub fn usage(&self) -> String {
        let names = |required| {
            self.parameters
                .iter()
                .filter(move |p| p.default.is_none() == required)
                .map(|p| p.name)
        };
        let options: Vec<_> = names(false)
            .chain(self.common.first().map(|_| ".."))
            .collect();
        let map = format!("#{{ {} }}", options.join(", "));
        let arguments: Vec<_> = names(true)
            .chain((!options.is_empty()).then_some(&*map))
            .collect();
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

/// Another name for a class, such as `"mse"`.
pub(crate) type Alias = (&'static str, &'static Class);

/// Reads an instance of the family from `value`, which is an instance already, the serialized
/// config of one, or the name of a class to create with its defaults.
pub(crate) fn by_name<F: Family>(value: &Value, aliases: &[Alias]) -> Result<F> {
    let instance = instantiate(value, F::NAME, F::CLASSES, aliases)?
        .downcast()
        .cloned();
    instance
        .ok_or_else(|| value.unexpected(&format!("one of the {} classes, or its name", F::NAME)))
}

/// An instance if `value` names or describes a class, and otherwise `value` itself.
fn instantiate(
    value: &Value,
    family: &str,
    classes: &'static [Class],
    aliases: &[Alias],
) -> Result<Value> {
    let (name, options) = match (value, value.get("class_name"), value.get("config")) {
        (Value::Text(_), ..) => (value, vec![]),
        (_, Some(name), Some(Value::Map(options))) => (name, options.clone()),
        _ => return Ok(value.clone()),
    };
    let known = classes
        .iter()
        .map(|class| (class.name, class))
        .chain(aliases.iter().copied());
    choose(family, name, &known.collect::<Vec<_>>())?.create(vec![], options)
}

/// What `class!` implements.
pub(crate) trait Described {
    fn class(&self) -> &'static Class;

    /// The value of each of the class's parameters.
    fn options(&self) -> Vec<&dyn AnySetting>;

    /// Its class and options as plain data, in Keras's layout.
    fn config(&self) -> Value {
        self.class().describe(self.options())
    }

    /// Checks each option against its [`Rule`].
    fn check(&self) -> Result<()> {
        self.class().check(self.options())
    }
}

/// A type-erased [`Setting`], so that all classes share the code that iterates over their options.
pub(crate) trait AnySetting {
    fn value(&self) -> Value;
}

impl<T: Setting> AnySetting for T {
    fn value(&self) -> Value {
        self.to_value()
    }
}
