//! Writing a file whole or not at all.
//!
//! `tempfile` and `atomic-write-file` give the temporary file a random name, so each kill leaves
//! one behind for good, as large as a checkpoint. Here the names are known, and the next write
//! clears them away.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use flate2::Crc;
use flate2::write::GzEncoder;
use nnscript_core::Result;

use super::unwritable;

/// More processes than this do not write one file at one time.
const MOST_WRITERS: usize = 1000;
/// A temporary file for a longer name than this has only the start of it, and is no longer in all
/// than this. File systems allow from 143 to 255 bytes.
const LONGEST_WHOLE_NAME: usize = 128;
const SHORTENED_NAME: usize = 100;

/// Writes a temporary file beside `path`, syncs it and renames it, so that a failure or a kill
/// leaves the previous file as it was.
pub fn write_whole(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    write_seeking(path, |file| write(file))
}

/// [`write_whole`], through gzip if the name ends in `.gz`.
pub(super) fn write_packed(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    if !super::is_named_gz(path) {
        return write_whole(path, write);
    }
    write_whole(path, |file| {
        let mut packer = GzEncoder::new(file, flate2::Compression::fast());
        write(&mut packer)?;
        packer.try_finish()
    })
}

/// [`write_whole`] for a format that goes back to fill in sizes.
pub(super) fn write_seeking(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> Result<()> {
    let target = target_of(path)?;
    let (temporary, file) = claim_temporary(&target).map_err(|error| unwritable(path, error))?;
    // The file stays open, and so locked, until it has been renamed or removed.
    let mut writer = BufWriter::new(file);
    let written = write(&mut writer).and_then(|()| {
        writer.flush()?;
        if let Ok(previous) = target.metadata() {
            // Some file systems have no permissions.
            let _ = writer.get_ref().set_permissions(previous.permissions());
        }
        writer.get_ref().sync_all()?;
        fs::rename(&temporary, &target)
    });
    if let Err(error) = written {
        let _ = fs::remove_file(&temporary);
        return Err(unwritable(path, error));
    }
    sync_parent(&target);
    Ok(())
}

/// Fails now if [`write_whole`] could not begin later. It leaves no file.
pub fn check_writable(path: &Path) -> Result<()> {
    let (temporary, _lock) =
        claim_temporary(&target_of(path)?).map_err(|error| unwritable(path, error))?;
    fs::remove_file(temporary).map_err(|error| unwritable(path, error))
}

/// Makes the folder that `path` is to be in.
pub fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// A new name outlasts a power cut only once its folder is synced, which not every system can do.
pub fn sync_parent(path: &Path) {
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

/// A link is written through, not replaced.
fn target_of(path: &Path) -> Result<PathBuf> {
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    match target.metadata() {
        Ok(about) if !about.is_file() => Err(unwritable(path, "it is not a regular file")),
        // The temporary file's name is shorter, so this would otherwise show only once all is
        // written.
        Err(error) if error.kind() == io::ErrorKind::InvalidFilename => {
            Err(unwritable(path, error))
        }
        _ => Ok(target),
    }
}

/// What the names of the temporary files for `target` start with.
fn temporary_stem(target: &Path) -> PathBuf {
    let name = target.file_name().unwrap_or_default();
    if name.len() <= LONGEST_WHOLE_NAME {
        return target.to_owned();
    }
    let mut digest = Crc::new();
    digest.update(name.as_encoded_bytes());
    let name = name.to_string_lossy();
    let start: String = name
        .char_indices()
        .take_while(|&(at, _)| at < SHORTENED_NAME)
        .map(|(_, c)| c)
        .collect();
    target.with_file_name(format!("{start}.{:08x}", digest.sum()))
}

/// A new, locked file beside `target`. It takes the place of one that a killed process left.
fn claim_temporary(target: &Path) -> io::Result<(PathBuf, File)> {
    let stem = temporary_stem(target);
    for number in 0..MOST_WRITERS {
        let mut name = stem.as_os_str().to_owned();
        name.push(format!(".{number}.partial"));
        let path = PathBuf::from(name);
        if is_abandoned(&path) {
            let _ = fs::remove_file(&path);
        }
        match File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            file => {
                let file = file?;
                // Where there are no locks, no file is ever taken for abandoned.
                let _ = file.lock();
                return Ok((path, file));
            }
        }
    }
    Err(io::Error::other(format!(
        "there are {MOST_WRITERS} .partial files beside it"
    )))
}

fn is_abandoned(path: &Path) -> bool {
    let Ok(about) = path.symlink_metadata() else {
        return false;
    };
    // A file that was made a moment ago may be about to be locked.
    let age = about.modified().ok().and_then(|time| time.elapsed().ok());
    let is_settled = about.len() > 0 || age > Some(Duration::from_secs(1));
    about.is_file() && is_settled && File::open(path).is_ok_and(|file| file.try_lock().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_killed_writers_file_is_cleared_away_and_a_live_ones_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a");
        let left = folder.path().join("a.0.partial");
        fs::write(&left, "half").unwrap();
        write_whole(&path, |outer| {
            outer.write_all(b"outer")?;
            outer.flush()?;
            write_whole(&path, |inner| inner.write_all(b"inner")).unwrap();
            assert_eq!(fs::read(&path)?, b"inner");
            Ok(())
        })
        .unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"outer");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn what_a_killed_writer_of_a_long_name_left_is_cleared_away() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("é".repeat(127));
        fs::write(
            format!("{}.0.partial", temporary_stem(&path).display()),
            "half",
        )
        .unwrap();
        write_whole(&path, |file| file.write_all(b"whole")).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"whole");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
