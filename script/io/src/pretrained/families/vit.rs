//! The vision transformer (Dosovitskiy et al., 2021).

use nnscript_core::nn::Conv2D;
use nnscript_core::{DType, Result, Tensor};

use super::Family;
use crate::pretrained::Task;
use crate::pretrained::net::{Attend, Net};

pub(super) const FAMILY: Family = Family {
    model_type: "vit",
    prefix: "vit.",
    classes: &[
        (Task::Features, "ViTModel"),
        (Task::Classification, "ViTForImageClassification"),
    ],
    build,
};

fn build(net: &Net, task: Task) -> Result<Tensor> {
    let Net { config, base, .. } = *net;
    let width = config.size("hidden_size", 768)?;
    let heads = config.size("num_attention_heads", 12)?;
    let inner = config.size("intermediate_size", 3072)?;
    let activation = config.activation("hidden_act", "gelu")?;
    let epsilon = config.number("layer_norm_eps", 1e-12)?;
    let rate = config.number("hidden_dropout_prob", 0.0)?;
    let has_bias = config.flag("qkv_bias", true)?;
    let how = Attend {
        is_causal: false,
        dropout: config.number("attention_probs_dropout_prob", 0.0)?,
    };

    let [rows, columns] = config.pair("image_size", 224)?;
    let images = net.input(
        "pixel_values",
        &[rows, columns, config.size("num_channels", 3)?],
        DType::F32,
    )?;
    let patch = config.pair("patch_size", 16)?;
    let at = |module: &str| format!("{base}embeddings.{module}");
    let grid = net.apply(
        &at("patch_embeddings.projection"),
        Conv2D::new(width, patch).strides(patch),
        &images,
    )?;
    let patches = grid.reshape_to(grid.sizes().splice(1..3, [grid.sizes().product(1..3)])?)?;
    let tokens = Tensor::concatenate(
        &[
            net.parameter(&at("cls_token"), [1, 1, width], &images)?,
            patches,
        ],
        1,
    )?;
    let places = net.parameter(
        &at("position_embeddings"),
        [1, tokens.shape()[1], width],
        &images,
    )?;
    let mut x = net.dropout(rate, &tokens.add(places)?)?;

    for block in 0..config.blocks("num_hidden_layers", 12)? {
        let at = |module: &str| format!("{base}encoder.layer.{block}.{module}");
        let normed = net.layer_norm(&at("layernorm_before"), epsilon, &x)?;
        let project = |module| {
            let name = at(&format!("attention.attention.{module}"));
            net.split_heads(heads, &net.linear(&name, width, has_bias, &normed)?)
        };
        let operands = [project("query")?, project("key")?, project("value")?];
        let mixed = net.attend(&at("attention.scores"), how, operands, None)?;
        x = x.add(net.dropout(
            rate,
            &net.dense(&at("attention.output.dense"), width, &mixed)?,
        )?)?;

        let normed = net.layer_norm(&at("layernorm_after"), epsilon, &x)?;
        let change = net.feed_forward(
            [&at("intermediate.dense"), &at("output.dense")],
            inner,
            activation,
            &normed,
        )?;
        x = x.add(net.dropout(rate, &change)?)?;
    }
    x = net.layer_norm(&format!("{base}layernorm"), epsilon, &x)?;
    if task == Task::Features {
        return Ok(x);
    }

    net.start_head();
    net.classifier("classifier", &x.index(1, 0)?)
}
