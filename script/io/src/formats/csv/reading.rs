//! One pass over a file's rows, and what it teaches about the columns.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use nnscript_core::{Error, ErrorKind, Result};
use nnscript_engine::ext::Bytes;

use super::columns::{Gatherer, Kind, NumberGatherer, Tile};
use super::layout::Layout;
use super::records::Records;
use super::spelling::{self, Decoder, Guess, Mark};
use super::{Options, Watch};
use crate::formats::{can_allocate, in_file, malformed};
use crate::names;
use crate::table::{Column, Columns, NameIndex, RowNumbers, Table, composed};

/// Up to this many cells, numbers keep every digit. A larger table holds them as its tensor will.
const MOST_EXACT_CELLS: usize = 2_000_000;
/// The cells between looks at the memory and at whether to stop.
const CELLS_BETWEEN_LOOKS: usize = 250_000;
const ROWS_TO_REHEARSE: usize = 1000;
/// With this many cells such as 1,234 and none that tells, the commas are taken to group thousands.
const COMMAS_TO_GO_BY: usize = 3;
const TOTALS: [&str; 6] = ["total", "totals", "grand total", "sum", "summe", "gesamt"];

pub(super) struct Reading<'a> {
    path: &'a Path,
    layout: &'a Layout,
    options: &'a Options,
    watch: &'a Watch<'a>,
    decoder: Decoder,
    /// Both are empty until the first row has been read. A name may be empty too.
    names: Vec<String>,
    kinds: Vec<Kind>,
    /// The columns of huge numbers that are not all written as integers.
    not_integers: BTreeSet<usize>,
}

struct Gathered {
    columns: Vec<Gatherer>,
    rows: RowNumbers,
    /// The last row, if it is the only one that calls itself a total.
    total: Option<u32>,
}

impl<'a> Reading<'a> {
    pub fn new(
        path: &'a Path,
        layout: &'a Layout,
        decoder: Decoder,
        options: &'a Options,
        watch: &'a Watch<'a>,
    ) -> Self {
        Self {
            path,
            layout,
            options,
            watch,
            decoder,
            names: Vec::new(),
            kinds: Vec::new(),
            not_integers: BTreeSet::new(),
        }
    }

    /// Learns what it can from the first rows. An error in them is left for the real reading to
    /// report.
    pub fn rehearse(&mut self, head: &[u8]) {
        // The second time tries the columns that the first took for long integers.
        for _ in 0..2 {
            if let Ok(gathered) = self.gather(head, ROWS_TO_REHEARSE) {
                self.learn(&gathered.columns);
            }
            if !self.kinds.contains(&Kind::Integers) {
                break;
            }
        }
    }

    /// The table, or what was learnt too late for this pass.
    pub fn read(&mut self, stream: impl Read) -> Result<Result<Table, Error>> {
        let named = in_file(self.path);
        let gathered = self
            .gather(BufReader::with_capacity(1 << 16, stream), usize::MAX)
            .map_err(&named)?;
        let surprise = self.learn(&gathered.columns);
        if let Some(surprise) =
            surprise.or(self.settle_doubts(&gathered.columns).map_err(&named)?)
        {
            return Ok(Err(surprise));
        }
        let Gathered {
            columns,
            rows,
            total,
        } = gathered;
        if rows.is_empty() {
            return Err(named(malformed("it has a header and no rows")));
        }
        let mut finished = Vec::new();
        for (index, (name, column)) in self.names.iter().zip(columns).enumerate() {
            let cells = column
                .finish(&rows)
                .expect("a mistaken column would have been a surprise");
            let name = match (name.is_empty(), index) {
                (false, _) => name.clone(),
                (true, _) if (0..cells.len()).all(|row| cells.is_missing(row)) => continue,
                // How pandas and R write row names.
                (true, 0) if !self.names.iter().any(|name| name == "index") => "index".to_owned(),
                (true, 0) => "row".to_owned(),
                (true, _) => {
                    return Err(named(self.bad_header(format!(
                        "column {} has values but no name",
                        index + 1
                    ))));
                }
            };
            finished.push(Column::new(name, cells));
        }
        let table = Table {
            file: self.path.display().to_string().into(),
            columns: Columns::from_iter(finished),
            rows,
        };
        table.select(&self.options.text)?;

        let guess = self.decoder.guess.as_ref().map(
            |Guess {
                 encoding,
                 row,
                 text,
             }| {
                format!(
                    "it is not UTF-8, and is read as {}, which makes {} of row {row}; pass #{{ \
                 encoding: {:?} }} to say so, or name another",
                    encoding.name().replace("windows", "Windows"),
                    names::quoted(text),
                    encoding.name().to_lowercase()
                )
            },
        );
        let total = total.map(|row| {
            format!(
                "row {row} looks like a row of totals, and is read as data; pass #{{ skip_rows: \
             [{row}] }} to leave it out"
            )
        });
        for warning in [self.layout.warning.clone(), guess, total]
            .into_iter()
            .flatten()
        {
            (self.watch.warn)(&format!("{}: {warning}", table.file));
        }
        Ok(Ok(table))
    }

