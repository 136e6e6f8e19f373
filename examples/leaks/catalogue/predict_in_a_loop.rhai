// In Keras on TensorFlow, each predict builds a dataset and an iterator, and a service that calls it for
// every request grows until someone adds gc.collect. Here a call's plan and workspace end with the call.
let model = Sequential([Input([8]), Dense(32, #{ activation: "relu" }), Dense(1)]);
assert_no_leak(500, |round| model.predict(random_normal([1, 8])));
