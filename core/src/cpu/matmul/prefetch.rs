//! Fetching the memory that is needed after a product while the product runs.

use crate::cpu::simd::{prefetch_far, prefetch_to_write};

const LINE: usize = 64;

/// The floats from which an operand is taken to be outside the second-level cache.
pub(in crate::cpu) const FAR: usize = 1 << 17;

/// One fetch of more than this would push its own lines out of that cache. It also bounds the time
/// that a wrong range can cost.
const MAX_LINES_PER_FETCH: usize = FAR * size_of::<f32>() / LINE;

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
pub(in crate::cpu) struct Ahead {
    regions: [Region; 6],
    count: usize,
    /// The lines of each [`fetch`](Self::fetch), which is none once all are done.
    pub lines: usize,
    /// What is left of the current stretch.
    stretch: Stretch,
}

/// `lines` that start `step` bytes apart. Only addresses, since they are never read through.
#[derive(Clone, Copy, Default)]
struct Stretch {
    start: usize,
    lines: usize,
    step: usize,
    purpose: Purpose,
}

/// The next of `left` stretches that start `step` bytes apart.
#[derive(Clone, Copy, Default)]
struct Region {
    next: Stretch,
    step: usize,
    left: usize,
}

impl Ahead {
    /// Adds `count` rows of `len` bytes that start `step` apart. Beyond six regions, it is left to the processor.
    pub fn add(&mut self, purpose: Purpose, start: *const u8, [count, len]: [usize; 2], step: usize) {
        let (start, [rows, len]) = (start.addr(), if step == len { [1, count * len] } else { [count, len] });
        let is_new = self.regions[..self.count].iter().all(|region| region.next.start != start);
        let Some(region) = self.regions.get_mut(self.count).filter(|_| is_new && count * len > 0) else {
            return;
        };
        let skew = if rows == 1 || step.is_multiple_of(LINE) { start % LINE } else { LINE - 1 };
        let lines = (skew + len).div_ceil(LINE);
        // Starting a stretch costs as much as several lines, so short rows are gone down rather than along.
        *region = match lines <= 2 {
            true => Region { next: Stretch { start, lines: rows, step, purpose }, step: LINE, left: lines },
            false => Region { next: Stretch { start, lines, step: LINE, purpose }, step, left: rows },
        };
        self.count += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Readies it to be done in this many fetches.
    pub fn spread_over(&mut self, fetches: usize) {
        let lines = self.regions[..self.count].iter().map(|region| region.left * region.next.lines);
        self.lines = lines.sum::<usize>().div_ceil(fetches.max(1)).min(MAX_LINES_PER_FETCH);
    }

    #[inline(always)]
    pub fn fetch(&mut self) {
        let mut left = self.lines;
        while left > 0 {
            if self.stretch.lines == 0 {
                let Some(region) = self.count.checked_sub(1).and_then(|last| self.regions.get_mut(last))
                else {
                    return self.lines = 0;
                };
                self.stretch = region.next;
                (region.next.start, region.left) =
                    (region.next.start.wrapping_add(region.step), region.left - 1);
                self.count -= usize::from(region.left == 0);
            }
            let Stretch { start, lines, step, purpose } = self.stretch;
            let (count, line) = (left.min(lines), |index: usize| start.wrapping_add(index * step));
            let addresses = (0..count).map(|index| core::ptr::without_provenance::<u8>(line(index)));
            match purpose {
                Purpose::Reading => addresses.for_each(prefetch_far),
                Purpose::Writing => addresses.for_each(prefetch_to_write),
            }
            (self.stretch.start, self.stretch.lines, left) = (line(count), lines - count, left - count);
        }
    }
}
