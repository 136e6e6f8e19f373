//! Getting pretrained models by name.

#[cfg(feature = "download")]
mod cache;
#[cfg(feature = "download")]
mod hugging_face;

use std::path::PathBuf;

use nnscript_core::Result;

#[cfg(feature = "download")]
pub use self::hugging_face::HuggingFaceHub;
use crate::Host;

/// Finds the files of the models that scripts name, once a host has [granted](crate::Runner::hub) it.
///
/// With the feature `download`, `HuggingFaceHub` is one. A host's own may allow only some names, or serve them from
/// a store of its own.
pub trait Hub {
    /// Where `file` is on this machine, or `None` if the model has no such file. `host` is for progress and
    /// cancellation.
    fn fetch(&self, file: HubFile, host: &dyn Host) -> Result<Option<PathBuf>>;
}

/// A file of a model on a hub. Each part is made of plain names, so none leads out of a folder that it is joined to.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HubFile<'a> {
    /// Such as `distilbert/distilbert-base-uncased`.
    pub model: &'a str,
    /// A branch, a tag or a commit.
    pub revision: &'a str,
    /// Such as `config.json`.
    pub name: &'a str,
}

/// Whether `text` is up to `most` plain names with slashes between.
pub(crate) fn is_plain(text: &str, most: usize) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && name
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    text.split('/').count() <= most && text.split('/').all(is_name)
}
