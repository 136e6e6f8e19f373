//! The classes of [`Metric`].

pub(super) mod accumulator;
mod accuracy;
pub(super) mod base;
mod confusion;
mod f_score;
mod iou;
pub(super) mod measure;
mod regression;
pub(super) mod state;
mod values;

pub use accuracy::{
    BinaryAccuracy, CategoricalAccuracy, SparseCategoricalAccuracy, SparseTopKCategoricalAccuracy,
    TopKCategoricalAccuracy,
};
use base::Metric;
pub use confusion::{
    Auc, Curve, FalseNegatives, FalsePositives, Precision, Recall, TrueNegatives, TruePositives,
};
pub use f_score::{Average, F1Score, FBetaScore};
pub use iou::{BinaryIoU, IoU, MeanIoU, OneHotIoU, OneHotMeanIoU};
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
    TruePositives "true_positives",
    FalsePositives "false_positives",
    TrueNegatives "true_negatives",
    FalseNegatives "false_negatives",
    F1Score "f1_score",
    FBetaScore "fbeta_score",
    IoU "io_u",
    MeanIoU "mean_io_u",
    BinaryIoU "binary_io_u",
    OneHotIoU "one_hot_io_u",
    OneHotMeanIoU "one_hot_mean_io_u",
    RootMeanSquaredError "root_mean_squared_error",
    R2Score "r2_score",
    Mean "mean",
    Sum "sum",
}
