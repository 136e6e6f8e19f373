//! Bad values give the CPU's errors, and the device goes on working.

use nnscript_core::nn::Embedding;
use nnscript_core::prelude::*;

use super::{Result, TensorExt, apply, assert_close, devices, op};

#[test]
fn a_bad_value_gives_the_error_of_the_cpu_and_spoils_nothing() {
    let cases: [fn(&Engine) -> Result<Tensor>; 16] = [
        |engine| {
            engine
                .ones([4, 3], DType::F32)?
                .take(&engine.tensor([3], &[1, 4, -9])?, 0)
        },
        |engine| {
            engine
                .ones([4], DType::U8)?
                .take(&engine.tensor([2], &[0.0f32, 1.5])?, 0)
        },
        |engine| {
            engine
                .ones([4], DType::U8)?
                .take(&engine.tensor([1], &[f32::NAN])?, 0)
        },
        |engine| {
            engine
                .ones([0, 2], DType::F32)?
                .take(&engine.tensor([1], &[0])?, 0)
        },
        |engine| {
            engine
                .ones([3000], DType::F32)?
                .take(&engine.arange(0.0, 9000.0, 1.0, DType::I32)?, 0)
        },
        |engine| {
            engine
                .ones([4, 3], DType::F32)?
                .lookup(&engine.tensor([2], &[2, -1])?)
        },
        |engine| {
            engine
                .ones([4, 3], DType::F32)?
                .rows_at(&engine.tensor([1], &[3])?, 2)
        },
        |engine| engine.tensor([2], &[i32::MAX, 0])?.one_hot(3),
        |engine| {
            engine
                .ones([2, 3], DType::F32)?
                .sparse_softmax_cross_entropy(&engine.tensor([2], &[0, 3])?)
        },
        |engine| {
            apply(
                op::ScatterAdd {
                    axis: 0,
                    len: 2.into(),
                },
                &[
                    &engine.ones([2], DType::F32)?,
                    &engine.tensor([2], &[0, 2])?,
                ],
            )
        },
        |engine| engine.full([3], 1e9, DType::I32)?.sum(),
        |engine| engine.full([300], -1e7, DType::I32)?.cumsum(0),
        |engine| engine.tensor([2], &[0, i32::MAX])?.add(1),
        |engine| engine.tensor([2], &[0, i32::MIN])?.abs(),
        |engine| engine.full([300], 46_341.0, DType::I32)?.square(),
        |engine| engine.tensor([2], &[1, -2])?.pow(i32::MAX),
    ];
    for engine in devices() {
        for case in cases {
            assert_eq!(
                case(&engine).unwrap_err(),
                case(&Engine::cpu()).unwrap_err()
            );
            assert_eq!(
                engine.ones([5], DType::I32).unwrap().sum().unwrap().item(),
                Ok(5.0)
            );
            assert_eq!(engine.memory().tensors, 0);
        }
    }
}

#[test]
fn a_bad_id_stops_training_at_its_own_step_and_fails_prediction() -> Result<()> {
    let run = |engine: &Engine| {
        let model = Model::sequential(engine, [2])
            .add(Embedding::new(10, 4))
            .add(Flatten::new())
            .add(Dense::new(1))
            .build()?;
        model.compile(Sgd::new().momentum(0.5), Loss::MeanSquaredError, [])?;
        let ids = engine.tensor_from_fn([40, 2], DType::I32, |i| {
            if i == 25 { 77.0 } else { (i % 10) as f64 }
        })?;
        let y = engine.ones([40, 1], DType::F32)?;
        let errors = [
            model
                .fit(&ids, &y, Fit::epochs(2).batch_size(4).shuffle(false))
                .unwrap_err(),
            model.evaluate(&ids, &y).unwrap_err(),
            model.predict(&ids).unwrap_err(),
        ];
        Ok((errors, model.predict(&ids.slice(0, ..10)?)?))
    };
    let (expected_errors, expected) = run(&Engine::cpu())?;
    for engine in devices() {
        let (errors, predictions) = run(&engine)?;
        assert_eq!(errors, expected_errors);
        assert_close(
            &predictions,
            &expected,
            1e-5,
            "the steps before the bad one, and no others",
        );
    }
    Ok(())
}
