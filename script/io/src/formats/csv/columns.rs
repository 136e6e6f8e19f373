//! Gathering one column's cells, and finding out on the way whether they are numbers and how they
//! are written.

use nnscript_core::Result;

use super::Options;
use super::spelling::{self, Decoder, Mark};
use crate::table::{Cells, Numbers, RowNumbers, Stray, TextBuilder, dates};

const TILE_CELLS: usize = 1 << 15;

/// What a column is taken to hold. A reading that learns better is done again.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Numbers(Option<Mark>),
    /// Whole numbers with more digits than `f64` has, such as ids.
    Integers,
    Text,
    /// Text that was asked for, in which only an empty cell is missing.
    Verbatim,
}

pub(super) enum Gatherer {
    Numbers(NumberGatherer),
    Integers(Vec<Option<i128>>),
    Text {
        text: TextBuilder,
        is_verbatim: bool,
    },
    /// It was taken for numbers and is not, so this reading has no more use for it.
    Mistaken {
        row: u32,
    },
}

pub(super) struct NumberGatherer {
    pub values: Numbers,
    /// Known from the first cell that only one mark makes sense of.
    pub mark: Option<Mark>,
    /// Before that, the first cell that either does, with a comma if any has one. Such cells are
    /// read with a point.
    pub doubt: Option<(u32, String)>,
    /// How many of those cells have a comma.
    pub doubtful_commas: usize,
    /// Amounts in two currencies are not one column of numbers.
    currency: Option<&'static str>,
}

/// The numbers of the last few rows, with a place for every cell. Handing each cell straight to its
/// column would miss the cache in a wide table.
#[derive(Default)]
pub(super) struct Tile {
    pub cells: Vec<f64>,
    column: Vec<f64>,
}

impl Tile {
    pub fn is_full(&self) -> bool {
        self.cells.len() >= TILE_CELLS
    }

    pub fn empty_into(&mut self, columns: &mut [Gatherer]) {
        let width = columns.len();
        for (index, column) in columns.iter_mut().enumerate() {
            if let Gatherer::Numbers(numbers) = column {
                self.column.clear();
                self.column
                    .extend(self.cells.chunks_exact(width).map(|row| row[index]));
                numbers.values.append(&self.column);
            }
        }
        self.cells.clear();
    }
}

impl Gatherer {
    pub fn new(kind: Kind) -> Self {
        match kind {
            Kind::Numbers(mark) => Self::Numbers(NumberGatherer {
                values: Numbers::Exact(Vec::new()),
                mark,
                doubt: None,
                doubtful_commas: 0,
                currency: None,
            }),
            Kind::Integers => Self::Integers(Vec::new()),
            Kind::Text | Kind::Verbatim => Self::Text {
                text: TextBuilder::default(),
                is_verbatim: kind == Kind::Verbatim,
            },
        }
    }

    /// Keeps a cell of text. A number is given back, for a [`Tile`] to bring with others.
    #[inline(always)]
    pub fn take(
        &mut self,
        cell: &[u8],
        row: u32,
        decoder: &mut Decoder,
        options: &Options,
    ) -> Result<f64> {
        if let Self::Numbers(numbers) = self
            && let Some(value) = numbers.quickly(cell)
        {
            return Ok(options.or_missing(value));
        }
        Ok(self
            .take_text(&decoder.text(cell, row)?, row, options)
            .unwrap_or(f64::NAN))
    }

