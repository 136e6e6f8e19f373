//! Parquet files with flat columns, as a [`Table`].

mod pages;
mod values;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use nnscript_core::{Error, ErrorKind, Result};
use parquet::column::reader::get_column_reader;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};

use self::pages::Pages;
use self::values::Gatherer;
use super::csv::Watch;
use super::input::{MAX_PACKING_RATIO, bomb, cut_short, read_up_to, wrong_format};
use super::{Location, check_room, in_file, malformed};
use crate::names;
use crate::table::{Cells, Column, Columns, Table, composed};

const MAGIC: &[u8] = b"PAR1";
/// What a file may unpack to beyond the usual ratio, counting each cell as eight bytes. A column of one
/// value takes next to no room.
const ALLOWANCE: u64 = 256_000_000;
/// What pandas calls an index that has no name.
const PANDAS_INDEX: &str = "__index_level_0__";
const LEAVE_OUT: &str = "load(path, #{ only: [..] }) reads only the columns that you name";

fn broken(error: ParquetError) -> Error {
    let why = names::printable(&error.to_string());
    cut_short(format!(
        "it is not a whole Parquet file: {}",
        why.trim_start_matches("Parquet error: ")
    ))
}

/// Reads a file's columns, or `only` those of these names.
pub fn read(path: &Path, only: Option<&[String]>, watch: &Watch) -> Result<Table> {
    let (file, length) = Location::Disk(path).open()?;
    check_room(length as usize, watch.room, "a file").map_err(in_file(path))?;
    let bytes = read_up_to(file, length, path)?;
    let table = decode(bytes.into(), only, watch).map_err(in_file(path))?;
    Ok(Table {
        file: path.display().to_string().into(),
        ..table
    })
}

pub(super) fn decode(file: Bytes, only: Option<&[String]>, watch: &Watch) -> Result<Table> {
    if !file.starts_with(MAGIC) {
        let unknown = || malformed("it is not a Parquet file: it does not start as one");
        return Err(wrong_format(&file, "a Parquet file").unwrap_or_else(unknown));
    }
    let metadata = ParquetMetaDataReader::new()
        .parse_and_finish(&file)
        .map_err(broken)?;
    let wanted = wanted_columns(&metadata, only)?;
    let rows = checked_rows(&metadata, &wanted, file.len() as u64)?;
    check_room(rows * wanted.len() * size_of::<f64>(), watch.room, "cells")?;

    let file = Arc::new(file);
    let mut columns = Vec::new();
    for (name, index) in wanted {
        let cells = catching_panics(|| read_column(&file, &metadata, index, watch))
            .map_err(|error| error.within(format_args!("column {}", names::quoted(&name))))?;
        columns.push(Column::new(name, cells));
    }
    Ok(Table {
        columns: Columns::from_iter(columns),
        ..Table::blank(rows)
    })
}

thread_local! {
    static IS_DECODING: Cell<bool> = const { Cell::new(false) };
}

/// Whether a panic on this thread would now be reported as a damaged file, so that a panic hook need
/// not print it.
pub fn is_catching_panics() -> bool {
    IS_DECODING.get()
}

/// The `parquet` crate trusts the lengths inside a page, and panics on some that are wrong.
fn catching_panics(decode: impl FnOnce() -> Result<Cells>) -> Result<Cells> {
    IS_DECODING.set(true);
    let outcome = catch_unwind(AssertUnwindSafe(decode));
    IS_DECODING.set(false);
    outcome.unwrap_or_else(|_| Err(cut_short("a page of it cannot be decoded".to_owned())))
}

/// The name and the place of each column that is to be read.
fn wanted_columns(
    metadata: &ParquetMetaData,
    only: Option<&[String]>,
) -> Result<Vec<(String, usize)>> {
    let schema = metadata.file_metadata().schema_descr();
    let mut known = BTreeMap::new();
    let mut wanted = Vec::new();
    for index in 0..schema.num_columns() {
        let root = schema.get_column_root(index);
        let name = match root.name() {
            PANDAS_INDEX => "index".into(),
            name => composed(name).into_owned(),
        };
        let is_nested = root.is_group() || schema.column(index).max_rep_level() > 0;
        if known.insert(name.clone(), (index, is_nested)).is_some() && !is_nested {
            return Err(malformed(format!(
                "two columns are named {}",
                names::quoted(&name)
            )));
        }
        wanted.push(name);
    }
    let place = |name: &String| match known.get(&*composed(name)) {
        Some(&(index, false)) => Ok((composed(name).into_owned(), index)),
        Some(_) => Err(malformed(format!(
            "column {} has lists or records, which a table cannot hold",
            names::quoted(name)
        ))
        .with_help(LEAVE_OUT)),
        None => Err(
            malformed(format!("it has no column {}", names::quoted(name)))
                .with_help(names::suggest(name, known.keys().map(String::as_str))),
        ),
    };
    only.unwrap_or(&wanted).iter().map(place).collect()
}

/// The number of rows, unless the file claims far more than its `length` can hold.
fn checked_rows(
    metadata: &ParquetMetaData,
    wanted: &[(String, usize)],
    length: u64,
) -> Result<usize> {
    let size = |claimed: i64| u64::try_from(claimed).unwrap_or(u64::MAX);
    let mut rows = 0u64;
    let mut pages = 0u64;
    for group in metadata.row_groups() {
        rows = rows.saturating_add(size(group.num_rows()));
        for &(_, index) in wanted {
            pages = pages.saturating_add(size(group.column(index).uncompressed_size()));
        }
    }
    let cells = rows.saturating_mul(wanted.len().max(1) as u64);
    let unpacked = pages.max(cells.saturating_mul(8));
    if unpacked > ALLOWANCE + length * MAX_PACKING_RATIO {
        return Err(malformed(bomb(length, unpacked)));
    }
    if rows > i32::MAX as u64 || usize::try_from(unpacked).is_err() {
        return Err(malformed(format!(
            "its {rows} rows are more than a table may have"
        )));
    }
    Ok(rows as usize)
}

fn read_column(
    file: &Arc<Bytes>,
    metadata: &ParquetMetaData,
    index: usize,
    watch: &Watch,
) -> Result<Cells> {
    let column = metadata.file_metadata().schema_descr().column(index);
    let mut gatherer = Gatherer::new(&column)?;
    for group in metadata.row_groups() {
        let chunk = group.column(index);
        check_room(
            gatherer.bytes() + chunk.uncompressed_size() as usize,
            watch.room,
            "cells",
        )?;
        let rows = group.num_rows() as usize;
        let pages = Pages::new(file, chunk, rows)?;
        let reader = get_column_reader(column.clone(), Box::new(pages));
        gatherer.take(reader, rows, &|| match (watch.is_cancelled)() {
            true => Err(Error::new(ErrorKind::Interrupted, "interrupted")),
            false => Ok(()),
        })?;
    }
    Ok(gatherer.finish())
}
