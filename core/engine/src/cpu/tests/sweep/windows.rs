//! The reference for sliding windows, and the sweeps of depthwise convolution and pooling.

use alloc::{vec, vec::Vec};

use super::{matmul::*, *};
use crate::{
    backend::OpCall,
    cpu::{conv::depthwise::PARTIALS, tests::with_gradients},
    dtype::DType,
    op::{self, Padding, Window},
    shape::Spec,
};

/// A window over images `[batch, height, width, channels]`.
#[derive(Clone, Copy, Debug)]
pub struct Sliding {
    pub images: [usize; 4],
    pub window: Window,
}

impl Sliding {
    /// A seeded window, with images that it fits in and whose sides exceed it by up to `most_spare`
    /// pixels.
    pub fn random(rng: &mut Rng, dilations: &[usize], most_spare: usize, channels: usize) -> Self {
        let mut pair = |choices: &[usize]| [rng.pick(choices), rng.pick(choices)];
        let window = Window::new(pair(&[1, 2, 3, 3, 5]))
            .strides(pair(&[1, 1, 1, 2, 3]))
            .dilation(pair(dilations))
            .padding(rng.pick(&[Padding::Valid, Padding::Same, Padding::Causal]));
        let [height, width] = [0, 1].map(|axis| {
            let least = if window.padding == Padding::Valid {
                window.span(axis)
            } else {
                1
            };
            least + rng.size(1, most_spare) - 1
        });
        Self {
            images: [rng.size(1, 4), height, width, channels],
            window,
        }
    }

    /// The window's positions along `axis`, and the zeros before the image, as TensorFlow defines
    /// them.
    fn positions_and_padding(&self, axis: usize) -> (usize, usize) {
        let len = self.images[1 + axis];
        let stride = self.window.strides[axis];
        let span = (self.window.size[axis] - 1) * self.window.dilation[axis] + 1;
        let positions = len.div_ceil(stride);
        match self.window.padding {
            Padding::Valid => ((len + 1 - span).div_ceil(stride), 0),
            Padding::Same => (
                positions,
                ((positions - 1) * stride + span).saturating_sub(len) / 2,
            ),
            Padding::Causal => (positions, span - 1),
        }
    }

    pub fn output(&self, channels: usize) -> [usize; 4] {
        [
            self.images[0],
            self.positions_and_padding(0).0,
            self.positions_and_padding(1).0,
            channels,
        ]
    }

    /// Calls `visit(output pixel, tap, input pixel)` for each tap that falls inside an image.
    pub fn for_each_tap(&self, mut visit: impl FnMut(usize, usize, usize)) {
        let Window {
            size,
            strides,
            dilation,
            ..
        } = self.window;
        let [batch, height, width, _] = self.images;
        let (lines, above) = self.positions_and_padding(0);
        let (pixels, left) = self.positions_and_padding(1);
        for output in 0..batch * lines * pixels {
            let image = output / (lines * pixels);
            let top = output / pixels % lines * strides[0];
            let start = output % pixels * strides[1];
            for row in 0..size[0] {
                for column in 0..size[1] {
                    let y = (top + row * dilation[0]).wrapping_sub(above);
                    let x = (start + column * dilation[1]).wrapping_sub(left);
                    if y < height && x < width {
                        visit(
                            output,
                            row * size[1] + column,
                            (image * height + y) * width + x,
                        );
                    }
                }
            }
        }
    }
}

/// Channels around a vector, images enough for several threads, and seeded windows.
fn cases(isa: Isa, rng: &mut Rng, dilations: &[usize]) -> Vec<Sliding> {
    let window = Window::new([3, 3]).strides([2, 2]).padding(Padding::Same);
    let mut images = Vec::new();
    images.extend(around(isa.lanes()).map(|channels| [2, 7, 9, channels]));
    images.extend(around(PARTIALS).map(|batch| [batch, 13, 11, 2 * isa.lanes() + 1]));
    images.extend([
        [0, 5, 5, 3],
        [2 * PARTIALS + 1, 30, 31, 3],
        [2, 1, 3001, 5],
        [2, 121, 119, 3],
    ]);
    let mut cases: Vec<Sliding> = images
        .into_iter()
        .map(|images| Sliding { images, window })
        .collect();
    for _ in 0..20 {
        let channels = rng.size(1, 40);
        cases.push(Sliding::random(rng, dilations, 50, channels));
    }
    cases
}

