//! A table: named columns of numbers or of text, which never change and so can be shared.

use std::rc::Rc;

use crate::fault::{Fault, Result};
use crate::names;

#[derive(Clone)]
pub(crate) struct Table {
    /// What messages call it.
    pub file: Rc<str>,
    pub columns: Vec<Rc<Column>>,
    /// For each row, its number in the file, as a spreadsheet would show it.
    pub rows: Rc<[u32]>,
}

pub(crate) struct Column {
    pub name: String,
    pub cells: Cells,
}

pub(crate) enum Cells {
    /// NaN stands for a missing value.
    Numbers(Vec<f64>),
    Text {
        /// An empty one is missing.
        values: Vec<Box<str>>,
        /// Why the column could not be numbers, unless text was asked for.
        stray: Option<Stray>,
    },
}

/// The first cell of a column that is not a number.
#[derive(Clone)]
pub(crate) struct Stray {
    pub row: u32,
    pub text: String,
    /// Whether other cells are numbers, or this one nearly is, which suggests a mistake.
    pub is_suspect: bool,
}

impl Column {
    pub fn len(&self) -> usize {
        match &self.cells {
            Cells::Numbers(values) => values.len(),
            Cells::Text { values, .. } => values.len(),
        }
    }

    pub fn is_missing(&self, row: usize) -> bool {
        match &self.cells {
            Cells::Numbers(values) => values[row].is_nan(),
            Cells::Text { values, .. } => values[row].is_empty(),
        }
    }

    /// The cell as a file would have it, unless it is missing.
    pub fn text(&self, row: usize) -> Option<String> {
        (!self.is_missing(row)).then(|| match &self.cells {
            Cells::Numbers(values) => number_text(values[row]),
            Cells::Text { values, .. } => values[row].to_string(),
        })
    }
}

/// The shortest text that reads back as the number, without the digits that a `float32` gains by widening.
pub(crate) fn number_text(number: f64) -> String {
    let narrow = number as f32;
    if number.fract() != 0.0 && f64::from(narrow) == number { narrow.to_string() } else { number.to_string() }
}

impl Table {
    /// A table that no file is behind, with no columns yet.
    pub fn blank(rows: usize) -> Self {
        Self { file: "the table".into(), columns: Vec::new(), rows: (1..=rows as u32).collect() }
    }

    /// With `column` in place of the one of its name, or else at the end.
    pub fn with(&self, column: Column) -> Result<Table> {
        if column.len() != self.rows.len() {
            let (name, given, rows) = (&column.name, column.len(), self.rows.len());
            return Err(Fault::shape(format!(
                "column {name:?} has {given} values, but the table has {rows} rows"
            )));
        }
        let mut table = self.clone();
        match table.columns.iter_mut().find(|old| old.name == column.name) {
            Some(old) => *old = Rc::new(column),
            None => table.columns.push(Rc::new(column)),
        }
        Ok(table)
    }

    /// Where a cell is, for a message.
    pub fn place(&self, row: usize, column: &Column) -> String {
        format!("{}, row {}, column {:?}", self.file, self.rows[row], column.name)
    }

    /// The column, unless it looks like numbers with a mistake among them.
    pub fn sound_column(&self, name: &str) -> Result<&Rc<Column>> {
        let column = self.column(name)?;
        if let Cells::Text { stray: Some(Stray { is_suspect: true, .. }), .. } = column.cells {
            self.numbers(column)?;
        }
        Ok(column)
    }

    pub fn column(&self, name: &str) -> Result<&Rc<Column>> {
        self.columns.iter().find(|column| column.name == name).ok_or_else(|| {
            let known = self.columns.iter().map(|column| column.name.as_str());
            Fault::argument(format!("{} has no column {name:?}", self.file)).help(names::suggest(name, known))
        })
    }

    pub fn select(&self, names: &[String]) -> Result<Table> {
        let columns = names.iter().map(|name| self.column(name).cloned()).collect::<Result<_>>()?;
        Ok(Table { columns, ..self.clone() })
    }

    pub fn without(&self, names: &[String]) -> Result<Table> {
        let mut table = self.clone();
        for name in names {
            self.column(name)?;
            table.columns.retain(|column| column.name != *name);
        }
        Ok(table)
    }

    /// The rows at `indices`, which must be in range.
    pub fn take(&self, indices: &[usize]) -> Table {
        fn pick<T: Clone>(values: &[T], indices: &[usize]) -> Vec<T> {
            indices.iter().map(|&index| values[index].clone()).collect()
        }
        let columns = self.columns.iter().map(|column| {
            let cells = match &column.cells {
                Cells::Numbers(values) => Cells::Numbers(pick(values, indices)),
                Cells::Text { values, stray } => {
                    Cells::Text { values: pick(values, indices), stray: stray.clone() }
                }
            };
            Rc::new(Column { name: column.name.clone(), cells })
        });
        Table { file: self.file.clone(), columns: columns.collect(), rows: pick(&self.rows, indices).into() }
    }

    /// The column's numbers, or the cell that is in the way.
    pub fn numbers<'a>(&self, column: &'a Column) -> Result<&'a [f64]> {
        let (file, name) = (&self.file, &column.name);
        let leave_out =
            format!("leave the column out with drop([{name:?}]), or number it with encode({name:?})");
        match &column.cells {
            Cells::Numbers(values) => Ok(values),
            Cells::Text { stray: None, .. } => {
                Err(Fault::argument(format!("{file}, column {name:?} is text")).help(leave_out))
            }
            Cells::Text { stray: Some(Stray { row, text, is_suspect }), .. } => {
                let help = if !is_suspect {
                    leave_out
                } else if text.contains(',') {
                    "if the comma marks decimals, pass #{ decimal: \",\" } to read_csv; save numbers without \
                     thousands separators"
                        .to_owned()
                } else {
                    format!(
                        "correct the cell, or pass #{{ text: [{name:?}] }} to read_csv if the column is text"
                    )
                };
                let text = names::quoted(text);
                Err(Fault::file(format!("{file}, row {row}, column {name:?}: {text} is not a number"))
                    .help(help))
            }
        }
    }

    /// Says how many of the columns' numbers are missing and where the first is, if any are.
    pub fn missing(&self, columns: &[Rc<Column>]) -> Option<String> {
        let mut gaps = columns.iter().flat_map(|column| {
            let values = self.numbers(column).unwrap_or_default();
            values
                .iter()
                .zip(&*self.rows)
                .filter(|(value, _)| value.is_nan())
                .map(move |(_, row)| (row, column))
        });
        let (row, column) = gaps.next()?;
        let (file, name, count) = (&self.file, &column.name, 1 + gaps.count());
        Some(format!("{file}, row {row}, column {name:?}: a missing value is read as NaN ({count} in all)"))
    }
}
