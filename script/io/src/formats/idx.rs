//! IDX files, and the folder of four that MNIST and Fashion-MNIST are published as.

use std::io::Read;
use std::path::{Path, PathBuf};

use nnscript_core::{Engine, Result, Tensor};

use super::elements::{Kind, Stored};
use super::input::{Input, expect_end, wrong_format};
use super::{Labelled, Split, in_file, malformed, unreadable};
use crate::errors;

const KINDS: [(u8, Kind); 6] = [
    (0x08, Kind::U8),
    (0x09, Kind::I8),
    (0x0b, Kind::I16),
    (0x0c, Kind::I32),
    (0x0d, Kind::F32),
    (0x0e, Kind::F64),
];

/// IDX files have no one extension: `train-images-idx3-ubyte.gz`, `train-images.idx3-ubyte`,
/// `x.idx`.
pub fn is_named_so(path: &Path) -> bool {
    let name = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    name.split(['-', '.', '_'])
        .skip(1)
        .any(|part| part.trim_end_matches(|c: char| c.is_ascii_digit()) == "idx")
}

/// Reads an IDX file, which may be gzipped.
pub fn read(path: &Path, engine: &Engine) -> Result<Tensor> {
    array(engine, Input::open(path)?).map_err(in_file(path))
}

pub(super) fn array(engine: &Engine, mut input: Input) -> Result<Tensor> {
    if let Some(error) = wrong_format(input.head()?, "an IDX file") {
        return Err(error);
    }
    let mut word = || {
        let mut word = [0; 4];
        input
            .read_exact(&mut word)
            .map(|()| word)
            .map_err(|error| malformed(format!("no IDX header: {error}")))
    };
    let magic @ [.., code, rank] = word()?;
    let Some(&(_, kind)) = KINDS
        .iter()
        .find(|(known, _)| magic[..2] == [0, 0] && *known == code)
    else {
        return Err(malformed(format!(
            "it is not an IDX file: it starts with {magic:02x?}"
        )));
    };
    let shape = (0..rank)
        .map(|_| Ok(u32::from_be_bytes(word()?) as usize))
        .collect::<Result<Vec<_>>>()?;
    let claimed = kind.bytes(&shape).saturating_add(4 + 4 * u64::from(rank));
    input
        .length
        .check(claimed, format_args!("the shape {shape:?}"))?;
    let tensor = Stored {
        kind,
        is_big_endian: true,
    }
    .tensor(engine, &shape, &mut input)?;
    expect_end(&mut input).map(|()| tensor)
}

/// Reads the four IDX files of MNIST, or of a data set that is laid out like it.
pub fn mnist(folder: &Path, engine: &Engine) -> Result<Split> {
    Ok(Split {
        train: labelled(folder, "train", engine)?,
        test: labelled(folder, "t10k", engine)?,
    })
}

fn labelled(folder: &Path, part: &str, engine: &Engine) -> Result<Labelled> {
    let array = |what: &str, rank| {
        let path = find(folder, &format!("{part}-{what}"), rank)?;
        match read(&path, engine)? {
            tensor if tensor.rank() == rank => Ok((path, tensor)),
            other => Err(unreadable(
                &path,
                format!(
                    "{what} have {rank} axes, but its shape is {}",
                    other.shape()
                ),
            )),
        }
    };
    let (image_file, images) = array("images", 3)?;
    let (label_file, labels) = array("labels", 1)?;
    if images.shape()[0] != labels.shape()[0] {
        return Err(errors::file(format!(
            "{} has {} images, but {} has {} labels",
            image_file.display(),
            images.shape()[0],
            label_file.display(),
            labels.shape()[0]
        )));
    }
    Ok(Labelled { images, labels })
}

fn find(folder: &Path, stem: &str, rank: usize) -> Result<PathBuf> {
    // Some unpackers restore the names with a dot.
    let names =
        ["-", "."].map(|joint| ["", ".gz"].map(|zip| format!("{stem}{joint}idx{rank}-ubyte{zip}")));
    names
        .as_flattened()
        .iter()
        .map(|name| folder.join(name))
        .find(|path| path.is_file())
        .ok_or_else(|| {
            errors::file(format!(
                "{} has no {stem}-idx{rank}-ubyte, gzipped or not",
                folder.display()
            ))
            .with_help(
                "give the folder of the four IDX files. Fashion-MNIST's are at \
             https://github.com/zalandoresearch/fashion-mnist, and Debian's dataset-fashion-mnist \
             puts them in /usr/share/datasets/fashion-mnist",
            )
        })
}
