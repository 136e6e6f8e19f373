//! The layers that are one learned matrix.

use super::kit::*;
use crate::{ext::VariableExt, nn::initializers::RandomUniform};

biased_class!(" `activation(x @ kernel + bias)` over the last axis." Dense (
    /// The size of the output's last axis.
    units: usize => POSITIVE,
) {
    /// The function applied last.
    activation: AnyActivation = Activation::Linear.into(),
    /// Whether there is a bias.
    use_bias: bool = true,
    /// The kernel's first values.
    kernel_initializer: Initializer = GlorotUniform::new().into(),
    /// A penalty on the kernel.
    kernel_regularizer: Option<Regularizer> = None,
    /// A constraint on the kernel.
    kernel_constraint: Option<Constraint> = None,
} 4, [lora_rank]);

impl Definition for Dense {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let shape = [layer.size_of(-1)?, self.units];
        let kernel = layer.matrix(
            "kernel",
            shape,
            &self.kernel_initializer,
            &self.kernel_regularizer,
            &self.kernel_constraint,
        )?;
        let kernel = layer.adaptable(kernel, 1)?;
        let finish = self.finish(layer, self.units)?;
        stepwise(move |x, _| finish(kernel.project(x)?))
    }
}

impl Stock for Dense {}

class! {
    /// Turns ids into learned vectors.
    pub Embedding: Layer (
        /// The number of ids: one more than the largest.
        input_dim: usize => POSITIVE,
        /// The size of a vector.
        output_dim: usize => POSITIVE,
    ) {
        /// The vectors' first values.
        embeddings_initializer: Initializer = RandomUniform::new().into(),
        /// A penalty on the vectors.
        embeddings_regularizer: Option<Regularizer> = None,
        /// A constraint on the vectors.
        embeddings_constraint: Option<Constraint> = None,
        /// Whether id 0 is padding, which later layers, the loss and the metrics skip.
        mask_zero: bool = false,
    }
    positional: 4, unimplemented: [input_length, weights, lora_rank]
}

impl Definition for Embedding {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let shape = [self.input_dim, self.output_dim];
        let mask_zero = self.mask_zero;
        let table = layer.matrix(
            "embeddings",
            shape,
            &self.embeddings_initializer,
            &self.embeddings_regularizer,
            &self.embeddings_constraint,
        )?;
        table.mark_as_table();
        Ok(Box::new(move |call| {
            let ids = &call.inputs[0];
            let mask = mask_zero.then(|| ids.not_equal(0)).transpose()?;
            let vectors = table.value()?.lookup(ids)?.astype(DType::F32)?;
            Ok(vec![vectors.with_mask(mask.as_ref())])
        }))
    }
}

impl Stock for Embedding {}
