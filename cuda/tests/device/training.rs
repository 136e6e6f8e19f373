//! Whole models.

use nnscript_core::prelude::*;

use super::{Result, Rng, agree, devices};

/// The weights after a few steps of a model that has most kinds of kernel.
fn trained(engine: &Engine, rng: &Rng) -> Result<Vec<Tensor>> {
    let model = Model::sequential(engine, [8, 8, 3])
        .add(Conv2D::new(8, 3).padding(Padding::Same).activation(Tanh))
        .add(BatchNormalization::new())
        .add(MaxPooling2D::new())
        .add(Conv2D::new(4, 2))
        .add(Reshape::new([9, 4]))
        .add(Lstm::new(6))
        .add(Dropout::new(0.25))
        .add(Dense::new(5).activation(Softmax))
        .build()?;
    model.compile(
        Sgd::new().momentum(0.9),
        Loss::SparseCategoricalCrossentropy,
        [Metric::Accuracy],
    )?;
    let x = rng.floats(engine, &[30, 8, 8, 3])?;
    let y = rng.whole(engine, &[30], 0, 5, DType::I32)?;
    let history = model.fit(&x, &y, Fit::epochs(2).batch_size(7).validation_split(0.2))?;
    let logs =
        ["loss", "accuracy", "val_loss"].map(|name| engine.scalar(history.last(name).unwrap()));
    model
        .weights()
        .iter()
        .map(Variable::value)
        .chain(logs)
        .chain([model.predict(&x)])
        .collect()
}

#[test]
fn a_model_trains_as_on_the_cpu_with_the_same_shuffles_and_dropout() {
    agree(1, 1e-5, trained);
}

#[test]
fn training_twice_gives_the_same_bits() {
    for engine in devices() {
        let [first, second] = [(); 2].map(|()| {
            engine.set_seed(3);
            Vec::from_iter(
                trained(&engine, &Rng::new(3))
                    .unwrap()
                    .iter()
                    .map(|tensor| tensor.to_bytes().unwrap()),
            )
        });
        assert!(first == second);
    }
}

#[test]
fn a_large_table_is_updated_by_its_rows_as_on_the_cpu() {
    super::agree(2, 1e-5, |engine, rng| {
        let model = Model::sequential(engine, [3])
            .add(nnscript_core::nn::Embedding::new(500, 6))
            .build()?;
        model.compile(Adam::new().lazy(true), Loss::MeanSquaredError, [])?;
        let ids = rng.whole(engine, &[12, 3], 490, 500, DType::I32)?;
        model.fit(
            &ids,
            &rng.floats(engine, &[12, 3, 6])?,
            Fit::epochs(2).batch_size(4),
        )?;
        Ok(vec![model.weights()[0].value()?])
    });
}
