//! What a column holds: numbers, or text with each different word stored once.

use std::borrow::Cow;
use std::collections::HashMap;
use std::rc::Rc;

use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

/// The rows in a block of [`Numbers::Rounded`].
pub(super) const BLOCK: usize = 4096;
/// From here on, `float32` would change a number's whole part.
const ROUNDED_BELOW: f64 = (1 << f32::MANTISSA_DIGITS) as f64;
/// The same for `f64`.
const EXACT_BELOW: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
/// Rows that are picked from a table share its words, unless they are so few that going through all
/// of those, as `encode` does, would cost far more than the rows.
const MAX_SHARED_WORDS_PER_ROW: usize = 16;

/// The values of one column.
pub enum Cells {
    /// A numeric column.
    Numbers(Numbers),
    /// A text column.
    Text(Text),
}

impl Cells {
    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        match self {
            Self::Numbers(numbers) => numbers.len(),
            Self::Text(text) => text.ids.len(),
        }
    }

    /// Whether the cell in this row is missing.
    pub fn is_missing(&self, row: usize) -> bool {
        match self {
            Self::Numbers(numbers) => numbers.get(row).is_nan(),
            Self::Text(text) => text.ids[row] == 0,
        }
    }

    /// The cell as a file would have it, unless it is missing.
    pub fn text(&self, row: usize) -> Option<String> {
        (!self.is_missing(row)).then(|| match self {
            Self::Numbers(Numbers::Integers(values)) => values[row].unwrap_or_default().to_string(),
            Self::Numbers(numbers) => number_text(numbers.get(row)),
            Self::Text(text) => text.words[text.ids[row] as usize].to_string(),
        })
    }

    pub(super) fn take(&self, rows: &[usize]) -> Self {
        match self {
            Self::Numbers(Numbers::Integers(values)) => Self::Numbers(Numbers::Integers(
                rows.iter().map(|&row| values[row]).collect(),
            )),
            Self::Numbers(numbers) => {
                Self::Numbers(numbers.like(rows.iter().map(|&row| numbers.get(row))))
            }
            Self::Text(text) => Self::Text(text.take(rows)),
        }
    }
}

/// The shortest text that reads back as the number, without the digits that a `float32` gains by
/// widening.
pub fn number_text(number: f64) -> String {
    let narrow = number as f32;
    if number.fract() != 0.0 && f64::from(narrow) == number {
        narrow.to_string()
    } else {
        number.to_string()
    }
}

/// NaN stands for a missing value.
pub enum Numbers {
    /// Values at full precision.
    Exact(Vec<f64>),
    /// A large table's, as its tensor will have them. They are in blocks so that they can be let go
    /// of while that tensor fills.
    Rounded(Vec<Vec<f32>>),
    /// Whole numbers, such as ids, of which some have more digits than `f64`.
    Integers(Vec<Option<i128>>),
}

impl Numbers {
    /// Whole numbers in the plainest form that keeps every digit.
    pub fn of_integers(values: Vec<Option<i128>>) -> Self {
        let is_long = |value: &i128| value.unsigned_abs() as f64 >= EXACT_BELOW;
        let needs_every_digit = values.iter().flatten().any(is_long);
        match Self::Integers(values) {
            integers if needs_every_digit => integers,
            short => Self::Exact(short.iter().collect()),
        }
    }

    /// Whether they are all whole, and some so large that `f64` may have rounded them.
    pub(crate) fn may_have_lost_digits(&self) -> bool {
        let is_long = |value: &f64| value.is_finite() && value.abs() >= EXACT_BELOW;
        matches!(self, Self::Exact(values) if values.iter().any(is_long)) && self.are_whole()
    }

    fn are_whole(&self) -> bool {
        self.iter()
            .all(|value| value.is_nan() || value.fract() == 0.0)
    }

