//! Iterating over [`Data`] during one `fit`, `evaluate` or `predict`.
//!
//! Each batch of rows is gathered inside the plan from the original tensors, so the data is never
//! copied whole. If a GPU has no room for the data, it stays on the host and the same gather
//! streams it a batch at a time.

mod batching;

use alloc::{string::String, vec::Vec};
use core::{fmt, ops::Range};

use super::{
    Batch, DataSource, Pass,
    padding::{Trimming, bucketed},
    stages::{Stages, with_random_states},
};
use crate::{
    DType, Result, Spec, Tensor, Variable,
    budget::Streamable,
    collect::TryVec,
    ext::{EngineExt, VariableExt},
    nn::Model,
    op::TensorType,
    program,
    train::bytes::saturating_sum,
};

pub(crate) const DEFAULT_BATCH_SIZE: usize = 32;

/// [`Feed::steps`] for an iterator that is to be taken to its end.
pub(crate) const UNKNOWN_STEPS: usize = usize::MAX;

/// What the data is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// `shuffle` is the option of `fit`, if it was given.
    Training {
        shuffle: Option<bool>,
    },
    Evaluating,
    Predicting,
}

impl Purpose {
    pub fn name(self) -> &'static str {
        match self {
            Self::Training { .. } => "training",
            Self::Evaluating => "evaluating",
            Self::Predicting => "predicting",
        }
    }
}

/// How many of a plan's input tensors belong to each part of a [`Batch`], in this order.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Counts {
    inputs: usize,
    targets: usize,
    weights: usize,
}

impl Counts {
    fn total(self) -> usize {
        self.inputs + self.targets + self.weights
    }
}

/// A position in some [`Data`], which supplies one batch after another and wraps round at the end.
pub(crate) struct Feed {
    model: Model,
    source: DataSource,
    stages: Stages,
    /// Whether maps may run in the next fetch, whose layers are not known yet.
    has_unseen_maps: bool,
    pub purpose: Purpose,
    pub batch_size: usize,
    /// The batches that one epoch or one evaluation takes.
    pub steps: usize,
    position: usize,
    /// Where the next samples start, on the device so that a step needs nothing from the host.
    pub cursor: Option<Variable>,
    /// While this feed lives, the engine may move the data to the host to make room.
    streamable: Vec<Streamable>,
    pub shuffle: bool,
    /// The seed that shuffles a loader's samples in this pass.
    seed: Option<u64>,
    /// The inputs of a plan: the tensors of a batch or of the whole data, and then any permutation.
    pub inputs: Vec<Tensor>,
    pub counts: Counts,
    /// For a map or a user's step, the names of the inputs if they have any.
    input_names: Vec<String>,
    /// An iterator's pass that is under way.
    pass: Option<Pass>,
    /// The size of the next batch, if it has been fetched already.
    fetched: Option<usize>,
    /// For rows in memory whose padding can be left out.
    trimming: Option<Trimming>,
}

impl Feed {
    /// `batch` as the model takes it.
    fn arranged(&self, mut batch: Batch) -> Result<Batch> {
        if !self.model.is_step() {
            batch = batch.ordered_for(&self.model)?;
        }
        if self.purpose == Purpose::Predicting {
            batch = Batch::new(&batch.inputs, &[]);
        }
        Ok(batch)
    }

    /// Takes a batch that has been fetched as the inputs, and gives its size.
    fn take_in(&mut self, batch: Batch, owner: &str) -> Result<usize> {
        let batch = self.stages.map_on_host(batch)?;
        let size = batch
            .count()
            .map_err(|error| error.within(format_args!("the {owner}'s batch {}", self.position)))?;
        self.set_inputs(batch).map(|()| size)
    }

    fn set_inputs(&mut self, mut batch: Batch) -> Result<()> {
        if !self.stages.has_maps_in_plan() {
            batch = self.arranged(batch)?;
            if matches!(
                self.source,
                DataSource::Generator { .. } | DataSource::Iterator(_)
            ) {
                batch = bucketed(&self.model, batch, self.purpose)?;
            }
        }
        self.stages.encode(&self.model, &mut batch)?;
        self.input_names = core::mem::take(&mut batch.input_names);
        self.counts = Counts {
            inputs: batch.inputs.len(),
            targets: batch.targets.len(),
            weights: batch.weights.len(),
        };
        self.inputs = batch.tensors().cloned().collect();
        Ok(())
    }

