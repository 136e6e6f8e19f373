// Looping over datasets, and making one from another.

fn xs(data) {
    let all = [];
    for batch in data { all += (if type_of(batch) == "array" { batch[0] } else { batch }).flatten().to_array(); }
    all
}

fn sorted(items) {
    items.sort();
    items
}

let x = arange(10);
let rows = dataset(x, x * 10, #{ batch_size: 4 });
let made = generator(|step| [x[4 * step..4 * step + 4], x[4 * step..4 * step + 4] * 10], #{ steps: 3 });
save("x.npy", x);
save("y.npy", x * 10);
let from_files = dataset("x.npy", "y.npy", #{ batch_size: 4 });
let zipped = zip(dataset(x, #{ batch_size: 4 }), dataset(x * 10, #{ batch_size: 4 }));

for data in [rows, made, from_files, zipped, rows.cache(), made.cache(), zipped.cache()] {
    assert(data.len() == 3 && xs(data) == x.to_array());
    for batch in data { assert_close(batch[1], batch[0] * 10); }
    assert(xs(data.take(2)) == x[..8].to_array() && data.take(9).len() == 3);
    assert(xs(data.skip(1).take(1)) == [4, 5, 6, 7] && xs(data.skip(1).skip(1)) == [8, 9]);
    assert(xs(data.map(|x, y| [x + y, y]).map(|x, y| -x).skip(2)) == [-88, -99]);
}
assert(xs(generator(|step| [tensor([step])]).skip(3).take(2)) == [3, 4]);
assert(rows.batch(5).len() == 2 && xs(rows.shuffle()) != xs(rows));

let windows = timeseries_dataset_from_array(x, x, 3, #{ sequence_stride: 3, batch_size: 2 });
assert(xs(windows) == x[..9].to_array() && xs(windows.skip(1)) == [6, 7, 8]);

// The parts of a shuffled dataset keep their samples, and never share one.
let shuffled = dataset(arange(100), #{ batch_size: 10, shuffle: true });
let first = shuffled.take(3);
assert(xs(first) != xs(first) && sorted(xs(first)) == sorted(xs(first)) && sorted(xs(first)) != arange(30).to_array());
assert(sorted(xs(first) + xs(shuffled.skip(3).take(2)) + xs(shuffled.skip(5))) == arange(100).to_array());
let cached = shuffled.cache();
assert(xs(cached) != xs(cached) && sorted(xs(cached)) == arange(100).to_array());

// A zip shuffles each side by itself, and ends with the shorter.
let pairs = zip(shuffled, shuffled);
for pair in pairs.take(1) { assert((pair[0] != pair[1]).any()); }
let sizes = [];
for pair in zip(rows, dataset(x[..6], #{ batch_size: 4 })) { sizes.push([pair[0][1].len(), pair[1].len()]); }
assert(sizes == [[4, 4], [2, 2]]);

// A map is recorded, and not called for each batch. It is in the plan to the byte.
fn regression() {
    set_seed(1);
    let model = Sequential([Input([6]), Dense(1)]);
    model.compile(SGD(0.05), "mse");
    model
}
let features = random_normal([203, 3]);
let targets = features.sum(1);
let calls = 0;
let widened = dataset(features, targets, #{ batch_size: 8, shuffle: true }).map(|x, y| {
    calls += 1;
    [concatenate([x, x.square()], 1), y * 2]
});
for data in [widened, widened.take(20), widened.skip(20)] {
    let model = regression();
    let plan = model.plan(data, #{ epochs: 3 });
    calls = 0;
    reset_peak();
    let before = memory().bytes;
    model.fit(data, #{ epochs: 3, verbose: 0 });
    assert(memory().peak_bytes - before == plan.total, `${plan} against ${memory().peak_bytes - before}`);
    assert(calls <= 4, `the map was called ${calls} times`);
}
let mapped = regression();
mapped.fit(widened, #{ epochs: 2, verbose: 0 });
let plain = regression();
let wide = concatenate([features, features.square()], 1);
plain.fit(wide, targets * 2, #{ epochs: 2, batch_size: 8, verbose: 0 });
assert_close(mapped.get_weights()[0], plain.get_weights()[0], #{ rtol: 0, atol: 0 });
assert_close(mapped.predict(widened), plain.predict(wide));
assert_close(mapped.evaluate(widened).loss, plain.evaluate(wide, targets * 2, #{ batch_size: 8 }).loss);

// A later part of unshuffled rows can be shuffled.
let seen = Sum();
jit(|x, y| { seen.update_state(x); #{ total: seen.result() } }).fit(rows.skip(1).shuffle(), #{ verbose: 0 });
assert(seen.result() == 39.0);

// A map may change the number of samples, name its inputs, and draw new numbers for each batch.
let doubled = dataset(wide, #{ batch_size: 100 }).map(|x| concatenate([x, x]));
assert(plain.predict(doubled).shape == [406, 1]);
let age = Input([], #{ name: "age" });
let named = Model(age, age + 1);
assert_close(named.predict(rows.map(|x, y| #{ other: x, age: y })), x * 10 + 1);
let noise = named.predict(dataset(zeros([8]), #{ batch_size: 4 }).map(|x| x + random_normal(x.shape)));
assert((noise[..4] != noise[4..]).all());

// Adapting a batch at a time gives what adapting at once does.
let whole = Normalization();
whole.adapt(features * 3 + 100);
let by_batch = Normalization();
by_batch.adapt(dataset(features, targets, #{ batch_size: 50, shuffle: true }).map(|x, y| x * 3 + 100));
for i in 0..2 { assert_close(by_batch.get_weights()[i], whole.get_weights()[i], #{ rtol: 1e-4 }); }

// Going through a dataset holds one batch at a time.
let large = generator(|step| [zeros([10, 1000])], #{ steps: 200 }).map(|x| x + 1);
reset_peak();
let before = memory().bytes;
for batch in zip(large, large) { assert(batch[0] == batch[1]); }
assert(memory().peak_bytes - before < 10 * 40000);
assert_no_leak(5, |round| for batch in widened.take(2).cache() { assert(batch[0].len() == 8); });