    /// Whether they are all whole, and `float32` would change some.
    pub(super) fn are_too_long_for_float32(&self) -> bool {
        let changes = |value: f64| {
            value.abs() >= EXACT_BELOW || (!value.is_nan() && f64::from(value as f32) != value)
        };
        !matches!(self, Self::Rounded(_)) && self.are_whole() && self.iter().any(changes)
    }
    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        match self {
            Self::Exact(values) => values.len(),
            Self::Integers(values) => values.len(),
            Self::Rounded(blocks) => blocks
                .last()
                .map_or(0, |last| (blocks.len() - 1) * BLOCK + last.len()),
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        let each = match self {
            Self::Exact(_) => size_of::<f64>(),
            Self::Rounded(_) => size_of::<f32>(),
            Self::Integers(_) => size_of::<Option<i128>>(),
        };
        self.len() * each
    }

    /// The value in this row.
    #[inline]
    pub fn get(&self, row: usize) -> f64 {
        match self {
            Self::Exact(values) => values[row],
            Self::Integers(values) => approximately(&values[row]),
            Self::Rounded(blocks) => blocks[row / BLOCK][row % BLOCK].into(),
        }
    }

    /// The values in order.
    pub fn iter(&self) -> impl Iterator<Item = f64> {
        let (exact, blocks, integers): (&[f64], &[Vec<f32>], &[_]) = match self {
            Self::Exact(values) => (values, &[], &[]),
            Self::Rounded(blocks) => (&[], blocks, &[]),
            Self::Integers(values) => (&[], &[], values),
        };
        exact
            .iter()
            .copied()
            .chain(blocks.iter().flatten().map(|&value| value.into()))
            .chain(integers.iter().map(approximately))
    }

    pub(crate) fn append(&mut self, mut values: &[f64]) {
        match self {
            Self::Exact(exact) => exact.extend_from_slice(values),
            Self::Integers(_) => unreachable!("long integers are gathered as they are written"),
            // Going through all of them lets the compiler use vectors.
            Self::Rounded(_)
                if values
                    .iter()
                    .fold(false, |any, value| any | (value.abs() >= ROUNDED_BELOW)) =>
            {
                *self = Self::Exact(self.iter().chain(values.iter().copied()).collect())
            }
            Self::Rounded(blocks) => {
                while !values.is_empty() {
                    match blocks.last_mut() {
                        Some(last) if last.len() < BLOCK => {
                            let (now, later) =
                                values.split_at(values.len().min(BLOCK - last.len()));
                            last.extend(now.iter().map(|&value| value as f32));
                            values = later;
                        }
                        Some(_) => blocks.push(Vec::with_capacity(BLOCK)),
                        // A very wide table may never fill its first block.
                        None => blocks.push(Vec::new()),
                    }
                }
            }
        }
    }

    /// Halves the memory, unless there are values such as ids or timestamps that need every digit.
    pub(crate) fn round(&mut self) {
        if matches!(self, Self::Exact(_)) {
            *self = Self::Rounded(Vec::new()).like(self.iter());
        }
    }

    /// Other values, stored as these are.
    pub fn like(&self, mut values: impl Iterator<Item = f64>) -> Self {
        let Self::Rounded(_) = self else {
            return Self::Exact(values.collect());
        };
        let mut numbers = Self::Rounded(Vec::new());
        while let block @ [_, ..] = &Vec::from_iter(values.by_ref().take(BLOCK))[..] {
            numbers.append(block);
        }
        numbers
    }
}

fn approximately(integer: &Option<i128>) -> f64 {
    integer.map_or(f64::NAN, |integer| integer as f64)
}

/// A text column, with each distinct word stored once.
pub struct Text {
    /// Each row's place in `words`. The first word is empty, and stands for a missing value.
    pub ids: Vec<u32>,
    /// In the order in which they first came. After rows were picked, not all are in use.
    pub words: Rc<[Rc<str>]>,
    /// Why the column could not be numbers, unless text was asked for.
    pub(crate) stray: Option<Stray>,
}

