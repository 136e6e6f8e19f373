//! Attention a tile of scores at a time, as FlashAttention does it.
//!
//! ```text
//!                     block of keys
//!                 +-----+=====+-----+
//!                 |     |     |     |      The forward pass keeps a running maximum and sum for each
//! band of queries |     |tile |     |      query, and rescales its result when the maximum rises. The
//!                 |     +=====+     |      backward pass makes each tile again. Tiles that the masks
//!                 +-----+-----+-----+      hide are skipped.
//! ```

mod backward;
mod forward;
#[cfg(test)]
mod tests;

use core::ops::Range;

use super::{
    Isa, Machine, Operands, Routine,
    matmul::panel::{self, Gemm, Matrix, Rows, Run, TILE_ROWS},
    mixed_precision::FloatFormat,
    padded, pairs,
    random::scramble,
    slice_at,
};
use crate::{
    backend::OpCall,
    error::Result,
    op::{self, AttentionSizes, mix},
};

const BLOCK_KEYS: usize = 256;
const BAND_QUERIES: usize = 12 * TILE_ROWS;
/// A forward task has this many queries, which share the packing of the keys and values.
const TASK_QUERIES: usize = 4 * BAND_QUERIES;

// The places of the inputs.
const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;
const MASK: usize = 3;
const SEEDS: usize = 4;

pub(super) struct Attention {
    op: op::Attention,
    sizes: AttentionSizes,
    is_gradient: bool,
    workers: usize,
    /// The floats between the rows of a tile. The extra cache line keeps a column out of one cache set.
    tile_step: usize,
    /// The floats of a tile, and of any packed operand.
    tile_len: usize,
    packed_len: usize,
    /// If its products are computed in [`pairs`], where in a worker's scratch an operand is converted.
    pairs_at: Option<usize>,
    /// The floats from one worker's scratch to the next.
    worker_step: usize,
}

impl Attention {
    pub fn new(machine: &Machine, op: op::Attention, call: &OpCall, is_gradient: bool) -> Self {
        let sizes = AttentionSizes::of(&call.inputs);
        let isa = machine.isa;
        let keys = sizes.keys.min(BLOCK_KEYS);
        let queries = sizes.queries.min(BAND_QUERIES);
        let widest = sizes.size.max(sizes.value_size);
        let tile_step = padded(keys) + super::CACHE_LINE_FLOATS;
        let tile_len = queries * tile_step;
        let packed_len = panel::packed_len(isa, widest, keys).max(panel::packed_len(
            isa,
            keys.max(queries),
            widest,
        ));
        let [tiles, packed] = if is_gradient { [2, 4] } else { [1, 2] };
        let scores =
            (sizes.batch * sizes.heads * sizes.queries.max(TILE_ROWS)).saturating_mul(sizes.keys);
        let in_pairs = pairs::suits(isa, call, sizes.size.min(sizes.value_size), keys);
        let used = tiles * tile_len + packed * packed_len;
        Self {
            op,
            sizes,
            is_gradient,
            workers: machine.workers(scores.saturating_mul(tiles * (1 + widest / isa.lanes()))),
            tile_step,
            tile_len,
            packed_len,
            pairs_at: in_pairs.then_some(used),
            worker_step: used
                + if in_pairs {
                    tile_len.max(packed_len)
                } else {
                    0
                },
        }
    }
}

impl Routine for Attention {
    fn scratch_bytes(&self) -> usize {
        self.workers * self.worker_step * size_of::<f32>()
    }

    fn scratch_shares(&self) -> usize {
        self.workers
    }

    fn space_shares(&mut self, bytes: usize) {
        self.worker_step = bytes / size_of::<f32>();
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let sizes = self.sizes;
        let parts = sizes.queries.div_ceil(TASK_QUERIES);
        let per_sample = if self.is_gradient {
            sizes.key_heads
        } else {
            sizes.heads * parts
        };
        let task = |index: usize, worker: usize| {
            let task = Task {
                attention: self,
                isa: machine.isa,
                operands,
                scratch: operands
                    .scratch
                    .cast::<f32>()
                    .wrapping_add(worker * self.worker_step),
                sample: index / per_sample,
            };
            let index = index % per_sample;
            // SAFETY: each task has its own heads or queries of one sample, and each worker its scratch.
            unsafe {
                if self.is_gradient {
                    task.backward(index);
                } else {
                    let first = index % parts * TASK_QUERIES;
                    task.forward(
                        index / parts,
                        first..sizes.queries.min(first + TASK_QUERIES),
                    );
                }
            }
        };
        // SAFETY: the tasks write no memory in common.
        unsafe { machine.parallel(self.workers, sizes.batch * per_sample, &task) };
        Ok(())
    }
}

