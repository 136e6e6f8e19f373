import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(4),
    BatchNormalization(#{ axis: 1, momentum: 0.5, scale: false }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/batch_normalization_axis.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
