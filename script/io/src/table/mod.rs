//! A table: named columns of numbers or of text, which never change and so can be shared.

mod cells;
mod column;
mod columns;
pub mod dates;

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use nnscript_core::{DType, Engine, Result, Tensor};

pub use self::cells::{Cells, Numbers, RowNumbers, Text, composed, number_text};
pub(crate) use self::cells::{Stray, TextBuilder};
pub use self::column::Column;
pub use self::columns::Columns;
pub(crate) use self::columns::NameIndex;
use crate::errors;
use crate::names;

/// Named columns of one length. A clone shares them.
#[derive(Clone)]
pub struct Table {
    /// What messages call it.
    pub file: Rc<str>,
    /// The columns, in order.
    pub columns: Columns,
    /// Each row's line in the file.
    pub rows: RowNumbers,
}

impl Table {
    /// A table that no file is behind, with no columns yet.
    pub fn blank(rows: usize) -> Self {
        Self {
            file: "the table".into(),
            columns: Columns::default(),
            rows: (1..=rows as u32).collect(),
        }
    }

    /// A column for this table.
    pub fn new_column(&self, name: &str, cells: Cells) -> Result<Rc<Column>> {
        let given = cells.len();
        let rows = self.rows.len();
        if given != rows {
            return Err(errors::shape(format!(
                "column {name:?} has {given} values, but the table has {rows} rows"
            )));
        }
        Ok(Column::new(composed(name).into_owned(), cells))
    }

    /// With `cells` in place of the column of this name, or else at the end.
    pub fn with(&self, name: &str, cells: Cells) -> Result<Table> {
        let name = self.columns.find(name)?.map_or(name, |column| &column.name);
        let mut table = self.clone();
        table.columns.put(self.new_column(name, cells)?);
        Ok(table)
    }

    /// Where a cell is, for a message.
    pub fn place(&self, row: usize, column: &Column) -> String {
        format!(
            "{}, row {}, column {}",
            self.file,
            self.rows.get(row),
            names::quoted(&column.name)
        )
    }

    /// The column and its cells, unless they look like numbers with a mistake among them.
    pub fn sound_column(&self, name: &str) -> Result<(&Rc<Column>, Rc<Cells>)> {
        let column = self.column(name)?;
        let cells = column.cells()?;
        if let Cells::Text(Text {
            stray: Some(Stray {
                is_suspect: true, ..
            }),
            ..
        }) = *cells
        {
            self.numbers(column, &cells)?;
        }
        Ok((column, cells))
    }

    /// The column of this name, or an error that suggests another.
    pub fn column(&self, name: &str) -> Result<&Rc<Column>> {
        self.columns.find(name)?.ok_or_else(|| {
            let known = self.columns.iter().map(|column| &*column.name);
            errors::argument(format!("{} has no column {name:?}", self.file))
                .with_help(names::suggest(name, known))
        })
    }

    /// A table of only these columns, in this order.
    pub fn select(&self, names: &[impl AsRef<str>]) -> Result<Table> {
        let mut exact = HashMap::new();
        if self.columns.is_worth_scanning_for(names.len()) {
            // Backwards, so that of two columns with one name the first stays.
            exact.extend(
                self.columns
                    .iter()
                    .rev()
                    .map(|column| (&*column.name, column)),
            );
        }
        let mut columns = Vec::with_capacity(names.len());
        for name in names.iter().map(AsRef::as_ref) {
            let column = exact
                .get(name)
                .copied()
                .map_or_else(|| self.column(name), Ok)?;
            columns.push(Rc::clone(column));
        }
        Ok(Table {
            columns: Columns::from_iter(columns),
            ..self.clone()
        })
    }

    /// A table without these columns.
    pub fn without(&self, names: &[impl AsRef<str>]) -> Result<Table> {
        let unwanted = self.select(names)?.columns;
        let mut table = self.clone();
        if self.columns.is_worth_scanning_for(names.len()) {
            let unwanted: HashSet<_> = unwanted.iter().map(Rc::as_ptr).collect();
            let kept = self
                .columns
                .iter()
                .filter(|column| !unwanted.contains(&Rc::as_ptr(column)));
            table.columns = kept.cloned().collect();
        } else {
            for column in unwanted.iter() {
                table.columns.remove(column);
            }
        }
        Ok(table)
    }

    /// The rows at `indices`, which must be in range.
    pub fn take(&self, indices: &[usize]) -> Result<Table> {
        let columns = self.columns.map_cells(|cells| cells.take(indices))?;
        let rows = indices.iter().map(|&row| self.rows.get(row)).collect();
        Ok(Table {
            file: self.file.clone(),
            columns,
            rows,
        })
    }

