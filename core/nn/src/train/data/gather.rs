//! Gathering a batch from rows that lie in tensors: inside a plan, or on the host.

use alloc::{rc::Rc, vec::Vec};
use core::ops::Range;

use super::{Batch, Order, Part, Rows, SampleLoader};
use crate::{
    Result, Tensor,
    collect::TryVec,
    ext::{TensorExt, copy_rows},
};

impl Rows {
    /// Inside a plan: the `size` samples from position `start` on, out of each of the tensors `whole`.
    pub(super) fn gather(
        &self,
        whole: &[Tensor],
        permutation: Option<&Tensor>,
        start: Tensor,
        size: usize,
    ) -> Result<Vec<Tensor>> {
        let first = self.samples.start as i64;
        let shuffled = match permutation {
            Some(permutation) if first == 0 => Some(permutation.rows_at(&start, size)?),
            Some(permutation) => Some(permutation.rows_at(&start.sub(first)?, size)?.add(first)?),
            None => None,
        };
        let Some(windows) = self.windows else {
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

    /// The same samples, of which each batch is copied out before its plan runs.
    pub(super) fn as_loader(&self) -> Result<SampleLoader> {
        let rows = self.clone();
        let load = move |order: Order, positions: Range<usize>| {
            let samples = positions.map(|position| rows.samples.start + order.sample(position));
            rows.copy(&Vec::from_iter(samples))
        };
        Ok(SampleLoader {
            empty: self.copy(&[])?,
            samples: self.samples.len(),
            batch_size: self.batch_size,
            shuffle: self.shuffle,
            part: Part::all_of(self.samples.len()),
            load: Rc::new(load),
        })
    }

    fn copy(&self, samples: &[usize]) -> Result<Batch> {
        let Some(windows) = self.windows else {
            return self.whole.try_map(|tensor| copy_rows(tensor, samples));
        };
        let first_row = |sample| windows.start_index + sample * windows.sequence_stride;
        let first_rows = Vec::from_iter(samples.iter().map(first_row));
        let length = windows.sequence_length;
        let steps = |first| (0..length).map(move |step| first + step * windows.sampling_rate);
        let series = copy_rows(
            &self.whole.inputs[0],
            &Vec::from_iter(first_rows.iter().flat_map(steps)),
        )?;
        let series = series.reshape_to(series.shape().splice(0..1, &[samples.len(), length])?)?;
        let targets = self
            .whole
            .targets
            .iter()
            .map(|targets| copy_rows(targets, &first_rows));
        Ok(Batch::new(&[series], &targets.try_vec()?))
    }
}
