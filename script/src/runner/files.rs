//! Which files a script may touch. Every path that a script gives passes through here.

use std::path::{Component, Path, PathBuf};

use nnscript_core::{Error, ErrorKind, Result};

/// The files that scripts may read, write and import.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Files {
    /// None at all.
    #[default]
    Refused,
    /// Those in this folder and below it. A relative path starts there.
    Within(PathBuf),
    /// Any that the process may. A relative path starts at the working directory.
    Anywhere,
}

impl Files {
    /// The path to use for the one that a script gave, if it is granted.
    pub(super) fn admit(&self, path: &Path) -> Result<PathBuf> {
        let refusal = |why: &str| {
            Error::new(
                ErrorKind::File,
                format!("cannot use {}: {why}", path.display()),
            )
        };
        match self {
            Self::Refused => Err(refusal("this program does not let scripts use files")),
            Self::Anywhere => Ok(path.to_owned()),
            Self::Within(folder) => {
                let folder = folder.canonicalize().map_err(|error| {
                    refusal(&format!("the folder for scripts cannot be opened: {error}"))
                })?;
                // Joined piece by piece, since a canonical path on Windows takes `/` and `..`
                // literally.
                let mut wanted = folder.clone();
                wanted.extend(path.components());
                resolve(&wanted)
                    .filter(|resolved| resolved.starts_with(&folder))
                    .ok_or_else(|| {
                        refusal("it is outside the folder that this program lets scripts use")
                            .with_help("give a relative path that stays inside")
                    })
            }
        }
    }
}

/// Where `path` leads once links are followed, though its end need not exist yet.
fn resolve(path: &Path) -> Option<PathBuf> {
    let existing = path
        .ancestors()
        .find(|ancestor| ancestor.symlink_metadata().is_ok())?;
    let mut resolved = existing.canonicalize().ok()?;
    let rest = path.strip_prefix(existing).ok()?;
    for component in rest.components() {
        let Component::Normal(name) = component else {
            return None;
        };
        resolved.push(name);
    }
    Some(resolved)
}