    /// The column's numbers, or the cell that is in the way.
    fn numbers<'a>(&self, column: &Column, cells: &'a Cells) -> Result<&'a Numbers> {
        let file = &self.file;
        let name = names::quoted(&column.name);
        let leave_out =
            format!("leave the column out with drop([{name}]), or number it with encode({name})");
        let Stray {
            row,
            text,
            is_suspect,
        } = match cells {
            Cells::Numbers(numbers) => return Ok(numbers),
            Cells::Text(Text {
                stray: Some(stray), ..
            }) => stray,
            Cells::Text(_) => {
                return Err(
                    errors::argument(format!("{file}, column {name} is text")).with_help(leave_out)
                );
            }
        };
        let quoted = names::quoted(text);
        let help = match is_suspect {
            false if dates::is_date(text) => {
                format!("turn dates into numbers with parse_dates({name})")
            }
            false => leave_out,
            true => {
                let is_marked = |c: char| c.is_ascii_digit() || c == ',' || c == '.';
                // Spreadsheets' errors, such as #DIV/0!, start with a hash.
                let remedy = if text.starts_with('#') || !text.contains(char::is_numeric) {
                    format!("give read_csv missing: [{quoted}] if it means no value")
                } else if text.trim_start_matches('-').chars().all(is_marked) {
                    "mark all decimals alike, and pass decimal: \",\" or \".\" to say how"
                        .to_owned()
                } else {
                    "write it plainly, as in -1234.5, with no unit".to_owned()
                };
                format!(
                    "{remedy}; or pass skip_rows: [{row}] if the row is not data, or text: \
                     [{name}] if the column is text"
                )
            }
        };
        Err(errors::file(format!(
            "{file}, row {row}, column {name}: {quoted} is not a number"
        ))
        .with_help(help))
    }

    /// Checks that every column is numbers, and warns of the missing ones.
    fn check_numbers(&self, columns: &[Rc<Column>], warn: impl Fn(&str)) -> Result<()> {
        let mut first = None;
        let mut count = 0;
        for column in columns {
            let cells = column.cells()?;
            let numbers = self.numbers(column, &cells)?;
            let is_odd = |value: &f64| !(*value as f32).is_finite();
            if !numbers.iter().any(|value| is_odd(&value)) {
                continue;
            }
            self.check_size(column, numbers, &warn)?;
            let gaps = numbers.iter().filter(|value| value.is_nan()).count();
            if gaps > 0 && first.is_none() {
                first = numbers
                    .iter()
                    .position(f64::is_nan)
                    .map(|row| self.place(row, column));
            }
            count += gaps;
        }
        if let Some(place) = first {
            warn(&format!(
                "{place}: a missing value is read as NaN ({count} in all)"
            ));
        }
        Ok(())
    }

    /// Refuses a number that `float32` cannot hold, and warns of an infinite one.
    fn check_size(&self, column: &Column, numbers: &Numbers, warn: impl Fn(&str)) -> Result<()> {
        let overflows = |value: f64| value.is_finite() && (value as f32).is_infinite();
        if let Some(row) = numbers.iter().position(overflows) {
            let place = self.place(row, column);
            return Err(errors::file(format!(
                "{place}: {:e} is too large for float32",
                numbers.get(row)
            ))
            .with_help(
                "scale the column down, or give read_csv missing: [..] if it means no value",
            ));
        }
        if let Some(row) = numbers.iter().position(f64::is_infinite) {
            warn(&format!(
                "{}: the value is infinite",
                self.place(row, column)
            ));
        }
        Ok(())
    }

    /// A column as a model's input. It is `int32` if only that keeps its digits, and otherwise `float32`.
    pub fn input(
        &self,
        engine: &Engine,
        column: &Rc<Column>,
        warn: impl Fn(&str),
    ) -> Result<Tensor> {
        if let Cells::Numbers(numbers) = &*column.cells()?
            && numbers.are_too_long_for_float32()
            && numbers.iter().all(|value| f64::from(value as i32) == value)
        {
            return engine.tensor_from_fn([self.rows.len()], DType::I32, |row| numbers.get(row));
        }
        self.vector(engine, column, warn)
    }

    /// One column of numbers, as `float32`.
    pub fn vector(
        &self,
        engine: &Engine,
        column: &Rc<Column>,
        warn: impl Fn(&str),
    ) -> Result<Tensor> {
        self.check_numbers(std::slice::from_ref(column), &warn)?;
        let cells = column.cells()?;
        let numbers = self.numbers(column, &cells)?;
        if numbers.are_too_long_for_float32() {
            let name = names::quoted(&column.name);
            warn(&format!(
                "{}, column {name}: float32 rounds these whole numbers to seven digits; if they are ids, \
                 to_array({name}) keeps every digit",
                self.file
            ));
        }
        engine.tensor_from_fn([self.rows.len()], DType::F32, |row| numbers.get(row))
    }

    /// `float32` of shape `[rows, columns]`.
    pub fn to_tensor(&self, engine: &Engine, warn: impl Fn(&str)) -> Result<Tensor> {
        if let Some(tensor) = column::common_tensor(&self.columns) {
            return Ok(tensor);
        }
        self.check_numbers(&self.columns, warn)?;
        column::matrix(engine, &self.columns, self.rows.len())
    }
}
