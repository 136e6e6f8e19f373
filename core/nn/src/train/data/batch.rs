//! A batch: inputs, targets and sample weights.

use alloc::{format, string::String, vec, vec::Vec};

use crate::{
    DType, Result, Tensor,
    collect::TryVec,
    ext::{EngineExt, TensorExt},
    nn::Model,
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
    /// The name of each input, by which it is matched to the model's. With none, they go in order.
    pub input_names: Vec<String>,
}

impl Batch {
    /// With no sample weights.
    pub fn new(inputs: &[Tensor], targets: &[Tensor]) -> Self {
        Self {
            inputs: inputs.into(),
            targets: targets.into(),
            ..Self::default()
        }
    }

    /// For a model whose inputs have [names](crate::Engine::input_with). It takes those that it
    /// needs.
    pub fn named(inputs: &[(&str, Tensor)], targets: &[Tensor]) -> Self {
        Self {
            inputs: inputs.iter().map(|(_, tensor)| tensor.clone()).collect(),
            input_names: inputs.iter().map(|&(name, _)| name.into()).collect(),
            ..Self::new(&[], targets)
        }
    }

    /// With any named inputs in the order of `model`'s.
    pub fn ordered_for(mut self, model: &Model) -> Result<Self> {
        let given = core::mem::take(&mut self.input_names);
        if given.is_empty() {
            return Ok(self);
        }
        ensure!(
            given.len() == self.inputs.len(),
            Argument,
            "there are {} names for {} inputs",
            given.len(),
            self.inputs.len()
        );
        let mut ordered = Vec::new();
        for (index, wanted) in model.require_input_names()?.iter().enumerate() {
            let input = match given.iter().position(|name| name == wanted) {
                Some(place) => Some(Ok(self.inputs[place].clone())),
                None => ordered
                    .first()
                    .and_then(|first| model.default_input(index, first)),
            };
            let Some(input) = input else {
                bail!(
                    Argument,
                    "the model has an input named {wanted:?}, but the data has only {given:?}"
                );
            };
            ordered.push(input?);
        }
        self.inputs = ordered;
        Ok(self)
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.inputs.iter().chain(&self.targets).chain(&self.weights)
    }

    /// A batch like this one with other [`tensors`](Self::tensors).
    pub(crate) fn with_tensors(&self, tensors: &[Tensor]) -> Self {
        let (inputs, rest) = tensors.split_at(self.inputs.len());
        let (targets, weights) = rest.split_at(self.targets.len());
        Self {
            weights: weights.into(),
            input_names: self.input_names.clone(),
            ..Self::new(inputs, targets)
        }
    }

    /// The same with `change` made to each.
    pub(crate) fn try_map(&self, change: impl FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(self.with_tensors(&self.tensors().map(change).try_vec()?))
    }

    /// Each tensor with its name in error messages, such as `x` or `y[1]`.
    fn labelled(&self) -> impl Iterator<Item = (String, &Tensor)> {
        let groups = [
            ("x", &self.inputs),
            ("y", &self.targets),
            ("sample_weight", &self.weights),
        ];
        groups.into_iter().flat_map(move |(group, tensors)| {
            (0usize..).zip(tensors).map(move |(index, tensor)| {
                let name = if let Some(name) = self.input_names.get(index).filter(|_| group == "x")
                {
                    format!("x[{name:?}]")
                } else if tensors.len() > 1 {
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
        ensure!(
            self.inputs.first().is_none_or(|x| !x.engine().is_recording()),
            Argument,
            "predict, evaluate and fit cannot be recorded into a plan";
            "use the model's apply"
        );
        let mut numbers = self.tensors().filter(|tensor| tensor.as_strings().is_err());
        numbers.try_for_each(Tensor::check_has_values)?;
        self.count_rows()
    }

    pub(crate) fn has_strings(&self) -> bool {
        self.tensors().any(|tensor| tensor.dtype() == DType::String)
    }

    /// [`count`](Self::count) for tensors that may have no values.
    pub(crate) fn count_rows(&self) -> Result<usize> {
        let Some(x) = self.inputs.first() else {
            bail!(Argument, "the data has no inputs")
        };
        for (name, tensor) in self.labelled() {
            x.engine().check_owns(tensor.engine())?;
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
        self.labelled()
            .try_for_each(|(name, tensor)| crate::nn::check_finite(tensor, &name))
    }
}

impl From<(Tensor, Tensor)> for Batch {
    fn from((x, y): (Tensor, Tensor)) -> Self {
        Self {
            inputs: vec![x],
            targets: vec![y],
            ..Self::default()
        }
    }
}

/// What an iterator of batches may yield: a [`Batch`] or an `(x, y)`, or a `Result` of either.
pub trait IntoBatch {
    /// The batch.
    fn into_batch(self) -> Result<Batch>;
}

impl IntoBatch for Batch {
    fn into_batch(self) -> Result<Batch> {
        Ok(self)
    }
}

impl IntoBatch for (Tensor, Tensor) {
    fn into_batch(self) -> Result<Batch> {
        Ok(self.into())
    }
}

impl<B: IntoBatch> IntoBatch for Result<B> {
    fn into_batch(self) -> Result<Batch> {
        self?.into_batch()
    }
}
