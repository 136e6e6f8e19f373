//! CIFAR-10's binary version: the published archive, or the folder that it unpacks to.

use std::io::Read;
use std::path::Path;

use nnscript_core::{Engine, Result};

use super::input::{Input, read_up_to};
use super::{Labelled, Split, unreadable};
use crate::errors;

const ARCHIVE: &str = "cifar-10-binary.tar.gz";
const FOLDER: &str = "cifar-10-batches-bin";
/// The five training batches, then the test batch.
pub(super) const BATCHES: [&str; 6] = [
    "data_batch_1.bin",
    "data_batch_2.bin",
    "data_batch_3.bin",
    "data_batch_4.bin",
    "data_batch_5.bin",
    "test_batch.bin",
];
const WHERE_TO_GET: &str = "download https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz, and \
    give its path or its folder";

const SIDE: usize = 32;
const PIXELS: usize = SIDE * SIDE;
/// A label, then the red, green and blue planes.
const RECORD: usize = 1 + 3 * PIXELS;
const MAX_BATCH_BYTES: u64 = 10_000 * RECORD as u64;
/// Room for the six batches and the small files beside them.
const MAX_ARCHIVE_BYTES: u64 = 7 * MAX_BATCH_BYTES;

/// Reads CIFAR-10 in its binary version.
pub fn cifar10(path: &Path, engine: &Engine) -> Result<Split> {
    let unpacked = [path.to_owned(), path.join(FOLDER)]
        .into_iter()
        .find(|at| at.join(BATCHES[0]).is_file());
    let packed = [path.to_owned(), path.join(ARCHIVE)]
        .into_iter()
        .find(|at| at.is_file());
    let mut batches = match (unpacked, packed) {
        (Some(folder), _) => {
            let read = |file: &Path| batch(Input::open(file)?, file);
            BATCHES
                .iter()
                .map(|name| read(&folder.join(name)))
                .collect::<Result<_>>()?
        }
        (None, Some(archive)) => read_archive(&archive)?,
        (None, None) => {
            return Err(
                errors::file(format!("there is no CIFAR-10 at {}", path.display()))
                    .with_help(WHERE_TO_GET),
            );
        }
    };
    let test = batches.split_off(BATCHES.len() - 1);
    Ok(Split {
        train: channels_last(batches, engine)?,
        test: channels_last(test, engine)?,
    })
}

fn read_archive(path: &Path) -> Result<Vec<Vec<u8>>> {
    let broken = |error| {
        unreadable(path, format!("it is not a whole tar archive: {error}")).with_help(WHERE_TO_GET)
    };
    let mut batches = [const { None }; BATCHES.len()];
    let mut archive = tar::Archive::new(Input::open(path)?.take(MAX_ARCHIVE_BYTES));
    for entry in archive.entries().map_err(broken)? {
        let entry = entry.map_err(broken)?;
        let name = entry.path().map_err(broken)?.into_owned();
        if let Some(index) = BATCHES.iter().position(|batch| name.ends_with(batch)) {
            batches[index] = Some(batch(entry, &path.join(name))?);
        }
    }
    // gzip's checksum comes after the archive's last entry.
    std::io::copy(&mut archive.into_inner(), &mut std::io::sink()).map_err(broken)?;
    let missing = |name| {
        unreadable(
            path,
            format!("it has no {name}, so it is not the binary version"),
        )
    };
    let named = batches.into_iter().zip(BATCHES);
    named
        .map(|(batch, name)| batch.ok_or_else(|| missing(name).with_help(WHERE_TO_GET)))
        .collect()
}

fn batch(reader: impl Read, path: &Path) -> Result<Vec<u8>> {
    let bytes =
        read_up_to(reader, MAX_BATCH_BYTES, path).map_err(|error| error.with_help(WHERE_TO_GET))?;
    if bytes.is_empty() || !bytes.len().is_multiple_of(RECORD) {
        let why = format!(
            "its {} bytes are not a whole number of {RECORD}-byte images",
            bytes.len()
        );
        return Err(unreadable(path, why).with_help(WHERE_TO_GET));
    }
    if let Some((image, label)) = bytes
        .iter()
        .step_by(RECORD)
        .enumerate()
        .find(|&(_, &label)| label > 9)
    {
        return Err(unreadable(
            path,
            format!("image {image} has label {label}, and CIFAR-10's end at 9"),
        ));
    }
    Ok(bytes)
}

fn channels_last(batches: Vec<Vec<u8>>, engine: &Engine) -> Result<Labelled> {
    let count = batches.iter().map(|batch| batch.len() / RECORD).sum();
    let mut images = Vec::with_capacity(count * 3 * PIXELS);
    let mut labels = Vec::with_capacity(count);
    for batch in batches {
        for record in batch.chunks_exact(RECORD) {
            labels.push(record[0]);
            for pixel in 1..=PIXELS {
                images.extend([
                    record[pixel],
                    record[pixel + PIXELS],
                    record[pixel + 2 * PIXELS],
                ]);
            }
        }
    }
    Ok(Labelled {
        images: engine.tensor([count, SIDE, SIDE, 3], &images)?,
        labels: engine.tensor([count, 1], &labels)?,
    })
}
