//! Every gradient rule against finite differences, to the first and the second order.

use alloc::{vec, vec::Vec};

use super::*;
use crate::{
    DType, Engine, Variable,
    control::{ScanOptions, Scanned, scan},
    testing::*,
};

/// Shuffled, evenly spaced values in `low..high`, so that a small step meets no tie and no kink at
/// zero.
fn spaced(engine: &Engine, rng: &mut Rng, shape: &[usize], [low, high]: [f64; 2]) -> Tensor {
    let count = shape.iter().product::<usize>();
    let mut all: Vec<f64> = (0..count)
        .map(|i| low + (high - low) * (i as f64 + 0.3) / count as f64)
        .collect();
    (1..count).for_each(|i| all.swap(i, rng.below(i + 1)));
    tensor(engine, shape, &all)
}

type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

/// All the gradients of a loss of `function`, in a row. The loss is curved, so that what reaches
/// each backward kernel depends on the inputs too.
fn gradients_of(function: Function, inputs: &[Tensor]) -> Result<Tensor> {
    let engine = inputs[0].engine();
    let loss = || {
        let mut total = function(inputs)?.mul(0.25)?.sin()?.sum()?;
        for input in inputs {
            // So that each has a gradient.
            total = total.add(input.sum()?.mul(0.0)?)?;
        }
        Ok(total)
    };
    let (_, gradients) =
        engine.differentiate(&Vec::from_iter(inputs.iter().map(Into::into)), loss)?;
    let flat = gradients
        .iter()
        .map(Tensor::flatten)
        .collect::<Result<Vec<_>>>()?;
    Tensor::concatenate(&flat, 0)
}

#[track_caller]
fn check_in(
    ranges: &[[f64; 2]],
    shapes: &[&[usize]],
    function: impl Fn(&[Tensor]) -> Result<Tensor>,
) {
    check_slopes(ranges, shapes, &function);
    check_slopes(ranges, shapes, &|inputs| gradients_of(&function, inputs));
}

#[track_caller]
fn check_slopes(ranges: &[[f64; 2]], shapes: &[&[usize]], function: Function) {
    const STEP: f64 = 4e-3;
    let engine = engine();
    let mut rng = Rng::new(1);
    let inputs: Vec<_> = shapes
        .iter()
        .zip(ranges.iter().cycle())
        .map(|(shape, &range)| spaced(&engine, &mut rng, shape, range))
        .collect();
    let weights = rng.tensor(&engine, &function(&inputs).unwrap().shape());
    let variables: Vec<_> = inputs
        .iter()
        .map(|input| Variable::new(input).unwrap())
        .collect();
    let loss = || {
        function(
            &variables
                .iter()
                .map(Variable::value)
                .collect::<Result<Vec<_>>>()?,
        )?
        .mul(&weights)?
        .sum()
    };
    let (_, gradients) = engine.partial_gradients(&variables, loss).unwrap();

    for (which, (input, gradient)) in inputs.iter().zip(gradients).enumerate() {
        let nudged = |position: usize, by: f64| {
            let mut all = inputs.clone();
            let mut changed = values(input);
            changed[position] += by;
            all[which] = tensor(&engine, &input.shape(), &changed);
            values(&function(&all).unwrap())
                .iter()
                .zip(values(&weights))
                .map(|(y, weight)| y * weight)
                .sum::<f64>()
        };
        let slopes: Vec<_> = (0..input.size())
            .map(|at| (nudged(at, STEP) - nudged(at, -STEP)) / (2.0 * STEP))
            .collect();
        let gradient = gradient.unwrap_or_else(|| input.zeros_like().unwrap());
        assert_eq!(gradient.spec(), input.spec());
        assert_close(&gradient, &slopes, 1e-3, (which, shapes));
    }
}

/// The second range is offset, so that two inputs share no value.
#[track_caller]
fn check(shapes: &[&[usize]], function: impl Fn(&[Tensor]) -> Result<Tensor>) {
    check_in(&[[-2.0, 2.0], [-1.43, 1.71]], shapes, function);
}

const POSITIVE: &[[f64; 2]] = &[[0.5, 2.0], [0.7, 2.1]];

#[test]
fn unary_gradients() {
    for &function in Unary::ALL {
        if matches!(function, Unary::Sqrt | Unary::Log) {
            check_in(POSITIVE, &[&[7]], |x| unary(function, &x[0]));
        } else {
            check(&[&[2, 5]], |x| unary(function, &x[0]));
        }
    }
}

