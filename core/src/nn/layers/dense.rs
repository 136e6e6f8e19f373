//! The fully connected layer, and the layers that have nothing to learn or rearrange.

use super::kit::*;

class! {
    /// `activation(x @ kernel + bias)` over the last axis.
    pub Dense: Layer (
        /// The size of the output's last axis.
        units: usize => POSITIVE,
    ) {
        /// The function applied last.
        activation: Activation = Activation::Linear,
        /// Whether there is a bias.
        use_bias: bool = true,
        /// The kernel's first values.
        kernel_initializer: Initializer = GlorotUniform::new().into(),
        /// The bias's first values.
        bias_initializer: Initializer = Zeros::new().into(),
    }
    positional: 5,
    unimplemented: [kernel_regularizer, bias_regularizer, activity_regularizer, kernel_constraint, bias_constraint, lora_rank]
}

impl Definition for Dense {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let (inputs, activation) = (layer.size_of(-1)?, self.activation);
        let kernel = layer.weight("kernel", &[inputs, self.units], &self.kernel_initializer)?;
        let bias =
            self.use_bias.then(|| layer.weight("bias", &[self.units], &self.bias_initializer)).transpose()?;
        Ok(Box::new(move |x, _| activation.apply(&add_bias(x.matmul(&kernel.value()?)?, &bias)?)))
    }
}

class! {
    /// An activation function as a layer of its own.
    pub(super) ActivationLayer as "Activation": Layer (
        /// The function.
        activation: Activation,
    ) {}
    positional: 1, unimplemented: []
}

impl Definition for ActivationLayer {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let activation = self.activation;
        Ok(Box::new(move |x, _| activation.apply(x)))
    }
}

impl From<Activation> for Layer {
    fn from(activation: Activation) -> Self {
        ActivationLayer::new(activation).into()
    }
}

class! {
    /// Stands for the input in a functional model's list of layers.
    pub(crate) InputLayer: Layer () {}
    positional: 0, unimplemented: []
}

impl Definition for InputLayer {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        Ok(Box::new(|x, _| Ok(x.clone())))
    }
}
