// Keras counts layer names in a global table, and TensorFlow.js registers every variable by name, so each
// new name stays for good. Here a name belongs to its layer, and numbering starts again in each model.
let x = ones([4, 3]);
assert_no_leak(200, |round| {
    let model = Sequential([Input([3]), Dense(4, #{ name: `hidden_${round}` }), Dense(1)]);
    model.compile(#{ optimizer: "sgd", loss: "mse" });
    model.fit(x, x.sum(1), #{ verbose: 0 });
    assert(model.layers[-1].name == "dense", "numbering starts again");
});
