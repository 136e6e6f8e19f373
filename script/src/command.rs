//! What the `nnscript` command needs from this library.
//!
//! This module is outside the compatibility promise, and may change in any release.

use std::path::Path;

use nnscript_io::formats::model;

pub use crate::cluster::Mailbox;
#[cfg(feature = "cli")]
pub use crate::profile::Profile;
use crate::{Cause, Error, Runner};

/// The help text for everything that a script can call.
pub mod manual {
    pub use crate::bindings::manual::{contents, definitions, look_up, names, reference};
}

/// Prints what is in a saved model's file, through the runner's host.
pub fn inspect(runner: &Runner, path: &Path) -> Result<(), Error> {
    let description = model::load(path, &runner.engine)
        .and_then(|loaded| loaded.describe())
        .map_err(|error| Error {
            cause: Cause::Script,
            message: error.to_string(),
            places: Vec::new(),
        })?;
    runner.host.print(&description);
    Ok(())
}
