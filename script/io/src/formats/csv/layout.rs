//! What the first rows tell about a file: its delimiter, any title, and whether it has a header.

use std::collections::{BTreeMap, BTreeSet};

use nnscript_core::Result;

use super::Options;
use super::records::{Dialect, Records};
use super::spelling::{self, Mark};
use crate::formats::malformed;
use crate::table::dates;

/// The first wins a tie: commas also turn up inside the cells of files that are split at the first
/// two.
pub(super) const DELIMITERS: [u8; 4] = [b'\t', b';', b',', b'|'];
const ROWS_TO_JUDGE_BY: usize = 100;
/// Judging a cell takes a while, and in a very wide file a few rows are enough.
const CELLS_TO_JUDGE_BY: usize = 50_000;

pub(super) struct Layout {
    pub dialect: Dialect,
    /// The lines above the header, or above the data if there is none.
    pub lines_above: usize,
    pub has_header: bool,
    /// Whether the header has no cell for the first column, as R writes row names.
    pub lacks_index: bool,
    /// The cells of that first row, less those that a delimiter at the end of the line makes.
    pub columns: usize,
    /// The cells that most rows have, if that differs only by such empty ones.
    pub usual_width: usize,
    /// What was assumed, where the user should know.
    pub warning: Option<String>,
}

struct Row {
    line: u32,
    cells: Vec<String>,
    starts_with_quote: bool,
}

impl Row {
    fn cell(&self, index: usize) -> &str {
        self.cells.get(index).map_or("", String::as_str)
    }

    /// The cells up to the last that has something.
    fn extent(&self) -> usize {
        self.cells
            .iter()
            .rposition(|cell| !cell.is_empty())
            .map_or(0, |last| last + 1)
    }
}

impl Layout {
    /// `head` is the start of the file, in whole lines.
    pub fn of(head: &[u8], options: &Options) -> Result<Self> {
        let line_end = if head.contains(&b'\n') { b'\n' } else { b'\r' };
        // Excel's way of naming the delimiter.
        let declared = match head {
            [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] => Some(*delimiter),
            _ => None,
        };
        let skipped = options
            .skip_lines
            .unwrap_or(0)
            .max(declared.is_some().into());
        let split = |delimiter, is_aligned| {
            let dialect = Dialect {
                delimiter,
                is_aligned,
                quoting: !options.quotes_are_text,
                line_end,
            };
            let rows = first_rows(Records::new(head, dialect), skipped, options);
            Split { dialect, rows }
        };
        let mut warning = None;
        let Split { dialect, rows } = match options.delimiter.or(declared) {
            // Two spaces may also have an empty cell between them. The last wins a tie.
            Some(b' ') => {
                std::cmp::max_by_key(split(b' ', false), split(b' ', true), Split::regularity)
            }
            Some(delimiter) => split(delimiter, false),
            None => {
                let splits = DELIMITERS.into_iter().rev().map(|it| split(it, false));
                let best = splits
                    .filter(|split| split.regularity() > 0)
                    .max_by_key(Split::regularity);
                match best {
                    Some(best) if best.dialect.delimiter != b'\t' => best,
                    best => {
                        let best = best.unwrap_or_else(|| split(b',', false));
                        best.or_aligned(split(b' ', true), &mut warning)
                    }
                }
            }
        };
        let mut layout = Self {
            dialect,
            lines_above: skipped,
            has_header: options.header != Some(false),
            lacks_index: false,
            columns: 0,
            usual_width: 0,
            warning: None,
        };
        if layout.has_header && header_lacks_index(&rows) {
            layout.add_index(&rows, options);
        } else if !rows.is_empty() {
            layout.place_header(&rows, options)?;
        }
        layout.warning = warning.or(layout.warning);
        Ok(layout)
    }

    fn add_index(&mut self, rows: &[Row], options: &Options) {
        self.lacks_index = true;
        self.lines_above = rows[0].line as usize - 1;
        self.columns = rows[1].cells.len();
        self.usual_width = self.columns;
        self.warning = options.header.is_none().then(|| {
            "the header has one cell fewer than the rows, so their first is taken for an index; pass \
             #{ header: true } to say so"
                .to_owned()
        });
    }

