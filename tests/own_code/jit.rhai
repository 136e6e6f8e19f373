// A planned function does what its closure would, whatever changes between calls.
fn network() {
    set_seed(1);
    Sequential([Input([4]), Dense(16, "relu"), BatchNormalization(), Dropout(0.2), Dense(1)])
}

fn training_step(model) {
    let optimizer = Adam(0.01).build(model.trainable_weights);
    |x, y| {
        let noisy = x + random_normal(x.shape, 0, 0.1);
        let result = value_and_grad(model.trainable_weights, || {
            (model.apply(noisy, #{ training: true }) - y).square().mean()
        });
        optimizer.apply(result.grads);
        #{ loss: result.value }
    }
}

let x = random_normal([40, 4]);
let y = x.sum(1).expand_dims(1);
let outcomes = [|f| f, |f| jit(f)].map(|wrap| {
    let model = network();
    let step = wrap.call(training_step(model));
    for rows in [32, 32, 7, 32, 40] { step.apply(x[..rows], y[..rows]); }
    model.predict(x)
});
assert_close(outcomes[1], outcomes[0], #{ atol: 1e-4 });

// Its memory is known to the byte, and goes with the handle.
let before = memory().bytes;
{
    let step = jit(training_step(network()));
    let planned = step.plan(x, y);
    assert(memory().bytes == before && planned.optimizer > 0);
    reset_peak();
    let result = step.apply(x, y);
    assert(memory().peak_bytes == before + planned.total);
}
assert(memory().bytes == before);

// Captured values are followed, also through maps and other closures.
let scale = 2;
let settings = #{ shift: 0.0 };
let table = tensor([1.0]);
let helper = |t| t + settings.shift;
let f = jit(|t| helper.call(t * scale * table));
assert_close(f.apply(ones([1])), [2]);
scale = 3;
assert_close(f.apply(ones([1])), [3]);
settings.shift = 0.5;
assert_close(f.apply(ones([1])), [3.5]);
table[0] = 10;
assert_close(f.apply(ones([1])), [30.5]);

// Whole numbers and flags choose a plan, floats and tensors are its inputs, and a Variable is itself.
let g = jit(|parts, count, flag, rate, w| {
    w.assign(w + rate);
    [if flag { parts.a[..count] } else { parts.b[0] }, "text", #{ now: w }]
});
let parts = #{ a: arange(4), b: [ones([1])] };
let first = Variable(0.0);
let second = Variable(10.0);
assert_close(g.apply(parts, 2, true, 0.5, first)[0], [0, 1]);
assert_close(g.apply(parts, 3, true, 1.5, first)[2].now, 2);
assert_close(g.apply(parts, 3, true, 1.0, second)[2].now, 11);
assert(g.apply(parts, 3, false, 0.0, first)[1] == "text");

// Freezing a layer, or setting the rate, takes effect at the next call.
let model = network();
let optimizer = SGD(0.1).build(model.trainable_weights);
let step = jit(|x, y| {
    let weights = model.trainable_weights;
    optimizer.apply(value_and_grad(weights, || (model.apply(x) - y).square().mean()).grads, weights);
});
step.apply(x, y);
let bottom = model.layers[0];
bottom.trainable = false;
let weights = model.get_weights();
step.apply(x, y);
assert_close(model.weights[0].value, weights[0], #{ atol: 0, rtol: 0 });
assert((model.weights[-1] != weights[-1]).any().item());
optimizer.learning_rate = 0;
weights = model.get_weights();
step.apply(x, y);
assert_close(model.weights[-1].value, weights[-1], #{ atol: 0, rtol: 0 });

// It works inside a gradient, a layer and another planned function, and keeps masks.
let cube = jit(|t| t ** 3);
let t = tensor([2.0]);
assert_close(value_and_grad(t, || cube.apply(t).sum()).grads[0], [12]);
assert_close(jit(|t| cube.apply(t) + 1).apply(t), [9]);
assert_close(Sequential([Input([1]), Lambda(|t| cube.apply(t))]).predict([[2.0]]), [[8]]);
let pool = GlobalAveragePooling1D();
let padded = tensor([[[1.0], [9.0]]]).with_mask([[true, false]]);
assert_close(jit(|t| pool.apply(t)).apply(jit(|t| t).apply(padded)), [[1]]);

// A replay buffer can be written in place, and a step that lives in a map can use that map.
let agent = #{ buffer: Variable(zeros([4, 2])) };
let store = jit(|row, at| { let rows = agent.buffer.value; rows[at] = row; agent.buffer.assign(rows); });
store.apply([1.0, 2.0], tensor([2]));
assert_close(agent.buffer[2], [1, 2]);

let edit = |t, rows, value| {
    t[rows] = value;
    t[[.., 0]] += 1;
    t[t > 8] = -1;
    t[[rows, rows]] = 7;
    t[1..3] = t[[tensor([0, 3]), tensor([4, 1])]].sum();
    t
};
let given = [arange(20.0).reshape([4, 5]), tensor([3, -4, 3]), random_normal([3, 5])];
assert_close(jit(edit).apply(given[0], given[1], given[2]), edit.call(given[0], given[1], given[2]));
let cleared = Sequential([Input([2]), Lambda(|t| { t[[.., 1]] = 0; t })]);
assert_close(cleared.predict(ones([3, 2])), [[1, 0], [1, 0], [1, 0]]);

// Mixed precision takes less room for nearly the same result.
let wide = Sequential([Input([64]), Dense(256, "relu"), Dense(256, "relu"), Dense(256, "relu"), Dense(1)]);
let gradient = |x| value_and_grad(wide.weights[-2], || wide.apply(x).square().mean()).value;
let rows = random_normal([2048, 64]);
let mixed = jit(gradient, #{ precision: "mixed_bfloat16" });
assert(mixed.plan(rows).workspace < 0.7 * jit(gradient).plan(rows).workspace);
assert_close(mixed.apply(rows), gradient.call(rows), #{ rtol: 0.02 });
