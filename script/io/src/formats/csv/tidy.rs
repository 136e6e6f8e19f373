//! Two kinds of file that are not quite CSV, rewritten line by line into what its parser takes.
//!
//! ```text
//! columns lined up with spaces     ␣1.5␣␣␣10␉"big car"      1.5␣10␣"big car"
//! tabs, and a quote as text        ham␉"half a quotation    ham␉"""half a quotation"
//! ```

use std::io::{self, BufRead, Read};

use super::records::{Dialect, MAX_ROW_BYTES, quoted_length};

pub(super) struct Tidied<R> {
    source: R,
    dialect: Dialect,
    /// The current line as the parser is to see it, and how much of that it has taken.
    line: Vec<u8>,
    taken: usize,
    /// The line after it, as it is in the file.
    next: Vec<u8>,
    /// Whether the current line ends inside a quoted cell.
    is_open: bool,
    /// How many tabs a row has, going by the last line that had no quotes.
    tabs: Option<usize>,
}

impl<R: BufRead> Tidied<R> {
    pub fn new(source: R, dialect: Dialect) -> Self {
        Self {
            source,
            dialect,
            line: Vec::new(),
            taken: 0,
            next: Vec::new(),
            is_open: false,
            tabs: None,
        }
    }

    fn is_needed(&self) -> bool {
        self.dialect.is_aligned || (self.dialect.delimiter == b'\t' && self.dialect.quoting)
    }

    /// Passes over a line, whatever quotes it has, before any has been read. Gives its length.
    pub fn skip_line(&mut self) -> io::Result<usize> {
        self.source.skip_until(self.dialect.line_end)
    }

    fn look_ahead(&mut self) -> io::Result<()> {
        // A longer row is refused by the parser.
        let mut limited = (&mut self.source).take(MAX_ROW_BYTES as u64 + 1);
        limited
            .read_until(self.dialect.line_end, &mut self.next)
            .map(drop)
    }

    fn advance(&mut self) -> io::Result<()> {
        if self.next.is_empty() {
            self.look_ahead()?;
        }
        std::mem::swap(&mut self.line, &mut self.next);
        self.next.clear();
        self.taken = 0;
        self.look_ahead()?;
        if self.line.len() > MAX_ROW_BYTES {
            return Ok(());
        }
        if self.dialect.is_aligned {
            self.squeeze_spaces();
        } else {
            self.mend_quotes();
        }
        Ok(())
    }

    /// Leaves one space between the cells.
    fn squeeze_spaces(&mut self) {
        let mut squeezed = Vec::with_capacity(self.line.len());
        let mut quotes = Quotes::new(self.is_open, b" \t");
        let mut rest = &self.line[..];
        if !self.is_open {
            // How NumPy's savetxt writes a header.
            rest = rest.strip_prefix(b"# ").unwrap_or(rest);
        }
        let mut has_gap = false;
        for &byte in rest {
            let is_inside = quotes.is_open && self.dialect.quoting;
            quotes.pass(byte);
            if !is_inside && matches!(byte, b' ' | b'\t') {
                has_gap = !squeezed.is_empty();
                continue;
            }
            if std::mem::take(&mut has_gap) && !matches!(byte, b'\r' | b'\n') {
                squeezed.push(b' ');
            }
            squeezed.push(byte);
        }
        self.is_open = quotes.is_open && self.dialect.quoting;
        self.line = squeezed;
    }

    /// Many programs write tab-separated text with no quoting at all. So in a line that has a row's worth
    /// of tabs, a quote that does not enclose its cell is text.
    fn mend_quotes(&mut self) {
        let tabs = tabs_in(&self.line);
        if !self.line.contains(&b'"') {
            if tabs > 0 && !self.is_open {
                self.tabs = Some(tabs);
            }
            return;
        }
        let mut quotes = Quotes::new(self.is_open, b"\t");
        self.line.iter().for_each(|&byte| quotes.pass(byte));
        // A last cell may go on in the next line, which is then no row of its own.
        let is_whole = !quotes.is_open
            || self.next.is_empty()
            || (self.tabs.is_some() && tabs_in(&self.next) == tabs);
        if self.is_open || tabs == 0 || self.tabs != Some(tabs) || !is_whole {
            self.is_open = quotes.is_open;
            return;
        }

        let (text, end) = self.line.split_at(self.line.len() - ends_in(&self.line));
        let cells = Vec::from_iter(text.split(|&byte| byte == b'\t').map(|cell| {
            let bare = cell.trim_ascii();
            let is_enclosed = bare.len() > 1
                && quoted_length(bare) == bare.len()
                && bare.iter().filter(|&&byte| byte == b'"').count() % 2 == 0;
            if is_enclosed || !bare.starts_with(b"\"") {
                return cell.to_vec();
            }
            let pieces = Vec::from_iter(bare.split(|&byte| byte == b'"'));
            [b"\"", &pieces.join(&b"\"\""[..])[..], b"\""].concat()
        }));
        self.line = [&cells.join(&b'\t'), end].concat();
    }
}

fn tabs_in(line: &[u8]) -> usize {
    line.iter().filter(|&&byte| byte == b'\t').count()
}

/// The length of the line's ending.
fn ends_in(line: &[u8]) -> usize {
    let is_end = |byte: &&u8| matches!(byte, b'\r' | b'\n');
    line.iter().rev().take_while(is_end).count()
}

/// Follows the quotes in a line, of which only those at the start of a cell open anything.
struct Quotes {
    is_open: bool,
    may_open: bool,
    delimiters: &'static [u8],
}

impl Quotes {
    fn new(is_open: bool, delimiters: &'static [u8]) -> Self {
        Self {
            is_open,
            may_open: true,
            delimiters,
        }
    }

    fn pass(&mut self, byte: u8) {
        match byte {
            // A doubled quote closes and opens again.
            b'"' if self.may_open => self.is_open = !self.is_open,
            _ if self.is_open => {}
            _ if self.delimiters.contains(&byte) => self.may_open = true,
            b' ' => {}
            _ => self.may_open = false,
        }
    }
}

impl<R: BufRead> Read for Tidied<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

impl<R: BufRead> BufRead for Tidied<R> {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if !self.is_needed() {
            return self.source.fill_buf();
        }
        if self.taken == self.line.len() {
            self.advance()?;
        }
        Ok(&self.line[self.taken..])
    }

    #[inline]
    fn consume(&mut self, count: usize) {
        if self.is_needed() {
            self.taken += count;
        } else {
            self.source.consume(count);
        }
    }
}
