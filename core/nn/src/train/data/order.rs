//! A shuffle that needs no memory.

use crate::op::mix;

const FEISTEL_ROUNDS: u64 = 8;

/// The fewest bits in each half of the Feistel network. Narrower halves shuffle unevenly.
const MIN_HALF_BITS: u32 = 3;

/// The order of the samples in one pass of a `Data::loader`. Each position is computed on demand,
/// so it takes no memory however many samples there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    pub(crate) samples: usize,
    /// `None` leaves the samples as they are.
    pub(crate) seed: Option<u64>,
    pub(crate) part: Part,
}

/// The samples that `take` and `skip` have left: those from `first` on, in an order that stays the
/// same from pass to pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    pub first: usize,
    /// The samples before any were left out.
    pub of: usize,
    /// Shuffles those before they are cut.
    pub seed: Option<u64>,
}

impl Part {
    pub fn all_of(samples: usize) -> Self {
        Self {
            first: 0,
            of: samples,
            seed: None,
        }
    }
}

impl Order {
    /// The number of samples in the pass.
    pub fn samples(self) -> usize {
        self.samples
    }

    /// The sample that comes at `position`, which wraps round at the number of samples.
    pub fn sample(self, position: usize) -> usize {
        let Part { first, of, seed } = self.part;
        permuted(
            first + permuted(position, self.samples, self.seed),
            of,
            seed,
        )
    }
}

fn permuted(position: usize, samples: usize, seed: Option<u64>) -> usize {
    let mut index = (position % samples) as u64;
    let samples = samples as u64;
    let Some(seed) = seed else {
        return index as usize;
    };

    // A Feistel network permutes the numbers that have `2 * half` bits. It is applied again
    // until the result is in range (cycle walking).
    let half = (samples.ilog2() / 2 + 1).max(MIN_HALF_BITS);
    let mask = (1 << half) - 1;
    loop {
        let mut left = index >> half;
        let mut right = index & mask;
        for round in 0..FEISTEL_ROUNDS {
            let hash = mix(mix(seed, round), right) & mask;
            let mixed = (left + hash) & mask;
            left = right;
            right = mixed;
        }
        index = left << half | right;
        if index < samples {
            return index as usize;
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    fn drawn(samples: usize, seed: u64) -> Vec<usize> {
        (0..samples)
            .map(|position| permuted(position, samples, Some(seed)))
            .collect()
    }

    #[test]
    fn an_order_has_every_sample_once() {
        for samples in (1..70).chain([255, 256, 257, 5000]) {
            let mut order = drawn(samples, samples as u64);
            order.sort_unstable();
            assert!(order.into_iter().eq(0..samples), "for {samples}");
        }
    }

    #[test]
    fn each_sample_is_as_likely_at_each_position() {
        let mut counts = [[0; 10]; 10];
        for seed in 0..10_000 {
            for (position, sample) in drawn(10, seed).into_iter().enumerate() {
                counts[position][sample] += 1;
            }
        }
        // Four standard deviations either way.
        assert!(
            counts
                .as_flattened()
                .iter()
                .all(|count| (880..1120).contains(count)),
            "{counts:?}"
        );
    }
}
