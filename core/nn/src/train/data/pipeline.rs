//! Going through data, and making new data from it. Nothing is read until it is needed.

use alloc::{boxed::Box, rc::Rc, vec::Vec};
use core::iter;

use super::{Batch, DEFAULT_BATCH_SIZE, Data, DataSource, Part, Pass, Passes, Rows, SampleLoader};
use crate::{Engine, Result, Tensor, collect::TryVec, ext::copy_rows, op::mix};

/// Fixes which samples `take` and `skip` get of data that is shuffled.
const CUT_SEED: u64 = 0;

impl Data {
    /// The number of batches in a pass, if that is known without making one. Rows that have no
    /// [batch size](Self::batched) count as batches of 32, here and in the methods that follow.
    pub fn batch_count(&self) -> Option<usize> {
        match &self.source {
            DataSource::Generator { steps, .. } => *steps,
            DataSource::Iterator(passes) => passes.len,
            DataSource::Rows(_) | DataSource::Loader(_) => self
                .batching()
                .map(|(samples, batch_size)| samples.div_ceil(batch_size)),
        }
    }

    /// The samples and the batch size, if any sample can be had on demand.
    pub(super) fn batching(&self) -> Option<(usize, usize)> {
        let (samples, batch_size) = match &self.source {
            DataSource::Rows(rows) => (rows.samples.len(), rows.batch_size),
            DataSource::Loader(loader) => (loader.samples, loader.batch_size),
            DataSource::Generator { .. } | DataSource::Iterator(_) => return None,
        };
        Some((samples, batch_size.unwrap_or(DEFAULT_BATCH_SIZE)))
    }

    /// Whether it was made to be shuffled for each pass.
    pub(crate) fn shuffles(&self) -> bool {
        match &self.source {
            DataSource::Rows(Rows { shuffle, .. })
            | DataSource::Loader(SampleLoader { shuffle, .. }) => *shuffle == Some(true),
            DataSource::Generator { .. } => false,
            DataSource::Iterator(passes) => passes.shuffles,
        }
    }

    pub(crate) fn batch_size(&self) -> Option<usize> {
        self.batching().map(|(_, batch_size)| batch_size)
    }

    pub(super) fn has_maps(&self) -> bool {
        !self.maps.is_empty() || matches!(&self.source, DataSource::Iterator(it) if it.has_maps)
    }

    /// One pass through its batches, for a loop of your own. Data that is shuffled draws its order
    /// from `engine`.
    ///
    /// ```
    /// # use nnscript_nn::{prelude::*, train::Batch};
    /// let engine = Engine::cpu();
    /// let x = engine.arange(0.0, 10.0, 1.0, DType::F32)?;
    /// let data = Data::new(&x, &x)?
    ///     .batched(4, false)?
    ///     .map(|batch| Ok(Batch::new(&batch.inputs, &[batch.targets[0].mul(2)?])))
    ///     .skip(2)?;
    /// for batch in data.batches(&engine) {
    ///     assert_eq!(batch?.targets[0].to_vec::<f32>()?, [16.0, 18.0]);
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    pub fn batches(&self, engine: &Engine) -> impl Iterator<Item = Result<Batch>> + use<> {
        self.pass(self.shuffles().then(|| engine.next_seed()))
    }

    /// One pass with its maps applied. With no seed, nothing is shuffled.
    pub(crate) fn pass(&self, seed: Option<u64>) -> Pass {
        let seed = seed.filter(|_| self.shuffles());
        let steps = 0..self.batch_count().unwrap_or(usize::MAX);
        let batch_size = self.batch_size().unwrap_or_default();
        let load = |loader: Result<SampleLoader>| match loader {
            Ok(loader) => Box::new(
                steps
                    .clone()
                    .map(move |step| loader.batch(step, batch_size, seed)),
            ) as Pass,
            Err(error) => Box::new(iter::once(Err(error))),
        };
        let source = match self.source.clone() {
            DataSource::Rows(rows) => load(rows.as_loader()),
            DataSource::Loader(loader) => load(Ok(loader)),
            DataSource::Generator { batch, .. } => Box::new(steps.map(move |step| batch(step))),
            DataSource::Iterator(passes) => (passes.start)(seed),
        };
        let maps = self.maps.clone();
        Box::new(source.map(move |batch| maps.iter().try_fold(batch?, |batch, map| map(batch))))
    }

    /// With `function` applied to each batch.
    ///
    /// In `fit`, `evaluate` and `predict` it is recorded into the step, so it cannot read values, and
    /// its random numbers are new for each batch. It is called for each batch instead while the
    /// batches have strings, or if a [`zip`](Self::zip) follows.
    #[must_use]
    pub fn map(mut self, function: impl Fn(Batch) -> Result<Batch> + 'static) -> Self {
        self.maps.push(Rc::new(function));
        self
    }

    /// Its first `batches` batches.
    ///
    /// Samples that are shuffled are cut in one fixed random order, and shuffled within the part. So
    /// `take(n)` and `skip(n)` never share a sample.
    pub fn take(self, batches: usize) -> Result<Self> {
        self.cut(0, Some(batches))
    }

    /// Without its first `batches` batches: see [`take`](Self::take).
    pub fn skip(self, batches: usize) -> Result<Self> {
        self.cut(batches, None)
    }

