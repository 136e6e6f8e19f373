//! Gather, scatter and one-hot kernels. Each checks every index before it writes anything.

use core::ops::Range;

use crate::{
    backend::{Fault, OpCall},
    cpu::{CACHE_LINE, Machine, Operands, Routine, simd::prefetch, slice_at, slice_at_mut},
    dtype::{DType, Number, for_dtype},
    error::Result,
    op,
    shape::Spec,
};

/// `Take` prefetches about this far ahead, within the two limits in rows below.
const PREFETCH_BYTES: usize = 8192;

/// The shortest prefetch distance.
const MIN_PREFETCH_ROWS: usize = 3;

/// The longest prefetch distance.
const MAX_PREFETCH_ROWS: usize = 32;

/// Only this much of a row is prefetched. The hardware prefetcher follows the rest.
const MAX_PREFETCHED_ROW_BYTES: usize = 1024;

/// The estimated cost of reaching a row that is not in cache.
pub(in crate::cpu) const ROW_MISS_CYCLES: usize = 100;

/// Tasks start on multiples of this many elements, so that they share no cache line.
const TASK_GRAIN: usize = 64;

/// Describes a tensor, of any type, of indices into an axis of length `len`.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Indices {
    dtype: DType,
    count: usize,
    len: usize,
    kind: IndexKind,
}

/// Decides the error message, and whether negative values count from the end, as only an `Index`
/// may.
#[derive(Clone, Copy, PartialEq)]
enum IndexKind {
    Index,
    Id,
    Label,
}

impl Indices {
    fn new(spec: Spec, len: usize) -> Self {
        Self {
            dtype: spec.dtype,
            count: spec.shape.size(),
            len,
            kind: IndexKind::Index,
        }
    }

    pub fn labels(spec: Spec, classes: usize) -> Self {
        Self {
            kind: IndexKind::Label,
            ..Self::new(spec, classes)
        }
    }

    /// # Safety
    /// `base` must point to the indices, and `position` must be below their count.
    #[inline(always)]
    unsafe fn value(&self, base: *const u8, position: usize) -> f64 {
        // SAFETY: the caller guarantees that `position` is inside the tensor, whose type is `T`.
        for_dtype!(self.dtype, T => unsafe { *base.cast::<T>().add(position) }.to_f64())
    }

    /// # Safety
    /// `base` must point to the tensor that this describes.
    pub unsafe fn check(&self, base: *const u8) -> Result<()> {
        let len = self.len;
        let lowest = if self.kind == IndexKind::Index {
            -(self.len as f64)
        } else {
            0.0
        };
        if self.dtype == DType::I32 {
            // SAFETY: the caller guarantees `count` indices at `base`, and their type is `int32`.
            let values = unsafe { slice_at(base.cast::<i32>(), 0, self.count) };
            let least = lowest as i32;
            let above = i32::try_from(len).unwrap_or(i32::MAX);
            // Comparisons vectorise everywhere, whereas SSE2 has no minimum of 32-bit integers.
            if values
                .iter()
                .fold(true, |fit, &value| fit & (value >= least) & (value < above))
            {
                return Ok(());
            }
        }
        // SAFETY: `position` is below `count`, and the caller guarantees that many indices at
        // `base`.
        let mut values = (0..self.count).map(|position| unsafe { self.value(base, position) });
        if let Some(value) = values
            .find(|&value| value != value as i64 as f64 || value < lowest || value >= len as f64)
        {
            Err(Fault::error(match self.kind {
                IndexKind::Index => Fault::Index { value, len },
                IndexKind::Id => Fault::Id { value, len },
                IndexKind::Label => Fault::Label { value, len },
            }))
        } else {
            Ok(())
        }
    }

    /// # Safety
    /// `base` must point to the indices, which must have passed [`check`](Self::check), and
    /// `position` must be below their count.
    #[inline(always)]
    pub unsafe fn get(&self, base: *const u8, position: usize) -> usize {
        // SAFETY: the caller guarantees that `position` is inside the tensor, and each branch reads
        // its type.
        let value = unsafe {
            if self.dtype == DType::I32 {
                *base.cast::<i32>().add(position) as isize
            } else {
                self.value(base, position) as isize
            }
        };
        if value < 0 {
            self.len - value.unsigned_abs()
        } else {
            value as usize
        }
    }
}

