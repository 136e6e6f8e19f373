//! Nothing that a caller passes may panic: every combination of awkward arguments is an error or a
//! result.

use std::panic::{AssertUnwindSafe, catch_unwind};

use nnscript_core::{
    Plan, RandomStream, Reduction, Shape, Spec, Window, Workspace,
    nn::{Apply, Concatenate, Embedding, MultiHeadAttention, Normalization},
    train::{Batch, Batching, Objective, Optimizer, Windows},
};

use super::*;

const COUNTS: [usize; 7] = [0, 1, 2, 3, 1 << (usize::BITS - 2), usize::MAX - 1, OPEN];
const AXES: [isize; 6] = [0, 1, -1, 7, isize::MIN, isize::MAX];
const NUMBERS: [f64; 6] = [0.0, -1.0, 0.5, 1e300, f64::INFINITY, f64::NAN];

/// Tries `$call` with each combination of the values, and notes those that panic.
macro_rules! each {
    (
        $panics:ident, $name:ident in $values:expr $(, $names:ident in $more:expr)*
        => $($call:expr),+
    ) => {
        each!(@ $panics, [$name $(, $names)*], $name in $values $(, $names in $more)* => $($call),+)
    };
    (
        @ $panics:ident, $all:tt, $name:ident in $values:expr $(, $names:ident in $more:expr)*
        => $($call:expr),+
    ) => {
        for $name in $values {
            each!(@ $panics, $all $(, $names in $more)* => $($call),+)
        }
    };
    (@ $panics:ident, [$($name:ident),+] => $($call:expr),+) => {{
        let arguments = ($(&$name,)+);
        $(if catch_unwind(AssertUnwindSafe(|| Ok::<_, Error>($call).map(|_| ()))).is_err() {
            $panics.push(format!("{} with {arguments:?}", stringify!($call)));
        })+
    }};
}

/// An engine on which anything large fails at once, and tensors of every awkward kind.
fn awkward() -> Result<(Engine, Vec<Tensor>)> {
    let engine = Engine::cpu();
    engine.set_memory_limit(Some(1 << 20));
    let mut escaped = None;
    Plan::record(&engine, &[Spec::new([2, 2], DType::F32)?], |inputs| {
        escaped = Some(inputs[0].clone());
        Ok(vec![])
    })?;
    let tensors = vec![
        engine.ones([2, 2], DType::F32)?,
        engine.scalar(f64::NAN)?,
        engine.tensor([2], &[i32::MIN, i32::MAX])?,
        engine.tensor([2], &[true, false])?,
        engine.zeros([0, 2], DType::F32)?,
        engine.zeros([2, 0], DType::I32)?,
        engine.ones([2, 2, 2, 2], DType::F32)?,
        engine.ones([1; 6], DType::U8)?,
        engine.input([2], DType::F32)?,
        engine.input([OPEN, OPEN], DType::I32)?,
        Engine::cpu().ones([2, 2], DType::F32)?,
        Engine::cpu().input([2], DType::F32)?,
        escaped.unwrap(),
    ];
    Ok((engine, tensors))
}

fn small(engine: &Engine) -> Result<Model> {
    let model = Model::sequential(engine, [2]).add(Dense::new(2)).build()?;
    model
        .compile(Sgd::new(), Loss::MeanSquaredError, [])
        .map(|()| model)
}

#[track_caller]
fn assert_none(panics: &[String]) -> Result<()> {
    assert!(
        panics.is_empty(),
        "{} calls panicked:\n{}",
        panics.len(),
        panics.join("\n")
    );
    Ok(())
}