    fn gather(&mut self, source: impl BufRead, most_rows: usize) -> Result<Gathered, Error> {
        let layout = self.layout;
        let options = self.options;
        let mut records = Records::new(source, layout.dialect);
        let next = |records: &mut Records<_>| loop {
            match records.advance() {
                Ok(true) if options.skips(records.line) => {}
                outcome => return outcome,
            }
        };
        records.skip_lines(layout.lines_above)?;
        if !next(&mut records)? {
            return Err(malformed("it has no rows"));
        }
        let first_width = records.len();
        if self.kinds.is_empty() {
            self.name_columns(&records)?;
        }
        let mut columns: Vec<Gatherer> =
            self.kinds.iter().map(|&kind| Gatherer::new(kind)).collect();
        let mut rows = RowNumbers::default();
        let mut totals = (0, 0);
        let mut is_rounded = false;
        let rows_between_looks = CELLS_BETWEEN_LOOKS.div_ceil(columns.len().max(1));
        let mut until_look = rows_between_looks;
        let mut tile = Tile::default();
        let mut has_row = !layout.has_header || next(&mut records)?;
        while has_row && rows.len() < most_rows {
            let row = records.line;
            let width = records.len();
            let is_padded = || {
                [first_width, layout.usual_width].contains(&width)
                    && records
                        .cells()
                        .skip(columns.len())
                        .all(|cell| cell.trim_ascii().is_empty())
            };
            if width < columns.len() || (width > columns.len() && !is_padded()) {
                return Err(self.ragged(&records, first_width));
            }
            for (column, cell) in columns.iter_mut().zip(records.cells()) {
                tile.cells
                    .push(column.take(cell, row, &mut self.decoder, options)?);
            }
            rows.push(row);
            let label = records
                .cells()
                .map(<[u8]>::trim_ascii)
                .find(|cell| !cell.is_empty())
                .unwrap_or_default();
            if TOTALS
                .iter()
                .any(|total| label.eq_ignore_ascii_case(total.as_bytes()))
            {
                totals = (totals.0 + 1, row);
            }
            until_look -= 1;
            if tile.is_full() || until_look == 0 {
                tile.empty_into(&mut columns);
            }
            if until_look == 0 {
                until_look = rows_between_looks;
                if rows.len() * columns.len() >= MOST_EXACT_CELLS
                    && !std::mem::replace(&mut is_rounded, true)
                {
                    for column in &mut columns {
                        if let Gatherer::Numbers(numbers) = column {
                            numbers.values.round();
                        }
                    }
                }
                self.look(&columns, &rows, row)?;
            }
            has_row = next(&mut records)?;
        }
        tile.empty_into(&mut columns);
        let total = (totals.0 == 1 && columns.len() > 1 && rows.get(rows.len() - 1) == totals.1)
            .then_some(totals.1);
        Ok(Gathered {
            columns,
            rows,
            total,
        })
    }

