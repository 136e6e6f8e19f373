//! What every optimizer does around its update rule: it accumulates and clips the gradients, decays
//! the weights, and afterwards constrains and averages them.

use alloc::vec::Vec;

use super::{
    OptimizerState, Update,
    rules::{CommonOptions, IdleRows},
};
use crate::{
    DType, Reduction, Result, Tensor, Variable,
    budget::{self, SparseRows},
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
        let idle_rows = rule.idle_rows();
        // Assigns the slots, and gives the new weight. Wherever `keeps` is false, all stay as they are.
        let apply_rule =
            |before: &Tensor, gradient: &Tensor, slots: &[Variable], keeps: Option<Tensor>| {
                let mut value = before.clone();
                if let Some(decay) = &weight_decay {
                    value = (&value - value.mul(decay)?)?;
                }
                let update = Update {
                    weight: &value,
                    gradient,
                    rate: &corrected_rate,
                    step: &step,
                    factors: &factors,
                };
                let Some(keeps) = keeps else {
                    return rule.update(&update, slots);
                };
                let old_slots = slots.iter().map(Variable::value).try_vec()?;
                let updated = rule.update(&update, slots)?;
                for (slot, old) in slots.iter().zip(old_slots) {
                    slot.assign(&keeps.select(slot.value()?, old)?)?;
                }
                keeps.select(updated, before)
            };
        for (weight, gradient) in weights.into_iter().zip(gradients) {
            let gradient = match &global_factor {
                Some(factor) => gradient.mul(factor)?,
                None => clipped(gradient, &common, &rate)?,
            };
            let slots = self.slots_of(weight);
            let (own, shared) = slots.split_at(own_slots);
            let is_lazy = idle_rows == IdleRows::Skipped && weight.is_table();
            let keeps = |gradient: &Tensor| {
                let has_gradient = is_lazy
                    .then(|| {
                        gradient
                            .abs()?
                            .reduce(Reduction::Sum, [1], true)?
                            .not_equal(0)
                    })
                    .transpose()?;
                match (has_gradient, &is_due) {
                    (Some(has_gradient), Some(is_due)) => has_gradient.minimum(is_due).map(Some),
                    (has_gradient, _) => Ok(has_gradient.or(is_due.clone())),
                }
            };
            let leaves_idle_rows =
                is_lazy || (idle_rows == IdleRows::Stay && weight_decay.is_none());
            let sparse = if leaves_idle_rows {
                SparseRows::of(&gradient)?
            } else {
                None
            };
            let mut value = match sparse {
                Some(sparse) => update_rows(&sparse, weight, own, |before, slots| {
                    apply_rule(before, &sparse.rows, slots, keeps(&sparse.rows)?)
                })?,
                None => apply_rule(&weight.value()?, &gradient, own, keeps(&gradient)?)?,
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

/// Has `apply_rule` update only the rows of `weight` and of its `slots` that have a gradient, and gives the new weight.
fn update_rows(
    gradient: &SparseRows,
    weight: &Variable,
    slots: &[Variable],
    apply_rule: impl FnOnce(&Tensor, &[Variable]) -> Result<Tensor>,
) -> Result<Tensor> {
    let rows_of = |slot: &Variable| {
        let rows = gradient.take(&slot.value()?)?;
        let stand_in = Variable::zeros(slot.engine(), rows.spec());
        stand_in.assign(&rows).map(|()| stand_in)
    };
    let stand_ins = slots.iter().map(rows_of).try_vec()?;
    let table = weight.value()?;
    let rows = apply_rule(&gradient.take(&table)?, &stand_ins)?;
    for (slot, stand_in) in slots.iter().zip(stand_ins) {
        slot.assign(&gradient.put(&slot.value()?, &stand_in.value()?)?)?;
    }
    gradient.put(&table, &rows)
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
