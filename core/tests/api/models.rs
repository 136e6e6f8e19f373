//! Building models, and what their layers and initializers compute.

use nnscript_core::{
    config::Value,
    nn::{
        Conv2DTranspose, Embedding, GaussianNoise, PReLU, RandomFlip, SimpleRnn, SpatialDropout1D,
        initializers::*,
    },
};
use nnscript_nn::binding::{Setting, classes};

use super::*;

#[test]
fn open_sizes_stay_open_through_tensor_operations() -> Result<()> {
    let engine = Engine::cpu();
    let x = engine.input([OPEN, 2], DType::F32)?;
    let centred = x
        .sub(x.reduce(nnscript_core::Reduction::Mean, [1], true)?)?
        .reshape_keeping([None, Some(-1)])?;
    let last = x.index(1, -1)?;
    assert_eq!(
        (centred.shape().to_string(), last.shape().to_string()),
        ("[(), ()]".into(), "[(), 2]".into())
    );
    let model = Model::new(&x, &Tensor::concatenate(&[centred, last], 1)?)?;
    assert_eq!(
        model
            .predict(&engine.tensor([1, 2, 2], &[1, 2, 3, 6])?)?
            .to_vec::<f32>()?,
        [-1.0, -2.0, 1.0, 2.0, 3.0, 6.0]
    );
    assert_eq!(
        model.predict(&engine.ones([70, 5, 2], DType::U8)?)?.shape(),
        [70, 12]
    );

    assert_fails(
        x.add(engine.ones([3], DType::F32)?),
        "the shapes [(), (), 2] and [3]",
    );
    assert_fails(x.item(), "has no values");
    assert_fails(
        model.predict(&engine.ones([70, 5, 3], DType::F32)?),
        "shape [(), (), 2], but got [70, 5, 3]",
    );
    Ok(())
}

#[test]
fn layers_are_named_per_model_and_share_weights_when_reused() -> Result<()> {
    let engine = Engine::cpu();
    let names = |model: &Model| model.layers().iter().map(Layer::name).collect::<Vec<_>>();
    for _ in 0..2 {
        assert_eq!(
            names(&classifier(&engine)?),
            ["dense", "batch_normalization", "dropout", "dense_1"]
        );
    }
    let x = engine.input([2], DType::F32)?;
    let twice = Layer::from(Dense::new(2));
    let scale = Variable::new(&engine.scalar(2.0)?)?;
    let inner = classifier(&engine)?.named("dense");
    let model = Model::new(
        &x,
        &inner
            .apply(&twice.apply(&twice.apply(&x)?)?)?
            .mul(scale.value()?)?,
    )?;
    assert_eq!(names(&model), ["input_layer", "dense_1", "dense"]);
    assert_eq!(model.count_params(), 1 + 6 + inner.count_params());
    assert!(model.weights().contains(&scale) && model.get_layer("dense_1")? == twice);

    let classes: [Layer; 3] = [
        Conv2DTranspose::new(1, 1).into(),
        SimpleRnn::new(1).into(),
        PReLU::new().into(),
    ];
    assert_eq!(
        classes.map(|layer| layer.name()),
        ["conv2d_transpose", "simple_rnn", "p_re_lu"]
    );
    let [a, b, c] = [(); 3].map(|()| Layer::from(Dense::new(2)));
    let branched = Model::joining(
        std::slice::from_ref(&x),
        &[a.apply(&x)?, c.apply(&b.apply(&x)?)?],
    )?;
    assert_eq!(
        names(&branched),
        ["input_layer", "dense_1", "dense", "dense_2"]
    );
    assert!(branched.get_layer("dense")? == a);

    assert_fails(model.get_layer("dens"), "did you mean \"dense\"");
    let clash = Model::sequential(&engine, [2])
        .add(Dense::new(1).named("a"))
        .add(Dense::new(1).named("a"));
    assert_fails(clash.build(), "both named \"a\"");
    assert_fails(
        twice.apply(&engine.ones([1, 3], DType::F32)?),
        "built for inputs like [(), 2], but got [1, 3]",
    );
    Ok(())
}

