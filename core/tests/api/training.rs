//! What `fit`, `evaluate` and `predict` compute, and what they refuse.

use std::{cell::RefCell, rc::Rc};

use nnscript_core::{
    ErrorKind,
    nn::initializers::Ones,
    train::{Batch, Batching, Event, LearningRateScheduler, Optimizer, Windows},
};

use super::*;

/// Multiplies by a weight that starts at one.
fn scaler(engine: &Engine, optimizer: impl Into<Optimizer>) -> Result<Model> {
    let model = Model::sequential(engine, [1])
        .add(
            Dense::new(1)
                .use_bias(false)
                .kernel_initializer(Ones::new()),
        )
        .build()?;
    model.compile(optimizer, Loss::MeanAbsoluteError, [])?;
    Ok(model)
}

#[test]
fn a_classifier_learns_and_the_same_seed_gives_the_same_bits() -> Result<()> {
    let train = |seed| {
        let engine = Engine::cpu();
        engine.set_seed(seed);
        let (x, y) = quadrants(&engine, 500)?;
        let model = classifier(&engine)?;
        let history = model.fit(&x, &y, Fit::epochs(15).validation_split(0.2))?;
        assert!(history.last("val_accuracy") > Some(0.9), "{history:?}");
        let x = x.slice(0, 400..)?;
        let y = y.slice(0, 400..)?;
        assert_eq!(
            model.evaluate(&x, &y)?.get("loss"),
            history.last("val_loss")
        );
        assert_eq!(
            numbers(&[model.predict(&x)?])?,
            numbers(&[model.apply(&x)?])?
        );
        numbers(&model.get_weights()?)
    };
    assert_eq!(train(1)?, train(1)?);
    assert_ne!(train(1)?, train(2)?);
    Ok(())
}

#[test]
fn the_planned_step_matches_a_loop_of_eager_operations() -> Result<()> {
    let build = || {
        let engine = Engine::cpu();
        let x = engine.random(
            [7, 3, 6, 6, 2],
            Distribution::Normal {
                mean: 0.0,
                stddev: 1.0,
            },
        )?;
        let frames = Model::sequential(&engine, [6, 6, 2])
            .add(Conv2D::new(5, 3).padding(Padding::Same).activation(Selu))
            .add(BatchNormalization::new())
            .add(MaxPooling2D::new())
            .add(Conv2D::new(4, 2).strides(2).activation(Activation::Gelu))
            .add(GlobalAveragePooling2D::new())
            .build()?;
        let model = Model::sequential(&engine, [3, 6, 6, 2])
            .add(TimeDistributed::new(frames))
            .add(Dropout::new(0.2))
            .add(Lstm::new(3).go_backwards(true))
            .add(Dense::new(2).activation(Sigmoid))
            .build()?;
        Ok::<_, Error>((
            x,
            engine.eye(2, DType::F32)?.tile([4, 1])?.slice(0, ..7)?,
            model,
        ))
    };
    let optimizer = Sgd::new().learning_rate(0.5).momentum(0.9).nesterov(true);
    let loss = Loss::BinaryCrossentropy;
    let (x, y, planned) = build()?;
    planned.compile(optimizer.clone(), loss.clone(), [])?;
    planned.fit(&x, &y, Fit::epochs(2).batch_size(4).shuffle(false))?;

    let (x, y, eager) = build()?;
    let engine = eager.engine();
    let weights = eager.trainable_weights();
    let state = Optimizer::from(optimizer).build(engine, &weights)?;
    for rows in [0..4, 4..7, 0..4, 4..7] {
        let x = x.slice(0, rows.clone())?;
        let y = y.slice(0, rows)?;
        state.apply(
            &engine
                .value_and_grad(&weights, || {
                    loss.compute(&y, &eager.apply_in_mode(&x, true)?)
                })?
                .1,
        )?;
    }
    assert_near(
        &numbers(&planned.get_weights()?)?,
        &numbers(&eager.get_weights()?)?,
        1e-5,
    );
    Ok(())
}

