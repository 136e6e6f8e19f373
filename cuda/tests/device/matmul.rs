//! Matmul, convolution and pooling, in float32 and with bfloat16 operands.

use nnscript_core::{IntoSizes, Padding, Shape, Window};

use super::*;

/// [`apply`] for operands that may be `bfloat16`.
fn apply_mixed(op: impl Into<op::Op>, inputs: &[&Tensor]) -> Result<Tensor> {
    // SAFETY: the cases below give each back end only the types that its kernels take.
    unsafe { nnscript_engine::testing::apply_mixed(op.into(), inputs) }
}

const PLAIN: [DType; 2] = [DType::F32; 2];
const MIXED: [[DType; 2]; 3] = [
    [DType::F32, DType::BF16],
    [DType::BF16, DType::F32],
    [DType::BF16; 2],
];

/// A product of operands of these types, scaled so that its results are near one. If either is
/// bfloat16 a device must round both, so the CPU is given them rounded.
fn scaled_result(
    engine: &Engine,
    rng: &Rng,
    op: impl Into<op::Op>,
    shapes: [&[usize]; 2],
    dtypes: [DType; 2],
    depth: usize,
) -> Result<Tensor> {
    let a = rng.floats(engine, shapes[0])?.astype(dtypes[0])?;
    let b = rng
        .floats(engine, shapes[1])?
        .div((depth.max(1) as f64).sqrt())?
        .astype(dtypes[1])?;
    if dtypes == PLAIN || !nnscript_engine::host::is_on_heap(engine) {
        return apply_mixed(op, &[&a, &b]);
    }
    let rounded = |x: Tensor| x.astype(DType::BF16)?.astype(DType::F32);
    apply_mixed(op, &[&rounded(a)?, &rounded(b)?])?.astype(dtypes[0])
}

fn matmul(
    engine: &Engine,
    rng: &Rng,
    [rows, columns, depth]: [usize; 3],
    transposed: [bool; 2],
    batches: [&[usize]; 2],
    dtypes: [DType; 2],
) -> Result<Tensor> {
    let a = [
        batches[0],
        &if transposed[0] {
            [depth, rows]
        } else {
            [rows, depth]
        },
    ]
    .concat();
    let b = [
        batches[1],
        &if transposed[1] {
            [columns, depth]
        } else {
            [depth, columns]
        },
    ]
    .concat();
    scaled_result(
        engine,
        rng,
        op::MatMul { transposed },
        [&a, &b],
        dtypes,
        depth,
    )
}

#[test]
fn matmuls_agree_at_ragged_sizes_and_over_broadcast_batches() {
    agree(120, 1e-5, |engine, rng| {
        let sizes = [
            rng.pick(&[1, 5, 32, 67, 132]),
            rng.pick(&[1, 7, 16, 36, 65]),
            rng.pick(&[0, 1, 9, 32, 50, 200]),
        ];
        let batches: [[&[usize]; 2]; 6] = [
            [&[], &[]],
            [&[], &[]],
            [&[3], &[]],
            [&[], &[2]],
            [&[2, 1], &[3]],
            [&[2, 1, 2], &[2, 2, 1]],
        ];
        let dtypes = if rng.flip() { PLAIN } else { rng.pick(&MIXED) };
        Ok(vec![matmul(
            engine,
            rng,
            sizes,
            [rng.flip(), rng.flip()],
            rng.pick(&batches),
            dtypes,
        )?])
    });
}

#[test]
fn matmuls_agree_in_every_tile_and_when_split() {
    agree(1, 1e-5, |engine, rng| {
        let mut results = Vec::new();
        for transposed in [[false, false], [false, true], [true, false]] {
            for sizes in [
                [252, 248, 200],
                [127, 125, 70],
                [190, 61, 90],
                [500, 13, 48],
                [9, 20, 5000],
                [32, 130, 1500],
            ] {
                for dtypes in [PLAIN, rng.pick(&MIXED)] {
                    results.push(matmul(engine, rng, sizes, transposed, [&[], &[]], dtypes)?);
                }
            }
        }
        Ok(results)
    });
}

/// Only this is large enough for a whole card to take its largest tiles.
#[test]
fn a_large_matmul_agrees() {
    let engine = devices().next().unwrap();
    let cpu = Engine::cpu();
    for transposed in [[false, false], [false, true], [true, false]] {
        let run = |engine| {
            matmul(
                engine,
                &Rng::new(0),
                [1404, 1532, 256],
                transposed,
                [&[], &[]],
                PLAIN,
            )
            .unwrap()
        };
        assert_close(&run(&engine), &run(&cpu), 1e-5, transposed);
    }
}

/// A convolution and both its gradients.
fn convolutions(
    engine: &Engine,
    rng: &Rng,
    images: [usize; 4],
    window: Window,
    filters: usize,
    dtypes: [DType; 2],
) -> Result<Vec<Tensor>> {
    let shape = Shape::new(images)?;
    let [down, across] = op::Slide::both(&window, &shape);
    let kernel = [down.taps, across.taps, images[3], filters];
    let taps = down.taps * across.taps;
    let result = [images[0], down.positions, across.positions, filters];
    let positions = down.positions * across.positions;
    Ok(vec![
        scaled_result(
            engine,
            rng,
            op::Conv(window),
            [&images, &kernel],
            dtypes,
            taps * images[3],
        )?,
        scaled_result(
            engine,
            rng,
            op::ConvInputGradient {
                window,
                images: shape.into_sizes()?,
            },
            [&result, &kernel],
            dtypes,
            taps * filters,
        )?,
        scaled_result(
            engine,
            rng,
            op::ConvKernelGradient(window),
            [&images, &result],
            dtypes,
            images[0] * positions,
        )?,
    ])
}