/// One thread's work on one sample. Its unsafe methods need valid `operands`, heads and steps that
/// exist, and sole use of `scratch`.
struct Task<'a> {
    attention: &'a Attention,
    isa: Isa,
    operands: Operands<'a>,
    scratch: *mut f32,
    sample: usize,
}

/// The rows of one head, in a tensor of shape `[batch, steps, heads, size]`.
#[derive(Clone, Copy)]
struct Head {
    first: *mut f32,
    step: usize,
    size: usize,
}

impl Head {
    fn row(self, index: usize) -> *mut f32 {
        self.first.wrapping_add(index * self.step)
    }

    fn from(self, index: usize) -> Matrix {
        Matrix {
            first: self.row(index),
            row_step: self.step,
            column_step: 1,
        }
    }
}

/// The right operand of a matmul, in the microkernel's panels.
#[derive(Clone, Copy)]
struct Packed {
    panels: *const f32,
    depth: usize,
}

fn pieces(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range
        .clone()
        .step_by(len)
        .map(move |first| first..range.end.min(first + len))
}

impl Task<'_> {
    /// A head of a tensor that has a row of `size` for each query and head.
    fn query_head(&self, tensor: *const f32, head: usize, size: usize) -> Head {
        let AttentionSizes { queries, heads, .. } = self.attention.sizes;
        self.head(tensor, [queries, heads, size], head)
    }

    /// The same for each key and head of keys.
    fn key_head(&self, tensor: *const f32, head: usize, size: usize) -> Head {
        let AttentionSizes {
            keys, key_heads, ..
        } = self.attention.sizes;
        self.head(tensor, [keys, key_heads, size], head)
    }

    fn head(&self, tensor: *const f32, [steps, heads, size]: [usize; 3], head: usize) -> Head {
        Head {
            first: tensor
                .cast_mut()
                .wrapping_add((self.sample * steps * heads + head) * size),
            step: heads * size,
            size,
        }
    }

    /// One of the tiles, which come after `packed` operands in the scratch.
    fn tile(&self, packed: usize, index: usize) -> Head {
        let Attention {
            packed_len,
            tile_len,
            tile_step,
            ..
        } = *self.attention;
        Head {
            first: self
                .scratch
                .wrapping_add(packed * packed_len + index * tile_len),
            step: tile_step,
            size: tile_step,
        }
    }

    /// Packs `[depth, columns]` of `matrix` into one of the places in the scratch.
    ///
    /// # Safety
    /// Those elements must exist. One side may be at most a head's size, and the other a block or a band.
    unsafe fn pack(&self, place: usize, matrix: Matrix, [depth, columns]: [usize; 2]) -> Packed {
        let panels = self.scratch.wrapping_add(place * self.attention.packed_len);
        // SAFETY: `packed_len` allows for any such matrix, and one of its steps is 1.
        unsafe {
            let (transposed, depth) = self.converted(matrix.transposed(), [columns, depth]);
            panel::pack(
                self.isa,
                transposed.transposed(),
                depth,
                columns,
                panels,
                depth,
            );
            Packed { panels, depth }
        }
    }

    /// `[rows, depth]` of `matrix` as the GEMM takes it, until the next call, and its depth there.
    ///
    /// # Safety
    /// Those elements must exist, and be no more than a tile or a packed operand has.
    unsafe fn converted(&self, matrix: Matrix, [rows, depth]: [usize; 2]) -> (Matrix, usize) {
        let Some(at) = self.attention.pairs_at else {
            return (matrix, depth);
        };
        let steps = [matrix.row_step, matrix.column_step];
        // SAFETY: there is room for so many at `pairs_at`, which is set only if the processor has pairs.
        let pairs = unsafe {
            FloatFormat::FLOAT32.pairs(
                self.isa,
                matrix.first.cast_mut().cast(),
                steps,
                [rows, depth],
                self.scratch.add(at),
            )
        };
        (pairs, depth.div_ceil(2))
    }

    /// `c = a @ b`, or with `accumulate` `c += a @ b`, for a result of `[rows, columns]`.
    ///
    /// # Safety
    /// All three must have those sizes with this `depth`, and no other thread may use `c`.
    unsafe fn multiply(
        &self,
        a: Matrix,
        b: Packed,
        c: Matrix,
        [rows, depth, columns]: [usize; 3],
        accumulate: bool,
    ) {
        // SAFETY: the caller guarantees A, which is part of a tile or a band of one head.
        let (a, depth) = unsafe { self.converted(a, [rows, depth]) };
        let runs = [Run {
            a: 0,
            b: 0,
            len: depth,
        }];
        let gemm = Gemm {
            a_step: a.column_step,
            accumulate,
            in_pairs: self.attention.pairs_at.is_some(),
            ..Gemm::packed(self.isa, &runs, b.panels, b.depth, columns)
        };
        let rows = Rows {
            groups: 1,
            per_group: rows,
            a: a.first,
            a_steps: [0, a.row_step],
            c: c.first.cast_mut(),
            c_steps: [0, c.row_step],
        };
        // SAFETY: the caller guarantees all that these sizes and steps reach.
        unsafe { gemm.run(self.isa, &rows) }
    }

    /// The mask's flags for one query: one for each of `keys`, or one for all.
    ///
    /// # Safety
    /// As for all of [`Task`].
    unsafe fn flags(&self, head: usize, query: usize, keys: &Range<usize>) -> &[u8] {
        let Some(steps) = self.attention.sizes.mask_steps else {
            return &[1];
        };
        let start =
            self.sample * steps[0] + head * steps[1] + query * steps[2] + keys.start * steps[3];
        let len = if steps[3] == 0 { 1 } else { keys.len() };
        // SAFETY: the shape rule has checked that the mask broadcasts to these positions.
        unsafe { slice_at(self.operands.input(MASK), start, len) }
    }

    /// How many of `keys`, from the first, it takes to cover all that any of `queries` sees.
    ///
    /// # Safety
    /// As for all of [`Task`].
    unsafe fn seen(&self, head: usize, queries: &Range<usize>, keys: &Range<usize>) -> usize {
        let end = if self.attention.op.causal {
            keys.end.min(queries.end)
        } else {
            keys.end
        };
        let count = end.saturating_sub(keys.start);
        match self.attention.sizes.mask_steps {
            Some([.., 0, 1]) => {
                // SAFETY: the caller guarantees the query and the keys.
                let flags =
                    unsafe { self.flags(head, queries.start, &(keys.start..keys.start + count)) };
                flags
                    .iter()
                    .rposition(|&flag| flag != 0)
                    .map_or(0, |last| last + 1)
            }
            _ => count,
        }
    }

    /// Turns one query's dot products with the keys from `first_key` on into logits.
    ///
    /// # Safety
    /// As for all of [`Task`].
    #[inline(always)]
    unsafe fn to_logits(&self, head: usize, query: usize, first_key: usize, row: &mut [f32]) {
        let scale = self.attention.op.scale as f32;
        // SAFETY: the caller guarantees the query and the keys.
        match unsafe { self.flags(head, query, &(first_key..first_key + row.len())) } {
            [0] => row.fill(f32::NEG_INFINITY),
            [_] => row.iter_mut().for_each(|logit| *logit *= scale),
            flags => {
                for (logit, &flag) in row.iter_mut().zip(flags) {
                    *logit = if flag == 0 {
                        f32::NEG_INFINITY
                    } else {
                        *logit * scale
                    };
                }
            }
        }
        if self.attention.op.causal {
            let seen = (query + 1).saturating_sub(first_key).min(row.len());
            row[seen..].fill(f32::NEG_INFINITY);
        }
    }

    /// For one query, what dropout multiplies the score of each key from `first_key` on by.
    ///
    /// # Safety
    /// As for all of [`Task`].
    #[inline(always)]
    unsafe fn dropout(
        &self,
        head: usize,
        query: usize,
        first_key: usize,
    ) -> Option<impl Fn(usize) -> f32> {
        let op = self.attention.op;
        if op.dropout == 0.0 {
            return None;
        }
        // SAFETY: with dropout, there is a seed for each sample.
        let seed = unsafe { *self.operands.input::<u32>(SEEDS).add(self.sample) };
        let key = mix(
            seed.into(),
            (head * self.attention.sizes.queries + query) as u64,
        );
        let start = (key as u32).wrapping_add(first_key as u32);
        let threshold = op.dropout_threshold();
        let kept = (1.0 / (1.0 - op.dropout)) as f32;
        Some(
            #[inline(always)]
            move |place: usize| {
                let bits =
                    scramble(scramble(start.wrapping_add(place as u32)) ^ (key >> 32) as u32);
                if bits < threshold { 0.0 } else { kept }
            },
        )
    }
}
