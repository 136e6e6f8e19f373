//! Random whole models at realistic sizes, which meet the kernels in the combinations that users
//! do.
//!
//! Each is trained for one full batch and a short one. `fit` must give the bits of eager execution
//! at any thread count. The portable kernels, which tile differently, and mixed precision must come
//! close.

use nnscript_engine::{DType, Engine, Padding, Result, Tensor, testing::*};
use nnscript_nn::{
    nn::*,
    train::{Adam, Batch, Batching, Data, Fit, Loss, Optimizer, Precision, RmsProp, Sgd},
};

/// How many models a run trains, unless `NNSCRIPT_MODELS` gives other seeds, such as `17..18`.
const MODELS: u64 = 200;

/// The most elements in one sample's activations, which bounds the time and memory of a model.
const MAX_ACTIVATIONS: usize = 1 << 20;

/// A model as it grows, layer by layer.
struct Stack {
    rng: Rng,
    input: Tensor,
    output: Tensor,
    /// It has no ReLU and no max pooling, so rounding cannot make its gradients jump.
    is_smooth: bool,
    /// The layers so far, for the message of a failure.
    description: String,
}

impl Stack {
    fn new(engine: &Engine, mut rng: Rng, shape: &[usize], dtype: DType) -> Result<Self> {
        let input = engine.input(shape, dtype)?;
        let is_smooth = rng.below(3) == 0;
        Ok(Self {
            rng,
            output: input.clone(),
            input,
            is_smooth,
            description: format!("{shape:?}"),
        })
    }

    fn add(&mut self, layer: impl Into<Layer>) -> Result<()> {
        self.add_with(layer, &[])
    }

    /// For a layer that takes `others` after the latest output.
    fn add_with(&mut self, layer: impl Into<Layer>, others: &[Tensor]) -> Result<()> {
        let layer = layer.into();
        let inputs = [core::slice::from_ref(&self.output), others].concat();
        self.output = layer.apply_all(&inputs, Apply::default())?.remove(0);
        self.description += &format!(" -> {} {:?}", layer.class_name(), &self.output.shape()[1..]);
        Ok(())
    }

    fn size(&self, axis: usize) -> usize {
        self.output.shape()[axis]
    }

    fn activation(&mut self) -> Activation {
        use Activation::*;
        self.rng.pick(if self.is_smooth {
            &[Tanh, Gelu, Linear]
        } else {
            &[Relu, Relu, Relu, Gelu]
        })
    }

    /// Half are powers of two, as people choose them.
    fn width(&mut self, low: usize, high: usize) -> usize {
        let width = self.rng.size(low, high);
        if self.rng.flip() {
            1 << width.ilog2()
        } else {
            width
        }
    }
}

fn convnet(engine: &Engine, mut rng: Rng) -> Result<(Stack, usize)> {
    let height = rng.size(100, 300);
    let width = if rng.flip() {
        height
    } else {
        rng.size(100, 300)
    };
    let channels = rng.pick(&[1, 3, 3]);
    let batch = rng.size(2, 12);
    let mut stack = Stack::new(engine, rng, &[height, width, channels], DType::F32)?;
    for _ in 0..stack.rng.size(2, 6) {
        add_convolution(&mut stack)?;
        let can_shrink = stack.size(1).min(stack.size(2)) >= 12;
        match stack.rng.below(6) {
            0..=2 if can_shrink && stack.is_smooth => stack.add(AveragePooling2D::new())?,
            0..=2 if can_shrink => stack.add(MaxPooling2D::new())?,
            3 if can_shrink && !stack.is_smooth => stack.add(
                MaxPooling2D::new()
                    .pool_size(3)
                    .strides(2)
                    .padding(Padding::Same),
            )?,
            4 => stack.add(BatchNormalization::new())?,
            _ => {}
        }
    }
    if stack.size(1) * stack.size(2) * stack.size(3) < MAX_ACTIVATIONS / 8 {
        stack.add(Flatten::new())?;
    } else {
        stack.add(GlobalAveragePooling2D::new())?;
    }
    Ok((stack, batch))
}

