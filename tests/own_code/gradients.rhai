// Gradients with respect to tensors, to any order and through layers; custom gradients; scan.
let x = tensor([1.0, 2.0]);
let slope = || value_and_grad(x, || (x ** 4).sum()).grads[0];
let curve = || value_and_grad(x, || slope.call().sum()).grads[0];
assert_close(value_and_grad(x, || curve.call().sum()).grads[0], [24, 48]);

let result = value_and_grad([x], || #{ loss: x.square().sum(), doubled: 2 * x });
assert_close(result.aux.doubled, [2, 4]);
assert(result.aux.keys() == ["doubled"]);

// A gradient penalty's gradient, against a finite difference along one direction.
let stacks = [
    [
        Input([6, 6, 2]), Conv2D(3, 3, 2, "same", #{ activation: "tanh" }), Conv2DTranspose(2, 3, 2),
        BatchNormalization(),
    ],
    [Input([6, 6, 2]), SeparableConv2D(3, 3, #{ activation: "gelu" }), AveragePooling2D(2), UpSampling2D(2)],
    [Input([5, 2]), Conv1D(3, 2, #{ activation: "swish" }), LayerNormalization(), GlobalAveragePooling1D()],
    [Input([5, 2]), Bidirectional(LSTM(3, #{ return_sequences: true })), GRU(2)],
    [Input([5, 2]), SimpleRNN(3, #{ return_sequences: true }), GRU(2, #{ reset_after: false })],
    [Input([5, 2]), Layer(|shape| { let attend = MultiHeadAttention(2, 3); |t| attend.apply(t, t) }), Softmax()],
];
for layers in stacks {
    let model = Sequential(layers + [Flatten(), Dense(1, "tanh")]);
    let shape = model.input.shape;
    shape[0] = 3;
    let input = random_normal(shape);
    let penalty = || {
        let outputs = || model.apply(input, #{ training: true }).square().sum();
        value_and_grad(input, outputs).grads[0].square().sum()
    };
    let w = model.trainable_weights[0];
    let start = w.value;
    let direction = random_normal(w.shape);
    let exact = (value_and_grad(w, penalty).grads[0] * direction).sum();
    let planned = jit(|| value_and_grad(w, penalty).grads[0]).apply();
    assert_close((planned * direction).sum(), exact, #{ rtol: 1e-3 });
    let ends = [1, -1].map(|sign| { w.assign(start + sign * 1e-3 * direction); penalty.call() });
    assert_close(exact, (ends[0] - ends[1]) / 2e-3, #{ rtol: 0.02, atol: 1e-3 });
}

// A reversed gradient, eagerly, in a plan, and in a model that has been saved.
let reverse = custom_gradient(|t| [t, |upstream| -2 * upstream]);
let reversed = |t| value_and_grad(t, || reverse.call(t).square().sum()).grads[0];
assert_close(reversed.call(x), [-4, -8]);
assert_close(jit(reversed).apply(x), [-4, -8]);
Sequential([Input([2]), Lambda(reverse)]).save("reverse.safetensors");
let loaded = load_model("reverse.safetensors");
let row = x.expand_dims(0);
assert_close(value_and_grad(row, || loaded.apply(row).sum()).grads[0], [[-2, -2]]);

let product = custom_gradient(|a, b| [a * b, |upstream| [upstream * b, upstream * 0]]);
let w = Variable([3.0, 4.0]);
assert_close(stack(value_and_grad([x, w], || product.apply(x, w).sum()).grads), [[3, 4], [0, 0]]);

assert_close(scan(|total, t| [total + t, total + t], 0, x)[1], [1, 3]);
let counted = scan(|c, none| [#{ a: c.b, b: c.a + c.b }, c.a], #{ a: 0, b: 1 }, #{ length: 7 });
assert_close(counted[1], [0, 1, 1, 2, 3, 5, 8]);

// A recurrent cell of one's own is SimpleRNN at any length, in training too.
let own = Layer(|shape| {
    let kernel = weight([shape[-1], 3]);
    let recurrent = weight([3, 3]);
    |t| scan(|h, step| {
        let next = tanh(step @ kernel + h @ recurrent);
        [next, next]
    }, zeros([t.len(), 3]), t, #{ axis: 1 })[1]
});
let ours = Sequential([Input([(), 2]), own]);
let stock = Sequential([Input([(), 2]), SimpleRNN(3, #{ use_bias: false, return_sequences: true })]);
ours.set_weights(stock.get_weights());
ours.save("cell.safetensors");
let models = [stock, ours, load_model("cell.safetensors")];
for each in models { each.compile("sgd", "mse"); }
for steps in [1, 7, 300] {
    let series = random_normal([5, steps, 2]);
    let losses = models.map(|each| each.train_on_batch(series, ones([5, steps, 3])).loss);
    assert_close(losses, full([3], losses[0]), #{ rtol: 1e-4 });
}
assert_close(ours.weights[1].value, stock.weights[1].value, #{ atol: 1e-5 });
