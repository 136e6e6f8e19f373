//! Iterating over [`Data`] during one `fit`, `evaluate` or `predict`.
//!
//! Each batch of rows is gathered inside the plan from the original tensors, so the data is never
//! copied whole. If a GPU has no room for the data, it stays on the host and the same gather
//! streams it a batch at a time.

use alloc::{rc::Rc, vec::Vec};
use core::{fmt, ops::Range};

use super::{Batch, Batching, Data, Order, DataSource, positive};
use crate::{DType, Result, Spec, Tensor, Variable, order::TryVec, train::bytes::saturating_sum};

const DEFAULT_BATCH_SIZE: usize = 32;

/// What the data is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// With what `fit` was told about shuffling.
    Training(Option<bool>),
    Evaluating,
    Predicting,
}

impl Purpose {
    pub fn name(self) -> &'static str {
        match self {
            Self::Training(_) => "training",
            Self::Evaluating => "evaluating",
            Self::Predicting => "predicting",
        }
    }
}

/// At the end of the data it starts again.
pub(crate) struct Feed {
    source: DataSource,
    pub purpose: Purpose,
    pub batch_size: usize,
    /// The batches that one epoch or one evaluation takes.
    pub steps: usize,
    position: usize,
    /// Where the next samples start, on the device so that a step needs nothing from the host.
    cursor: Option<Variable>,
    shuffle: bool,
    /// What a loader's samples are shuffled by in this pass.
    seed: Option<u64>,
    /// What a plan is given: the tensors of a batch or of the whole data, and then any shuffled order.
    pub inputs: Vec<Tensor>,
    /// How many of those are the model's inputs, targets and sample weights.
    pub counts: [usize; 3],
}

impl Feed {
    pub fn new(data: &Data, batching: Batching, purpose: Purpose) -> Result<Self> {
        let requested = batching.batch_size.map(|size| positive("batch_size", size)).transpose()?;
        let steps = batching.steps.map(|steps| positive("the number of steps", steps)).transpose()?;
        let (source, inputs) = (data.0.clone(), Vec::new());
        let mut feed = Self {
            source,
            purpose,
            batch_size: 0,
            steps: 0,
            position: 0,
            cursor: None,
            shuffle: false,
            seed: None,
            inputs,
            counts: [0; 3],
        };
        match &data.0 {
            DataSource::Rows(rows) => {
                let batch_size = reconcile("batch_size", rows.batch_size, requested)?;
                feed.set_batching(rows.samples.len(), batch_size, rows.shuffle, steps)?;
                let cursor = Variable::zeros(rows.whole.inputs[0].engine(), Spec::scalar(DType::I32));
                cursor.set_name("position in the data");
                feed.cursor = Some(cursor);
                for tensor in rows.whole.tensors() {
                    tensor.engine().0.streamable.borrow_mut().extend(tensor.buffer().map(Rc::downgrade));
                }
                feed.set_inputs(rows.whole.clone());
            }
            DataSource::Loader(loader) => {
                let batch_size = reconcile("batch_size", loader.batch_size, requested)?;
                feed.set_batching(loader.samples, batch_size, loader.shuffle, steps)?;
                feed.set_inputs(loader.empty.clone());
            }
            DataSource::Generator { steps: own, .. } => {
                ensure!(
                    requested.is_none(),
                    Argument,
                    "batch_size cannot be used with a generator, which makes its own batches"
                );
                ensure!(
                    purpose != Purpose::Training(Some(true)),
                    Argument,
                    "shuffle cannot be used with a generator, which chooses its own order"
                );
                feed.steps = steps.or(*own).ok_or_else(|| {
                    error!(Argument, "the generator does not say how many batches it has";
                        "give it steps, or pass steps_per_epoch, validation_steps or steps")
                })?;
            }
        }
        Ok(feed)
    }

    /// Settles the batches of data whose samples can be counted.
    fn set_batching(
        &mut self,
        samples: usize,
        batch_size: Option<usize>,
        shuffle: Option<bool>,
        steps: Option<usize>,
    ) -> Result<()> {
        self.batch_size = batch_size.unwrap_or(DEFAULT_BATCH_SIZE).min(samples);
        let available = samples.div_ceil(self.batch_size);
        self.steps = steps.unwrap_or(available);
        match self.purpose {
            Purpose::Training(requested) => self.shuffle = reconcile("shuffle", shuffle, requested)?.unwrap_or(true),
            _ => self.steps = self.steps.min(available),
        }
        Ok(())
    }