    fn place_header(&mut self, rows: &[Row], options: &Options) -> Result<()> {
        let body = Body::of(rows);
        let mut first = &rows[0];
        if self.has_header
            && options.skip_lines.is_none()
            && let Some(index @ 1..) = rows.iter().position(|row| body.could_be_named_by(row))
            && index + 1 < rows.len()
        {
            let (texts, values) = body.above_values(&rows[index]);
            if values.is_empty() && texts > 0 {
                first = &rows[index];
            } else if !body.has_values()
                && rows[..index].iter().all(|row| row.extent() == 1)
                && body.extent > 1
            {
                first = &rows[index];
                self.warning = Some(format!(
                    "what is above row {0} is taken for a title; pass #{{ skip_rows: {1} }} to \
                     say so, or #{{ skip_rows: 0 }} if it is the header",
                    first.line,
                    first.line - 1
                ));
            }
        }
        self.lines_above = first.line as usize - 1;
        self.columns = first.extent().max(body.extent.min(first.cells.len()));
        self.usual_width = body.width;

        let (texts, values) = body.above_values(first);
        // Where no row of data starts with a quote, one shows that the first row is names.
        let is_quoted = first.starts_with_quote
            && rows.len() > 1
            && rows.iter().filter(|row| row.starts_with_quote).count() == 1
            && !first.cell(0).contains(char::from(self.dialect.delimiter))
            && is_value(first.cell(0));
        if options.header.is_some()
            || is_quoted
            || values.is_empty()
            || (texts > 0 && (texts >= values.len() || are_labels(&values)))
        {
            return Ok(());
        }
        if texts > 0 || are_labels(&values) {
            return Err(malformed(format!(
                "row {} could be data, or numbers that name the columns",
                first.line
            ))
            .with_help(
                "pass #{ header: false } if it is data, or #{ header: true } if it is names",
            ));
        }
        self.has_header = false;
        self.warning = Some(format!(
            "row {} looks like data, so the columns are named \"0\", \"1\" and so on; pass #{{ \
             header: false }} to say so, or #{{ header: true }} if it is names",
            first.line
        ));
        Ok(())
    }
}

/// The first rows, as one dialect has them.
struct Split {
    dialect: Dialect,
    rows: Vec<Row>,
}

impl Split {
    /// How many rows in a thousand have the usual number of cells, if that is more than one.
    fn regularity(&self) -> usize {
        let width = usual_width(&self.rows);
        let regular = self
            .rows
            .iter()
            .filter(|row| width > 1 && row.cells.len() == width);
        regular.count() * 1000 / self.rows.len().max(1)
    }

    /// The later half of the rows, which no title or header is among.
    fn body(&self) -> &[Row] {
        &self.rows[self.rows.len() / 2..]
    }

    /// How many columns have numbers and nothing else.
    fn numeric_columns(&self) -> usize {
        let is_numeric = |&index: &usize| {
            let cells = self.body().iter().map(|row| row.cell(index));
            let mut present = cells
                .filter(|cell| !spelling::is_missing_number(cell))
                .peekable();
            present.peek().is_some() && present.all(spelling::is_number)
        };
        (0..usual_width(&self.rows)).filter(is_numeric).count()
    }

    /// Text has spaces too, so they are taken for delimiters only where that turns up columns of numbers.
    fn or_aligned(self, aligned: Self, warning: &mut Option<String>) -> Self {
        let width = usual_width(&aligned.rows);
        // Numbers between a mixture of tabs and spaces.
        if usual_width(&self.rows) > 1
            && self.regularity() < aligned.regularity()
            && aligned.rows.iter().all(|row| row.cells.len() == width)
            && aligned.numeric_columns() == width
        {
            return aligned;
        }
        let mut cells = self.body().iter().flat_map(|row| &row.cells);
        if width <= usual_width(&self.rows)
            || aligned.body().iter().any(|row| row.cells.len() != width)
            || cells.any(|cell| dates::is_date(cell))
        {
            return self;
        }
        let is_one_column = usual_width(&self.rows) == 1;
        let numeric = aligned.numeric_columns();
        let first_width = aligned.rows[0].cells.len();
        // A lone cell such as 100 200 could also be one number.
        let before = if is_one_column {
            0
        } else {
            self.numeric_columns()
        };
        if first_width == width && numeric >= before + 2 {
            return aligned;
        }
        if is_one_column
            && self.numeric_columns() == 0
            && (numeric == width || (numeric > 0 && first_width > 1))
        {
            *warning = Some(
                "it is read as one column, but spaces may separate several; pass #{ delimiter: \" \" } \
                 if they do, or #{ delimiter: \",\" } if not"
                    .to_owned(),
            );
        }
        self
    }
}

/// Whether the first row names all but the first column, in which no two rows are alike.
fn header_lacks_index(rows: &[Row]) -> bool {
    let [header, body @ ..] = rows else {
        return false;
    };
    let width = header.cells.len() + 1;
    let mut labels = BTreeSet::new();
    let is_labelled = |row: &Row| row.cells.len() == width && labels.insert(row.cell(0).to_owned());
    if body.is_empty()
        || header
            .cells
            .iter()
            .any(|cell| cell.is_empty() || is_value(cell))
        || !body.iter().all(is_labelled)
    {
        return false;
    }
    // Otherwise each line ends in a delimiter, or the first row is a title and the second the header.
    let shape = Body::of(rows);
    let (texts, values) = shape.above_values(&body[0]);
    shape.extent == width && texts == 0 && !values.is_empty()
}

