//! Looking up names regardless of case and underscores, with suggestions for misspelled ones.

use alloc::{format, string::String, vec, vec::Vec};

use super::Value;
use crate::Result;

/// Longer names are truncated, which bounds the cost of suggesting one.
const MAX_NAME_LETTERS: usize = 64;
const MAX_CANDIDATE_LETTERS: usize = 128;

/// A candidate is close if it needs at most one edit for this many letters.
const LETTERS_PER_EDIT: usize = 3;

fn letters(name: &str) -> impl Iterator<Item = u8> {
    name.bytes()
        .filter(|&letter| letter != b'_')
        .map(|letter| letter.to_ascii_lowercase())
}

/// Whether two names are equal, ignoring case and underscores.
pub fn same_name(a: &str, b: &str) -> bool {
    letters(a).eq(letters(b))
}

/// The candidate that `name` is most likely a misspelling of, if any is close.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name: Vec<u8> = letters(name).take(MAX_NAME_LETTERS).collect();
    let (edits, best) = candidates
        .into_iter()
        .map(|candidate| (edit_distance(&name, candidate), candidate))
        .min()?;
    (edits <= (name.len() / LETTERS_PER_EDIT).max(1)).then_some(best)
}

/// The fewest insertions, deletions, replacements and swaps of adjacent letters that turn
/// `candidate` into `name` (the optimal string alignment distance).
fn edit_distance(name: &[u8], candidate: &str) -> usize {
    let candidate: Vec<u8> = letters(candidate).take(MAX_CANDIDATE_LETTERS).collect();
    // `rows[i][j]` is the distance between `candidate[..i]` and `name[..j]`.
    let mut rows = vec![(0..=name.len()).collect::<Vec<_>>()];
    for (i, &letter) in candidate.iter().enumerate() {
        let mut next = vec![i + 1];
        for (j, &other) in name.iter().enumerate() {
            let is_swap = i > 0 && j > 0 && letter == name[j - 1] && candidate[i - 1] == other;
            let replaced = if is_swap {
                rows[i - 1][j - 1] + 1
            } else {
                rows[i][j] + usize::from(letter != other)
            };
            let deleted = rows[i][j + 1] + 1;
            let inserted = next[j] + 1;
            next.push(replaced.min(deleted).min(inserted));
        }
        rows.push(next);
    }
    rows[candidate.len()][name.len()]
}

/// The choice that the string `value` names. `what` is a noun, such as "activation".
pub fn choose<T: Clone>(what: &str, value: &Value, choices: &[(&str, T)]) -> Result<T> {
    let index = position(what, value, choices.len(), &|index| choices[index].0)?;
    Ok(choices[index].1.clone())
}

/// The index of the name that the string `value` matches, among `count` names. It is not generic,
/// so that every [`choose`] shares one copy of the code.
pub(crate) fn position<'a>(
    what: &str,
    value: &Value,
    count: usize,
    name_at: &dyn Fn(usize) -> &'a str,
) -> Result<usize> {
    let names = || (0..count).map(name_at).collect::<Vec<_>>();
    let Value::Text(name) = value else {
        return Err(value
            .unexpected("a name in quotes")
            .with_help(list_of(what, &names())));
    };
    (0..count)
        .find(|&index| same_name(name_at(index), name))
        .ok_or_else(|| {
            error!(
                Argument,
                "the {what} {name:?} is unknown or not implemented";
                "{}",
                suggest(what, name, &names())
            )
        })
}

pub(super) fn suggest(what: &str, name: &str, known: &[&str]) -> String {
    match nearest(name, known.iter().copied()) {
        Some(near) => format!("did you mean {near:?}?"),
        None => list_of(what, known),
    }
}

pub(super) fn list_of(what: &str, known: &[&str]) -> String {
    if known.is_empty() {
        format!("it takes no {what}")
    } else {
        format!("the {what} can be {}", known.join(", "))
    }
}
