// Mistakes that would otherwise pass in silence.

// A weight on a loss is not trained, and a callback can change it.
let beta = Variable(1.0, #{ trainable: false });
let model = Sequential([Input([2]), Dense(1)]);
model.compile(Adam(0.1), |y, p| (y - p).square().mean() * beta);
let x = random_normal([64, 2]);
let y = x.sum(1) + 1;
model.fit(x, y, #{ verbose: 0 });
assert_close(beta.value, 1.0);
beta.assign(0.0);
assert_close(model.evaluate(x, y).loss, 0.0);
model.save("annealed.safetensors");
assert(load_model("annealed.safetensors").trainable_weights.len() == 2);

// What a callback logs is in the history and the files, and can be monitored.
let callbacks = [
    LambdaCallback(#{ on_epoch_end: |epoch, logs| logs.f1 = [0.5, 0.75, 0.25, 1.0][epoch] }),
    EarlyStopping(#{ monitor: "f1", mode: "max" }),
    ModelCheckpoint("f1-{f1:.2f}.safetensors", #{ monitor: "f1", mode: "max", save_best_only: true }),
    CSVLogger("log.csv"),
];
assert(model.fit(x, y, #{ epochs: 4, verbose: 0, callbacks: callbacks }).f1 == [0.5, 0.75, 0.25]);
assert_close(read_csv("log.csv")["f1"], [0.5, 0.75, 0.25]);
load_model("f1-0.75.safetensors");

// A model's losses have the add_loss terms of its last call.
let input = Input([2]);
let output = Dense(2, #{ kernel_initializer: "ones" }).apply(input);
let penalized = Model(input, output);
penalized.add_loss(output.square().mean());
penalized.apply(ones([2, 2]), #{ training: true });
assert_close(stack(penalized.losses), [4]);

// A loss with no reduction can be masked by hand.
let each = SparseCategoricalCrossentropy(#{ from_logits: true, reduction: () });
let linear = Sequential([Input([2, 2]), Activation("linear")]);
linear.compile("adam", |y, p| (each.apply(y, p) * (y > 0)).sum() / (y > 0).sum());
assert_close(linear.evaluate(tensor([[[0.0, 9.0], [0.0, 9.0]]]), tensor([[1, 0]])).loss, 0.000123, #{ atol: 1e-5 });

// A tied output layer does not copy its table.
let table = ones([20000, 256]);
let before = memory().bytes;
reset_peak();
assert_close((ones([1, 256]) @ table.transpose()).mean(), 256);
assert(memory().peak_bytes - before < before / 4);
