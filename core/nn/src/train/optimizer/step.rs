//! What every optimizer does around its update rule: it accumulates and clips the gradients, decays
//! the weights, and afterwards constrains and averages them.

use alloc::vec::Vec;

use super::{OptimizerState, Update, rules::CommonOptions};
use crate::{
    DType, Result, Tensor, Variable, budget,
    collect::TryVec,
    ext::VariableExt,
    ops::{floor_divide, remainder},
};

/// Whether `count + 1` is a multiple of `period`.
fn ends_period(count: &Tensor, period: usize) -> Result<Tensor> {
    remainder(&count.add(1)?, &constant(count, period)?)?.equal(0)
}

fn constant(like: &Tensor, value: usize) -> Result<Tensor> {
    like.engine().full([], value as f64, DType::I32)
}

impl OptimizerState {
    pub(super) fn step(&self, gradients: Vec<(&Variable, &Tensor)>) -> Result<()> {
        let rule = &self.optimizer.0;
        let common = rule.common();
        let steps = self.steps.value()?;
        let mut rate = self.scheduled_rate()?;
        if common.decay > 0.0 {
            rate = rate.div(steps.mul(common.decay)?.add(1.0)?)?;
        }
        // A plan has no branches, so with accumulation every step computes an update, and most
        // keep the old values.
        let (updates, is_due) = match common.gradient_accumulation_steps {
            Some(period) => (
                floor_divide(&steps, &constant(&steps, period)?)?,
                Some(ends_period(&steps, period)?),
            ),
            None => (steps.clone(), None),
        };
        let step = updates.add(1.0)?;
        let corrected_rate = rule.bias_corrected_rate(rate.clone(), &step)?;
        let factors = rule.factors(&step)?;
        let weight_decay = common.weight_decay.map(|decay| &rate * decay).transpose()?;
        let is_overwritten = common
            .ema_overwrite_frequency
            .map(|period| ends_period(&updates, period))
            .transpose()?;

        let (weights, mut gradients): (Vec<_>, Vec<_>) = gradients
            .into_iter()
            .map(|(weight, it)| (weight, it.clone()))
            .unzip();
        if let Some((period, is_due)) = common.gradient_accumulation_steps.zip(is_due.as_ref()) {
            for (weight, gradient) in weights.iter().zip(&mut gradients) {
                let sum = self
                    .slots_of(weight)
                    .pop()
                    .expect("the last slot is that sum");
                let total = sum.value()?.add(&*gradient)?;
                sum.assign(&is_due.select(0.0, &total)?)?;
                *gradient = total.div(period as f64)?;
            }
        }
        let global_factor = common
            .global_clipnorm
            .map(|max_norm| clip_factor(&rate, &gradients, max_norm))
            .transpose()?;

        let own_slots = rule.slots().len();
        for (weight, gradient) in weights.into_iter().zip(gradients) {
            let gradient = match &global_factor {
                Some(factor) => gradient.mul(factor)?,
                None => clipped(gradient, &common, &rate)?,
            };
            let mut value = weight.value()?;
            if let Some(decay) = &weight_decay {
                value = (&value - value.mul(decay)?)?;
            }
            let update = Update {
                weight: &value,
                gradient: &gradient,
                rate: &corrected_rate,
                step: &step,
                factors: &factors,
            };
            let slots = self.slots_of(weight);
            let (own, shared) = slots.split_at(own_slots);
            value = match &is_due {
                None => rule.update(&update, own)?,
                Some(is_due) => {
                    let before = own.iter().map(Variable::value).try_vec()?;
                    let updated = rule.update(&update, own)?;
                    for (slot, before) in own.iter().zip(before) {
                        slot.assign(&is_due.select(slot.value()?, before)?)?;
                    }
                    is_due.select(updated, weight.value()?)?
                }
            };
            if let Some(momentum) = common.ema_momentum {
                // The average starts from the first update, and not from zero.
                let kept = updates.select(momentum, 0.0)?;
                let average = shared[0].value()?.sub(&value)?.mul(kept)?.add(&value)?;
                shared[0].assign(&average)?;
                if let Some(is_overwritten) = &is_overwritten {
                    value = is_overwritten.select(average, value)?;
                }
            }
            if let Some(constraint) = weight.constraint() {
                value = constraint(&value)?;
            }
            weight.assign(&value)?;
        }
        self.steps.assign(&steps.add(1)?)
    }

    /// With `use_ema`, sets each weight that it has updated to its moving average. A fit does that
    /// when it ends.
    pub fn finalize_variable_values(&self) -> Result<()> {
        let rule = &self.optimizer.0;
        if rule.common().ema_momentum.is_none() || self.steps.value()?.item()? == 0.0 {
            return Ok(());
        }
        for (weight, slots) in self.slots.borrow().values() {
            let average = &slots[rule.slots().len()];
            // Planning declares slots for weights that may never have been updated.
            if weight.trainable() && !budget::needs_memory(average, false) {
                weight.write_bytes(&average.value()?.astype(weight.spec().dtype)?.to_bytes()?)?;
            }
        }
        Ok(())
    }
}

/// The factor that scales the joint norm of `gradients` down to at most `max_norm`.
fn clip_factor(rate: &Tensor, gradients: &[Tensor], max_norm: f64) -> Result<Tensor> {
    let mut squares = rate.zeros_like()?;
    for gradient in gradients {
        squares = (squares + gradient.square()?.sum()?)?;
    }
    max_norm / squares.sqrt()?.maximum(max_norm)?
}

fn clipped(gradient: Tensor, common: &CommonOptions, rate: &Tensor) -> Result<Tensor> {
    match (common.clipnorm, common.clipvalue) {
        (Some(max_norm), _) => {
            &gradient * clip_factor(rate, core::slice::from_ref(&gradient), max_norm)?
        }
        (None, Some(limit)) => gradient.clip(-limit, limit),
        (None, None) => Ok(gradient),
    }
}
