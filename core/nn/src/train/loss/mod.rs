//! Losses: their options, their names and their stored form.

mod formulas;
pub(crate) mod targets;

use alloc::{borrow::Cow, boxed::Box, rc::Rc, string::String, vec, vec::Vec};
use core::{any::Any, cell::OnceCell, fmt};

use crate::{
    Engine, Result, Tensor,
    config::{
        AT_LEAST_ZERO, Alias, Args, Class, Described, Family, Given, OneOrMore, POSITIVE,
        Parameter, Setting, UP_TO_ONE, Value, by_name, choose,
    },
    nn::{Layer, Loader, Saver},
};

/// The function that training minimizes.
///
/// In `fit` and `evaluate`, a cross-entropy that follows a softmax or a sigmoid is computed from
/// the logits, so it stays accurate however confident the model is.
#[derive(Clone)]
pub struct Loss {
    kind: Kind,
    from_logits: bool,
    label_smoothing: f64,
    delta: f64,
    alpha: Alpha,
    gamma: f64,
    apply_class_balancing: bool,
    ignore_class: Option<i64>,
    axis: OneOrMore<isize>,
    custom: Option<Custom>,
    /// Its key in the logs when it serves as a metric.
    pub(crate) key: Option<Rc<str>>,
    reduction: LossReduction,
    /// For one that a script made: where it keeps its state when it serves as a metric outside a
    /// fit.
    pub(crate) metric_state: Option<Rc<OnceCell<Box<dyn Any>>>>,
}

/// How the losses of a batch's samples become one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LossReduction {
    /// Their weighted sum over their number.
    SumOverBatchSize,
    /// Their weighted sum.
    Sum,
    /// Their weighted sum over the sum of their weights.
    MeanWithSampleWeight,
    /// They stay as they are, each times its weight.
    None,
}

const REDUCTIONS: &[(&str, LossReduction)] = &[
    ("sum_over_batch_size", LossReduction::SumOverBatchSize),
    ("sum", LossReduction::Sum),
    (
        "mean_with_sample_weight",
        LossReduction::MeanWithSampleWeight,
    ),
    ("none", LossReduction::None),
    ("mean", LossReduction::SumOverBatchSize),
];

impl Setting for LossReduction {
    fn from_value(value: &Value) -> Result<Self> {
        match value {
            Value::None => Ok(Self::None),
            _ => choose("reduction", value, REDUCTIONS),
        }
    }

