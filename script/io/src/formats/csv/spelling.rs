//! How cells are spelled: numbers with either decimal mark, missing values, and text in some
//! encoding.

use std::borrow::Cow;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, WINDOWS_1252};
use nnscript_core::Result;

use crate::formats::malformed;

/// Missing in any column. Among numbers, in any case.
const MISSING: [&str; 12] = [
    "", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL", "\\N", "?",
];
/// Missing only among numbers, since among text they are often meant.
const NO_NUMBER: [&str; 9] = [
    "None", "nil", "NaT", "-NaN", "#NA", "-", "--", "\u{2013}", ".",
];
/// The signs that an amount of money may have before or after it.
const CURRENCIES: [&str; 22] = [
    "$", "US$", "R$", "A$", "C$", "HK$", "€", "£", "¥", "\u{ffe5}", "₹", "₩", "₽", "₺", "₪", "₫",
    "฿", "₴", "₦", "₱", "zł", "Kč",
];
/// Where these come first, a comma groups thousands.
const CURRENCIES_WITH_POINTS: [&str; 7] = ["$", "US$", "£", "¥", "\u{ffe5}", "₹", "₩"];
/// What groups digits besides the other mark: spaces of any kind, and Swiss apostrophes.
const GROUPERS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '\u{2019}'];
/// What starts a formula in a spreadsheet.
const FORMULA_STARTS: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];
/// The detector leans to the encoding of a country, named by its domain. With none, it takes lone
/// Western words such as `Liège` and `£5` for Central European.
const WESTERN_DOMAIN: &[u8] = b"fr";
/// The detector is slow, and has long made up its mind by then.
const LINES_TO_DETECT_BY: usize = 1000;

/// What marks decimals.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    /// As in `1.5`.
    Point,
    /// As in `1,5`.
    Comma,
}

pub(super) fn is_missing_text(cell: &str) -> bool {
    MISSING.contains(&cell)
}

pub(super) fn is_missing_number(cell: &str) -> bool {
    MISSING
        .iter()
        .chain(&NO_NUMBER)
        .any(|missing| missing.eq_ignore_ascii_case(cell))
}

pub(super) fn flag(cell: &str) -> Option<bool> {
    [false, true]
        .into_iter()
        .find(|&flag| cell.eq_ignore_ascii_case(if flag { "true" } else { "false" }))
}

/// A finite number as programs write it.
#[inline]
pub(super) fn plain_number(cell: &[u8]) -> Option<f64> {
    fast_float2::parse(cell)
        .ok()
        .filter(|value: &f64| value.is_finite())
}

/// A few digits and nothing else, as pixels and labels are.
#[inline]
pub(super) fn small_count(cell: &[u8]) -> Option<u32> {
    let append = |count: u32, digit: &u8| {
        digit
            .is_ascii_digit()
            .then(|| 10 * count + u32::from(digit - b'0'))
    };
    (1..=9)
        .contains(&cell.len())
        .then(|| cell.iter().try_fold(0, append))?
}

/// Whether a plain number with a point could also be a whole one with its thousands marked, as
/// 1.234 could.
pub(super) fn could_be_grouped(cell: &[u8]) -> bool {
    let digits = cell
        .strip_prefix(b"-")
        .or(cell.strip_prefix(b"+"))
        .unwrap_or(cell);
    matches!(
        digits,
        [b'1'..=b'9', whole @ .., b'.', a, b, c]
            if whole.len() < 3 && [a, b, c].iter().all(|digit| digit.is_ascii_digit())
    )
}

/// A cell without its sign and its currency.
struct Amount<'a> {
    digits: &'a str,
    is_negative: bool,
    currency: Option<&'static str>,
}

