// In PyTorch, adding up the losses of several small batches before one backward pass holds all their
// graphs. Here each batch's tape ends at once, and only the sums stay.
let model = Sequential([Input([8]), Dense(16, #{ activation: "relu" }), Dense(1)]);
let weights = model.trainable_weights;
let optimizer = Adam().build(weights);
assert_no_leak(30, |round| {
    let sums = weights.map(|weight| zeros(weight.shape));
    reset_peak();
    let peak = 0;
    for batch in 0..8 {
        let step = value_and_grad(weights, || model.apply(random_normal([4, 8])).square().mean());
        sums = sums.zip(step.grads, |sum, gradient| sum + gradient / 8);
        if batch == 0 { peak = memory().peak_bytes; }
    }
    assert(memory().peak_bytes == peak, "eight batches take no more than one");
    optimizer.apply(sums);
});
