// Custom layers: state, the training flag, the order of weights, masks, run-time sizes and saving.
fn Centred(units) {
    Layer(|shape| {
        let project = Dense(units);
        let mean = weight([shape[-1]], #{ initializer: "zeros", trainable: false });
        |x, training| {
            if training { mean.assign(0.99 * mean + 0.01 * x.mean(0)); }
            project.apply(x - mean)
        }
    }, #{ name: "centred" })
}

let x = random_normal([70, 3]) + 5;
let y = x.sum(1);
let model = Sequential([Input([3]), Centred(4), Dense(1)]);
let layer = model.get_layer("centred");
assert(layer.weights.map(|w| w.shape) == [[3], [3, 4], [4]]);
assert(layer.trainable_weights.len() == 2 && !layer.weights[0].trainable);

// The state moves once for each batch of training, and at no other time.
model.predict(x);
model.apply(x);
assert_close(layer.weights[0].value, [0, 0, 0]);
model.compile("adam", "mse");
model.fit(x, y, #{ batch_size: 32, shuffle: false, validation_data: [x, y], verbose: 0 });
let expected = zeros([3]);
for rows in [x[..32], x[32..64], x[64..]] { expected = 0.99 * expected + 0.01 * rows.mean(0); }
assert_close(layer.weights[0].value, expected, #{ atol: 1e-5 });

// A loaded model has no code, and goes on training as the first does.
model.save("centred.safetensors");
let loaded = load_model("centred.safetensors");
for each in [model, loaded] { each.fit(x, y, #{ shuffle: false, verbose: 0 }); }
for (w, i) in model.weights { assert_close(w.value, loaded.weights[i].value, #{ atol: 0, rtol: 0 }); }
assert(live_tensors().some(|t| t.label == "centred/weight"));
model.export_onnx("centred.onnx");

// A clone has the same architecture and weights of its own.
let twin = clone_model(model);
assert(twin.count_params() == model.count_params());
assert_close(twin.weights[0].value, [0, 0, 0]);
twin.set_weights(model.get_weights());
assert_close(twin.predict(x), model.predict(x));

// A mask and an open length reach the forward pass, before and after loading.
let masked_mean = Layer(|shape| |t| {
    let kept = t.mask.astype("float32").expand_dims(-1);
    [(t * kept).sum(1) / kept.sum(1), (t + arange(t.shape[1]).expand_dims(-1)).with_mask(t.mask)]
});
let ids = Input([()], #{ dtype: "int32" });
let table = Embedding(5, 1, #{ mask_zero: true });
let outputs = masked_mean.apply(table.apply(ids));
let text = Model(ids, [outputs[0], GlobalAveragePooling1D().apply(outputs[1])]);
table.set_weights([arange(5.0).reshape([5, 1])]);
text.save("text.safetensors");
for each in [text, load_model("text.safetensors")] {
    assert_close(stack(each.predict(tensor([[2, 4, 0, 0]]))).flatten(), [3, 3.5]);
    assert_close(stack(each.predict(tensor([[1, 0]]))).flatten(), [1, 1]);
}

// Regularizers, constraints and add_loss all act, and inner dropout follows the mode.
let block = Layer(|shapes| {
    let options = #{ initializer: "ones", regularizer: L2(0.5), constraint: |w| w.clip(0.9, 1.1) };
    let gain = weight([shapes[0][-1]], options);
    let dropout = Dropout(0.5);
    |pair| {
        add_loss(pair[1].mean() * 0 + 7);
        dropout.apply(pair[0] * gain + pair[1])
    }
});
let inputs = [Input([2]), Input([2])];
let joined = Model(inputs, block.apply(inputs));
let both = [ones([64, 2]), zeros([64, 2])];
joined.compile(SGD(1.0), "mse");
assert_close(joined.evaluate(both, both[0]).loss, 8);
assert(joined.apply(both, #{ training: true }).min().item() == 0.0);
assert_close(stack(joined.losses), [7, 1]);
joined.fit(both, both[1], #{ verbose: 0 });
assert_close(block.weights[0].value, [0.9, 0.9]);

// A frozen layer stays as it is.
let before = layer.get_weights()[1];
layer.trainable = false;
model.fit(x, y, #{ verbose: 0 });
assert_close(layer.weights[1].value, before, #{ atol: 0, rtol: 0 });

// A name that a function gives to each of its layers is numbered, as a class's name is.
let gained = || Layer(|shape| { let gain = weight([1]); |x| x * gain }, #{ name: "gained" });
let repeated = Sequential([Input([2]), gained.call(), gained.call(), gained.call()]);
repeated.save("repeated.safetensors");
for stack in [repeated, load_model("repeated.safetensors"), clone_model(repeated)] {
    assert(stack.layers.map(|layer| layer.name) == ["gained", "gained_1", "gained_2"]);
    assert(stack.get_layer("gained_2").weights[0].name == "gained_2/weight");
}
let start = Input([2]);
let chained = Model(start, gained.call().apply(gained.call().apply(start)));
assert(chained.layers.extract(-2).map(|layer| layer.name) == ["gained", "gained_1"]);
