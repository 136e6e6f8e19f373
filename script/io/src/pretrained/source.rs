//! Where a checkpoint's files come from.

use std::path::{Path, PathBuf};

use nnscript_core::Result;

use crate::formats::unreadable;

type Find<'a> = dyn Fn(&str) -> Result<Option<PathBuf>> + 'a;

/// The files of one checkpoint. Each is asked for only once it is needed, since it may have to be downloaded.
pub struct Source<'a> {
    /// What errors call it.
    pub(super) name: &'a Path,
    find: Box<Find<'a>>,
}

impl<'a> Source<'a> {
    /// `find` gives the path of the file with a name, if the checkpoint has one.
    pub fn new(name: &'a Path, find: impl Fn(&str) -> Result<Option<PathBuf>> + 'a) -> Self {
        Self {
            name,
            find: Box::new(find),
        }
    }

    pub(super) fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        (self.find)(name)
    }

    pub(super) fn require(&self, name: &str) -> Result<PathBuf> {
        self.find(name)?
            .ok_or_else(|| unreadable(self.name, format!("it has no {name:?}")))
    }
}
