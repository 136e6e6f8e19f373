//! IDX files of bytes, and the folder of four that MNIST and Fashion-MNIST are published as.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::{ByteArray, Labelled, Split, open_unzipped, read_up_to, unreadable};
use crate::fault::{Fault, Result};

const MAX_BYTES: u64 = 4_000_000_000;
const UNSIGNED_BYTES: u8 = 0x08;

pub(crate) fn mnist(folder: &Path) -> Result<Split> {
    Ok(Split { train: labelled(folder, "train")?, test: labelled(folder, "t10k")? })
}

fn labelled(folder: &Path, part: &str) -> Result<Labelled> {
    let image_file = find(folder, &format!("{part}-images"), 3)?;
    let label_file = find(folder, &format!("{part}-labels"), 1)?;
    let (images, labels) = (read(&image_file, 3)?, read(&label_file, 1)?);
    if images.shape[0] != labels.shape[0] {
        return Err(Fault::file(format!(
            "{} has {} images, but {} has {} labels",
            image_file.display(),
            images.shape[0],
            label_file.display(),
            labels.shape[0]
        )));
    }
    Ok(Labelled { images, labels })
}

fn find(folder: &Path, stem: &str, rank: u8) -> Result<PathBuf> {
    // Some unpackers restore the names with a dot.
    let names = ["-", "."].map(|joint| ["", ".gz"].map(|zip| format!("{stem}{joint}idx{rank}-ubyte{zip}")));
    names.as_flattened().iter().map(|name| folder.join(name)).find(|path| path.is_file()).ok_or_else(|| {
        Fault::file(format!("{} has no {stem}-idx{rank}-ubyte, gzipped or not", folder.display())).help(
            "give the folder of the four IDX files. Fashion-MNIST's are at \
             https://github.com/zalandoresearch/fashion-mnist, and Debian's dataset-fashion-mnist puts them \
             in /usr/share/datasets/fashion-mnist",
        )
    })
}

fn read(path: &Path, rank: u8) -> Result<ByteArray> {
    let mut file = open_unzipped(path)?;
    let mut word = || {
        let mut word = [0; 4];
        file.read_exact(&mut word).map_err(|error| unreadable(path, format!("no IDX header: {error}")))?;
        Ok::<_, Fault>(word)
    };
    let (magic, expected) = (word()?, [0, 0, UNSIGNED_BYTES, rank]);
    if magic != expected {
        return Err(unreadable(
            path,
            format!(
                "it starts with {magic:02x?}, where an IDX file of bytes with {rank} axes has {expected:02x?}"
            ),
        ));
    }
    let shape = (0..rank).map(|_| Ok(u32::from_be_bytes(word()?) as usize)).collect::<Result<Vec<_>>>()?;
    let size = shape.iter().fold(1u64, |size, &axis| size.saturating_mul(axis as u64));
    if size > MAX_BYTES {
        return Err(unreadable(
            path,
            format!("its header claims {shape:?}, and the limit is {MAX_BYTES} bytes"),
        ));
    }
    let bytes = read_up_to(file, size, path)?;
    if (bytes.len() as u64) < size {
        return Err(unreadable(
            path,
            format!("shape {shape:?} needs {size} bytes, but it ends after {}", bytes.len()),
        )
        .help("the file is cut short: download it again"));
    }
    Ok(ByteArray { shape, bytes })
}
