// In Keras an optimizer holds its model's variables, and a callback or a History holds the whole model, so
// keeping any of them keeps it all. Here the first two are descriptions, and a history is plain numbers.
let x = random_normal([32, 4]);
let optimizer = Adam();
let stopping = EarlyStopping(#{ monitor: "loss", restore_best_weights: true });
let history = ();
assert_no_leak(50, |round| {
    let model = Sequential([Input([4]), Dense(64), Dense(4)]);
    model.compile(#{ optimizer: optimizer, loss: "mse" });
    history = model.fit(x, x, #{ epochs: 2, callbacks: [stopping], verbose: 0 });
});
assert(memory().tensors == 1, "only x is left, though all three are still here");
