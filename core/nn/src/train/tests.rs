//! A model's whole life, with each allocation refused in turn.

use alloc::vec::Vec;

use super::*;
use nnscript_engine::testing::*;

use crate::{ErrorKind, Result, nn::*, prelude::*};

fn build(engine: &Engine) -> Result<Model> {
    let model = Model::sequential(engine, [4, 3, 1])
        .add(Conv2D::new(2, [2, 2]).activation(Relu))
        .add(BatchNormalization::new())
        .add(Reshape::new([3, 4]))
        .add(Lstm::new(3))
        .add(Dropout::new(0.1))
        .add(Dense::new(2).activation(Softmax))
        .build()?;
    model
        .compile(
            Adam::new(),
            Loss::SparseCategoricalCrossentropy,
            [Metric::Accuracy],
        )
        .map(|()| model)
}

fn train(model: &Model, x: &Tensor, y: &Tensor) -> Result<Vec<f64>> {
    let stopping = EarlyStopping::new().restore_best_weights(true).patience(5);
    model.fit(
        x,
        y,
        Fit::epochs(2)
            .batch_size(3)
            .validation_split(0.2)
            .monitor(stopping),
    )?;
    model.evaluate(x, y)?;
    model.predict(x)?.to_f64_vec()
}

#[test]
fn any_allocation_can_fail_and_leave_the_ledger_and_the_model_sound() -> Result<()> {
    let (engine, refusal) = refusing_engine();
    let x = Rng::new(0).tensor(&engine, &[10, 4, 3, 1]);
    let y = engine.tensor_from_fn([10], crate::DType::I32, |row| (row % 2) as f64)?;
    let held = || (engine.memory().tensors, engine.memory().bytes);
    let with_data = held();
    let with_model = build(&engine).and_then(|model| train(&model, &x, &y).map(|_| held()))?;

    for allowed in 0.. {
        refusal.set(Some(allowed));
        let model = build(&engine)?;
        let Err(error) = train(&model, &x, &y) else {
            assert!(
                refusal.get().is_some() && allowed > 60,
                "the refusal of allocation {allowed} went unnoticed"
            );
            break;
        };
        assert_eq!(
            error.kind(),
            ErrorKind::OutOfMemory,
            "allocation {allowed}: {error}"
        );
        let predicted = train(&model, &x, &y)?;
        assert!(
            predicted
                .chunks(2)
                .all(|row| (row[0] + row[1] - 1.0).abs() < 1e-5),
            "allocation {allowed}"
        );
        assert_eq!(held(), with_model, "allocation {allowed}");
        drop(model);
        assert_eq!(held(), with_data, "allocation {allowed}");
    }
    Ok(())
}
