//! Programs with open sizes against the same functions run eagerly.

use alloc::{vec, vec::Vec};

use super::*;
use crate::{
    DType, Distribution, ErrorKind, OPEN, Padding, RandomStream, Reduction, Sizes, Variable,
    Window, testing::*,
};

fn run(program: &Program<Step>, inputs: &[Tensor]) -> Result<Tensor> {
    let outputs = program.run(inputs[0].engine(), inputs, None, &|callee, inputs, _| {
        callee.run(inputs)
    })?;
    Ok(outputs[0].tensor.clone())
}

/// A seeded chain of steps that change, read and use the sizes of images.
fn chain(seed: u64, images: &Tensor) -> Result<Tensor> {
    let engine = images.engine();
    let mut rng = Rng::new(seed);
    let mut x = images.clone();
    for _ in 0..=rng.below(5) {
        let axis = 1 + rng.below(2);
        let len = x.sizes().get(axis);
        let same = Window::new([2, 3])
            .strides([1 + rng.below(2), 1 + rng.below(3)])
            .padding(Padding::Same);
        x = match rng.below(11) {
            0 => x.max_pool2d(same)?,
            1 => x.conv2d_transpose(&rng.tensor(engine, &[2, 3, 2, 2]), same)?,
            2 => x.slice_sized(axis as isize, &len / 2, None)?,
            3 => x.slice_sized(axis as isize, 0.into(), Some((&len + 2) / 3))?,
            4 => Tensor::concatenate(&[x.clone(), x.zeros_like()?], axis as isize)?,
            5 => x.div(&len * x.size_of(0)?)?,
            6 => x.add(engine.count_to(x.size_of(2)?)?.expand_dims(1)?)?,
            7 => x.reshape_to(x.sizes().splice(1..3, [x.size_of(2)?, x.size_of(1)?])?)?,
            8 => x.pad_sized(
                &[
                    [0, 0].map(Into::into),
                    [&len % 3, 1.into()],
                    [0.into(), len],
                    [0, 0].map(Into::into),
                ],
                0.5,
            )?,
            9 => x.sub(
                x.index_sized(axis as isize, len - 1)?
                    .expand_dims(axis as isize)?,
            )?,
            _ => x.tile([1, 2, 1, 1])?,
        };
    }
    Ok(x)
}

