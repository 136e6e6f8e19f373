// Deep Q-learning steers a puck to the middle of a table. The replay buffer is one tensor, written in place.
let options = args(#{ rounds: 8, steps: 400 });
const PUCKS = 16;
const CAPACITY = 16384;
const DISCOUNT = 0.9;

// A state is [position, speed], and the three actions push left, not at all, or right.
fn advance(state, action) {
    let speed = 0.9 * state[[.., 1]] + 0.05 * (action - 1);
    stack([(state[[.., 0]] + speed).clip(-1, 1), speed], 1)
}

let q = Sequential([Input([2]), Dense(64, "relu"), Dense(64, "relu"), Dense(3)]);
let target = clone_model(q);
target.set_weights(q.get_weights());
let optimizer = Adam(0.002).build(q.trainable_weights);
let huber = Huber();

// A row of experience is [state, action, reward, next state].
let act = jit(|state, exploration| {
    let explores = random_uniform([PUCKS]) < exploration;
    let action = where(explores, random_int([PUCKS], 0, 3), q.apply(state).argmax(1));
    let next = advance(state, action);
    concatenate([state, stack([action, -next[[.., 0]].abs()], 1), next], 1)
});

let learn = jit(|rows| {
    let goal = rows[[.., 3]] + DISCOUNT * target.apply(rows[[.., 4..]]).max(1);
    let result = value_and_grad(q.trainable_weights, || {
        huber.apply(goal, (q.apply(rows[[.., ..2]]) * one_hot(rows[[.., 2]], 3)).sum(1))
    });
    optimizer.apply(result.grads);
    for (w, i) in target.weights { w.assign(0.98 * w + 0.02 * q.weights[i]); }
});

let start = || random_uniform([PUCKS, 2], -1, 1) * [1, 0.1];
let buffer = zeros([CAPACITY, 6]);
let stored = 0;
assert_no_leak(options.rounds, |round| {
    let state = ();
    for time in 0..options.steps {
        if time % 25 == 0 { state = start.call(); }
        let rows = act.apply(state, max(0.1, 1.0 - stored / 20000.0));
        let at = stored % CAPACITY;
        buffer[at..at + PUCKS] = rows;
        stored += PUCKS;
        state = rows[[.., 4..]];
        learn.apply(buffer[random_int([64], 0, min(stored, CAPACITY))]);
    }
});

let state = start.call();
for time in 0..25 { state = advance(state, q.apply(state).argmax(1)); }
let distance = state[[.., 0]].abs().mean().item();
print(`the pucks end ${distance} from the middle`);
assert(distance < 0.1, "the pucks should come to rest in the middle");
