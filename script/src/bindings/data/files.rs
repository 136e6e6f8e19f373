//! Reading and writing files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use encoding_rs::Encoding;
use nnscript_core::config::Value;
use nnscript_core::{Engine, Tensor};
use nnscript_io::formats::{
    self, Split, cifar, csv, idx, json, npy, parquet, safetensors, unreadable, unwritable,
};
use nnscript_io::names;
use nnscript_io::table::{Table, number_text};
use rhai::{Dynamic, Map};

use super::images;
use crate::bindings::calls::call::Call;
use crate::bindings::calls::classes;
use crate::bindings::calls::convert::{OneOrMore, map};
use crate::bindings::calls::registry::{Function, function};
use crate::bindings::calls::strings::{Samples, tensor_value};
use crate::bindings::calls::types::describe;
use crate::fault::{Fault, Result};

pub(crate) fn functions() -> Vec<Function> {
    let general = [
        function(
            "read_csv(path, #{ delimiter, header, skip_rows, decimal, encoding, missing, text, \
             quoting: true })",
            "A table. The options are for what cannot be told from the file.",
            read_csv,
        ),
        function(
            "write_csv(path, table)",
            "Writes a table, with `NA` for what is missing.",
            write_csv,
        ),
        function(
            "load(path, #{ only })",
            "By extension: a tensor from `.npy` or IDX, a map of tensors from `.npz` or \
             `.safetensors`, a table from `.parquet`, or plain data from `.json`. `only` names the \
             tensors or the columns to read. NumPy's text comes as arrays of strings.",
            load,
        ),
        function(
            "save(path, value)",
            "Writes what `load` reads, in any of its formats but IDX.",
            save,
        )
        .raw(),
        function(
            "datasets::mnist(dir)",
            "`#{ x_train, y_train, x_test, y_test }` as `uint8`, from the four IDX files of MNIST \
             or Fashion-MNIST, gzipped or not.",
            |call| Ok(idx::mnist(&call.get::<PathBuf>("dir")?, call.engine()).map(data_set)?),
        ),
        function(
            "datasets::cifar10(dir)",
            "The same from CIFAR-10's binary version, packed or unpacked. As in Keras, labels \
             have the shape `[n, 1]`.",
            |call| Ok(cifar::cifar10(&call.get::<PathBuf>("dir")?, call.engine()).map(data_set)?),
        ),
    ];
    general.into_iter().chain(images::functions()).collect()
}

/// What the memory limit leaves, which also bounds what a reader holds outside the engine.
pub(crate) fn room(engine: &Engine) -> Option<usize> {
    let memory = engine.memory();
    memory
        .limit_bytes
        .map(|limit| limit.saturating_sub(memory.bytes))
}

pub(crate) fn delimiter(call: &Call, name: &str) -> Result<Option<u8>> {
    match call
        .get::<Option<String>>(name)?
        .as_deref()
        .map(str::as_bytes)
    {
        None => Ok(None),
        Some(&[byte]) if !b"\"\r\n".contains(&byte) => Ok(Some(byte)),
        Some(_) => Err(call.misuse(format!(
            "the {name} must be one ASCII character, such as \";\" or \"\\t\""
        ))),
    }
}

