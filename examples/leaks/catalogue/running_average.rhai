// In PyTorch, an average of outputs that is updated during training chains every step's graph to the last.
// Here the average is one tensor, even when it is updated inside the differentiated function.
let model = Sequential([Input([8]), Dense(16, #{ activation: "tanh" })]);
let average = zeros([16]);
assert_no_leak(200, |round| {
    value_and_grad(model.trainable_weights, || {
        let outputs = model.apply(random_normal([32, 8]));
        average = 0.9 * average + 0.1 * outputs.mean(0);
        outputs.square().mean()
    });
});
