//! Attention's result for some queries of one head.

use core::ops::Range;

use super::{BAND_QUERIES, BLOCK_KEYS, KEY, QUERY, TASK_QUERIES, Task, VALUE, pieces};
use crate::cpu::{
    simd::{Vector, math},
    slice_at_mut,
    softmax::{largest, sum},
};

/// One query's softmax over the keys so far.
#[derive(Clone, Copy)]
struct Running {
    top: f32,
    /// The sum of `exp(logit - top)`.
    total: f32,
}

impl Running {
    /// Turns more `logits` into weights, and scales the `result` so far to go with them.
    #[inline(always)]
    fn take_in<V: Vector>(&mut self, logits: &mut [f32], result: &mut [f32]) {
        let top = self.top.max(largest(logits));
        let offset = V::splat(if top == f32::NEG_INFINITY { 0.0 } else { top });
        map_in_place!(V, logits, |logit| math::exp(logit - offset));
        if self.total > 0.0 && top > self.top {
            let shrink = libm::expf(self.top - top);
            self.total *= shrink;
            result.iter_mut().for_each(|value| *value *= shrink);
        }
        self.top = top;
        self.total += sum(logits);
    }
}

impl Task<'_> {
    /// # Safety
    /// As for all of [`Task`]. There are at most [`TASK_QUERIES`], whose results no other thread uses.
    pub(super) unsafe fn forward(&self, head: usize, queries: Range<usize>) {
        let sizes = self.attention.sizes;
        let key_head = head / (sizes.heads / sizes.key_heads);
        let query = self.query_head(self.operands.input(QUERY), head, sizes.size);
        let key = self.key_head(self.operands.input(KEY), key_head, sizes.size);
        let value = self.key_head(self.operands.input(VALUE), key_head, sizes.value_size);
        let result = self.query_head(self.operands.output(0), head, sizes.value_size);
        let denominators = self.query_head(self.operands.output(1), head, 1);
        let tile = self.tile(2, 0);
        let mut running = [Running {
            top: f32::NEG_INFINITY,
            total: 0.0,
        }; TASK_QUERIES];

        // SAFETY: every range below lies within the queries and keys that exist, a tile has room for a
        // band by a block, and the rows of the results are this task's own.
        unsafe {
            let result_of = |index| slice_at_mut(result.row(index), 0, result.size);
            queries.clone().for_each(|index| result_of(index).fill(0.0));
            for keys in pieces(0..sizes.keys, BLOCK_KEYS) {
                let count = self.seen(head, &queries, &keys);
                if count == 0 {
                    continue;
                }
                let packed_keys =
                    self.pack(0, key.from(keys.start).transposed(), [key.size, count]);
                let packed_values = self.pack(1, value.from(keys.start), [count, value.size]);
                for band in pieces(queries.clone(), BAND_QUERIES) {
                    let count = self.seen(head, &band, &keys);
                    if count == 0 {
                        continue;
                    }
                    let rows = band.len();
                    self.multiply(
                        query.from(band.start),
                        packed_keys,
                        tile.from(0),
                        [rows, key.size, count],
                        false,
                    );
                    dispatch!(self.isa, V => for (row, index) in band.clone().enumerate() {
                        let scores = slice_at_mut(tile.row(row), 0, count);
                        self.to_logits(head, index, keys.start, scores);
                        running[index - queries.start].take_in::<V>(scores, result_of(index));
                        if let Some(factor) = self.dropout(head, index, keys.start) {
                            for (place, score) in scores.iter_mut().enumerate() {
                                *score *= factor(place);
                            }
                        }
                    });
                    self.multiply(
                        tile.from(0),
                        packed_values,
                        result.from(band.start),
                        [rows, count, value.size],
                        true,
                    );
                }
            }
            for (index, Running { top, total }) in queries.zip(running) {
                let share = if total == 0.0 { 0.0 } else { 1.0 / total };
                result_of(index)
                    .iter_mut()
                    .for_each(|value| *value *= share);
                *denominators.row(index) = top + libm::logf(total);
            }
        }
    }
}
