//! The recurrent layers, over sequences of shape `[batch, steps, features]`.

use super::{Recurrence, kit::*, recurrence::mask_of};
use crate::{nn::initializers::Orthogonal, op::Cell};

macro_rules! recurrent {
    (
        $doc:literal $type:ident $name:literal $cell:ident { $($options:tt)* } $positional:literal,
        |$it:pat_param| $rest:expr
    ) => {
        class! {
            #[doc = $doc]
            pub $type as $name: Layer (
                /// The size of the state and of the output.
                units: usize => POSITIVE,
            ) {
                /// The function that makes the state.
                activation: AnyActivation = Activation::Tanh.into(),
                $($options)*
                /// Whether there is a bias.
                use_bias: bool = true,
                /// The input kernel's first values.
                kernel_initializer: Initializer = GlorotUniform::new().into(),
                /// The recurrent kernel's first values.
                recurrent_initializer: Initializer = Orthogonal::new().into(),
                /// The bias's first values.
                bias_initializer: Initializer = Zeros::new().into(),
                /// A penalty on the input kernel.
                kernel_regularizer: Option<Regularizer> = None,
                /// A constraint on the input kernel.
                kernel_constraint: Option<Constraint> = None,
                /// A penalty on the recurrent kernel.
                recurrent_regularizer: Option<Regularizer> = None,
                /// A constraint on the recurrent kernel.
                recurrent_constraint: Option<Constraint> = None,
                /// A penalty on the bias.
                bias_regularizer: Option<Regularizer> = None,
                /// A constraint on the bias.
                bias_constraint: Option<Constraint> = None,
                /// The chance that an input feature is dropped for a whole sequence.
                dropout: f64 = 0.0 => BELOW_ONE,
                /// The same for the state.
                recurrent_dropout: f64 = 0.0 => BELOW_ONE,
                /// Fixes what is dropped.
                seed: Option<u64> = None,
                /// Whether the output has every step, or only the last.
                return_sequences: bool = false,
                /// Whether the last states follow as further outputs.
                return_state: bool = false,
                /// Whether the steps are read, and returned, last first.
                go_backwards: bool = false,
                /// Whether each batch starts from the states that the one before ended in. The
                /// `Input` then needs a `batch_size`.
                stateful: bool = false,
            }
            positional: $positional,
            unimplemented: [unroll, use_cudnn]
        }

        impl $type {
            fn settings(&self) -> Recurrence {
                let $it = self;
                let it = self.clone();
                let (recurrent_activation, unit_forget_bias, reset_after) = $rest;
                Recurrence {
                    cell: Cell::$cell,
                    units: it.units,
                    activations: [it.activation, recurrent_activation],
                    initializers: [
                        it.kernel_initializer,
                        it.recurrent_initializer,
                        it.bias_initializer,
                    ],
                    regularizers: [
                        it.kernel_regularizer,
                        it.recurrent_regularizer,
                        it.bias_regularizer,
                    ],
                    constraints: [it.kernel_constraint, it.recurrent_constraint, it.bias_constraint],
                    use_bias: it.use_bias,
                    unit_forget_bias,
                    reset_after,
                    dropout: [it.dropout, it.recurrent_dropout],
                    seed: it.seed,
                    return_sequences: it.return_sequences,
                    return_state: it.return_state,
                    go_backwards: it.go_backwards,
                    stateful: it.stateful,
                }
            }
        }

        impl Definition for $type {
            fn build(&self, layer: &mut Builder) -> Result<Forward> {
                let rnn = self.settings().build(layer)?;
                let sequences = self.return_sequences;
                Ok(Box::new(move |call| {
                    let mut outputs = rnn.run(call, &call.inputs[1..], false)?;
                    outputs[0] =
                        outputs[0].with_mask(mask_of(call)?.as_ref().filter(|_| sequences));
                    Ok(outputs)
                }))
            }
        }

        impl Stock for $type {
            fn takes(&self) -> Takes {
                Takes::Sequence { states: self.settings().states() }
            }

            fn recurrence(&self) -> Option<Recurrence> {
                Some(self.settings())
            }
        }
    };
}

recurrent!(
    " A recurrent layer whose state is `activation(x @ kernel + state @ recurrent_kernel + bias)`."
    SimpleRnn "SimpleRNN" Simple {} 6, |_| (Activation::Sigmoid.into(), false, false)
);

