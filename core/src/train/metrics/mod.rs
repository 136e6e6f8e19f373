//! The classes of [`Metric`].

pub(super) mod accumulator;
pub(super) mod base;
pub(super) mod measure;

use alloc::{vec, vec::Vec};

use base::Metric;
use measure::{Measure, MetricInput, Sums, ratio};

use super::loss::targets::{classes, expect_probabilities};
use crate::{DType, Reduction, Result, Tensor, config::{Alias, Class}};

/// Declares each class with its key in the logs, its sums, and any other methods of `Measure`.
macro_rules! metrics {
    ($($doc:literal $type:ident $class:literal $name:literal { $($options:tt)* } $positional:literal [$($unimplemented:ident),*]
        |$it:pat_param, $batch:ident| $sums:expr $(, $method:item)*;
    )+) => {
        $(class! {
            #[doc = $doc]
            pub $type as $class: Metric () { $($options)* }
            positional: $positional, unimplemented: [dtype $(, $unimplemented)*]
        }

        impl Measure for $type {
            fn default_name(&self) -> &'static str {
                $name
            }

            fn sums(&self, $batch: &MetricInput) -> Result<Vec<Tensor>> {
                let $it = self;
                $sums
            }

            $($method)*
        })+

        pub(crate) const CLASSES: &[Class] = &[$($type::CLASS),+];
        pub(crate) const NAMES: &[Alias] = &[$(($name, &$type::CLASS)),+];
    };
}

