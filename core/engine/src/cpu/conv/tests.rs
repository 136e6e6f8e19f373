//! Direct convolution and its gradients, on both sides of each limit on a band or a partial sum.

use alloc::{boxed::Box, vec, vec::Vec};

use super::{
    bands::{BAND_FLOATS, MIN_BAND_PIXELS},
    direct::DirectConv,
    kernel_gradient::{BAND_PIXELS, DirectKernelGradient, MAX_TASKS, PARTIALS_LEN},
    scatter::{self, CHUNK_PIXELS, MAX_CHANNELS, MIN_FILTERS, ScatterConv},
    winograd,
};
use crate::{
    Engine, Tensor,
    backend::OpCall,
    cpu::{
        Isa, Machine, Routine,
        matmul::{panel, prefetch::L2_FLOATS},
        tests::sweep::{matmul::*, windows::Sliding, *},
    },
    dtype::DType,
    error::Result,
    op::{self, Padding, Window},
    shape::Spec,
    testing::*,
};

/// A convolution with both its gradients, by whichever algorithm suits it.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub sliding: Sliding,
    pub filters: usize,
    /// Of the images, and of the results' gradient.
    pub dtypes: [DType; 2],
    pub epilogue: Epilogue,
}

impl Case {
    /// With seeded types and epilogue.
    pub fn new(rng: &mut Rng, images: [usize; 4], filters: usize, window: Window) -> Self {
        Self {
            sliding: Sliding { images, window },
            filters,
            dtypes: [float_type(rng), float_type(rng)],
            epilogue: rng.pick(&Epilogue::ALL),
        }
    }

    /// The convolution, the images' gradient and the kernel's gradient.
    pub fn calls(&self) -> [OpCall; 3] {
        let window = self.sliding.window;
        let kernel_shape = [
            window.size[0],
            window.size[1],
            self.sliding.images[3],
            self.filters,
        ];
        let images = Spec::new(self.sliding.images, self.dtypes[0]).unwrap();
        let kernel = Spec::new(kernel_shape, DType::F32).unwrap();
        let upstream = Spec::new(self.sliding.output(self.filters), self.dtypes[1]).unwrap();
        [
            call(op::Conv(window), [images, kernel]),
            call(
                op::ConvInputGradient {
                    window,
                    images: crate::Sizes::fixed(images.shape),
                },
                [upstream, kernel],
            ),
            call(op::ConvKernelGradient(window), [images, upstream]),
        ]
    }

    pub fn is_winograd(&self, isa: Isa) -> bool {
        winograd::suits(
            isa,
            &self.sliding.window,
            self.calls()[0].inputs[0],
            self.filters,
        )
    }

    pub fn check(&self, engine: &Engine, rng: &mut Rng) -> Result<Vec<Tensor>> {
        let [forward, backward, to_kernel] = self.calls();
        let images = operand(engine, rng, forward.inputs[0])?;
        let kernel = operand(engine, rng, forward.inputs[1])?;
        let upstream = operand(engine, rng, backward.inputs[0])?;
        let result = run(&forward, &[&images, &kernel])?;
        let of_images = run(&backward, &[&upstream, &kernel])?;
        let of_kernel = run(&to_kernel, &[&images, &upstream])?;

        let filters = self.filters;
        let channels = self.sliding.images[3];
        let taps = kernel.size() / (channels * filters);
        let over_filters = Projection::new(rng, filters);
        let over_channels = Projection::new(rng, channels);
        let xs = values(&images);
        let gs = values(&upstream);
        let one_filter = over_filters.of_rows(&values(&kernel));
        let one_channel = over_channels.of_rows(&values(&kernel.permute([0, 1, 3, 2])?));
        let one_gradient = over_filters.of_rows(&gs);
        let mut expected_result = vec![0.0; one_gradient.len()];
        let mut expected_of_images = vec![0.0; xs.len() / channels];
        let mut expected_of_kernel = vec![0.0; one_filter.len()];
        self.sliding.for_each_tap(|output, tap, input| {
            let pixel = &xs[input * channels..][..channels];
            let gradient = &gs[output * filters..][..filters];
            expected_result[output] += dot(pixel, &one_filter[tap * channels..]);
            expected_of_images[input] += dot(gradient, &one_channel[tap * filters..]);
            for (sum, value) in expected_of_kernel[tap * channels..].iter_mut().zip(pixel) {
                *sum += value * one_gradient[output];
            }
        });
        over_filters.check(&result, &expected_result, taps * channels, "the result");
        over_channels.check(
            &of_images,
            &expected_of_images,
            taps * filters,
            "the images' gradient",
        );
        over_filters.check(
            &of_kernel,
            &expected_of_kernel,
            one_gradient.len(),
            "the kernel's gradient",
        );

        let fused_forward = self
            .epilogue
            .check(rng, &forward, [&images, &kernel], &result)?;
        let fused_backward =
            self.epilogue
                .check(rng, &backward, [&upstream, &kernel], &of_images)?;
        Ok(vec![
            result,
            of_images,
            of_kernel,
            fused_forward,
            fused_backward,
        ])
    }
}

