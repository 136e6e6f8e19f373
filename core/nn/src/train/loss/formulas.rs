//! What each loss computes.

use super::{
    Custom, Kind, Loss, LossReduction,
    targets::{aligned, classes, expect_probabilities, mask_for, weights_for},
};
use crate::{
    DType, Reduction, Result, Shape, Tensor,
    collect::TryVec,
    ext::TensorExt,
    nn::Context,
    op::{Function, Op, Softmax, Unary},
    ops::normalize,
    parallel::{all_reduce, scale_by_shard},
};

/// Keras keeps probabilities this far from 0 and 1.
const EPSILON: f64 = 1e-7;

impl Loss {
    /// The weighted losses that are not masked, reduced. Under data parallelism, it is this rank's
    /// contribution to that.
    pub(crate) fn weighted(
        &self,
        targets: &Tensor,
        outputs: &Tensor,
        weights: Option<&Tensor>,
    ) -> Result<Tensor> {
        let mut values = self.values(targets, outputs)?;
        let mask = mask_for(outputs, &values)?;
        let weights = weights
            .map(|weights| weights_for(weights, &values))
            .transpose()?;
        if let Some(weights) = &weights {
            values = values.mul(weights)?;
        }
        let unmasked = |values: Tensor| match &mask {
            Some(mask) => mask.select(values, 0),
            None => Ok(values.with_mask(None)),
        };
        let values = unmasked(values)?;
        match (self.reduction, weights, &mask) {
            (LossReduction::None, ..) => Ok(values),
            (LossReduction::Sum, ..) => values.sum(),
            (LossReduction::MeanWithSampleWeight, Some(weights), _) => {
                let weights = weights.astype(DType::F32)?.broadcast_to(values.sizes())?;
                let total = all_reduce(unmasked(weights)?.sum()?)?;
                values.sum()? / total.select(&total, 1)?
            }
            (_, _, Some(mask)) => values.sum()? / all_reduce(mask.sum()?)?.maximum(1)?,
            (_, _, None) => scale_by_shard(values.mean()?),
        }
    }