#[test]
fn making_a_tensor_never_panics() -> Result<()> {
    let (engine, _) = awkward()?;
    let mut panics = Vec::new();
    let spec = |shape| Spec {
        shape,
        dtype: DType::F32,
    };
    each!(panics, a in COUNTS, b in COUNTS =>
        engine.tensor([a, b], &[1.0f32])?,
        engine.tensor_from_bytes([a, b], DType::Bool, &[2])?,
        engine.tensor_from_fn([a, b], DType::I32, |_| 1.0)?,
        engine.zeros([a, b], DType::F32)?.to_string(),
        engine.eye(a, DType::F32)?,
        engine.permutation(a)?,
        engine.linspace(0.0, 1.0, a, DType::F32)?,
        engine.input([a, b], DType::F32)?.sum()?,
        Workspace::new(&engine, a)?,
        Shape::new([a, b])?.size(),
        spec(Shape::new([a, b])?).bytes(),
        Variable::zeros(&engine, spec(Shape::new([a, b])?)).value()?,
        Plan::record(&engine, &[spec(Shape::new([a, b])?)], |x| {
            Ok(vec![x[0].exp()?.sum()?])
        })?,
        Initializer::from(nnscript_core::nn::initializers::Orthogonal::new())
            .sample(&engine, [a, b])?,
        RandomStream::new(&engine, a as u64)
            .draw([a, b], Distribution::Integers { low: 0, high: 2 })?
    );
    each!(panics, a in NUMBERS, b in NUMBERS, c in NUMBERS =>
        engine.arange(a, b, c, DType::I32)?,
        engine.linspace(a, b, 3, DType::U8)?,
        engine.full([1], a, DType::Bool)?,
        engine.random([2], Distribution::Uniform { low: a, high: b })?,
        engine.random([2], Distribution::TruncatedNormal { mean: a, stddev: b })?,
        engine.random(
            [2],
            Distribution::Integers {
                low: a as i32,
                high: b as i32,
            },
        )?
    );
    assert_none(&panics)
}

#[test]
fn an_operation_never_panics() -> Result<()> {
    let (engine, tensors) = awkward()?;
    let mut panics = Vec::new();
    each!(panics, t in &tensors =>
        t.item()?,
        t.to_vec::<u8>()?,
        t.to_bytes()?,
        t.to_string(),
        t.flatten()?,
        t.squeeze()?,
        t.transpose()?,
        t.std()?,
        t.max()?,
        Variable::new(t)?,
        Tensor::stack(&[], 0)?,
        Tensor::concatenate(&[], 0)?
    );
    each!(panics, t in &tensors, a in AXES, b in AXES =>
        t.reshape([a, b])?,
        t.reshape_keeping([None, Some(a), Some(b)])?,
        t.permute([a, b])?,
        t.index(a, b)?,
        t.slice(0, a..b)?,
        t.slice(0, a..=b)?,
        t.reduce(Reduction::Max, [a, b], true)?,
        t.moments([a], false)?,
        t.squeeze_axis(a)?,
        t.expand_dims(a)?,
        t.flip(a)?,
        t.argmax(a)?,
        t.cumsum(a)?,
        t.argsort(a)?,
        t.softmax(a)?
    );
    each!(panics, t in &tensors, a in COUNTS, b in COUNTS =>
        t.broadcast_to([a, b])?,
        t.pad([[a, b], [b, a]], 0.0)?,
        t.tile([a, b])?,
        t.one_hot(a)?,
        t.max_pool2d(Window::new([a, a]).strides([b, b]).padding(Padding::Same))?,
        t.conv2d(
            t,
            Window::new([2, 2])
                .strides([a, 1])
                .dilation([b, b])
                .padding(Padding::Same),
        )?
    );
    each!(panics, t in &tensors, u in &tensors =>
        t.add(u)?,
        t.pow(u)?,
        t.equal(u)?,
        t.matmul(u)?,
        t.clip(u, t)?,
        t.select(u, t)?,
        t.take(u, 0)?,
        t.masked(u)?,
        t.with_rows(u, t)?,
        t.softmax_cross_entropy(u)?,
        t.sparse_softmax_cross_entropy(u)?,
        t.conv2d(u, Window::new([2, 2]))?,
        Tensor::stack(&[t.clone(), u.clone()], 0)?,
        Variable::new(t)?.assign(u)?,
        Loss::SparseCategoricalCrossentropy.compute(t, u)?,
        Loss::BinaryCrossentropy.compute(t, u)?,
        engine.value_and_grad(&[Variable::new(t)?], || Ok(u.clone()))?,
        Optimizer::from(Adam::new())
            .build(&engine, &[Variable::new(t)?])?
            .apply(std::slice::from_ref(u))?,
        Plan::record(&engine, &[t.spec()], |x| Ok(vec![x[0].add(u)?, u.clone()]))?
            .run(&mut Workspace::new(&engine, 4096)?, std::slice::from_ref(t))?
            .get(1)?
    );
    assert_none(&panics)
}

