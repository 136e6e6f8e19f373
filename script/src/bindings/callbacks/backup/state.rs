//! The entries under `fit` in a backup's JSON that tie it to its record. The rest are the engine's.

use std::path::Path;

use nnscript_core::config::Value;
use nnscript_core::nn::Saved;
use nnscript_io::formats::model::file::{BACKUP_VERSION, backup_version};
use nnscript_io::formats::unreadable;

use super::record::Mark;
use crate::fault::Result;

/// How much of its record a backup counts on. One of version 1 has no record, and holds its history
/// itself.
pub(super) fn mark(saved: &Saved, path: &Path) -> Result<Option<Mark>> {
    match backup_version(saved) {
        None | Some(1) => Ok(None),
        Some(BACKUP_VERSION) => {
            let checksum =
                whole(saved, "record_crc32").and_then(|checksum| checksum.try_into().ok());
            match (whole(saved, "record_length"), checksum) {
                (Some(length), Some(checksum)) => Ok(Some(Mark { length, checksum })),
                _ => Err(unreadable(path, "it does not name its record")
                    .with_help("delete it to start afresh")
                    .into()),
            }
        }
        Some(version) => {
            let why = format!(
                "it is a backup of version {version}, and this nnscript reads up to \
                 {BACKUP_VERSION}"
            );
            Err(unreadable(path, why)
                .with_help("use a newer nnscript")
                .into())
        }
    }
}

pub(super) fn set_mark(saved: &mut Saved, mark: Mark) {
    set(saved, "version", Value::Int(BACKUP_VERSION));
    set(saved, "record_length", Value::Int(mark.length as i64));
    set(saved, "record_crc32", Value::Int(mark.checksum.into()));
    // With an empty history, a reader of version 1 would resume as if no epoch had been logged.
    set(
        saved,
        "history",
        Value::Text("in the record, which needs a newer nnscript".into()),
    );
}

pub(super) fn set_history(saved: &mut Saved, history: &[(String, Vec<f64>)]) {
    let series = |(name, values): &(String, Vec<f64>)| {
        let values = values.iter().copied().map(Value::Float).collect();
        Value::Map(vec![
            ("name".into(), Value::Text(name.clone())),
            ("values".into(), Value::List(values)),
        ])
    };
    set(
        saved,
        "history",
        Value::List(history.iter().map(series).collect()),
    );
}

/// The epochs that are done, and the steps of the next.
pub(super) fn place(saved: &Saved) -> (u64, u64) {
    (
        whole(saved, "epoch").unwrap_or(0),
        whole(saved, "step").unwrap_or(0),
    )
}

fn whole(saved: &Saved, key: &str) -> Option<u64> {
    match saved.config.get("fit")?.get(key)? {
        Value::Int(number) => u64::try_from(*number).ok(),
        _ => None,
    }
}

fn set(saved: &mut Saved, key: &str, value: Value) {
    if let Value::Map(config) = &mut saved.config
        && let Some((_, Value::Map(fit))) = config.iter_mut().find(|(name, _)| name == "fit")
    {
        fit.retain(|(name, _)| name != key);
        fit.push((key.to_owned(), value));
    }
}
