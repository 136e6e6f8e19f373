//! A batch: inputs, targets and sample weights.

use alloc::{format, string::String, vec, vec::Vec};

use crate::{
    Result, Tensor,
    ext::{EngineExt, TensorExt},
};

/// Samples as tensors whose first axis counts them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Batch {
    /// One for each input of the model.
    pub inputs: Vec<Tensor>,
    /// One for each output that has a loss.
    pub targets: Vec<Tensor>,
    /// Sample weights: none, one tensor for all outputs, or one for each target.
    pub weights: Vec<Tensor>,
}

impl Batch {
    /// With no sample weights.
    pub fn new(inputs: &[Tensor], targets: &[Tensor]) -> Self {
        Self {
            inputs: inputs.into(),
            targets: targets.into(),
            weights: Vec::new(),
        }
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.inputs.iter().chain(&self.targets).chain(&self.weights)
    }

    /// Each tensor with its name in error messages, such as `x` or `y[1]`.
    fn named(&self) -> impl Iterator<Item = (String, &Tensor)> {
        let groups = [
            ("x", &self.inputs),
            ("y", &self.targets),
            ("sample_weight", &self.weights),
        ];
        groups.into_iter().flat_map(|(group, tensors)| {
            (0..).zip(tensors).map(move |(index, tensor)| {
                let name = if tensors.len() > 1 {
                    format!("{group}[{index}]")
                } else {
                    group.into()
                };
                (name, tensor)
            })
        })
    }

    /// The number of samples, which every tensor must agree on.
    pub(crate) fn count(&self) -> Result<usize> {
        let Some(x) = self.inputs.first() else {
            bail!(Argument, "the data has no inputs")
        };
        for (name, tensor) in self.named() {
            x.engine().check_owns(tensor.engine())?;
            tensor.check_has_values()?;
            ensure!(
                tensor.rank() > 0,
                Shape,
                "{name} is a single number, with no first axis to count the samples"
            );
            let first = x.shape();
            let other = tensor.shape();
            ensure!(
                first[0] == other[0],
                Shape,
                "x has {} samples but {name} has {}: their shapes are {first} and {other}",
                first[0],
                other[0];
                "give one row of each for each sample"
            );
        }
        ensure!(
            self.weights.len() <= 1 || self.weights.len() == self.targets.len(),
            Argument,
            "there are {} sample weights for {} targets",
            self.weights.len(),
            self.targets.len()
        );
        ensure!(
            x.shape()[0] > 0,
            Shape,
            "there are no samples: x has shape {}",
            x.shape()
        );
        ensure!(
            i32::try_from(x.shape()[0]).is_ok(),
            Shape,
            "at most {} samples can be batched, not {}",
            i32::MAX,
            x.shape()[0]
        );
        Ok(x.shape()[0])
    }

    pub(crate) fn check_finite(&self) -> Result<()> {
        self.named()
            .try_for_each(|(name, tensor)| crate::nn::check_finite(tensor, &name))
    }
}

impl From<(Tensor, Tensor)> for Batch {
    fn from((x, y): (Tensor, Tensor)) -> Self {
        Self {
            inputs: vec![x],
            targets: vec![y],
            weights: Vec::new(),
        }
    }
}
