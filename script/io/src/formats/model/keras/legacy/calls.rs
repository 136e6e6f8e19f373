//! The calls in a functional model of Keras 2, as Keras 3 writes them.
//!
//! ```text
//! Keras 2    [["dense", 0, 0, {"training": false}]]
//! Keras 3    {"args": [{"class_name": "__keras_tensor__", ..}], "kwargs": {"training": false}}
//! ```

use std::collections::BTreeMap;

use nnscript_core::Result;
use serde_json::{Map, Value as Json, json};

use super::super::{class_of, invalid, shown};

/// The functions of TensorFlow that can stand between layers, by the end of their names. Each has the
/// operation of Keras 3, and its further arguments that are tensors.
const FUNCTIONS: &[(&str, &str, &[&str])] = &[
    ("add", "Add", &["y"]),
    ("subtract", "Subtract", &["y"]),
    ("multiply", "Multiply", &["y"]),
    ("truediv", "Divide", &["y"]),
    ("divide", "Divide", &["y"]),
    ("pow", "Power", &["y"]),
    ("maximum", "Maximum", &["y"]),
    ("minimum", "Minimum", &["y"]),
    ("matmul", "Matmul", &["b"]),
    ("getitem", "GetItem", &["slice_spec"]),
    ("reduce_sum", "Sum", &[]),
    ("reduce_mean", "Mean", &[]),
    ("reduce_max", "Max", &[]),
    ("reduce_min", "Min", &[]),
    ("concat", "Concatenate", &[]),
    ("expand_dims", "ExpandDims", &[]),
    ("squeeze", "Squeeze", &[]),
    ("reshape", "Reshape", &[]),
    ("transpose", "Transpose", &[]),
    ("cast", "Cast", &[]),
    ("negative", "Negative", &[]),
    ("abs", "Abs", &[]),
    ("square", "Square", &[]),
    ("sqrt", "Sqrt", &[]),
    ("exp", "Exp", &[]),
    ("log", "Log", &[]),
    ("relu", "Relu", &[]),
    ("relu6", "Relu6", &[]),
    ("silu", "Silu", &[]),
    ("sigmoid", "Sigmoid", &[]),
    ("tanh", "Tanh", &[]),
];

/// Stands where a layer's name would, for a first argument that is a plain value.
const CONSTANT: &str = "_CONSTANT_VALUE";

/// Rewrites the options of a functional model.
pub(super) fn upgrade(model: &mut Json) -> Result<()> {
    let mut first_calls = BTreeMap::new();
    for key in ["input_layers", "output_layers"] {
        note_first_calls(&model[key], &mut first_calls);
    }
    let mut nested = Vec::new();
    for entry in model["layers"].as_array().into_iter().flatten() {
        note_first_calls(&entry["inbound_nodes"], &mut first_calls);
        if class_of(entry) == "Functional" {
            nested.push(entry["name"].clone());
        }
    }
    let calls = Calls { first_calls };
    calls.renumber_ends(&mut model["output_layers"], &nested);

    for entry in model["layers"].as_array_mut().into_iter().flatten() {
        let Some(Json::Array(nodes)) = entry.get_mut("inbound_nodes").map(Json::take) else {
            return Err(invalid("a layer has no list of its calls"));
        };
        let mut nodes = Vec::from_iter(nodes.iter().map(|node| calls.call(node)));
        match class_of(entry) {
            "TFOpLambda" | "SlicingOpLambda" => as_operation(entry, &mut nodes)?,
            "SimpleRNN" | "GRU" | "LSTM" | "Bidirectional" => {
                nodes.iter_mut().for_each(split_off_states)
            }
            _ => {}
        }
        entry["inbound_nodes"] = nodes.into();
    }
    Ok(())
}

/// From `["dense", 0, 1]`, which its call's keywords may follow: the layer and the call.
fn reference(value: &Json) -> Option<(&str, u64)> {
    match value.as_array()?.as_slice() {
        [name, call, output] | [name, call, output, _] if output.is_u64() => {
            Some((name.as_str()?, call.as_u64()?))
        }
        _ => None,
    }
}

fn note_first_calls(value: &Json, first_calls: &mut BTreeMap<String, u64>) {
    if let Some((name, call)) = reference(value) {
        let first = first_calls.entry(name.to_owned()).or_insert(call);
        *first = call.min(*first);
    }
    let parts = value.as_array().into_iter().flatten();
    for part in parts.chain(value.as_object().into_iter().flat_map(Map::values)) {
        note_first_calls(part, first_calls);
    }
}

