//! CSV files, read into a [`Table`]. What is ambiguous is an error that names the option that settles it.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use csv::StringRecord;

use super::{read_text, unreadable, write_whole};
use crate::fault::{Fault, Result};
use crate::names;
use crate::table::{Cells, Column, Stray, Table};

const MAX_BYTES: u64 = 2_000_000_000;
const MAX_COLUMNS: usize = 100_000;
/// The first wins a tie: commas also turn up inside the cells of files that are split at the others.
const DELIMITERS: [u8; 4] = [b'\t', b';', b',', b'|'];
const MISSING: [&str; 8] = ["", "NA", "N/A", "#N/A", "NaN", "null", "None", "?"];

#[derive(Default)]
pub(crate) struct Options {
    /// Found from the first rows unless given.
    pub delimiter: Option<u8>,
    /// Unless given, there is a header, and one that looks like data is an error.
    pub header: Option<bool>,
    pub skip_rows: usize,
    pub decimal_comma: bool,
    /// Columns to keep as text, whatever they look like.
    pub text: Vec<String>,
}

pub(crate) fn read(path: &Path, options: &Options) -> Result<Table> {
    let text = read_text(path, MAX_BYTES)?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    let skipped: usize = text.split_inclusive('\n').take(options.skip_rows).map(str::len).sum();
    let text = &text[skipped..];
    let delimiter = options.delimiter.unwrap_or_else(|| likeliest_delimiter(text));
    let file = File { path, text, delimiter, options };

    let names = file.column_names()?;
    let mut scans: Vec<Scan> = names.iter().map(|_| Scan::default()).collect();
    let mut rows = Vec::new();
    file.each_data_row(names.len(), |row, record| {
        rows.push(row);
        scans.iter_mut().zip(record).for_each(|(scan, cell)| scan.push(row, clean(cell), options));
    })?;
    if rows.is_empty() {
        return Err(unreadable(path, "it has a header and no rows"));
    }

    let mut columns = Vec::new();
    for (index, (name, scan)) in names.into_iter().zip(scans).enumerate() {
        let name = match (name.is_empty(), index) {
            (false, _) => name,
            // A delimiter at the end of every line.
            (true, _) if scan.is_blank() => continue,
            // How pandas and R write row names.
            (true, 0) => "index".to_owned(),
            (true, _) => return Err(file.bad_header(format!("column {} has values but no name", index + 1))),
        };
        let cells = scan.finish(options.text.contains(&name));
        columns.push((index, Column { name, cells }));
    }
    // Text is gathered in a second pass, so that a file of numbers is never held as strings.
    if columns.iter().any(|(_, column)| matches!(column.cells, Cells::Text { .. })) {
        file.each_data_row(0, |_, record| {
            for (index, column) in &mut columns {
                if let Cells::Text { values, stray } = &mut column.cells {
                    let cell = clean(&record[*index]);
                    // "None" and "Na" are often words, and where text was asked for, so is "NA".
                    let is_missing = stray.is_some() && cell != "None" && MISSING.contains(&cell);
                    values.push(if is_missing { "" } else { cell }.into());
                }
            }
        })?;
    }

    let columns = columns.into_iter().map(|(_, column)| Rc::new(column)).collect();
    let table = Table { file: path.display().to_string().into(), columns, rows: rows.into() };
    table.select(&options.text)?;
    Ok(table)
}

pub(crate) fn write(path: &Path, table: &Table) -> Result<()> {
    write_whole(path, |file| {
        let mut writer = csv::Writer::from_writer(file);
        writer.write_record(table.columns.iter().map(|column| &column.name))?;
        for row in 0..table.rows.len() {
            // A row of empty cells would be read back as no row.
            writer
                .write_record(table.columns.iter().map(|column| column.text(row).unwrap_or("NA".into())))?;
        }
        writer.flush()
    })
}

struct File<'a> {
    path: &'a Path,
    text: &'a str,
    delimiter: u8,
    options: &'a Options,
}