fn first_rows(mut records: Records<&[u8]>, skipped: usize, options: &Options) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut cells = 0;
    // A fault here is left for the real reading to report.
    let mut is_sound = records.skip_lines(skipped).is_ok();
    while is_sound && rows.len() < ROWS_TO_JUDGE_BY && (rows.len() < 8 || cells < CELLS_TO_JUDGE_BY)
    {
        is_sound = records.advance().unwrap_or(false);
        if is_sound && !options.skips(records.line) {
            // Latin-1 is near enough for telling numbers from text.
            let text = |cell: &[u8]| {
                str::from_utf8(cell).map_or_else(
                    |_| cell.iter().map(|&byte| char::from(byte)).collect(),
                    str::to_owned,
                )
            };
            rows.push(Row {
                line: records.line,
                starts_with_quote: records.raw().starts_with(b"\""),
                cells: records
                    .cells()
                    .map(|cell| text(cell).trim().to_owned())
                    .collect(),
            });
            cells += records.len();
        }
    }
    rows
}

/// Titles are at the top, so the later rows decide.
fn usual_width(rows: &[Row]) -> usize {
    let mut counts = BTreeMap::new();
    for row in rows[rows.len() / 2..].iter() {
        *counts.entry(row.cells.len()).or_insert(0) += 1;
    }
    counts
        .into_iter()
        .max_by_key(|&(_, count)| count)
        .map_or(0, |(width, _)| width)
}

/// What the rows of data are like.
struct Body {
    width: usize,
    /// The columns up to the last that has something.
    extent: usize,
    is_used: Vec<bool>,
    /// For each column, whether it has numbers, dates or flags, which no header would be mistaken
    /// for.
    is_values: Vec<bool>,
}

impl Body {
    fn of(rows: &[Row]) -> Self {
        let width = usual_width(rows);
        let rows: Vec<&Row> = rows[rows.len() / 2..]
            .iter()
            .filter(|row| row.cells.len() == width)
            .collect();
        let is_values = |index| {
            let cells = rows
                .iter()
                .map(|row| row.cell(index))
                .filter(|cell| !spelling::is_missing_number(cell));
            let (values, all) = cells.fold((0, 0), |(values, all), cell| {
                (values + usize::from(is_value(cell)), all + 1)
            });
            values > 0 && 2 * values >= all
        };
        Self {
            width,
            extent: rows.iter().map(|row| row.extent()).max().unwrap_or(0),
            is_used: (0..width)
                .map(|index| rows.iter().any(|row| !row.cell(index).is_empty()))
                .collect(),
            is_values: (0..width).map(is_values).collect(),
        }
    }

    fn has_values(&self) -> bool {
        self.is_values.contains(&true)
    }

    /// Only the first column may lack a name.
    fn could_be_named_by(&self, row: &Row) -> bool {
        row.extent() <= self.width
            && (1..self.width).all(|index| !self.is_used[index] || !row.cell(index).is_empty())
    }

    /// What `row` has in the columns of values: how many texts, and which values.
    fn above_values<'a>(&self, row: &'a Row) -> (usize, Vec<&'a str>) {
        let cells = (0..self.width)
            .filter(|&index| self.is_values[index])
            .map(|index| row.cell(index));
        let (values, texts): (Vec<_>, Vec<_>) = cells
            .filter(|cell| !spelling::is_missing_number(cell))
            .partition(|cell| is_value(cell));
        (texts.len(), values)
    }
}

pub(super) fn is_value(cell: &str) -> bool {
    spelling::is_number(cell) || spelling::flag(cell).is_some() || dates::is_date(cell)
}

/// Whether these go up or down as positions, years or wavelengths do, or are all dates.
fn are_labels(cells: &[&str]) -> bool {
    let number = |cell: &&str| {
        spelling::number(cell, Mark::Point).or_else(|| spelling::number(cell, Mark::Comma))
    };
    let Some(numbers) = cells.iter().map(number).collect::<Option<Vec<f64>>>() else {
        return cells.len() > 2 && cells.iter().all(|cell| dates::is_date(cell));
    };
    let steps: Vec<f64> = numbers.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let is_monotonic = steps.iter().all(|&step| step > 0.0) || steps.iter().all(|&step| step < 0.0);
    let is_even = steps.len() > 1 && steps.iter().all(|&step| step == steps[0]);
    is_monotonic && (steps == [1.0] || is_even || steps.len() >= 5)
}