/// The row that each step of a fit with batches of one sees.
fn rows_seen(options: Fit) -> Result<Vec<usize>> {
    let engine = Engine::cpu();
    let x = engine.arange(0.0, 8.0, 1.0, DType::F32)?;
    let mut seen = Vec::new();
    let mut total = 0.0;
    let watch = options.batch_size(1).on(Event::BatchEnd, |progress| {
        let sum = progress.logs()?.get("loss").unwrap() * (progress.step() + 1) as f64;
        seen.push(
            (if progress.step() == 0 {
                sum
            } else {
                sum - total
            })
            .round() as usize,
        );
        total = sum;
        Ok(())
    });
    scaler(&engine, Sgd::new().learning_rate(0.0))?.fit(&x, &x.mul(0)?, watch)?;
    Ok(seen)
}

#[test]
fn each_epoch_shuffles_anew_and_never_touches_the_held_out_tail() -> Result<()> {
    let seen = rows_seen(Fit::epochs(2).validation_split(0.25))?;
    assert_ne!(seen[..6], seen[6..]);
    for epoch in seen.chunks(6) {
        assert!((0..6).all(|row| epoch.contains(&row)), "{seen:?}");
    }
    assert_eq!(
        rows_seen(Fit::epochs(2).steps_per_epoch(5).shuffle(false))?,
        [0, 1, 2, 3, 4, 5, 6, 7, 0, 1]
    );
    Ok(())
}

#[test]
fn a_short_last_batch_counts_by_its_size_and_targets_are_never_broadcast() -> Result<()> {
    let engine = Engine::cpu();
    let x = engine.tensor([5, 1], &[1, 2, 3, 4, 15])?;
    let model = scaler(&engine, Sgd::new())?;
    let loss = |y: &Tensor| {
        Ok::<_, Error>(
            model
                .evaluate_data(&Data::new(&x, y)?, Batching::of(4))?
                .get("loss"),
        )
    };
    assert_eq!(loss(&x.mul(0)?)?, Some(5.0));
    assert_eq!(loss(&x.flatten()?)?, Some(0.0));
    assert_fails(
        loss(&x.tile([1, 5])?),
        "needs targets of shape [5, 1] for outputs of shape [5, 1], but y has shape [5, 5]",
    );
    Ok(())
}

#[test]
fn generators_are_asked_for_their_steps_in_turn() -> Result<()> {
    let engine = Engine::cpu();
    let asked = Rc::new(RefCell::new(Vec::new()));
    let source = engine.clone();
    let log = asked.clone();
    let data = Data::generator(Some(3), move |step| {
        log.borrow_mut().push(step);
        source
            .full([step + 1, 1], step as f64, DType::F32)
            .map(|x| (x.clone(), x))
    })?;
    let model = scaler(&engine, Sgd::new())?;
    model.fit_data(&data, Fit::epochs(2).steps_per_epoch(2))?;
    assert_eq!(*asked.borrow(), [0, 1, 2, 0]);
    assert_eq!(
        model.predict_data(&data, Batching::default())?[0].to_vec::<u8>()?,
        [0, 1, 1, 2, 2, 2]
    );
    assert_fails(
        model.fit_data(&data, Fit::epochs(1).batch_size(2)),
        "cannot be used with a generator",
    );
    assert_fails(
        model.fit_data(&data, Fit::epochs(1).validation_split(0.5)),
        "needs tensors",
    );
    Ok(())
}

#[test]
fn schedules_and_decay_set_the_size_of_each_step() -> Result<()> {
    let engine = Engine::cpu();
    // The gradient is always one, so the weight falls by the sum of the rates.
    let x = engine.ones([1], DType::F32)?;
    let y = engine.full([1], -100.0, DType::F32)?;
    let model = scaler(&engine, Sgd::new().learning_rate(1.0))?;
    let history = model.fit(
        &x,
        &y,
        Fit::epochs(3).callback(LearningRateScheduler(|_, rate| Ok(rate / 2.0))),
    )?;
    assert_eq!(history.get("learning_rate"), Some(&[0.5, 0.25, 0.125][..]));
    assert_eq!(numbers(&model.get_weights()?)?, [0.125]);

    let model = scaler(&engine, Adam::new().learning_rate(0.6).decay(1.0))?;
    model.fit(&x, &y, Fit::epochs(3))?;
    assert_near(
        &numbers(&model.get_weights()?)?,
        &[1.0 - 0.6 - 0.3 - 0.2],
        1e-4,
    );
    Ok(())
}

