//! Where PyTorch keeps each kind of weight, and how its axes and gates are ordered there.

use nnscript_core::nn::Layer;
use nnscript_core::{DType, Result, Tensor, Variable};

use super::{State, joined, mismatch};
use crate::names;

/// The `kernel` of `dense/kernel`.
fn role(weight: &Variable) -> String {
    weight
        .name()
        .and_then(|name| Some(name.rsplit_once('/')?.1.to_owned()))
        .unwrap_or_default()
}

/// A value for each of the layer's `weights`, except for those that the file lacks, which `state`
/// notes.
pub(super) fn convert(
    layer: &Layer,
    weights: &[Variable],
    module: &str,
    state: &mut State,
) -> Result<Vec<(Variable, Tensor)>> {
    let roles: Vec<_> = weights.iter().map(role).collect();
    let recurrent = weights
        .iter()
        .find(|weight| role(weight) == "recurrent_kernel");
    let mut values = Vec::new();
    for (index, (weight, role)) in weights.iter().zip(&roles).enumerate() {
        let is_repeat = roles[..index].contains(role);
        let mut source = Source {
            state,
            module,
            weight,
            keys: Vec::new(),
        };
        let value = match (role.as_str(), recurrent) {
            _ if is_repeat && layer.class_name() != "Bidirectional" => Err(no_counterpart(layer)),
            (_, Some(kernel)) => {
                source.recurrent(role, kernel.shape()[1] / kernel.shape()[0], is_repeat)
            }
            ("kernel", _) => source.kernel(layer.class_name().starts_with("Depthwise")),
            ("embeddings" | "gamma", _) => source.get("weight"),
            ("bias" | "beta", _) => source.get("bias"),
            ("moving_mean", _) => source.get("running_mean"),
            ("moving_variance", _) => source.get("running_var"),
            ("alpha", _) => source.slopes(),
            // A `Variable` of a custom layer is a bare `Parameter`.
            _ if layer.as_model().is_some() => source.get(""),
            _ if layer.class_name() == "MultiHeadAttention" => source.attention(role),
            _ => Err(no_counterpart(layer)),
        };
        match value? {
            Some(value) if value.shape() != weight.shape() => return Err(source.wrong_shape()),
            value => values.extend(value.map(|value| (weight.clone(), value))),
        }
    }
    Ok(values)
}

fn no_counterpart(layer: &Layer) -> nnscript_core::Error {
    mismatch(format!(
        "no one PyTorch module has the weights of this {}",
        layer.class_name()
    ))
    .with_help("build it from simpler layers, or map it to () to leave it as it is")
}

/// The search for one weight.
struct Source<'a> {
    state: &'a mut State,
    module: &'a str,
    weight: &'a Variable,
    /// What has been read for it, with the shapes.
    keys: Vec<String>,
}

