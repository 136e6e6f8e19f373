//! Sorting measurements into bins.

use super::{super::kit::*, Adaptable, OutputMode, adaptable::table};
use crate::ops::searchsorted;

class! {
    /// Turns numbers into the ids of their bins, whose boundaries are given or learned by `adapt`.
    pub Discretization: Layer () {
        /// Where each bin but the first starts, in rising order.
        bin_boundaries: Adaptable<f64> = Adaptable::of(None),
        /// For `adapt`: the number of bins, which get equal shares of the data.
        num_bins: Option<usize> = None => POSITIVE,
        /// How far off, as a share of the data, a learned boundary may be.
        epsilon: f64 = 0.01 => POSITIVE,
        /// `"int"`, `"one_hot"`, `"multi_hot"` or `"count"`.
        output_mode: OutputMode = OutputMode::Int,
    }
    positional: 4, unimplemented: [sparse]
}

impl Definition for Discretization {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        ensure!(
            self.output_mode != OutputMode::TfIdf,
            Argument,
            "it has no output_mode \"tf_idf\""
        );
        ensure!(
            self.bin_boundaries
                .get()
                .is_none_or(|boundaries| boundaries.is_sorted()),
            Argument,
            "its bin_boundaries must be in rising order"
        );
        unmasked(|x, call| {
            let this: &Self = call.options();
            let Some(boundaries) = this.bin_boundaries.get() else {
                bail!(
                    Argument,
                    "it has no boundaries yet";
                    "give it bin_boundaries, or give it num_bins and call adapt first"
                );
            };
            let sorted = this.bin_boundaries.derived(|| {
                table(
                    x.engine(),
                    "bin boundaries",
                    DType::F32,
                    boundaries.to_vec(),
                )
            })?;
            let bins = searchsorted(&sorted.value()?, &x.astype(DType::F32)?, true)?;
            this.output_mode.encode(&bins, boundaries.len() + 1)
        })
    }
}

impl Stock for Discretization {
    fn adapt(&self, _: &Layer, batches: Batches) -> Result<()> {
        let Some(bins) = self.num_bins else {
            bail!(Argument, "it needs num_bins to learn its boundaries")
        };
        let mut summary = Summary::default();
        for batch in batches {
            summary.add(batch?.to_f64_vec()?, self.epsilon);
        }
        ensure!(
            !summary.0.is_empty(),
            Shape,
            "there are no samples to adapt to"
        );
        summary.compress(1.0 / bins as f64, bins);
        summary.0.pop();
        self.bin_boundaries
            .set(Some(summary.0.iter().map(|point| point.value).collect()));
        Ok(())
    }
}

/// Stands for `weight` values of the data that are at most `value`.
struct Point {
    value: f64,
    weight: f64,
}

/// Keras's sketch of a distribution, in rising order. It has about `1 / epsilon` points however much
/// data there is.
#[derive(Default)]
struct Summary(Vec<Point>);

impl Summary {
    fn add(&mut self, mut values: Vec<f64>, epsilon: f64) {
        values.sort_unstable_by(f64::total_cmp);
        let weight = (values.len() as f64 / (1.0 / epsilon)).max(1.0);
        let kept = values
            .into_iter()
            .skip((weight - 1.0) as usize)
            .step_by(weight as usize);
        self.0
            .splice(0..0, kept.map(|value| Point { value, weight }));
        self.0.sort_by(|a, b| a.value.total_cmp(&b.value));
        self.compress(epsilon, libm::ceil(1.0 / epsilon) as usize);
    }

    /// Leaves `count` points, each with this `share` of the weight, unless there are fewer.
    fn compress(&mut self, share: f64, count: usize) {
        if self.0.len() < count {
            return;
        }
        let mut total = 0.0;
        let cumulative = Vec::from_iter(self.0.iter().map(|point| {
            total += point.weight;
            total
        }));
        let mut earlier = 0.0;
        let point = |index: usize| {
            let wanted = (index as f64 * share * total).clamp(cumulative[0], total);
            let above = cumulative.partition_point(|&weight| weight < wanted);
            let upper = &self.0[above];
            let lower = &self.0[above.saturating_sub(1)];
            let short = if above == 0 {
                0.0
            } else {
                (cumulative[above] - wanted) / upper.weight
            };
            let value = upper.value - (upper.value - lower.value) * short;
            let weight = wanted - core::mem::replace(&mut earlier, wanted);
            Point {
                value: f64::from(value as f32),
                weight,
            }
        };
        self.0 = (1..=count).map(point).collect();
    }
}
