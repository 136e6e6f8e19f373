//! GPT-2 (Radford et al., 2019).

use nnscript_core::{Result, Tensor, ops};

use super::Family;
use crate::pretrained::Task;
use crate::pretrained::net::{Attend, Net};

pub(super) const FAMILY: Family = Family {
    model_type: "gpt2",
    prefix: "transformer.",
    classes: &[
        (Task::Features, "GPT2Model"),
        (Task::Classification, "GPT2ForSequenceClassification"),
        (Task::TokenClassification, "GPT2ForTokenClassification"),
        (Task::CausalLm, "GPT2LMHeadModel"),
    ],
    build,
};

fn build(net: &Net, task: Task) -> Result<Tensor> {
    let Net { config, base, .. } = *net;
    config.require("scale_attn_weights", true)?;
    config.require("scale_attn_by_inverse_layer_idx", false)?;
    let width = config.size("n_embd", 768)?;
    let heads = config.size("n_head", 12)?;
    let inner = config.size("n_inner", 4 * width)?;
    let limit = config.size("n_positions", 1024)?;
    let activation = config.activation("activation_function", "gelu_new")?;
    let epsilon = config.number("layer_norm_epsilon", 1e-5)?;
    let rate = config.number("resid_pdrop", 0.1)?;
    let how = Attend {
        is_causal: true,
        dropout: config.number("attn_pdrop", 0.1)?,
    };

    let ids = net.tokens("input_ids")?;
    let mask = net.tokens("attention_mask")?;
    let positions = net.positions(limit, &ids)?;
    let words = net.embedding(
        &format!("{base}wte"),
        config.size("vocab_size", 50257)?,
        width,
    )?;
    let places = net.embedding(&format!("{base}wpe"), limit, width)?;
    let mut x = net.dropout(
        config.number("embd_pdrop", 0.1)?,
        &words.apply(&ids)?.add(places.apply(&positions)?)?,
    )?;

    for block in 0..config.blocks("n_layer", 12)? {
        let at = |module: &str| format!("{base}h.{block}.{module}");
        let normed = net.layer_norm(&at("ln_1"), epsilon, &x)?;
        let parts = ops::split(&net.dense(&at("attn.c_attn"), 3 * width, &normed)?, 3, 2)?;
        let part = |index: usize| net.split_heads(heads, &parts[index]);
        let mixed = net.attend(
            &at("attn.scores"),
            how,
            [part(0)?, part(1)?, part(2)?],
            Some(&mask),
        )?;
        x = x.add(net.dropout(rate, &net.dense(&at("attn.c_proj"), width, &mixed)?)?)?;

        let normed = net.layer_norm(&at("ln_2"), epsilon, &x)?;
        let change = net.feed_forward(
            [&at("mlp.c_fc"), &at("mlp.c_proj")],
            inner,
            activation,
            &normed,
        )?;
        x = x.add(net.dropout(rate, &change)?)?;
    }
    x = net.layer_norm(&format!("{base}ln_f"), epsilon, &x)?;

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
            net.classifier("classifier", &net.dropout(rate, &x)?)
        }
        Task::CausalLm => net.language_head(&words, true, &x),
    }
}