#[test]
fn models_cannot_contain_themselves_or_nest_without_end() -> Result<()> {
    let engine = Engine::cpu();
    let model = Model::empty(&engine);
    assert_fails(
        model.add(TimeDistributed::new(model.clone())),
        "cannot contain itself",
    );
    let wrap = |inner: Model, _| Model::sequential(&engine, [2]).add(inner).build();
    assert_fails(
        (0..100).try_fold(classifier(&engine)?, wrap),
        "nested at most 32 deep",
    );
    Ok(())
}

#[test]
fn the_summary_has_each_layers_shape_and_size() -> Result<()> {
    let model = Model::sequential(&Engine::cpu(), [28, 28, 1])
        .add(Conv2D::new(32, 3).padding(Padding::Same))
        .add(MaxPooling2D::new())
        .add(BatchNormalization::new())
        .add(Flatten::new())
        .add(Dense::new(10).named("scores"))
        .build()?;
    let summary = model
        .summary()?
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    for row in [
        "max_pooling2d (MaxPooling2D) [(), 14, 14, 32] 0",
        "scores (Dense) [(), 10] 62,730",
        "Total params: 63,178",
        "Non-trainable params: 64",
    ] {
        assert!(summary.contains(row), "{summary}");
    }
    Ok(())
}

#[test]
fn weights_do_not_depend_on_when_they_are_first_used() -> Result<()> {
    let weights = |reversed: bool| {
        let model = classifier(&Engine::cpu())?;
        if reversed {
            model.engine().permutation(5)?;
            model
                .weights()
                .iter()
                .rev()
                .try_for_each(|weight| weight.value().map(drop))?;
        }
        numbers(&model.get_weights()?)
    };
    assert_eq!(weights(false)?, weights(true)?);
    Ok(())
}

#[test]
fn initializers_have_keras_statistics() -> Result<()> {
    let engine = Engine::cpu();
    let fan_in = 9.0 * 40.0;
    let fan_out = 9.0 * 200.0;
    // Each with its variance, and its largest value in standard deviations.
    let uniform = 3f64.sqrt();
    let truncated = 2.0 / 0.879_625_66;
    let cases: [(Initializer, f64, f64); 10] = [
        (
            VarianceScaling::new()
                .scale(3.0)
                .mode(Fan::Out)
                .distribution(Spread::Uniform)
                .into(),
            3.0 / fan_out,
            uniform,
        ),
        (
            VarianceScaling::new().mode(Fan::Average).into(),
            2.0 / (fan_in + fan_out),
            truncated,
        ),
        (
            TruncatedNormal::new().stddev(truncated / 2.0).into(),
            1.0,
            truncated,
        ),
        (
            GlorotUniform::new().into(),
            2.0 / (fan_in + fan_out),
            uniform,
        ),
        (
            GlorotNormal::new().into(),
            2.0 / (fan_in + fan_out),
            truncated,
        ),
        (HeUniform::new().into(), 2.0 / fan_in, uniform),
        (HeNormal::new().into(), 2.0 / fan_in, truncated),
        (LecunUniform::new().into(), 1.0 / fan_in, uniform),
        (LecunNormal::new().into(), 1.0 / fan_in, truncated),
        (RandomUniform::new().into(), 0.01 / 12.0, uniform),
    ];
    for (initializer, variance, largest) in cases {
        let scaled = initializer
            .sample(&engine, [3, 3, 40, 200])?
            .div(variance.sqrt())?;
        assert_near(
            &numbers(&[scaled.mean()?, scaled.std()?, scaled.abs()?.max()?])?,
            &[0.0, 1.0, largest as f32],
            0.015,
        );
    }
    let normal = Initializer::from(RandomNormal::new().mean(1.0)).sample(&engine, [72_000])?;
    assert_near(
        &numbers(&[normal.mean()?, normal.std()?])?,
        &[1.0, 0.05],
        0.001,
    );
    assert_eq!(
        Initializer::from(Identity::new().gain(2.0))
            .sample(&engine, [2, 3])?
            .to_vec::<u8>()?,
        [2, 0, 0, 0, 2, 0]
    );
    let seeded = Initializer::from(HeNormal::new().seed(7));
    assert_eq!(
        numbers(&[seeded.sample(&engine, [9])?])?,
        numbers(&[seeded.sample(&engine, [9])?])?
    );

    for shape in [[5, 20], [20, 5], [5, 5]] {
        let q = Initializer::from(Orthogonal::new().gain(2.0)).sample(&engine, shape)?;
        let q = if shape[0] > 5 { q.transpose()? } else { q };
        assert_near(
            &numbers(&[q.matmul(&q.transpose()?)?])?,
            &numbers(&[engine.eye(5, DType::F32)?.mul(4)?])?,
            1e-5,
        );
    }
    let lstm = Model::sequential(&engine, [3, 1])
        .add(Lstm::new(2))
        .build()?;
    assert_eq!(
        lstm.get_weights()?[2].to_vec::<u8>()?,
        [0, 0, 1, 1, 0, 0, 0, 0]
    );
    Ok(())
}

