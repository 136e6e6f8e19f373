//! Losses, and the checks that stop targets from being misread.

use crate::{
    DType, Reduction, Result, Shape, Tensor, Unary,
    config::{Class, Family, Setting, UP_TO_ONE, Value, by_name},
    op::{Function, Op, Softmax},
};

/// Keras keeps probabilities this far from 0 and 1.
const EPSILON: f64 = 1e-7;

/// What training makes small.
///
/// In `fit` and `evaluate`, a cross-entropy that follows a softmax or a sigmoid is computed from
/// the logits, so it stays accurate however sure the model is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Loss {
    kind: Kind,
    from_logits: bool,
    label_smoothing: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Squared,
    Absolute,
    Binary,
    Categorical,
    Sparse,
}

/// Declares each loss as a constant of [`Loss`] for Rust, and as a class for scripts.
macro_rules! losses {
    ($($(#[doc = $doc:literal])+ $type:ident $kind:ident $positional:literal {
        $(#[doc = $option_doc:literal] $option:ident: $option_type:ty = $default:expr $(=> $rule:ident)?,)*
    })+) => {
        #[allow(non_upper_case_globals)]
        impl Loss {
            $($(#[doc = $doc])+
            pub const $type: Self = Self { kind: Kind::$kind, from_logits: false, label_smoothing: 0.0 };)+
        }

        $(class! {
            $(#[doc = $doc])+
            $type: Loss () { $(#[doc = $option_doc] $option: $option_type = $default $(=> $rule)?,)* }
            positional: $positional, unimplemented: [axis, ignore_class, reduction, name, dtype]
        }

        impl Options for $type {
            fn loss(self) -> Loss {
                Loss::$type$(.$option(self.$option))*
            }
        })+

        impl Family for Loss {
            const NAME: &'static str = "loss";
            const CLASSES: &'static [Class] = &[$($type::CLASS),+];
        }
    };
}

trait Options {
    fn loss(self) -> Loss;
}

losses! {
    /// The mean squared difference, also named `"mse"`.
    MeanSquaredError Squared 0 {}
    /// The mean absolute difference, also named `"mae"`.
    MeanAbsoluteError Absolute 0 {}
    /// For independent yes-or-no outputs, with targets from 0 to 1.
    BinaryCrossentropy Binary 2 {
        /// Whether the model gives logits rather than probabilities.
        from_logits: bool = false,
        /// How far the targets are moved towards a half.
        label_smoothing: f64 = 0.0 => UP_TO_ONE,
    }
    /// For one class out of several, with one-hot targets.
    CategoricalCrossentropy Categorical 2 {
        /// Whether the model gives logits rather than probabilities.
        from_logits: bool = false,
        /// How far the targets are moved towards equal chances.
        label_smoothing: f64 = 0.0 => UP_TO_ONE,
    }
    /// For one class out of several, with class ids as targets.
    SparseCategoricalCrossentropy Sparse 1 {
        /// Whether the model gives logits rather than probabilities.
        from_logits: bool = false,
    }
}

impl Loss {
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

    /// Its name in Keras.
    pub fn name(&self) -> &'static str {
        match self.kind {
            Kind::Squared => "mean_squared_error",
            Kind::Absolute => "mean_absolute_error",
            Kind::Binary => "binary_crossentropy",
            Kind::Categorical => "categorical_crossentropy",
            Kind::Sparse => "sparse_categorical_crossentropy",
        }
    }

    /// The mean loss of a batch, for a training loop of your own.
    pub fn compute(&self, targets: &Tensor, outputs: &Tensor) -> Result<Tensor> {
        self.values(targets, outputs)?.mean()
    }

    pub(super) fn check(&self) -> Result<()> {
        let (name, kind) = (self.name(), self.kind);
        ensure!(
            !self.from_logits || !matches!(kind, Kind::Squared | Kind::Absolute),
            Argument,
            "{name} has no from_logits"
        );
        ensure!(
            self.label_smoothing == 0.0 || matches!(kind, Kind::Binary | Kind::Categorical),
            Argument,
            "{name} has no label_smoothing"
        );
        UP_TO_ONE.check(name, "label_smoothing", &Value::Float(self.label_smoothing))
    }

    /// Values whose mean is the loss.
    pub(super) fn values(&self, targets: &Tensor, outputs: &Tensor) -> Result<Tensor> {
        self.check()?;
        let (outputs, targets) = (&outputs.astype(DType::F32)?, self.align(targets, outputs.shape())?);
        let smoothed = |classes: usize| match self.label_smoothing {
            0.0 => Ok(targets.clone()),
            amount => targets.mul(1.0 - amount)? + amount / classes as f64,
        };
        match self.kind {
            Kind::Squared => outputs.sub(&targets)?.square(),
            Kind::Absolute => outputs.sub(&targets)?.abs(),
            Kind::Binary => {
                let logits = self.binary_logits(outputs)?;
                logits.softplus()? - logits.mul(smoothed(2)?)?
            }
            Kind::Categorical => {
                self.class_logits(outputs)?.softmax_cross_entropy(&smoothed(classes(outputs.shape()))?)
            }
            Kind::Sparse => self.class_logits(outputs)?.sparse_softmax_cross_entropy(&targets),
        }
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
            (false, None) => inverse(),
        }
    }

    pub(super) fn is_binary(&self) -> bool {
        self.kind == Kind::Binary
    }

    /// The output above which a yes-or-no answer is yes.
    pub(super) fn threshold(&self) -> f64 {
        if self.from_logits { 0.0 } else { 0.5 }
    }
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

impl Setting for Loss {
    fn from_value(value: &Value) -> Result<Self> {
        by_name(value, &[("mse", &MeanSquaredError::CLASS), ("mae", &MeanAbsoluteError::CLASS)])
    }

    fn to_value(&self) -> Value {
        Value::object(self.name(), *self)
    }
}
