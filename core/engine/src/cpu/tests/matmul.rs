//! Matmul, convolution and pooling, forwards and backwards.

use super::*;
use crate::{
    Plan, Workspace,
    backend::{OpCall, Work},
    cpu::Isa,
    op::{self, MatMul, Op, Padding, Window},
};

/// `relu(multiply(inputs) + bias)` through a plan, which fuses the bias and the ReLU as an
/// epilogue.
fn check_fused(
    rng: &mut Rng,
    inputs: &[Tensor],
    expected: &[f64],
    multiply: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<Tensor> {
    let engine = inputs[0].engine();
    let shape = multiply(inputs)?.shape();
    let bias = rng.tensor(engine, &shape[shape.rank() - 1..]);
    let specs: Vec<_> = inputs.iter().map(Tensor::spec).collect();
    let mut plan = Plan::record(engine, &specs, |inputs| {
        Ok(vec![multiply(inputs)?.add(&bias)?.relu()?])
    })?;
    let mut workspace = Workspace::new(engine, plan.workspace_bytes())?;
    let result = plan.run(&mut workspace, inputs)?.get(0)?;
    let expected: Vec<_> = expected
        .iter()
        .zip(values(&bias).iter().cycle())
        .map(|(x, bias)| (x + bias).max(0.0))
        .collect();
    assert_close(&result, &expected, 1e-4, ("fused", &specs));
    Ok(result)
}

/// With each input and then the output in `bfloat16` where `is_bf16` says so, against the same
/// values as `float32`.
fn check_bf16(op: impl Into<Op>, inputs: &[&Tensor], is_bf16: &[bool]) -> Result<Tensor> {
    let op = op.into();
    let engine = inputs[0].engine();
    let dtype = |index: usize| {
        if is_bf16.get(index) == Some(&true) {
            DType::BF16
        } else {
            DType::F32
        }
    };
    let stored = (0..)
        .zip(inputs)
        .map(|(index, input)| input.astype(dtype(index)))
        .collect::<Result<Vec<_>>>()?;
    let as_f32 = stored
        .iter()
        .map(|input| input.astype(DType::F32))
        .collect::<Result<Vec<_>>>()?;
    let expected = engine
        .apply(op.clone(), &Vec::from_iter(&as_f32))?
        .astype(dtype(inputs.len()))?;
    let call = OpCall {
        op,
        inputs: stored.iter().map(Tensor::spec).collect(),
        outputs: vec![expected.spec()],
        is_mixed_precision: false,
        is_in_place: false,
    };
    let result = engine
        .run(
            &Work::Op(call),
            &Vec::from_iter(&stored),
            &[expected.spec()],
        )?
        .remove(0);
    assert_close(&result, &values(&expected), 1e-4, (is_bf16, inputs));
    Ok(result)
}

#[test]
fn matmuls_match_the_reference() {
    on_every_machine(150, |engine, rng| {
        let mut sizes = [0; 3].map(|_| rng.pick(AWKWARD));
        for _ in 0..rng.below(3) {
            sizes[rng.below(3)] = rng.pick(&[0, 97, 130, 321, 700, 1100]);
        }
        if rng.below(60) == 0 {
            sizes = [515, 513, 517];
        }
        // Large weights with a small batch: going forwards, and as the gradient.
        match rng.below(25) {
            0 => sizes = [rng.pick(&[5, 7, 32, 100]), 650, 333],
            1 => sizes = [1030, 3, 1025],
            _ => {}
        }
        let [m, k, n] = sizes;
        let transposed = [rng.flip(), rng.flip()];
        let batches: &[[&[usize]; 3]] = &[
            [&[], &[], &[]],
            [&[3], &[], &[3]],
            [&[1], &[2], &[2]],
            [&[2, 1], &[3], &[2, 3]],
        ];
        let [a_batch, b_batch, batch] = if m * k * n > 2_000_000 {
            batches[0]
        } else {
            rng.pick(batches)
        };
        let a = rng.tensor(
            engine,
            &[a_batch, &if transposed[0] { [k, m] } else { [m, k] }].concat(),
        );
        let b = rng.tensor(
            engine,
            &[b_batch, &if transposed[1] { [n, k] } else { [k, n] }].concat(),
        );

        let a_values = values(&a);
        let b_values = values(&b);
        let mut expected = Vec::new();
        for index in indices(batch) {
            let a = &a_values[position(a_batch, &index) * m * k..];
            let b = &b_values[position(b_batch, &index) * k * n..];
            for (i, j) in (0..m * n).map(|at| (at / n, at % n)) {
                let term = |l| {
                    a[if transposed[0] { l * m + i } else { i * k + l }]
                        * b[if transposed[1] { j * k + l } else { l * n + j }]
                };
                expected.push((0..k).map(term).sum());
            }
        }
        let multiply =
            |inputs: &[Tensor]| inputs[0].apply_with(MatMul { transposed }, &[&inputs[1]]);
        let inputs = [a, b];
        let result = multiply(&inputs)?;
        assert_close(&result, &expected, 1e-4, (&inputs, transposed));
        let is_bf16 = rng.pick(&[[true, true], [true, false], [false, true]]);
        let mixed = check_bf16(MatMul { transposed }, &inputs.each_ref(), &is_bf16)?;
        Ok(vec![
            result,
            mixed,
            check_fused(rng, &inputs, &expected, multiply)?,
        ])
    });
}

/// A window, images that it fits in, and for each output pixel and tap the input pixel that it
/// reads.
struct Sliding {
    window: Window,
    images: [usize; 3],
    output: [usize; 3],
    taps: Vec<Vec<(usize, usize)>>,
}

impl Sliding {
    fn new(rng: &mut Rng, dilations: &[usize]) -> Self {
        let mut pair = |choices: &[usize]| [rng.pick(choices), rng.pick(choices)];
        let size = pair(&[1, 2, 3, 3, 5]);
        let strides = pair(&[1, 1, 1, 2, 3]);
        let dilation = pair(dilations);
        let spare = pair(&[0, 1, 4, 13, 30]);
        let padding = rng.pick(&[Padding::Valid, Padding::Same]);
        let spans = [0, 1].map(|axis| (size[axis] - 1) * dilation[axis] + 1);
        let lens = [0, 1].map(|axis| {
            spare[axis]
                + if padding == Padding::Valid {
                    spans[axis]
                } else {
                    1
                }
        });
        // TensorFlow's definitions.
        let positions = [0, 1].map(|axis| (spare[axis] + 1).div_ceil(strides[axis]));
        let before = [0, 1].map(|axis| {
            ((positions[axis] - 1) * strides[axis] + spans[axis]).saturating_sub(lens[axis]) / 2
        });
        let batch = rng.pick(&[1, 2, 5]);
        let output = [batch, positions[0], positions[1]];
        let taps = indices(&output).map(|at| {
            let inside = indices(&size).enumerate().filter_map(|(tap, offset)| {
                let [y, x] = [0, 1].map(|axis| {
                    (at[1 + axis] * strides[axis] + offset[axis] * dilation[axis])
                        .wrapping_sub(before[axis])
                });
                (y < lens[0] && x < lens[1]).then(|| (tap, (at[0] * lens[0] + y) * lens[1] + x))
            });
            inside.collect()
        });
        let window = Window::new(size)
            .strides(strides)
            .dilation(dilation)
            .padding(padding);
        Self {
            window,
            images: [batch, lens[0], lens[1]],
            taps: taps.collect(),
            output,
        }
    }
}

#[test]
fn convolution_and_its_gradients_match_the_reference() {
    on_every_machine(150, |engine, rng| {
        let Sliding {
            window,
            images,
            output,
            taps,
        } = Sliding::new(rng, &[1, 1, 2, 3]);
        let channels = rng.pick(&[1, 3, 8, 16, 19, 40]);
        let filters = rng.pick(&[1, 5, 8, 16, 17, 44]);
        let x = rng.tensor(engine, &[&images[..], &[channels]].concat());
        let kernel = rng.tensor(engine, &[&window.size[..], &[channels, filters]].concat());
        let upstream = rng.tensor(engine, &[&output[..], &[filters]].concat());

        let [xs, ks, gs] = [&x, &kernel, &upstream].map(values);
        let mut expected = [&gs, &xs, &ks].map(|like| vec![0.0; like.len()]);
        for (pixel, taps) in taps.iter().enumerate() {
            for &(tap, source) in taps {
                for (c, f) in (0..channels * filters).map(|at| (at / filters, at % filters)) {
                    let x = source * channels + c;
                    let k = (tap * channels + c) * filters + f;
                    let y = pixel * filters + f;
                    expected[0][y] += xs[x] * ks[k];
                    expected[1][x] += gs[y] * ks[k];
                    expected[2][k] += gs[y] * xs[x];
                }
            }
        }
        let inputs = [x, kernel];
        let convolve = |inputs: &[Tensor]| inputs[0].conv2d(&inputs[1], window);
        let mut results = with_gradients(&inputs, &upstream, convolve)?;
        for (which, (result, expected)) in results.iter().zip(&expected).enumerate() {
            assert_close(result, expected, 1e-4, (which, window, &inputs));
        }
        results.push(check_fused(rng, &inputs, &expected[0], convolve)?);
        let backwards = crate::op::ConvInputGradient {
            window,
            images: inputs[0].sizes().clone(),
        };
        results.push(check_bf16(op::Conv(window), &inputs.each_ref(), &[true])?);
        results.push(check_bf16(
            backwards.clone(),
            &[&upstream, &inputs[1]],
            &[true],
        )?);
        results.push(check_bf16(
            op::ConvKernelGradient(window),
            &[&inputs[0], &upstream],
            &[rng.flip(), true],
        )?);
        let backwards = |inputs: &[Tensor]| inputs[0].apply_with(backwards.clone(), &[&inputs[1]]);
        results.push(check_fused(
            rng,
            &[upstream, inputs[1].clone()],
            &expected[1],
            backwards,
        )?);
        Ok(results)
    });
}

#[test]
fn winograd_convolution_and_its_gradients_agree_with_the_direct_ones() {
    on_every_machine(12, |engine, rng| {
        let window = Window::new([3, 3]).padding(rng.pick(&[
            Padding::Valid,
            Padding::Same,
            Padding::Causal,
        ]));
        let [channels, filters] = [(); 2].map(|()| rng.pick(&[16, 19, 24, 35]));
        let [height, width] = rng.pick(&[[16, 16], [13, 21], [9, 110]]);
        let x = rng.tensor(engine, &[5, height, width, channels]);
        assert!(crate::cpu::conv::winograd::suits(
            Isa::Wide,
            &window,
            x.spec(),
            filters
        ));
        let inputs = [x, rng.tensor(engine, &[3, 3, channels, filters])];
        let convolve = |inputs: &[Tensor]| inputs[0].conv2d(&inputs[1], window);
        let upstream = rng.tensor(engine, &convolve(&inputs)?.shape());
        let mut results = with_gradients(&inputs, &upstream, convolve)?;
        // Too few channels at a time for Winograd's method.
        let direct = with_gradients(&inputs, &upstream, |inputs| {
            let part = |first: isize| {
                inputs[0]
                    .slice(3, first..first + 8)?
                    .conv2d(&inputs[1].slice(2, first..first + 8)?, window)
            };
            (8..channels as isize)
                .step_by(8)
                .try_fold(part(0)?, |sum, first| sum + part(first)?)
        })?;
        for (which, (result, direct)) in results.iter().zip(&direct).enumerate() {
            let error = result.sub(direct)?.abs()?.max()?.item()?;
            let largest = direct.abs()?.max()?.item()?;
            assert!(
                error <= 4e-6 * largest,
                "{which}: {error} beside {largest}, for {inputs:?} and {window:?}"
            );
        }
        let forward = values(&results[0]);
        results.push(check_fused(rng, &inputs, &forward, convolve)?);
        results.push(check_bf16(op::Conv(window), &inputs.each_ref(), &[true])?);
        results.push(check_bf16(
            op::ConvKernelGradient(window),
            &[&inputs[0], &upstream],
            &[true, true],
        )?);
        Ok(results)
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn matmuls_flush_denormals_on_every_thread_and_leave_the_caller_as_it_was() {
    on_every_machine(1, |engine, _| {
        let tiny = engine.full([300, 300], 1e-40, DType::F32)?;
        let ones = engine.ones([300, 300], DType::F32)?;
        assert_eq!(tiny.matmul(&ones)?.max()?.item()?, 0.0);
        assert!(tiny.mul(2)?.min()?.item()? > 0.0 && core::hint::black_box(1e-40f32) * 2.0 > 0.0);
        Ok(vec![])
    });
}

#[test]
fn max_pooling_sends_its_gradient_to_the_first_of_equal_values() {
    on_every_machine(80, |engine, rng| {
        let Sliding {
            window,
            images,
            output,
            taps,
        } = Sliding::new(rng, &[1]);
        let channels = rng.pick(AWKWARD);
        let x = rng
            .tensor(engine, &[&images[..], &[channels]].concat())
            .mul(4.0)?
            .round()?
            .sub(5.0)?;
        let upstream = rng.tensor(engine, &[&output[..], &[channels]].concat());
        let xs = values(&x);
        let gs = values(&upstream);
        let mut expected = [Vec::new(), vec![0.0; xs.len()]];
        for (at, g) in gs.iter().enumerate() {
            let places = taps[at / channels]
                .iter()
                .map(|(_, source)| source * channels + at % channels);
            let best = places
                .reduce(|best, place| if xs[place] > xs[best] { place } else { best })
                .unwrap();
            expected[0].push(xs[best]);
            expected[1][best] += g;
        }
        let results = with_gradients(core::slice::from_ref(&x), &upstream, |inputs| {
            inputs[0].max_pool2d(window)
        })?;
        check_bf16(op::MaxPool(window), &[&x], &[true, true])?;
        let [of_images, of_gradients] = rng.pick(&[[true, true], [true, false], [false, true]]);
        check_bf16(
            op::MaxPoolGradient(window),
            &[&x, &results[0], &upstream],
            &[of_images, of_images, of_gradients, of_gradients],
        )?;
        results
            .iter()
            .zip(&expected)
            .for_each(|(result, expected)| assert_close(result, expected, 1e-5, window));
        Ok(results)
    });
}

#[test]
fn depthwise_convolution_and_its_gradients_match_the_reference() {
    on_every_machine(80, |engine, rng| {
        let Sliding {
            window,
            images,
            output,
            taps,
        } = Sliding::new(rng, &[1, 1, 2, 3]);
        let channels = rng.pick(AWKWARD);
        let [x, kernel, upstream] = [&images[..], &window.size, &output]
            .map(|shape| rng.tensor(engine, &[shape, &[channels]].concat()));
        let [xs, ks, gs] = [&x, &kernel, &upstream].map(values);
        let mut expected = [&gs, &xs, &ks].map(|like| vec![0.0; like.len()]);
        for (y, g) in gs.iter().enumerate() {
            for (k, x) in taps[y / channels].iter().map(|&(tap, source)| {
                (
                    tap * channels + y % channels,
                    source * channels + y % channels,
                )
            }) {
                expected[0][y] += xs[x] * ks[k];
                expected[1][x] += g * ks[k];
                expected[2][k] += g * xs[x];
            }
        }
        let results = with_gradients(&[x, kernel], &upstream, |inputs| {
            inputs[0].depthwise_conv2d(&inputs[1], window)
        })?;
        results
            .iter()
            .zip(&expected)
            .for_each(|(result, expected)| assert_close(result, expected, 1e-4, window));
        Ok(results)
    });
}