metrics! {
    " The share of yes-or-no outputs that are right." BinaryAccuracy "BinaryAccuracy" "binary_accuracy" {
        /// The output above which the answer is yes. For logits, use 0.
        threshold: f64 = 0.5,
    } 0 []
    |it, batch| {
        let right = batch.outputs.greater(it.threshold)?.equal(batch.targets_like(batch.outputs)?)?;
        batch.mean_of(&right)
    },
    fn threshold(&self) -> Option<f64> {
        Some(self.threshold)
    };

    " The share of rows whose likeliest class is the one-hot target's." CategoricalAccuracy "CategoricalAccuracy" "categorical_accuracy" {} 0 []
    |_, batch| batch.mean_of(&batch.outputs.argmax(-1)?.equal(batch.targets_like(batch.outputs)?.argmax(-1)?)?);

    " The share of rows whose likeliest class is the target id." SparseCategoricalAccuracy "SparseCategoricalAccuracy" "sparse_categorical_accuracy" {} 0 []
    |_, batch| batch.outputs.argmax(-1).and_then(|answers| batch.mean_of(&answers.equal(batch.targets_like(&answers)?)?));

    " The share of rows whose one-hot target is among the likeliest classes." TopKCategoricalAccuracy "TopKCategoricalAccuracy" "top_k_categorical_accuracy" {
        /// How many classes count.
        k: usize = 5 => POSITIVE,
    } 1 []
    |it, batch| among_the_top(batch, &batch.targets_like(batch.outputs)?.argmax(-1)?, it.k);

    " The share of rows whose target id is among the likeliest classes." SparseTopKCategoricalAccuracy "SparseTopKCategoricalAccuracy" "sparse_top_k_categorical_accuracy" {
        /// How many classes count.
        k: usize = 5 => POSITIVE,
    } 1 [from_sorted_ids]
    |it, batch| among_the_top(batch, &batch.targets_like(&batch.outputs.argmax(-1)?)?, it.k);

    " The share of yes answers that are right." Precision "Precision" "precision" {
        /// The output above which the answer is yes. By default a half.
        thresholds: Option<f64> = None => UP_TO_ONE,
    } 1 [top_k, class_id]
    |it, batch| at_threshold(batch, it.thresholds),
    fn result(&self, sums: &[Vec<f64>]) -> f64 {
        ratio(sums[0][0], sums[0][0] + sums[1][0])
    };

    " The share of yes targets that are found." Recall "Recall" "recall" {
        /// The output above which the answer is yes. By default a half.
        thresholds: Option<f64> = None => UP_TO_ONE,
    } 1 [top_k, class_id]
    |it, batch| at_threshold(batch, it.thresholds),
    fn result(&self, sums: &[Vec<f64>]) -> f64 {
        ratio(sums[0][0], sums[2][0])
    };

    " The area under the ROC curve, or under that of precision against recall." Auc "AUC" "auc" {
        /// The points on the curve.
        num_thresholds: usize = 200,
        /// `"ROC"` or `"PR"`.
        curve: Curve = Curve::Roc,
        /// Whether the model gives logits rather than probabilities.
        from_logits: bool = false,
    } 2 [summation_method, thresholds, multi_label, num_labels, label_weights]
    |it, batch| it.counts(batch),
    fn result(&self, sums: &[Vec<f64>]) -> f64 {
        (1..self.num_thresholds).map(|point| self.area(sums, point)).sum()
    };

    " The root of the mean squared difference." RootMeanSquaredError "RootMeanSquaredError" "root_mean_squared_error" {} 0 []
    |_, batch| batch.mean_of(&batch.outputs.sub(batch.targets_like(batch.outputs)?)?.square()?),
    fn result(&self, sums: &[Vec<f64>]) -> f64 {
        libm::sqrt(ratio(sums[0][0], sums[1][0]))
    },
    fn higher_is_better(&self) -> bool {
        false
    };

    " The share of the targets' variance that the model explains, averaged over its outputs." R2Score "R2Score" "r2_score" {} 0 [class_aggregation, num_regressors]
    |_, batch| moments_by_output(batch),
    fn result(&self, sums: &[Vec<f64>]) -> f64 {
        let score = |output: usize| {
            let [count, sum, squares, errors] = [0, 1, 2, 3].map(|which| sums[which][output]);
            let spread = squares - sum * sum / count;
            if errors == 0.0 { 1.0 } else if spread <= 0.0 { 0.0 } else { 1.0 - errors / spread }
        };
        (0..sums[0].len()).map(score).sum::<f64>() / sums[0].len() as f64
    },
    fn align(&self, sums: &mut Sums, earlier: &Sums) {
        for output in 0..sums[0].len() {
            // Sums over no weight have no centre to keep to.
            if earlier[0][output] != 0.0 {
                let [count, sum, centre] = [0, 1, 4].map(|which| sums[which][output]);
                let shift = centre - earlier[4][output];
                sums[1][output] += count * shift;
                sums[2][output] += shift * (2.0 * sum + count * shift);
                sums[4][output] = earlier[4][output];
            }
        }
    };
}

choices! {
    /// The curve that [`Auc`] measures the area under.
    Curve "curve" {
        /// True positives against false positives.
        Roc "ROC",
        /// Precision against recall.
        PrecisionRecall "PR",
    }
}

fn among_the_top(batch: &MetricInput, ids: &Tensor, k: usize) -> Result<Vec<Tensor>> {
    let over_classes = |x: Tensor, keepdims| x.reduce(Reduction::Sum, [-1], keepdims);
    let own = over_classes(ids.one_hot(classes(batch.outputs.shape()))?.select(batch.outputs, 0)?, true)?;
    batch.mean_of(&over_classes(batch.outputs.greater(own)?, false)?.less(k as f64)?)
}

/// For each threshold, the true and the false positives. Then all the positives, and all the negatives.
fn confusion(batch: &MetricInput, chances: &Tensor, thresholds: &Tensor) -> Result<Vec<Tensor>> {
    let truth = batch.targets_like(chances)?.not_equal(0)?;
    let weights = batch
        .weights(chances)?
        .map_or_else(|| chances.engine().scalar(1.0), |weights| weights.astype(DType::F32))?;
    let answers = chances.reshape([-1, 1])?.greater(thresholds)?;
    let yes = truth.select(&weights, 0)?.reshape([-1, 1])?;
    let no = truth.select(0, &weights)?.reshape([-1, 1])?;
    // A matmul would add in float32, and lose count in a batch of millions of pixels.
    let answered = |weights: &Tensor| answers.select(weights, 0)?.reduce(Reduction::Sum, [0], false);
    Ok(vec![answered(&yes)?, answered(&no)?, yes.sum()?, no.sum()?])
}

