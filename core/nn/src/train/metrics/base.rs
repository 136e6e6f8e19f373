//! [`Metric`]: a number that is reported beside the loss and does not affect training.

use alloc::{borrow::Cow, rc::Rc, string::String, vec, vec::Vec};
use core::fmt;

use super::{
    BinaryAccuracy, CategoricalAccuracy, SparseCategoricalAccuracy,
    measure::{DEFAULT_THRESHOLD, Measure, MetricInput, Sums, ratio},
};
use crate::{
    Engine, Result, Tensor,
    config::{Args, Class, Family, Parameter, Setting, Value, by_name, names::position},
    ext::TensorExt,
    nn::{Loader, Saver},
    train::loss::{Loss, SHORT_NAMES, targets::classes},
};

/// Something to measure over an epoch: any class in [`metrics`](super), or any [`Loss`].
#[derive(Clone)]
pub struct Metric {
    name: Cow<'static, str>,
    kind: Kind,
    /// Whether its model's loss says that the outputs are logits.
    outputs_are_logits: bool,
}

#[derive(Clone)]
enum Kind {
    /// Whichever accuracy suits the shapes.
    Accuracy,
    Class(Rc<dyn Measure>),
    Loss(Loss),
}

impl Metric {
    /// The share of right answers: yes-or-no ones for a single output, and otherwise the likeliest
    /// class against one-hot rows or class ids. Beside a loss with `from_logits`, a logit above
    /// zero is a yes.
    #[allow(non_upper_case_globals)]
    pub const Accuracy: Self = Self {
        name: Cow::Borrowed("accuracy"),
        kind: Kind::Accuracy,
        outputs_are_logits: false,
    };

    pub(crate) fn of(measure: impl Measure + 'static) -> Self {
        Self {
            name: measure.default_name().into(),
            kind: Kind::Class(Rc::new(measure)),
            outputs_are_logits: false,
        }
    }

    /// The mean of your own function of the targets and the outputs, recorded as a [`Loss::custom`]
    /// is.
    pub fn custom(
        name: &str,
        function: impl Fn(&Tensor, &Tensor) -> Result<Tensor> + 'static,
    ) -> Self {
        Self::from(Loss::custom(function)).named(name)
    }

    /// Its key in logs and histories.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The same metric under another key.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        Self {
            name: String::from(name).into(),
            ..self
        }
    }

    pub(crate) fn sums(
        &self,
        targets: &Tensor,
        outputs: &Tensor,
        weights: Option<&Tensor>,
        centre_on: &dyn Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let outputs = &outputs.upcast()?.with_mask(outputs.mask());
        let batch = &MetricInput {
            name: &self.name,
            targets,
            outputs,
            weights,
            centre_on,
        };
        let shape = outputs.shape();
        match &self.kind {
            Kind::Accuracy if shape.rank() < 2 || classes(shape) == 1 => {
                let threshold = if self.outputs_are_logits {
                    0.0
                } else {
                    DEFAULT_THRESHOLD
                };
                BinaryAccuracy::new().threshold(threshold).sums(batch)
            }
            Kind::Accuracy if targets.shape() == shape => CategoricalAccuracy::new().sums(batch),
            Kind::Accuracy => SparseCategoricalAccuracy::new().sums(batch),
            Kind::Class(measure) => measure.sums(batch),
            Kind::Loss(loss) if loss.is_negated() => {
                batch.mean_of(&loss.values(targets, outputs)?.neg()?)
            }
            Kind::Loss(loss) => batch.mean_of(&loss.values(targets, outputs)?),
        }
    }

    pub(crate) fn result(&self, sums: &[Vec<f64>]) -> f64 {
        if let Kind::Class(measure) = &self.kind {
            measure.result(sums)
        } else {
            ratio(sums[0][0], sums[1][0])
        }
    }

    pub(crate) fn by_class(&self, sums: &[Vec<f64>]) -> Option<Vec<f64>> {
        if let Kind::Class(measure) = &self.kind {
            measure.by_class(sums)
        } else {
            None
        }
    }

    pub(crate) fn align(&self, sums: &mut Sums, earlier: &Sums) {
        if let Kind::Class(measure) = &self.kind {
            measure.align(sums, earlier);
        }
    }

    /// The same metric, for an output that is trained with `loss`.
    pub(crate) fn paired_with(&self, loss: &Loss) -> Self {
        Self {
            outputs_are_logits: loss.takes_logits(),
            ..self.clone()
        }
    }

    /// A warning if `loss` takes logits and the metric's threshold is the one for probabilities.
    pub(crate) fn threshold_warning(&self, loss: &Loss) -> Option<String> {
        let Kind::Class(measure) = &self.kind else {
            return None;
        };
        if !loss.takes_logits() || measure.threshold() != Some(DEFAULT_THRESHOLD) {
            return None;
        }
        Some(alloc::format!(
            "the metric {:?} has a threshold of 0.5, but the loss says that the outputs are \
             logits; give it threshold: 0, or use \"accuracy\"",
            self.name
        ))
    }

    /// Which way the metric improves. It is unknown for a custom metric.
    pub(crate) fn higher_is_better(&self) -> Option<bool> {
        match &self.kind {
            Kind::Accuracy => Some(true),
            Kind::Class(measure) => measure.has_targets().then(|| measure.higher_is_better()),
            Kind::Loss(loss) => loss.recording().is_none().then(|| loss.is_negated()),
        }
    }

    pub(crate) fn for_model(&self, engine: &Engine, output: Option<&Tensor>) -> Result<Self> {
        match &self.kind {
            Kind::Loss(loss) => {
                loss.check_as_metric()?;
                Ok(Self {
                    kind: Kind::Loss(loss.for_model(engine, output)?),
                    ..self.clone()
                })
            }
            Kind::Class(measure) => measure.check().map(|()| self.clone()),
            Kind::Accuracy => Ok(self.clone()),
        }
    }

    /// Whether it compares outputs with targets, rather than adding up any values.
    pub(crate) fn has_targets(&self) -> bool {
        !matches!(&self.kind, Kind::Class(measure) if !measure.has_targets())
    }

    pub(crate) fn save(&self, saver: &mut Saver) -> Result<Value> {
        let what = if let Kind::Loss(loss) = &self.kind {
            ("loss", loss.save(saver)?)
        } else {
            ("metric", self.to_value())
        };
        Ok(Value::map([
            ("name", Value::Text(self.name().into())),
            what,
        ]))
    }

    pub(crate) fn load(saved: &Value, loader: &Loader) -> Result<Self> {
        let metric = match saved.get("loss") {
            Some(loss) => Self::from(Loss::load(loss, loader)?),
            None => saved.field("metric")?,
        };
        Ok(metric.named(&saved.field::<String>("name")?))
    }
}