    fn name_columns(&mut self, first: &Records<impl BufRead>) -> Result<(), Error> {
        let count = if self.layout.columns == 0 {
            first.len()
        } else {
            self.layout.columns
        };
        let mut names = Vec::from_iter(self.layout.lacks_index.then(String::new));
        for (index, cell) in first.cells().take(count).enumerate() {
            let text = self.decoder.text(cell, first.line)?;
            // How NumPy's savetxt writes a header.
            let text = text
                .strip_prefix("# ")
                .filter(|_| index == 0 && count > 1 && !text.starts_with("# of"))
                .unwrap_or(&text);
            names.push(if self.layout.has_header {
                composed(spelling::unguarded(text)).into_owned()
            } else {
                index.to_string()
            });
        }
        let mut seen = BTreeSet::new();
        if let Some(name) = names
            .iter()
            .find(|name| !name.is_empty() && !seen.insert(*name))
        {
            return Err(self.bad_header(format!("two columns are named {}", names::quoted(name))));
        }
        self.kinds = vec![Kind::Numbers(self.options.decimal); names.len()];
        if !self.options.text.is_empty() {
            let mut known = NameIndex::default();
            for (index, name) in names.iter().enumerate() {
                known.insert(
                    if index == 0 && name.is_empty() {
                        "index"
                    } else {
                        name
                    },
                    index,
                );
            }
            for wanted in &self.options.text {
                if let Ok(Some(index)) = known.find(wanted) {
                    self.kinds[index] = Kind::Verbatim;
                }
            }
        }
        self.names = names;
        Ok(())
    }

    fn bad_header(&self, why: String) -> Error {
        let row = self.layout.lines_above + 1;
        malformed(format!("in row {row}, {why}")).with_help(format!(
            "name each column once; pass #{{ skip_rows: {row} }} if that row is a title, or #{{ \
             header: false }} if it is data"
        ))
    }

    fn ragged(&self, records: &Records<impl BufRead>, first_width: usize) -> Error {
        let row = records.line;
        let first = self.layout.lines_above + 1;
        let text = names::quoted(&String::from_utf8_lossy(records.raw()));
        let delimiter = char::from(self.layout.dialect.delimiter);
        malformed(format!(
            "row {row} has {} cells when split at {delimiter:?}, but row {first} has \
             {first_width}\n{text}",
            records.len()
        ))
        .with_help(format!(
            "correct the row, or pass skip_rows: [{row}] if it is not data, skip_rows: {first} \
                 if row {first} is a title, or another delimiter, as in delimiter: \";\""
        ))
    }

    /// Stops if asked to, or if the table has outgrown the memory.
    fn look(&self, columns: &[Gatherer], rows: &RowNumbers, row: u32) -> Result<(), Error> {
        if (self.watch.is_cancelled)() {
            return Err(Error::new(ErrorKind::Interrupted, "interrupted"));
        }
        let bytes = rows.bytes() + columns.iter().map(Gatherer::bytes).sum::<usize>();
        // A vector that cannot grow ends the process, so the most that may be needed is asked for
        // first.
        let growth = 2
            * (rows.bytes() + columns.iter().map(Gatherer::doubling_bytes).sum::<usize>())
            + (32 << 20);
        let limit = match self.watch.room {
            Some(room) if bytes > room => format!("the memory limit leaves {}", Bytes(room)),
            _ if !can_allocate(growth) => "the system has no more".to_owned(),
            _ => return Ok(()),
        };
        Err(Error::new(
            ErrorKind::OutOfMemory,
            format!(
                "out of memory: by row {row} the table takes {}, and {limit}",
                Bytes(bytes)
            ),
        )
        .with_help("save the numbers as .npy, which dataset reads a batch at a time"))
    }

