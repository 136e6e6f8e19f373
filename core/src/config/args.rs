//! Matching arguments to parameters by position and by name, so that nothing is ever ignored.

use alloc::{format, string::String, vec, vec::Vec};

use super::{Setting, Value};
use crate::Result;

/// Spellings from older Keras that people's code still has.
const OLDER_NAMES: [(&str, &str); 1] = [("lr", "learning_rate")];

/// The arguments of one call, each matched to a parameter.
#[derive(Debug)]
pub(crate) struct Args<'a> {
    function: &'a str,
    given: Vec<(&'a str, Option<Value>)>,
}

impl<'a> Args<'a> {
    /// Matches `positional` to the first of `parameters`, and `named` to any of them whatever their
    /// case and underscores. An unknown name is an error that suggests the nearest known one, and
    /// one of `unimplemented` is an error that says so, unless its value is `None`.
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
        let mut values = positional.into_iter();
        let mut given: Vec<_> = parameters.iter().map(|&name| (name, values.next())).collect();
        for (name, value) in named {
            let older = OLDER_NAMES.iter().find(|(old, _)| same_name(old, &name));
            let current = older.map_or(&*name, |(_, new)| new);
            match given.iter_mut().find(|(parameter, _)| same_name(parameter, current)) {
                Some((parameter, Some(_))) => bail!(Argument, "{function} was given {parameter} twice"),
                Some((_, slot)) => *slot = Some(value),
                None if unimplemented.iter().any(|option| same_name(option, &name)) => {
                    ensure!(matches!(value, Value::None), Argument, "{function}'s option {name:?} is not implemented";
                        "{}", list_of("option", parameters));
                }
                None => {
                    bail!(Argument, "{function} has no option {name:?}"; "{}", suggest("option", &name, parameters))
                }
            }
        }
        Ok(Self { function, given })
    }

    /// The argument for the parameter `name`, if one was given.
    pub fn optional<T: Setting>(&self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.value(name) else { return Ok(None) };
        match T::from_value(value) {
            Ok(setting) => Ok(Some(setting)),
            Err(error) => Err(error.within(format_args!("{}'s {name}", self.function))),
        }
    }

    /// Puts the argument for the parameter `name` in place of its default, if one was given.
    pub fn read<T: Setting>(&self, name: &str, option: &mut T) -> Result<()> {
        if let Some(given) = self.optional(name)? {
            *option = given;
        }
        Ok(())
    }

    fn value(&self, name: &str) -> Option<&Value> {
        self.given.iter().find(|(parameter, _)| *parameter == name)?.1.as_ref()
    }

    /// The argument for the parameter `name`, which must have been given.
    pub fn required<T: Setting>(&self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| error!(Argument, "{} needs a value for {name}", self.function))
    }
}

fn letters(name: &str) -> impl Iterator<Item = u8> {
    name.bytes().filter(|&letter| letter != b'_').map(|letter| letter.to_ascii_lowercase())
}

/// Whether two names are equal but for case and underscores.
pub fn same_name(a: &str, b: &str) -> bool {
    letters(a).eq(letters(b))
}

/// The candidate that `name` is most likely a misspelling of, if any is close.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name: Vec<u8> = letters(name).take(64).collect();
    // The fewest insertions, deletions, replacements and swaps of neighbours.
    let distance = |candidate: &str| {
        let (candidate, mut rows): (Vec<u8>, _) =
            (letters(candidate).take(128).collect(), vec![(0..=name.len()).collect::<Vec<_>>()]);
        for (i, &letter) in candidate.iter().enumerate() {
            let mut next = vec![i + 1];
            for (j, &other) in name.iter().enumerate() {
                let swapped = i > 0 && j > 0 && (letter, candidate[i - 1]) == (name[j - 1], other);
                let replaced =
                    if swapped { rows[i - 1][j - 1] + 1 } else { rows[i][j] + usize::from(letter != other) };
                next.push(replaced.min(rows[i][j + 1] + 1).min(next[j] + 1));
            }
            rows.push(next);
        }
        rows[candidate.len()][name.len()]
    };
    let (edits, best) = candidates.into_iter().map(|candidate| (distance(candidate), candidate)).min()?;
    (edits <= name.len().div_ceil(3)).then_some(best)
}

/// The choice that the string `value` names. `what` is a noun, such as "activation".
pub fn choose<T: Clone>(what: &str, value: &Value, choices: &[(&str, T)]) -> Result<T> {
    Ok(choices[position(what, value, choices.len(), &|index| choices[index].0)?].1.clone())
}

/// The same among `count` names, by its index.
pub(crate) fn position<'a>(
    what: &str,
    value: &Value,
    count: usize,
    name_at: &dyn Fn(usize) -> &'a str,
) -> Result<usize> {
    let names = || (0..count).map(name_at).collect::<Vec<_>>();
    let Value::Text(name) = value else {
        return Err(value.unexpected("a name in quotes").with_help(list_of(what, &names())));
    };
    (0..count).find(|&index| same_name(name_at(index), name)).ok_or_else(|| {
        error!(Argument, "the {what} {name:?} is unknown or not implemented"; "{}", suggest(what, name, &names()))
    })
}

fn suggest(what: &str, name: &str, known: &[&str]) -> String {
    nearest(name, known.iter().copied())
        .map_or_else(|| list_of(what, known), |near| format!("did you mean {near:?}?"))
}

fn list_of(what: &str, known: &[&str]) -> String {
    if known.is_empty() {
        format!("it takes no {what}")
    } else {
        format!("the {what} can be {}", known.join(", "))
    }
}
