// Builds, fits and drops 100,000 small models of changing shapes, and fails if the resident set moves by 1 MB.
let options = args(#{ models: 100000, rounds: 100 });

let x = random_normal([16, 4]);
let y = arange(4).tile([4]);
let optimizers = ["adam", "sgd", "rmsprop"];
let readings = assert_no_leak(options.rounds, |round| {
    for index in 0..options.models / options.rounds {
        let model = Sequential([
            Input([4]),
            Dense(4 + index % 29, #{ activation: "relu" }),
            Dropout(0.1),
            Dense(4, #{ activation: "softmax" }),
        ]);
        model.compile(#{ optimizer: optimizers[index % 3], loss: "sparse_categorical_crossentropy", metrics: ["accuracy"] });
        model.fit(x, y, #{ batch_size: 8, validation_split: 0.25, verbose: 0 });
    }
});

let resident = readings.map(|reading| reading.rss_bytes);
resident.sort();
print(`${options.models} models: the resident set stayed within ${resident[-1] - resident[0]} bytes`);
assert(resident[-1] - resident[0] <= 1000000, "the resident set moved");
