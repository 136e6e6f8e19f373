//! BERT (Devlin et al., 2019), which MiniLM and most sentence encoders also are.

use nnscript_core::{Result, Tensor};

use super::Family;
use crate::pretrained::Task;
use crate::pretrained::net::{Attend, Net};

pub(super) const FAMILY: Family = Family {
    model_type: "bert",
    prefix: "bert.",
    classes: &[
        (Task::Features, "BertModel"),
        (Task::Classification, "BertForSequenceClassification"),
        (Task::TokenClassification, "BertForTokenClassification"),
    ],
    build,
};

fn build(net: &Net, task: Task) -> Result<Tensor> {
    let ids = net.tokens("input_ids")?;
    let mask = net.tokens("attention_mask")?;
    let types = net.tokens("token_type_ids")?;
    let positions = net.positions(net.config.size("max_position_embeddings", 512)?, &ids)?;
    let mut x = encode(net, [&ids, &positions, &types], &mask)?;
    if task == Task::Features {
        return Ok(x);
    }

    net.start_head();
    if task == Task::Classification {
        x = net
            .dense("bert.pooler.dense", x.shape()[2], &x.index(1, 0)?)?
            .tanh()?;
    }
    net.classifier("classifier", &net.dropout(head_dropout(net)?, &x)?)
}

pub(super) fn head_dropout(net: &Net) -> Result<f64> {
    net.config.number(
        "classifier_dropout",
        net.config.number("hidden_dropout_prob", 0.1)?,
    )
}

/// The last hidden state, from each token's id, position and type.
pub(super) fn encode(
    net: &Net,
    [ids, positions, types]: [&Tensor; 3],
    mask: &Tensor,
) -> Result<Tensor> {
    let Net { config, base, .. } = *net;
    config.require("position_embedding_type", "absolute")?;
    config.require("is_decoder", false)?;
    let width = config.size("hidden_size", 768)?;
    let heads = config.size("num_attention_heads", 12)?;
    let inner = config.size("intermediate_size", 3072)?;
    let activation = config.activation("hidden_act", "gelu")?;
    let epsilon = config.number("layer_norm_eps", 1e-12)?;
    let rate = config.number("hidden_dropout_prob", 0.1)?;
    let how = Attend {
        is_causal: false,
        dropout: config.number("attention_probs_dropout_prob", 0.1)?,
    };

    let embed = |what: &str, rows: usize, ids: &Tensor| {
        net.embedding(&format!("{base}embeddings.{what}_embeddings"), rows, width)?
            .apply(ids)
    };
    let sum = embed("word", config.size("vocab_size", 30522)?, ids)?
        .add(embed(
            "token_type",
            config.size("type_vocab_size", 2)?,
            types,
        )?)?
        .add(embed(
            "position",
            config.size("max_position_embeddings", 512)?,
            positions,
        )?)?;
    let mut x = net.dropout(
        rate,
        &net.layer_norm(&format!("{base}embeddings.LayerNorm"), epsilon, &sum)?,
    )?;

    for block in 0..config.blocks("num_hidden_layers", 12)? {
        let at = |module: &str| format!("{base}encoder.layer.{block}.{module}");
        let project = |module| {
            net.split_heads(
                heads,
                &net.dense(&at(&format!("attention.self.{module}")), width, &x)?,
            )
        };
        let operands = [project("query")?, project("key")?, project("value")?];
        let mixed = net.attend(&at("attention.scores"), how, operands, Some(mask))?;
        let change = net.dropout(
            rate,
            &net.dense(&at("attention.output.dense"), width, &mixed)?,
        )?;
        x = net.layer_norm(&at("attention.output.LayerNorm"), epsilon, &change.add(&x)?)?;

        let change = net.feed_forward(
            [&at("intermediate.dense"), &at("output.dense")],
            inner,
            activation,
            &x,
        )?;
        x = net.layer_norm(
            &at("output.LayerNorm"),
            epsilon,
            &net.dropout(rate, &change)?.add(&x)?,
        )?;
    }
    Ok(x)
}
