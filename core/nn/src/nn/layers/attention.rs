//! Multi-head attention.

use super::{kit::*, noise::drop_out};
use crate::{
    Spec,
    nn::definition::{Call, Role},
    op::MatMul,
};

class! {
    /// Lets each step of a query draw on the steps of a value, by its likeness to their keys. It is
    /// applied to a query, a value and perhaps a key, each of shape `[batch, steps, features]`.
    pub MultiHeadAttention: Layer (
        /// How many attentions run side by side.
        num_heads: usize => POSITIVE,
        /// The size of each head's queries and keys.
        key_dim: usize => POSITIVE,
    ) {
        /// The size of each head's values. By default `key_dim`.
        value_dim: Option<usize> = None => POSITIVE,
        /// The chance that a score is dropped.
        dropout: f64 = 0.0 => BELOW_ONE,
        /// Whether the projections have biases.
        use_bias: bool = true,
        /// The size of the output's last axis. By default the query's.
        output_shape: Option<[usize; 1]> = None => POSITIVE,
        /// The kernels' first values.
        kernel_initializer: Initializer = GlorotUniform::new().into(),
        /// The biases' first values.
        bias_initializer: Initializer = Zeros::new().into(),
        /// A penalty on the kernels.
        kernel_regularizer: Option<Regularizer> = None,
        /// A penalty on the biases.
        bias_regularizer: Option<Regularizer> = None,
        /// Fixes what is dropped.
        seed: Option<u64> = None,
    }
    positional: 6,
    unimplemented: [attention_axes, flash_attention, activity_regularizer, kernel_constraint, bias_constraint]
}

impl MultiHeadAttention {
    /// A product from the axes `from` to the axes `to`, which sees each group as one.
    fn projection(
        &self,
        layer: &mut Builder,
        names: [&'static str; 2],
        from: &[usize],
        to: &[usize],
    ) -> Result<impl Fn(&Tensor) -> Result<Tensor> + use<>> {
        let (spec, matrix) = (
            Spec::new([from, to].concat(), DType::F32)?,
            Shape::new([from, to].map(|axes| Shape::new(axes).map_or(0, |axes| axes.size())))?,
        );
        let values = self.kernel_initializer.seeded(&layer.engine)?;
        let kernel = Variable::deferred(&layer.engine, spec, move |engine| {
            values(engine, matrix)?.reshape_to(spec.shape)
        });
        let kernel = layer.add(names[0], kernel, Role::Trained(self.kernel_regularizer.clone()))?;
        let bias = self
            .use_bias
            .then(|| layer.weight(names[1], to, &self.bias_initializer, &self.bias_regularizer))
            .transpose()?;
        Ok(move |x: &Tensor| {
            bias.iter().try_fold(x.matmul(&kernel.value()?.reshape_to(matrix)?)?, |y, bias| {
                y + bias.value()?.flatten()?
            })
        })
    }
}

impl Definition for MultiHeadAttention {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let (Self { num_heads: heads, key_dim, dropout, .. }, last) = (self.clone(), layer.inputs.len() - 1);
        let (features, value_dim) = (
            [layer.size_in(0, -1)?, layer.size_in(last, -1)?, layer.size_in(1, -1)?],
            self.value_dim.unwrap_or(key_dim),
        );
        let query =
            self.projection(layer, ["query kernel", "query bias"], &[features[0]], &[heads, key_dim])?;
        let key = self.projection(layer, ["key kernel", "key bias"], &[features[1]], &[heads, key_dim])?;
        let value =
            self.projection(layer, ["value kernel", "value bias"], &[features[2]], &[heads, value_dim])?;
        let output = self.projection(
            layer,
            ["output kernel", "output bias"],
            &[heads, value_dim],
            &self.output_shape.unwrap_or([features[0]]),
        )?;
        let stream = (dropout > 0.0).then(|| layer.random_stream(self.seed)).transpose()?;

        Ok(Box::new(move |call| {
            let (queries, values, keys) =
                (&call.inputs[0], &call.inputs[1], &call.inputs[call.inputs.len() - 1]);
            let (q, v, k) = (queries.shape(), values.shape(), keys.shape());
            ensure!(
                [q, v, k].iter().all(|shape| shape.rank() == 3 && shape[0] == q[0]) && k[1] == v[1],
                Shape,
                "attention needs shapes [batch, steps, features] with as many keys as values, not query {q}, value {v} and key {k}"
            );
            let by_head = |x: Tensor, size| {
                x.reshape_to(x.shape().splice(2..3, &[heads, size])?)?.permute([0, 2, 1, 3])
            };
            let scaled = by_head(query(queries)?.div(libm::sqrt(key_dim as f64))?, key_dim)?;
            let likeness =
                scaled.apply_with(MatMul { transposed: [false, true] }, &[&by_head(key(keys)?, key_dim)?])?;

            let allowed = allowed(call, likeness.shape())?;
            let mut scores = allowed
                .iter()
                .try_fold(likeness, |likeness, allowed| allowed.select(likeness, -1e9))?
                .softmax(-1)?;
            // Only on this path does Keras give a query that sees nothing zeros, rather than equal scores.
            if let Some(allowed) = allowed.filter(|_| dropout > 0.0 || call.switches.scores) {
                scores = allowed.select(scores, 0)?;
            }
            let used = stream.iter().try_fold(scores.clone(), |scores, stream| {
                drop_out(&scores, call, stream, dropout, scores.shape())
            })?;
            let mixed = used.matmul(&by_head(value(values)?, value_dim)?)?.permute([0, 2, 1, 3])?;
            let y = output(&mixed.reshape_to(q.with(2, heads * value_dim)?)?)?.with_mask(queries.mask());
            Ok([y].into_iter().chain(call.switches.scores.then_some(scores)).collect())
        }))
    }

    fn takes(&self) -> Takes {
        Takes::Attention
    }
}

/// Which keys each query may see, to broadcast against scores `[batch, heads, queries, keys]`.
fn allowed(call: &Call, scores: Shape) -> Result<Option<Tensor>> {
    let (engine, mut masks) = (call.inputs[0].engine(), Vec::new());
    for (index, input) in call.inputs.iter().enumerate() {
        masks.extend(
            input.mask().map(|mask| mask.expand_dims(1)?.expand_dims(if index == 0 { 3 } else { 2 })),
        );
    }
    if call.switches.causal {
        masks.push(engine.count_to(scores[2])?.expand_dims(1)?.greater_equal(engine.count_to(scores[3])?));
    }
    if let Some(given) = call.mask {
        let mask = if given.rank() == 3 { given.expand_dims(1)? } else { given.clone() };
        ensure!(
            given.rank() >= 2 && mask.shape().broadcast(&scores) == Some(Ok(scores)),
            Shape,
            "the attention mask must broadcast to [batch, queries, keys], here [{}, {}, {}], but has shape {}",
            scores[0],
            scores[2],
            scores[3],
            given.shape()
        );
        masks.push(mask.astype(DType::Bool));
    }
    masks.into_iter().reduce(|a, b| a?.minimum(b?)).transpose()
}
