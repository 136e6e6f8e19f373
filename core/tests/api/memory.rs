//! The ledger, the limit, and the rules that keep memory flat.

use nnscript_core::{ErrorKind, Origin, train::Event};

use super::*;

#[test]
fn a_buffer_is_counted_until_its_last_handle_drops_and_only_reshapes_share_it() -> Result<()> {
    let engine = Engine::cpu();
    let held = || (engine.memory().tensors, engine.memory().bytes);
    let large = engine.zeros([100, 10], DType::F32)?;
    let reshaped = large.flatten()?;
    let row = large.index(0, 3)?;
    drop(large);
    assert_eq!(held(), (2, 4040));
    drop(reshaped);
    assert_eq!((held(), engine.memory().peak_bytes), ((1, 40), 4040));
    engine.reset_peak();
    drop(row);
    assert_eq!((held(), engine.memory().peak_bytes), ((0, 0), 40));
    Ok(())
}

#[test]
fn the_limit_names_the_largest_holders_and_the_engine_carries_on() -> Result<()> {
    let engine = Engine::cpu();
    let at = |line| {
        engine.set_origin(Origin {
            file: engine.file_id("host.rs"),
            line,
        })
    };
    engine.set_memory_limit(Some(10_000));
    at(1);
    let _small = engine.zeros([1000], DType::U8)?;
    at(2);
    let large = engine.zeros([2000], DType::F32)?;
    let error = engine.zeros([1001], DType::U8).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(
        error.message().find("host.rs:2").unwrap() < error.message().find("host.rs:1").unwrap(),
        "{error}"
    );
    engine.zeros([1000], DType::U8)?;
    drop(large);
    engine.zeros([9000], DType::U8)?;

    engine.set_memory_limit(None);
    assert_eq!(
        engine
            .zeros([usize::MAX / 16], DType::F32)
            .unwrap_err()
            .kind(),
        ErrorKind::OutOfMemory
    );
    assert_fails(
        engine.zeros([usize::MAX / 2, 4], DType::F32),
        "too many elements",
    );
    Ok(())
}

#[test]
fn a_model_takes_nothing_until_used_and_dropping_it_frees_its_optimizer_state() -> Result<()> {
    let engine = Engine::cpu();
    let (x, y) = quadrants(&engine, 40)?;
    let before = engine.memory().bytes;
    let model = classifier(&engine)?;
    model.summary()?;
    assert_eq!(engine.memory().bytes, before);
    model.fit(&x, &y, Fit::epochs(1))?;
    let trainable = model
        .trainable_weights()
        .iter()
        .map(|weight| weight.shape().size())
        .sum::<usize>();
    // Beside the weights and Adam's two averages: the learning rate, the step count and dropout's
    // two words of state.
    assert_eq!(
        engine.memory().bytes - before,
        4 * (model.count_params() + 2 * trainable + 4)
    );
    drop(model);
    assert_eq!(engine.memory().bytes, before);
    Ok(())
}

#[test]
fn fit_never_copies_its_data_and_is_flat_from_epoch_to_epoch() -> Result<()> {
    let engine = Engine::cpu();
    let x = engine
        .random([4000, 500], Distribution::Integers { low: 0, high: 2 })?
        .astype(DType::U8)?;
    let y = engine.zeros([4000], DType::F32)?;
    let model = Model::sequential(&engine, [500])
        .add(Dense::new(1))
        .build()?;
    model.compile(Sgd::new().learning_rate(1e-4), Loss::MeanSquaredError, [])?;
    engine.reset_peak();
    let before = engine.memory().bytes;
    let mut held = Vec::new();
    let watch = Fit::epochs(4)
        .validation_split(0.25)
        .on(Event::EpochEnd, |_| {
            held.push(engine.memory().bytes);
            Ok(())
        });
    model.fit(&x, &y, watch)?;
    assert_eq!(held, [held[0]; 4]);
    assert!(engine.memory().peak_bytes - before < x.spec().bytes() / 10);
    Ok(())
}

#[test]
fn running_out_of_memory_anywhere_in_a_fit_strands_nothing() -> Result<()> {
    let engine = Engine::cpu();
    let (x, y) = quadrants(&engine, 40)?;
    let before = engine.memory();
    let attempt = |room: usize| {
        engine.set_memory_limit(Some(before.bytes + room));
        let model = classifier(&engine)?;
        let result = model
            .fit(&x, &y, Fit::epochs(1).validation_split(0.2))
            .and_then(|_| model.predict(&x));
        engine.set_memory_limit(None);
        model.fit(&x, &y, Fit::epochs(1))?;
        result.map(drop)
    };
    let mut room = 0;
    while let Err(error) = attempt(room) {
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        assert_eq!(
            (engine.memory().tensors, engine.memory().bytes),
            (before.tensors, before.bytes)
        );
        room += 52;
    }
    assert!(room > 5000);
    Ok(())
}

#[test]
fn a_kept_loss_holds_no_graph() -> Result<()> {
    let engine = Engine::cpu();
    let w = [Variable::new(&engine.ones([1000], DType::F32)?)?];
    let (_loss, gradients) = engine.value_and_grad(&w, || w[0].value()?.exp()?.tanh()?.sum())?;
    drop(gradients);
    assert_eq!(engine.memory().bytes, 4004);
    Ok(())
}

#[test]
fn a_very_long_model_runs_and_drops_without_recursion() -> Result<()> {
    let engine = Engine::cpu();
    let x = engine.input([1], DType::F32)?;
    let model = Model::new(&x, &(0..50_000).try_fold(x.clone(), |x, _| x + 1.0)?)?;
    assert_eq!(
        model.predict(&engine.zeros([1, 1], DType::F32)?)?.item()?,
        50_000.0
    );
    Ok(())
}

#[test]
fn a_generator_with_ever_new_shapes_keeps_a_bounded_number_of_plans() -> Result<()> {
    let engine = Engine::cpu();
    let model = Model::sequential(&engine, [OPEN, 1])
        .add(Lstm::new(2))
        .build()?;
    model.compile(Sgd::new(), Loss::MeanSquaredError, [])?;
    let source = engine.clone();
    let data = Data::generator(Some(200), move |step| {
        Ok((
            source.ones([2, 200 - step, 1], DType::F32)?,
            source.zeros([2, 2], DType::F32)?,
        ))
    })?;
    let mut heap = Vec::with_capacity(200);
    let watch = Fit::epochs(1).on(Event::BatchEnd, |_| {
        heap.push(super::heap::bytes());
        Ok(())
    });
    model.fit_data(&data, watch)?;
    assert!(
        heap[199] <= heap[50],
        "the heap grew from {} to {}",
        heap[50],
        heap[199]
    );
    Ok(())
}
