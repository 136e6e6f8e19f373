//! A model's operations, recorded at several made-up sizes. A size that differs between the recordings is
//! open, and two that agree in all of them are the same.

use std::collections::{BTreeMap, BTreeSet};

use nnscript_core::nn::Model;
use nnscript_core::{DType, OPEN, Result, Spec, Tensor};
use serde_json::Value as Json;

use super::{depends_on_size, unsupported};
use crate::formats::json;

const BATCH_SIZES: [usize; 3] = [11, 13, 17];
/// Lengths are multiples of this, so that pooling and reshaping work, except in the last trial.
const ROUND_LENGTH: usize = 960;

/// The size of an axis in each trial.
#[derive(Clone, PartialEq)]
pub(super) struct Size(pub Vec<i64>);

impl Size {
    pub fn fixed(&self) -> Option<i64> {
        self.0.iter().all(|&size| size == self.0[0]).then_some(self.0[0])
    }

    /// Combines two sizes trial by trial.
    pub fn with(&self, other: &Self, combine: fn(i64, i64) -> i64) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(&a, &b)| combine(a, b)).collect())
    }
}

pub(super) struct Value {
    pub shape: Vec<Size>,
    pub dtype: DType,
    /// For a weight or a constant.
    pub tensor: Option<(String, Tensor)>,
}

/// A value under some shape.
pub(super) struct Use {
    pub value: usize,
    pub shape: Vec<Size>,
}

pub(super) struct Node {
    /// Its name and options, in each trial.
    trials: Vec<Json>,
    pub inputs: Vec<Use>,
    pub outputs: Vec<usize>,
}

impl Node {
    pub fn op(&self) -> &str {
        self.trials[0]["op"].as_str().unwrap_or_default()
    }

    pub fn option(&self, key: &str) -> Result<&Json> {
        let first = &self.trials[0][key];
        match self.trials.iter().all(|trial| trial[key] == *first) {
            true => Ok(first),
            false => Err(depends_on_size(&format!("the {key} of a {} operation", self.op()))),
        }
    }

    pub fn int(&self, key: &str) -> Result<i64> {
        Ok(self.option(key)?.as_i64().unwrap_or_default())
    }

    pub fn ints(&self, key: &str) -> Result<Vec<i64>> {
        Ok(list(self.option(key)?).iter().filter_map(Json::as_i64).collect())
    }

    /// A whole option that may follow the sizes.
    pub fn size(&self, key: &str, absent: i64) -> Size {
        Size(self.trials.iter().map(|trial| trial[key].as_i64().unwrap_or(absent)).collect())
    }
}

/// Infinities and NaN are stored as text.
pub(super) fn number(stored: &Json) -> Option<f64> {
    stored.as_f64().or_else(|| stored.as_str()?.parse().ok())
}

pub(super) fn list(stored: &Json) -> &[Json] {
    stored.as_array().map_or(&[], Vec::as_slice)
}

pub(super) struct Program {
    /// The first values are the inputs.
    pub inputs: usize,
    pub values: Vec<Value>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Use>,
    /// The values that the outputs depend on.
    pub used: BTreeSet<usize>,
}

struct Trial {
    config: Json,
    tensors: BTreeMap<String, Tensor>,
}

impl Trial {
    /// With `apart`, each open axis has a length of its own.
    fn record(model: &Model, number: usize, apart: bool) -> Result<Self> {
        let (mut specs, mut open_axes) = (Vec::new(), 0);
        for input in model.inputs() {
            let mut shape = input.shape().to_vec();
            shape[0] = BATCH_SIZES[number];
            for size in shape.iter_mut().filter(|size| **size == OPEN) {
                *size = ROUND_LENGTH * (1 + number + open_axes) + usize::from(number == 2) * 7;
                open_axes += usize::from(apart);
            }
            specs.push(Spec::new(shape, input.dtype())?);
        }
        let saved = model.to_operations(&specs)?;
        Ok(Self {
            config: json::from_value(&saved.config).map_err(unsupported)?,
            tensors: saved.tensors.into_iter().collect(),
        })
    }

