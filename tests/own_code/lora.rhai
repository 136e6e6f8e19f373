// Adapters train in place of the kernels, and can be saved alone, saved with the model, or merged.
fn network() {
    set_seed(1);
    let input = Input([6, 3]);
    let x = BatchNormalization().apply(Conv1D(8, 3, #{ padding: "same", name: "stem" }).apply(input));
    x += MultiHeadAttention(2, 4, #{ name: "attention" }).apply(x, x);
    x = EinsumDense("abc,cd->abd", [(), 8], #{ name: "block.mix" }).apply(x);
    x = Dense(8, "relu", #{ name: "block.dense" }).apply(GlobalAveragePooling1D().apply(x));
    Model(input, Dense(1, #{ name: "classifier" }).apply(x))
}

fn shapes(model) { model.trainable_weights.map(|weight| weight.shape) }

let x = random_normal([64, 6, 3]);
let y = x.mean([1, 2]).expand_dims(1);
let quiet = #{ verbose: 0, epochs: 4, shuffle: false };
let untouched = network().predict(x);

let usual = network();
usual.enable_lora(2);
assert(shapes(usual) == [[8, 2], [2, 8], [8, 2], [2, 8], [8, 1], [1]]);
let plain = Sequential([Input([3]), Dense(5), Dense(4)]);
plain.enable_lora(2);
assert(shapes(plain) == [[3, 2], [2, 5], [5, 2], [2, 4]]);
assert_close(plain.clone_model().trainable_weights[1], zeros([2, 5]));

// A model that has already been compiled, trained and planned.
let model = network();
model.compile(Adam(0.01), "mse");
assert_close(model.predict(x), untouched);
let frozen = model.weights.filter(|weight| !weight.name.starts_with("classifier"));
let before = frozen.map(|weight| weight * 1);
model.enable_lora(2, #{ alpha: 6, targets: ["stem", "key", "output", "block"] });
assert(shapes(model).len() == 12);
assert_close(model.predict(x), untouched);
let losses = model.fit(x, y, quiet).loss;
assert(losses[-1] < 0.7 * losses[0]);
for (weight, index) in frozen { assert((weight == before[index]).all()); }
let tuned = model.predict(x);

model.save_lora_weights("adapters.safetensors");
assert(load("adapters.safetensors").len() == 12);
for other in [network(), usual] {
    other.load_lora_weights("adapters.safetensors");
    assert(shapes(other) == shapes(model));
    assert_close(other.predict(x), tuned);
}

model.save("whole.safetensors");
let loaded = load_model("whole.safetensors");
assert(shapes(loaded) == shapes(model));
assert(loaded.fit(x, y, quiet).loss == model.fit(x, y, quiet).loss);

let tuned = model.predict(x);
let dense = model.get_layer("block.dense").weights;
let expected = dense[0] + 3 * (dense[2] @ dense[3]);
model.merge_lora();
assert_close(dense[0], expected);
assert(model.count_params() == network().count_params());
assert_close(model.predict(x), tuned);
model.save("merged.safetensors");
assert_close(load_model("merged.safetensors").predict(x), tuned);
model.trainable = true;
assert(shapes(model) == shapes(network()));
assert(model.fit(x, y, quiet).loss[0] < losses[0]);
