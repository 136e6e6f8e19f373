// A model is never stale, and building one in a loop is no change.
let refuses = |action| {
    let message = "";
    try { action.call(); } catch (error) { message = error.message; }
    assert(message.contains("factor has changed"), message);
};
let x = ones([4, 1]);
let factor = 2;
let with_lambda = Sequential([Input([1]), Lambda(|t| t * factor)]);
let with_layer = Sequential([Input([1]), Layer(|shape| |t| t * factor)]);
let with_activation = Sequential([Input([1]), Dense(1, |t| t * factor)]);
let with_loss = Sequential([Input([1]), Dense(1)]);
with_loss.compile("sgd", |y, p| (y - p).square() * factor);
let uses = [
    || with_lambda.predict(x), || with_lambda.apply(x), || with_layer.predict(x), || with_activation.predict(x),
    || with_loss.evaluate(x, x), || with_loss.train_on_batch(x, x),
];
for each in uses { each.call(); }
factor = 3;
for each in uses { refuses.call(each); }
factor = 2;
assert_close(with_lambda.predict(x), 2 * x);

let raise = LambdaCallback(#{ on_epoch_end: |epoch, logs| factor += 1 });
refuses.call(|| with_loss.fit(x, x, #{ epochs: 2, verbose: 0, callbacks: [raise] }));
refuses.call(|| jit(|t| t * factor).fit(x, #{ epochs: 2, verbose: 0, callbacks: [raise] }));

let input = Input([1]);
let h = input;
let lazy = Sequential();
for k in 2..5 {
    h = Lambda(|t| t * k * h.shape[1]).apply(h);
    lazy.add(Layer(|shape| |t| t * k));
}
assert_close(Model(input, h).predict(x), 24 * x);
assert_close(lazy.predict(x), 24 * x);

// The plans that a model keeps follow its weights, its layers and its optimizer, and hold no tensor.
let model = Sequential([Input([1]), Dense(1, #{ kernel_initializer: "ones" })]);
model.compile(SGD(0.1), "mse");
assert_close(model.predict(x), x);
model.train_on_batch(x, 0 * x);
let held = memory().bytes;
assert_close(model.train_on_batch(x, 0 * x).loss, 0.36);
assert_close(model.predict(x), 0.36 * x);
assert(memory().bytes == held);
model.compile(SGD(0.0), "mae");
assert_close(model.train_on_batch(x, 0 * x).loss, 0.36);
model.add(Rescaling(10));
assert_close(model.predict(x), 3.6 * x);
