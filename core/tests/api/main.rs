//! The public API as a Rust host uses it.

mod heap;
mod memory;
mod mistakes;
mod misuse;
mod models;
mod own_code;
mod ranks;
mod serving;
mod soundness;
mod storing;
mod text;
mod training;

use nnscript_core::{Result, prelude::*};

/// Points in a square, with the quadrant that each is in.
fn quadrants(engine: &Engine, count: usize) -> Result<(Tensor, Tensor)> {
    let x = engine.random(
        [count, 2],
        Distribution::Uniform {
            low: -1.0,
            high: 1.0,
        },
    )?;
    let y = x
        .index(1, 0)?
        .greater(0)?
        .mul(2)?
        .add(x.index(1, 1)?.greater(0)?)?;
    Ok((x, y))
}

fn classifier(engine: &Engine) -> Result<Model> {
    let model = Model::sequential(engine, [2])
        .add(Dense::new(16).activation(Relu))
        .add(BatchNormalization::new().momentum(0.5))
        .add(Dropout::new(0.1))
        .add(Dense::new(4).activation(Softmax))
        .build()?;
    model.compile(
        Adam::new().learning_rate(0.02),
        Loss::SparseCategoricalCrossentropy,
        [Metric::Accuracy],
    )?;
    Ok(model)
}

fn numbers(tensors: &[Tensor]) -> Result<Vec<f32>> {
    Ok(tensors
        .iter()
        .map(Tensor::to_vec)
        .collect::<Result<Vec<_>>>()?
        .concat())
}

#[track_caller]
fn assert_near(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    assert!(
        actual
            .iter()
            .zip(expected)
            .all(|(a, e)| (a - e).abs() <= tolerance),
        "{actual:?} is not {expected:?}"
    );
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, expected: &str) {
    let error = result.unwrap_err().to_string();
    assert!(
        error.contains(expected),
        "{error:?} does not mention {expected:?}"
    );
}