fn add_convolution(stack: &mut Stack) -> Result<()> {
    let pixels = stack.size(1) * stack.size(2);
    let filters = stack.width(12, 128).min(MAX_ACTIVATIONS / pixels).max(1);
    let activation = stack.activation();
    let size = stack.rng.pick(&[1, 2, 3, 3, 3, 3, 3, 5]);
    let (stride, dilation) = stack.rng.pick(&[
        (1, 1),
        (1, 1),
        (1, 1),
        (1, 1),
        (2, 1),
        (3, 1),
        (1, 2),
        (1, 6),
    ]);
    let fits = stack.size(1).min(stack.size(2)) > size * dilation;
    let padding = if fits && stack.rng.flip() {
        Padding::Valid
    } else {
        Padding::Same
    };
    let plain = Conv2D::new(filters, size).activation(activation);
    match stack.rng.below(9) {
        0 => stack.add(
            SeparableConv2D::new(filters, size)
                .strides(stride)
                .dilation_rate(dilation)
                .padding(padding)
                .activation(activation),
        ),
        1 => stack.add(
            DepthwiseConv2D::new(size)
                .strides(stride)
                .dilation_rate(dilation)
                .padding(padding),
        ),
        2 | 3 => {
            let stride = if 4 * pixels * filters <= MAX_ACTIVATIONS {
                stack.rng.size(1, 2)
            } else {
                1
            };
            stack.add(
                Conv2DTranspose::new(filters, size)
                    .strides(stride)
                    .padding(padding)
                    .activation(activation),
            )
        }
        4 => {
            let shortcut = stack.output.clone();
            stack.add(plain.padding(Padding::Same))?;
            stack.add(Conv2D::new(shortcut.shape()[3], 3).padding(Padding::Same))?;
            stack.add_with(Add::new(), &[shortcut])
        }
        _ => stack.add(
            plain
                .strides(stride)
                .dilation_rate(dilation)
                .padding(padding),
        ),
    }
}

fn perceptron(engine: &Engine, mut rng: Rng) -> Result<(Stack, usize)> {
    let features = rng.size(10, 4000);
    let batch = rng.size(8, 2048);
    let mut stack = Stack::new(engine, rng, &[features], DType::F32)?;
    for _ in 0..stack.rng.size(1, 4) {
        let units = stack.width(32, 2500);
        let activation = stack.activation();
        stack.add(Dense::new(units).activation(activation))?;
        match stack.rng.below(5) {
            0 => stack.add(BatchNormalization::new())?,
            1 => stack.add(LayerNormalization::new())?,
            2 => stack.add(Dropout::new(0.2))?,
            _ => {}
        }
    }
    Ok((stack, batch))
}

/// Token ids are below this.
const VOCABULARY: usize = 5000;

/// Sequences of measurements, or of embedded tokens.
fn sequences(engine: &Engine, mut rng: Rng, has_mask: bool) -> Result<Stack> {
    let steps = rng.size(20, 300);
    let features = rng.size(8, 200);
    if rng.flip() {
        return Stack::new(engine, rng, &[steps, features], DType::F32);
    }
    let mut stack = Stack::new(engine, rng, &[steps], DType::I32)?;
    stack.add(Embedding::new(VOCABULARY, features).mask_zero(has_mask))?;
    Ok(stack)
}

fn recurrent(engine: &Engine, mut rng: Rng) -> Result<(Stack, usize)> {
    let batch = rng.size(4, 130);
    let starts_with_convolution = rng.below(3) == 0;
    let mut stack = sequences(engine, rng, !starts_with_convolution)?;
    if starts_with_convolution {
        let filters = stack.width(16, 128);
        let dilation = stack.width(1, 64);
        stack.add(
            Conv1D::new(filters, 3)
                .dilation_rate(dilation)
                .padding(Padding::Causal),
        )?;
    }
    for layers_left in (0..stack.rng.size(1, 2)).rev() {
        let units = stack.width(16, 400);
        let is_stacked = layers_left > 0;
        let layer: Layer = match stack.rng.below(5) {
            0 => SimpleRnn::new(units).return_sequences(is_stacked).into(),
            1 | 2 => Gru::new(units).return_sequences(is_stacked).into(),
            _ => Lstm::new(units).return_sequences(is_stacked).into(),
        };
        if stack.rng.below(3) == 0 {
            stack.add(Bidirectional::new(layer))?;
        } else {
            stack.add(layer)?;
        }
    }
    Ok((stack, batch))
}

