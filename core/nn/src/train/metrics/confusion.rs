//! Metrics of a binary classifier that are computed from its confusion matrix.

use alloc::{vec, vec::Vec};

use super::{
    base::Metric,
    measure::{DEFAULT_THRESHOLD, Measure, MetricInput, ratio},
};
use crate::{DType, Reduction, Result, Tensor, train::loss::targets::expect_probabilities};

// The indices of the sums that `confusion` returns. The first two have a value for each threshold.
const TRUE_POSITIVES: usize = 0;
const FALSE_POSITIVES: usize = 1;
const POSITIVES: usize = 2;
const NEGATIVES: usize = 3;

/// AUC's first threshold lies just below zero, so that the curve reaches its corner.
const LOWEST_THRESHOLD: f64 = -1e-7;

class! {
    /// The share of yes answers that are right.
    pub Precision: Metric () {
        /// The output above which the answer is yes. By default a half.
        thresholds: Option<f64> = None => UP_TO_ONE,
    }
    positional: 1, unimplemented: [dtype, top_k, class_id]
}

impl Measure for Precision {
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
        at_threshold(batch, self.thresholds)
    }

    fn result(&self, sums: &[Vec<f64>]) -> f64 {
        let true_positives = sums[TRUE_POSITIVES][0];
        ratio(true_positives, true_positives + sums[FALSE_POSITIVES][0])
    }
}

class! {
    /// The share of yes targets that are found.
    pub Recall: Metric () {
        /// The output above which the answer is yes. By default a half.
        thresholds: Option<f64> = None => UP_TO_ONE,
    }
    positional: 1, unimplemented: [dtype, top_k, class_id]
}

impl Measure for Recall {
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
        at_threshold(batch, self.thresholds)
    }

    fn result(&self, sums: &[Vec<f64>]) -> f64 {
        ratio(sums[TRUE_POSITIVES][0], sums[POSITIVES][0])
    }
}

/// Declares a metric that is one cell of the confusion matrix.
macro_rules! count {
    ($doc:literal $type:ident, higher_is_better: $higher:literal, |$sum:ident| $count:expr) => {
        class! {
            #[doc = $doc]
            pub $type: Metric () {
                /// The output above which the answer is yes. By default a half.
                thresholds: Option<f64> = None => UP_TO_ONE,
            }
            positional: 1, unimplemented: [dtype]
        }

        impl Measure for $type {
            fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
                at_threshold(batch, self.thresholds)
            }

            fn result(&self, sums: &[Vec<f64>]) -> f64 {
                let $sum = |which: usize| sums[which][0];
                $count
            }

            fn higher_is_better(&self) -> bool {
                $higher
            }
        }
    };
}

count!(
    " The number of yes answers that are right."
    TruePositives, higher_is_better: true, |sum| sum(TRUE_POSITIVES)
);
count!(
    " The number of yes answers that are wrong."
    FalsePositives, higher_is_better: false, |sum| sum(FALSE_POSITIVES)
);
count!(
    " The number of no answers that are right."
    TrueNegatives, higher_is_better: true, |sum| sum(NEGATIVES) - sum(FALSE_POSITIVES)
);
count!(
    " The number of no answers that are wrong."
    FalseNegatives, higher_is_better: false, |sum| sum(POSITIVES) - sum(TRUE_POSITIVES)
);

choices! {
    /// The curve that [`Auc`] measures the area under.
    Curve "curve" {
        /// True positives against false positives.
        Roc "ROC",
        /// Precision against recall.
        PrecisionRecall "PR",
    }
}

class! {
    /// The area under the ROC curve, or under that of precision against recall.
    pub Auc as "AUC": Metric () {
        /// The points on the curve.
        num_thresholds: usize = 200,
        /// `"ROC"` or `"PR"`.
        curve: Curve = Curve::Roc,
        /// Whether the model gives logits rather than probabilities.
        from_logits: bool = false,
    }
    positional: 2,
    unimplemented: [dtype, summation_method, thresholds, multi_label, num_labels, label_weights]
}

