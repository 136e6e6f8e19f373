//! Fused fusions, epilogues and graphs, against eager execution on the same device.

use nnscript_core::{Plan, Reduction, Variable, Workspace};
use nnscript_engine::op::{Binary, Unary};

use super::*;

/// A random program over related shapes, which reads and assigns `variables`.
fn random_program(seed: u64, inputs: &[Tensor], variables: &[Variable; 2]) -> Result<Vec<Tensor>> {
    let rng = Rng::new(seed);
    let shape = inputs[0].shape();
    let mut pool = inputs.to_vec();
    for _ in 0..rng.pick(&[4, 15, 60]) {
        let pick = || {
            pool[pool.len() - 1 - rng.below(pool.len()).min(rng.pick(&[0, 2, usize::MAX]))].clone()
        };
        let a = pick();
        let b = pick();
        let c = pick();
        let [square, whole] = variables;
        let next = match rng.below(12) {
            0 | 1 => op::unary(
                rng.pick(&[Unary::Neg, Unary::Tanh, Unary::Relu, Unary::Sin]),
                &a,
            )?,
            2..=4 => op::binary(
                a.engine(),
                rng.pick(&[Binary::Add, Binary::Sub, Binary::Mul, Binary::Maximum]),
                &a,
                b,
            )?
            .mul(0.5)?,
            5 => a.greater(0.1)?.select(b, c)?,
            6 => a
                .broadcast_to(shape)?
                .reduce(Reduction::Mean, [rng.below(2) as isize], true)?,
            7 => a
                .broadcast_to(shape)?
                .matmul(&square.value()?)?
                .div(shape[1] as f64)?,
            8 => a
                .astype(rng.pick(&[DType::BF16, DType::F16, DType::I32, DType::Bool]))?
                .astype(DType::F32)?,
            9 => {
                let change = a
                    .broadcast_to(shape)?
                    .transpose()?
                    .matmul(&b.broadcast_to(shape)?)?;
                square.assign(&square.value()?.sub(change.mul(0.01)?)?.tanh()?)?;
                continue;
            }
            10 => {
                whole.assign(&a.broadcast_to(shape)?)?;
                continue;
            }
            _ => whole.value()?,
        };
        pool.push(next);
    }
    Ok((0..3)
        .map(|_| pool[rng.below(pool.len())].clone())
        .chain(pool.last().cloned())
        .collect())
}

#[test]
fn random_programs_replay_to_the_same_bits_as_eager_execution() -> Result<()> {
    for (device, engine) in devices().enumerate() {
        for seed in (0..40).map(|seed| 100 * device as u64 + seed) {
            let rng = Rng::new(seed);
            let rows = rng.pick(&[1, 7, 100, 600]);
            let columns = rng.pick(&[1, 5, 16]);
            let draw = || {
                [&[rows, columns][..], &[columns], &[rows, 1], &[]]
                    .map(|shape| rng.floats(&engine, shape).unwrap())
            };
            let initial = [
                rng.floats(&engine, &[columns, columns])?,
                rng.floats(&engine, &[rows, columns])?,
            ];
            let [eager, planned] = [(); 2].map(|()| {
                initial
                    .each_ref()
                    .map(|value| Variable::new(value).unwrap())
            });
            let first = draw();
            let second = draw();
            let mut plan = Plan::record(&engine, &first.each_ref().map(Tensor::spec), |inputs| {
                random_program(seed, inputs, &planned)
            })?;
            let mut workspace = Workspace::new(&engine, plan.workspace_bytes())?;
            // Launched one by one, as a new graph, as the same graph, and as that graph on other
            // tensors.
            for (run, inputs) in [&first, &first, &first, &second].into_iter().enumerate() {
                let outputs = plan.run(&mut workspace, inputs)?;
                for (index, expected) in random_program(seed, inputs, &eager)?.iter().enumerate() {
                    assert_close(&outputs.get(index)?, expected, 0.0, (seed, run, index));
                }
                for (planned, eager) in planned.iter().zip(&eager) {
                    assert_close(
                        &planned.value()?,
                        &eager.value()?,
                        0.0,
                        (seed, run, "variable"),
                    );
                }
            }
        }
    }
    Ok(())
}

fn planned(inputs: &[Tensor], function: impl Fn(&[Tensor]) -> Result<Tensor>) -> Result<Tensor> {
    let engine = inputs[0].engine();
    let specs = Vec::from_iter(inputs.iter().map(Tensor::spec));
    let mut plan = Plan::record(engine, &specs, |inputs| Ok(vec![function(inputs)?]))?;
    plan.run(&mut Workspace::new(engine, plan.workspace_bytes())?, inputs)?
        .get(0)
}

/// The most inputs that a fusion can have, which leave the fewest threads room for their slots.
#[test]
fn the_widest_fusion_follows_a_matmul_in_any_tile() -> Result<()> {
    for engine in devices() {
        for [rows, columns, depth] in [
            [256, 256, 200],
            [128, 124, 70],
            [512, 16, 48],
            [16, 20, 5000],
        ] {
            let rng = Rng::new(0);
            let over = [2, 2, 2, rows / 8, 2, columns / 2];
            let mut inputs = vec![
                rng.floats(&engine, &[rows, depth])?,
                rng.floats(&engine, &[depth, columns])?,
            ];
            for _ in 0..13 {
                let [even, odd] = [0, 1].map(|kept| {
                    Vec::from_iter((0..6).map(|axis| if axis % 2 == kept { over[axis] } else { 1 }))
                });
                inputs.extend([
                    rng.floats(&engine, &even)?.greater(-0.8)?,
                    rng.floats(&engine, &odd)?,
                ]);
            }
            let function = |inputs: &[Tensor]| {
                let product = inputs[0]
                    .matmul(&inputs[1])?
                    .reshape(over.map(|size| size as isize))?;
                inputs[2..]
                    .chunks(2)
                    .try_fold(product, |x, pair| pair[0].select(x, &pair[1]))
            };
            assert_close(
                &planned(&inputs, function)?,
                &function(&inputs)?,
                0.0,
                [rows, columns, depth],
            );
        }
    }
    Ok(())
}
