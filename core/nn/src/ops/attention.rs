//! Attention without projections.

use crate::{
    DType, Distribution, Result, Sizes, Tensor,
    op::{Attention, apply},
};

/// What each sample's seed for dropout is drawn from.
pub(crate) const ANY_SEED: Distribution = Distribution::Integers {
    low: 0,
    high: i32::MAX,
};

/// The options of [`dot_product_attention`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AttentionOptions {
    /// Which keys each query may see. It is broadcast to `[batch, heads, queries, keys]`.
    pub mask: Option<Tensor>,
    /// What the dot products are multiplied by. By default one over the root of a head's size.
    pub scale: Option<f64>,
    /// Whether query `i` sees no key after key `i`.
    pub is_causal: bool,
    /// The chance that a score is dropped.
    pub dropout: f64,
}

/// `softmax(scale * query @ key.T) @ value` for each head, in memory that grows only as the steps do.
///
/// All three are `[batch, steps, heads, size]`. Keys and values may have fewer heads, each of which
/// serves consecutive heads of the query. A query that sees no key gives zeros.
pub fn dot_product_attention(
    query: &Tensor,
    key: &Tensor,
    value: &Tensor,
    options: &AttentionOptions,
) -> Result<Tensor> {
    let size = query.shape().last().copied().unwrap_or(1);
    let op = Attention {
        causal: options.is_causal,
        scale: options.scale.unwrap_or(1.0 / libm::sqrt(size as f64)),
        dropout: options.dropout,
    };
    let seeds = (op.dropout > 0.0)
        .then(|| {
            query
                .engine()
                .random(Sizes::new([query.size_of(0)?])?, ANY_SEED)
        })
        .transpose()?;
    let [result, _] = attend(op, [query, key, value], options.mask.as_ref(), seeds)?;
    Ok(result)
}

/// The outputs of `op` for a query, a key and a value of any type, with a mask of up to four axes.
pub(crate) fn attend(
    op: Attention,
    operands: [&Tensor; 3],
    mask: Option<&Tensor>,
    seeds: Option<Tensor>,
) -> Result<[Tensor; 2]> {
    let engine = operands[0].engine();
    let mask = match mask {
        Some(mask) => {
            let mut mask = mask.astype(DType::Bool)?;
            while mask.rank() < 4 {
                mask = mask.expand_dims(0)?;
            }
            mask
        }
        None => engine.zeros([0], DType::Bool)?,
    };
    let seeds = seeds.map_or_else(|| engine.zeros([0], DType::I32), Ok)?;
    let [query, key, value] = operands.map(|operand| operand.astype(DType::F32));
    let outputs = apply(engine, op, &[&query?, &key?, &value?, &mask, &seeds])?;
    Ok([
        outputs[0].astype(operands[0].dtype().or_float())?,
        outputs[1].clone(),
    ])
}