    /// Takes each column for what it turned out to be. Gives the first finding that spoils this
    /// pass.
    fn learn(&mut self, columns: &[Gatherer]) -> Option<Error> {
        let has_points = marks(columns).any(|mark| mark == Mark::Point);
        let mut surprise = None;
        let named = self.kinds.iter_mut().zip(columns).zip(&self.names);
        for (index, ((kind, column), name)) in named.enumerate() {
            let first_row = self.layout.lines_above as u32 + 1;
            let (learnt, spoils) = match column {
                Gatherer::Mistaken { row } if *kind == Kind::Integers => {
                    self.not_integers.insert(index);
                    (Kind::Numbers(self.options.decimal), Some(*row))
                }
                Gatherer::Numbers(numbers)
                    if !self.not_integers.contains(&index)
                        && numbers.values.may_have_lost_digits() =>
                {
                    (Kind::Integers, Some(first_row))
                }
                Gatherer::Mistaken { row } => (Kind::Text, Some(*row)),
                // Beside 0.5, "1,2" is a list, unless semicolons show that commas may mark
                // decimals.
                Gatherer::Numbers(NumberGatherer {
                    mark: Some(Mark::Comma),
                    ..
                }) if has_points && self.layout.dialect.delimiter != b';' => {
                    (Kind::Text, Some(first_row))
                }
                Gatherer::Numbers(NumberGatherer { mark, doubt, .. }) => (
                    Kind::Numbers(*mark),
                    doubt
                        .as_ref()
                        .filter(|_| *mark == Some(Mark::Comma))
                        .map(|(row, _)| *row),
                ),
                Gatherer::Integers(_) | Gatherer::Text { .. } => continue,
            };
            *kind = learnt;
            surprise = surprise.or(spoils.map(|row| unrepeatable(row, name)));
        }
        surprise
    }

    /// Decides for the columns in which every mark could be either kind, as in 1,234.
    fn settle_doubts(&mut self, columns: &[Gatherer]) -> Result<Option<Error>, Error> {
        let known = || {
            self.kinds.iter().filter_map(|kind| {
                if let Kind::Numbers(mark) = kind {
                    *mark
                } else {
                    None
                }
            })
        };
        // Where commas also split the cells, those in another column may only be those of a list.
        let is_telling = |mark| mark == Mark::Point || self.layout.dialect.delimiter != b',';
        let agreed = known()
            .next()
            .filter(|&first| is_telling(first) && known().all(|mark| mark == first));
        let usually_points = known().next().is_none() && self.layout.dialect.delimiter != b';';
        let mut surprise = None;
        for ((kind, column), name) in self.kinds.iter_mut().zip(columns).zip(&self.names) {
            let Gatherer::Numbers(NumberGatherer {
                mark: None,
                doubt: Some((row, cell)),
                doubtful_commas,
                ..
            }) = column
            else {
                continue;
            };
            match agreed {
                Some(Mark::Comma) => {
                    *kind = Kind::Numbers(agreed);
                    surprise = surprise.or(Some(unrepeatable(*row, name)));
                }
                Some(Mark::Point) => {}
                None if usually_points && !cell.contains(',') => {}
                None if usually_points && *doubtful_commas >= COMMAS_TO_GO_BY => {
                    (self.watch.warn)(&format!(
                        "{}: in column {}, the comma of {cell:?} is taken to group thousands; pass #{{ decimal: \
                     \".\" }} to say so, or #{{ decimal: \",\" }} if it marks decimals",
                        self.path.display(),
                        names::quoted(name)
                    ))
                }
                None => {
                    let [point, comma] = [Mark::Point, Mark::Comma]
                        .map(|mark| spelling::number(cell, mark).unwrap_or_default());
                    let why = format!(
                        "row {row}, column {}: {cell:?} could be {point} or {comma}, and no other \
                         cell tells",
                        names::quoted(name)
                    );
                    return Err(malformed(why).with_help(format!(
                        "pass #{{ decimal: \".\" }} for {point}, or #{{ decimal: \",\" }} for \
                         {comma}"
                    )));
                }
            }
        }
        Ok(surprise)
    }
}

fn marks(columns: &[Gatherer]) -> impl Iterator<Item = Mark> {
    columns.iter().filter_map(|column| {
        if let Gatherer::Numbers(numbers) = column {
            numbers.mark
        } else {
            None
        }
    })
}

fn unrepeatable(row: u32, name: &str) -> Error {
    let name = names::quoted(name);
    malformed(format!(
        "from row {row} on, column {name} is not what it seemed, and a pipe cannot be read again"
    ))
    .with_help(format!(
        "read from a file, or pass the option text: [{name}] or decimal"
    ))
}
