//! Model files, for a host that has no script to read or write them.

use std::path::Path;

use nnscript_core::nn::Model;
use nnscript_core::{DType, Engine, Error, ErrorKind, Result};

use crate::fault::Fault;
use crate::formats::model::{self, Options};

/// The model in a file, as a script's `load_model` gives it.
pub fn load_model(engine: &Engine, path: impl AsRef<Path>) -> Result<Model> {
    model::load(path.as_ref(), engine).map(|stored| stored.model).map_err(plain)
}

/// Writes a model with its optimizer's state, as a script's `model.save` does: whole, or not at all.
pub fn save_model(model: &Model, path: impl AsRef<Path>) -> Result<()> {
    model::save(path.as_ref(), model, Options { dtype: DType::F32, include_optimizer: true }).map_err(plain)
}

fn plain(fault: Fault) -> Error {
    match fault {
        Fault::Raised(error) => error,
        other => Error::new(ErrorKind::File, other.to_string()),
    }
}