fn read_csv(call: &Call) -> Result<Table> {
    let path: PathBuf = call.get("path")?;
    let decimal = match call.get::<Option<String>>("decimal")?.as_deref() {
        None => None,
        Some(".") => Some(csv::Mark::Point),
        Some(",") => Some(csv::Mark::Comma),
        Some(other) => {
            return Err(call.misuse(format!("decimal must be \".\" or \",\", not {other:?}")));
        }
    };
    let (skip_lines, skip_rows) = if call.get::<Dynamic>("skip_rows")?.is_array() {
        (
            None,
            call.get::<Vec<usize>>("skip_rows")?
                .into_iter()
                .filter_map(|row| row.try_into().ok())
                .collect(),
        )
    } else {
        (call.get("skip_rows")?, BTreeSet::new())
    };
    if skip_rows.contains(&0) {
        return Err(
            call.misuse("skip_rows counts the rows from 1, as messages and spreadsheets do")
        );
    }
    let spelled = |value: Dynamic| match call.site.convert::<f64>(&value, "missing") {
        Ok(number) => Ok(number_text(number)),
        Err(_) => call.site.convert::<String>(&value, "each of missing"),
    };
    let missing = call
        .get::<Option<OneOrMore<Dynamic>>>("missing")?
        .into_iter()
        .flat_map(|all| all.0)
        .map(spelled);
    let missing = missing.collect::<Result<Vec<_>>>()?;
    let options = csv::Options {
        delimiter: delimiter(call, "delimiter")?,
        header: call.get("header")?,
        skip_lines,
        decimal,
        encoding: call
            .get::<Option<String>>("encoding")?
            .map(|name| encoding(&name))
            .transpose()?,
        quotes_are_text: !call.get::<bool>("quoting")?,
        skip_rows: skip_rows.into_iter().collect(),
        text: name_list(call, "text")?.unwrap_or_default(),
        missing_numbers: missing
            .iter()
            .filter_map(|text| text.parse().ok())
            .collect(),
        missing,
    };
    Ok(watching(call, |watch| csv::read(&path, &options, watch))?)
}

fn watching<T>(call: &Call, read: impl FnOnce(&csv::Watch) -> T) -> T {
    let run = call.site.run;
    read(&csv::Watch {
        room: room(call.engine()),
        is_cancelled: &|| run.tick().is_err(),
        warn: &|text| run.warn(text),
    })
}

/// By its name on the web, or Python's.
fn encoding(name: &str) -> Result<&'static Encoding> {
    let plain = name
        .to_lowercase()
        .replace("-sig", "")
        .replace("cp932", "shift_jis")
        .replace("latin-", "latin");
    let spellings = [plain.clone(), plain.replace('_', "-")];
    spellings
        .iter()
        .find_map(|label| Encoding::for_label_no_replacement(label.as_bytes()))
        .ok_or_else(|| {
            Fault::argument(format!("there is no encoding {}", names::quoted(name))).help(
                "use a name such as \"utf-8\", \"utf-16\", \"windows-1252\", \"windows-1251\", \
                 \"shift_jis\" or \"gbk\"",
            )
        })
}

fn name_list(call: &Call, option: &str) -> Result<Option<Vec<String>>> {
    Ok(call
        .get::<Option<OneOrMore<_>>>(option)?
        .map(|names| names.0))
}

fn write_csv(call: &Call) -> Result<()> {
    let path = call.get::<PathBuf>("path")?;
    let table = call.get("table")?;
    if let Some(name) = csv::write(&path, &table)? {
        call.site.run.warn(&format!(
            "{}: columns such as {} have seven digits, as a large table's do; read_csv's text \
             option keeps a column as it is written",
            path.display(),
            names::quoted(name)
        ));
    }
    Ok(())
}

