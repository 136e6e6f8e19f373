//! A metric outside `fit`, with Keras's `update_state`, `result` and `reset_state`.

use alloc::{rc::Rc, vec::Vec};
use core::{cell::RefCell, fmt};

use super::{accumulator::Accumulator, base::Metric};
use crate::{DType, Engine, Result, Tensor, Variable, ext::EngineExt, nn::Notes};

/// A [`Metric`] with its sums over the batches so far. Clones are handles to the same sums.
///
/// It can be updated inside a [`Jit`](crate::train::Jit), and stays accurate at any count.
///
/// ```
/// # use nnscript_nn::{prelude::*, train::metrics::Recall};
/// let engine = Engine::cpu();
/// let recall = Metric::from(Recall::new()).build(&engine)?;
/// recall.update_state(&engine.tensor([2], &[1, 1])?, &engine.tensor([2], &[0.9, 0.1])?, None)?;
/// recall.update_state(&engine.tensor([2], &[1, 1])?, &engine.tensor([2], &[0.8, 0.7])?, None)?;
/// assert_eq!(recall.result()?, 0.75);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct MetricState(Rc<State>);

struct State {
    engine: Engine,
    metric: Metric,
    accumulator: RefCell<Accumulator>,
}

impl Metric {
    /// Fresh state for measuring this in a loop of your own.
    pub fn build(&self, engine: &Engine) -> Result<MetricState> {
        Ok(MetricState(Rc::new(State {
            engine: engine.clone(),
            metric: self.for_model(engine, None)?,
            accumulator: RefCell::new(Accumulator::compensated(self.name())),
        })))
    }
}

impl MetricState {
    /// What it measures.
    pub fn metric(&self) -> &Metric {
        &self.0.metric
    }

    /// Takes a batch into account, with a weight for each sample or each step if there are any.
    pub fn update_state(
        &self,
        targets: &Tensor,
        outputs: &Tensor,
        weights: Option<&Tensor>,
    ) -> Result<()> {
        ensure!(
            self.metric().has_targets(),
            Argument,
            "the metric {} takes values, and no targets",
            self.metric().name()
        );
        self.update(targets, outputs, weights)
    }

    /// The same for [`Mean`](super::Mean) and [`Sum`](super::Sum), which have no targets.
    pub fn update_with_values(&self, values: &Tensor, weights: Option<&Tensor>) -> Result<()> {
        ensure!(
            !self.metric().has_targets(),
            Argument,
            "the metric {} needs targets and outputs",
            self.metric().name()
        );
        self.update(
            values,
            &values.astype(DType::F32)?.with_mask(values.mask()),
            weights,
        )
    }

    fn update(&self, targets: &Tensor, outputs: &Tensor, weights: Option<&Tensor>) -> Result<()> {
        let State {
            engine,
            metric,
            accumulator,
        } = &*self.0;
        engine.check_owns(outputs.engine())?;
        ensure!(
            !targets.is_symbolic() && !outputs.is_symbolic(),
            Argument,
            "a metric cannot be updated inside a model";
            "give it to compile, or update it in a step of your own"
        );
        if outputs.size() == 0 {
            return Ok(());
        }
        if let Some(notes) = Notes::of(engine) {
            notes.add(self);
        }
        // A single number counts as a batch of one.
        let as_batch = |tensor: &Tensor| {
            if tensor.rank() == 0 {
                tensor.flatten()
            } else {
                Ok(tensor.clone())
            }
        };
        let centre_on = |candidate: &Tensor| accumulator.borrow_mut().centre_on(candidate);
        let sums = metric.sums(
            &as_batch(targets)?,
            &as_batch(outputs)?,
            weights,
            &centre_on,
        )?;
        accumulator.borrow_mut().add(&sums)
    }

    /// Its value over the batches since it was built or reset, which is 0 if there were none.
    pub fn result(&self) -> Result<f64> {
        let accumulator = self.0.accumulator.borrow();
        let sums = accumulator.total(Some(self.metric()))?;
        if sums[..accumulator.recent.len()]
            .iter()
            .flatten()
            .all(|&sum| sum == 0.0)
        {
            return Ok(0.0);
        }
        Ok(self.metric().result(&sums))
    }

    /// For an [`F1Score`](super::F1Score) or an [`FBetaScore`](super::FBetaScore) with no `average`,
    /// the value of each class once it has had a batch.
    pub fn result_by_class(&self) -> Result<Option<Vec<f64>>> {
        let sums = self.0.accumulator.borrow().total(Some(self.metric()))?;
        Ok(if sums.is_empty() {
            None
        } else {
            self.metric().by_class(&sums)
        })
    }

    /// Forgets those batches.
    pub fn reset_state(&self) -> Result<()> {
        self.0.accumulator.borrow_mut().restart(None)
    }

    pub(crate) fn variables(&self) -> Vec<Variable> {
        self.0.accumulator.borrow().variables()
    }
}

/// Two handles are equal when they are the same state.
impl PartialEq for MetricState {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for MetricState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MetricState({:?})", self.metric().name())
    }
}
