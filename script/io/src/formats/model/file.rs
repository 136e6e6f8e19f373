//! The container of models and backups: safetensors, with a version, JSON and a checksum in its
//! header.

use std::path::Path;

use flate2::Crc;
use nnscript_core::config::Value;
use nnscript_core::nn::Saved;
use nnscript_core::{Engine, Result, Tensor};

use super::limits;
use crate::formats::input::MEMORY_NAME;
use crate::formats::safetensors::{self, Reader};
use crate::formats::{Location, json, unreadable, unwritable};
use crate::names;

const VERSION_KEY: &str = "nnscript.format_version";
const MODEL_KEY: &str = "nnscript.model";
const CHECKSUM_KEY: &str = "nnscript.crc32";
/// The version that is written, and the newest that is read.
pub(super) const VERSION: u32 = 1;
/// The same for what a backup has beyond its model. It is counted apart, so that any backup still
/// opens as a model.
pub const BACKUP_VERSION: i64 = 2;

/// Writes a saved model or a backup, whole or not at all.
pub fn write(path: &Path, saved: &Saved) -> Result<()> {
    safetensors::write(path, header_notes(path, saved)?, &saved.tensors)
}

/// Returns the bytes that [`write()`] would write.
pub(crate) fn to_bytes(saved: &Saved) -> Result<Vec<u8>> {
    safetensors::to_bytes(header_notes(Path::new(MEMORY_NAME), saved)?, &saved.tensors)
}

/// The version, the model's JSON and the checksum. `path` is only for errors.
fn header_notes(path: &Path, saved: &Saved) -> Result<[(&'static str, String); 3]> {
    let config = json::from_value(&saved.config)
        .map_err(|what| unwritable(path, format!("{what} cannot be stored")))?;
    let config = config.to_string();
    // A file that could not be opened again is worse than none.
    limits::parse(config.as_bytes())
        .and_then(|json| limits::check_stored(&json))
        .map_err(|why| unwritable(path, why))?;
    let checksum = checksum(&config, &saved.tensors)?;
    Ok([
        (VERSION_KEY, VERSION.to_string()),
        (MODEL_KEY, config),
        (CHECKSUM_KEY, checksum),
    ])
}

/// Reads what [`write()`] wrote, with its tensors on `engine`.
pub fn read(path: &Path, engine: &Engine) -> Result<Saved> {
    read_from(Location::Disk(path), engine)
}

pub(super) fn read_from(location: Location, engine: &Engine) -> Result<Saved> {
    let path = location.name();
    let file = Reader::new(location)?;
    let damaged = |why: &str| {
        unreadable(path, format!("it is damaged: {why}")).with_help("restore it from a copy")
    };
    let notes = [VERSION_KEY, MODEL_KEY, CHECKSUM_KEY].map(|key| file.note(key).map(str::to_owned));
    if notes.iter().all(Option::is_none) {
        return Err(
            unreadable(path, "it holds tensors, but no nnscript model").with_help(
                "load(path) gives its tensors, and model.load_torch_weights(path) takes PyTorch's",
            ),
        );
    }
    if let Some(version) = notes[0]
        .as_ref()
        .filter(|version| !matches!(version.parse(), Ok(1..=VERSION)))
    {
        let why = format!(
            "its format version is {}, and this nnscript reads up to {VERSION}",
            names::quoted(version)
        );
        return Err(unreadable(path, why).with_help("use a newer nnscript"));
    }
    let [Some(_), Some(config), Some(expected)] = notes else {
        return Err(damaged(
            "its header lacks the version, the model or the checksum",
        ));
    };
    let json = limits::parse(config.as_bytes())
        .and_then(|json| limits::check_stored(&json).map(|()| json));
    let json = json.map_err(|why| unreadable(path, why))?;
    let tensors = file.tensors(engine)?;
    if checksum(&config, &tensors)? != expected {
        return Err(damaged("its contents do not match their checksum"));
    }
    Ok(Saved {
        config: json::to_value(json),
        tensors,
    })
}

/// The version of a backup, or none for a plain model.
pub fn backup_version(saved: &Saved) -> Option<i64> {
    match saved.config.get("fit")?.get("version") {
        Some(&Value::Int(version)) => Some(version),
        _ => Some(1),
    }
}

/// The checksum in a file's header, which tells two models apart without reading their tensors.
pub fn stored_checksum(path: &Path) -> Option<String> {
    Reader::open(path)
        .ok()?
        .note(CHECKSUM_KEY)
        .map(str::to_owned)
}

/// Of the JSON, and then of each tensor's name, type, shape and bytes, in the order of the names.
fn checksum(config: &str, tensors: &[(String, Tensor)]) -> Result<String> {
    let mut crc = Crc::new();
    let mut tensors = Vec::from_iter(tensors);
    tensors.sort_by_key(|(name, _)| name);
    crc.update(config.as_bytes());
    for (name, tensor) in tensors {
        crc.update(name.as_bytes());
        crc.update(tensor.dtype().name().as_bytes());
        for &size in tensor.shape().iter() {
            crc.update(&(size as u64).to_le_bytes());
        }
        tensor.for_each_chunk(|chunk| {
            crc.update(chunk);
            Ok(())
        })?;
    }
    Ok(format!("{:08x}", crc.sum()))
}
