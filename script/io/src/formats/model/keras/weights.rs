//! Keras's HDF5 file of weights. A layer's are the datasets `vars/0`, `vars/1` and so on in its
//! group.

use hdf5_reader::{ByteOrder, Dataset, Datatype, Hdf5File, OpenOptions};
use nnscript_core::nn::Layer;
use nnscript_core::{DType, Error, Result, Variable};

use super::{WEIGHTS, invalid};
use crate::names;

pub(super) struct Weights {
    file: Hdf5File,
    /// Keras does not compress, so its datasets cannot hold more than the file does.
    bytes_left: usize,
}

fn broken(error: hdf5_reader::error::Error) -> Error {
    invalid(format!("{WEIGHTS}: {error}"))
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
            bytes_left: length,
        })
    }

    /// The paths of the variables in a group, in their order.
    pub fn list(&self, group: &str) -> Result<Vec<String>> {
        let (_, datasets) = self
            .file
            .group(&format!("{group}/vars"))
            .and_then(|vars| vars.member_names())
            .map_err(broken)?;
        Ok((0..datasets.len())
            .map(|index| format!("{group}/vars/{index}"))
            .collect())
    }

    /// Gives a layer the weights in `groups`.
    pub fn fill(&mut self, layer: &Layer, groups: &[String]) -> Result<()> {
        let weights = layer.weights();
        let mut fill = || {
            let paths = groups
                .iter()
                .map(|group| self.list(group))
                .collect::<Result<Vec<_>>>()?
                .concat();
            if paths.len() != weights.len() {
                return Err(invalid(format!(
                    "it has {} weights, but {} are stored",
                    weights.len(),
                    paths.len()
                )));
            }
            paths
                .iter()
                .zip(&weights)
                .try_for_each(|(path, weight)| self.read(path, weight))
        };
        if weights.is_empty() {
            Ok(())
        } else {
            fill().map_err(|error| {
                error.within(format_args!("layer {}", names::quoted(&layer.name())))
            })
        }
    }

    fn dataset(&self, path: &str) -> Result<Dataset> {
        self.file.dataset(path).map_err(broken)
    }

    pub fn fits(&self, path: &str, variable: &Variable) -> Result<bool> {
        Ok(self
            .dataset(path)?
            .shape()
            .iter()
            .copied()
            .eq(variable.shape().iter().map(|&size| size as u64)))
    }

    pub fn read(&mut self, path: &str, variable: &Variable) -> Result<()> {
        let dataset = self.dataset(path)?;
        let shape = variable.shape();
        let engine = variable.engine();
        if !self.fits(path, variable)? {
            return Err(invalid(format!(
                "{path} has the shape {:?}, where {shape} is needed",
                dataset.shape()
            )));
        }
        let length = dataset.raw_byte_len().map_err(broken)?;
        self.bytes_left = self.bytes_left.checked_sub(length).ok_or_else(|| {
            invalid(format!(
                "{path} claims {length} bytes, which is more than the rest of {WEIGHTS}"
            ))
        })?;
        let bytes = dataset.read_raw_bytes().map_err(broken)?;
        let wide = |read: fn([u8; 8]) -> f64| {
            let (elements, _) = bytes.as_chunks();
            engine.tensor_from_fn(shape, variable.spec().dtype, |at| {
                elements.get(at).map_or(f64::NAN, |&it| read(it))
            })
        };
        let same = |dtype| engine.tensor_from_bytes(shape, dtype, &bytes);
        let values = match *dataset.dtype() {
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
        };
        variable.assign(&values?)
    }
}
