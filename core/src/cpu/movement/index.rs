//! Kernels steered by indices. Each checks every index before it writes anything.

use crate::{cpu::{Machine, Operands, Routine, part, part_mut, simd::prefetch}, DType, Result, Spec, backend::{Call, Fault}, dtype::{Number, for_dtype}, op};

/// A tensor of any type whose values pick among `len` things.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Indices {
    dtype: DType,
    count: usize,
    len: usize,
    kind: Kind,
}

/// Only an index may count from the end.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Index,
    Id,
    Label,
}

impl Indices {
    fn new(spec: Spec, len: usize) -> Self {
        Self { dtype: spec.dtype, count: spec.shape.size(), len, kind: Kind::Index }
    }

    pub fn labels(spec: Spec, classes: usize) -> Self {
        Self { kind: Kind::Label, ..Self::new(spec, classes) }
    }

    /// # Safety
    /// `base` holds the indices, and `position` is below their count.
    #[inline(always)]
    unsafe fn value(&self, base: *const u8, position: usize) -> f64 {
        // SAFETY: the caller's promise.
        for_dtype!(self.dtype, T => unsafe { *base.cast::<T>().add(position) }.to_f64())
    }

    /// # Safety
    /// `base` holds the indices.
    pub unsafe fn check(&self, base: *const u8) -> Result<()> {
        let (len, lowest) = (self.len, if self.kind == Kind::Index { -(self.len as f64) } else { 0.0 });
        if self.dtype == DType::I32 {
            // SAFETY: the caller's promise.
            let values = unsafe { part(base.cast::<i32>(), 0, self.count) };
            let (least, above) = (lowest as i32, i32::try_from(len).unwrap_or(i32::MAX));
            // Comparisons, since the plainest vectors have no minimum of integers.
            if values.iter().fold(true, |fit, &value| fit & (value >= least) & (value < above)) {
                return Ok(());
            }
        }
        // SAFETY: the caller's promise.
        let mut values = (0..self.count).map(|position| unsafe { self.value(base, position) });
        match values.find(|&value| value != value as i64 as f64 || value < lowest || value >= len as f64) {
            None => Ok(()),
            Some(value) => Err(Fault::error(match self.kind {
                Kind::Index => Fault::Index { value, len },
                Kind::Id => Fault::Id { value, len },
                Kind::Label => Fault::Label { value, len },
            })),
        }
    }

    /// # Safety
    /// `base` holds the indices, they have been checked, and `position` is one of theirs.
    #[inline(always)]
    pub unsafe fn get(&self, base: *const u8, position: usize) -> usize {
        // SAFETY: the caller's promise.
        let value = unsafe {
            if self.dtype == DType::I32 {
                *base.cast::<i32>().add(position) as isize
            } else {
                self.value(base, position) as isize
            }
        };
        if value < 0 { self.len - value.unsigned_abs() } else { value as usize }
    }
}

pub(in crate::cpu) struct Take {
    indices: Indices,
    outer: usize,
    row_bytes: usize,
}

impl Take {
    pub fn new(op: &op::Take, call: &Call) -> Self {
        let [outer, len, inner] = call.inputs[0].shape.around(op.axis..op.axis + 1);
        Self {
            indices: Indices {
                kind: if op.from_end { Kind::Index } else { Kind::Id },
                ..Indices::new(call.inputs[1], len)
            },
            outer,
            row_bytes: inner * call.inputs[0].dtype.size(),
        }
    }
}