fn cases(isa: Isa, rng: &mut Rng) -> Vec<Case> {
    let width = panel::width(isa);
    let valid = Window::new([3, 3]);
    let same = valid.padding(Padding::Same);
    let pointwise = Window::new([1, 1]);
    // Each is (images, filters, window).
    let mut shapes = Vec::new();
    // Images of about one band, which the source limits or the target does.
    shapes.extend(around(BAND_FLOATS / (32 * 8)).map(|height| ([2, height, 32, 8], 3, pointwise)));
    shapes.extend(around(BAND_FLOATS / (32 * 8)).map(|height| ([2, height, 32, 3], 8, same)));
    // Lines of about the fewest pixels in a band, of about the most in the kernel's gradient, and
    // longer than a band.
    shapes.extend(
        around(MIN_BAND_PIXELS)
            .map(|pixels| ([1, 5, pixels, 3], BAND_FLOATS / MIN_BAND_PIXELS, same)),
    );
    shapes.extend(around(BAND_PIXELS).map(|pixels| ([1, 5, pixels + 2, 3], 5, valid)));
    shapes.push((
        [2, 1, BAND_FLOATS + 1, 3],
        5,
        Window::new([1, 3])
            .dilation([1, 64])
            .padding(Padding::Causal),
    ));
    // The kernel's gradient reads exactly one panel of filters in place.
    shapes.extend(around(width).map(|filters| ([2, 21, 23, 3], filters, valid)));
    // As many bands as partial sums, and kernels too large for two of those.
    shapes.extend(around(MAX_TASKS).map(|batch| ([batch, 6, 7, 5], 2 * width + 1, same)));
    shapes
        .extend([255, 257].map(|filters| ([2, 5, 4, PARTIALS_LEN / 2 / 256], filters, pointwise)));
    // So few bands and filters that threads share the kernel's rows too.
    for window in [valid, valid.dilation([2, 2])] {
        shapes.push(([1, 9, 11, 401], 7, window));
    }
    // First layers, with results beyond the cache.
    shapes.push(([2, L2_FLOATS / (2 * 91 * 17) + 3, 93, 3], 17, valid));
    shapes.push((
        [1, 131, 127, 3],
        9,
        Window::new([7, 7]).strides([2, 2]).padding(Padding::Same),
    ));
    // Strides and dilations that skip lines, and that go beyond the image.
    for step in [2, 5, 40] {
        shapes.push(([2, 33, 37, 7], 9, same.dilation([step, step])));
        shapes.push(([2, 33, 37, 7], 9, same.strides([step, step])));
        shapes.push(([2, 33, 37, 7], 9, pointwise.strides([step, step])));
    }
    // No tap reaches the one pixel.
    shapes.push((
        [2, 1, 1, 3],
        5,
        Window::new([2, 2])
            .dilation([2, 2])
            .strides([2, 2])
            .padding(Padding::Same),
    ));
    shapes.push(([0, 9, 9, 3], 5, same));
    for _ in 0..40 {
        let channels = rng.size(1, 24);
        let Sliding { images, window } = Sliding::random(rng, &[1, 1, 2, 9], 70, channels);
        shapes.push((images, rng.size(1, 40), window));
    }
    let cases = shapes
        .into_iter()
        .map(|(images, filters, window)| Case::new(rng, images, filters, window));
    cases.filter(|case| !case.is_winograd(isa)).collect()
}

#[test]
fn direct_convolution_and_its_gradients_are_right_across_every_band_size() {
    sweep(cases, Case::check);
}

