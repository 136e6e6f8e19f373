//! What a checkpoint calls each weight of a model, and the order of its axes there.

use nnscript_core::nn::{Layer, Model};
use nnscript_core::{DType, Result, Tensor, Variable};
use nnscript_nn::binding::{base_weights, merged_value};

use crate::errors;

pub(super) struct Parameter {
    /// The layer's name, which is the module's.
    pub module: String,
    pub name: String,
    pub variable: Variable,
    layer: Layer,
    /// Which of our axes each stored one is, if their order differs.
    order: Option<&'static [isize]>,
}

impl Parameter {
    pub fn stored_shape(&self) -> Vec<usize> {
        let shape = self.variable.shape();
        self.order.map_or(shape.to_vec(), |order| {
            order.iter().map(|&axis| shape[axis as usize]).collect()
        })
    }

    pub fn stored_value(&self) -> Result<Tensor> {
        let value = merged_value(&self.layer, &self.variable)?.astype(DType::F32)?;
        self.order
            .map_or(Ok(value.clone()), |order| value.permute(order))
    }

    pub fn assign(&self, stored: &Tensor) -> Result<()> {
        let Some(order) = self.order else {
            return self.variable.assign(stored);
        };
        let mut back = Vec::from_iter(0..order.len() as isize);
        back.sort_by_key(|&axis| order[axis as usize]);
        self.variable.assign(&stored.permute(back)?)
    }
}

/// The weights of a model that a family built.
pub(super) fn of(model: &Model) -> Result<Vec<Parameter>> {
    let mut all = Vec::new();
    for layer in model.layers() {
        let module = layer.name();
        // A tied output layer only borrows its table.
        let weights = if layer.class_name() == "Lambda" {
            Vec::new()
        } else {
            base_weights(&layer)
        };
        let suffixes = suffixes(&layer);
        if weights.len() > suffixes.len() {
            return Err(errors::argument(format!(
                "the layer {module:?} has weights that transformers has no place for"
            )));
        }
        for (index, (variable, suffix)) in weights.into_iter().zip(suffixes).enumerate() {
            all.push(Parameter {
                name: format!("{module}{suffix}"),
                module: module.clone(),
                layer: layer.clone(),
                order: kernel_order(&layer).filter(|_| index == 0),
                variable,
            });
        }
    }
    Ok(all)
}

/// What follows the module's name, for each of a layer's weights.
fn suffixes(layer: &Layer) -> &'static [&'static str] {
    match layer.class_name() {
        "BatchNormalization" => &[".weight", ".bias", ".running_mean", ".running_var"],
        "Layer" => &[""],
        _ => &[".weight", ".bias"],
    }
}

fn kernel_order(layer: &Layer) -> Option<&'static [isize]> {
    // GPT-2's own dense modules keep their kernels as we do.
    let is_gpt2 = [".c_attn", ".c_proj", ".c_fc"]
        .iter()
        .any(|end| layer.name().ends_with(end));
    match layer.class_name() {
        "Dense" if !is_gpt2 => Some(&[1, 0]),
        "Conv2D" => Some(&[3, 2, 0, 1]),
        _ => None,
    }
}
