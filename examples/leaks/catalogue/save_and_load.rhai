// In Keras on TensorFlow, each load_model adds functions and variables to the global graph, so a service
// that reloads its model needs clear_session. Here the old model goes when the new one takes its place.
let path = args(#{ path: "reloaded.safetensors" }).path;
let x = random_normal([8, 4]);
let model = Sequential([Input([4]), Dense(16), BatchNormalization(), Dense(4)]);
model.compile(#{ optimizer: "adam", loss: "mse" });
assert_no_leak(30, |round| {
    model.fit(x, x, #{ verbose: 0 });
    model.save(path);
    model = load_model(path);
});