/// Images, and any window that fits them.
fn images_and_window(rng: &Rng, is_dilated: bool) -> ([usize; 4], Window) {
    let pair = |choices: &[usize]| [rng.pick(choices), rng.pick(choices)];
    let padding = rng.pick(&[Padding::Valid, Padding::Same, Padding::Causal]);
    let window = Window::new(pair(&[1, 2, 3, 4]))
        .strides(pair(&[1, 1, 2, 3]))
        .padding(padding);
    let [height, width] = pair(if padding == Padding::Valid {
        &[7, 8, 13]
    } else {
        &[1, 2, 8, 13]
    });
    let images = [
        rng.pick(&[1, 3]),
        height,
        width,
        rng.pick(&[1, 3, 4, 8, 37]),
    ];
    (
        images,
        window.dilation(pair(if is_dilated { &[1, 2] } else { &[1] })),
    )
}

#[test]
fn convolutions_and_their_gradients_agree_for_any_window() {
    agree(80, 1e-5, |engine, rng| {
        let (images, window) = images_and_window(rng, true);
        let dtypes = if rng.flip() { PLAIN } else { rng.pick(&MIXED) };
        convolutions(
            engine,
            rng,
            images,
            window,
            rng.pick(&[1, 4, 6, 20]),
            dtypes,
        )
    });
}

#[test]
fn convolutions_agree_in_every_tile() {
    agree(1, 1e-5, |engine, rng| {
        let window = Window::new([2, 2]).padding(Padding::Same);
        let mut results = Vec::new();
        for (images, filters) in [
            ([2, 8, 16, 128], 128),
            ([2, 8, 8, 63], 62),
            ([2, 16, 16, 32], 16),
            ([2, 16, 16, 16], 16),
            ([0, 4, 4, 4], 4),
        ] {
            for dtypes in [PLAIN, rng.pick(&MIXED)] {
                results.extend(convolutions(engine, rng, images, window, filters, dtypes)?);
            }
        }
        Ok(results)
    });
}

#[test]
fn depthwise_convolutions_and_their_gradients_agree() {
    agree(40, 1e-5, |engine, rng| {
        let (mut images, window) = images_and_window(rng, true);
        images[0] *= rng.pick(&[1, 1, 20]);
        let shape = Shape::new(images)?;
        let [down, across] = op::Slide::both(&window, &shape);
        let kernel = [down.taps, across.taps, images[3]];
        let result = [images[0], down.positions, across.positions, images[3]];
        let operands: [[&[usize]; 2]; 3] =
            [[&kernel, &result], [&images, &result], [&images, &kernel]];
        let made = |(makes, shapes)| {
            scaled_result(
                engine,
                rng,
                op::Depthwise {
                    window,
                    images: shape.into_sizes()?,
                    makes,
                },
                shapes,
                PLAIN,
                shape.size(),
            )
        };
        use op::DepthwisePart as Part;
        [Part::Images, Part::Kernel, Part::Result]
            .into_iter()
            .zip(operands)
            .map(made)
            .collect()
    });
}

#[test]
fn pooling_sends_each_gradient_to_the_first_largest() {
    agree(60, 0.0, |engine, rng| {
        let (images, window) = images_and_window(rng, false);
        let [of_images, of_gradient] = rng.pick(&[PLAIN, MIXED[0], MIXED[2]]);
        let x = rng.whole(engine, &images, -3, 4, DType::F32)?;
        let x = rng
            .floats(engine, &images)?
            .greater(0.95)?
            .select(f32::NAN, x)?
            .astype(of_images)?;
        let pooled = apply_mixed(op::MaxPool(window), &[&x])?;
        let gradient = rng.whole(engine, &pooled.shape(), -9, 9, of_gradient)?;
        let spread = if nnscript_engine::host::is_on_heap(engine) {
            let [x, pooled, gradient] =
                [&x, &pooled, &gradient].map(|tensor| tensor.astype(DType::F32).unwrap());
            apply_mixed(op::MaxPoolGradient(window), &[&x, &pooled, &gradient])?
                .astype(of_images)?
        } else {
            apply_mixed(op::MaxPoolGradient(window), &[&x, &pooled, &gradient])?
        };
        Ok(vec![spread, pooled])
    });
}

#[test]
fn strided_input_gradients_agree_for_each_way_that_taps_fall_into_phases() {
    agree(30, 1e-5, |engine, rng| {
        let sizes = |choices: &[usize]| [rng.pick(choices), rng.pick(choices)];
        let padding = rng.pick(&[Padding::Same, Padding::Valid]);
        let window = Window::new(sizes(&[1, 2, 3, 5]))
            .strides(sizes(&[1, 2, 3, 4, 7]))
            .padding(padding);
        let dtypes = if rng.flip() { PLAIN } else { rng.pick(&MIXED) };
        convolutions(
            engine,
            rng,
            [2, 9, 6, rng.pick(&[3, 8])],
            window,
            rng.pick(&[5, 16]),
            dtypes,
        )
    });
}
