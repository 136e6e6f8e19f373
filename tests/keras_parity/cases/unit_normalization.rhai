import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(4),
    UnitNormalization(#{ axis: [1, 2] }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/unit_normalization.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