#[test]
fn a_callback_can_use_the_model_and_stop_it_and_so_can_the_host() -> Result<()> {
    let engine = Engine::cpu();
    let (x, y) = quadrants(&engine, 64)?;
    let model = classifier(&engine)?;
    let mut kept = Vec::new();
    let watch = Fit::epochs(9).on(Event::EpochEnd, |progress| {
        kept.push((progress.model().weights()[0].value()?, model.predict(&x)?));
        if progress.epoch() == 1 {
            progress.stop();
        }
        Ok(())
    });
    assert_eq!(
        model.fit(&x, &y, watch)?.get("loss").map(<[f64]>::len),
        Some(2)
    );
    assert_ne!(kept[0].0.to_vec::<f32>()?, kept[1].0.to_vec::<f32>()?);

    let batches = Rc::new(std::cell::Cell::new(0));
    let count = batches.clone();
    engine.set_interrupt(move || count.get() == 3);
    let watch = Fit::epochs(9).on(Event::BatchEnd, |_| {
        batches.update(|done| done + 1);
        Ok(())
    });
    assert_eq!(
        (model.fit(&x, &y, watch).unwrap_err().kind(), batches.get()),
        (ErrorKind::Interrupted, 3)
    );
    Ok(())
}

#[test]
fn frozen_layers_keep_their_weights_and_statistics() -> Result<()> {
    let engine = Engine::cpu();
    let (x, y) = quadrants(&engine, 64)?;
    let model = classifier(&engine)?;
    model.set_trainable(false);
    assert_fails(model.fit(&x, &y, Fit::epochs(1)), "no trainable weight");
    model.get_layer("dense_1")?.set_trainable(true);
    let before = model.get_weights()?;
    model.fit(&x, &y, Fit::epochs(1))?;
    let after = model.get_weights()?;
    assert_eq!(numbers(&before[..6])?, numbers(&after[..6])?);
    assert_ne!(numbers(&before[6..])?, numbers(&after[6..])?);
    Ok(())
}

#[test]
fn a_confident_mistake_still_has_its_true_loss() -> Result<()> {
    let engine = Engine::cpu();
    let logits = engine.tensor([1, 2], &[60.0f32, 0.0])?;
    for (activation, loss, y, expected) in [
        (
            Softmax,
            Loss::SparseCategoricalCrossentropy,
            engine.tensor([1], &[1])?,
            60.0,
        ),
        (
            Sigmoid,
            Loss::BinaryCrossentropy,
            engine.tensor([1, 2], &[0, 0])?,
            30.346_574,
        ),
    ] {
        let model = Model::sequential(&engine, [2]).add(activation).build()?;
        model.compile(Sgd::new(), loss.clone(), [])?;
        assert_near(
            &[model.evaluate(&logits, &y)?.get("loss").unwrap() as f32],
            &[expected],
            1e-4,
        );
        model.compile(Sgd::new(), loss.from_logits(true), [])?;
        assert_fails(
            model.evaluate(&logits, &y),
            "has from_logits, but the model ends in",
        );
    }
    Ok(())
}

