// Two models, two optimizers, a penalty, a metric, a counter and random draws in one step. It prints a line of
// its history and its weights. 25 rows in batches of 8 leave ranks uneven shares, and a last batch of one.
let real = random_normal([25, 4, 4, 1]);
let maker = Sequential([Input([3]), Dense(8), BatchNormalization(), Reshape([2, 2, 2]), Conv2DTranspose(1, 2, 2)]);
let critic = Sequential([
    Input([4, 4, 1]), Conv2D(2, 2, #{ activation: "tanh" }), Dropout(0.2), Reshape([9, 2]), GRU(2), Dense(1),
]);
let optimizers = [maker, critic].map(|model| SGD(0.05, 0.5).build(model.trainable_weights));
let count = Variable(0.0);
let right = BinaryAccuracy(#{ threshold: 0 });
let step = jit(|real| {
    let draw = || maker.apply(random_normal([real.len(), 3]), #{ training: true });
    let judged = value_and_grad(critic.trainable_weights, || {
        let made = draw.call().stop_gradient();
        let between = real + random_uniform([real.len(), 1, 1, 1]) * (made - real);
        let slope = value_and_grad(between, || critic.apply(between).sum()).grads[0];
        let scores = critic.apply(concatenate([real, made]), #{ training: true });
        let labels = concatenate([ones([real.len(), 1]), zeros([real.len(), 1])]);
        right.update_state(labels, scores);
        (scores * (1 - 2 * labels)).mean() + slope.square().sum([1, 2, 3]).max()
    });
    optimizers[1].apply(judged.grads);
    let made = value_and_grad(maker.trainable_weights, || -critic.apply(draw.call()).mean());
    optimizers[0].apply(made.grads);
    count.assign(count + 1);
    #{ critic_loss: judged.value, maker_loss: made.value, count: count }
});
let options = #{ epochs: 3, batch_size: 8, validation_data: [real[..10]], verbose: 0, callbacks: callbacks };
let history = step.fit(real, options);

let numbers = [count.item()];
for values in history.values() { numbers += values; }
for weight in maker.get_weights() + critic.get_weights() { numbers += weight.flatten().to_array(); }
print(numbers.reduce(|line, number| `${line} ${number}`, "gan"));
