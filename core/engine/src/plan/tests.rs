//! Plans against eager execution, in arenas that start full of NaN.

use alloc::{vec, vec::Vec};

use super::*;
use crate::{
    DType, ErrorKind, Reduction,
    op::{Binary, Padding, Unary, Window, binary, unary},
    testing::*,
};

/// A random program over a few related shapes, which reads and assigns `variables`.
fn random_program(seed: u64, inputs: &[Tensor], variables: &[Variable]) -> Result<Vec<Tensor>> {
    let mut rng = Rng::new(seed);
    let engine = inputs[0].engine();
    let shape = inputs[0].shape();
    let mut pool = inputs.to_vec();
    for _ in 0..=rng.pick(&[3, 12, 30, 90]) {
        // Mostly the latest values, so that long chains form.
        let pick = |rng: &mut Rng| {
            pool[pool.len() - 1 - rng.below(pool.len()).min(rng.pick(&[0, 2, usize::MAX]))].clone()
        };
        let a = pick(&mut rng);
        let b = pick(&mut rng);
        let c = pick(&mut rng);
        let variable = &variables[rng.below(variables.len())];
        let next = match rng.below(14) {
            0 | 1 => {
                use Unary::*;
                unary(rng.pick(&[Neg, Tanh, Relu, Abs, Sigmoid, Sin]), &a)?
            }
            2..=4 => binary(
                engine,
                rng.pick(&[Binary::Add, Binary::Sub, Binary::Mul, Binary::Maximum]),
                a,
                b,
            )?
            .mul(0.5)?,
            5 => a.greater(0.1)?.select(b, c)?,
            6 => (0.3 / b.square()?.add(1.0)?)?.sub(a.less(c)?)?,
            7 => a
                .broadcast_to(shape)?
                .reduce(Reduction::Mean, [rng.below(2) as isize], true)?,
            8 => a
                .broadcast_to(shape)?
                .matmul(&variables[2].value()?)?
                .mul(1.0 / shape[1] as f64)?,
            9 => a.broadcast_to(shape)?.flatten()?.neg()?.reshape_to(shape)?,
            10 => a
                .astype(rng.pick(&[DType::BF16, DType::I32, DType::Bool]))?
                .astype(DType::F32)?,
            11 if variable == &variables[2] => {
                let change = a
                    .broadcast_to(shape)?
                    .transpose()?
                    .matmul(&b.broadcast_to(shape)?)?;
                variable.assign(&variable.value()?.sub(change.mul(0.01)?)?.tanh()?)?;
                continue;
            }
            11 | 12 => {
                variables[rng.below(2)].assign(&if a.shape() == shape {
                    a
                } else {
                    a.broadcast_to(shape)?
                })?;
                continue;
            }
            _ => variables[rng.below(2)].value()?,
        };
        pool.push(next);
    }
    Ok((0..3)
        .map(|_| pool[rng.below(pool.len())].clone())
        .chain(pool.last().cloned())
        .collect())
}

#[test]
fn random_programs_replay_to_the_same_bits_as_eager_execution() {
    on_every_machine(300, |engine, rng| {
        let seed = rng.below(1 << 30) as u64;
        let rows = rng.pick(&[1, 7, 100]);
        let columns = rng.pick(&[1, 5, 16, 70]);
        let inputs = [
            &[rows, columns][..],
            &[columns],
            &[rows, 1],
            &[],
            &[rows, columns],
        ]
        .map(|shape| rng.tensor(engine, shape));
        let initial = [[rows, columns], [rows, columns], [columns, columns]]
            .map(|shape| rng.tensor(engine, &shape));
        let [eager, planned] = [(); 2].map(|()| {
            initial
                .each_ref()
                .map(|value| Variable::new(value).unwrap())
        });

        let mut plan = Plan::record(engine, &inputs.each_ref().map(Tensor::spec), |inputs| {
            random_program(seed, inputs, &planned)
        })?;
        let mut workspace = Workspace::new(engine, plan.workspace_bytes())?;
        for run in 0..2 {
            let outputs = plan.run(&mut workspace, &inputs)?;
            for (index, expected) in random_program(seed, &inputs, &eager)?.iter().enumerate() {
                assert_eq!(outputs.get(index)?.spec(), expected.spec());
                assert_close(
                    &outputs.get(index)?,
                    &values(expected),
                    0.0,
                    (seed, run, "output", index),
                );
            }
            for (planned, eager) in planned.iter().zip(&eager) {
                assert_close(
                    &planned.value()?,
                    &values(&eager.value()?),
                    0.0,
                    (seed, run, "variable"),
                );
            }
        }
        planned.iter().map(Variable::value).collect()
    });
}

#[test]
fn a_matmul_with_its_bias_and_activation_is_one_step() -> Result<()> {
    let engine = engine();
    let mut rng = Rng::new(0);
    let x = rng.tensor(&engine, &[4, 8]);
    let kernel = rng.tensor(&engine, &[8, 3]);
    let bias = rng.tensor(&engine, &[3]);
    let plan = Plan::record(&engine, &[x.spec()], |x| {
        x[0].exp()?.sum()?;
        Ok(vec![x[0].matmul(&kernel)?.add(&bias)?.relu()?])
    })?;
    assert_eq!(plan.steps.len(), 1);
    Ok(())
}

