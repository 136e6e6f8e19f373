//! The running sums behind one logged number.
//! Each step adds to `float32` sums on the device. Such a sum stops growing once it is some million
//! times larger than what is added, so every few hundred batches it is moved to `f64` on the host.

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
}

impl Accumulator {
    pub fn new(name: &str) -> Self {
        Self {
            label: format!("running {name}"),
            recent: Vec::new(),
            centre: None,
            earlier: None,
        }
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
        }
        &self.recent[index]
    }

    /// Inside a plan: adds a batch's terms.
    pub fn add(&mut self, terms: &[Tensor]) -> Result<()> {
        for (index, term) in terms.iter().enumerate() {
            let sum = self.sum(index, term);
            sum.assign(&sum.value()?.add(term)?)?;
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
        self.recent.iter().try_for_each(|sum| sum.fill(0.0))
    }
}
