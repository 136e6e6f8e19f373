//! Attention with one head and no projections, as Luong and Bahdanau used it between recurrent
//! layers.

use super::{
    attention::{MASKED_LOGIT, attention_inputs, attention_mask},
    kit::*,
    noise::drop_out,
};
use crate::op::MatMul;

choices! {
    /// How [`Attention`] scores a query against a key.
    ScoreMode "score_mode" {
        /// By their dot product.
        Dot "dot",
        /// By the sum of `tanh(query + key)`.
        Concat "concat",
    }
}

class! {
    /// Luong's attention, applied to `[query, value]` or `[query, value, key]`.
    pub Attention: Layer () {
        /// Whether a learned number scales the scores.
        use_scale: bool = false,
        /// `"dot"` or `"concat"`.
        score_mode: ScoreMode = ScoreMode::Dot,
        /// The chance that a score is dropped.
        dropout: f64 = 0.0 => BELOW_ONE,
        /// Fixes what is dropped.
        seed: Option<u64> = None,
    }
    positional: 4, unimplemented: []
}

impl Definition for Attention {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let mut factor = |name, is_wanted: bool| {
            is_wanted
                .then(|| layer.weight(name, &[], &Ones::new().into(), &None, &None))
                .transpose()
        };
        let scale = factor("scale", self.use_scale)?;
        let concat_weight = factor("concat_score_weight", self.score_mode == ScoreMode::Concat)?;
        attend(layer, self.dropout, self.seed, move |queries, keys| {
            let Some(weight) = &concat_weight else {
                return scaled(
                    queries.apply_as_f32(
                        MatMul {
                            transposed: [false, true],
                        },
                        &[keys],
                    )?,
                    &scale,
                );
            };
            let terms = scaled(each_sum(queries, keys)?, &scale)?.tanh()?;
            terms.reduce(Reduction::Sum, [-1], false)? * weight.value()?
        })
    }
}

impl Stock for Attention {
    fn takes(&self) -> Takes {
        Takes::Attention
    }
}

class! {
    /// Bahdanau's attention, which scores by the sum of `tanh(query + key)`. It is applied to
    /// `[query, value]` or `[query, value, key]`.
    pub AdditiveAttention: Layer () {
        /// Whether a learned vector weights that sum.
        use_scale: bool = true,
        /// The chance that a score is dropped.
        dropout: f64 = 0.0 => BELOW_ONE,
        /// Fixes what is dropped.
        seed: Option<u64> = None,
    }
    positional: 2, unimplemented: []
}

impl Definition for AdditiveAttention {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let scale = self.use_scale.then(|| {
            let features = layer.size_of(-1)?;
            layer.weight(
                "scale",
                &[features],
                &GlorotUniform::new().into(),
                &None,
                &None,
            )
        });
        let scale = scale.transpose()?;
        attend(layer, self.dropout, self.seed, move |queries, keys| {
            scaled(each_sum(queries, keys)?.tanh()?, &scale)?.reduce(Reduction::Sum, [-1], false)
        })
    }
}

impl Stock for AdditiveAttention {
    fn takes(&self) -> Takes {
        Takes::Attention
    }
}

/// Each query plus each key, of shape `[batch, queries, keys, features]`.
fn each_sum(queries: &Tensor, keys: &Tensor) -> Result<Tensor> {
    queries.expand_dims(2)? + keys.expand_dims(1)?
}

fn scaled(x: Tensor, scale: &Option<Variable>) -> Result<Tensor> {
    match scale {
        Some(scale) => x * scale.value()?,
        None => Ok(x),
    }
}

/// The forward pass for a `score` of queries and keys, of shape `[batch, queries, keys]`.
fn attend(
    layer: &mut Builder,
    dropout: f64,
    seed: Option<u64>,
    score: impl Fn(&Tensor, &Tensor) -> Result<Tensor> + 'static,
) -> Result<Forward> {
    let stream = (dropout > 0.0)
        .then(|| layer.random_stream(seed))
        .transpose()?;
    Ok(Box::new(move |call| {
        let [queries, values, keys] = attention_inputs(call)?;
        ensure!(
            queries.sizes().get(2).may_equal(&keys.sizes().get(2)),
            Shape,
            "queries of shape {} and keys of shape {} need as many features",
            queries.sizes(),
            keys.sizes()
        );
        let logits = score(queries, keys)?.expand_dims(1)?;
        // As in Keras, only the value's mask bears on the scores.
        let seen = [queries.with_mask(None), values.clone()];
        let scores = match attention_mask(call, &seen, logits.sizes())? {
            Some(mask) => mask.select(mask.select(logits, MASKED_LOGIT)?.softmax(-1)?, 0)?,
            None => logits.softmax(-1)?,
        };
        let mut scores = scores.squeeze_axis(1)?;
        if let Some(stream) = &stream {
            scores = drop_out(&scores, call, stream, dropout, scores.sizes())?;
        }

        let mut output = scores.matmul(values)?;
        if let Some(mask) = queries.mask() {
            output = mask
                .lined_up_with(&output)?
                .select(output, 0)?
                .with_mask(Some(mask));
        }
        Ok([output]
            .into_iter()
            .chain(call.switches.scores.then_some(scores))
            .collect())
    }))
}
