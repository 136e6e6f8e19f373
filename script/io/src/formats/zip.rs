//! Zip archives, as `.npz` and `.keras` files are. A bomb is refused before anything is unpacked.

use std::io::Read;
use std::path::Path;

use nnscript_core::{Error, Result};
use zip::ZipArchive;

use super::input::{
    BEST_PACKING_RATIO, BufReadSeek, MAX_PACKING_RATIO, bomb, cut_short, read_up_to, wrong_format,
};
use super::{Location, in_file, malformed, unreadable};
use crate::names;

/// What an archive may unpack to beyond the usual ratio. Masks and fresh weights are mostly zeros.
const ALLOWANCE: u64 = 256_000_000;

pub(super) struct Archive<'a> {
    path: &'a Path,
    zip: ZipArchive<Box<dyn BufReadSeek + 'a>>,
}

impl<'a> Archive<'a> {
    pub fn open(location: Location<'a>) -> Result<Self> {
        let path = location.name();
        let (file, length) = location.open()?;
        let zip = open_checked(file, length).map_err(in_file(path))?;
        Ok(Self { path, zip })
    }

    /// The entries, in their order.
    pub fn names(&self) -> Vec<String> {
        self.zip.file_names().map(str::to_owned).collect()
    }

    /// An entry of at most `limit` bytes, checked against its CRC.
    pub fn read(&mut self, name: &str, limit: u64) -> Result<Vec<u8>> {
        let path = self.path;
        let (entry, length) = self.entry(name).map_err(in_file(path))?;
        if length > limit {
            return Err(unreadable(
                path,
                format!(
                    "{} has {length} bytes, and the limit is {limit}",
                    names::quoted(name)
                ),
            ));
        }
        read_up_to(entry, length, &path.join(name))
    }

    /// An entry's contents and its length. The CRC is compared when they are read past their end.
    pub(super) fn entry(&mut self, name: &str) -> Result<(impl Read, u64)> {
        let within = |error: Error| error.within(names::quoted(name));
        let entry = self.zip.by_name(name).map_err(malformed).map_err(within)?;
        let length = entry.size();
        let packed = entry.compressed_size();
        if length > packed.saturating_mul(BEST_PACKING_RATIO) {
            return Err(within(cut_short(format!(
                "it claims that {packed} bytes unpack to {length}"
            ))));
        }
        Ok((entry, length))
    }
}

fn open_checked<R: BufReadSeek>(mut file: R, length: u64) -> Result<ZipArchive<R>> {
    let head = file.fill_buf().map_err(malformed)?;
    if !head.starts_with(b"PK") {
        return Err(wrong_format(head, "a zip archive")
            .unwrap_or_else(|| malformed("it is not a zip archive")));
    }
    let broken = |error| cut_short(format!("it is not a whole zip archive: {error}"));
    let mut zip = ZipArchive::new(file).map_err(broken)?;
    // Summing the entries also catches those that share their packed bytes.
    let mut unpacked = 0u64;
    for index in 0..zip.len() {
        unpacked = unpacked.saturating_add(zip.by_index_raw(index).map_err(broken)?.size());
    }
    if unpacked > ALLOWANCE + length * MAX_PACKING_RATIO {
        return Err(malformed(bomb(length, unpacked)));
    }
    Ok(zip)
}
