//! A microkernel whose arithmetic hides the fetching of several large arrays.
//!
//! It differs from [`panel`](super::panel)'s in how it prefetches. That one takes one region after another, and main
//! memory gives a tenth more when they advance side by side.

use core::ops::Range;

use crate::cpu::{
    CACHE_LINE_FLOATS,
    simd::{Vector, prefetch_to_l2, prefetch_to_write},
};

/// The most arrays of an optimizer's state that are prefetched. Any others are left to the hardware.
const MAX_STATES: usize = 3;

/// The steps of the depth between two batches of prefetches.
const RUN_LEN: usize = 32;

/// The same block of a matrix of weights and of their optimizer's state, prefetched row by row.
#[derive(Default)]
pub(super) struct Streams {
    weights: *const f32,
    states: [*const f32; MAX_STATES],
    count: usize,
    row_step: usize,
    /// Where the block's current row starts, how much of it is done, and its length.
    row_start: usize,
    done: usize,
    row_len: usize,
    rows_left: usize,
    /// The pace is this many cache lines of each matrix in this many steps.
    lines: usize,
    steps: usize,
    /// The lines that are due, times `steps`.
    due: usize,
}

impl Streams {
    pub fn new(
        weights: *const f32,
        states: impl Iterator<Item = *const f32>,
        row_step: usize,
    ) -> Self {
        let mut streams = Self {
            weights,
            row_step,
            ..Self::default()
        };
        for state in states.take(MAX_STATES) {
            streams.states[streams.count] = state;
            streams.count += 1;
        }
        streams
    }

    /// Goes on to the `[rows, columns]` at `start`, to be fetched within this many steps.
    pub fn start(&mut self, start: usize, [rows, columns]: [usize; 2], steps: usize) {
        self.row_start = start;
        self.done = 0;
        // A row seldom starts where a cache line does.
        self.row_len = columns + CACHE_LINE_FLOATS - 1;
        self.rows_left = rows;
        self.lines = rows * self.row_len.div_ceil(CACHE_LINE_FLOATS);
        self.steps = steps;
        self.due = 0;
    }

    /// Prefetches what is due in `steps`.
    #[inline(always)]
    pub fn advance(&mut self, steps: usize) {
        self.due += self.lines * steps;
        while self.due >= self.steps && self.rows_left > 0 {
            self.due -= self.steps;
            let position = self.row_start + self.done;
            // Since the forward pass, other cores may have copies of the weights.
            prefetch_to_write(self.weights.wrapping_add(position));
            for state in &self.states[..self.count] {
                prefetch_to_l2(state.wrapping_add(position));
            }
            self.done += CACHE_LINE_FLOATS;
            if self.done >= self.row_len {
                self.row_start += self.row_step;
                self.done = 0;
                self.rows_left -= 1;
            }
        }
    }
}

/// Adds the terms of some `steps` of the depth to a tile. `strides` are how far each step moves in A and in B.
///
/// # Safety
/// Those steps must be readable in each row of `a`, and in `b` for `VECTORS` vectors.
#[inline(always)]
pub(super) unsafe fn add_products<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    a: [*const f32; ROWS],
    b: *const f32,
    strides: [usize; 2],
    steps: Range<usize>,
) {
    for step in steps {
        // SAFETY: the caller guarantees this step.
        unsafe {
            let mut row = [V::splat(0.0); VECTORS];
            for j in 0..VECTORS {
                row[j] = V::load(b.add(step * strides[1] + j * V::LANES));
            }
            for i in 0..ROWS {
                let factor = V::splat(*a[i].add(step * strides[0]));
                for j in 0..VECTORS {
                    sums[i][j] = factor.mul_add(row[j], sums[i][j]);
                }
            }
        }
    }
}

/// A few rows of A times one packed panel of B.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub a: *const f32,
    /// Between rows, and along the depth.
    pub a_steps: [usize; 2],
    pub rows: usize,
    pub b: *const f32,
    pub depth: usize,
    /// Those of B from this panel on.
    pub columns: usize,
    pub c: *mut f32,
    pub c_step: usize,
    /// Whether to add to C, rather than replace it.
    pub accumulate: bool,
}

impl Tile {
    /// # Safety
    /// A and B must be valid for the depth, and at most `ROWS` rows. C must be this thread's, with whole vectors in
    /// each of `ROWS` rows, however few A has.
    #[inline(always)]
    pub unsafe fn multiply<V: Vector, const ROWS: usize>(self, streams: &mut Streams) {
        // SAFETY: the panel and C have the vectors that the columns reach into.
        unsafe {
            if self.columns > V::LANES {
                self.multiply_vectors::<V, ROWS, 2>(streams);
            } else {
                self.multiply_vectors::<V, ROWS, 1>(streams);
            }
        }
    }

    /// # Safety
    /// As for [`multiply`](Self::multiply), with `VECTORS` vectors in each row of B and of C.
    #[inline(always)]
    unsafe fn multiply_vectors<V: Vector, const ROWS: usize, const VECTORS: usize>(
        self,
        streams: &mut Streams,
    ) {
        let mut a = [self.a; ROWS];
        for i in 0..ROWS {
            a[i] = self.a.wrapping_add(i.min(self.rows - 1) * self.a_steps[0]);
        }
        let strides = [self.a_steps[1], 2 * V::LANES];
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        // SAFETY: spare rows repeat the last real one of A, and the caller guarantees the rest.
        unsafe {
            for first in (0..self.depth).step_by(RUN_LEN) {
                let steps = first..self.depth.min(first + RUN_LEN);
                streams.advance(steps.len());
                add_products(&mut sums, a, self.b, strides, steps);
            }
            for i in 0..ROWS {
                for j in 0..VECTORS {
                    let to = self.c.add(i * self.c_step + j * V::LANES);
                    let sum = if self.accumulate {
                        sums[i][j] + V::load(to)
                    } else {
                        sums[i][j]
                    };
                    sum.store(to);
                }
            }
        }
    }
}
