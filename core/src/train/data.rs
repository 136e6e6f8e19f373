//! Where batches come from. Rows are gathered inside the plan from where they lie, so no data is
//! ever copied whole.

use alloc::rc::Rc;
use core::{fmt, ops::Range};

use crate::{DType, Result, Shape, Spec, Tensor, Variable};

const DEFAULT_BATCH_SIZE: usize = 32;

/// Inputs and targets for `fit`, `evaluate` and `predict`: rows of two tensors, or a generator.
/// It has no position of its own, so one can serve many calls.
#[derive(Clone)]
pub struct Data(Source);

#[derive(Clone)]
enum Source {
    Rows { x: Tensor, y: Tensor, rows: Range<usize>, batch_size: Option<usize>, shuffle: Option<bool> },
    Generator { batch: Rc<Generate>, steps: Option<usize> },
}

type Generate = dyn Fn(usize) -> Result<(Tensor, Tensor)>;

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
        Self { batch_size: Some(batch_size), steps: None }
    }
}

impl Data {
    /// The rows of `x` with the rows of `y`, batched and shuffled as the call that uses them says.
    pub fn new(x: &Tensor, y: &Tensor) -> Result<Self> {
        let rows = 0..count_rows(x, y)?;
        Ok(Self(Source::Rows { x: x.clone(), y: y.clone(), rows, batch_size: None, shuffle: None }))
    }

    /// The same rows with a batch size of their own, and shuffled anew for each epoch of training or not.
    pub fn dataset(x: &Tensor, y: &Tensor, batch_size: usize, shuffle: bool) -> Result<Self> {
        let (rows, batch_size) = (0..count_rows(x, y)?, Some(positive("batch_size", batch_size)?));
        Ok(Self(Source::Rows { x: x.clone(), y: y.clone(), rows, batch_size, shuffle: Some(shuffle) }))
    }

    /// Batches made on demand by `batch(step)`. The step counts from 0, and starts again after
    /// `steps` if that is given; otherwise the call that uses it must say how many to take.
    pub fn generator(
        steps: Option<usize>,
        batch: impl Fn(usize) -> Result<(Tensor, Tensor)> + 'static,
    ) -> Result<Self> {
        Ok(Self(Source::Generator {
            batch: Rc::new(batch),
            steps: steps.map(|n| positive("steps", n)).transpose()?,
        }))
    }

    /// The first rows, and the last `fraction` of them.
    pub(super) fn split(&self, fraction: f64) -> Result<(Self, Self)> {
        let Source::Rows { x, y, rows, batch_size: None, .. } = &self.0 else {
            bail!(Argument, "validation_split needs tensors, not a dataset or a generator"; "use validation_data");
        };
        let cut = libm::floor(rows.len() as f64 * (1.0 - fraction)) as usize;
        ensure!(
            0 < cut && cut < rows.len(),
            Argument,
            "a validation_split of {fraction} leaves no samples on one side, as there are {}",
            rows.len()
        );
        let part =
            |rows| Self(Source::Rows { x: x.clone(), y: y.clone(), rows, batch_size: None, shuffle: None });
        Ok((part(0..cut), part(cut..rows.end)))
    }

    /// Whether it decides its own batch size.
    pub(super) fn is_batched(&self) -> bool {
        !matches!(self.0, Source::Rows { batch_size: None, .. })
    }
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Source::Rows { x, y, .. } => write!(f, "dataset({}, {})", x.spec(), y.spec()),
            Source::Generator { .. } => f.write_str("generator"),
        }
    }
}

fn positive(name: &str, value: usize) -> Result<usize> {
    ensure!(value > 0, Argument, "{name} must be at least 1");
    Ok(value)
}

fn count_rows(x: &Tensor, y: &Tensor) -> Result<usize> {
    x.engine().check_owns(y.engine())?;
    x.buffer().and(y.buffer())?;
    let (x, y) = (x.shape(), y.shape());
    let (Some(&rows), Some(&targets)) = (x.first(), y.first()) else {
        bail!(Shape, "data needs a first axis that counts the samples, but the shapes are {x} and {y}");
    };
    ensure!(rows == targets, Shape, "x has {rows} samples but y has {targets}: their shapes are {x} and {y}";
        "give one target for each sample");
    ensure!(rows > 0, Shape, "there are no samples: x has shape {x}");
    ensure!(i32::try_from(rows).is_ok(), Shape, "at most {} samples can be batched, not {rows}", i32::MAX);
    Ok(rows)
}

/// One call's walk through some [`Data`]. At the end it starts again.
pub(super) struct Feed {
    source: Source,
    batch_size: usize,
    /// The batches that one epoch or one evaluation takes.
    pub steps: usize,
    position: usize,
    /// Where the next rows start, on the device so that a step needs nothing from the host.
    cursor: Option<Variable>,
    /// The shuffled row numbers, once drawn.
    order: Option<Tensor>,
    shuffle: bool,
}

/// What a plan is recorded for: the tensors that it is given, and how many rows it takes of them.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct BatchKey {
    pub inputs: [Spec; 3],
    pub rows: usize,
}

