//! Splitting a stream into rows of cells with the `csv` crate's parser, which by itself knows no
//! line numbers after a blank line, no limit on a row, and no such thing as a misplaced quote.

use std::io::BufRead;

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};
use nnscript_core::Result;

use super::tidy::Tidied;
use crate::formats::malformed;

pub(super) const MAX_ROW_BYTES: usize = 4_000_000;
pub(super) const MAX_COLUMNS: usize = 100_000;
/// A row is parsed again for each of its cells that has both a space before its quote and a line
/// break.
const MOST_TIDYINGS: usize = 100;
const MAX_LINES: u32 = i32::MAX as u32;

#[derive(Clone, Copy)]
pub(super) struct Dialect {
    pub delimiter: u8,
    /// Whether any run of spaces and tabs is a delimiter.
    pub is_aligned: bool,
    /// Whether a cell may be in quotes. Otherwise they are text.
    pub quoting: bool,
    /// What lines are counted by: CR only where there is no LF.
    pub line_end: u8,
}

pub(super) struct Records<R> {
    source: Tidied<R>,
    dialect: Dialect,
    parser: Reader,
    next_line: u32,
    /// The line on which the current row starts.
    pub line: u32,
    /// The current row as it is in the file.
    raw: Vec<u8>,
    /// Its cells end to end, and where each ends. Both have room to spare.
    bytes: Vec<u8>,
    ends: Vec<usize>,
    len: usize,
}

impl<R: BufRead> Records<R> {
    pub fn new(source: R, dialect: Dialect) -> Self {
        let parser = ReaderBuilder::new()
            .delimiter(dialect.delimiter)
            .quoting(dialect.quoting)
            .build();
        Self {
            source: Tidied::new(source, dialect),
            dialect,
            parser,
            next_line: 1,
            line: 0,
            raw: Vec::new(),
            bytes: vec![0; 256],
            ends: vec![0; 16],
            len: 0,
        }
    }

