//! How cells are spelled: numbers with either decimal mark, missing values, and text in some encoding.

use std::borrow::Cow;

use encoding_rs::WINDOWS_1252;
use nnscript_core::Result;

use crate::formats::malformed;
use crate::names;

/// Missing in any column. Among numbers, in any case.
const MISSING: [&str; 12] =
    ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL", "\\N", "?"];
/// Missing only among numbers, since among text they are often meant.
const NO_NUMBER: [&str; 9] = ["None", "nil", "NaT", "-NaN", "#NA", "-", "--", "\u{2013}", "."];
/// What groups thousands besides the other mark: no-break and thin spaces, and Swiss apostrophes.
const GROUPERS: [char; 5] = ['\u{a0}', '\u{202f}', '\u{2009}', '\'', '\u{2019}'];
/// What starts a formula in a spreadsheet.
const FORMULA_STARTS: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];

/// What marks decimals.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mark {
    Point,
    Comma,
}

pub(super) fn is_missing_text(cell: &str) -> bool {
    MISSING.contains(&cell)
}

pub(super) fn is_missing_number(cell: &str) -> bool {
    MISSING.iter().chain(&NO_NUMBER).any(|missing| missing.eq_ignore_ascii_case(cell))
}

pub(super) fn flag(cell: &str) -> Option<bool> {
    [false, true].into_iter().find(|&flag| cell.eq_ignore_ascii_case(if flag { "true" } else { "false" }))
}

/// A number as programs write it, if `float32` can hold it. Infinity is text here, so that it is reported with its row.
#[inline]
pub(super) fn plain_number(cell: &[u8]) -> Option<f64> {
    fast_float2::parse(cell).ok().filter(|&value: &f64| (value as f32).is_finite())
}

/// A few digits and nothing else, as pixels and labels are.
#[inline]
pub(super) fn small_count(cell: &[u8]) -> Option<u32> {
    let append =
        |count: u32, digit: &u8| digit.is_ascii_digit().then(|| 10 * count + u32::from(digit - b'0'));
    (1..=9).contains(&cell.len()).then(|| cell.iter().try_fold(0, append))?
}

/// Whether a plain number with a point could also be a whole one with its thousands marked, as 1.234 could.
pub(super) fn could_be_grouped(cell: &[u8]) -> bool {
    let digits = cell.strip_prefix(b"-").or(cell.strip_prefix(b"+")).unwrap_or(cell);
    matches!(digits, [b'1'..=b'9', whole @ .., b'.', a, b, c] if whole.len() < 3 && [a, b, c].iter().all(|digit| digit.is_ascii_digit()))
}

/// A number as people write it, with thousands in threes or not grouped at all.
pub(super) fn number(cell: &str, mark: Mark) -> Option<f64> {
    let (mark, other) = if mark == Mark::Point { ('.', ',') } else { (',', '.') };
    let (sign, unsigned) = match cell.strip_prefix(['-', '\u{2212}']) {
        Some(unsigned) => (-1.0, unsigned),
        None => (1.0, cell.strip_prefix('+').unwrap_or(cell)),
    };
    if !unsigned.starts_with(|c: char| c.is_ascii_digit() || c == mark) {
        return None;
    }
    let (whole, fraction) =
        unsigned.split_once(mark).map_or((unsigned, None), |(whole, fraction)| (whole, Some(fraction)));
    // With no decimals, digits between plain spaces are more often several numbers, or a telephone's.
    let is_grouper = |c: char| c == other || GROUPERS.contains(&c) || (c == ' ' && fraction.is_some());
    let mut plain = String::with_capacity(unsigned.len());
    match whole.chars().find(|&c| is_grouper(c)) {
        None => plain.push_str(whole),
        Some(grouper) => {
            for (index, group) in whole.split(grouper).enumerate() {
                let fits = if index == 0 {
                    (1..=3).contains(&group.len()) && !group.starts_with('0')
                } else {
                    group.len() == 3
                };
                if !fits || !group.bytes().all(|byte| byte.is_ascii_digit()) {
                    return None;
                }
                plain.push_str(group);
            }
        }
    }
    plain.extend(fraction.into_iter().flat_map(|fraction| [".", fraction]));
    plain_number(plain.as_bytes()).map(|value| sign * value)
}

pub(super) fn is_number(cell: &str) -> bool {
    number(cell, Mark::Point).or_else(|| number(cell, Mark::Comma)).is_some()
}

/// Whether a spreadsheet would run `text`, were it not for any apostrophes that it starts with.
fn is_formula(text: &str) -> bool {
    let bare = text.trim_start_matches('\'');
    bare.len() > 1 && bare.starts_with(FORMULA_STARTS) && plain_number(bare.as_bytes()).is_none()
}

/// With an apostrophe before what a spreadsheet would run.
pub(crate) fn guarded(text: String) -> String {
    if is_formula(&text) { format!("'{text}") } else { text }
}

pub(crate) fn unguarded(text: &str) -> &str {
    text.strip_prefix('\'').filter(|rest| is_formula(rest)).unwrap_or(text)
}

/// Turns cells into text.
pub(super) struct Decoder {
    /// The encoding that the user or a byte order mark gave. The stream is then UTF-8 already.
    known: Option<&'static str>,
    /// The first text that was taken for Windows-1252, with its row.
    pub guessed: Option<(u32, String)>,
}

impl Decoder {
    pub fn new(known: Option<&'static str>) -> Self {
        Self { known, guessed: None }
    }

    /// The cell without the spaces or zeros that pad it.
    pub fn text<'a>(&mut self, cell: &'a [u8], row: u32) -> Result<Cow<'a, str>> {
        let trimmed = |text: &'a str| text.trim_matches(|c: char| c.is_whitespace() || c == '\0');
        let help = "name the encoding, as in #{ encoding: \"shift_jis\" }, or save the file as UTF-8";
        match (str::from_utf8(cell), self.known) {
            // That character is what decoding leaves of bytes that it cannot read.
            (Ok(text), known)
                if known.is_none_or(|name| name == "UTF-8")
                    || !text.contains(char::REPLACEMENT_CHARACTER) =>
            {
                Ok(trimmed(text).into())
            }
            (_, Some(name)) => Err(malformed(format!("row {row} is not {name} text")).with_help(help)),
            (_, None) => {
                let text = WINDOWS_1252.decode_without_bom_handling(cell).0.trim().to_owned();
                // Western text has its accents among plain letters, and other scripts have runs of high bytes.
                let has_run = cell.windows(4).any(|run| run.iter().all(|byte| !byte.is_ascii()));
                if has_run || text.contains(|c: char| !c.is_ascii() && c.is_control()) {
                    let why = format!(
                        "row {row} is neither UTF-8 nor Windows-1252, which would make it {}",
                        names::quoted(&text)
                    );
                    return Err(malformed(why).with_help(help));
                }
                self.guessed.get_or_insert_with(|| (row, text.clone()));
                Ok(text.into())
            }
        }
    }
}
