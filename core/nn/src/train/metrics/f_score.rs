//! The harmonic mean of precision and recall, for any number of classes.

use alloc::{vec, vec::Vec};

use super::{
    base::Metric,
    measure::{Measure, MetricInput, ratio},
};
use crate::{DType, Reduction, Result, Tensor, ext::TensorExt, train::loss::targets::classes};

// The indices of the sums, each of which has a value for each class.
const RIGHT: usize = 0;
const PREDICTED: usize = 1;
const ACTUAL: usize = 2;

choices! {
    /// How the classes' scores become one.
    Average "average" {
        /// The score of all their counts together.
        Micro "micro",
        /// Their mean.
        Macro "macro",
        /// Their mean, weighted by their numbers of targets.
        Weighted "weighted",
    }
}

macro_rules! f_score {
    ($doc:literal $type:ident { $($options:tt)* } $positional:literal, |$it:ident| $beta:expr) => {
        class! {
            #[doc = $doc]
            pub $type: Metric () {
                /// `"micro"`, `"macro"` or `"weighted"`. With none, `result` gives each class's
                /// score, and logs have their mean.
                average: Option<Average> = None,
                $($options)*
                /// The output above which a class is predicted. By default, only the largest is.
                threshold: Option<f64> = None => UP_TO_ONE,
            }
            positional: $positional, unimplemented: [dtype]
        }

        impl $type {
            fn recall_weight(&self) -> f64 {
                let $it = self;
                $beta * $beta
            }
        }

        impl Measure for $type {
            fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
                counts(batch, self.threshold)
            }

            fn result(&self, sums: &[Vec<f64>]) -> f64 {
                averaged(sums, self.recall_weight(), self.average.unwrap_or(Average::Macro))
            }

            fn by_class(&self, sums: &[Vec<f64>]) -> Option<Vec<f64>> {
                self.average.is_none().then(|| scores(sums, self.recall_weight()))
            }
        }
    };
}

f_score!(
    " The harmonic mean of precision and recall, for one-hot or multi-hot targets."
    F1Score {} 2, |_it| 1.0
);
f_score!(" `F1Score` with a choice of how much recall counts." FBetaScore {
    /// How many times more than precision.
    beta: f64 = 1.0 => POSITIVE,
} 3, |it| it.beta);

fn counts(batch: &MetricInput, threshold: Option<f64>) -> Result<Vec<Tensor>> {
    const TINY: f64 = 1e-9;

    let outputs = batch.outputs;
    let is_single = outputs.rank() < 2 || classes(outputs.shape()) == 1;
    let is_predicted = match threshold {
        Some(threshold) => outputs.greater(threshold)?,
        None if is_single => bail!(
            Argument,
            "the metric {} would take a single output for a yes every time",
            batch.name;
            "give it threshold: 0.5"
        ),
        None => {
            let is_largest =
                outputs.greater_equal(outputs.reduce(Reduction::Max, [-1], true)?)?;
            is_largest.minimum(outputs.abs()?.greater(TINY)?)?
        }
    };
    let targets = batch.targets_like(outputs)?.astype(DType::F32)?;
    let weights = batch.weights(&is_predicted)?;
    let total = |mut terms: Tensor| {
        if let Some(weights) = &weights {
            terms = terms.mul(weights)?;
        }
        let rows = if is_single {
            terms.reshape([-1, 1])?
        } else {
            terms.as_matrix()?
        };
        rows.reduce(Reduction::Sum, [0], false)
    };
    Ok(vec![
        total(targets.mul(&is_predicted)?)?,
        total(is_predicted.astype(DType::F32)?)?,
        total(targets)?,
    ])
}

/// `recall_weight` is beta squared.
fn score([right, predicted, actual]: [f64; 3], recall_weight: f64) -> f64 {
    ratio(
        (1.0 + recall_weight) * right,
        recall_weight * actual + predicted,
    )
}

fn scores(sums: &[Vec<f64>], recall_weight: f64) -> Vec<f64> {
    let of_class = |class| [RIGHT, PREDICTED, ACTUAL].map(|which| sums[which][class]);
    (0..sums[RIGHT].len())
        .map(|class| score(of_class(class), recall_weight))
        .collect()
}

fn averaged(sums: &[Vec<f64>], recall_weight: f64, average: Average) -> f64 {
    let total = |which: usize| sums[which].iter().sum();
    let scores = scores(sums, recall_weight);
    match average {
        Average::Micro => score([RIGHT, PREDICTED, ACTUAL].map(total), recall_weight),
        Average::Macro => scores.iter().sum::<f64>() / scores.len() as f64,
        Average::Weighted => {
            let weighted = scores
                .iter()
                .zip(&sums[ACTUAL])
                .map(|(score, count)| score * count);
            ratio(weighted.sum(), total(ACTUAL))
        }
    }
}
