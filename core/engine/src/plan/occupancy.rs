//! Which bytes of an arena are taken at which steps, for finding the lowest gap that a new buffer
//! fits in.
//!
//! Offsets saturate, because a plan may be far larger than the machine and still has a size to
//! report.

use alloc::{vec, vec::Vec};
use core::ops::Range;

use super::layout::Lifetime;

/// The buffers that have been placed so far. Both kinds give the same answers.
pub(super) trait Occupancy {
    /// Takes the lowest bytes that are free throughout `lifetime`.
    fn place(&mut self, lifetime: &Lifetime) -> Range<usize>;
}

/// Every buffer in order of offset. A search goes through them all, which is quickest when they are
/// few.
#[derive(Default)]
pub(super) struct List(Vec<(Range<usize>, Lifetime)>);

impl Occupancy for List {
    fn place(&mut self, lifetime: &Lifetime) -> Range<usize> {
        let room = lifetime.room();
        let mut start = 0usize;
        for (taken, other) in &self.0 {
            if other.first <= lifetime.last && lifetime.first <= other.last {
                if start.saturating_add(room) <= taken.start {
                    break;
                }
                start = start.max(taken.end);
            }
        }
        let bytes = start..start.saturating_add(room);
        let position = self.0.partition_point(|(taken, _)| taken.start <= start);
        self.0.insert(position, (bytes.clone(), *lifetime));
        bytes
    }
}

/// A segment tree over the steps. A lifetime is the union of a few nodes, such as the starred ones
/// for steps 1 to 5:
///
/// ```text
/// |               0..8                |
/// |      0..4       |      4..8       |
/// |  0..2  | *2..4  | *4..6  |  6..8  |
/// | 0 | *1 | 2 | 3  | 4 | 5  | 6 | 7  |
/// ```
///
/// The bytes that are taken during a lifetime are those taken at some step of its own nodes, and
/// those taken throughout any node above them.
pub(super) struct Tree {
    /// The root is node 1, and the children of node `n` are `2n` and `2n + 1`.
    nodes: Vec<Node>,
    /// The ranges that searches have stepped over.
    #[cfg(test)]
    skips: usize,
}

#[derive(Clone, Default)]
struct Node {
    /// By the buffers that have this as one of their own nodes.
    throughout: Ranges,
    /// By those, and by the buffers that have a node below it.
    at_some_step: Ranges,
}

impl Tree {
    pub fn new(steps: usize) -> Self {
        Self {
            nodes: vec![Node::default(); 2 * steps.next_power_of_two()],
            #[cfg(test)]
            skips: 0,
        }
    }

    /// A lifetime's own nodes, and the nodes above them.
    fn cover(&self, lifetime: &Lifetime) -> (Vec<usize>, Vec<usize>) {
        let mut own = Vec::new();
        let mut above = Vec::new();
        let mut pending = vec![(1, 0..self.nodes.len() / 2)];
        while let Some((node, steps)) = pending.pop() {
            if lifetime.first <= steps.start && steps.end <= lifetime.last + 1 {
                own.push(node);
            } else if steps.start <= lifetime.last && lifetime.first < steps.end {
                above.push(node);
                let middle = steps.start.midpoint(steps.end);
                pending.extend([
                    (2 * node, steps.start..middle),
                    (2 * node + 1, middle..steps.end),
                ]);
            }
        }
        (own, above)
    }
}

impl Occupancy for Tree {
    fn place(&mut self, lifetime: &Lifetime) -> Range<usize> {
        let (own, above) = self.cover(lifetime);
        let room = lifetime.room();
        let mut bytes = 0..room;
        // Stepping over a range of one node may run into a range of another, so go round until none
        // is in the way.
        let mut has_moved = true;
        while core::mem::take(&mut has_moved) {
            let of_own = own.iter().map(|&node| &self.nodes[node].at_some_step);
            let of_above = above.iter().map(|&node| &self.nodes[node].throughout);
            for taken in of_own.chain(of_above) {
                while let Some(end) = taken.end_of_overlap(&bytes) {
                    bytes = end..end.saturating_add(room);
                    has_moved = true;
                    #[cfg(test)]
                    (self.skips += 1);
                }
            }
        }
        for &node in &own {
            self.nodes[node].throughout.add(&bytes);
        }
        for &node in own.iter().chain(&above) {
            self.nodes[node].at_some_step.add(&bytes);
        }
        bytes
    }
}

/// Ranges in rising order. Those that touch are merged, so a stack of buffers is one range.
#[derive(Clone, Default)]
struct Ranges(Vec<Range<usize>>);

impl Ranges {
    /// The end of the last range that overlaps `bytes`, if any does.
    fn end_of_overlap(&self, bytes: &Range<usize>) -> Option<usize> {
        let starting_before = &self.0[..self.0.partition_point(|range| range.start < bytes.end)];
        starting_before
            .last()
            .map(|range| range.end)
            .filter(|&end| end > bytes.start)
    }

    fn add(&mut self, bytes: &Range<usize>) {
        let first = self.0.partition_point(|range| range.end < bytes.start);
        let after = self.0.partition_point(|range| range.start <= bytes.end);
        if first == after {
            return self.0.insert(first, bytes.clone());
        }
        self.0[first] = bytes.start.min(self.0[first].start)..bytes.end.max(self.0[after - 1].end);
        self.0.drain(first + 1..after);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Rng;

    #[test]
    fn the_tree_finds_the_same_gaps_as_the_list() {
        for seed in 0..200 {
            let mut rng = Rng::new(seed);
            let steps = 1 + rng.below(70);
            let mut list = List::default();
            let mut tree = Tree::new(steps);
            for _ in 0..100 {
                let first = rng.below(steps);
                let longest = rng.pick(&[1, 3, steps]).min(steps - first);
                let lifetime = Lifetime {
                    bytes: 1 + rng.below(1000),
                    first,
                    last: first + rng.below(longest),
                };
                assert_eq!(tree.place(&lifetime), list.place(&lifetime), "seed {seed}");
            }
        }
    }

    /// As in training: each forward step leaves buffers for its backward step, and both have
    /// temporaries.
    #[test]
    fn a_search_in_a_long_training_step_passes_few_ranges() {
        let skips = |depth: usize| {
            let mut tree = Tree::new(2 * depth);
            for bytes in [4096, 1024, 64] {
                for step in 0..depth {
                    let backward = 2 * depth - 1 - step;
                    for (first, last) in
                        [(step, backward), (step, step + 1), (backward - 1, backward)]
                    {
                        tree.place(&Lifetime { bytes, first, last });
                    }
                }
            }
            tree.skips
        };
        assert!(
            skips(10_000) < 20 * skips(1000),
            "{} and {}",
            skips(1000),
            skips(10_000)
        );
    }
}