#[test]
fn binary_gradients_with_broadcasting_and_plain_numbers() {
    for &function in Binary::ALL {
        for shapes in [[&[2, 3][..], &[2, 3]], [&[2, 1, 3], &[2, 1]], [&[], &[4]]] {
            check_in(POSITIVE, &shapes, |x| {
                binary(x[0].engine(), function, &x[0], &x[1])
            });
        }
        check_in(POSITIVE, &[&[5]], |x| {
            binary(x[0].engine(), function, &x[0], 1.3)
        });
        check_in(POSITIVE, &[&[5]], |x| {
            binary(x[0].engine(), function, 1.3, &x[0])
        });
    }
    check(&[&[6]], |x| x[0].pow(3)? * &x[0]);
    check(&[&[2, 3], &[3]], |x| x[0].greater(0)?.select(&x[0], &x[1]));
    check(&[&[2, 3], &[3]], |x| {
        x[0].select(1.0, &x[1])? + x[0].relu()?.select(&x[1], 2)?
    });
}

#[test]
fn movement_gradients() {
    let shape: &[&[usize]] = &[&[2, 3, 4]];
    check(shape, |x| x[0].reshape([-1, 2]));
    check(shape, |x| x[0].permute([2, 0, 1]));
    check(shape, |x| x[0].slice(2, -3..3));
    check(shape, |x| x[0].index(1, -1));
    // Slices that leave gaps, overlap, are empty, and lie along several axes.
    check(&[&[7, 3]], |x| {
        let rows = [1..3, 5..6, 2..4, 0..0, 0..7, 6..7, 2..3].map(|rows| x[0].slice(0, rows));
        let parts =
            rows.into_iter()
                .chain([x[0].slice(1, 1..), x[0].slice(0, 3..5), x[0].square()]);
        Tensor::concatenate(
            &parts
                .map(|part| part?.flatten())
                .collect::<Result<Vec<_>>>()?,
            0,
        )
    });
    check(shape, |x| x[0].flip(1));
    check(shape, |x| x[0].pad([[0, 1], [0, 0], [2, 1]], 0.5));
    check(shape, |x| x[0].tile([2, 1, 3]));
    check(&[&[3, 1]], |x| x[0].broadcast_to([2, 3, 4]));
    check(&[&[2, 3], &[2, 1]], |x| {
        Tensor::concatenate(&[x[0].clone(), x[1].clone(), x[0].clone()], 1)
    });
    check(shape, |x| {
        x[0].take(&x[0].engine().tensor([2, 2], &[2, 0, -1, 1])?, 1)
    });
    check(&[&[4, 2]], |x| x[0].rows_at(&x[0].engine().scalar(1.0)?, 2));
    check(&[&[4, 2], &[2]], |x| {
        x[0].with_rows(&x[0].engine().tensor([2], &[3, 1])?, &x[1])
    });
}

#[test]
fn reduction_gradients() {
    use Reduction::*;
    let shape: &[&[usize]] = &[&[2, 3, 4]];
    for reduction in [Sum, Mean, Variance, Min, Max] {
        for (axes, keepdims) in [(&[1][..], false), (&[0, 2], true), (&[0, 1, 2], false)] {
            check(shape, |x| x[0].reduce(reduction, axes, keepdims));
        }
    }
    check(shape, |x| {
        x[0].moments([0, 1], false)
            .and_then(|(mean, variance)| mean * variance)
    });
    check(shape, |x| Ok(x[0].moments([2], true)?.0));
    for axis in 0..3 {
        check(shape, |x| x[0].cumsum(axis));
        check(shape, |x| x[0].sort(axis));
        check(shape, |x| x[0].softmax(axis));
        check(shape, |x| x[0].log_softmax(axis));
    }
    check(&[&[2, 4], &[2, 4]], |x| x[0].softmax_cross_entropy(&x[1]));
    check(&[&[2, 4]], |x| {
        x[0].sparse_softmax_cross_entropy(&x[0].engine().tensor([2], &[3, 1])?)
    });
}

#[test]
fn matmul_and_recurrence_gradients() {
    for shapes in [
        [&[2, 3][..], &[3, 4]],
        [&[2, 2, 3], &[3, 2]],
        [&[2, 1, 2, 3], &[2, 3, 1]],
        [&[3], &[3, 2]],
        [&[2, 3], &[3]],
        [&[3], &[3]],
    ] {
        check(&shapes, |x| x[0].matmul(&x[1]));
    }
    for (transposed, shapes) in [
        ([true, false], [&[3, 2][..], &[3, 4]]),
        ([false, true], [&[2, 3], &[4, 3]]),
        ([true, true], [&[3, 2], &[4, 3]]),
    ] {
        check(&shapes, |x| {
            x[0].apply_with(MatMul { transposed }, &[&x[1]])
        });
    }
    for cell in [Cell::Simple, Cell::Gru, Cell::Lstm] {
        let sums = 2 * cell.gates();
        let [of_cell, of_bias]: [&[usize]; 2] = [
            if cell == Cell::Lstm { &[2, 2] } else { &[0] },
            if cell == Cell::Gru { &[2] } else { &[0] },
        ];
        check_in(
            &[[-1.0, 1.0]],
            &[&[2, 3, sums], &[2, sums], &[2, 2], of_cell, of_bias],
            |x| {
                let mask = x[0]
                    .engine()
                    .tensor([2, 3], &[true, false, true, true, true, false])?;
                let outputs = apply(
                    x[0].engine(),
                    Recurrent(cell),
                    &[&x[0], &x[1], &x[2], &x[3], &mask, &x[4]],
                )?;
                Tensor::concatenate(&outputs[..if cell == Cell::Lstm { 2 } else { 1 }], 0)
            },
        );
    }
}