impl<'a> Amount<'a> {
    fn of(cell: &'a str) -> Self {
        let unsigned = |text: &'a str| match text.strip_prefix(['-', '\u{2212}']) {
            Some(unsigned) => (true, unsigned),
            None => (false, text.strip_prefix('+').unwrap_or(text)),
        };
        // Accountants put a debt in brackets.
        let bracketed = cell.strip_prefix('(').and_then(|it| it.strip_suffix(')'));
        let (is_negative, rest) = bracketed.map_or_else(|| unsigned(cell), |inner| (true, inner));
        let is_bare = rest.starts_with(|c: char| c.is_ascii_digit())
            && rest.ends_with(|c: char| c.is_ascii_digit());
        for currency in CURRENCIES.into_iter().filter(|_| !is_bare) {
            if let Some(bare) = rest.strip_prefix(currency).or(rest.strip_suffix(currency)) {
                let (is_negative, digits) = match is_negative {
                    true => (true, bare.trim()),
                    false => unsigned(bare.trim()),
                };
                return Self {
                    digits,
                    is_negative,
                    currency: Some(currency),
                };
            }
        }
        let (is_negative, digits) = unsigned(cell);
        Self {
            digits,
            is_negative,
            currency: None,
        }
    }
}

/// The currency sign that a cell has.
pub(super) fn currency(cell: &str) -> Option<&'static str> {
    Amount::of(cell).currency
}

/// Whether these are the groups of a whole number: in threes, in India's twos before a last three, or in
/// the fours of East Asia.
fn are_groups(groups: &[&str], has_fraction: bool) -> bool {
    let [first, middle @ .., last] = groups else {
        return false;
    };
    let has_sizes = |usual: usize, final_size: usize| {
        (1..=usual).contains(&first.len())
            && middle.iter().all(|group| group.len() == usual)
            && last.len() == final_size
    };
    // By itself, 1,2345 has decimals.
    let may_be_fours = has_fraction || !middle.is_empty();
    !first.starts_with('0')
        && groups
            .iter()
            .all(|group| group.bytes().all(|byte| byte.is_ascii_digit()))
        && (has_sizes(3, 3) || has_sizes(2, 3) || (may_be_fours && has_sizes(4, 4)))
}

/// A number as people write it, with or without a currency sign and groups of digits.
pub(super) fn number(cell: &str, mark: Mark) -> Option<f64> {
    let (decimal, other) = match mark {
        Mark::Point => ('.', ','),
        Mark::Comma => (',', '.'),
    };
    let amount = Amount::of(cell);
    let digits = amount.digits;
    let sign = if amount.is_negative { -1.0 } else { 1.0 };
    if ["inf", "infinity"]
        .iter()
        .any(|it| digits.eq_ignore_ascii_case(it))
    {
        return Some(sign * f64::INFINITY);
    }
    if !digits.starts_with(|c: char| c.is_ascii_digit() || c == decimal) {
        return None;
    }
    let (whole, fraction) = match digits.split_once(decimal) {
        Some((whole, fraction)) => (whole, Some(fraction)),
        None => (digits, None),
    };
    let uses_points = amount
        .currency
        .is_some_and(|it| CURRENCIES_WITH_POINTS.contains(&it) && !cell.ends_with(it));
    if mark == Mark::Comma && uses_points && fraction.is_some_and(|it| it.len() == 3) {
        return None;
    }
    let mut plain = String::with_capacity(digits.len());
    match whole.chars().find(|&c| c == other || GROUPERS.contains(&c)) {
        None => plain.push_str(whole),
        Some(grouper) => {
            let groups = Vec::from_iter(whole.split(grouper));
            // Fours between spaces are a card's number, and twos between points a version or an address.
            let is_usual = groups[1..].iter().all(|group| group.len() == 3);
            if !(is_usual || grouper == ',') || !are_groups(&groups, fraction.is_some()) {
                return None;
            }
            plain.extend(groups);
        }
    }
    plain.extend(fraction.into_iter().flat_map(|fraction| [".", fraction]));
    plain_number(plain.as_bytes()).map(|value| sign * value)
}

