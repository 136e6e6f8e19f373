//! The list of every class. This is the only part of `config` that depends on `nn` and `train`.

use super::{Class, Family};
use crate::{
    nn::{Initializer, Layer, Regularizer},
    train::{Loss, Metric, Monitor, Optimizer, Schedule},
};

/// Every class there is, family by family.
pub fn classes() -> impl Iterator<Item = &'static Class> {
    let of_models = [Layer::CLASSES, Initializer::CLASSES, Regularizer::CLASSES];
    let of_training = [
        Optimizer::CLASSES,
        Schedule::CLASSES,
        Loss::CLASSES,
        Metric::CLASSES,
        Monitor::CLASSES,
    ];
    of_models.into_iter().chain(of_training).flatten()
}