impl Text {
    fn take(&self, rows: &[usize]) -> Self {
        let ids = rows.iter().map(|&row| self.ids[row]);
        let stray = self.stray.clone();
        if rows.len() >= self.words.len() / MAX_SHARED_WORDS_PER_ROW {
            return Self {
                ids: ids.collect(),
                words: Rc::clone(&self.words),
                stray,
            };
        }
        Self {
            stray,
            ..ids.map(|id| &self.words[id as usize]).collect()
        }
    }

    /// Two words that may well be one, typed in two ways: with the row of the second.
    pub fn near_twins(&self) -> Option<(&str, &str, usize)> {
        let mut seen = HashMap::new();
        self.used().find_map(|(_, row, word)| {
            let plain = word
                .nfkc()
                .collect::<String>()
                .trim_end_matches('.')
                .to_uppercase();
            seen.insert(plain, word).map(|first| (first, word, row))
        })
    }

    /// The words that some row has, each with its id and its first row.
    pub fn used(&self) -> impl Iterator<Item = (usize, usize, &str)> {
        let mut seen = vec![false; self.words.len()];
        self.ids.iter().enumerate().filter_map(move |(row, &id)| {
            let id = id as usize;
            (id != 0 && !std::mem::replace(&mut seen[id], true))
                .then(|| (id, row, &*self.words[id]))
        })
    }
}

impl<S: AsRef<str>> FromIterator<S> for Text {
    fn from_iter<I: IntoIterator<Item = S>>(cells: I) -> Self {
        let mut text = TextBuilder::default();
        for cell in cells {
            text.push(cell.as_ref());
        }
        text.finish()
    }
}

/// The first cell of a column that is not a number.
#[derive(Clone)]
pub(crate) struct Stray {
    pub row: u32,
    pub text: String,
    /// Whether other cells are numbers, or this one nearly is, which suggests a mistake.
    pub is_suspect: bool,
}

#[derive(Default)]
pub(crate) struct TextBuilder {
    ids: Vec<u32>,
    known: HashMap<Rc<str>, u32>,
    word_bytes: usize,
}

impl TextBuilder {
    /// An empty cell is missing.
    pub fn push(&mut self, cell: &str) {
        const OVERHEAD: usize = 64;
        let word = composed(cell);
        let id = match self.known.get(&*word) {
            Some(&id) => id,
            None if word.is_empty() => 0,
            None => {
                let id = self.known.len() as u32 + 1;
                self.word_bytes += word.len() + OVERHEAD;
                self.known.insert(word.into(), id);
                id
            }
        };
        self.ids.push(id);
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&*self.ids) + self.word_bytes
    }

    pub fn finish(self) -> Text {
        let mut words = vec![Rc::from(""); self.known.len() + 1];
        for (word, id) in self.known {
            words[id as usize] = word;
        }
        Text {
            ids: self.ids,
            words: words.into(),
            stray: None,
        }
    }
}

/// With each accent joined to its letter, as most systems store text and macOS often does not.
pub fn composed(text: &str) -> Cow<'_, str> {
    if text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes {
        text.into()
    } else {
        text.nfc().collect::<String>().into()
    }
}

/// For each row, its line in the file. Rows mostly follow one another, so only the jumps are
/// stored.
#[derive(Clone, Default)]
pub struct RowNumbers {
    len: usize,
    /// A row's index, and its number.
    jumps: Rc<Vec<(u32, u32)>>,
    next: Option<u32>,
}

impl RowNumbers {
    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The line of the row at this index.
    pub fn get(&self, row: usize) -> u32 {
        let (index, number) = self.jumps[self
            .jumps
            .partition_point(|&(index, _)| index as usize <= row)
            - 1];
        number + (row as u32 - index)
    }

    pub(crate) fn push(&mut self, number: u32) {
        if self.next != Some(number) {
            Rc::make_mut(&mut self.jumps).push((self.len as u32, number));
        }
        self.len += 1;
        self.next = number.checked_add(1);
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&**self.jumps)
    }
}

impl FromIterator<u32> for RowNumbers {
    fn from_iter<I: IntoIterator<Item = u32>>(numbers: I) -> Self {
        let mut rows = Self::default();
        for number in numbers {
            rows.push(number);
        }
        rows
    }
}
