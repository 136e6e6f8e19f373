//! Names and text from users, as messages show them: the nearest known name, short lists, safe
//! quoting.

use std::borrow::Borrow;

pub use nnscript_nn::binding::{nearest, same_name};

const LONGEST_QUOTE: usize = 60;
const LONGEST_LIST: usize = 12;

/// The nearest of the known names, or else a list of them.
pub fn suggest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    match nearest(name, known.iter().copied()) {
        Some(nearest) => format!("did you mean {nearest}?"),
        None if known.is_empty() => "there are none".to_owned(),
        None => format!("choose from {}", list(&known, LONGEST_LIST)),
    }
}

/// At most `longest` of the items, and how many more there are.
pub fn list(items: &[impl Borrow<str>], longest: usize) -> String {
    match items.split_at_checked(longest) {
        Some((shown, rest)) if !rest.is_empty() => {
            format!("{} and {} more", shown.join(", "), rest.len())
        }
        _ => items.join(", "),
    }
}

/// The start of `text`, in quotes and with its control characters spelled out.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(LONGEST_QUOTE) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// `text` without the control characters that a terminal would obey. Each becomes one character, so
/// that a caret below still lines up.
pub fn printable(text: &str) -> String {
    let shown = |c: char| match c {
        '\t' => ' ',
        _ if c.is_control() && c != '\n' => char::REPLACEMENT_CHARACTER,
        _ => c,
    };
    text.chars().map(shown).collect()
}
