// In PyTorch, a hidden state that is carried to the next window holds the graph of all the windows before
// it, unless it is detached. Here a state is only its numbers.
let lstm = LSTM(16, #{ return_state: true });
let x = random_normal([4, 10, 3]);
let state = lstm.apply(x).extract(1);
let optimizer = Adam().build(lstm.trainable_weights);
assert_no_leak(100, |round| {
    let step = value_and_grad(lstm.trainable_weights, || {
        let outputs = lstm.apply(x, #{ initial_state: state });
        state = outputs.extract(1);
        outputs[0].square().mean()
    });
    optimizer.apply(step.grads);
});
