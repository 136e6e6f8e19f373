// Optimizers, schedules, initializers, activations, constraints and metrics as functions.
let x = random_normal([64, 3]);
let y = x.sum(1);
let trained = |optimizer, options| {
    set_seed(3);
    let model = Sequential([Input([3]), Dense(5, options), Dense(1)]);
    model.compile(optimizer, "mse");
    model.save("fresh.safetensors");
    model.fit(x, y, #{ epochs: 2, shuffle: false, verbose: 0 });
    let loaded = load_model("fresh.safetensors");
    loaded.fit(x, y, #{ epochs: 2, shuffle: false, verbose: 0 });
    assert_close(loaded.predict(x), model.predict(x), #{ atol: 0, rtol: 0 });
    model.predict(x)
};
let adam = |w, g, slots, rate, step| {
    let m = 0.9 * slots[0] + 0.1 * g;
    let v = 0.999 * slots[1] + 0.001 * g * g;
    [w - rate * sqrt(1 - 0.999 ** step) / (1 - 0.9 ** step) * m / (sqrt(v) + 1e-7), [m, v]]
};
let pairs = [
    [Adam(0.01, #{ clipnorm: 1 }), #{}, Optimizer(adam, #{ slots: 2, learning_rate: 0.01, clipnorm: 1 }), #{}],
    [SGD(ExponentialDecay(0.1, 2, 0.5)), #{}, SGD(|step| 0.1 * 0.5 ** (step / 2)), #{}],
    [SGD(), #{ activation: "swish" }, SGD(), #{ activation: |t| t * t.sigmoid() }],
    [SGD(), #{ kernel_initializer: Constant(0.3) }, SGD(), #{ kernel_initializer: |shape| full(shape, 0.3) }],
    [SGD(), #{ kernel_constraint: NonNeg() }, SGD(), #{ kernel_constraint: |w| w.relu() }],
    [SGD(), #{ kernel_regularizer: L2(0.3) }, SGD(), #{ kernel_regularizer: |w| 0.3 * w.square().sum() }],
];
let plain = trained.call(SGD(), #{});
for pair in pairs {
    let stock = trained.call(pair[0], pair[1]);
    assert_close(trained.call(pair[2], pair[3]), stock, #{ atol: 1e-4 });
    assert((stock - plain).abs().max().item() > 1e-3);
}

// Reductions, with Keras's numbers.
let targets = tensor([[0.0, 1.0], [0.0, 0.0]]);
let outputs = tensor([[1.0, 1.0], [2.0, 0.0]]);
let reductions = [
    ["sum_over_batch_size", 1.25, 3.25],
    ["sum", 2.5, 6.5],
    ["mean_with_sample_weight", 1.25, 1.625],
    [(), [0.5, 2], [0.5, 6]],
];
for expected in reductions {
    let loss = MeanSquaredError(#{ reduction: expected[0] });
    assert_close(loss.apply(targets, outputs), expected[1]);
    assert_close(loss.apply(targets, outputs, [1, 3]), expected[2]);
}
let identity = Sequential([Input([2]), Activation("linear")]);
identity.compile("sgd", MeanSquaredError(#{ reduction: "sum" }));
identity.save("sum.safetensors");
assert_close(load_model("sum.safetensors").evaluate(outputs, targets).loss, 2.5);

// A metric outside fit gives what evaluate does, eagerly and planned.
let chances = random_uniform([100, 1]);
let labels = (chances + random_normal([100, 1], 0, 0.3) > 0.5).astype("float32");
let through = Sequential([Input([1]), Activation("linear")]);
let stock = [AUC(), Precision(), R2Score(), RootMeanSquaredError(), MeanAbsoluteError()];
for metric in stock + [Metric("accuracy"), Metric(|a, b| a * b)] {
    through.compile("sgd", "mse", #{ metrics: [metric] });
    let logs = through.evaluate(chances, labels);
    logs.remove("loss");
    let update = |a, b| metric.update_state(a, b);
    for each in [update, jit(update)] {
        assert(metric.result() == 0.0);
        for rows in [0..30, 30..60, 60..100] { each.apply(labels[rows], chances[rows]); }
        assert_close(metric.result(), logs.values()[0], #{ atol: 1e-5 });
        metric.reset_state();
    }
}

// Small terms still count beside a large sum.
let total = Sum();
total.update_state(1e8);
let add = jit(|value| total.update_state(value));
for i in 0..1000 { add.apply(1.0); }
assert(total.result() == 100001000.0);
let mean = Mean();
mean.update_state([1, 3], [3, 1]);
assert(mean.result() == 1.5);

// A loop of one's own resumes to the same bits.
let w = Variable([1.0, -2.0]);
let descend = |optimizer| for i in 0..3 { optimizer.apply(value_and_grad(w, || (w ** 4).sum()).grads); };
let optimizer = Adam(0.1).build([w]);
descend.call(optimizer);
optimizer.save("adam.safetensors");
let saved = w.value;
descend.call(optimizer);
let expected = w.value;
w.assign(saved);
let resumed = Adam(0.5).build([w]);
resumed.load("adam.safetensors");
descend.call(resumed);
assert_close(w.value, expected, #{ atol: 0, rtol: 0 });