fn at_threshold(batch: &MetricInput, threshold: Option<f64>) -> Result<Vec<Tensor>> {
    if threshold.is_none() {
        expect_probabilities(
            batch.outputs,
            batch.name,
            "end the model with a sigmoid, or for logits give the metric thresholds: 0",
        )?;
    }
    confusion(batch, batch.outputs, &batch.outputs.engine().scalar(threshold.unwrap_or(0.5))?)
}

impl Auc {
    fn counts(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
        ensure!(self.num_thresholds > 1, Argument, "AUC's num_thresholds must be at least 2");
        if !self.from_logits {
            expect_probabilities(
                batch.outputs,
                batch.name,
                "end the model with a sigmoid, or give the metric from_logits: true",
            )?;
        }
        // The first lies just below zero, so that the curve reaches its corner.
        let points = batch.outputs.engine().count_to(self.num_thresholds)?;
        let thresholds = points.select(points.div((self.num_thresholds - 1) as f64)?, -1e-7)?;
        confusion(
            batch,
            &if self.from_logits { batch.outputs.sigmoid()? } else { batch.outputs.clone() },
            &thresholds,
        )
    }

    /// The area between a point and the one before it.
    fn area(&self, sums: &[Vec<f64>], point: usize) -> f64 {
        let ([right, wrong], positives) =
            ([0, 1].map(|which| [sums[which][point - 1], sums[which][point]]), sums[2][0]);
        if self.curve == Curve::Roc {
            return ratio(wrong[0] - wrong[1], sums[3][0]) * ratio((right[0] + right[1]) / 2.0, positives);
        }
        // Davis and Goadrich's interpolation, in which it is the counts that change linearly.
        let (answers, gained) = ([right[0] + wrong[0], right[1] + wrong[1]], right[0] - right[1]);
        let slope = ratio(gained, answers[0] - answers[1]);
        let growth = if answers[1] > 0.0 { libm::log(answers[0] / answers[1]) } else { 0.0 };
        ratio(slope * (gained + (right[1] - slope * answers[1]) * growth), positives)
    }
}

/// For each output: the count, the sums of the targets and of their squares, and the sum of the squared errors.
/// The targets are measured from the first batch's mean, so that a large mean does not swamp their spread.
fn moments_by_output(batch: &MetricInput) -> Result<Vec<Tensor>> {
    let outputs = batch.outputs;
    let targets = batch.targets_like(outputs)?.astype(DType::F32)?;
    let weights = match batch.weights(outputs)? {
        Some(weights) => weights.astype(DType::F32)?,
        None => outputs.engine().ones(outputs.shape(), DType::F32)?,
    };
    let rows = &outputs.axes()[..outputs.rank().max(2) - 1];
    let weighted_sum = |terms: &Tensor| terms.mul(&weights)?.reduce(Reduction::Sum, rows, false);
    let count = weights.reduce(Reduction::Sum, rows, false)?;

    let whole_count = count.clone().pooled()?;
    let mean_of = |terms: &Tensor| weighted_sum(terms)?.pooled()? / whole_count.select(&whole_count, 1)?;
    let rough_mean = mean_of(&targets)?;
    // The correction makes the mean of constant targets exact, and so their spread exactly zero.
    let centre = (batch.centre_on)(&rough_mean.add(mean_of(&targets.sub(&rough_mean)?)?)?)?;

    let centred = targets.sub(centre)?;
    let errors = outputs.sub(targets)?;
    Ok(vec![
        count,
        weighted_sum(&centred)?,
        weighted_sum(&centred.square()?)?,
        weighted_sum(&errors.square()?)?,
    ])
}
