//! The running sums behind one logged number.
//! Each step adds to `float32` sums on the device. Such a sum stops growing once it is some million
//! times larger than what is added, so every few hundred batches it is moved to `f64` on the host.
//! A user's loop has no such moment, so there each sum keeps its rounding error beside it instead.

use alloc::{format, string::String, vec::Vec};

use super::{Metric, measure::Sums};
use crate::{DType, Result, Tensor, Variable, collect::TryVec, ext::VariableExt};

pub(crate) struct Accumulator {
    /// What memory reports call its variables.
    label: String,
    /// The sums over the latest batches, on the device. They are created when the first batch is
    /// planned, since that shows their shapes.
    pub recent: Vec<Variable>,
    /// A value that is subtracted before summing, for a metric such as R² whose sums would
    /// otherwise suffer catastrophic cancellation.
    pub centre: Option<Variable>,
    /// The sums over all batches before those, on the host.
    pub earlier: Option<Sums>,
    /// What rounding has taken from each of the recent sums, if they are compensated.
    errors: Option<Vec<Variable>>,
}

impl Accumulator {
    pub fn new(name: &str) -> Self {
        Self {
            label: format!("running {name}"),
            recent: Vec::new(),
            centre: None,
            earlier: None,
            errors: None,
        }
    }

    pub fn compensated(name: &str) -> Self {
        Self {
            errors: Some(Vec::new()),
            ..Self::new(name)
        }
    }

    pub fn variables(&self) -> Vec<Variable> {
        self.recent
            .iter()
            .chain(&self.centre)
            .chain(self.errors.iter().flatten())
            .cloned()
            .collect()
    }

    fn variable_like(&self, tensor: &Tensor) -> Variable {
        let variable = Variable::zeros(tensor.engine(), tensor.spec().with_dtype(DType::F32));
        variable.set_name(&self.label);
        variable
    }

    /// The variable for sum number `index`, which has the shape of `term`.
    fn sum(&mut self, index: usize, term: &Tensor) -> &Variable {
        if index == self.recent.len() {
            self.recent.push(self.variable_like(term));
            let error = self.errors.is_some().then(|| self.variable_like(term));
            if let Some(errors) = &mut self.errors {
                errors.extend(error);
            }
        }
        &self.recent[index]
    }

    /// Inside a plan: adds a batch's terms.
    pub fn add(&mut self, terms: &[Tensor]) -> Result<()> {
        for (index, term) in terms.iter().enumerate() {
            let sum = self.sum(index, term).clone();
            let old = sum.value()?;
            let Some(errors) = &self.errors else {
                sum.assign(&old.add(term)?)?;
                continue;
            };
            // Kahan's summation. An infinite sum has no rounding error.
            let term = term.add(errors[index].value()?)?;
            let new = old.add(&term)?;
            let error = term.sub(new.sub(old)?)?;
            errors[index].assign(&new.sub(&new)?.equal(0)?.select(error, 0)?)?;
            sum.assign(&new)?;
        }
        Ok(())
    }

    /// Inside a plan: returns the centre. It is set to `candidate` as long as the first sum, which
    /// is a count, is zero, and stays fixed after that.
    pub fn centre_on(&mut self, candidate: &Tensor) -> Result<Tensor> {
        let centre = self
            .centre
            .clone()
            .unwrap_or_else(|| self.variable_like(candidate));
        let is_first = self.sum(0, candidate).value()?.equal(0)?;
        let value = is_first.select(candidate, centre.value()?)?;
        centre.assign(&value)?;
        self.centre = Some(centre);
        Ok(value)
    }

    /// The sums over all batches. The loss has no `metric`.
    pub fn total(&self, metric: Option<&Metric>) -> Result<Sums> {
        let variables = self.recent.iter().chain(&self.centre);
        let mut recent = variables
            .map(|variable| variable.value()?.to_f64_vec())
            .try_vec()?;
        for (sums, errors) in recent.iter_mut().zip(self.errors.iter().flatten()) {
            for (sum, error) in sums.iter_mut().zip(errors.value()?.to_f64_vec()?) {
                *sum += error;
            }
        }
        let Some(earlier) = &self.earlier else {
            return Ok(recent);
        };
        if let Some(metric) = metric {
            metric.align(&mut recent, earlier);
        }
        let sums = &mut recent[..self.recent.len()];
        for (sum, earlier) in sums.iter_mut().flatten().zip(earlier.iter().flatten()) {
            *sum += earlier;
        }
        Ok(recent)
    }

    /// Zeroes the sums on the device, and replaces those on the host with `earlier`.
    pub fn restart(&mut self, earlier: Option<Sums>) -> Result<()> {
        self.earlier = earlier;
        self.recent
            .iter()
            .chain(self.errors.iter().flatten())
            .try_for_each(|sum| sum.fill(0.0))
    }
}
