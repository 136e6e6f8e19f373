//! Reading files, and the table that `read_csv` gives.

use std::any::TypeId;
use std::path::PathBuf;
use std::rc::Rc;

use nnscript_core::{DType, Engine, Tensor};
use rhai::{Dynamic, Map};

use super::call::{Call, Site};
use super::convert::{OneOrMore, array, from_script, map, size};
use super::index;
use super::natives::Natives;
use super::registry::{Function, function};
use crate::fault::{Fault, Result};
use crate::readers::table::{Cells, Column, Table};
use crate::readers::{self, ByteArray, Split, cifar, csv, idx};

from_script!(Table: "a table");

pub(super) fn functions() -> Vec<Function> {
    vec![
        function(
            "read_csv(path, #{ delimiter, header, skip_rows: 0, decimal: \".\", text })",
            "A table. `table[\"name\"]` is a column, and `table[rows]` a table of those rows.",
            read_csv,
        ),
        function("table.columns", "The columns' names.", |call| {
            Ok(array(call.get::<Table>("table")?.columns.iter().map(|column| column.name.clone())))
        }),
        function("table.len()", "The number of rows.", |call| {
            Ok(size(call.get::<Table>("table")?.rows.len()))
        }),
        function("table.select(names)", "Only these columns, in this order.", |call| {
            call.get::<Table>("table")?.select(&call.get::<OneOrMore<_>>("names")?.0)
        }),
        function("table.drop(names)", "Without these columns.", |call| {
            call.get::<Table>("table")?.without(&call.get::<OneOrMore<_>>("names")?.0)
        }),
        function("table.to_tensor()", "`float32` of shape `[rows, columns]`.", |call| {
            let table: Table = call.get("table")?;
            numbers(call.site, &table, &table.columns, &[table.rows.len(), table.columns.len()])
        }),
        function("load(path)", "A map of the tensors in a `.safetensors` file.", load),
        function(
            "datasets::mnist(dir)",
            "`#{ x_train, y_train, x_test, y_test }` as `uint8`, from the four IDX files of MNIST or Fashion-MNIST, gzipped or not.",
            |call| data_set(call.engine(), idx::mnist(&call.get::<PathBuf>("dir")?)?),
        ),
        function(
            "datasets::cifar10(dir)",
            "The same from CIFAR-10's binary version, packed or unpacked. As in Keras, labels have the shape `[n, 1]`.",
            |call| data_set(call.engine(), cifar::cifar10(&call.get::<PathBuf>("dir")?)?),
        ),
    ]
}

pub(super) fn install_indexer(natives: &mut Natives) {
    natives.add("index$get$", &[TypeId::of::<Table>(), TypeId::of::<Dynamic>()], |site, arguments| {
        let table: Table = site.convert(&arguments[0], "table")?;
        if let Ok(name) = arguments[1].as_immutable_string_ref() {
            return column(site, &table, &name);
        }
        if arguments[1].is_array() {
            return Err(Fault::argument("a table cannot be indexed with an array")
                .help("use table.select([..]) for columns, and table[tensor([..])] for rows"));
        }
        let all = site.engine().arange(0.0, table.rows.len() as f64, 1.0, DType::I32)?;
        let rows = index::get(site, &all, &arguments[1])?.to_vec::<i32>()?;
        Ok(Dynamic::from(table.take(&rows.into_iter().map(|row| row as usize).collect::<Vec<_>>())))
    });
}

fn read_csv(call: &Call) -> Result<Table> {
    let delimiter = match call.get::<Option<String>>("delimiter")?.as_deref().map(str::as_bytes) {
        None => None,
        Some(&[byte]) if !b"\"\r\n".contains(&byte) => Some(byte),
        Some(_) => {
            return Err(call.misuse("the delimiter must be one ASCII character, such as \";\" or \"\\t\""));
        }
    };
    let decimal_comma = match call.get::<String>("decimal")?.as_str() {
        "." => false,
        "," => true,
        other => return Err(call.misuse(format!("decimal must be \".\" or \",\", not {other:?}"))),
    };
    let text = call.get::<Option<OneOrMore<_>>>("text")?.map(|names| names.0).unwrap_or_default();
    let options = csv::Options {
        delimiter,
        header: call.get("header")?,
        skip_rows: call.get("skip_rows")?,
        decimal_comma,
        text,
    };
    csv::read(&call.get::<PathBuf>("path")?, &options)
}

/// A tensor of numbers, or an array of strings.
fn column(site: Site, table: &Table, name: &str) -> Result<Dynamic> {
    let column = table.column(name)?;
    match &column.cells {
        Cells::Text { values, stray } if !stray.as_ref().is_some_and(|stray| stray.is_suspect) => {
            Ok(array(values.iter().map(|text| text.to_string())).into())
        }
        _ => numbers(site, table, std::slice::from_ref(column), &[table.rows.len()]).map(Dynamic::from),
    }
}

fn numbers(site: Site, table: &Table, columns: &[Rc<Column>], shape: &[usize]) -> Result<Tensor> {
    let values = columns.iter().map(|column| table.numbers(column)).collect::<Result<Vec<_>>>()?;
    if let Some(missing) = table.missing(columns) {
        site.run.warn(&missing);
    }
    Ok(site
        .engine()
        .tensor_from_fn(shape, DType::F32, |at| values[at % values.len()][at / values.len()].into())?)
}

fn load(call: &Call) -> Result<Map> {
    let path: PathBuf = call.get("path")?;
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors")) {
        return Err(readers::unreadable(&path, "load is implemented only for .safetensors files")
            .help("read_csv reads tables, and datasets::mnist reads IDX files"));
    }
    let tensors = readers::safetensors::read(&path, call.engine())?;
    Ok(map(tensors.into_iter().map(|(name, tensor)| (name, Dynamic::from(tensor)))))
}

fn data_set(engine: &Engine, Split { train, test }: Split) -> Result<Map> {
    let parts = [
        ("x_train", train.images),
        ("y_train", train.labels),
        ("x_test", test.images),
        ("y_test", test.labels),
    ];
    let tensors = parts.into_iter().map(|(name, ByteArray { shape, bytes })| {
        Ok((name.into(), Dynamic::from(engine.tensor_from_bytes(shape, DType::U8, &bytes)?)))
    });
    tensors.collect()
}
