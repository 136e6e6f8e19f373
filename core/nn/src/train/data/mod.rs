//! Descriptions of where batches come from.

mod batch;
mod cache;
mod feed;
mod gather;
pub(crate) mod order;
pub(crate) mod padding;
mod pipeline;
mod stages;

use alloc::{boxed::Box, rc::Rc, vec, vec::Vec};
use core::{cell::RefCell, fmt, iter, ops::Range};

pub use batch::{Batch, IntoBatch};
pub(crate) use feed::{Counts, DEFAULT_BATCH_SIZE, Feed, Purpose, UNKNOWN_STEPS};
use order::{Order, Part};

use crate::{Result, Tensor, ext::EngineExt};

/// Samples for `fit`, `evaluate` and `predict`: rows of tensors, windows of a series, a generator
/// or an iterator. It has no position of its own, so one can serve many calls.
#[derive(Clone)]
pub struct Data {
    source: DataSource,
    /// Applied to each batch of the source, in this order.
    maps: Vec<Map>,
    /// In a zip, datasets that have the same one are shuffled alike.
    shuffle_seed: Option<u64>,
}

type Map = Rc<dyn Fn(Batch) -> Result<Batch>>;

impl From<DataSource> for Data {
    fn from(source: DataSource) -> Self {
        Self {
            source,
            maps: Vec::new(),
            shuffle_seed: None,
        }
    }
}

#[derive(Clone)]
pub(crate) enum DataSource {
    Rows(Rows),
    Generator {
        batch: Rc<dyn Fn(usize) -> Result<Batch>>,
        steps: Option<usize>,
    },
    Loader(SampleLoader),
    Iterator(Passes),
}

/// Batches that can only be taken in order.
#[derive(Clone)]
pub(crate) struct Passes {
    /// Starts a pass through the data, shuffled by a seed if it is given one.
    pub start: Rc<dyn Fn(Option<u64>) -> Pass>,
    /// The batches in a pass, if that is known.
    pub len: Option<usize>,
    /// Whether a seed makes a difference.
    pub shuffles: bool,
    /// Whether it is made from data that has maps.
    pub has_maps: bool,
}

impl Passes {
    fn in_order(len: Option<usize>, start: impl Fn() -> Pass + 'static) -> Self {
        Self {
            start: Rc::new(move |_| start()),
            len,
            shuffles: false,
            has_maps: false,
        }
    }
}

pub(crate) type Pass = Box<dyn Iterator<Item = Result<Batch>>>;

type LoadFn = dyn Fn(Order, Range<usize>) -> Result<Batch>;

#[derive(Clone)]
pub(crate) struct SampleLoader {
    /// A batch of no samples, which has the types and the other sizes of every batch.
    pub empty: Batch,
    pub samples: usize,
    pub batch_size: Option<usize>,
    pub shuffle: Option<bool>,
    /// Where those lie among all that `load` has.
    pub part: Part,
    pub load: Rc<LoadFn>,
}

impl SampleLoader {
    /// Batch number `index` of a pass that is shuffled by `seed`.
    pub fn batch(&self, index: usize, batch_size: usize, seed: Option<u64>) -> Result<Batch> {
        let start = index * batch_size;
        let order = Order {
            samples: self.samples,
            seed,
            part: self.part,
        };
        (self.load)(
            order,
            start..self.samples.min(start.saturating_add(batch_size)),
        )
    }
}

#[derive(Clone)]
pub(crate) struct Rows {
    /// The tensors that batches are gathered from.
    pub whole: Batch,
    /// The rows, or the windows, that are used.
    pub samples: Range<usize>,
    pub batch_size: Option<usize>,
    pub shuffle: Option<bool>,
    pub windows: Option<Windows>,
}

/// How [`Data::windows`] cuts up a series.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Windows {
    /// The steps in a window.
    pub sequence_length: usize,
    /// The rows from the start of one window to the start of the next.
    pub sequence_stride: usize,
    /// The rows from one step to the next.
    pub sampling_rate: usize,
    /// The first row that is used.
    pub start_index: usize,
    /// The row after the last that is used.
    pub end_index: Option<usize>,
}

impl Windows {
    /// Every run of this many rows.
    pub fn of(sequence_length: usize) -> Self {
        Self {
            sequence_length,
            sequence_stride: 1,
            sampling_rate: 1,
            start_index: 0,
            end_index: None,
        }
    }
}

/// How `evaluate` and `predict` go through their data.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Batching {
    /// The samples in a batch, unless the data says. By default 32.
    pub batch_size: Option<usize>,
    /// The number of batches. By default, all of them.
    pub steps: Option<usize>,
}

