//! Models as plain data, and back.

use nnscript_core::{
    ErrorKind, Reduction, Window,
    config::Value,
    nn::{
        Apply, Bidirectional, Embedding, Gru, MultiHeadAttention, Normalization, Saved,
        regularizers::L2,
    },
    train::{AdamW, Batch, Batching, Objective, metrics::R2Score, schedules::CosineDecay},
};

use nnscript_engine::ext::TensorExt;

use super::*;

/// Every operation that a graph can hold.
fn every_operation(x: &Tensor, w: &Tensor) -> Result<Tensor> {
    let engine = x.engine();
    let ids = x.argmax(-1)?;
    let images = x.reshape([-1, 2, 2, 1])?.conv2d(
        &w.reshape([2, 2, 1, 4])?,
        Window::new([2, 2]).padding(Padding::Same),
    )?;
    let parts = [
        images
            .max_pool2d(Window::new([2, 2]))?
            .reshape_keeping([None, Some(4)])?,
        x.matmul(&w.transpose()?)?
            .softmax(-1)?
            .cumsum(1)?
            .flip(1)?
            .sort(1)?,
        x.slice(1, 1..)?
            .pad([[0, 0], [1, 0]], f64::NEG_INFINITY)?
            .maximum(-1)?
            .log_softmax(1)?,
        ids.one_hot(4)?
            .greater(0.5)?
            .select(w.lookup(&ids)?, 2)?
            .astype(DType::BF16)?,
        x.moments([1], true)?
            .1
            .broadcast_to([OPEN, 4])?
            .add(w.rows_at(&engine.scalar(1.0)?, 1)?)?,
        x.softmax_cross_entropy(&x.abs()?)?
            .add(x.sparse_softmax_cross_entropy(&ids)?)?
            .expand_dims(1)?
            .add(engine.ones([OPEN, 4], DType::F32)?)?,
        x.take(&engine.tensor([4], &[3, -1, 0, 0])?, 1)?
            .stop_gradient()?,
    ];
    Tensor::stack(&parts, 1)?.reduce(Reduction::Mean, [1], false)
}

/// Two inputs and two outputs, with shared, nested, frozen, random and custom parts, trained a
/// little.
fn elaborate(engine: &Engine) -> Result<(Model, Data)> {
    let tokens = engine.input([OPEN], DType::I32)?;
    let row = engine.input([2], DType::F32)?;
    let words = Layer::from(
        Embedding::new(5, 4)
            .mask_zero(true)
            .embeddings_regularizer(L2::new()),
    )
    .apply(&tokens)?;
    let mut causal = Apply::default();
    causal.use_causal_mask = true;
    let attended = Layer::from(MultiHeadAttention::new(2, 3).dropout(0.1))
        .apply_all(&[words.clone(), words], causal)?;
    let summary = Layer::from(Bidirectional::new(Gru::new(2))).apply(&attended[0])?;

    let scale = Layer::from(Normalization::new());
    let shared = Dense::new(4).named("shared");
    let (x, _) = quadrants(engine, 9)?;
    scale.adapt(&x)?;
    let inner = classifier(engine)?;
    inner.layers()[0].set_trainable(false);
    let w = Variable::new(&engine.random(
        [4, 4],
        Distribution::Normal {
            mean: 0.0,
            stddev: 1.0,
        },
    )?)?;
    let custom = Layer::lambda(engine, move |x| {
        Ok(vec![every_operation(&x[0], &w.value()?)?])
    });
    let first = shared.apply(&custom.apply(&shared.apply(&summary)?)?)?;
    let second = inner
        .apply(&scale.apply(&row)?)?
        .matmul(&shared.weights()[0].value()?.transpose()?)?;

    let model = Model::joining(&[tokens, row], &[first, second.clone()])?;
    model.add_loss(
        &second
            .mul(engine.random(
                [OPEN, 4],
                Distribution::Uniform {
                    low: 0.0,
                    high: 0.1,
                },
            )?)?
            .mean()?,
    )?;
    let mut objectives = [
        Objective::new(Loss::Huber.delta(0.5)),
        Objective::new(Loss::custom(|y, outputs| outputs.sub(y)?.pow(4))),
    ];
    (objectives[0].weight, objectives[1].metrics) = (
        0.3,
        vec![
            R2Score::new().into(),
            Metric::custom("gap", |y, outputs| outputs.sub(y)?.abs()),
        ],
    );
    model.compile_outputs(
        AdamW::new()
            .learning_rate(CosineDecay::new(0.05, 20.0))
            .clipnorm(1.0),
        &objectives,
    )?;
    model.set_metadata(Value::List(vec![Value::Text("classes".into())]))?;

    let ids = engine.random([9, 6], Distribution::Integers { low: 0, high: 5 })?;
    let y = x.tile([1, 2])?;
    let data = Data::rows(Batch::new(&[ids, x], &[y.clone(), y]))?.batched(5, false)?;
    model.fit_data(&data, Fit::epochs(2))?;
    Ok((model, data))
}

#[test]
fn a_loaded_model_predicts_and_goes_on_training_to_the_same_bits() -> Result<()> {
    let engine = Engine::cpu();
    let (model, data) = elaborate(&engine)?;
    let loaded = Model::from_saved(&engine, model.to_saved()?)?;
    assert_eq!(
        format!("{:?}", loaded.to_saved()?),
        format!("{:?}", model.to_saved()?)
    );
    let outcome = |model: &Model| {
        let predictions = numbers(&model.predict_data(&data, Batching::default())?)?;
        Ok::<_, Error>((
            predictions,
            model.fit_data(&data, Fit::epochs(2))?,
            numbers(&model.get_weights()?)?,
            model.summary()?,
        ))
    };
    assert_eq!(outcome(&loaded)?, outcome(&model)?);
    drop((model, loaded, data));
    assert_eq!(engine.memory().bytes, 0);
    Ok(())
}

/// Replaces the value numbered `target`, counting parents first.
fn damage(value: &mut Value, target: &mut usize, replacement: &Value) -> bool {
    if *target == 0 {
        *value = replacement.clone();
        return true;
    }
    *target -= 1;
    match value {
        Value::List(items) => items
            .iter_mut()
            .any(|item| damage(item, target, replacement)),
        Value::Map(entries) => entries
            .iter_mut()
            .any(|(_, item)| damage(item, target, replacement)),
        _ => false,
    }
}

#[test]
fn damage_to_any_part_of_a_stored_model_is_an_error_or_harmless_and_never_a_panic() -> Result<()> {
    let engine = Engine::cpu();
    let saved = elaborate(&engine)?.0.to_saved()?;
    let replacements = [
        Value::None,
        Value::Int(0),
        Value::Int(7),
        Value::Int(i64::MAX),
        Value::List(vec![]),
    ];
    let mut refused = 0;
    for place in 0.. {
        let mut config = saved.config.clone();
        let replacement = &replacements[place % replacements.len()];
        if !damage(&mut config, &mut { place }, replacement) {
            break;
        }
        if let Err(error) = Model::from_saved(
            &engine,
            Saved {
                config,
                tensors: saved.tensors.clone(),
            },
        ) {
            assert_eq!(error.kind(), ErrorKind::File, "{error}");
            refused += 1;
        }
    }
    assert!(refused > 500, "only {refused} were refused");
    Ok(())
}
