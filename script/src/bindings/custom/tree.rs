//! Arrays and maps of tensors as a flat list, which is what the engine takes, and back.

use std::hash::{Hash, Hasher};

use nnscript_core::{Tensor, Variable};
use rhai::{Dynamic, Identifier};

use crate::bindings::calls::call::Site;
use crate::bindings::models::metrics::PendingResult;
use crate::fault::{Fault, Result};
use crate::rhai_workarounds::captured_values::fingerprint;

const MAX_DEPTH: usize = 32;

/// A value with its tensors taken out.
#[derive(Clone)]
pub(super) enum Tree {
    Tensor,
    Array(Vec<Tree>),
    Map(Vec<(Identifier, Tree)>),
    Other(Dynamic),
}

/// What counts as a tensor beside a tensor itself.
#[derive(Clone, Copy)]
pub(super) enum Leaves {
    /// A float, and an array of numbers that has one. A `Variable` stays a handle.
    Floats,
    /// A `Variable`'s value.
    Variables,
    /// That, any number, and any array of numbers.
    Numbers,
}

/// Whether `value` is a number or nested arrays of numbers, and if so whether one is a float.
fn has_float(value: &Dynamic, depth: usize) -> Option<bool> {
    match value.as_array_ref() {
        Ok(items) if depth < MAX_DEPTH && !items.is_empty() => items
            .iter()
            .try_fold(false, |any, item| Some(has_float(item, depth + 1)? || any)),
        _ => (value.is_float() || value.is_int()).then(|| value.is_float()),
    }
}

impl Tree {
    /// Adds the tensors in `value` to `tensors`.
    pub fn of(
        site: Site,
        value: &Dynamic,
        leaves: Leaves,
        tensors: &mut Vec<Tensor>,
    ) -> Result<Self> {
        Self::at_depth(site, value, leaves, tensors, 0)
    }

    fn at_depth(
        site: Site,
        value: &Dynamic,
        leaves: Leaves,
        tensors: &mut Vec<Tensor>,
        depth: usize,
    ) -> Result<Self> {
        if depth > MAX_DEPTH {
            return Err(Fault::argument(format!(
                "arrays and maps may be nested at most {MAX_DEPTH} deep here"
            )));
        }
        let is_leaf = match leaves {
            Leaves::Floats => has_float(value, 0) == Some(true),
            Leaves::Variables => value.is::<Variable>(),
            Leaves::Numbers => {
                value.is::<Variable>() || value.is_bool() || has_float(value, 0).is_some()
            }
        };
        if is_leaf || value.is::<Tensor>() {
            tensors.push(site.convert(value, "it")?);
            return Ok(Self::Tensor);
        }
        if let Ok(items) = value.as_array_ref() {
            let items = items
                .iter()
                .map(|item| Self::at_depth(site, item, leaves, tensors, depth + 1));
            return items.collect::<Result<_>>().map(Self::Array);
        }
        if let Ok(map) = value.as_map_ref() {
            let entries = map.iter().map(|(key, item)| {
                Ok((
                    key.clone(),
                    Self::at_depth(site, item, leaves, tensors, depth + 1)?,
                ))
            });
            return entries.collect::<Result<_>>().map(Self::Map);
        }
        Ok(Self::Other(value.flatten_clone()))
    }

    /// The value with these tensors in it, which must be as many as were taken out.
    pub fn fill(&self, tensors: &[Tensor]) -> Result<Dynamic> {
        self.fill_from(&mut tensors.iter())
    }

    fn fill_from(&self, tensors: &mut std::slice::Iter<Tensor>) -> Result<Dynamic> {
        Ok(match self {
            Self::Tensor => {
                Dynamic::from(tensors.next().expect("there is one for each leaf").clone())
            }
            Self::Array(items) => Dynamic::from_array(
                items
                    .iter()
                    .map(|item| item.fill_from(tensors))
                    .collect::<Result<_>>()?,
            ),
            Self::Map(entries) => {
                let entries = entries
                    .iter()
                    .map(|(key, item)| Ok((key.clone(), item.fill_from(tensors)?)));
                Dynamic::from_map(entries.collect::<Result<_>>()?)
            }
            Self::Other(value) => match value.read_lock::<PendingResult>() {
                Some(pending) => pending.resolve()?,
                None => value.clone(),
            },
        })
    }

    /// Equal for two calls that differ only in their tensors.
    pub fn key(&self) -> u64 {
        let mut hasher = std::hash::DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }

    /// The values in it that are no tensors.
    pub fn others(&self) -> Vec<&Dynamic> {
        match self {
            Self::Tensor => Vec::new(),
            Self::Array(items) => items.iter().flat_map(Self::others).collect(),
            Self::Map(entries) => entries.iter().flat_map(|(_, item)| item.others()).collect(),
            Self::Other(value) => vec![value],
        }
    }
}

impl Hash for Tree {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        std::mem::discriminant(self).hash(hasher);
        match self {
            Self::Tensor => {}
            Self::Array(items) => items.hash(hasher),
            Self::Map(entries) => entries.hash(hasher),
            Self::Other(value) => fingerprint(value).hash(hasher),
        }
    }
}
