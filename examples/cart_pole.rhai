// Policy gradient balances a pole on a cart, with a training loop of the script's own. Many carts run at once.
let options = args(#{ rounds: 60 });
const CARTS = 32;
const STEPS = 200;

/// The cart-pole of Barto, Sutton and Anderson (1983), 20 ms later. A row is [x, speed, angle, spin].
fn advance(state, push_right) {
    let s = state.transpose();
    let push = (push_right * 20 - 10 + 0.05 * s[3] ** 2 * s[2].sin()) / 1.1;
    let turn = (9.8 * s[2].sin() - s[2].cos() * push) / (0.5 * (4.0 / 3 - 0.1 * s[2].cos() ** 2 / 1.1));
    state + 0.02 * stack([s[1], push - 0.05 * turn * s[2].cos() / 1.1, s[3], turn], 1)
}

let policy = Sequential([Input([4]), Dense(16, "tanh"), Dense(1)]);
let optimizer = Adam(0.03).build(policy.trainable_weights);
let lasted = 0.0;

for round in 0..options.rounds {
    let state = random_uniform([CARTS, 4], #{ minval: -0.05, maxval: 0.05 });
    let upright = full([CARTS], 1, #{ dtype: "bool" });
    let seen = #{ states: [], actions: [], upright: [] };
    while seen.states.len() < STEPS && upright.any().item() {
        let action = random_uniform([CARTS]) < policy.apply(state).sigmoid().flatten();
        seen.states.push(state);
        seen.actions.push(action);
        seen.upright.push(upright);
        state = where(upright.expand_dims(1), advance(state, action), state);
        upright &= (state.abs() < [2.4, 1e9, 0.21, 1e9]).all(1);
    }

    // An action is as good as the time that the pole stayed up after it, compared with the other carts.
    let played = stack(seen.upright);
    let reward = played.flip(0).cumsum(0).flip(0);
    let advantage = (reward - reward.mean(#{ axis: 1, keepdims: true }))[played];
    lasted = reward[0].mean().item();
    if round % 10 == 0 || lasted > 0.9 * STEPS { print(`round ${round}: ${lasted.round()} steps on average`); }
    if lasted > 0.9 * STEPS { break; }

    let step = value_and_grad(policy.trainable_weights, || {
        let logits = policy.apply(stack(seen.states)[played]).flatten();
        (softplus(where(stack(seen.actions)[played], -logits, logits)) * advantage).mean() / advantage.std()
    });
    optimizer.apply(step.grads);
}
assert(lasted > 0.9 * STEPS, "the pole should stay up");