pub(super) fn is_number(cell: &str) -> bool {
    number(cell, Mark::Point)
        .or_else(|| number(cell, Mark::Comma))
        .is_some()
}

/// Whether a spreadsheet would run `text`, were it not for any apostrophes that it starts with.
fn is_formula(text: &str) -> bool {
    let bare = text.trim_start_matches('\'');
    bare.len() > 1 && bare.starts_with(FORMULA_STARTS) && plain_number(bare.as_bytes()).is_none()
}

/// With an apostrophe before what a spreadsheet would run.
pub fn guarded(text: String) -> String {
    if is_formula(&text) {
        format!("'{text}")
    } else {
        text
    }
}

/// Undoes [`guarded`].
pub fn unguarded(text: &str) -> &str {
    text.strip_prefix('\'')
        .filter(|rest| is_formula(rest))
        .unwrap_or(text)
}

/// Turns cells into text.
pub(super) struct Decoder {
    /// The encoding that the user or a byte order mark gave. The stream is then UTF-8 already.
    known: Option<&'static str>,
    /// Otherwise, what the text is taken for, once some has turned out not to be UTF-8.
    detected: Option<&'static Encoding>,
    /// The first cell that was decoded so.
    pub guess: Option<Guess>,
}

pub(super) struct Guess {
    pub encoding: &'static Encoding,
    pub row: u32,
    pub text: String,
}

impl Decoder {
    /// `head` is the start of the file, in whole lines.
    pub fn new(known: Option<&'static str>, head: &[u8]) -> Self {
        let lines = head.split_inclusive(|byte| matches!(byte, b'\n' | b'\r'));
        let sample: Vec<&[u8]> = lines
            .filter(|line| str::from_utf8(line).is_err())
            .take(LINES_TO_DETECT_BY)
            .collect();
        let detected = (known.is_none() && !sample.is_empty()).then(|| detect(&sample.concat()));
        Self {
            known,
            detected,
            guess: None,
        }
    }

    /// The cell without the spaces or zeros that pad it.
    pub fn text<'a>(&mut self, cell: &'a [u8], row: u32) -> Result<Cow<'a, str>> {
        let undecodable = |encoding: &str| {
            malformed(format!("row {row} is not {encoding} text")).with_help(
                "name the encoding, as in #{ encoding: \"shift_jis\" }, or save the file as UTF-8",
            )
        };
        let utf8 = str::from_utf8(cell).ok();
        if let Some(known) = self.known {
            // That character is what decoding leaves of bytes that it cannot read.
            let text =
                utf8.filter(|text| known == "UTF-8" || !text.contains(char::REPLACEMENT_CHARACTER));
            return Ok(trimmed(text.ok_or_else(|| undecodable(known))?).into());
        }
        // Western text is hardly ever UTF-8 by chance, so there a file may have rows of both. Other
        // scripts often are.
        if let Some(text) = utf8
            && (self
                .detected
                .is_none_or(|encoding| encoding == WINDOWS_1252)
                || text.is_ascii())
        {
            return Ok(trimmed(text).into());
        }
        let encoding = *self.detected.get_or_insert_with(|| detect(cell));
        let text = encoding.decode_without_bom_handling_and_without_replacement(cell);
        // An encoding of one byte a character gives a control character for a byte that it does not
        // have.
        let text = text.filter(|text| !text.contains(|c: char| !c.is_ascii() && c.is_control()));
        let text =
            trimmed(&text.ok_or_else(|| undecodable(&format!("UTF-8 or {}", encoding.name())))?)
                .to_owned();
        self.guess.get_or_insert_with(|| Guess {
            encoding,
            row,
            text: text.clone(),
        });
        Ok(text.into())
    }
}

fn trimmed(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\0')
}

fn detect(sample: &[u8]) -> &'static Encoding {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(sample, true);
    detector.guess(Some(WESTERN_DOMAIN), Utf8Detection::Deny)
}
