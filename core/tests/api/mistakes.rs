//! Mistakes that Keras lets through, and the callbacks that watch a fit.

use nnscript_core::{
    ErrorKind,
    nn::{Embedding, SoftmaxLayer},
    train::{EarlyStopping, Event, Monitor, ReduceLROnPlateau, metrics::Auc},
};

use super::*;

#[test]
fn a_softmax_over_one_unit_is_refused() {
    let stack = || Model::sequential(&Engine::cpu(), [3]);
    for model in [
        stack().add(Dense::new(1).activation(Softmax)),
        stack().add(Dense::new(1)).add(Softmax),
        stack().add(Dense::new(1)).add(SoftmaxLayer::new()),
    ] {
        assert_fails(model.build(), "use \"sigmoid\"");
    }
}

#[test]
fn a_sequence_of_any_length_is_planned_at_once() -> Result<()> {
    let model = Model::sequential(&Engine::cpu(), [100_000_000, 1])
        .add(Lstm::new(1).activation(Relu))
        .build()?;
    model.compile(Sgd::new(), Loss::MeanSquaredError, [])?;
    assert!(model.plan_step(1)?.workspace > 400_000_000);
    Ok(())
}

#[test]
fn probabilities_are_not_taken_from_a_layer_that_gives_none() -> Result<()> {
    let engine = Engine::cpu();
    let x = engine.ones([4, 3], DType::F32)?;
    let y = engine.eye(4, DType::F32)?;
    for last in [
        Dense::new(4),
        Dense::new(4).use_bias(false),
        Dense::new(4).activation(Relu),
        Dense::new(4).activation(Tanh),
    ] {
        let model = Model::sequential(&engine, [3]).add(last).build()?;
        for loss in [Loss::CategoricalCrossentropy, Loss::BinaryCrossentropy] {
            model.compile(Sgd::new(), loss.clone(), [])?;
            assert_fails(model.fit(&x, &y, Fit::epochs(1)), "from_logits: true");
            model.compile(Sgd::new(), loss.from_logits(true), [])?;
            model.fit(&x, &y, Fit::epochs(1))?;
        }
        model.compile(Sgd::new(), Loss::MeanSquaredError, [Auc::new().into()])?;
        assert_fails(model.evaluate(&x, &y), "auc needs probabilities");
    }
    Ok(())
}

#[test]
fn bad_labels_and_ids_are_refused_before_any_weight_changes() -> Result<()> {
    let engine = Engine::cpu();
    let (x, y) = quadrants(&engine, 200)?;
    let model = classifier(&engine)?;
    let before = numbers(&model.get_weights()?)?;
    let y = y.with_rows(&engine.tensor([1], &[199])?, &engine.scalar(4.0)?)?;
    assert_fails(
        model.fit(&x, &y, Fit::epochs(1).shuffle(false)),
        "the labels run from 0 to 4",
    );
    assert_fails(
        model.fit(&x, &y.mul(0)?, Fit::epochs(1).class_weight([(4, 2.0)])),
        "classes are 0 to 3",
    );
    assert_eq!(numbers(&model.get_weights()?)?, before);

    let binary = Model::sequential(&engine, [2])
        .add(Dense::new(1).activation(Sigmoid))
        .build()?;
    binary.compile(Sgd::new(), Loss::BinaryCrossentropy, [])?;
    assert_fails(
        binary.fit(&x, &y, Fit::epochs(1)),
        "needs targets from 0 to 1",
    );
    for id in [-1, 3] {
        assert_fails(
            Layer::from(Embedding::new(3, 2)).apply(&engine.tensor([1, 1], &[id])?),
            "is not an id for a table of 3 rows",
        );
    }
    Ok(())
}

#[test]
fn nan_or_infinity_in_the_data_is_reported_with_its_row() -> Result<()> {
    let engine = Engine::cpu();
    let (x, y) = quadrants(&engine, 50)?;
    let model = classifier(&engine)?;
    let spoil = |x: &Tensor, value| {
        x.astype(DType::F32)?
            .with_rows(&engine.tensor([1], &[41])?, &engine.scalar(value)?)
    };
    assert_fails(
        model.fit(&spoil(&x, f64::NAN)?, &y, Fit::epochs(1)),
        "x has NaN in row 41",
    );
    assert_fails(
        model.evaluate(&x, &spoil(&y, f64::INFINITY)?),
        "y has inf in row 41",
    );
    model.predict(&spoil(&x, 3e38)?).map(drop)
}