fn transformer(engine: &Engine, mut rng: Rng) -> Result<(Stack, usize)> {
    let batch = rng.size(2, 32);
    let mut stack = sequences(engine, rng, true)?;
    for _ in 0..stack.rng.size(1, 2) {
        let heads = stack.rng.size(1, 8);
        let key_dim = stack.width(8, 80);
        let hidden = stack.width(64, 1024);
        let activation = stack.activation();
        let shortcut = [stack.output.clone()];
        stack.add_with(MultiHeadAttention::new(heads, key_dim), &shortcut)?;
        stack.add_with(Add::new(), &shortcut)?;
        stack.add(LayerNormalization::new())?;
        stack.add(Dense::new(hidden).activation(activation))?;
        stack.add(Dense::new(shortcut[0].shape()[2]))?;
    }
    stack.add(GlobalAveragePooling1D::new())?;
    Ok((stack, batch))
}

/// One seed's model with its data, which are the same on every engine.
struct Problem {
    model: Model,
    optimizer: Optimizer,
    loss: Loss,
    x: Tensor,
    y: Tensor,
    batch: usize,
    is_smooth: bool,
    description: String,
}

/// What training came to.
#[derive(PartialEq)]
struct Outcome {
    /// For the first batch, before training.
    predictions: Vec<f64>,
    /// How far each trainable weight moved.
    changes: Vec<Vec<f64>>,
}

impl Problem {
    fn new(engine: &Engine, seed: u64) -> Result<Self> {
        engine.set_seed(seed);
        let mut rng = Rng::new(seed);
        let family = rng.pick(&[
            convnet,
            convnet,
            convnet,
            perceptron,
            recurrent,
            transformer,
        ]);
        let (mut stack, batch) = family(engine, rng)?;
        let classes = stack.rng.size(2, 100);
        stack.add(Dense::new(classes))?;
        let Stack {
            mut rng,
            input,
            output,
            is_smooth,
            description,
        } = stack;

        let rows = batch + 1 + rng.below(batch - 1);
        let shape = [&[rows], &input.shape()[1..]].concat();
        let x = match input.dtype() {
            // A tenth of the tokens are padding.
            DType::I32 => engine.tensor_from_fn(shape, DType::I32, |_| {
                (rng.below(VOCABULARY) * rng.below(10).min(1)) as f64
            })?,
            _ => rng.tensor(engine, &shape),
        };
        let (loss, y) = if rng.flip() {
            let labels =
                engine.tensor_from_fn([rows], DType::I32, |_| rng.below(classes) as f64)?;
            (
                Loss::SparseCategoricalCrossentropy.from_logits(true),
                labels,
            )
        } else {
            (Loss::MeanSquaredError, rng.tensor(engine, &[rows, classes]))
        };
        // With the usual tiny epsilon, a gradient that is only rounding would take a full step.
        let optimizer: Optimizer = match rng.below(3) {
            0 => Sgd::new().learning_rate(1e-3).momentum(0.9).into(),
            1 => RmsProp::new().learning_rate(1e-3).epsilon(1.0).into(),
            _ => Adam::new().learning_rate(1e-3).epsilon(0.03).into(),
        };
        let description = format!("{description}, {rows} rows in batches of {batch}");
        Ok(Self {
            model: Model::new(&input, &output)?,
            optimizer,
            loss,
            x,
            y,
            batch,
            is_smooth,
            description,
        })
    }

    fn weights(&self) -> Result<Vec<Vec<f64>>> {
        self.model
            .trainable_weights()
            .iter()
            .map(|weight| weight.value()?.to_f64_vec())
            .collect()
    }

    fn outcome(&self, predictions: &Tensor, train: impl FnOnce() -> Result<()>) -> Result<Outcome> {
        let before = self.weights()?;
        train()?;
        let mut changes = self.weights()?;
        for (change, before) in changes.iter_mut().flatten().zip(before.iter().flatten()) {
            *change -= before;
        }
        Ok(Outcome {
            predictions: values(predictions),
            changes,
        })
    }

    fn first_batch(&self) -> Result<Tensor> {
        self.x.slice(0, ..self.batch as isize)
    }

