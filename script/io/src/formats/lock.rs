//! Keeping other processes from writing a file. The system lets go of the lock when its process
//! dies.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::make_parent;

const WINDOWS_SHARING_VIOLATION: i32 = 32;
/// How often to try again for a lock file that its holder deleted at that very moment.
const ATTEMPTS: usize = 5;

/// Opens or makes a file that others may read but not lock. Gives none if another has it locked.
pub fn open_locked(path: &Path) -> io::Result<Option<File>> {
    if path.exists() && !path.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    make_parent(path)?;
    let mut options = File::options();
    // A lock on Windows would keep readers out too.
    #[cfg(windows)]
    std::os::windows::fs::OpenOptionsExt::share_mode(&mut options, 1);
    let file = match options
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
    {
        Err(error) if cfg!(windows) && error.raw_os_error() == Some(WINDOWS_SHARING_VIOLATION) => {
            return Ok(None);
        }
        file => file?,
    };
    // Some network file systems have no locks, and the work goes on without.
    match (!cfg!(windows)).then(|| file.try_lock()) {
        Some(Err(TryLockError::WouldBlock)) => Ok(None),
        _ => Ok(Some(file)),
    }
}

/// An empty file that exists only to be locked, and is deleted when this is dropped.
pub struct LockFile {
    path: PathBuf,
    file: Option<File>,
}

impl LockFile {
    /// Gives none if another has the lock.
    pub fn acquire(path: &Path) -> io::Result<Option<Self>> {
        for _ in 0..ATTEMPTS {
            let Some(file) = open_locked(path)? else {
                break;
            };
            if is_at(&file, path) {
                return Ok(Some(Self {
                    path: path.to_owned(),
                    file: Some(file),
                }));
            }
        }
        Ok(None)
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        // Windows deletes no file that is open. Elsewhere it goes while still locked, so that it is
        // nobody else's.
        if cfg!(windows) {
            self.file.take();
        }
        let _ = fs::remove_file(&self.path);
    }
}

/// Whether `path` still names the open file.
#[cfg(unix)]
fn is_at(file: &File, path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    match (file.metadata(), path.metadata()) {
        (Ok(open), Ok(named)) => open.ino() == named.ino(),
        _ => false,
    }
}

#[cfg(not(unix))]
fn is_at(_file: &File, _path: &Path) -> bool {
    true
}
