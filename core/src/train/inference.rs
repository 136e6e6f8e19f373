//! Running a model without training: `evaluate` and `predict`.

use alloc::{rc::Rc, vec, vec::Vec};

use super::{bytes::sum, data::{Batch, Batching, Data, Feed, Purpose}, logs::Logs, runner::{Arena, Pass, Totals, checks}};
use crate::{Result, Spec, Tensor, Variable, nn::{Context, Model}, order::TryVec};

/// The loss and the metrics over some data, ready to be worked out again and again.
pub(crate) struct Evaluation<'a> {
    pub pass: Pass<'a>,
    totals: Rc<Totals>,
}

impl<'a> Evaluation<'a> {
    pub fn new(model: &'a Model, data: &Data, batching: Batching) -> Result<Self> {
        let totals = Rc::new(Totals::new(&model.require_compiled()?));
        let (sums, feed) = (totals.clone(), Feed::new(data, batching, Purpose::Scoring)?);
        let pass = Pass::new(model, feed, move |batch| sums.score(model, &batch, false).map(|_| vec![]))?;
        Ok(Self { pass, totals })
    }

    pub fn run(&mut self, arena: &mut Arena) -> Result<Logs> {
        self.pass.meet("an evaluation", [0; 3])?;
        self.totals.reset()?;
        self.pass.feed.rewind();
        for batches in 1..=self.pass.feed.steps {
            self.pass.run(arena)?;
            self.totals.count_batch(batches)?;
        }
        self.totals.averages()
    }
}

impl Model {
    /// The loss and the metrics on `x` and `y`, in batches of 32.
    pub fn evaluate(&self, x: &Tensor, y: &Tensor) -> Result<Logs> {
        self.evaluate_data(&Data::new(x, y)?, Batching::default())
    }

    /// The loss and the metrics on any [`Data`].
    pub fn evaluate_data(&self, data: &Data, batching: Batching) -> Result<Logs> {
        let mut evaluation = Evaluation::new(self, data, batching)?;
        checks::rows(self, data)?;
        let mut arena = evaluation.pass.arena(0)?;
        evaluation.run(&mut arena)
    }

    /// The output for the rows of `x`, worked out in batches of 32.
    pub fn predict(&self, x: &Tensor) -> Result<Tensor> {
        self.only(
            self.predict_data(&Data::rows(Batch::new(core::slice::from_ref(x), &[]))?, Batching::default())?,
        )
    }

    /// Every output for any [`Data`], in the order of its samples. Its targets are not used.
    pub fn predict_data(&self, data: &Data, batching: Batching) -> Result<Vec<Tensor>> {
        let mut pass = Pass::new(self, Feed::new(data, batching, Purpose::Predicting)?, |batch| {
            let (outputs, given) = (self.run(&batch.inputs, Context::default())?, batch.inputs[0].shape());
            for shape in outputs.iter().map(Tensor::shape) {
                ensure!(shape.first() == given.first(), Shape,
                    "predict needs an output for each sample, but inputs of shape {given} gave {shape}";
                    "use apply for a model that mixes its samples");
            }
            Ok(outputs)
        })?;
        checks::inputs(data)?;
        let Some(samples) = pass.feed.count().map(|all| all.min(pass.feed.steps * pass.feed.batch_size))
        else {
            let mut arena = pass.arena(0)?;
            return self.predict_generated(&mut pass, &mut arena);
        };
        let whole =
            |spec: Spec| Ok(Variable::zeros(self.engine(), spec.with_shape(spec.shape.with(0, samples)?)));
        let (results, mut done) = (pass.output_specs().into_iter().map(whole).try_vec()?, 0);
        let mut arena = pass.arena(sum(results.iter().map(|result| result.spec().bytes())))?;
        while done < samples {
            let (size, outputs) = pass.run(&mut arena)?;
            results
                .iter()
                .enumerate()
                .try_for_each(|(index, result)| outputs.write_rows(index, result, done))?;
            done += size;
        }
        results.into_iter().map(|result| Ok(result.value()?.with_notes(Default::default()))).collect()
    }

    /// A generator's samples cannot be counted beforehand, so its batches are joined afterwards.
    fn predict_generated(&self, pass: &mut Pass, arena: &mut Arena) -> Result<Vec<Tensor>> {
        let mut parts: Vec<Vec<Tensor>> = Vec::new();
        for _ in 0..pass.feed.steps {
            let (_, outputs) = pass.run(arena)?;
            parts.resize(self.outputs().len(), Vec::new());
            parts
                .iter_mut()
                .enumerate()
                .try_for_each(|(index, part)| outputs.get(index).map(|batch| part.push(batch)))?;
        }
        parts.iter().map(|part| Tensor::concatenate(part, 0)).collect()
    }
}
