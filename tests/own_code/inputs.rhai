// Inner outputs, named inputs and stateful layers.
let age = Input([1], #{ name: "age" });
let width = Input([], #{ name: "width" });
let hidden = Dense(3, #{ name: "hidden" }).apply(Concatenate().apply([age, width.expand_dims(-1)]));
let model = Model([width, age], Dense(1).apply(hidden));
model.compile("adam", "mse");

let columns = #{ age: tensor([1.0, 2.0, 3.0]), width: tensor([9.0, 8.0, 7.0]) };
let table = Table(#{ age: [1, 2, 3], name: ["a", "b", "c"], width: [9, 8, 7] });
let y = tensor([1.0, 0.0, 1.0]);
model.save("named.safetensors");
let expected = model.predict([columns.width, columns.age]);
for each in [model, load_model("named.safetensors")] {
    for x in [columns, table, dataset(columns), dataset(table), generator(|step| [columns], #{ steps: 1 })] {
        assert_close(each.predict(x), expected);
    }
    assert_close(each.predict(#{ age: [1, 2, 3], width: [9, 8, 7] }), expected);
    assert_close(each.apply(columns), expected);

    let features = Model(each.inputs, each.get_layer("hidden").output);
    let head = each.layers[-1];
    assert_close(head.apply(features.predict(columns)), expected);
    assert_close(Model(head.input, head.output).predict(features.predict(table)), expected);
}
assert(model.fit(table, y, #{ validation_data: [columns, y], verbose: 0 }).val_loss.len() == 1);
assert(model.train_on_batch(columns, y).loss > 0.0);

// Two halves with the state carried over are the whole.
let series = random_normal([4, 10, 2]);
for make in [|o| LSTM(3, o), |o| GRU(3, o), |o| SimpleRNN(3, o), |o| LSTM(3, o + #{ activation: "relu" })] {
    let stateful = Sequential([Input([(), 2], #{ batch_size: 4 }), make.call(#{ stateful: true })]);
    let plain = Sequential([Input([(), 2]), make.call(#{})]);
    plain.set_weights(stateful.get_weights());
    stateful.predict(series[[.., ..6]]);
    stateful.save("stateful.safetensors");
    assert_close(stateful.predict(series[[.., 6..]]), plain.predict(series));
    assert_close(load_model("stateful.safetensors").predict(series[[.., 6..]]), plain.predict(series));
    stateful.reset_states();
    assert_close(stateful.apply(series), plain.predict(series));
    stateful.compile("sgd", "mse");
    stateful.fit(concatenate([series, series]), ones([8, 3]), #{ shuffle: false, verbose: 0 });
}

// Augmentation acts when it is applied directly, and not when a model predicts.
let images = random_uniform([16, 4, 4, 1]);
assert((RandomFlip().apply(images) != images).any().item());
assert_close(RandomFlip().apply(images, #{ training: false }), images);
assert_close(Sequential([RandomFlip()]).predict(images), images);
