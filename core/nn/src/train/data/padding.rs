//! Running each batch of padded sequences at the length of its own longest row.
//!
//! Each length needs a plan, so lengths are rounded up to a few buckets: the multiples of 8 up to
//! 64, and then four to each doubling (80, 96, 112, 128, 160, ..).

use alloc::vec::Vec;
use core::ops::Range;

use super::{Batch, Purpose};
use crate::{
    DType, OPEN, Result, Tensor,
    nn::{Model, PaddingMask},
};

const SMALLEST_STEP: usize = 8;
const BUCKETS_PER_DOUBLING: usize = 4;

/// How a model's batches can change their length and give the same results.
#[derive(Clone, Copy)]
pub(crate) struct Padding {
    mask: PaddingMask,
    /// If there is a target for each step, the one that the loss ignores.
    ignored_target: Option<i64>,
}

impl Padding {
    /// `None` unless the padded steps of `batch` are known to count for nothing.
    pub fn of(model: &Model, batch: &Batch, purpose: Purpose) -> Option<Self> {
        let mask = model.padding_mask()?;
        let shape = batch.inputs.get(mask.input)?.shape();
        let is_per_step = |tensor: &Tensor| tensor.shape() == shape;
        if shape.rank() != 2 || shape[1] == 0 || !batch.inputs.iter().all(is_per_step) {
            return None;
        }
        let mut padding = Self {
            mask,
            ignored_target: None,
        };
        if model.output()?.shape().get(1) == Some(&OPEN) {
            // A prediction has the outputs of the padded steps too, and a metric counts them.
            let compiled = model
                .compiled()
                .filter(|_| purpose != Purpose::Predicting)?;
            let has_metrics = compiled.entries.iter().any(|(_, metric)| metric.is_some());
            if has_metrics || !batch.targets.iter().all(is_per_step) || !batch.weights.is_empty() {
                return None;
            }
            padding.ignored_target = Some(compiled.objectives[0].loss.as_ref()?.ignored_class()?);
        }
        Some(padding)
    }

    /// The length at which each row of `batch` could be run.
    pub fn lengths(self, batch: &Batch) -> Result<Vec<usize>> {
        let mask = &batch.inputs[self.mask.input];
        // Attention spreads evenly over a row that is all padding, so its length matters.
        let whole = mask.shape()[1];
        let mut lengths = ends(mask, 0, whole)?;
        if let (Some(ignored), Some(targets)) = (self.ignored_target, batch.targets.first()) {
            for (length, end) in lengths.iter_mut().zip(ends(targets, ignored, 0)?) {
                *length = end.max(*length);
            }
        }
        let bucket = |length: usize| {
            let step = (length.next_power_of_two() / (2 * BUCKETS_PER_DOUBLING)).max(SMALLEST_STEP);
            let rounded = length.next_multiple_of(step);
            rounded.min(self.mask.max_length).max(length)
        };
        Ok(lengths.into_iter().map(bucket).collect())
    }

    /// `batch`, cut or padded to `length` steps.
    pub fn resize(self, mut batch: Batch, length: usize) -> Result<Batch> {
        let resize = |tensor: &mut Tensor, filler: i64| -> Result<()> {
            let steps = tensor.shape()[1];
            if length < steps {
                *tensor = tensor.slice(1, ..length as isize)?;
            } else if length > steps {
                *tensor = tensor.pad([[0, 0], [0, length - steps]], filler as f64)?;
            }
            Ok(())
        };
        for input in &mut batch.inputs {
            resize(input, 0)?;
        }
        if let Some(ignored) = self.ignored_target {
            for targets in &mut batch.targets {
                resize(targets, ignored)?;
            }
        }
        Ok(batch)
    }
}

/// A batch that is run as a whole, at its bucket's length if `model` allows that.
pub(crate) fn bucketed(model: &Model, batch: Batch, purpose: Purpose) -> Result<Batch> {
    let Some(padding) = Padding::of(model, &batch, purpose) else {
        return Ok(batch);
    };
    match padding.lengths(&batch)?.into_iter().max() {
        Some(length) => padding.resize(batch, length),
        None => Ok(batch),
    }
}

/// For each row, one past its last value other than `filler`, or `if_none`.
fn ends(rows: &Tensor, filler: i64, if_none: usize) -> Result<Vec<usize>> {
    fn scan<T: Copy + Into<f64>>(values: &[T], steps: usize, filler: f64) -> Vec<Option<usize>> {
        let last = |row: &[T]| row.iter().rposition(|&value| value.into() != filler);
        values.chunks(steps).map(last).collect()
    }
    let steps = rows.shape()[1];
    let lasts = match rows.dtype() {
        DType::I32 => scan(&rows.to_vec::<i32>()?, steps, filler as f64),
        _ => scan(&rows.to_f64_vec()?, steps, filler as f64),
    };
    let end = |last: Option<usize>| last.map_or(if_none, |last| last + 1);
    Ok(lasts.into_iter().map(end).collect())
}

/// The lengths of rows that lie in tensors, whose batches are cut inside their plans.
pub(super) struct Trimming {
    pub padding: Padding,
    /// Of each sample.
    lengths: Vec<usize>,
    /// The samples in the order of this pass, if they are shuffled.
    pub order: Option<Vec<i32>>,
    /// That of the current batch. Before the first, it is the longest.
    pub length: usize,
}

impl Trimming {
    pub fn new(padding: Padding, whole: &Batch, samples: Range<usize>) -> Result<Self> {
        let steps = whole.inputs[0].shape()[1];
        let lengths = padding.lengths(whole)?;
        let mut trimming = Self {
            padding,
            lengths: lengths[samples]
                .iter()
                .map(|&length| length.min(steps))
                .collect(),
            order: None,
            length: 0,
        };
        trimming.length = trimming.longest();
        Ok(trimming)
    }

    pub fn longest(&self) -> usize {
        self.lengths.iter().copied().max().unwrap_or(0)
    }

    /// Moves on to the batch at these positions of the pass.
    pub fn select(&mut self, positions: Range<usize>) {
        let sample = |position: usize| match &self.order {
            Some(order) => order[position] as usize,
            None => position,
        };
        let lengths = positions.map(|position| self.lengths[sample(position)]);
        self.length = lengths.max().unwrap_or(0);
    }
}