impl Measure for Auc {
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
        ensure!(
            self.num_thresholds > 1,
            Argument,
            "AUC's num_thresholds must be at least 2"
        );
        if !self.from_logits {
            expect_probabilities(
                batch.outputs,
                batch.name,
                "end the model with a sigmoid, or give the metric from_logits: true",
            )?;
        }
        let points = batch.outputs.engine().count_to(self.num_thresholds)?;
        let evenly_spaced = points.div((self.num_thresholds - 1) as f64)?;
        let thresholds = points.select(evenly_spaced, LOWEST_THRESHOLD)?;
        let probabilities = if self.from_logits {
            batch.outputs.sigmoid()?
        } else {
            batch.outputs.clone()
        };
        confusion(batch, &probabilities, &thresholds)
    }

    fn result(&self, sums: &[Vec<f64>]) -> f64 {
        (1..self.num_thresholds)
            .map(|point| self.area(sums, point))
            .sum()
    }
}

impl Auc {
    /// The area under the curve between a point and the one before it.
    fn area(&self, sums: &[Vec<f64>], point: usize) -> f64 {
        // True and false positives at the lower threshold, and then at the higher.
        let [tp, fp] = [TRUE_POSITIVES, FALSE_POSITIVES]
            .map(|which| [sums[which][point - 1], sums[which][point]]);
        let positives = sums[POSITIVES][0];
        if self.curve == Curve::Roc {
            let width = ratio(fp[0] - fp[1], sums[NEGATIVES][0]);
            let height = ratio((tp[0] + tp[1]) / 2.0, positives);
            return width * height;
        }
        // Davis and Goadrich's interpolation: the counts change linearly, and the precision does
        // not.
        let predicted = [tp[0] + fp[0], tp[1] + fp[1]];
        let gained = tp[0] - tp[1];
        let slope = ratio(gained, predicted[0] - predicted[1]);
        let intercept = tp[1] - slope * predicted[1];
        let log_ratio = if predicted[1] > 0.0 {
            libm::log(predicted[0] / predicted[1])
        } else {
            0.0
        };
        ratio(slope * (gained + intercept * log_ratio), positives)
    }
}

/// The weighted counts of true and false positives at each threshold, and of all positive and all
/// negative targets.
fn confusion(
    batch: &MetricInput,
    probabilities: &Tensor,
    thresholds: &Tensor,
) -> Result<Vec<Tensor>> {
    let is_positive = batch.targets_like(probabilities)?.not_equal(0)?;
    let weights = match batch.weights(probabilities)? {
        Some(weights) => weights.astype(DType::F32)?,
        None => probabilities.engine().scalar(1.0)?,
    };
    let predicted = probabilities.reshape([-1, 1])?.greater(thresholds)?;
    let positives = is_positive.select(&weights, 0)?.reshape([-1, 1])?;
    let negatives = is_positive.select(0, &weights)?.reshape([-1, 1])?;
    // A matmul would accumulate in float32, and lose count in a batch of millions of pixels.
    let count_predicted = |weights: &Tensor| {
        predicted
            .select(weights, 0)?
            .reduce(Reduction::Sum, [0], false)
    };
    Ok(vec![
        count_predicted(&positives)?,
        count_predicted(&negatives)?,
        positives.sum()?,
        negatives.sum()?,
    ])
}

fn at_threshold(batch: &MetricInput, threshold: Option<f64>) -> Result<Vec<Tensor>> {
    if threshold.is_none() {
        expect_probabilities(
            batch.outputs,
            batch.name,
            "end the model with a sigmoid, or for logits give the metric thresholds: 0",
        )?;
    }
    let threshold = batch
        .outputs
        .engine()
        .scalar(threshold.unwrap_or(DEFAULT_THRESHOLD))?;
    confusion(batch, batch.outputs, &threshold)
}
