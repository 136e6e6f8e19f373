//! PyTorch flattens a feature map channel by channel, and `Flatten` pixel by pixel. So the rows of the
//! `Dense` kernel that comes next have to change places.

use std::collections::BTreeMap;

use nnscript_core::nn::{Layer, Model};
use nnscript_core::{OPEN, Result, Spec, Tensor, Variable};
use serde_json::Value as Json;

use super::mismatch;
use crate::formats::json;

/// A length for open axes that any pooling divides.
const ANY_LENGTH: usize = 960;

/// Each operation, by the number of its first output.
type Makers<'a> = BTreeMap<u64, &'a Json>;

fn has_flatten(layer: &Layer) -> bool {
    layer.class_name() == "Flatten"
        || layer
            .as_model()
            .is_some_and(|model| model.layers().iter().any(has_flatten))
}

pub(super) fn reorder(model: &Model, values: &mut [(Variable, Tensor)]) -> Result<()> {
    if !has_flatten(model) {
        return Ok(());
    }
    let program = operations(model, values)?;
    let nodes = program["nodes"].as_array().map_or(&[][..], Vec::as_slice);
    let makers: Makers = nodes
        .iter()
        .filter_map(|node| Some((node["outputs"][0].as_u64()?, node)))
        .collect();
    let mut kernels = BTreeMap::new();
    for product in nodes.iter().filter(|node| node["op"] == "matmul") {
        let name = value_of(&program, &product["inputs"][1])["tensor"].as_str();
        if let Some(place) = name.and_then(|name| name.strip_prefix(MARK)?.parse::<usize>().ok()) {
            kernels.extend(
                channels(&program, &makers, &product["inputs"][0])?
                    .map(|channels| (place, channels)),
            );
        }
    }
    for (place, channels) in kernels {
        let kernel = &mut values[place].1;
        let units = kernel.shape()[1] as isize;
        *kernel = kernel
            .reshape([channels as isize, -1, units])?
            .permute([1, 0, 2])?
            .reshape([-1, units])?;
    }
    Ok(())
}

/// Starts the names under which the weights can be told apart, since nested models repeat theirs.
const MARK: &str = "\0";

fn operations(model: &Model, values: &[(Variable, Tensor)]) -> Result<Json> {
    let spec = |input: &Tensor| {
        let sizes = input
            .shape()
            .iter()
            .map(|&size| if size == OPEN { ANY_LENGTH } else { size })
            .collect::<Vec<_>>();
        Spec::new([&[2], &sizes[1..]].concat(), input.dtype())
    };
    let specs = model
        .inputs()
        .iter()
        .map(spec)
        .collect::<Result<Vec<_>>>()?;
    let matrices = values
        .iter()
        .enumerate()
        .filter(|(_, (weight, _))| weight.shape().rank() == 2);
    let names: Vec<_> = matrices
        .filter_map(|(place, (weight, _))| Some((place, weight, weight.name()?)))
        .collect();
    for (place, weight, _) in names.iter() {
        weight.set_name(&format!("{MARK}{place}"));
    }
    let program = model.to_operations(&specs);
    for (_, weight, name) in names.iter() {
        weight.set_name(name);
    }
    json::from_value(&program?.config).map_err(mismatch)
}

fn value_of<'a>(program: &'a Json, used: &Json) -> &'a Json {
    &program["values"][used["value"].as_u64().unwrap_or(u64::MAX) as usize]
}

fn rank(shaped: &Json) -> usize {
    shaped["shape"].as_array().map_or(0, Vec::len)
}

/// The channels of the feature map that `used` is a flattening of, if it is one.
fn channels<'a>(program: &Json, makers: &Makers<'a>, mut used: &'a Json) -> Result<Option<u64>> {
    let mut channels = None;
    let mut is_mixed = false;
    if rank(used) != 2 {
        return Ok(None);
    }
    loop {
        let value = value_of(program, used);
        if rank(value) > 2 {
            channels = channels.or(value["shape"][rank(value) - 1].as_u64());
        }
        let maker = used["value"]
            .as_u64()
            .and_then(|value| makers.get(&value).copied());
        let inputs = maker
            .and_then(|node| node["inputs"].as_array())
            .map_or(&[][..], Vec::as_slice);
        let is_map = match maker.map(|node| {
            (
                node["op"].as_str().unwrap_or_default(),
                node["operand_type"].is_string(),
            )
        }) {
            None => rank(value) == 4,
            Some(("conv2d" | "depthwise_conv2d" | "conv2d_transpose" | "max_pool2d", _)) => true,
            Some((_, true) | ("concatenate" | "pad" | "slice" | "broadcast_to" | "take", _)) => {
                let is_varied = |input: &Json| {
                    input["value"] != inputs[0]["value"] && input["shape"] != inputs[0]["shape"]
                };
                is_mixed |= channels.is_none()
                    && (inputs.iter().any(is_varied)
                        || maker.is_some_and(|node| node["operand_type"].is_null()));
                // The operand with the most axes is the features, and the others are weights or masks.
                let Some(features) = inputs.iter().rev().max_by_key(|input| rank(input)) else {
                    return Ok(None);
                };
                used = features;
                continue;
            }
            _ => false,
        };
        let pixels =
            (1..rank(value).saturating_sub(1)).filter_map(|axis| value["shape"][axis].as_u64());
        return match channels
            .filter(|&channels| is_map && channels > 1 && pixels.product::<u64>() > 1)
        {
            Some(_) if is_mixed => Err(mismatch(
                "the features between a Flatten and a Dense cannot be put in PyTorch's order"
                    .into(),
            )
            .with_help(
                "put Permute([3, 1, 2]) before the Flatten, or Permute([2, 1]) for sequences",
            )),
            channels => Ok(channels),
        };
    }
}
