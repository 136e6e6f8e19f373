//! The trials so far as TPE sees them: points in the unit cube, best first.

use std::collections::{BTreeMap, HashSet};

use super::trial::Rank;

#[derive(Default)]
pub(super) struct History {
    /// The finished trials, in the order in which they came.
    finished: Vec<(Rank, Vec<f64>)>,
    /// Indices into `finished`, best first. They are small, since an insertion moves those behind
    /// it.
    ranking: Vec<u32>,
    /// By their numbers. They count as poor ones, so that the ranks do not all try the same place.
    running: BTreeMap<u32, Vec<f64>>,
    tried: HashSet<Box<[u64]>>,
}

impl History {
    pub fn start(&mut self, number: u32, point: Vec<f64>) {
        self.tried.insert(bits(&point));
        self.running.insert(number, point);
    }

    pub fn finish(&mut self, rank: Rank, point: Vec<f64>) {
        let (_, number) = rank;
        self.running.remove(&number);
        self.tried.insert(bits(&point));
        let place = self
            .ranking
            .partition_point(|&other| self.finished[other as usize].0 < rank);
        self.ranking.insert(place, self.finished.len() as u32);
        self.finished.push((rank, point));
    }

    pub fn len(&self) -> usize {
        self.finished.len() + self.running.len()
    }

    /// How many have a score. They are the first.
    pub fn scored(&self) -> usize {
        self.ranking.partition_point(|&index| {
            let ((score, _), _) = self.finished[index as usize];
            score.0.is_finite()
        })
    }

    /// The point in this place, counting from the best.
    pub fn point(&self, place: usize) -> &[f64] {
        match self.ranking.get(place) {
            Some(&index) => &self.finished[index as usize].1,
            None => self
                .running
                .values()
                .nth(place - self.ranking.len())
                .expect("the place is below len"),
        }
    }

    pub fn contains(&self, point: &[f64]) -> bool {
        self.tried.contains(&bits(point))
    }
}

fn bits(point: &[f64]) -> Box<[u64]> {
    point.iter().map(|x| x.to_bits()).collect()
}
