//! Iterating over [`Data`] during one `fit`, `evaluate` or `predict`.
//!
//! Each batch of rows is gathered inside the plan from the original tensors, so the data is never
//! copied whole. If a GPU has no room for the data, it stays on the host and the same gather
//! streams it a batch at a time.

use alloc::{string::String, vec::Vec};
use core::{fmt, ops::Range};

use super::{Batch, Batching, Data, DataSource, Order, Pass, Windows, positive};
use crate::{
    DType, Result, Spec, Tensor, Variable,
    budget::Streamable,
    collect::TryVec,
    ext::{EngineExt, TensorExt, VariableExt},
    nn::Model,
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
    /// For a user's step, the names of the inputs if they have any.
    input_names: Vec<String>,
    /// An iterator's pass that is under way.
    pass: Option<Pass>,
    /// The size of the next batch, if it has been fetched already.
    fetched: Option<usize>,
}

impl Feed {
    pub fn new(model: &Model, data: &Data, batching: Batching, purpose: Purpose) -> Result<Self> {
        let requested = batching
            .batch_size
            .map(|size| positive("batch_size", size))
            .transpose()?;
        let steps = batching
            .steps
            .map(|steps| positive("the number of steps", steps))
            .transpose()?;
        let mut feed = Self {
            model: model.clone(),
            source: data.0.clone(),
            purpose,
            batch_size: 0,
            steps: 0,
            position: 0,
            cursor: None,
            streamable: Vec::new(),
            shuffle: false,
            seed: None,
            inputs: Vec::new(),
            counts: Counts::default(),
            input_names: Vec::new(),
            pass: None,
            fetched: None,
        };
        match &data.0 {
            DataSource::Rows(rows) => {
                let batch_size = reconcile("batch_size", rows.batch_size, requested)?;
                feed.set_batching(rows.samples.len(), batch_size, rows.shuffle, steps)?;
                let cursor =
                    Variable::zeros(rows.whole.inputs[0].engine(), Spec::scalar(DType::I32));
                cursor.set_name("position in the data");
                feed.cursor = Some(cursor);
                feed.streamable
                    .extend(rows.whole.tensors().filter_map(Streamable::new));
                feed.set_inputs(rows.whole.clone())?;
            }
            DataSource::Loader(loader) => {
                let batch_size = reconcile("batch_size", loader.batch_size, requested)?;
                feed.set_batching(loader.samples, batch_size, loader.shuffle, steps)?;
                feed.set_inputs(loader.empty.clone())?;
            }
            DataSource::Iterator(_) => {
                check_makes_own_batches(requested, purpose)?;
                feed.steps = steps.unwrap_or(UNKNOWN_STEPS);
            }
            DataSource::Generator { steps: own, .. } => {
                check_makes_own_batches(requested, purpose)?;
                feed.steps = steps.or(*own).ok_or_else(|| {
                    error!(
                        Argument,
                        "the generator does not say how many batches it has";
                        "give it steps, or pass steps_per_epoch, validation_steps or steps"
                    )
                })?;
            }
        }
        Ok(feed)
    }

    /// Sets the batch size, the steps and the shuffling, for data with a known number of samples.
    fn set_batching(
        &mut self,
        samples: usize,
        batch_size: Option<usize>,
        shuffle: Option<bool>,
        steps: Option<usize>,
    ) -> Result<()> {
        let declared = self.model.batch_size();
        if let Some(declared) = declared {
            let batch_size = batch_size.unwrap_or(declared);
            ensure!(
                batch_size == declared && samples.is_multiple_of(declared),
                Shape,
                "the model's Input takes exactly {declared} samples at a time, but there are \
                 {samples} in batches of {batch_size}";
                "leave batch_size out, and give a multiple of {declared} samples"
            );
        }
        self.batch_size = batch_size
            .or(declared)
            .unwrap_or(DEFAULT_BATCH_SIZE)
            .min(samples);
        let available = samples.div_ceil(self.batch_size);
        self.steps = steps.unwrap_or(available);
        if let Purpose::Training { shuffle: requested } = self.purpose {
            self.shuffle = reconcile("shuffle", shuffle, requested)?.unwrap_or(true);
        } else {
            self.steps = self.steps.min(available);
        }
        Ok(())
    }