impl Feed {
    /// `shuffle` is `None` outside training, and otherwise what `fit` was told.
    pub fn new(data: &Data, batching: Batching, shuffle: Option<Option<bool>>) -> Result<Self> {
        let requested = batching.batch_size.map(|size| positive("batch_size", size)).transpose()?;
        let steps = batching.steps.map(|steps| positive("the number of steps", steps)).transpose()?;
        let mut feed = Self {
            source: data.0.clone(),
            batch_size: 0,
            steps: 0,
            position: 0,
            cursor: None,
            order: None,
            shuffle: false,
        };
        match &data.0 {
            Source::Rows { x, rows, batch_size, shuffle: own, .. } => {
                feed.batch_size = agreed("batch_size", *batch_size, requested)?
                    .unwrap_or(DEFAULT_BATCH_SIZE)
                    .min(rows.len());
                feed.shuffle =
                    shuffle.map_or(Ok(Some(false)), |told| agreed("shuffle", *own, told))?.unwrap_or(true);
                let available = rows.len().div_ceil(feed.batch_size);
                feed.steps = steps
                    .map_or(available, |steps| if shuffle.is_some() { steps } else { steps.min(available) });
                let cursor = Variable::zeros(x.engine(), Spec { shape: Shape::SCALAR, dtype: DType::I32 });
                cursor.set_name("position in the data");
                feed.cursor = Some(cursor);
            }
            Source::Generator { steps: own, .. } => {
                ensure!(
                    requested.is_none(),
                    Argument,
                    "batch_size cannot be used with a generator, which makes its own batches"
                );
                ensure!(
                    shuffle != Some(Some(true)),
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

    /// Goes back to the first batch.
    pub fn rewind(&mut self) {
        self.position = 0;
    }

    /// The samples in the first `steps` batches, unless a generator makes them.
    pub fn samples(&self) -> Option<usize> {
        let Source::Rows { rows, .. } = &self.source else { return None };
        Some(self.steps.saturating_mul(self.batch_size).min(rows.len()))
    }

    /// The kinds of batch that are known to come: the full one and the short last one.
    pub fn known_keys(&self) -> impl Iterator<Item = BatchKey> + use<> {
        let keys = if let Source::Rows { x, y, rows, .. } = &self.source {
            let order = Shape::new([rows.len()])
                .ok()
                .filter(|_| self.shuffle)
                .map(|shape| Spec { shape, dtype: DType::I32 });
            let inputs = [x.spec(), y.spec(), order.unwrap_or(y.spec())];
            [self.batch_size, rows.len() % self.batch_size]
                .map(|rows| (rows > 0).then_some(BatchKey { inputs, rows }))
        } else {
            [None; 2]
        };
        keys.into_iter().flatten()
    }

    /// The inputs for the next run of a plan: x, y, and the order of their rows if that is shuffled.
    pub fn next(&mut self) -> Result<([Tensor; 3], BatchKey)> {
        let (x, y, rows) = match &self.source {
            Source::Rows { x, y, rows, .. } => {
                self.position %= rows.len().div_ceil(self.batch_size);
                if let (0, Some(cursor)) = (self.position, &self.cursor) {
                    cursor.assign(&x.engine().full([], rows.start as f64, DType::I32)?)?;
                    self.order = None;
                    self.order = self.shuffle.then(|| x.engine().permutation(rows.len())).transpose()?;
                }
                (x.clone(), y.clone(), self.batch_size.min(rows.len() - self.position * self.batch_size))
            }
            Source::Generator { batch, steps } => {
                self.position %= steps.unwrap_or(usize::MAX);
                let (x, y) = batch(self.position)?;
                let rows = count_rows(&x, &y)
                    .map_err(|error| error.within(format_args!("the generator's batch {}", self.position)))?;
                (x, y, rows)
            }
        };
        self.position += 1;
        let order = self.order.as_ref().unwrap_or(&y).clone();
        let inputs = [x, y, order];
        let key = BatchKey { inputs: inputs.each_ref().map(Tensor::spec), rows };
        Ok((inputs, key))
    }

    /// Inside a plan: the batch's x and y, given the plan's inputs.
    pub fn gather(&self, inputs: &[Tensor], rows: usize) -> Result<(Tensor, Tensor)> {
        let Some(cursor) = &self.cursor else { return Ok((inputs[0].clone(), inputs[1].clone())) };
        let start = cursor.value()?;
        let picked = self.shuffle.then(|| inputs[2].rows_at(&start, rows)).transpose()?;
        let pick = |whole: &Tensor| {
            picked.as_ref().map_or_else(|| whole.rows_at(&start, rows), |rows| whole.take(rows, 0))
        };
        let batch = (pick(&inputs[0])?, pick(&inputs[1])?);
        cursor.assign(&start.add(rows as i64)?)?;
        Ok(batch)
    }
}

/// An option that both a dataset and the call that uses it may give.
fn agreed<T: PartialEq + fmt::Display>(name: &str, own: Option<T>, told: Option<T>) -> Result<Option<T>> {
    if let (Some(own), Some(told)) = (&own, &told) {
        ensure!(own == told, Argument, "{name} is {told} here, but the dataset was made with {own}"; "give it in one place");
    }
    Ok(own.or(told))
}