    /// The batch that [`advance`](Self::advance) has just fetched from a generator or a loader,
    /// with its name in error messages.
    pub fn incoming_batch(&self) -> Option<(Batch, impl fmt::Display + use<>)> {
        let owner = match self.source {
            _ if self.stages.has_maps_in_plan() => return None,
            DataSource::Rows(_) => return None,
            DataSource::Generator { .. } => "generator",
            DataSource::Iterator(_) => "iterator",
            DataSource::Loader(_) => "dataset",
        };
        let batch = self.regroup(self.inputs.clone());
        Some((
            batch,
            alloc::format!("the {owner}'s batch {}", self.position - 1),
        ))
    }

    /// Groups a flat list of tensors into inputs, targets and sample weights.
    fn regroup(&self, mut tensors: Vec<Tensor>) -> Batch {
        let weights = tensors.split_off(self.counts.inputs + self.counts.targets);
        let targets = tensors.split_off(self.counts.inputs);
        Batch {
            inputs: tensors,
            targets,
            weights,
            input_names: self.input_names.clone(),
        }
    }

    /// Waits for the device, and reports any fault in the work that was queued on it.
    fn finish(&self) -> Result<()> {
        let Some(input) = self.inputs.first() else {
            return Ok(());
        };
        input.engine().finish()
    }

    /// Goes back to the first batch.
    pub fn rewind(&mut self) {
        self.position = 0;
        self.pass = None;
        self.fetched = None;
    }

    /// The number of batches taken in this pass through the data.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Continues as if `position` batches had been taken. The first batch of the pass must have
    /// been fetched already, since that draws the shuffle.
    pub fn skip_to(&mut self, position: usize) -> Result<()> {
        while self.pass.is_some() && self.position < position {
            ensure!(
                self.next_of_pass()?.is_some(),
                File,
                "the backup stands at batch {position}, but the iterator has only {}",
                self.position
            );
            self.position += 1;
        }
        self.position = position;
        if let DataSource::Rows(rows) = &self.source
            && let Some(cursor) = &self.cursor
        {
            let skipped = position
                .saturating_mul(self.batch_size)
                .min(rows.samples.len());
            cursor.fill((rows.samples.start + skipped) as f64)?;
        }
        Ok(())
    }

    /// The number of samples, if the data is in memory.
    pub fn samples(&self) -> Option<usize> {
        if let DataSource::Rows(rows) = &self.source {
            Some(rows.samples.len())
        } else {
            None
        }
    }

    /// The number of samples, if the data is in memory or comes from a loader.
    pub fn count(&self) -> Option<usize> {
        if let DataSource::Loader(loader) = &self.source {
            Some(loader.samples)
        } else {
            self.samples()
        }
    }

    /// The steps that the current batch is cut to, if padding is left out.
    pub fn length(&self) -> Option<usize> {
        self.trimming.as_ref().map(|trimming| trimming.length)
    }

    /// The same for the longest batch that may come.
    pub fn longest(&self) -> Option<usize> {
        self.trimming.as_ref().map(Trimming::longest)
    }

    /// The bytes that the feed itself allocates: the permutation, or a loader's batch.
    pub fn allocated_bytes(&self) -> usize {
        let borrowed = if let DataSource::Loader(_) = self.source {
            0
        } else {
            self.counts.total()
        };
        saturating_sum(
            self.specs(self.batch_size)
                .skip(borrowed)
                .map(|spec| spec.bytes()),
        )
    }

    /// The sizes of batch that are known to come: the full one and the short last one.
    pub fn known_sizes(&self) -> impl Iterator<Item = usize> + use<> {
        // What becomes of strings shows only once they have been read.
        let has_strings =
            matches!(&self.source, DataSource::Loader(loader) if loader.empty.has_strings());
        self.count()
            .filter(|_| !has_strings)
            .map(|samples| [self.batch_size, samples % self.batch_size])
            .into_iter()
            .flatten()
            .filter(|&size| size > 0)
    }

