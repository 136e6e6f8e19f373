//! Named numbers: for one moment, and over the epochs of a fit.

use alloc::{string::String, vec, vec::Vec};

/// The loss and the metrics at one moment, in the order that they were compiled.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Logs(Vec<(String, f64)>);

impl Logs {
    /// The number logged as `name`, such as `loss` or `val_accuracy`.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.iter()
            .find(|&(key, _)| key == name)
            .map(|(_, value)| value)
    }

    /// Every name with its number.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (&**name, *value))
    }

    pub(crate) fn set(&mut self, name: &str, value: f64) {
        match self.0.iter_mut().find(|(key, _)| key == name) {
            Some(entry) => entry.1 = value,
            None => self.0.push((name.into(), value)),
        }
    }
}

/// What [`fit`](crate::nn::Model::fit) logged: for each name, one number per epoch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History(pub(crate) Vec<(String, Vec<f64>)>);

impl History {
    /// The numbers logged as `name`.
    pub fn get(&self, name: &str) -> Option<&[f64]> {
        self.iter()
            .find(|&(key, _)| key == name)
            .map(|(_, values)| values)
    }

    /// The last epoch's number for `name`.
    pub fn last(&self, name: &str) -> Option<f64> {
        self.get(name)?.last().copied()
    }

    /// Every name with its numbers.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[f64])> {
        self.0.iter().map(|(name, values)| (&**name, &**values))
    }

    pub(crate) fn push(&mut self, logs: &Logs) {
        for (name, value) in logs.iter() {
            match self.0.iter_mut().find(|(key, _)| key == name) {
                Some(entry) => entry.1.push(value),
                None => self.0.push((name.into(), vec![value])),
            }
        }
    }
}

/// Whether a logged number is taken for a loss, as `val_loss` and `loss_critic` are.
pub(super) fn names_a_loss(name: &str) -> bool {
    name.split('_').any(|word| word == "loss")
}