impl Batching {
    /// Batches of `batch_size` samples.
    pub fn of(batch_size: usize) -> Self {
        Self {
            batch_size: Some(batch_size),
            steps: None,
        }
    }
}

impl Data {
    /// The rows of `x` with the rows of `y`, batched and shuffled as the call that uses them says.
    pub fn new(x: &Tensor, y: &Tensor) -> Result<Self> {
        Self::rows((x.clone(), y.clone()).into())
    }

    /// [`new`](Self::new) for any number of inputs, targets and sample weights.
    pub fn rows(whole: Batch) -> Result<Self> {
        let samples = whole.count()?;
        Ok(Self::unchecked(whole, samples))
    }

    /// Windows of `series`, each with the row of `targets` at which it starts. They are gathered a
    /// batch at a time, and never exist all at once.
    pub fn windows(series: &Tensor, targets: Option<&Tensor>, windows: Windows) -> Result<Self> {
        let Windows {
            sequence_length: length,
            sequence_stride: stride,
            sampling_rate: rate,
            start_index: start,
            end_index,
        } = windows;
        positive("sequence_length", length)?;
        positive("sequence_stride", stride)?;
        positive("sampling_rate", rate)?;
        let count = |tensor: &Tensor| {
            series.engine().check_owns(tensor.engine())?;
            Batch::new(core::slice::from_ref(tensor), &[]).count()
        };
        let rows = count(series)?;
        let span = (length - 1).saturating_mul(rate);
        let end = end_index.unwrap_or(rows);
        ensure!(
            end <= rows,
            Argument,
            "end_index is {end}, but the series has {rows} rows"
        );
        // A window can start at any row that has a target and leaves room for the whole window.
        let target_rows = targets.map_or(Ok(rows), count)?;
        let starts = end
            .saturating_sub(span)
            .min(target_rows)
            .saturating_sub(start);
        ensure!(
            starts > 0,
            Shape,
            "no window spanning {} rows fits between rows {start} and {end}",
            span.saturating_add(1)
        );
        let whole = Batch {
            inputs: vec![series.clone()],
            targets: targets.into_iter().cloned().collect(),
            ..Batch::default()
        };
        let windows = Some(Windows {
            sequence_stride: stride.min(rows),
            sampling_rate: rate.min(rows),
            ..windows
        });
        Ok(Self::from(DataSource::Rows(Rows {
            whole,
            samples: 0..starts.div_ceil(stride),
            batch_size: None,
            shuffle: None,
            windows,
        })))
    }

    /// The same samples with a batch size of their own, and shuffled anew for each epoch of
    /// training or not.
    pub fn batched(self, batch_size: usize, shuffle: bool) -> Result<Self> {
        let batch_size = Some(positive("batch_size", batch_size)?);
        let shuffle = Some(shuffle);
        let source = match self.source {
            DataSource::Rows(rows) => DataSource::Rows(Rows {
                batch_size,
                shuffle,
                ..rows
            }),
            DataSource::Loader(loader) => DataSource::Loader(SampleLoader {
                batch_size,
                shuffle,
                ..loader
            }),
            DataSource::Generator { .. } | DataSource::Iterator(_) => {
                bail!(Argument, "a generator makes its own batches"; "set the batch size and the shuffle before zip")
            }
        };
        Ok(Self { source, ..self })
    }

    /// Batches made on demand by `batch(step)`, as an `(x, y)` or a [`Batch`]. The step counts from
    /// 0, and starts again after `steps` if that is given; otherwise the call that uses it must say
    /// how many to take.
    pub fn generator<B: Into<Batch>>(
        steps: Option<usize>,
        batch: impl Fn(usize) -> Result<B> + 'static,
    ) -> Result<Self> {
        let steps = steps.map(|steps| positive("steps", steps)).transpose()?;
        Ok(Self::from(DataSource::Generator {
            batch: Rc::new(move |step| batch(step).map(Into::into)),
            steps,
        }))
    }

