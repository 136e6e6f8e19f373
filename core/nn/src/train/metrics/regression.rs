//! Regression metrics that are not simply the mean of a loss.

use alloc::{vec, vec::Vec};

use super::{
    base::Metric,
    measure::{Measure, MetricInput, Sums, ratio},
};
use crate::{DType, Reduction, Result, Tensor, parallel::all_reduce};

class! {
    /// The root of the mean squared difference.
    pub RootMeanSquaredError: Metric () {}
    positional: 0, unimplemented: [dtype]
}

impl Measure for RootMeanSquaredError {
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
        let errors = batch.outputs.sub(batch.targets_like(batch.outputs)?)?;
        batch.mean_of(&errors.square()?)
    }

    fn result(&self, sums: &[Vec<f64>]) -> f64 {
        libm::sqrt(ratio(sums[0][0], sums[1][0]))
    }

    fn higher_is_better(&self) -> bool {
        false
    }
}

// The indices of R²'s sums, each of which has a value for each output.
const COUNT: usize = 0;
const TARGETS: usize = 1;
const SQUARED_TARGETS: usize = 2;
const SQUARED_ERRORS: usize = 3;
const CENTRE: usize = 4;

class! {
    /// The share of the targets' variance that the model explains, averaged over its outputs.
    pub R2Score: Metric () {}
    positional: 0, unimplemented: [dtype, class_aggregation, num_regressors]
}

impl Measure for R2Score {
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
        moments_by_output(batch)
    }

    fn result(&self, sums: &[Vec<f64>]) -> f64 {
        let score = |output: usize| {
            let [count, sum, squares, errors] =
                [COUNT, TARGETS, SQUARED_TARGETS, SQUARED_ERRORS].map(|which| sums[which][output]);
            let total_squares = squares - sum * sum / count;
            if errors == 0.0 {
                1.0
            } else if total_squares <= 0.0 {
                0.0
            } else {
                1.0 - errors / total_squares
            }
        };
        let outputs = sums[COUNT].len();
        (0..outputs).map(score).sum::<f64>() / outputs as f64
    }

    fn align(&self, sums: &mut Sums, earlier: &Sums) {
        for output in 0..sums[COUNT].len() {
            // If the earlier samples had no weight, their centre means nothing.
            if earlier[COUNT][output] != 0.0 {
                let [count, sum, centre] =
                    [COUNT, TARGETS, CENTRE].map(|which| sums[which][output]);
                let shift = centre - earlier[CENTRE][output];
                sums[TARGETS][output] += count * shift;
                sums[SQUARED_TARGETS][output] += shift * (2.0 * sum + count * shift);
                sums[CENTRE][output] = earlier[CENTRE][output];
            }
        }
    }
}

/// For each output: the count, the sums of the targets and of their squares, and the sum of the
/// squared errors. The targets are measured from the first batch's mean, so that a large mean does
/// not swamp their variance.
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

    // Under data parallelism the mean is all-reduced, so that every rank has the same centre.
    let global_count = all_reduce(count.clone())?;
    let mean_of = |terms: &Tensor| {
        all_reduce(weighted_sum(terms)?)? / global_count.select(&global_count, 1)?
    };
    let rough_mean = mean_of(&targets)?;
    // The correction makes the mean of constant targets exact, and so their variance exactly zero.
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
