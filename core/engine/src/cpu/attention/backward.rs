//! The gradients of one head of keys and values, and of the heads of queries that share it.

use super::{BAND_QUERIES, BLOCK_KEYS, Head, KEY, QUERY, Task, VALUE, pieces};
use crate::cpu::{
    simd::{Vector, math},
    slice_at_mut,
};

// The places of the inputs that follow the forward pass's.
const OF_RESULT: usize = 5;
const DENOMINATORS: usize = 6;
const CENTRES: usize = 7;

impl Task<'_> {
    /// # Safety
    /// As for all of [`Task`], and no other thread may use these heads of the gradients.
    pub(super) unsafe fn backward(&self, key_head: usize) {
        let sizes = self.attention.sizes;
        let operands = self.operands;
        let group = sizes.heads / sizes.key_heads;
        let heads = key_head * group..(key_head + 1) * group;
        let key = self.key_head(operands.input(KEY), key_head, sizes.size);
        let value = self.key_head(operands.input(VALUE), key_head, sizes.value_size);
        let of_key = self.key_head(operands.output(KEY), key_head, sizes.size);
        let of_value = self.key_head(operands.output(VALUE), key_head, sizes.value_size);
        let of_query = |head| self.query_head(operands.output(QUERY), head, sizes.size);
        let [scores, slopes] = [0, 1].map(|index| self.tile(4, index));

        // SAFETY: every range below lies within the queries and keys that exist, a tile has room for a
        // band by a block, and these heads of the gradients are this task's own.
        unsafe {
            let clear = |head: Head, steps: usize| {
                (0..steps).for_each(|index| slice_at_mut(head.row(index), 0, head.size).fill(0.0));
            };
            clear(of_key, sizes.keys);
            clear(of_value, sizes.keys);
            heads
                .clone()
                .for_each(|head| clear(of_query(head), sizes.queries));

            for keys in pieces(0..sizes.keys, BLOCK_KEYS) {
                let key_columns =
                    self.pack(0, key.from(keys.start).transposed(), [key.size, keys.len()]);
                let value_columns = self.pack(
                    1,
                    value.from(keys.start).transposed(),
                    [value.size, keys.len()],
                );
                let key_rows = self.pack(2, key.from(keys.start), [keys.len(), key.size]);
                for head in heads.clone() {
                    let query = self.query_head(operands.input(QUERY), head, sizes.size);
                    let of_result =
                        self.query_head(operands.input(OF_RESULT), head, sizes.value_size);
                    for band in pieces(0..sizes.queries, BAND_QUERIES) {
                        let count = self.seen(head, &band, &keys);
                        if count == 0 {
                            continue;
                        }
                        let rows = band.len();
                        let queries = query.from(band.start);
                        let of_results = of_result.from(band.start);
                        self.multiply(
                            queries,
                            key_columns,
                            scores.from(0),
                            [rows, key.size, count],
                            false,
                        );
                        self.multiply(
                            of_results,
                            value_columns,
                            slopes.from(0),
                            [rows, value.size, count],
                            false,
                        );
                        dispatch!(self.isa, V => for (row, index) in band.clone().enumerate() {
                            let scores = slice_at_mut(scores.row(row), 0, count);
                            let slopes = slice_at_mut(slopes.row(row), 0, count);
                            self.back_through_softmax::<V>([head, index, keys.start], scores, slopes);
                        });

                        let target = of_query(head).from(band.start);
                        self.multiply(
                            slopes.from(0),
                            key_rows,
                            target,
                            [rows, count, key.size],
                            true,
                        );
                        for (tile, factor, target) in
                            [(scores, of_results, of_value), (slopes, queries, of_key)]
                        {
                            let packed = self.pack(3, factor, [rows, target.size]);
                            let size = [count, rows, target.size];
                            self.multiply(
                                tile.from(0).transposed(),
                                packed,
                                target.from(keys.start),
                                size,
                                true,
                            );
                        }
                    }
                }
            }
        }
    }

    /// For one query, turns its dot products with the keys into `scores` after dropout, and the gradients
    /// of those into the `slopes` in the dot products.
    ///
    /// # Safety
    /// As for all of [`Task`].
    #[inline(always)]
    unsafe fn back_through_softmax<V: Vector>(
        &self,
        [head, query, first_key]: [usize; 3],
        scores: &mut [f32],
        slopes: &mut [f32],
    ) {
        // SAFETY: the caller guarantees the query and the keys.
        let (denominator, centre, dropout) = unsafe {
            self.to_logits(head, query, first_key, scores);
            let of = |input| {
                *self
                    .query_head(self.operands.input(input), head, 1)
                    .row(query)
            };
            (
                of(DENOMINATORS),
                of(CENTRES),
                self.dropout(head, query, first_key),
            )
        };
        let offset = V::splat(if denominator == f32::NEG_INFINITY {
            0.0
        } else {
            denominator
        });
        map_in_place!(V, scores, |logit| math::exp(logit - offset));
        let scale = self.attention.op.scale as f32;
        let pairs = scores.iter_mut().zip(slopes);
        match dropout {
            None => pairs.for_each(|(score, slope)| *slope = *score * (*slope - centre) * scale),
            Some(factor) => {
                for (place, (score, slope)) in pairs.enumerate() {
                    let factor = factor(place);
                    *slope = *score * (*slope * factor - centre) * scale;
                    *score *= factor;
                }
            }
        }
    }
}
