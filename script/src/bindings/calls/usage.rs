//! Reads a function's parameters, and their defaults, out of its usage.

use rhai::Dynamic;

/// From `t.f(a, b = 1, #{ c, d: true })`: the positional `t`, `a` and `b`, then the options `c` and
/// `d`.
pub(crate) struct Usage {
    pub parameters: Vec<Parameter>,
    pub positional: usize,
}

pub(crate) struct Parameter {
    pub name: String,
    /// `None` if it must be given. An option that shows no default has `()`.
    pub default: Option<Dynamic>,
}

impl Usage {
    pub fn parse(usage: &str) -> Self {
        let (head, list) = usage
            .strip_suffix(')')
            .and_then(|usage| usage.split_once('('))
            .unwrap_or((usage, ""));
        let (positional, options) = list.split_once("#{").unwrap_or((list, ""));
        let receiver = head.split_once('.').map(|(receiver, _)| receiver);

        let positional = receiver.into_iter().chain(items(positional));
        let mut parameters: Vec<_> = positional
            .map(|item| Parameter::parse(item, '=', None))
            .collect();
        let positional = parameters.len();
        let options = items(options.trim_end_matches('}'));
        parameters.extend(options.map(|item| Parameter::parse(item, ':', Some(Dynamic::UNIT))));
        Self {
            parameters,
            positional,
        }
    }
}

impl Parameter {
    fn parse(item: &str, mark: char, default: Option<Dynamic>) -> Self {
        match item.split_once(mark) {
            Some((name, default)) => Self {
                name: name.trim().to_owned(),
                default: Some(literal(default.trim())),
            },
            None => Self {
                name: item.to_owned(),
                default,
            },
        }
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(", ")
        .map(str::trim)
        .filter(|item| !item.is_empty() && *item != "..")
}

fn literal(text: &str) -> Dynamic {
    let string = text
        .strip_prefix('"')
        .and_then(|text| text.strip_suffix('"'));
    string
        .map(|text| text.into())
        .or_else(|| text.parse().ok().map(Dynamic::from_int))
        .or_else(|| text.parse().ok().map(Dynamic::from_float))
        .or_else(|| text.parse().ok().map(Dynamic::from_bool))
        .unwrap_or(Dynamic::UNIT)
}