#[test]
fn a_run_leaves_tensors_that_were_read_from_a_variable_alone() -> Result<()> {
    let engine = engine();
    let count = Variable::new(&engine.scalar(1.0)?)?;
    let mut plan = Plan::record(&engine, &[count.spec()], |x| {
        count.assign(&count.value()?.add(&x[0])?).map(|()| vec![])
    })?;
    let before = count.value()?;
    plan.run(
        &mut Workspace::new(&engine, plan.workspace_bytes())?,
        core::slice::from_ref(&before),
    )?;
    assert_eq!((before.item()?, count.value()?.item()?), (1.0, 2.0));
    Ok(())
}

#[test]
fn a_run_follows_whichever_of_its_buffers_has_moved() -> Result<()> {
    let engine = engine();
    let scale = Variable::new(&engine.scalar(2.0)?)?;
    let mut inputs = [engine.scalar(3.0)?, engine.scalar(1.0)?];
    let mut plan = Plan::record(&engine, &inputs.each_ref().map(Tensor::spec), |x| {
        Ok(vec![x[0].mul(scale.value()?)?.add(&x[1])?])
    })?;
    let [mut first, mut second] =
        [(); 2].map(|()| Workspace::new(&engine, plan.workspace_bytes()).unwrap());
    assert_eq!(plan.run(&mut first, &inputs)?.get(0)?.item()?, 7.0);
    assert_eq!(plan.run(&mut second, &inputs)?.get(0)?.item()?, 7.0);
    let _old_input = core::mem::replace(&mut inputs[1], engine.scalar(4.0)?);
    assert_eq!(plan.run(&mut second, &inputs)?.get(0)?.item()?, 10.0);
    let _old_scale = scale.value()?;
    scale.assign(&engine.scalar(5.0)?)?;
    assert_eq!(plan.run(&mut second, &inputs)?.get(0)?.item()?, 19.0);
    Ok(())
}

#[test]
fn a_view_through_an_open_size_cannot_change_the_number_of_elements() -> Result<()> {
    let engine = engine();
    let eight_at_most = engine
        .input([crate::OPEN], DType::F32)?
        .slice(1, ..8)?
        .size_of(1)?;
    let open = Sizes::new([eight_at_most])?;
    let [small, large] = [8, 1 << 20].map(|len| Spec::new([len], DType::F32).unwrap());
    let variable = Variable::zeros(&engine, small);
    type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;
    let functions: [Function; 4] = [
        &|x| x[0].reshape_to(&open)?.reshape_to(large.shape)?.exp(),
        &|x| x[0].exp()?.reshape_to(&open)?.reshape_to(large.shape),
        &|x| {
            variable
                .assign(&x[1].exp()?.reshape_to(&open)?)
                .map(|()| x[0].clone())
        },
        &|x| {
            variable
                .assign(&x[1].exp()?.reshape_to(&open)?.reshape_to(small.shape)?)
                .map(|()| x[0].clone())
        },
    ];
    for function in functions {
        let error = Plan::record(&engine, &[small, large], |x| Ok(vec![function(x)?])).unwrap_err();
        assert_eq!(error.kind(), crate::ErrorKind::Shape, "{error}");
    }
    Ok(())
}

#[test]
fn misusing_a_plan_is_an_error() -> Result<()> {
    let engine = engine();
    let mut escaped = None;
    let x = engine.ones([3], DType::F32)?;
    let mut plan = Plan::record(&engine, &[x.spec()], |x| {
        escaped = Some(x[0].clone());
        assert!(x[0].sum()?.item().is_err() && engine.permutation(3)?.to_vec::<i32>().is_err());
        Ok(vec![x[0].exp()?])
    })?;
    let open = |_: &[Tensor]| Ok(vec![engine.ones([crate::OPEN], DType::F32)?]);
    assert_eq!(
        Plan::record(&engine, &[], open).unwrap_err().kind(),
        ErrorKind::Shape
    );
    assert!(escaped.is_some_and(|escaped| escaped.exp().is_err()));
    let mut workspace = Workspace::new(&engine, plan.workspace_bytes())?;
    assert_eq!(
        plan.run(&mut workspace, &[x.slice(0, 1..)?])
            .unwrap_err()
            .kind(),
        ErrorKind::Shape
    );
    assert!(
        plan.run(&mut workspace, &[Engine::cpu().ones([3], DType::F32)?])
            .is_err()
    );
    assert!(
        plan.run(&mut Workspace::new(&engine, 0)?, core::slice::from_ref(&x))
            .is_err()
    );
    assert!(
        plan.run(&mut workspace, core::slice::from_ref(&x))?
            .get(1)
            .is_err()
    );
    Ok(())
}

