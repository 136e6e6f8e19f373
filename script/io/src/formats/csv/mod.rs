//! CSV files, streamed into a [`Table`]. What is ambiguous is an error that names the option that
//! settles it.

mod columns;
mod layout;
mod reading;
mod records;
mod spelling;
mod tidy;

use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use nnscript_core::Result;

use self::layout::Layout;
use self::reading::Reading;
use self::records::MAX_ROW_BYTES;
use self::spelling::Decoder;
pub use self::spelling::{Mark, guarded, unguarded};
use super::input::{Input, wrong_format};
use super::output::write_packed;
use super::{in_file, malformed};
use crate::table::{Cells, Numbers, Table};

/// The start of a file, by which it is judged, has this much, or else enough for a few very long
/// rows.
const HEAD_BYTES: usize = 1 << 17;
const HEAD_LINES: usize = 4;

/// How to read a CSV file.
#[derive(Default)]
pub struct Options {
    /// Found from the first rows unless given, as are the next four.
    pub delimiter: Option<u8>,
    /// Whether the first row names the columns.
    pub header: Option<bool>,
    /// How many lines come before the table.
    pub skip_lines: Option<usize>,
    /// The decimal mark.
    pub decimal: Option<Mark>,
    /// The text encoding.
    pub encoding: Option<&'static Encoding>,
    /// Whether a quote is text like any other, wherever it is.
    pub quotes_are_text: bool,
    /// Rows to leave out wherever they are, by their numbers in ascending order.
    pub skip_rows: Vec<u32>,
    /// Columns to keep as text, whatever they look like.
    pub text: Vec<String>,
    /// More ways of spelling a missing value, and those of them that are numbers.
    pub missing: Vec<String>,
    /// Numbers that stand for a missing value.
    pub missing_numbers: Vec<f64>,
}

impl Options {
    #[inline]
    fn or_missing(&self, value: f64) -> f64 {
        if self.missing_numbers.contains(&value) {
            f64::NAN
        } else {
            value
        }
    }

    fn skips(&self, row: u32) -> bool {
        self.skip_rows.binary_search(&row).is_ok()
    }
}

/// What a long reading needs from the run that it is part of.
pub struct Watch<'a> {
    /// The memory that the table may take.
    pub room: Option<usize>,
    /// Polled while reading, to stop early.
    pub is_cancelled: &'a dyn Fn() -> bool,
    /// Receives each warning.
    pub warn: &'a dyn Fn(&str),
}

/// Reads a CSV file, which may be gzipped.
pub fn read(path: &Path, options: &Options, watch: &Watch) -> Result<Table> {
    let can_reopen = path.is_file();
    read_from(path, can_reopen, || Input::open(path), options, watch)
}

/// Reads the head, to see what the columns hold, and then everything. That is all unless a later
/// row shows that a column is not what it seemed.
pub(super) fn read_from(
    path: &Path,
    can_reopen: bool,
    open: impl Fn() -> Result<Input>,
    options: &Options,
    watch: &Watch,
) -> Result<Table> {
    let named = in_file(path);
    let (mut stream, encoding) = decoded(open()?, options).map_err(&named)?;
    let (head, whole_lines) = head(&mut stream, options.skip_lines.unwrap_or(0)).map_err(&named)?;
    let layout = Layout::of(&head[..whole_lines], options).map_err(&named)?;
    let decoder = Decoder::new(encoding, &head[..whole_lines]);
    let mut reading = Reading::new(path, &layout, decoder, options, watch);
    reading.rehearse(&head[..whole_lines]);
    let mut outcome = reading.read(head.chain(stream))?;
    loop {
        match outcome {
            Ok(table) => return Ok(table),
            Err(surprise) if !can_reopen => return Err(named(surprise)),
            Err(_) => outcome = reading.read(decoded(open()?, options).map_err(&named)?.0)?,
        }
    }
}

