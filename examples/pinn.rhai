// A physics-informed network solves the heat equation u_t = k u_xx from the equation alone, with no data.
let options = args(#{ rounds: 6, steps: 500 });
const K = 0.1;

let net = Sequential([Input([2]), Dense(32, "tanh"), Dense(32, "tanh"), Dense(1)]);
let optimizer = Adam(CosineDecay(0.01, options.rounds * options.steps)).build(net.trainable_weights);
let u = |x, t| net.apply(concatenate([x, t], 1));

// Each row depends only on its own point, so the gradient of the sum has every row's derivative.
let derivative = |f, at| value_and_grad(at, || f.call().sum()).grads[0];

let step = jit(|| {
    let x = random_uniform([256, 1]);
    let t = random_uniform([256, 1]);
    let result = value_and_grad(net.trainable_weights, || {
        let u_t = derivative.call(|| u.call(x, t), t);
        let u_xx = derivative.call(|| derivative.call(|| u.call(x, t), x), x);
        let at_start = u.call(x, 0 * t) - sin(PI() * x);
        let at_ends = u.call(x.round(), t);
        (u_t - K * u_xx).square().mean() + at_start.square().mean() + at_ends.square().mean()
    });
    optimizer.apply(result.grads);
    result.value
});

print(`a step takes ${step.plan().total} bytes`);
assert_no_leak(options.rounds, |round| for i in 0..options.steps { step.apply(); });

let x = random_uniform([1000, 1]);
let t = random_uniform([1000, 1]);
let worst = (u.call(x, t) - sin(PI() * x) * exp(-K * PI() ** 2 * t)).abs().max().item();
print(`the worst error is ${worst}`);
assert(worst < 0.03, "it should be close to the exact solution");