recurrent!(" The gated recurrent unit." Gru "GRU" Gru {
    /// The function of the gates.
    recurrent_activation: AnyActivation = Activation::Sigmoid.into(),
    /// Whether the reset gate applies after the recurrent product, or before.
    reset_after: bool = true,
} 3, |it| (it.recurrent_activation.clone(), false, it.reset_after));

recurrent!(" Long short-term memory. Its states are the output and the cell." Lstm "LSTM" Lstm {
    /// The function of the gates.
    recurrent_activation: AnyActivation = Activation::Sigmoid.into(),
    /// Whether the forget gate's bias starts at one.
    unit_forget_bias: bool = true,
} 3, |it| (it.recurrent_activation.clone(), it.unit_forget_bias, false));

choices! {
    /// How [`Bidirectional`] joins its two outputs.
    MergeMode "merge_mode" {
        /// Side by side.
        Concat "concat",
        /// Added.
        Sum "sum",
        /// Multiplied.
        Mul "mul",
        /// Averaged.
        Average "ave",
    }
}

class! {
    /// Runs a recurrent layer forwards and, with weights of its own, backwards.
    pub Bidirectional: Layer (
        /// The recurrent layer. Only its options are used.
        layer: Layer,
    ) {
        /// `"concat"`, `"sum"`, `"mul"`, `"ave"`, or none for two outputs.
        merge_mode: Option<MergeMode> = Some(MergeMode::Concat),
        /// Other options for the backward pass, with `go_backwards` set.
        backward_layer: Option<Layer> = None,
    }
    positional: 2, unimplemented: [weights]
}

impl Bidirectional {
    fn directions(&self) -> Result<[Recurrence; 2]> {
        let settings = |layer: &Layer| {
            let Some((definition, settings)) = layer
                .definition()
                .and_then(|it| Some((it, it.recurrence()?)))
            else {
                bail!(
                    Argument,
                    "Bidirectional needs a SimpleRNN, a GRU or an LSTM, not {layer:?}"
                )
            };
            definition.check().map(|()| settings)
        };
        let forward = settings(&self.layer)?;
        let backward = self.backward_layer.as_ref().map_or_else(
            || {
                Ok(Recurrence {
                    go_backwards: true,
                    ..forward.clone()
                })
            },
            settings,
        )?;
        let returns = |it: &Recurrence| (it.return_sequences, it.return_state);
        ensure!(
            !forward.go_backwards
                && backward.go_backwards
                && returns(&forward) == returns(&backward),
            Argument,
            "only the backward layer must have go_backwards, and both must agree on \
             return_sequences and return_state"
        );
        Ok([forward, backward])
    }
}

impl Definition for Bidirectional {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let [forward, backward] = self.directions()?;
        let mode = self.merge_mode;
        let sequences = forward.return_sequences;
        let states = forward.states();
        let forward = forward.build(layer)?;
        let backward = backward.build(layer)?;
        Ok(Box::new(move |call| {
            let (first, second) = call.inputs[1..].split_at(states.min(call.inputs.len() - 1));
            let ahead = forward.run(call, first, true)?;
            let back = backward.run(call, second, true)?;
            let a = ahead[0].clone();
            let b = if sequences {
                back[0].flip(1)?
            } else {
                back[0].clone()
            };
            let merged = match mode {
                None => vec![a, b],
                Some(MergeMode::Concat) => vec![Tensor::concatenate(&[a, b], -1)?],
                Some(MergeMode::Sum) => vec![a.add(b)?],
                Some(MergeMode::Mul) => vec![a.mul(b)?],
                Some(MergeMode::Average) => vec![a.add(b)?.div(2)?],
            };
            let mask = mask_of(call)?.filter(|_| sequences);
            Ok(merged
                .iter()
                .map(|y| y.with_mask(mask.as_ref()))
                .chain([&ahead[1..], &back[1..]].concat())
                .collect())
        }))
    }
}

impl Stock for Bidirectional {
    fn takes(&self) -> Takes {
        Takes::Sequence {
            states: self
                .directions()
                .iter()
                .flatten()
                .map(Recurrence::states)
                .sum(),
        }
    }
}