pub(in crate::cpu) struct Take {
    indices: Indices,
    outer: usize,
    row_bytes: usize,
}

impl Take {
    pub fn new(op: &op::Take, call: &OpCall) -> Self {
        let [outer, len, inner] = call.inputs[0].shape.around(op.axis..op.axis + 1);
        Self {
            indices: Indices {
                kind: if op.from_end {
                    IndexKind::Index
                } else {
                    IndexKind::Id
                },
                ..Indices::new(call.inputs[1], len)
            },
            outer,
            row_bytes: inner * call.inputs[0].dtype.size(),
        }
    }
}

impl Routine for Take {
    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let Indices { count, len, .. } = self.indices;
        let bytes = self.row_bytes;
        let from = operands.input::<u8>(0);
        let to = operands.output::<u8>(0);
        let rows = self.outer * count;
        let prefetch_distance =
            (PREFETCH_BYTES / bytes).clamp(MIN_PREFETCH_ROWS, MAX_PREFETCH_ROWS);
        // SAFETY: the indices are checked first, and each task writes only its own rows.
        unsafe {
            self.indices.check(operands.input(1))?;
            // Rows picked at random mostly miss the cache.
            machine.split(
                rows,
                1,
                rows.saturating_mul(ROW_MISS_CYCLES + bytes / 4),
                &|rows| {
                    let mut outer = rows.start / count;
                    let mut position = rows.start % count;
                    if bytes == 4 && self.indices.dtype == DType::I32 {
                        let from = from.cast::<[u8; 4]>();
                        let to = to.cast::<[u8; 4]>();
                        for outer in outer..rows.end.div_ceil(count) {
                            let first = rows.start.max(outer * count);
                            let end = rows.end.min((outer + 1) * count);
                            let indices = slice_at(
                                operands.input::<i32>(1),
                                first - outer * count,
                                end - first,
                            );
                            let line = from.add(outer * len);
                            let to = slice_at_mut(to, first, end - first);
                            for (to, &index) in to.iter_mut().zip(indices) {
                                *to = *line.add(
                                    (if index < 0 { len } else { 0 })
                                        .wrapping_add_signed(index as isize),
                                );
                            }
                        }
                        return;
                    }
                    let source = |outer: usize, position: usize| {
                        from.add(
                            (outer * len + self.indices.get(operands.input(1), position)) * bytes,
                        )
                    };
                    let prefetch_row = |outer: usize, position: usize| {
                        let upcoming = source(outer, position);
                        (0..bytes.min(MAX_PREFETCHED_ROW_BYTES))
                            .step_by(CACHE_LINE)
                            .for_each(|byte| prefetch(upcoming.add(byte)));
                    };
                    for position in
                        position..count.min(position + prefetch_distance.min(rows.len()))
                    {
                        prefetch_row(outer, position);
                    }
                    for row in rows.clone() {
                        if position + prefetch_distance < count
                            && row + prefetch_distance < rows.end
                        {
                            prefetch_row(outer, position + prefetch_distance);
                        }
                        to.add(row * bytes)
                            .copy_from_nonoverlapping(source(outer, position), bytes);
                        (outer, position) = if position + 1 == count {
                            (outer + 1, 0)
                        } else {
                            (outer, position + 1)
                        };
                    }
                },
            );
        }
        Ok(())
    }
}

pub(in crate::cpu) struct ScatterAdd {
    indices: Indices,
    outer: usize,
    inner: usize,
}

impl ScatterAdd {
    pub fn new(op: &op::ScatterAdd, call: &OpCall) -> Self {
        let [outer, len, inner] = call.outputs[0].shape.around(op.axis..op.axis + 1);
        Self {
            indices: Indices::new(call.inputs[1], len),
            outer,
            inner,
        }
    }
}

impl Routine for ScatterAdd {
    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let Indices { count, len, .. } = self.indices;
        let inner = self.inner;
        // SAFETY: the indices are checked first, and the sizes are those of the operands.
        unsafe {
            self.indices.check(operands.input(1))?;
            let size = self.outer * len * inner;
            machine.split(size, TASK_GRAIN, size / 8, &|range| {
                slice_at_mut(operands.output::<f32>(0), range.start, range.len()).fill(0.0)
            });
            let totals = slice_at_mut(operands.output::<f32>(0), 0, size);
            for (outer, totals) in totals.chunks_exact_mut(len * inner).enumerate() {
                for position in 0..count {
                    let values = slice_at(
                        operands.input::<f32>(0),
                        (outer * count + position) * inner,
                        inner,
                    );
                    let totals =
                        &mut totals[self.indices.get(operands.input(1), position) * inner..];
                    totals
                        .iter_mut()
                        .zip(values)
                        .for_each(|(total, value)| *total += value);
                }
            }
        }
        Ok(())
    }
}