impl From<Loss> for Metric {
    fn from(loss: Loss) -> Self {
        let name = match loss.key.as_deref() {
            Some(key) => Cow::Owned(key.into()),
            None => Cow::Borrowed(loss.name()),
        };
        Self {
            name,
            kind: Kind::Loss(loss),
            outputs_are_logits: false,
        }
    }
}

impl Family for Metric {
    const NAME: &'static str = "metric";
    const CLASSES: &'static [Class] = super::CLASSES;
    const COMMON: &'static [Parameter] = &[Parameter::common(
        "name",
        "Its key in logs and histories.",
        || Value::None,
    )];

    fn configure(self, args: &Args) -> Result<Self> {
        let Some(name) = args.optional::<Option<String>>("name")?.flatten() else {
            return Ok(self);
        };
        Ok(self.named(&name))
    }
}

/// An instance, a loss, or a name of either.
impl Setting for Metric {
    fn from_value(value: &Value) -> Result<Self> {
        let Value::Text(name) = value else {
            return match value.downcast::<Loss>() {
                Some(loss) => Ok(loss.clone().into()),
                None => by_name(value, &[]),
            };
        };
        let mut known = vec![("accuracy", None), ("acc", None)];
        for names in [SHORT_NAMES, Loss::NAMES, super::NAMES] {
            known.extend(names.iter().map(|&(name, class)| (name, Some(class))));
        }
        let index = position("metric", value, known.len(), &|index| known[index].0)?;
        let (usual, class) = known[index];
        let metric = match class {
            Some(class) => Self::from_value(&class.create(vec![], vec![])?)?,
            None => Self::Accuracy,
        };
        // Keras logs a metric under the spelling that named it. Spellings that it lacks get the
        // usual key.
        let is_class = Self::CLASSES
            .iter()
            .chain(Loss::CLASSES)
            .any(|class| class.name == name);
        let is_keras_spelling = is_class || name.eq_ignore_ascii_case(usual);
        Ok(metric.named(if is_keras_spelling { name } else { usual }))
    }

    fn to_value(&self) -> Value {
        match &self.kind {
            Kind::Accuracy => Value::Text("accuracy".into()),
            Kind::Class(measure) => measure.config(),
            Kind::Loss(loss) => loss.to_value(),
        }
    }
}

impl fmt::Debug for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Metric({:?})", self.name())
    }
}