    fn take_text(&mut self, cell: &str, row: u32, options: &Options) -> Option<f64> {
        let is_listed = options.missing.iter().any(|missing| missing == cell);
        match self {
            Self::Numbers(numbers) if !is_listed => {
                match numbers
                    .quickly(cell.as_bytes())
                    .or_else(|| numbers.slowly(cell, row))
                {
                    Some(value) => return Some(options.or_missing(value)),
                    None => *self = Self::Mistaken { row },
                }
            }
            Self::Integers(values) => match cell.parse() {
                _ if is_listed || spelling::is_missing_number(cell) => values.push(None),
                Ok(value) => values.push(Some(value)),
                Err(_) => *self = Self::Mistaken { row },
            },
            Self::Text { text, is_verbatim } => {
                let is_missing = is_listed || (!*is_verbatim && spelling::is_missing_text(cell));
                text.push(if is_missing {
                    ""
                } else {
                    spelling::unguarded(cell)
                });
            }
            Self::Numbers(_) | Self::Mistaken { .. } => {}
        }
        None
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Numbers(numbers) => numbers.values.bytes(),
            Self::Integers(values) => size_of_val(&values[..]),
            Self::Text { text, .. } => text.bytes(),
            Self::Mistaken { .. } => 0,
        }
    }

    /// The part of those that is in vectors, which double as they grow.
    pub fn doubling_bytes(&self) -> usize {
        match self {
            Self::Numbers(NumberGatherer {
                values: Numbers::Rounded(_),
                ..
            }) => 0,
            _ => self.bytes(),
        }
    }

    /// `None` if the reading has to be done again.
    pub fn finish(self, rows: &RowNumbers) -> Option<Cells> {
        let mut text = match self {
            Self::Numbers(numbers) => return Some(Cells::Numbers(numbers.values)),
            Self::Integers(values) => return Some(Cells::Numbers(Numbers::Integers(values))),
            Self::Text {
                text,
                is_verbatim: true,
            } => return Some(Cells::Text(text.finish())),
            Self::Text { text, .. } => text.finish(),
            Self::Mistaken { .. } => return None,
        };
        let flag = |word: &str| {
            spelling::flag(word)
                .map(f64::from)
                .or(spelling::is_missing_number(word).then_some(f64::NAN))
        };
        if let Some(flags) = text
            .words
            .iter()
            .map(|word| flag(word))
            .collect::<Option<Vec<f64>>>()
        {
            return Some(Cells::Numbers(Numbers::Exact(
                text.ids.iter().map(|&id| flags[id as usize]).collect(),
            )));
        }
        // The odd one out, which among numbers with both marks is the first that has the later
        // mark.
        let mut marks = vec![Mark::Point, Mark::Comma];
        let mut words = text
            .used()
            .filter(|(.., word)| !spelling::is_missing_number(word))
            .peekable();
        let first = words.peek().copied();
        let mut currency = None;
        let odd = words.find(|(.., word)| {
            marks.retain(|&mark| spelling::number(word, mark).is_some());
            marks.is_empty() || !has_currency_of_column(word, &mut currency)
        });
        drop(words);
        text.stray = odd.or(first).map(|(_, row, word)| {
            let is_suspect =
                is_nearly_a_number(word) || text.words.iter().any(|word| spelling::is_number(word));
            Stray {
                row: rows.get(row),
                text: word.to_owned(),
                is_suspect,
            }
        });
        Some(Cells::Text(text))
    }
}

impl NumberGatherer {
    /// The common case, which leaves no doubt.
    #[inline(always)]
    fn quickly(&self, cell: &[u8]) -> Option<f64> {
        if let Some(count) = spelling::small_count(cell) {
            return Some(count.into());
        }
        match self.mark {
            Some(Mark::Point) => spelling::plain_number(cell),
            _ if cell.contains(&b'.') => None,
            None => spelling::plain_number(cell),
            Some(Mark::Comma) => {
                let mut buffer = [0; 32];
                let pointed = buffer.get_mut(..cell.len())?;
                for (to, &from) in pointed.iter_mut().zip(cell) {
                    *to = if from == b',' { b'.' } else { from };
                }
                spelling::plain_number(pointed)
            }
        }
    }

    fn slowly(&mut self, cell: &str, row: u32) -> Option<f64> {
        if spelling::is_missing_number(cell) {
            return Some(f64::NAN);
        }
        if !has_currency_of_column(cell, &mut self.currency) {
            return None;
        }
        if let Some(mark) = self.mark {
            return spelling::number(cell, mark);
        }
        if self.doubt.is_some() && spelling::could_be_grouped(cell.as_bytes()) {
            return spelling::plain_number(cell.as_bytes());
        }
        let [point, comma] = [Mark::Point, Mark::Comma].map(|mark| spelling::number(cell, mark));
        self.doubtful_commas += usize::from(cell.contains(','));
        match (point, comma) {
            (Some(_), None) => self.mark = Some(Mark::Point),
            (None, Some(_)) => self.mark = Some(Mark::Comma),
            _ if point != comma
                && self
                    .doubt
                    .as_ref()
                    .is_none_or(|(_, first)| !first.contains(',') && cell.contains(',')) =>
            {
                self.doubt = Some((row, cell.to_owned()));
            }
            _ => {}
        }
        point.or(comma)
    }
}

/// Whether the cell has no currency, or that of the first cell that had one.
fn has_currency_of_column(cell: &str, column: &mut Option<&'static str>) -> bool {
    spelling::currency(cell).is_none_or(|own| *column.get_or_insert(own) == own)
}

/// Such as `5%` or `(3.5)`.
fn is_nearly_a_number(cell: &str) -> bool {
    cell.contains(char::is_numeric)
        && cell
            .chars()
            .all(|c| c.is_numeric() || c.is_whitespace() || "+-−.,．'%$€£eE()".contains(c))
        && cell.matches('-').count() < 2
        && !dates::is_date(cell)
}