    fn planned(&self, precision: Precision) -> Result<Outcome> {
        self.model
            .compile(self.optimizer.clone(), self.loss.clone(), [])?;
        self.model.set_precision(precision)?;
        let options = Fit::epochs(1).batch_size(self.batch).shuffle(false);
        // In one batch, as `eager` has it. A last batch of a few rows would be summed in another order.
        let first = Data::rows(Batch::new(&[self.first_batch()?], &[]))?;
        let predictions = self.model.predict_data(&first, Batching::of(self.batch))?;
        self.outcome(&predictions[0], || {
            self.model.fit(&self.x, &self.y, options).map(drop)
        })
    }

    fn eager(&self) -> Result<Outcome> {
        let engine = self.model.engine();
        let weights = self.model.trainable_weights();
        let optimizer = self.optimizer.build(engine, &weights)?;
        let batch = self.batch as isize;
        self.outcome(&self.model.apply(&self.first_batch()?)?, || {
            for rows in [0..batch, batch..self.x.shape()[0] as isize] {
                let x = self.x.slice(0, rows.clone())?;
                let y = self.y.slice(0, rows)?;
                let loss = || self.loss.compute(&y, &self.model.apply_in_mode(&x, true)?);
                optimizer.apply(&engine.value_and_grad(&weights, loss)?.1)?;
            }
            Ok(())
        })
    }
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

impl Outcome {
    /// Tolerances are relative: to the largest prediction, and to the norm of all the changes.
    #[track_caller]
    fn assert_near(&self, expected: &Self, of_predictions: f64, of_changes: f64, what: &str) {
        let size = norm(expected.changes.iter().flatten().copied());
        let pairs = self
            .changes
            .iter()
            .flatten()
            .zip(expected.changes.iter().flatten());
        let error = norm(pairs.map(|(actual, expected)| actual - expected));
        assert_within(
            &self.predictions,
            &expected.predictions,
            of_predictions * largest(&expected.predictions),
            what,
        );
        assert!(
            size > 0.0 && error <= of_changes * size,
            "{what}: changes of norm {size} are off by {error}"
        );
    }
}

fn check(seed: u64, is_smooth: bool) -> Result<()> {
    let problem = |isa, threads| Problem::new(&guarded(isa, threads), seed);
    let isa = Isa::detect();
    let threads = [2, 3, 8, 16][seed as usize % 4];
    let planned = problem(isa, 1)?.planned(Precision::Float32)?;
    assert!(
        planned == problem(isa, threads)?.planned(Precision::Float32)?,
        "{threads} threads give other bits"
    );
    assert!(
        planned == problem(isa, threads)?.eager()?,
        "eager execution gives other bits"
    );

    // Where the rounding differs, so do a few signs of ReLUs and winners of pools, and each changes
    // a gradient.
    let portable = problem(Isa::Portable, 1)?.eager()?;
    planned.assert_near(
        &portable,
        1e-4,
        if is_smooth { 1e-3 } else { 2e-2 },
        "against the portable kernels",
    );

    let mixed = problem(isa, 1)?.planned(Precision::MixedBfloat16)?;
    let is_same = mixed == problem(isa, threads)?.planned(Precision::MixedBfloat16)?;
    assert!(
        is_same,
        "{threads} threads give other bits in mixed precision"
    );
    mixed.assert_near(
        &planned,
        5e-2,
        if is_smooth { 5e-2 } else { 0.25 },
        "mixed precision against float32",
    );
    Ok(())
}

fn seeds() -> impl Iterator<Item = u64> {
    let Ok(range) = std::env::var("NNSCRIPT_MODELS") else {
        return 0..MODELS;
    };
    let (first, end) = range
        .split_once("..")
        .expect("the seeds are a range, such as 17..18");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
#[ignore = "it takes about ten minutes; `.ci/slow/models` runs it"]
fn random_models_train_as_eager_execution_does() -> Result<()> {
    let wrapped = std::panic::catch_unwind(|| std::hint::black_box(0usize) - 1);
    assert!(
        wrapped.is_err(),
        "overflow checks are off: use `--profile checked` instead of `--release`"
    );
    for seed in seeds() {
        let Problem {
            description,
            is_smooth,
            ..
        } = Problem::new(&engine(), seed)?;
        let name = format!("model {seed}: {description}");
        println!("{name}");
        with_time_limit(&name, || check(seed, is_smooth).unwrap());
    }
    Ok(())
}
