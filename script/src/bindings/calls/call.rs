//! One call from a script: its arguments matched to the function's usage, and the way back into the
//! script.

use std::rc::Rc;

use nnscript_core::{Engine, Tensor};
use nnscript_io::names;
use rhai::{Dynamic, EvalAltResult, FnPtr, Map, NativeCallContext};

use super::convert::{FromScript, is_tensor};
use super::hints;
use super::registry::Function;
use super::types::describe;
use super::usage::Usage;
use crate::fault::{Fault, Result};
use crate::runner::Run;

/// Where in a run some native code was called from.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub run: &'a Rc<Run>,
    pub context: &'a NativeCallContext<'a>,
}

impl<'a> Site<'a> {
    pub fn engine(self) -> &'a Engine {
        &self.run.engine
    }

    /// `value` as a `T`, or an error that calls it `what`.
    pub fn convert<T: FromScript>(
        self,
        value: &Dynamic,
        what: impl std::fmt::Display,
    ) -> Result<T> {
        let converted = T::from_script(value, self.engine())?.ok_or_else(|| {
            Fault::argument(format!(
                "{what} must be {}, not {}",
                T::expected(),
                describe(value)
            ))
        });
        converted?.admitted(self.run)
    }

    /// Calls a closure, which should have the `parameters` given as in `|epoch, logs|`.
    pub fn invoke(
        self,
        closure: &FnPtr,
        parameters: &str,
        arguments: impl AsMut<[Dynamic]>,
    ) -> Result<Dynamic> {
        let result = closure.call_raw(self.context, None, arguments);
        // What is allocated from here on is this call's again, not the closure's.
        self.run.set_origin(self.context.call_position());
        result.map(Dynamic::flatten).map_err(|error| match *error {
            EvalAltResult::ErrorFunctionNotFound(name, _)
                if name.starts_with(closure.fn_name()) =>
            {
                Fault::argument("a closure has the wrong number of parameters")
                    .help(format!("write it as {parameters} .."))
            }
            _ => error.into(),
        })
    }
}

/// Whether a trailing map is named inputs or targets, and not options.
fn is_data(function: &Function, place: usize, map: &Dynamic) -> bool {
    let usage = function.parsed();
    let Ok(map) = map.as_map_ref() else {
        return false;
    };
    let is_parameter = |key: &str| {
        usage
            .parameters
            .iter()
            .any(|known| names::same_name(&known.name, key))
    };
    let is_samples = |value: &Dynamic| is_tensor(value) || value.is_array();
    match usage.parameters[..usage.positional].get(place) {
        Some(parameter) if parameter.name == "x" && !map.contains_key("x") => {
            map.values().any(is_samples)
        }
        Some(parameter) if parameter.name == "x" || parameter.name == "y" => {
            map.values().all(is_samples)
                && !map.keys().all(|key| is_parameter(key))
                && (parameter.name == "x"
                    || !map
                        .keys()
                        .any(|key| is_parameter(key) || is_misspelled(usage, key)))
        }
        // What a tokenizer gives.
        Some(parameter) if parameter.name == "input_ids" || parameter.name == "ids" => {
            map.contains_key("input_ids") && map.values().all(is_tensor)
        }
        _ => false,
    }
}

fn is_misspelled(usage: &Usage, key: &str) -> bool {
    let options = usage.parameters[usage.positional..].iter();
    names::nearest(key, options.map(|known| &*known.name)).is_some()
}

/// The arguments of one call to a declared function.
pub(crate) struct Call<'a> {
    pub site: Site<'a>,
    pub positional: Vec<Dynamic>,
    /// The trailing map. After [`check`](Self::check), its keys are spelled as in the usage.
    pub named: Map,
    function: &'a Function,
}

impl<'a> Call<'a> {
    pub fn new(site: Site<'a>, function: &'a Function, mut positional: Vec<Dynamic>) -> Self {
        let place = positional.len().saturating_sub(1);
        let named = positional
            .pop_if(|last| {
                last.is_map() && !function.is_variadic && !is_data(function, place, last)
            })
            .map(Dynamic::cast)
            .unwrap_or_default();
        Self {
            site,
            positional,
            named,
            function,
        }
    }

    /// Checks that every argument has a parameter, and every parameter without a default an
    /// argument.
    pub fn check(&mut self) -> Result<()> {
        let usage = self.function.parsed();
        let name = self.name();
        if self.positional.len() > usage.positional {
            return Err(self.misuse(format!("too many arguments for {name}")));
        }
        for (key, value) in std::mem::take(&mut self.named) {
            let Some(index) = usage
                .parameters
                .iter()
                .position(|known| names::same_name(&known.name, &key))
            else {
                return Err(self.unknown_option(&key));
            };
            let known = &usage.parameters[index].name;
            if index < self.positional.len()
                || self.named.insert(known.into(), value.flatten()).is_some()
            {
                return Err(self.misuse(format!("{name} was given {known} twice")));
            }
        }
        let mut left = usage.parameters.iter().skip(self.positional.len());
        match left.find(|parameter| {
            parameter.default.is_none() && !self.named.contains_key(&*parameter.name)
        }) {
            Some(missing) => Err(self.misuse(format!("{name} needs {}", missing.name))),
            None => Ok(()),
        }
    }

    fn unknown_option(&self, key: &str) -> Fault {
        let name = self.name();
        if hints::is_unbuilt_option(name, key) {
            return self.misuse(format!("{name}'s option {key} is not implemented"));
        }
        let message = format!("{name} has no option {key}");
        match names::nearest(
            key,
            self.function
                .parsed()
                .parameters
                .iter()
                .map(|known| &*known.name),
        ) {
            Some(nearest) => Fault::argument(message).help(format!("did you mean {nearest}?")),
            None => self.misuse(message),
        }
    }

    pub fn name(&self) -> &'a str {
        self.function.receiver_and_name().1
    }

    pub fn engine(&self) -> &'a Engine {
        self.site.engine()
    }

    /// An error that shows the function's usage.
    pub fn misuse(&self, message: impl Into<String>) -> Fault {
        Fault::argument(message).help(format!("the usage is {}", self.function.usage))
    }

    /// The argument that the usage calls `name`, or its default.
    pub fn get<T: FromScript>(&self, name: &str) -> Result<T> {
        let parameters = &self.function.parsed().parameters;
        let index = parameters
            .iter()
            .position(|known| known.name == name)
            .expect("the usage has this parameter");
        let value = self.positional.get(index).or_else(|| self.named.get(name));
        let value = value
            .or(parameters[index].default.as_ref())
            .expect("`check` found nothing missing");
        let converted = T::from_script(value, self.engine())?.ok_or_else(|| {
            self.misuse(format!(
                "in {}, {name} must be {}, not {}",
                self.name(),
                T::expected(),
                describe(value)
            ))
        });
        converted?.admitted(self.site.run)
    }

    /// The receiver of a tensor method.
    pub fn tensor(&self) -> Result<Tensor> {
        self.get("t")
    }
}
