//! Turns what Rhai unwinds with into an [`Error`], in words that say what to do.

use std::collections::BTreeSet;

use nnscript_io::names;
use rhai::{Dynamic, EvalAltResult, Map, ParseError, ParseErrorType};

use crate::rhai_workarounds::comparisons;

use super::limits::Stop;
use super::{MAX_CALL_DEPTH, Run};
use crate::bindings::calls::hints;
use crate::bindings::{describe, with_script_type_names};
use crate::fault::Fault;
use crate::rhai_workarounds::CLOSURE_PREFIX;
use crate::rhai_workarounds::conditions::NOT_A_CONDITION;
use crate::{Cause, Error};

const MAX_PLACES: usize = 6;

pub(super) fn report(run: &Run, mut error: EvalAltResult) -> Error {
    let mut positions = vec![error.position()];
    while let EvalAltResult::ErrorInFunctionCall(.., inner, _)
    | EvalAltResult::ErrorInModule(_, inner, _) = error
    {
        error = *inner;
        positions.push(error.position());
    }
    positions.dedup();
    let sources = run.sources.borrow();
    let places = positions
        .into_iter()
        .rev()
        .filter_map(|position| sources.place(position));
    let places = places.take(MAX_PLACES).collect();
    let (cause, message) = match (run.watch.stop(), error) {
        (Some(stop @ Stop::Cancelled), _) => (Cause::Cancelled, stop.message()),
        (Some(stop), _) => (Cause::Limit, stop.message()),
        (_, EvalAltResult::ErrorTerminated(why, _)) if why.is_unit() => {
            (Cause::Cancelled, Stop::Cancelled.message())
        }
        (_, EvalAltResult::ErrorTerminated(why, _)) => (Cause::Usage, why.to_string()),
        (_, EvalAltResult::ErrorStackOverflow(_)) => (
            Cause::Limit,
            format!("calls are nested more than {MAX_CALL_DEPTH} deep"),
        ),
        (_, error) => (Cause::Script, message(run, error)),
    };
    Error {
        cause,
        message,
        places,
    }
}

fn message(run: &Run, mut error: EvalAltResult) -> String {
    use EvalAltResult as E;
    error.clear_position();
    let help = match &error {
        E::ErrorRuntime(thrown, _) => return thrown_message(thrown),
        E::ErrorFunctionNotFound(what, _) => {
            return match what.split_once(" (") {
                Some((name, types)) => unknown_function(run, name, &format!("({types}")),
                // Rhai also reports so that an array cannot be sorted.
                None => sentence(what),
            };
        }
        E::ErrorIndexingType(..) | E::ErrorDotExpr(..)
            if error.to_string().contains("Variable") =>
        {
            "a Variable is changed as a whole, with w.assign(t)"
        }
        E::ErrorIndexingType(..) | E::ErrorDotExpr(..) if error.to_string().contains("Table") => {
            "a table never changes: write table = table.with_column(name, values)"
        }
        E::ErrorPropertyNotFound(key, _) => {
            return format!(
                "the map has no key {key:?}\nhelp: map.keys() lists them, and {key:?} in map \
                 tests for one"
            );
        }
        E::ErrorVariableNotFound(name, _) => match name.as_str() {
            "None" => "Python's None is written ()",
            "True" | "False" => "true and false are written in lower case",
            _ if run.registry.has(name) => "it is a function: call it, with parentheses",
            _ => {
                "declare it with let. A fn sees only its parameters; a closure also sees what is \
                 around it"
            }
        },
        E::ErrorMismatchDataType(wanted, given, _)
            if wanted == "bool" && given.ends_with("Tensor") =>
        {
            NOT_A_CONDITION
        }
        E::ErrorMismatchDataType(wanted, ..) if wanted == "Fn" => {
            "call is for closures: a layer, a model and what jit gives have apply"
        }
        E::ErrorFor(_) => "for a tensor's rows, write for i in 0..t.len() and use t[i]",
        E::ErrorDataRace(..) => {
            "a closure cannot use a variable while a method is running on it: call the method as a \
             function, f(x, ..) for x.f(..)"
        }
        _ => return sentence(&error),
    };
    format!("{}\nhelp: {help}", sentence(&error))
}