#[test]
fn window_gradients() {
    let plain = Window::new([2, 3]);
    for window in [
        plain,
        plain.padding(Padding::Same),
        plain.strides([2, 2]).padding(Padding::Same),
    ] {
        check_in(&[[-1.0, 1.0]], &[&[2, 4, 5, 2], &[2, 3, 2, 3]], |x| {
            x[0].conv2d(&x[1], window)
        });
        check_in(&[[-1.0, 1.0]], &[&[2, 2, 3, 2], &[2, 3, 3, 2]], |x| {
            x[0].conv2d_transpose(&x[1], window)
        });
        check_in(&[[-1.0, 1.0]], &[&[2, 4, 5, 2], &[2, 3, 2]], |x| {
            x[0].depthwise_conv2d(&x[1], window)
        });
        check(&[&[2, 4, 5, 2]], |x| x[0].max_pool2d(window));
    }
    check_in(&[[-1.0, 1.0]], &[&[1, 4, 6, 1], &[2, 3, 1, 2]], |x| {
        x[0].conv2d(&x[1], plain.dilation([2, 2]))
    });
}

#[test]
fn third_derivatives() {
    let third = |shapes: &[&[usize]], function: Function| {
        check_in(&[[-1.0, 1.0]], shapes, |inputs| {
            gradients_of(function, inputs)
        });
    };
    let window = Window::new([2, 2]);
    third(&[&[1, 3, 3, 2], &[2, 2, 2, 2]], &|x| {
        x[0].conv2d(&x[1], window)?.tanh()
    });
    third(&[&[1, 3, 3, 2]], &|x| x[0].max_pool2d(window)?.exp());
    third(&[&[2, 3], &[2, 3]], &|x| x[0].softmax_cross_entropy(&x[1]));
}

#[test]
fn gradients_through_a_scan() {
    for reverse in [false, true] {
        check_in(&[[-1.0, 1.0]], &[&[2, 3], &[2, 4, 3], &[3, 3]], |x| {
            let options = ScanOptions {
                axis: 1,
                reverse,
                length: None,
            };
            let scanned = scan(x[0].engine(), &x[..1], &x[1..2], options, &|carry, step| {
                let next = carry[0].matmul(&x[2])?.add(&step[0])?.tanh()?;
                Ok(Scanned {
                    outputs: vec![next.mul(&step[0])?],
                    carry: vec![next],
                })
            })?;
            scanned.outputs[0].add(scanned.carry[0].expand_dims(1)?)
        });
    }
}

#[test]
fn gradients_at_the_awkward_points_are_the_usual_ones() -> Result<()> {
    let engine = engine();
    let slope = |at: &[f32], dtype, function: &dyn Fn(Tensor) -> Result<Tensor>| {
        let x = Variable::new(&engine.tensor([at.len()], at)?.astype(dtype)?)?;
        let (_, gradients) =
            engine.value_and_grad(core::slice::from_ref(&x), || function(x.value()?)?.sum())?;
        assert_eq!(gradients[0].dtype(), dtype);
        gradients[0].to_vec::<f32>()
    };
    assert_eq!(slope(&[0.0], DType::F32, &|x| x.relu()? + x.abs()?)?, [0.0]);
    assert_eq!(
        slope(&[0.0], DType::F32, &|x| x.pow(0)? + x.pow(2)?)?,
        [0.0]
    );
    assert_eq!(
        slope(&[2.0, 1.0, 2.0], DType::F32, &|x| x.max())?,
        [0.5, 0.0, 0.5]
    );
    assert_eq!(
        slope(&[3.0], DType::F32, &|x| x.stop_gradient()? * x)?,
        [3.0]
    );
    assert_eq!(
        slope(&[3.0], DType::BF16, &|x| x.astype(DType::F32)?.square())?,
        vec![6.0]
    );
    Ok(())
}