fn load(call: &Call) -> Result<Dynamic> {
    let path = call.get::<PathBuf>("path")?;
    let engine = call.engine();
    let only = name_list(call, "only")?;
    let extension = formats::extension(&path);
    let wanted: Option<BTreeSet<&str>> = only
        .as_ref()
        .map(|only| only.iter().map(String::as_str).collect());
    let is_wanted = |name: &str| wanted.as_ref().is_none_or(|wanted| wanted.contains(name));
    let check_names = |known: Vec<String>| {
        let present = BTreeSet::from_iter(&known);
        match only.iter().flatten().find(|name| !present.contains(name)) {
            Some(absent) => Err(unreadable(&path, format!("it has no tensor {absent:?}"))
                .with_help(names::suggest(absent, known.iter().map(String::as_str)))),
            None => Ok(()),
        }
    };
    let tensors = match extension.as_str() {
        "npz" => {
            let arrays = npy::Arrays::open(&path)?;
            check_names(arrays.names())?;
            arrays.tensors_where(engine, is_wanted)?
        }
        "safetensors" => {
            let file = safetensors::Reader::open(&path)?;
            check_names(file.names())?;
            file.tensors_where(engine, is_wanted)?
        }
        "parquet" | "pq" => {
            let table = watching(call, |watch| parquet::read(&path, only.as_deref(), watch))?;
            return Ok(Dynamic::from(table));
        }
        _ if only.is_some() => {
            return Err(
                call.misuse("only is for .npz, .safetensors and .parquet files, which have names")
            );
        }
        "npy" => return Ok(npy::read(&path, engine).map(tensor_value)?),
        "json" => return Ok(json::read(&path, room(engine)).map(classes::plain)?),
        other => {
            let help = match reader_of(other) {
                Some(reader) => format!("use {reader}"),
                None if idx::is_named_so(&path) => {
                    return Ok(idx::read(&path, engine).map(Dynamic::from)?);
                }
                None => {
                    "load reads .npy, .npz, .safetensors, .parquet, .json and IDX files such as \
                     x.idx or x-idx3-ubyte"
                        .to_owned()
                }
            };
            return Err(
                unreadable(&path, "its name does not say which of load's formats it is")
                    .with_help(help)
                    .into(),
            );
        }
    };
    Ok(map(tensors
        .into_iter()
        .map(|(name, tensor)| (name, tensor_value(tensor))))
    .into())
}

/// The function for files that `load` does not read.
fn reader_of(extension: &str) -> Option<&'static str> {
    match extension {
        "csv" | "tsv" | "txt" => Some("read_csv"),
        "png" | "jpg" | "jpeg" | "bmp" | "gif" | "webp" => Some("load_img"),
        "keras" | "h5" => Some("load_model"),
        _ => None,
    }
}

fn save(call: &Call) -> Result<()> {
    // A map at the end of a call is taken for its options.
    let (path, value) = match &call.positional[..] {
        [] if call.named.keys().eq(["path", "value"]) => {
            (&call.named["path"], call.named["value"].clone())
        }
        [path] => (path, Dynamic::from_map(call.named.clone())),
        [path, value] if call.named.is_empty() => (path, value.clone()),
        _ => return Err(call.misuse("save takes a path and a value")),
    };
    let path: PathBuf = call.site.convert(path, "the path")?;
    if call.positional.len() == 1 && call.named.is_empty() {
        return Err(call.misuse("save was given nothing to write"));
    }
    let is_packed = formats::is_named_gz(&path);
    match formats::extension(&path).as_str() {
        "npy" => Ok(npy::write(&path, &call.site.convert::<Samples>(&value, "the value for a .npy file")?.0)?),
        "json" => Ok(json::write(&path, &classes::setting::<Value>(call, "value", &value)?)?),
        "npz" if !is_packed => Ok(npy::write_archive(&path, &named_tensors(call, &path, &value)?)?),
        "safetensors" if !is_packed => {
            Ok(safetensors::write(&path, [], &named_tensors(call, &path, &value)?)?)
        }
        _ => Err(unwritable(&path, "its name does not say which of save's formats it is")
            .with_help(
                "end it with .npy, .npz, .safetensors or .json; write_csv, save_img and model.save \
                 write the rest").into()),
    }
}

fn named_tensors(call: &Call, path: &Path, value: &Dynamic) -> Result<Vec<(String, Tensor)>> {
    let Ok(entries) = value.as_map_ref() else {
        return Err(Fault::argument(format!(
            "{} holds a map of tensors, not {}",
            path.display(),
            describe(value)
        ))
        .help("name them, as in #{ x: x, y: y }; a model is saved with model.save(path)"));
    };
    entries
        .iter()
        .map(|(name, value)| {
            Ok((
                name.to_string(),
                call.site.convert::<Samples>(value, names::quoted(name))?.0,
            ))
        })
        .collect()
}

fn data_set(Split { train, test }: Split) -> Map {
    let parts = [
        ("x_train", train.images),
        ("y_train", train.labels),
        ("x_test", test.images),
        ("y_test", test.labels),
    ];
    map(parts.map(|(name, tensor)| (name, Dynamic::from(tensor))))
}