    /// Passes over lines, whatever quotes they have.
    pub fn skip_lines(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            if self.source.skip_line().map_err(malformed)? == 0 {
                break;
            }
            self.count_lines(1)?;
        }
        Ok(())
    }

    /// Moves to the next row that has something in it, if there is one.
    pub fn advance(&mut self) -> Result<bool> {
        while self.read()? {
            if !self.cells().all(|cell| cell.trim_ascii().is_empty()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn cells(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        self.ends[..self.len]
            .iter()
            .map(move |&end| &self.bytes[std::mem::replace(&mut start, end)..end])
    }

    pub fn raw(&self) -> &[u8] {
        self.raw.trim_ascii()
    }

    fn count_lines(&mut self, count: usize) -> Result<()> {
        self.next_line += count as u32;
        if self.next_line < MAX_LINES {
            Ok(())
        } else {
            Err(malformed(format!(
                "it has more than the {MAX_LINES} lines that it may"
            )))
        }
    }

    /// Whether there is more after any empty lines.
    fn skip_empty_lines(&mut self) -> Result<bool> {
        loop {
            let buffer = self.source.fill_buf().map_err(malformed)?;
            let empty = buffer
                .iter()
                .take_while(|byte| matches!(byte, b'\r' | b'\n'))
                .count();
            if empty == 0 {
                return Ok(!buffer.is_empty());
            }
            let lines = count(&buffer[..empty], self.dialect.line_end);
            self.source.consume(empty);
            self.count_lines(lines)?;
        }
    }

    fn read(&mut self) -> Result<bool> {
        if !self.skip_empty_lines()? {
            return Ok(false);
        }
        self.line = self.next_line;
        self.raw.clear();
        let mut filled = (0, 0);
        self.finish_row(&mut filled)?;
        // Without quotes, a row is one line, and is as the parser found it.
        let has_quotes =
            self.raw.len() > filled.0 + filled.1 || self.bytes[..filled.0].contains(&b'"');
        if !has_quotes || !self.dialect.quoting {
            return self
                .count_lines(usize::from(self.raw.last() == Some(&self.dialect.line_end)))
                .map(|()| true);
        }
        for _ in 0..MOST_TIDYINGS {
            let Some(tidied) = self.without_spaces_before_quotes()? else {
                return self
                    .count_lines(count(&self.raw, self.dialect.line_end))
                    .map(|()| true);
            };
            self.raw = tidied;
            filled = (0, 0);
            let (used, is_whole) = feed(
                &mut self.parser,
                &self.raw,
                &mut self.bytes,
                &mut self.ends,
                &mut filled,
            );
            self.len = filled.1;
            if used < self.raw.len() {
                break;
            } else if !is_whole {
                self.finish_row(&mut filled)?;
            }
        }
        Err(self.open_quote())
    }

    /// Parses on to the end of the row. `filled` counts its bytes and its cells.
    fn finish_row(&mut self, filled: &mut (usize, usize)) -> Result<()> {
        loop {
            let buffer = self.source.fill_buf().map_err(malformed)?;
            // The last line may lack its end. If one does not close the row, a quote is still open.
            let (input, is_last) = if buffer.is_empty() {
                (&b"\n"[..], true)
            } else {
                (buffer, false)
            };
            let (used, is_whole) = feed(
                &mut self.parser,
                input,
                &mut self.bytes,
                &mut self.ends,
                filled,
            );
            self.raw.extend_from_slice(&input[..used]);
            self.source.consume(if is_last { 0 } else { used });
            self.len = filled.1;
            if self.len > MAX_COLUMNS {
                return Err(malformed(format!(
                    "row {} has more columns than the limit of {MAX_COLUMNS}",
                    self.line
                )));
            } else if self.raw.len() > MAX_ROW_BYTES {
                let why = format!(
                    "row {} is longer than the limit of {MAX_ROW_BYTES} bytes",
                    self.line
                );
                return Err(malformed(why).with_help("look for a quote there that is never closed"));
            } else if is_whole {
                return Ok(());
            } else if is_last {
                return Err(self.open_quote());
            }
        }
    }

    fn open_quote(&self) -> nnscript_core::Error {
        malformed(format!(
            "row {} opens a quote that is never closed",
            self.line
        ))
        .with_help("close it, and write a quote inside a quoted cell twice; or pass #{ quoting: false } if \
             quotes are only text in this file")
    }

    /// After a space, the parser takes a quote for text, so such a row is to be parsed again. This
    /// also finds a stray quote that has swallowed the rows up to the next one.
    fn without_spaces_before_quotes(&self) -> Result<Option<Vec<u8>>> {
        let delimiter = self.dialect.delimiter;
        let raw = &self.raw[..];
        let has_breaks = raw[..raw.len() - 1]
            .iter()
            .any(|byte| matches!(byte, b'\r' | b'\n'));
        if !has_breaks && !raw.windows(2).any(|pair| pair == b" \"") {
            return Ok(None);
        }
        let mut tidied = Vec::with_capacity(raw.len());
        let mut rest = raw;
        while !rest.is_empty() {
            let spaces = rest
                .iter()
                .take_while(|&&byte| byte == b' ' && byte != delimiter)
                .count();
            let quoted = quoted_length(&rest[spaces..]);
            let cell = if quoted > 0 { &rest[spaces..] } else { rest };
            let end = cell[quoted..]
                .iter()
                .position(|&byte| byte == delimiter)
                .map_or(cell.len(), |at| quoted + at + 1);
            let trails = cell[quoted..end]
                .iter()
                .any(|&byte| byte != delimiter && !byte.is_ascii_whitespace());
            if trails
                && cell[..quoted]
                    .iter()
                    .any(|byte| matches!(byte, b'\r' | b'\n'))
            {
                return Err(self.open_quote());
            }
            tidied.extend_from_slice(&cell[..end]);
            rest = &cell[end..];
        }
        Ok((tidied.len() < raw.len()).then_some(tidied))
    }
}

/// The length of the quoted text that `bytes` starts with, or 0. If it is not closed, that is all
/// of them.
pub(super) fn quoted_length(bytes: &[u8]) -> usize {
    let mut length = 0;
    // A doubled quote is as good as one quoted text right after another.
    while let [b'"', rest @ ..] = &bytes[length..] {
        let Some(inside) = rest.iter().position(|&byte| byte == b'"') else {
            return bytes.len();
        };
        length += inside + 2;
    }
    length
}

/// Parses `input` as far as the end of a row. Gives the bytes that it took, and whether the row
/// ended.
fn feed(
    parser: &mut Reader,
    input: &[u8],
    bytes: &mut Vec<u8>,
    ends: &mut Vec<usize>,
    filled: &mut (usize, usize),
) -> (usize, bool) {
    let mut used = 0;
    // The parser would take no input for the end of the file.
    while used < input.len() && filled.1 <= MAX_COLUMNS {
        let (result, read, written, ended) = parser.read_record(
            &input[used..],
            &mut bytes[filled.0..],
            &mut ends[filled.1..],
        );
        used += read;
        *filled = (filled.0 + written, filled.1 + ended);
        match result {
            ReadRecordResult::OutputFull => bytes.resize(2 * bytes.len(), 0),
            ReadRecordResult::OutputEndsFull => ends.resize(2 * ends.len(), 0),
            ReadRecordResult::Record => return (used, true),
            ReadRecordResult::InputEmpty | ReadRecordResult::End => {}
        }
    }
    (used, false)
}

fn count(bytes: &[u8], wanted: u8) -> usize {
    bytes.iter().filter(|&&byte| byte == wanted).count()
}