#[test]
fn a_diverging_loss_stops_the_fit_and_names_the_step() -> Result<()> {
    let engine = Engine::cpu();
    let model = Model::sequential(&engine, [1]).add(Dense::new(1)).build()?;
    model.compile(Sgd::new().learning_rate(0.0), Loss::MeanSquaredError, [])?;
    let x = engine.tensor_from_fn([1000], DType::F32, |row| if row == 20 { 1e30 } else { 1.0 })?;
    let mut steps = 0;
    let watch = Fit::epochs(1)
        .batch_size(1)
        .shuffle(false)
        .on(Event::BatchEnd, |_| {
            steps += 1;
            Ok(())
        });
    let error = model.fit(&x, &x.mul(0)?, watch).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Diverged);
    assert!(
        error.message().contains("at step 21 of epoch 1") && steps < 40,
        "{error} after {steps} steps"
    );
    Ok(())
}

#[test]
fn an_unseen_class_and_a_lone_sample_get_warnings() -> Result<()> {
    let engine = Engine::cpu();
    let (x, y) = quadrants(&engine, 100)?;
    let model = classifier(&engine)?;
    let warnings = |y: &Tensor, options: Fit| {
        let mut warnings = String::new();
        let watch = options.on(Event::Warning, |progress| {
            warnings += progress.message();
            Ok(())
        });
        model.fit(&x, y, watch).map(|_| warnings)
    };
    assert_eq!(warnings(&y, Fit::epochs(1).validation_split(0.4))?, "");
    assert!(
        warnings(&y.sort(0)?, Fit::epochs(1).validation_split(0.4))?
            .contains("training never sees, such as [3]")
    );
    assert!(warnings(&y, Fit::epochs(1).batch_size(33))?.contains("a batch of one"));
    Ok(())
}

/// A model whose weight rises by the learning rate at each epoch, and so passes the validation
/// target of 3.
fn overshooting(options: Fit) -> Result<(Vec<f64>, f32)> {
    let engine = Engine::cpu();
    let model = Model::sequential(&engine, [1])
        .add(Dense::new(1).use_bias(false))
        .build()?;
    model.set_weights(&[engine.zeros([1, 1], DType::F32)?])?;
    model.compile(Sgd::new().learning_rate(1.0), Loss::MeanAbsoluteError, [])?;
    let x = engine.ones([1], DType::F32)?;
    let history = model.fit(
        &x,
        &x.mul(100)?,
        options.validation_data(Data::new(&x, &x.mul(3)?)?),
    )?;
    Ok((
        history.get("val_loss").unwrap().to_vec(),
        numbers(&model.get_weights()?)?[0],
    ))
}

#[test]
fn the_best_weights_come_back_even_when_the_fit_was_not_stopped_and_nothing_carries_over()
-> Result<()> {
    let stop = Monitor::from(EarlyStopping::new().patience(2).restore_best_weights(true));
    for _ in 0..2 {
        assert_eq!(
            overshooting(Fit::epochs(4).monitor(stop.clone()))?,
            (vec![2.0, 1.0, 0.0, 1.0], 3.0)
        );
        assert_eq!(
            overshooting(Fit::epochs(9).monitor(stop.clone()))?,
            (vec![2.0, 1.0, 0.0, 1.0, 2.0], 3.0)
        );
    }
    let reduce = ReduceLROnPlateau::new()
        .patience(1)
        .factor(0.5)
        .min_lr(0.25);
    assert_eq!(
        overshooting(Fit::epochs(7).monitor(reduce))?.0,
        [2.0, 1.0, 0.0, 1.0, 1.5, 1.75, 2.0]
    );
    assert_fails(
        overshooting(Fit::epochs(1).monitor(EarlyStopping::new().monitor("val_acc"))),
        "logs only loss, val_loss",
    );
    Ok(())
}

#[test]
fn one_optimizer_serves_two_models_with_nothing_carried_over() -> Result<()> {
    let engine = Engine::cpu();
    let optimizer = nnscript_core::train::Optimizer::from(Adam::new());
    let (x, y) = quadrants(&engine, 20)?;
    let train = || {
        engine.set_seed(3);
        let model = classifier(&engine)?;
        model.compile(optimizer.clone(), Loss::SparseCategoricalCrossentropy, [])?;
        model
            .fit(&x, &y, Fit::epochs(2))
            .and_then(|_| numbers(&model.get_weights()?))
    };
    assert_eq!(train()?, train()?);
    Ok(())
}

#[test]
fn a_variable_that_the_loss_does_not_depend_on_is_an_error() -> Result<()> {
    let engine = Engine::cpu();
    let variables = [
        Variable::new(&engine.scalar(1.0)?)?,
        Variable::new(&engine.scalar(1.0)?)?,
    ];
    assert_fails(
        engine.value_and_grad(&variables, || variables[0].value()?.square()),
        "does not depend on variable 1",
    );
    Ok(())
}
