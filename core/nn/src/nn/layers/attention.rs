//! Attention with learned projections and several heads.

use super::{kit::*, noise::drop_out};
use crate::{RandomStream, op::MatMul, ops::repeat};

/// What a key that a query may not see gets in place of its logit.
pub(super) const MASKED_LOGIT: f64 = -1e9;

/// `class!` for attention with projections. Its own options come first.
macro_rules! projecting_class {
    (
        $(#[doc = $doc:literal])+
        $type:ident ($($required:tt)*) { $($options:tt)* }
        positional: $positional:literal, unimplemented: $unimplemented:tt
    ) => {
        class! {
            $(#[doc = $doc])+
            pub $type: Layer ($($required)*) {
                $($options)*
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
            positional: $positional, unimplemented: $unimplemented
        }

        impl $type {
            fn common(&self) -> Options<'_> {
                Options {
                    kernel_initializer: &self.kernel_initializer,
                    kernel_regularizer: &self.kernel_regularizer,
                    kernel_constraint: &self.kernel_constraint,
                    use_bias: self.use_bias,
                    bias_initializer: &self.bias_initializer,
                    bias_regularizer: &self.bias_regularizer,
                    bias_constraint: &self.bias_constraint,
                    dropout: self.dropout,
                    seed: self.seed,
                }
            }
        }

        impl Stock for $type {
            fn takes(&self) -> Takes {
                Takes::Attention
            }
        }
    };
}

projecting_class! {
    /// Lets each step of a query draw on the steps of a value, by its likeness to their keys. It is
    /// applied to a query, a value and perhaps a key, each of shape `[batch, steps, features]`.
    MultiHeadAttention (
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
    }
    positional: 6, unimplemented: [attention_axes, flash_attention, activity_regularizer]
}

impl Definition for MultiHeadAttention {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let heads = Heads {
            of_queries: self.num_heads,
            of_keys: self.num_heads,
            key_dim: self.key_dim,
            value_dim: self.value_dim.unwrap_or(self.key_dim),
        };
        self.common().build(layer, heads, self.output_shape)
    }
}

projecting_class! {
    /// `MultiHeadAttention` in which groups of query heads share a head of keys and values.
    GroupQueryAttention (
        /// The size of each head.
        head_dim: usize => POSITIVE,
        /// How many attentions run side by side.
        num_query_heads: usize => POSITIVE,
        /// The number of groups, which must divide that.
        num_key_value_heads: usize => POSITIVE,
    ) {
        /// The chance that a score is dropped.
        dropout: f64 = 0.0 => BELOW_ONE,
        /// Whether the projections have biases.
        use_bias: bool = true,
    }
    positional: 5, unimplemented: [sliding_window, flash_attention, activity_regularizer, use_gate]
}

impl Definition for GroupQueryAttention {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let heads = Heads {
            of_queries: self.num_query_heads,
            of_keys: self.num_key_value_heads,
            key_dim: self.head_dim,
            value_dim: self.head_dim,
        };
        ensure!(
            heads.of_queries.is_multiple_of(heads.of_keys),
            Argument,
            "{} heads of keys and values do not divide the {} of queries",
            heads.of_keys,
            heads.of_queries
        );
        self.common().build(layer, heads, None)
    }
}

#[derive(Clone, Copy)]
struct Heads {
    of_queries: usize,
    /// And of values.
    of_keys: usize,
    key_dim: usize,
    value_dim: usize,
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

/// The options that both classes have.
struct Options<'a> {
    kernel_initializer: &'a Initializer,
    kernel_regularizer: &'a Option<Regularizer>,
    kernel_constraint: &'a Option<Constraint>,
    use_bias: bool,
    bias_initializer: &'a Initializer,
    bias_regularizer: &'a Option<Regularizer>,
    bias_constraint: &'a Option<Constraint>,
    dropout: f64,
    seed: Option<u64>,
}

