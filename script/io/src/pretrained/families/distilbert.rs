//! DistilBERT (Sanh et al., 2019).

use nnscript_core::{Result, Tensor};

use super::Family;
use crate::pretrained::Task;
use crate::pretrained::net::{Attend, Net};

pub(super) const FAMILY: Family = Family {
    model_type: "distilbert",
    prefix: "distilbert.",
    classes: &[
        (Task::Features, "DistilBertModel"),
        (Task::Classification, "DistilBertForSequenceClassification"),
        (
            Task::TokenClassification,
            "DistilBertForTokenClassification",
        ),
    ],
    build,
};

const EPSILON: f64 = 1e-12;

fn build(net: &Net, task: Task) -> Result<Tensor> {
    let Net { config, base, .. } = *net;
    let width = config.size("dim", 768)?;
    let heads = config.size("n_heads", 12)?;
    let inner = config.size("hidden_dim", 3072)?;
    let limit = config.size("max_position_embeddings", 512)?;
    let activation = config.activation("activation", "gelu")?;
    let rate = config.number("dropout", 0.1)?;
    let how = Attend {
        is_causal: false,
        dropout: config.number("attention_dropout", 0.1)?,
    };

    let ids = net.tokens("input_ids")?;
    let mask = net.tokens("attention_mask")?;
    let words = net.embedding(
        &format!("{base}embeddings.word_embeddings"),
        config.size("vocab_size", 30522)?,
        width,
    )?;
    let places = net.embedding(
        &format!("{base}embeddings.position_embeddings"),
        limit,
        width,
    )?;
    let sum = words
        .apply(&ids)?
        .add(places.apply(&net.positions(limit, &ids)?)?)?;
    let mut x = net.dropout(
        rate,
        &net.layer_norm(&format!("{base}embeddings.LayerNorm"), EPSILON, &sum)?,
    )?;

    for block in 0..config.blocks("n_layers", 6)? {
        let at = |module: &str| format!("{base}transformer.layer.{block}.{module}");
        let project = |module| net.split_heads(heads, &net.dense(&at(module), width, &x)?);
        let operands = [
            project("attention.q_lin")?,
            project("attention.k_lin")?,
            project("attention.v_lin")?,
        ];
        let mixed = net.attend(&at("attention.scores"), how, operands, Some(&mask))?;
        let change = net.dense(&at("attention.out_lin"), width, &mixed)?;
        x = net.layer_norm(&at("sa_layer_norm"), EPSILON, &change.add(&x)?)?;

        let change = net.feed_forward([&at("ffn.lin1"), &at("ffn.lin2")], inner, activation, &x)?;
        x = net.layer_norm(
            &at("output_layer_norm"),
            EPSILON,
            &net.dropout(rate, &change)?.add(&x)?,
        )?;
    }

    net.start_head();
    match task {
        Task::Classification => {
            let pooled = net
                .dense("pre_classifier", width, &x.index(1, 0)?)?
                .relu()?;
            net.classifier(
                "classifier",
                &net.dropout(config.number("seq_classif_dropout", 0.2)?, &pooled)?,
            )
        }
        Task::TokenClassification => net.classifier("classifier", &net.dropout(rate, &x)?),
        _ => Ok(x),
    }
}