#[test]
fn dropout_draws_a_new_mask_each_time_and_only_in_training() -> Result<()> {
    let x = Engine::cpu().ones([100, 100], DType::F32)?;
    let layer = Layer::from(Dropout::new(0.25));
    let first = layer.apply_in_mode(&x, true)?;
    let second = layer.apply_in_mode(&x, true)?;
    let shares = [
        first.equal(0)?.mean()?,
        first.mean()?,
        first.equal(&second)?.mean()?,
        layer.apply(&x)?.min()?,
    ];
    assert_near(&numbers(&shares)?, &[0.25, 1.0, 0.625, 1.0], 0.02);
    Ok(())
}

#[test]
fn a_layer_over_sequences_of_sequences_heeds_their_padding() -> Result<()> {
    let engine = Engine::cpu();
    let words = Layer::from(Embedding::new(9, 3).mask_zero(true));
    let sentence = Layer::from(Lstm::new(2));
    let document = Layer::from(Lstm::new(2));
    let model = Model::sequential(&engine, [3, 3])
        .add(&words)
        .add(TimeDistributed::new(
            Dense::new(3)
                .use_bias(false)
                .kernel_initializer(Identity::new()),
        ))
        .add(TimeDistributed::new(sentence.clone()))
        .add(&document)
        .build()?;
    let padded = model.predict(&engine.tensor([1, 3, 3], &[4, 5, 0, 6, 0, 0, 0, 0, 0])?)?;

    let read = |ids: &[i32]| sentence.apply(&words.apply(&engine.tensor([1, ids.len()], ids)?)?);
    let bare = document.apply(&Tensor::stack(&[read(&[4, 5])?, read(&[6])?], 1)?)?;
    assert_near(&padded.to_vec()?, &bare.to_vec()?, 1e-7);
    Ok(())
}

#[test]
fn options_are_matched_loosely_and_never_ignored() -> Result<()> {
    let create = |class: &str, positional, name: &str, value| {
        classes()
            .find(|known| known.name == class)
            .unwrap()
            .create(positional, vec![(name.into(), value)])
    };
    let four = || vec![Value::Int(4)];
    Layer::from_value(&create(
        "Dense",
        four(),
        "kernelInitializer",
        Value::Text("heNormal".into()),
    )?)?;
    assert_fails(
        create("Dense", four(), "activaton", Value::None),
        "did you mean \"activation\"",
    );
    assert_fails(
        create("Dense", four(), "activation", Value::Text("rleu".into())),
        "did you mean \"relu\"",
    );
    assert_fails(
        create("Dense", four(), "units", Value::Int(4)),
        "given units twice",
    );
    assert_fails(
        create("Dense", vec![], "units", Value::Float(1.5)),
        "Dense's units: expected a whole number",
    );
    assert_fails(
        create("Dense", vec![], "use_bias", Value::Bool(true)),
        "needs a value for units",
    );
    assert_fails(
        create("Dense", four(), "lora_rank", Value::Int(1)),
        "is not implemented",
    );
    assert_fails(
        create("Adam", vec![], "lr", Value::Int(-1)),
        "learning_rate must be at least 0",
    );
    assert_fails(
        Model::sequential(&Engine::cpu(), [2])
            .add(Dropout::new(1.0))
            .build(),
        "rate must be at least 0 and below 1",
    );
    Ok(())
}

#[test]
fn tensors_print_as_numpy_abbreviates() -> Result<()> {
    let engine = Engine::cpu();
    assert_eq!(
        engine
            .tensor([2, 2], &[1.0f32, -2.5, 0.1, 4.0])?
            .to_string(),
        "[[ 1.0, -2.5],\n [ 0.1,  4.0]]"
    );
    assert_eq!(
        engine.arange(0.0, 2000.0, 1.0, DType::I32)?.to_string(),
        "[   0,    1,    2, ..., 1997, 1998, 1999]"
    );
    assert_eq!(engine.scalar(2e-9)?.to_string(), "2.0000e-9");
    Ok(())
}

