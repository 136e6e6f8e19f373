//! Giving every temporary a place in one arena, so that those alive together do not overlap.

use alloc::{vec, vec::Vec};

use crate::{backend::ALIGNMENT, order::sorted_by};

/// Memory that is needed from step `first` to step `last`, both included.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lifetime {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// Each one's offset, and the size of the arena. The largest go first, each into the lowest gap.
pub(super) fn lay_out(lifetimes: &[Lifetime]) -> (Vec<usize>, usize) {
    struct Placed {
        start: usize,
        end: usize,
        first: usize,
        last: usize,
    }
    let order = sorted_by((0..lifetimes.len()).filter(|&index| lifetimes[index].bytes > 0), |&index| {
        !lifetimes[index].bytes
    });

    let (mut offsets, mut size) = (vec![0; lifetimes.len()], 0);
    let mut by_offset: Vec<Placed> = Vec::with_capacity(order.len());
    for index in order {
        let Lifetime { bytes, first, last } = lifetimes[index];
        let bytes = bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        let mut start = 0usize;
        for other in by_offset.iter().filter(|other| other.first <= last && first <= other.last) {
            if start.saturating_add(bytes) <= other.start {
                break;
            }
            start = start.max(other.end);
        }
        // Saturating, because a plan may be far larger than the machine and still has a size to report.
        let end = start.saturating_add(bytes);
        by_offset.insert(
            by_offset.partition_point(|other| other.start <= start),
            Placed { start, end, first, last },
        );
        offsets[index] = start;
        size = end.max(size);
    }
    (offsets, size)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Rng;

    #[test]
    fn buffers_alive_together_never_overlap() {
        for seed in 0..200 {
            let mut rng = Rng::new(seed);
            let lifetime = |_| {
                let first = rng.below(20);
                Lifetime { bytes: rng.below(1000), first, last: first + rng.below(8) }
            };
            let lifetimes: Vec<_> = (0..40).map(lifetime).collect();
            let (offsets, size) = lay_out(&lifetimes);
            for (i, a) in lifetimes.iter().enumerate() {
                assert!(offsets[i] % ALIGNMENT == 0 && offsets[i] + a.bytes <= size);
                for (j, b) in lifetimes[..i].iter().enumerate() {
                    let together = a.first <= b.last && b.first <= a.last && a.bytes.min(b.bytes) > 0;
                    let apart = offsets[i] + a.bytes <= offsets[j] || offsets[j] + b.bytes <= offsets[i];
                    assert!(!together || apart, "seed {seed}: {a:?} and {b:?} overlap");
                }
            }
        }
    }

    #[test]
    fn a_chain_takes_turns_in_two_places() {
        let chain: Vec<_> =
            (0..10).map(|step| Lifetime { bytes: 640, first: step, last: step + 1 }).collect();
        assert_eq!(lay_out(&chain).1, 1280);
    }
}