struct Calls {
    /// The lowest number by which each layer's calls are known. Whether a nested model's own graph
    /// counts as one depends on the version, and on how the model was built.
    first_calls: BTreeMap<String, u64>,
}

impl Calls {
    /// A reference whose calls count from `start`.
    fn history(&self, value: &Json, start: u64) -> Option<Json> {
        let (name, call) = reference(value)?;
        let call = call - self.first_calls.get(name)?;
        Some(json!([name, call.saturating_add(start), value[2]]))
    }

    /// Keras 3 counts the own graph of the `nested` functional models, in this place alone.
    fn renumber_ends(&self, ends: &mut Json, nested: &[Json]) {
        if let Some(history) = self.history(ends, nested.contains(&ends[0]).into()) {
            *ends = history;
            return;
        }
        match ends {
            Json::Array(items) => items
                .iter_mut()
                .for_each(|it| self.renumber_ends(it, nested)),
            Json::Object(entries) => entries
                .values_mut()
                .for_each(|it| self.renumber_ends(it, nested)),
            _ => {}
        }
    }

    /// An argument with its references as tensors. Any keywords beside them go to `keywords`.
    fn argument(&self, value: &Json, keywords: &mut Json) -> Json {
        let history = self.history(value, 0);
        if (history.is_some() || value[0] == CONSTANT) && value[3].is_object() {
            *keywords = value[3].clone();
        }
        match (history, value) {
            (Some(history), _) => {
                json!({ "class_name": "__keras_tensor__", "config": { "keras_history": history } })
            }
            _ if value[0] == CONSTANT => value[2].clone(),
            (_, Json::Array(items)) => items.iter().map(|it| self.argument(it, keywords)).collect(),
            (_, Json::Object(entries)) => entries
                .iter()
                .map(|(key, it)| (key.clone(), self.argument(it, keywords)))
                .collect(),
            _ => value.clone(),
        }
    }

    fn call(&self, node: &Json) -> Json {
        let mut keywords = json!({});
        let first = match self.argument(node, &mut keywords) {
            Json::Array(mut items) if items.len() == 1 => items.remove(0),
            first => first,
        };
        json!({ "args": [first], "kwargs": self.argument(&keywords, &mut Json::Null) })
    }
}

/// Keras 2 lists a recurrent layer's initial states after its input.
fn split_off_states(call: &mut Json) {
    if let Json::Array(inputs) = &mut call["args"][0]
        && inputs.len() > 1
    {
        let states = inputs.split_off(1);
        call["kwargs"]["initial_state"] = states.into();
    }
}

/// Turns a layer that wraps a function of TensorFlow into an operation.
fn as_operation(entry: &mut Json, calls: &mut [Json]) -> Result<()> {
    let function = entry["config"]["function"].clone();
    let name = function.as_str().and_then(|name| name.rsplit('.').next());
    let known = FUNCTIONS.iter().find(|(known, ..)| Some(*known) == name);
    let (Some((_, class, operands)), [call]) = (known, calls) else {
        return Err(invalid(format!(
            "the TensorFlow function {} is not implemented",
            shown(&function)
        )));
    };
    let mut config = Map::new();
    let mut arguments = vec![call["args"][0].take()];
    if let Json::Object(keywords) = call["kwargs"].take() {
        for (key, value) in keywords {
            match key.as_str() {
                "slice_spec" => arguments.push(subscript(value)),
                key if operands.contains(&key) => arguments.push(value),
                "shape" => _ = config.insert("newshape".into(), value),
                "perm" => _ = config.insert("axes".into(), value),
                // Such as transpose_a, which Keras 3 does not have.
                _ if value == false => {}
                _ => _ = config.insert(key, value),
            }
        }
    }
    call["args"] = arguments.into();
    entry["module"] = json!("keras.src.ops");
    entry["class_name"] = json!(class);
    entry["config"] = config.into();
    Ok(())
}

fn subscript(key: Json) -> Json {
    match key {
        Json::Array(keys) => keys.into_iter().map(subscript).collect(),
        slice if slice.get("start").is_some() => {
            json!({ "class_name": "__slice__", "config": slice })
        }
        key => key,
    }
}