    fn to_value(&self) -> Value {
        Value::Text(REDUCTIONS[*self as usize].0.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Squared,
    Absolute,
    Percentage,
    Huber,
    Poisson,
    Divergence,
    Binary,
    Categorical,
    Sparse,
    Logarithmic,
    LogCosh,
    Cosine,
    Hinge,
    SquaredHinge,
    CategoricalHinge,
    BinaryFocal,
    CategoricalFocal,
    Dice,
    Custom,
}

/// A focal loss's weight: one for all classes, or one for each.
#[derive(Clone, Debug, PartialEq)]
struct Alpha(Cow<'static, [f64]>);

impl Alpha {
    const USUAL: Self = Self(Cow::Borrowed(&[0.25]));
}

impl Setting for Alpha {
    fn from_value(value: &Value) -> Result<Self> {
        match value {
            Value::List(_) => Vec::from_value(value).map(|each| Self(each.into())),
            _ => f64::from_value(value).map(|alpha| Self(vec![alpha].into())),
        }
    }

    fn to_value(&self) -> Value {
        OneOrMore(self.0.to_vec()).to_value()
    }
}

#[derive(Clone)]
enum Custom {
    Function(Rc<crate::config::Function>),
    /// One model's recording of it.
    Recorded(Layer),
}

/// Declares each loss as a constant of [`Loss`] for Rust, and as a class for scripts. An entry has
/// its class, its `Kind`, its name in logs, how many options can be positional, and its options.
macro_rules! losses {
    ($(
        $(#[doc = $doc:literal])+
        $type:ident $kind:ident $name:literal $positional:literal {$(
            #[doc = $option_doc:literal]
            $option:ident: $option_type:ty = $default:expr $(=> $rule:ident)?,
        )*}
    )+) => {
        #[allow(non_upper_case_globals)]
        impl Loss {
            $($(#[doc = $doc])+
            pub const $type: Self = Self::plain(Kind::$kind);)+

            pub(crate) const NAMES: &[Alias] = &[$(($name, &$type::CLASS)),+];

            /// Its name in Keras.
            pub fn name(&self) -> &'static str {
                match self.kind {
                    $(Kind::$kind => $name,)+
                    Kind::Custom => "custom",
                }
            }

            /// Whether its class has this option.
            fn has(&self, option: &str) -> bool {
                match self.kind {
                    $(Kind::$kind => $type::CLASS.parameters.iter().any(|it| it.name == option),)+
                    Kind::Custom => false,
                }
            }

            #[allow(clippy::clone_on_copy, reason = "only some options are Copy")]
            fn config(&self) -> Value {
                match self.kind {
                    $(Kind::$kind => $type {
                        $($option: self.$option.clone(),)*
                        reduction: self.reduction,
                    }.config(),)+
                    Kind::Custom => Value::object("a custom loss", self.clone()),
                }
            }
        }

        $(class! {
            $(#[doc = $doc])+
            $type: Loss () {
                $(#[doc = $option_doc] $option: $option_type = $default $(=> $rule)?,)*
                /// `"sum_over_batch_size"`, `"sum"`, `"mean_with_sample_weight"`, or `()` for a
                /// value for each sample.
                reduction: LossReduction = LossReduction::SumOverBatchSize,
            }
            positional: $positional, unimplemented: [axis, dtype]
        }

        impl Options for $type {
            fn loss(self) -> Loss {
                Loss { $($option: self.$option,)* reduction: self.reduction, ..Loss::$type }
            }
        })+

        impl Family for Loss {
            const NAME: &'static str = "loss";
            const CLASSES: &'static [Class] = &[$($type::CLASS),+];
            const COMMON: &'static [Parameter] = &[Parameter::common(
                "name",
                "Its key in logs and histories, as a metric.",
                || Value::None,
            )];

            fn configure(self, args: &Args) -> Result<Self> {
                let name = args.optional::<Option<String>>("name")?.flatten();
                Ok(Self { key: name.map(Rc::from), metric_state: Some(Rc::default()), ..self })
            }
        }
    };
}

trait Options {
    fn loss(self) -> Loss;
}

losses! {
    /// The mean squared difference, also named `"mse"`.
    MeanSquaredError Squared "mean_squared_error" 0 {}
    /// The mean absolute difference, also named `"mae"`.
    MeanAbsoluteError Absolute "mean_absolute_error" 0 {}
    /// The mean absolute difference in percent of the target, also named `"mape"`.
    MeanAbsolutePercentageError Percentage "mean_absolute_percentage_error" 0 {}
    /// Squared for small differences and absolute for large ones.
    Huber Huber "huber" 1 {
        /// The difference at which one becomes the other.
        delta: f64 = 1.0 => POSITIVE,
    }
    /// For counts, with the model giving their rate.
    Poisson Poisson "poisson" 0 {}
    /// How far the model's probabilities are from the targets'.
    KLDivergence Divergence "kl_divergence" 0 {}
    /// For independent yes-or-no outputs, with targets from 0 to 1.
    BinaryCrossentropy Binary "binary_crossentropy" 2 {
        /// Whether the model gives logits rather than probabilities.
        from_logits: bool = false,
        /// How far the targets are moved towards a half.
        label_smoothing: f64 = 0.0 => UP_TO_ONE,
    }
    /// For one class out of several, with one-hot targets.
    CategoricalCrossentropy Categorical "categorical_crossentropy" 2 {
        /// Whether the model gives logits rather than probabilities.
        from_logits: bool = false,
        /// How far the targets are moved towards equal chances.
        label_smoothing: f64 = 0.0 => UP_TO_ONE,
    }
    /// For one class out of several, with class ids as targets.
    SparseCategoricalCrossentropy Sparse "sparse_categorical_crossentropy" 2 {
        /// Whether the model gives logits rather than probabilities.
        from_logits: bool = false,
        /// A target, such as -1 or 255, that marks what does not count.
        ignore_class: Option<i64> = None,
    }
    /// `BinaryCrossentropy` that counts what is already nearly right for less.
    BinaryFocalCrossentropy BinaryFocal "binary_focal_crossentropy" 5 {
        /// Whether yes targets have the weight `alpha`, and no targets `1 - alpha`.
        apply_class_balancing: bool = false,
        /// That weight.
        alpha: Alpha = Alpha::USUAL => AT_LEAST_ZERO,
        /// Each term is scaled by its error to this power.
        gamma: f64 = 2.0 => AT_LEAST_ZERO,
        /// Whether the model gives logits rather than probabilities.
        from_logits: bool = false,
        /// How far the targets are moved towards a half.
        label_smoothing: f64 = 0.0 => UP_TO_ONE,
    }
    /// `CategoricalCrossentropy` that counts what is already nearly right for less.
    CategoricalFocalCrossentropy CategoricalFocal "categorical_focal_crossentropy" 4 {
        /// A weight for all classes, or an array with one for each.
        alpha: Alpha = Alpha::USUAL => AT_LEAST_ZERO,
        /// Each term is scaled by its error to this power.
        gamma: f64 = 2.0 => AT_LEAST_ZERO,
        /// Whether the model gives logits rather than probabilities.
        from_logits: bool = false,
        /// How far the targets are moved towards equal chances.
        label_smoothing: f64 = 0.0 => UP_TO_ONE,
    }
    /// The mean squared difference of `log(1 + x)`, also named `"msle"`.
    MeanSquaredLogarithmicError Logarithmic "mean_squared_logarithmic_error" 0 {}
    /// The mean of `log(cosh(difference))`, a smooth form of `Huber`.
    LogCosh LogCosh "log_cosh" 0 {}
    /// Minus the cosine of the angle between outputs and targets. As a metric, that cosine itself.
    CosineSimilarity Cosine "cosine_similarity" 1 {
        /// The axis of the vectors. By default the last.
        axis: OneOrMore<isize> = OneOrMore(Vec::new()),
    }
    /// The mean of `max(1 - target * output, 0)`, for targets of -1 and 1, or of 0 and 1.
    Hinge Hinge "hinge" 0 {}
    /// The same with each term squared.
    SquaredHinge SquaredHinge "squared_hinge" 0 {}
    /// How far the right class is from leading the others by one, with one-hot targets.
    CategoricalHinge CategoricalHinge "categorical_hinge" 0 {}
    /// One less the overlap of probabilities and targets, for segmentation.
    Dice Dice "dice" 0 {
        /// The axes that one overlap is taken over. By default all, with the batch's.
        axis: OneOrMore<isize> = OneOrMore(Vec::new()),
    }
}

impl Loss {
    const fn plain(kind: Kind) -> Self {
        Self {
            kind,
            from_logits: false,
            label_smoothing: 0.0,
            delta: 1.0,
            alpha: Alpha::USUAL,
            gamma: 2.0,
            apply_class_balancing: false,
            ignore_class: None,
            axis: OneOrMore(Vec::new()),
            custom: None,
            key: None,
            reduction: LossReduction::SumOverBatchSize,
            metric_state: None,
        }
    }

    /// Your own function of the targets and the outputs, which gives a value for each sample or one
    /// for the batch. Each model that is compiled with it calls it once and keeps only the
    /// operations.
    pub fn custom(function: impl Fn(&Tensor, &Tensor) -> Result<Tensor> + 'static) -> Self {
        let function = move |inputs: &[Tensor]| Ok(vec![function(&inputs[0], &inputs[1])?]);
        Self {
            custom: Some(Custom::Function(Rc::new(function))),
            ..Self::plain(Kind::Custom)
        }
    }

    /// Sets where the Huber loss turns from squared to absolute.
    #[must_use]
    pub fn delta(self, delta: f64) -> Self {
        Self { delta, ..self }
    }

    fn of(options: impl Options) -> Self {
        options.loss()
    }

    /// Says that the model gives logits rather than probabilities. Only for cross-entropies.
    #[must_use]
    #[allow(clippy::wrong_self_convention)]
    pub fn from_logits(self, from_logits: bool) -> Self {
        Self {
            from_logits,
            ..self
        }
    }

    /// Moves the targets this far towards equal chances. Only for binary and categorical
    /// cross-entropy.
    #[must_use]
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self {
            label_smoothing,
            ..self
        }
    }

    /// For a focal loss: a weight for all classes, or one for each.
    #[must_use]
    pub fn alpha(self, alpha: impl Given<OneOrMore<f64>>) -> Self {
        Self {
            alpha: Alpha(alpha.into_setting().0.into()),
            ..self
        }
    }

    /// For a focal loss: the power of its error that scales each term.
    #[must_use]
    pub fn gamma(self, gamma: f64) -> Self {
        Self { gamma, ..self }
    }

    /// For the binary focal loss: whether [`alpha`](Self::alpha) weights the two classes.
    #[must_use]
    pub fn apply_class_balancing(self, apply_class_balancing: bool) -> Self {
        Self {
            apply_class_balancing,
            ..self
        }
    }

    /// For the sparse cross-entropy: a target that marks what does not count.
    #[must_use]
    pub fn ignore_class(self, class: i64) -> Self {
        Self {
            ignore_class: Some(class),
            ..self
        }
    }

    /// For the cosine similarity and Dice: the axes that they sum over.
    #[must_use]
    pub fn axis(self, axis: impl Given<OneOrMore<isize>>) -> Self {
        Self {
            axis: axis.into_setting(),
            ..self
        }
    }

    /// Sets how the samples' losses become one number.
    #[must_use]
    pub fn reduction(self, reduction: LossReduction) -> Self {
        Self { reduction, ..self }
    }

    /// [`compute`](Self::compute) with a weight for each sample or each step.
    pub fn compute_weighted(
        &self,
        targets: &Tensor,
        outputs: &Tensor,
        weights: &Tensor,
    ) -> Result<Tensor> {
        self.weighted(targets, outputs, Some(weights))
    }

    /// The loss of a batch, for a training loop of your own. By default it is the samples' mean.
    pub fn compute(&self, targets: &Tensor, outputs: &Tensor) -> Result<Tensor> {
        self.weighted(targets, outputs, None)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let name = self.name();
        let changed = [
            ("from_logits", self.from_logits),
            ("label_smoothing", self.label_smoothing != 0.0),
            ("delta", self.delta != 1.0),
            ("alpha", self.alpha != Alpha::USUAL),
            ("gamma", self.gamma != 2.0),
            ("apply_class_balancing", self.apply_class_balancing),
            ("ignore_class", self.ignore_class.is_some()),
            ("axis", !self.axis.0.is_empty()),
        ];
        for (option, is_changed) in changed {
            ensure!(
                !is_changed || self.has(option),
                Argument,
                "{name} has no {option}"
            );
        }
        AT_LEAST_ZERO.check(name, "gamma", &Value::Float(self.gamma))?;
        POSITIVE.check(name, "delta", &Value::Float(self.delta))?;
        UP_TO_ONE.check(name, "label_smoothing", &Value::Float(self.label_smoothing))
    }

    /// Refuses a reduction, since a metric is always a mean over the samples.
    pub(crate) fn check_as_metric(&self) -> Result<()> {
        ensure!(
            self.reduction == LossReduction::SumOverBatchSize,
            Argument,
            "{} cannot have a reduction when it serves as a metric",
            self.name()
        );
        Ok(())
    }

    /// Whether its targets say which class each sample is in.
    pub(crate) fn classifies(&self) -> bool {
        self.is_binary()
            || matches!(
                self.kind,
                Kind::Categorical | Kind::CategoricalFocal | Kind::Sparse
            )
    }

    pub(crate) fn ignores(&self, target: f64) -> bool {
        self.ignore_class
            .is_some_and(|class| class as f64 == target)
    }

    /// Whether it is the negative of what its metric reports.
    pub(crate) fn is_negated(&self) -> bool {
        self.kind == Kind::Cosine
    }

    pub(crate) fn takes_logits(&self) -> bool {
        self.from_logits
    }

    pub(crate) fn is_binary(&self) -> bool {
        matches!(self.kind, Kind::Binary | Kind::BinaryFocal)
    }

    pub(crate) fn ignored_class(&self) -> Option<i64> {
        self.ignore_class
    }

    pub(crate) fn is_sparse(&self) -> bool {
        self.kind == Kind::Sparse
    }

    /// The loss as one model uses it. A custom loss is recorded for that model: now, if `output` is
    /// known and the function accepts targets of its shape, and otherwise at the first batch.
    pub(crate) fn for_model(&self, engine: &Engine, output: Option<&Tensor>) -> Result<Self> {
        self.check()?;
        ensure!(
            self.reduction != LossReduction::None,
            Argument,
            "{} has no reduction, so it does not give the one number that training needs",
            self.name();
            "leave the option out, or apply this loss inside a function of your own and reduce it \
             there"
        );
        let Some(Custom::Function(function)) = &self.custom else {
            return Ok(Self {
                metric_state: None,
                ..self.clone()
            });
        };
        let layer = Layer::objective(engine, function.clone());
        if let Some(output) = output {
            let _ = layer.apply_all(&[output.clone(), output.clone()], Default::default());
        }
        Ok(Self {
            custom: Some(Custom::Recorded(layer)),
            ..self.clone()
        })
    }

    pub(crate) fn recording(&self) -> Option<&Layer> {
        if let Some(Custom::Recorded(layer)) = &self.custom {
            Some(layer)
        } else {
            None
        }
    }

    pub(crate) fn save(&self, saver: &mut Saver) -> Result<Value> {
        match self.recording() {
            Some(layer) => {
                let mut saved = saver.layer(layer)?;
                if let Value::Map(entries) = &mut saved {
                    entries.push(("reduction".into(), self.reduction.to_value()));
                }
                Ok(saved)
            }
            None => Ok(self.config()),
        }
    }

    pub(crate) fn load(saved: &Value, loader: &Loader) -> Result<Self> {
        let Some(layer) = loader.layer(saved) else {
            return Self::from_value(saved);
        };
        let reduction: Option<_> = saved.field("reduction")?;
        Ok(Self {
            custom: Some(Custom::Recorded(layer?)),
            reduction: reduction.unwrap_or(LossReduction::SumOverBatchSize),
            ..Self::plain(Kind::Custom)
        })
    }
}

pub(crate) const SHORT_NAMES: &[Alias] = &[
    ("mse", &MeanSquaredError::CLASS),
    ("mae", &MeanAbsoluteError::CLASS),
    ("mape", &MeanAbsolutePercentageError::CLASS),
    ("bce", &BinaryCrossentropy::CLASS),
    ("kld", &KLDivergence::CLASS),
    ("msle", &MeanSquaredLogarithmicError::CLASS),
    ("logcosh", &LogCosh::CLASS),
];

impl Setting for Loss {
    fn from_value(value: &Value) -> Result<Self> {
        by_name(value, SHORT_NAMES)
    }

    fn to_value(&self) -> Value {
        self.config()
    }
}

impl fmt::Debug for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.config())
    }
}
