//! Builds, fits and predicts with `nnscript-core` alone: which of four numbers is the largest?

use nnscript_core::prelude::*;

fn main() -> Result<(), Error> {
    let engine = Engine::cpu();
    let x = engine.random(
        [1000, 4],
        Distribution::Normal {
            mean: 0.0,
            stddev: 1.0,
        },
    )?;
    let y = x.argmax(1)?;

    let model = Model::sequential(&engine, [4])
        .add(Dense::new(32).activation(Relu))
        .add(Dense::new(4).activation(Softmax))
        .build()?;
    model.compile(
        Adam::new().learning_rate(0.01),
        Loss::SparseCategoricalCrossentropy,
        [Metric::Accuracy],
    )?;
    let history = model.fit(&x, &y, Fit::epochs(10).validation_split(0.2))?;
    println!(
        "accuracy on held-out rows: {:.3}",
        history.last("val_accuracy").unwrap_or_default()
    );

    let largest = model
        .predict(&engine.tensor([1, 4], &[0.1f32, -0.7, 1.3, 0.4])?)?
        .argmax(1)?
        .item()?;
    println!("the largest of 0.1, -0.7, 1.3 and 0.4 is at {largest}");
    assert_eq!(largest, 2.0);
    Ok(())
}

#[test]
fn it_runs() -> Result<(), Error> {
    main()
}