impl File<'_> {
    fn column_names(&self) -> Result<Vec<String>> {
        let first =
            records(self.text, self.delimiter).into_records().flatten().find(|record| !is_blank(record));
        let first = first.ok_or_else(|| unreadable(self.path, "it has no rows"))?;
        if first.len() > MAX_COLUMNS {
            let why = format!("it has {} columns, and the limit is {MAX_COLUMNS}", first.len());
            return Err(unreadable(self.path, why));
        }
        if self.options.header == Some(false) {
            return Ok((0..first.len()).map(|index| index.to_string()).collect());
        }
        let names: Vec<String> = first.iter().map(|cell| clean(cell).to_owned()).collect();
        let numbers = names.iter().filter(|name| number(name, self.options).is_some()).count();
        if self.options.header.is_none() && 2 * numbers >= names.len() {
            return Err(unreadable(self.path, "its first row looks like data, not like the columns' names")
                .help("pass #{ header: false } if it is data, or #{ header: true } if it is names"));
        }
        let mut seen = BTreeSet::new();
        match names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            Some(name) => Err(self.bad_header(format!("two columns are named {}", names::quoted(name)))),
            None => Ok(names),
        }
    }

    fn bad_header(&self, why: String) -> Fault {
        unreadable(self.path, why)
            .help("name each column once; if a title is above the header, pass #{ skip_rows: 1 }")
    }

    /// Visits each row below the header, checking that it has `width` cells unless that is 0.
    fn each_data_row(&self, width: usize, mut visit: impl FnMut(u32, &StringRecord)) -> Result<()> {
        let (mut reader, mut record) = (records(self.text, self.delimiter), StringRecord::new());
        let mut is_header = self.options.header != Some(false);
        let mut lines = LineCounter { text: self.text, at: 0, line: 1 + self.options.skip_rows as u32 };
        while reader.read_record(&mut record).map_err(|error| unreadable(self.path, error))? {
            let start = record.position().map_or(0, |position| position.byte() as usize);
            let raw = &self.text[start..reader.position().byte() as usize];
            let row = lines.line_of_record(start);
            // The parser lets an open quote swallow the rest of the file.
            if raw.trim().contains(['\n', '\r']) && raw.matches('"').count() % 2 == 1 {
                return Err(unreadable(self.path, format!("row {row} opens a quote that is never closed")));
            }
            if is_blank(&record) || std::mem::take(&mut is_header) {
                continue;
            }
            if width != 0 && record.len() != width {
                let (cells, delimiter) = (record.len(), char::from(self.delimiter));
                let why = format!(
                    "row {row} has {cells} cells when split at {delimiter:?}, but the first has {width}"
                );
                return Err(unreadable(self.path, why).help(
                    "correct the row; or pass #{ skip_rows: 1 } for a title above the header, or #{ delimiter: \";\" }",
                ));
            }
            visit(row, &record);
        }
        Ok(())
    }
}

/// The parser's own line numbers stop short at blank lines and at CRLF.
struct LineCounter<'a> {
    text: &'a str,
    at: usize,
    line: u32,
}

impl LineCounter<'_> {
    fn line_of_record(&mut self, start: usize) -> u32 {
        let start = self.text.len() - self.text[start..].trim_start_matches(['\r', '\n']).len();
        let passed = &self.text[self.at..start];
        self.line += passed.matches('\n').count().max(passed.matches('\r').count()) as u32;
        self.at = start;
        self.line
    }
}

/// What one column has turned out to hold so far.
#[derive(Default)]
struct Scan {
    values: Vec<f64>,
    has_numbers: bool,
    stray: Option<Stray>,
}

impl Scan {
    fn push(&mut self, row: u32, cell: &str, options: &Options) {
        let value = number(cell, options);
        self.has_numbers |= value.is_some();
        if self.stray.is_some() {
            return;
        }
        if value.is_some() || MISSING.iter().any(|missing| missing.eq_ignore_ascii_case(cell)) {
            self.values.push(value.unwrap_or(f64::NAN));
        } else {
            let is_suspect = cell.contains(|c: char| c.is_ascii_digit())
                && cell
                    .chars()
                    .all(|c| c.is_ascii_digit() || c.is_whitespace() || "+-−.,'%$€£eE".contains(c))
                && cell.matches('-').count() < 2;
            self.stray = Some(Stray { row, text: cell.to_owned(), is_suspect });
            self.values = Vec::new();
        }
    }

    fn is_blank(&self) -> bool {
        !self.has_numbers && self.stray.is_none()
    }

    /// Text cells are left for the caller to fill.
    fn finish(self, as_text: bool) -> Cells {
        match self.stray {
            _ if as_text => Cells::Text { values: Vec::new(), stray: None },
            Some(stray) => {
                let stray = Stray { is_suspect: stray.is_suspect || self.has_numbers, ..stray };
                Cells::Text { values: Vec::new(), stray: Some(stray) }
            }
            None => Cells::Numbers(self.values),
        }
    }
}

fn records(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes())
}

/// The delimiter that splits the first row, and then the next few, into the most cells.
fn likeliest_delimiter(text: &str) -> u8 {
    let cells = |&delimiter: &u8| {
        let rows = records(text, delimiter).into_records().flatten().filter(|record| !is_blank(record));
        let widths: Vec<usize> = rows.take(5).map(|record| record.len()).collect();
        let is_regular = widths.iter().all(|&width| width > 1 && width == widths[0]);
        (is_regular, widths.first().copied(), widths.iter().max().copied())
    };
    DELIMITERS.into_iter().rev().max_by_key(cells).unwrap_or(b',')
}

fn is_blank(record: &StringRecord) -> bool {
    record.iter().all(|cell| cell.trim().is_empty())
}

fn clean(cell: &str) -> &str {
    let trimmed = cell.trim();
    // After a space, the parser takes quotes for part of the text.
    let unquoted = trimmed.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    unquoted.filter(|_| cell.starts_with(' ')).map_or(trimmed, str::trim)
}

/// A number that `float32` can hold. Infinity is text here, so that it is reported with its row.
fn number(cell: &str, options: &Options) -> Option<f64> {
    let value: f64 = match options.decimal_comma {
        true if cell.contains('.') => return None,
        true => cell.replace(',', ".").parse().ok()?,
        false => cell.parse().ok()?,
    };
    (value as f32).is_finite().then_some(value)
}