/// Rhai's message, starting in lower case as ours do.
fn sentence(message: &impl ToString) -> String {
    let mut message = with_script_type_names(message.to_string());
    if let Some(first) = message.get_mut(..1) {
        first.make_ascii_lowercase();
    }
    message
}

fn thrown_message(thrown: &Dynamic) -> String {
    let message = thrown
        .read_lock::<Map>()
        .and_then(|map| map.get("message").cloned());
    match message.as_ref().unwrap_or(thrown) {
        text if text.is_string() => text.to_string(),
        value => format!("the script threw {}", describe(value)),
    }
}

/// `types` is as in `(i64, f64)`.
fn unknown_function(run: &Run, name: &str, types: &str) -> String {
    let types = types.replace("&str | ImmutableString | String", "string");
    if name.starts_with(CLOSURE_PREFIX) {
        return "a closure was called with the wrong number of arguments".to_owned();
    }
    if let Some(message) = hints::explain(name) {
        return message;
    }
    if let Some(usage) = run.registry.usage(name) {
        return format!("{name} cannot take {types}\nhelp: {usage}");
    }
    if !name.starts_with(|c: char| c.is_alphabetic() || c == '_') {
        return format!("the operator {name} cannot take {types}");
    }

    let sources = run.sources.borrow();
    let mut known: Vec<String> = sources
        .functions()
        .map(|function| function.name.to_string())
        .collect();
    known.extend(rhai::Engine::new().collect_fn_metadata(
        None,
        |info| Some(info.metadata.name.to_string()),
        true,
    ));
    let known = known.iter().map(String::as_str).chain(run.registry.names());
    // Rhai lists its operators and getters as functions.
    let known = known.filter(|known| {
        known
            .chars()
            .all(|c| c.is_alphanumeric() || c == '_' || c == ':')
    });
    let help = match names::nearest(name, known.clone()) {
        Some(_) if known.clone().any(|known| known == name) => {
            return format!("{name} cannot take {types}");
        }
        _ if sources.has_variable(name) => {
            format!(
                "{name} is a variable: write {name}.apply(x) for a layer or a model, \
                 {name}.call(..) for a closure"
            )
        }
        Some(nearest) => {
            // Such as the layer `Reshape` and the method `reshape`.
            let alike: BTreeSet<&str> = known
                .filter(|known| names::same_name(known, nearest))
                .collect();
            format!("did you mean {}?", Vec::from_iter(alike).join(" or "))
        }
        None => "the script reference lists every function".to_owned(),
    };
    format!("there is no function {name} that takes {types}\nhelp: {help}")
}

pub(super) fn syntax(error: &ParseError, max_depth: usize) -> Fault {
    let fault = Fault::argument(comparisons::restore_symbols(sentence(error.err_type())));
    match error.err_type() {
        ParseErrorType::ExprTooDeep => Fault::argument(format!(
            "this expression is nested more than {max_depth} levels deep"
        )),
        ParseErrorType::MissingToken(token, why) if token == "]" && why.contains("index") => {
            fault.help("several axes are indexed with an array, as in t[[0, 1]] or t[[.., 0]]")
        }
        ParseErrorType::MissingToken(token, why) if token == "," && why.contains("arguments") => {
            fault.help("keyword arguments go in a trailing map, as in f(x, #{ name: value })")
        }
        ParseErrorType::AssignmentToInvalidLHS(_) => fault.help(
            "put the call's result in a variable first: let layer = model.get_layer(name); \
             layer.trainable = false",
        ),
        ParseErrorType::PropertyExpected => fault.help(
            "a word of the language, such as export, cannot follow a dot: a model has export_onnx, \
             and a map's key can be quoted, as in map[\"export\"]",
        ),
        _ if error.to_string().contains("'var'") => {
            fault.help("write let for a variable, and variance for NumPy's var")
        }
        _ if error.to_string().contains("reserved") => {
            fault.help("choose another name, or quote it if it is a map's key")
        }
        _ => fault,
    }
}