    fn set_inputs(&mut self, mut batch: Batch) -> Result<()> {
        if self.model.is_step() {
            self.input_names = core::mem::take(&mut batch.input_names);
        }
        batch = batch.ordered_for(&self.model)?;
        if self.purpose == Purpose::Predicting {
            batch = Batch::new(&batch.inputs, &[]);
        }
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
        self.count()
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
    pub fn model_inputs(&self) -> Result<Vec<Spec>> {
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
        let size = batch.count().map_err(|error| {
            error.within(format_args!("the iterator's batch {}", self.position))
        })?;
        self.set_inputs(batch).map(|()| Some(size))
    }

    /// [`advance`](Self::advance), such that the next call of that gives the same batch.
    pub fn peek(&mut self) -> Result<usize> {
        let size = self.advance()?;
        self.fetched = Some(size);
        Ok(size)
    }

    /// Prepares the inputs for the next run of a plan, and returns the size of that batch.
    pub fn advance(&mut self) -> Result<usize> {
        if let Some(size) = self.fetched.take() {
            return Ok(size);
        }
        let size = match &self.source {
            DataSource::Rows(rows) => {
                self.position %= rows.samples.len().div_ceil(self.batch_size);
                if self.position == 0
                    && let Some(cursor) = &self.cursor
                {
                    cursor.fill(rows.samples.start as f64)?;
                    self.inputs.truncate(self.counts.total());
                    if self.shuffle {
                        self.inputs
                            .push(cursor.engine().permutation(rows.samples.len())?);
                    }
                }
                self.batch_size
                    .min(rows.samples.len() - self.position * self.batch_size)
            }
            DataSource::Generator { batch, steps } => {
                self.position %= steps.unwrap_or(usize::MAX);
                // A device fault in the previous batch must not be reported as the generator's
                // error.
                self.finish()?;
                self.inputs.clear();
                let position = self.position;
                let batch = batch(position)?;
                let size = batch.count().map_err(|error| {
                    error.within(format_args!("the generator's batch {position}"))
                })?;
                self.set_inputs(batch)?;
                size
            }
            DataSource::Iterator(start) => {
                let start = start.clone();
                let mut size = self.next_of_pass()?;
                if size.is_none() {
                    self.position = 0;
                    self.pass = Some(start());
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
                let start = self.position * self.batch_size;
                let positions = start..loader.samples.min(start + self.batch_size);
                let order = Order {
                    samples: loader.samples,
                    seed: self.seed,
                };
                let batch = (loader.load)(order, positions)?;
                let size = batch.count()?;
                self.set_inputs(batch)?;
                size
            }
        };
        self.position += 1;
        Ok(size)
    }

    /// Inside a plan: gathers the rows `shard` of a batch of `size` samples from the plan's inputs.
    /// Without data parallelism, the shard is the whole batch.
    pub fn gather(&self, inputs: &[Tensor], size: usize, shard: Range<usize>) -> Result<Batch> {
        let (whole, permutation) = inputs.split_at(self.counts.total());
        let tensors = if let DataSource::Rows(rows) = &self.source
            && let Some(cursor) = &self.cursor
        {
            let mut start = cursor.value()?;
            cursor.assign(&start.add(size as i64)?)?;
            if shard.start > 0 {
                start = start.add(shard.start as i64)?;
            }
            gather_rows(whole, permutation.first(), rows.windows, start, shard.len())?
        } else if shard.len() == size {
            whole.to_vec()
        } else {
            let rows = shard.start as isize..shard.end as isize;
            whole
                .iter()
                .map(|tensor| tensor.slice(0, rows.clone()))
                .try_vec()?
        };
        Ok(self.regroup(tensors))
    }
}

/// The `size` samples from position `start` on, out of each of the tensors `whole`.
fn gather_rows(
    whole: &[Tensor],
    permutation: Option<&Tensor>,
    windows: Option<Windows>,
    start: Tensor,
    size: usize,
) -> Result<Vec<Tensor>> {
    let shuffled = match permutation {
        Some(permutation) => Some(permutation.rows_at(&start, size)?),
        None => None,
    };
    let Some(windows) = windows else {
        return match shuffled {
            Some(samples) => whole
                .iter()
                .map(|tensor| tensor.take(&samples, 0))
                .try_vec(),
            None => whole
                .iter()
                .map(|tensor| tensor.rows_at(&start, size))
                .try_vec(),
        };
    };

    let engine = start.engine();
    let samples = match shuffled {
        Some(samples) => samples,
        None => (engine.count_to(size)? + &start)?,
    };
    let first_rows = samples
        .mul(windows.sequence_stride as i64)?
        .add(windows.start_index as i64)?;
    let offsets = engine
        .count_to(windows.sequence_length)?
        .mul(windows.sampling_rate as i64)?;
    // The series gives every row of a window, and the targets give only its first.
    let indices = [first_rows.expand_dims(1)?.add(offsets)?, first_rows];
    whole
        .iter()
        .zip(&indices)
        .map(|(tensor, indices)| tensor.take(indices, 0))
        .try_vec()
}

impl Drop for Feed {
    fn drop(&mut self) {
        // A device fault is only left here if the call is failing anyway. It is discarded, so that
        // it does not fail the next call too.
        let _ = self.finish();
    }
}

/// An option that a dataset and the call that uses it may both set. If both do, they must agree.
fn reconcile<T: PartialEq + fmt::Display>(
    name: &str,
    own: Option<T>,
    requested: Option<T>,
) -> Result<Option<T>> {
    if let Some(own) = &own
        && let Some(requested) = &requested
    {
        ensure!(
            own == requested,
            Argument,
            "{name} is {requested} here, but the dataset was made with {own}";
            "give it in one place"
        );
    }
    Ok(own.or(requested))
}

fn check_makes_own_batches(requested: Option<usize>, purpose: Purpose) -> Result<()> {
    ensure!(
        requested.is_none(),
        Argument,
        "batch_size cannot be used with a generator, which makes its own batches"
    );
    ensure!(
        !matches!(
            purpose,
            Purpose::Training {
                shuffle: Some(true)
            }
        ),
        Argument,
        "shuffle cannot be used with a generator, which chooses its own order"
    );
    Ok(())
}
