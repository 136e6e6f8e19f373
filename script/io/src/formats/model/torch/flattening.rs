//! PyTorch flattens a feature map channel by channel, and `Flatten` pixel by pixel. So the rows of
//! the `Dense` kernel that comes next have to change places.

use std::collections::BTreeMap;

use nnscript_core::nn::{Layer, Model};
use nnscript_core::{Result, Tensor, Variable};
use nnscript_engine::op::Op;
use nnscript_engine::program::{Program, Source, Use};
use nnscript_nn::binding::inference_program;

use super::mismatch;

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
    let program = inference_program(model)?;
    let mut kernels = BTreeMap::new();
    for node in program
        .nodes
        .iter()
        .filter(|node| matches!(node.op, Op::MatMul(_)))
    {
        if let Source::Variable(index) = program.values[node.inputs[1].value].source
            && let kernel = &program.variables[index]
            && kernel.shape().rank() == 2
            && let Some(place) = values.iter().position(|(weight, _)| weight == kernel)
            && let Some(channels) = channels(&program, &node.inputs[0])?
        {
            kernels.insert(place, channels);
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

/// The channels of the feature map that `used` is a flattening of, if it is one.
fn channels<'a>(program: &'a Program, mut used: &'a Use) -> Result<Option<usize>> {
    if used.sizes.rank() != 2 {
        return Ok(None);
    }
    let mut channels = None;
    // Whether the flat features were cut, joined or combined with something that differs among
    // them.
    let mut is_mixed = false;
    let is_feature_map = loop {
        let shape = program.values[used.value].ty.shape();
        if shape.rank() > 2 {
            channels = channels.or(shape.last().copied());
        }
        let Some(maker) = program.maker(used.value) else {
            break shape.rank() == 4;
        };
        match maker.op {
            Op::Conv(_) | Op::Depthwise(_) | Op::ConvInputGradient(_) | Op::MaxPool(_) => {
                break true;
            }
            Op::Elementwise(_) => {
                let is_varied = |input: &Use| {
                    input.value != maker.inputs[0].value && input.sizes != maker.inputs[0].sizes
                };
                is_mixed |= channels.is_none() && maker.inputs.iter().any(is_varied);
            }
            Op::Concatenate(_) | Op::Pad(_) | Op::Slice(_) | Op::Broadcast(_) => {
                is_mixed |= channels.is_none()
            }
            Op::Take(ref take) if take.from_end => is_mixed |= channels.is_none(),
            _ => break false,
        }
        // The operand with the most axes is the features, and the others are weights or masks.
        let Some(features) = maker
            .inputs
            .iter()
            .rev()
            .max_by_key(|input| input.sizes.rank())
        else {
            return Ok(None);
        };
        used = features;
    };

    let shape = program.values[used.value].ty.shape();
    let has_pixels = (1..shape.rank().saturating_sub(1)).any(|axis| shape[axis] > 1);
    let channels = channels.filter(|&channels| is_feature_map && channels > 1 && has_pixels);
    if channels.is_some() && is_mixed {
        let why = "the features between a Flatten and a Dense cannot be put in PyTorch's order";
        return Err(mismatch(why.into()).with_help(
            "put Permute([3, 1, 2]) before the Flatten, or Permute([2, 1]) for sequences",
        ));
    }
    Ok(channels)
}
