//! The classes of [`Metric`].

pub(super) mod accumulator;
mod accuracy;
pub(super) mod base;
mod confusion;
pub(super) mod measure;
mod regression;
pub(super) mod state;
mod values;

pub use accuracy::{
    BinaryAccuracy, CategoricalAccuracy, SparseCategoricalAccuracy, SparseTopKCategoricalAccuracy,
    TopKCategoricalAccuracy,
};
use base::Metric;
pub use confusion::{Auc, Curve, Precision, Recall};
pub use regression::{R2Score, RootMeanSquaredError};
pub use values::{Mean, Sum};

use crate::config::{Alias, Class};

/// Lists the classes, each with its default key in the logs.
macro_rules! metrics {
    ($($type:ident $name:literal,)+) => {
        $(impl measure::LogName for $type {
            fn default_name(&self) -> &'static str {
                $name
            }
        })+

        const CLASSES: &[Class] = &[$($type::CLASS),+];
        const NAMES: &[Alias] = &[$(($name, &$type::CLASS)),+];
    };
}

metrics! {
    BinaryAccuracy "binary_accuracy",
    CategoricalAccuracy "categorical_accuracy",
    SparseCategoricalAccuracy "sparse_categorical_accuracy",
    TopKCategoricalAccuracy "top_k_categorical_accuracy",
    SparseTopKCategoricalAccuracy "sparse_top_k_categorical_accuracy",
    Precision "precision",
    Recall "recall",
    Auc "auc",
    RootMeanSquaredError "root_mean_squared_error",
    R2Score "r2_score",
    Mean "mean",
    Sum "sum",
}