#[test]
fn a_program_with_open_sizes_gives_what_its_function_does_at_every_size() -> Result<()> {
    let engine = engine();
    for seed in 0..400 {
        let input = [engine.input([OPEN, OPEN, 2], DType::F32)?];
        let program = Program::between(&input, &[chain(seed, &input[0])?])?;
        let mut rng = Rng::new(seed);
        for _ in 0..3 {
            let shape = [1 + rng.below(3), 1 + rng.below(9), 1 + rng.below(9), 2];
            let images = [rng.tensor(&engine, &shape)];
            let expected = chain(seed, &images[0])?;
            let replayed = run(&program, &images)?;
            assert_eq!(replayed.spec(), expected.spec(), "seed {seed}");
            assert_close(&replayed, &values(&expected), 0.0, seed);

            // The sizes that the shape rules promised are the real ones.
            let real = |part: &crate::Size| {
                Some(shape[input[0].sizes().iter().position(|size| size == *part)?].into())
            };
            for (promised, &size) in program.outputs[0].sizes.iter().zip(&*expected.shape()) {
                assert!(
                    promised
                        .substitute(&real)
                        .is_none_or(|promised| promised == size.into()),
                    "seed {seed}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_slice_has_its_true_length_whatever_the_signs_of_its_bounds() -> Result<()> {
    let engine = engine();
    let input = engine.input([OPEN], DType::F32)?;
    let n = input.size_of(1)?;
    let bounds = [
        0.into(),
        2.into(),
        (-3).into(),
        n.clone(),
        &n * -1,
        &n - 4,
        &n / 4 * -1,
        crate::Size::from(5) - &n,
    ];
    for (start, stop) in bounds.iter().flat_map(|start| {
        bounds
            .iter()
            .map(Some)
            .chain([None])
            .map(move |stop| (start, stop))
    }) {
        let open = input
            .slice_sized(1, start.clone(), stop.cloned())?
            .size_of(1)?;
        for len in 0..9 {
            let real = |size: &crate::Size| {
                size.substitute(&|part| (*part == n).then(|| len.into()))
                    .unwrap()
            };
            let position = |bound: i64| {
                if bound < 0 {
                    (len + bound).max(0)
                } else {
                    bound.min(len)
                }
            };
            let [start, stop] = [Some(start), stop]
                .map(|bound| bound.map_or(len, |bound| position(real(bound).fixed().unwrap())));
            assert_eq!(real(&open).fixed(), Some((stop - start).max(0)));
        }
    }
    Ok(())
}

#[test]
fn a_bare_open_size_means_the_only_size_that_it_can() -> Result<()> {
    let engine = engine();
    let images = [engine.input([OPEN, OPEN], DType::F32)?];
    let bare = || engine.ones([OPEN, OPEN, OPEN], DType::F32);
    let given = [engine.ones([2, 3, 5], DType::F32)?];

    let combined = Program::between(&images, &[images[0].add(bare()?)?.sum()?])?;
    assert_eq!(run(&combined, &given)?.item()?, 60.0);

    let error = Program::between(&images, &[images[0].add(bare()?.sum()?)?])
        .err()
        .unwrap();
    assert!(error.message().contains("2 open lengths"), "{error}");

    let sequences = [engine.input([OPEN], DType::F32)?];
    let alone = Program::between(&sequences, &[engine.ones([OPEN, OPEN], DType::F32)?.sum()?])?;
    assert_eq!(
        run(&alone, &[engine.ones([2, 7], DType::F32)?])?.item()?,
        14.0
    );
    Ok(())
}

#[test]
fn a_length_of_another_input_is_refused() -> Result<()> {
    let engine = engine();
    let [own, other] = [(); 2].map(|()| engine.input([OPEN], DType::F32).unwrap());
    let output = own.div(other.size_of(1)?)?;
    assert_eq!(
        Program::between(&[own], &[output]).err().unwrap().kind(),
        ErrorKind::Shape
    );
    Ok(())
}

#[test]
fn open_as_a_number_is_an_error() -> Result<()> {
    let engine = engine();
    let x = engine.input([3], DType::F32)?;
    let batch = x.shape()[0] as f64;
    for number in [
        batch,
        3.0 * batch,
        4.0 / batch,
        1.0 / batch,
        f64::from(1.0 / (3.0 * batch as f32)),
        -batch,
    ] {
        assert!(
            x.mul(number)
                .unwrap_err()
                .message()
                .contains("OPEN is no number"),
            "{number}"
        );
        assert!(
            trace(&engine, || engine.scalar(number)).is_err(),
            "{number}"
        );
    }
    for number in [
        1e-20,
        f64::EPSILON,
        i64::MAX as f64,
        1e-12,
        1e9,
        1e20,
        1e30,
        f32::MAX.into(),
        f64::INFINITY,
        0.0,
    ] {
        x.mul(number)?;
    }
    assert!(
        x.tile([OPEN, 1]).is_err()
            && x.one_hot(OPEN).is_err()
            && x.pad([[0, 0], [0, OPEN]], 0.0).is_err()
    );
    assert!(
        engine.eye(OPEN, DType::F32).is_err()
            && engine.arange(0.0, batch, 1.0, DType::F32).is_err()
    );
    Ok(())
}

#[test]
fn a_traced_function_draws_anew_at_each_run_and_cannot_assign() -> Result<()> {
    let engine = engine();
    let unit = Distribution::Uniform {
        low: 0.0,
        high: 1.0,
    };
    let input = [engine.input([4], DType::F32)?];
    let stream = RandomStream::new(&engine, 1);
    let gain = Variable::new(&engine.scalar(1.0)?)?;
    let given = [engine.zeros([1, 4], DType::F32)?];

    let draws: [&dyn Fn() -> Result<Tensor>; 3] = [
        &|| engine.random([4], unit),
        &|| stream.draw([4], unit),
        &|| stream.draw(Sizes::new([input[0].size_of(0)?, 1.into()])?, unit),
    ];
    for draw in draws {
        let output = trace(&engine, || input[0].add(draw()?.mul(gain.value()?.exp()?)?))?;
        let program = Program::between(&input, &[output])?;
        assert_eq!(program.variables, core::slice::from_ref(&gain));
        assert_ne!(
            values(&run(&program, &given)?),
            values(&run(&program, &given)?)
        );
    }

    trace(&engine, || {
        assert!(
            gain.assign(&engine.scalar(2.0)?)
                .unwrap_err()
                .message()
                .contains("assign")
        );
        assert!(engine.permutation(3).is_err() && engine.random([], unit)?.item().is_err());
        // A variable's first value is no part of the program.
        Variable::new(&engine.random([2], unit)?.add(gain.value()?)?).map(drop)
    })?;
    assert_eq!(gain.value()?.item()?, 1.0);
    Ok(())
}

#[test]
fn a_flat_program_keeps_sizes_open() -> Result<()> {
    let engine = engine();
    let ty = crate::op::TensorType::of_input(crate::Spec {
        shape: crate::Shape::new([OPEN, 6])?,
        dtype: DType::F32,
    })?;
    let program = record(&engine, core::slice::from_ref(&ty), |x| {
        Ok(vec![x[0].reshape([-1, 2])?.reduce(
            Reduction::Sum,
            [1],
            false,
        )?])
    })?;
    assert_eq!(
        Vec::from_iter(program.outputs[0].sizes.iter()),
        [ty.sizes.get(0) * 3]
    );
    Ok(())
}