    /// The shapes of [`inputs`](Self::inputs) for `size` samples. They include the permutation,
    /// even before it is first drawn.
    pub fn specs(&self, size: usize) -> impl Iterator<Item = Spec> {
        let order = self
            .samples()
            .filter(|_| self.shuffle)
            .and_then(|samples| Spec::new([samples], DType::I32).ok());
        let spec = move |input: &Tensor| match input.shape().with(0, size) {
            Ok(shape) if self.samples().is_none() => input.spec().with_shape(shape),
            _ => input.spec(),
        };
        self.inputs[..self.counts.total()]
            .iter()
            .map(spec)
            .chain(order)
    }

    /// The shapes of the model's inputs. The size of their batch axis is not meaningful.
    pub fn model_inputs(&self, size: usize) -> Result<Vec<Spec>> {
        if let Some(specs) = self.stages.encoded_inputs() {
            return Ok(specs.into());
        }
        if self.stages.has_maps_in_plan() {
            let mut specs = Vec::new();
            let types = self.specs(size).map(TensorType::of_input).try_vec()?;
            program::record(self.model.engine(), &types, |inputs| {
                specs.extend(
                    self.gather(inputs, size, None, &|size| 0..size)?
                        .inputs
                        .iter()
                        .map(Tensor::spec),
                );
                Ok(Vec::new())
            })?;
            return Ok(specs);
        }
        // Cutting a series into windows adds a time axis.
        let time_steps = if let DataSource::Rows(rows) = &self.source {
            rows.windows.map(|windows| windows.sequence_length)
        } else {
            None
        };
        self.inputs[..self.counts.inputs]
            .iter()
            .map(Tensor::spec)
            .map(|spec| Ok(spec.with_shape(spec.shape.splice(1..1, time_steps.as_slice())?)))
            .collect()
    }

    /// Whether the plans for its batches suit any other rows of the same shapes.
    pub fn has_plain_rows(&self) -> bool {
        matches!(&self.source, DataSource::Rows(rows) if rows.windows.is_none())
            && !self.stages.has_maps_in_plan()
    }

    /// The random streams that its maps draw from, which a backup needs.
    pub fn random_states(&self) -> Vec<Variable> {
        self.stages.random_states()
    }

    /// Whether the epoch or the evaluation goes on, if it has steps left. Only an iterator ends
    /// early.
    pub fn has_next(&mut self) -> Result<bool> {
        let wraps_round =
            self.steps != UNKNOWN_STEPS && matches!(self.purpose, Purpose::Training { .. });
        if self.pass.is_none() || wraps_round || self.fetched.is_some() {
            return Ok(true);
        }
        self.fetched = self.next_of_pass()?;
        self.position += usize::from(self.fetched.is_some());
        Ok(self.fetched.is_some())
    }

    /// Takes the next batch of an iterator's pass as the inputs, and gives its size.
    fn next_of_pass(&mut self) -> Result<Option<usize>> {
        self.finish()?;
        self.inputs.clear();
        let Some(batch) = self.pass.as_mut().and_then(Iterator::next).transpose()? else {
            self.pass = None;
            return Ok(None);
        };
        self.take_in(batch, "iterator").map(Some)
    }

    /// [`advance`](Self::advance), such that the next call of that gives the same batch.
    pub fn peek(&mut self) -> Result<usize> {
        let seed = self.model.engine().seed();
        let size = self.advance()?;
        if self.shuffle {
            // A backup repeats the shuffle from the seed that the first step finds.
            self.model.engine().set_seed(seed);
            self.rewind();
        } else {
            self.fetched = Some(size);
        }
        Ok(size)
    }

    /// Prepares the inputs for the next run of a plan, and returns the size of that batch.
    pub fn advance(&mut self) -> Result<usize> {
        if let Some(size) = self.fetched.take() {
            return Ok(size);
        }
        if !core::mem::take(&mut self.has_unseen_maps) {
            return self.fetch();
        }
        let engine = self.model.engine().clone();
        let (size, states) = with_random_states(&engine, || self.fetch());
        self.stages.note(states);
        size
    }

