//! A functional model's graph. Each layer lists its calls, whose arguments name other layers'
//! calls.

use std::collections::{BTreeMap, BTreeSet};

use nnscript_core::nn::{Apply, Model};
use nnscript_core::{Result, Tensor};
use nnscript_nn::binding;
use serde_json::Value as Json;

use super::layers::{Builder, Part, entries, is_input};
use super::layouts::Groups;
use super::{Version, class_of, invalid, items, operations, shown};
use crate::names;

/// A layer's name, and which of its calls is meant.
type CallId<'a> = (&'a str, usize);

/// What a call gave.
struct Outputs {
    tensors: Vec<Tensor>,
    /// Whether they may carry a mask.
    masked: bool,
}

struct Graph<'a> {
    /// Each entry by its name, with its layer unless it is an input or an operation.
    entries: BTreeMap<&'a str, (&'a Json, Option<Part>)>,
    done: BTreeMap<CallId<'a>, Outputs>,
    /// How many calls read what each call gave.
    readers: BTreeMap<CallId<'a>, usize>,
    steps: usize,
}

pub(super) fn functional(builder: &mut Builder, model: &Json, group: &str) -> Result<Part> {
    let mut graph = Graph {
        entries: BTreeMap::new(),
        done: BTreeMap::new(),
        readers: BTreeMap::new(),
        steps: 1,
    };
    let mut groups = Groups::under(group);
    for entry in entries(model) {
        let name = entry["name"]
            .as_str()
            .ok_or_else(|| invalid("a layer has no name"))?;
        if is_input(entry) {
            let tensors = vec![builder.input(entry)?];
            graph.done.insert(
                (name, 0),
                Outputs {
                    tensors,
                    masked: false,
                },
            );
        }
        for call in items(&entry["inbound_nodes"]).unwrap_or_default() {
            for source in sources(call) {
                *graph.readers.entry(source).or_default() += 1;
            }
        }
        let is_layer = !is_input(entry) && !operations::is_operation(entry);
        let part = is_layer
            .then(|| builder.member(entry, &mut groups))
            .transpose()?;
        if graph.entries.insert(name, (entry, part)).is_some() {
            return Err(invalid(format!(
                "two layers are named {}",
                names::quoted(name)
            )));
        }
    }
    let mut resolve = |key: &str| {
        let tensor = |end| {
            let ((name, call), output) = history(end)?;
            // Here alone, Keras counts a nested functional model's own graph as its first call.
            let is_nested = graph
                .entries
                .get(name)
                .is_some_and(|(entry, _)| class_of(entry) == "Functional");
            let id = (name, call.saturating_sub(is_nested.into()));
            graph.compute(builder, id)?;
            graph.tensor(id, output)
        };
        ends(&model["config"][key])
            .into_iter()
            .map(|(_, end)| end)
            .map(tensor)
            .collect::<Result<Vec<_>>>()
    };
    let model = Model::joining(&resolve("input_layers")?, &resolve("output_layers")?)?;
    let masks = graph.done.values().any(|outputs| outputs.masked);
    Ok(Part {
        layer: model.into(),
        steps: graph.steps,
        masks,
    })
}

/// A model's inputs or outputs in Keras's order, each with its key if they are a dictionary.
pub(super) fn ends(nest: &Json) -> Vec<(Option<&str>, &Json)> {
    match (items(nest), nest.as_object()) {
        (Some([Json::String(_), ..]), _) | (None, None) => vec![(None, nest)],
        (Some(items), _) => items.iter().flat_map(ends).collect(),
        (_, Some(entries)) => {
            let sorted = BTreeMap::from_iter(entries).into_iter();
            sorted
                .flat_map(|(key, nest)| {
                    ends(nest)
                        .into_iter()
                        .map(|(_, end)| (Some(key.as_str()), end))
                })
                .collect()
        }
    }
}

/// From `["dense", 0, 1]`: a call, and one of its outputs.
fn history(reference: &Json) -> Result<(CallId<'_>, usize)> {
    let read = || {
        let [name, call, output] = items(reference)? else {
            return None;
        };
        let [call, output] = [call, output].map(|number| usize::try_from(number.as_u64()?).ok());
        Some(((name.as_str()?, call?), output?))
    };
    read().ok_or_else(|| {
        invalid(format!(
            "{} does not name a layer's output",
            shown(reference)
        ))
    })
}

