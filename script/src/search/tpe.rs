//! The tree-structured Parzen estimator. It fits one density to the best trials and another to the
//! rest, draws candidates from the first, and proposes the one where the first most exceeds the
//! second.
//!
//! It works in the unit cube. Each kernel spans all the axes, so parameters that matter together
//! are found together.

use std::f64::consts::TAU;

use super::history::History;
use super::random::Random;

/// The trials that are drawn at random before there is enough to fit.
const STARTUP: usize = 10;
const CANDIDATES: usize = 24;
const GOOD_SHARE: f64 = 0.15;
const MOST_GOOD: usize = 25;
/// Of more poor trials than this, an even sample stands for all, so a proposal's cost has a bound.
const MOST_POOR: usize = 400;
const NARROWEST: f64 = 0.03;

/// How the unit interval stands for a parameter.
#[derive(Clone, Copy)]
pub(super) enum Axis {
    Continuous,
    /// This many equal cells, in which neighbours are alike.
    Steps(u64),
    /// This many equal cells, in no order.
    Categories(u64),
}

impl Axis {
    /// The middle of the cell that `x` is in.
    pub fn snap(self, x: f64) -> f64 {
        match self {
            Self::Continuous => x,
            Self::Steps(count) | Self::Categories(count) => {
                ((x * count as f64).floor().min(count as f64 - 1.0) + 0.5) / count as f64
            }
        }
    }
}

/// The next point to try.
pub(super) fn propose(axes: &[Axis], history: &History, random: &mut Random) -> Vec<f64> {
    let count = history.len();
    let good_count = if count < STARTUP {
        0
    } else {
        (GOOD_SHARE * history.scored() as f64).ceil() as usize
    };
    let good_count = good_count.min(MOST_GOOD);
    let good = (0..good_count).map(|place| (history.point(place), 1.0 / (place + 1).pow(2) as f64));
    let good = Density::new(axes, good.collect());

    let stride = (count - good_count).div_ceil(MOST_POOR).max(1);
    let poor = (good_count..count)
        .step_by(stride)
        .filter(|_| good_count > 0);
    let poor = Density::new(
        axes,
        poor.map(|place| (history.point(place), 1.0)).collect(),
    );

    let candidates = (0..CANDIDATES).map(|_| {
        let point = good.draw(random);
        // In a space of whole numbers and choices, trying a point again would teach nothing.
        (
            !history.contains(&point),
            good.at(&point) / poor.at(&point),
            point,
        )
    });
    let best = candidates.max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
    best.map(|(.., point)| point).unwrap_or_default()
}

/// A mixture of one kernel for each point, and of the uniform density, which weighs as an average
/// point does.
struct Density<'a> {
    axes: &'a [Axis],
    kernels: Vec<Kernel<'a>>,
    /// The uniform density's part of the whole.
    prior: f64,
}

struct Kernel<'a> {
    centre: &'a [f64],
    /// For each axis, the standard deviation; or for categories, the chance of drawing any at
    /// random.
    widths: Vec<f64>,
    weight: f64,
}

impl<'a> Density<'a> {
    fn new(axes: &'a [Axis], points: Vec<(&'a [f64], f64)>) -> Self {
        let count = points.len() as f64;
        let total = points.iter().map(|(_, weight)| weight).sum::<f64>();
        let prior = 1.0 / (count + 1.0);
        let kernel = |&(centre, weight): &(&'a [f64], f64)| Kernel {
            centre,
            widths: Vec::with_capacity(axes.len()),
            weight: (1.0 - prior) * weight / total,
        };
        let mut kernels: Vec<_> = points.iter().map(kernel).collect();
        for (index, axis) in axes.iter().enumerate() {
            let mut sorted: Vec<f64> = kernels.iter().map(|kernel| kernel.centre[index]).collect();
            sorted.sort_by(f64::total_cmp);
            for kernel in &mut kernels {
                let x = kernel.centre[index];
                let at = sorted.partition_point(|&other| other < x);
                let neighbours = &sorted[at.saturating_sub(1)..sorted.len().min(at + 2)];
                let gap = neighbours
                    .iter()
                    .map(|other| (other - x).abs())
                    .fold(0.0, f64::max);
                let width = gap.max(NARROWEST).max(prior / 2.0).min(0.5);
                kernel.widths.push(match *axis {
                    Axis::Continuous => width,
                    Axis::Steps(steps) => width.max(0.4 / steps as f64),
                    Axis::Categories(choices) => choices as f64 / (choices as f64 + count + 1.0),
                });
            }
        }
        Self {
            axes,
            kernels,
            prior,
        }
    }

    fn draw(&self, random: &mut Random) -> Vec<f64> {
        let mut left = random.unit();
        let kernel = self.kernels.iter().find(|kernel| {
            left -= kernel.weight;
            left < 0.0
        });
        let coordinate = |(index, axis): (usize, &Axis)| {
            axis.snap(
                match (
                    kernel.map(|kernel| (kernel.centre[index], kernel.widths[index])),
                    axis,
                ) {
                    (Some((centre, chance)), Axis::Categories(_)) if random.unit() >= chance => {
                        centre
                    }
                    (None, _) | (_, Axis::Categories(_)) => random.unit(),
                    // What falls outside is mirrored back in.
                    (Some((centre, width)), _) => {
                        1.0 - ((centre + width * random.normal()).rem_euclid(2.0) - 1.0).abs()
                    }
                },
            )
        };
        self.axes.iter().enumerate().map(coordinate).collect()
    }

    fn at(&self, point: &[f64]) -> f64 {
        let height = |kernel: &Kernel| {
            let along = |(index, axis): (usize, &Axis)| {
                let x = point[index];
                let centre = kernel.centre[index];
                let width = kernel.widths[index];
                if let Axis::Categories(choices) = *axis {
                    return width
                        + if x == centre {
                            (1.0 - width) * choices as f64
                        } else {
                            0.0
                        };
                }
                let bell = |distance: f64| (-0.5 * (distance / width) * (distance / width)).exp();
                (bell(x - centre) + bell(x + centre) + bell(2.0 - x - centre))
                    / (width * TAU.sqrt())
            };
            kernel.weight * self.axes.iter().enumerate().map(along).product::<f64>()
        };
        self.prior + self.kernels.iter().map(height).sum::<f64>()
    }
}
