import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(4),
    Normalization(#{ mean: [1.0, -2.0, 0.5, 0.0], variance: [4.0, 2.0, 1.0, 3.0] }),
    Normalization(#{ axis: (), mean: 0.5, variance: 0.25, invert: true }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/normalization_given.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
