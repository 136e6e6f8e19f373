//! Snapshots, predictors and a host's own layers.

use nnscript_core::{
    config::Value,
    nn::{Embedding, initializers::Ones},
};

use super::*;

#[test]
fn a_snapshot_predicts_the_same_bits_on_another_thread_whatever_happens_to_the_model() -> Result<()>
{
    let engine = Engine::cpu();
    let (x, y) = quadrants(&engine, 40)?;
    let model = classifier(&engine)?;
    model.set_metadata(Value::List(vec![
        Value::Text("north".into()),
        Value::Float(0.5),
    ]))?;
    model.fit(&x, &y, Fit::epochs(2))?;
    let rows = x.to_vec::<f32>()?;
    let expected = model.predict(&x)?.to_vec::<f32>()?;

    let before = engine.memory().bytes;
    let snapshot = model.snapshot()?;
    assert_eq!(engine.memory().bytes, before);
    model.fit(&x, &y, Fit::epochs(1))?;
    assert_ne!(model.predict(&x)?.to_vec::<f32>()?, expected);

    let elsewhere = || {
        let engine = Engine::cpu();
        let copy = snapshot.restore(&engine)?;
        assert!(
            engine.memory().bytes < 4 * copy.count_params() + 100,
            "the optimizer's state came along"
        );
        assert_eq!(copy.metadata().to_string(), "[\"north\", 0.5]");
        copy.predict(&engine.tensor([40, 2], &rows)?)?
            .to_vec::<f32>()
    };
    assert_eq!(
        std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap())?,
        expected
    );
    Ok(())
}

#[test]
fn a_predictor_agrees_with_predict_and_follows_the_weights() -> Result<()> {
    let engine = Engine::cpu();
    let (x, y) = quadrants(&engine, 5)?;
    let model = classifier(&engine)?;
    let mut predictor = model.predictor([5, 2])?;
    let mut output = [0.0; 20];
    assert_eq!(predictor.output_shape(), [5, 4]);
    for _ in 0..2 {
        predictor.predict(&x.to_vec()?, &mut output)?;
        assert_eq!(output[..], model.predict(&x)?.to_vec::<f32>()?);
        model.fit(&x, &y, Fit::epochs(1))?;
    }
    drop((x, y, model, predictor));
    assert_eq!(engine.memory().bytes, 0);
    Ok(())
}

#[test]
fn a_predictor_takes_ids_and_sequences_of_a_length_that_the_model_left_open() -> Result<()> {
    let engine = Engine::cpu();
    let model = Model::sequential(&engine, [OPEN])
        .add(Embedding::new(9, 4))
        .add(Lstm::new(3))
        .build()?;
    let mut predictor = model.predictor([1, 4])?;
    let mut output = [0.0; 3];
    predictor.predict(&[1.0, 8.0, 0.0, 2.0], &mut output)?;
    assert_eq!(
        output[..],
        model
            .predict(&engine.tensor([1, 4], &[1, 8, 0, 2])?)?
            .to_vec::<f32>()?
    );
    assert_fails(
        predictor.predict(&[1.0, 9.0, 0.0, 2.0], &mut output),
        "is not an id",
    );
    Ok(())
}

#[test]
fn a_predictor_refuses_what_does_not_fit() -> Result<()> {
    let model = classifier(&Engine::cpu())?;
    assert_fails(model.predictor([1, 3]), "but got [1, 3]");
    assert_fails(model.predictor([2]), "but got [2]");
    let mut predictor = model.predictor([1, 2])?;
    assert_fails(
        predictor.predict(&[0.0; 3], &mut [0.0; 4]),
        "the input has shape [1, 2], which takes 2 values, not 3",
    );
    assert_fails(
        predictor.predict(&[0.0; 2], &mut [0.0; 5]),
        "the output has shape [1, 4]",
    );
    assert_fails(
        predictor.predict(&[0.0, f32::NAN], &mut [0.0; 4]),
        "NaN at position 1",
    );
    Ok(())
}

#[test]
fn a_hosts_layer_sizes_its_weights_by_its_input_and_is_trained_and_stored() -> Result<()> {
    let engine = Engine::cpu();
    let scale = Layer::lambda(&engine, |x| {
        let gain = Variable::new(
            &Initializer::from(Ones::new()).sample(x[0].engine(), &x[0].shape()[1..])?,
        )?;
        Ok(vec![x[0].mul(gain.value()?)?])
    });
    let model = Model::sequential(&engine, [2]).add(scale).build()?;
    model.compile(Sgd::new().learning_rate(0.5), Loss::MeanSquaredError, [])?;
    let x = quadrants(&engine, 64)?.0;
    let gains = [3.0, -2.0];
    model.fit(&x, &x.mul(engine.tensor([2], &gains)?)?, Fit::epochs(50))?;
    assert_near(
        &numbers(&model.snapshot()?.restore(&engine)?.get_weights()?)?,
        &gains,
        1e-3,
    );
    Ok(())
}
