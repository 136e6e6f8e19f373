//! One model's folder in the cache that all of Hugging Face's clients share.
//!
//! ```text
//! models--owner--name/refs/main                      the commit that the branch was last seen at
//!                     blobs/ETAG                     the contents of a file
//!                     snapshots/COMMIT/config.json   a link to its blob
//!                     .no_exist/COMMIT/vocab.txt     marks a file that the commit lacks
//! ```

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use nnscript_core::Result;
use nnscript_io::formats::{make_parent, unwritable, write_whole};

use super::is_plain;

pub(super) struct Cache(PathBuf);

impl Cache {
    pub fn of(root: &Path, model: &str) -> Self {
        Self(root.join(format!("models--{}", model.replace('/', "--"))))
    }

    /// The commit that `revision` is, or was last seen at.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let noted = fs::read_to_string(self.0.join("refs").join(revision));
        let commit = noted.as_deref().map_or(revision, str::trim);
        (is_plain(commit, 1) && self.0.join("snapshots").join(commit).is_dir())
            .then(|| commit.to_owned())
    }

    pub fn note_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit || self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        write(&self.0.join("refs").join(revision), |file| {
            file.write_all(commit.as_bytes())
        })
    }

    fn snapshot(&self, commit: &str, name: &str) -> PathBuf {
        self.0.join("snapshots").join(commit).join(name)
    }

    pub fn file(&self, commit: &str, name: &str) -> Option<PathBuf> {
        Some(self.snapshot(commit, name)).filter(|path| path.is_file())
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.0.join(".no_exist").join(commit).join(name)
    }

    pub fn lacks(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists()
    }

    pub fn note_absence(&self, commit: &str, name: &str) {
        // This only saves asking again, and a shared cache may be read-only.
        let _ = write(&self.absence(commit, name), |_| Ok(()));
    }

    /// Adds a file, which `download` writes unless another commit has the same one.
    #[cfg(unix)]
    pub fn add(
        &self,
        commit: &str,
        name: &str,
        etag: &str,
        download: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<PathBuf> {
        let blob = self.0.join("blobs").join(etag);
        if !blob.is_file() {
            write(&blob, download)?;
        }
        let path = self.snapshot(commit, name);
        let target = Path::new("../../blobs").join(etag);
        match make_parent(&path).and_then(|()| std::os::unix::fs::symlink(target, &path)) {
            // Another process may have made the link meanwhile.
            Err(error) if !path.is_file() => Err(unwritable(&path, error)),
            _ => Ok(path),
        }
    }

    /// Links take a privilege on Windows, so the file goes straight into the snapshot, as other clients' do.
    #[cfg(not(unix))]
    pub fn add(
        &self,
        commit: &str,
        name: &str,
        _etag: &str,
        download: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<PathBuf> {
        let path = self.snapshot(commit, name);
        write(&path, download).map(|()| path)
    }
}

fn write(path: &Path, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    make_parent(path).map_err(|error| unwritable(path, error))?;
    write_whole(path, contents)
}
