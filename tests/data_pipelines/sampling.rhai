// What is random has no recording, so it is checked against its distribution.

let n = 40000;
let drawn = random_categorical(tensor([[0.2, 0.0, 0.8], [0.5, 0.25, 0.25]]).log(), n);
assert(drawn.shape == [2, n] && drawn.dtype == "int32");
assert_close(bincount(drawn) / n, [[0.2, 0, 0.8], [0.5, 0.25, 0.25]], #{ atol: 0.01 });
assert(!(drawn[0] == 1).any());

for alpha in [0.2, 1, 7.5, 3000] {
    let gamma = random_gamma([n], alpha);
    assert_close(gamma.mean() / alpha, 1, #{ atol: 0.04 });
    assert_close(gamma.variance() / alpha, 1, #{ atol: 0.12 });
}
assert_close((random_gamma([n], 1) < 1).mean(), 1 - exp(-1), #{ atol: 0.01 });
let beta = random_beta([n, 2], [0.2, 2.0], [0.2, 6.0]);
assert_close(beta.mean(0), [0.5, 0.25], #{ atol: 0.01 });
assert_close(beta.variance(0), [0.25 / 1.4, 12.0 / 576], #{ rtol: 0.04 });
assert(random_beta([n], 0.001, 0.001).isfinite().all());
let draw = jit(|| random_gamma([3], 2));
assert((draw.apply() != draw.apply()).all());

// A crop lands everywhere that it fits, and is the middle outside training.
let image = arange(20).reshape([1, 4, 5, 1]);
let crop = RandomCrop(4, 3);
let corners = [];
for i in 0..60 {
    let part = crop.apply(image);
    assert_close(part - part.min(), image[[.., .., ..3]]);
    corners.push(part.min());
}
assert(bincount(stack(corners)) > [8, 8, 8]);
assert_close(crop.apply(image, #{ training: false }), image[[.., .., 1..4]]);

let grey = tensor([100.0, 140.0]).reshape([1, 2, 1, 1]).broadcast_to([2000, 2, 1, 1]);
let scales = (RandomContrast(0.5).apply(grey)[[.., 1]] - 120) / 20;
assert_close(stack([scales.min(), scales.max()]), [0.5, 1.5], #{ atol: 0.01 });
let shifts = RandomBrightness(0.2).apply(grey) - grey;
assert_close(stack([shifts.min(), shifts.max()]), [-51, 51], #{ atol: 0.5 });
assert_close(GaussianDropout(0.2).apply(ones([n, 1]), #{ training: true }).variance(), 0.25, #{ atol: 0.01 });

let f1 = F1Score();
f1.update_state(one_hot([0, 1, 1], 2), [[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]]);
assert_close(f1.result(), [2.0 / 3, 2.0 / 3]);

// One name serves Keras's layer and its initializer.
for gain in [1, 2] {
    let initializer = if gain == 1 { Identity() } else { Identity(gain) };
    assert_close(Sequential([Identity(), Dense(2, #{ kernel_initializer: initializer })]).apply([[3, 4]]),
        [[3 * gain, 4 * gain]]);
}
