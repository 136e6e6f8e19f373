//! Compiling a model, and running it without training: `evaluate` and `predict`.

use alloc::{format, rc::Rc, vec, vec::Vec};
use core::cell::Cell;

use super::{
    Batching, Data, Logs, Loss, Metric, Optimizer, OptimizerState,
    data::Feed,
    pass::{Arena, Pass},
};
use crate::{DType, Engine, Result, Shape, Spec, Tensor, Variable, nn::Model};

/// What `compile` leaves in a model.
pub(crate) struct Compiled {
    pub(super) optimizer: Rc<OptimizerState>,
    pub(super) loss: Loss,
    metrics: Vec<Metric>,
    pub(super) stopping: Cell<bool>,
}

/// The sums of the loss and the metrics over the samples so far. They stay on the device.
pub(super) struct Totals {
    pub compiled: Rc<Compiled>,
    sums: Vec<Variable>,
    pub samples: Cell<usize>,
}

impl Totals {
    pub fn new(engine: &Engine, compiled: &Rc<Compiled>) -> Self {
        let sum = |name| {
            let sum = Variable::zeros(engine, Spec { shape: Shape::SCALAR, dtype: DType::F32 });
            sum.set_name(&format!("running {name}"));
            sum
        };
        Self { compiled: compiled.clone(), sums: compiled.names().map(sum).collect(), samples: Cell::new(0) }
    }

    pub fn reset(&self) -> Result<()> {
        self.samples.set(0);
        let zero = self.sums[0].engine().scalar(0.0)?;
        self.sums.iter().try_for_each(|sum| sum.assign(&zero))
    }

    /// Inside a plan: adds a batch, so that each sample weighs the same whatever its batch's size.
    pub fn add(&self, targets: &Tensor, outputs: &Tensor, losses: Tensor) -> Result<()> {
        let Compiled { loss, metrics, .. } = &*self.compiled;
        let metrics = metrics.iter().map(|metric| metric.values(targets, outputs, loss));
        for (sum, values) in self.sums.iter().zip([Ok(losses)].into_iter().chain(metrics)) {
            let values = values?;
            let per_sample = values.size() as f64 / targets.shape()[0] as f64;
            sum.assign(&sum.value()?.add(values.sum()?.div(per_sample)?)?)?;
        }
        Ok(())
    }

    pub fn averages(&self) -> Result<Logs> {
        let mut logs = Logs::default();
        for (name, sum) in self.compiled.names().zip(&self.sums).filter(|_| self.samples.get() > 0) {
            logs.set(name, sum.value()?.item()? / self.samples.get() as f64);
        }
        Ok(logs)
    }
}

impl Compiled {
    fn names(&self) -> impl Iterator<Item = &str> {
        ["loss"].into_iter().chain(self.metrics.iter().map(Metric::name))
    }
}

/// The loss and the metrics over some data, ready to be worked out again and again.
pub(super) struct Evaluation<'a> {
    pub pass: Pass<'a>,
    totals: Rc<Totals>,
}

impl<'a> Evaluation<'a> {
    pub fn new(model: &'a Model, data: &Data, batching: Batching) -> Result<Self> {
        let totals = Rc::new(Totals::new(model.engine(), &model.require_compiled()?));
        let sums = totals.clone();
        let pass = Pass::new(model, Feed::new(data, batching, None)?, move |x, y| {
            let outputs = model.forward(x, false)?;
            sums.add(y, &outputs, sums.compiled.loss.values(y, &outputs)?).map(|()| vec![])
        })?;
        Ok(Self { pass, totals })
    }

    pub fn run(&mut self, arena: &mut Arena) -> Result<Logs> {
        self.totals.reset()?;
        self.pass.feed.rewind();
        for _ in 0..self.pass.feed.steps {
            let (samples, _) = self.pass.run(arena)?;
            self.totals.samples.update(|so_far| so_far + samples);
        }
        self.totals.averages()
    }
}

impl Model {
    /// Chooses how the model is trained and scored. The optimizer's state starts afresh, and any
    /// earlier state is freed.
    pub fn compile(
        &self,
        optimizer: impl Into<Optimizer>,
        loss: Loss,
        metrics: impl IntoIterator<Item = Metric>,
    ) -> Result<()> {
        loss.check()?;
        let metrics: Vec<Metric> = metrics.into_iter().collect();
        for (index, name) in metrics.iter().map(Metric::name).enumerate() {
            ensure!(
                metrics[..index].iter().all(|other| other.name() != name),
                Argument,
                "the metric {name} is listed twice"
            );
        }
        let optimizer = Rc::new(optimizer.into().build(self.engine(), &[])?);
        self.compiled().replace(Some(Rc::new(Compiled {
            optimizer,
            loss,
            metrics,
            stopping: Cell::new(false),
        })));
        Ok(())
    }

    pub(super) fn require_compiled(&self) -> Result<Rc<Compiled>> {
        self.compiled().borrow().clone().ok_or_else(|| {
            error!(Argument, "the model has not been compiled"; "call compile with an optimizer and a loss first")
        })
    }

    /// Its optimizer's state, through which the learning rate is read and set.
    pub fn optimizer(&self) -> Result<Rc<OptimizerState>> {
        Ok(self.require_compiled()?.optimizer.clone())
    }

    /// From a callback: ends the fit that is under way, after the current batch.
    pub fn stop_training(&self) -> Result<()> {
        self.require_compiled().map(|compiled| compiled.stopping.set(true))
    }

    /// The loss and the metrics on `x` and `y`, in batches of 32.
    pub fn evaluate(&self, x: &Tensor, y: &Tensor) -> Result<Logs> {
        self.evaluate_data(&Data::new(x, y)?, Batching::default())
    }

    /// The loss and the metrics on any [`Data`].
    pub fn evaluate_data(&self, data: &Data, batching: Batching) -> Result<Logs> {
        let mut evaluation = Evaluation::new(self, data, batching)?;
        evaluation.run(&mut Arena::new(self.engine(), evaluation.pass.workspace_bytes())?)
    }

    /// The outputs for the rows of `x`, worked out in batches of 32.
    pub fn predict(&self, x: &Tensor) -> Result<Tensor> {
        self.predict_data(&Data::new(x, x)?, Batching::default())
    }

    /// The outputs for any [`Data`], in the order of its rows. Its targets are not used.
    pub fn predict_data(&self, data: &Data, batching: Batching) -> Result<Tensor> {
        let mut pass = Pass::new(self, Feed::new(data, batching, None)?, |x, _| {
            let outputs = self.forward(x, false)?;
            ensure!(outputs.shape().first() == x.shape().first(), Shape,
                "predict needs an output for each sample, but inputs of shape {} gave {}", x.shape(), outputs.shape();
                "use apply for a model that mixes its samples");
            Ok(vec![outputs])
        })?;
        let mut arena = Arena::new(self.engine(), pass.workspace_bytes())?;
        let (Some(samples), Some(batch)) = (pass.feed.samples(), pass.output_spec()) else {
            let batches = (0..pass.feed.steps).map(|_| pass.run(&mut arena)?.1.get(0));
            return Tensor::concatenate(&batches.collect::<Result<Vec<_>>>()?, 0);
        };
        let (all, mut done) =
            (Variable::zeros(self.engine(), batch.with_shape(batch.shape.with(0, samples)?)), 0);
        while done < samples {
            let (rows, outputs) = pass.run(&mut arena)?;
            outputs.write_rows(0, &all, done)?;
            done += rows;
        }
        all.value()
    }
}
