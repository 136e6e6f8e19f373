//! A model as plain bytes, which can cross to another thread or another device.

use alloc::{string::String, vec::Vec};
use core::fmt;

use super::Model;
use crate::{
    Engine, Result, Spec,
    collect::TryVec,
    config::Value,
    ext::Bytes,
    nn::{Loader, Saved, Saver},
};

/// A copy of a model's architecture, weights and metadata that belongs to no engine, and is `Send`
/// and `Sync`.
///
/// It leaves out what [`compile`](Model::compile) added, so it is no larger than the weights.
///
/// ```
/// # use nnscript_nn::prelude::*;
/// let model = Model::sequential(&Engine::cpu(), [4]).add(Dense::new(2)).build()?;
/// let snapshot = model.snapshot()?;
///
/// let worker = std::thread::spawn(move || {
///     snapshot
///         .restore(&Engine::cpu())
///         .map(|copy| copy.count_params())
/// });
/// assert_eq!(worker.join().unwrap()?, 10);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Snapshot {
    config: Plain,
    tensors: Vec<(String, Spec, Vec<u8>)>,
}

impl Model {
    /// A copy of the model as it is now. Later training does not change it.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let (config, saver) = Saver::of(self, &|_| Ok(Value::None))?;
        let config = Value::map(config);
        let tensors = saver.into_tensors()?;
        let tensors = tensors
            .into_iter()
            .map(|(name, tensor)| Ok((name, tensor.spec(), tensor.to_bytes()?)));
        Ok(Snapshot {
            config: Plain::of(config)?,
            tensors: tensors.try_vec()?,
        })
    }
}

impl Snapshot {
    /// A model on `engine` with weights of its own. It needs compiling before it can be fitted.
    pub fn restore(&self, engine: &Engine) -> Result<Model> {
        let tensors = self
            .tensors
            .iter()
            .map(|(name, Spec { shape, dtype }, bytes)| {
                Ok((
                    name.clone(),
                    engine.tensor_from_bytes(shape, *dtype, bytes)?,
                ))
            });
        let saved = Saved {
            config: self.config.value(),
            tensors: tensors.try_vec()?,
        };
        Loader::load(engine, saved, &|_, _, _| Ok(()))
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = Bytes(self.tensors.iter().map(|(.., bytes)| bytes.len()).sum());
        write!(f, "Snapshot({} tensors, {bytes})", self.tensors.len())
    }
}

/// A [`Value`] that cannot hold an object, which is what ties one to its thread.
#[derive(Clone)]
enum Plain {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    List(Vec<Plain>),
    Map(Vec<(String, Plain)>),
}

impl Plain {
    fn of(value: Value) -> Result<Self> {
        let entry = |(key, value)| Ok((key, Self::of(value)?));
        Ok(match value {
            Value::None => Self::None,
            Value::Bool(flag) => Self::Bool(flag),
            Value::Int(number) => Self::Int(number),
            Value::Float(number) => Self::Float(number),
            Value::Text(text) => Self::Text(text),
            Value::List(items) => Self::List(items.into_iter().map(Self::of).try_vec()?),
            Value::Map(entries) => Self::Map(entries.into_iter().map(entry).try_vec()?),
            Value::Object(..) => return Err(value.unexpected("plain data")),
        })
    }

    fn value(&self) -> Value {
        match self {
            Self::None => Value::None,
            Self::Bool(flag) => Value::Bool(*flag),
            Self::Int(number) => Value::Int(*number),
            Self::Float(number) => Value::Float(*number),
            Self::Text(text) => Value::Text(text.clone()),
            Self::List(items) => Value::List(items.iter().map(Self::value).collect()),
            Self::Map(entries) => Value::Map(
                entries
                    .iter()
                    .map(|(key, item)| (key.clone(), item.value()))
                    .collect(),
            ),
        }
    }
}