pub(in crate::cpu) struct PutRows {
    /// The rows of the table, and the new ones.
    len: usize,
    count: usize,
    row_bytes: usize,
    is_in_place: bool,
}

impl PutRows {
    pub fn new(call: &OpCall) -> Self {
        let table = call.inputs[0];
        let [_, len, row] = table.shape.around(0..1);
        Self {
            len,
            count: call.inputs[1].shape[0],
            row_bytes: row * table.dtype.size(),
            is_in_place: call.is_in_place,
        }
    }
}

impl Routine for PutRows {
    unsafe fn run(&self, _: &Machine, operands: Operands) -> Result<()> {
        let row_bytes = self.row_bytes;
        // SAFETY: the sizes are those of the operands, and only a table that is other memory than the output is read.
        unsafe {
            let table = slice_at_mut(operands.output::<u8>(0), 0, self.len * row_bytes);
            if !self.is_in_place {
                table.copy_from_slice(slice_at(operands.input(0), 0, table.len()));
            }
            for (row, &place) in slice_at(operands.input::<i32>(1), 0, self.count)
                .iter()
                .enumerate()
            {
                if let Some(place) = usize::try_from(place)
                    .ok()
                    .filter(|&place| place < self.len)
                {
                    table[place * row_bytes..][..row_bytes].copy_from_slice(slice_at(
                        operands.input(2),
                        row * row_bytes,
                        row_bytes,
                    ));
                }
            }
        }
        Ok(())
    }
}

pub(in crate::cpu) struct RowsAt {
    start: Indices,
    count: usize,
    row_bytes: usize,
    /// The bytes of those rows that it copies to its output.
    copied: Range<usize>,
}

impl RowsAt {
    pub fn new(op: &op::RowsAt, call: &OpCall) -> Self {
        let [_, rows, inner] = call.inputs[0].shape.around(0..1);
        Self {
            start: Indices::new(call.inputs[1], rows),
            count: op.0,
            row_bytes: inner * call.inputs[0].dtype.size(),
            copied: 0..call.outputs[0].bytes(),
        }
    }

    /// Has it make only a slice of its output, while other threads make the rest.
    pub fn for_bytes(self, copied: Range<usize>) -> Self {
        Self { copied, ..self }
    }
}

impl Routine for RowsAt {
    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let count = self.count;
        let rows = self.start.len;
        let bytes = self.copied.len();
        // SAFETY: the first and the last row are checked first, and each task copies its own bytes.
        unsafe {
            self.start.check(operands.input(1))?;
            let first = self.start.get(operands.input(1), 0);
            if first + count > rows {
                return Err(Fault::Rows {
                    first,
                    count,
                    len: rows,
                }
                .error());
            }
            machine.split(bytes, TASK_GRAIN, bytes / 8, &|range| {
                let from = operands
                    .input::<u8>(0)
                    .add(first * self.row_bytes + self.copied.start + range.start);
                operands
                    .output::<u8>(0)
                    .add(range.start)
                    .copy_from_nonoverlapping(from, range.len());
            });
        }
        Ok(())
    }
}

pub(in crate::cpu) struct OneHot(Indices);

impl OneHot {
    pub fn new(call: &OpCall) -> Self {
        let classes = call.outputs[0].shape[call.inputs[0].shape.rank()];
        Self(Indices::labels(call.inputs[0], classes))
    }
}

impl Routine for OneHot {
    unsafe fn run(&self, _: &Machine, operands: Operands) -> Result<()> {
        let Indices { count, len, .. } = self.0;
        // SAFETY: the labels are checked first, and the output has a row for each.
        unsafe {
            self.0.check(operands.input(0))?;
            for (position, row) in slice_at_mut(operands.output::<f32>(0), 0, count * len)
                .chunks_exact_mut(len)
                .enumerate()
            {
                row.fill(0.0);
                row[self.0.get(operands.input(0), position)] = 1.0;
            }
        }
        Ok(())
    }
}
