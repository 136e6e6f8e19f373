//! Scaled dot-product attention as one operation, so that its scores are never all in memory.

use alloc::{vec, vec::Vec};

use super::{rules::*, *};
use crate::shape::{Sizes, Spec};

/// `dropout(softmax(scale * q @ k.T)) @ v` for each head, over the keys that each query may see.
///
/// Inputs: queries `[batch, queries, heads, size]`, keys `[batch, keys, key heads, size]`, values
/// `[batch, keys, key heads, value size]`, a `bool` mask that broadcasts to `[batch, heads, queries,
/// keys]`, and for dropout an `int32` seed for each sample. The last two have the shape `[0]` if they
/// are left out. Consecutive heads share a key head.
///
/// Outputs: the result `[batch, queries, heads, value size]`, and the logarithm of each softmax's
/// denominator `[batch, queries, heads]`. A query that sees no key gives zeros and minus infinity.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// Whether query `i` sees no key after key `i`.
    pub causal: bool,
    /// What the dot products are multiplied by.
    pub scale: f64,
    /// The chance that a score is dropped.
    pub dropout: f64,
}

/// The sizes of an [`Attention`], for a kernel.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct AttentionSizes {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub size: usize,
    pub value_size: usize,
    /// If there is a mask, its steps between samples, heads, queries and keys.
    pub mask_steps: Option<[usize; 4]>,
}

impl AttentionSizes {
    /// From the inputs of an [`Attention`] or of its gradient.
    pub fn of(inputs: &[Spec]) -> Self {
        let [query, key, value, mask] = [0, 1, 2, 3].map(|input| inputs[input].shape);
        let step = |axis: usize| match mask[axis] {
            1 => 0,
            _ => mask[axis + 1..].iter().product(),
        };
        Self {
            batch: query[0],
            queries: query[1],
            keys: key[1],
            heads: query[2],
            key_heads: key[2],
            size: query[3],
            value_size: value[3],
            mask_steps: (mask.rank() == 4).then(|| [0, 1, 2, 3].map(step)),
        }
    }
}

impl Attention {
    const BLANK: Self = Self {
        causal: false,
        scale: 1.0,
        dropout: 0.0,
    };

    /// A score is dropped if its 32 random bits are below this.
    pub fn dropout_threshold(&self) -> u32 {
        (self.dropout * (1u64 << 32) as f64) as u32
    }
}

const OPERANDS: [Option<DType>; 8] = [
    F32,
    F32,
    F32,
    Some(DType::Bool),
    Some(DType::I32),
    F32,
    F32,
    F32,
];

impl Rules for Attention {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self::BLANK);
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "attention",
            operands: Operands::Each(&OPERANDS[..5]),
            execution: Execution::Kernel,
            activations: Activations::Made,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("causal", Attribute::Flag(&mut self.causal))?;
        visit("scale", Attribute::Number(&mut self.scale))?;
        visit("dropout", Attribute::Number(&mut self.dropout))
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let [q, k, v, mask, seeds] = [0, 1, 2, 3, 4].map(|input| &inputs[input].sizes);
        let has_heads = |sizes: &Sizes| {
            sizes.rank() == 4
                && (2..4).all(|axis| sizes.get(axis).fixed().is_some_and(|size| size > 0))
        };
        let fits = [q, k, v].into_iter().all(has_heads)
            && [k, v].iter().all(|sizes| sizes.get(0).may_equal(&q.get(0)))
            && k.get(1).may_equal(&v.get(1))
            && k.get(2) == v.get(2)
            && k.get(3) == q.get(3)
            && q.shape()[2].is_multiple_of(k.shape()[2]);
        ensure!(
            fits,
            Shape,
            "attention cannot take a query of shape {q}, a key of {k} and a value of {v}";
            "each is [batch, steps, heads, size], with as many keys as values, one size for queries and \
             keys, and heads of keys that divide those of the queries"
        );
        let scores = Sizes::new([q.get(0), q.get(2), q.get(1), k.get(1)])?;
        let spreads = |(own, full): (Size, Size)| own.fixed() == Some(1) || own.may_equal(&full);
        ensure!(
            is_absent(inputs[3])
                || (mask.rank() == 4 && mask.iter().zip(scores.iter()).all(spreads)),
            Shape,
            "the attention mask must broadcast to [batch, heads, queries, keys], here {scores}, but has \
             shape {mask}"
        );
        let has_seeds = seeds.rank() == 1 && seeds.get(0).may_equal(&q.get(0));
        ensure!(
            (0.0..1.0).contains(&self.dropout) && (self.dropout == 0.0 || has_seeds),
            Argument,
            "attention's dropout must be from 0 to below 1, with a seed for each sample, not {} with seeds \
             of shape {seeds}",
            self.dropout
        );
        Ok(vec![
            inputs[0].with_sizes(q.with(3, v.get(3))?),
            inputs[0].with_sizes(q.without(3..4)?),
        ])
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        if at.shared_tensors.get().is_none() {
            let of_result = at.grad()?;
            let mut centres = of_result
                .mul(&at.outputs[0])?
                .reduce(Reduction::Sum, [-1], false)?;
            if let Some(of_denominators) = &at.upstream[1] {
                centres = centres.sub(of_denominators)?;
            }
            let operands = at
                .inputs
                .iter()
                .chain([&of_result, &at.outputs[1], &centres]);
            let gradients = apply(
                of_result.engine(),
                AttentionGradient(*self),
                &Vec::from_iter(operands),
            )?;
            let _ = at.shared_tensors.set(gradients);
        }
        Ok(at
            .shared_tensors
            .get()
            .and_then(|all| all.get(input))
            .cloned())
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::RowByRow
    }
}

/// The gradients of an [`Attention`]'s queries, keys and values. It works the scores out again.
///
/// Inputs: that operation's five, its result's gradient, its second output, and the dot product of each
/// result with its gradient.
#[derive(Clone, Copy, Debug)]
pub struct AttentionGradient(pub Attention);

impl Rules for AttentionGradient {
    fn blanks(offer: &mut dyn FnMut(Self)) {
        offer(Self(Attention::BLANK));
    }

    fn signature(&self) -> Signature {
        Signature {
            name: "attention_gradient",
            operands: Operands::Each(&OPERANDS),
            ..self.0.signature()
        }
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        self.0.attributes(visit)
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let forward = self.0.outputs(inputs)?;
        let mut pairs = inputs[5..].iter().zip([0, 1, 1]);
        ensure!(
            pairs.all(|(input, output)| input.sizes.may_equal(&forward[output].sizes)),
            Shape,
            "the gradients do not belong to an attention whose result has shape {}",
            forward[0].sizes
        );
        Ok(inputs[..3].iter().copied().cloned().collect())
    }

    fn gradient(&self, _: &Backward, _: usize) -> Result<Option<Tensor>> {
        // Under a nested gradient, the backward pass uses a composed form and never this kernel.
        no_gradient("the gradient of attention")
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::RowByRow
    }
}