#[test]
fn what_is_computed_from_a_variable_before_it_meets_the_input_still_learns() -> Result<()> {
    let engine = Engine::cpu();
    let x = engine.input([1], DType::F32)?;
    let w = Variable::new(&engine.scalar(1.0)?)?;
    let model = Model::new(&x, &x.mul(w.value()?.mul(3.0)?.square()?)?)?;
    w.assign(&engine.scalar(2.0)?)?;
    assert_eq!(
        (
            model.predict(&engine.ones([1, 1], DType::F32)?)?.item()?,
            model.count_params()
        ),
        (36.0, 1)
    );

    let positions = engine.tensor([1], &[0])?;
    let table = Layer::from(Embedding::new(2, 1));
    assert_fails(
        x.add(table.apply(&positions)?),
        "compute it inside a Lambda",
    );
    x.add(table.apply(&positions)?.stop_gradient()?)?;
    let inside = Layer::lambda(&engine, move |x| {
        Ok(vec![x[0].add(table.apply(&positions.add(1)?)?)?])
    });
    assert_eq!(Model::new(&x, &inside.apply(&x)?)?.count_params(), 2);
    Ok(())
}

#[test]
fn a_custom_layer_is_called_once_and_draws_new_numbers_at_every_batch_size() -> Result<()> {
    let engine = Engine::cpu();
    let calls = std::rc::Rc::new(std::cell::Cell::new(0));
    let count = calls.clone();
    let noise = Distribution::Normal {
        mean: 0.0,
        stddev: 1.0,
    };
    let layer = Layer::lambda(&engine, move |x| {
        count.update(|calls| calls + 1);
        let each = x[0].engine().random(x[0].shape(), noise)?;
        let shared = x[0].engine().random([1], noise)?;
        Ok(vec![Tensor::concatenate(&[each, x[0].add(shared)?], 1)?])
    });
    let model = Model::sequential(&engine, [1]).add(layer).build()?;
    let [first, second] = [1, 3].map(|rows| {
        model
            .predict(&engine.zeros([rows, 1], DType::F32)?)?
            .to_vec::<f32>()
    });
    let first = first?;
    let second = second?;
    assert!(
        first[0] != second[0]
            && first[1] != second[1]
            && second[0] != second[2]
            && second[1] == second[3]
    );
    assert_eq!(
        (calls.get(), std::rc::Rc::strong_count(&calls)),
        (1, 1),
        "the closure is called once and let go"
    );
    Ok(())
}

#[test]
fn noise_layers_act_as_documented_and_only_in_training() -> Result<()> {
    let engine = Engine::cpu();
    let run = |layer: Layer, x: &Tensor| {
        assert_eq!(
            numbers(&[layer.apply_in_mode(x, false)?])?,
            x.to_vec::<f32>()?
        );
        layer.apply_in_mode(x, true)
    };
    let ones = engine.ones([2000, 3, 2], DType::F32)?;
    let noisy = run(GaussianNoise::new(0.5).into(), &ones)?;
    let dropped = run(SpatialDropout1D::new(0.25).into(), &ones)?;
    let along_steps = dropped
        .reduce(nnscript_core::Reduction::Variance, [1], false)?
        .max()?;
    assert_near(
        &numbers(&[
            noisy.mean()?,
            noisy.std()?,
            dropped.equal(0)?.mean()?,
            along_steps,
        ])?,
        &[1.0, 0.5, 0.25, 0.0],
        0.025,
    );
    let corners = engine
        .tensor([1, 2, 2, 1], &[0, 1, 2, 3])?
        .tile([2000, 1, 1, 1])?;
    let first_pixels = run(RandomFlip::new().into(), &corners)?
        .reshape([-1, 4])?
        .index(1, 0)?;
    assert_near(
        &numbers(&[first_pixels.one_hot(4)?.reduce(
            nnscript_core::Reduction::Mean,
            [0],
            false,
        )?])?,
        &[0.25; 4],
        0.035,
    );
    Ok(())
}
