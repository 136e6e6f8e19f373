//! Any function of tensors as a plan, with the memory budget and the training loop that a model
//! has.

mod plans;
mod step;

use alloc::{boxed::Box, rc::Rc, string::String, vec::Vec};
use core::{cell::Cell, fmt};

pub use plans::{Plans, Recorder};
pub use step::{Logged, Step};

use super::{Batch, Batching, Data, Fit, Footprint, History, Logs, Precision};
use crate::{Engine, Result, Tensor, config::Function};

/// A function that is recorded and planned for each shape of its inputs, and then replayed.
///
/// Its assignments, optimizer steps, metric updates and random draws happen at each call. The
/// closure itself runs only while it is recorded, so it cannot read a tensor's values, and any Rust
/// value that it uses is a constant: keep what changes in a [`Variable`](crate::Variable), or pass
/// it in.
///
/// It keeps its latest 16 plans and one workspace, which are freed with it.
///
/// ```
/// # use nnscript_nn::{prelude::*, train::{Jit, Optimizer}};
/// let engine = Engine::cpu();
/// let model = Model::sequential(&engine, [1]).add(Dense::new(1)).build()?;
/// let weights = model.trainable_weights();
/// let optimizer = Optimizer::from(Sgd::new().learning_rate(0.1)).build(&engine, &weights)?;
///
/// let step = Jit::new(&engine, move |batch| {
///     let loss = || Loss::MeanSquaredError.compute(&batch[1], &model.apply(&batch[0])?);
///     let (loss, gradients) = model.engine().value_and_grad(&weights, loss)?;
///     optimizer.apply(&gradients)?;
///     Ok(vec![loss])
/// });
///
/// let x = engine.tensor([4, 1], &[-1.0, 0.0, 1.0, 2.0])?;
/// let batch = [x.clone(), x.mul(3)?];
/// let before = engine.memory().bytes;
/// let planned = step.plan(&batch)?;
/// let loss = step.apply(&batch)?;
/// assert_eq!(engine.memory().bytes, before + planned.total);
///
/// let history = step.fit(&Data::new(&batch[0], &batch[1])?, Fit::epochs(50))?;
/// assert!(history.last("loss") < Some(loss[0].item()? / 1000.0));
/// # Ok::<(), Error>(())
/// ```
pub struct Jit {
    plans: Plans<()>,
    function: Box<Function>,
    names: Vec<String>,
}

impl Jit {
    /// Nothing is recorded until it is first used.
    pub fn new(
        engine: &Engine,
        function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + 'static,
    ) -> Self {
        Self {
            plans: Plans::new(engine, Precision::Float32),
            function: Box::new(function),
            names: Vec::from(["loss".into()]),
        }
    }

    /// Sets how the activations of its layers are kept.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self {
            plans: Plans::new(self.plans.engine(), precision),
            ..self
        }
    }

    /// Sets what [`fit`](Self::fit) logs its outputs as. By default there is one, `loss`.
    #[must_use]
    pub fn output_names<'a>(self, names: impl IntoIterator<Item = &'a str>) -> Self {
        Self {
            names: names.into_iter().map(String::from).collect(),
            ..self
        }
    }

    /// The function's outputs. Inside a gradient, a layer or another plan, the function is simply
    /// called.
    pub fn apply(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(self.plans.run(inputs, self)?.0)
    }

    /// What [`apply`](Self::apply) would hold at its peak beside such inputs, to the byte. It
    /// allocates no tensor.
    pub fn plan(&self, inputs: &[Tensor]) -> Result<Footprint> {
        self.plans.footprint(inputs, self)
    }

    /// Calls the function on each batch, with its inputs, its targets and any sample weights in a
    /// row.
    ///
    /// It logs the mean of each output, and each [`MetricState`](super::MetricState) that the
    /// function updates. Validation runs it with its layers in inference mode, and changes only the
    /// metrics.
    pub fn fit(&self, data: &Data, options: Fit) -> Result<History> {
        self.as_step(|step| step.fit(data, options))
    }

    /// What [`fit`](Self::fit) would hold at its peak.
    pub fn plan_fit(&self, data: &Data, options: Fit) -> Result<Footprint> {
        self.as_step(|step| step.plan(data, options))
    }

    /// What [`fit`](Self::fit) would log for this as validation data.
    pub fn evaluate(&self, data: &Data, batching: Batching) -> Result<Logs> {
        self.as_step(|step| step.evaluate(data, batching))
    }

    fn as_step<R>(&self, action: impl FnOnce(Step) -> R) -> R {
        let function = |batch: &Batch| {
            let outputs = (self.function)(&Vec::from_iter(batch.tensors().cloned()))?;
            ensure!(
                outputs.len() == self.names.len(),
                Argument,
                "the step gives {} outputs, but has the names {:?} for them",
                outputs.len(),
                self.names;
                "give each a name with output_names"
            );
            Ok(self
                .names
                .iter()
                .cloned()
                .zip(outputs.into_iter().map(Logged::Mean))
                .collect())
        };
        action(Step::new(&self.plans, Rc::new(Cell::new(false)), &function))
    }
}

impl Recorder<()> for Jit {
    fn record(&self, inputs: &[Tensor]) -> Result<(Vec<Tensor>, ())> {
        Ok(((self.function)(inputs)?, ()))
    }

    fn suits(&self, (): &()) -> bool {
        true
    }
}

impl fmt::Debug for Jit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Jit({} plans)", self.plans.count())
    }
}
