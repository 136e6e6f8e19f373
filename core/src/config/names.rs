//! Looking up names regardless of case and underscores, with suggestions for misspelled ones.

use alloc::{format, string::String, vec, vec::Vec};

use super::Value;
use crate::Result;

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

pub(super) fn suggest(what: &str, name: &str, known: &[&str]) -> String {
    nearest(name, known.iter().copied())
        .map_or_else(|| list_of(what, known), |near| format!("did you mean {near:?}?"))
}

pub(super) fn list_of(what: &str, known: &[&str]) -> String {
    if known.is_empty() {
        format!("it takes no {what}")
    } else {
        format!("the {what} can be {}", known.join(", "))
    }
}
