import "../check" as check;

let norm = BatchNormalization(#{ momentum: 0.5 });
let model = Sequential([
    Input([6]),
    norm,
    Dense(6),
    norm,
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/shared_batch_normalization.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
