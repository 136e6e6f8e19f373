//! A layer's weights, and those of the layers inside it.

use alloc::{
    collections::BTreeSet,
    format,
    string::{String, ToString},
    vec::Vec,
};

use super::{
    Body, Layer,
    builder::{OwnWeight, Role},
};
use crate::{
    Result, Tensor, Variable,
    collect::TryVec,
    ext::{EngineExt, VariableExt},
};

impl Layer {
    /// What it declared itself, in that order.
    pub(in crate::nn) fn own_weights(&self) -> &[OwnWeight] {
        self.built().map_or(&[], |(builder, _)| &builder.weights)
    }

    /// Every weight in Keras's order. Those of frozen layers count as statistics.
    fn all_weights(&self) -> Vec<OwnWeight> {
        let layers = self.flatten();
        let mut seen = BTreeSet::new();
        let mut all = Vec::new();
        for weight in layers.iter().flat_map(Self::own_weights) {
            seen.insert(weight.variable.identity());
        }
        seen.extend(
            layers
                .iter()
                .flat_map(Self::adapter_weights)
                .map(|it| it.identity()),
        );
        for layer in &layers {
            let first = all.len();
            let own = layer
                .own_weights()
                .iter()
                .filter(|it| matches!(it.role, Role::Trained(_) | Role::Statistic));
            // Keras lists a stock layer's statistics last.
            let is_custom = layer
                .built()
                .is_some_and(|(builder, _)| !builder.declared.is_empty());
            let is_last =
                |weight: &&OwnWeight| !is_custom && matches!(weight.role, Role::Statistic);
            all.extend(own.clone().filter(|weight| !is_last(weight)).cloned());
            all.extend(own.filter(is_last).cloned());

            // A variable that plain operations use belongs to their model, unless a layer has it.
            let loose = match &layer.0.body {
                Body::Network(network) => network.variables(),
                Body::Single { definition, .. } => definition.variables(),
            };
            let loose = loose.into_iter().filter(|it| seen.insert(it.identity()));
            for variable in loose.chain(layer.adapter_weights()) {
                all.push(OwnWeight {
                    name: "variable".into(),
                    role: Role::Trained(None),
                    variable,
                });
            }
            for OwnWeight { variable, role, .. } in &mut all[first..] {
                if !(layer.trainable() && variable.trainable() && variable.spec().dtype.is_float())
                {
                    *role = Role::Statistic;
                } else if matches!(role, Role::Statistic) {
                    *role = Role::Trained(None);
                }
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
        for OwnWeight { variable, role, .. } in self.flatten().iter().flat_map(Self::own_weights) {
            if matches!(role, Role::Hidden | Role::State) && variable.spec().dtype.is_float() {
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

    /// The regularizers' penalties on the weights that training changes.
    pub fn penalties(&self) -> Result<Vec<Tensor>> {
        let penalty = |weight: OwnWeight| match weight.role {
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
        for layer in self.flatten() {
            layer.0.trainable.set(trainable);
            for weight in layer
                .own_weights()
                .iter()
                .filter(|it| matches!(it.role, Role::Trained(_)))
            {
                weight.variable.set_trainable(trainable);
            }
        }
    }

    /// Has the stateful recurrent layers in it start their next batch from zeros.
    pub fn reset_states(&self) -> Result<()> {
        let layers = self.flatten();
        let mut states = layers
            .iter()
            .flat_map(Self::own_weights)
            .filter(|it| matches!(it.role, Role::State));
        states.try_for_each(|state| state.variable.fill(0.0))
    }

    /// The positions of its own random streams.
    pub(crate) fn random_states(&self) -> Vec<Variable> {
        let states = self
            .own_weights()
            .iter()
            .filter(|it| it.name == "random state");
        states.map(|state| state.variable.clone()).collect()
    }

    /// Whether it has a stateful recurrent layer.
    pub(crate) fn is_stateful(&self) -> bool {
        self.flatten()
            .iter()
            .flat_map(Self::own_weights)
            .any(|it| matches!(it.role, Role::State))
    }
}

pub(in crate::nn) fn count(weights: &[Variable]) -> usize {
    weights.iter().fold(0, |total, weight| {
        total.saturating_add(weight.shape().size())
    })
}
