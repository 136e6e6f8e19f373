//! Fetching the memory that is needed after a product while the product runs.

use super::simd::{prefetch_far, prefetch_to_write};

const LINE: usize = 64;

/// The floats from which an operand is taken to be outside the second-level cache.
pub(super) const FAR: usize = 1 << 17;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Purpose {
    #[default]
    Reading,
    /// Other cores are made to let go of the lines, which a store would otherwise wait for.
    Writing,
}

/// What there is to fetch. It goes a few lines at a time, since a burst would stall the
/// multiplications that it is meant to hide behind.
#[derive(Default)]
pub(super) struct Ahead {
    regions: [Region; 6],
    count: usize,
    /// The lines of each [`fetch`](Self::fetch), which is none once all are done.
    pub lines: usize,
    /// What is left of the current stretch: an address, which is never read through, and a number of lines.
    next: usize,
    stretch: usize,
    purpose: Purpose,
}

/// Stretches of `len` bytes that start `step` apart.
#[derive(Clone, Copy, Default)]
struct Region {
    start: usize,
    len: usize,
    step: usize,
    left: usize,
    purpose: Purpose,
}

impl Ahead {
    /// Adds `count` stretches of `len` bytes. Beyond six regions, it is left to the processor.
    pub fn add(&mut self, purpose: Purpose, start: *const u8, [count, len]: [usize; 2], step: usize) {
        let (start, [left, len]) = (start.addr(), if step == len { [1, count * len] } else { [count, len] });
        let is_new = self.regions[..self.count].iter().all(|region| region.start != start);
        if let Some(region) = self.regions.get_mut(self.count).filter(|_| is_new && count * len > 0) {
            *region = Region { start, len, step, left, purpose };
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
        let mut left = self.lines;
        while left > 0 {
            if self.stretch == 0 {
                let Some(region) = self.count.checked_sub(1).and_then(|last| self.regions.get_mut(last))
                else {
                    return self.lines = 0;
                };
                (self.next, self.purpose) = (region.start, region.purpose);
                self.stretch = (region.start % LINE + region.len).div_ceil(LINE);
                (region.start, region.left) = (region.start.wrapping_add(region.step), region.left - 1);
                self.count -= usize::from(region.left == 0);
            }
            let (first, count) =
                (core::ptr::without_provenance::<[u8; LINE]>(self.next), left.min(self.stretch));
            match self.purpose {
                Purpose::Reading => (0..count).for_each(|line| prefetch_far(first.wrapping_add(line))),
                Purpose::Writing => (0..count).for_each(|line| prefetch_to_write(first.wrapping_add(line))),
            }
            (self.next, self.stretch, left) =
                (self.next.wrapping_add(count * LINE), self.stretch - count, left - count);
        }
    }
}