#[test]
fn the_gradient_of_a_loop_over_steps_writes_memory_in_proportion_to_them() -> Result<()> {
    let written = |steps: usize| {
        let engine = engine();
        let x = [Variable::zeros(&engine, Spec::new([8, steps], DType::F32)?)];
        let program = crate::program::record(&engine, &[], |_| {
            let loss = || {
                let each = (0..steps as isize).map(|step| x[0].value()?.index(1, step)?.tanh());
                Tensor::stack(&each.collect::<Result<Vec<_>>>()?, 1)?.sum()
            };
            Ok(engine.value_and_grad(&x, loss)?.1)
        })?;
        Ok::<usize, crate::Error>(
            program
                .values
                .iter()
                .map(|value| value.ty.spec().bytes())
                .sum(),
        )
    };
    assert!(written(1000)? < 11 * written(100)?);
    Ok(())
}

#[test]
fn planning_and_making_weights_can_be_interrupted_at_any_point() -> Result<()> {
    let engine = engine();
    let chain = |x: &[Tensor]| Ok(vec![(0..3000).try_fold(x[0].clone(), |x, _| x.flip(0))?]);
    let mut allowed = 0;
    loop {
        let left = core::cell::Cell::new(allowed);
        engine.set_interrupt(move || left.replace(left.get() - 1) <= 0);
        let Err(error) = Plan::record(&engine, &[Spec::new([4], DType::F32)?], chain) else {
            break;
        };
        assert_eq!(error.kind(), ErrorKind::Interrupted);
        allowed += 1;
    }
    // Twice in each of recording, preparing the kernels and laying out.
    assert_eq!(allowed, 6);
    let large = Variable::zeros(&engine, Spec::new([1 << 20], DType::F32)?);
    assert_eq!(large.value().unwrap_err().kind(), ErrorKind::Interrupted);
    Ok(())
}

#[test]
fn a_mask_that_the_backward_pass_makes_again_is_not_stored_by_the_forward_pass() -> Result<()> {
    let engine = Engine::cpu();
    let specs = [[4096, 8], [8, 128], [1, 128], [128, 2]]
        .map(|shape| Spec::new(shape, DType::F32).unwrap());
    let step = |x: &[Tensor]| {
        let sources = [&x[1], &x[3]].map(Into::into);
        let loss = || {
            x[0].matmul(&x[1])?
                .add(&x[2])?
                .relu()?
                .matmul(&x[3])?
                .square()?
                .sum()
        };
        Ok(engine.differentiate(&sources, loss)?.1)
    };
    let mut program = record_fixed(&engine, &specs, step)?;
    let order = schedule::schedule(&program);
    let order = rematerialize::rematerialize(&mut program, order);
    let makes_mask = |&&index: &&usize| {
        program.values[program.nodes[index].outputs.start].ty.dtype == DType::Bool
    };
    assert_eq!(order.iter().filter(makes_mask).count(), 1);
    Ok(())
}

/// The gradients of three kernels, through convolutions with a ReLU after each.
fn convolution_gradients(window: Window, x: &[Tensor]) -> Result<Vec<Tensor>> {
    let sources = [&x[1], &x[2], &x[3]].map(Into::into);
    let layer = |images: Tensor, kernel: &Tensor| images.conv2d(kernel, window)?.relu();
    let loss = || x[1..].iter().try_fold(x[0].clone(), layer)?.sum();
    Ok(x[0].engine().differentiate(&sources, loss)?.1)
}

#[test]
fn every_kind_of_convolution_can_write_a_gradient_over_the_activations_that_it_masks_by() {
    on_every_machine(12, |engine, rng| {
        let side = rng.pick(&[17, 24]);
        let [few, many] = [rng.pick(&[2, 5, 16]), rng.pick(&[16, 21, 32])];
        let window = Window::new([3, 3])
            .strides([rng.pick(&[1, 1, 2]); 2])
            .padding(Padding::Same);
        let inputs = [
            [3, side, side, 3],
            [3, 3, 3, few],
            [3, 3, few, many],
            [3, 3, many, 16],
        ]
        .map(|shape| rng.tensor(engine, &shape));
        let specs = inputs.each_ref().map(Tensor::spec);
        let mut plan = Plan::record(engine, &specs, |x| convolution_gradients(window, x))?;
        let mut workspace = Workspace::new(engine, plan.workspace_bytes())?;
        let outputs = plan.run(&mut workspace, &inputs)?;
        let expected = convolution_gradients(window, &inputs)?;
        for (index, expected) in expected.iter().enumerate() {
            assert_close(
                &outputs.get(index)?,
                &values(expected),
                0.0,
                (specs, window),
            );
        }
        Ok(expected)
    });
}

#[test]
fn gradients_take_no_room_beside_the_activations() -> Result<()> {
    let specs = [
        [256, 32, 32, 16],
        [3, 3, 16, 16],
        [3, 3, 16, 16],
        [3, 3, 16, 16],
    ]
    .map(|shape| Spec::new(shape, DType::F32).unwrap());
    let window = Window::new([3, 3]).padding(Padding::Same);
    let plan = Plan::record(&engine(), &specs, |x| convolution_gradients(window, x))?;
    assert_eq!(plan.workspace_bytes() / specs[0].bytes(), 3);
    Ok(())
}