    fn set_inputs(&mut self, mut batch: Batch) {
        if self.purpose == Purpose::Predicting {
            batch = Batch::new(&batch.inputs, &[]);
        }
        self.counts = [batch.inputs.len(), batch.targets.len(), batch.weights.len()];
        self.inputs = batch.tensors().cloned().collect();
    }

    /// The batch that [`advance`](Self::advance) has just brought in from outside, and what to call it.
    pub fn incoming_batch(&self) -> Option<(Batch, impl fmt::Display + use<>)> {
        let owner = match self.source {
            DataSource::Rows(_) => return None,
            DataSource::Generator { .. } => "generator",
            DataSource::Loader(_) => "dataset",
        };
        let batch = self.regroup(self.inputs.clone());
        Some((batch, alloc::format!("the {owner}'s batch {}", self.position - 1)))
    }

    fn regroup(&self, mut parts: Vec<Tensor>) -> Batch {
        let (weights, targets) =
            (parts.split_off(self.counts[0] + self.counts[1]), parts.split_off(self.counts[0]));
        Batch { inputs: parts, targets, weights }
    }

    fn finish(&self) -> Result<()> {
        self.inputs.first().map_or(Ok(()), |input| input.engine().0.backend.finish())
    }

    /// Goes back to the first batch.
    pub fn rewind(&mut self) {
        self.position = 0;
    }

    /// The batches that it has given since it last started from the top.
    pub fn position(&self) -> usize {
        self.position
    }

    /// After the first batch of a pass: goes on as if `position` batches had been taken.
    pub fn skip_to(&mut self, position: usize) -> Result<()> {
        self.position = position;
        let (DataSource::Rows(rows), Some(cursor)) = (&self.source, &self.cursor) else { return Ok(()) };
        cursor.fill(
            (rows.samples.start + position.saturating_mul(self.batch_size).min(rows.samples.len())) as f64,
        )
    }

    /// All the samples there are, unless a generator makes them.
    pub fn samples(&self) -> Option<usize> {
        if let DataSource::Rows(rows) = &self.source { Some(rows.samples.len()) } else { None }
    }

    /// The same, with those that a loader brings.
    pub fn count(&self) -> Option<usize> {
        if let DataSource::Loader(loader) = &self.source { Some(loader.samples) } else { self.samples() }
    }

    /// What it allocates itself: the shuffled order, or a loader's batch.
    pub fn allocated_bytes(&self) -> usize {
        let given = if let DataSource::Loader(_) = self.source { 0 } else { self.counts.iter().sum() };
        saturating_sum(self.specs(self.batch_size).skip(given).map(|spec| spec.bytes()))
    }

    /// The sizes of batch that are known to come: the full one and the short last one.
    pub fn known_sizes(&self) -> impl Iterator<Item = usize> + use<> {
        self.count()
            .map(|samples| [self.batch_size, samples % self.batch_size])
            .into_iter()
            .flatten()
            .filter(|&size| size > 0)
    }

    /// The shapes of [`inputs`](Self::inputs) for `size` samples, with the order even before it is first drawn.
    pub fn specs(&self, size: usize) -> impl Iterator<Item = Spec> {
        let order =
            self.samples().filter(|_| self.shuffle).and_then(|samples| Spec::new([samples], DType::I32).ok());
        let spec = move |input: &Tensor| match input.shape().with(0, size) {
            Ok(shape) if self.samples().is_none() => input.spec().with_shape(shape),
            _ => input.spec(),
        };
        self.inputs[..self.counts.iter().sum()].iter().map(spec).chain(order)
    }

    /// The shapes of the model's inputs, but for the size of the batch.
    pub fn model_inputs(&self) -> Result<Vec<Spec>> {
        let steps = if let DataSource::Rows(rows) = &self.source {
            rows.windows.map(|windows| windows.sequence_length)
        } else {
            None
        };
        self.inputs[..self.counts[0]]
            .iter()
            .map(Tensor::spec)
            .map(|spec| Ok(spec.with_shape(spec.shape.splice(1..1, steps.as_slice())?)))
            .collect()
    }