    fn cut(self, skipped: usize, taken: Option<usize>) -> Result<Self> {
        let available = self.batch_count();
        let most = taken.unwrap_or(usize::MAX);
        let left = available.map(|count| count.saturating_sub(skipped).min(most));
        ensure!(
            most > 0 && left != Some(0),
            Argument,
            "{} leaves no batches of the {self:?}",
            if taken.is_some() { "take" } else { "skip" }
        );
        let (samples, batch_size) = self.batching().unwrap_or_default();
        let first = skipped * batch_size;
        let samples = (samples - first).min(most.saturating_mul(batch_size));
        let shuffles = self.shuffles();
        let cut_loader = |loader: SampleLoader| {
            let is_whole = loader.samples == loader.part.of;
            let seed = loader
                .part
                .seed
                .or((shuffles && is_whole).then_some(CUT_SEED));
            DataSource::Loader(SampleLoader {
                samples,
                batch_size: Some(batch_size),
                part: Part {
                    first: loader.part.first + first,
                    seed,
                    ..loader.part
                },
                ..loader
            })
        };
        let source = match self.source {
            DataSource::Rows(rows) if shuffles => cut_loader(rows.as_loader()?),
            DataSource::Rows(rows) => DataSource::Rows(Rows {
                samples: rows.samples.start + first..rows.samples.start + first + samples,
                batch_size: Some(batch_size),
                ..rows
            }),
            DataSource::Loader(loader) => cut_loader(loader),
            DataSource::Generator { batch, .. } => DataSource::Generator {
                batch: Rc::new(move |step| batch(skipped.saturating_add(step))),
                steps: left.or(taken),
            },
            DataSource::Iterator(passes) => {
                let start = passes.start.clone();
                DataSource::Iterator(Passes {
                    start: Rc::new(move |seed| {
                        // An error among the skipped batches is still reported.
                        let is_kept = move |(step, batch): &(usize, Result<Batch>)| {
                            *step >= skipped || batch.is_err()
                        };
                        Box::new(
                            start(seed)
                                .enumerate()
                                .filter(is_kept)
                                .map(|(_, batch)| batch)
                                .take(most),
                        )
                    }),
                    len: left,
                    ..passes
                })
            }
        };
        Ok(Self { source, ..self })
    }

    /// In a [`zip`](Self::zip), datasets of one length that have the same seed are shuffled alike.
    /// Any others are shuffled independently.
    #[must_use]
    pub fn shuffle_seed(self, seed: u64) -> Self {
        Self {
            shuffle_seed: Some(seed),
            ..self
        }
    }

    /// Two or three datasets side by side, until the shortest ends. All the tensors of the first
    /// one's batch are the inputs, those of the second the targets, and those of a third the sample
    /// weights. A [`map`](Self::map) can arrange them otherwise.
    pub fn zip(parts: &[Self]) -> Result<Self> {
        ensure!(
            (2..=3).contains(&parts.len()),
            Argument,
            "zip takes two or three datasets, not {}",
            parts.len();
            "for more, zip the zipped"
        );
        let mut sizes = parts.iter().filter_map(Self::batch_size);
        if let Some(first) = sizes.next()
            && let Some(other) = sizes.find(|&size| size != first)
        {
            bail!(
                Shape,
                "zip needs datasets of one batch size, not of {first} and {other}"
            );
        }

        let is_endless =
            |part: &&Self| matches!(part.source, DataSource::Generator { steps: None, .. });
        let lengths = parts
            .iter()
            .filter(|part| !is_endless(part))
            .map(Self::batch_count);
        let owned = parts.to_vec();
        let start = move |seed: Option<u64>| {
            let pass = |(index, part): (u64, &Self)| {
                part.pass(seed.map(|seed| mix(seed, part.shuffle_seed.unwrap_or(!index))))
            };
            let mut passes = Vec::from_iter((0..).zip(&owned).map(pass));
            Box::new(iter::from_fn(move || {
                let batches: Option<Vec<_>> = passes.iter_mut().map(Iterator::next).collect();
                Some(batches?.into_iter().try_vec().and_then(joined))
            })) as Pass
        };
        Ok(DataSource::Iterator(Passes {
            start: Rc::new(start),
            // An unknown length, which is `None`, is the least.
            len: lengths.min().flatten(),
            shuffles: parts.iter().any(Self::shuffles),
            has_maps: parts.iter().any(Self::has_maps),
        })
        .into())
    }
}

/// One batch of a zip. The last batch of the shortest dataset may be short, and the others are cut
/// to it.
fn joined(batches: Vec<Batch>) -> Result<Batch> {
    let size = batches
        .iter()
        .map(Batch::count)
        .try_vec()?
        .into_iter()
        .min()
        .unwrap_or(0);
    let rows = Vec::from_iter(0..size);
    let group = |batch: Option<&Batch>| {
        let cut = |tensor: &Tensor| {
            if tensor.shape()[0] == size {
                Ok(tensor.clone())
            } else {
                copy_rows(tensor, &rows)
            }
        };
        batch
            .into_iter()
            .flat_map(Batch::tensors)
            .map(cut)
            .try_vec()
    };
    let keeps_names = batches[0].targets.is_empty();
    Ok(Batch {
        inputs: group(batches.first())?,
        targets: group(batches.get(1))?,
        weights: group(batches.get(2))?,
        input_names: if keeps_names {
            batches[0].input_names.clone()
        } else {
            Vec::new()
        },
    })
}
