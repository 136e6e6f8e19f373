//! Running a model without training: `evaluate` and `predict`.

use alloc::{rc::Rc, vec, vec::Vec};

use super::{
    bytes::saturating_sum,
    data::{Batch, Batching, Data, Feed, Purpose},
    logs::Logs,
    runner::{Arena, KeptPlans, Runner, Tracker, Trainer, checks},
};
use crate::{
    Result, Spec, Tensor, Variable, budget,
    collect::TryVec,
    ext::VariableExt,
    nn::{Context, Model},
    program::untraced,
};

/// A recorded evaluation of some data, which `fit` runs again after each epoch.
pub(crate) struct Evaluation<'a> {
    pub runner: Runner<'a>,
    tracker: Rc<Tracker>,
}

impl<'a> Evaluation<'a> {
    pub fn new(trainer: &'a dyn Trainer, data: &Data, batching: Batching) -> Result<Self> {
        let model = trainer.model();
        let tracker = Rc::new(Tracker::new(&model.require_compiled()?));
        let feed = Feed::new(model, data, batching, Purpose::Evaluating)?;
        let step = {
            let tracker = tracker.clone();
            move |batch| {
                trainer.test(batch, &tracker)?;
                Ok(vec![])
            }
        };
        let runner = Runner::new(model, feed, None, step)?;
        Ok(Self { runner, tracker })
    }

    pub fn run(&mut self, arena: &mut Arena) -> Result<Logs> {
        self.runner.barrier("an evaluation", [0; 3])?;
        self.tracker.reset()?;
        self.runner.feed.rewind();
        for batches in 1..=self.runner.feed.steps {
            self.runner.run(arena)?;
            self.tracker.count_batch(batches)?;
            if batches < self.runner.feed.steps && !self.runner.feed.has_next()? {
                break;
            }
        }
        self.tracker.averages()
    }
}

pub(crate) fn evaluate(trainer: &dyn Trainer, data: &Data, batching: Batching) -> Result<Logs> {
    let mut evaluation = Evaluation::new(trainer, data, batching)?;
    checks::rows(trainer.model(), data)?;
    let mut arena = evaluation.runner.arena(0)?;
    untraced(trainer.model().engine(), || evaluation.run(&mut arena))
}

/// What a model keeps from one `predict` to the next.
struct KeptPredictions(KeptPlans);

impl Model {
    /// The loss and the metrics on `x` and `y`, in batches of 32.
    pub fn evaluate(&self, x: &Tensor, y: &Tensor) -> Result<Logs> {
        self.evaluate_data(&Data::new(x, y)?, Batching::default())
    }

    /// The loss and the metrics on any [`Data`].
    pub fn evaluate_data(&self, data: &Data, batching: Batching) -> Result<Logs> {
        evaluate(self, data, batching)
    }

    /// The output for the rows of `x`, worked out in batches of 32.
    pub fn predict(&self, x: &Tensor) -> Result<Tensor> {
        let data = Data::rows(Batch::new(core::slice::from_ref(x), &[]))?;
        self.only(self.predict_data(&data, Batching::default())?)
    }

    /// Every output for any [`Data`], in the order of its samples. Its targets are not used.
    pub fn predict_data(&self, data: &Data, batching: Batching) -> Result<Vec<Tensor>> {
        // In a custom function, a prediction of real data is a constant.
        untraced(self.engine(), || self.predict_batches(data, batching))
    }

    fn predict_batches(&self, data: &Data, batching: Batching) -> Result<Vec<Tensor>> {
        let feed = Feed::new(self, data, batching, Purpose::Predicting)?;
        let kept = self.take_kept::<KeptPredictions>().map(|kept| kept.0);
        let mut runner = Runner::new(self, feed, kept, |batch| {
            let outputs = self.run(&batch.inputs, Context::default())?;
            let input_shape = batch.inputs[0].shape();
            for shape in outputs.iter().map(Tensor::shape) {
                ensure!(
                    shape.first() == input_shape.first(),
                    Shape,
                    "predict needs an output for each sample, but inputs of shape {input_shape} \
                     gave {shape}";
                    "use apply for a model that mixes its samples"
                );
            }
            Ok(outputs)
        })?;
        checks::inputs(self, data)?;
        // A map may change the number of samples.
        let keeps_rows = runner
            .output_specs()
            .first()
            .is_some_and(|output| output.shape[0] == runner.feed.batch_size);
        let Some(available) = runner.feed.count().filter(|_| keeps_rows) else {
            let mut arena = runner.arena(0)?;
            return self.predict_generated(&mut runner, &mut arena);
        };
        let samples = available.min(runner.feed.steps * runner.feed.batch_size);

        // Each batch is written straight into its rows of the results.
        let whole = |spec: Spec| {
            Ok(Variable::zeros(
                self.engine(),
                spec.with_shape(spec.shape.with(0, samples)?),
            ))
        };
        let results = runner.output_specs().into_iter().map(whole).try_vec()?;
        let mut done = 0;
        let result_bytes = saturating_sum(results.iter().map(|result| result.spec().bytes()));
        let mut arena = runner.arena(result_bytes)?;
        while done < samples {
            let (size, outputs) = runner.run(&mut arena)?;
            for (index, result) in results.iter().enumerate() {
                budget::write_rows(&outputs, index, result, done)?;
            }
            done += size;
        }
        if let Some(plans) = runner.into_kept()? {
            self.keep(KeptPredictions(plans));
        }
        results.iter().map(Variable::snapshot).try_vec()
    }

    /// A generator's samples cannot be counted beforehand, so its batches are joined afterwards.
    fn predict_generated(&self, runner: &mut Runner, arena: &mut Arena) -> Result<Vec<Tensor>> {
        let mut parts: Vec<Vec<Tensor>> = Vec::new();
        for step in 0..runner.feed.steps {
            if step > 0 && !runner.feed.has_next()? {
                break;
            }
            let (_, outputs) = runner.run(arena)?;
            parts.resize(self.outputs().len(), Vec::new());
            for (index, part) in parts.iter_mut().enumerate() {
                part.push(outputs.get(index)?);
            }
        }
        parts
            .iter()
            .map(|part| Tensor::concatenate(part, 0))
            .collect()
    }
}