/// The tensors anywhere in an argument.
fn references(argument: &Json) -> Vec<&Json> {
    match argument {
        _ if class_of(argument) == "__keras_tensor__" => vec![&argument["config"]["keras_history"]],
        Json::Array(items) => items.iter().flat_map(references).collect(),
        Json::Object(entries) => BTreeMap::from_iter(entries)
            .into_values()
            .flat_map(references)
            .collect(),
        _ => Vec::new(),
    }
}

/// The calls whose outputs a call reads.
fn sources(call: &Json) -> BTreeSet<CallId<'_>> {
    references(call)
        .into_iter()
        .filter_map(|reference| Some(history(reference).ok()?.0))
        .collect()
}

impl<'a> Graph<'a> {
    fn call(&self, (name, index): CallId) -> Result<&'a Json> {
        let calls = self
            .entries
            .get(name)
            .and_then(|(entry, _)| entry["inbound_nodes"].get(index));
        calls.ok_or_else(|| {
            invalid(format!(
                "there is no call {index} of a layer named {}",
                names::quoted(name)
            ))
        })
    }

    /// Makes a call, after those that it needs.
    fn compute(&mut self, builder: &mut Builder, wanted: CallId<'a>) -> Result<()> {
        let mut pending = vec![(wanted, false)];
        let mut begun = BTreeSet::new();
        while let Some((id, is_ready)) = pending.pop() {
            if self.done.contains_key(&id) {
                continue;
            }
            let call = self.call(id)?;
            if is_ready {
                let outputs = self.apply(builder, id, call);
                self.done.insert(id, outputs?);
                continue;
            }
            if !begun.insert(id) {
                return Err(invalid(format!(
                    "layer {} depends on its own output",
                    names::quoted(id.0)
                )));
            }
            pending.push((id, true));
            for reference in references(call).into_iter().rev() {
                pending.push((history(reference)?.0, false));
            }
        }
        Ok(())
    }

    fn tensor(&self, id: CallId<'a>, output: usize) -> Result<Tensor> {
        let tensor = self
            .done
            .get(&id)
            .and_then(|outputs| outputs.tensors.get(output));
        tensor.cloned().ok_or_else(|| {
            invalid(format!(
                "layer {} has no output {output}",
                names::quoted(id.0)
            ))
        })
    }

    /// The tensors of an argument that is one of them, or a list, and with nothing else in it.
    fn tensors(&self, engine: &nnscript_core::Engine, argument: &'a Json) -> Result<Vec<Tensor>> {
        if is_constant(argument) {
            return Ok(vec![operations::constant(engine, argument)?]);
        }
        let parts: Vec<&Json> = match (items(argument), argument) {
            _ if class_of(argument) == "__keras_tensor__" => {
                let (id, output) = history(&argument["config"]["keras_history"])?;
                return Ok(vec![self.tensor(id, output)?]);
            }
            (Some(items), _) => items.iter().collect(),
            (_, Json::Object(entries)) => BTreeMap::from_iter(entries).into_values().collect(),
            (_, Json::Null) => Vec::new(),
            _ => {
                return Err(invalid(format!(
                    "it is given {}, where a tensor is needed",
                    shown(argument)
                )));
            }
        };
        Ok(parts
            .into_iter()
            .map(|part| self.tensors(engine, part))
            .collect::<Result<Vec<_>>>()?
            .concat())
    }

    fn apply(&mut self, builder: &mut Builder, id: CallId<'a>, call: &'a Json) -> Result<Outputs> {
        let (entry, part) = self.entries[id.0].clone();
        let engine = builder.engine;
        let steps = part.as_ref().map_or(1, |part| part.steps);
        builder.spend(steps)?;
        self.steps += steps;
        let within = |error: nnscript_core::Error| {
            error.within(format_args!("layer {}", names::quoted(id.0)))
        };
        let Some(part) = part else {
            let tensors = operations::apply(engine, entry, call, &|argument| {
                self.tensors(engine, argument)
            });
            return Ok(Outputs {
                tensors: tensors.map_err(within)?,
                masked: false,
            });
        };
        let mut with_masks = sources(call);
        with_masks.retain(|source| self.done.get(source).is_some_and(|outputs| outputs.masked));
        let masked = !with_masks.is_empty();
        let has_written_masks = call["kwargs"]["query_mask"].is_object();
        // Keras's attention takes the masks off its inputs, also for their other readers.
        if class_of(entry) == "MultiHeadAttention"
            && !has_written_masks
            && !builder.contents.version.is_keras_2()
            && with_masks.iter().any(|source| self.readers[source] > 1)
        {
            builder.loses_mask = Some(names::quoted(id.0));
        }
        let (inputs, options) = self.arguments(builder, id, call).map_err(within)?;
        Ok(Outputs {
            tensors: part.layer.apply_all(&inputs, options)?,
            masked: masked || part.masks,
        })
    }

    fn arguments(
        &self,
        builder: &Builder,
        id: CallId<'a>,
        call: &'a Json,
    ) -> Result<(Vec<Tensor>, Apply)> {
        let class = class_of(self.entries[id.0].0);
        let tensors = |argument| self.tensors(builder.engine, argument);
        let positional = items(&call["args"]).unwrap_or_default();
        let names: &[&str] = match class {
            "MultiHeadAttention" | "GroupedQueryAttention" | "GroupQueryAttention" => {
                &["query", "value", "key"]
            }
            "SimpleRNN" | "GRU" | "LSTM" | "Bidirectional" => &["sequences", "initial_state"],
            _ => &["inputs"],
        };
        if positional.len() > names.len() {
            return Err(invalid(format!(
                "it is given {} arguments by position",
                positional.len()
            )));
        }
        let keywords = call["kwargs"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, value)| (key.as_str(), value));
        let mut inputs = vec![Vec::new(); names.len()];
        let mut options = Apply::default();
        // Each with the place of its input. Earlier Keras also writes out those that it hands on.
        let mut masks = Vec::new();
        for (key, value) in names
            .iter()
            .copied()
            .zip(positional)
            .chain(keywords)
            .filter(|(_, value)| !value.is_null())
        {
            match (key, names.iter().position(|name| *name == key)) {
                ("initial_state", _) => options.initial_state = tensors(value)?,
                (_, Some(place)) => inputs[place] = tensors(value)?,
                ("training", _) => {
                    // Earlier Keras writes `false` for every dropout and recurrent layer, and then
                    // ignores it.
                    let version = builder.contents.version;
                    let is_meant = !(Version(3, 0)..Version(3, 16)).contains(&version)
                        || ["Functional", "Sequential", "BatchNormalization"].contains(&class);
                    options.training = value.as_bool().filter(|&training| training || is_meant);
                }
                ("use_causal_mask", _) => options.use_causal_mask = value == true,
                ("return_attention_scores", _) => options.return_attention_scores = value == true,
                ("query_mask", _) => masks.push((0, value)),
                ("value_mask", _) => masks.push((1, value)),
                ("key_mask", _) => masks.push((2, value)),
                ("mask", _) if class_of(value) != "__keras_tensor__" && !is_constant(value) => {
                    let each = mask_of_each_input(value);
                    masks.extend(each.into_iter().enumerate().filter(|(_, it)| !it.is_null()));
                }
                ("mask" | "attention_mask", _) => options.mask = tensors(value)?.into_iter().next(),
                _ => {
                    return Err(invalid(format!(
                        "calling it with {} is not implemented",
                        names::quoted(key)
                    )));
                }
            }
        }
        let mut inputs = inputs.concat();
        if inputs.is_empty() {
            return Err(invalid("it is called with no input"));
        }
        // Keras 3 drops the input's mask when it is given a state, and Keras 2 does not.
        if builder.contents.version.is_keras_2() && !options.initial_state.is_empty() {
            options.mask = options.mask.or(inputs[0].mask().cloned());
        }
        if names.len() == 3 && inputs.len() == 2 && masks.iter().any(|(place, _)| *place == 2) {
            inputs.push(inputs[1].clone());
        }
        for (place, mask) in masks {
            for mask in tensors(mask)? {
                match inputs.get_mut(place) {
                    Some(input) => *input = binding::masked(input, &mask)?,
                    // Keras 2 counts a recurrent layer's states among its inputs.
                    None if !options.initial_state.is_empty() => {}
                    None => return Err(invalid("it has a mask for an input that it is not given")),
                }
            }
        }
        Ok((inputs, options))
    }
}

fn is_constant(argument: &Json) -> bool {
    matches!(class_of(argument), "__numpy__" | "__tensor__")
}

/// The mask of each input, from a list or a dictionary of them.
fn mask_of_each_input(masks: &Json) -> Vec<&Json> {
    match (items(masks), masks.as_object()) {
        (Some(items), _) => items.iter().collect(),
        (_, Some(entries)) => BTreeMap::from_iter(entries).into_values().collect(),
        _ => vec![masks],
    }
}
