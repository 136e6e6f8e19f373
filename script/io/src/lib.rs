//! Model files, data formats and tables for [`nnscript_core`], with no scripting language.
//!
//! The four functions on this page read and write models. Loading a model runs no code from the
//! file.
//!
//! The modules are what the `nnscript` crate builds its script functions on. They are outside the
//! compatibility promise, and may change in any release.

#![deny(missing_docs, clippy::exit, clippy::print_stderr, clippy::print_stdout)]

mod errors;
pub mod formats;
pub mod names;
pub mod pretrained;
pub mod table;

use std::path::Path;

use nnscript_core::nn::Model;
use nnscript_core::{Engine, Result};

use crate::formats::Location;
use crate::formats::model::{self, SaveOptions};

/// Reads the model in a file, as a script's `load_model` does.
///
/// The file may be in nnscript's own format or a `.keras` archive. Its contents decide which, not
/// its name.
///
/// ```
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/keras_3_16.keras");
/// let engine = nnscript_core::Engine::cpu();
/// let model = nnscript_io::load_model(&engine, path)?;
/// println!("{}", model.summary()?);
/// # Ok::<(), nnscript_core::Error>(())
/// ```
pub fn load_model(engine: &Engine, path: impl AsRef<Path>) -> Result<Model> {
    Ok(model::load(path.as_ref(), engine)?.model)
}

/// Writes a model with its optimizer's state, as a script's `model.save` does.
///
/// The file is written whole or not at all: a failure leaves any previous file as it was.
///
/// ```
/// # let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/keras_3_16.keras");
/// # let model = nnscript_io::load_model(&nnscript_core::Engine::cpu(), source)?;
/// # let folder = tempfile::tempdir().unwrap();
/// nnscript_io::save_model(&model, folder.path().join("model.safetensors"))?;
/// # Ok::<(), nnscript_core::Error>(())
/// ```
pub fn save_model(model: &Model, path: impl AsRef<Path>) -> Result<()> {
    model::save(path.as_ref(), model, SaveOptions::default())
}

/// Reads a model from the contents of any file that [`load_model`] reads.
///
/// ```
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/keras_3_16.keras");
/// let engine = nnscript_core::Engine::cpu();
/// let bytes = std::fs::read(path)?;
/// let model = nnscript_io::load_model_from_bytes(&engine, &bytes)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn load_model_from_bytes(engine: &Engine, bytes: &[u8]) -> Result<Model> {
    Ok(model::load_from(Location::Memory(bytes), engine, true)?.model)
}

/// Returns the bytes that [`save_model`] would write.
///
/// ```
/// # let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/keras_3_16.keras");
/// # let engine = nnscript_core::Engine::cpu();
/// # let model = nnscript_io::load_model(&engine, source)?;
/// let bytes = nnscript_io::save_model_to_bytes(&model)?;
/// let copy = nnscript_io::load_model_from_bytes(&engine, &bytes)?;
/// assert_eq!(copy.inputs().len(), model.inputs().len());
/// # Ok::<(), nnscript_core::Error>(())
/// ```
pub fn save_model_to_bytes(model: &Model) -> Result<Vec<u8>> {
    model::file::to_bytes(&model.to_saved()?)
}
