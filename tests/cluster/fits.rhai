// Fits that several ranks must end as one process does. Each prints a line: its name, then its history, its
// scores and its weights. 25 rows in batches of 8 leave uneven shares, and a last batch with a row for one rank only.
fn check(name, model, compile, x, y, options) {
    model.compile(#{ optimizer: SGD(#{ learning_rate: 0.05, momentum: 0.5 }), loss: "mse" } + compile);
    let options = #{ epochs: 3, verbose: 0 } + options;
    let history = if y == () { model.fit(x, options) } else { model.fit(x, y, #{ batch_size: 8 } + options) };
    let numbers = (if y == () { model.evaluate(x) } else { model.evaluate(x, y) }).values();
    for values in history.values() { numbers += values; }
    for weight in model.get_weights() { numbers += weight.flatten().to_array(); }
    let line = name;
    for number in numbers { line += ` ${number}`; }
    print(line);
}

let x = random_normal([25, 4]);
let y = random_normal([25, 2]);
let labels = random_int([25], 0, 3);
let small = || Sequential([Input([4]), Dense(5, "tanh"), Dense(2)]);

check("classifier", Sequential([
    Input([4]), GaussianNoise(0.1), Dense(6, #{ activation: "tanh", kernel_regularizer: L2(0.1) }), Dropout(0.3),
    Dropout(0.2, #{ noise_shape: [1, 6] }), Dense(3, "softmax"),
]), #{ loss: "sparse_categorical_crossentropy", metrics: ["accuracy"] }, x, labels, #{
    class_weight: [1, 2, 0.5], validation_data: [x[0..10], labels[0..10]],
});

check("images", Sequential([
    Input([4, 4, 2]), RandomFlip(), Conv2D(3, 2), BatchNormalization(#{ momentum: 0.5 }), Activation("tanh"),
    SpatialDropout2D(0.2), Flatten(), Dense(1, "sigmoid"),
]), #{ loss: "binary_crossentropy", metrics: [AUC(), Precision()] }, random_normal([25, 4, 4, 2]), labels > 0, #{});

let ids = random_int([25, 5], 0, 4);
check("masks", Sequential([
    Input([5]), Embedding(4, 3, #{ mask_zero: true }), BatchNormalization(),
    LSTM(3, #{ return_sequences: true, dropout: 0.2, recurrent_dropout: 0.2 }), Dense(4, "softmax"),
]), #{ loss: "sparse_categorical_crossentropy", metrics: ["accuracy"] }, ids, ids, #{ shuffle: false });

let input = Input([4]);
let code = Dense(3).apply(input);
let noisy = code - code.mean(0) + random_normal(code.shape);
let model = Model(input, [Dense(2).apply(noisy), Dense(1).apply(code)]);
model.add_loss(code.square().mean());
model.add_loss(code.abs().sum(1) * 0.01);
model.add_loss(code.variance(0).sum() * 0.1 + code.sum().square() * 0.001);
let root_mean_square = |a, b| (a - b).square().mean().sqrt();
check("across_the_batch", model, #{ loss: [root_mean_square, "mae"], loss_weights: [1, 0.5] }, x, [y, y[[.., 0]]], #{});

check("clipped", small.call(), #{ optimizer: Adam(#{ learning_rate: 0.01, global_clipnorm: 0.1 }) }, x, y, #{
    sample_weight: random_uniform([25]),
});

check("stopped", small.call(), #{}, x, y, #{
    epochs: 50, validation_split: 0.2, callbacks: EarlyStopping(#{ min_delta: 0.05, patience: 1, restore_best_weights: true }),
});

let batches = generator(|step| [random_normal([step + 1, 4]), ones([step + 1, 2])], #{ steps: 4 });
check("generator", small.call(), #{}, batches, (), #{});

let windows = timeseries_dataset_from_array(x, y, #{ sequence_length: 3, batch_size: 7 });
check("windows", Sequential([Input([3, 4]), GRU(2)]), #{}, windows, (), #{});

// One weight is larger than a bucket.
let wide = Sequential([Input([4]), Dense(520, "tanh"), Dense(520, "tanh"), Dense(2)]);
wide.compile(SGD(0.01), "mse");
wide.fit(x, y, #{ batch_size: 13, verbose: 0 });
print(`wide ${wide.evaluate(x, y).loss} ${wide.get_weights()[2][-1].sum().item()} ${wide.predict(x)[-1].sum().item()}`);
