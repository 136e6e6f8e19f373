//! A tensor with no elements has no memory, so a kernel that reads it anyway brings the device
//! down.

use nnscript_core::{Plan, Reduction::*, Variable, Window, Workspace};

use super::*;

type Case = fn(&Tensor) -> Result<Tensor>;

const CASES: [Case; 20] = [
    |x| x.add(1),
    |x| x.astype(DType::I32)?.add(1),
    |x| x.reduce(Sum, [1], false),
    |x| x.reduce(Mean, [1], false),
    |x| x.reduce(Variance, [1], false),
    |x| x.reduce(Max, [1], false),
    |x| x.cumsum(1),
    |x| x.softmax(-1),
    |x| x.softmax_cross_entropy(x),
    |x| x.sort(-1),
    |x| x.transpose(),
    |x| x.flip(1),
    |x| x.pad([[0, 1], [1, 0], [0, 0], [1, 1]], 2.0),
    |x| {
        Tensor::concatenate(
            &[x.clone(), x.pad([[0, 0], [0, 2], [0, 0], [0, 0]], 2.0)?],
            1,
        )
    },
    |x| x.take(&x.engine().zeros([2], DType::I32)?, 0),
    |x| x.pad([[0, 1]; 4], 2.0)?.take(x, 1)?.sum(),
    |x| x.matmul(&x.permute([0, 1, 3, 2])?)?.add(1),
    |x| x.permute([0, 1, 3, 2])?.matmul(x),
    |x| {
        x.conv2d(
            &x.engine().ones([2, 2, x.shape()[3], 2], DType::F32)?,
            Window::new([2, 2]),
        )
    },
    |x| x.max_pool2d(Window::new([2, 2])),
];

/// The result, the same from a plan, and the gradient.
fn outcomes(engine: &Engine, shape: [usize; 4], case: Case) -> [Result<Tensor>; 3] {
    let x = [engine.ones(shape, DType::F32).unwrap()];
    let planned = || {
        let mut plan = Plan::record(engine, &[x[0].spec()], |x| Ok(vec![case(&x[0])?]))?;
        plan.run(&mut Workspace::new(engine, plan.workspace_bytes())?, &x)?
            .get(0)
    };
    let gradient = || {
        let x = [Variable::new(&x[0])?];
        Ok(engine
            .value_and_grad(&x, || case(&x[0].value()?)?.sum())?
            .1
            .swap_remove(0))
    };
    [case(&x[0]), planned(), gradient()]
}

#[test]
fn an_empty_axis_gives_the_result_or_the_error_of_the_cpu() {
    for engine in devices() {
        for shape in [[0, 3, 4, 2], [2, 0, 4, 2], [2, 3, 0, 2], [2, 3, 4, 0]] {
            for (index, case) in CASES.into_iter().enumerate() {
                let expected = outcomes(&Engine::cpu(), shape, case);
                for pair in outcomes(&engine, shape, case).into_iter().zip(expected) {
                    match pair {
                        (Ok(actual), Ok(expected)) => {
                            assert_close(&actual, &expected, 0.0, (shape, index))
                        }
                        (actual, expected) => {
                            assert_eq!(actual.err(), expected.err(), "{shape:?}, {index}")
                        }
                    }
                }
            }
        }
    }
}
