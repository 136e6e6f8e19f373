//! Multi-head attention.

use super::{kit::*, noise::drop_out};
use crate::{RandomStream, Spec, op::MatMul};

/// What a key that a query may not see gets in place of its logit.
const MASKED_LOGIT: f64 = -1e9;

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
        /// A constraint on the kernels.
        kernel_constraint: Option<Constraint> = None,
        /// A penalty on the biases.
        bias_regularizer: Option<Regularizer> = None,
        /// A constraint on the biases.
        bias_constraint: Option<Constraint> = None,
        /// Fixes what is dropped.
        seed: Option<u64> = None,
    }
    positional: 6,
    unimplemented: [attention_axes, flash_attention, activity_regularizer]
}

/// A matmul from some axes to others, which sees each group as one.
struct Projection {
    kernel: Variable,
    /// The kernel's shape as a matrix.
    matrix: Shape,
    bias: Option<Variable>,
}

impl Projection {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let y = x.matmul(&self.kernel.value()?.reshape_to(self.matrix)?)?;
        match &self.bias {
            Some(bias) => y + bias.value()?.flatten()?,
            None => Ok(y),
        }
    }
}

impl MultiHeadAttention {
    /// `names` are those of the kernel and of the bias.
    fn projection(
        &self,
        layer: &mut Builder,
        names: [&'static str; 2],
        from: &[usize],
        to: &[usize],
    ) -> Result<Projection> {
        let spec = Spec::new([from, to].concat(), DType::F32)?;
        let matrix = Shape::new([Shape::new(from)?.size(), Shape::new(to)?.size()])?;
        let kernel =
            self.kernel_initializer
                .variable_as(&layer.engine, spec, matrix, move |values| {
                    values.reshape_to(spec.shape)
                })?;
        let kernel = layer.add(
            names[0],
            kernel,
            Role::Trained(self.kernel_regularizer.clone()),
        )?;
        let kernel = layer.constrain(kernel, &self.kernel_constraint)?;
        let bias = self.use_bias.then(|| {
            layer.weight(
                names[1],
                to,
                &self.bias_initializer,
                &self.bias_regularizer,
                &self.bias_constraint,
            )
        });
        Ok(Projection {
            kernel,
            matrix,
            bias: bias.transpose()?,
        })
    }
}

impl Definition for MultiHeadAttention {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let heads = self.num_heads;
        let key_dim = self.key_dim;
        let value_dim = self.value_dim.unwrap_or(key_dim);
        let key_input = layer.inputs.len() - 1;
        let query_features = layer.size_in(0, -1)?;
        let key_features = layer.size_in(key_input, -1)?;
        let value_features = layer.size_in(1, -1)?;
        let output_shape = self.output_shape.unwrap_or([query_features]);

        let attention = Attention {
            query: self.projection(
                layer,
                ["query kernel", "query bias"],
                &[query_features],
                &[heads, key_dim],
            )?,
            key: self.projection(
                layer,
                ["key kernel", "key bias"],
                &[key_features],
                &[heads, key_dim],
            )?,
            value: self.projection(
                layer,
                ["value kernel", "value bias"],
                &[value_features],
                &[heads, value_dim],
            )?,
            output: self.projection(
                layer,
                ["output kernel", "output bias"],
                &[heads, value_dim],
                &output_shape,
            )?,
            stream: (self.dropout > 0.0)
                .then(|| layer.random_stream(self.seed))
                .transpose()?,
            heads,
            key_dim,
            dropout: self.dropout,
        };
        Ok(Box::new(move |call| attention.forward(call)))
    }
}

impl Stock for MultiHeadAttention {
    fn takes(&self) -> Takes {
        Takes::Attention
    }
}

/// The layer once it is built.
struct Attention {
    query: Projection,
    key: Projection,
    value: Projection,
    output: Projection,
    stream: Option<RandomStream>,
    heads: usize,
    key_dim: usize,
    dropout: f64,
}