#[test]
fn bad_data_is_refused_with_the_shapes_and_the_fix() -> Result<()> {
    let engine = Engine::cpu();
    let (x, y) = quadrants(&engine, 70)?;
    let model = classifier(&engine)?;
    let fit = |x: &Tensor, y: &Tensor| model.fit(x, y, Fit::epochs(1));
    assert_fails(fit(&x, &y.slice(0, 1..)?), "x has 70 samples but y has 69");
    assert_fails(fit(&x.slice(0, ..0)?, &y.slice(0, ..0)?), "no samples");
    assert_fails(
        fit(&x, &y.one_hot(4)?),
        "needs class ids of shape [70], but y has shape [70, 4]",
    );
    assert_fails(fit(&x, &y.add(1)?), "4 is not a class id for 4 classes");
    assert_fails(
        fit(&x, &Engine::cpu().zeros([70], DType::I32)?),
        "another engine",
    );
    assert_fails(
        model.fit(&x, &y, Fit::epochs(1).batch_size(0)),
        "batch_size must be at least 1",
    );
    assert_fails(
        model.fit_data(
            &Data::new(&x, &y)?.batched(8, true)?,
            Fit::epochs(1).batch_size(4),
        ),
        "the dataset was made with 8",
    );

    model.compile(Sgd::new(), Loss::CategoricalCrossentropy, [])?;
    assert_fails(
        fit(&x, &y),
        "needs one-hot labels of shape [70, 4], but y has shape [70]",
    );
    Ok(())
}

#[test]
fn windows_are_gathered_from_the_series_without_being_copied() -> Result<()> {
    let engine = Engine::cpu();
    let series = engine.arange(0.0, 10_000.0, 1.0, DType::F32)?;
    let model = Model::empty(&engine);
    model.add(Flatten::new())?;
    let mut windows = Windows::of(3);
    (
        windows.sequence_stride,
        windows.sampling_rate,
        windows.start_index,
        windows.end_index,
    ) = (4, 2, 1, Some(14));
    let cut = model.predict_data(&Data::windows(&series, None, windows)?, Batching::of(2))?;
    assert_eq!(cut[0].to_vec::<u8>()?, [1, 3, 5, 5, 7, 9, 9, 11, 13]);

    let model = Model::sequential(&engine, [500])
        .add(Dense::new(1))
        .build()?;
    model.compile(Sgd::new().learning_rate(0.0), Loss::MeanAbsoluteError, [])?;
    engine.reset_peak();
    model.fit_data(
        &Data::windows(&series, Some(&series), Windows::of(500))?.batched(16, true)?,
        Fit::epochs(1),
    )?;
    assert!(engine.memory().peak_bytes < 9501 * 500 * 4 / 50);
    Ok(())
}

#[test]
fn a_variable_in_a_custom_loss_or_an_added_term_is_trained() -> Result<()> {
    let engine = Engine::cpu();
    let [offset, free] = [(); 2].map(|()| Variable::new(&engine.scalar(0.0).unwrap()).unwrap());
    let model = scaler(&engine, Sgd::new())?;
    let captured = offset.clone();
    model.add_loss(&free.value()?.sub(2.0)?.square()?)?;
    model.compile(
        Sgd::new().learning_rate(0.5),
        Loss::custom(move |y, outputs| outputs.add(captured.value()?)?.sub(y)?.square()),
        [],
    )?;
    assert_eq!(model.count_params(), 3);
    let logs = model.train_on_batch(
        Batch::new(
            &[engine.zeros([4, 1], DType::F32)?],
            &[engine.full([4], 3.0, DType::F32)?],
        ),
        &[],
    )?;
    assert_eq!(
        (
            logs.get("loss"),
            numbers(&[offset.value()?, free.value()?])?
        ),
        (Some(13.0), vec![3.0, 2.0])
    );
    Ok(())
}

#[test]
fn a_custom_loss_can_take_class_ids() -> Result<()> {
    let engine = Engine::cpu();
    let (x, y) = quadrants(&engine, 37)?;
    let model = classifier(&engine)?;
    let expected = model.evaluate(&x, &y)?.get("loss").unwrap();
    let surprise = |y: &Tensor, outputs: &Tensor| {
        y.one_hot(4)?
            .mul(outputs)?
            .reduce(nnscript_core::Reduction::Sum, [-1], false)?
            .log()?
            .neg()
    };
    model.compile(
        Sgd::new(),
        Loss::custom(surprise),
        [Metric::custom("worst", |_, outputs| outputs.max())],
    )?;
    assert_near(
        &[model.evaluate(&x, &y)?.get("loss").unwrap() as f32],
        &[expected as f32],
        1e-5,
    );
    model.fit(&x, &y, Fit::epochs(1)).map(drop)
}
