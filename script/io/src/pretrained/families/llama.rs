//! Llama (Touvron et al., 2023), which SmolLM2 and TinyLlama also are.

use std::f64::consts::TAU;

use nnscript_core::nn::RmsNormalization;
use nnscript_core::{DType, Result, Tensor, ops};

use super::Family;
use crate::pretrained::Task;
use crate::pretrained::config::Config;
use crate::pretrained::net::{Attend, Net};

pub(super) const FAMILY: Family = Family {
    model_type: "llama",
    prefix: "model.",
    classes: &[
        (Task::Features, "LlamaModel"),
        (Task::Classification, "LlamaForSequenceClassification"),
        (Task::TokenClassification, "LlamaForTokenClassification"),
        (Task::CausalLm, "LlamaForCausalLM"),
    ],
    build,
};

fn build(net: &Net, task: Task) -> Result<Tensor> {
    let Net { config, base, .. } = *net;
    config.require("rope_interleaved", false)?;
    let width = config.size("hidden_size", 4096)?;
    let heads = config.size("num_attention_heads", 32)?;
    let key_heads = config.size("num_key_value_heads", heads)?;
    let head_size = config.size("head_dim", width / heads)?;
    let inner = config.size("intermediate_size", 11008)?;
    let activation = config.activation("hidden_act", "silu")?;
    let attention_bias = config.flag("attention_bias", false)?;
    let mlp_bias = config.flag("mlp_bias", false)?;
    let epsilon = config.number("rms_norm_eps", 1e-6)?;
    let norm =
        |name: &str, x: &Tensor| net.apply(name, RmsNormalization::new().epsilon(epsilon), x);
    let how = Attend {
        is_causal: true,
        dropout: config.number("attention_dropout", 0.0)?,
    };

    let ids = net.tokens("input_ids")?;
    let mask = net.tokens("attention_mask")?;
    let positions = net.positions(config.size("max_position_embeddings", 2048)?, &ids)?;
    let frequencies = net
        .engine
        .tensor([head_size / 2], &frequencies(config, head_size)?)?;
    let angles = positions
        .astype(DType::F32)?
        .expand_dims(2)?
        .expand_dims(3)?
        .mul(frequencies)?;
    let turn = [angles.cos()?, angles.sin()?];
    let words = net.embedding(
        &format!("{base}embed_tokens"),
        config.size("vocab_size", 32000)?,
        width,
    )?;
    let mut x = words.apply(&ids)?;

    for block in 0..config.blocks("num_hidden_layers", 32)? {
        let at = |module: &str| format!("{base}layers.{block}.{module}");
        let normed = norm(&at("input_layernorm"), &x)?;
        let project = |module, heads| {
            net.split_heads(
                heads,
                &net.linear(&at(module), heads * head_size, attention_bias, &normed)?,
            )
        };
        let operands = [
            rotate(&project("self_attn.q_proj", heads)?, &turn)?,
            rotate(&project("self_attn.k_proj", key_heads)?, &turn)?,
            project("self_attn.v_proj", key_heads)?,
        ];
        let mixed = net.attend(&at("self_attn.scores"), how, operands, Some(&mask))?;
        x = x.add(net.linear(&at("self_attn.o_proj"), width, attention_bias, &mixed)?)?;

        let normed = norm(&at("post_attention_layernorm"), &x)?;
        let gate =
            activation.apply(&net.linear(&at("mlp.gate_proj"), inner, mlp_bias, &normed)?)?;
        let hidden = gate.mul(net.linear(&at("mlp.up_proj"), inner, mlp_bias, &normed)?)?;
        x = x.add(net.linear(&at("mlp.down_proj"), width, mlp_bias, &hidden)?)?;
    }
    x = norm(&format!("{base}norm"), &x)?;

    net.start_head();
    match task {
        Task::Features => Ok(x),
        Task::Classification => net.linear(
            "score",
            config.labels()?.len(),
            false,
            &net.last_token(&x, &positions, &mask)?,
        ),
        Task::TokenClassification => {
            let rate =
                config.number("classifier_dropout", config.number("hidden_dropout", 0.1)?)?;
            net.classifier("score", &net.dropout(rate, &x)?)
        }
        Task::CausalLm => net.language_head(&words, false, &x),
    }
}

/// Turns each pair of a head's values, one from each half, by its angle.
fn rotate(x: &Tensor, [cos, sin]: &[Tensor; 2]) -> Result<Tensor> {
    let halves = ops::split(x, 2, 3)?;
    let first = halves[0].mul(cos)?.sub(halves[1].mul(sin)?)?;
    let second = halves[1].mul(cos)?.add(halves[0].mul(sin)?)?;
    Tensor::concatenate(&[first, second], 3)
}

/// The angle by which each pair turns from one position to the next.
fn frequencies(config: &Config, head_size: usize) -> Result<Vec<f32>> {
    let key = if config.get("rope_scaling").is_some() {
        "rope_scaling"
    } else {
        "rope_parameters"
    };
    let rope = config.section(key)?;
    let theta = rope.number("rope_theta", config.number("rope_theta", 1e4)?)?;
    let factor = rope.number("factor", 1.0)?;

    let frequency = |pair: usize| {
        let plain = theta.powf(-2.0 * pair as f64 / head_size as f64);
        // How much of the plain frequency is kept. The rest is slowed down, for longer sequences.
        let kept = match rope.text("rope_type", rope.text("type", "default")?)? {
            "default" => 1.0,
            "linear" => 0.0,
            "llama3" => {
                let turns = rope.number("original_max_position_embeddings", 8192.0)? * plain / TAU;
                let low = rope.number("low_freq_factor", 1.0)?;
                let high = rope.number("high_freq_factor", 4.0)?;
                ((turns - low) / (high - low)).clamp(0.0, 1.0)
            }
            _ => return Err(config.unimplemented(key)),
        };
        Ok((plain * (kept + (1.0 - kept) / factor)) as f32)
    };
    (0..head_size / 2).map(frequency).collect()
}