impl Source<'_> {
    fn get(&mut self, name: &str) -> Result<Option<Tensor>> {
        let key = joined(self.module, name);
        let tensor = self.state.get(key.clone());
        self.keys.extend(
            tensor
                .iter()
                .map(|tensor| format!("{} of shape {}", names::quoted(&key), tensor.shape())),
        );
        tensor.map(|tensor| tensor.astype(DType::F32)).transpose()
    }

    fn wrong_shape(&self) -> nnscript_core::Error {
        let role = role(self.weight);
        let shape = self.weight.shape();
        mismatch(format!(
            "{} does not convert to its {role} of shape {shape}",
            self.keys.join(" with ")
        ))
    }

    /// The tensor `name` after `change`, which may fail only because of its shape.
    fn changed(
        &mut self,
        name: &str,
        change: impl FnOnce(Tensor) -> Result<Tensor>,
    ) -> Result<Option<Tensor>> {
        self.get(name)?
            .map(change)
            .transpose()
            .map_err(|_| self.wrong_shape())
    }

    /// `[outputs, inputs, window..]` becomes `[window.., inputs, outputs]`. A transposed
    /// convolution swaps the two in both frameworks.
    fn kernel(&mut self, is_depthwise: bool) -> Result<Option<Tensor>> {
        let shape = self.weight.shape();
        let window = &shape[..shape.rank() - 2];
        self.changed("weight", |kernel| {
            let kernel =
                kernel.permute(Vec::from_iter((2..kernel.rank() as isize).chain([1, 0])))?;
            let is_grouped = is_depthwise && kernel.shape().starts_with(&[window, &[1]].concat());
            if is_grouped {
                in_shape(&kernel, &shape)
            } else {
                Ok(kernel)
            }
        })
    }

    /// A `PReLU` has a slope for each channel, or one for all.
    fn slopes(&mut self) -> Result<Option<Tensor>> {
        let shape = self.weight.shape();
        self.changed("weight", |slopes| slopes.broadcast_to(shape))
    }

    /// The module `rnn:1` is the second of the stacked layers of `rnn`.
    fn recurrent(&mut self, role: &str, gates: usize, is_reverse: bool) -> Result<Option<Tensor>> {
        let level;
        (self.module, level) = self.module.rsplit_once(':').unwrap_or((self.module, "0"));
        let has_two_biases = self.weight.shape().rank() == 2;
        let mut get = |name: &str| {
            self.changed(
                &format!(
                    "{name}_l{level}{}",
                    if is_reverse { "_reverse" } else { "" }
                ),
                |tensor| {
                    // A GRU's gates are reset, update and candidate there, and update, reset and
                    // candidate here.
                    let units = tensor.shape().first().map_or(0, |rows| rows / 3) as isize;
                    let parts = || {
                        [
                            tensor.slice(0, units..2 * units),
                            tensor.slice(0, ..units),
                            tensor.slice(0, 2 * units..),
                        ]
                    };
                    if gates == 3 {
                        Tensor::concatenate(&parts().into_iter().collect::<Result<Vec<_>>>()?, 0)
                    } else {
                        Ok(tensor)
                    }?
                    .transpose()
                },
            )
        };
        let (of_input, of_state) = match role {
            "kernel" => return get("weight_ih"),
            "recurrent_kernel" => return get("weight_hh"),
            _ => (get("bias_ih")?, get("bias_hh")?),
        };
        if gates == 3 && !has_two_biases {
            return Err(mismatch("PyTorch's GRU applies its reset gate last".into())
                .with_help("leave reset_after true"));
        }
        let both = of_input
            .zip(of_state)
            .map(|(a, b)| Tensor::stack(&[a, b], 0));
        let bias = both.map(|both| {
            if has_two_biases {
                both
            } else {
                both?.reduce(nnscript_core::Reduction::Sum, [0], false)
            }
        });
        bias.transpose().map_err(|_| self.wrong_shape())
    }

    fn attention(&mut self, role: &str) -> Result<Option<Tensor>> {
        let (part, kind) = role.split_once(' ').unwrap_or_default();
        let shape = self.weight.shape();
        let kind = if kind == "kernel" { "weight" } else { "bias" };
        let apart = format!("{}_proj_{kind}", part.get(..1).unwrap_or_default());
        // The three projections are stacked, unless the keys or the values have a size of their
        // own.
        let (name, third) = match ["query", "key", "value"]
            .iter()
            .position(|&other| other == part)
        {
            None => (format!("out_proj.{kind}"), None),
            Some(_)
                if self
                    .state
                    .tensors
                    .contains_key(&joined(self.module, &apart)) =>
            {
                (apart, None)
            }
            Some(third) => (format!("in_proj_{kind}"), Some(third as isize)),
        };
        let outputs = if part == "output" {
            shape[shape.rank() - 1]
        } else {
            shape[shape.rank() - 2..].iter().product()
        };
        self.changed(&name, |all| {
            let rows = all.shape().first().map_or(0, |rows| rows / 3) as isize;
            let own = third
                .map_or(Ok(all.clone()), |third| {
                    all.slice(0, third * rows..(third + 1) * rows)
                })?
                .transpose()?;
            if own.shape().last() == Some(&outputs) {
                in_shape(&own, &shape)
            } else {
                Ok(own)
            }
        })
    }
}

fn in_shape(tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
    tensor.reshape(Vec::from_iter(shape.iter().map(|&size| size as isize)))
}