#[test]
fn the_cases_take_every_way_of_reading_bands() {
    assert_covers(cases, |case, machine, branches| {
        let window = &case.sliding.window;
        let [forward, backward, to_kernel] = case.calls();
        let conv = DirectConv::forward(machine, window, &forward, None);
        let bands = &conv.bands;
        branches.note("several workers", conv.workers > 1);
        branches.note("several bands", bands.per_image() > 1);
        branches.note(
            "a short last band",
            !bands.down.count().is_multiple_of(bands.height),
        );
        branches.note(
            "a line is longer than a band",
            bands.line_step() > BAND_FLOATS,
        );
        branches.note("bands are copied", bands.is_copied);
        branches.note(
            "several lines for each tap",
            bands.tap_offsets.is_some() && bands.height > 1,
        );
        branches.note(
            "results beyond the cache",
            forward.outputs[0].shape.size() >= L2_FLOATS,
        );

        let transposed = DirectConv::backward(machine, window, &backward, None);
        branches.note("several phases", transposed.phases.len() > 1);
        branches.note(
            "a phase with no taps",
            transposed.phases.iter().any(|(_, runs)| runs.is_empty()),
        );
        branches.note("no taps at all", transposed.taps.is_empty());
        branches.note(
            "copied by tap going backwards",
            transposed.bands.tap_offsets.is_some(),
        );

        let gradient = DirectKernelGradient::new(machine, window, &to_kernel);
        branches.note("one partial sum", gradient.partials == 1);
        branches.note("rows in several parts", gradient.row_parts > 1);
        branches.note("the most partial sums", gradient.partials == MAX_TASKS);
        branches.note(
            "several chunks of filters",
            gradient.chunk_filters < case.filters,
        );
    });
}

fn few_channel_cases(_: Isa, rng: &mut Rng) -> Vec<Case> {
    let upsampling = Window::new([4, 4]).strides([2, 2]).padding(Padding::Same);
    let mut shapes = vec![([64, 28, 28, 1], 64, upsampling)];
    shapes.extend(around(MAX_CHANNELS).map(|channels| ([2, 9, 11, channels], 40, upsampling)));
    shapes.extend(around(MIN_FILTERS).map(|filters| ([2, 9, 11, 2], filters, upsampling)));
    shapes.extend(
        around(CHUNK_PIXELS).map(|pixels| ([2, 1, pixels + 4, 1], 17, Window::new([1, 5]))),
    );
    shapes.extend(around(BAND_FLOATS / 128).map(|height| ([2, height, 128, 1], 17, upsampling)));
    // Strides that leave pixels, and whole bands, which no window reaches.
    for step in [3, 5, 40] {
        shapes.push((
            [1, 75, 400, 3],
            19,
            Window::new([2, 3]).strides([step, step]),
        ));
    }
    for _ in 0..40 {
        let channels = rng.size(1, MAX_CHANNELS);
        let Sliding { images, window } = Sliding::random(rng, &[1, 1, 2, 9], 150, channels);
        shapes.push((images, rng.size(MIN_FILTERS, 40), window));
    }
    let case = |(images, filters, window)| Case::new(rng, images, filters, window);
    shapes.into_iter().map(case).collect()
}

#[test]
fn transposed_convolution_onto_few_channels_is_right_across_bands_and_chunks() {
    sweep(few_channel_cases, Case::check);
    assert_covers(few_channel_cases, |case, machine, branches| {
        let window = &case.sliding.window;
        let [_, backward, _] = case.calls();
        let is_scattered = scatter::suits(window, backward.inputs[1].shape);
        branches.note("windows are scattered", is_scattered);
        if is_scattered {
            let conv = ScatterConv::new(machine, window, &backward, None);
            branches.note("several workers", conv.workers > 1);
            branches.note("several bands", conv.bands_per_image > 1);
            branches.note("bfloat16", case.dtypes[1] == DType::BF16);
        }
    });
}

/// Of the convolution, the images' gradient and the kernel's gradient.
fn scratch_bytes(threads: usize, images: [usize; 4], window: Window) -> [usize; 3] {
    let machine = Machine::new(Isa::detect(), Some(Box::new(Spawning(threads))));
    let case = Case {
        sliding: Sliding { images, window },
        filters: 4,
        dtypes: [DType::F32; 2],
        epilogue: Epilogue::Bias,
    };
    let [forward, backward, to_kernel] = case.calls();
    [
        DirectConv::forward(&machine, &window, &forward, None).scratch_bytes(),
        DirectConv::backward(&machine, &window, &backward, None).scratch_bytes(),
        DirectKernelGradient::new(&machine, &window, &to_kernel).scratch_bytes(),
    ]
}

/// The scratch is filled anew for each band, so its size is also the work of copying.
#[test]
fn a_band_does_not_hold_the_lines_that_dilation_skips() {
    let dilated = |lines| {
        Window::new([3, 3])
            .dilation([lines, 1])
            .padding(Padding::Same)
    };
    let images = [1, 256, 256, 8];
    assert_eq!(
        scratch_bytes(1, images, dilated(1000)),
        scratch_bytes(1, images, dilated(10))
    );
}

#[test]
fn threads_that_have_no_band_take_no_scratch() {
    let window = Window::new([1, 3]).padding(Padding::Same);
    let sequences = [2, 1, 1_000_000, 4];
    assert_eq!(
        scratch_bytes(64, sequences, window),
        scratch_bytes(2, sequences, window)
    );
}