/// The file as UTF-8 and the name of its encoding, if that is known. Otherwise it is left as it is.
fn decoded(mut input: Input, options: &Options) -> Result<(Box<dyn Read>, Option<&'static str>)> {
    let head = input.head()?;
    if let Some(error) = wrong_format(head, "a CSV file") {
        return Err(error);
    }
    let bom = Encoding::for_bom(head);
    // `chardetng` does not look for UTF-16, which some exports write with no byte order mark.
    let encoding = bom
        .map(|(encoding, _)| encoding)
        .or(options.encoding)
        .or(match head {
            [1..=255, 0, 1..=255, 0, ..] => Some(UTF_16LE),
            [0, 1..=255, 0, 1..=255, ..] => Some(UTF_16BE),
            _ => None,
        });
    input
        .read_exact(&mut [0; 3][..bom.map_or(0, |(_, length)| length)])
        .map_err(malformed)?;
    let stream: Box<dyn Read> = match encoding {
        Some(other) if other != UTF_8 => Box::new(
            DecodeReaderBytesBuilder::new()
                .encoding(encoding)
                .bom_sniffing(false)
                .build(input),
        ),
        _ => Box::new(input),
    };
    Ok((stream, encoding.map(Encoding::name)))
}

/// The first bytes, and how many of them make whole lines.
fn head(stream: &mut impl Read, skipped_lines: usize) -> Result<(Vec<u8>, usize)> {
    let mut head = Vec::new();
    let mut line_ends = 0;
    let is_line_end = |byte: &u8| matches!(byte, b'\n' | b'\r');
    loop {
        let count = stream
            .take(HEAD_BYTES as u64)
            .read_to_end(&mut head)
            .map_err(malformed)?;
        let start = &head[..head.len().min(1024)];
        if 8 * start
            .iter()
            .filter(|&&byte| byte < b'\t' || (0x0e..0x1b).contains(&byte))
            .count()
            > start.len().max(16)
        {
            return Err(malformed(
                "it is not a CSV file: it is binary data, not text",
            ));
        }
        line_ends += head[head.len() - count..]
            .iter()
            .filter(|byte| is_line_end(byte))
            .count();
        if count < HEAD_BYTES {
            let whole_lines = head.len();
            return Ok((head, whole_lines));
        } else if line_ends / 2 >= HEAD_LINES.saturating_add(skipped_lines)
            || head.len() > HEAD_LINES * MAX_ROW_BYTES
        {
            let whole_lines = head
                .iter()
                .rposition(is_line_end)
                .map_or(0, |last| last + 1);
            return Ok((head, whole_lines));
        }
    }
}

/// Writes UTF-8 with commas. Gives the name of a column whose numbers lost digits when they were
/// read.
pub fn write<'a>(path: &Path, table: &'a Table) -> Result<Option<&'a str>> {
    let columns = table
        .columns
        .iter()
        .map(|column| column.cells())
        .collect::<Result<Vec<_>>>()?;
    let delimiter = if super::extension(path) == "tsv" {
        b'\t'
    } else {
        b','
    };
    write_packed(path, |file| {
        // The cells come quoted, since the writer would quote only for its own delimiter.
        let mut writer = csv::WriterBuilder::new()
            .delimiter(delimiter)
            .quote_style(csv::QuoteStyle::Never)
            .from_writer(file);
        writer.write_record(table.columns.iter().map(|column| {
            let looks_like_data = layout::is_value(&column.name);
            text_cell(column.name.to_string(), looks_like_data)
        }))?;
        for row in 0..table.rows.len() {
            writer.write_record(
                columns
                    .iter()
                    .map(|cells| match (cells.text(row), &**cells) {
                        // A row of empty cells would be read back as no row.
                        (None, _) => "NA".to_owned(),
                        (Some(number), Cells::Numbers(_)) => number,
                        (Some(text), Cells::Text(_)) => {
                            let could_be_split = columns.len() == 1 && text.contains(' ');
                            text_cell(text, could_be_split)
                        }
                    }),
            )?;
        }
        writer.flush()
    })?;
    let is_rounded = |cells: &Cells| match cells {
        Cells::Numbers(numbers @ Numbers::Rounded(_)) => {
            numbers.iter().any(|value| value.fract().abs() > 0.0)
        }
        _ => false,
    };
    Ok(columns
        .iter()
        .position(|cells| is_rounded(cells))
        .map(|index| &*table.columns[index].name))
}

/// In quotes if it `needs_quotes`, or has anything at which a reader might split it.
fn text_cell(text: String, needs_quotes: bool) -> String {
    let text = spelling::guarded(text);
    let is_special = |byte| layout::DELIMITERS.contains(&byte) || b"\"\r\n".contains(&byte);
    if needs_quotes || text.bytes().any(is_special) {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text
    }
}
