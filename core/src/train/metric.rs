//! Metrics: numbers that are reported beside the loss and do not steer training.

use alloc::vec::Vec;

use super::{
    Loss,
    loss::{aligned, classes},
};
use crate::{
    Result, Tensor,
    config::{Setting, Value, choose},
};

/// Something to average over an epoch. Any [`Loss`] converts into one.
#[derive(Clone, Debug, PartialEq)]
pub struct Metric {
    name: &'static str,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// One of the three below, chosen by the loss and the shapes.
    Accuracy,
    Binary,
    Categorical,
    Sparse,
    Loss(Loss),
}

impl Metric {
    /// The share of right answers: yes-or-no ones for a single output or a binary cross-entropy,
    /// and otherwise the likeliest class against one-hot rows or class ids.
    #[allow(non_upper_case_globals)]
    pub const Accuracy: Self = Self { name: "accuracy", kind: Kind::Accuracy };

    /// Its key in logs and histories.
    pub fn name(&self) -> &str {
        self.name
    }

    /// Values whose mean is the metric.
    pub(super) fn values(&self, targets: &Tensor, outputs: &Tensor, loss: &Loss) -> Result<Tensor> {
        let (shape, given) = (outputs.shape(), targets.shape());
        let kind = match self.kind {
            Kind::Accuracy if shape.rank() < 2 || classes(shape) == 1 || loss.is_binary() => Kind::Binary,
            Kind::Accuracy if given == shape => Kind::Categorical,
            Kind::Accuracy => Kind::Sparse,
            kind => kind,
        };
        let like = |answers: &Tensor| {
            aligned(targets, answers.shape()).unwrap_or_else(|| {
                bail!(
                    Shape,
                    "{} needs targets of shape {}, but y has shape {given}",
                    self.name,
                    answers.shape()
                )
            })
        };
        match kind {
            Kind::Loss(loss) => loss.values(targets, outputs),
            Kind::Binary => outputs.greater(loss.threshold())?.equal(like(outputs)?),
            Kind::Categorical => outputs.argmax(-1)?.equal(like(outputs)?.argmax(-1)?),
            Kind::Accuracy | Kind::Sparse => {
                outputs.argmax(-1).and_then(|answers| answers.equal(like(&answers)?))
            }
        }
    }
}

impl From<Loss> for Metric {
    fn from(loss: Loss) -> Self {
        Self { name: loss.name(), kind: Kind::Loss(loss) }
    }
}

/// A name, which is also the key that it is logged under, or a loss.
impl Setting for Metric {
    fn from_value(value: &Value) -> Result<Self> {
        if let Some(&loss) = value.downcast::<Loss>() {
            return Ok(loss.into());
        }
        let (mse, mae) = (Loss::MeanSquaredError, Loss::MeanAbsoluteError);
        let losses = [
            mse,
            mae,
            Loss::BinaryCrossentropy,
            Loss::CategoricalCrossentropy,
            Loss::SparseCategoricalCrossentropy,
        ];
        let kinds = [
            ("accuracy", Kind::Accuracy),
            ("acc", Kind::Accuracy),
            ("binary_accuracy", Kind::Binary),
            ("categorical_accuracy", Kind::Categorical),
            ("sparse_categorical_accuracy", Kind::Sparse),
            ("mse", Kind::Loss(mse)),
            ("mae", Kind::Loss(mae)),
        ];
        let kinds = kinds.into_iter().chain(losses.map(|loss| (loss.name(), Kind::Loss(loss))));
        choose("metric", value, &kinds.map(|(name, kind)| (name, Self { name, kind })).collect::<Vec<_>>())
    }

    fn to_value(&self) -> Value {
        Value::Text(self.name().into())
    }
}
