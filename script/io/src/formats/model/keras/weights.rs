//! An HDF5 file that Keras wrote: its arrays, and the text beside them.

use std::cell::Cell;

use hdf5_reader::error::Error as Hdf5Error;
use hdf5_reader::{ByteOrder, Dataset, Datatype, Hdf5File, OpenOptions};
use nnscript_core::{DType, Engine, Error, Result, Shape, Tensor, Variable};

use super::invalid;

pub(in crate::formats::model) struct Weights {
    file: Hdf5File,
    /// Keras does not compress, so its datasets cannot hold more than the file does.
    bytes_left: Cell<usize>,
}

/// A variable, and the dataset that has its value.
pub(super) struct Place {
    pub path: String,
    pub variable: Variable,
}

/// The names of what is in a group.
#[derive(Default)]
pub(super) struct Members {
    pub groups: Vec<String>,
    pub datasets: Vec<String>,
}

fn broken(error: Hdf5Error) -> Error {
    invalid(format!("its HDF5 data is damaged or cut short: {error}"))
}

impl Weights {
    pub fn open(bytes: Vec<u8>) -> Result<Self> {
        let length = bytes.len();
        // With no resolver for them, links to other files are never followed.
        let options = OpenOptions::default()
            .with_max_read_bytes(length)
            .with_max_chunk_bytes(length);
        Ok(Self {
            file: Hdf5File::from_vec_with_options(bytes, options).map_err(broken)?,
            bytes_left: Cell::new(length),
        })
    }

    /// A group that is not there has none.
    pub(super) fn members(&self, group: &str) -> Result<Members> {
        match self.file.group(group).and_then(|it| it.member_names()) {
            Ok((groups, datasets)) => Ok(Members { groups, datasets }),
            Err(Hdf5Error::GroupNotFound(_)) => Ok(Members::default()),
            Err(error) => Err(broken(error)),
        }
    }

    /// The strings in an attribute of a group, if both are there.
    pub(super) fn strings(&self, group: &str, name: &str) -> Result<Option<Vec<String>>> {
        match self.file.group(group).and_then(|it| it.attribute(name)) {
            // NumPy takes an empty list for one of numbers.
            Ok(attribute) if attribute.shape.contains(&0) => Ok(Some(Vec::new())),
            Ok(attribute) => attribute.read_strings().map(Some).map_err(broken),
            Err(Hdf5Error::GroupNotFound(_) | Hdf5Error::AttributeNotFound(_)) => Ok(None),
            Err(error) => Err(broken(error)),
        }
    }

    /// The same for an attribute that is one string.
    pub(super) fn string(&self, group: &str, name: &str) -> Result<Option<String>> {
        Ok(self.strings(group, name)?.map(|strings| strings.concat()))
    }

    /// The same for a list, which Keras cuts into numbered attributes if it is long.
    pub(super) fn names(&self, group: &str, name: &str) -> Result<Vec<String>> {
        let mut names = self.strings(group, name)?.unwrap_or_default();
        let mut part = 0;
        while let Some(more) = self.strings(group, &format!("{name}{part}"))? {
            names.extend(more);
            part += 1;
        }
        Ok(names)
    }

    fn dataset(&self, path: &str) -> Result<Dataset> {
        self.file.dataset(path).map_err(broken)
    }

    /// Fails unless the dataset has the variable's shape.
    pub(super) fn check(&self, Place { path, variable }: &Place) -> Result<()> {
        let dataset = self.dataset(path)?;
        let needed = variable.shape();
        let stored = dataset.shape();
        if stored
            .iter()
            .copied()
            .eq(needed.iter().map(|&it| it as u64))
        {
            return Ok(());
        }
        Err(invalid(format!(
            "{path} has the shape {stored:?}, where {needed} is needed"
        )))
    }

    /// Assigns to the variables. If a shape is wrong, none is changed.
    pub(super) fn fill(&self, places: &[Place]) -> Result<()> {
        places.iter().try_for_each(|place| self.check(place))?;
        for Place { path, variable } in places {
            variable.assign(&self.read(path, variable.engine(), variable.spec().dtype)?)?;
        }
        Ok(())
    }

    /// A dataset's values. Those of 64 bits become `narrowed`.
    pub(super) fn read(&self, path: &str, engine: &Engine, narrowed: DType) -> Result<Tensor> {
        let dataset = self.dataset(path)?;
        let length = dataset.raw_byte_len().map_err(broken)?;
        let bytes_left = self.bytes_left.get().checked_sub(length).ok_or_else(|| {
            invalid(format!(
                "{path} claims {length} bytes, which is more than the rest of the file"
            ))
        })?;
        self.bytes_left.set(bytes_left);
        let shape = Shape::new(Vec::from_iter(
            dataset.shape().iter().map(|&it| it as usize),
        ))?;
        let bytes = dataset.read_raw_bytes().map_err(broken)?;
        let wide = |read: fn([u8; 8]) -> f64| {
            let (elements, _) = bytes.as_chunks();
            engine.tensor_from_fn(shape, narrowed, |at| {
                elements.get(at).map_or(f64::NAN, |&it| read(it))
            })
        };
        let same = |dtype| engine.tensor_from_bytes(shape, dtype, &bytes);
        match *dataset.dtype() {
            Datatype::FloatingPoint {
                size: 4,
                byte_order: ByteOrder::LittleEndian,
            } => same(DType::F32),
            Datatype::FloatingPoint {
                size: 2,
                byte_order: ByteOrder::LittleEndian,
            } => same(DType::F16),
            Datatype::FloatingPoint {
                size: 8,
                byte_order: ByteOrder::LittleEndian,
            } => wide(f64::from_le_bytes),
            Datatype::FixedPoint {
                size: 4,
                byte_order: ByteOrder::LittleEndian,
                ..
            } => same(DType::I32),
            Datatype::FixedPoint {
                size: 8,
                byte_order: ByteOrder::LittleEndian,
                ..
            } => wide(|it| i64::from_le_bytes(it) as f64),
            // HDF5 has no bfloat16, so Keras stores its bare bytes.
            Datatype::Opaque { size: 2, .. } => same(DType::BF16),
            _ => Err(invalid(format!(
                "{path} has a type that Keras does not write"
            ))),
        }
    }
}
