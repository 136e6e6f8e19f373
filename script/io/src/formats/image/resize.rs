//! Resampling an image to a given size, with the centres of the pixels lined up.

use std::ops::Range;

use super::Image;

/// How a new pixel is interpolated from the old ones.
#[derive(Clone, Copy, PartialEq)]
pub enum Filter {
    /// From the nearest pixel.
    Nearest,
    /// From the four pixels around, as TensorFlow does it.
    Bilinear,
    /// When shrinking, from all the pixels that are covered, as Pillow's bilinear does it.
    Antialiased,
}

/// The size that an image is to have, and how to get there.
#[derive(Clone, Copy)]
pub struct Resize {
    /// The new number of rows.
    pub height: usize,
    /// The new number of columns.
    pub width: usize,
    /// The interpolation.
    pub filter: Filter,
    /// Whether to keep the middle that has the new proportions, rather than stretch.
    pub crops: bool,
}

/// The old positions that make one new one.
struct Taps {
    first: usize,
    weights: Vec<f32>,
}

impl Resize {
    /// Gives `put` each value of the new image, in order.
    pub fn apply(self, image: &Image, mut put: impl FnMut(f32)) {
        let middle = |size: usize, other: usize, new: usize, new_other: usize| {
            let kept = if self.crops {
                (other as u64 * new as u64 / new_other as u64).clamp(1, size as u64) as usize
            } else {
                size
            };
            (size - kept) / 2..(size - kept) / 2 + kept
        };
        let rows = middle(image.height, image.width, self.height, self.width);
        let columns: Vec<Taps> = self
            .taps(
                middle(image.width, image.height, self.width, self.height),
                self.width,
            )
            .collect();
        let mut blend = vec![0.0; image.width * image.channels];
        for Taps { first, weights } in self.taps(rows, self.height) {
            blend.fill(0.0);
            for (row, weight) in image
                .pixels
                .chunks_exact(blend.len())
                .skip(first)
                .zip(weights)
            {
                for (sum, &value) in blend.iter_mut().zip(row) {
                    *sum += weight * f32::from(value);
                }
            }
            for Taps { first, weights } in &columns {
                let mut pixel = [0.0; 4];
                for (old, weight) in blend[first * image.channels..]
                    .chunks_exact(image.channels)
                    .zip(weights)
                {
                    for (sum, value) in pixel.iter_mut().zip(old) {
                        *sum += weight * value;
                    }
                }
                pixel[..image.channels].iter().copied().for_each(&mut put);
            }
        }
    }

    fn taps(self, old: Range<usize>, new: usize) -> impl Iterator<Item = Taps> {
        let scale = old.len() as f64 / new as f64;
        let reach = if self.filter == Filter::Antialiased {
            scale.max(1.0)
        } else {
            1.0
        };
        (0..new).map(move |position| {
            let centre = (position as f64 + 0.5) * scale;
            if self.filter == Filter::Nearest {
                return Taps {
                    first: old.start + (centre as usize).min(old.len() - 1),
                    weights: vec![1.0],
                };
            }
            let near =
                (centre - reach + 0.5) as usize..((centre + reach + 0.5) as usize).min(old.len());
            let weight = |at: usize| (1.0 - (at as f64 + 0.5 - centre).abs() / reach).max(0.0);
            let total: f64 = near.clone().map(weight).sum();
            Taps {
                first: old.start + near.start,
                weights: near.map(|at| (weight(at) / total) as f32).collect(),
            }
        })
    }
}