impl Options<'_> {
    /// `names` are those of the kernel and of the bias.
    fn projection(
        &self,
        layer: &mut Builder,
        names: [&'static str; 2],
        from: &[usize],
        to: &[usize],
    ) -> Result<Projection> {
        let shape = Shape::new([from, to].concat())?;
        let matrix = Shape::new([Shape::new(from)?.size(), Shape::new(to)?.size()])?;
        let kernel = layer.kernel(
            names[0],
            shape,
            matrix,
            self.kernel_initializer,
            self.kernel_regularizer,
        )?;
        let kernel = layer.constrain(kernel, self.kernel_constraint)?;
        let bias = self.use_bias.then(|| {
            layer.weight(
                names[1],
                to,
                self.bias_initializer,
                self.bias_regularizer,
                self.bias_constraint,
            )
        });
        Ok(Projection {
            kernel,
            matrix,
            bias: bias.transpose()?,
        })
    }

    fn build(
        &self,
        layer: &mut Builder,
        heads: Heads,
        output_shape: Option<[usize; 1]>,
    ) -> Result<Forward> {
        let Heads {
            of_queries,
            of_keys,
            key_dim,
            value_dim,
        } = heads;
        let key_input = layer.inputs.len() - 1;
        let query_features = layer.size_in(0, -1)?;
        let key_features = layer.size_in(key_input, -1)?;
        let value_features = layer.size_in(1, -1)?;
        let output_shape = output_shape.unwrap_or([query_features]);
        let attention = Attention {
            query: self.projection(
                layer,
                ["query kernel", "query bias"],
                &[query_features],
                &[of_queries, key_dim],
            )?,
            key: self.projection(
                layer,
                ["key kernel", "key bias"],
                &[key_features],
                &[of_keys, key_dim],
            )?,
            value: self.projection(
                layer,
                ["value kernel", "value bias"],
                &[value_features],
                &[of_keys, value_dim],
            )?,
            output: self.projection(
                layer,
                ["output kernel", "output bias"],
                &[of_queries, value_dim],
                &output_shape,
            )?,
            stream: (self.dropout > 0.0)
                .then(|| layer.random_stream(self.seed))
                .transpose()?,
            heads,
            dropout: self.dropout,
        };
        Ok(Box::new(move |call| attention.forward(call)))
    }
}

/// The layer once it is built.
struct Attention {
    query: Projection,
    key: Projection,
    value: Projection,
    output: Projection,
    stream: Option<RandomStream>,
    heads: Heads,
    dropout: f64,
}

impl Attention {
    fn forward(&self, call: &Call) -> Result<Vec<Tensor>> {
        let [queries, values, keys] = attention_inputs(call)?;
        let Heads {
            key_dim, value_dim, ..
        } = self.heads;

        let scaled = self.query.apply(queries)?.div(libm::sqrt(key_dim as f64))?;
        let scaled = self.split_heads(scaled, key_dim)?;
        let projected_keys = self.split_heads(self.key.apply(keys)?, key_dim)?;
        let mut logits = scaled.apply_with(
            MatMul {
                transposed: [false, true],
            },
            &[&projected_keys],
        )?;
        let attention_mask = attention_mask(call, call.inputs, logits.sizes())?;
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
            .matmul(&self.split_heads(self.value.apply(values)?, value_dim)?)?
            .permute([0, 2, 1, 3])?;
        let joined = mixed.reshape_to(queries.sizes().with(2, mixed.sizes().product(2..4))?)?;
        let mut outputs = vec![self.output.apply(&joined)?.with_mask(queries.mask())];
        if call.switches.scores {
            outputs.push(scores);
        }
        Ok(outputs)
    }

    /// From `[batch, steps, heads * size]` to `[batch, heads, steps, size]`, with a head for each of
    /// the queries'.
    fn split_heads(&self, x: Tensor, size: usize) -> Result<Tensor> {
        let heads = x.shape()[2] / size;
        let split = x
            .reshape_to(x.sizes().splice(2..3, [heads, size])?)?
            .permute([0, 2, 1, 3])?;
        match self.heads.of_queries / heads {
            1 => Ok(split),
            times => repeat(&split, times, 1),
        }
    }
}

/// The query, the value and the key, which is the value unless it is given.
pub(super) fn attention_inputs<'a>(call: &Call<'a>) -> Result<[&'a Tensor; 3]> {
    let inputs = [0, 1, call.inputs.len() - 1].map(|index| &call.inputs[index]);
    let [q, v, k] = inputs.map(Tensor::sizes);
    ensure!(
        [q, v, k]
            .iter()
            .all(|sizes| sizes.rank() == 3 && sizes.get(0).may_equal(&q.get(0)))
            && k.get(1).may_equal(&v.get(1)),
        Shape,
        "attention needs shapes [batch, steps, features] with as many keys as values, not query \
         {q}, value {v} and key {k}"
    );
    Ok(inputs)
}

/// Which keys each query may see, to broadcast against scores `[batch, heads, queries, keys]`.
pub(super) fn attention_mask(
    call: &Call,
    inputs: &[Tensor],
    scores: &Sizes,
) -> Result<Option<Tensor>> {
    let engine = call.inputs[0].engine();
    let mut masks = Vec::new();
    for (index, input) in inputs.iter().enumerate() {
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
