// Times steps that the script writes itself and plans with `jit`. The peers have the same ones.
import "timing" as timing;

fn report(name, step, argument) {
    step.apply(argument);
    print(#{ name: name, seconds: timing::best_call(|| step.apply(argument)) }.to_json());
}

fn descend(optimizer, model, loss) {
    let result = value_and_grad(model.trainable_weights, loss);
    optimizer.apply(result.grads);
    result.value
}

let images = random_uniform([64, 28, 28, 1], -1, 1);
let maker = Sequential([
    Input([100]), Dense(7 * 7 * 128), Reshape([7, 7, 128]), BatchNormalization(), ReLU(),
    Conv2DTranspose(64, 4, 2, "same"), BatchNormalization(), ReLU(),
    Conv2DTranspose(1, 4, 2, "same", #{ activation: "tanh" }),
]);
let critic = Sequential([
    Input([28, 28, 1]), Conv2D(64, 4, 2, "same"), LeakyReLU(0.2), Conv2D(128, 4, 2, "same"), LeakyReLU(0.2),
    Flatten(), Dense(1),
]);
let maker_optimizer = Adam(2e-4).build(maker.trainable_weights);
let critic_optimizer = Adam(2e-4).build(critic.trainable_weights);

report("DCGAN", jit(|real| {
    let draw = || maker.apply(random_normal([64, 100]), #{ training: true });
    let made = draw.call();
    let judged = descend(critic_optimizer, critic, || {
        softplus(-critic.apply(real)).mean() + softplus(critic.apply(made)).mean()
    });
    [judged, descend(maker_optimizer, maker, || softplus(-critic.apply(draw.call())).mean())]
}), images);

report("gradient penalty", jit(|real| {
    let made = random_uniform(real.shape, -1, 1);
    let between = real + random_uniform([64, 1, 1, 1]) * (made - real);
    descend(critic_optimizer, critic, || {
        let slope = value_and_grad(between, || critic.apply(between).sum()).grads[0];
        let penalty = (slope.square().sum([1, 2, 3]).sqrt() - 1).square().mean();
        critic.apply(made).mean() - critic.apply(real).mean() + 10 * penalty
    })
}), images);

// The residual of Burgers' equation at points [x, t].
let net = Sequential([Input([2]), Dense(64, "tanh"), Dense(64, "tanh"), Dense(64, "tanh"), Dense(1)]);
let optimizer = Adam().build(net.trainable_weights);
report("physics-informed", jit(|points| descend(optimizer, net, || {
    let second = value_and_grad(points, || {
        let first = value_and_grad(points, || {
            let u = net.apply(points);
            #{ loss: u.sum(), u: u.flatten() }
        });
        #{ loss: first.grads[0][[.., 0]].sum(), u: first.aux.u, slopes: first.grads[0] }
    });
    let slopes = second.aux.slopes;
    (slopes[[.., 1]] + second.aux.u * slopes[[.., 0]] - 0.01 * second.grads[0][[.., 0]]).square().mean()
})), random_uniform([1024, 2], -1, 1));

// The same step in `fit`, called by the script, and in `step.fit`.
let stacks = #{
    mlp: [Input([256]), Dense(128, "relu"), Dense(64, "relu"), Dense(6)],
    cnn: [
        Input([32, 32, 3]), Conv2D(16, 3, #{ activation: "relu" }), Conv2D(16, 3, #{ activation: "relu" }),
        GlobalAveragePooling2D(), Dense(6),
    ],
    lstm: [Input([12, 205]), LSTM(75), Dense(6)],
};
for name in stacks.keys() {
    let model = Sequential(stacks[name]);
    let steps = if name == "mlp" { 400 } else { 40 };
    let x = random_normal([64 * steps] + model.input.shape.extract(1));
    let y = random_int([64 * steps], 0, 6);
    let loss = SparseCategoricalCrossentropy(#{ from_logits: true });
    model.compile("adam", loss);
    let optimizer = Adam().build(model.trainable_weights);
    let step = jit(|x, y| descend(optimizer, model, || loss.apply(y, model.apply(x, #{ training: true }))));
    let rows = x[..64];
    let labels = y[..64];
    let times = #{ name: name, fit: inf, apply: inf, step_fit: inf };
    for round in 0..3 {
        times.fit = min(times.fit, timing::best_epoch(model, x, y, 64) / steps);
        times.apply = min(times.apply, timing::best_call(|| step.apply(rows, labels)));
        times.step_fit = min(times.step_fit, timing::best_epoch(step, x, y, 64) / steps);
    }
    let batch = timing::best_call(|| model.train_on_batch(rows, labels));
    print((times + #{ train_on_batch: batch }).to_json());
}
