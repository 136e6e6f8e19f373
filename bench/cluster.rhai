// Prints the seconds that a workload takes, and the loss that it ends at.
let workload = args(#{ workload: "cnn" }).workload;
let x = random_normal(if workload == "cnn" { [4096, 28, 28, 1] } else { [8192, 784] });
let y = random_int([x.len()], 0, 10);

let train = |layers, options| {
    let model = Sequential([Input(x.shape.extract(1))] + layers + [Dense(10, "softmax")]);
    model.compile("adam", "sparse_categorical_crossentropy");
    model.fit(x, y, #{ verbose: 0 } + options).loss[-1]
};
let wide = || [Dense(512, "relu"), Dense(512, "relu")];

let began = timestamp();
let loss = switch workload {
    "cnn" => train.call([
        Conv2D(32, 3, #{ activation: "relu" }), MaxPooling2D(2), Conv2D(64, 3, #{ activation: "relu" }), MaxPooling2D(2), Flatten(),
    ], #{ epochs: 3, batch_size: 128 }),
    "mlp_512" => train.call(wide.call(), #{ epochs: 6, batch_size: 512 }),
    "mlp_32" => train.call(wide.call(), #{ epochs: 2, batch_size: 32 }),
    "search" => search(#{ units: int_range(32, 128) }, |hp| train.call([Dense(hp.units, "relu")], #{}), #{
        sampler: "random", trials: 40, verbose: 0,
    })[0].score,
};
print(`${began.elapsed} ${loss}`);
