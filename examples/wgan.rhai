// A Wasserstein GAN with a gradient penalty learns to draw points on a ring. Its step is the script's own.
let options = args(#{ epochs: 30 });
const LATENT = 8;
const RADIUS = 2.0;

let angles = random_uniform([4096], 0, 2 * PI());
let real = RADIUS * stack([angles.cos(), angles.sin()], 1) + random_normal([4096, 2], 0, 0.05);

let maker = Sequential([Input([LATENT]), Dense(64, "relu"), Dense(64, "relu"), Dense(2)], #{ name: "maker" });
let critic = Sequential([Input([2]), Dense(64, "relu"), Dense(64, "relu"), Dense(1)], #{ name: "critic" });
let maker_optimizer = Adam(0.001, 0.5, 0.9).build(maker.trainable_weights);
let critic_optimizer = Adam(0.002, 0.5, 0.9).build(critic.trainable_weights);
let draw = |count| maker.apply(random_normal([count, LATENT]));

// How far the critic's slope is from 1, between real points and made ones.
let penalty = |real, made| {
    let between = real + random_uniform([real.len(), 1]) * (made - real);
    let slope = value_and_grad(between, || critic.apply(between).sum()).grads[0];
    ((slope.square().sum(1) + 1e-12).sqrt() - 1).square().mean()
};

let step = jit(|real| {
    let critic_loss = 0;
    for turn in 0..3 {
        let made = draw.call(real.len());
        let result = value_and_grad(critic.trainable_weights, || {
            critic.apply(made).mean() - critic.apply(real).mean() + 0.1 * penalty.call(real, made)
        });
        critic_optimizer.apply(result.grads);
        critic_loss = result.value;
    }
    let result = value_and_grad(maker.trainable_weights, || -critic.apply(draw.call(real.len())).mean());
    maker_optimizer.apply(result.grads);
    #{ critic_loss: critic_loss, maker_loss: result.value }
});

let held = [];
let watch = LambdaCallback(#{ on_epoch_end: |epoch, logs| held.push(memory().bytes) });
step.fit(real, #{ epochs: options.epochs, batch_size: 128, callbacks: [watch], verbose: 2 });
assert(held[-1] == held[0], "memory should stay flat");

let made = draw.call(2000);
let miss = (made.square().sum(1).sqrt() - RADIUS).abs().mean().item();
let off_centre = made.mean(0).abs().max().item();
print(`points miss the ring by ${miss} on average, and their centre by ${off_centre}`);
assert(miss < 0.25 && off_centre < 0.6, "the points should lie all round the ring");
