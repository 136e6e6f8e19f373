//! Keeping the batches of a pass, so that later passes need not make them again.

use alloc::{boxed::Box, rc::Rc, vec::Vec};

use super::{Batch, Data, DataSource, Passes};
use crate::{
    DType, Engine, Result, Shape, Tensor,
    collect::TryVec,
    ext::{EngineExt, set_rows},
};

/// One tensor of every batch, joined as they come.
enum Column {
    Numbers(Tensor),
    Strings(Vec<Rc<str>>),
}

impl Data {
    /// Goes through the data now, with its maps, and keeps the result in tensors.
    ///
    /// Samples that were shuffled for each pass still are. Batches from a generator, from a zip, or
    /// of differing shapes are kept as they came.
    pub fn cache(&self, engine: &Engine) -> Result<Self> {
        ensure!(
            !matches!(self.source, DataSource::Generator { steps: None, .. }),
            Argument,
            "a generator with no end cannot be cached";
            "give it steps, or take some batches first"
        );
        if let Some((samples, batch_size)) = self.batching()
            && let Some(whole) = self.as_one_batch(engine, samples, batch_size)?
        {
            let cached = Self::rows(whole)?.batched(batch_size, self.shuffles())?;
            return Ok(Self {
                shuffle_seed: self.shuffle_seed,
                ..cached
            });
        }
        let checked = |batch| engine.check_interrupt().and(batch);
        let batches: Rc<[Batch]> = self.batches(engine).map(checked).try_vec()?.into();
        let len = batches.len();
        ensure!(len > 0, Shape, "there are no batches to cache");
        let start = move || {
            let batches = batches.clone();
            Box::new((0..len).map(move |step| Ok(batches[step].clone()))) as super::Pass
        };
        Ok(DataSource::Iterator(Passes::in_order(Some(len), start)).into())
    }

    /// All the samples, unless a map has changed their number or gives differing shapes. Each batch
    /// is written into its place, so that the data never exists twice.
    fn as_one_batch(
        &self,
        engine: &Engine,
        samples: usize,
        batch_size: usize,
    ) -> Result<Option<Batch>> {
        let mut first: Option<Batch> = None;
        let mut columns = Vec::new();
        for (start, batch) in (0..samples).step_by(batch_size).zip(self.pass(None)) {
            engine.check_interrupt()?;
            let batch = batch?;
            let rows = Vec::from_iter(start..samples.min(start.saturating_add(batch_size)));
            let like = first.get_or_insert_with(|| batch.clone());
            let is_alike = |(a, b): (&Tensor, &Tensor)| {
                a.dtype() == b.dtype() && a.shape()[1..] == b.shape()[1..]
            };
            if batch.count()? != rows.len()
                || batch.tensors().count() != like.tensors().count()
                || !batch.tensors().zip(like.tensors()).all(is_alike)
            {
                return Ok(None);
            }
            if columns.is_empty() {
                let column = |part: &Tensor| match part.dtype() {
                    DType::String => Ok(Column::Strings(Vec::new())),
                    dtype => engine
                        .zeros(part.shape().with(0, samples)?, dtype)
                        .map(Column::Numbers),
                };
                columns = batch.tensors().map(column).try_vec()?;
            }
            for (column, part) in columns.iter_mut().zip(batch.tensors()) {
                match column {
                    Column::Numbers(whole) => {
                        set_rows(whole, 1, &rows, Shape::new([rows.len()])?, part)?
                    }
                    Column::Strings(whole) => whole.extend_from_slice(part.as_strings()?),
                }
            }
        }
        let Some(like) = first else {
            return Ok(None);
        };
        let whole = |(column, part): (Column, &Tensor)| match column {
            Column::Numbers(whole) => Ok(whole),
            Column::Strings(whole) => engine.strings(part.shape().with(0, samples)?, whole),
        };
        Ok(Some(
            like.with_tensors(
                &columns
                    .into_iter()
                    .zip(like.tensors())
                    .map(whole)
                    .try_vec()?,
            ),
        ))
    }
}
