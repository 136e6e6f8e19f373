//! Matching arguments to parameters by position and by name. An unmatched argument is an error.

use alloc::{string::String, vec::Vec};

use super::{
    Setting, Value,
    names::{list_of, same_name, suggest},
};
use crate::Result;

/// Spellings from older Keras that people's code still has.
const OLDER_NAMES: [(&str, &str); 1] = [("lr", "learning_rate")];

/// The unimplemented options for which Keras's `None` differs from the default.
const NONE_IS_A_CHOICE: [&str; 3] = ["axis", "class_aggregation", "summation_method"];

/// The arguments of one call, each matched to a parameter.
#[derive(Debug)]
pub(crate) struct Args<'a> {
    function: &'a str,
    values: Vec<(&'a str, Option<Value>)>,
}

impl<'a> Args<'a> {
    /// Matches `positional` to the first of `parameters`, and `named` to any of them whatever their
    /// case and underscores. An unknown name is an error that suggests the nearest known one, and
    /// one of `unimplemented` is an error that says so, unless its value is a `None` that
    /// asks for nothing.
    pub fn new(
        function: &'a str,
        parameters: &[&'a str],
        unimplemented: &[&str],
        positional: Vec<Value>,
        named: Vec<(String, Value)>,
    ) -> Result<Self> {
        ensure!(
            positional.len() <= parameters.len(),
            Argument,
            "{function} takes at most {} arguments, but got {}",
            parameters.len(),
            positional.len()
        );
        let mut positional = positional.into_iter();
        let mut values: Vec<_> = parameters
            .iter()
            .map(|&name| (name, positional.next()))
            .collect();
        for (name, value) in named {
            let older = OLDER_NAMES.iter().find(|(old, _)| same_name(old, &name));
            let current = older.map_or(&*name, |(_, new)| new);
            match values
                .iter_mut()
                .find(|(parameter, _)| same_name(parameter, current))
            {
                Some((parameter, Some(_))) => {
                    bail!(Argument, "{function} was given {parameter} twice")
                }
                Some((_, slot)) => *slot = Some(value),
                None if unimplemented.iter().any(|option| same_name(option, &name)) => {
                    ensure!(
                        matches!(value, Value::None)
                            && !NONE_IS_A_CHOICE.iter().any(|it| same_name(it, &name)),
                        Argument,
                        "{function}'s option {name:?} is not implemented";
                        "{}",
                        list_of("option", parameters)
                    );
                }
                None => {
                    bail!(
                        Argument,
                        "{function} has no option {name:?}";
                        "{}",
                        suggest("option", &name, parameters)
                    )
                }
            }
        }
        Ok(Self { function, values })
    }

    /// The argument for the parameter `name`, if one was given.
    pub fn optional<T: Setting>(&self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.value(name) else {
            return Ok(None);
        };
        match T::from_value(value) {
            Ok(setting) => Ok(Some(setting)),
            Err(error) => Err(error.within(format_args!("{}'s {name}", self.function))),
        }
    }

    /// Overwrites `option` with the argument for the parameter `name`, if one was given.
    pub fn read<T: Setting>(&self, name: &str, option: &mut T) -> Result<()> {
        if let Some(value) = self.optional(name)? {
            *option = value;
        }
        Ok(())
    }

    fn value(&self, name: &str) -> Option<&Value> {
        let (_, value) = self
            .values
            .iter()
            .find(|(parameter, _)| *parameter == name)?;
        value.as_ref()
    }

    /// The argument for the parameter `name`, which must have been given.
    pub fn required<T: Setting>(&self, name: &str) -> Result<T> {
        self.optional(name)?
            .ok_or_else(|| error!(Argument, "{} needs a value for {name}", self.function))
    }
}
