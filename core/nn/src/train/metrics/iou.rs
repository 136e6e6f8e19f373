//! Intersection over union, which scores a segmentation.

use alloc::{vec, vec::Vec};

use super::{
    base::Metric,
    measure::{Measure, MetricInput, ratio},
};
use crate::{
    DType, Reduction, Result, Tensor,
    ext::TensorExt,
    op::{Function, Op, Unary},
    ops::bincount,
    train::loss::targets::aligned,
};

// The indices of the sums, each of which has a value for each class.
const INTERSECTION: usize = 0;
const PREDICTED: usize = 1;
const ACTUAL: usize = 2;

/// How the classes of IoU read their targets and outputs.
struct Reading {
    classes: usize,
    ignore_class: Option<i64>,
    /// For targets and for outputs, whether they are class ids. Otherwise `axis` has the classes.
    are_sparse: [bool; 2],
    axis: isize,
}

impl Reading {
    fn sums(&self, batch: &MetricInput, outputs: &Tensor) -> Result<Vec<Tensor>> {
        let ids = |x: &Tensor, is_sparse| {
            if is_sparse {
                x.astype(DType::I32)
            } else {
                x.argmax(self.axis)
            }
        };
        let predicted = ids(outputs, self.are_sparse[1])?;
        let actual = ids(batch.targets, self.are_sparse[0])?;
        let is_sigmoid = |op: &Op| matches!(op, Op::Elementwise(op) if op.function == Function::Unary(Unary::Sigmoid));
        let is_probability = self.are_sparse[1] && outputs.made_by(is_sigmoid).is_some();
        let Some(actual) = aligned(&actual, predicted.shape()).filter(|_| !is_probability) else {
            bail!(
                Shape,
                "the metric {} compares class ids, but has outputs of shape {} and targets of shape {}",
                batch.name,
                outputs.shape(),
                batch.targets.shape();
                "give it sparse_y_pred: false for a score for each class, and sparse_y_true: false for \
                 one-hot targets; BinaryIoU is for a sigmoid"
            );
        };
        let actual = actual?;

        // As in Keras, a pixel whose target or output is no class does not count.
        let is_class = |ids: &Tensor| {
            ids.greater_equal(0)?
                .minimum(ids.less(self.classes as i64)?)
        };
        let mut counts = is_class(&actual)?.minimum(is_class(&predicted)?)?;
        if let Some(ignored) = self.ignore_class {
            counts = counts.minimum(actual.not_equal(ignored)?)?;
        }
        // Each sample is counted apart, since a `float32` count stops growing at 2^24.
        let by_sample = |x: Tensor| x.reshape_keeping([None, Some(-1)]);
        let weights = batch.weights(&predicted)?.map(by_sample).transpose()?;
        let total = |is_counted: &Tensor, ids: &Tensor| {
            let ids = by_sample(is_counted.select(ids, -1)?)?;
            bincount(&ids, weights.as_ref(), self.classes)?.reduce(Reduction::Sum, [0], false)
        };
        Ok(vec![
            total(&counts.minimum(actual.equal(&predicted)?)?, &actual)?,
            total(&counts, &predicted)?,
            total(&counts, &actual)?,
        ])
    }
}

/// The mean over those of `classes` that occur. With `None`, that is over all.
fn mean_iou(sums: &[Vec<f64>], classes: Option<&[usize]>) -> f64 {
    let all = Vec::from_iter(0..sums[ACTUAL].len());
    let mut total = 0.0;
    let mut count = 0.0;
    for &class in classes.unwrap_or(&all) {
        let intersection = sums[INTERSECTION][class];
        let union = sums[PREDICTED][class] + sums[ACTUAL][class] - intersection;
        total += ratio(intersection, union);
        count += f64::from(union > 0.0);
    }
    ratio(total, count)
}

fn check_targets(classes: Option<&[usize]>, count: usize) -> Result<()> {
    ensure!(
        classes.is_none_or(|classes| !classes.is_empty() && classes.iter().all(|&class| class < count)),
        Argument,
        "target_class_ids must be some of the {count} classes, not {:?}",
        classes.unwrap_or_default()
    );
    Ok(())
}

macro_rules! iou {
    (
        $doc:literal $type:ident ($($required:tt)*) { $($options:tt)* } $positional:literal,
        sparse_y_pred: $sparse:literal, |$it:ident| $sparse_y_true:expr, $targets:expr
    ) => {
        class! {
            #[doc = $doc]
            pub $type: Metric (
                /// The number of classes.
                num_classes: usize => POSITIVE,
                $($required)*
            ) {
                /// A target, such as 255, that marks what does not count.
                ignore_class: Option<i64> = None,
                $($options)*
                /// Whether the outputs are class ids, rather than a score for each class.
                sparse_y_pred: bool = $sparse,
                /// The axis of the classes, where there is one.
                axis: isize = -1,
            }
            positional: $positional, unimplemented: [dtype]
        }

        impl Measure for $type {
            fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
                let $it = self;
                check_targets($targets, self.num_classes)?;
                let reading = Reading {
                    classes: self.num_classes,
                    ignore_class: self.ignore_class,
                    are_sparse: [$sparse_y_true, self.sparse_y_pred],
                    axis: self.axis,
                };
                reading.sums(batch, batch.outputs)
            }

            fn result(&self, sums: &[Vec<f64>]) -> f64 {
                let $it = self;
                mean_iou(sums, $targets)
            }
        }
    };
}

iou!(" For some classes, the mean of what targets and outputs share over what either has." IoU (
    /// Those classes.
    target_class_ids: Vec<usize>,
) {
    /// Whether the targets are class ids, rather than one-hot.
    sparse_y_true: bool = true,
} 2, sparse_y_pred: true, |it| it.sparse_y_true, Some(&it.target_class_ids));

iou!(" `IoU` of all the classes." MeanIoU () {
    /// Whether the targets are class ids, rather than one-hot.
    sparse_y_true: bool = true,
} 1, sparse_y_pred: true, |_it| _it.sparse_y_true, None);

iou!(" `IoU` with one-hot targets." OneHotIoU (
    /// The classes that count.
    target_class_ids: Vec<usize>,
) {} 2, sparse_y_pred: false, |it| false, Some(&it.target_class_ids));

iou!(" `MeanIoU` with one-hot targets." OneHotMeanIoU () {} 1, sparse_y_pred: false, |_it| false, None);

class! {
    /// `IoU` of a yes-or-no output.
    pub BinaryIoU: Metric () {
        /// The classes that count: 0, 1 or both.
        target_class_ids: Vec<usize> = vec![0, 1],
        /// The output from which the answer is yes.
        threshold: f64 = 0.5,
    }
    positional: 2, unimplemented: [dtype]
}

impl Measure for BinaryIoU {
    fn sums(&self, batch: &MetricInput) -> Result<Vec<Tensor>> {
        check_targets(Some(&self.target_class_ids), 2)?;
        let reading = Reading {
            classes: 2,
            ignore_class: None,
            are_sparse: [true; 2],
            axis: -1,
        };
        reading.sums(batch, &batch.outputs.greater_equal(self.threshold)?)
    }

    fn result(&self, sums: &[Vec<f64>]) -> f64 {
        mean_iou(sums, Some(&self.target_class_ids))
    }

    fn threshold(&self) -> Option<f64> {
        Some(self.threshold)
    }
}
