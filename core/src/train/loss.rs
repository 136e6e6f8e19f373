//! Losses, and the checks that stop targets from being misread.

use alloc::{rc::Rc, string::String, vec};
use core::fmt;

use crate::{
    DType, Engine, Reduction, Result, Shape, Tensor, Unary,
    config::{Args, Class, Described, Family, POSITIVE, Parameter, Setting, UP_TO_ONE, Value, by_name},
    nn::{Context, Layer, Loader, Saver},
    op::{Function, Op, Softmax},
};

/// Keras keeps probabilities this far from 0 and 1.
const EPSILON: f64 = 1e-7;

/// What training makes small.
///
/// In `fit` and `evaluate`, a cross-entropy that follows a softmax or a sigmoid is computed from
/// the logits, so it stays accurate however sure the model is.
#[derive(Clone)]
pub struct Loss {
    kind: Kind,
    from_logits: bool,
    label_smoothing: f64,
    delta: f64,
    custom: Option<Custom>,
    /// Its key in the logs when it serves as a metric.
    pub(super) key: Option<Rc<str>>,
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
    Custom,
}

#[derive(Clone)]
enum Custom {
    Function(Rc<crate::nn::Function>),
    /// One model's recording of it.
    Recorded(Layer),
}

/// Declares each loss as a constant of [`Loss`] for Rust, and as a class for scripts.
macro_rules! losses {
    ($($(#[doc = $doc:literal])+ $type:ident $kind:ident $name:literal $positional:literal {
        $(#[doc = $option_doc:literal] $option:ident: $option_type:ty = $default:expr $(=> $rule:ident)?,)*
    })+) => {
        #[allow(non_upper_case_globals)]
        impl Loss {
            $($(#[doc = $doc])+
            pub const $type: Self = Self::plain(Kind::$kind);)+

            pub(super) const ALL: &[fn() -> Self] = &[$(|| Self::$type),+];

            /// Its name in Keras.
            pub fn name(&self) -> &'static str {
                match self.kind {
                    $(Kind::$kind => $name,)+
                    Kind::Custom => "custom",
                }
            }

            fn config(&self) -> Value {
                match self.kind {
                    $(Kind::$kind => $type { $($option: self.$option),* }.config(),)+
                    Kind::Custom => Value::object("a custom loss", self.clone()),
                }
            }
        }

        $(class! {
            $(#[doc = $doc])+
            $type: Loss () { $(#[doc = $option_doc] $option: $option_type = $default $(=> $rule)?,)* }
            positional: $positional, unimplemented: [axis, ignore_class, reduction, dtype]
        }

        impl Options for $type {
            fn loss(self) -> Loss {
                Loss::$type$(.$option(self.$option))*
            }
        })+

        impl Family for Loss {
            const NAME: &'static str = "loss";
            const CLASSES: &'static [Class] = &[$($type::CLASS),+];
            const COMMON: &'static [Parameter] =
                &[Parameter { name: "name", doc: "Its key in logs and histories, as a metric.", default: Some(|| Value::None) }];

            fn configure(self, args: &Args) -> Result<Self> {
                Ok(Self { key: args.optional::<Option<String>>("name")?.flatten().map(Rc::from), ..self })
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
    SparseCategoricalCrossentropy Sparse "sparse_categorical_crossentropy" 1 {
        /// Whether the model gives logits rather than probabilities.
        from_logits: bool = false,
    }
}

impl Loss {
    const fn plain(kind: Kind) -> Self {
        Self { kind, from_logits: false, label_smoothing: 0.0, delta: 1.0, custom: None, key: None }
    }

    /// Your own function of the targets and the outputs, which gives a value for each sample or one
    /// for the batch. Each model that is compiled with it calls it once and keeps only the operations.
    pub fn custom(function: impl Fn(&Tensor, &Tensor) -> Result<Tensor> + 'static) -> Self {
        let function = move |inputs: &[Tensor]| Ok(vec![function(&inputs[0], &inputs[1])?]);
        Self { custom: Some(Custom::Function(Rc::new(function))), ..Self::plain(Kind::Custom) }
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
        Self { from_logits, ..self }
    }

    /// Moves the targets this far towards equal chances. Only for binary and categorical cross-entropy.
    #[must_use]
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }

    /// The mean loss of a batch, for a training loop of your own.
    pub fn compute(&self, targets: &Tensor, outputs: &Tensor) -> Result<Tensor> {
        self.weighted(targets, outputs, None)
    }

    /// The sum of the weighted values over the number that are not masked, or this rank's part of that.
    pub(super) fn weighted(
        &self,
        targets: &Tensor,
        outputs: &Tensor,
        weights: Option<&Tensor>,
    ) -> Result<Tensor> {
        let values = self.values(targets, outputs)?;
        let weighed = weights
            .into_iter()
            .try_fold(values, |values, weights| &values * weights_for(weights, &values)?)?;
        let Some(mask) = mask_for(outputs, &weighed)? else { return weighed.mean()?.apportioned() };
        mask.select(weighed, 0)?.sum()? / mask.sum()?.pooled()?.maximum(1)?
    }

    pub(super) fn check(&self) -> Result<()> {
        let (name, kind) = (self.name(), self.kind);
        ensure!(
            !self.from_logits || matches!(kind, Kind::Binary | Kind::Categorical | Kind::Sparse),
            Argument,
            "{name} has no from_logits"
        );
        ensure!(
            self.label_smoothing == 0.0 || matches!(kind, Kind::Binary | Kind::Categorical),
            Argument,
            "{name} has no label_smoothing"
        );
        ensure!(self.delta == 1.0 || kind == Kind::Huber, Argument, "{name} has no delta");
        POSITIVE.check(name, "delta", &Value::Float(self.delta))?;
        UP_TO_ONE.check(name, "label_smoothing", &Value::Float(self.label_smoothing))
    }

    /// The loss of each sample, or of each step: the outputs' shape without its last axis.
    pub(super) fn values(&self, targets: &Tensor, outputs: &Tensor) -> Result<Tensor> {
        self.check()?;
        let outputs = &outputs.astype(DType::F32)?;
        if let Some(custom) = &self.custom {
            let pair = [
                aligned(targets, outputs.shape())
                    .unwrap_or_else(|| Ok(targets.clone()))?
                    .astype(DType::F32)?,
                outputs.clone(),
            ];
            let values = match custom {
                Custom::Function(function) => function(&pair),
                Custom::Recorded(layer) => layer.run(&pair, Context::default()),
            };
            return values?.swap_remove(0).astype(DType::F32);
        }
        let targets = self.align(targets, outputs.shape())?;
        let smoothed = |classes: usize| match self.label_smoothing {
            0.0 => Ok(targets.clone()),
            amount => targets.mul(1.0 - amount)? + amount / classes as f64,
        };
        let each = match self.kind {
            Kind::Squared => outputs.sub(&targets)?.square(),
            Kind::Absolute => outputs.sub(&targets)?.abs(),
            Kind::Percentage => outputs.sub(&targets)?.div(targets.abs()?.maximum(EPSILON)?)?.abs()? * 100.0,
            Kind::Huber => {
                let (size, delta) = (outputs.sub(&targets)?.abs()?, self.delta);
                size.less_equal(delta)?.select(size.square()?.mul(0.5)?, size.sub(delta / 2.0)?.mul(delta)?)
            }
            Kind::Poisson => outputs - targets.mul(outputs.add(EPSILON)?.log()?)?,
            Kind::Divergence => {
                expect_probabilities(outputs, self.name(), "end the model with a softmax")?;
                let targets = targets.clip(EPSILON, 1.0)?;
                targets.mul(targets.div(outputs.clip(EPSILON, 1.0)?)?.log()?)?
                    * classes(outputs.shape()) as f64
            }
            Kind::Binary => self
                .binary_logits(outputs)
                .and_then(|logits| logits.softplus()? - logits.mul(smoothed(2)?)?),
            Kind::Categorical => {
                return self
                    .class_logits(outputs)?
                    .softmax_cross_entropy(&smoothed(classes(outputs.shape()))?);
            }
            Kind::Sparse | Kind::Custom => {
                return self.class_logits(outputs)?.sparse_softmax_cross_entropy(&targets);
            }
        };
        if outputs.rank() > 1 { each?.reduce(Reduction::Mean, [-1], false) } else { each }
    }

    /// The targets in the shape that this loss needs. They are never broadcast.
    pub(super) fn align(&self, targets: &Tensor, outputs: Shape) -> Result<Tensor> {
        let (name, given) = (self.name(), targets.shape());
        let ids = outputs.splice(outputs.rank().saturating_sub(1)..outputs.rank(), &[])?;
        if matches!(self.kind, Kind::Categorical | Kind::Sparse) {
            ensure!(outputs.rank() > 0 && classes(outputs) > 1, Shape,
                "{name} needs an output for each class, but the model's output has shape {outputs}";
                "for a single yes-or-no output, use a sigmoid and \"binary_crossentropy\"");
        }
        let needed = if self.kind == Kind::Sparse { ids } else { outputs };
        if let Some(aligned) = aligned(targets, needed) {
            return aligned;
        }
        match self.kind {
            Kind::Sparse if given == outputs => {
                bail!(Shape, "{name} needs class ids of shape {ids}, but y has shape {given}";
                "for one-hot labels, use \"categorical_crossentropy\"")
            }
            Kind::Categorical if aligned(targets, ids).is_some() => {
                bail!(Shape, "{name} needs one-hot labels of shape {outputs}, but y has shape {given}";
                    "use \"sparse_categorical_crossentropy\", or pass to_categorical(y)")
            }
            _ => {
                bail!(Shape, "{name} needs targets of shape {needed} for outputs of shape {outputs}, but y has shape {given}";
                "reshape y, or change the model's last layer")
            }
        }
    }

    fn binary_logits(&self, outputs: &Tensor) -> Result<Tensor> {
        let sigmoid =
            |op: &Op| matches!(op, Op::Elementwise(op) if op.function == Function::Unary(Unary::Sigmoid));
        self.logits(outputs, outputs.made_by(sigmoid), "sigmoid", || {
            let chance = outputs.clip(EPSILON, 1.0 - EPSILON)?;
            chance.log()? - (1.0 - chance)?.log()?
        })
    }

    fn class_logits(&self, outputs: &Tensor) -> Result<Tensor> {
        let before = outputs.made_by(|op| matches!(op, Op::Softmax(Softmax { log: false })));
        self.logits(
            outputs,
            before.filter(|logits| logits.shape().last() == outputs.shape().last()),
            "softmax",
            || outputs.div(outputs.reduce(Reduction::Sum, [-1], true)?)?.clip(EPSILON, 1.0 - EPSILON)?.log(),
        )
    }

    /// The outputs themselves, what came `before` the activation, or else their `inverse`.
    fn logits(
        &self,
        outputs: &Tensor,
        before: Option<Tensor>,
        activation: &str,
        inverse: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        match (self.from_logits, before) {
            (true, Some(_)) => {
                bail!(Argument, "{} has from_logits, but the model ends in a {activation}", self.name();
                "remove one of the two")
            }
            (true, None) => Ok(outputs.clone()),
            (false, Some(logits)) => logits.reshape_to(outputs.shape()),
            (false, None) => {
                expect_probabilities(
                    outputs,
                    self.name(),
                    &alloc::format!("end the model with a {activation}, or give the loss from_logits: true"),
                )?;
                inverse()
            }
        }
    }

    /// Whether its targets say which class each sample is in.
    pub(super) fn classifies(&self) -> bool {
        matches!(self.kind, Kind::Binary | Kind::Categorical | Kind::Sparse)
    }

    pub(super) fn is_binary(&self) -> bool {
        self.kind == Kind::Binary
    }

    pub(super) fn is_sparse(&self) -> bool {
        self.kind == Kind::Sparse
    }

    /// For one model: a custom loss gets a recording of its own, made now if `output` is known and
    /// the function works on targets of its shape, and otherwise when the first targets come.
    pub(super) fn for_model(&self, engine: &Engine, output: Option<&Tensor>) -> Result<Self> {
        self.check()?;
        let Some(Custom::Function(function)) = &self.custom else { return Ok(self.clone()) };
        let layer = Layer::objective(engine, function.clone());
        if let Some(output) = output {
            let _ = layer.apply_all(&[output.clone(), output.clone()], Default::default());
        }
        Ok(Self { custom: Some(Custom::Recorded(layer)), ..self.clone() })
    }

    pub(super) fn recording(&self) -> Option<&Layer> {
        if let Some(Custom::Recorded(layer)) = &self.custom { Some(layer) } else { None }
    }

    pub(super) fn save(&self, saver: &mut Saver) -> Result<Value> {
        self.recording().map_or_else(|| Ok(self.config()), |layer| saver.layer(layer))
    }

    pub(super) fn load(saved: &Value, loader: &Loader) -> Result<Self> {
        let custom = |layer| Self { custom: Some(Custom::Recorded(layer)), ..Self::plain(Kind::Custom) };
        loader.layer(saved).map_or_else(|| Self::from_value(saved), |layer| layer.map(custom))
    }
}

/// Refuses outputs that a plan shows to come from something unbounded, such as a plain `Dense`.
pub(super) fn expect_probabilities(outputs: &Tensor, user: &str, help: &str) -> Result<()> {
    use Unary::*;
    let is_product = |op: &Op| op.feeds_formulas() || matches!(op, Op::Recurrent(_) | Op::Depthwise(_));
    let is_other = |op: &Op| match op {
        Op::Elementwise(op) => matches!(op.function, Function::Unary(Relu | Elu | Selu | Tanh | Softplus)),
        _ => matches!(op, Op::Softmax(Softmax { log: true })),
    };
    let biased = outputs.made_by(
        |op| matches!(op, Op::Elementwise(op) if op.function == Function::Binary(crate::Binary::Add)),
    );
    let gives_none = outputs.made_by(is_other).is_some()
        || biased.as_ref().unwrap_or(outputs).made_by(is_product).is_some();
    ensure!(!gives_none, Argument, "{user} needs probabilities, but the model's last layer does not give them"; "{help}");
    Ok(())
}

/// A weight for each sample, or each step, lined up with `values`.
pub(super) fn weights_for(weights: &Tensor, values: &Tensor) -> Result<Tensor> {
    let weights = if weights.rank() == values.rank() + 1 {
        aligned(weights, values.shape()).unwrap_or(Ok(weights.clone()))?
    } else {
        weights.clone()
    };
    ensure!(values.shape().starts_with(&weights.shape()), Shape,
        "sample weights of shape {} do not suit values of shape {}", weights.shape(), values.shape();
        "give a weight for each sample or each step; a custom function must give a value for each");
    weights.lined_up_with(values)
}

/// Which of `values` count, if the outputs that they come from are masked.
pub(super) fn mask_for(outputs: &Tensor, values: &Tensor) -> Result<Option<Tensor>> {
    let mask = outputs.mask().filter(|mask| values.shape().starts_with(&mask.shape()));
    mask.map(|mask| mask.lined_up_with(values)?.broadcast_to(values.shape())).transpose()
}

pub(super) fn classes(outputs: Shape) -> usize {
    outputs.last().copied().unwrap_or(1)
}

/// `targets` as `needed`, if they differ by no more than a last axis of size one.
pub(super) fn aligned(targets: &Tensor, needed: Shape) -> Option<Result<Tensor>> {
    let given = targets.shape();
    let one_longer = |long: &Shape, short: &Shape| long.split_last() == Some((&1, short));
    if given == needed {
        Some(Ok(targets.clone()))
    } else if one_longer(&given, &needed) {
        Some(targets.squeeze_axis(-1))
    } else {
        one_longer(&needed, &given).then(|| targets.expand_dims(-1))
    }
}

pub(super) const SHORT_NAMES: &[(&str, &Class)] = &[
    ("mse", &MeanSquaredError::CLASS),
    ("mae", &MeanAbsoluteError::CLASS),
    ("mape", &MeanAbsolutePercentageError::CLASS),
    ("bce", &BinaryCrossentropy::CLASS),
    ("kld", &KLDivergence::CLASS),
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
