//! Reading and writing files.

use std::path::PathBuf;

use nnscript_core::{DType, Engine};
use rhai::{Dynamic, Map};

use super::call::Call;
use super::convert::{OneOrMore, map};
use super::registry::{Function, function};
use crate::fault::Result;
use crate::formats::{self, ByteArray, Split, cifar, csv, idx};
use crate::table::Table;

pub(super) fn functions() -> Vec<Function> {
    vec![
        function(
            "read_csv(path, #{ delimiter, header, skip_rows: 0, decimal: \".\", text })",
            "A table.",
            read_csv,
        ),
        function("write_csv(path, table)", "Writes a table, with `NA` for what is missing.", |call| {
            csv::write(&call.get::<PathBuf>("path")?, &call.get("table")?)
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

pub(super) fn delimiter(call: &Call, name: &str) -> Result<Option<u8>> {
    match call.get::<Option<String>>(name)?.as_deref().map(str::as_bytes) {
        None => Ok(None),
        Some(&[byte]) if !b"\"\r\n".contains(&byte) => Ok(Some(byte)),
        Some(_) => {
            Err(call.misuse(format!("the {name} must be one ASCII character, such as \";\" or \"\\t\"")))
        }
    }
}

fn read_csv(call: &Call) -> Result<Table> {
    let delimiter = delimiter(call, "delimiter")?;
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

fn load(call: &Call) -> Result<Map> {
    let path: PathBuf = call.get("path")?;
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors")) {
        return Err(formats::unreadable(&path, "load is implemented only for .safetensors files")
            .help("read_csv reads tables, and datasets::mnist reads IDX files"));
    }
    let tensors = formats::safetensors::Reader::open(&path)?.tensors(call.engine())?;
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
