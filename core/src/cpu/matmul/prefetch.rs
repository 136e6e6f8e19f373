//! Fetching the memory that is needed after a product while the product runs.

use crate::cpu::{
    CACHE_LINE,
    simd::{prefetch_to_l2, prefetch_to_write},
};

/// The floats from which an operand is taken to be outside the second-level cache.
pub(in crate::cpu) const L2_FLOATS: usize = 1 << 17;

/// One fetch of more than this would push its own lines out of that cache. It also bounds the time
/// that a wrong range can cost.
const MAX_LINES_PER_ISSUE: usize = L2_FLOATS * size_of::<f32>() / CACHE_LINE;

/// The most regions that can be queued.
const MAX_REGIONS: usize = 6;

/// Rows of at most this many cache lines are prefetched column by column.
const SHORT_ROW_LINES: usize = 2;

#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::cpu) enum Purpose {
    #[default]
    Reading,
    /// Other cores are made to let go of the lines, which a store would otherwise wait for.
    Writing,
}

/// What there is to fetch. It goes a few lines at a time, since a burst would stall the
/// multiplications that it is meant to hide behind.
#[derive(Default)]
pub(in crate::cpu) struct Prefetcher {
    regions: [Region; MAX_REGIONS],
    count: usize,
    /// The lines of each [`issue`](Self::issue), which is none once all are done.
    pub lines_per_issue: usize,
    /// What is left of the current stretch.
    current: CacheLines,
}

/// `lines` that start `step` bytes apart. Only addresses, since they are never read through.
#[derive(Clone, Copy, Default)]
struct CacheLines {
    start: usize,
    lines: usize,
    step: usize,
    purpose: Purpose,
}

/// The next of `left` stretches that start `step` bytes apart.
#[derive(Clone, Copy, Default)]
struct Region {
    next: CacheLines,
    step: usize,
    left: usize,
}

impl Prefetcher {
    /// Adds `count` rows of `len` bytes that start `step` apart. Beyond six regions, it is left to the processor.
    pub fn add(&mut self, purpose: Purpose, start: *const u8, [count, len]: [usize; 2], step: usize) {
        let start = start.addr();
        let [rows, len] = if step == len { [1, count * len] } else { [count, len] };
        let is_new = self.regions[..self.count].iter().all(|region| region.next.start != start);
        let Some(region) = self.regions.get_mut(self.count).filter(|_| is_new && count * len > 0) else {
            return;
        };
        let skew =
            if rows == 1 || step.is_multiple_of(CACHE_LINE) { start % CACHE_LINE } else { CACHE_LINE - 1 };
        let lines = (skew + len).div_ceil(CACHE_LINE);
        // Starting a stretch costs as much as several lines, so short rows are gone down rather than along.
        *region = if lines <= SHORT_ROW_LINES {
            Region { next: CacheLines { start, lines: rows, step, purpose }, step: CACHE_LINE, left: lines }
        } else {
            Region { next: CacheLines { start, lines, step: CACHE_LINE, purpose }, step, left: rows }
        };
        self.count += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Readies it to be done in this many fetches.
    pub fn spread_over(&mut self, issues: usize) {
        let lines = self.regions[..self.count].iter().map(|region| region.left * region.next.lines);
        self.lines_per_issue = lines.sum::<usize>().div_ceil(issues.max(1)).min(MAX_LINES_PER_ISSUE);
    }

    #[inline(always)]
    pub fn issue(&mut self) {
        let mut left = self.lines_per_issue;
        while left > 0 {
            if self.current.lines == 0 {
                let Some(region) = self.count.checked_sub(1).and_then(|last| self.regions.get_mut(last))
                else {
                    self.lines_per_issue = 0;
                    return;
                };
                self.current = region.next;
                region.next.start = region.next.start.wrapping_add(region.step);
                region.left -= 1;
                self.count -= usize::from(region.left == 0);
            }
            let CacheLines { start, lines, step, purpose } = self.current;
            let count = left.min(lines);
            let line = |index: usize| start.wrapping_add(index * step);
            let addresses = (0..count).map(|index| core::ptr::without_provenance::<u8>(line(index)));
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
