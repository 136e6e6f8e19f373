//! A script as a process: its arguments, its folder and the version that runs it.

use nnscript_io::names;
use rhai::{Dynamic, Map};

use super::calls::call::Call;
use super::calls::registry::{Function, function};
use super::calls::types::describe;
use crate::fault::{Fault, Result};

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "args(#{ name: default, .. })",
            "The defaults, overridden by `name=value` on the command line. Types follow the \
             defaults.",
            args,
        )
        .raw(),
        function("version()", "nnscript's version, as a string.", |_| {
            Ok(env!("CARGO_PKG_VERSION"))
        }),
        function(
            "script_dir()",
            "The folder of the script that was started.",
            |call| {
                let folder = &call.site.run.folder;
                Ok(if folder.as_os_str().is_empty() {
                    ".".to_owned()
                } else {
                    folder.display().to_string()
                })
            },
        ),
    ]
}

fn args(call: &Call) -> Result<Map> {
    if let Some(stray) = call.positional.first() {
        return Err(call.misuse(format!(
            "args takes a map of defaults, not {}",
            describe(stray)
        )));
    }
    let mut values = call.named.clone();
    let given = call.site.run.arguments();
    for (index, (name, text)) in given.iter().enumerate() {
        if given[..index]
            .iter()
            .any(|(earlier, _)| names::same_name(earlier, name))
        {
            return Err(Fault::usage(format!("the argument {name} is given twice")));
        }
        let exact = call.named.keys().find(|key| *key == name);
        let Some(key) = exact.or_else(|| call.named.keys().find(|key| names::same_name(key, name)))
        else {
            let known = call.named.keys().map(|key| key.as_str());
            return Err(Fault::usage(format!("the script has no argument {name}"))
                .help(names::suggest(name, known)));
        };
        let value = parse_like(&call.named[key], text).map_err(|expected| {
            Fault::usage(format!(
                "{name} must be {expected}, not {}",
                names::quoted(text)
            ))
        })?;
        values.insert(key.clone(), value);
    }
    Ok(values)
}

/// `text` as the type of `default`, or what it should have been.
fn parse_like(default: &Dynamic, text: &str) -> Result<Dynamic, String> {
    if let Ok(items) = default.as_array_ref() {
        let list = text
            .trim_start_matches('[')
            .trim_end_matches(']')
            .split(',')
            .map(str::trim);
        let parse = |item| parse_like(items.first().unwrap_or(&Dynamic::UNIT), item);
        let parsed: Result<Vec<_>, _> = list.filter(|item| !item.is_empty()).map(parse).collect();
        return parsed
            .map(Dynamic::from_array)
            .map_err(|item| format!("a list with commas, each item {item}"));
    }
    let (parsed, expected) = match default {
        _ if default.is_int() => (text.parse().ok().map(Dynamic::from_int), "a whole number"),
        _ if default.is_float() => (text.parse().ok().map(Dynamic::from_float), "a number"),
        _ if default.is_bool() => (
            text.to_lowercase().parse().ok().map(Dynamic::from_bool),
            "true or false",
        ),
        _ if default.is_string() || default.is_unit() => (Some(text.into()), "a string"),
        _ => (None, "set in the script"),
    };
    parsed.ok_or_else(|| expected.to_owned())
}
