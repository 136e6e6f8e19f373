//! Attention with learned projections and several heads.

use super::{kit::*, noise::drop_out};
use crate::{
    RandomStream,
    nn::layer::kernel::Kernel,
    op,
    ops::{ANY_SEED, attend, repeat},
    parallel::draw_by_sample,
};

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
    kernel: Kernel,
    bias: Option<Variable>,
}

impl Projection {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let y = self.kernel.project(x)?;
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
            kernel: layer.adaptable(kernel, from.len())?,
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
        let by_head = |projection: &Projection, x: &Tensor| {
            let heads_and_size = &projection.kernel.variable.shape()[1..];
            projection
                .apply(x)?
                .reshape_to(x.sizes().splice(2..3, heads_and_size.iter().copied())?)
        };
        let operands = [
            by_head(&self.query, queries)?,
            by_head(&self.key, keys)?,
            by_head(&self.value, values)?,
        ];
        let (mixed, scores) = if call.switches.scores {
            let [mixed, scores] = self.mix_by_scores(call, &operands)?;
            (mixed, Some(scores))
        } else {
            (self.mix(call, &operands)?, None)
        };
        let joined = mixed.reshape_to(queries.sizes().with(2, mixed.sizes().product(2..4))?)?;
        let mut outputs = vec![self.output.apply(&joined)?.with_mask(queries.mask())];
        outputs.extend(scores);
        Ok(outputs)
    }

    /// The values that each query draws, as `[batch, queries, heads, size]`.
    fn mix(&self, call: &Call, [query, key, value]: &[Tensor; 3]) -> Result<Tensor> {
        let [batch, queries, heads] = [0, 1, 2].map(|axis| query.sizes().get(axis));
        let scores = Sizes::new([&batch, &heads, &queries, &key.sizes().get(1)])?;
        let mask = all_of(masks_of_keys(call, call.inputs, &scores)?)?;
        let seeds = match &self.stream {
            Some(stream) if call.context.training => {
                Some(draw_by_sample(stream, Sizes::new([batch])?, ANY_SEED)?)
            }
            _ => None,
        };
        let op = op::Attention {
            causal: call.switches.causal,
            scale: self.scale(),
            dropout: if seeds.is_some() { self.dropout } else { 0.0 },
        };
        let [mixed, log_denominators] = attend(op, [query, key, value], mask.as_ref(), seeds)?;

        // The queries' own mask is applied afterwards, since joined with the keys' it would be as large
        // as the scores.
        let mut conditions = Vec::new();
        if let Some(of_queries) = call.inputs[0].mask() {
            conditions.push(of_queries.expand_dims(-1)?);
        }
        if mask.is_some() {
            conditions.push(log_denominators.not_equal(f64::NEG_INFINITY)?);
        }
        let Some(sees_any) = all_of(conditions)? else {
            return Ok(mixed);
        };
        // Keras gives a query that sees nothing equal scores, unless the layer has dropout.
        let sees_any = sees_any.expand_dims(-1)?;
        if self.dropout > 0.0 {
            return sees_any.select(mixed, 0);
        }
        sees_any.select(
            mixed,
            self.for_each_query_head(&value.reduce(Reduction::Mean, [1], true)?)?,
        )
    }

    /// The same, and the scores `[batch, heads, queries, keys]`.
    fn mix_by_scores(&self, call: &Call, operands: &[Tensor; 3]) -> Result<[Tensor; 2]> {
        let [query, key, value] = operands
            .each_ref()
            .map(|x| self.for_each_query_head(x)?.permute([0, 2, 1, 3]));
        let against_keys = op::MatMul {
            transposed: [false, true],
        };
        let logits = query?
            .mul(self.scale())?
            .apply_with(against_keys, &[&key?])?;
        let scores = match attention_mask(call, call.inputs, logits.sizes())? {
            Some(mask) => mask.select(mask.select(logits, MASKED_LOGIT)?.softmax(-1)?, 0)?,
            None => logits.softmax(-1)?,
        };
        let weights = match &self.stream {
            Some(stream) => drop_out(&scores, call, stream, self.dropout, scores.sizes())?,
            None => scores.clone(),
        };
        Ok([weights.matmul(&value?)?.permute([0, 2, 1, 3])?, scores])
    }

    fn scale(&self) -> f64 {
        1.0 / libm::sqrt(self.heads.key_dim as f64)
    }

    /// `[batch, steps, heads, size]` with each head repeated for those of the queries that share it.
    fn for_each_query_head(&self, x: &Tensor) -> Result<Tensor> {
        match self.heads.of_queries / x.shape()[2] {
            1 => Ok(x.clone()),
            times => repeat(x, times, 2),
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
    let mut masks = masks_of_keys(call, inputs, scores)?;
    if let Some(of_queries) = inputs[0].mask() {
        masks.push(of_queries.expand_dims(1)?.expand_dims(3)?);
    }
    if call.switches.causal {
        let engine = inputs[0].engine();
        let query_steps = engine.count_to(scores.get(2))?.expand_dims(1)?;
        masks.push(query_steps.greater_equal(engine.count_to(scores.get(3))?)?);
    }
    all_of(masks)
}

/// The masks of the values and the keys, and the one that the caller gave, to broadcast against `scores`.
fn masks_of_keys(call: &Call, inputs: &[Tensor], scores: &Sizes) -> Result<Vec<Tensor>> {
    let mut masks = Vec::new();
    for mask in inputs[1..].iter().filter_map(Tensor::mask) {
        masks.push(mask.expand_dims(1)?.expand_dims(2)?);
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
        masks.push(mask.astype(DType::Bool)?);
    }
    Ok(masks)
}

fn all_of(masks: Vec<Tensor>) -> Result<Option<Tensor>> {
    masks
        .into_iter()
        .map(Ok)
        .reduce(|a, b| a?.minimum(b?))
        .transpose()
}
