//! Software prefetching. While a GEMM computes one block, it prefetches the memory that the next
//! will need.

use crate::cpu::{
    CACHE_LINE,
    simd::{prefetch_to_l2, prefetch_to_write},
};

/// An operand of at least this many floats is assumed not to fit in the L2 cache.
pub(crate) const L2_FLOATS: usize = 1 << 17;

/// Prefetching more than this at once would evict the same data from L2 again. The limit also
/// bounds the time that a wrong range can waste.
const MAX_LINES_PER_ISSUE: usize = L2_FLOATS * size_of::<f32>() / CACHE_LINE;

/// The most regions that can be queued.
const MAX_REGIONS: usize = 6;

/// Rows of at most this many cache lines are prefetched column by column.
const SHORT_ROW_LINES: usize = 2;

#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::cpu) enum Purpose {
    #[default]
    Reading,
    /// Takes the cache lines from other cores in advance, which a store would otherwise wait for.
    Writing,
}

/// A queue of memory regions to prefetch. The GEMM kernel issues them a few cache lines at a time,
/// because a burst would stall the arithmetic that is meant to hide them.
#[derive(Default)]
pub(in crate::cpu) struct Prefetcher {
    regions: [Region; MAX_REGIONS],
    count: usize,
    /// The cache lines that each call of [`issue`](Self::issue) prefetches. Zero once the queue is
    /// empty.
    pub lines_per_issue: usize,
    /// The cache lines that are being prefetched now.
    current: CacheLines,
}

/// `lines` cache lines, `step` bytes apart. `start` is a plain address, as it is never
/// dereferenced.
#[derive(Clone, Copy, Default)]
struct CacheLines {
    start: usize,
    lines: usize,
    step: usize,
    purpose: Purpose,
}

/// A two-dimensional region: `left` groups of cache lines that start `step` bytes apart, of which
/// `next` is the first.
#[derive(Clone, Copy, Default)]
struct Region {
    next: CacheLines,
    step: usize,
    left: usize,
}

impl Prefetcher {
    /// Queues `count` rows of `len` bytes that start `step` bytes apart. If the queue is full, they
    /// are left to the hardware prefetcher.
    pub fn add(
        &mut self,
        purpose: Purpose,
        start: *const u8,
        [count, len]: [usize; 2],
        step: usize,
    ) {
        let start = start.addr();
        let [rows, len] = if step == len {
            [1, count * len]
        } else {
            [count, len]
        };
        let is_new = self.regions[..self.count]
            .iter()
            .all(|region| region.next.start != start);
        let Some(region) = self
            .regions
            .get_mut(self.count)
            .filter(|_| is_new && count * len > 0)
        else {
            return;
        };
        let skew = if rows == 1 || step.is_multiple_of(CACHE_LINE) {
            start % CACHE_LINE
        } else {
            CACHE_LINE - 1
        };
        let lines = (skew + len).div_ceil(CACHE_LINE);
        // Starting a group costs as much as several prefetches, so short rows are grouped by
        // column.
        *region = if lines <= SHORT_ROW_LINES {
            Region {
                next: CacheLines {
                    start,
                    lines: rows,
                    step,
                    purpose,
                },
                step: CACHE_LINE,
                left: lines,
            }
        } else {
            Region {
                next: CacheLines {
                    start,
                    lines,
                    step: CACHE_LINE,
                    purpose,
                },
                step,
                left: rows,
            }
        };
        self.count += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Sets the rate so that the queue is empty after this many calls of [`issue`](Self::issue).
    pub fn spread_over(&mut self, issues: usize) {
        let lines = self.regions[..self.count]
            .iter()
            .map(|region| region.left * region.next.lines);
        self.lines_per_issue = lines
            .sum::<usize>()
            .div_ceil(issues.max(1))
            .min(MAX_LINES_PER_ISSUE);
    }

    /// Prefetches the next few cache lines.
    #[inline(always)]
    pub fn issue(&mut self) {
        let mut left = self.lines_per_issue;
        while left > 0 {
            if self.current.lines == 0 {
                let Some(region) = self
                    .count
                    .checked_sub(1)
                    .and_then(|last| self.regions.get_mut(last))
                else {
                    self.lines_per_issue = 0;
                    return;
                };
                self.current = region.next;
                region.next.start = region.next.start.wrapping_add(region.step);
                region.left -= 1;
                self.count -= usize::from(region.left == 0);
            }
            let CacheLines {
                start,
                lines,
                step,
                purpose,
            } = self.current;
            let count = left.min(lines);
            let line = |index: usize| start.wrapping_add(index * step);
            let addresses =
                (0..count).map(|index| core::ptr::without_provenance::<u8>(line(index)));
            match purpose {
                Purpose::Reading => addresses.for_each(prefetch_to_l2),
                Purpose::Writing => addresses.for_each(prefetch_to_write),
            }
            self.current.start = line(count);
            self.current.lines = lines - count;
            left -= count;
        }
    }
}