#[test]
fn building_a_model_never_panics() -> Result<()> {
    let (engine, tensors) = awkward()?;
    let mut panics = Vec::new();
    let stack = |shape: &[usize], layer: Layer| {
        let model = Model::sequential(&engine, shape).add(layer).build()?;
        Ok::<_, Error>((
            model.summary()?,
            model.count_params(),
            model.snapshot()?,
            model.predictor([&[1], shape].concat())?,
        ))
    };
    each!(panics, a in COUNTS, b in COUNTS =>
        stack(&[a], Dense::new(b).into())?,
        stack(&[a, a], Lstm::new(b).into())?,
        stack(&[2], Embedding::new(a, b).into())?,
        stack(&[4, 4, 2], Conv2D::new(a, b).padding(Padding::Same).into())?,
        stack(&[a, b], Flatten::new().into())?,
        stack(&[a, b, 1], MaxPooling2D::new().pool_size(a).into())?,
        stack(&[a], Reshape::new([b as isize, -1]).into())?,
        Layer::from(MultiHeadAttention::new(a, b))
            .apply_all(&[tensors[6].clone(), tensors[6].clone()], Apply::default())?
    );
    each!(panics, t in &tensors, u in &tensors =>
        Model::new(t, u)?.summary()?,
        Model::empty(&engine).set_input(t)?,
        small(&engine)?.add_loss(t)?,
        small(&engine)?.apply(t)?,
        small(&engine)?.set_weights(&[t.clone(), u.clone()])?,
        Layer::from(Normalization::new()).adapt(t)?,
        Layer::from(Dense::new(1)).apply_all(&[], Apply::default())?,
        Layer::from(Concatenate::new()).apply_all(&[t.clone(), u.clone()], Apply::default())?,
        Layer::from(Lstm::new(2)).apply_all(
            &[tensors[6].index(0, 0)?, t.clone(), u.clone()],
            Apply::default(),
        )?,
        Layer::lambda(&engine, {
            let u = u.clone();
            move |x| Ok(vec![x[0].add(&u)?, u.clone()])
        })
        .apply(t)?,
        Model::sequential(&engine, [2])
            .add(small(u.engine())?)
            .build()?
            .predict(t)?
    );
    assert_none(&panics)
}

#[test]
fn training_never_panics() -> Result<()> {
    let (engine, tensors) = awkward()?;
    let mut panics = Vec::new();
    let model = small(&engine)?;
    let x = &tensors[0];
    let batch =
        |t: &Tensor, u: &Tensor| Batch::new(std::slice::from_ref(t), std::slice::from_ref(u));
    each!(panics, t in &tensors, u in &tensors =>
        model.fit(t, u, Fit::epochs(1))?,
        model.evaluate(t, u)?,
        model.predict(t)?,
        model.train_on_batch(batch(t, u), &[])?,
        model.fit(x, x, Fit::epochs(1).validation_data(Data::new(t, u)?))?,
        model.fit_data(&Data::windows(t, Some(u), Windows::of(1))?, Fit::epochs(1))?,
        model.fit_data(
            &Data::generator(Some(1), {
                let given = batch(t, u);
                move |_| Ok(given.clone())
            })?,
            Fit::epochs(1),
        )?,
        model.train_on_batch(Batch::new(&[], &[]), &[])?,
        small(&engine)?.compile_outputs(Sgd::new(), &[] as &[Objective])?
    );
    each!(panics, a in COUNTS, b in NUMBERS =>
        model.fit(x, x, Fit::epochs(1).batch_size(a).validation_split(b))?,
        model.fit(x, x, Fit::epochs(1).initial_epoch(a).class_weight([(a, b)]))?,
        model.evaluate_data(&Data::new(x, x)?.batched(a, true)?, Batching::default())?,
        model.predict_data(&Data::new(x, x)?, Batching::of(a))?,
        Data::windows(x, None, Windows::of(a))?,
        small(&engine)?.compile(
            Adam::new().learning_rate(b).beta_1(b),
            Loss::MeanSquaredError,
            [],
        )?,
        small(&engine)?.optimizer()?.set_learning_rate(b)?
    );
    assert_none(&panics)
}

#[test]
fn a_tensor_from_another_engine_is_refused_by_name() -> Result<()> {
    let engine = Engine::cpu();
    let foreign = Engine::cpu().ones([2, 2], DType::F32)?;
    let model = small(&engine)?;
    let own = engine.ones([2, 2], DType::F32)?;
    assert_fails(own.matmul(&foreign), "another engine");
    assert_fails(model.predict(&foreign), "another engine");
    assert_fails(model.fit(&own, &foreign, Fit::epochs(1)), "another engine");
    assert_fails(
        model.set_weights(&[foreign.clone(), foreign.index(0, 0)?]),
        "another engine",
    );
    Ok(())
}
