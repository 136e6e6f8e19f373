// A step that does what fit does gives fit's history, with the same options and callbacks.
fn network() {
    set_seed(2);
    Sequential([Input([4]), Dense(8, "relu"), BatchNormalization(), Dropout(0.1), Dense(4, "softmax")])
}

let x = random_normal([150, 4]);
let y = x.argmax(1);
let options = #{
    epochs: 4, batch_size: 32, validation_split: 0.2, verbose: 0, class_weight: [1, 2, 1, 1],
    callbacks: [
        LearningRateScheduler(|epoch, rate| rate * 0.9),
        EarlyStopping(#{ monitor: "val_accuracy", patience: 9, restore_best_weights: true }),
    ],
};

let stock = network();
stock.compile(Adam(0.02), "sparse_categorical_crossentropy", #{ metrics: ["accuracy"] });
let expected = stock.fit(x, y, options);

let model = network();
let optimizer = Adam(0.02).build(model.trainable_weights);
let loss = SparseCategoricalCrossentropy();
let accuracy = SparseCategoricalAccuracy();
let step = jit(|x, y, sample_weight| {
    let result = value_and_grad(model.trainable_weights, || {
        let outputs = model.apply(x, #{ training: true });
        #{ loss: loss.apply(y, outputs, sample_weight), outputs: outputs }
    });
    optimizer.apply(result.grads);
    accuracy.update_state(y, result.aux.outputs);
    #{ loss: result.value, accuracy: accuracy.result() }
});
let before = memory().bytes;
let planned = step.plan(x, y, options).total;
reset_peak();
let history = step.fit(x, y, options);
assert(memory().peak_bytes == before + planned, `${memory().peak_bytes - before} is not ${planned}`);
assert(history.keys() == expected.keys());
for key in history.keys() { assert_close(history[key], expected[key], #{ atol: 1e-5 }); }
assert_close(model.predict(x), stock.predict(x), #{ atol: 1e-5 });

// Evaluating changes nothing, and a single call gives a metric as a number.
let weights = model.get_weights();
let score = step.evaluate(x, y, #{ sample_weight: ones([150]) });
assert_close(score.loss, stock.evaluate(x, y).loss, #{ atol: 1e-5 });
for (w, i) in model.weights { assert_close(w.value, weights[i], #{ atol: 0, rtol: 0 }); }
assert(type_of(step.apply(x, y, ones([150])).accuracy) == "f64");

// A callback can stop it through the model or the step, and a checkpoint is the model.
let rows = dataset(x, y, ones([150]));
for stop in [|epoch, logs| model.stop_training = true, |epoch, logs| step.stop_training = true] {
    let callbacks = [LambdaCallback(#{ on_epoch_end: stop }), ModelCheckpoint("best.safetensors")];
    assert(step.fit(rows, #{ epochs: 5, verbose: 0, callbacks: callbacks }).loss.len() == 1);
    assert_close(load_model("best.safetensors").predict(x), model.predict(x));
}

// Plain variables, named inputs, and a generator that is asked once for each batch.
let w = Variable(0.0);
let descent = SGD(0.2).build([w]);
let asked = [];
let batches = generator(|index| {
    asked.push(index);
    [#{ a: ones([index + 1]), b: full([index + 1], 3) }]
}, #{ steps: 3 });
let plain = jit(|row| {
    let result = value_and_grad(w, || (w * row.a - row.b).square().mean());
    descent.apply(result.grads);
    result.value
});
let writers = [ModelCheckpoint("plain.safetensors"), CSVLogger("plain.csv"), TensorBoard("board")];
plain.fit(batches, #{ epochs: 10, verbose: 0, callbacks: writers });
assert(asked.len() == 30 && read_csv("plain.csv").len() == 10);
assert_close(load_model("plain.safetensors").weights[0].value, 3, #{ atol: 1e-3 });