impl Routine for Take {
    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let (Indices { count, len, .. }, bytes) = (self.indices, self.row_bytes);
        let (from, to, rows) = (at.input::<u8>(0), at.output::<u8>(0), self.outer * count);
        let rows_ahead = (2048 / bytes).clamp(3, 16);
        // SAFETY: the indices are checked first, and each task writes only its own rows.
        unsafe {
            self.indices.check(at.input(1))?;
            // Rows picked at random mostly miss the cache.
            machine.split(rows, 1, rows.saturating_mul(100 + bytes / 4), &|rows| {
                let (mut outer, mut position) = (rows.start / count, rows.start % count);
                if bytes == 4 && self.indices.dtype == DType::I32 {
                    let (from, to) = (from.cast::<[u8; 4]>(), to.cast::<[u8; 4]>());
                    for outer in outer..rows.end.div_ceil(count) {
                        let (first, end) = (rows.start.max(outer * count), rows.end.min((outer + 1) * count));
                        let indices = part(at.input::<i32>(1), first - outer * count, end - first);
                        let (line, to) = (from.add(outer * len), part_mut(to, first, end - first));
                        for (to, &index) in to.iter_mut().zip(indices) {
                            *to = *line
                                .add((if index < 0 { len } else { 0 }).wrapping_add_signed(index as isize));
                        }
                    }
                    return;
                }
                let source = |outer: usize, position: usize| {
                    from.add((outer * len + self.indices.get(at.input(1), position)) * bytes)
                };
                for row in rows {
                    if position + rows_ahead < count {
                        let ahead = source(outer, position + rows_ahead);
                        (0..bytes.min(1024)).step_by(64).for_each(|line| prefetch(ahead.add(line)));
                    }
                    to.add(row * bytes).copy_from_nonoverlapping(source(outer, position), bytes);
                    (outer, position) =
                        if position + 1 == count { (outer + 1, 0) } else { (outer, position + 1) };
                }
            });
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
    pub fn new(op: &op::ScatterAdd, call: &Call) -> Self {
        let [outer, len, inner] = call.outputs[0].shape.around(op.axis..op.axis + 1);
        Self { indices: Indices::new(call.inputs[1], len), outer, inner }
    }
}

impl Routine for ScatterAdd {
    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let (Indices { count, len, .. }, inner) = (self.indices, self.inner);
        // SAFETY: the indices are checked first, and the sizes are those of the operands.
        unsafe {
            self.indices.check(at.input(1))?;
            let size = self.outer * len * inner;
            machine.split(size, 64, size / 8, &|range| {
                part_mut(at.output::<f32>(0), range.start, range.len()).fill(0.0)
            });
            let totals = part_mut(at.output::<f32>(0), 0, size);
            for (outer, totals) in totals.chunks_exact_mut(len * inner).enumerate() {
                for position in 0..count {
                    let values = part(at.input::<f32>(0), (outer * count + position) * inner, inner);
                    let totals = &mut totals[self.indices.get(at.input(1), position) * inner..];
                    totals.iter_mut().zip(values).for_each(|(total, value)| *total += value);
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
}

impl RowsAt {
    pub fn new(op: &op::RowsAt, call: &Call) -> Self {
        let [_, rows, inner] = call.inputs[0].shape.around(0..1);
        Self {
            start: Indices::new(call.inputs[1], rows),
            count: op.0,
            row_bytes: inner * call.inputs[0].dtype.size(),
        }
    }
}

impl Routine for RowsAt {
    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let (count, rows, bytes) = (self.count, self.start.len, self.count * self.row_bytes);
        // SAFETY: the first and the last row are checked first, and each task copies its own bytes.
        unsafe {
            self.start.check(at.input(1))?;
            let first = self.start.get(at.input(1), 0);
            if first + count > rows {
                return Err(Fault::Rows { first, count, len: rows }.error());
            }
            machine.split(bytes, 64, bytes / 8, &|range| {
                let from = at.input::<u8>(0).add(first * self.row_bytes + range.start);
                at.output::<u8>(0).add(range.start).copy_from_nonoverlapping(from, range.len());
            });
        }
        Ok(())
    }
}

pub(in crate::cpu) struct OneHot(Indices);

impl OneHot {
    pub fn new(op: &op::OneHot, call: &Call) -> Self {
        Self(Indices::labels(call.inputs[0], op.0))
    }
}

impl Routine for OneHot {
    unsafe fn run(&self, _: &Machine, at: Operands) -> Result<()> {
        let Indices { count, len, .. } = self.0;
        // SAFETY: the labels are checked first, and the output has a row for each.
        unsafe {
            self.0.check(at.input(0))?;
            for (position, row) in
                part_mut(at.output::<f32>(0), 0, count * len).chunks_exact_mut(len).enumerate()
            {
                row.fill(0.0);
                row[self.0.get(at.input(0), position)] = 1.0;
            }
        }
        Ok(())
    }
}
