//! What a search is: its space, its sampler and its seed. Each trial follows from these and the
//! trials before it.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::history::History;
use super::random::Random;
use super::space::{Range, Space};
use super::tpe;

/// More points than anyone can try, and few enough that a point's number is exact as a float.
const LARGEST_GRID: u64 = 1 << 50;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sampler {
    Tpe,
    Random,
    Grid,
}

impl Sampler {
    pub const ALL: [Self; 3] = [Self::Tpe, Self::Random, Self::Grid];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tpe => "tpe",
            Self::Random => "random",
            Self::Grid => "grid",
        }
    }
}

pub(crate) struct Design {
    pub space: Space,
    pub sampler: Sampler,
    pub seed: u32,
}

impl Design {
    /// The number of points in the space as a grid, or why it is not one.
    pub fn grid_size(&self) -> Result<u64, String> {
        self.space.iter().try_fold(1u64, |size, (name, range)| {
            let count = range
                .count()
                .ok_or_else(|| format!("{name} is {range}, which has no steps"))?;
            let size = size.checked_mul(count).filter(|&size| size <= LARGEST_GRID);
            size.ok_or_else(|| format!("it would have more than {LARGEST_GRID} points"))
        })
    }

    /// The seed and the parameters of a trial. Only TPE looks at the `history`.
    pub(super) fn propose(&self, number: u32, history: &History) -> (u32, Vec<Json>) {
        let mut random = Random::new(self.seed, number);
        let seed = random.bits() as u32;
        let ranges = || self.space.iter().map(|(_, range)| range);
        let point = match self.sampler {
            Sampler::Random => ranges().map(|_| random.unit()).collect(),
            Sampler::Grid => self.grid_point(number),
            Sampler::Tpe => tpe::propose(
                &Vec::from_iter(ranges().map(Range::axis)),
                history,
                &mut random,
            ),
        };
        (
            seed,
            ranges()
                .zip(point)
                .map(|(range, x)| range.value_at(x))
                .collect(),
        )
    }

    /// Where these parameters are in the unit cube.
    pub(super) fn point_of(&self, params: &[Json]) -> Vec<f64> {
        self.space
            .iter()
            .zip(params)
            .filter_map(|((_, range), value)| range.place_of(value))
            .collect()
    }

    /// The grid is crossed in long strides, so that the first trials are spread over all of it.
    fn grid_point(&self, number: u32) -> Vec<f64> {
        let size = self.grid_size().unwrap_or(1);
        let visits_all = |&stride: &u64| {
            let mut a = size;
            let mut b = stride;
            while b > 0 {
                (a, b) = (b, a % b);
            }
            a == 1
        };
        let stride = ((size as f64 * 0.618) as u64..size)
            .find(visits_all)
            .unwrap_or(1);
        let mut index = (u128::from(number) * u128::from(stride) % u128::from(size)) as u64;
        let coordinate = |count: u64| {
            let cell = index % count;
            index /= count;
            (cell as f64 + 0.5) / count as f64
        };
        self.space
            .iter()
            .filter_map(|(_, range)| range.count())
            .map(coordinate)
            .collect()
    }

    /// What `self`, from a journal, has otherwise than `wanted`.
    pub(super) fn difference(&self, wanted: &Self) -> Option<String> {
        let [there, here] = [self, wanted].map(|design| {
            BTreeMap::from_iter(design.space.iter().map(|(name, range)| (name, range)))
        });
        let show = |range: Option<&&Range>| range.map_or("absent".into(), ToString::to_string);
        let parameters = self.space.iter().chain(&wanted.space);
        let parameters = parameters.map(|(name, _)| {
            (
                format!("the space's {name}"),
                show(there.get(name)),
                show(here.get(name)),
            )
        });
        let options = [
            (
                "the sampler".into(),
                self.sampler.name().into(),
                wanted.sampler.name().into(),
            ),
            (
                "the seed".into(),
                self.seed.to_string(),
                wanted.seed.to_string(),
            ),
        ];
        let (what, there, here) = parameters
            .chain(options)
            .find(|(_, there, here)| there != here)?;
        Some(format!("{what} is {there} there, and {here} here"))
    }
}