    /// Batches from an iterator of any length, which `start` makes anew for each pass. An epoch is
    /// one pass, unless the fit has `steps_per_epoch`.
    ///
    /// ```
    /// # use nnscript_nn::prelude::*;
    /// let engine = Engine::cpu();
    /// let model = Model::sequential(&engine, [1]).add(Dense::new(1)).build()?;
    /// model.compile(Sgd::new().learning_rate(0.1), Loss::MeanSquaredError, [])?;
    ///
    /// let data = Data::iterator(move || {
    ///     let engine = engine.clone();
    ///     "1 -1 0.5".split(' ').map(move |word| {
    ///         let x = engine.tensor([1, 1], &[word.parse::<f64>().unwrap()])?;
    ///         Ok((x.clone(), x.mul(2)?))
    ///     })
    /// });
    /// assert!(model.fit_data(&data, Fit::epochs(30))?.last("loss") < Some(1e-3));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn iterator<I>(start: impl Fn() -> I + 'static) -> Self
    where
        I: IntoIterator<Item: IntoBatch, IntoIter: 'static> + 'static,
    {
        let start = move || Box::new(start().into_iter().map(IntoBatch::into_batch)) as Pass;
        DataSource::Iterator(Passes::in_order(None, start)).into()
    }

    /// Batches from an iterator that cannot start again, such as a channel. Each use of the data
    /// goes on where the last one stopped.
    pub fn stream(
        batches: impl IntoIterator<Item: IntoBatch, IntoIter: 'static> + 'static,
    ) -> Self {
        let shared = Rc::new(RefCell::new(batches.into_iter().fuse()));
        Self::iterator(move || {
            let shared = shared.clone();
            iter::from_fn(move || shared.borrow_mut().next())
        })
    }

    /// Rows that are not validated, so that planning can use tensors with shapes and no values.
    pub(crate) fn unchecked(whole: Batch, samples: usize) -> Self {
        Self::from(DataSource::Rows(Rows {
            samples: 0..samples,
            whole,
            batch_size: None,
            shuffle: None,
            windows: None,
        }))
    }

    /// Its tensors, if batches are their rows as they are.
    pub(crate) fn as_rows(&self) -> Option<&Rows> {
        self.rows_before_maps().filter(|_| self.maps.is_empty())
    }

    pub(crate) fn rows_before_maps(&self) -> Option<&Rows> {
        if let DataSource::Rows(rows) = &self.source {
            Some(rows)
        } else {
            None
        }
    }

    /// Splits off the last `fraction` of the samples. Returns the rest, and then those.
    pub(crate) fn split(&self, fraction: f64) -> Result<(Self, Self)> {
        let Some(rows) = self.rows_before_maps().filter(|_| !self.is_batched()) else {
            bail!(
                Argument,
                "validation_split needs tensors, not a dataset or a generator";
                "use validation_data"
            );
        };
        let count = rows.samples.len();
        let cut = libm::floor(count as f64 * (1.0 - fraction)) as usize;
        ensure!(
            0 < cut && cut < count,
            Argument,
            "a validation_split of {fraction} leaves no samples on one side, as there are {count}"
        );
        let part = |samples| Self {
            source: DataSource::Rows(Rows {
                samples,
                ..rows.clone()
            }),
            ..self.clone()
        };
        Ok((part(0..cut), part(cut..count)))
    }

    /// Whether it decides its own batch size.
    pub(crate) fn is_batched(&self) -> bool {
        self.rows_before_maps()
            .is_none_or(|rows| rows.batch_size.is_some())
    }
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            DataSource::Rows(rows) => write!(f, "dataset of {} samples", rows.samples.len()),
            DataSource::Loader(loader) => write!(f, "dataset of {} samples", loader.samples),
            DataSource::Generator { .. } => f.write_str("generator"),
            DataSource::Iterator(Passes { len: Some(len), .. }) => {
                write!(f, "dataset of {len} batches")
            }
            DataSource::Iterator(_) => f.write_str("iterator"),
        }
    }
}

pub(crate) fn positive(name: &str, value: usize) -> Result<usize> {
    ensure!(value > 0, Argument, "{name} must be at least 1");
    Ok(value)
}

/// Samples that stay outside the engine until their batch is due, as in files. They are batched
/// and shuffled like rows: `load(order, positions)` gives the batch of each
/// `order.sample(position)`. `empty` is a batch of no samples, which tells the types and the
/// other sizes.
pub fn data_from_loader(
    empty: Batch,
    samples: usize,
    load: impl Fn(Order, Range<usize>) -> Result<Batch> + 'static,
) -> Result<Data> {
    ensure!(samples > 0, Shape, "there are no samples");
    ensure!(
        !empty.inputs.is_empty()
            && empty
                .tensors()
                .all(|tensor| tensor.shape().first() == Some(&0)),
        Shape,
        "a loader's empty batch needs an input, and a first axis of size 0 on every tensor"
    );
    Ok(Data::from(DataSource::Loader(SampleLoader {
        empty,
        samples,
        batch_size: None,
        shuffle: None,
        part: Part::all_of(samples),
        load: Rc::new(load),
    })))
}