    /// Readies the inputs for the next run of a plan, and returns the samples that it is to take.
    pub fn advance(&mut self) -> Result<usize> {
        let size = match &self.source {
            DataSource::Rows(rows) => {
                self.position %= rows.samples.len().div_ceil(self.batch_size);
                if let (0, Some(cursor)) = (self.position, &self.cursor) {
                    cursor.fill(rows.samples.start as f64)?;
                    self.inputs.truncate(self.counts.iter().sum());
                    self.inputs.extend(
                        self.shuffle.then(|| cursor.engine().permutation(rows.samples.len())).transpose()?,
                    );
                }
                self.batch_size.min(rows.samples.len() - self.position * self.batch_size)
            }
            DataSource::Generator { batch, steps } => {
                self.position %= steps.unwrap_or(usize::MAX);
                // A fault in the last batch must not be blamed on the making of this one.
                self.finish()?;
                self.inputs.clear();
                let (batch, position) = (batch(self.position)?, self.position);
                let size = batch.count().inspect(|_| self.set_inputs(batch));
                size.map_err(|error| error.within(format_args!("the generator's batch {position}")))?
            }
            DataSource::Loader(loader) => {
                self.position %= loader.samples.div_ceil(self.batch_size);
                if self.position == 0 {
                    self.seed = self.shuffle.then(|| loader.empty.inputs[0].engine().next_seed());
                }
                self.inputs.clear();
                let start = self.position * self.batch_size;
                let positions = start..loader.samples.min(start + self.batch_size);
                let batch = (loader.load)(Order { samples: loader.samples, seed: self.seed }, positions)?;
                batch.count().inspect(|_| self.set_inputs(batch))?
            }
        };
        self.position += 1;
        Ok(size)
    }

    /// Inside a plan: the `shard` of a batch of `size` samples, given the plan's inputs.
    pub fn gather(&self, inputs: &[Tensor], size: usize, shard: Range<usize>) -> Result<Batch> {
        let (whole, order) = inputs.split_at(self.counts.iter().sum());
        let parts = match (&self.source, &self.cursor) {
            (DataSource::Rows(rows), Some(cursor)) => {
                let (engine, start) = (cursor.engine(), cursor.value()?);
                cursor.assign(&start.add(size as i64)?)?;
                let (start, size) =
                    (if shard.start > 0 { start.add(shard.start as i64)? } else { start }, shard.len());
                match (order.first().map(|order| order.rows_at(&start, size)).transpose()?, rows.windows) {
                    (None, None) => whole.iter().map(|whole| whole.rows_at(&start, size)).try_vec()?,
                    (Some(picked), None) => {
                        whole.iter().map(|whole| whole.take(&picked, 0)).collect::<Result<_>>()?
                    }
                    (picked, Some(windows)) => {
                        let picked = picked.map_or_else(|| engine.count_to(size)? + start, Ok)?;
                        let firsts =
                            picked.mul(windows.sequence_stride as i64)?.add(windows.start_index as i64)?;
                        let steps =
                            engine.count_to(windows.sequence_length)?.mul(windows.sampling_rate as i64)?;
                        let indices = [firsts.expand_dims(1)?.add(steps)?, firsts];
                        whole
                            .iter()
                            .zip(&indices)
                            .map(|(whole, indices)| whole.take(indices, 0))
                            .collect::<Result<_>>()?
                    }
                }
            }
            _ if shard.len() == size => whole.to_vec(),
            _ => whole
                .iter()
                .map(|whole| whole.slice(0, shard.start as isize..shard.end as isize))
                .collect::<Result<_>>()?,
        };
        Ok(self.regroup(parts))
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        // A call that ends with a fault unreported is already failing, and must not fail a later one.
        let _ = self.finish();
        let DataSource::Rows(rows) = &self.source else { return };
        for tensor in rows.whole.tensors() {
            let (mut streamable, own) =
                (tensor.engine().0.streamable.borrow_mut(), tensor.buffer().map(Rc::as_ptr));
            if let Some(index) = streamable.iter().position(|data| Ok(data.as_ptr()) == own) {
                streamable.swap_remove(index);
            }
        }
    }
}

/// An option that both a dataset and the call that uses it may give.
fn reconcile<T: PartialEq + fmt::Display>(name: &str, own: Option<T>, requested: Option<T>) -> Result<Option<T>> {
    if let (Some(own), Some(requested)) = (&own, &requested) {
        ensure!(own == requested, Argument, "{name} is {requested} here, but the dataset was made with {own}"; "give it in one place");
    }
    Ok(own.or(requested))
}