    fn fetch(&mut self) -> Result<usize> {
        let size = match &self.source {
            DataSource::Rows(rows) => {
                self.position %= rows.samples.len().div_ceil(self.batch_size);
                if self.position == 0
                    && let Some(cursor) = &self.cursor
                {
                    cursor.fill(rows.samples.start as f64)?;
                    self.inputs.truncate(self.counts.total());
                    if self.shuffle {
                        let permutation = cursor.engine().permutation(rows.samples.len())?;
                        if let Some(trimming) = &mut self.trimming {
                            trimming.order = Some(permutation.to_vec()?);
                        }
                        self.inputs.push(permutation);
                    }
                }
                let start = self.position * self.batch_size;
                let size = self.batch_size.min(rows.samples.len() - start);
                if let Some(trimming) = &mut self.trimming {
                    trimming.select(start..start + size);
                }
                size
            }
            DataSource::Generator { batch, steps } => {
                self.position %= steps.unwrap_or(usize::MAX);
                // A device fault in the previous batch must not be reported as the generator's
                // error.
                self.finish()?;
                self.inputs.clear();
                let batch = batch(self.position)?;
                self.take_in(batch, "generator")?
            }
            DataSource::Iterator(passes) => {
                let start = passes.start.clone();
                let mut size = self.next_of_pass()?;
                if size.is_none() {
                    self.position = 0;
                    self.pass = Some(start(self.shuffle.then(|| self.model.engine().next_seed())));
                    size = self.next_of_pass()?;
                }
                size.ok_or_else(|| error!(
                    Argument,
                    "the iterator has no batch to give";
                    "a stream can be gone through only once; Data::iterator starts again for each \
                     epoch"
                ))?
            }
            DataSource::Loader(loader) => {
                self.position %= loader.samples.div_ceil(self.batch_size);
                if self.position == 0 {
                    self.seed = self
                        .shuffle
                        .then(|| loader.empty.inputs[0].engine().next_seed());
                }
                self.inputs.clear();
                let batch = loader.batch(self.position, self.batch_size, self.seed)?;
                self.take_in(batch, "dataset")?
            }
        };
        self.position += 1;
        Ok(size)
    }

    /// Inside a plan: a batch of `size` samples from the plan's inputs, as the model takes it.
    /// Under data parallelism, `take_shard` gives this rank's rows of so many samples.
    pub fn gather(
        &self,
        inputs: &[Tensor],
        size: usize,
        length: Option<usize>,
        take_shard: &dyn Fn(usize) -> Range<usize>,
    ) -> Result<Batch> {
        if !self.stages.has_maps_in_plan() {
            let mut batch = self.gather_shard(inputs, size, take_shard(size))?;
            if let (Some(trimming), Some(length)) = (&self.trimming, length) {
                batch = trimming.padding.resize(batch, length)?;
            }
            return self.stages.with_stand_ins(batch);
        }
        // Every rank maps the whole batch, so that a map may mix samples and draws the same numbers.
        let whole = self.gather_shard(inputs, size, 0..size)?;
        let batch = self.arranged(self.stages.map_in_plan(self.model.engine(), whole)?)?;
        let size = batch.count_rows()?;
        let shard = take_shard(size);
        batch.try_map(|tensor| rows_of(tensor, &shard))
    }

    fn gather_shard(&self, inputs: &[Tensor], size: usize, shard: Range<usize>) -> Result<Batch> {
        let (whole, permutation) = inputs.split_at(self.counts.total());
        let tensors = if let DataSource::Rows(rows) = &self.source
            && let Some(cursor) = &self.cursor
        {
            let mut start = cursor.value()?;
            cursor.assign(&start.add(size as i64)?)?;
            if shard.start > 0 {
                start = start.add(shard.start as i64)?;
            }
            rows.gather(whole, permutation.first(), start, shard.len())?
        } else {
            whole
                .iter()
                .map(|tensor| rows_of(tensor, &shard))
                .try_vec()?
        };
        Ok(self.regroup(tensors))
    }
}

fn rows_of(tensor: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    if rows.len() == tensor.shape()[0] {
        Ok(tensor.clone())
    } else {
        tensor.slice(0, rows.start as isize..rows.end as isize)
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        // A device fault is only left here if the call is failing anyway. It is discarded, so that
        // it does not fail the next call too.
        let _ = self.finish();
    }
}
