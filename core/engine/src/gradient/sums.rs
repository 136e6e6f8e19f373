//! Adding up the gradients that reach each tensor in a backward pass.
//!
//! The gradient of a slice is zero outside it. Padding each to the whole tensor would make a loop
//! over a sequence's steps quadratic, so slices' gradients wait until the sum is needed and are
//! then joined.

use alloc::{collections::BTreeMap, vec::Vec};
use core::ops::Range;

use crate::{
    collect::sorted_by,
    error::Result,
    op::{Pad, Slice},
    tensor::{Tensor, TensorExt},
};

/// The sums so far, by tensor id.
#[derive(Default)]
pub(super) struct Gradients(BTreeMap<u64, Sum>);

#[derive(Default)]
struct Sum {
    whole: Option<Tensor>,
    slices: Option<Slices>,
}

/// Gradients of slices along one axis, which has `len` entries.
struct Slices {
    axis: usize,
    len: usize,
    /// The entries that the parts have between them.
    covered: usize,
    parts: Vec<(Range<usize>, Tensor)>,
}

impl Gradients {
    pub fn add(&mut self, tensor: &Tensor, gradient: Tensor) -> Result<()> {
        self.0.entry(tensor.id()).or_default().add(gradient)
    }

    /// Adds the gradient of a `slice` of `tensor`.
    pub fn add_slice(&mut self, tensor: &Tensor, slice: &Slice, gradient: Tensor) -> Result<()> {
        let sum = self.0.entry(tensor.id()).or_default();
        let axis = slice.axis;
        let len = tensor.shape()[axis];
        let range = slice.range(&tensor.shape());
        // What waits never takes more memory than the whole tensor does.
        if sum
            .slices
            .as_ref()
            .is_some_and(|slices| slices.axis != axis || slices.covered + range.len() > len)
        {
            sum.join_slices()?;
        }
        let slices = sum.slices.get_or_insert(Slices {
            axis,
            len,
            covered: 0,
            parts: Vec::new(),
        });
        slices.covered += range.len();
        slices.parts.push((range, gradient));
        Ok(())
    }

    pub fn get(&mut self, id: u64) -> Result<Option<Tensor>> {
        let Some(sum) = self.0.get_mut(&id) else {
            return Ok(None);
        };
        sum.join_slices()?;
        Ok(sum.whole.clone())
    }

    /// The sum of the gradients of several tensors of one shape.
    pub fn total(&mut self, ids: &[u64]) -> Result<Option<Tensor>> {
        let mut total = Sum::default();
        for &id in ids {
            if let Some(gradient) = self.get(id)? {
                total.add(gradient)?;
            }
        }
        Ok(total.whole)
    }

    /// [`get`](Self::get), for the last time.
    pub fn take(&mut self, id: u64) -> Result<Option<Tensor>> {
        let Some(mut sum) = self.0.remove(&id) else {
            return Ok(None);
        };
        sum.join_slices()?;
        Ok(sum.whole)
    }
}

impl Sum {
    fn add(&mut self, gradient: Tensor) -> Result<()> {
        self.whole = Some(match self.whole.take() {
            Some(so_far) => so_far.add(gradient)?,
            None => gradient,
        });
        Ok(())
    }

    fn join_slices(&mut self) -> Result<()> {
        let Some(Slices {
            axis, len, parts, ..
        }) = self.slices.take()
        else {
            return Ok(());
        };
        let mut parts = sorted_by(parts, |(range, _)| range.start);
        // Each round joins parts that do not overlap, and leaves the others for the next.
        while !parts.is_empty() {
            let mut row = Vec::new();
            let mut end = 0;
            for (range, gradient) in core::mem::take(&mut parts) {
                if range.start < end {
                    parts.push((range, gradient));
                } else {
                    row.push((range.start - end, gradient));
                    end = range.end;
                }
            }
            self.add(joined(row, axis, len - end)?)?;
        }
        Ok(())
    }
}

/// The gradients side by side, each after its number of zeros, and then `tail` more zeros.
fn joined(row: Vec<(usize, Tensor)>, axis: usize, tail: usize) -> Result<Tensor> {
    let count = row.len();
    let mut padded = Vec::with_capacity(count);
    for (before, gradient) in row {
        let after = if padded.len() + 1 == count { tail } else { 0 };
        padded.push(match before + after {
            0 => gradient,
            _ => gradient.apply(Pad {
                axis,
                widths: [before.into(), after.into()],
                value: 0.0,
            })?,
        });
    }
    if count == 1 {
        Ok(padded.swap_remove(0))
    } else {
        Tensor::concatenate(&padded, axis as isize)
    }
}