    fn all(model: &Model) -> Result<Vec<Self>> {
        let record = |apart| {
            let round = [Self::record(model, 0, apart)?, Self::record(model, 1, apart)?];
            // An odd length tells rounding up from rounding down, if the model takes one.
            Ok(round.into_iter().chain(Self::record(model, 2, apart)).collect())
        };
        record(true).or_else(|_: nnscript_core::Error| record(false))
    }
}

/// The same part of each trial.
fn each<'a>(trials: &[&'a Json], key: impl serde_json::value::Index) -> Vec<&'a Json> {
    trials.iter().map(|trial| &trial[&key]).collect()
}

/// Reads each item of a list that every trial has.
fn items<T>(lists: Vec<&Json>, read: impl Fn(Vec<&Json>) -> Result<T>) -> Result<Vec<T>> {
    let count = list(lists[0]).len();
    if lists.iter().any(|other| list(other).len() != count) {
        return Err(depends_on_size("the number of its operations"));
    }
    (0..count).map(|index| read(each(&lists, index))).collect()
}

fn shape(trials: &[&Json]) -> Result<Vec<Size>> {
    items(each(trials, "shape"), |sizes| Ok(Size(sizes.into_iter().filter_map(Json::as_i64).collect())))
}

/// The number of a value.
fn place(trials: Vec<&Json>) -> Result<usize> {
    let same = trials[0].as_u64().filter(|_| trials.iter().all(|other| *other == trials[0]));
    same.map(|place| place as usize).ok_or_else(|| depends_on_size("the order of its operations"))
}

fn uses(lists: Vec<&Json>) -> Result<Vec<Use>> {
    items(lists, |used| Ok(Use { value: place(each(&used, "value"))?, shape: shape(&used)? }))
}

impl Program {
    pub fn of(model: &Model) -> Result<Self> {
        if model.inputs().is_empty() {
            return Err(unsupported("it does not know the shape of its input yet")
                .with_help("start it with Input(shape)"));
        }
        let trials = Trial::all(model)?;
        let configs: Vec<_> = trials.iter().map(|trial| &trial.config).collect();
        let nodes = items(each(&configs, "nodes"), |node| {
            let (inputs, outputs) = (uses(each(&node, "inputs"))?, items(each(&node, "outputs"), place)?);
            let node = Node { trials: node.into_iter().cloned().collect(), inputs, outputs };
            node.option("op").map(drop).map(|()| node)
        })?;
        let values = items(each(&configs, "values"), |value| {
            let dtype = value[0]["dtype"].as_str().unwrap_or_default().parse()?;
            let tensor = value[0]["tensor"].as_str().map(|name| agreed(&trials, name)).transpose()?;
            Ok(Value { shape: shape(&value)?, dtype, tensor })
        })?;
        let outputs = uses(each(&configs, "outputs"))?;
        let mut used: BTreeSet<_> = outputs.iter().map(|output| output.value).collect();
        for node in nodes.iter().rev() {
            if node.outputs.iter().any(|output| used.contains(output)) {
                used.extend(node.inputs.iter().map(|input| input.value));
            }
        }
        Ok(Self { inputs: model.inputs().len(), values, nodes, outputs, used })
    }

    /// The operation that made a value. Values are numbered as they are made.
    pub fn maker(&self, value: usize) -> Option<&Node> {
        let at = self.nodes.partition_point(|node| node.outputs[0] < value);
        self.nodes.get(at).filter(|node| node.outputs[0] == value)
    }
}

/// A tensor that every trial has. A layer may have worked a constant out from the sizes.
fn agreed(trials: &[Trial], name: &str) -> Result<(String, Tensor)> {
    let first = &trials[0].tensors[name];
    for other in trials[1..].iter().map(|trial| trial.tensors.get(name)) {
        let alike = other.filter(|other| other.spec() == first.spec());
        match alike {
            Some(other) if !name.starts_with("constant") || other.to_bytes()? == first.to_bytes()? => {}
            _ => return Err(depends_on_size("one of its constants")),
        }
    }
    Ok((name.into(), first.clone()))
}
