//! Fetching the memory that is needed after a product while the product runs.

use super::simd::prefetch_far;

const LINE: usize = 64;

/// The floats from which an operand is taken to be outside the second-level cache.
pub(super) const FAR: usize = 1 << 17;

/// What there is to fetch. It goes a few lines at a time, since a burst would stall the
/// multiplications that it is meant to hide behind.
#[derive(Default)]
pub(super) struct Ahead {
    regions: [Region; 6],
    count: usize,
    /// The lines of each [`fetch`](Self::fetch), which is none once all are done.
    pub lines: usize,
    /// What is left of the current stretch. Only addresses, since they are never read through.
    next: usize,
    end: usize,
}

/// Stretches of `len` bytes that start `step` apart.
#[derive(Clone, Copy, Default)]
struct Region {
    start: usize,
    len: usize,
    step: usize,
    left: usize,
}

impl Ahead {
    /// Adds `count` stretches of `len` bytes. Beyond six regions, it is left to the processor.
    pub fn add(&mut self, start: *const u8, [count, len]: [usize; 2], step: usize) {
        let (start, [left, len]) = (start.addr(), if step == len { [1, count * len] } else { [count, len] });
        let is_new = self.regions[..self.count].iter().all(|region| region.start != start);
        if let Some(region) = self.regions.get_mut(self.count).filter(|_| is_new && count * len > 0) {
            *region = Region { start, len, step, left };
            self.count += 1;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Readies it to be done in this many fetches.
    pub fn spread_over(&mut self, fetches: usize) {
        let lines = self.regions[..self.count].iter().map(|region| region.left * (region.len / LINE + 1));
        self.lines = lines.sum::<usize>().div_ceil(fetches.max(1));
    }

    #[inline(always)]
    pub fn fetch(&mut self) {
        let mut next = self.next;
        for _ in 0..self.lines {
            if next >= self.end {
                let Some(region) = self.count.checked_sub(1).and_then(|last| self.regions.get_mut(last))
                else {
                    return self.lines = 0;
                };
                (next, self.end) = (region.start & !(LINE - 1), region.start.wrapping_add(region.len));
                (region.start, region.left) = (region.start.wrapping_add(region.step), region.left - 1);
                self.count -= usize::from(region.left == 0);
            }
            prefetch_far(core::ptr::without_provenance::<u8>(next));
            next = next.wrapping_add(LINE);
        }
        self.next = next;
    }
}