#[test]
fn depthwise_convolution_is_right_across_vectors_and_partial_sums() {
    sweep(|isa, rng| cases(isa, rng, &[1, 1, 2, 9]), check_depthwise);
}

fn check_depthwise(case: &Sliding, engine: &Engine, rng: &mut Rng) -> Result<Vec<Tensor>> {
    let channels = case.images[3];
    let [height, width] = case.window.size;
    let images = rng.tensor(engine, &case.images);
    let kernel = rng.tensor(engine, &[height, width, channels]);
    let upstream = rng.tensor(engine, &case.output(channels));

    let [xs, ks, gs] = [&images, &kernel, &upstream].map(values);
    let mut expected = [&gs, &xs, &ks].map(|like| vec![0.0; like.len()]);
    case.for_each_tap(|output, tap, input| {
        for channel in 0..channels {
            let [y, k, x] = [output, tap, input].map(|pixel| pixel * channels + channel);
            expected[0][y] += xs[x] * ks[k];
            expected[1][x] += gs[y] * ks[k];
            expected[2][k] += gs[y] * xs[x];
        }
    });
    let results = with_gradients(&[images, kernel], &upstream, |inputs| {
        inputs[0].depthwise_conv2d(&inputs[1], case.window)
    })?;
    let names = [
        "the result",
        "the images' gradient",
        "the kernel's gradient",
    ];
    for ((result, expected), name) in results.iter().zip(&expected).zip(names) {
        assert_within(
            &values(result),
            expected,
            1e-5 * largest(expected).max(1.0),
            name,
        );
    }
    Ok(results)
}

#[test]
fn max_pooling_is_right_across_vectors_threads_and_types() {
    sweep(|isa, rng| cases(isa, rng, &[1]), check_pooling);
}

fn check_pooling(case: &Sliding, engine: &Engine, rng: &mut Rng) -> Result<Vec<Tensor>> {
    let channels = case.images[3];
    let image_spec = Spec::new(case.images, float_type(rng))?;
    let gradient_spec = Spec::new(case.output(channels), float_type(rng))?;
    let images = operand(engine, rng, image_spec)?;
    let upstream = operand(engine, rng, gradient_spec)?;
    let forward = OpCall {
        op: op::MaxPool(case.window).into(),
        inputs: vec![image_spec],
        outputs: vec![gradient_spec.with_dtype(image_spec.dtype)],
        is_mixed_precision: false,
        is_in_place: false,
    };
    let pooled = run(&forward, &[&images])?;
    let backward = OpCall {
        op: op::MaxPoolGradient(case.window).into(),
        inputs: vec![image_spec, pooled.spec(), gradient_spec],
        outputs: vec![image_spec.with_dtype(gradient_spec.dtype)],
        is_mixed_precision: false,
        is_in_place: false,
    };
    let gradient = run(&backward, &[&images, &pooled, &upstream])?;

    let xs = values(&images);
    let mut maxima = vec![f64::NEG_INFINITY; upstream.size()];
    let mut winners = vec![0; upstream.size()];
    case.for_each_tap(|output, _, input| {
        for channel in 0..channels {
            let [y, x] = [output, input].map(|pixel| pixel * channels + channel);
            if xs[x] > maxima[y] {
                maxima[y] = xs[x];
                winners[y] = x;
            }
        }
    });
    let mut expected = vec![0.0; xs.len()];
    for (winner, value) in winners.into_iter().zip(values(&upstream)) {
        expected[winner] += value;
    }
    assert_within(&values(&pooled), &maxima, 0.0, "the result");
    // A `bfloat16` has eight significant bits.
    let tolerance = if gradient_spec.dtype == DType::BF16 {
        1.0 / 256.0
    } else {
        1e-6
    };
    assert_close(&gradient, &expected, tolerance, "the gradient");
    Ok(vec![pooled, gradient])
}