    /// The loss of each sample, or of each step: the outputs' shape without its last axis. Its mask
    /// says which targets are not ignored.
    pub(crate) fn values(&self, targets: &Tensor, outputs: &Tensor) -> Result<Tensor> {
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
            return values?.swap_remove(0).with_mask(None).astype(DType::F32);
        }
        let targets = self.align(targets, outputs.shape())?.upcast()?;
        let smoothed = |classes: usize| match self.label_smoothing {
            0.0 => Ok(targets.clone()),
            amount => targets.mul(1.0 - amount)? + amount / classes as f64,
        };
        let elementwise = match self.kind {
            Kind::Squared => outputs.sub(&targets)?.square(),
            Kind::Absolute => outputs.sub(&targets)?.abs(),
            Kind::Percentage => {
                outputs
                    .sub(&targets)?
                    .div(targets.abs()?.maximum(EPSILON)?)?
                    .abs()?
                    * 100.0
            }
            Kind::Huber => {
                let size = outputs.sub(&targets)?.abs()?;
                let delta = self.delta;
                size.less_equal(delta)?
                    .select(size.square()?.mul(0.5)?, size.sub(delta / 2.0)?.mul(delta)?)
            }
            Kind::Poisson => outputs - targets.mul(outputs.add(EPSILON)?.log()?)?,
            Kind::Divergence => {
                expect_probabilities(outputs, self.name(), "end the model with a softmax")?;
                let targets = targets.clip(EPSILON, 1.0)?;
                // Multiplying by the number of classes turns the mean below into a sum.
                targets.mul(targets.div(outputs.clip(EPSILON, 1.0)?)?.log()?)?
                    * classes(outputs.shape()) as f64
            }
            Kind::Binary => {
                let logits = self.binary_logits(outputs)?;
                logits.softplus()? - logits.mul(smoothed(2)?)?
            }
            Kind::Categorical => {
                return self
                    .class_logits(outputs)?
                    .softmax_cross_entropy(&smoothed(classes(outputs.shape()))?);
            }
            Kind::Sparse | Kind::Custom => return self.sparse_crossentropy(&targets, outputs),
            Kind::Logarithmic => {
                let logarithm = |x: &Tensor| x.maximum(EPSILON)?.add(1.0)?.log();
                logarithm(outputs)?.sub(logarithm(&targets)?)?.square()
            }
            Kind::LogCosh => {
                let error = outputs.sub(&targets)?;
                error.add(error.mul(-2.0)?.softplus()?)? - core::f64::consts::LN_2
            }
            Kind::Cosine => {
                let axes = if self.axis.0.is_empty() {
                    &[-1]
                } else {
                    &self.axis.0[..]
                };
                let [a, b] = [&targets, outputs].map(|x| normalize(x, 2.0, axes, EPSILON));
                return a?.mul(b?)?.reduce(Reduction::Sum, axes, false)?.neg();
            }
            Kind::Hinge => hinge(&targets, outputs),
            Kind::SquaredHinge => hinge(&targets, outputs)?.square(),
            Kind::CategoricalHinge => {
                let right = targets.mul(outputs)?.reduce(Reduction::Sum, [-1], false)?;
                let wrong = (1.0 - &targets)?
                    .mul(outputs)?
                    .reduce(Reduction::Max, [-1], false)?;
                return wrong.sub(right)?.add(1.0)?.maximum(0.0);
            }
            Kind::BinaryFocal => self.binary_focal(&smoothed(2)?, outputs),
            Kind::CategoricalFocal => {
                return self.categorical_focal(&smoothed(classes(outputs.shape()))?, outputs);
            }
            Kind::Dice => return self.dice(&targets, outputs),
        };
        if outputs.rank() > 1 {
            elementwise?.reduce(Reduction::Mean, [-1], false)
        } else {
            elementwise
        }
    }

    fn sparse_crossentropy(&self, targets: &Tensor, outputs: &Tensor) -> Result<Tensor> {
        let logits = self.class_logits(outputs)?;
        let Some(ignored) = self.ignore_class else {
            return logits.sparse_softmax_cross_entropy(targets);
        };
        let counts = targets
            .astype(targets.dtype().promote(DType::I32))?
            .not_equal(ignored)?;
        let values = logits.sparse_softmax_cross_entropy(&counts.select(targets, 0)?)?;
        Ok(values.with_mask(Some(&counts)))
    }

    /// `error ** gamma`, whose slope stays finite where the error is zero.
    fn focus(&self, error: Tensor) -> Result<Tensor> {
        error.maximum(EPSILON)?.pow(self.gamma)
    }

    fn binary_focal(&self, targets: &Tensor, outputs: &Tensor) -> Result<Tensor> {
        let logits = self.binary_logits(outputs)?;
        let misses = (1.0 - targets)?;
        let error = targets
            .mul(logits.neg()?.sigmoid()?)?
            .add(misses.mul(logits.sigmoid()?)?)?;
        let values = self
            .focus(error)?
            .mul(logits.softplus()?.sub(logits.mul(targets)?)?)?;
        match *self.alpha.0 {
            [alpha] if self.apply_class_balancing => {
                values * targets.mul(alpha)?.add(misses.mul(1.0 - alpha)?)?
            }
            [_] => Ok(values),
            _ => bail!(Argument, "{}'s alpha must be one number", self.name()),
        }
    }

    fn categorical_focal(&self, targets: &Tensor, outputs: &Tensor) -> Result<Tensor> {
        let logarithms = self.class_logits(outputs)?.log_softmax(-1)?;
        let terms = self
            .focus((1.0 - logarithms.exp()?)?)?
            .mul(logarithms)?
            .mul(targets)?;
        let classes = classes(outputs.shape());
        let weighted = match *self.alpha.0 {
            [alpha] => terms.mul(alpha)?,
            ref each if each.len() == classes => {
                // Made by operations, so that a plan holds no tensor for them.
                let weights = each
                    .iter()
                    .map(|&alpha| outputs.engine().scalar(alpha))
                    .try_vec()?;
                terms.mul(Tensor::stack(&weights, 0)?)?
            }
            ref each => bail!(
                Shape,
                "{}'s alpha has {} weights for {classes} classes",
                self.name(),
                each.len()
            ),
        };
        weighted.reduce(Reduction::Sum, [-1], false)?.neg()
    }

    fn dice(&self, targets: &Tensor, outputs: &Tensor) -> Result<Tensor> {
        let axes = if self.axis.0.is_empty() {
            outputs.axes()
        } else {
            self.axis.0.clone()
        };
        let has_batch = axes.contains(&0) || axes.contains(&-(outputs.rank() as isize));
        let total = |terms: Tensor| {
            let sum = terms.reduce(Reduction::Sum, &axes, false)?;
            if has_batch { all_reduce(sum) } else { Ok(sum) }
        };
        let overlap = total(targets.mul(outputs)?)?.mul(2.0)?;
        1.0 - overlap.div(total(targets.add(outputs)?)?.add(EPSILON)?)?
    }

    /// The targets in the shape that this loss needs. They are never broadcast.
    fn align(&self, targets: &Tensor, outputs: Shape) -> Result<Tensor> {
        let name = self.name();
        let actual = targets.shape();
        let ids = outputs.splice(outputs.rank().saturating_sub(1)..outputs.rank(), &[])?;
        if self.classifies() && !self.is_binary() {
            ensure!(
                outputs.rank() > 0 && classes(outputs) > 1,
                Shape,
                "{name} needs an output for each class, but the model's output has shape {outputs}";
                "for a single yes-or-no output, use a sigmoid and \"binary_crossentropy\""
            );
        }
        let needed = if self.kind == Kind::Sparse {
            ids
        } else {
            outputs
        };
        if let Some(aligned) = aligned(targets, needed) {
            return aligned;
        }
        match self.kind {
            Kind::Sparse if actual == outputs => {
                bail!(
                    Shape,
                    "{name} needs class ids of shape {ids}, but y has shape {actual}";
                    "for one-hot labels, use \"categorical_crossentropy\""
                )
            }
            Kind::Categorical | Kind::CategoricalFocal if aligned(targets, ids).is_some() => {
                bail!(
                    Shape,
                    "{name} needs one-hot labels of shape {outputs}, but y has shape {actual}";
                    "use \"sparse_categorical_crossentropy\", or pass to_categorical(y)"
                )
            }
            _ => {
                bail!(
                    Shape,
                    "{name} needs targets of shape {needed} for outputs of shape {outputs}, but \
                     y has shape {actual}";
                    "reshape y, or change the model's last layer"
                )
            }
        }
    }

    fn binary_logits(&self, outputs: &Tensor) -> Result<Tensor> {
        let sigmoid = Function::Unary(Unary::Sigmoid);
        let is_sigmoid = |op: &Op| matches!(op, Op::Elementwise(op) if op.function == sigmoid);
        self.logits(outputs, outputs.made_by(is_sigmoid), "sigmoid", || {
            let probability = outputs.clip(EPSILON, 1.0 - EPSILON)?;
            probability.log()? - (1.0 - probability)?.log()?
        })
    }

    fn class_logits(&self, outputs: &Tensor) -> Result<Tensor> {
        let before = outputs.made_by(|op| matches!(op, Op::Softmax(Softmax { log: false })));
        let before = before.filter(|logits| logits.shape().last() == outputs.shape().last());
        self.logits(outputs, before, "softmax", || {
            outputs
                .div(outputs.reduce(Reduction::Sum, [-1], true)?)?
                .clip(EPSILON, 1.0 - EPSILON)?
                .log()
        })
    }

    /// The logits of `outputs`. With `from_logits` they are the outputs themselves. Otherwise they
    /// are `before`, the input of the model's final activation, if that is known, or else what
    /// `inverse` computes from the probabilities.
    fn logits(
        &self,
        outputs: &Tensor,
        before: Option<Tensor>,
        activation: &str,
        inverse: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        match (self.from_logits, before) {
            (true, Some(_)) => {
                bail!(
                    Argument,
                    "{} has from_logits, but the model ends in a {activation}",
                    self.name();
                    "remove one of the two"
                )
            }
            (true, None) => Ok(outputs.clone()),
            (false, Some(logits)) => logits.reshape_to(outputs.shape()),
            (false, None) => {
                expect_probabilities(
                    outputs,
                    self.name(),
                    &alloc::format!(
                        "end the model with a {activation}, or give the loss from_logits: true"
                    ),
                )?;
                inverse()
            }
        }
    }
}

/// As in Keras, targets that are all 0 or 1 stand for -1 and 1.
fn hinge(targets: &Tensor, outputs: &Tensor) -> Result<Tensor> {
    let others = targets
        .not_equal(0)?
        .minimum(targets.not_equal(1)?)?
        .astype(DType::F32)?;
    let signs = all_reduce(others.sum()?)?.select(targets, targets.mul(2.0)?.sub(1.0)?)?;
    (1.0 - signs.mul(outputs)?)?.maximum(0.0)
}
