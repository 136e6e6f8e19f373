//! Layers over sequences of shape `[batch, steps, ..]`.

use super::kit::*;
use crate::{DType, OPEN, Shape, Spec};

class! {
    /// Long short-term memory over sequences of shape `[batch, steps, features]`, from a zero state.
    pub Lstm as "LSTM": Layer (
        /// The size of the state and of the output.
        units: usize => POSITIVE,
    ) {
        /// Only `"tanh"` is implemented.
        activation: Activation = Activation::Tanh,
        /// Only `"sigmoid"` is implemented.
        recurrent_activation: Activation = Activation::Sigmoid,
        /// Whether there is a bias.
        use_bias: bool = true,
        /// The input kernel's first values.
        kernel_initializer: Initializer = GlorotUniform::new().into(),
        /// The recurrent kernel's first values.
        recurrent_initializer: Initializer = Orthogonal::new().into(),
        /// The bias's first values.
        bias_initializer: Initializer = Zeros::new().into(),
        /// Whether the forget gate's bias starts at one.
        unit_forget_bias: bool = true,
        /// Whether the output has every step, or only the last.
        return_sequences: bool = false,
        /// Whether the steps are read, and returned, last first.
        go_backwards: bool = false,
    }
    positional: 8,
    unimplemented: [
        dropout, recurrent_dropout, seed, return_state, stateful, unroll, use_cudnn,
        kernel_regularizer, recurrent_regularizer, bias_regularizer, activity_regularizer,
        kernel_constraint, recurrent_constraint, bias_constraint,
    ]
}

impl Definition for Lstm {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        ensure!(
            (self.activation, self.recurrent_activation) == (Activation::Tanh, Activation::Sigmoid),
            Argument,
            "an LSTM with activations other than tanh and sigmoid is not implemented"
        );
        layer.expect_axes(&["batch", "steps", "features"])?;
        let (features, gates) = (layer.size_of(-1)?, self.units.saturating_mul(4).min(OPEN - 1));
        let kernel = layer.weight("kernel", &[features, gates], &self.kernel_initializer)?;
        let recurrent =
            layer.weight("recurrent_kernel", &[self.units, gates], &self.recurrent_initializer)?;
        let bias = self.use_bias.then(|| self.bias(layer)).transpose()?;
        let Self { return_sequences, go_backwards, .. } = *self;
        Ok(Box::new(move |x, _| {
            let x = if go_backwards { x.flip(1)? } else { x.clone() };
            let states = add_bias(x.matmul(&kernel.value()?)?, &bias)?.lstm(&recurrent.value()?)?;
            if return_sequences { Ok(states) } else { states.index(1, -1) }
        }))
    }
}

impl Lstm {
    fn bias(&self, layer: &mut Builder) -> Result<Variable> {
        let (units, spec) = (self.units, Spec::new([4 * self.units], DType::F32)?);
        if !self.unit_forget_bias {
            return layer.weight("bias", &spec.shape, &self.bias_initializer);
        }
        let values = self.bias_initializer.seeded(&layer.engine)?;
        let bias = Variable::deferred(&layer.engine, spec, move |engine| {
            let forget_gate =
                engine.tensor_from_fn(spec.shape, DType::Bool, |i| f64::from(i / units == 1))?;
            forget_gate.select(1.0, values(engine, spec.shape)?)
        });
        Ok(layer.add("bias", bias, true))
    }
}

class! {
    /// Applies a layer to every step of a sequence, with the same weights.
    pub TimeDistributed: Layer (
        /// The layer, or a model.
        layer: Layer,
    ) {}
    positional: 1, unimplemented: []
}

impl Definition for TimeDistributed {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let (input, inner) = (layer.input, self.layer.clone());
        ensure!(input.rank() >= 3, Shape, "the input must have shape [batch, steps, ..], not {input}");
        layer.fix_rank();
        inner.build(&layer.engine, input.splice(0..2, &[OPEN])?)?;
        Ok(Box::new(move |x, mode| {
            let shape = x.shape();
            let y =
                inner.forward(&x.reshape_to(shape.splice(0..2, &[shape[0] * shape[1]])?)?, mode.training)?;
            y.reshape_to(Shape::new([&shape[..2], y.shape().get(1..).unwrap_or_default()].concat())?)
        }))
    }

    fn inner(&self) -> Option<&Layer> {
        Some(&self.layer)
    }
}
