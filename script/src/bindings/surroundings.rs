//! A script as a process: its arguments and its folder, sleeping and ending.

use std::any::TypeId;
use std::time::Duration;

use nnscript_io::names;
use nnscript_core::ErrorKind;
use rhai::{Dynamic, EvalAltResult, INT, Instant, Map, Position};

use super::call::{Call, Site};
use super::natives::Natives;
use super::registry::{Function, function};
use super::types::describe;
use crate::fault::{Fault, Result};

/// How long a sleeping script goes without asking whether it is cancelled.
const NAP: Duration = Duration::from_millis(20);

pub(super) fn functions() -> Vec<Function> {
    vec![
        function(
            "args(#{ name: default, .. })",
            "The defaults, overridden by `name=value` on the command line. Types follow the defaults.",
            args,
        )
        .raw(),
        function("version()", "nnscript's version, as a string.", |_| Ok(env!("CARGO_PKG_VERSION"))),
        function("script_dir()", "The folder of the script that was started.", |call| {
            let folder = &call.site.run.folder;
            Ok(if folder.as_os_str().is_empty() { ".".to_owned() } else { folder.display().to_string() })
        }),
    ]
}

/// Replaces Rhai's `sleep`, which cannot be cancelled, and its `exit(1)`, which would count as success.
pub(super) fn install_overrides(natives: &mut Natives) {
    for number in [TypeId::of::<INT>(), TypeId::of::<f64>()] {
        natives.add("sleep", &[number], |site, seconds| sleep(site, site.convert(&seconds[0], "seconds")?));
    }
    for status in [TypeId::of::<INT>(), TypeId::of::<Dynamic>()] {
        natives.add("exit", &[status], |site, status| exit(site, &status[0]));
    }
}

/// As in Python, a string is the reason for failing.
fn exit(site: Site, status: &Dynamic) -> Result<Dynamic> {
    if status.is_string() {
        return Err(Fault::new(ErrorKind::Assertion, status.to_string()));
    }
    match site.convert::<INT>(status, "exit's status")? {
        0 => Err(Box::new(EvalAltResult::Exit(Dynamic::UNIT, Position::NONE)).into()),
        status => Err(Fault::new(ErrorKind::Assertion, format!("the script called exit({status})"))),
    }
}

fn sleep(site: Site, seconds: f64) -> Result<Dynamic> {
    let started = Instant::now();
    while let left @ f64::MIN_POSITIVE.. = seconds - started.elapsed().as_secs_f64() {
        site.run.tick()?;
        std::thread::sleep(Duration::from_secs_f64(left.min(NAP.as_secs_f64())));
    }
    Ok(Dynamic::UNIT)
}

fn args(call: &Call) -> Result<Map> {
    if let Some(stray) = call.positional.first() {
        return Err(call.misuse(format!("args takes a map of defaults, not {}", describe(stray))));
    }
    let (mut values, given) = (call.named.clone(), call.site.run.arguments());
    for (index, (name, text)) in given.iter().enumerate() {
        if given[..index].iter().any(|(earlier, _)| names::same_name(earlier, name)) {
            return Err(Fault::usage(format!("the argument {name} is given twice")));
        }
        let exact = call.named.keys().find(|key| *key == name);
        let Some(key) = exact.or_else(|| call.named.keys().find(|key| names::same_name(key, name))) else {
            let known = call.named.keys().map(|key| key.as_str());
            return Err(
                Fault::usage(format!("the script has no argument {name}")).help(names::suggest(name, known))
            );
        };
        let value = parse_like(&call.named[key], text).map_err(|expected| {
            Fault::usage(format!("{name} must be {expected}, not {}", names::quoted(text)))
        })?;
        values.insert(key.clone(), value);
    }
    Ok(values)
}

/// `text` as the type of `default`, or what it should have been.
fn parse_like(default: &Dynamic, text: &str) -> Result<Dynamic, String> {
    if let Ok(items) = default.as_array_ref() {
        let list = text.trim_start_matches('[').trim_end_matches(']').split(',').map(str::trim);
        let parse = |item| parse_like(items.first().unwrap_or(&Dynamic::UNIT), item);
        let parsed: Result<Vec<_>, _> = list.filter(|item| !item.is_empty()).map(parse).collect();
        return parsed
            .map(Dynamic::from_array)
            .map_err(|item| format!("a list with commas, each item {item}"));
    }
    let (parsed, expected) = match default {
        _ if default.is_int() => (text.parse().ok().map(Dynamic::from_int), "a whole number"),
        _ if default.is_float() => (text.parse().ok().map(Dynamic::from_float), "a number"),
        _ if default.is_bool() => (text.to_lowercase().parse().ok().map(Dynamic::from_bool), "true or false"),
        _ if default.is_string() || default.is_unit() => (Some(text.into()), "a string"),
        _ => (None, "set in the script"),
    };
    parsed.ok_or_else(|| expected.to_owned())
}
