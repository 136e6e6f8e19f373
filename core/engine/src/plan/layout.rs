//! Giving every temporary a place in one arena, so that those alive together do not overlap.

use alloc::{vec, vec::Vec};

use super::occupancy::{List, Occupancy, Tree};
use crate::{
    backend::ALIGNMENT, collect::sorted_by, error::Result,
    tensor::record::recording::STEPS_BETWEEN_CHECKS,
};

/// Up to this many buffers, going through all that have been placed is quicker than searching a
/// tree.
const FEW_BUFFERS: usize = 2000;

/// Memory that is needed from step `first` to step `last`, both included.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lifetime {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

impl Lifetime {
    pub fn room(&self) -> usize {
        self.bytes
            .checked_next_multiple_of(ALIGNMENT)
            .unwrap_or(usize::MAX)
    }
}

fn steps(lifetimes: &[Lifetime]) -> usize {
    lifetimes
        .iter()
        .map(|lifetime| lifetime.last + 1)
        .max()
        .unwrap_or(0)
}

/// The most that is alive at once, which no layout can beat.
pub(super) fn live_bytes(lifetimes: &[Lifetime]) -> usize {
    let mut changes = vec![0i128; steps(lifetimes) + 1];
    for lifetime in lifetimes {
        changes[lifetime.first] += lifetime.room() as i128;
        changes[lifetime.last + 1] -= lifetime.room() as i128;
    }
    let (_, most) = changes.iter().fold((0, 0), |(now, most), change| {
        (now + change, most.max(now + change))
    });
    usize::try_from(most).unwrap_or(usize::MAX)
}

/// Each one's offset, and the size of the arena.
///
/// The largest go first. While that wastes more than a fiftieth, those that ended up sticking out
/// count as larger than they are, and it is tried again.
pub(super) fn lay_out(
    lifetimes: &[Lifetime],
    check_interrupt: &dyn Fn() -> Result<()>,
) -> Result<(Vec<usize>, usize)> {
    // A long plan gets few tries, so that all of them together take a few milliseconds.
    let tries = ((1 << 24) / lifetimes.len().saturating_pow(2).max(1)).clamp(1, 24);
    let least = live_bytes(lifetimes);
    let enough = least.saturating_add((least / 50).max(1024));
    let mut order = sorted_by(
        (0..lifetimes.len()).filter(|&index| lifetimes[index].bytes > 0),
        |&index| !lifetimes[index].bytes,
    );
    let mut ranks: Vec<usize> = lifetimes.iter().map(Lifetime::room).collect();
    let attempt = |order: &[usize]| {
        let occupancy: &mut dyn Occupancy = if order.len() <= FEW_BUFFERS {
            &mut List::default()
        } else {
            &mut Tree::new(steps(lifetimes))
        };
        first_fit(lifetimes, order, occupancy, check_interrupt)
    };
    let mut latest = attempt(&order)?;
    let mut best = latest.clone();
    for _ in 1..tries {
        if best.1 <= enough {
            break;
        }
        for (index, rank) in ranks.iter_mut().enumerate() {
            if latest.0[index].saturating_add(lifetimes[index].room()) > enough {
                *rank = rank.saturating_add(*rank / 2 + 1);
            }
        }
        order = sorted_by(order, |&index| !ranks[index]);
        latest = attempt(&order)?;
        if latest.1 < best.1 {
            best.clone_from(&latest);
        }
    }
    Ok(best)
}

/// Puts each in turn into the lowest gap.
fn first_fit(
    lifetimes: &[Lifetime],
    order: &[usize],
    occupancy: &mut dyn Occupancy,
    check_interrupt: &dyn Fn() -> Result<()>,
) -> Result<(Vec<usize>, usize)> {
    let mut offsets = vec![0; lifetimes.len()];
    let mut size = 0;
    for (placed, &index) in order.iter().enumerate() {
        if (placed + 1).is_multiple_of(STEPS_BETWEEN_CHECKS) {
            check_interrupt()?;
        }
        let bytes = occupancy.place(&lifetimes[index]);
        offsets[index] = bytes.start;
        size = size.max(bytes.end);
    }
    Ok((offsets, size))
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
                Lifetime {
                    bytes: rng.below(1000),
                    first,
                    last: first + rng.below(8),
                }
            };
            let lifetimes: Vec<_> = (0..40).map(lifetime).collect();
            let (offsets, size) = lay_out(&lifetimes, &|| Ok(())).unwrap();
            for (i, a) in lifetimes.iter().enumerate() {
                assert!(offsets[i] % ALIGNMENT == 0 && offsets[i] + a.bytes <= size);
                for (j, b) in lifetimes[..i].iter().enumerate() {
                    let together =
                        a.first <= b.last && b.first <= a.last && a.bytes.min(b.bytes) > 0;
                    let apart =
                        offsets[i] + a.bytes <= offsets[j] || offsets[j] + b.bytes <= offsets[i];
                    assert!(!together || apart, "seed {seed}: {a:?} and {b:?} overlap");
                }
            }
        }
    }

    #[test]
    fn a_chain_takes_turns_in_two_places() {
        let chain: Vec<_> = (0..10)
            .map(|step| Lifetime {
                bytes: 640,
                first: step,
                last: step + 1,
            })
            .collect();
        assert_eq!(lay_out(&chain, &|| Ok(())).unwrap().1, 1280);
    }
}
