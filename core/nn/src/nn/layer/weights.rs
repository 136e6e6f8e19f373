//! A layer's weights, and those of the layers inside it.

use alloc::{
    collections::BTreeSet,
    format,
    string::{String, ToString},
    vec::Vec,
};

use super::{
    Body, Layer,
    definition::{Role, Weight},
};
use crate::{
    Result, Tensor, Variable,
    collect::TryVec,
    ext::{EngineExt, VariableExt},
};

impl Layer {
    /// What it declared itself, in that order.
    pub(in crate::nn) fn own_weights(&self) -> &[Weight] {
        self.built().map_or(&[], |(builder, _)| &builder.weights)
    }

    /// Every weight in Keras's order. Those of frozen layers count as statistics.
    fn all_weights(&self) -> Vec<Weight> {
        let layers = self.flatten();
        let mut seen = BTreeSet::new();
        let mut all = Vec::new();
        for weight in layers.iter().flat_map(Self::own_weights) {
            seen.insert(weight.variable.identity());
        }
        for layer in &layers {
            let first = all.len();
            let own = layer.own_weights();
            all.extend(
                own.iter()
                    .filter(|weight| matches!(weight.role, Role::Trained(_)))
                    .cloned(),
            );
            all.extend(
                own.iter()
                    .filter(|weight| matches!(weight.role, Role::Statistic))
                    .cloned(),
            );
            if let Body::Network(network) = &layer.0.body {
                // A variable that plain operations use belongs to the model, unless a layer has it.
                for variable in network
                    .variables()
                    .into_iter()
                    .filter(|it| seen.insert(it.identity()))
                {
                    let role = if variable.spec().dtype.is_float() {
                        Role::Trained(None)
                    } else {
                        Role::Statistic
                    };
                    all.push(Weight {
                        name: "variable",
                        role,
                        variable,
                    });
                }
            }
            if !layer.trainable() {
                all[first..]
                    .iter_mut()
                    .for_each(|weight| weight.role = Role::Statistic);
            }
        }
        all
    }

    /// Its weights and those of the layers inside it, in Keras's order. None until it has seen an
    /// input.
    pub fn weights(&self) -> Vec<Variable> {
        self.all_weights()
            .into_iter()
            .map(|weight| weight.variable)
            .collect()
    }

    /// Its weights, and the constants that layers keep beside them, such as a mean that was given.
    pub(crate) fn weights_and_constants(&self) -> Vec<Variable> {
        let mut all = self.weights();
        for Weight { variable, role, .. } in self.flatten().iter().flat_map(Self::own_weights) {
            if matches!(role, Role::Hidden) && variable.spec().dtype.is_float() {
                all.push(variable.clone());
            }
        }
        all
    }

    /// The weights that training changes.
    pub fn trainable_weights(&self) -> Vec<Variable> {
        let trained = self
            .all_weights()
            .into_iter()
            .filter(|weight| matches!(weight.role, Role::Trained(_)));
        trained.map(|weight| weight.variable).collect()
    }

    /// The regularizers' penalties on the weights that training changes, for a loop of your own to
    /// add to its loss.
    pub fn penalties(&self) -> Result<Vec<Tensor>> {
        let penalty = |weight: Weight| match weight.role {
            Role::Trained(Some(regularizer)) => Some(
                weight
                    .variable
                    .value()
                    .and_then(|value| regularizer.penalty(&value)),
            ),
            _ => None,
        };
        self.all_weights().into_iter().filter_map(penalty).try_vec()
    }

    /// Copies of the weights.
    pub fn get_weights(&self) -> Result<Vec<Tensor>> {
        self.weights()
            .iter()
            .map(|weight| weight.value()?.stop_gradient())
            .try_vec()
    }

    /// Replaces the weights. If a shape is wrong, none is changed.
    pub fn set_weights(&self, values: &[Tensor]) -> Result<()> {
        let weights = self.weights();
        if weights.len() != values.len() {
            let shapes: Vec<String> = weights
                .iter()
                .map(|weight| weight.shape().to_string())
                .collect();
            let help = if shapes.is_empty() {
                "weights are made when a layer first sees an input".into()
            } else {
                format!("their shapes are {}", shapes.join(", "))
            };
            bail!(
                Shape,
                "{self:?} has {} weights, but got {}",
                weights.len(),
                values.len();
                "{help}"
            );
        }
        for (index, (weight, value)) in weights.iter().zip(values).enumerate() {
            ensure!(
                weight.shape() == value.shape(),
                Shape,
                "weight {index} is {weight:?}, but got shape {}",
                value.shape()
            );
            weight.engine().check_owns(value.engine())?;
        }
        weights
            .iter()
            .zip(values)
            .try_for_each(|(weight, value)| weight.assign(value))
    }

    /// The number of values in its weights.
    pub fn count_params(&self) -> usize {
        count(&self.weights())
    }

    /// Whether training may change its weights.
    pub fn trainable(&self) -> bool {
        self.0.trainable.get()
    }

    /// Freezes or thaws it and the layers inside it, from the next `fit` on.
    pub fn set_trainable(&self, trainable: bool) {
        self.flatten()
            .iter()
            .for_each(|layer| layer.0.trainable.set(trainable));
    }
}

pub(in crate::nn) fn count(weights: &[Variable]) -> usize {
    weights.iter().fold(0, |total, weight| {
        total.saturating_add(weight.shape().size())
    })
}
