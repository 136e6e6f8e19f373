//! RoBERTa (Liu et al., 2019): BERT with one type of token, whose positions skip the padding.

use nnscript_core::{DType, Result, Tensor};

use super::{Family, bert};
use crate::pretrained::Task;
use crate::pretrained::net::Net;

pub(super) const FAMILY: Family = Family {
    model_type: "roberta",
    prefix: "roberta.",
    classes: &[
        (Task::Features, "RobertaModel"),
        (Task::Classification, "RobertaForSequenceClassification"),
        (Task::TokenClassification, "RobertaForTokenClassification"),
    ],
    build,
};

fn build(net: &Net, task: Task) -> Result<Tensor> {
    let ids = net.tokens("input_ids")?;
    let mask = net.tokens("attention_mask")?;

    // Padding has the position of its own id, and the other tokens count on from there.
    let padding = net.config.number("pad_token_id", 1.0)? as i64;
    let limit = net
        .config
        .size("max_position_embeddings", 512)?
        .saturating_sub(padding as usize)
        .saturating_sub(1);
    let types = net.positions(limit, &ids)?.mul(0)?;
    let is_real = ids.not_equal(padding)?.astype(DType::I32)?;
    let positions = is_real.cumsum(1)?.mul(&is_real)?.add(padding)?;
    let mut x = bert::encode(net, [&ids, &positions, &types], &mask)?;
    if task == Task::Features {
        return Ok(x);
    }

    net.start_head();
    let rate = bert::head_dropout(net)?;
    if task == Task::TokenClassification {
        return net.classifier("classifier", &net.dropout(rate, &x)?);
    }
    x = net
        .dense(
            "classifier.dense",
            x.shape()[2],
            &net.dropout(rate, &x.index(1, 0)?)?,
        )?
        .tanh()?;
    net.classifier("classifier.out_proj", &net.dropout(rate, &x)?)
}