impl Attention {
    fn forward(&self, call: &Call) -> Result<Vec<Tensor>> {
        let queries = &call.inputs[0];
        let values = &call.inputs[1];
        let keys = &call.inputs[call.inputs.len() - 1];
        let [q, v, k] = [queries, values, keys].map(Tensor::sizes);
        ensure!(
            [q, v, k]
                .iter()
                .all(|sizes| sizes.rank() == 3 && sizes.get(0).may_equal(&q.get(0)))
                && k.get(1).may_equal(&v.get(1)),
            Shape,
            "attention needs shapes [batch, steps, features] with as many keys as values, not \
             query {q}, value {v} and key {k}"
        );

        let scaled = self.split_heads(
            self.query
                .apply(queries)?
                .div(libm::sqrt(self.key_dim as f64))?,
        )?;
        let projected_keys = self.split_heads(self.key.apply(keys)?)?;
        let mut logits = scaled.apply_with(
            MatMul {
                transposed: [false, true],
            },
            &[&projected_keys],
        )?;
        let attention_mask = attention_mask(call, logits.sizes())?;
        if let Some(mask) = &attention_mask {
            logits = mask.select(logits, MASKED_LOGIT)?;
        }
        let mut scores = logits.softmax(-1)?;
        drop(logits);
        // Only on this path does Keras give a query that sees nothing zeros, rather than equal
        // scores.
        if let Some(mask) = attention_mask.filter(|_| self.dropout > 0.0 || call.switches.scores) {
            scores = mask.select(scores, 0)?;
        }

        let weights = match &self.stream {
            Some(stream) => drop_out(&scores, call, stream, self.dropout, scores.sizes())?,
            None => scores.clone(),
        };
        let mixed = weights
            .matmul(&self.split_heads(self.value.apply(values)?)?)?
            .permute([0, 2, 1, 3])?;
        let joined = mixed.reshape_to(q.with(2, mixed.sizes().product(2..4))?)?;
        let mut outputs = vec![self.output.apply(&joined)?.with_mask(queries.mask())];
        if call.switches.scores {
            outputs.push(scores);
        }
        Ok(outputs)
    }

    /// From `[batch, steps, heads * size]` to `[batch, heads, steps, size]`.
    fn split_heads(&self, x: Tensor) -> Result<Tensor> {
        let size = x.shape()[2] / self.heads;
        x.reshape_to(x.sizes().splice(2..3, [self.heads, size])?)?
            .permute([0, 2, 1, 3])
    }
}

/// Which keys each query may see, to broadcast against scores `[batch, heads, queries, keys]`.
fn attention_mask(call: &Call, scores: &Sizes) -> Result<Option<Tensor>> {
    let engine = call.inputs[0].engine();
    let mut masks = Vec::new();
    for (index, input) in call.inputs.iter().enumerate() {
        if let Some(mask) = input.mask() {
            let other_steps = if index == 0 { 3 } else { 2 };
            masks.push(mask.expand_dims(1)?.expand_dims(other_steps));
        }
    }
    if call.switches.causal {
        let query_steps = engine.count_to(scores.get(2))?.expand_dims(1)?;
        masks.push(query_steps.greater_equal(engine.count_to(scores.get(3))?));
    }
    if let Some(given) = call.mask {
        let mask = if given.rank() == 3 {
            given.expand_dims(1)?
        } else {
            given.clone()
        };
        let both = mask.sizes().broadcast(scores);
        ensure!(
            given.rank() >= 2
                && both.is_some_and(|both| both.is_ok_and(|both| both.may_equal(scores))),
            Shape,
            "the attention mask must broadcast to [batch, queries, keys], here {}, but has shape \
             {}",
            scores.without(1..2)?,
            given.shape()
        );
        masks.push(mask.astype(DType::Bool));
    }
    masks.into_iter().reduce(|a, b| a?.minimum(b?)).transpose()
}
